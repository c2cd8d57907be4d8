"""The few parts of an update that the client has to look at."""

import datetime
import time
from collections.abc import Mapping
from typing import Any

import bson
from pymongo.errors import WriteError

from ._failures import Code, failure
from ._query import Document


def is_positional(update: Document) -> bool:
    return any(".$" in str(path) for paths in update.values() if isinstance(paths, Mapping) for path in paths)


def for_the_server(update: Document) -> Document:
    """jsonb forgets the order of fields, so where that matters they travel as a list."""
    if "$currentDate" in update:
        update = with_current_date(update)
    for operator, rewrite in (("$bit", as_list), ("$push", with_listed_sort)):
        if isinstance(paths := update.get(operator), Mapping):
            update = {**update, operator: {path: rewrite(argument) for path, argument in paths.items()}}
    return update


def as_list(fields: Any) -> Any:
    several = isinstance(fields, Mapping) and len(fields) > 1
    return [{name: value} for name, value in fields.items()] if several else fields


def with_listed_sort(pushed: Any) -> Any:
    sorts = isinstance(pushed, Mapping) and "$each" in pushed and "$sort" in pushed
    return {**pushed, "$sort": as_list(pushed["$sort"])} if sorts else pushed


def with_current_date(update: Document) -> Document:
    """Turn $currentDate into $set, since the server's functions must give the same result on any node."""
    others = dict(update)
    paths, assignments = others.pop("$currentDate"), others.get("$set", {})
    if not (isinstance(paths, Mapping) and isinstance(assignments, Mapping)):
        raise failure(Code.FailedToParse, "$currentDate and $set take documents", WriteError)
    others["$set"] = assignments = dict(assignments)
    now = time.time()
    for path, kind in paths.items():
        if path in assignments:
            raise failure(Code.ConflictingUpdateOperators, f"both $set and $currentDate name {path!r}", WriteError)
        if isinstance(kind, bool) or kind == {"$type": "date"}:
            assignments[path] = datetime.datetime.fromtimestamp(now, datetime.UTC)
        elif kind == {"$type": "timestamp"}:
            assignments[path] = bson.Timestamp(int(now), int(now % 1 * 1e6) + 1)
        else:
            raise failure(Code.BadValue, '$currentDate takes true, or a $type of "date" or "timestamp"', WriteError)
    return others
