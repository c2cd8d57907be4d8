"""A node comes back with other data than the cluster expects of it."""

import shutil

import psycopg
import pytest

from failover.helpers import (
    COLUMNS,
    add_row,
    assert_sound,
    frozen_together,
    host,
    logs,
    read,
    replace_directory,
    retry,
    settle,
    wait_failed_over,
)
from harness import wait_until


def assert_never_stale(cluster, node, table, key, expected):
    """Read through the node until it has its shards back."""
    epoch = logs(cluster)[node.name]["epoch"]
    answers = set()

    def is_back():
        try:
            answers.update(node.column(f"SET tippy.commit_timeout = '200ms'; SELECT n FROM {table} WHERE id = '{key}'"))
        except (psycopg.errors.SerializationFailure, psycopg.errors.ObjectNotInPrerequisiteState):
            return False
        return logs(cluster)[node.name]["epoch"] > epoch and host(cluster, node.name) == node.name

    wait_until(is_back, "the node to be rebuilt")
    assert answers == {expected}


def test_the_schema_changes_without_a_deposed_node(quad, table):
    sg1, va1 = quad["sg1"], quad["va1"]
    key = add_row(sg1, table, 1)
    sg1.kill()
    wait_failed_over(quad, "sg1")

    retry(va1, f"ALTER TABLE {table} ADD added int DEFAULT 7, ALTER n TYPE bigint; CREATE TABLE later {COLUMNS}")
    add_row(va1, "later")

    assert assert_sound(quad, table) == 1
    assert retry(sg1, f"SELECT n, added FROM {table} WHERE id = %s", [key]) == [(1, 7)]
    add_row(sg1, "later")
    retry(sg1, "ALTER TABLE later DROP filler")
    assert assert_sound(quad, "later") == 2


def test_a_stale_copy_of_the_files_is_rebuilt(quad, table, tmp_path):
    va2 = quad["va2"]
    key = add_row(va2, table, 1)
    for node in quad:
        node.reload({"tippy.failover": "off"})
    retry(va2, "CREATE TABLE numbered (id serial) USING tippy")
    retry(va2, "INSERT INTO numbered DEFAULT VALUES")
    va2.stop()
    shutil.copytree(va2.directory, tmp_path / "old")
    va2.start()
    retry(va2, f"UPDATE {table} SET n = 2")
    retry(va2, "INSERT INTO numbered SELECT FROM generate_series(1, 100)")
    va2.stop()
    replace_directory(va2, tmp_path / "old")
    va2.start()
    with pytest.raises(psycopg.errors.SerializationFailure):
        va2.sql("SET tippy.commit_timeout = '200ms'; SELECT nextval('numbered_id_seq')")
    for node in quad:
        node.reload({"tippy.failover": "on"})

    assert_never_stale(quad, va2, table, key, 2)
    assert assert_sound(quad, table) == 1


def test_a_restored_base_backup_is_rebuilt(quad, table):
    sg2 = quad["sg2"]
    key = add_row(sg2, table, 1)
    sg2.run("pg_basebackup", "--checkpoint=fast", "--no-sync", "--pgdata", backup := sg2.directory.with_name("backup"))
    retry(sg2, f"UPDATE {table} SET n = 2")
    sg2.kill()
    replace_directory(sg2, backup)
    shutil.rmtree(backup)
    sg2.start()

    assert_never_stale(quad, sg2, table, key, 2)
    assert assert_sound(quad, table) == 1


def test_a_node_with_a_wiped_disk_is_rebuilt(quad, table):
    old = quad["va1"]
    key = add_row(old, table, 1)
    old.close()

    new = quad.new_node("virginia", "va1").start()
    new.sql("CREATE EXTENSION tippy")
    assert assert_sound(quad, table) == 1
    assert read(new, table, key) == 1
    assert add_row(new, table) > key


def test_a_node_with_a_salvaged_store_is_rebuilt(quad, table):
    node = quad["va1"]
    keys = [add_row(each, table, 1) for each in quad]
    quad.wait_for_replication()
    node.stop()
    wait_failed_over(quad, "va1")
    for file in node.store.glob("leveldb/*"):
        file.unlink()

    node.restart({"tippy.salvage": True})
    assert assert_sound(quad, table) == 4
    assert [read(node, table, key) for key in keys] == [1] * 4
    assert node.sql("SELECT * FROM tippy.verify(%s)", [table]) == []
    node.restart({"tippy.salvage": None})


def test_the_whole_cluster_restarts(quad, table):
    for node in quad:
        add_row(node, table, 1)
    epochs = {name: log["epoch"] for name, log in logs(quad).items()}

    with frozen_together([*quad, quad.etcd]):
        for daemon in [quad.etcd, *quad]:
            daemon.kill()
    for node in quad:
        node.start(wait=False)
    quad.etcd.start()
    for node in quad:
        node.wait_ready()

    for node in settle(quad):
        assert retry(node, f"UPDATE {table} SET n = n + 1 RETURNING 1") == [(1,)] * 4
    assert retry(quad["sg1"], f"SELECT sum(n) FROM {table}") == [(20,)]
    assert {name: log["epoch"] for name, log in logs(quad).items()} == epochs
