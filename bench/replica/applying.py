"""How fast a secondary applies what its primary has written.

The two share a machine, so they take turns: apply is stopped while the primary
writes, and each is timed only once the other's LevelDB has come to rest.
"""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench.frame import CpuMeter, Figure, at_least
from bench.frame.settings import NODE
from harness import Cluster, Connection, wait_until
from harness.processes import stopped_process

from .common import PAIR

TABLE = "applying"
ROWS = 40_000
SESSIONS = 8
SINGLE_ROWS = 4_000
ROUNDS = 3
POLL_SECONDS = 0.002
PATIENCE_SECONDS = 120
REST_SECONDS = 0.1

CREATE = "CREATE TABLE notes (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), n int, body text) USING tippy"
INSERT = "INSERT INTO notes (n, body) SELECT n, body FROM source"

# A loop on the server, since a client would slow the primary down.
ONE_BY_ONE = """
    DO $$DECLARE item record; BEGIN
        FOR item IN SELECT * FROM mine LOOP {}; COMMIT; END LOOP;
    END$$
"""
SINGLE_WORKS = {
    "insert": "INSERT INTO notes VALUES (item.id, item.n, item.body)",
    "update": "UPDATE notes SET n = n + 1 WHERE id = item.id",
    "delete": "DELETE FROM notes WHERE id = item.id",
}


class Times(NamedTuple):
    statement: float
    committed: float  # the statement and its commit
    applied: float


def is_at_rest(cluster: Cluster) -> bool:
    meter = CpuMeter(*cluster)
    time.sleep(REST_SECONDS)
    return meter.seconds() < REST_SECONDS / 10


def time_both(cluster: Cluster, primary: Connection, secondary: Connection, write: Callable[[], object]) -> Times:
    wait_until(lambda: is_at_rest(cluster), "the nodes to come to rest", PATIENCE_SECONDS)
    with stopped_process(secondary.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy apply'")):
        began = time.perf_counter()
        with primary.transaction():
            write()
            written = time.perf_counter()
        committed = time.perf_counter()

        position = primary.value("SELECT received FROM tippy.replication")
        wait_until(lambda: is_at_rest(cluster), "the nodes to come to rest", PATIENCE_SECONDS)
        resumed = time.perf_counter()

    # wait_until() pauses for too long.
    while not secondary.value("SELECT remote_lsn >= %s FROM pg_replication_origin_status", [position]):
        if time.perf_counter() - resumed > PATIENCE_SECONDS:
            raise TimeoutError("the secondary does not catch up")
        time.sleep(POLL_SECONDS)
    return Times(written - began, committed - began, time.perf_counter() - resumed)


def copy_in(session: Connection, table: str, text: bytes) -> None:
    with session.cursor().copy(f"COPY {table} (n, body) FROM STDIN".encode()) as copy:
        copy.write(text)


def rows_to_copy(count: int, seed: int) -> bytes:
    generator = random.Random(seed)
    return "".join(f"{n}\t{generator.randbytes(100).hex()}{'x' * 200}\n" for n in range(count)).encode()


def compare(cluster: Cluster) -> Iterator[Figure]:
    text = rows_to_copy(ROWS, seed=1)
    with cluster["sg1"].connect() as primary, cluster["sg2"].connect() as secondary:
        primary.sql("CREATE TEMPORARY TABLE source (n int, body text) USING heap")
        copy_in(primary, "source", text)
        works: list[tuple[str, Callable[[], object]]] = [
            ("insert", lambda: primary.sql(INSERT)),
            ("update", lambda: primary.sql("UPDATE notes SET n = n + 1")),
            ("delete", lambda: primary.sql("DELETE FROM notes")),
            ("COPY", lambda: copy_in(primary, "notes", text)),
        ]
        times: dict[str, list[Times]] = {name: [] for name, _ in works}
        for _ in range(ROUNDS):
            primary.sql(CREATE)
            primary.sql("SELECT tippy.wait_for_replication()")
            for name, write in works:
                times[name].append(time_both(cluster, primary, secondary, write))
            primary.sql("DROP TABLE notes")

    for name, rounds in times.items():
        statement, committed, applied = (ROWS / statistics.median(column) for column in zip(*rounds, strict=True))
        peers = {"primary": committed, "primary, before its commit": statement}
        yield Figure(TABLE, name, "rows/s", applied, peers, at_least(1))


def write_singly(sessions: list[Connection], statement: str) -> None:
    with ThreadPoolExecutor(len(sessions)) as pool:
        for write in [pool.submit(session.sql, ONE_BY_ONE.format(statement)) for session in sessions]:
            write.result()


def compare_singly(cluster: Cluster) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        primary, *sessions = (stack.enter_context(cluster["sg1"].connect()) for _ in range(1 + SESSIONS))
        secondary = stack.enter_context(cluster["sg2"].connect())
        primary.sql(CREATE)
        primary.sql("SELECT tippy.wait_for_replication()")
        for number, session in enumerate(sessions):
            session.sql("CREATE TEMPORARY TABLE mine (id uuid DEFAULT tippy.next_key(), n int, body text) USING heap")
            copy_in(session, "mine", rows_to_copy(SINGLE_ROWS // SESSIONS, seed=number))

        times: dict[str, list[Times]] = {name: [] for name in SINGLE_WORKS}
        for _ in range(ROUNDS):
            for name, statement in SINGLE_WORKS.items():
                write = functools.partial(write_singly, sessions, statement)
                times[name].append(time_both(cluster, primary, secondary, write))

    for name, rounds in times.items():
        _, committed, applied = (SINGLE_ROWS / statistics.median(column) for column in zip(*rounds, strict=True))
        yield Figure(TABLE, f"{name}, a row at a time", "rows/s", applied, {"primary": committed}, at_least(1))


def measure() -> Iterator[Figure]:
    with Cluster(PAIR, NODE) as cluster:
        yield from compare(cluster)
        yield from compare_singly(cluster)
