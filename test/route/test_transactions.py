"""Transactions that span nodes: savepoints, races and waits."""

import random

import pytest

from harness import wait_until
from route.helpers import ADD, KEYED, coins, fails_with, in_background, make_wallets, outcome, wait_for_lock_waiters


@pytest.fixture
def wallets(nodes):
    return make_wallets(nodes)


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_savepoints_cover_all_nodes(nodes, wallets, isolation):
    """A seeded run of nested savepoints, errors and writes, beside a stack of what the wallets should hold."""
    rng = random.Random(isolation)
    held = dict.fromkeys(wallets.values(), 100)
    saved = []
    with nodes["sg1"].connect() as session:
        session.sql(f"BEGIN ISOLATION LEVEL {isolation}")
        for number in range(200):
            key = rng.choice(list(held))
            action = rng.choice(["write", "save", "release", "undo", "fail"] if saved else ["write", "save"])
            if action == "write":
                session.sql(ADD, [number, key])
                held[key] += number
            elif action == "save":
                session.sql("SAVEPOINT s")
                saved.append(dict(held))
            elif action == "release":
                session.sql("RELEASE s")
                saved.pop()
            else:
                if action == "fail":
                    assert (
                        outcome(session, "UPDATE wallets SET coins = 1 / (coins - coins) WHERE id = %s", [key])
                        == "22012"
                    )
                session.sql("ROLLBACK TO s")
                held = dict(saved[-1])
            if number % 5 == 0:
                assert dict(session.sql("TABLE wallets")) == held
        assert coins(nodes["va2"]) == [100] * 4
        session.sql("COMMIT")
    assert dict(nodes["va2"].sql("TABLE wallets")) == held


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


def test_what_cannot_cover_far_nodes_is_refused(nodes, wallets):
    with nodes["sg1"].connect() as first:
        first.sql("BEGIN")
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
