"""Building, stopping, changing, dumping and dropping views on a single server."""

import datetime

import psycopg
import pytest

from harness import wait_until
from view.helpers import as_text, assert_equal, create_view, status, wait_for_view, wait_queue_empty, workers

JOIN = {"joined": "SELECT a.n, b.label FROM a JOIN b USING (n)"}


@pytest.fixture
def joined(db):
    db.sql(
        """CREATE TABLE a USING tippy AS SELECT n, 0 AS spare FROM generate_series(1, 500) n;
           CREATE TABLE b USING tippy AS SELECT n, 'b' || n AS label FROM generate_series(1, 500) n"""
    )
    create_view(db, "joined", JOIN["joined"])
    assert_equal(db, JOIN)
    return db


def test_the_first_build_neither_blocks_nor_misses_a_writer(db):
    db.sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    with db.connect() as early, db.connect() as prepared:
        early.sql("BEGIN; INSERT INTO t VALUES (2)")
        prepared.sql(f"BEGIN; INSERT INTO t VALUES (3); PREPARE TRANSACTION '{db.dbname}'")
        create_view(db, "v", "TABLE t")
        db.sql("INSERT INTO t VALUES (4)")
        with pytest.raises(psycopg.errors.QueryCanceled, match='timed out waiting for view "v"'):
            db.sql("SELECT tippy.wait_for_view('v', '100 ms')")
        assert db.sql("SELECT state, lag FROM tippy.views") == [("building", None)]
        early.sql("INSERT INTO t VALUES (5); COMMIT")
        prepared.sql(f"COMMIT PREPARED '{db.dbname}'")
    wait_for_view(db, "v")
    assert db.column("TABLE v ORDER BY n") == [1, 2, 3, 4, 5]


def test_transactions_arrive_whole_in_any_order_and_unasked(joined):
    with joined.connect() as slow:
        slow.sql("BEGIN; INSERT INTO a VALUES (601); INSERT INTO b VALUES (601, 'slow')")
        joined.sql("INSERT INTO a VALUES (602); INSERT INTO b VALUES (602, 'fast')")
        wait_until(lambda: joined.column("SELECT label FROM joined WHERE n > 600") == ["fast"])
        slow.sql(f"PREPARE TRANSACTION '{joined.dbname}'")
    joined.sql(f"COMMIT PREPARED '{joined.dbname}'")
    wait_until(lambda: joined.column("SELECT label FROM joined WHERE n > 600 ORDER BY n") == ["slow", "fast"])
    joined.sql("TRUNCATE b")
    wait_until(lambda: joined.sql("TABLE joined") == [])


def rows_touched(db):
    """By all sessions that have ended, the worker's included."""
    [worker] = workers(db)
    db.sql("SELECT pg_terminate_backend(%s, 60000)", [worker])
    return db.value(
        """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0) + n_tup_ins + n_tup_upd + n_tup_del)
           FROM pg_stat_all_tables WHERE relname IN ('joined', 'extremes', 'view_state')"""
    )


def test_work_is_in_proportion_to_the_change_also_after_a_restart(joined):
    create_view(joined, "extremes", "SELECT min(n), max(n), avg(n) FROM a")
    wait_for_view(joined, "extremes")
    before = rows_touched(joined)
    assert before > 2000

    joined.sql("DELETE FROM a WHERE n IN (1, 500); INSERT INTO a VALUES (7)")
    wait_for_view(joined, "joined")
    wait_for_view(joined, "extremes")
    assert rows_touched(joined) - before < 300
    assert joined.sql("SELECT min, max FROM extremes") == [(2, 499)]


def test_rows_that_stay_the_same_are_not_written_again(joined):
    versions = "SELECT ctid::text, xmin::text FROM joined ORDER BY n"
    before = joined.sql(versions)
    for statement in ("UPDATE a SET spare = 1", "VACUUM FULL b", "REFRESH MATERIALIZED VIEW joined"):
        joined.sql(statement)
        wait_for_view(joined, "joined")
        assert joined.sql(versions) == before


