"""Near reads, commits and deadlocks across a link of 253.5 ms."""

import contextlib
import re
import time

import psycopg
import pytest

from harness import Cluster, wait_until
from route.helpers import ADD, KEYED, coins, fails_with, in_background, make_wallets, outcome, wait_for_lock_waiters

ONE = "SELECT coins FROM wallets WHERE id = %s"
NEAREST = "-c tippy.read=nearest -c tippy.max_staleness=10min"


@pytest.fixture(scope="module")
def ocean():
    with Cluster(settings={"log_min_messages": "debug1"}, round_trip_ms=253.5) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def keys(ocean):
    return make_wallets(ocean)


@pytest.fixture
def wallets(ocean, keys):
    for node in ocean:
        node.sql("UPDATE wallets SET coins = 100 WHERE id = %s", [keys[node.name]])
    ocean.wait_for_replication()
    return keys


def nodes_of(session, query, params=None):
    plan = "\n".join(session.column(f"EXPLAIN {query}", params))
    return {name for names in re.findall(r"Nodes: (.+)", plan) for name in names.split(", ")}


@contextlib.contextmanager
def near_session(cluster):
    with cluster["sg1"].connect(options=NEAREST) as session:
        wait_until(lambda: nodes_of(session, "TABLE wallets") <= {"sg1", "sg2"}, "fresh copies")
        yield session


def test_nearest_reads_each_row_once_from_this_region(ocean, wallets):
    with near_session(ocean) as session:
        assert coins(session) == [100] * 4
        assert session.sql("SELECT count(*), sum(coins) FROM wallets") == [(4, 400)]
        assert session.value("SELECT count(*) FROM wallets a JOIN wallets b USING (coins)") == 16
        for key in wallets.values():
            assert session.column(ONE, [key]) == [100]
            assert nodes_of(session, ONE, [key]) in ({"sg1"}, {"sg2"})
        assert re.search(r"Copies: .*va1 on sg", "\n".join(session.column("EXPLAIN TABLE wallets")))

        # No copy is that fresh; but an idle primary's gets fresh enough for any bound above the round trip.
        session.sql("SET tippy.max_staleness = '100ms'")
        assert nodes_of(session, ONE, [wallets["va1"]]) == {"va1"}
        session.sql("SELECT pg_sleep(1.5); SET tippy.max_staleness = '1500ms'")
        wait_until(lambda: nodes_of(session, "TABLE wallets") <= {"sg1", "sg2"})


def test_locks_writes_and_stricter_levels_use_primaries(ocean, wallets):
    with near_session(ocean) as session:
        for query in (f"{ONE} FOR UPDATE", "DELETE FROM wallets WHERE id = %s"):
            assert nodes_of(session, query, [wallets["va1"]]) == {"va1"}
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert nodes_of(session, ONE, [wallets["va1"]]) == {"va1"}


def test_a_session_reads_its_own_writes(ocean, wallets):
    with near_session(ocean) as session:
        for number, name in enumerate(["va1", "sg2", "va2"]):
            session.sql(ADD, [1, wallets[name]])
            assert session.value(ONE, [wallets[name]]) == 101
            assert session.value("SELECT sum(coins) FROM wallets") == 401 + number
        wait_until(lambda: nodes_of(session, "TABLE wallets") <= {"sg1", "sg2"})

        with session.transaction():
            for name in ("sg2", "va1"):
                session.sql(ADD, [10, wallets[name]])
            assert coins(session) == [100, 101, 111, 111]
        assert coins(session) == [100, 101, 111, 111]


def test_a_two_region_commit_takes_two_round_trips(ocean, wallets):
    with ocean["sg1"].connect() as session:
        session.sql("BEGIN")
        for name in ("sg1", "va1", "va2"):
            session.sql(ADD, [1, wallets[name]])
        before = session.value("SELECT tippy.round_trips()")
        session.sql("COMMIT")
        assert session.value("SELECT tippy.round_trips()") - before == 2


@pytest.mark.parametrize("waits_are_far", [True, False])
def test_the_first_check_ends_a_deadlock(ocean, wallets, waits_are_far):
    """A check begins within a quarter of deadlock_timeout after a wait has outlasted that, and takes two trips."""
    mine, theirs = ("sg1", "va1") if waits_are_far else ("va1", "sg1")
    ends = [ocean["sg1"], ocean["va1"]]
    with ends[0].connect() as one, ends[1].connect() as two:
        for session, name in ((one, mine), (two, theirs)):
            session.sql("BEGIN")
            session.sql(ADD, [1, wallets[name]])
        began = time.monotonic()
        waits = [
            in_background(lambda *call: (outcome(*call), time.monotonic()), session, ADD, [1, wallets[name]])
            for session, name in ((one, theirs), (two, mine))
        ]
        positions = [node.log_position() for node in ends]
        for node in ends:
            wait_for_lock_waiters(node)
        cycle = [node.log_position() for node in ends]
        results = {str(result): ended for result, ended in (wait.result() for wait in waits)}
        assert sorted(results) == ["('UPDATE 1', [])", "40P01"]
        print(f"40P01 after {results['40P01'] - began:.2f} s")

    [victim] = [number for number, node in enumerate(ends) if "ended the lock wait" in node.log(positions[number])]
    assert ends[victim].log(cycle[victim]).split("ended the lock wait")[0].count("looking for deadlocks") <= 1


def test_a_restore_point_holds_commits_between_two_of_its_three_calls(ocean, wallets):
    """The counter is the server's, and now and then counts a background worker's call too."""
    calls = "SELECT remote_calls FROM tippy.stats"

    def calls_for(name):
        longest = 0
        before = session.value(calls)
        point = in_background(session.sql, "SELECT tippy.create_restore_point(%s)", [name])
        while not point.done():
            began = time.monotonic()
            writer.sql(ADD, [0, wallets["va1"]])
            longest = max(longest, time.monotonic() - began)
        point.result()
        print(f"the longest commit took {longest * 1000:.0f} ms")
        return session.value(calls) - before

    with ocean["sg1"].connect() as session, ocean["va1"].connect() as writer:
        assert any(calls_for(f"across {number}") == 3 * len(ocean.nodes) for number in range(10))


def test_with_the_link_cut(ocean, wallets):
    ocean["sg1"].sql(
        f"CREATE TABLE notes ({KEYED}, coins int) USING tippy;"
        "CREATE FUNCTION total() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN sum(coins) FROM wallets; END'"
    )
    with near_session(ocean) as session:
        ocean.wan.cut()
        try:
            ocean["va1"].sql(ADD, [1, wallets["va1"]])
            assert coins(session) == [100] * 4

            # A transaction that stays in its region needs nothing of the other.
            with ocean["sg1"].connect() as strict:
                strict.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
                for name, amount in (("sg1", 5), ("sg2", -5)):
                    strict.sql(ADD, [amount, wallets[name]])
                strict.sql("COMMIT")

            with fails_with("40001"):
                session.sql("INSERT INTO notes (coins) VALUES (total())")
            wait_until(lambda: coins(session) == [95, 100, 100, 105])
            assert session.value("SELECT total()") == 400
            session.sql("SET tippy.max_staleness = '1s'")
            with fails_with("40001", "va"):
                coins(session)
            session.sql("SET tippy.max_staleness = 0")
            assert coins(session) == [95, 100, 100, 105]
        finally:
            ocean.wan.restore()
        wait_until(lambda: coins(session) == [95, 100, 101, 105], ignore=psycopg.errors.SerializationFailure)
