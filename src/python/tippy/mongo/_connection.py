"""One connection to the server.

Statements go straight to psycopg's wrapper of libpq.  Their parameters and
results are bytes already, and a cursor's adapters would cost more than the
server takes to find a document.
"""

import contextlib
import logging
import os
import selectors
import threading
import time
from collections.abc import Sequence

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from pymongo.errors import ConfigurationError, NetworkTimeout

from ._deadlines import Deadline
from ._failures import DISCONNECTED, StatementError

# Values for the server's settings, by name.
Settings = dict[str, str]

BINARY = 1
BYTEA = 17
FAILED = int(ExecStatus.FATAL_ERROR)
ONE_ROW = int(ExecStatus.SINGLE_TUPLE)
IDLE = int(TransactionStatus.IDLE)
MOST_PREPARED = 256
CANCEL_SECONDS = 5.0
CANCEL_AGAIN_SECONDS = 0.25

SET_UP = """
    SET default_transaction_isolation = 'read committed';
    SET standard_conforming_strings = on;
    SET client_min_messages = warning;
    SET jit = off;
    SELECT current_database(), getdatabaseencoding(), to_regprocedure('tippy.doc_id(jsonb)')
"""

logger = logging.getLogger("tippy.mongo")


def value(result: PGresult, row: int = 0, column: int = 0) -> bytes:
    """A value that is not null."""
    found = result.get_value(row, column)
    assert found is not None
    return found