def test_lag_shows_while_a_view_is_held_up_and_others_go_on(joined):
    create_view(joined, "other", "SELECT n FROM a")
    lag = "SELECT lag FROM tippy.views WHERE name = 'joined'"
    assert joined.value(lag) == datetime.timedelta(0)
    with joined.connect() as blocker:
        blocker.sql("BEGIN; CREATE INDEX ON joined (label)")
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="Commit first"):
            with blocker.transaction():
                wait_for_view(blocker, "joined")
        joined.sql("INSERT INTO a VALUES (1)")
        wait_for_view(joined, "other")
        assert joined.value(lag) > datetime.timedelta(0)
        blocker.sql("COMMIT")
    assert_equal(joined, JOIN)
    assert joined.value(lag) == datetime.timedelta(0)


def test_a_failing_row_stops_its_view_alone(joined):
    inverse = {"inverse": "SELECT 1000 / n AS inverse FROM a"}
    create_view(joined, "inverse", inverse["inverse"])
    assert_equal(joined, inverse)

    joined.sql("INSERT INTO a VALUES (0), (1)")
    wait_until(lambda: status(joined, "inverse") == ("stopped", "division by zero"))
    with pytest.raises(psycopg.errors.DivisionByZero, match='view "inverse" has stopped: division by zero'):
        wait_for_view(joined, "inverse")
    assert "view public.inverse has stopped" in joined.column("SELECT problem FROM tippy.check()")
    joined.sql("INSERT INTO a VALUES (2)")
    assert_equal(joined, JOIN)
    assert joined.value("SELECT count(*) FROM inverse") == 500

    joined.sql("DELETE FROM a WHERE n = 0")
    assert_equal(joined, inverse)
    assert status(joined, "inverse") == ("running", None)


