"""Transactions that span nodes: races, waits and failures."""

import random
import threading

import psycopg
import pytest

from harness import Cluster, wait_until
from route.helpers import KEYED, fails_with, in_background, outcome, wait_for_lock_waiters

ADD = "UPDATE wallets SET coins = coins + %s WHERE id = %s"


def make_wallets(cluster):
    next(iter(cluster)).sql(f"DROP TABLE IF EXISTS wallets; CREATE TABLE wallets ({KEYED}, coins int) USING tippy")
    return {node.name: node.value("INSERT INTO wallets (coins) VALUES (100) RETURNING id") for node in cluster}


@pytest.fixture
def wallets(nodes):
    return make_wallets(nodes)


def coins(node):
    return node.column("SELECT coins FROM wallets ORDER BY coins")


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_no_reader_sees_half_a_transfer(nodes, wallets, isolation):
    done = threading.Event()

    def transfer(name):
        rng = random.Random(name)
        with nodes[name].connect() as session:
            for _ in range(60):
                with session.transaction():
                    for amount, key in zip((7, -7), sorted(rng.sample(list(wallets.values()), 2)), strict=True):
                        session.sql(ADD, [amount, key])

    def audit():
        totals = []
        with nodes["sg2"].connect() as session:
            while not done.is_set() or not totals:
                try:
                    with session.transaction():
                        session.sql(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
                        if isolation == "READ COMMITTED":
                            totals.append(session.value("SELECT sum(coins) FROM wallets"))
                        else:
                            query = "SELECT coins FROM wallets WHERE id = %s"
                            totals.append(sum(session.value(query, [key]) for key in wallets.values()))
                except psycopg.errors.SerializationFailure:
                    assert isolation == "REPEATABLE READ"
        return totals

    auditor = in_background(audit)
    try:
        for writer in [in_background(transfer, name) for name in ("sg1", "va1")]:
            writer.result()
    finally:
        done.set()
    assert set(auditor.result()) == {400}
    wait_until(lambda: all(node.value("SELECT count(*) FROM tippy.decisions") == 0 for node in nodes))


def test_repeatable_read_holds_on_far_rows(nodes, wallets):
    with nodes["sg1"].connect() as session:
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert coins(session) == [100] * 4
        nodes["va1"].sql(ADD, [1, wallets["va1"]])
        assert coins(session) == [100] * 4
        with fails_with("40001"):
            session.sql(ADD, [1, wallets["va1"]])


def test_an_error_in_rows_read_ahead_is_not_lost(nodes, wallets):
    nodes["va1"].sql(ADD, [-100, wallets["va1"]])
    with nodes["sg1"].connect() as session:
        session.sql("BEGIN")
        assert session.column("SELECT coins FROM wallets WHERE 1 / coins < 5 LIMIT 1") == [100]
        with fails_with("22012", "read ahead"):
            session.sql(ADD, [1, wallets["va1"]])


def test_serializable_is_for_near_rows(nodes, wallets):
    with nodes["sg1"].connect() as session:
        session.sql("SET default_transaction_isolation = serializable")
        session.sql(ADD, [1, wallets["sg1"]])
        for query in ("TABLE wallets", ADD % (1, f"'{wallets['va1']}'")):
            with fails_with("0A000", "SERIALIZABLE"):
                session.sql(query)


def test_what_cannot_cover_far_nodes_is_refused(nodes, wallets):
    with nodes["sg1"].connect() as first, nodes["sg1"].connect() as second:
        first.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        name = first.value("SELECT pg_export_snapshot()")
        second.sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{name}'")
        with fails_with("0A000", "imported snapshot"):
            coins(second)
        first.sql(ADD, [1, wallets["va1"]])
        with fails_with("0A000", "cannot PREPARE"):
            first.sql("PREPARE TRANSACTION 'mine'")
    with fails_with("25006"):
        nodes["sg1"].sql(ADD, [1, wallets["va1"]], options="-c default_transaction_read_only=on")
    assert coins(nodes["va1"]) == [100] * 4


def test_concurrent_updates_of_a_far_row_all_count(nodes, wallets):
    def bump(node):
        with node.connect() as session:
            for _ in range(25):
                session.sql(ADD, [1, wallets["va1"]])

    for future in [in_background(bump, node) for node in nodes]:
        future.result()
    assert coins(nodes["sg1"]) == [100, 100, 100, 200]


@pytest.mark.parametrize("first_is_near", [True, False])
def test_a_deadlock_between_nodes_has_one_victim(nodes, wallets, first_is_near):
    mine, theirs = ("sg1", "va1") if first_is_near else ("va1", "sg1")
    with nodes["sg1"].connect() as one, nodes["va1"].connect() as two:
        for session, name in ((one, mine), (two, theirs)):
            session.sql("BEGIN")
            session.sql(ADD, [1, wallets[name]])
        waits = [
            in_background(outcome, session, ADD, [1, wallets[name]]) for session, name in ((one, theirs), (two, mine))
        ]
        assert sorted(str(wait.result()) for wait in waits) == ["('UPDATE 1', [])", "40P01"]
        one.sql("COMMIT")
        two.sql("COMMIT")
    assert coins(nodes["sg2"]) == [100, 100, 101, 101]


@pytest.mark.parametrize("in_savepoint", [False, True])
def test_a_cancel_reaches_the_far_node(nodes, wallets, in_savepoint):
    with nodes["va1"].connect() as holder, nodes["sg1"].connect() as session:
        holder.sql("BEGIN")
        holder.sql(ADD, [1, wallets["va1"]])
        if in_savepoint:
            session.sql("BEGIN")
            session.sql("INSERT INTO wallets VALUES (%s, 5)", [nodes["va1"].value("SELECT tippy.next_key()")])
            session.sql("SAVEPOINT s")
        wait = in_background(outcome, session, ADD, [10, wallets["va1"]])
        wait_for_lock_waiters(nodes["va1"])
        session.cancel()
        assert wait.result() == "57014"
        wait_until(lambda: nodes["va1"].value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 0)
        holder.sql("COMMIT")
        if in_savepoint:
            session.sql("ROLLBACK TO s; COMMIT")
    assert coins(nodes["sg2"]) == [5] * in_savepoint + [100, 100, 100, 101]


@pytest.mark.parametrize(("setting", "sqlstate"), [("statement_timeout", "57014"), ("lock_timeout", "55P03")])
def test_timeouts_reach_the_far_node(nodes, wallets, setting, sqlstate):
    with nodes["va1"].connect() as holder:
        holder.sql("BEGIN")
        holder.sql(ADD, [1, wallets["va1"]])
        with fails_with(sqlstate, setting.replace("_", " ")):
            nodes["sg1"].sql(ADD, [10, wallets["va1"]], options=f"-c {setting}=200ms")
    assert coins(nodes["sg2"]) == [100, 100, 100, 101]


def test_two_regions_race_for_one_address(nodes):
    nodes["sg1"].sql(f"CREATE TABLE logins ({KEYED}, email text) USING tippy")
    nodes["sg1"].sql("CREATE UNIQUE INDEX ON logins (lower(email))")
    with nodes["sg1"].connect() as one, nodes["va1"].connect() as two:
        for number in range(4):
            insert = "INSERT INTO logins (email) SELECT %s FROM pg_sleep_until(%s::timestamptz + '20ms')"
            start = one.value("SELECT now()")
            races = [
                in_background(outcome, session, insert, [f"{letter}{number}@example.org", start])
                for session, letter in ((one, "a"), (two, "A"))
            ]
            assert sorted(str(race.result()) for race in races) == ["('INSERT 0 1', [])", "23505"]


@pytest.mark.parametrize(("ending", "expected"), [("COMMIT", "23505"), ("ROLLBACK", ("INSERT 0 1", []))])
def test_a_unique_check_waits_for_a_far_writer(nodes, ending, expected):
    nodes["sg1"].sql("DROP TABLE IF EXISTS handles; CREATE TABLE handles (name text PRIMARY KEY) USING tippy")
    with nodes["sg1"].connect() as one, nodes["va1"].connect() as two:
        one.sql("BEGIN; INSERT INTO handles VALUES ('ana')")
        second = in_background(outcome, two, "INSERT INTO handles VALUES ('ana')")
        wait_for_lock_waiters(nodes["sg1"])
        one.sql(ending)
        assert second.result() == expected


def test_copy_and_unread_with_queries_are_checked(nodes):
    nodes["sg1"].sql("CREATE TABLE codes (n int, m int, UNIQUE NULLS NOT DISTINCT (n, m)) USING tippy")
    nodes["va1"].sql("INSERT INTO codes VALUES (49999, NULL)")
    with fails_with("23505"), nodes["sg1"].connect() as session, session.cursor().copy("COPY codes FROM STDIN") as copy:
        copy.write("".join(f"{n}\t\\N\n" for n in range(50000)))
    with fails_with("23505"):
        nodes["sg1"].sql("WITH unread AS (INSERT INTO codes VALUES (49999, NULL)) SELECT")
    assert nodes["sg2"].value("SELECT count(*) FROM codes") == 1


@pytest.fixture(scope="module")
def fragile():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def purses(fragile):
    for node in fragile:
        if not node.running:
            node.start()
    fragile.wait_ready()
    return make_wallets(fragile)


def prepared_on(node):
    return node.value("SELECT count(*) FROM pg_prepared_xacts")


def begin_transfer(session, purses):
    session.sql("BEGIN")
    session.sql(ADD, [-1, purses["sg1"]])
    session.sql(ADD, [-1, purses["va1"]])
    session.sql(ADD, [2, purses["va2"]])


def test_a_dead_primary_gives_an_error_and_no_partial_result(fragile, purses):
    fragile["va2"].kill()
    for query in ("SELECT count(*) FROM wallets", "UPDATE wallets SET coins = 0", ADD % (1, f"'{purses['va2']}'")):
        with fails_with("40001", "va2"):
            fragile["sg1"].sql(query)
    fragile["sg1"].sql(ADD, [1, purses["sg2"]])
    fragile["va2"].start()
    assert wait_until(lambda: coins(fragile["sg1"]), ignore=psycopg.errors.SerializationFailure) == [100, 100, 100, 101]


def test_a_participant_lost_before_the_commit_fails_it(fragile, purses):
    with fragile["sg1"].connect() as session:
        begin_transfer(session, purses)
        fragile["va2"].restart(mode="immediate")
        with fails_with("40001", "va2"):
            session.sql("COMMIT")
    wait_until(lambda: prepared_on(fragile["va1"]) == 0)
    assert wait_until(lambda: coins(fragile["sg1"]), ignore=psycopg.errors.SerializationFailure) == [100] * 4


def test_a_coordinator_lost_before_its_decision_aborts(fragile, purses):
    with fragile["sg1"].connect() as session:
        begin_transfer(session, purses)
        with fragile["va2"].frozen():
            commit = in_background(session.sql, "COMMIT")
            wait_until(lambda: prepared_on(fragile["va1"]))
            fragile["sg1"].kill()
        assert commit.exception()
    fragile["sg1"].start()
    wait_until(lambda: prepared_on(fragile["va1"]) + prepared_on(fragile["va2"]) == 0)
    assert wait_until(lambda: coins(fragile["sg2"]), ignore=psycopg.errors.SerializationFailure) == [100] * 4


def test_a_decision_outlives_the_coordinator_and_a_participant(fragile, purses):
    # With its follower frozen, the coordinator stops between its decision and the second phase.
    with fragile["sg1"].connect() as session:
        begin_transfer(session, purses)
        with fragile["sg2"].frozen():
            commit = in_background(session.sql, "COMMIT")
            wait_until(lambda: fragile["sg1"].value("SELECT count(*) FROM tippy.decisions"))
            fragile["sg1"].kill()
        commit.exception()
    fragile["va1"].restart(mode="immediate")
    fragile["sg1"].start()
    assert wait_until(lambda: coins(fragile["sg2"]), ignore=psycopg.errors.SerializationFailure) == [99, 99, 100, 102]
    assert prepared_on(fragile["va1"]) + prepared_on(fragile["va2"]) == 0
