"""The link between the regions is cut, or etcd is down.  etcd is in Singapore."""

import contextlib
import itertools

import psycopg
import pytest

from failover.helpers import (
    COLUMNS,
    FAILOVER,
    Counter,
    add_row,
    assert_sound,
    host,
    logs,
    read,
    retry,
    settle,
    wait_failed_over,
    wait_silent,
)
from harness import Cluster, wait_until


@pytest.fixture(scope="module")
def shared_quad():
    with Cluster(settings=FAILOVER, round_trip_ms=10) as cluster:
        yield cluster


@contextlib.contextmanager
def cut(cluster):
    cluster.wan.cut()
    try:
        yield
    finally:
        cluster.wan.restore()


@contextlib.contextmanager
def policy(cluster, name, value, default):
    cluster["sg1"].sql("SELECT tippy.set_policy(%s, %s)", [name, value])
    yield
    cluster["sg1"].sql("SELECT tippy.set_policy(%s, %s)", [name, default])


def bump(node, table, key):
    return node.value(f"UPDATE {table} SET n = n + 1 WHERE id = %s RETURNING n", [key])


def test_under_wait_each_region_keeps_its_own_rows(quad, table):
    keys = {node.name: add_row(node, table) for node in quad}
    epochs = {name: log["epoch"] for name, log in logs(quad).items()}

    with cut(quad):
        for name, neighbour, far in [("sg1", "sg2", "va1"), ("va2", "va1", "sg1")]:
            wait_silent(quad[name], far)
            assert bump(quad[name], table, keys[name]) == 1
            assert bump(quad[name], table, keys[neighbour]) == 1
            with pytest.raises(psycopg.errors.SerializationFailure):
                bump(quad[name], table, keys[far])
    quad.wait_up()

    quad.etcd.kill()
    wait_until(lambda: not any(quad["va1"].column("SELECT is_leader FROM tippy.nodes")), "etcd to be missed")
    for node in quad:
        retry(node, f"UPDATE {table} SET n = n + 1")
    quad.etcd.start()

    assert assert_sound(quad, table) == 4
    assert retry(quad["va1"], f"SELECT n FROM {table}") == [(5,)] * 4
    assert {name: log["epoch"] for name, log in logs(quad).items()} == epochs


def test_take_over(quad, table):
    sg1, va1 = quad["sg1"], quad["va1"]
    key = add_row(va1, table)
    quad.wait_for_replication()
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="has no nodes"):
        sg1.sql("SELECT tippy.take_over('atlantis')")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="nodes answer"):
        sg1.sql("SELECT tippy.take_over('virginia')")
    for query in ["SELECT tippy.take_over('virginia')", "TABLE tippy.lost_writes"]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sg1.sql(f"SET ROLE pg_monitor; {query}")

    with cut(quad):
        assert bump(va1, table, key) == 1
        va1.kill()
        quad["va2"].kill()
        sg1.sql("SELECT tippy.take_over('virginia')")
        assert host(quad, "va1") in ("sg1", "sg2")
        retry(sg1, f"UPDATE {table} SET n = n + 10")

    assert assert_sound(quad, table) == 1
    assert read(va1, table, key) == 10
    lost = "SELECT operation, contents->>'n' FROM tippy.lost_writes WHERE relation = %s"
    assert va1.sql(lost, [f"public.{table}"]) == [("update", "1")]


def test_under_promote_the_cut_off_region_stops_and_is_taken_over(quad, table):
    sg1, va1 = quad["sg1"], quad["va1"]
    key = add_row(va1, table)
    quad.wait_for_replication()

    with policy(quad, "on_region_loss", "promote", "wait"):
        wait_until(lambda: all(log["leased"] for log in logs(quad).values()), "every node to obey its lease")
        with cut(quad):
            wait_failed_over(quad, "va1", "va2")
            retry(sg1, f"UPDATE {table} SET n = 1")
            for statement in [f"SELECT n FROM {table} WHERE id = '{key}'", f"INSERT INTO {table} DEFAULT VALUES"]:
                with pytest.raises(psycopg.errors.SerializationFailure, match="no lease in etcd"):
                    va1.sql(f"SET tippy.commit_timeout = '100ms'; {statement}")
        assert assert_sound(quad, table) == 1
    assert read(va1, table, key) == 1


def test_under_survive_region_the_shards_go_on_to_the_nearest_node(quad, table):
    with policy(quad, "survive", "region", "node"):
        wait_until(lambda: logs(quad)["va1"]["trusted"] in (["sg1"], ["sg2"]), "a far follower to be trusted")
        key = add_row(quad["va1"], table)
        with Counter(quad["sg2"], table, key) as counter:
            quad["va1"].kill()
            wait_failed_over(quad, "va1")
            wait_until(lambda: host(quad, "va1") == "va2", "phase two")
            counter.wait_for_more()
        counter.assert_nothing_lost()
        assert assert_sound(quad, table) == 1


@pytest.mark.parametrize("region", ["sg", pytest.param("va", marks=pytest.mark.slow)])
@pytest.mark.parametrize("failure", ["freeze", pytest.param("kill", marks=pytest.mark.slow)])
def test_how_long_a_failover_takes(make_cluster, capsys, region, failure):
    """The victim in Singapore is the leader, and the one in Virginia has etcd across the link."""
    regions = {"singapore": ["sg1", "sg2"], "virginia": ["va1", "va2"]}
    cluster = settle(make_cluster(regions, FAILOVER, round_trip_ms=253.5))
    victim, heir = cluster[f"{region}1"], cluster[f"{region}2"]
    far = cluster["va2" if region == "sg" else "sg2"]
    victim.sql(f"CREATE TABLE t {COLUMNS}")
    assert far.value("SELECT bool_and(setting = boot_val) FROM pg_settings WHERE name = ANY (%s)", [list(FAILOVER)])
    assert far.value("SELECT node FROM tippy.nodes WHERE is_leader") == "sg1"

    with Counter(heir, "t", add_row(victim, "t")) as near, Counter(far, "t", add_row(victim, "t")) as across:
        getattr(victim, failure)()
        wait_failed_over(cluster, victim.name)
        for counter in (near, across):
            counter.wait_for_more(1)

    seconds = [max(b - a for a, b in itertools.pairwise(counter.times)) for counter in (near, across)]
    with capsys.disabled():
        print(f"\n{failure} {victim.name}: no write for {seconds[0]:.2f} s near, {seconds[1]:.2f} s far")
    near.assert_nothing_lost()
    across.assert_nothing_lost()
