"""Nodes that join, are balanced, drained and removed, under a workload."""

import time

import psycopg
import pytest

from cluster.helpers import records, refusal, sets, states
from harness import wait_until
from move.helpers import (
    NOISE,
    SCHEMA,
    SETTINGS,
    SHARD,
    Workload,
    assert_balanced,
    assert_sound,
    contents,
    fill,
    own_rows,
    spans,
    wait_still,
    weights,
)
from repl.helpers import Background, assert_copies_match


def test_a_region_grows_and_shrinks(make_cluster):
    cluster = make_cluster({"east": ["a"], "west": ["w"]}, SETTINGS)
    a, w = cluster
    a.sql(SCHEMA)
    keys = fill(a, 1, 1200)
    expected = contents(a)
    assert own_rows(a) == 1200, "rows left a region of one node"

    with Workload([a, w], keys):
        b = cluster.add_node("east", "b")
        c = cluster.add_node("east", "c")
    with Workload(cluster, keys, seed=2):
        w.sql("SELECT tippy.rebalance()")
    assert_balanced(w, "abc")
    assert min(own_rows(node) for node in (a, b, c)) > 200
    assert own_rows(w) == 0
    assert contents(c) == expected
    assert_sound(cluster, keys)

    # The founder keeps the schema lock, and is likely to lead.
    with Workload([b, c, w], keys, seed=3):
        b.sql("SELECT tippy.drain_node('a')")
        assert states(b)["a"] == "draining"
        assert "a" not in weights(b)
        assert all("a" not in followers for followers in sets(cluster.etcd, "followers").values())
        key = a.value("INSERT INTO loose VALUES (0, '') RETURNING tippy.next_key()")
        a.sql("DELETE FROM loose WHERE n = 0")
        assert_balanced(b, "bc")
        b.sql("SELECT tippy.remove_node('a')")
    assert set(states(b)) == {"b", "c", "w"}
    assert b.sql("SELECT * FROM tippy.origin(%s)", [key]) == [("east", "a")]
    assert not [name for name in records(cluster.etcd) if name.endswith("/a")]
    wait_until(
        lambda: "no longer" in refusal(a, "TABLE loose", "55000"), ignore=(AssertionError, pytest.fail.Exception)
    )
    a.sql("DROP EXTENSION tippy CASCADE")
    cluster.nodes.pop("a").close()
    c.sql("ALTER TABLE accounts ADD later int")
    assert contents(w) == expected
    assert_sound(cluster, keys)
    wait_until(lambda: not [path for node in cluster for path in node.directory.glob("tippy_log/*/from_0")])

    # A new node may have the name, and gets its new rows back.
    a = cluster.add_node("east", "a")
    insert = "INSERT INTO loose VALUES (0)"
    wait_until(lambda: a.sql(insert) or own_rows(a, "loose"), "new rows to stay")
    assert contents(a) == expected
    assert_sound(cluster, keys)


def test_new_rows_go_to_the_lightest_node_of_the_region(make_cluster):
    cluster = make_cluster({"east": ["a", "b"], "west": ["w"]}, SETTINGS)
    a, b, w = cluster
    a.sql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), pad bytea) USING tippy")
    a.sql("CREATE TABLE loose (pad bytea) USING tippy")
    keys = []

    def write(session):
        rows = f"SELECT {NOISE.format(16)} FROM generate_series({len(keys)}, {len(keys) + 3}) n"
        keys.extend(session.column(f"INSERT INTO t (pad) {rows} RETURNING id"))
        keys.append(session.value("INSERT INTO t DEFAULT VALUES RETURNING id"))
        session.sql("INSERT INTO loose VALUES ('')")

    with a.connect() as session:
        while weights(a)["a"] < SHARD:
            write(session)
        assert spans(cluster.etcd) == []
        wait_until(lambda: write(session) or own_rows(b, "t") > 0 < own_rows(b, "loose"), "rows to be redirected")
        assert weights(a)["a"] > 2 * SHARD

        wait_still(cluster)
        session.sql("CREATE TABLE late AS SELECT generate_series(1, 10) n; ALTER TABLE late SET ACCESS METHOD tippy")
        stayed = own_rows(a, "t")
        wait_until(lambda: write(session) or own_rows(a, "t") > stayed, "rows to come back")
        assert weights(a)["b"] > SHARD

    assert own_rows(w, "t") == own_rows(w, "loose") == 0
    assert w.value("SELECT sum(n) FROM late") == 55
    assert b.column("SELECT DISTINCT (tippy.origin(id)).node FROM t") == ["a"]
    assert w.value("SELECT count(*) FROM t WHERE id = ANY (%s)", [keys]) == len(keys)
    assert w.value("SELECT count(*) FROM loose") == len(keys) // 5
    assert w.value("SELECT sum(bytes) FROM tippy.shards WHERE origin_node = 'a' AND primary_node = 'b'") > SHARD


