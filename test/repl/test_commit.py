"""What commits and readers wait for."""

import psycopg
import pytest

from harness import wait_until
from harness.processes import stopped_process
from repl.helpers import (
    THREE_NODES,
    WRITER_COLUMNS,
    Background,
    assert_copies_match,
    counts,
    followers,
    other_follower,
    stream,
    synchronous_follower,
    wait_streaming,
    worker_pid,
)


@pytest.fixture
def table(trio, request):
    """A table of this test's own, and a condition that finds its one row, which is on sg1."""
    name = request.node.originalname.removeprefix("test_")[:50]
    trio["sg1"].sql(f"DROP TABLE IF EXISTS {name}")
    trio["sg1"].sql(f"CREATE TABLE {name} {WRITER_COLUMNS}")
    key = trio["sg1"].value(f"INSERT INTO {name} (n) VALUES (0) RETURNING id")
    return name, f"id = '{key}'"


def assert_outcome_unknown(writer):
    with pytest.raises(psycopg.Error) as caught:
        writer.result()
    assert caught.value.sqlstate == "08007"


def test_a_frozen_far_follower_delays_nothing(trio, table):
    name, row = table
    source = trio["sg1"]
    near, far = synchronous_follower(trio, source), other_follower(trio, source)
    with far.frozen(), source.connect() as session:
        session.sql("SET tippy.commit_timeout = '10s'")
        for _ in range(200):
            session.sql(f"UPDATE {name} SET n = n + 1 WHERE {row}")

        # This is more than the sockets between them hold.
        session.sql(f"INSERT INTO {name} (n) SELECT generate_series(1, 30000)")
        assert session.value(f"SELECT n FROM {name} WHERE {row}") == 200
        assert stream(source, near).received > stream(source, far).received
    assert assert_copies_match(trio, name) == 30001


def test_a_frozen_near_follower_holds_the_commit_and_its_readers(trio, table):
    name, row = table
    source = trio["sg1"]
    read = f"SELECT n FROM {name} WHERE {row}"
    with source.connect() as earlier:
        earlier.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert earlier.value(read) == 0

        with synchronous_follower(trio, source).frozen():
            writer = Background(source, f"UPDATE {name} SET n = 1 WHERE {row}").wait_held()
            readers = [
                Background(source, query).wait_held()
                for query in [read, f"{read} FOR SHARE", f"SELECT (SELECT n FROM {name} WHERE {row})"]
            ]

            assert earlier.value(read) == 0
            assert source.value("SELECT count(*) FROM tippy.replication") == 2
            with pytest.raises(psycopg.errors.QueryCanceled):
                source.sql(f"SET statement_timeout = '20ms'; {read}")
            with pytest.raises(psycopg.errors.SerializationFailure, match="not known to be replicated"):
                source.sql(f"SET tippy.commit_timeout = '20ms'; {read}")
            assert writer.is_alive()

    writer.result()
    assert [reader.result() for reader in readers] == [[(1,)]] * 3


@pytest.mark.parametrize("statement", ["SELECT n FROM {} WHERE {} FOR UPDATE", "DELETE FROM {} WHERE {} RETURNING n"])
def test_a_recheck_does_not_show_an_unacknowledged_row(trio, table, statement):
    """The statement's snapshot is older than the write, and it finds the write by following the row."""
    name, row = table
    source = trio["sg1"]
    pause = "(SELECT pg_advisory_lock_shared(1)::text) IS NOT NULL"
    with source.connect() as blocker, synchronous_follower(trio, source).frozen():
        blocker.sql("SELECT pg_advisory_lock(1)")
        reader = Background(source, "BEGIN", statement.format(name, f"{row} AND {pause}"))
        wait_until(lambda: source.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))

        writer = Background(source, "SET tippy.commit_timeout = '20ms'", f"UPDATE {name} SET n = 1 WHERE {row}")
        assert_outcome_unknown(writer)
        blocker.sql("SELECT pg_advisory_unlock(1)")
        reader.wait_held()
    assert reader.result() == [(1,)]


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
def test_an_abandoned_wait_is_08007(trio, table, ending):
    name, row = table
    source = trio["sg1"]
    with synchronous_follower(trio, source).frozen():
        writer = Background(source, "BEGIN", f"UPDATE {name} SET n = 1 WHERE {row}", "COMMIT").wait_held()
        source.sql(f"SELECT {ending}(%s)", [writer.pid])
        assert_outcome_unknown(writer)
        wait_until(lambda: not source.value("SELECT count(*) FROM pg_stat_activity WHERE pid = %s", [writer.pid]))
        reader = Background(source, f"SELECT n FROM {name} WHERE {row}").wait_held()
    assert reader.result() == [(1,)]
    assert_copies_match(trio, name)


def test_a_read_of_another_nodes_row_is_not_held(trio, table):
    name, row = table
    source = trio["sg1"]
    near, far = synchronous_follower(trio, source), other_follower(trio, source)
    key = far.value(f"INSERT INTO {name} (n) VALUES (7) RETURNING id")
    with near.frozen():
        writer = Background(source, f"UPDATE {name} SET n = 1 WHERE {row}").wait_held()
        with source.connect() as session:
            session.sql("SET tippy.commit_timeout = '20ms'")
            assert session.value(f"SELECT n FROM {name} WHERE id = '{key}'") == 7
    writer.result()


