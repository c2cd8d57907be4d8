"""Views while shards go to an heir, and come back."""

import contextlib

from failover.helpers import (
    COLUMNS,
    FAILOVER,
    add_row,
    host,
    is_protected,
    kill_together,
    logs,
    retry,
    settle,
    wait_failed_over,
)
from harness import wait_until
from view.helpers import assert_equal_on, wait_for_view, workers

NUMBERS = {"v": "SELECT n FROM t"}


def create_numbers(node):
    retry(node, f"CREATE TABLE t {COLUMNS}")
    retry(node, "SELECT tippy.create_view('v', %s)", [NUMBERS["v"]])


def assert_shown(nodes, expected):
    assert_equal_on(nodes, NUMBERS)
    for node in nodes:
        assert node.column("TABLE v ORDER BY n") == expected


def rows_compared(node):
    """Each row that arrives is looked up in the copy.  The worker's count is complete once it has ended."""
    [worker] = wait_until(lambda: workers(node), "the worker")
    node.sql("SELECT pg_terminate_backend(%s, 60000)", [worker])
    return node.value("SELECT pg_stat_get_numscans('tippy.view_state_by_id'::regclass)")


def test_a_failover_sends_only_the_shards_that_change_hands(make_cluster):
    cluster = settle(make_cluster({"singapore": ["sg1", "sg2", "sg3"]}, FAILOVER))
    reader, other, victim = cluster
    queries = {"v": "SELECT place, n FROM t"}
    retry(reader, "CREATE TABLE t (place text, n int) USING tippy")
    for node, count in ((reader, 2000), (other, 2000), (victim, 10)):
        retry(node, "INSERT INTO t SELECT %s, generate_series(1, %s::int)", [node.name, count])
    retry(reader, "SELECT tippy.create_view('v', %s)", [queries["v"]])
    wait_for_view(reader, "v")
    before = rows_compared(reader)
    assert before >= 4010

    # The view misses what each node does before the failover, between it and the handing back, and after both.
    for disturb in (lambda: (victim.kill(), wait_failed_over(cluster, "sg3")), lambda: settle(cluster)):
        with contextlib.closing(reader.connect()) as blocker:
            blocker.sql("BEGIN; REINDEX TABLE v")
            retry(other, "DELETE FROM t WHERE n = (SELECT min(n) FROM t)")
            retry(other, "UPDATE t SET n = 3000 + n WHERE n = (SELECT min(n) FROM t)")
            disturb()
            retry(other, "DELETE FROM t WHERE n = (SELECT min(n) FROM t)")
        assert_equal_on([reader], queries)
    assert rows_compared(reader) - before < 1000


def test_shards_pass_through_two_heirs(make_cluster):
    cluster = settle(make_cluster({"singapore": ["sg1", "sg2", "sg3", "sg4"]}, FAILOVER))
    create_numbers(cluster["sg1"])
    retry(cluster["sg4"], "INSERT INTO t (n) VALUES (1), (2), (3), (4)")

    for lowest in (1, 2):
        victim = cluster[host(cluster, "sg4")]
        victim.kill()
        alive = [node for node in cluster if node.running]
        down = [node.name for node in cluster if not node.running]
        wait_until(lambda down=down: not {log["host"] for log in logs(cluster).values()} & set(down), "an heir")
        retry(alive[0], "DELETE FROM t WHERE n = %s", [lowest])
        assert_shown(alive, list(range(lowest + 1, 5)))
        if lowest == 1:
            wait_until(lambda down=down: is_protected(logs(cluster)[host(cluster, "sg4")], down), "the heir's copies")

    assert_shown(settle(cluster), [3, 4])


def test_writes_that_take_over_gives_up_leave_the_view(make_cluster):
    cluster = settle(make_cluster(settings=FAILOVER, round_trip_ms=2))
    sg1, sg2, va1, va2 = cluster
    create_numbers(sg1)
    first, second, _ = (add_row(va1, "t", n) for n in (1, 2, 3))
    cluster.wait_for_replication()
    assert_shown(cluster, [1, 2, 3])

    cluster.wan.cut()
    va1.sql("DELETE FROM t WHERE id = %s", [first])
    va1.sql("UPDATE t SET n = 20 WHERE id = %s", [second])
    va1.sql("INSERT INTO t (n) VALUES (4)")
    wait_until(lambda: va2.column("TABLE v ORDER BY n") == [3, 4, 20], "the changes to show in their region")
    kill_together(cluster, "va1", "va2")
    sg1.sql("SELECT tippy.take_over('virginia')")
    retry(sg1, "UPDATE t SET n = 30 WHERE n = 3")
    assert_shown([sg1, sg2], [1, 2, 30])

    cluster.wan.restore()
    assert_shown(settle(cluster), [1, 2, 30])
