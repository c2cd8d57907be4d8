"""A promotion that cannot be finished by the heir that began it."""

import shutil

from failover.helpers import COLUMNS, FAILOVER, add_row, assert_sound, logs, read, retry, settle, wait_failed_over
from harness import wait_until
from repl.helpers import unable_to_apply


def test_another_heir_goes_on_when_the_first_fails(make_cluster):
    cluster = make_cluster({"here": ["a", "b", "c"]}, FAILOVER)
    a = cluster["a"]
    a.sql(f"SELECT tippy.set_policy('tolerate', '2'); CREATE TABLE t {COLUMNS}")
    wait_until(lambda: all(len(log["trusted"]) == 2 for log in logs(cluster).values()), "two trusted followers")
    key = add_row(a, "t")
    cluster.wait_for_replication()

    # No follower can apply the last commit, so whichever seals the log gets no further.
    with unable_to_apply(cluster["b"]), unable_to_apply(cluster["c"]):
        a.sql("UPDATE t SET n = 1 WHERE id = %s", [key])
        a.kill()
        wait_until(lambda: logs(cluster)["a"]["phase"] == "sealed", "the seal")
        first = logs(cluster)["a"]
        [second] = {"b", "c"} - {first["seal"]["heir"]}
        cluster[first["seal"]["heir"]].kill()

    wait_failed_over(cluster, "a", first["seal"]["heir"])
    assert logs(cluster)["a"]["host"] == second
    assert logs(cluster)["a"]["epoch"] > first["epoch"]
    assert retry(cluster[second], "UPDATE t SET n = n + 1 RETURNING n") == [(2,)]
    assert assert_sound(cluster, "t") == 1
    assert read(a, "t", key) == 2


def test_a_node_that_nobody_can_succeed_keeps_its_shards(make_cluster):
    cluster = settle(make_cluster({"here": ["a", "b"]}, FAILOVER))
    a, b = cluster
    a.sql(f"CREATE TABLE t {COLUMNS}")
    key = add_row(a, "t")
    cluster.wait_for_replication()

    with unable_to_apply(b):
        a.sql("UPDATE t SET n = 1 WHERE id = %s", [key])
        a.kill()
        b.wait_for_log('the sealed log of node "a" ends at')
        b.kill()
    [incoming] = b.directory.glob("tippy_log/*/from_*")
    shutil.rmtree(incoming)
    b.start()
    b.wait_for_log("no whole copy to succeed")
    assert (logs(cluster)["a"]["phase"], logs(cluster)["a"]["host"]) == ("sealed", "a")

    a.start()
    a.wait_for_log("nobody can succeed it")
    assert assert_sound(cluster, "t") == 1
    assert read(b, "t", key) == 1
