"""The result of find()."""

import copy
from typing import TYPE_CHECKING, Any, Self, overload

from pymongo import CursorType
from pymongo.common import validate_is_mapping
from pymongo.errors import InvalidOperation

from ._failures import refuse
from ._pool import Stream
from ._query import Document, Keys, Projection, Query, is_by_id, order_by, projection_of, sort_of
from .command_cursor import DEFAULT_BATCH_SIZE, CommandCursor, DocumentType, integer, natural

if TYPE_CHECKING:
    from .client_session import ClientSession
    from .collection import Collection

__all__ = ["Cursor", "CursorType"]


class Cursor(CommandCursor[DocumentType]):
    """The query runs when the first document is asked for."""

    def __init__(
        self,
        collection: "Collection[DocumentType]",
        filter: Document | None = None,
        projection: Projection | None = None,
        skip: int = 0,
        limit: int = 0,
        no_cursor_timeout: bool = False,  # cursors have no timeout
        cursor_type: int = CursorType.NON_TAILABLE,
        sort: Keys | None = None,
        allow_partial_results: bool = False,
        oplog_replay: bool = False,
        batch_size: int = 0,
        *,
        max_time_ms: int | None = None,
        comment: Any = None,
        session: "ClientSession | None" = None,
        allow_disk_use: bool | None = None,
        **others: Any,
    ) -> None:
        super().__init__(collection, None, session, batch_size, max_time_ms)
        if filter is not None:
            validate_is_mapping("filter", filter)
        if others or cursor_type or allow_partial_results or oplog_replay:
            flags = {"cursor_type": cursor_type, "allow_partial_results": allow_partial_results}
            refuse(**others, **{name: flag or None for name, flag in flags.items()}, oplog_replay=oplog_replay or None)
        if allow_disk_use is not None:
            self.allow_disk_use(allow_disk_use)
        self._filter = filter or {}
        self._projection = projection_of(projection)
        self._skip = natural("skip", skip)
        self._limit = abs(integer("limit", limit)) or None
        self._sort = sort or None
        self._comment = comment

    @property
    def collection(self) -> "Collection[DocumentType]":
        return self._collection

    def limit(self, limit: int) -> Self:
        self._unstarted()._limit = abs(integer("limit", limit)) or None
        return self

    def skip(self, skip: int) -> Self:
        self._unstarted()._skip = natural("skip", skip)
        return self

    def sort(self, key_or_list: Keys, direction: int | str | None = None) -> Self:
        if direction is not None:
            if not isinstance(key_or_list, str):
                raise TypeError(f"Expected a string and a direction, not {type(key_or_list)}")
            key_or_list = [(key_or_list, direction)]
        if not key_or_list:
            raise ValueError("key_or_list must not be empty")
        self._unstarted()._sort = key_or_list
        return self

    def max_time_ms(self, max_time_ms: int | None) -> Self:
        self._unstarted()._max_time_ms = None if max_time_ms is None else natural("max_time_ms", max_time_ms)
        return self

    def comment(self, comment: Any) -> Self:
        self._unstarted()._comment = comment
        return self

    def allow_disk_use(self, allow_disk_use: bool) -> Self:
        """A sort that needs the disk always uses it."""
        refuse(allow_disk_use=None if allow_disk_use else False)
        return self

    def hint(self, index: Keys | None) -> Self:
        refuse(hint=index)
        return self

    def collation(self, collation: Any) -> Self:
        refuse(collation=collation)
        return self

    def distinct(self, key: str) -> list[Any]:
        return self._collection.distinct(key, self._filter, self._session, self._comment, maxTimeMS=self._max_time_ms)

    def explain(self) -> dict[str, Any]:
        """PostgreSQL's plan, as the lines under "queryPlanner"."""
        call = self._collection._call(self._session, self._comment, self._max_time_ms)
        stream = call.select(lambda query, table: f"EXPLAIN {self._statement(query, table)}")
        return {"queryPlanner": [line.decode() for line in stream.rows], "ok": 1.0}

    def rewind(self) -> Self:
        self.close()
        self._stream, self.retrieved = None, 0
        return self

    def clone(self) -> Self:
        """A cursor for the same query that has not started."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _stream=None, retrieved=0)
        return other

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = self.clone()
        other._filter, other._projection = copy.deepcopy((self._filter, self._projection), memo)
        return other

    @overload
    def __getitem__(self, index: int) -> DocumentType: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> Any:
        self._unstarted()
        if isinstance(index, slice):
            start = index.start or 0
            if index.step is not None or start < 0 or (index.stop is not None and index.stop < start):
                raise IndexError(f"a cursor cannot take {index!r}")
            self._skip, self._limit = start, None if index.stop is None else index.stop - start
            return self
        if integer("index", index) < 0:
            raise IndexError("Cursor instances do not support negative indices")
        if (document := self.clone().skip(self._skip + index).limit(1).try_next()) is None:
            raise IndexError("no such item for Cursor instance")
        return document

    def _unstarted(self) -> Self:
        if self.retrieved:
            raise InvalidOperation("cannot set options after executing query")
        return self

    def _open(self) -> Stream:
        batch_size = self._batch_size or DEFAULT_BATCH_SIZE
        few = is_by_id(self._filter) or (self._limit is not None and self._limit <= 100)
        call = self._collection._call(self._session, self._comment, self._max_time_ms)
        return call.select(self._statement, None if few else batch_size)

    def _statement(self, query: Query, table: str) -> str:
        sort = sort_of(self._sort)
        statement = f"SELECT {query.projected(self._projection)} FROM {table} {query.where(self._filter)}"
        if is_by_id(self._filter) and not self._skip and self._limit != 0:
            return statement
        query.reusable = False
        limit = "ALL" if self._limit is None else f"{self._limit:d}"
        return f"{statement} {order_by(sort)} LIMIT {limit} OFFSET {self._skip:d}"
