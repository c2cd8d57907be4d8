"""Damage and a failing disk give the right rows or an error that names the file."""

import concurrent.futures
import shutil

import psycopg
import pytest

from harness import ServerError, wait_until
from store.helpers import flip_byte, install_probes, stat, store_files
from store.load import Load

ROWS = 20000
FILL = "INSERT INTO t SELECT id, sha512(id::text::bytea) FROM generate_series({}, {}) id"
RIGHT_ROWS = "SELECT count(*) FROM t WHERE body = sha512(id::text::bytea)"


@pytest.fixture
def stopped(make_server):
    """A stopped server whose rows are in one table file, but for the last hundred, which are in LevelDB's log."""
    server = make_server({"autovacuum": False})
    server.sql("CREATE TABLE t (id int PRIMARY KEY, body bytea) USING tippy")
    server.sql(FILL.format(1, ROWS - 100))
    server.restart()
    server.sql(FILL.format(ROWS - 99, ROWS))
    server.stop()
    return server


def the_file(server, pattern):
    [path] = server.store.glob(pattern)
    return path


def flip_middle(path):
    flip_byte(path, path.stat().st_size // 2)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def each_harm(server):
    """Do each harm that a start must notice, yield the name that its report must give, and undo it."""
    aside = server.directory / "aside"
    for pattern in ("leveldb/*.ldb", "leveldb/*.log", "leveldb/MANIFEST-*", "points/*"):
        path = min(server.store.glob(pattern))
        sound = path.read_bytes()
        for harm in (cut_short, flip_middle, lambda path: path.rename(aside)):
            if harm is flip_middle and path.suffix == ".ldb":
                continue
            harm(path)
            yield path.name if path.exists() or "leveldb" in pattern else "tippy/points"
            if not path.exists():
                aside.rename(path)
            path.write_bytes(sound)


def readable_rows(server):
    """Each row is either right or an error."""
    server.sql("""
        CREATE FUNCTION is_readable(wanted int) RETURNS bool LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT (SELECT body FROM t WHERE id = wanted) = sha512(wanted::text::bytea);
            RETURN true;
        EXCEPTION WHEN data_corrupted THEN
            RETURN false;
        END $$
    """)
    return server.value(f"SELECT count(*) FROM generate_series(1, {ROWS}) id WHERE is_readable(id)")


@pytest.mark.parametrize("where", [0, 0.5, 0.999, 1], ids=["first block", "middle", "index", "footer"])
def test_a_flipped_byte_in_a_table_file(stopped, where):
    table = the_file(stopped, "leveldb/*.ldb")
    flip_byte(table, int((table.stat().st_size - 1) * where))
    stopped.start()
    with pytest.raises(psycopg.errors.DataCorrupted, match=f'"tippy/leveldb/{table.name}" is damaged'):
        stopped.sql(RIGHT_ROWS)
    assert any(table.name in problem for problem in stopped.column("SELECT problem FROM tippy.verify('t')"))


def test_rows_beside_the_damage_stay_readable(stopped):
    flip_middle(the_file(stopped, "leveldb/*.ldb"))
    assert ROWS - 200 < readable_rows(stopped.start()) < ROWS


def test_verify_finds_damage_that_the_caches_hide(stopped):
    table = the_file(stopped, "leveldb/*.ldb")
    assert stopped.start().value(RIGHT_ROWS) == ROWS
    for offset in table.stat().st_size // 2, -100:
        flip_byte(table, offset)
        [problem] = stopped.column("SELECT problem FROM tippy.verify('t')")
        assert table.name in problem
        flip_byte(table, offset)
        assert stopped.sql("SELECT * FROM tippy.verify('t')") == []


def test_verify_finds_what_would_keep_the_server_from_starting(stopped):
    stopped.restart({"tippy.sweep_interval": "1h"})
    stopped.sql("UPDATE t SET body = body WHERE id = 1; SELECT tippy.flush()")
    wait_until(lambda: stat(stopped, "obsolete_bytes") == 0, "the old log to go")
    for named in each_harm(stopped):
        [problem] = stopped.column("SELECT problem FROM tippy.verify('t')")
        assert f'{named}"' in problem
    assert stopped.sql("SELECT * FROM tippy.verify('t')") == []
    stopped.restart()
    assert stopped.value(RIGHT_ROWS) == ROWS


def test_a_table_file_deleted_under_a_running_server(stopped):
    table = the_file(stopped, "leveldb/*.ldb")
    stopped.restart({"tippy.sweep_interval": "1h"})
    table.rename(stopped.directory / "aside")
    with pytest.raises(psycopg.errors.DataCorrupted, match=table.name):
        stopped.sql(RIGHT_ROWS)
    [problem] = stopped.column("SELECT problem FROM tippy.verify('t')")
    assert table.name in problem

    (stopped.directory / "aside").rename(table)
    assert stopped.value(RIGHT_ROWS) == ROWS


def test_verify_finds_a_table_file_that_was_deleted_while_open(stopped):
    table = the_file(stopped, "leveldb/*.ldb")
    assert stopped.start().value(RIGHT_ROWS) == ROWS
    table.unlink()
    [problem] = stopped.column("SELECT problem FROM tippy.verify('t')")
    assert table.name in problem


def test_a_store_with_a_damaged_or_missing_file_refuses_to_start(stopped):
    for named in each_harm(stopped):
        with pytest.raises(ServerError, match=f'could not open the tippy store: .*{named}"'):
            stopped.start()

    store = stopped.store
    store.rename(stopped.directory / "aside")
    with pytest.raises(ServerError, match='"tippy/points" holds no point'):
        stopped.start()
    (stopped.directory / "aside").rename(store)

    # The refusals have changed nothing.
    assert stopped.start().value(RIGHT_ROWS) == ROWS


@pytest.mark.parametrize(
    ("pattern", "harm", "least", "most"),
    [
        ("leveldb/*.ldb", flip_middle, ROWS - 200, ROWS - 1),
        ("leveldb/*.ldb", lambda path: path.unlink(), 100, 100),
        ("leveldb/MANIFEST-*", flip_middle, ROWS, ROWS),
        ("points", shutil.rmtree, ROWS, ROWS),
    ],
    ids=["damaged table", "missing table", "damaged manifest", "missing points"],
)
def test_salvage_keeps_what_can_be_read(stopped, pattern, harm, least, most):
    harm(the_file(stopped, pattern))
    stopped.restart({"tippy.salvage": True})
    assert "tippy.salvage is on" in stopped.log()
    stopped.restart({"tippy.salvage": False})
    readable = readable_rows(stopped)
    assert least <= readable <= most

    stopped.sql("DELETE FROM t WHERE ctid = ANY (ARRAY(SELECT ctid FROM tippy.verify('t')))")
    stopped.sql("SELECT tippy.compact()")
    assert stopped.value(RIGHT_ROWS) == readable
    assert stopped.sql("SELECT * FROM tippy.verify('t')") == []


def test_a_compaction_that_meets_damage_stops_writes_and_spreads_nothing(stopped):
    stopped.start().sql("CREATE TABLE other USING tippy AS SELECT 1 AS id")
    table = min(store_files(stopped, "*.ldb"))
    flip_middle(table)
    install_probes(stopped)
    compact = "SELECT probe_compact(oid) FROM pg_database WHERE datname = current_database()"
    with pytest.raises(psycopg.errors.DataCorrupted, match=table.name):
        stopped.sql(compact)
    stopped.wait_for_log(f"WARNING: .*{table.name}")
    with pytest.raises(psycopg.errors.DataCorrupted, match=table.name):
        stopped.sql("INSERT INTO other VALUES (2)")
    assert stopped.column("TABLE other") == [1]

    stopped.sql("CHECKPOINT")
    stopped.restart({"tippy.salvage": True})
    stopped.sql("INSERT INTO other VALUES (2)")
    stopped.sql(compact)
    assert stopped.column("TABLE other") == [1, 2]


def test_an_unknown_format_is_refused(stopped):
    marker, point = stopped.directory / "TIPPY_VERSION", the_file(stopped, "points/*")
    for path, other in ((marker, "2\n"), (point, point.read_text().replace("tippy store 1", "tippy store 2"))):
        sound = path.read_text()
        path.write_text(other)
        with pytest.raises(ServerError, match=f'{path.name}" .* format 2, but this version of tippy reads format 1'):
            stopped.start()
        path.write_text(sound)
    assert stopped.start().value(RIGHT_ROWS) == ROWS


def test_a_wal_record_of_an_unknown_format_is_refused(make_server):
    server = make_server()
    install_probes(server)
    server.sql("SELECT probe_log_future_record()")
    server.kill()
    with pytest.raises(ServerError, match=r"tippy WAL record at \S+ has format 2"):
        server.start()


def fill_until_refused(server, error, message):
    """Returns the number of rows that were acknowledged before."""
    server.sql("CREATE TABLE t (id int PRIMARY KEY, body bytea) USING tippy")
    rows = 0
    with server.connect() as session, pytest.raises(error, match=message):
        while True:
            session.sql(FILL.format(rows + 1, rows + 100))
            rows += 100
    return rows


def test_a_full_disk_refuses_writes_until_there_is_room(faults):
    server = faults.server
    load = Load(server)
    with load.running():
        load.advance(30)
    server.sql("SELECT tippy.flush()")

    with concurrent.futures.ThreadPoolExecutor() as pool, faults.disk("full"):
        rows = fill_until_refused(server, psycopg.errors.DiskFull, r'"tippy/\S+": No space left on device')
        with pytest.raises(psycopg.errors.DiskFull):
            server.sql("SELECT tippy.flush()")
        assert server.value("SELECT count(md5(body)) FROM stored") == server.value("SELECT count(*) FROM oracle")
        checkpoint = pool.submit(server.sql, "CHECKPOINT")
    checkpoint.result()

    server.wait_for_log("the tippy store can be written again")
    with load.running():
        load.advance(30)
    server.restart()
    load.check()
    assert server.value(RIGHT_ROWS) == rows


def test_a_shutdown_on_a_full_disk_leaves_the_rows_to_recovery(faults):
    server = faults.server
    with faults.disk("full"):
        rows = fill_until_refused(server, psycopg.errors.DiskFull, "No space left on device")
        server.stop()
        assert "could not close the tippy store" in server.log()
        with pytest.raises(ServerError, match="No space left on device"):
            server.start()
    assert rows > 0
    assert server.start().value(RIGHT_ROWS) == rows


def test_a_failed_fsync_is_never_forgotten(faults):
    server = faults.server
    with faults.disk("broken"):
        rows = fill_until_refused(server, psycopg.errors.IoError, r'could not fsync file "tippy/\S+"')
    with pytest.raises(psycopg.errors.IoError):
        server.sql("SELECT tippy.flush()")
    server.restart()
    assert server.value(RIGHT_ROWS) == rows


def test_a_cancelled_vacuum_full_keeps_the_rows_and_no_garbage(make_server):
    server = make_server({"tippy.cache_size": "1MB", "tippy.sweep_interval": "1h"})
    server.sql("""
        CREATE TABLE t (id int PRIMARY KEY, body bytea) USING tippy;
        CREATE FUNCTION gate(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN id; END';
        CREATE INDEX ON t (gate(id)) WHERE id = 1;
    """)
    server.sql(FILL.format(1, ROWS))
    server.sql("SELECT tippy.compact()")
    size = stat(server, "disk_bytes")

    # The index keeps it from ever finishing; the last cancel comes after all rows are copied.
    with server.connect() as blocker, server.connect() as session, concurrent.futures.ThreadPoolExecutor() as pool:
        blocker.sql("SELECT pg_advisory_lock(1)")
        for milliseconds in (1, 3, 10, 30):
            with pytest.raises(psycopg.errors.QueryCanceled):
                server.sql("VACUUM FULL t", options=f"-c statement_timeout={milliseconds}")
            assert server.value(RIGHT_ROWS) == ROWS
        rewrite = pool.submit(session.sql, "VACUUM FULL t")
        wait_until(lambda: server.value("SELECT count(*) FROM pg_locks WHERE NOT granted"), "the rewrite to wait")
        session.cancel()
        assert isinstance(rewrite.exception(), psycopg.errors.QueryCanceled)

    server.sql("SELECT tippy.flush()")
    assert stat(server, "disk_bytes") > size * 1.9
    server.sql("SELECT tippy.compact()")
    assert stat(server, "disk_bytes") < size * 1.02
    assert server.value(RIGHT_ROWS) == ROWS
    assert server.sql("SELECT * FROM tippy.verify('t')") == []
