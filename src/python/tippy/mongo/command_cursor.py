"""Iterating over the results of a query."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import bson

from ._pool import Stream

if TYPE_CHECKING:
    from .client_session import ClientSession
    from .collection import Collection

DocumentType = TypeVar("DocumentType", bound=Mapping[str, Any])

DEFAULT_BATCH_SIZE = 1000


class CommandCursor(Generic[DocumentType]):
    """For one thread at a time.  Until its last batch has arrived, it has a connection; close() gives that up."""

    def __init__(
        self,
        collection: "Collection[Any]",
        stream: Stream | None,
        session: "ClientSession | None" = None,
        batch_size: int = 0,
        max_time_ms: int | None = None,
    ) -> None:
        self._collection = collection
        self._stream = stream
        self._session = session
        self._batch_size = natural("batch_size", batch_size)
        self._max_time_ms = max_time_ms
        self.retrieved = 0

    @property
    def session(self) -> "ClientSession | None":
        return self._session

    @property
    def alive(self) -> bool:
        """Whether there may be more documents."""
        return self._stream is None or not self._stream.exhausted

    def batch_size(self, batch_size: int) -> Self:
        self._batch_size = natural("batch_size", batch_size)
        return self

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = Stream([])

    def try_next(self) -> DocumentType | None:
        stream = self._stream = self._stream or self._open()
        if not stream.rows:
            deadline = self._collection.database.client._pool.deadline(self._max_time_ms)
            stream.fill(self._batch_size or DEFAULT_BATCH_SIZE, deadline)
        if not stream.rows:
            return None
        self.retrieved += 1
        document: DocumentType = bson.decode(stream.rows.popleft(), self._collection.codec_options)
        return document

    def next(self) -> DocumentType:
        if (document := self.try_next()) is None:
            raise StopIteration
        return document

    __next__ = next

    def to_list(self, length: int | None = None) -> list[DocumentType]:
        if length is not None and length < 1:
            raise ValueError("to_list() length must be greater than 0")
        documents: list[DocumentType] = []
        while len(documents) != length and (document := self.try_next()) is not None:
            documents.append(document)
        return documents

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Stream:
        """Run the query, for a cursor that puts that off."""
        raise NotImplementedError


def integer(name: str, number: int) -> int:
    if not isinstance(number, int):
        raise TypeError(f"{name} must be an instance of int, not {type(number)}")
    return int(number)


def natural(name: str, number: int) -> int:
    if integer(name, number) < 0:
        raise ValueError(f"{name} must be >= 0")
    return int(number)
