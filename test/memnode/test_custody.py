"""Moving a store to a memory node and back, backing it up, and keeping copies away from it."""

import shutil

import psycopg
import pytest

from harness import ServerError, wait_until, workspace
from memnode.helpers import create, impatient, insert, on, right_rows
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


def test_an_older_copy_of_the_node_is_refused(node, make_server):
    server = make_server(on(node))
    home = node.store_of(server).parent
    older = workspace().new_directory("older") / "store"
    with node.frozen():
        workspace().run("cp", "-a", home, older)
    create(server, 100)
    server.sql("CHECKPOINT")
    server.stop()
    node.stop()
    shutil.rmtree(home)
    older.rename(home)
    node.start()
    with pytest.raises(ServerError, match="is not of the same moment as this data directory"):
        server.start()


def test_the_members_of_a_cluster_can_share_a_node(node, make_cluster):
    first, second = make_cluster({"singapore": ["sg1", "sg2"]}, on(node))
    create(first, 1500)
    insert(second, 1501, 3000)
    assert right_rows(first) == right_rows(second) == 3000
    assert len(stores(node)) == 2
