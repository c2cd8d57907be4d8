"""A server with one table, and the ways to drive and to watch it."""

import base64
import concurrent.futures
import contextlib
import functools
import random
import re
import string
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness import Server, workspace
from harness.server import Settings

POOL_BYTES = 2**20

# With a bigint and an integer, these make a row of 400 bytes.
HALF_BODY = 192
FILLER = "x" * HALF_BODY

# The pools are constants only in a plan that is kept.
SETTINGS: Settings = {
    "fsync": True,
    "shared_buffers": None,
    "max_prepared_transactions": None,
    "max_worker_processes": None,
    "plan_cache_mode": "force_generic_plan",
}

POOL_FUNCTION = """
    CREATE FUNCTION pool(wanted text) RETURNS bytea IMMUTABLE LANGUAGE plpgsql
        AS $$BEGIN RETURN (SELECT bytes || '' FROM pools WHERE name = wanted); END$$
"""


@functools.cache
def noise() -> bytes:
    """Text in which nothing repeats."""
    return base64.b64encode(random.Random(1).randbytes(POOL_BYTES))[:POOL_BYTES]


@functools.cache
def prose() -> bytes:
    """Words whose frequencies follow Zipf's law; pglz and LZ4 both leave a little over half."""
    rng = random.Random(2)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 12))) for _ in range(1000)]
    text = " ".join(rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=POOL_BYTES // 4))
    return text.encode()[:POOL_BYTES]


def piece(pool: str, start: str, length: int) -> str:
    """SQL for some text of a pool, from a start that may be any number."""
    offset = f"(({start})::int8 * 7919 % {POOL_BYTES - length})::int + 1"
    return f"convert_from(substr(pool('{pool}'), {offset}, {length}), 'UTF8')"


def small_body(start: str) -> str:
    return f"{piece('noise', start, HALF_BODY)} || '{FILLER}'"


@dataclass(frozen=True)
class Run:
    """What some operations took.  The CPU time is the whole server's."""

    operations: float
    seconds: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return self.operations / self.seconds

    @property
    def cpu_us(self) -> float:
        return self.cpu_seconds * 1e6 / self.operations


class Rival:
    """The method is "tippy", "heap", or "heap, lz4".  A heap server does not load tippy."""

    def __init__(self, method: str, settings: Settings | None = None) -> None:
        self.is_tippy = method == "tippy"
        chosen = dict(SETTINGS) | dict(settings or {})
        if not self.is_tippy:
            chosen = {name: value for name, value in chosen.items() if not name.startswith("tippy.")}
            chosen["shared_preload_libraries"] = None
        if "lz4" in method:
            chosen["default_toast_compression"] = "lz4"
        self.server = Server(chosen, name="bench")
        self.rows = 0
        self.rounds = 0

    def start(self) -> None:
        self.server.start()
        if self.is_tippy:
            self.server.sql("CREATE EXTENSION tippy")
        self.server.sql(f"CREATE TABLE pools (name text, bytes bytea); {POOL_FUNCTION}")
        self.server.sql("INSERT INTO pools VALUES ('noise', %b), ('prose', %b)", [noise(), prose()])

    def create(self, table: str = "t") -> None:
        self.server.sql(f"""
            DROP TABLE IF EXISTS {table};
            CREATE TABLE {table} (id bigserial PRIMARY KEY, n int, body text)
                USING {"tippy" if self.is_tippy else "heap"}
        """)

    def fill(self, rows: int, body: Callable[[str], str] = small_body) -> None:
        """Bring table t to so many rows."""
        if self.rows == 0:
            self.create()
        self.server.sql(f"INSERT INTO t SELECT i, 1, {body('i')} FROM generate_series({self.rows + 1}, {rows}) i")
        self.server.sql("SELECT setval(pg_get_serial_sequence('t', 'id'), %s)", [rows])
        self.server.sql("VACUUM ANALYZE t")
        self.server.sql("CHECKPOINT")
        self.rows = rows
        self.settle()

    def cpu_seconds(self) -> float:
        """Of all its processes, those that have ended too."""
        postmaster, *children = self.server.processes()
        total = sum(postmaster.cpu_times()[:4])
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(child.cpu_times()[:2])
        return float(total)

    def settle(self, most_seconds: int = 30) -> float:
        """Wait for background work to end, so that it does not fall into a rival's turn.  Returns cpu_seconds()."""
        used = self.cpu_seconds()
        for _ in range(most_seconds * 10):
            time.sleep(0.1)
            before, used = used, self.cpu_seconds()
            if abs(used - before) < 0.005:
                break
        return used

    def drive(self, script: str, seconds: int, clients: int, *options: str) -> str:
        """Returns pgbench's report.  In the script, :id is a random row's and :any is any number."""
        self.rounds += 1
        report: str = self.server.run(
            *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=-", f"--random-seed={self.rounds}"),
            *(f"--time={seconds}", f"--client={clients}", *options),
            stdin=f"\\set id random(1, {max(self.rows, 1)})\n\\set any random(1, {POOL_BYTES})\n{script};\n",
        ).stdout
        return report

    def pgbench(self, script: str, seconds: int, clients: int) -> Run:
        before = self.cpu_seconds()
        report = self.drive(script, seconds, clients)
        done, rate = (float(n) for n in re.findall(r"(?:actually processed: |tps = )([\d.]+)", report))
        return Run(done, done / rate, self.settle() - before)

    def statement(self, query: str, operations: int, times: int = 1) -> Run:
        before = self.cpu_seconds()
        with self.server.connect() as session:
            began = time.monotonic()
            for _ in range(times):
                session.sql(query)
            seconds = time.monotonic() - began
        return Run(operations * times, seconds, self.settle() - before)

    def latencies_ms(self, script: str, seconds: int, clients: int) -> list[float]:
        directory = workspace().new_directory("latencies")
        self.drive(script, seconds, clients, "--log", f"--log-prefix={directory}/log")
        return [int(line.split()[2]) / 1000 for log in directory.iterdir() for line in log.read_text().splitlines()]

    def stat(self, column: str) -> int:
        return int(self.server.value(f"SELECT {column} FROM tippy.store_stats()"))

    def private_mb(self) -> float:
        """Of all its processes together.  Shared memory has a fixed size."""
        total = 0
        for process in self.server.processes():
            with contextlib.suppress(OSError):
                total += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())))
        return total / 1024

    def disk_mb(self) -> float:
        """Of table t, without its index."""
        stored = self.stat("disk_bytes") if self.is_tippy else 0
        return (int(self.server.value("SELECT pg_table_size('t')")) + stored) / 2**20


@contextlib.contextmanager
def running(*methods: str, settings: Settings | None = None) -> Iterator[dict[str, Rival]]:
    with contextlib.ExitStack() as stack:
        rivals = {method: Rival(method, settings) for method in methods}
        for rival in rivals.values():
            stack.callback(rival.server.close)
            rival.start()
        yield rivals


@contextlib.contextmanager
def repeating(action: Callable[[], object], pause: float) -> Iterator[None]:
    """Do something again and again in the background."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            action()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        work = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        work.result()
