"""The parts that statements are built from.  Documents travel as parameters, in BSON, and paths as literals."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import bson
from bson.codec_options import CodecOptions
from bson.errors import InvalidDocument
from pymongo import IndexModel
from pymongo.errors import DocumentTooLarge, WriteError

from ._failures import Code, failure, unsupported
from ._names import literal

Document = Mapping[str, Any]
Projection = Document | Iterable[str]
Keys = str | Sequence[str | tuple[str, int | str | Document]] | Document

# Paths, and whether each is descending.
Sort = list[tuple[str, bool]]

LARGEST_DOCUMENT = 32 * 2**20

# As a filter's _id, a value of these types can only mean equality.
PLAIN_IDS = (bson.ObjectId, str, int, float, bytes, datetime.datetime, bson.Decimal128)

# A table without rows, on which a query of a missing collection is checked.
NO_TABLE = "(SELECT ''::bytea AS id, doc FROM unnest('{}'::jsonb[]) AS doc) AS missing"


def encode(document: Document, codec: "CodecOptions[Any]") -> bytes:
    try:
        encoded = bson.encode(document, False, codec)
    except RecursionError:
        raise failure(Code.Overflow, "the document has more than 200 levels", WriteError) from None
    if len(encoded) > LARGEST_DOCUMENT:
        raise DocumentTooLarge(f"the document has {len(encoded)} bytes of BSON; the limit is {LARGEST_DOCUMENT}")
    return encoded


def has_plain_id(filter: Document) -> bool:
    return isinstance(filter.get("_id"), PLAIN_IDS)


def is_by_id(filter: Document) -> bool:
    return len(filter) == 1 and has_plain_id(filter)


def projection_of(projection: Projection | None) -> Document | None:
    if projection is None or isinstance(projection, Mapping):
        return projection or None
    if not isinstance(projection, Sequence | Set) or not all(isinstance(name, str) for name in projection):
        raise TypeError("projection must be a mapping or list of key names")
    return dict.fromkeys(projection, 1) or None


def sort_of(keys: Keys | None) -> Sort:
    if not keys:
        return []
    sort = []
    for path, direction in IndexModel(keys).document["key"].items():
        if isinstance(direction, Mapping):
            raise unsupported("sorting by $meta", "sort by a field")
        sort.append(sort_key("_id" if path == "$natural" else path, direction))
    return sort


def sort_key(path: str, direction: Any) -> tuple[str, bool]:
    if isinstance(direction, bool) or not isinstance(direction, int | float):
        raise failure(15974, f"the direction of {path!r} in a sort must be a number")
    if direction not in (1, -1):
        raise failure(15975, f"the direction of {path!r} in a sort must be 1 or -1")
    check_path(path)
    return path, direction == -1


def check_path(path: str) -> None:
    if "\0" in path:
        raise InvalidDocument(f"the path {path!r} contains the null character")
    if not path or path.endswith("."):
        raise failure(40353 if path else 40352, f"the path {path!r} does not end in a name")
    for name in path.split("."):
        if not name or re.match(r"\$(?!(id|ref|db)$)", name):
            raise failure(16410 if name else 15998, f"a name in the path {path!r} is empty or starts with '$'")


class Query:
    """Collects a statement's parameters.  Each method returns SQL that stands for its argument."""

    __slots__ = ("codec", "parameters", "reusable")

    def __init__(self, codec: "CodecOptions[Any]") -> None:
        self.codec = codec
        self.parameters: list[bytes] = []

        # Whether one plan serves any parameters.  It is the planner that checks a filter and finds its indexes.
        self.reusable = True

    def copy(self) -> "Query":
        other = Query(self.codec)
        other.parameters, other.reusable = self.parameters.copy(), self.reusable
        return other

    def encoded(self, document: bytes) -> str:
        self.parameters.append(document)
        return f"tippy.doc_from_bson(${len(self.parameters)})"

    def document(self, document: Document) -> str:
        return self.encoded(encode(document, self.codec))

    def value(self, value: Any) -> str:
        return f"({self.document({'v': value})} -> 'v')"

    def matching(self, filter: Document, encoded: str | None = None) -> str:
        """The condition on a collection's rows.  "encoded" is from document(filter), if that was called."""
        encoded = encoded or self.document(filter)
        if is_by_id(filter):
            return f"id = tippy.doc_id({encoded})"
        self.reusable = False
        return f"tippy.doc_match(doc, {encoded})"

    def where(self, filter: Document | None) -> str:
        return f"WHERE {self.matching(filter)}" if filter else ""

    def projected(self, projection: Document | None, document: str = "doc") -> str:
        if projection is None:
            return f"tippy.doc_to_bson({document})"
        self.reusable = False
        return f"tippy.doc_to_bson(tippy.doc_project({document}, {self.document(projection)}))"


def key_of(path: str, descending: bool) -> str:
    return f"tippy.doc_sort_key(doc, {literal(path)}, {descending})"


def order_by(sort: Sort) -> str:
    """_id settles ties.  Otherwise the order would change with each update, and from node to node."""
    terms = []
    for path, descending in [*sort, ("_id", False)]:
        terms.append(("id" if path == "_id" else key_of(path, descending)) + " DESC" * descending)
        if path == "_id":
            break
    return "ORDER BY " + ", ".join(terms)
