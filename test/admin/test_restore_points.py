"""Going back to one point on all nodes."""

import contextlib

import psycopg
import pytest

from harness import Cluster, Server, wait_until, workspace
from route.helpers import KEYED, coins, fails_with, make_wallets, transfers
from store.helpers import base_backup

CREATE = "SELECT tippy.create_restore_point(%s)"
RESUME = "SELECT tippy.resume_from_restore_point(%s)"
ARCHIVED = "SELECT last_archived_wal >= %s FROM pg_stat_archiver"
POINTS = ["first", 'it\'s "the" second', "third"]
REGIONS = {"singapore": ["sg1", "sg2"], "virginia": ["va1"]}


def recover(node, backup, archive, point):
    """A new server, on another port, in the node's place."""
    target = {"restore_command": f"cp {archive}/%f %p", "recovery_target_name": point, "archive_mode": False}
    server = Server(node.settings | target | {"recovery_target_action": "promote"}, node.name, data=backup)
    server.settings["tippy.advertise"] = f"{server.host}:{server.port}"
    (server.directory / "recovery.signal").touch()
    return server


@pytest.fixture(scope="module")
def backed_up():
    """A cluster that has made restore points during transfers, and a way to recover its nodes."""
    with contextlib.closing(Cluster(REGIONS)) as cluster:
        archives = {node.name: workspace().new_directory("archive") for node in cluster}
        for node in cluster:
            node.settings |= {"archive_mode": True, "archive_command": f"cp %p {archives[node.name]}/%f"}
        cluster.start()
        backups = {node.name: base_backup(node, "--wal-method=none") for node in cluster}

        # All of this is later than the backups.
        make_wallets(cluster)
        for node in cluster:
            node.sql("INSERT INTO wallets (coins) SELECT 100 FROM generate_series(1, 3)")
        cluster["sg1"].sql(f"CREATE TABLE diary ({KEYED}, point text) USING tippy")
        with transfers(cluster, cluster["sg1"].column("SELECT id FROM wallets"), [*cluster.nodes] * 2) as made:
            for point in POINTS:
                goal = len(made) + 20
                wait_until(lambda goal=goal: len(made) >= goal)
                cluster["sg2"].sql(CREATE, [point])
                cluster["va1"].sql("INSERT INTO diary (point) VALUES (%s)", [point])
        cluster["sg1"].sql("DROP TABLE wallets")

        for node in cluster:
            last = node.value("SELECT pg_walfile_name(pg_switch_wal())")
            wait_until(lambda node=node, last=last: node.value(ARCHIVED, [last]), "the archive")

        @contextlib.contextmanager
        def recovered(name, point):
            with contextlib.closing(recover(cluster[name], backups[name], archives[name], point)) as server:
                server.start()
                wait_until(lambda: not server.value("SELECT pg_is_in_recovery()"), "the end of recovery")
                yield server

        yield cluster, recovered


def test_what_is_refused(backed_up):
    cluster, recovered = backed_up
    for name, sqlstate in (("first", "42710"), ("", "22023"), ("x" * 64, "22023")):
        with fails_with(sqlstate):
            cluster["va1"].sql(CREATE, [name])
    with fails_with("55000", "not recovered"):
        cluster["sg1"].sql(RESUME, ["third"])
    with recovered("sg1", "third") as server:
        with fails_with("55000", "not recovered"):
            server.sql(RESUME, ["first"])
        with fails_with("55006", "is running"):
            server.sql(RESUME, ["third"])

    cluster["va1"].stop()
    with fails_with("40001", "va1"):
        cluster["sg1"].sql(CREATE, ["fourth"])
    assert cluster["sg1"].column("SELECT name FROM tippy.restore_points ORDER BY created") == POINTS


@pytest.mark.parametrize(("number", "new_etcd"), [(1, False), pytest.param(2, True, marks=pytest.mark.slow)])
def test_a_cluster_goes_back_to_a_point_taken_during_transfers(backed_up, number, new_etcd):
    cluster, recovered = backed_up
    for node in cluster:
        node.stop()
    if new_etcd:
        cluster.etcd.ctl("del", "--prefix", "/")

    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(recovered(name, POINTS[number])) for name in cluster.nodes]
        with fails_with("55000"):
            coins(nodes[0])
        for node in nodes:
            wait_until(lambda node=node: node.sql(RESUME, [POINTS[number]]), ignore=psycopg.errors.ObjectInUse)

        whole = "SELECT bool_and(cardinality(secondaries) = 2) FROM tippy.shards"
        wait_until(lambda: all(node.value(whole) for node in nodes), "new copies")
        wait_until(lambda: not any(node.value("SELECT count(*) FROM pg_prepared_xacts") for node in nodes))
        for node in nodes:
            assert node.sql("SELECT count(*), sum(coins) FROM wallets") == [(12, 1200)]
            assert node.column("SELECT point FROM diary ORDER BY id") == POINTS[:number]

        nodes[0].sql("UPDATE wallets SET coins = coins + 1")
        for node in nodes:
            node.sql("SELECT tippy.wait_for_replication()")
        held = [sorted(node.column("SELECT contents FROM tippy.held_rows('wallets')")) for node in nodes]
        assert len(held[0]) == 12
        assert held[0] == held[1] == held[2]

        cluster["va1"].start()
        wait_until(lambda: "restored" in cluster["va1"].log() or "lost the records" in cluster["va1"].log())
        with fails_with("55000"):
            cluster["va1"].sql("TABLE diary")


def test_on_a_single_server_it_is_postgresqls(db, server):
    since = server.log_position()
    db.sql(CREATE, ["alone"])
    server.wait_for_log('restore point "alone" created', since)
