"""A client's connections, which its threads take turns with."""

import math
import os
import queue
import threading
import time
import weakref
from collections import deque

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import PGconn, Ping
from pymongo.errors import InvalidOperation, PyMongoError, ServerSelectionTimeoutError, WaitQueueTimeoutError

from ._configuration import Configuration
from ._connection import Connection
from ._deadlines import Deadline, Patience, block_deadline, within
from ._failures import Code, StatementError, failure

BATCH_BYTES = 16 * 2**20
CONNECT_SECONDS = 20


def is_refusal(conninfo: str, error: Exception) -> bool:
    """Whether it was neither absence nor a lack of room that kept a server from accepting a connection."""
    busy = any(words in str(error) for words in ("too many", "slots are reserved", "timeout expired"))
    return not busy and PGconn.ping(conninfo.encode()) in (Ping.OK, Ping.NO_ATTEMPT)


class Pool:
    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        self._closed = False

        # The tables that have been seen to be collections.
        self.collections: set[str] = set()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._idle: list[Connection] = []
        self._streams: set[weakref.ref[Stream]] = set()

        # A semaphore that finalizers may use.
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(self.configuration.pool_size):
            self._turns.put(None)

        # Last, so that no other thread of a forked child sees the parent's connections.
        self._process = os.getpid()

    def deadline(self, milliseconds: int | None = None) -> Deadline:
        """For a call that begins now, and may have a limit of its own."""
        deadline = block_deadline.get() or within(self.configuration.call_seconds)
        return within(milliseconds / 1000, deadline) if milliseconds else deadline

    def take(self, deadline: Deadline) -> Connection:
        """A connection, to be given back."""
        if self._process != os.getpid():
            self._start_afresh()
        seconds = self.configuration.queue_seconds
        try:
            self._turns.get(timeout=seconds if deadline is None else max(min(seconds, deadline - time.monotonic()), 0))
        except queue.Empty:
            size = self.configuration.pool_size
            raise WaitQueueTimeoutError(f"all {size} connections stayed in use; raise maxPoolSize") from None
        try:
            return self.take_extra(deadline)
        except BaseException:
            self._turns.put(None)
            raise

    def give_back(self, connection: Connection) -> None:
        self.give_back_extra(connection)
        self._turns.put(None)

    def take_extra(self, deadline: Deadline) -> Connection:
        """A connection beyond the pool's size, for a caller whose own transaction may hold the last turn."""
        patience = None
        refusals = 0
        while True:
            if connection := self._reuse():
                return connection
            patience = patience or Patience(self.configuration.selection_seconds, deadline)
            conninfo = self._conninfo(patience.end - time.monotonic())
            try:
                return self._connect(conninfo, deadline)
            except (psycopg.OperationalError, StatementError) as error:
                # One refusal may come from a server that has only just started.
                refusals += is_refusal(conninfo, error)
                if refusals == 2:
                    raise failure(Code.AuthenticationFailed, str(error)) from error
                if not patience.pause():
                    raise ServerSelectionTimeoutError(str(error)) from error

    def give_back_extra(self, connection: Connection) -> None:
        if connection.idle and not self._closed and len(self._idle) < self.configuration.pool_size:
            self._idle.append(connection)
        else:
            connection.close()

    def _reuse(self) -> Connection | None:
        if self._closed:
            raise InvalidOperation("Cannot use MongoClient after close")
        if self._process != os.getpid():
            self._start_afresh()
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if not connection.hung_up:
                return connection
            connection.close()

    def _conninfo(self, seconds: float) -> str:
        given = conninfo_to_dict(self.configuration.conninfo)
        return make_conninfo("", **({"connect_timeout": math.ceil(min(max(seconds, 1), CONNECT_SECONDS))} | given))

    def _connect(self, conninfo: str, deadline: Deadline) -> Connection:
        connection = Connection(conninfo, self.configuration.silence_seconds)
        try:
            connection.set_up(deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def hand_over(self, stream: "Stream") -> None:
        """Let a stream keep a connection from take(), as an extra one: open cursors must not starve other calls."""
        self._streams.add(weakref.ref(stream, self._streams.discard))
        self._turns.put(None)

    def streams(self, table: str | None = None) -> list["Stream"]:
        streams = [reference() for reference in self._streams.copy()] if self._process == os.getpid() else []
        return [stream for stream in streams if stream and table in (None, stream.table)]

    def close(self) -> None:
        self._closed = True
        for stream in self.streams():
            stream.close(InvalidOperation("Cannot use MongoClient after close"))
        while self._idle:
            self._idle.pop().close()


class Stream:
    """The rows of a query.  While some are unread, it has a connection, and the server holds a lock on "table"."""

    def __init__(self, rows: list[bytes], source: tuple[Pool, Connection] | None = None, table: str = "") -> None:
        self.rows = deque(rows)
        self.table = table
        self._source = source
        self._error: PyMongoError | None = None
        self._lock = threading.RLock()

    def __del__(self) -> None:
        self.close()

    @property
    def exhausted(self) -> bool:
        return not (self.rows or self._source or self._error)

    def fill(self, most_rows: int, deadline: Deadline) -> None:
        """Add to self.rows, unless there are no more."""
        with self._lock:
            if self._source:
                pool, connection = self._source
                try:
                    self.rows += connection.read(most_rows, BATCH_BYTES, deadline)
                except StatementError as error:
                    self.close(error.translated())
                except BaseException:
                    self.close(InvalidOperation("the cursor was interrupted; run its query again"))
                    raise
                if self._source and not connection.busy:
                    self._source = None
                    pool.give_back_extra(connection)
            if self._error and not self.rows:
                raise self._error

    def drain(self, deadline: Deadline) -> None:
        """Read all the rest into memory."""
        with self._lock:
            while self._source:
                self.fill(BATCH_BYTES, deadline)

    def close(self, error: PyMongoError | None = None) -> None:
        """End the query.  "error" is for a reader that comes to the rows that were cut off."""
        with self._lock:
            if self._source:
                self._source[1].close()
                self._source, self._error = None, error
