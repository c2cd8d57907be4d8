"""Keys never repeat, and shards close."""

import itertools
import time
import uuid

import psycopg
import pytest

from store.helpers import Faults, base_backup, install_probes, make_standby, wait_for_replay

DAY = 24 * 3600


def keys(database, count=100):
    return database.column("SELECT tippy.next_key()::uuid FROM generate_series(1, %s)", [count])


def microseconds(key):
    return key.int % 2**62


def is_ascending(values):
    return all(a < b for a, b in itertools.pairwise(values))


def test_keys_are_uuids_that_follow_the_wall_clock(db):
    before = time.time_ns() // 1000
    issued = keys(db)
    assert is_ascending(issued)
    assert microseconds(issued[0]) >= before
    assert {(key.version, key.variant) for key in issued} == {(8, uuid.RFC_4122)}


def test_concurrent_sessions_get_different_keys(db):
    db.sql("CREATE TABLE issued (key uuid PRIMARY KEY)")
    script = "INSERT INTO issued SELECT tippy.next_key() FROM generate_series(1, 1000)"
    db.run("pgbench", "--no-vacuum", "--client=4", "--transactions=20", "--file=-", stdin=script)
    assert db.value("SELECT count(*) FROM issued") == 80000


def test_anyone_may_take_a_key_but_not_flush(db):
    with db.connect() as session:
        session.sql("SET ROLE pg_monitor")
        assert len(keys(session, 1)) == 1
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            session.sql("SELECT tippy.flush()")


def test_keys_rise_although_the_wall_clock_is_set_back(make_server):
    """No transaction here writes anything of its own."""
    server = make_server({"wal_writer_delay": "10s"}, start=False)
    faults = Faults(server)
    server.start().sql("CREATE EXTENSION tippy")
    issued = []
    for number, end in enumerate(["kill", "stop", "checkpoint and kill", "kill"], start=1):
        issued += keys(server)
        if "checkpoint" in end:
            server.sql("CHECKPOINT")
        if "kill" in end:
            server.kill()
        faults.shift_clock(-number * DAY)
        server.restart()
        assert server.value("SELECT extract(epoch FROM now())") < time.time() - number * DAY + 1
    assert is_ascending(issued + keys(server))


def test_a_backup_restored_again_and_again_repeats_no_key(make_server):
    server = make_server()
    keys(server)
    backup = base_backup(server)
    for _ in range(3):
        server.kill()
        issued = keys(server.start())
    for _ in range(2):
        issued += keys(make_server(data=backup))
    assert is_ascending(issued)


def test_a_promoted_standby_with_a_slow_clock_repeats_no_key(make_server):
    primary = make_server()
    standby = make_standby(make_server, primary, start=False)
    Faults(standby).shift_clock(-DAY)
    standby.start()
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match="during recovery"):
        keys(standby)

    issued = keys(primary)
    wait_for_replay(primary, standby)
    standby.sql("SELECT pg_promote()")
    assert is_ascending(issued + keys(standby))


def shards(database):
    return database.sql("SELECT p.* FROM pg_database, probe_shards(oid) p WHERE datname = current_database()")


def insert(database, rows):
    """Each row takes about 1 kB, and does not compress."""
    body = "(SELECT string_agg(sha512((i * 100 + j)::text::bytea), '') FROM generate_series(1, 16) j)"
    database.sql(f"INSERT INTO t (body) SELECT {body} FROM generate_series(1, {rows}) i")


def test_shards_close_at_their_size_and_stay_closed(make_server):
    server = make_server({"tippy.shard_size": "256kB"})
    install_probes(server)
    server.sql("CREATE TABLE t (id tippy.key DEFAULT tippy.next_key(), body bytea) USING tippy")
    standby = make_standby(make_server, server)
    insert(server, 2000)

    found = shards(server)
    assert [number for _, number, _ in found] == list(range(1, 10))
    assert [size for _, _, size in found[:-1]] == [pytest.approx(256 * 1024, rel=0.1)] * 8
    bounds = [first for first, _, _ in found]
    count = "SELECT count(*) FROM t WHERE id >= %s AND id < %s"
    assert all(230 < server.value(count, pair) < 256 for pair in itertools.pairwise(bounds))

    wait_for_replay(server, standby)
    restored = make_server(data=base_backup(server))
    server.kill()
    for copy in (server.start(), standby, restored):
        assert [first for first, _, _ in shards(copy)] == bounds

    server.reload({"tippy.shard_size": "1MB"})
    insert(server, 1200)
    assert len(shards(server)) == 10


def test_restarts_do_not_keep_a_shard_open(make_server):
    server = make_server({"tippy.shard_size": "256kB"})
    install_probes(server)
    server.sql("CREATE TABLE t (body bytea) USING tippy")
    insert(server, 200)
    server.restart()
    assert len(shards(server)) == 1
    insert(server, 100)
    assert len(shards(server)) == 2


def test_a_renamed_server_keeps_its_old_shards(make_server):
    server = make_server()
    install_probes(server)
    server.sql("CREATE TABLE t (body bytea) USING tippy")
    insert(server, 100)
    [old] = keys(server, 1)
    server.restart({"tippy.region": "oslo"}, mode="immediate")
    insert(server, 200)
    [new] = keys(server, 1)

    assert old.bytes[:8] != new.bytes[:8]
    assert [(first.bytes[:8], number, size) for first, number, size in shards(server)] == [
        (old.bytes[:8], 1, pytest.approx(105_000, rel=0.15)),
        (new.bytes[:8], 1, pytest.approx(210_000, rel=0.15)),
    ]
