"""Unique and exclusion constraints, deferrable or not, hold across nodes."""

import pytest

from route.helpers import in_background, outcome, wait_for_lock_waiters

# What a constraint says, the error, a value, and another that conflicts with it.
KINDS = {
    "unique": ("UNIQUE (span)", "23505", "[1,5)", "[1,5)"),
    "exclusion": ("EXCLUDE USING gist (span WITH &&)", "23P01", "[1,5)", "[4,9)"),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def test_a_rival_on_any_node_is_found(twins, kind):
    constraint, error, first, second = kind
    twins.define(f"CREATE TABLE t (id tippy.key, span int4range, n int, {constraint})")
    twins.succeed("va2", f"INSERT INTO t VALUES (NULL, '{first}', 1), (NULL, NULL, 2)")
    twins.succeed("sg2", "INSERT INTO t VALUES (NULL, '[20,21)', 3), (NULL, NULL, 4)")
    for name in twins.sessions:
        assert twins.same(name, f"INSERT INTO t VALUES (NULL, '{second}')") == error
        assert twins.same(name, f"INSERT INTO t VALUES ({twins.key('va1')}, '{second}')") == error
        assert twins.same(name, f"UPDATE t SET span = '{second}' WHERE n = 3") == error
        twins.succeed(name, f"UPDATE t SET id = {twins.key(name)}", "UPDATE t SET n = n", "TABLE t")
    twins.succeed(
        "sg1", f"WITH gone AS (DELETE FROM t WHERE n = 1 RETURNING n) INSERT INTO t SELECT NULL, '{second}' FROM gone"
    )


@pytest.mark.parametrize("deferral", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_of_two_racing_writers_one_wins(twins, kind, deferral):
    constraint, error, first, second = kind
    twins.define(f"CREATE TABLE t (span int4range, {constraint} {deferral})")

    # Each has stored its row before either asks the other.
    def race(name, span):
        pause = "pg_advisory_lock_shared(1) IS NULL"
        query = f"WITH new AS (INSERT INTO t VALUES ('{span}') RETURNING 1) SELECT {pause} FROM new"
        return in_background(outcome, twins.connect(name), query)

    for name in ("sg1", "va1"):
        twins[name].sql("SELECT pg_advisory_lock(1)")
    racers = [race("sg1", first), race("va1", second)]
    for name in ("sg1", "va1"):
        wait_for_lock_waiters(twins.cluster[name])
    for name in ("sg1", "va1"):
        twins[name].sql("SELECT pg_advisory_unlock(1)")
    assert sorted(str(racer.result()) for racer in racers) == ["('SELECT 1', [(False,)])", error]
    assert twins["sg2"].value("SELECT count(*) FROM t") == 1


def test_a_deferrable_constraint_is_checked_when_it_is_due(twins, kind):
    constraint, error, first, second = kind
    twins.define(f"CREATE TABLE t (id tippy.key, span int4range, n int, CONSTRAINT c {constraint} DEFERRABLE)")
    twins.succeed("va1", f"INSERT INTO t VALUES (NULL, '{first}', 1)")
    twins.succeed("va2", "INSERT INTO t VALUES (NULL, '[10,11)', 2)")
    swap = "UPDATE t SET span = (SELECT span FROM t AS other WHERE other.n <> t.n)"
    twins.succeed("sg1", swap, "TABLE t", swap)

    for home in ("NULL", twins.key("va1"), twins.key("va2")):
        clash = f"INSERT INTO t VALUES ({home}, '{second}', 3)"
        defer = ["BEGIN", "SET CONSTRAINTS c DEFERRED", clash]
        assert twins.same("sg1", clash) == error
        twins.succeed("sg1", *defer)
        assert twins.same("sg1", "COMMIT") == error
        twins.succeed("sg1", *defer, "UPDATE t SET n = 4 WHERE n = 3")
        assert twins.same("sg1", "SET CONSTRAINTS ALL IMMEDIATE") == error
        twins.succeed("sg1", "ROLLBACK", *defer, "DELETE FROM t WHERE n = 3", "COMMIT")
        twins.succeed("sg1", *defer, "DELETE FROM t WHERE n = 1", "SET CONSTRAINTS c IMMEDIATE", "ROLLBACK")

        # A savepoint takes back a check, and SET CONSTRAINTS.
        twins.succeed("sg1", *defer, "SAVEPOINT s", "DELETE FROM t WHERE n = 1", "SET CONSTRAINTS c IMMEDIATE")
        twins.succeed("sg1", "ROLLBACK TO s")
        assert twins.same("sg1", "COMMIT") == error
        twins.succeed("sg1", "BEGIN", "SAVEPOINT s", "SET CONSTRAINTS ALL DEFERRED", clash, "ROLLBACK TO s")
        assert twins.same("sg1", clash) == error
        twins.succeed("sg1", "ROLLBACK", "TABLE t")


def test_a_row_that_is_gone_conflicts_with_nothing(twins):
    twins.define("CREATE TABLE t (span int4range, n int, EXCLUDE USING gist (span WITH -|-) INITIALLY DEFERRED)")
    twins.succeed("va1", "INSERT INTO t VALUES ('[1,2)', 1), ('[3,4)', 1)")
    assert twins.same("sg1", "INSERT INTO t VALUES ('[2,3)', 2)") == "23P01"
    twins.succeed("sg1", "BEGIN", "INSERT INTO t VALUES ('[2,3)', 2)", "DELETE FROM t WHERE n = 2", "COMMIT")


@pytest.mark.parametrize("deferral", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_a_new_constraint_compares_the_rows_of_all_nodes(twins, kind, deferral):
    constraint, error, first, second = kind
    twins.define("CREATE TABLE t (span int4range, n int)")
    twins.succeed("va1", f"INSERT INTO t VALUES ('{first}', 1), (NULL, 1)")
    twins.succeed("va2", f"INSERT INTO t VALUES ('{second}', 2), (NULL, 1)")
    for name in ("sg1", "va2"):
        assert twins.same(name, f"ALTER TABLE t ADD {constraint} {deferral}") == error
    twins.succeed("sg1", "DELETE FROM t WHERE n = 2", f"ALTER TABLE t ADD {constraint} {deferral}")
    assert twins.same("sg2", f"INSERT INTO t VALUES ('{second}')") == error


def test_a_statement_asks_each_node_once(twins, kind):
    twins.define(f"CREATE TABLE t (span int4range, {kind[0]})")
    assert twins.trips("sg1", "INSERT INTO t VALUES ('[0,1)')") == 1
    assert twins.trips("sg1", "INSERT INTO t SELECT int4range(g, g + 1) FROM generate_series(1, 3000) g") == 1


@pytest.mark.parametrize("release", ["UPDATE t SET span = NULL", "DELETE FROM t"])
def test_a_trigger_may_pass_a_key_from_row_to_row(twins, kind, release):
    constraint, error, first, second = kind
    twins.define(f"CREATE TABLE t (id tippy.key, span int4range, {constraint})")
    spans = {"sg1": first, "va1": second, "va2": first, "sg2": second}
    insert = "INSERT INTO t VALUES " + ", ".join(f"({twins.key(name)}, '{span}')" for name, span in spans.items())
    assert twins.same("sg1", insert) == error
    twins.define(
        f"CREATE FUNCTION release() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {release}; RETURN NEW; END'",
        "CREATE TRIGGER release BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION release()",
    )
    twins.succeed("sg1", insert, "TABLE t")
