"""What commits wait for, and where copies go, under each policy."""

from cluster.helpers import refusal, sets, warnings
from harness import wait_until
from repl.helpers import THREE_NODES, Background, wait_streaming

OWN = "SELECT name, value, rel::text FROM tippy.policies WHERE rel IS NOT NULL ORDER BY 3, 1"


def set_policy(node, name, value, table=None):
    node.sql("SELECT tippy.set_policy(%s, %s, %s)", [name, value, table])


def assert_waits_for(node, follower, *statements):
    with follower.frozen():
        held = [Background(node, statement).wait_held() for statement in statements]
    for statement in held:
        statement.result()


def test_each_table_waits_for_its_own_followers(make_cluster):
    cluster = make_cluster(THREE_NODES, {"tippy.failure_timeout": "5min"})
    sg1, sg2, va1 = cluster
    for table in ("plain", "loose", "double", "far"):
        sg1.sql(f"CREATE TABLE {table} (id tippy.key DEFAULT tippy.next_key(), n int) USING tippy")
    set_policy(va1, "tolerate", "1", "double")
    set_policy(va1, "tolerate", "2", "double")
    set_policy(va1, "tolerate", "0", "loose")
    sg2.sql("BEGIN; SELECT tippy.set_policy('survive', 'region', 'plain'); ROLLBACK")
    sg2.sql("SELECT tippy.set_policy('survive', 'region', 'far'); ALTER TABLE far RENAME TO abroad")
    assert sg1.sql(OWN) == [("survive", "region", "abroad"), ("tolerate", "2", "double"), ("tolerate", "0", "loose")]
    assert "tippy_survive_region" in sg1.run("pg_dump", "--schema-only").stdout
    wait_streaming(cluster)
    key = sg1.value("SELECT tippy.next_key()")

    with sg2.frozen(), va1.frozen():
        sg1.sql("INSERT INTO loose (n) VALUES (1)")
    assert_waits_for(sg1, sg2, "INSERT INTO plain (n) VALUES (1)", "INSERT INTO double (n) VALUES (1)")

    with va1.frozen():
        sg1.sql("INSERT INTO plain (n) VALUES (1)")
        writers = [
            Background(sg1, f"INSERT INTO {table} VALUES ('{key}')").wait_held() for table in ("double", "abroad")
        ]
        through_peer = Background(sg2, f"INSERT INTO abroad VALUES ('{key}'), (DEFAULT)").wait_held()

        # Nobody reads a commit that its policy does not cover yet, even after its writer has given up.
        sg1.sql("SELECT pg_cancel_backend(%s)", [writers[1].pid])
        writers[1].join(60)
        assert writers[1].error.sqlstate == "08007"
        reader = Background(sg1, f"SELECT count(*) FROM abroad WHERE id = '{key}'").wait_held()
    assert reader.result() == [(1,)]
    writers[0].result()
    through_peer.result()

    # The other way round: the cluster is strict, and a table lenient.
    for name, table in (("tolerate", "double"), ("tolerate", "loose"), ("survive", "abroad")):
        set_policy(sg1, name, "default", table)
    assert sg1.sql(OWN) == []
    set_policy(sg1, "survive", "region")
    wait_until(lambda: sg1.column("SELECT target FROM tippy.replication WHERE synchronous") == ["sg2", "va1"])
    assert_waits_for(sg1, va1, "INSERT INTO plain (n) VALUES (1)")
    set_policy(sg1, "survive", "node", "loose")
    wait_until(lambda: sg1.column("SELECT target FROM tippy.replication WHERE synchronous") == ["sg2"])
    with va1.frozen():
        sg1.sql("INSERT INTO loose (n) VALUES (1)")
    assert_waits_for(sg1, va1, "INSERT INTO plain (n) VALUES (1)")

    # Once the other region is known to be out of reach, nothing is committed.
    for node in cluster:
        node.reload({"tippy.failure_timeout": "2s"})
    before = sg1.value("SELECT count(*) FROM plain")
    va1.stop()
    wait_until(lambda: sg1.value("SELECT state FROM tippy.nodes WHERE node = 'va1'") == "down")
    assert "no other region" in refusal(sg1, "INSERT INTO plain (n) VALUES (1)", "40001")
    sg1.sql("INSERT INTO loose (n) VALUES (1)")
    va1.start()
    wait_streaming(cluster)
    assert sg1.value("SELECT count(*) FROM plain") == before


def test_copies_by_region(make_cluster):
    cluster = make_cluster({"east": ["e1", "e2"], "north": ["n"], "west": ["w1", "w2"]})
    node = cluster["e1"]

    def followers():
        return sets(cluster.etcd, "followers")

    set_policy(node, "copies.north", "1")
    wait_until(lambda: followers()["e1"] == {"e2", "n"} and followers()["w1"] == {"w2", "n"})
    assert "capped at 2" in warnings(node, "SELECT tippy.set_policy('copies.west', '3')")
    wait_until(lambda: followers()["e1"] == {"e2", "n", "w1", "w2"} and followers()["w1"] == {"w2", "n"})
    assert ("copies.west", "3", None) in cluster["w2"].sql("TABLE tippy.policies")

    set_policy(node, "copies.west", "0")
    set_policy(node, "copies.north", "default")
    set_policy(node, "on_region_loss", "promote")
    set_policy(node, "survive", "region")
    set_policy(node, "copies", "2")
    assert node.column("SELECT value FROM tippy.policies") == ["2", "1", "region", "promote"]
    wait_until(lambda: all(len(found) == 1 and min(found)[0] != name[0] for name, found in followers().items()))
    assert "no other region" in warnings(node, "SELECT tippy.set_policy('tolerate', '0')")
