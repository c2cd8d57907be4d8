"""Moves and policies together with failover."""

import psycopg

from cluster.helpers import states
from failover.helpers import FAILOVER, logs, retry, wait_failed_over
from harness import wait_until
from move.helpers import SCHEMA, SETTINGS, assert_sound, contents, fill, own_rows, weights
from repl.helpers import WRITER_COLUMNS, Background, Writer


def wait_trusted(cluster):
    def all_trusted():
        return all(log["trusted"] == log["synchronous"] != [] for log in logs(cluster).values())

    wait_until(all_trusted, "followers that can take over")


def test_the_giver_is_lost_and_its_heir_finishes_the_move(make_cluster):
    cluster = make_cluster({"east": ["a", "b", "c"]}, FAILOVER)
    a, b, c = cluster
    a.sql(SCHEMA)
    keys = fill(a, 1, 600)
    expected = contents(a)
    wait_trusted(cluster)

    locker = a.connect()
    locker.sql("BEGIN; SELECT FROM accounts WHERE name || '' = '1' FOR UPDATE")
    for node in cluster:
        node.reload(SETTINGS)
    drain = Background(b, "SELECT tippy.drain_node('a')")
    wait_until(lambda: own_rows(b) + own_rows(c) > 0, "rows to move")
    a.kill()
    locker.close()
    drain.result()
    assert contents(c) == expected

    c.sql("SELECT tippy.remove_node('a')")
    assert states(c) == {"b": "up", "c": "up"}
    assert min(own_rows(b), own_rows(c)) > 200
    cluster.nodes.pop("a").close()
    assert contents(b) == expected
    assert_sound(cluster, keys)


def test_a_lost_region_is_taken_over_and_removed(make_cluster):
    """The table's own policy is all that keeps its last commits."""
    cluster = make_cluster({"west": ["w"], "east": ["a", "b"]}, FAILOVER, round_trip_ms=60)
    w, a, b = cluster
    a.sql(f"CREATE TABLE t {WRITER_COLUMNS}; SELECT tippy.set_policy('survive', 'region', 't')")
    wait_trusted(cluster)

    with Writer(a, "t") as writer:
        writer.wait_for_more(5)
        cluster.wan.cut()
        a.kill()
        b.kill()
    cluster.wan.restore()

    wait_until(lambda: w.sql("SELECT tippy.take_over('east')"), ignore=psycopg.errors.ObjectNotInPrerequisiteState)
    wait_failed_over(cluster, "a", "b")
    assert {n for (n,) in retry(w, "SELECT n FROM t")} >= set(writer.acknowledged)
    retry(w, "INSERT INTO t (n) VALUES (0)")

    rows = w.sql("SELECT * FROM t ORDER BY id")
    w.sql("SELECT tippy.remove_node('a')")
    w.sql("SELECT tippy.remove_node('b')")
    assert states(w) == {"w": "up"}
    assert set(weights(w)) == {"w"}
    assert [row for (key, *_) in rows for row in w.sql("SELECT * FROM t WHERE id = %s", [key])] == rows
