"""etcd is put back to a snapshot from before a failover, and is written to."""

import shutil

import psycopg
import pytest

from cluster.helpers import records, replace_data, revision
from failover.helpers import COLUMNS, FAILOVER, add_row, read, retry, settle, wait_failed_over
from harness import wait_until, workspace

REFUSED = psycopg.errors.ObjectNotInPrerequisiteState


@pytest.mark.parametrize("compacted", [False, True])
def test_the_failover_is_not_forgotten(make_cluster, compacted):
    cluster = settle(make_cluster({"here": ["a", "b"]}, FAILOVER))
    a, b = cluster
    a.sql(f"CREATE TABLE t {COLUMNS}")
    key = add_row(a, "t")
    snapshot = workspace().new_directory("old") / "member"
    with cluster.etcd.frozen():
        shutil.copytree(cluster.etcd.directory / "member", snapshot)

    a.kill()
    wait_failed_over(cluster, "a")
    retry(b, "UPDATE t SET n = 100")
    b.stop()
    newest = revision(cluster.etcd)

    # The node that knows better is away while the other one, and other clients, make the snapshot look new.
    replace_data(cluster.etcd, snapshot)
    while revision(cluster.etcd) <= newest:
        cluster.etcd.ctl("put", "/other", "client")
    a.settings["tippy.failover"] = "off"
    a.start()
    wait_until(lambda: records(cluster.etcd)["nodes/b"]["state"] == "down", "the misled node to write")
    if compacted:
        cluster.etcd.ctl("compact", str(revision(cluster.etcd)))

    b.start()
    for node in cluster:
        wait_until(lambda node=node: node.sql("SELECT FROM tippy.check() WHERE problem ~ 'etcd has lost'"), "a refusal")
        with pytest.raises(REFUSED, match="etcd has lost"):
            node.sql("TABLE t")

    assert a.value("SELECT tippy.restore_etcd()") == "b"
    assert wait_until(lambda: read(b, "t", key), ignore=REFUSED) == 100
    assert records(cluster.etcd)["logs/a"]["epoch"] > 1
