"""Schema changes beside each other, beside writers, and beside failures."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg

from ddl.helpers import assert_copies_match, assert_same, everywhere, fails, nodes_with, outcome
from harness import wait_until


def wait_for_lock_wait(node):
    wait_until(lambda: node.value("SELECT count(*) FROM pg_locks WHERE NOT granted"), "a wait for a lock")


def test_racing_changes_take_turns(nodes):
    with ThreadPoolExecutor() as pool:
        for statement, losers in [
            ("CREATE TABLE t (a int) USING tippy", "42P07"),
            ("CREATE TABLE IF NOT EXISTS u (a int) USING tippy", "ok"),
            ("ALTER TABLE t ADD b int", "42701"),
            ("CREATE INDEX ON t (a)", "ok"),
            ("DROP TABLE u", "42P01"),
        ]:
            assert sorted(pool.map(outcome, nodes, [statement] * 3)) == sorted(["ok", losers, losers])
    assert_same(nodes)
    assert everywhere(nodes, "SELECT count(*) FROM pg_indexes WHERE tablename = 't'") == 3


def test_changes_under_live_writes(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), n int, c0 text) USING tippy")
    stop = threading.Event()

    def write(node):
        count = 0
        with node.connect() as session:
            while not stop.is_set():
                key = session.value("INSERT INTO t (n) VALUES (0) RETURNING id")
                session.sql("UPDATE t SET n = 1 WHERE id = %s", [key])
                count += 1
        return count

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, node) for node in nodes]
        try:
            for step, node in enumerate([*nodes, *nodes]):
                rows = node.value("SELECT count(*) FROM t")
                wait_until(lambda node=node, rows=rows: node.value("SELECT count(*) FROM t") > rows, "more rows")
                node.sql(f"ALTER TABLE t DROP c{step}, ADD c{step + 1} text DEFAULT 'x'")
                node.sql(f"CREATE INDEX ON t (c{step + 1})")
        finally:
            stop.set()
        written = sum(writer.result() for writer in writers)

    assert_copies_match(nodes, "t")
    assert everywhere(nodes, "SELECT ARRAY[count(*), sum(n), count(c6)] FROM t") == [written] * 3
    assert_same(nodes)


def test_changes_under_statements_that_span_nodes(nodes):
    nodes["sg1"].sql("CREATE TABLE t (n int) USING tippy")
    for node in nodes:
        node.sql("INSERT INTO t VALUES (0)")
    stop = threading.Event()

    def repeat(node, statement):
        count = 0
        with node.connect() as session:
            while not stop.is_set():
                with contextlib.suppress(psycopg.errors.DeadlockDetected):
                    session.sql(statement)
                    count += 1
        return count

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(repeat, nodes["sg1"], "SELECT sum(n) FROM t")
        writer = pool.submit(repeat, nodes["va1"], "UPDATE t SET n = n + 1")
        try:
            wait_until(lambda: nodes["sg2"].value("SELECT sum(n) FROM t"), "an update")
            for number, node in enumerate(nodes):
                node.sql(f"ALTER TABLE t ADD c{number} int")
        finally:
            stop.set()
    assert reader.result() > 0
    assert assert_copies_match(nodes, "t") == [f"({writer.result()},,,)"] * 3


def test_steady_scans_across_a_slow_link_do_not_starve_a_change(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"], "virginia": ["va1"]}, round_trip_ms=100)
    cluster["sg1"].sql("CREATE TABLE t (n int) USING tippy")
    stop = threading.Event()
    started = threading.Barrier(7)

    def scan(node):
        with node.connect() as session:
            session.sql("SELECT count(*) FROM t")
            started.wait(60)
            while not stop.is_set():
                # The table is held here for a while before the other node is asked for it.
                with contextlib.suppress(psycopg.errors.DeadlockDetected):
                    session.sql("LOCK t IN ACCESS SHARE MODE; SELECT pg_sleep(0.2); SELECT count(*) FROM t")

    with ThreadPoolExecutor(6) as pool:
        scanners = [pool.submit(scan, node) for node in [*cluster] * 3]
        try:
            started.wait(60)
            cluster["va1"].sql("ALTER TABLE t ADD b int")
        finally:
            stop.set()
        for scanner in scanners:
            scanner.result()
    assert_same(cluster)


def test_change_waits_for_a_writer_that_then_needs_another_node(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy; INSERT INTO t VALUES (1)")
    with nodes["va1"].connect() as writer, ThreadPoolExecutor() as pool:
        writer.sql("BEGIN; INSERT INTO t VALUES (2)")
        change = pool.submit(nodes["sg2"].sql, "ALTER TABLE t ADD b int DEFAULT 7")
        wait_for_lock_wait(nodes["va1"])
        writer.sql("UPDATE t SET a = a * 10; CREATE TABLE u () USING tippy; COMMIT")
        change.result()
    assert everywhere(nodes, "SELECT sum(a + b) FROM t") == 44


def test_waits_end_at_a_deadline(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    with nodes["va1"].connect() as holder:
        holder.sql("BEGIN; INSERT INTO t VALUES (1)")
        for setting in ["lock_timeout", "tippy.ddl_timeout"]:
            with fails("55P03", setting):
                nodes["sg2"].sql(f"SET {setting} = '300ms'; DROP TABLE t")
        with fails("57014"):
            nodes["sg2"].sql("DROP TABLE t", options="-c statement_timeout=300")
        with fails("55P03"):
            nodes["sg2"].sql("BEGIN; LOCK t NOWAIT")
        holder.sql("COMMIT")
    assert everywhere(nodes, "SELECT count(*) FROM t") == 1


def test_lock_table_keeps_out_the_writers_of_all_nodes(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    with nodes["sg2"].connect() as holder:
        holder.sql("BEGIN; LOCK t IN EXCLUSIVE MODE")
        assert nodes["va1"].value("SELECT count(*) FROM t") == 0
        with fails("55P03"):
            nodes["va1"].sql("SET lock_timeout = '100ms'; INSERT INTO t VALUES (1)")
        holder.sql("INSERT INTO t VALUES (2); ALTER TABLE t ADD b int; COMMIT")
    nodes["va1"].sql("INSERT INTO t VALUES (1, 1)")
    assert everywhere(nodes, "SELECT sum(a) FROM t") == 3


def test_type_cannot_change_on_one_node_while_it_becomes_shared(nodes):
    nodes["sg1"].sql("CREATE TYPE e AS ENUM ('a')")
    with nodes["sg1"].connect() as sharer, ThreadPoolExecutor() as pool:
        sharer.sql("BEGIN; CREATE TABLE t (e e) USING tippy")
        change = pool.submit(outcome, nodes["sg1"], "ALTER TYPE e ADD VALUE 'b'")
        wait_for_lock_wait(nodes["sg1"])
        sharer.sql("COMMIT")
        assert change.result() == "0A000"
    assert_same(nodes)


def test_nothing_changes_while_a_primary_is_down(make_cluster):
    cluster = make_cluster({"singapore": ["sg1", "sg2", "sg3"]})
    cluster["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    cluster["sg3"].stop()
    for statement in ["CREATE TABLE u (a int) USING tippy", "DROP TABLE t"]:
        with fails("40001"):
            cluster["sg2"].sql(statement)
    cluster["sg2"].sql("CREATE TABLE own (a int); DROP TABLE own")

    cluster["sg3"].start()
    cluster.wait_ready()
    assert nodes_with(cluster, "u") == []
    wait_until(lambda: outcome(cluster["sg2"], "ALTER TABLE t ADD b int") == "ok", "a change to succeed")
    assert_same(cluster)
