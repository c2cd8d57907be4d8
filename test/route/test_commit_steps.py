"""A commit on three nodes, stopped at each of its steps."""

import contextlib
import itertools
import time
from pathlib import Path

import psycopg
import pytest

from harness import Cluster, wait_until, workspace
from route.helpers import ADD, KEYED, coins, fails_with, in_background, make_wallets, outcome
from store.helpers import Faults

ONE = "SELECT coins FROM wallets WHERE id = %s"
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Extension' AND query ~ 'serve|wallets'"
BEFORE = [100, 100, 100]
AFTER = [99, 99, 102]

# Each step, the node that stops there, and the wallets if the coordinator or that participant is then killed.
STEPS = [
    ("before_prepare", "va1", BEFORE, BEFORE),
    ("after_prepare", "va1", BEFORE, BEFORE),
    ("before_decision", "sg1", BEFORE, AFTER),
    ("after_decision", "sg1", AFTER, AFTER),
    ("before_finish", "va1", AFTER, AFTER),
    ("after_finish", "va1", AFTER, AFTER),
]


@pytest.fixture(scope="module")
def fragile():
    libraries = f"{workspace().build_module(Path(__file__).with_name('pause.c'))},tippy"
    with Cluster({"singapore": ["sg1"], "virginia": ["va1", "va2"]}, {"shared_preload_libraries": libraries}) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def keys(fragile):
    return make_wallets(fragile)


def eventually(function, *arguments):
    return wait_until(lambda: [function(*arguments)], ignore=psycopg.errors.SerializationFailure)[0]


@pytest.fixture
def wallets(fragile, keys):
    for node in fragile:
        if not node.running:
            node.start()
    eventually(fragile["sg1"].sql, "UPDATE wallets SET coins = 100")
    return keys


@contextlib.contextmanager
def transfer_paused(cluster, wallets, step, name, also="SELECT"):
    """Gives the future of the COMMIT."""
    flag = cluster[name].directory / step
    since = cluster[name].log_position()
    with contextlib.closing(cluster["sg1"].connect(application_name="coordinator")) as session:
        session.sql("BEGIN")
        for node, amount in (("sg1", -1), ("va1", -1), ("va2", 2)):
            session.sql(ADD, [amount, wallets[node]])
        session.sql(also)
        flag.touch()
        commit = in_background(outcome, session, "COMMIT")
        try:
            cluster[name].wait_for_log(f"paused at {step}", since)
            yield commit
        finally:
            flag.unlink()
        for node in cluster:
            if not node.running:
                node.start()
        commit.exception()


def wait_resolved(cluster):
    query = "SELECT count(*) FROM pg_prepared_xacts"
    wait_until(lambda: not any(node.value(query) for node in cluster), "every part to be finished")


@pytest.mark.parametrize("victim", ["sg1", "va1"], ids=["coordinator", "participant"])
@pytest.mark.parametrize("case", STEPS, ids=[step for step, *_ in STEPS])
def test_a_node_killed_at_each_step(fragile, wallets, case, victim):
    step, where, *outcomes = case
    expected = outcomes[victim != "sg1"]
    with transfer_paused(fragile, wallets, step, where) as commit:
        fragile[victim].kill()
    if victim != "sg1":
        assert commit.result() == (("COMMIT", []) if expected == AFTER else "40001")

    # The first answer is already the last, though parts may still be prepared.
    assert eventually(coins, fragile["va2"]) == expected
    wait_resolved(fragile)
    assert eventually(coins, fragile["sg1"]) == expected


def test_readers_while_a_commit_shows_on_some_nodes(fragile, wallets):
    with fragile["va1"].connect() as near, fragile["sg1"].connect() as far:
        with transfer_paused(fragile, wallets, "before_finish", "va1") as commit:
            # Neither reader waits as long as it stays on its node.
            for session, name, expected in ((near, "va1", 100), (far, "sg1", 99)):
                session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                assert session.value(ONE, [wallets[name]]) == expected

            # What builds on the commit is left out with it.
            fragile["sg1"].sql(ADD, [1000, wallets["sg1"]])
            assert coins(near) == BEFORE
            waiting = [in_background(coins, far), in_background(coins, fragile["va1"])]
        assert commit.result() == ("COMMIT", [])
        assert [future.result() for future in waiting] == [AFTER, [99, 102, 1099]]
        assert coins(near) == BEFORE


