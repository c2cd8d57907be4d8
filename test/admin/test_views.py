"""tippy.origin() and the status views."""

import uuid

import psycopg
import pytest

from harness import wait_until

ORIGIN = "SELECT * FROM tippy.origin(%s)"
FILL = "INSERT INTO t SELECT sha512(n::text::bytea) || sha512((-n)::text::bytea) FROM generate_series(1, 20000) n"


def test_a_single_server(db):
    assert db.sql("TABLE tippy.nodes") == [("node1", "local", None, "up", True, 0)]
    assert db.sql("SELECT origin_region, origin_node, primary_node, secondaries, epoch FROM tippy.shards")[0] == (
        ("local", "node1", "node1", [], 1)
    )
    assert db.sql("TABLE tippy.policies") == [
        ("copies", "3", None),
        ("tolerate", "1", None),
        ("survive", "node", None),
        ("on_region_loss", "wait", None),
    ]
    assert db.sql("SELECT * FROM tippy.origin(tippy.next_key())") == [("local", "node1")]
    assert db.sql(ORIGIN, [uuid.UUID(int=1)]) == [(None, None)]
    assert db.value("SELECT remote_calls FROM tippy.stats") == 0
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="not in a cluster"):
        db.sql("SELECT tippy.set_policy('copies', '2')")


def test_every_node_knows_every_origin(cluster):
    for issuer in cluster:
        key = issuer.value("SELECT tippy.next_key()")
        for node in cluster:
            assert node.sql(ORIGIN, [key]) == [(issuer.settings["tippy.region"], issuer.name)]
    assert cluster["sg1"].sql(ORIGIN, [uuid.UUID(int=1)]) == [(None, None)]


def test_nodes(cluster):
    expected = [(node.name, node.settings["tippy.region"], node.settings["tippy.advertise"], "up") for node in cluster]
    for node in cluster:
        assert node.sql("SELECT node, region, address, state FROM tippy.nodes ORDER BY node") == expected
        assert node.column("SELECT node FROM tippy.nodes WHERE rtt_ms = 0") == [node.name]
        wait_until(lambda node=node: node.value("SELECT count(*) FROM tippy.nodes WHERE rtt_ms > 0") == 3)
        wait_until(lambda node=node: node.value("SELECT count(*) FROM tippy.nodes WHERE is_leader") == 1)


def test_shards_are_listed_from_any_node_even_without_their_primary(make_cluster):
    # Within a region, the lighter node would be given the new rows.
    cluster = make_cluster({"east": ["a"], "west": ["b"]}, {"tippy.shard_size": "1MB"})
    near, far = cluster
    far.sql("CREATE TABLE t (filler bytea) USING tippy")
    far.sql(FILL)

    query = "SELECT shard, origin_node, secondaries FROM tippy.shards WHERE primary_node = 'b' ORDER BY shard"

    def calls_for_query():
        before = near.value("SELECT remote_calls FROM tippy.stats")
        near.sql(query)
        return near.value("SELECT remote_calls FROM tippy.stats") - before

    # The counter now and then counts a background worker's call too.
    assert min(calls_for_query() for _ in range(5)) == 1
    shards = near.sql(query)
    assert len(shards) >= 3
    assert shards == far.sql(query)
    assert [shard[1:] for shard in shards] == [("b", ["a"])] * len(shards)
    assert near.value("SELECT sum(bytes) FROM tippy.shards WHERE primary_node = 'b'") > 2_000_000

    with far.frozen():
        assert near.sql("SELECT shard, bytes FROM tippy.shards WHERE primary_node = 'b'") == [(shards[0][0], None)]
