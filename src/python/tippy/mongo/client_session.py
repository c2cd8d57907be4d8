"""Sessions, and their transactions of several documents."""

import contextlib
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pymongo import WriteConcern
from pymongo.client_session import SessionOptions, TransactionOptions  # type: ignore[attr-defined]
from pymongo.errors import InvalidOperation, OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from ._configuration import ReadMode
from ._deadlines import Patience, block_deadline
from ._failures import TRANSIENT, UNKNOWN_COMMIT
from ._transaction import Transaction

if TYPE_CHECKING:
    from .mongo_client import MongoClient

__all__ = ["ClientSession", "SessionOptions", "TransactionOptions"]

T = TypeVar("T")

RETRY_SECONDS = 120


class State(enum.Enum):
    NONE = enum.auto()
    OPEN = enum.auto()
    COMMITTED = enum.auto()
    ABORTED = enum.auto()


class ClientSession:
    """For one thread at a time."""

    def __init__(self, client: "MongoClient[Any]", options: SessionOptions) -> None:
        self._client = client
        self._options = options
        self._state = State.NONE
        self._transaction: Transaction | None = None
        self._commit_ms: int | None = None
        self._commit_error: PyMongoError | None = None
        self.has_ended = False

    @property
    def client(self) -> "MongoClient[Any]":
        return self._client

    @property
    def options(self) -> SessionOptions:
        return self._options

    @property
    def in_transaction(self) -> bool:
        return self._state is State.OPEN

    def start_transaction(
        self,
        read_concern: ReadConcern | None = None,
        write_concern: WriteConcern | None = None,
        read_preference: ReadMode | None = None,
        max_commit_time_ms: int | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        """As a context manager, the result commits, or aborts after an exception."""
        self._check_not_ended()
        if self.in_transaction:
            raise InvalidOperation("Transaction already in progress")
        defaults = self._options.default_transaction_options or TransactionOptions()
        options = self._client._options.override(
            None,
            read_preference or defaults.read_preference,
            write_concern or defaults.write_concern,
            read_concern or defaults.read_concern,
        )
        self._open(Transaction(self._client._pool, options.settings))
        self._commit_ms = max_commit_time_ms or defaults.max_commit_time_ms
        return Concluding(self)

    def commit_transaction(self) -> None:
        """A second call does not commit again, but tells how the first went."""
        self._check_started()
        if self._state is State.ABORTED:
            raise InvalidOperation("Cannot call commitTransaction after calling abortTransaction")
        transaction, self._transaction, self._state = self._transaction, None, State.COMMITTED
        if transaction:
            # Without the label, so that a loop that commits until it knows comes to an end.
            self._commit_error = OperationFailure("the outcome of the commit cannot be learned; read its documents")
            try:
                transaction.commit(self._client._pool.deadline(self._commit_ms))
            except PyMongoError as error:
                if not error.has_error_label(UNKNOWN_COMMIT):
                    self._commit_error = error
                raise
            self._commit_error = None
        elif self._commit_error:
            raise self._commit_error

    def abort_transaction(self) -> None:
        self._check_started()
        if self._state is State.ABORTED:
            raise InvalidOperation("Cannot call abortTransaction twice")
        if self._transaction is None:
            raise InvalidOperation("Cannot call abortTransaction after calling commitTransaction")
        transaction, self._transaction, self._state = self._transaction, None, State.ABORTED
        transaction.abort()

    def with_transaction(
        self,
        callback: Callable[["ClientSession"], T],
        read_concern: ReadConcern | None = None,
        write_concern: WriteConcern | None = None,
        read_preference: ReadMode | None = None,
        max_commit_time_ms: int | None = None,
    ) -> T:
        """Run "callback" in a transaction, and again after each transient error, for up to two minutes."""
        patience = Patience(RETRY_SECONDS, block_deadline.get())
        while True:
            try:
                with self.start_transaction(read_concern, write_concern, read_preference, max_commit_time_ms):
                    return callback(self)
            except PyMongoError as error:
                if not (error.has_error_label(TRANSIENT) and patience.pause()):
                    raise

    def end_session(self) -> None:
        try:
            if self.in_transaction:
                self.abort_transaction()
        finally:
            self.has_ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_session()

    def _open(self, transaction: Transaction) -> None:
        self._transaction, self._state, self._commit_error = transaction, State.OPEN, None

    def _check_not_ended(self) -> None:
        if self.has_ended:
            raise InvalidOperation("Cannot use ended session")

    def _check_started(self) -> None:
        self._check_not_ended()
        if self._state is State.NONE:
            raise InvalidOperation("No transaction started")


class Concluding(contextlib.AbstractContextManager[None]):
    def __init__(self, session: ClientSession) -> None:
        self._session = session

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._session.in_transaction and kind:
            self._session.abort_transaction()
        elif self._session.in_transaction:
            self._session.commit_transaction()


def transaction_of(session: ClientSession, client: "MongoClient[Any]") -> Transaction | None:
    if not isinstance(session, ClientSession):
        raise ValueError(f"'session' argument must be a ClientSession or None, not {type(session)}")
    if session.client is not client:
        raise InvalidOperation("Can only use session with the MongoClient that started it")
    session._check_not_ended()
    return session._transaction
