"""Moving a store to a memory node and back, backing it up, and keeping copies away from it."""

import os
import re
import shutil
import signal

import psycopg
import pytest

from failover.helpers import FAILOVER, assert_sound, retry, settle, wait_failed_over
from harness import MemoryNode, ServerError, wait_until, workspace
from manual.pages import blocks, page
from memnode.helpers import create, impatient, insert, on, right_rows, stats
from store.helpers import base_backup, make_standby, wait_for_replay
from store.load import BUSY, Load, check_copy


def local_files(server):
    return list(server.directory.glob("tippy/*/*"))


def stores(node):
    return sorted(path.name for path in node.directory.iterdir())


def test_moving_in_and_out(make_node, make_server):
    first, second = make_node(), make_node()
    server = make_server()
    create(server, 3000)
    keys = [server.value("SELECT tippy.next_key()")]

    # The server may have crashed before any of the moves.
    steps = [(first, "fast"), (None, "immediate"), (second, "immediate"), (None, "fast")]
    for number, (node, mode) in enumerate(steps, 1):
        since = server.log_position()
        server.restart({"tippy.memory_node": node and node.address}, mode)
        assert "moved the tippy store" in server.log(since)
        assert right_rows(server) == 3000 * number
        assert bool(local_files(server)) == (node is None)
        assert [len(stores(first)), len(stores(second))] == [1, number > 2]
        insert(server, 3000 * number + 1, 3000 * (number + 1))
        keys.append(server.value("SELECT tippy.next_key()"))
    assert keys == sorted(set(keys))
    assert server.sql("SELECT * FROM tippy.verify('t')") == []


def test_a_move_that_fails_leaves_the_store_where_it_was(make_node, make_server):
    node = make_node("--memory=16MB")
    server = make_server()
    create(server, 36000)
    with pytest.raises(ServerError, match=r"no room for this store within --memory \(16 MB\)"):
        server.restart(on(node))
    for typo in "nowhere", "127.0.0.1:0", "::1:7432":
        with pytest.raises(ServerError, match=f'invalid value for parameter "tippy.memory_node": "{typo}"'):
            server.restart({"tippy.memory_node": typo})
    server.restart({"tippy.memory_node": None})
    assert right_rows(server) == 36000
    wait_until(lambda: not stores(node), "the half of a store to go")


@pytest.mark.parametrize("inward", [True, False])
def test_a_move_that_is_killed_half_way_begins_again(node, make_server, inward):
    server = make_server(None if inward else on(node))
    create(server, 40000)
    server.sql("SELECT tippy.compact()")
    target = node.directory if inward else server.directory
    ticket = server.directory / "tippy/memory_node"

    # The move may end before it is caught, and is then undone.
    def interrupt():
        server.restart({"tippy.memory_node": None if inward else node.address})
        server.stop()
        before = set(target.rglob("*.ldb"))
        server.settings["tippy.memory_node"] = node.address if inward else None
        server.start(wait=False)
        while server.running and not set(target.rglob("*.ldb")) - before:
            pass
        os.kill(server.pid, signal.SIGSTOP)
        server.kill()
        return ticket.exists() != inward

    wait_until(interrupt, "a move to be cut short", ignore=FileNotFoundError)
    assert right_rows(server.start()) == 40000
    assert ticket.exists() == inward


def test_the_commands_of_the_manual(make_server, cleanup):
    node = MemoryNode()
    cleanup.callback(node.close)
    places = {"/etc/tippy": f"{node.directory}/etc", "/var/lib/": f"{node.directory}/", "10.0.0.5:7432": node.address}
    commands, settings = (text for _, text in blocks(page("memory-nodes"), "sh", "")[:2])
    for theirs, ours in places.items():
        commands, settings = commands.replace(theirs, ours), settings.replace(theirs, ours)

    daemon = workspace().spawn(
        ["bash", "-ec", commands.replace("\ntippy-memnode", "\nexec tippy-memnode")], env=node.env
    )
    cleanup.callback(daemon.wait)
    cleanup.callback(daemon.terminate)
    wait_until((node.directory / "tippy-memnode").exists, "the daemon's directory")
    server = make_server(dict(re.findall(r"^(\S+) = '(.*)'$", settings, re.MULTILINE)))
    create(server, 100)
    assert right_rows(server) == 100
    assert not local_files(server)


