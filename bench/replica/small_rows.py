"""Rows of 100 bytes from one client of one server, against MongoDB's documents.

The client is Python, through drivers whose protocol code is in C: psycopg2 with
prepared statements, and PyMongo.  The servers' own processor time shows how
much of the difference is the drivers', and heap how much is PostgreSQL's.
"""

import abc
import contextlib
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import psycopg2
import pymongo

from bench.frame import CpuMeter, Figure, at_least, interleave
from bench.frame.settings import DURABLE
from harness import Server
from harness.daemon import Daemon
from harness.mongo import Mongod

TABLE = "small-rows"
OPERATIONS = ("insert", "read", "update", "delete")
VALUE_BYTES = 100
ROUNDS = 6
ROWS = {False: 800, True: 250}  # in a round, by whether each write is synced


class Client(abc.ABC):
    """Each operation returns the number of rows that it met."""

    daemon: Daemon

    @abc.abstractmethod
    def insert(self, key: int, value: str) -> int: ...

    @abc.abstractmethod
    def read(self, key: int, value: str) -> int: ...

    @abc.abstractmethod
    def update(self, key: int, value: str) -> int: ...

    @abc.abstractmethod
    def delete(self, key: int, value: str) -> int: ...


class SqlClient(Client):
    def __init__(self, server: Server, connection: Any, synced: bool) -> None:
        self.daemon = server
        connection.autocommit = True
        self._cursor = connection.cursor()
        self._cursor.execute("SET synchronous_commit = %s", [synced])
        self._cursor.execute("""
            PREPARE put AS INSERT INTO notes VALUES ($1, $2);
            PREPARE get AS SELECT id, body FROM notes WHERE id = $1;
            PREPARE change AS UPDATE notes SET body = $2 WHERE id = $1;
            PREPARE remove AS DELETE FROM notes WHERE id = $1
        """)

    def _run(self, query: str, *parameters: object) -> int:
        self._cursor.execute(query, parameters)
        return int(self._cursor.rowcount)

    def insert(self, key: int, value: str) -> int:
        return self._run("EXECUTE put(%s, %s)", key, value)

    def read(self, key: int, value: str) -> int:
        self._run("EXECUTE get(%s)", key)
        return len(self._cursor.fetchall())

    def update(self, key: int, value: str) -> int:
        return self._run("EXECUTE change(%s, %s)", key, value)

    def delete(self, key: int, value: str) -> int:
        return self._run("EXECUTE remove(%s)", key)


class MongoClient(Client):
    def __init__(self, mongod: Mongod, client: "pymongo.MongoClient[dict[str, Any]]", synced: bool) -> None:
        self.daemon = mongod
        self._notes = client.bench.get_collection("notes", write_concern=pymongo.WriteConcern(w=1, j=synced))

    def insert(self, key: int, value: str) -> int:
        return int(self._notes.insert_one({"_id": key, "body": value}).acknowledged)

    def read(self, key: int, value: str) -> int:
        return int(self._notes.find_one({"_id": key}) is not None)

    def update(self, key: int, value: str) -> int:
        return self._notes.update_one({"_id": key}, {"$set": {"body": value}}).modified_count

    def delete(self, key: int, value: str) -> int:
        return self._notes.delete_one({"_id": key}).deleted_count


def run_round(client: Client, keys: Iterator[int], count: int) -> dict[str, tuple[float, float]]:
    """For each operation, how many ran in a second, and the server's microseconds for each."""
    batch = list(itertools.islice(keys, count))
    generator = random.Random(batch[0])
    results = {}
    for name in OPERATIONS:
        operation: Callable[[int, str], int] = getattr(client, name)
        rows = [(key, generator.randbytes(VALUE_BYTES // 2).hex()) for key in batch]
        meter = CpuMeter(client.daemon)
        began = time.perf_counter()
        met = sum(itertools.starmap(operation, rows))
        results[name] = count / (time.perf_counter() - began), 1e6 * meter.seconds() / count
        if met != count:
            raise RuntimeError(f"{client.daemon.name} did {met} of {count} operations {name!r}")
        generator.shuffle(batch)
    return results


def compare(clients: dict[str, Client], synced: bool) -> Iterator[Figure]:
    rounds = interleave(
        {name: functools.partial(run_round, c, itertools.count(), ROWS[synced]) for name, c in clients.items()}, ROUNDS
    )

    def middle(operation: str, part: int) -> dict[str, float]:
        return {name: statistics.median(each[operation][part] for each in rounds[name]) for name in clients}

    for operation in OPERATIONS:
        if synced and operation == "read":
            continue
        work = f"{operation}, synced" if synced else operation
        rates, costs = middle(operation, 0), middle(operation, 1)
        yield Figure(TABLE, work, "operations/s", rates.pop("tippy"), rates, at_least(2))
        yield Figure(f"{TABLE}-cpu", work, "µs", costs.pop("tippy"), costs)


def open_clients(stack: contextlib.ExitStack, server: Server, mongod: Mongod, synced: bool) -> dict[str, Client]:
    def sql_client(method: str) -> Client:
        connection = psycopg2.connect(server.database(method).conninfo)
        return SqlClient(server, stack.enter_context(contextlib.closing(connection)), synced)

    mongo_client = MongoClient(mongod, stack.enter_context(mongod.client()), synced)
    return {"tippy": sql_client("tippy"), "MongoDB": mongo_client, "heap": sql_client("heap")}


def measure() -> Iterator[Figure]:
    with Server(DURABLE) as server, Mongod(on_disk=True) as mongod:
        for method in ("tippy", "heap"):
            server.create_database(method).sql(f"CREATE TABLE notes (id int PRIMARY KEY, body text) USING {method}")

        # The harness's first segment of WAL has holes, which make its syncs dearer.
        server.sql("SELECT pg_switch_wal()")
        for synced in (False, True):
            with contextlib.ExitStack() as stack:
                yield from compare(open_clients(stack, server, mongod, synced), synced)
