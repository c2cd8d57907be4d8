"""What a reader of several nodes sees: one state of the cluster, as on one server."""

import random
import re
import threading

import pytest

from harness import wait_until, workspace
from route.helpers import ADD, KEYED, coins, fails_with, in_background, make_wallets, outcome, transfers

ONE = "SELECT coins FROM wallets WHERE id = %s"
READ_ONLY = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"


@pytest.fixture
def wallets(nodes):
    return make_wallets(nodes)


def test_no_reader_sees_half_a_transfer_or_is_asked_to_retry(nodes, wallets):
    keys = [node.value("INSERT INTO wallets (coins) VALUES (100) RETURNING id") for node in nodes]
    keys += wallets.values()
    nodes["sg2"].sql(
        "CREATE OR REPLACE FUNCTION coins_in(wallet uuid) RETURNS int LANGUAGE plpgsql STABLE"
        " AS 'BEGIN RETURN (SELECT coins FROM wallets WHERE id = wallet); END'"
    )

    def at_once(session, _):
        return session.value("SELECT sum(coins) FROM wallets")

    def one_by_one(session, rng):
        session.sql(READ_ONLY)
        total = sum(session.value(ONE, [key]) for key in rng.sample(keys, len(keys)))
        assert at_once(session, rng) == total
        session.sql("COMMIT")
        return total

    def by_function(session, rng):
        return session.value("SELECT sum(coins_in(key)) FROM unnest(%s) key", [rng.sample(keys, len(keys))])

    def as_parameters(session, _):
        others = " + ".join(f"coins_in('{key}')" for key in keys if key != wallets["va1"])
        return session.value(f"SELECT coins + {others} FROM wallets WHERE id = '{wallets['va1']}'")

    def in_an_expression(session, _):
        session.sql(
            "CREATE OR REPLACE FUNCTION pg_temp.total(keys uuid[]) RETURNS int LANGUAGE plpgsql STABLE AS"
            " 'DECLARE key uuid; n int = 0; BEGIN FOREACH key IN ARRAY keys LOOP n = n + coins_in(key); END LOOP;"
            " RETURN n; END';"
            "CREATE OR REPLACE FUNCTION pg_temp.call(keys uuid[]) RETURNS int LANGUAGE plpgsql VOLATILE AS"
            " 'BEGIN RETURN pg_temp.total(keys); END'"
        )
        return session.value("SELECT pg_temp.call(%s)", [keys])

    def audit(read, made):
        rng = random.Random(read.__name__)
        totals = []
        with nodes["sg2"].connect() as session:
            while len(made) < 150 or len(totals) < 20:
                totals.append(read(session, rng))
        return set(totals)

    with transfers(nodes, keys, ["sg1", "sg2", "va1", "va1"]) as made:
        readers = (at_once, one_by_one, by_function, as_parameters, in_an_expression)
        audits = [in_background(audit, read, made) for read in readers]
        assert [future.result() for future in audits] == [{800}] * len(readers)
    nodes["sg2"].sql("DROP FUNCTION coins_in")
    wait_until(lambda: all(node.value("SELECT count(*) FROM tippy.decisions") == 0 for node in nodes))


def test_a_node_that_is_reached_late_shows_the_past(nodes, wallets):
    far = nodes["va1"]
    far.sql(ADD, [1, wallets["va1"]])
    with nodes["sg1"].connect() as session:
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert session.value("SELECT 1") == 1

        # A post, a reply to it, changes of every kind, and then time for the old versions to be removed.
        nodes["sg1"].sql("INSERT INTO wallets (coins) VALUES (1)")
        far.sql("BEGIN; SAVEPOINT s; INSERT INTO wallets (coins) VALUES (2); RELEASE s; COMMIT")
        far.sql(f"BEGIN; {ADD % (1, repr(str(wallets['va1'])))}; PREPARE TRANSACTION 'mine'")
        far.sql("COMMIT PREPARED 'mine'")
        nodes["sg2"].sql("DELETE FROM wallets WHERE coins = 100")
        with far.connect() as busy:
            for _ in range(300):
                busy.sql(ADD, [1, wallets["va1"]])
        wait_for_pulses(far)
        for node in nodes:
            node.sql("VACUUM wallets")

        assert coins(session) == [100, 100, 100, 101]
        with fails_with("40001", "concurrent update"):
            session.sql(ADD, [1, wallets["va1"]])