def test_a_store_follows_its_directory_to_another_node(make_node, make_server):
    old, new = make_node(), make_node()
    server = make_server(on(old))
    create(server, 3000)
    server.stop()
    old.stop()
    with pytest.raises(ServerError, match=f'memory node "{new.address}": directory .* has no store {stores(old)[0]}'):
        server.restart(on(new))
    with pytest.raises(ServerError, match=f'memory node "{old.address}": could not connect'):
        server.restart({"tippy.memory_node": None, "tippy.store_timeout": "100ms"})

    workspace().run("cp", "-a", old.store_of(server).parent, new.directory)
    server.restart(on(new, {"tippy.store_timeout": None}))
    assert right_rows(server) == 3000

    # The node's directory is a store like any other.
    server.stop()
    new.stop()
    store = new.store_of(server)
    shutil.rmtree(server.directory / "tippy")
    workspace().run("cp", "-a", store, server.directory)
    server.restart({"tippy.memory_node": None})
    assert right_rows(server) == 3000


def test_a_base_backup_holds_the_whole_store(node, make_server):
    primary = make_server(on(node, BUSY))
    load = Load(primary)
    with load.running():
        load.advance(60)
        acknowledged = set(load.acknowledged)
        backup = base_backup(primary)
        load.advance(20)
    wait_until(lambda: not local_files(primary), "the local copy to go")
    primary.run("pg_verifybackup", "--no-parse-wal", backup)

    # With the settings of the original, it gets a store of its own.
    check_copy(make_server(primary.settings, data=backup), acknowledged)
    assert len(stores(node)) == 2
    load.check()

    node.close()
    check_copy(make_server(BUSY, data=backup), acknowledged)


def test_a_backup_without_its_copy_of_the_store_refuses_to_start(node, make_server):
    primary = make_server(on(node))
    create(primary, 100)
    backup = base_backup(primary)
    primary.stop()
    shutil.rmtree(backup / "tippy/points")
    with pytest.raises(ServerError, match="holds no point as new as the start of the backup"):
        make_server(primary.settings, data=backup)
    assert right_rows(primary.start()) == 100


def test_a_standby_has_a_store_of_its_own_and_serves_no_backup(node, make_server):
    primary = make_server(on(node))
    create(primary, 3000)
    standby = make_standby(make_server, primary)
    insert(primary, 3001, 6000)
    wait_for_replay(primary, standby)
    standby.restart(mode="immediate")
    wait_for_replay(primary, standby)
    assert right_rows(standby) == 6000

    with pytest.raises(RuntimeError, match="a standby on a memory node cannot serve base backups"):
        base_backup(standby)
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="cannot serve base backups"):
        standby.sql("SELECT pg_backup_start('test')")
    standby.sql("SELECT pg_promote()")
    standby.sql("DELETE FROM t WHERE id > 1000; SELECT tippy.compact()")
    assert right_rows(make_server(data=base_backup(standby))) == 1000
    assert right_rows(primary) == 6000


def test_a_copy_of_the_data_directory_does_not_get_the_store(node, make_server):
    server = make_server(on(node))
    create(server, 100)
    with server.frozen():
        copy = make_server(server.settings, data=server.directory, start=False)
    (copy.directory / "postmaster.pid").unlink()
    server.sql("SELECT tippy.flush()")
    with pytest.raises(ServerError, match="is in use by another copy of this data directory"):
        copy.start()

    # Nor later, however often it asks, and whether to use the store or to move it out.
    insert(server, 101, 200)
    server.stop()
    for address in node.address, node.address, None:
        with pytest.raises(ServerError, match="is not of the same moment as this data directory"):
            copy.restart({"tippy.memory_node": address})

    stranger = make_server(data=workspace().initdb(workspace()), start=False)
    workspace().run("cp", "-a", server.directory / "tippy", stranger.directory)
    with pytest.raises(ServerError, match="names the store of another database cluster"):
        stranger.start()
    assert right_rows(server.start()) == 200


