"""A move that is held up in each of its phases, and interrupted."""

import contextlib

import psycopg
import pytest

from cluster.helpers import TWO, refusal, replace_data
from failover.helpers import retry
from harness import wait_until
from move.helpers import SCHEMA, SETTINGS, assert_balanced, assert_sound, contents, fill, own_rows, wait_still
from repl.helpers import Background

DRAIN = "SELECT tippy.drain_node('a')"
BY_KEY = "SELECT count(*) FROM accounts WHERE id = %s"


def wait_for_move(node, phase, waiting_for):
    query = "SELECT source, target, reason, rows_moved FROM tippy.moves WHERE phase = %s AND waiting_for ~ %s"
    return wait_until(lambda: node.sql(query, [phase, waiting_for]), f"a move that is {phase}")[0]


def test_a_move_is_held_up_and_interrupted(make_cluster):
    cluster = make_cluster(TWO)
    a, b = cluster
    a.sql(SCHEMA)
    keys = fill(a, 1, 200)
    held, moved = keys[-1], keys[0]
    expected = contents(a)

    old = b.connect()
    old.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    user = b.connect()
    user.sql("BEGIN")
    user.sql(BY_KEY, [held])

    # It takes no key to lock a row, so this holds up the row and not the phases.
    locker = a.connect()
    locker.sql("BEGIN; SELECT FROM accounts WHERE name || '' = '200' FOR UPDATE")

    stall = refusal(b, f"SET tippy.move_timeout = '3s'; {DRAIN}", "57014")
    assert "goes on in the background" in stall
    assert wait_for_move(b, "announced", f'process {user.info.backend_pid} on node "b"') == ("a", "b", "drain", 0)
    assert own_rows(b) == 0
    user.close()

    wait_for_move(b, "emptying", "a lock")
    wait_until(lambda: b.value("SELECT rows_moved FROM tippy.moves") > 400)
    assert (own_rows(a), own_rows(b)) == (1, 199)
    for node in cluster:
        assert contents(node) == expected
        assert [node.value(BY_KEY, [key]) for key in (held, moved)] == [1, 1]
        assert node.value("SET tippy.read = nearest; SELECT count(*) FROM accounts") == 200
        for key in (held, moved):
            refusal(node, f"INSERT INTO accounts (id) VALUES ('{key}')", "23505")
            assert node.sql("INSERT INTO accounts (id) VALUES (%s) ON CONFLICT DO NOTHING RETURNING 1", [key]) == []
        refusal(node, "INSERT INTO accounts (name) VALUES ('200')", "23505")
        refusal(node, f"DELETE FROM accounts WHERE id = '{moved}'", "23503")

    drain = Background(b, DRAIN)
    locker.close()
    drain.result()
    assert own_rows(b) == 200

    # Its snapshot has the rows on a node that no longer is theirs.
    assert old.value(BY_KEY, [moved]) == 1
    with pytest.raises(psycopg.errors.SerializationFailure):
        old.sql("UPDATE accounts SET balance = 0 WHERE id = %s", [moved])
    old.close()

    # Back again, through a crash of each node and the loss of etcd's data.
    b.sql("SELECT tippy.undrain_node('a')")
    wait_still(cluster)
    b.sql("BEGIN; CREATE TABLE unrelated (n int); PREPARE TRANSACTION 'long'")
    refusal(b, "SET tippy.move_timeout = 1; SELECT tippy.drain_node('b')", "57014")
    wait_for_move(a, "emptying", 'prepared transaction "long"')
    for node in cluster:
        node.kill()
    replace_data(cluster.etcd)
    for node in cluster:
        node.start()
    a.sql("SELECT tippy.restore_etcd()")
    wait_until(lambda: b.sql("TABLE tippy.moves"), ignore=psycopg.errors.ObjectNotInPrerequisiteState)
    b.sql("ROLLBACK PREPARED 'long'")
    wait_until(lambda: own_rows(a) == 200, "the move to resume")
    assert contents(b) == expected
    assert_sound(cluster, keys)

    # Integers have followed their rows, none is issued twice, and a node without shards sends its rows on.
    for n, node in enumerate(cluster):
        node.sql("INSERT INTO events (n) SELECT generate_series(%s * 2000 + 1, %s * 2000 + 2000)", [n, n])
    assert own_rows(a, "events") == b.value("SELECT count(DISTINCT id) FROM events") == 4020
    assert b.value("SELECT n FROM events WHERE id = %s", [a.value("SELECT id FROM events WHERE n = -1")]) == -1


def test_a_move_outlasts_a_cut_link_and_schema_changes(make_cluster):
    cluster = make_cluster({"east": ["a", "b"], "west": ["w"]}, round_trip_ms=2)
    a, b, w = cluster
    a.sql(SCHEMA)
    a.sql(
        """CREATE TABLE parted (id tippy.key DEFAULT tippy.next_key(), n int, PRIMARY KEY (id, n))
               PARTITION BY RANGE (n);
           CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (50) USING tippy;
           CREATE TABLE high PARTITION OF parted DEFAULT USING tippy;
           INSERT INTO parted (n) SELECT generate_series(1, 100)"""
    )
    keys = fill(a, 1, 200)
    expected, parted = contents(a), a.sql("SELECT tableoid::regclass::text, * FROM parted ORDER BY id")

    with contextlib.closing(a.connect()) as locker:
        locker.sql("BEGIN; SELECT FROM accounts WHERE name || '' = '200' FOR UPDATE")
        refusal(b, f"SET tippy.move_timeout = 1; {DRAIN}", "57014")
        wait_for_move(b, "emptying", "a lock")
        wait_until(lambda: own_rows(b) == 199, "the other rows to move")
        w.sql("ALTER TABLE loose ADD later int DEFAULT 7, ALTER n TYPE bigint")
        w.sql("CREATE UNIQUE INDEX ON loose (n); CREATE TABLE late USING tippy AS SELECT 1 AS n")
        cluster.wan.cut()
    try:
        for node in (a, b):
            for key in (keys[0], keys[-1]):
                assert retry(node, "UPDATE accounts SET balance = balance + 1 WHERE id = %s RETURNING 1", [key])
    finally:
        cluster.wan.restore()

    wait_until(lambda: b.sql(DRAIN), "the drain", ignore=psycopg.errors.ObjectNotInPrerequisiteState)
    assert [own_rows(b, table) for table in ("accounts", "low", "high")] == [200, 49, 51]
    assert contents(w) == expected
    assert w.sql("SELECT tableoid::regclass::text, * FROM parted ORDER BY id") == parted
    assert w.sql("SELECT sum(balance), (SELECT sum(later) FROM loose) FROM accounts") == [(20004, 14)]
    assert_sound(cluster, keys)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_node_is_killed_between_batches(make_cluster, victim):
    """The one shard is cut up first, too."""
    cluster = make_cluster(TWO)
    a, b = cluster
    a.sql(SCHEMA)
    keys = fill(a, 1, 600)
    expected = contents(a)
    for node in cluster:
        node.reload(SETTINGS)

    locker = a.connect()
    locker.sql("BEGIN; SELECT FROM loose WHERE n + 0 = 1 FOR UPDATE")
    refusal(b, "SET tippy.move_timeout = 1; SELECT tippy.rebalance()", "57014")
    wait_until(lambda: own_rows(b) > 0, "rows to move")
    cluster[victim].kill()
    locker.close()
    cluster[victim].start()

    wait_still(cluster)
    assert_balanced(a, "ab")
    assert contents(b) == expected
    assert_sound(cluster, keys)
