"""Backends read LevelDB's tables themselves, and whatever happens to the files they get the right rows."""

import concurrent.futures
import os
import random
import threading

import psutil
import psycopg
import pytest

from harness import wait_until
from harness.processes import stopped_process
from store.helpers import (
    VALUE_MAX,
    flip_byte,
    install_probes,
    make_key,
    make_standby,
    put,
    random_key,
    stat,
    store_files,
    wait_for_replay,
)

ROWS = 30000
SETTINGS = {"autovacuum": False, "tippy.cache_size": "1MB", "max_parallel_workers_per_gather": 0}
BODY = "sha512(int8send(id + {0} * 1000000::int8)) || sha512(int8send(id)) || repeat('x', 100)::bytea"
IS_RIGHT = f"body = {BODY.format('version')}"
RIGHT_ROWS = f"SELECT count(*) FROM t WHERE {IS_RIGHT}"
UPDATE = f"UPDATE t SET version = version + 1, body = {BODY.format('(version + 1)')}"


def fill(server):
    server.sql("CREATE TABLE t (id int PRIMARY KEY, version int, body bytea) USING tippy")
    server.sql(f"INSERT INTO t SELECT id, 0, {BODY.format(0)} FROM generate_series(1, {ROWS}) id")


@pytest.fixture
def filled(make_server):
    """All rows are in table files, and they are many times the cache."""
    server = make_server(SETTINGS)
    fill(server)
    server.sql("SELECT tippy.compact()")
    server.restart()
    return server


def open_tables(session):
    descriptors = f"/proc/{session.info.backend_pid}/fd"
    return [path for path in (f"{descriptors}/{n}" for n in os.listdir(descriptors)) if ".ldb" in os.readlink(path)]


def test_reads_need_no_worker_and_few_reads_of_files(filled):
    ids = random.Random(1).sample(range(1, ROWS + 1), 500)
    point_reads = f"SELECT count(*) FROM unnest(%s::int[]) wanted WHERE (SELECT {IS_RIGHT} FROM t WHERE id = wanted)"
    with filled.connect() as session:
        assert session.value(RIGHT_ROWS) == ROWS

        def reads_for(query, params=None):
            before = stat(session, "direct_reads")
            with stopped_process(stat(session, "worker_pid")):
                session.sql("SET tippy.store_timeout = 100")
                result = session.value(query, params)
                session.sql("RESET tippy.store_timeout")
            return result, stat(session, "direct_reads") - before

        found, reads = reads_for(point_reads, [ids])
        assert found == len(ids) and len(ids) / 2 < reads < 1.5 * len(ids)

        # The rows fill a thousand blocks.
        found, reads = reads_for(RIGHT_ROWS)
        assert found == ROWS and reads < 250
        session.sql("BEGIN")
        session.sql(f"DECLARE c SCROLL CURSOR FOR SELECT {IS_RIGHT} FROM t; MOVE ALL IN c")
        before = stat(session, "direct_reads")
        assert session.column("FETCH BACKWARD ALL IN c") == [True] * ROWS
        assert stat(session, "direct_reads") - before < 250

        session.sql("COMMIT; SET tippy.direct_reads = off")
        before = stat(session, "direct_reads")
        assert session.value(RIGHT_ROWS) == ROWS
        assert stat(session, "direct_reads") == before


def test_values_of_every_size_under_keys_of_every_shape(make_server):
    """Tiny values make large filters, and those that compress well put many blocks under one filter."""
    server = make_server(SETTINGS)
    install_probes(server)
    rng = random.Random(2)
    values = {
        key: rng.randbytes(rng.choice([0, 1, 400, 9000])) for key in sorted({random_key(rng) for _ in range(800)})
    }
    values |= {make_key(storage=7, clock=i): b"" for i in range(20000)}
    values |= {make_key(storage=8, clock=i): bytes([i % 256]) * 3000 for i in range(1000)}
    values |= {make_key(storage=9, clock=i): rng.randbytes(VALUE_MAX) for i in range(5)}
    put(server, values)
    server.sql("SELECT probe_compact(1), probe_compact(4294967295)")
    server.restart()

    absent = [make_key(storage=7, clock=5, part=1), make_key(storage=6), make_key(storage=10)]
    with server.connect() as session:
        assert [session.value("SELECT probe_get(%s)", [key]) for key in absent] == [None] * len(absent)
        with stopped_process(stat(session, "worker_pid")):
            session.sql("SET tippy.store_timeout = 100")
            assert session.sql("SELECT * FROM probe_get_many(%b)", [list(values)]) == list(values.items())
            wanted = rng.sample(sorted(values), 2000)
            found = session.column("SELECT probe_get(key) FROM unnest(%b::bytea[]) key", [wanted])
            assert found == [values[key] for key in wanted]


@pytest.mark.local_disk
def test_a_session_outlives_its_files_and_keeps_none_of_their_space(filled):
    with filled.connect() as session:
        for change in (f"{UPDATE} WHERE id % 3 = 0", "VACUUM FULL t", "SELECT pg_terminate_backend({worker}, 60000)"):
            assert session.value(RIGHT_ROWS) == ROWS
            filled.sql(change.replace("{worker}", str(stat(filled, "worker_pid"))))
            filled.sql("SELECT tippy.compact()")
        assert session.value(RIGHT_ROWS) == ROWS
        with stopped_process(stat(session, "worker_pid")):
            assert session.value(RIGHT_ROWS) == ROWS

        # The same name, and other rows.
        filled.sql("DROP TABLE t")
        filled.sql("SELECT tippy.compact()")
        assert open_tables(session)
        wait_until(lambda: not any(os.stat(path).st_size for path in open_tables(session)), "the files to be emptied")
        fill(filled)
        assert session.value(RIGHT_ROWS) == ROWS


