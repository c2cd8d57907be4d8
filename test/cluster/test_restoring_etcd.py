"""tippy.restore_etcd()."""

import shutil

import psycopg

from cluster.helpers import TWO, put, records, refusal, replace_data, sets, states
from harness import wait_until, workspace

RESTORE = "SELECT tippy.restore_etcd()"
COPIES = "SELECT value FROM tippy.policies WHERE name = 'copies'"
REFUSED = psycopg.errors.ObjectNotInPrerequisiteState


def wait_refused(node, reason):
    def refuses():
        try:
            node.sql("TABLE tippy.nodes")
        except REFUSED as error:
            return reason in str(error)
        return False

    wait_until(refuses, f"{node.name} to refuse")


def wait_serving(cluster):
    wait_until(lambda: cluster.wait_ready() is None, ignore=REFUSED)


def test_the_newest_copy_is_restored(make_cluster):
    cluster = make_cluster(TWO)
    a, b = cluster
    a.sql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key()) USING tippy")
    keys = [node.value("INSERT INTO t DEFAULT VALUES RETURNING id") for node in cluster]
    assert "has not lost" in refusal(a, RESTORE, "55000")

    # More records than one transaction of etcd's takes, which only "b" hears of.
    a.stop()
    for number in range(3):
        lines = "".join(f"put /tippy/postgres/policies/later{number}.{n} 1\n" for n in range(50))
        workspace().run("etcdctl", f"--endpoints={cluster.etcd.url}", "txn", stdin=f"\n{lines}\n\n")
    b.sql("SELECT tippy.set_policy('copies', '5')")
    replace_data(cluster.etcd)
    wait_refused(b, "tippy.restore_etcd()")
    assert 'node "a"' in refusal(b, RESTORE, "08006")
    assert records(cluster.etcd) == {}

    a.start()
    assert a.value(RESTORE) == "b"
    assert a.value(COPIES) == "5"
    assert sum(key.startswith("policies/later") for key in records(cluster.etcd)) == 150
    wait_serving(cluster)

    b.sql("ALTER TABLE t ADD note text")
    keys += [node.value("INSERT INTO t DEFAULT VALUES RETURNING id") for node in cluster]
    c = cluster.add_node("east", "c")
    assert [c.value("SELECT id FROM t WHERE id = %s", [key]) for key in keys] == keys

    # A copy that is given up is removed only if revisions still grow.
    a.sql("SELECT tippy.set_policy('copies', '2')")
    wait_until(lambda: len(sets(cluster.etcd, "followers")["a"]) == 1)
    holds = "SELECT count(*) FROM tippy.held_counts('t') WHERE primary_node = 'a'"
    wait_until(lambda: b.value(holds) + c.value(holds) == 1)


def test_an_old_snapshot_and_a_node_that_was_left_out(make_cluster):
    cluster = make_cluster(TWO)
    a, b = cluster
    cluster.etcd.stop()
    snapshot = shutil.copytree(cluster.etcd.directory / "member", workspace().new_directory("old") / "member")
    cluster.etcd.start()
    a.sql("SELECT tippy.set_policy('copies', '4')")
    wait_until(lambda: b.value(COPIES) == "4")
    replace_data(cluster.etcd, snapshot)
    for node in cluster:
        wait_refused(node, "etcd has lost")
    b.sql(RESTORE)
    wait_serving(cluster)
    assert a.value(COPIES) == "4"
    charter = records(cluster.etcd)["cluster"]

    a.stop()
    b.sql("SELECT tippy.set_policy('copies', '5')")
    b.stop()
    replace_data(cluster.etcd)
    a.start()
    put(cluster.etcd, "cluster", charter | {"id": "0" * 32})
    assert "another cluster's" in refusal(a, "SELECT tippy.restore_etcd(gone => '{b}')", "55000")
    cluster.etcd.ctl("del", "/tippy/postgres/cluster")

    assert a.value("SELECT tippy.restore_etcd(gone => '{b}')") == "a"
    assert a.value(COPIES) == "4"
    b.start()
    wait_refused(b, "restored without")
    wait_until(lambda: states(a)["b"] == "down")
