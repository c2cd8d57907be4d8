"""Ids through crashes, joins, restores and the loss of etcd."""

import json
import shutil

import psycopg
import pytest

from failover.helpers import FAILOVER, replace_directory, retry, settle, wait_failed_over
from harness import wait_until, workspace
from keys.helpers import insert_on_each, primaries, record_of, remote_calls
from route.helpers import fails_with

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text) USING tippy"
PREFIX = "/tippy/postgres:sequences/"
TWO_NODES = {"singapore": ["sg1"], "virginia": ["va1"]}


def draw(node, count=1):
    return node.column(f"SELECT nextval('t_id_seq') FROM generate_series(1, {count})")


def test_etcd_is_needed_neither_for_ids_nor_after_a_crash(make_cluster):
    nodes = make_cluster(TWO_NODES)
    nodes["sg1"].sql(TABLE)
    drawn = draw(nodes["sg1"], 8000)
    wait_until(lambda: len(record_of(nodes["sg1"], "t_id_seq")["blocks"]) == 3, "a block to be leased ahead")
    nodes.etcd.stop()

    drawn += draw(nodes["sg1"], 5000)
    for node in nodes:
        drawn += [value for ids in insert_on_each(nodes, "t", 10).values() for value in ids]
        drawn += draw(node, 100)
        node.kill()
        node.start()
        drawn += draw(node)
    assert len(set(drawn)) == len(drawn)
    assert max(drawn) < 35_000

    # What does need etcd fails cleanly.
    with fails_with("40001", "etcd"):
        nodes["va1"].sql("INSERT INTO t (id) VALUES (1000000)")
    with fails_with("40001", "etcd"):
        draw(nodes["va1"], 20_000)
    nodes.etcd.start()
    assert set(draw(nodes["va1"], 20_000)).isdisjoint(drawn)

    nodes["sg1"].stop()
    with fails_with("40001"):
        nodes["va1"].sql("SELECT setval('t_id_seq', 1)")
    assert draw(nodes["va1"])[0] > 35_000


@pytest.mark.parametrize("loss", [pytest.param("deleted", marks=pytest.mark.slow), "outdated"])
def test_a_record_that_etcd_lost_is_mended_before_it_is_used(make_cluster, loss):
    nodes = make_cluster(TWO_NODES)
    nodes["sg1"].sql(TABLE)
    key, old = nodes.etcd.ctl("get", "--prefix", PREFIX).split()
    nodes["va1"].sql("INSERT INTO t (id) VALUES (500000)")
    wait_until(lambda: record_of(nodes["sg1"], "t_id_seq")["version"] == 2, "the block to be known")

    # Only va1 ever hears of this one.
    nodes["sg1"].stop()
    drawn = draw(nodes["va1"], 40_000)
    nodes["va1"].stop()
    nodes.etcd.ctl(*(["del", key] if loss == "deleted" else ["put", key, old]))
    nodes["sg1"].start()
    wait_until(lambda: '"doubt":2' in nodes.etcd.ctl("get", key), "the record to be written back")
    with fails_with("57014"):
        nodes["sg1"].sql("SET statement_timeout = 500; INSERT INTO t (id) VALUES (30000)")

    nodes["va1"].start()
    assert set(draw(nodes["sg1"], 40_000)).isdisjoint(drawn)
    assert json.loads(nodes.etcd.ctl("get", key, "--print-value-only"))["doubt"] == 0


@pytest.mark.slow
def test_blocks_that_were_leased_twice_come_to_name_no_shard(make_cluster):
    nodes = make_cluster(TWO_NODES)
    nodes["sg1"].sql(f"{TABLE}; SELECT tippy.set_policy('tolerate', '0')")
    key, old = nodes.etcd.ctl("get", "--prefix", PREFIX).split()
    nodes["sg1"].stop()
    nodes["va1"].sql("INSERT INTO t (id) VALUES (500001), (700001)")
    nodes["va1"].stop()
    nodes.etcd.ctl("put", key, old)
    nodes["sg1"].start().sql("INSERT INTO t (id) VALUES (500002), (900001)")

    nodes["va1"].start()
    ids = [500001, 500002, 700001, 900001]
    query = "SELECT id FROM t WHERE id = %s"
    for node in nodes:
        wait_until(lambda node=node: record_of(node, "t_id_seq")["version"] > 3, "the records to be merged")
        assert [node.value(query, [value]) for value in ids] == ids
        for value in ids:
            with fails_with("23505"):
                node.sql("INSERT INTO t (id) VALUES (%s)", [value])
    assert any("issued twice" in node.log() for node in nodes)


def test_ids_go_on_after_etcd_is_restored(make_cluster):
    nodes = make_cluster(TWO_NODES)
    nodes["sg1"].sql(TABLE)
    drawn = draw(nodes["va1"], 30_000)
    nodes.etcd.kill()
    shutil.rmtree(nodes.etcd.directory / "member")
    nodes.etcd.start()
    wait_until(lambda: nodes["sg1"].sql("SELECT tippy.restore_etcd()"), "the loss to be noticed", ignore=psycopg.Error)
    wait_until(lambda: nodes.wait_ready() is None, "the nodes to serve", ignore=psycopg.Error)
    drawn += draw(nodes["sg1"], 30_000) + draw(nodes["va1"], 30_000)
    assert len(set(drawn)) == 90_000


