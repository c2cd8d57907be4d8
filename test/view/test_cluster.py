"""Views on nodes that hold only some of the rows."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from cluster.helpers import records
from failover.helpers import FAILOVER, retry, settle, wait_failed_over, wait_silent
from harness import wait_until
from view.helpers import assert_equal, assert_equal_on, create_view, status, wait_for_view, workers

TABLES = """
    CREATE TABLE tweets (author int, body text) USING tippy;
    CREATE TABLE follows (follower int, followee int) USING tippy;
"""
TIMELINE = {"timeline": "SELECT follower, body FROM follows JOIN tweets ON author = followee"}


def test_a_join_across_regions(make_cluster):
    cluster = make_cluster(round_trip_ms=2, settings={"tippy.failure_timeout": "1s"})
    sg1, va1 = cluster["sg1"], cluster["va1"]
    sg1.sql(TABLES)
    assert [workers(node) for node in cluster] == [[]] * 4
    create_view(sg1, "timeline", TIMELINE["timeline"])
    create_view(va1, "inverse", "SELECT 100 / author AS inverse FROM tweets")
    va1.sql("CREATE INDEX ON timeline (follower); INSERT INTO follows VALUES (2, 1)")
    sg1.sql("INSERT INTO tweets VALUES (1, 'hello')")

    held = "SELECT coalesce(sum(rows), 0) FROM tippy.held_counts('tweets')"
    cluster.wait_for_replication()
    [stranger] = [node for node in cluster if node.value(held) == 0]
    with stranger.connect() as session:
        wait_until(lambda: session.sql("SELECT * FROM timeline WHERE follower = 2") == [(2, "hello")])
        assert session.value("SELECT tippy.round_trips()") == 0

    # Waiting covers what was written on any node, and an error on one reaches all.
    for number, node in enumerate(cluster):
        node.sql("INSERT INTO tweets VALUES (%s, 'more')", [number])
        assert_equal(stranger, TIMELINE)
    with pytest.raises(psycopg.errors.DivisionByZero):
        wait_for_view(stranger, "inverse")
    cluster.wait_for_replication()
    va1.sql("DELETE FROM tweets WHERE author = 0")
    wait_for_view(stranger, "inverse")

    # Half of a commit on several nodes may stop a view for a moment, but never fails a wait.
    sg1.sql("CREATE TABLE seats (n int) USING tippy")
    create_view(sg1, "taken", "TABLE seats")
    sg1.sql("CREATE UNIQUE INDEX ON taken (n)")
    for node in cluster:
        node.sql("DELETE FROM seats; INSERT INTO seats VALUES (1)")
        assert assert_equal(node, {"taken": "TABLE seats"}) == {"taken"}
    retry(sg1, "SELECT tippy.drop_view('taken')")

    # More than fits into memory, or into a socket.
    sg1.sql("INSERT INTO tweets SELECT 9, repeat(md5(n::text), 40) FROM generate_series(1, 4000) n")
    va1.sql("INSERT INTO follows VALUES (8, 9)")
    assert_equal(stranger, TIMELINE)
    sg1.sql("DELETE FROM tweets WHERE author = 9")
    wait_for_view(cluster["va2"], "timeline")

    # Each region goes on with its own changes while the link is cut.
    cluster.wan.cut()
    wait_silent(va1, "sg1")
    va1.sql("INSERT INTO follows VALUES (3, 1)")
    sg1.sql("INSERT INTO tweets VALUES (1, 'anyone there?')")
    wait_until(lambda: cluster["va2"].value("SELECT count(*) FROM timeline WHERE follower = 3") == 2)
    wait_until(lambda: va1.sql("SELECT state, lag FROM tippy.views WHERE name = 'timeline'") == [("waiting", None)])
    with pytest.raises(psycopg.errors.QueryCanceled, match="some node are not arriving"):
        va1.sql("SELECT tippy.wait_for_view('timeline', '50 ms')")
    cluster.wan.restore()
    assert_equal_on(cluster, TIMELINE)
    assert status(va1, "timeline") == ("running", None)

    va1.sql(
        """CREATE FUNCTION near(int, int) RETURNS boolean IMMUTABLE RETURN abs($1 - $2) < 2;
           CREATE OPERATOR ~~~ (FUNCTION = near, LEFTARG = int, RIGHTARG = int)"""
    )
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="only this node has"):
        create_view(va1, "local", "SELECT body FROM tweets WHERE author ~~~ 1")
    retry(sg1, "SELECT tippy.drop_view('timeline'), tippy.drop_view('inverse')")
    for node in cluster:
        wait_until(lambda node=node: workers(node) == [], "the worker to exit")


def test_views_come_along_into_a_cluster_and_through_a_rebuild(make_cluster):
    cluster = make_cluster({"singapore": ["sg1", "sg2", "sg3"]}, FAILOVER, join=False)
    first, second, third = cluster
    etcd = first.settings["tippy.etcd"]
    first.restart({"tippy.etcd": None})
    first.sql(f"CREATE EXTENSION tippy; {TABLES} INSERT INTO tweets VALUES (1, 'a'); INSERT INTO follows VALUES (2, 1)")
    create_view(first, "timeline", TIMELINE["timeline"])
    first.sql("CREATE FUNCTION f() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1 / 0; END'")
    create_view(first, "stopped", "SELECT author + f() AS n FROM tweets")
    first.sql("CREATE ROLE app; GRANT SELECT ON tweets, follows TO app; ALTER MATERIALIZED VIEW timeline OWNER TO app")
    assert_equal(first, TIMELINE)

    first.restart({"tippy.etcd": etcd})
    wait_until(lambda: first.sql("TABLE tweets"), "the first node to open", ignore=psycopg.Error)

    # A node that joins makes one view before it grants the owner's privileges, and one that cannot run.
    for node in (second, third):
        node.sql("CREATE ROLE app; CREATE EXTENSION tippy")
    cluster.wait_ready()
    settle(cluster)
    third.sql("INSERT INTO tweets VALUES (1, 'b')")
    assert assert_equal(second, TIMELINE) == {"timeline"}
    with pytest.raises(psycopg.errors.DependentObjectsStillExist, match="row-level security"):
        retry(second, "ALTER TABLE tweets ENABLE ROW LEVEL SECURITY")

    # A node that misses a schema change drops its tables and views, and gets them anew.
    third.kill()
    wait_failed_over(cluster, "sg3")
    retry(first, "ALTER TABLE tweets ADD likes int; UPDATE tweets SET body = upper(body)")
    settle(cluster)
    retry(third, "INSERT INTO follows VALUES (3, 1)")
    for node in cluster:
        wait_for_view(node, "timeline")
        assert node.sql("TABLE timeline ORDER BY 1, 2") == [(2, "A"), (2, "B"), (3, "A"), (3, "B")]

    retry(first, "SELECT tippy.drop_view('stopped')")
    retry(first, "CREATE MATERIALIZED VIEW ordinary AS SELECT count(*) FROM timeline")
    dump = third.run("pg_dump", "--clean", "--table=tweets|follows|timeline|ordinary").stdout
    second.psql(dump)
    for node in cluster:
        assert node.value("TABLE ordinary") == 4
        assert assert_equal(node, TIMELINE) == {"timeline"}


def test_a_node_that_refuses_to_serve_leaves_views_waiting(make_cluster):
    """It is asked only until it counts as silent, which here takes longer than the test."""
    cluster = make_cluster({"singapore": ["sg1", "sg2", "sg3"]}, {"tippy.failure_timeout": "60s"})
    reader, refuser, upgraded = cluster
    reader.sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    create_view(reader, "v", "TABLE t")
    wait_for_view(reader, "v")

    alive = records(cluster.etcd)["alive/sg3"] | {"protocol": 99}
    refuser.stop()
    upgraded.stop()
    lease = json.loads(cluster.etcd.ctl("lease", "grant", "600", "--write-out=json"))["ID"]
    cluster.etcd.ctl("put", f"--lease={lease:x}", "/tippy/postgres/alive/sg3", json.dumps(alive))
    refuser.start()
    wait_until(lambda: "CALL tippy.view_feed()" in refuser.log().partition("speaks version 99")[2], "a refused feed")
    with pytest.raises(psycopg.errors.QueryCanceled, match="some node are not arriving"):
        reader.sql("SELECT tippy.wait_for_view('v', '0')")
    assert status(reader, "v") == ("waiting", None)


def test_a_move_of_shards_never_shows(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"], "virginia": ["va1"]}, {"tippy.shard_size": "64kB"}, round_trip_ms=10)
    sg1, va1 = cluster
    sg1.sql("CREATE TABLE t (n int, pad text) USING tippy")
    for _ in range(6):
        sg1.sql("INSERT INTO t SELECT n, sha512(n::text::bytea)::text FROM generate_series(1, 500) n")
    create_view(sg1, "counted", "SELECT count(*) FROM t")
    sg2 = cluster.add_node("singapore", "sg2")
    for node in cluster:
        wait_for_view(node, "counted")

    with ThreadPoolExecutor() as pool, sg1.connect() as giver, sg2.connect() as taker, va1.connect() as far:
        moving = pool.submit(sg1.sql, "SELECT tippy.rebalance()")
        while not moving.done():
            wait_for_view(far, "counted")
            assert [session.value("TABLE counted") for session in (giver, taker, far)] == [3000] * 3
        moving.result()
    assert sg2.value("SELECT rows FROM tippy.held_counts('t') WHERE primary_node = 'sg2'") > 500

    # Had the halves not cancelled out, the row would have been written again.
    for node in cluster:
        wait_for_view(node, "counted")
        assert node.sql("SELECT ctid::text, count FROM counted") == [("(0,1)", 3000)]
