"""Running the statements of one call: in its session, in its time, and again where that is safe and may help."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

import bson
from psycopg.pq.abc import PGresult
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError

from . import _catalog, _indexes
from ._catalog import Catalog
from ._configuration import Options
from ._connection import Connection, value
from ._deadlines import Patience
from ._failures import CONFLICTS, DUPLICATE, MISSING, TRANSIENT, Code, StatementError, failure
from ._names import Table
from ._pool import BATCH_BYTES, Pool, Stream
from ._query import NO_TABLE, Document, Query
from ._transaction import Transaction

T = TypeVar("T")


class Call:
    """The class of error for a fault of the request is "kind", as that differs between PyMongo's calls."""

    __slots__ = ("deadline", "kind", "label", "options", "pool", "table", "transaction")

    def __init__(
        self,
        pool: Pool,
        table: Table,
        options: Options,
        transaction: Transaction | None,
        comment: Any = None,
        milliseconds: int | None = None,
        kind: type[OperationFailure] = OperationFailure,
    ) -> None:
        self.pool = pool
        self.table = table
        self.options = options
        self.transaction = transaction
        self.kind = kind
        self.deadline = pool.deadline(milliseconds)

        # A comment shows in pg_stat_activity and in the log.  ascii() leaves no line break that would end it.
        self.label = "" if comment is None else f"-- {str(comment)!a}\n"

    def query(self) -> Query:
        return Query(self.options.codec)

    def decode(self, document: bytes) -> Any:
        return bson.decode(document, self.options.codec)

    def decode_as_dict(self, document: bytes) -> Document:
        decoded: Document = bson.decode(document, self.options.codec.with_options(document_class=dict))
        return decoded

    def duplicate(self, index: Document, document: bytes | None) -> OperationFailure:
        return _indexes.duplicate(self.table, index, self.decode_as_dict(document) if document else None)

    def run(self, statement: str, query: Query, writes: bool = False) -> PGresult | None:
        """Returns None if the collection does not exist."""
        return self._attempt(self._action(statement, query), writes)

    def insert(self, statement: str, query: Query, document: bytes | None = None) -> PGresult:
        """Run a statement, after creating the collection if need be.  "document" is for the report of a duplicate."""
        result = self._attempt(self._action(statement, query), writes=True, creates=True, document=document)
        assert result is not None
        return result

    def try_insert(self, statement: str, query: Query) -> bool:
        """Like insert(), but if a document is at fault, returns false and leaves the transaction as it was."""
        action = self._action(statement, query)

        def tentatively(connection: Connection) -> bool:
            if self.transaction:
                connection.script("SAVEPOINT batch", self.deadline)
            try:
                action(connection)
            except StatementError as error:
                if not error.of_request:
                    raise
                if self.transaction:
                    connection.script("ROLLBACK TO batch; RELEASE batch", self.deadline)
                return False
            if self.transaction:
                connection.script("RELEASE batch", self.deadline)
            return True

        return bool(self._attempt(tentatively, writes=True, creates=True))

    def check(self, statement: str, query: Query) -> None:
        """Run a statement that uses no table, for its errors."""
        self._attempt(self._action(statement, query), writes=False, uses_table=False)

    def select(self, build: Callable[[Query, str], str], batch_size: int | None = None) -> Stream:
        """Run the query of one column that "build" makes for a table.  With "batch_size", it is read as needed."""
        query = self.query()
        statement = build(query, self.table.sql)

        def start(connection: Connection) -> Stream:
            assert batch_size is not None
            connection.start(self.label + statement, query.parameters, self.deadline)
            rows = connection.read(batch_size, BATCH_BYTES, self.deadline)
            return Stream(rows, (self.pool, connection) if connection.busy else None, self.table.sql)

        if batch_size is None or self.transaction:
            result = self.run(statement, query)
            stream = None if result is None else Stream([value(result, row) for row in range(result.ntuples)])
        else:
            stream = self._attempt(start, writes=False)
        if stream is None:
            query = self.query()
            self.check(build(query, NO_TABLE), query)
        return stream or Stream([])

    def consult(self, action: Callable[[Catalog], T]) -> T:
        return _catalog.consult(self.pool, self.deadline, action)

    def change(self, action: Callable[[Catalog], T]) -> T:
        return _catalog.change(self.pool, self.deadline, action)

    def refuse_in_transaction(self, what: str) -> None:
        if self.transaction:
            raise failure(Code.OperationNotSupportedInTransaction, f"cannot {what} in a transaction")

    def end_cursors(self) -> None:
        """This client's open cursors would hold up a change of their table forever."""
        for stream in self.pool.streams(self.table.sql):
            stream.close(failure(Code.QueryPlanKilled, f"the collection {self.table} was dropped or renamed"))

    def drain_cursors(self) -> None:
        for stream in self.pool.streams(self.table.sql):
            with contextlib.suppress(PyMongoError):
                stream.drain(self.deadline)

    def _action(self, statement: str, query: Query) -> Callable[[Connection], PGresult]:
        prepare = query.reusable and not self.label
        return lambda connection: connection.run(self.label + statement, query.parameters, self.deadline, prepare)

    def _attempt(
        self,
        action: Callable[[Connection], T],
        writes: bool,
        creates: bool = False,
        uses_table: bool = True,
        document: bytes | None = None,
    ) -> T | None:
        if writes and self.table.sql not in self.pool.collections:
            action = self._on_a_collection(action)
        if self.transaction:
            return self._attempt_in(self.transaction, action, creates, uses_table, document)
        patience = None
        may_repeat_read = not writes and self.pool.configuration.retry_reads
        arrays_met: set[str] = set()
        while True:
            try:
                return self._attempt_once(action)
            except StatementError as error:
                patience = patience or Patience(self.pool.configuration.selection_seconds, self.deadline)
                if self._lacks_table(error) and not creates:
                    return None
                if self._lacks_table(error) and time.monotonic() < patience.end:
                    self.change(lambda catalog: catalog.create(self.table))
                elif error.met_array and str(error) not in arrays_met:
                    arrays_met.add(str(error))
                    self._admit_arrays(error)
                elif error.disconnected and may_repeat_read:
                    may_repeat_read = False
                elif not (error.sqlstate in CONFLICTS and patience.pause()):
                    raise self._translated(error, document) from error

    def _on_a_collection(self, action: Callable[[Connection], T]) -> Callable[[Connection], T]:
        """A statement would as readily write to any other table of that name which has a column "doc"."""

        def checked(connection: Connection) -> T:
            if Catalog(connection, self.deadline).exists(self.table):
                self.pool.collections.add(self.table.sql)
            return action(connection)

        return checked

    def _lacks_table(self, error: StatementError) -> bool:
        """Whether the relation that a statement missed is the collection, and not one that its triggers use."""
        name = self.table.schema if error.sqlstate == "3F000" else f"{self.table.schema}.{self.table.name}"
        return error.sqlstate in MISSING and name in str(error)

    def _attempt_once(self, action: Callable[[Connection], T]) -> T:
        self._check_time()
        connection = self.pool.take(self.deadline)
        outcome = None
        try:
            connection.configure(self.options.settings, self.deadline)
            outcome = action(connection)
            return outcome
        finally:
            if connection.busy and isinstance(outcome, Stream):
                self.pool.hand_over(outcome)
            else:
                self.pool.give_back(connection)

    def _attempt_in(
        self,
        transaction: Transaction,
        action: Callable[[Connection], T],
        creates: bool,
        uses_table: bool,
        document: bytes | None,
    ) -> T | None:
        """As in MongoDB, any error from the server ends the transaction."""
        try:
            self._check_time()
            if uses_table and not transaction.finds(self.table, self.deadline):
                if not creates:
                    return None
                self.change(lambda catalog: catalog.create(self.table))
                transaction.tables.add(self.table.sql)
            return action(transaction.connection(self.deadline))
        except StatementError as error:
            transaction.abort()
            if error.met_array and self._admit_arrays(error):
                message = "a unique index had to be rebuilt for arrays; run the transaction again"
                raise failure(Code.WriteConflict, message, errorLabels=[TRANSIENT]) from error
            raise self._translated(error, document) from error
        except BaseException as error:
            transaction.abort()
            if isinstance(error, ConnectionFailure):
                error._add_error_label(TRANSIENT)
            raise

    def _check_time(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise failure(Code.MaxTimeMSExpired, "the call has run out of time")

    def _admit_arrays(self, error: StatementError) -> bool:
        self.drain_cursors()
        return self.change(lambda catalog: _indexes.admit_arrays(catalog, self.table, error))

    def _translated(self, error: StatementError, document: bytes | None) -> PyMongoError:
        if error.sqlstate == DUPLICATE:
            index: Document | None = _indexes.ID_INDEX
            if not error.constraint.startswith(_catalog.PRIMARY_KEY):
                index = self.consult(lambda catalog: _indexes.violated(catalog, self.table, error.constraint))
            if index:
                return self.duplicate(index, document)
        return error.translated(self.transaction is not None, self.kind)
