"""Running the same calls on MongoDB and on tippy, and from many threads."""

import itertools
import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from bson import ObjectId
from pymongo import results
from pymongo.errors import BulkWriteError, OperationFailure

RESULT_FIELDS = {
    results.InsertOneResult: ["inserted_id"],
    results.InsertManyResult: ["inserted_ids"],
    results.UpdateResult: ["matched_count", "modified_count", "upserted_id", "did_upsert"],
    results.DeleteResult: ["deleted_count"],
    results.BulkWriteResult: ["bulk_api_result"],
}


def plain(value):
    """What must agree: types too, but neither the order of fields nor the value of an ObjectId."""
    if type(value) in RESULT_FIELDS:
        return {name: plain(getattr(value, name)) for name in ["acknowledged", *RESULT_FIELDS[type(value)]]}
    if isinstance(value, Mapping):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(member) for member in value]
    return "an ObjectId" if isinstance(value, ObjectId) else f"{type(value).__name__} {value!r}"


def spelling(document):
    """An order that does not depend on who generated an _id."""
    return json.dumps(document, sort_keys=True)


def outcome(call, *arguments):
    try:
        return plain(call(*arguments))
    except BulkWriteError as error:
        shown = [{name: e[name] for name in ("index", "code", "op")} for e in error.details["writeErrors"]]
        return BulkWriteError, plain(error.details | {"writeErrors": shown})
    except OperationFailure as error:
        return type(error), error.code, error.has_error_label("TransientTransactionError")
    except Exception as error:
        return (type(error),)


class Twins:
    """A collection in MongoDB and one in tippy, whose nodes take turns with the calls."""

    def __init__(self, theirs, nodes):
        self.theirs = theirs
        self.ours = nodes[0]
        self.turns = itertools.cycle(nodes)

    def agree(self, *calls):
        """Each call takes a collection.  It must succeed, and give both the same result and documents."""
        self._compare(calls, fail=False)

    def fail_alike(self, *calls):
        self._compare(calls, fail=True)

    def _compare(self, calls, fail):
        faults = []
        for call in calls:
            expected, got = outcome(call, self.theirs), outcome(call, next(self.turns))
            if got != expected or isinstance(expected, tuple) != fail:
                faults.append(f"line {call.__code__.co_firstlineno}:\n  MongoDB: {expected}\n  tippy:   {got}")
            contents = [sorted(plain(c.find()), key=spelling) for c in (self.theirs, self.ours)]
            assert contents[0] == contents[1], "\n".join([*faults, f"after line {call.__code__.co_firstlineno}"])
        assert not faults, "\n".join(faults)


def together(function, arguments):
    """Call a function on each argument at once, and return the results."""
    arguments = list(arguments)
    barrier = threading.Barrier(len(arguments))

    def run(argument):
        barrier.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(run, arguments))
