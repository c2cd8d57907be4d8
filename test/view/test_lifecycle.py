"""Building, waiting for, stopping, dumping and dropping views on a single server."""

import datetime

import psycopg
import pytest

from harness import wait_until
from view.helpers import JOIN, assert_equal, create_view, status, wait_for_view, wait_queue_empty, workers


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
           FROM pg_stat_all_tables WHERE relname IN ('joined', 'extremes', 'sold', 'view_state')"""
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


def test_work_is_in_proportion_also_where_joins_form_a_cycle(db):
    db.sql(
        """CREATE TABLE orders USING tippy AS SELECT 1 AS tenant, generate_series(1, 1000) AS id;
           CREATE TABLE products USING tippy AS TABLE orders;
           CREATE TABLE items USING tippy AS SELECT id AS sale, id AS product FROM orders"""
    )
    sold = {
        "sold": """SELECT o.id, i.product FROM orders o JOIN products p USING (tenant)
                   JOIN items i ON i.sale = o.id AND i.product = p.id"""
    }
    create_view(db, "sold", sold["sold"])
    wait_for_view(db, "sold")
    before = rows_touched(db)
    assert before > 3000

    db.sql("INSERT INTO orders VALUES (1, 7); DELETE FROM products WHERE id = 8; INSERT INTO items VALUES (1, 2)")
    wait_for_view(db, "sold")
    assert rows_touched(db) - before < 300
    assert_equal(db, sold)


def test_a_writer_does_the_same_work_whatever_the_fan_out(joined):
    joined.sql("INSERT INTO b SELECT 2, 'one of many' FROM generate_series(1, 2000)")
    work = """SELECT relname, read, n_tup_ins, changed
              FROM pg_stat_xact_user_tables,
                   LATERAL (VALUES (seq_tup_read + coalesce(idx_tup_fetch, 0), n_tup_upd + n_tup_del)) _ (read, changed)
              WHERE read + n_tup_ins + changed > 0 ORDER BY 1"""
    for key, fan_out in ((1, 1), (2, 2001)):
        with joined.connect() as writer, writer.transaction():
            writer.sql("INSERT INTO a VALUES (%s)", [key])
            assert writer.sql(work) == [("a", 0, 1, 0), ("view_queue", 0, 1, 0)]
        wait_for_view(joined, "joined")
        assert joined.value("SELECT count(*) FROM joined WHERE n = %s", [key]) == 2 * fan_out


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


def test_a_timeout_of_zero_asks_whether_a_view_is_up_to_date(joined):
    ask = "SELECT tippy.wait_for_view('joined', '0')"
    joined.sql(ask)
    with joined.connect() as blocker:
        blocker.sql("BEGIN; CREATE INDEX ON joined (label)")
        joined.sql("INSERT INTO a VALUES (1)")
        with pytest.raises(psycopg.errors.QueryCanceled, match=r"waits for a lock|has changes to apply"):
            joined.sql(ask)
    assert_equal(joined, JOIN)
    joined.sql(ask)


def test_a_lock_on_a_table_holds_up_neither_its_holder_nor_tippy_views(db):
    db.sql("CREATE TABLE t (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF t DEFAULT USING tippy")
    create_view(db, "v", "SELECT n + 1 AS m FROM t")
    wait_for_view(db, "v")
    shown = "SELECT name, query, state FROM tippy.views"
    with db.connect() as holder:
        for statement in ("TRUNCATE part", "ALTER TABLE t ADD spare int", "LOCK t", "DROP MATERIALIZED VIEW v"):
            with holder.transaction(force_rollback=True):
                holder.sql(statement)
                assert db.sql(shown) == [("v", None, "running")]
                if "DROP" not in statement:
                    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="Commit first"):
                        wait_for_view(holder, "v")
    assert db.value("SELECT query FROM tippy.views").endswith("n + 1 AS m\n   FROM t")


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


def test_an_error_that_looks_passing_stops_a_view_too(db):
    db.sql(
        """CREATE TABLE t USING tippy AS SELECT 1 AS n;
           CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
               AS $$ BEGIN RAISE 'no' USING errcode = '40001'; END $$"""
    )
    create_view(db, "v", "SELECT f(n) FROM t")
    wait_until(lambda: status(db, "v") == ("stopped", "no"))


def test_views_survive_dump_and_restore(joined, server, cleanup):
    joined.sql(
        """CREATE INDEX by_label ON joined (label);
           CREATE VIEW plain AS TABLE joined; CREATE MATERIALIZED VIEW ordinary AS SELECT count(*) FROM plain"""
    )
    dump = joined.run("pg_dump").stdout
    assert "view_state" not in dump
    copy = server.create_database(f"{joined.dbname}_copy", extension=False)
    cleanup.callback(server.drop_database, copy.dbname)
    copy.psql(dump)
    assert copy.value("TABLE ordinary") == 500
    copy.psql(joined.run("pg_dump", "--clean").stdout)

    assert assert_equal(copy, JOIN) == {"joined"}
    copy.sql("DELETE FROM a WHERE n % 2 = 0; UPDATE b SET label = 'new' WHERE n < 9; REINDEX INDEX by_label")
    assert assert_equal(copy, JOIN) == {"joined"}


def test_a_refresh_that_cannot_wait_for_a_build_warns(joined):
    joined.sql("CREATE MATERIALIZED VIEW ordinary AS TABLE joined")
    warnings = []
    with joined.connect() as session:
        session.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        session.sql("REFRESH MATERIALIZED VIEW joined; REFRESH MATERIALIZED VIEW ordinary")
    assert warnings == ['view "joined" has not been built yet, and may lack rows']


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