CONFLICTS = {
    "insert": "INSERT INTO {table} (id) VALUES ('{key}')",
    "copy": "COPY {table} (id) FROM PROGRAM 'echo {key}'",
    "unread with": "WITH new AS (INSERT INTO {table} (id) VALUES ('{key}')) SELECT 1",
    "deferrable": "INSERT INTO {table} (id, hits) VALUES (tippy.next_key(), 7)",
    "set constraints": """SET CONSTRAINTS ALL DEFERRED; INSERT INTO {table} (hits) VALUES (7);
                          SET CONSTRAINTS ALL IMMEDIATE""",
}


def test_a_conflict_does_not_tell_of_an_unacknowledged_row(trio, table):
    source = trio["sg1"]
    name, _ = table
    key = source.value("SELECT tippy.next_key()")
    source.sql(f"ALTER TABLE {name} ADD UNIQUE (hits) DEFERRABLE")
    attempts = [(source, statement) for statement in CONFLICTS.values()]
    attempts += [(other_follower(trio, source), CONFLICTS[kind]) for kind in ("insert", "copy", "unread with")]

    def outcomes():
        found = {}
        for node, statement in attempts:
            with pytest.raises(psycopg.Error) as caught:
                node.sql("SET tippy.commit_timeout = '100ms'; " + statement.format(table=name, key=key))
            found[node.name, statement] = caught.value.sqlstate
        return found

    with stopped_process(worker_pid(source, "decoder")):
        first = Background(source, f"INSERT INTO {name} (id, hits) VALUES ('{key}', 7)").wait_held()
        held = outcomes()
    first.result()
    assert held == dict.fromkeys(held, "40001")
    assert outcomes() == dict.fromkeys(held, "23505")


def test_synchronous_commit_off_waits_too(trio, table):
    name, row = table
    source = trio["sg1"]
    with synchronous_follower(trio, source).frozen():
        writer = Background(source, "SET synchronous_commit = off", f"DELETE FROM {name} WHERE {row}").wait_held()
    writer.result()
    assert assert_copies_match(trio, name) == 0


def test_commit_prepared_waits_even_after_a_restart(trio, table):
    name, row = table
    source = trio["sg1"]
    source.sql(f"BEGIN; UPDATE {name} SET n = 1 WHERE {row}; PREPARE TRANSACTION 'kept'")
    source.sql(f"BEGIN; INSERT INTO {name} (n) VALUES (2); PREPARE TRANSACTION 'dropped'")
    source.kill()
    source.start()
    wait_streaming(trio)
    source.sql("ROLLBACK PREPARED 'dropped'")

    with synchronous_follower(trio, source).frozen():
        writer = Background(source, "COMMIT PREPARED 'kept'").wait_held()
        reader = Background(source, f"SELECT n FROM {name} WHERE {row}").wait_held()
    writer.result()
    assert reader.result() == [(1,)]
    assert assert_copies_match(trio, name) == 1


def test_shutdown_ends_the_wait_and_recovered_commits_are_unacknowledged(trio, table):
    name, row = table
    source = trio["sg1"]
    with synchronous_follower(trio, source).frozen():
        writer = Background(source, f"UPDATE {name} SET n = 1 WHERE {row}").wait_held()
        source.stop(timeout=30)
        assert_outcome_unknown(writer)
        source.start()
        reader = Background(source, f"SELECT n FROM {name} WHERE {row}").wait_held()
    assert reader.result() == [(1,)]


def test_writes_go_on_when_the_synchronous_follower_dies(make_cluster):
    cluster = make_cluster(THREE_NODES)
    wait_streaming(cluster)
    source = cluster["sg1"]
    source.sql(f"CREATE TABLE t {WRITER_COLUMNS}")
    near, far = synchronous_follower(cluster, source), other_follower(cluster, source)

    near.kill()
    source.sql("INSERT INTO t (n) VALUES (1)")
    assert stream(source, far).synchronous
    source.sql("SELECT tippy.wait_for_replication()")
    assert counts(far, "t") == {"sg1": 1}

    near.start()
    wait_streaming(cluster)
    assert assert_copies_match(cluster, "t") == 1


def test_a_commit_without_a_follower_warns(make_cluster):
    pair = make_cluster({"singapore": ["sg1", "sg2"]})
    pair["sg1"].sql("CREATE TABLE alone (n int) USING tippy")
    warnings = []
    with pair["sg1"].connect() as session:
        session.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        session.sql("INSERT INTO alone VALUES (1)")
        assert warnings == []
        pair["sg2"].kill()
        wait_until(lambda: not followers(pair, pair["sg1"], "synchronous"), "the follower to be given up")
        session.sql("INSERT INTO alone VALUES (2)")
    assert warnings == ['commits on this node wait for 0 followers, but policy "tolerate" asks for 1']
