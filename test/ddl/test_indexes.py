"""CREATE INDEX, DROP INDEX and REINDEX with CONCURRENTLY."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ddl.helpers import assert_same, everywhere, fails, nodes_with, outcome
from harness import wait_until

VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass"


def wait_for_old_transactions(node):
    query = "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'virtualxid'"
    wait_until(lambda: node.value(query), "a wait for a transaction")


def write_everywhere(nodes, start):
    for number, node in enumerate(nodes):
        node.sql("SET lock_timeout = '5s'; " + f"INSERT INTO t VALUES ({start + number})")


@pytest.fixture
def table(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy; ALTER TABLE t OWNER TO alice")
    write_everywhere(nodes, 1)


def test_writers_go_on_while_an_index_comes_and_goes(nodes, table):
    _, sg2, va1 = nodes
    sg2.sql("CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN -$1; GRANT CREATE ON SCHEMA public TO alice")
    with va1.connect() as old, ThreadPoolExecutor() as pool:
        for start, statement in [
            (10, "CREATE UNIQUE INDEX CONCURRENTLY i ON t (f(a))"),
            (20, "DROP INDEX CONCURRENTLY i"),
        ]:
            old.sql(f"BEGIN; INSERT INTO t VALUES ({-start})")
            change = pool.submit(sg2.sql, statement, user="alice")
            wait_for_old_transactions(va1)
            write_everywhere(nodes, start)
            assert not change.done()
            old.sql("COMMIT")
            change.result()
            assert_same(nodes)
            if start == 10:
                assert everywhere(nodes, VALID)
                query = "SELECT count(*) FROM t WHERE f(a) < 99"
                assert [node.value(query, options="-c enable_seqscan=off") for node in nodes] == [7] * 3
                with fails("23505"):
                    sg2.sql("INSERT INTO t VALUES (-10)")
    assert nodes_with(nodes, "i") == []


def test_a_duplicate_written_during_the_build_is_found(nodes, table):
    sg1, sg2, va1 = nodes
    with va1.connect() as old, ThreadPoolExecutor() as pool:
        old.sql("BEGIN; INSERT INTO t VALUES (1)")
        change = pool.submit(sg2.sql, "CREATE UNIQUE INDEX CONCURRENTLY i ON t (a)")
        wait_for_old_transactions(va1)
        old.sql("COMMIT")
        with fails("23505", "different nodes"):
            change.result()
    assert not everywhere(nodes, VALID)

    # As on one server, the invalid index keeps out new duplicates until it is dropped.
    with fails("23505"):
        sg1.sql("INSERT INTO t VALUES (3)")
    for statement in ["REINDEX INDEX i", "REINDEX INDEX CONCURRENTLY i", "REINDEX TABLE t", "VACUUM FULL", "CLUSTER t"]:
        with fails("55000", "invalid index"):
            sg1.sql(statement)
    sg1.sql("CREATE INDEX other ON t (a); DROP INDEX i, other")
    assert nodes_with(nodes, "i") == []


@pytest.mark.parametrize("cure", ["DROP INDEX i", "DROP INDEX CONCURRENTLY i", "ALTER TABLE t ALTER a TYPE bigint"])
def test_a_build_that_fails_on_one_node_leaves_no_valid_index(nodes, table, cure):
    sg1, sg2, va1 = nodes
    va1.sql("CREATE TABLE i ()")
    with fails("42P07", "va1"):
        sg2.sql("CREATE INDEX CONCURRENTLY i ON t (a)")
    va1.sql("DROP TABLE i")
    assert not everywhere([sg1, sg2], VALID)
    sg1.sql("COMMENT ON TABLE t IS 'can still be changed'")
    sg2.sql(cure)
    assert nodes_with(nodes, "i") == []
    sg2.sql("CREATE INDEX CONCURRENTLY i ON t (a)")
    sg1.sql("CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON t (a)")
    assert everywhere(nodes, VALID)


def test_postgresqls_own_limits_hold(nodes, table):
    sg1, sg2, _ = nodes
    sg1.sql("ALTER TABLE t ADD CONSTRAINT i UNIQUE (a)")
    for statement, code in [
        ("BEGIN; CREATE INDEX CONCURRENTLY ON t (a)", "25001"),
        ("BEGIN; DROP INDEX CONCURRENTLY i", "25001"),
        ("DROP INDEX CONCURRENTLY i", "2BP01"),
        ("DROP INDEX CONCURRENTLY i, i", "0A000"),
    ]:
        with fails(code):
            sg2.sql(statement)
    with fails("42704", "language"):
        sg2.sql("DO LANGUAGE tippy 'CREATE INDEX ON t (a)'", user="bob")
    sg2.sql("REINDEX TABLE CONCURRENTLY t")
    assert everywhere(nodes, VALID)
    with fails("23505"):
        sg1.sql("INSERT INTO t VALUES (2)")
    assert_same(nodes)


def test_changes_that_deadlock_with_a_build_do_not_wait_for_ever(nodes, table):
    sg1, sg2, va1 = nodes

    # The build will wait for the changes' snapshots, and they are waiting for its lock.
    with va1.connect() as old, ThreadPoolExecutor() as pool:
        old.sql("BEGIN; INSERT INTO t VALUES (9)")
        jobs = [pool.submit(outcome, va1, "CREATE INDEX CONCURRENTLY i ON t (a)")]
        wait_for_old_transactions(va1)
        jobs += [pool.submit(outcome, node, f"ALTER TABLE t ADD {node.name} int") for node in (sg2, va1)]
        wait_until(lambda: sg1.value("SELECT count(*) FROM pg_locks WHERE NOT granted"), "a wait for the schema")
        old.sql("COMMIT")
        outcomes = {job.result() for job in jobs}

    # A change that gets in between two stages of the build drops the unfinished index.
    assert "ok" in outcomes
    assert outcomes <= {"ok", "40P01", "42704", "42P01"}