def test_a_cold_copy_on_local_disk_leaves_the_store_to_the_original(node, make_server):
    server = make_server(on(node))
    create(server, 100)
    server.stop()
    copy = make_server(data=server.directory)
    copy.sql("DELETE FROM t WHERE id > 10; SELECT tippy.compact()")
    assert (right_rows(copy), right_rows(server.start())) == (10, 100)


def test_a_node_that_has_lost_a_point_is_refused_until_the_wal_is_replayed(node, make_server):
    server = make_server(impatient(node))
    create(server, 100)
    server.sql("CHECKPOINT")
    home, older = node.store_of(server).parent, workspace().new_directory("older") / "store"
    with node.frozen():
        workspace().run("cp", "-a", home, older)
    insert(server, 101, 3000)
    server.sql("SELECT tippy.flush()")
    node.kill()
    shutil.rmtree(home)
    older.rename(home)
    node.start()
    server.wait_for_log("WARNING: .* is older than what it has acknowledged")
    assert "the memory node is lost" in server.column("SELECT problem FROM tippy.check()")
    server.restart()
    assert right_rows(server) == 3000


@pytest.mark.parametrize("end", ["fast", "immediate"])
def test_a_copy_of_the_node_from_before_the_last_checkpoint_is_refused(node, make_server, end):
    server = make_server(on(node))
    home, aside = node.store_of(server).parent, workspace().new_directory("aside")
    create(server, 100)
    server.sql("CHECKPOINT")
    with node.frozen():
        workspace().run("cp", "-a", home, aside / "older")
    insert(server, 101, 200)
    if end == "immediate":
        server.sql("CHECKPOINT")
    server.stop(end)

    def swap(out, back):
        node.stop()
        workspace().run("mv", home, aside / out)
        workspace().run("mv", aside / back, home)
        node.start()

    swap("right", "older")
    with pytest.raises(ServerError, match="is not of the same moment as this data directory"):
        server.start()
    swap("older", "right")
    assert right_rows(server.start()) == 200


def test_a_full_member_goes_on_copying_and_can_be_emptied(make_node, make_cluster):
    a, b = cluster = make_cluster({"singapore": ["a", "b"]})
    b.restart(on(make_node("--memory=16MB")))
    cluster.wait_ready()
    create(a, 36000)
    cluster.wait_for_replication()
    assert b.sql("SELECT * FROM tippy.held_counts('t')") == [("a", 36000)]
    wait_until(lambda: (now := stats(b))["needed_bytes"] >= now["allowed_bytes"], "a full node")
    with pytest.raises(psycopg.errors.OutOfMemory):
        insert(b, -1, -1)

    a.sql("INSERT INTO t VALUES (0); DELETE FROM t")
    cluster.wait_for_replication()
    wait_until(lambda: b.sql("SELECT tippy.compact()") and not insert(b, -1, -1), ignore=psycopg.errors.OutOfMemory)
    assert a.column("SELECT id FROM t") == [-1]


def test_the_members_of_a_cluster_can_share_a_node_and_fail_over(node, make_cluster):
    first, second = cluster = settle(make_cluster({"singapore": ["sg1", "sg2"]}, on(node, FAILOVER)))
    create(first, 1500)
    insert(second, 1501, 3000)
    assert right_rows(first) == right_rows(second) == 3000
    assert len(stores(node)) == 2

    settle(cluster)
    second.kill()
    wait_failed_over(cluster, "sg2")
    retry(first, "DELETE FROM t WHERE id > 2000")
    assert assert_sound(cluster, "t") == right_rows(second) == 2000
