"""The server's side of a session's transaction."""

import contextlib

from pymongo.errors import ConnectionFailure, PyMongoError

from ._connection import Connection, Settings
from ._deadlines import Deadline, within
from ._failures import TRANSIENT, UNKNOWN_COMMIT, Code, StatementError, failure
from ._names import Table, literal
from ._pool import Pool

# As in MongoDB, a transaction has one snapshot, gives way to a rival writer, and cannot be left open for long.
BEGIN = """
    BEGIN ISOLATION LEVEL REPEATABLE READ;
    SET LOCAL lock_timeout = '250ms';
    SET LOCAL idle_in_transaction_session_timeout = '60s'
"""

# After that, closing the connection has the same effect.
ROLLBACK_SECONDS = 10


class Transaction:
    """It takes a connection at its first statement, and keeps it to the end."""

    def __init__(self, pool: Pool, settings: Settings, begin: str = BEGIN) -> None:
        self._pool = pool
        self._settings = settings
        self._begin = begin
        self._connection: Connection | None = None
        self._ended = False
        self.tables: set[str] = set()

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()
            self._release()

    def connection(self, deadline: Deadline) -> Connection:
        self._check_open()
        if self._connection is None:
            self._connection = self._pool.take(deadline)
            self._connection.configure(self._settings, deadline)
            self._connection.script(self._begin, deadline)
        return self._connection

    def finds(self, table: Table, deadline: Deadline) -> bool:
        """Whether a table exists.  To learn that from a statement's error would cost the transaction."""
        connection = self.connection(deadline)
        if table.sql not in self.tables:
            if connection.script(f"SELECT to_regclass({literal(table.sql)})", deadline).get_value(0, 0) is None:
                return False
            self.tables.add(table.sql)
        return True

    def commit(self, deadline: Deadline) -> None:
        self._check_open()
        try:
            if self._connection:
                # If the server has left already, the outcome is known.
                if self._connection.hung_up:
                    self._connection.close()
                if self._connection.closed:
                    raise aborted()
                self._connection.script("COMMIT", deadline)
        except StatementError as error:
            if error.disconnected:
                raise unknown_outcome(error) from error
            raise error.translated(in_transaction=True) from error
        except ConnectionFailure as error:
            raise unknown_outcome(error) from error
        finally:
            self._release()

    def abort(self) -> None:
        try:
            if self._connection:
                with contextlib.suppress(StatementError, ConnectionFailure):
                    self._connection.script("ROLLBACK", within(ROLLBACK_SECONDS))
        finally:
            self._release()

    def _check_open(self) -> None:
        if self._ended:
            raise aborted()

    def _release(self) -> None:
        connection, self._connection, self._ended = self._connection, None, True
        if connection:
            self._pool.give_back(connection)


def aborted() -> PyMongoError:
    return failure(Code.NoSuchTransaction, "the transaction has been aborted", errorLabels=[TRANSIENT])


def unknown_outcome(error: Exception) -> PyMongoError:
    return ConnectionFailure(f"the transaction may or may not have committed: {error}", [UNKNOWN_COMMIT])