class Connection:
    """For one thread at a time.  After anything but an error from the server, it is closed.

    "silence" is how many seconds the server may leave a statement unanswered.
    """

    def __init__(self, conninfo: str, silence: float | None) -> None:
        self._owner = psycopg.connect(conninfo, autocommit=True, client_encoding="utf8")
        self._owner.add_notice_handler(lambda notice: logger.warning("%s", notice.message_primary))
        self._libpq = self._owner.pgconn
        self._socket = self._libpq.socket
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._process = os.getpid()
        self._silence = silence
        self._prepared: dict[tuple[str, int], bytes] = {}
        self._settings: Settings = {}
        self._deadline: Deadline = None
        self._canceller: threading.Thread | None = None
        self._cancelled_at = 0.0
        self.busy = False
        self.closed = False

    def set_up(self, deadline: Deadline) -> None:
        result = self.script(SET_UP, deadline)
        database, encoding = value(result).decode(), value(result, 0, 1).decode()
        if result.get_value(0, 2) is None:
            raise ConfigurationError(
                f'the database "{database}" lacks tippy; run CREATE EXTENSION tippy there, or name another with dbname'
            )
        if encoding != "UTF8":
            raise ConfigurationError(f'the database "{database}" has the encoding {encoding}; documents need UTF8')

    @property
    def address(self) -> tuple[str, int]:
        return self._owner.info.host, self._owner.info.port

    @property
    def idle(self) -> bool:
        return not self.closed and self._libpq.transaction_status == IDLE

    @property
    def hung_up(self) -> bool:
        """A server has nothing to say to an idle client but farewell."""
        return bool(self._selector.select(0))

    def close(self) -> None:
        # After a fork, the session is still the parent's.
        if not self.closed and self._process == os.getpid():
            self.closed = True
            if self.busy:
                self._cancel()
            self._selector.close()
            self._owner.close()

    def configure(self, settings: Settings, deadline: Deadline) -> None:
        """Have these settings in force, in place of those of the last call."""
        if settings != self._settings:
            resets = [f"RESET {name}" for name in self._settings]
            self.script(";".join(resets + [f"SET {name} = '{to}'" for name, to in settings.items()]), deadline)
            self._settings = settings

    def script(self, statements: str, deadline: Deadline) -> PGresult:
        """Run statements without parameters.  The result is that of the last, as text."""
        try:
            self._begin(deadline)
            self._libpq.send_query(statements.encode())
            return self._finish()
        except BaseException as error:
            raise self._failed(error) from None

    def run(self, statement: str, parameters: Sequence[bytes], deadline: Deadline, prepare: bool = False) -> PGresult:
        """Run a statement, whose result is binary.  The parameters are of type bytea, and it need not use them all."""
        try:
            if prepare:
                count = len(parameters)
                name = self._prepared.get((statement, count)) or self._prepare(statement, count, deadline)
                self._begin(deadline)
                self._libpq.send_query_prepared(name, parameters, [BINARY] * count, BINARY)
            else:
                self._send(statement, parameters, deadline)
            return self._finish()
        except BaseException as error:
            raise self._failed(error) from None

    def start(self, statement: str, parameters: Sequence[bytes], deadline: Deadline) -> None:
        """Start a query of one column, for read().  The server gets no further ahead than the socket holds."""
        try:
            self._send(statement, parameters, deadline)
            self._libpq.set_single_row_mode()
            self._flush()
        except BaseException as error:
            raise self._failed(error) from None

    def read(self, most_rows: int, most_bytes: int, deadline: Deadline) -> list[bytes]:
        """The next rows.  The connection stays busy until they have all been read."""
        rows: list[bytes] = []
        self._deadline = deadline
        try:
            while (len(rows) < most_rows and most_bytes > 0) or self._canceller:
                result = self._next_result()
                if result is None or result.status != ONE_ROW:
                    self._conclude(result)
                    break
                rows.append(value(result))
                most_bytes -= len(rows[-1])
        except BaseException as error:
            raise self._failed(error) from None
        return rows

    def _send(self, statement: str, parameters: Sequence[bytes], deadline: Deadline) -> None:
        self._begin(deadline)
        count = len(parameters)
        self._libpq.send_query_params(statement.encode(), parameters, [BYTEA] * count, [BINARY] * count, BINARY)

    def _prepare(self, statement: str, count: int, deadline: Deadline) -> bytes:
        if len(self._prepared) == MOST_PREPARED:
            self.script("DEALLOCATE ALL", deadline)
            self._prepared.clear()
        name = b"mongo%d" % len(self._prepared)
        self._begin(deadline)
        self._libpq.send_prepare(name, statement.encode(), [BYTEA] * count)
        self._finish()
        self._prepared[statement, count] = name
        return name

    def _begin(self, deadline: Deadline) -> None:
        if self.closed:
            raise StatementError(DISCONNECTED, "the connection is closed")
        self._deadline = deadline
        self.busy = True

    def _finish(self) -> PGresult:
        self._flush()
        return self._conclude(self._next_result())

    def _conclude(self, result: PGresult | None) -> PGresult:
        """Read on to the end of the answer.  A commit can fail after its statement has succeeded."""
        assert result is not None
        while result.status != FAILED and (following := self._next_result()) is not None:
            result = following
        error = StatementError.of(result) if result.status == FAILED else None
        if error and error.disconnected:
            raise error
        while error and self._next_result() is not None:
            pass
        self.busy = False

        # A request to cancel that is still on its way would hit the next statement.
        if self._canceller:
            self._canceller.join(CANCEL_SECONDS)
            if self._canceller.is_alive():
                self.close()
            self._canceller = None
        if error:
            raise error
        return result

    def _failed(self, error: BaseException) -> BaseException:
        if self.busy:
            self.close()
        if isinstance(error, psycopg.Error):
            return StatementError(DISCONNECTED, str(error))
        return error

    def _flush(self) -> None:
        while self._libpq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _next_result(self) -> PGresult | None:
        while self._libpq.is_busy():
            self._wait()
        return self._libpq.get_result()

    def _wait(self) -> None:
        """Wait for the socket, and take in what has arrived.  At the deadline, cancel the statement."""
        while True:
            left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
            silent = left is None or (self._silence is not None and self._silence < left)
            if self._selector.select(self._silence if silent else left):
                self._libpq.consume_input()
                return
            if self._canceller is None:
                self._cancelled_at = time.monotonic()
            if silent or time.monotonic() > self._cancelled_at + CANCEL_SECONDS:
                raise NetworkTimeout("the server did not answer in time; a write may or may not have happened")

            # A server ignores a request that overtakes its statement.
            self._cancel()
            self._deadline = time.monotonic() + CANCEL_AGAIN_SECONDS

    def _cancel(self) -> None:
        """libpq waits without limit for the server to take the request, so it gets a thread."""

        def send() -> None:
            with contextlib.suppress(psycopg.Error):
                request.cancel()

        if self._canceller is None or not self._canceller.is_alive():
            # No thread can start once the interpreter is shutting down.
            with contextlib.suppress(psycopg.Error, RuntimeError):
                request = self._libpq.get_cancel()
                thread = threading.Thread(target=send, daemon=True)
                thread.start()
                self._canceller = thread
