"""The work that each of the suite's tables measures."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from harness import workspace

from ..frame import Figure, Target, at_least, at_most, interleave, medians, percentile
from .rival import FILLER, HALF_BODY, POOL_BYTES, Rival, Run, noise, piece, repeating, running, small_body

# A shared machine's speed drifts within seconds, so the rivals take many short turns.
ROUNDS = 11

CLIENTS = 4
MANY_CLIENTS = 32
SECONDS = 2
SUSTAINED_SECONDS = 6

CACHED_ROWS = 100_000
COPIED_ROWS = 200_000

# Ten times the default tippy.cache_size.
UNCACHED_ROWS = 10 * 128 * 2**20 // 400

READ = "SELECT * FROM t WHERE id = :id"
READ_ADDED = "SELECT * FROM added WHERE id = :id"
READ_HEAP = "SELECT * FROM plain WHERE id = :id"
INSERT = f"INSERT INTO added (n, body) VALUES (1, {small_body(':any')})"
INSERT_BESIDE = INSERT.replace("added", "t")
UPDATE = f"UPDATE t SET n = n + 1, body = {small_body(':any')} WHERE id = :id"
SCAN = "SELECT sum(n) FROM t"

Work = Callable[[Rival], Run]


def transactions(script: str, seconds: int = 1, clients: int = CLIENTS) -> Work:
    return lambda rival: rival.pgbench(script, seconds, clients)


def scans(times: int) -> Work:
    return lambda rival: rival.statement(SCAN, rival.rows, times)


def compare(table: str, name: str, rivals: Mapping[str, Rival], work: Work, least: float | None) -> Figure:
    runs = interleave({method: functools.partial(work, rival) for method, rival in rivals.items()}, ROUNDS)
    rates = {method: statistics.median(run.rate for run in each) for method, each in runs.items()}
    costs = (f"{method} {statistics.median(run.cpu_us for run in each):.3g}" for method, each in runs.items())
    print(f"{name}, the server's CPU in microseconds a row: {'; '.join(costs)}")
    return Figure(table, name, "rows/s", rates.pop("tippy"), rates, at_least(least) if least else None)


def file_to_copy() -> Path:
    path = workspace().new_directory("copy") / "rows"
    starts = (n * 7919 % (POOL_BYTES - HALF_BODY) for n in range(COPIED_ROWS))
    path.write_text(
        "".join(f"{n}\t1\t{noise()[at : at + HALF_BODY].decode()}{FILLER}\n" for n, at in enumerate(starts))
    )
    return path


def cached(table: str) -> Iterator[Figure]:
    source = file_to_copy()

    def copy(rival: Rival) -> Run:
        rival.server.sql("CHECKPOINT")
        run = rival.statement(f"COPY added FROM '{source}'", COPIED_ROWS)
        rival.server.sql(f"ALTER TABLE added RENAME TO copied_{rival.rounds}")
        rival.rounds += 1
        rival.create("added")
        return run

    with running("tippy", "heap") as rivals:
        for rival in rivals.values():
            rival.fill(CACHED_ROWS)
            rival.server.sql("CREATE TABLE plain (LIKE t INCLUDING INDEXES) USING heap; INSERT INTO plain TABLE t")
            rival.server.sql("VACUUM ANALYZE plain")
            rival.create("added")
        rivals["tippy"].server.sql("SELECT tippy.compact()")
        sizes = {method: rival.disk_mb() for method, rival in rivals.items()}

        yield compare(table, "point read", rivals, transactions(READ), 0.95)
        yield compare(table, "the same of a heap table on each server", rivals, transactions(READ_HEAP), None)
        yield compare(table, "scan", rivals, scans(50), 0.7)
        yield compare(table, "update", rivals, transactions(UPDATE), 0.85)
        yield compare(table, "COPY", rivals, copy, 0.9)
        yield compare(table, "insert", rivals, transactions(INSERT), 0.85)
        yield Figure("server-disk", "100,000 rows, without their index", "MB", sizes.pop("tippy"), sizes, at_most(0.7))


def uncached(table: str) -> Iterator[Figure]:
    """Rounds are longer, since a new session first maps the whole cache, page by page."""
    with running("tippy", "heap") as rivals:
        for rival in rivals.values():
            rival.fill(UNCACHED_ROWS)
        yield compare(table, "point read", rivals, transactions(READ, SECONDS), 0.8)
        yield compare(table, "scan", rivals, scans(2), 0.4)
        yield compare(table, "update", rivals, transactions(UPDATE, SECONDS), 0.7)


def large_values(table: str) -> Iterator[Figure]:
    """The planner would scan tables of so few rows.  Forbidding that makes it compile the one scan that remains."""
    with running("tippy", "heap", "heap, lz4", settings={"enable_seqscan": False, "jit": False}) as rivals:
        for kilobytes in 16, 100:
            body = functools.partial(piece, "prose", length=kilobytes * 1024)
            for rival in rivals.values():
                rival.rows = 0
                rival.fill(16_000 // kilobytes, body)
                rival.create("added")
            insert = f"INSERT INTO added (n, body) VALUES (1, {body(':any')})"
            yield compare(table, f"{kilobytes} kB, read", rivals, transactions(READ), 1.3)
            yield compare(table, f"{kilobytes} kB, insert", rivals, transactions(insert), 2)

        # One round that is long enough for compaction to fall within it, and to fill far more than the cache.
        stalls = rivals["tippy"].stat("buffer_stalls")
        rates = {method: rival.pgbench(insert, SUSTAINED_SECONDS, CLIENTS).rate for method, rival in rivals.items()}
        yield Figure(table, f"100 kB, insert for {SUSTAINED_SECONDS} s", "rows/s", rates.pop("tippy"), rates)
        yield Figure(table, "its waits for the write buffer", "waits", rivals["tippy"].stat("buffer_stalls") - stalls)
        for rival in rivals.values():
            rival.rows = int(rival.server.value("SELECT max(id) FROM added"))
        yield compare(table, "100 kB, read of those rows", rivals, transactions(READ_ADDED), None)


def p99_ms(rival: Rival) -> float:
    """Meanwhile LevelDB compacts the table without pause; heap is left in peace."""
    with rival.server.connect() as session:
        compact = "SELECT tippy.compact()" if rival.is_tippy else "SELECT pg_sleep(0.1)"
        with repeating(lambda: session.sql(compact), 0):
            latencies = rival.latencies_ms(UPDATE, SECONDS, CLIENTS)
    rival.settle()
    return percentile(latencies, 99)


def share_of_waits(rival: Rival) -> float:
    """The percentage of samples in which a writer waits for a lock of tippy's, or for the storage worker."""
    samples: list[bool] = []
    sample = """
        SELECT coalesce(wait_event_type = 'Extension' OR wait_event LIKE 'tippy%', false)
        FROM pg_stat_activity WHERE application_name = 'pgbench' AND state = 'active'
    """
    with rival.server.connect() as session, repeating(lambda: samples.extend(session.column(sample)), 0.02):
        rival.pgbench(INSERT, SECONDS, MANY_CLIENTS)
    return 100 * sum(samples) / len(samples)