def test_a_view_has_its_owners_rights(joined):
    owner, stranger = f"{joined.dbname}_owner", f"{joined.dbname}_stranger"
    joined.sql(
        f"""CREATE ROLE {owner} LOGIN; CREATE ROLE {stranger} LOGIN; GRANT CREATE ON SCHEMA public TO {owner};
            GRANT SELECT (n) ON b TO {owner};
            CREATE FUNCTION who(int) RETURNS text LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN current_user; END';
            CREATE FUNCTION climb(int) RETURNS text LANGUAGE plpgsql IMMUTABLE
                AS $$ BEGIN RETURN set_config('role', 'postgres', false); END $$"""
    )
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="table b"):
        create_view(joined, "mine", "SELECT label FROM b", user=owner)
    create_view(joined, "mine", "SELECT n, who(n) FROM b", user=owner)
    wait_for_view(joined, "mine")
    assert joined.column("SELECT DISTINCT who FROM mine") == [owner]

    create_view(joined, "climber", "SELECT climb(n) FROM b", user=owner)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="security-restricted"):
        wait_for_view(joined, "climber")
    for statement in ("TABLE mine", "SELECT tippy.drop_view('mine')", "REFRESH MATERIALIZED VIEW mine"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            joined.sql(statement, user=stranger)
    with pytest.raises(psycopg.errors.WrongObjectType):
        joined.sql("DELETE FROM mine")

    for take, give, why in [
        (f"REVOKE SELECT ON b FROM {owner}", f"GRANT SELECT ON b TO {owner}", "permission denied"),
        ("ALTER TABLE b ENABLE ROW LEVEL SECURITY", "ALTER TABLE b DISABLE ROW LEVEL SECURITY", "row-level security"),
    ]:
        joined.sql(f"{take}; INSERT INTO b VALUES (-1)")
        with pytest.raises(psycopg.Error, match=why):
            wait_for_view(joined, "mine", user=owner)
        assert joined.sql("SELECT FROM mine WHERE n = -1") == []
        assert status(joined, "mine", user=stranger) == ("stopped", "only the view's owner may see why")
        joined.sql(f"{give}; DELETE FROM b WHERE n = -1")
        wait_for_view(joined, "mine")


def test_ddl_that_would_break_a_view_is_refused(joined):
    joined.sql(
        """CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n + 1;
           CREATE FUNCTION g(n int) RETURNS int IMMUTABLE RETURN -n;
           CREATE OPERATOR !! (FUNCTION = g, RIGHTARG = int);
           CREATE TABLE parts (n int) PARTITION BY LIST (n);
           CREATE TABLE plain (n int)"""
    )
    create_view(joined, "mapped", "SELECT f(n), !! n AS g FROM parts")
    for statement in (
        "DROP TABLE a",
        "ALTER TABLE b DROP label",
        "ALTER TABLE b ALTER label TYPE varchar(9)",
        "ALTER TABLE b SET ACCESS METHOD heap",
        "ALTER TABLE b SET UNLOGGED",
        "CREATE TABLE child () INHERITS (a) USING heap",
        "CREATE TABLE part PARTITION OF parts FOR VALUES IN (1) USING heap",
        "ALTER TABLE parts ATTACH PARTITION plain FOR VALUES IN (1)",
        "CREATE SCHEMA s CREATE TABLE child () INHERITS (public.a) USING heap",
        "EXPLAIN ANALYZE CREATE MATERIALIZED VIEW w USING tippy_view AS TABLE a LIMIT 1",
        "ALTER FUNCTION g VOLATILE",
        "DROP FUNCTION f",
        "ALTER FUNCTION f VOLATILE",
        "CREATE OR REPLACE FUNCTION f(n int) RETURNS int RETURN n",
        "DROP INDEX joined_view_row_hash_idx",
        "ALTER MATERIALIZED VIEW joined SET ACCESS METHOD heap",
        "REFRESH MATERIALIZED VIEW joined WITH NO DATA",
    ):
        with pytest.raises((psycopg.errors.FeatureNotSupported, psycopg.errors.DependentObjectsStillExist)):
            joined.sql(statement)
    joined.sql("DELETE FROM a WHERE n = 3")
    assert_equal(joined, JOIN)


def test_other_ddl_is_followed(db):
    db.sql(
        """CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n + 1;
           CREATE TABLE parts (spare int, n int) PARTITION BY LIST (n);
           CREATE TABLE one USING tippy AS SELECT 0 AS spare, 1 AS n"""
    )
    create_view(db, "mapped", "SELECT f(n) FROM parts")
    attach = "ALTER TABLE parts ATTACH PARTITION one DEFAULT"
    for statement, expected in [
        (attach, [2]),
        (f"ALTER TABLE parts DETACH PARTITION one; INSERT INTO one VALUES (0, 2); {attach}", [2, 3]),
        ("CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN -n", [-2, -1]),
        ("ALTER TABLE parts DROP spare; ALTER TABLE parts RENAME n TO m; DELETE FROM one WHERE m = 1", [-2]),
        ("ALTER TABLE parts ADD r float8 DEFAULT random(); INSERT INTO parts VALUES (5)", [-5, -2]),
        ("DROP TABLE one", []),
    ]:
        db.sql(statement)
        wait_for_view(db, "mapped")
        assert db.column("TABLE mapped ORDER BY 1") == expected, statement


def test_a_view_is_built_again_when_its_query_comes_to_mean_something_else(db):
    define = "CREATE OR REPLACE FUNCTION app.f(n int, more int DEFAULT {}) RETURNS text IMMUTABLE LANGUAGE plpgsql {}"
    define += " AS $$ BEGIN RETURN g(n + more) || current_setting('lock_timeout'); END $$"
    queries = {"app.mapped": "SELECT app.f(n) FROM t", "grouped": "SELECT p, count(*) FROM t GROUP BY p"}
    with db.connect(options="-c search_path=app,public") as session:
        session.sql(
            f"""CREATE SCHEMA app; CREATE FUNCTION app.g(n int) RETURNS int IMMUTABLE RETURN n;
                {define.format(1, "SET lock_timeout = '1s'")};
                CREATE TYPE pair AS (x int, y text);
                CREATE TABLE t (n int, p pair) USING tippy;
                INSERT INTO t VALUES (1, (1, 'a')), (2, (1, 'b'))"""
        )
        for name, query in queries.items():
            create_view(session, name, query)
        for statement in (
            "SELECT",
            define.format(100, "SET lock_timeout = '1s'"),
            "ALTER FUNCTION f SET lock_timeout = '2s'",
            "ALTER TYPE pair DROP ATTRIBUTE y",
            "DELETE FROM t WHERE n = 1",
        ):
            session.sql(statement)
            for name, query in queries.items():
                wait_for_view(session, name)
                assert as_text(session, f"TABLE {name}") == as_text(session, query), statement


def test_a_statement_that_commits_on_its_way_is_followed_unasked(db):
    db.sql(
        "CREATE TABLE t (n int) PARTITION BY LIST (n); CREATE TABLE one PARTITION OF t FOR VALUES IN (1) USING tippy"
    )
    db.sql("INSERT INTO t VALUES (1)")
    create_view(db, "v", "TABLE t")
    assert_equal(db, {"v": "TABLE t"})
    db.sql("ALTER TABLE t DETACH PARTITION one CONCURRENTLY")
    wait_until(lambda: db.sql("TABLE v") == [])


def test_an_error_that_looks_passing_stops_a_view_too(db):
    db.sql(
        """CREATE TABLE t USING tippy AS SELECT 1 AS n;
           CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
               AS $$ BEGIN RAISE 'no' USING errcode = '40001'; END $$"""
    )
    create_view(db, "v", "SELECT f(n) FROM t")
    wait_until(lambda: status(db, "v") == ("stopped", "no"))


def test_views_survive_dump_and_restore(joined, server, cleanup):
    joined.sql("CREATE INDEX by_label ON joined (label)")
    dump = joined.run("pg_dump").stdout
    assert "view_state" not in dump
    copy = server.create_database(f"{joined.dbname}_copy", extension=False)
    cleanup.callback(server.drop_database, copy.dbname)
    copy.psql(dump)
    copy.psql(joined.run("pg_dump", "--clean").stdout)

    assert assert_equal(copy, JOIN) == {"joined"}
    copy.sql("DELETE FROM a WHERE n % 2 = 0; UPDATE b SET label = 'new' WHERE n < 9; REINDEX INDEX by_label")
    assert assert_equal(copy, JOIN) == {"joined"}


def test_the_worker_keeps_nobody_from_the_database(joined, server, cleanup):
    clone = server.database(f"{joined.dbname}_clone")
    cleanup.callback(server.drop_database, clone.dbname)
    server.sql(f"CREATE DATABASE {clone.dbname} TEMPLATE {joined.dbname}")
    clone.sql("DELETE FROM a WHERE n > 9")
    assert_equal(clone, JOIN)
    server.sql(f"DROP DATABASE {clone.dbname}")


def test_nothing_is_left_of_the_last_view(joined):
    joined.sql("INSERT INTO a VALUES (1); SELECT tippy.drop_view('joined')")
    wait_until(lambda: workers(joined) == [], "the worker to exit")
    joined.sql("INSERT INTO a VALUES (2)")
    assert joined.sql("SELECT FROM tippy.view_state UNION ALL SELECT FROM tippy.view_queue") == []

    with pytest.raises(psycopg.errors.UndefinedTable):
        wait_for_view(joined, "joined")
    with pytest.raises(psycopg.errors.WrongObjectType, match="not a tippy view"):
        joined.sql("SELECT tippy.drop_view('a')")
    create_view(joined, "joined", JOIN["joined"])
    assert_equal(joined, JOIN)


def test_a_stopped_view_does_not_keep_the_queue_for_ever(make_server):
    server = make_server({"tippy.view_retention": "1s"})
    inverse = {"inverse": "SELECT 1000 / n AS inverse FROM t"}
    server.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 9) AS n")
    create_view(server, "inverse", inverse["inverse"])
    assert_equal(server, inverse)
    server.sql("INSERT INTO t VALUES (0), (10); DELETE FROM t WHERE n = 4")
    wait_queue_empty(server)
    server.sql("DELETE FROM t WHERE n = 0")
    assert_equal(server, inverse)