def test_blocks_follow_a_failover(make_cluster):
    nodes = settle(make_cluster({"singapore": ["sg1", "sg2"], "virginia": ["va1"]}, FAILOVER))
    nodes["sg1"].sql(TABLE)
    ids = [value for [value] in insert_on_each(nodes, "t").values()]
    nodes["sg1"].kill()
    wait_failed_over(nodes, "sg1")

    assert retry(nodes["va1"], "SELECT id FROM t WHERE id = 1") == [(1,)]
    retry(nodes["va1"], "INSERT INTO t (id) VALUES (2)")
    with nodes["sg2"].connect() as session:
        assert remote_calls(session, "UPDATE t SET v = 'heir' WHERE id IN (1, 2)") == 0
        with fails_with("23505"):
            session.sql("INSERT INTO t (id) VALUES (1)")
    retry(nodes["va1"], "SELECT setval('t_id_seq', 100000)")

    settle(nodes)
    ids += [2] + [retry(node, "INSERT INTO t (v) VALUES ('back') RETURNING id")[0][0] for node in nodes]
    assert min(ids[-3:]) > 100_000
    assert nodes["va1"].column("SELECT id FROM t ORDER BY id") == sorted(ids)
    assert primaries(nodes, "t") == {"sg1": 3, "sg2": 2, "va1": 2}


def test_an_old_copy_of_a_nodes_files_reissues_nothing(make_cluster, tmp_path):
    nodes = settle(make_cluster({"singapore": ["sg1", "sg2"], "virginia": ["va1"]}))
    node = nodes["sg2"]
    node.sql(TABLE)
    node.stop()
    shutil.copytree(node.directory, tmp_path / "old")
    used = retry(node.start(), "INSERT INTO t (v) SELECT generate_series(1, 100) RETURNING id")
    node.stop()
    replace_directory(node, tmp_path / "old")
    node.start()
    for each in nodes:
        each.reload(FAILOVER)

    assert retry(node, "SELECT nextval('t_id_seq')")[0] > max(used)
    settle(nodes)
    assert retry(node, "SELECT nextval('t_id_seq')")[0] > max(used)


def test_blocks_follow_their_shards_off_a_drained_node(make_cluster):
    nodes = make_cluster({"singapore": ["sg1", "sg2"]})
    nodes["sg1"].sql(TABLE)
    insert_on_each(nodes, "t", 20)
    nodes["sg2"].sql("SELECT tippy.drain_node('sg1')")
    assert nodes["sg1"].value("INSERT INTO t (v) VALUES ('sent on') RETURNING id") == 21
    assert primaries(nodes, "t") == {"sg2": 41}
    with nodes["sg2"].connect() as session:
        assert remote_calls(session, "UPDATE t SET v = 'near' WHERE id IN (1, 21)") == 0
        assert session.value("SELECT count(*) FROM t WHERE v = 'near'") == 2
        with fails_with("23505"):
            session.sql("INSERT INTO t (id) VALUES (20)")


def test_a_single_server_grows_into_a_cluster(make_cluster):
    nodes = make_cluster({"singapore": ["sg1"]}, join=False)
    first = nodes["sg1"]
    first.restart({"tippy.etcd": ""})
    first.sql(f"CREATE EXTENSION tippy; {TABLE}; INSERT INTO t (v) SELECT generate_series(1, 100)")
    first.restart({"tippy.etcd": nodes.etcd.url})
    nodes.wait_ready()
    assert first.value("INSERT INTO t (v) VALUES ('next') RETURNING id") == 101

    second = nodes.add_node("virginia", "va1")
    wait_until(lambda: len(record_of(second, "t_id_seq")["blocks"]) == 2, "a block for the newcomer", ignore=ValueError)
    with second.connect() as session:
        assert remote_calls(session, "INSERT INTO t (v) VALUES ('near')") == 0
        for value in (50, 101):
            with fails_with("23505"):
                session.sql(f"INSERT INTO t (id) VALUES ({value})")
    assert primaries(nodes, "t") == {"sg1": 101, "va1": 1}


def test_a_restored_member_reissues_nothing_and_may_leave(make_cluster, make_server):
    nodes = make_cluster({"singapore": ["sg1"]})
    node = nodes["sg1"]
    node.sql("CREATE SEQUENCE t_id_seq; CREATE TABLE t (id int DEFAULT nextval('t_id_seq')) USING tippy")
    draw(node, 10)
    backup = workspace().new_directory("backup")
    node.run("pg_basebackup", "--checkpoint=fast", "--no-sync", "--pgdata", backup)
    drawn = draw(node, 12_000)
    node.stop()

    restored = make_server(node.settings, data=backup)
    wait_until(lambda: restored.sql("SELECT count(*) FROM t"), "the node to serve", ignore=psycopg.Error)
    assert draw(restored)[0] > max(drawn)

    highest = draw(restored)[0]
    restored.sql("DROP EXTENSION tippy CASCADE")
    assert draw(restored)[0] > highest
    wait_until(lambda: not nodes.etcd.ctl("get", "--prefix", PREFIX), "the records to go")
