"""The link between the regions is cut, or etcd is down.  etcd is in Singapore."""

import contextlib
import itertools
import json
import os
import signal

import psycopg
import pytest

from cluster.helpers import PREFIX, states
from failover.helpers import (
    COLUMNS,
    FAILOVER,
    Counter,
    add_row,
    assert_sound,
    host,
    kill_together,
    link_pid,
    logs,
    read,
    retry,
    settle,
    wait_failed_over,
    wait_prepared,
    wait_silent,
)
from harness import Cluster, wait_until
from harness.processes import stopped_process
from repl.helpers import Background, worker_pid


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
        kill_together(quad, "va1", "va2")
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


def wait_trusted_on_both_sides(cluster):
    wait_until(lambda: all(len(log["trusted"]) == 2 for log in logs(cluster).values()), "two trusted followers")


def test_under_survive_region_the_heir_keeps_a_copy_abroad(quad, table):
    with policy(quad, "survive", "region", "node"):
        wait_trusted_on_both_sides(quad)
        key = add_row(quad["va1"], table)
        [far] = set(logs(quad)["va1"]["trusted"]) - {"va2"}
        since = quad["va2"].log_position()
        quad["va1"].kill()
        quad["va2"].wait_for_log(f'takes over the shards of node "va1"; they are also on: .*"{far}"', since)
        retry(quad["sg2"], f"UPDATE {table} SET n = 1 WHERE id = %s", [key])
        assert assert_sound(quad, table) == 1


def test_under_survive_region_a_lost_region_is_succeeded_unasked_and_loses_nothing(quad, table):
    with policy(quad, "survive", "region", "node"):
        wait_trusted_on_both_sides(quad)
        keys = [add_row(quad[name], table) for name in ("va1", "va2")]
        own_row = f"SELECT n FROM {table} WHERE id = '{add_row(quad['sg1'], table)}'"
        with (
            Counter(quad["sg1"], table, keys[0]) as first,
            Counter(quad["sg2"], table, keys[1]) as second,
            quad["sg1"].connect() as early,
        ):
            early.sql(f"BEGIN; {own_row}")
            kill_together(quad, "va1", "va2")
            wait_failed_over(quad, "va1", "va2")

            # Its map still has the lost region among the primaries, but it must not wait for a copy there.
            assert early.value(f"SET statement_timeout = '30s'; {own_row}") == 0
            for counter in (first, second):
                counter.wait_for_more()
        assert {host(quad, "va1"), host(quad, "va2")} <= {"sg1", "sg2"}
        first.assert_nothing_lost()
        second.assert_nothing_lost()
        assert assert_sound(quad, table) == 3


def test_shards_that_went_abroad_go_on_to_the_nearest_node(quad, table):
    with policy(quad, "survive", "region", "node"):
        wait_trusted_on_both_sides(quad)
        key = add_row(quad["va1"], table)
        quad["va2"].reload({"tippy.failover": "off"})
        with Counter(quad["sg2"], table, key) as counter:
            quad["va1"].kill()
            wait_failed_over(quad, "va1")
            assert logs(quad)["va1"]["seal"]["heir"] in ("sg1", "sg2")
            quad["va2"].reload(FAILOVER)
            wait_until(lambda: host(quad, "va1") == "va2", "phase two")
            counter.wait_for_more()
        counter.assert_nothing_lost()
        assert assert_sound(quad, table) == 1


def test_of_two_neighbours_that_die_together_one_can_succeed_the_other(quad, table):
    key = add_row(quad["va2"], table, 1)
    wait_until(lambda: logs(quad)["va2"]["trusted"] == ["va1"])
    [lease] = [
        f"{pair['lease']:x}" for pair in json.loads(quad.etcd.ctl("get", "-w=json", f"{PREFIX}alive/va1"))["kvs"]
    ]

    # The leader sees one go down while the other still holds its lease.
    kill_together(quad, "va2", "va1")
    with contextlib.suppress(RuntimeError):
        quad.etcd.ctl("lease", "revoke", lease)
    wait_until(lambda: states(quad["sg1"])["va2"] == "down")
    assert logs(quad)["va2"]["trusted"] == ["va1"]

    quad["va1"].start()
    wait_failed_over(quad, "va2")
    assert read(quad["sg1"], table, key) == 1
    assert assert_sound(quad, table) == 1


def test_the_other_sides_locks_do_not_block_a_region(quad, table):
    sg1, va1, va2 = quad["sg1"], quad["va1"], quad["va2"]
    locked, prepared, far = add_row(sg1, table), add_row(sg1, table), add_row(va2, table)
    with contextlib.closing(va1.connect()) as idle, contextlib.closing(va1.connect()) as committing:
        committing.sql(f"BEGIN; UPDATE {table} SET n = 1 WHERE id IN ('{prepared}', '{far}')")
        with stopped_process(link_pid(va2, va1)):
            idle.sql(f"BEGIN; UPDATE {table} SET n = 10 WHERE id = '{locked}'")
            committing.pgconn.send_query(b"COMMIT")
            wait_prepared(sg1)
            with cut(quad):
                waiters = [Background(sg1, f"UPDATE {table} SET n = 5 WHERE id = '{prepared}'") for _ in range(3)]
                assert bump(sg1, table, locked) == 1
                for waiter in waiters:
                    with pytest.raises(psycopg.errors.SerializationFailure, match='"va1" does not answer'):
                        waiter.result()
    quad.wait_up()
    wait_until(lambda: not any(node.sql("TABLE pg_prepared_xacts") for node in quad), "the parts to be finished")
    assert read(sg1, table, prepared) == read(sg1, table, far)
    assert assert_sound(quad, table) == 3


def test_take_over_lists_the_half_of_a_commit_that_it_loses(quad, table):
    va1 = quad["va1"]
    [copy] = [quad[name] for name in logs(quad)["va1"]["followers"] if name.startswith("sg")]
    coordinator = quad["sg2" if copy.name == "sg1" else "sg1"]
    for node in (va1, coordinator):
        add_row(node, table)
    quad.wait_for_replication()

    receiver = copy.value("SELECT pid FROM pg_stat_activity WHERE application_name = 'tippy replication from va1'")
    with contextlib.closing(coordinator.connect()) as session, stopped_process(receiver):
        session.sql(f"BEGIN; UPDATE {table} SET n = 7")
        with stopped_process(worker_pid(coordinator, "decoder")):
            session.pgconn.send_query(b"COMMIT")
            wait_until(lambda: coordinator.sql(f"SELECT FROM tippy.held_rows('{table}') WHERE contents ~ ',7,'"))
            kill_together(quad, "va2", "va1")
            os.kill(receiver, signal.SIGTERM)
    wait_until(
        lambda: copy.sql("SELECT tippy.take_over('virginia')"), ignore=psycopg.errors.ObjectNotInPrerequisiteState
    )

    assert assert_sound(quad, table) == 2
    assert retry(va1, f"SELECT n FROM {table} ORDER BY n") == [(0,), (7,)]
    lost = "SELECT committed_at, operation, contents->>'n' FROM tippy.lost_writes WHERE relation = %s"
    assert va1.sql(lost, [f"public.{table}"]) == [(None, "update", "7")]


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
