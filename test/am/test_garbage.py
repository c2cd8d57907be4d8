"""Values go when nothing refers to them, and not before."""

import psycopg
import pytest

from am.helpers import NOISE, problems, start, stored, wait_until_blocked
from harness import Server, wait_until
from harness.processes import stopped_process
from store.helpers import make_standby, stat, wait_for_replay

FILL = "INSERT INTO {} SELECT n, noise(n, n % 2 * 100) FROM generate_series(1, 100) n"
DIGEST = "SELECT count(*), md5(string_agg(body, '' ORDER BY id)) FROM {}"


@pytest.fixture(scope="module")
def busy_janitor(probe):
    """A server whose janitor and autovacuum hardly rest, so that one that takes too much is caught at it."""
    settings = {"tippy.sweep_interval": "10ms", "autovacuum_naptime": 1, "default_table_access_method": "tippy"}
    with Server(settings | {"allow_in_place_tablespaces": True}, name="janitor") as server:
        server.sql("CREATE EXTENSION tippy", options="-c default_table_access_method=heap")
        server.sql(probe["functions"])
        server.sql("CREATE TABLESPACE elsewhere LOCATION ''")
        yield server


@pytest.fixture
def home(busy_janitor):
    busy_janitor.create_database("home", extension=False)
    database = busy_janitor.database("home")
    database.sql("CREATE EXTENSION tippy", options="-c default_table_access_method=heap")
    database.sql(NOISE)
    database.sql("CREATE TABLE t (id int PRIMARY KEY, body text)")
    database.sql(FILL.format("t"))
    yield database
    busy_janitor.drop_database("home")


def database_oid(server, name):
    return server.value("SELECT oid FROM pg_database WHERE datname = %s", [name])


def wait_for_spaces(server, count, database="home"):
    oid = database if isinstance(database, int) else database_oid(server, database)
    wait_until(lambda: server.value("SELECT spaces(%s)", [oid]) == count, f"{count} spaces to remain")


def let_janitor_pass(server):
    """Drop a table and see it swept, twice, so that one whole round began after the call."""
    for _ in range(2):
        server.sql("CREATE TABLE bait AS SELECT 1; DROP TABLE bait")
        wait_for_spaces(server, 0, "postgres")


@pytest.mark.parametrize(
    ("script", "spaces"),
    [
        ("DROP TABLE t", 0),
        ("TRUNCATE t", 0),
        ("DROP EXTENSION tippy CASCADE", 0),
        ("ALTER TABLE t SET ACCESS METHOD heap", 0),
        ("VACUUM FULL t", 1),
        ("ALTER TABLE t ALTER id TYPE bigint", 1),
        ("ALTER TABLE t SET TABLESPACE elsewhere", 1),
        ("BEGIN; CREATE TABLE u AS TABLE t; ROLLBACK", 1),
        ("BEGIN; ALTER TABLE t SET TABLESPACE elsewhere; ROLLBACK", 1),
        ("BEGIN; CREATE TABLE u AS TABLE t; PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'", 1),
        ("CREATE TEMPORARY TABLE u AS TABLE t", 1),
        ("CREATE TABLESPACE brief LOCATION ''; CREATE TABLE u TABLESPACE brief AS TABLE t; DROP TABLE u;"
         "DROP TABLESPACE brief", 1),
    ],
)  # fmt: skip
def test_spaces_of_files_that_are_gone_are_swept(busy_janitor, home, script, spaces):
    before = home.sql(DIGEST.format("t"))
    home.psql(script)
    wait_for_spaces(busy_janitor, spaces)
    if spaces:
        let_janitor_pass(busy_janitor)
        assert home.sql(DIGEST.format("t")) == before
        assert problems(home) == []


def test_spaces_in_use_are_not_swept(busy_janitor, home, cleanup):
    expected = home.sql(DIGEST.format("t"))
    home.sql("CREATE TABLE truncated AS TABLE t")
    home.psql("BEGIN; CREATE TABLE prepared AS TABLE t; PREPARE TRANSACTION 'p'")
    session = cleanup.enter_context(home.connect())
    session.sql("CREATE TEMPORARY TABLE near AS TABLE t; CREATE TEMPORARY TABLE far TABLESPACE elsewhere AS TABLE t")
    session.sql("BEGIN; CREATE TABLE uncommitted AS TABLE t; TRUNCATE truncated")
    let_janitor_pass(busy_janitor)
    home.sql("COMMIT PREPARED 'p'")
    for table in "prepared", "near", "far", "uncommitted":
        assert session.sql(DIGEST.format(table)) == expected
        assert session.sql("SELECT * FROM tippy.verify(%s)", [table]) == []
    session.sql("ROLLBACK")
    assert problems(home) == []


