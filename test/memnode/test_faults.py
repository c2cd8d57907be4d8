"""A node that dies, hangs or is full gives errors in time, loses nothing, and is picked up again."""

import concurrent.futures
import contextlib
import random

import psycopg
import pytest

from harness import ServerError, ServerOnMemoryNode, wait_until
from memnode.helpers import MB, await_tables, create, impatient, insert, on, right_rows, stats
from store.helpers import Faults, make_standby, wait_for_replay
from store.load import BUSY, Load

LOST = psycopg.errors.ConnectionFailure


@contextlib.contextmanager
def dead(node):
    node.kill()
    yield
    node.start()


def frozen(node):
    return node.frozen()


def await_return(server):
    wait_until(lambda: server.sql("SELECT tippy.flush()"), "the node to be picked up", ignore=LOST)
    wait_until(lambda: not server.sql("BEGIN; INSERT INTO t VALUES (-1); ROLLBACK"), "writes to resume", ignore=LOST)


def test_sessions_do_not_notice_a_node_that_restarts_or_loses_power(cleanup):
    server = ServerOnMemoryNode(BUSY | {"tippy.memory_node_timeout": "60s"})
    cleanup.callback(server.close)
    node, faults = server.node, Faults(server)
    server.start().sql("CREATE EXTENSION tippy")
    load, rng = Load(server, chores=["VACUUM stored"]), random.Random(1)
    unsynced = 0
    with load.running():
        for way in ("power", "stop", "process", "power"):
            server.sql("CHECKPOINT")
            load.advance(40)

            # This waits until the node has applied the writes, and syncs none.
            server.sql("SELECT count(*) FROM tippy.stored_values('stored')")
            if way == "power":
                unsynced += faults.lose_power(rng, node)
            elif way == "stop":
                node.stop()
            else:
                node.processes()[-1].kill()
            if not node.running:
                node.start()
        load.advance(20)
    load.check()
    assert unsynced > 0


def test_check_reports_a_node_that_is_lost_while_it_asks(node, make_server):
    server = make_server(on(node, {"tippy.memory_node_timeout": "1s"}))
    with frozen(node):
        assert "the memory node is lost" in server.column("SELECT problem FROM tippy.check()")


@pytest.mark.parametrize("away", [dead, frozen])
def test_a_node_that_is_away_gives_errors_and_loses_nothing(node, make_server, away):
    server = make_server(impatient(node))
    create(server, 6000)
    with server.connect() as session, concurrent.futures.ThreadPoolExecutor() as pool:
        assert right_rows(session) == 6000
        with away(node):
            # Commits do not wait for the node.
            insert(session, 6001, 6010)
            with pytest.raises(LOST, match=f'could not read from the tippy store: memory node "{node.address}"'):
                right_rows(session)
            server.wait_for_log("WARNING:  could not write to the tippy store: memory node")
            with pytest.raises(LOST, match="could not write to the tippy store"):
                insert(session, 7000, 7000)
            session.sql("CREATE TABLE plain AS SELECT 1")
            checkpoint = pool.submit(server.sql, "CHECKPOINT")
        checkpoint.result()
        await_return(server)
        assert right_rows(session) == 6010
    server.kill()
    assert right_rows(server.start()) == 6010


def test_a_wait_for_a_node_that_hangs_can_be_cancelled(node, make_server):
    server = make_server(on(node, {"tippy.memory_node_timeout": "1h", "tippy.store_timeout": "1h"}))
    create(server, 6000)
    with server.connect() as old, server.connect() as new:
        assert right_rows(old) == 6000
        with node.frozen():
            for session in old, new:
                with pytest.raises(psycopg.errors.QueryCanceled), session.transaction():
                    session.sql("SET LOCAL statement_timeout = 200")
                    right_rows(session)
        assert right_rows(old) == 6000