def writers(table: str) -> Iterator[Figure]:
    with running("tippy", "heap") as rivals:
        tippy = rivals["tippy"]
        for rival in rivals.values():
            rival.fill(2 * CACHED_ROWS)
            rival.create("added")
        compactions = tippy.stat("reclaims")
        latencies = medians({method: functools.partial(p99_ms, rival) for method, rival in rivals.items()}, ROUNDS)
        if tippy.stat("reclaims") == compactions:
            raise RuntimeError("LevelDB did not compact while the latency was measured")
        yield Figure(table, "p99 of updates during compaction", "ms", latencies.pop("tippy"), latencies, at_most(3))

        # Without the wait for the WAL, nothing paces the writers but the CPU.
        for rival in rivals.values():
            rival.server.reload({"synchronous_commit": False})
        stalls = tippy.stat("buffer_stalls")
        name = f"insert, {MANY_CLIENTS} clients, asynchronous commit"
        yield compare(table, name, rivals, transactions(INSERT, SECONDS, MANY_CLIENTS), 0.85)
        yield Figure(table, "their time in tippy's locks and waits", "%", share_of_waits(tippy), target=at_most(1))
        stalls = tippy.stat("buffer_stalls") - stalls
        yield Figure(table, "their waits for the write buffer", "waits", stalls, target=at_most(0))


def growth(table: str) -> Iterator[Figure]:
    """Both tables are far larger than the caches, which would otherwise be all that is compared."""
    settings = {"tippy.cache_size": "16MB", "shared_buffers": "16MB", "maintenance_work_mem": "4MB"}
    with running("tippy", settings=settings) as small, running("tippy", settings=settings) as large:
        rivals = {"tippy": large["tippy"], "a tenth of the rows": small["tippy"]}
        peaks: dict[str, dict[Work, float]] = {name: {} for name in rivals}
        for rival, rows in zip(rivals.values(), (2_000_000, 200_000), strict=True):
            rival.fill(rows)
            rival.server.restart()

        def cost(name: str, work: Work) -> float:
            def watch() -> None:
                peaks[name][work] = max(peaks[name].get(work, 0), rivals[name].private_mb())

            with repeating(watch, 0.2):
                return work(rivals[name]).cpu_us

        def scan(rival: Rival) -> Run:
            return rival.statement(SCAN, rival.rows, rivals["tippy"].rows // rival.rows)

        def plain_scan(rival: Rival) -> Run:
            return rival.statement(f"SET jit = off; {SCAN}", rival.rows, rivals["tippy"].rows // rival.rows * 3)

        def peak(title: str, without: Work, target: Target | None) -> Figure:
            most = {name: max(mb for work, mb in each.items() if work != without) for name, each in peaks.items()}
            return Figure(table, title, "MB", most.pop("tippy"), most, target)

        for name in rivals:
            cost(name, plain_scan)
        for title, work in {
            "point read": transactions(READ),
            "scan": scan,
            "update": transactions(UPDATE),
            "insert": transactions(INSERT_BESIDE),
        }.items():
            costs = medians({name: functools.partial(cost, name, work) for name in rivals})
            yield Figure(table, title, "µs of CPU a row", costs.pop("tippy"), costs, at_most(1.5))
        yield peak("peak private memory", plain_scan, at_most(1))
        yield peak("the same with `jit = off` for the scan", scan, None)