@pytest.mark.parametrize("options", ["STRATEGY wal_log", "STRATEGY file_copy"])
def test_a_clone_owns_its_values(busy_janitor, home, options):
    home.sql("CREATE UNLOGGED TABLE u TABLESPACE elsewhere AS TABLE t")
    expected = home.sql(DIGEST.format("t"))
    template = database_oid(busy_janitor, "home")
    busy_janitor.sql(f"CREATE DATABASE clone TEMPLATE home {options}")
    clone = busy_janitor.database("clone")

    home.sql("UPDATE t SET body = 'template'")
    assert clone.sql(DIGEST.format("t")) == expected
    busy_janitor.drop_database("home")
    wait_for_spaces(busy_janitor, 0, template)
    assert clone.sql(DIGEST.format("u")) == expected
    clone.sql("UPDATE t SET id = -id")
    clone.sql("VACUUM t")
    assert problems(clone) == []
    busy_janitor.drop_database("clone")


def test_clones_and_sweeps_survive_a_crash_and_reach_a_standby(make_server):
    primary = make_server({"allow_in_place_tablespaces": True})
    standby = make_standby(make_server, primary)
    home = primary.create_database("home")
    home.sql(NOISE + "; CREATE TABLE t (id int PRIMARY KEY, body text) USING tippy;" + FILL.format("t"))
    primary.sql("CREATE TABLESPACE elsewhere LOCATION ''")
    primary.sql("CREATE DATABASE clone TEMPLATE home")
    primary.database("clone").psql("""
        ALTER TABLE t SET TABLESPACE elsewhere;
        DELETE FROM t WHERE id > 50;
        VACUUM t;
    """)
    expected = home.sql(DIGEST.format("t WHERE id <= 50"))
    primary.restart(mode="immediate")
    wait_for_replay(primary, standby)

    for server in primary, standby:
        clone = server.database("clone")
        assert clone.sql(DIGEST.format("t")) == expected
        assert stored(clone, "t") == {"row": 50, "large": 25, "handle": 25}
        assert problems(clone) == []


def test_a_clone_that_was_made_without_tippy_says_so(make_server):
    server = make_server()
    server.create_database("home").sql("CREATE TABLE t USING tippy AS SELECT 1 AS id")
    server.restart({"shared_preload_libraries": None})
    server.sql("CREATE DATABASE clone TEMPLATE home")
    server.restart({"shared_preload_libraries": "tippy"})
    with pytest.raises(psycopg.errors.DataCorrupted, match="copied from a template while tippy was not in shared_pre"):
        server.database("clone").sql("TABLE t")
    assert problems(server.database("clone")) == [("t", "(0,1)", "row is missing from LevelDB")]

    server.drop_database("clone")
    server.sql("CREATE DATABASE clone TEMPLATE home")
    assert server.database("clone").column("TABLE t") == [1]


def test_a_database_moves_with_its_rows(busy_janitor, home):
    expected = home.sql(DIGEST.format("t"))
    busy_janitor.sql("ALTER DATABASE home SET TABLESPACE elsewhere")
    home.sql("CREATE TABLE u TABLESPACE pg_default AS TABLE t")
    let_janitor_pass(busy_janitor)
    assert home.sql(DIGEST.format("t")) == home.sql(DIGEST.format("u")) == expected
    assert problems(home) == []


def test_a_tablespace_that_is_not_mounted_loses_nothing(busy_janitor, home):
    home.sql("ALTER TABLE t SET TABLESPACE elsewhere; CHECKPOINT")
    [mount] = (busy_janitor.directory / "pg_tblspc").iterdir()
    away = mount.rename(busy_janitor.directory / "away")
    let_janitor_pass(busy_janitor)
    away.rename(mount)
    assert problems(home) == []


def test_autovacuum_comes_to_a_table_whose_updates_are_all_hot(home):
    """Pruning hides such updates from autovacuum, and so does ANALYZE, unless tippy corrects their counts."""
    home.sql("""
        CREATE TABLE counter (id int PRIMARY KEY, n int)
            WITH (fillfactor = 30, autovacuum_enabled = off, autovacuum_vacuum_threshold = 1500);
        INSERT INTO counter SELECT generate_series(1, 20), 0
    """)
    with home.connect() as session:
        for _ in range(100):
            session.sql("UPDATE counter SET n = n + 1")
        session.sql("SELECT pg_stat_force_next_flush()")
        session.sql("ANALYZE counter")
    assert home.value("SELECT pg_relation_size('counter')") <= 4 * 8192
    assert stored(home, "counter") == {"row": 2020}
    home.sql("ALTER TABLE counter RESET (autovacuum_enabled)")
    wait_until(lambda: stored(home, "counter") == {"row": 20}, "autovacuum to sweep")