def test_an_index_that_was_built_since_is_not_used_for_the_past(nodes, wallets):
    """A concurrent build waits for old snapshots only where they have been taken."""
    nodes["va1"].sql("INSERT INTO wallets (coins) SELECT generate_series(1000, 3000); ANALYZE wallets")
    with nodes["sg1"].connect() as session:
        session.sql(f"{READ_ONLY}; SELECT")
        nodes["va1"].sql("DELETE FROM wallets WHERE coins = 2000")
        build = in_background(nodes["va1"].sql, "CREATE INDEX CONCURRENTLY by_coins ON wallets (coins)")
        wait_until(lambda: build.done() or nodes["sg1"].value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        assert session.column("SELECT coins FROM wallets WHERE coins = 2000") == [2000]
        session.sql("COMMIT")
        build.result()


def wait_for_pulses(node):
    query = "SELECT query_start FROM pg_stat_activity WHERE application_name LIKE 'tippy pulse from%sg1'"
    seen = set()
    wait_until(lambda: seen.add(node.value(query)) or len(seen) > 4)


def test_old_versions_are_let_go_when_the_last_reader_ends(nodes, wallets):
    held = "SELECT backend_xmin::text::bigint <= %s FROM pg_stat_activity WHERE backend_type = 'tippy pulse'"
    held += " AND datname = current_database()"
    with nodes["sg1"].connect() as session:
        session.sql(f"{READ_ONLY}; SELECT")
        xid = nodes["va1"].value(ADD + " RETURNING txid_current()", [1, wallets["va1"]])
        wait_for_pulses(nodes["va1"])
        assert nodes["va1"].value(held, [xid])
        session.sql("COMMIT")
        wait_until(lambda: not nodes["va1"].value(held, [xid]))


def test_a_stable_function_keeps_its_statements_snapshot_and_a_volatile_one_does_not(nodes, wallets):
    with nodes["sg1"].connect() as session, nodes["sg1"].connect() as gate:
        for kind in ("stable", "volatile"):
            session.sql(
                f"CREATE FUNCTION pg_temp.{kind}_read(wallet uuid) RETURNS int LANGUAGE plpgsql {kind}"
                " AS 'BEGIN RETURN (SELECT coins FROM wallets WHERE id = wallet); END'"
            )
        gate.sql("SELECT pg_advisory_lock(1)")
        query = (
            "SELECT pg_temp.stable_read(key), pg_temp.volatile_read(key)"
            " FROM (SELECT %s::uuid AS key, pg_advisory_xact_lock(1) OFFSET 0) gated"
        )
        result = in_background(session.sql, query, [wallets["va1"]])
        wait_until(lambda: gate.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        nodes["va1"].sql(ADD, [1, wallets["va1"]])
        gate.sql("SELECT pg_advisory_unlock(1)")
        assert result.result() == [(100, 101)]


def test_an_exported_snapshot_covers_all_nodes(nodes, wallets):
    with nodes["sg1"].connect() as first, nodes["sg1"].connect() as second:
        first.sql(READ_ONLY)
        name = first.value("SELECT pg_export_snapshot()")
        nodes["va1"].sql("UPDATE wallets SET coins = 0")
        second.sql(f"{READ_ONLY}; SET TRANSACTION SNAPSHOT '{name}'")
        first.sql("COMMIT")
        wait_for_pulses(nodes["va1"])
        assert coins(second) == [100] * 4
        second.sql("COMMIT")

        first.sql("BEGIN")
        name = first.value("SELECT pg_export_snapshot()")
        second.sql(f"{READ_ONLY}; SET TRANSACTION SNAPSHOT '{name}'")
        assert second.value(ONE, [wallets["sg1"]]) == 0
        with fails_with("0A000", "imported snapshot"):
            coins(second)


def test_a_parallel_dump_is_consistent_across_tables(nodes):
    tables = [f"branch{number}" for number in range(4)]
    for table, node in zip(tables, nodes, strict=True):
        node.sql(f"CREATE TABLE {table} ({KEYED}, coins int) USING tippy")
        node.sql(f"INSERT INTO {table} (coins) VALUES (100)")
    stop = threading.Event()

    def move(name):
        rng = random.Random(name)
        with nodes[name].connect() as session:
            while not stop.is_set():
                one, two = sorted(rng.sample(tables, 2))
                session.sql(f"UPDATE {one} SET coins = coins + 7; UPDATE {two} SET coins = coins - 7")

    writers = [in_background(move, name) for name in ("sg2", "va1")]
    try:
        for number in range(3):
            target = workspace().new_directory(f"dump{number}")
            nodes["sg1"].run("pg_dump", "-Fd", "-Z0", "--jobs=4", "-t", "branch*", "-f", target)
            amounts = [int(n) for file in target.glob("[0-9]*.dat") for n in re.findall(r"\t(.*)", file.read_text())]
            assert (len(amounts), sum(amounts)) == (4, 400)
    finally:
        stop.set()
        for writer in writers:
            writer.result()


@pytest.mark.parametrize("home", ["sg1", "va1"])
def test_serializable_on_one_primary_is_postgresqls(nodes, wallets, home):
    """The read-only anomaly: only the reader's own reads make the order of the two writers impossible."""
    checking, savings = wallets[home], nodes[home].value("INSERT INTO wallets (coins) VALUES (0) RETURNING id")
    both = "SELECT sum(coins) FROM wallets WHERE id = ANY (%s)"
    options = "-c default_transaction_isolation=serializable"
    with nodes["sg1"].connect(options=options) as withdrawal, nodes["sg1"].connect(options=options) as other:
        for reader, expected in ((False, "COMMIT"), (True, "40001")):
            withdrawal.sql("BEGIN")
            withdrawal.sql(both, [[checking, savings]])
            other.sql(ADD, [20, savings])
            if reader:
                other.sql(both, [[checking, savings]])
            results = [outcome(withdrawal, ADD, [-11, checking]), outcome(withdrawal, "COMMIT")]
            assert ("40001" if "40001" in results else results[1][0]) == expected


def test_serializable_keeps_to_one_node(nodes, wallets):
    near, far, farther = (ADD % (1, f"'{wallets[name]}'") for name in ("sg1", "va1", "va2"))
    nodes["sg1"].sql("CREATE TABLE plain (n int) USING heap")
    for query in (
        "TABLE wallets",
        f"{near}; {far}",
        f"{far}; {farther}",
        f"{far}; SELECT FROM wallets WHERE id = '{wallets['sg1']}'",
        f"{far}; INSERT INTO wallets (coins) VALUES (1)",
        f"{far}; TABLE plain",
        f"TABLE plain; {far}",
    ):
        with fails_with("0A000", "SERIALIZABLE"):
            nodes["sg1"].sql(query, options="-c default_transaction_isolation=serializable")
    assert coins(nodes["sg1"]) == [100] * 4


def test_a_foreign_key_looks_past_the_snapshot(nodes, wallets):
    nodes["sg1"].sql(f"CREATE TABLE cards ({KEYED}, wallet uuid REFERENCES wallets) USING tippy")
    with nodes["sg1"].connect() as session:
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert session.sql("TABLE cards") == []
        nodes["va1"].sql("INSERT INTO cards (wallet) VALUES (%s)", [wallets["sg1"]])
        with fails_with("23503"):
            session.sql("DELETE FROM wallets WHERE id = %s", [wallets["sg1"]])
    nodes["sg1"].sql("DROP TABLE cards")
