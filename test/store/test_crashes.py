"""Every acknowledged commit survives, and nothing else does."""

import concurrent.futures
import os
import random
import signal

import psycopg
import pytest

from harness import wait_until, workspace
from harness.processes import is_alive, stopped_process
from store.helpers import stat
from store.load import BUSY, Load

WAYS = ["backend", "worker", "server", "power", "power twice", "fast shutdown", "worker restart"]

CHECKPOINT = "SELECT checkpoint_lsn FROM pg_control_checkpoint()"


def crash_rounds(faults, rounds, seed):
    server, rng = faults.server, random.Random(seed)
    load = Load(server, seed)
    unsynced = 0
    for number in range(rounds):
        way = WAYS[number % len(WAYS)]
        worker = stat(server, "worker_pid")
        with load.running(crash=way != "worker restart"):
            load.advance(rng.randint(1, 150))
            if way == "backend":
                sessions = server.column("SELECT pid FROM pg_stat_activity WHERE application_name = 'load'")
                server.kill_process(rng.choice(sessions))
            elif way == "worker":
                server.kill_process(worker)
            elif way == "server":
                server.kill()
            elif way == "fast shutdown":
                server.stop()
            elif way == "worker restart":
                server.sql("SELECT pg_terminate_backend(%s, 60000)", [worker])
                wait_until(lambda old=worker: stat(server, "worker_pid") != old, "a new worker")
                load.advance(20)
            else:
                unsynced += faults.lose_power(rng)

        if way == "power twice":
            since = server.log_position()
            server.start(wait=False).wait_for_log("redo starts|redo is not required", since)
            faults.lose_power(rng)
        if not server.running:
            server.start()
        load.check()
    assert unsynced > 0


def test_crashes_under_load(faults):
    crash_rounds(faults, len(WAYS), seed=1)


@pytest.mark.slow
def test_a_hundred_crashes_under_load(faults):
    """Two ways in seven are orderly."""
    crash_rounds(faults, 140, seed=int(os.environ.get("SEED", "2")))


def test_a_commit_costs_one_fsync(faults):
    server = faults.server
    server.restart({"autovacuum": False, "wal_writer_delay": "10s", "tippy.cache_size": None})
    with server.connect() as session:
        session.sql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy")
        session.sql("CHECKPOINT")
        before = len(faults.synced_paths())
        for _ in range(300):
            session.sql("INSERT INTO t (body) VALUES (repeat('x', 400))")
        paths = faults.synced_paths()[before:]

    # The WAL writer may add one for a record of the background writer's.
    assert 300 <= len(paths) <= 303
    assert all("/pg_wal/" in path for path in paths)


def test_a_checkpoint_waits_for_leveldb(faults):
    server = faults.server
    server.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id")
    before = server.value(CHECKPOINT)
    with concurrent.futures.ThreadPoolExecutor() as pool, faults.disk("stuck"):
        checkpoint = pool.submit(server.sql, "CHECKPOINT")
        assert not concurrent.futures.wait([checkpoint], timeout=1).done
        assert server.value(CHECKPOINT) == before
        assert faults.lose_power(random.Random(1)) > 0
    assert server.start().value("SELECT sum(id) FROM t") == 500500


def test_a_checkpoint_leaves_nothing_to_the_wal(faults):
    """The rows fill several of LevelDB's logs, all of which must be synced."""
    server = faults.server
    server.sql("CREATE TABLE t USING tippy AS SELECT id, md5(id::text) FROM generate_series(1, 50000) id")
    server.sql("CHECKPOINT")
    faults.lose_power(random.Random(1))
    assert server.start().value("SELECT count(*) FROM t WHERE md5 = md5(id::text)") == 50000


def test_a_checkpoint_while_the_worker_is_down_loses_nothing(faults):
    server = faults.server
    server.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id")
    worker = stat(server, "worker_pid")
    with server.connect() as session:
        # A stopped postmaster starts no new worker.
        os.kill(server.pid, signal.SIGSTOP)
        session.sql("SELECT pg_terminate_backend(%s)", [worker])
        running = "SELECT pg_stat_clear_snapshot(); SELECT pid FROM pg_stat_activity"
        wait_until(lambda: worker not in session.column(running), "the worker to exit")

        session.sql("SET tippy.store_timeout = 100")
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="storage worker is not running"):
            session.sql("INSERT INTO t VALUES (0)")
        session.sql("CHECKPOINT")
        faults.lose_power(random.Random(1))
    assert server.start().sql("SELECT count(*), sum(id) FROM t") == [(1000, 500500)]


def test_the_death_of_the_postmaster_leaves_no_process(make_server):
    server = make_server(BUSY)
    load = Load(server)
    with load.running(crash=True):
        load.advance(30)
        postmaster, *children = server.processes()
        postmaster.kill()
    wait_until(lambda: not any(map(is_alive, children)) and not server.running, "the children to exit")
    load.check(server.start())


def test_waits_for_a_stopped_worker_end(make_server):
    server = make_server()
    server.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id")
    server.restart()
    with stopped_process(stat(server, "worker_pid")), server.connect() as session:
        # More requests are abandoned than there are channels.
        session.sql("SET statement_timeout = 20")
        for _ in range(20):
            with pytest.raises(psycopg.errors.QueryCanceled):
                session.sql("SELECT sum(id) FROM t")
        session.sql("RESET statement_timeout; SET tippy.store_timeout = 100")
        with pytest.raises(psycopg.errors.IoError, match="did not answer within 100 ms"):
            session.sql("SELECT sum(id) FROM t")
    assert server.value("SELECT sum(id) FROM t") == 500500


def test_single_user_mode_recovers_reads_and_writes(make_server):
    server = make_server(BUSY)
    load = Load(server, chores=[])
    with load.running(crash=True):
        load.advance(50)
        server.kill()

    script = "DELETE FROM stored WHERE id < 99; DELETE FROM oracle WHERE id < 99\nVACUUM\nSELECT tippy.compact()\n"
    script += "INSERT INTO stored VALUES (-1, 0, 0, 'x'); INSERT INTO oracle VALUES (-1, 0, 0, md5('x'))\n"
    single = ["postgres", "--single", "-D", server.directory, "-c", "exit_on_error=on", "postgres"]
    workspace().run(*single, stdin=script, env=workspace().sanitizer_environment)
    load.check(server.start())
    assert server.value("SELECT body FROM stored WHERE id = -1") == b"x"