def test_disk_use_levels_off_under_autovacuum_alone(make_server):
    server = make_server({"autovacuum_naptime": 1, "autovacuum_vacuum_cost_delay": 0, "tippy.sweep_interval": "100ms"})
    server.sql(NOISE)
    server.sql("""
        CREATE TABLE t (id int PRIMARY KEY, n int, body text) USING tippy;
        INSERT INTO t SELECT n, 0, noise(n, 40) FROM generate_series(1, 5000) n
    """)
    live = server.value("SELECT sum(bytes)::bigint FROM tippy.stored_values('t')")

    def wait_for_disk(limit, what):
        def below():
            server.sql("CHECKPOINT")
            return stat(server, "disk_bytes") < limit

        wait_until(below, what)

    for _ in range(3):
        for _ in range(5):
            server.sql("UPDATE t SET n = n + 1")
        wait_until(lambda: stored(server, "t") == {"row": 5000}, "autovacuum to sweep")
        wait_for_disk(3 * live, "updates to give back their space")
    server.sql("DROP TABLE t")
    wait_for_disk(live / 4, "DROP TABLE to give back its space")


def test_a_write_in_flight_is_not_swept(tippy_db, cleanup):
    """The waiting update has put its values, but has no stub."""
    tippy_db.sql("CREATE TABLE t (id int, body text); INSERT INTO t VALUES (1)")
    holder, waiter = (cleanup.enter_context(tippy_db.connect()) for _ in range(2))
    holder.sql("BEGIN; SELECT FROM t FOR UPDATE")
    update = start(waiter, "UPDATE t SET body = noise(1, 200)")
    wait_until_blocked(tippy_db, waiter)
    tippy_db.sql("VACUUM t")
    assert stored(tippy_db, "t") == {"row": 2, "large": 1, "handle": 1}
    holder.sql("COMMIT")
    update.result()
    assert problems(tippy_db) == []


def test_what_a_sweep_spares_still_counts_as_dead(tippy_db, heap_db, cleanup):
    """The waiting update, in another database, holds back the watermark but no snapshot here."""
    heap_db.sql("CREATE TABLE t USING tippy AS SELECT 1 AS id")
    holder, waiter = (cleanup.enter_context(heap_db.connect()) for _ in range(2))
    holder.sql("BEGIN; SELECT FROM t FOR UPDATE")
    update = start(waiter, "UPDATE t SET id = 2")
    wait_until_blocked(heap_db, waiter)
    with tippy_db.connect() as session:
        session.sql("CREATE TABLE u WITH (autovacuum_enabled = off) AS SELECT generate_series(1, 100) AS id")
        session.sql("BEGIN; INSERT INTO u SELECT generate_series(1, 500); ROLLBACK")

        def dead_after_vacuum():
            for statement in "SELECT pg_stat_force_next_flush()", "VACUUM u", "SELECT pg_stat_force_next_flush()":
                session.sql(statement)
            return session.value("SELECT pg_stat_get_dead_tuples('u'::regclass)"), stored(tippy_db, "u")["row"]

        spared = dead_after_vacuum()
        holder.sql("COMMIT")
        update.result()
        assert (spared, dead_after_vacuum()) == ((500, 600), (0, 100))


def test_what_a_canceled_sweep_leaves_still_counts_as_dead(tippy_db):
    """Only the sweep needs the storage worker, so heap's part is over when VACUUM waits for that."""
    with tippy_db.connect() as session:

        def counts():
            session.sql("SELECT pg_stat_force_next_flush()")
            return session.sql("SELECT n_dead_tup, vacuum_count FROM pg_stat_user_tables WHERE relname = 't'")[0]

        session.sql("CREATE TABLE t WITH (autovacuum_enabled = off) AS SELECT generate_series(1, 100) AS id")
        session.sql("BEGIN; INSERT INTO t SELECT generate_series(1, 500); ROLLBACK")
        assert counts() == (500, 0)
        with stopped_process(stat(tippy_db, "worker_pid")):
            vacuum = start(session, "VACUUM t")
            wait_until(lambda: tippy_db.value("SELECT pg_stat_get_vacuum_count('t'::regclass)"), "heap's part")
            session.cancel()
            assert isinstance(vacuum.exception(), psycopg.errors.QueryCanceled)
        assert (counts(), stored(tippy_db, "t")) == ((500, 1), {"row": 600})
        session.sql("VACUUM t")
        assert (counts(), stored(tippy_db, "t")) == ((0, 2), {"row": 100})


