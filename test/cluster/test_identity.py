"""A member serves only as the node that it joined as, and leaves only when nobody needs it."""

import shutil

import psutil
import psycopg
import pytest

from cluster.helpers import ONE, TWO, records, refusal, states, worker_pid
from harness import wait_until, workspace

NODES = "TABLE tippy.nodes"


def wait_for_refusal(node, expected):
    def refuses():
        try:
            node.sql(NODES)
        except psycopg.errors.ObjectNotInPrerequisiteState as error:
            return expected in str(error)
        return False

    wait_until(refuses, expected)


def test_a_member_under_other_settings(make_cluster):
    cluster = make_cluster(TWO)
    node = cluster["b"]
    good = dict(node.settings) | {"tippy.cluster": None}
    for name, value, expected in [
        ("tippy.etcd", None, "tippy.etcd is not set"),
        ("tippy.node", "a", "Set tippy.node = 'b'"),
        ("tippy.region", "west", "Set tippy.region = 'east'"),
        ("tippy.cluster", "other", "Set tippy.cluster = 'tippy'"),
        ("max_prepared_transactions", 0, "max_prepared_transactions = 64"),
    ]:
        node.restart(good | {name: value})
        assert expected in refusal(node, NODES, "55000")
        refusal(node, "DROP EXTENSION tippy CASCADE", "2BP01")

    # It accepts connections, but not as a member.
    wait_until(lambda: states(cluster["a"])["b"] == "down")
    node.restart(good)
    cluster.wait_ready()


def test_a_standby_of_a_member(make_cluster, make_server):
    cluster = make_cluster(TWO)
    backup = workspace().new_directory("backup")
    cluster["b"].run("pg_basebackup", "--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--pgdata", backup)
    standby = make_server(cluster["b"].settings, data=backup)
    assert "on a standby server" in refusal(standby, NODES, "55000")
    standby.restart({"tippy.etcd": None})
    assert "on a standby server" in refusal(standby, NODES, "55000")

    standby.restart({"tippy.etcd": cluster.etcd.url})
    standby.sql("SELECT pg_promote()")
    assert "promoted standby" in refusal(standby, NODES, "55000")
    assert states(cluster["b"]) == {"a": "up", "b": "up"}


def test_a_restored_backup_of_a_member(make_cluster, make_server):
    cluster = make_cluster(TWO)
    backup = workspace().new_directory("backup")
    cluster["b"].run("pg_basebackup", "--checkpoint=fast", "--no-sync", "--pgdata", backup)
    cluster["b"].stop()
    assert "restored backup" in refusal(make_server(cluster["b"].settings, data=backup), NODES, "55000")


@pytest.mark.slow
def test_a_copy_that_runs_beside_the_member(make_cluster, make_server):
    node = make_cluster(ONE)["a"]
    node.stop()
    twin = make_server(node.settings, data=node.directory, start=False)
    node.start().sql("SELECT tippy.set_policy('copies', '1')")
    twin.start().wait_for_log("another server is running as node")
    refusal(twin, NODES, "55006")
    assert states(node) == {"a": "up"}


def test_a_wiped_disk_under_a_members_name(make_cluster):
    cluster = make_cluster(TWO)
    old = cluster["b"]
    old.close()
    wait_until(lambda: states(cluster["a"])["b"] == "down")
    wiped = cluster.new_node("east", "b", {"tippy.advertise": old.settings["tippy.advertise"]}).start()
    assert "does not have its data" in refusal(wiped, "CREATE EXTENSION tippy", "42710")


def test_a_member_moves_to_another_address(make_cluster, make_server):
    cluster = make_cluster(TWO)
    old = cluster["b"]
    old.stop()
    new = make_server(old.settings, data=old.directory, start=False)
    address = new.settings["tippy.advertise"] = f"{new.host}:{new.port}"
    cluster.nodes["b"] = new.start()
    wait_until(lambda: cluster["a"].value("SELECT address FROM tippy.nodes WHERE node = 'b'") == address)
    cluster.wait_ready()

    try:
        old.start()
        old.wait_for_log(f'another server is running as node "b", at {address}')
        refusal(old, NODES, "55006")
    finally:
        old.close()


def test_etcd_loses_its_data(make_cluster):
    cluster = make_cluster(TWO)
    cluster.etcd.stop()
    kept = workspace().new_directory("kept", on_disk=True) / "member"
    shutil.move(cluster.etcd.directory / "member", kept)
    cluster.etcd.start()

    wait_for_refusal(cluster["a"], "etcd has lost the records")
    cluster["b"].stop()
    shutil.rmtree(cluster["b"].directory / "pg_tippy_map")
    cluster["b"].start()
    assert "etcd has lost the records" in refusal(cluster["b"], NODES, "55000")
    assert records(cluster.etcd) == {}

    cluster.etcd.stop()
    shutil.rmtree(cluster.etcd.directory / "member")
    shutil.move(kept, cluster.etcd.directory / "member")
    cluster.etcd.start()
    wait_until(lambda: cluster.wait_ready() is None, ignore=psycopg.errors.ObjectNotInPrerequisiteState)