@pytest.mark.parametrize("where", ["sg1", "va1", "va2"])
def test_a_session_that_has_seen_one_part_sees_the_others(fragile, wallets, where):
    def read_in_turn():
        with fragile[where].connect() as session, session.transaction():
            return [session.value(ONE, [wallets[name]]) for name in ("sg1", "va1")]

    with transfer_paused(fragile, wallets, "before_finish", "va1"):
        reader = in_background(read_in_turn)
        wait_until(lambda: reader.done() or fragile["va1"].value(WAITING))
    assert reader.result() == [99, 99]


@pytest.mark.parametrize(("where", "isolation"), [("va1", "REPEATABLE READ"), ("va2", "READ COMMITTED")])
def test_a_foreign_key_finds_a_child_that_is_still_prepared(fragile, wallets, where, isolation):
    """The parent's lock is gone on sg1 while the child's part waits on va1."""
    fragile["sg1"].sql(f"CREATE TABLE cards ({KEYED}, wallet uuid REFERENCES wallets) USING tippy")
    parent = fragile["sg1"].value("INSERT INTO wallets (coins) VALUES (0) RETURNING id")
    child = f"INSERT INTO cards VALUES ('{fragile['va1'].value('SELECT tippy.next_key()')}', '{parent}')"
    with fragile[where].connect() as session:
        session.sql(f"BEGIN ISOLATION LEVEL {isolation}")
        with transfer_paused(fragile, wallets, "before_finish", "va1", child):
            delete = in_background(outcome, session, "DELETE FROM wallets WHERE id = %s", [parent])
            wait_until(lambda: delete.done() or fragile["va1"].value(WAITING))
        assert delete.result() == "23503"
    fragile["sg1"].sql(f"DROP TABLE cards; DELETE FROM wallets WHERE id = '{parent}'")


def test_an_undecided_commit_holds_up_no_reader(fragile, wallets):
    with transfer_paused(fragile, wallets, "after_prepare", "va1"):
        for node in fragile:
            assert coins(node) == BEFORE
    assert coins(fragile["va1"]) == AFTER


def test_a_dead_primary_gives_an_error_and_no_partial_result(fragile, wallets):
    with fragile["sg1"].connect() as old:
        old.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        fragile["va2"].kill()
        for query in ("TABLE wallets", "UPDATE wallets SET coins = 0", ADD % (1, f"'{wallets['va2']}'")):
            with fails_with("40001", "va2"):
                fragile["sg1"].sql(query)
        fragile["va2"].start()
        assert eventually(coins, fragile["sg1"]) == BEFORE
        with fails_with("40001", "as of this transaction's snapshot"):
            coins(old)


def test_a_participant_lost_before_the_commit_fails_it(fragile, wallets):
    with fragile["sg1"].connect() as session:
        session.sql("BEGIN; UPDATE wallets SET coins = 0")
        fragile["va2"].restart(mode="immediate")
        with fails_with("40001", "va2"):
            session.sql("COMMIT")
    wait_resolved(fragile)
    assert eventually(coins, fragile["sg1"]) == BEFORE


def test_wall_clocks_that_are_days_apart(fragile, wallets):
    for name, days in (("va1", -1), ("va2", 1)):
        Faults(fragile[name]).shift_clock(days * 24 * 3600)
        fragile[name].restart({"fsync": False})
        assert round((fragile[name].value("SELECT extract(epoch FROM now())::float") - time.time()) / 86400) == days
    for node in fragile:
        eventually(coins, node)

    for number, (writer, reader) in enumerate(itertools.permutations(fragile, 2)):
        with reader.connect() as session:
            session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
            assert coins(reader) == [100 + number] * 3
            writer.sql("UPDATE wallets SET coins = coins + 1")
            assert coins(session) == [100 + number] * 3