@pytest.mark.local_disk
def test_a_hard_link_keeps_a_removed_table_whole(filled):
    table = store_files(filled, "*.ldb")[0]
    contents = table.read_bytes()
    (filled.directory / "link").hardlink_to(table)
    filled.sql("DROP TABLE t")
    filled.sql("SELECT tippy.compact()")
    wait_until(lambda: not table.exists(), "the table to go")
    assert (filled.directory / "link").read_bytes() == contents


@pytest.mark.local_disk
def test_more_tables_than_descriptors(make_server):
    server = make_server(SETTINGS | {"max_files_per_process": 64, "tippy.cache_size": "4MB"})
    install_probes(server)
    rng = random.Random(3)
    values = {make_key(clock=i): rng.randbytes(100000) for i in range(80)}
    with server.connect() as session:
        # Measuring moves the newest values to a table of their own.
        for key, value in values.items():
            put(session, {key: value})
            session.sql("SELECT FROM probe_spaces()")
        assert len(store_files(server, "*.ldb")) >= len(values)
        for _ in range(2):
            assert [session.value("SELECT probe_get(%s)", [key]) for key in values] == list(values.values())
        assert len(open_tables(session)) > 20
        assert psutil.Process(session.info.backend_pid).num_fds() <= 64 + 10


@pytest.mark.local_disk
def test_a_session_lists_only_the_tables_around_its_reads(make_server):
    """With this cache it lists 64 of each level."""
    server = make_server(SETTINGS)
    install_probes(server)
    rng = random.Random(5)
    values = {make_key(clock=i): rng.randbytes(34000) for i in range(400)}
    with server.connect() as session:
        for key, value in values.items():
            put(session, {key: value})
            session.sql("SELECT FROM probe_spaces()")
        levels = stat(session, "level_files")
        assert sum(levels) >= len(values)

        # Each batch of tables costs a miss, and the trips that fetch the list.
        for keys in list(values), list(reversed(values)):
            before = stat(session, "worker_requests")
            assert all(session.value("SELECT probe_get(%s)", [key]) == values[key] for key in keys)
            assert stat(session, "worker_requests") - before < len(values) / 3
            assert len(open_tables(session)) <= sum(min(count, 64) for count in levels) < len(values) / 2
        assert all(session.value("SELECT probe_get(%s)", [key]) == values[key] for key in rng.sample(list(values), 100))
        listed = "SELECT total_bytes FROM pg_backend_memory_contexts WHERE name = 'tippy tables'"
        assert session.value(listed) < 144 * len(values)


@pytest.mark.local_disk
def test_no_flipped_byte_gives_a_wrong_row(make_server):
    """Most flips are near the end, among the filters, the index and the footer."""
    server = make_server(SETTINGS)
    server.sql("CREATE TABLE t (id int, version int, body bytea) USING tippy")
    server.sql(f"INSERT INTO t SELECT id, 0, {BODY.format(0)} FROM generate_series(1, 600) id")
    server.sql("CREATE TABLE flood USING tippy AS SELECT repeat('x', 400) FROM generate_series(1, 0)")
    server.restart()
    [table] = store_files(server, "*.ldb")
    rng = random.Random(4)
    size = table.stat().st_size
    refused = 0
    with server.connect() as session:
        for offset in [*rng.sample(range(size), 10), *rng.sample(range(size - 2000, size), 20), *range(-48, -38)]:
            session.sql("BEGIN; INSERT INTO flood SELECT repeat('x', 400) FROM generate_series(1, 1500); ROLLBACK")
            flip_byte(table, offset)
            try:
                assert server.value(RIGHT_ROWS) == 600
            except psycopg.errors.DataCorrupted:
                refused += 1
            flip_byte(table, offset)
            server.sql("SELECT FROM tippy.verify('t')")
    assert refused > 0 and stat(server, "direct_reads") > 100


def test_readers_on_a_primary_and_a_standby_among_updates_and_compactions(make_server):
    primary = make_server(SETTINGS | {"hot_standby_feedback": True, "max_standby_streaming_delay": -1})
    fill(primary)
    standby = make_standby(make_server, primary)
    done = threading.Event()

    def read(server, seed):
        rng = random.Random(seed)
        with server.connect() as session:
            while not done.wait(0.01):
                first = rng.randrange(ROWS - 500)
                assert session.value(f"{RIGHT_ROWS} AND id > {first} AND id <= {first + 500}") == 500

    with concurrent.futures.ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, server, seed) for seed, server in enumerate([primary, primary, standby])]
        try:
            for step in range(4):
                primary.sql(f"{UPDATE} WHERE id % 5 = {step}")
                primary.sql("SELECT tippy.compact()")
        finally:
            done.set()
        for reader in readers:
            reader.result()

    wait_for_replay(primary, standby)
    primary.kill()
    for server in primary.start(), standby:
        assert server.value(RIGHT_ROWS) == ROWS
        assert stat(server, "direct_reads") > 0
