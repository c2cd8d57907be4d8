"""What membership means for rows."""

import uuid

from cluster.helpers import ONE, TWO, records, refusal, states
from harness import wait_until

TABLE = "CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), v text) USING tippy"
ROWS = "SELECT v FROM t ORDER BY v"


def test_a_single_server_joins_under_new_names(make_cluster):
    cluster = make_cluster(ONE, join=False)
    first = cluster["a"]
    member = dict(first.settings)
    first.restart({"tippy.etcd": None, "tippy.region": None, "tippy.node": None})
    first.sql(f"CREATE EXTENSION tippy; {TABLE}")
    old = first.value("INSERT INTO t (v) VALUES ('old') RETURNING id")

    first.restart(member)
    assert first.column(ROWS) == ["old"]
    second = cluster.add_node("west", "b")
    second.sql("UPDATE t SET v = 'older' WHERE id = %s", [old])
    first.sql("INSERT INTO t (v) VALUES ('new')")

    for node in cluster:
        origins = node.sql("SELECT v, (tippy.origin(id)).* FROM t ORDER BY v")
        assert origins == [("new", "east", "a"), ("older", "local", "node1")]
        assert node.column("SELECT primary_node FROM tippy.shards WHERE origin_node = 'node1'") == ["a"]


def test_a_server_joins_at_its_start_without_a_query(make_cluster):
    cluster = make_cluster(ONE, join=False)
    node = cluster["a"]
    node.restart({"tippy.etcd": None})
    node.create_database("app")
    node.restart({"tippy.etcd": cluster.etcd.url})
    wait_until(lambda: "logs/a" in records(cluster.etcd, "/tippy/app/"), "its admission")
    assert records(cluster.etcd) == {}


def test_a_server_that_cannot_join_can_run_alone_again(make_cluster):
    cluster = make_cluster(ONE)
    node = cluster.new_node("east", "b", {"tippy.etcd": None}).start()
    node.sql(f"CREATE EXTENSION tippy; {TABLE}; INSERT INTO t (v) VALUES ('mine')")

    node.restart({"tippy.etcd": cluster.etcd.url})
    assert states(node) == {"a": "up", "b": "joining"}
    node.restart({"tippy.node": "a"})
    assert "already taken" in refusal(node, ROWS, "42710")
    node.restart({"tippy.etcd": None})
    assert node.column(ROWS) == ["mine"]

    node.sql("DROP TABLE t")
    node.restart({"tippy.etcd": cluster.etcd.url, "tippy.node": "c"})
    wait_until(lambda: states(node) == {"a": "up", "c": "up"})


def test_old_names_without_rows_are_not_adopted(make_cluster):
    cluster = make_cluster(ONE)
    node = cluster.new_node("east", "b", {"tippy.etcd": None, "tippy.node": "a"}).start()
    node.sql(f"CREATE EXTENSION tippy; {TABLE}; SELECT tippy.next_key()")
    node.restart({"tippy.etcd": cluster.etcd.url, "tippy.node": "b"})
    assert "b" in states(node)


def test_a_row_keyed_before_its_origin_joined_is_still_found(make_cluster):
    cluster = make_cluster(ONE)
    late = cluster.new_node("east", "b", {"tippy.etcd": None}).start()
    early = late.create_database("scratch").value("SELECT tippy.next_key()")
    late.drop_database("scratch")
    cluster["a"].sql(TABLE)
    cluster["a"].sql("INSERT INTO t VALUES (%s, 'early'), (%s, 'foreign')", [early, uuid.UUID(int=1)])

    late.restart({"tippy.etcd": cluster.etcd.url})
    late.sql("CREATE EXTENSION tippy")
    cluster.wait_ready()
    for node in cluster:
        assert node.column("SELECT v FROM t WHERE id = %s", [early]) == ["early"]
        refusal(node, f"INSERT INTO t VALUES ('{early}', 'again')", "23505")


def test_rows_are_served_without_etcd_and_never_in_part(make_cluster):
    cluster = make_cluster(TWO)
    node = cluster["b"]
    node.sql(TABLE)
    for each in cluster:
        each.sql("INSERT INTO t (v) VALUES (%s)", [each.name])

    cluster.etcd.kill()
    node.kill()
    node.start()
    node.sql("INSERT INTO t (v) VALUES ('c')")
    for each in cluster:
        assert each.column(ROWS) == ["a", "b", "c"]

    good = dict(node.settings)
    for name, value in [("tippy.etcd", None), ("tippy.node", "other")]:
        node.restart(good | {name: value})
        for statement in (ROWS, "COPY t TO '/dev/null'", "INSERT INTO t (v) VALUES ('d')", "TRUNCATE t"):
            assert name in refusal(node, statement, "55000")
        assert name in refusal(cluster["a"], ROWS, "55000")