def test_etcd_goes_back_to_before_a_node_joined(make_cluster):
    cluster = make_cluster(ONE)
    charter = cluster.etcd.ctl("get", "--print-value-only", "/tippy/postgres/cluster").strip()
    cluster.add_node("east", "b")
    cluster.etcd.ctl("put", "/tippy/postgres/cluster", charter)
    wait_for_refusal(cluster["a"], "etcd has lost the records")


def test_a_sole_member_is_dropped_and_made_again(make_cluster):
    cluster = make_cluster(ONE, join=False)
    node = cluster["a"]
    for _ in range(3):
        database = node.create_database("app")
        database.sql("DROP EXTENSION tippy CASCADE")
        database.sql("CREATE EXTENSION tippy")
        database.sql("BEGIN; DROP EXTENSION tippy CASCADE; ROLLBACK")
        database.sql("BEGIN; SAVEPOINT s; DROP EXTENSION tippy CASCADE; ROLLBACK TO s; COMMIT")
        assert "same transaction" in refusal(database, "DROP EXTENSION tippy CASCADE; CREATE EXTENSION tippy", "25001")
        assert states(database) == {"a": "up"}
        node.sql("DROP DATABASE app")

    wait_until(lambda: records(cluster.etcd, "/tippy/") == {}, "the records to go")
    assert list(node.directory.glob("pg_tippy_map/[0-9]*")) == []
    assert node.value("SELECT count(*) FROM pg_replication_slots") == 0


def test_leaving_is_finished_after_a_crash(make_cluster):
    node = make_cluster(ONE)["a"]
    psutil.Process(worker_pid(node, "tippy launcher")).suspend()
    node.sql("DROP EXTENSION tippy CASCADE")
    node.kill()
    node.start()
    wait_until(lambda: not list(node.directory.glob("pg_tippy_map/[0-9]*")), "the map to go")
    assert node.value("SELECT count(*) FROM pg_replication_slots") == 0
    node.sql("CREATE EXTENSION tippy")
    assert states(node) == {"a": "up"}


def test_a_drop_that_fails_leaves_the_member_running(make_cluster):
    node = make_cluster(ONE, join=False)["a"]
    database = node.create_database("app")
    node.sql("ALTER DATABASE app IS_TEMPLATE true")
    refusal(node, "DROP DATABASE app", "42809")
    database.sql("SELECT tippy.set_policy('copies', '1')")


def test_a_sole_member_is_dropped_while_etcd_is_down(make_cluster):
    cluster = make_cluster(ONE, join=False)
    cluster["a"].create_database("app")
    cluster.etcd.stop()
    cluster["a"].sql("DROP DATABASE app")
    cluster["a"].wait_for_log("without cleaning up")
    cluster.etcd.start()
    assert states(cluster["a"].create_database("app")) == {"a": "up"}


def test_a_member_that_others_need_is_dropped_only_by_force(make_cluster):
    cluster = make_cluster(TWO, join=False)
    members = [node.create_database("app") for node in cluster]
    cluster["a"].restart()
    assert "tippy.force_drop" in refusal(cluster["a"], "DROP DATABASE app WITH (FORCE)", "2BP01")
    for statement in ("DROP EXTENSION tippy CASCADE", "DROP SCHEMA tippy CASCADE"):
        refusal(members[1], statement, "2BP01")

    cluster["a"].sql("DROP DATABASE app", options="-c tippy.force_drop=on")
    wait_until(lambda: states(members[1])["a"] == "down")
    cluster["b"].sql("DROP DATABASE app")
    wait_until(lambda: records(cluster.etcd, "/tippy/") == {}, "the records to go")


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER DATABASE postgres RENAME TO other",
        "ALTER DATABASE postgres SET TABLESPACE pg_default",
        "CREATE DATABASE other TEMPLATE postgres",
    ],
)
def test_a_member_is_not_renamed_moved_or_copied(cluster, statement):
    assert "pg_dump" in refusal(cluster["sg1"].database("template1"), statement, "0A000")


def test_a_member_that_was_renamed_or_copied_without_etcd(make_cluster):
    cluster = make_cluster(ONE, join=False)
    node = cluster["a"]
    node.create_database("app")
    node.restart({"tippy.etcd": None})
    node.sql("CREATE DATABASE clone TEMPLATE app")
    node.sql("ALTER DATABASE app RENAME TO renamed")
    node.restart({"tippy.etcd": cluster.etcd.url})

    assert "is a copy of a cluster's member" in refusal(node.database("clone"), NODES, "55000")
    assert 'joined its cluster as "app"' in refusal(node.database("renamed"), NODES, "55000")
    node.sql("ALTER DATABASE renamed RENAME TO app")
    node.sql("DROP DATABASE clone")
    assert states(node.database("app")) == {"a": "up"}