def test_a_failed_write_does_not_hold_back_sweeps(tippy_db):
    tippy_db.sql("CREATE TABLE t (id int); INSERT INTO t VALUES (1); CREATE TABLE u (id int)")
    with tippy_db.connect() as holder, tippy_db.connect(options="-c lock_timeout=10") as failer:
        holder.sql("BEGIN; SELECT FROM t FOR UPDATE")
        failer.sql("BEGIN; SAVEPOINT s")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            failer.sql("UPDATE t SET id = 2")
        failer.sql("ROLLBACK TO s")
        tippy_db.psql("BEGIN; INSERT INTO u VALUES (1); ROLLBACK; VACUUM u")
        assert stored(tippy_db, "u") == {}


def test_a_sweep_of_many_rows_needs_little_memory(tippy_db):
    tippy_db.sql("CREATE TABLE t WITH (autovacuum_enabled = off) AS SELECT generate_series(1, 60000) AS id")
    tippy_db.sql("DELETE FROM t WHERE id % 3 = 0")
    output = tippy_db.psql("SET maintenance_work_mem = '1MB'; SET log_temp_files = 0; SET client_min_messages = log;"
                           "VACUUM t")  # fmt: skip
    assert "temporary file" in output
    assert stored(tippy_db, "t") == {"row": 40000}
    assert problems(tippy_db) == []


def test_compact_removes_what_a_crash_left(make_server, probe):
    server = make_server()
    server.sql(probe["functions"] + NOISE)
    server.sql("CREATE TABLE t (id int, body text) USING tippy; CREATE UNLOGGED TABLE u (LIKE t) USING tippy")
    server.sql(FILL.format("t") + ";" + FILL.format("u"))
    session = server.connect()
    session.sql("BEGIN; CREATE TABLE orphan USING tippy AS TABLE t; UPDATE t SET body = body || 'x'")
    server.sql("CHECKPOINT")
    server.restart(mode="immediate")
    session.close()

    server.sql("SELECT tippy.compact()")
    assert server.value("SELECT spaces(%s)", [database_oid(server, "postgres")]) == 1
    assert stored(server, "t") == {"row": 100, "large": 50, "handle": 50}
    assert problems(server) == []


@pytest.mark.parametrize(("kind", "what"), [(1, "row"), (2, "large value"), (3, "handle")])
def test_a_missing_value_is_reported(make_server, probe, kind, what):
    server = make_server()
    server.sql(probe["functions"] + NOISE)
    server.sql("CREATE TABLE t USING tippy AS SELECT noise(1, 200) AS body")
    server.sql("SELECT lose_value('t', %s)", [kind])
    assert server.sql("SELECT * FROM tippy.verify('t')") == [("(0,1)", f"{what} is missing from LevelDB")]
    if what != "handle":
        server.restart()
        with pytest.raises(psycopg.errors.DataCorrupted, match=f'{what} .* of table "t" is missing from LevelDB'):
            server.sql("TABLE t")


def test_autovacuum_freezes_and_analyzes(home):
    home.sql("CREATE TABLE log (n int) WITH (autovacuum_freeze_min_age = 0, autovacuum_freeze_table_age = 0)")
    created = home.value("SELECT relfrozenxid::text::bigint FROM pg_class WHERE relname = 'log'")
    writer = home.value("WITH w AS (INSERT INTO log SELECT generate_series(1, 2000)) SELECT txid_current()")
    assert created < writer
    done = """
        SELECT relfrozenxid::text::bigint > %s AND EXISTS (SELECT FROM pg_stats WHERE tablename = 'log')
        FROM pg_class WHERE relname = 'log'
    """
    wait_until(lambda: home.value(done, [writer]), "autovacuum to freeze and analyze")
    assert home.value("SELECT sum(n) FROM log") == 2001000


def test_autovacuum_sweeps_a_table_that_only_grows_just_once(make_server):
    server = make_server({"autovacuum_naptime": 1, "log_min_messages": "debug2"})
    server.sql("""
        CREATE TABLE grows (id int) USING tippy WITH (
            autovacuum_vacuum_insert_threshold = 1, autovacuum_vacuum_insert_scale_factor = 0,
            autovacuum_vacuum_threshold = 1, autovacuum_vacuum_scale_factor = 0)
    """)
    for vacuums in 1, 2:
        server.sql("INSERT INTO grows SELECT generate_series(1, 10)")
        enough = f"SELECT pg_stat_get_autovacuum_count('grows'::regclass) >= {vacuums}"
        wait_until(lambda enough=enough: server.value(enough), "autovacuum")
    server.sql("DELETE FROM grows")
    server.wait_for_log('"grows": removed [1-9]')
    assert server.log().count('"grows": removed 0 values') == 1