def test_commits_survive_the_loss_of_both(node, make_server):
    server = make_server(impatient(node))
    create(server, 3000)
    node.kill()
    insert(server, 3001, 3010)
    server.stop()
    assert "could not close the tippy store" in server.log()

    server.settings["tippy.store_timeout"] = "200ms"
    with pytest.raises(ServerError, match=f'memory node "{node.address}": could not connect: Connection refused'):
        server.start()

    # A start waits for its node, unless it is told to stop.
    server.settings["tippy.store_timeout"] = "1h"
    since = server.log_position()
    server.start(wait=False)
    server.wait_for_log("connecting to memory node", since)
    server.stop()
    server.start(wait=False)
    node.start()
    server.wait_ready(since)
    assert right_rows(server) == 3010


def test_a_standby_waits_for_its_node(node, make_server):
    primary = make_server({"wal_keep_size": "1GB"})
    standby = make_standby(make_server, primary, start=False)
    standby.restart(impatient(node))
    with dead(node):
        standby.wait_for_log("WARNING:  could not write to the tippy store")
        create(primary, 3000)
        primary.sql("CHECKPOINT")
        flushed = primary.value("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: standby.value("SELECT pg_last_wal_receive_lsn() >= %s", [flushed]), "the WAL to arrive")
        assert standby.value("SELECT pg_last_wal_replay_lsn() < %s", [flushed])
    wait_for_replay(primary, standby)
    assert right_rows(standby) == 3000


def fill_up(server, table="t"):
    """Returns the number of rows that were taken."""
    create(server, table=table)
    with pytest.raises(psycopg.errors.OutOfMemory, match=r'memory node "\S+" is full'):
        for rows in range(0, 200_000, 1000):
            insert(server, rows + 1, rows + 1000, table)
    return rows


def test_a_full_node_refuses_new_values_until_there_is_room(make_node, make_server):
    node = make_node("--memory=16MB")
    server = make_server(on(node))
    neighbour = make_server(on(node))
    create(neighbour, 100)
    neighbour.stop()
    wait_until(lambda: len(node.processes()) == 2, "its store to leave memory")
    create(server, 100, "kept")
    rows = fill_up(server)
    assert 448 * rows > 6 * MB
    assert stats(server)["resident_bytes"] < 12 * MB
    node.wait_for_log("full: ")
    assert any("the memory node is full" in problem for problem in server.column("SELECT problem FROM tippy.check()"))

    # All else goes on, even recovery, and a server whose buffers must displace tables.
    assert right_rows(neighbour.start()) == 100
    wait_until(lambda: stats(server)["resident_bytes"] <= 6 * MB, "tables to make room")
    neighbour.close()
    server.sql("CHECKPOINT")
    server.kill()
    assert right_rows(server.start()) == rows
    server.sql("DELETE FROM t")
    server.sql("SELECT tippy.compact()")
    wait_until(lambda: not insert(server, 101, 200, "kept"), "room", ignore=psycopg.errors.OutOfMemory)
    assert right_rows(server, "kept") == 200


def test_stores_are_apart_and_within_their_own_limit(make_node, make_server):
    node = make_node("--memory=64MB", "--memory-per-store=16MB")
    greedy, modest = make_server(on(node)), make_server(on(node))
    rows = fill_up(greedy)
    create(modest, 3000)
    [process] = [each for each in node.processes() if each.cwd() == str(node.store_of(greedy).parent)]
    process.suspend()
    modest.sql("SELECT tippy.compact()")
    assert right_rows(modest) == 3000
    process.kill()
    assert right_rows(greedy) == rows

    node.stop()
    node.arguments = ["--memory=128MB"]
    node.start()
    wait_until(lambda: not insert(greedy, rows + 1, rows + 8000), "room", ignore=psycopg.errors.OutOfMemory)
    greedy.sql("SELECT tippy.compact()")
    await_tables(greedy, node)

    # What does not fit after a restart is read from the directory.
    modest.stop()
    node.stop()
    node.arguments = ["--memory=16MB"]
    node.start()
    assert right_rows(greedy) == rows + 8000
    wait_until(lambda: 0 < stats(greedy)["resident_bytes"] < 12 * MB < stats(greedy)["needed_bytes"], "a part to fit")