def test_one_block_of_integers_is_balanced(make_cluster):
    cluster = make_cluster({"east": ["a"]}, SETTINGS)
    a = cluster["a"]
    a.sql("CREATE TABLE t (id serial PRIMARY KEY, pad bytea) USING tippy")
    a.sql(f"INSERT INTO t (pad) SELECT {NOISE.format(8)} FROM generate_series(1, 1500) n")
    b = cluster.add_node("east", "b")
    b.sql("SELECT tippy.rebalance()")
    assert_balanced(a, "ab")
    assert min(own_rows(a, "t"), own_rows(b, "t")) > 600

    assert b.value("SELECT count(*) FROM t WHERE id = ANY (%s)", [list(range(1, 1501))]) == 1500
    plans = [line.strip() for n in (1, 1500) for line in b.column(f"EXPLAIN SELECT * FROM t WHERE id = {n}")]
    assert {line for line in plans if line.startswith("Nodes:")} == {"Nodes: a", "Nodes: b"}
    for n in (1, 1500):
        refusal(b, f"INSERT INTO t VALUES ({n})", "23505")


def test_an_open_shard_is_cut_up(make_cluster):
    cluster = make_cluster({"east": ["a", "b"]}, {"tippy.shard_size": "1MB"})
    a, b = cluster
    a.sql("CREATE TABLE t (pad bytea) USING tippy")
    a.sql(f"INSERT INTO t SELECT {NOISE.format(8)} FROM generate_series(1, 1400) n")
    assert a.value("SELECT count(*) FROM tippy.shards WHERE primary_node = 'a'") == 1
    b.sql("SELECT tippy.rebalance()")
    assert min(own_rows(a, "t"), own_rows(b, "t")) > 400
    assert b.value("SELECT count(*) FROM t") == 1400


def test_three_regions_of_one_node(make_cluster):
    cluster = make_cluster({"east": ["e"], "north": ["n"], "west": ["w"]}, SETTINGS)
    e, n, w = cluster
    e.sql(SCHEMA)
    fill(e, 1, 100)
    keys = fill(w, 101, 300)
    expected = contents(n)
    n.sql("SELECT tippy.rebalance()")
    assert [own_rows(node) for node in cluster] == [100, 0, 300]

    assert "does not exist" in refusal(e, "SELECT tippy.drain_node('x')", "42704")
    assert "on another node" in refusal(e, "SELECT tippy.remove_node('e')", "55006")
    assert "of its own" in refusal(e, "BEGIN; INSERT INTO loose VALUES (1); SELECT tippy.rebalance()", "25001")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        e.sql("SET ROLE pg_monitor; SELECT tippy.drain_node('w')")

    # A rewrite must leave the rows where a move looks for them.
    e.sql("ALTER TABLE accounts ALTER balance TYPE bigint")
    w.sql("VACUUM FULL loose")
    w.sql("CLUSTER events USING events_pkey")
    w.sql("SELECT tippy.drain_node('w')")
    w.sql("SELECT tippy.drain_node('n')")
    assert "no other node" in refusal(e, "SELECT tippy.drain_node('e')", "55000")
    assert own_rows(e) == 400
    assert contents(w) == expected

    w.sql("SELECT tippy.undrain_node('w'), tippy.undrain_node('n')")
    wait_until(lambda: w.sql("INSERT INTO loose VALUES (0)") or own_rows(w, "loose"), "new rows to stay")
    cluster.wait_ready()
    assert_sound(cluster, keys)


@pytest.mark.slow
def test_many_batches_across_an_ocean(make_cluster, capsys):
    cluster = make_cluster({"east": ["a"], "west": ["w"]}, {"tippy.shard_size": "4MB"}, round_trip_ms=253.5)
    a, w = cluster
    a.sql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), n int, pad bytea) USING tippy")
    a.sql(f"INSERT INTO t (n, pad) SELECT n, {NOISE.format(4)} FROM generate_series(1, 100000) n")
    digest = "SELECT count(*), sum(hashtext(t::text)) FROM t"
    expected = a.sql(digest)
    b = cluster.add_node("east", "b")
    cluster.wait_for_replication()

    started = time.monotonic()
    rebalance = Background(a, "SELECT tippy.rebalance()")
    while rebalance.is_alive():
        assert w.value("SELECT count(*) FROM t") == 100000
        rebalance.join(1)
    rebalance.result()
    with capsys.disabled():
        print(f"\nmoved {own_rows(b, 't')} rows in {time.monotonic() - started:.1f} s; bytes: {weights(a)}")

    assert abs(weights(a)["a"] - weights(a)["b"]) <= a.value("SELECT max(bytes) FROM tippy.shards") < 8_000_000
    assert b.sql(digest) == expected
    assert_copies_match(cluster, "t")
