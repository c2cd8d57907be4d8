"""Crashes, absences, damage, and new copies."""

import random
import shutil
import struct

import psycopg
import pytest

from harness import wait_until
from repl.helpers import (
    WRITER_COLUMNS,
    Writer,
    assert_copies_match,
    builds,
    counts,
    followers,
    log_files,
    other_follower,
    stream,
    unable_to_apply,
    wait_streaming,
    worker_pid,
)

FILL = "INSERT INTO {} (n) SELECT generate_series(1, %s)"


@pytest.mark.parametrize("rounds", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_kill_either_side(trio, rounds):
    rng = random.Random(rounds)
    source, table = trio["sg1"], f"killed_{rounds}"
    source.sql(f"CREATE TABLE {table} {WRITER_COLUMNS}")
    trio.wait_for_replication()
    since = {node: node.log_position() for node in trio}

    victims = [("sg1", None), ("sg2", None), ("sg1", "tippy decoder"), ("va1", "tippy apply for sg1")]
    with Writer(source, table) as writer:
        for name, worker in victims + rng.choices(victims, k=rounds - len(victims)):
            writer.wait_for_more(rng.randrange(10, 100))
            if worker:
                trio[name].kill_process(worker_pid(trio[name], worker))
            else:
                trio[name].kill()
                trio[name].start()
        writer.wait_for_more()

    wait_streaming(trio)
    assert_copies_match(trio, table)
    rows = trio["va1"].column(f"SELECT split_part(contents, ',', 2)::int FROM tippy.held_rows('{table}')")
    assert len(rows) == len(set(rows))
    assert set(writer.acknowledged) <= set(rows)
    assert not any("building a new copy" in node.log(position) for node, position in since.items())


def test_a_follower_that_was_away_fetches_only_what_it_missed(trio):
    source = trio["sg1"]
    source.sql(f"CREATE TABLE away {WRITER_COLUMNS}")
    source.sql(FILL.format("away"), [10000])
    trio.wait_for_replication()
    absent = other_follower(trio, source)
    before = stream(source, absent)

    absent.stop()
    source.sql(FILL.format("away"), [10])
    missed = stream(source, absent).lag_bytes
    assert 0 < missed < 2000
    absent.start()
    wait_streaming(trio)

    assert assert_copies_match(trio, "away") == 10010
    after = stream(source, absent)
    assert after.builds == before.builds
    assert missed <= after.sent_bytes - before.sent_bytes <= 2 * missed


def test_a_follower_that_cannot_apply_gives_its_copy_up(trio):
    source = trio["sg1"]
    source.sql(f"CREATE TABLE unapplied {WRITER_COLUMNS}")
    slow = other_follower(trio, source)
    before, since = stream(source, slow).builds, slow.log_position()

    slow.reload({"tippy.max_log_size": "256kB"})
    try:
        with unable_to_apply(slow):
            for _ in range(40):
                source.sql(FILL.format("unapplied"), [500])
            slow.wait_for_log("giving up the copy", since)
    finally:
        slow.reload({"tippy.max_log_size": "64MB"})

    wait_until(lambda: stream(source, slow).builds > before, "a build")
    wait_streaming(trio)
    assert assert_copies_match(trio, "unapplied") == 20000


def test_past_the_bound_the_copy_is_rebuilt_under_writes(trio):
    source = trio["sg1"]
    source.sql(f"CREATE TABLE bounded {WRITER_COLUMNS}; CREATE TABLE emptied {WRITER_COLUMNS}")
    gone = source.value("INSERT INTO emptied (n) VALUES (1) RETURNING id")
    trio.wait_for_replication()
    absent = other_follower(trio, source)
    before = stream(source, absent).builds

    absent.stop()
    source.reload({"tippy.max_log_size": "256kB"})
    try:
        source.sql("DELETE FROM emptied WHERE id = %s", [gone])
        for _ in range(40):
            source.sql(FILL.format("bounded"), [500])
        assert sum(path.stat().st_size for path in log_files(source)) < 512 * 1024
        assert stream(source, absent).lag_bytes is None
    finally:
        source.reload({"tippy.max_log_size": "64MB"})

    with Writer(source, "bounded") as writer:
        absent.start()
        wait_until(lambda: stream(source, absent).builds > before, "a build")
        wait_streaming(trio)
        writer.wait_for_more()
    assert assert_copies_match(trio, "bounded", "emptied") > 20000
    assert stream(source, absent).builds == before + 1


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize("damage", ["follower's segment", "follower's control", "source's segment", "source's slot"])
def test_damage_is_repaired(trio, damage):
    source = trio["sg1"]
    source.sql(f"DROP TABLE IF EXISTS damaged; CREATE TABLE damaged {WRITER_COLUMNS}")
    for _ in range(3):
        source.sql(FILL.format("damaged"), [10])
    trio.wait_for_replication()

    node = trio["va1"] if damage.startswith("follower") else source
    node.stop()
    log = "out" if node is source else "from_*"
    if damage.endswith("slot"):
        [slot] = node.directory.glob("pg_replslot/tippy_*")
        shutil.rmtree(slot)
    elif damage.endswith("control"):
        for path in node.directory.glob(f"tippy_log/*/{log}/control"):
            flip_byte(path, 10)
    else:
        for path in log_files(node, log):
            if path.stat().st_size > 1000:
                flip_byte(path, -1000)
    node.start()

    source.sql(FILL.format("damaged"), [10])
    wait_streaming(trio)
    assert assert_copies_match(trio, "damaged") == 40


def hello(source, target, epoch_change=0, version=2, target_name=None):
    """What "source" would say to "target", but for the changes."""
    [control] = source.directory.glob("tippy_log/*/out/control")
    identity = control.read_bytes()[16:32]
    followed = {path.name for path in source.directory.glob("tippy_log/*/from_*")}
    [theirs] = [path for path in target.directory.glob("tippy_log/*/from_*") if path.name not in followed]
    (epoch,) = struct.unpack_from(">Q", (theirs / "control").read_bytes(), 8)
    source_id = int(theirs.name.removeprefix("from_"))
    names = f"{source.name}\0{target_name or target.name}\0".encode()
    return b"H" + bytes([version, source_id]) + names + struct.pack(">Q", epoch + epoch_change) + identity + b"\x7f" * 8


def test_the_receiver_refuses_what_does_not_fit(trio):
    source, target = trio["sg1"], trio["va1"]
    source.sql(f"CREATE TABLE refusing {WRITER_COLUMNS}")
    before = builds(trio)
    call = "SELECT tippy.receive(%s)"
    data = b"D" + bytes(24)

    for message, complaint in [
        (hello(source, target, epoch_change=-1), "cannot accept epoch"),
        (hello(source, target, version=9), "version 9"),
        (hello(source, target, target_name="sg2"), "does not know"),
        (hello(source, target)[:-8] + bytes(8), "has lost commits"),
        (hello(source, target)[:-3], "insufficient data"),
        (data, "invalid replication message"),
        (b"", "no data left"),
    ]:
        with pytest.raises(psycopg.Error, match=complaint):
            target.sql(call, [message])

    with target.connect() as session:
        session.sql(call, [hello(source, target)])
        with pytest.raises(psycopg.Error, match="A frame is damaged|superseded"):
            session.sql(call, [data + b"\x01" * 100])

    source.sql(FILL.format("refusing"), [3])
    assert assert_copies_match(trio, "refusing") == 3
    assert builds(trio) == before


def test_a_source_that_has_lost_commits_does_not_destroy_their_copy(make_cluster, tmp_path):
    cluster = make_cluster({"singapore": ["sg1", "sg2"]})
    wait_streaming(cluster)
    source, target = cluster["sg1"], cluster["sg2"]
    source.sql(f"CREATE TABLE t {WRITER_COLUMNS}")
    source.stop()
    shutil.copytree(source.directory, tmp_path / "old")
    source.start()
    source.sql(FILL.format("t"), [5000])
    cluster.wait_for_replication()

    source.stop()
    owner = source.directory.stat()
    shutil.rmtree(source.directory)
    shutil.copytree(tmp_path / "old", source.directory)
    for path in [source.directory, *source.directory.rglob("*")]:
        shutil.chown(path, owner.st_uid, owner.st_gid)
    source.start()

    source.wait_for_log("has lost commits that this node holds")

    # It stays refused when its WAL has grown past what the follower holds.
    source.sql("CREATE TABLE filler USING heap AS SELECT generate_series(1, 100000)")
    source.restart()
    source.wait_for_log("holds commits that this node has lost")
    for statement in ["INSERT INTO t (n) VALUES (0)", "TABLE t"]:
        with pytest.raises(psycopg.errors.SerializationFailure, match="lacks commits"):
            source.sql(statement)
    assert counts(target, "t") == {"sg1": 5000}


def test_new_followers_get_copies_and_old_ones_drop_theirs(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"]}, join=False)
    first = cluster["sg1"]
    first.restart({"tippy.etcd": None})
    first.sql(f"CREATE EXTENSION tippy; CREATE TABLE t {WRITER_COLUMNS}")
    first.sql(FILL.format("t"), [3000])
    first.restart({"tippy.etcd": cluster.etcd.url})

    with Writer(first, "t") as writer:
        writer.wait_for_more()
        cluster.add_node("singapore", "sg2")
        cluster.add_node("singapore", "sg3")
        wait_streaming(cluster)
        writer.wait_for_more()
    first.sql("UPDATE t SET hits = -1 WHERE n % 100 = 0")
    assert assert_copies_match(cluster, "t") > 3000

    # One copy belongs in another region, so a node there displaces one here.
    newcomer = cluster.add_node("virginia", "va1")
    wait_until(lambda: newcomer in followers(cluster, first, "state = 'streaming'"), "a copy in virginia")
    wait_streaming(cluster)
    [displaced] = set(cluster) - {first, *followers(cluster, first)}
    wait_until(lambda: counts(displaced, "t") == {}, "the old copy to go")
    assert assert_copies_match(cluster, "t") > 3000


def test_leaving_frees_the_slot_and_the_log(make_cluster):
    node = make_cluster({"singapore": ["sg1"]})["sg1"]
    wait_until(lambda: log_files(node), "the log")
    node.sql("DROP EXTENSION tippy CASCADE")
    wait_until(lambda: not log_files(node) and not node.sql("TABLE pg_replication_slots"), "the clean-up")
