"""ON CONFLICT finds its rival on any node."""

import random

import pytest

from route.helpers import in_background, outcome, primary_of, wait_for_lock_waiters

COUNTERS = "CREATE TABLE t (id tippy.key UNIQUE, name text UNIQUE, n int)"
ADD = "ON CONFLICT (name) DO UPDATE SET n = t.n + excluded.n"


def test_upserts_agree_with_heap(twins):
    twins.define(COUNTERS)
    keys = {name: twins.key(name) for name in twins.sessions}
    for name, key in keys.items():
        twins.succeed(name, f"INSERT INTO t VALUES ({key}, '{name}', 0)")
    for home in ("NULL", "sg1", "va1", "va2"):

        def row(name, home=home):
            return f"({home if home == 'NULL' else twins.key(home)}, '{name}', 1)"

        twins.succeed(
            "sg1",
            f"INSERT INTO t VALUES {row('va1')} {ADD} RETURNING *",
            f"INSERT INTO t VALUES {row('sg1')} {ADD} RETURNING *",
            f"INSERT INTO t VALUES {row('va1')} {ADD} WHERE t.n < 0 RETURNING *",
            f"INSERT INTO t VALUES {row('va1')} ON CONFLICT DO NOTHING RETURNING *",
            f"INSERT INTO t VALUES {row(home + '1')} {ADD} RETURNING *, xmax = 0",
            f"INSERT INTO t VALUES {row('va1')}, {row(home + '2')}, {row('sg1')}, {row('sg2')} {ADD}"
            " RETURNING *, xmax = 0",
            f"INSERT INTO t VALUES {row(home + '3')}, {row(home + '3', 'sg2')}, {row('va2')} ON CONFLICT DO NOTHING",
            f"WITH w AS (INSERT INTO t VALUES {row('va2')}, {row(home + '4')} {ADD}) SELECT 1",
            f"INSERT INTO t VALUES {row('va1')} ON CONFLICT (name) DO UPDATE SET id = excluded.id",
            "TABLE t",
        )
        for name in ("va1", "new"):
            assert twins.same("sg1", f"INSERT INTO t VALUES {row(name)}, {row(name, 'sg2')} {ADD}") == "21000"
            assert twins.same("sg1", f"INSERT INTO t VALUES {row(name, 'sg2')}, {row(name)} {ADD}") == "21000"

    # Only arbiters are forgiven, and a row that is not inserted breaks no other constraint.
    assert twins.same("sg1", f"INSERT INTO t VALUES ({twins.key('sg1')}, 'va2') ON CONFLICT (id) DO NOTHING") == "23505"
    assert twins.same("sg1", f"INSERT INTO t VALUES ({keys['va2']}, 'other', 1) {ADD}") == "23505"
    twins.succeed("sg1", f"INSERT INTO t VALUES ({keys['sg1']}, 'va2', 1) {ADD}", "TABLE t")
    for name, key in keys.items():
        rows = f"({twins.key('va2')}, 'twice {name}'), ({key}, 'twice {name}')"
        twins.succeed("sg1", f"INSERT INTO t VALUES {rows} ON CONFLICT (name) DO NOTHING")


def test_arbiters_of_every_kind(twins):
    twins.define(
        "CREATE TABLE t (k int, name text, span int4range, EXCLUDE USING gist (span WITH &&))",
        "CREATE UNIQUE INDEX ON t (lower(name)) WHERE k > 0",
        "CREATE TABLE parts (n int, k int PRIMARY KEY) PARTITION BY RANGE (k)",
        "CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high (k int NOT NULL, n int)",
        "ALTER TABLE parts ATTACH PARTITION high DEFAULT",
    )
    twins.succeed("va1", "INSERT INTO t VALUES (1, 'Ann', '[1,5)')", "INSERT INTO parts VALUES (0, 1), (0, 11)")
    twins.succeed(
        "sg1",
        "INSERT INTO t VALUES (1, 'b', '[4,6)') ON CONFLICT DO NOTHING",
        "INSERT INTO t VALUES (1, 'b', '[4,6)'), (1, 'ANN', NULL), (0, 'ann', '[5,6)') ON CONFLICT DO NOTHING",
        "INSERT INTO t VALUES (2, 'aNN') ON CONFLICT (lower(name)) WHERE k > 0 DO UPDATE SET k = excluded.k",
        "TABLE t",
        "INSERT INTO parts SELECT 1, g FROM generate_series(0, 20) g ON CONFLICT (k) DO UPDATE SET n = parts.n + 5",
        "TABLE parts",
    )


@pytest.mark.parametrize(("ending", "total"), [("COMMIT", 11), ("ROLLBACK", 1)])
def test_an_upsert_waits_for_a_pending_rival(twins, ending, total):
    twins.define(COUNTERS)
    twins["va1"].sql("BEGIN; INSERT INTO t VALUES (NULL, 'a', 10)")
    upsert = in_background(twins["sg1"].value, f"INSERT INTO t VALUES (NULL, 'a', 1) {ADD} RETURNING n")
    wait_for_lock_waiters(twins.cluster["va1"])
    twins["va1"].sql(ending)
    assert upsert.result() == total


@pytest.mark.parametrize("action", ["ON CONFLICT DO NOTHING", ADD])
def test_repeatable_read_cannot_use_a_rival_that_it_does_not_see(twins, action):
    twins.define(COUNTERS)
    twins["va1"].sql("INSERT INTO t VALUES (NULL, 'old', 1), (NULL, 'changed', 1)")
    for first in ("TABLE t", "SELECT 1"):
        twins["sg1"].sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {first}")
        twins["va1"].sql("UPDATE t SET n = n + 1 WHERE name = 'changed'")
        twins["sg1"].sql(f"INSERT INTO t VALUES (NULL, 'old', 1) {action}")
        assert outcome(twins["sg1"], f"INSERT INTO t VALUES (NULL, 'changed', 1) {action}") == "40001"
        twins["sg1"].sql("ROLLBACK")


def test_upserts_into_another_region(twins):
    twins.define("CREATE TABLE t (id serial PRIMARY KEY, name text UNIQUE, n int)")
    twins.succeed("sg2", "INSERT INTO t (name, n) VALUES ('a', 1)")
    twins["sg1"].sql("SET tippy.write_region = virginia")
    twins.succeed("sg1", f"INSERT INTO t (name, n) VALUES ('a', 1), ('b', 1), ('c', 1) {ADD} RETURNING name, n")
    twins.succeed("sg1", f"INSERT INTO t (name, n) VALUES ('b', 1) {ADD} RETURNING name, n")
    assert primary_of(twins.cluster, f"{twins.schema}.t", "%,b,%") in (["va1"], ["va2"])


def test_a_key_that_is_taken_after_the_batch_was_looked_up(twins):
    twins.define(COUNTERS)
    twins["sg1"].sql("SELECT pg_advisory_lock(1)")
    query = f"INSERT INTO t VALUES (NULL, 'a', 1), (NULL, 'b', 1) {ADD} RETURNING pg_advisory_lock_shared(1)"
    upsert = in_background(twins.connect("sg1").sql, query)
    wait_for_lock_waiters(twins.cluster["sg1"])
    twins["va1"].sql("INSERT INTO t VALUES (NULL, 'b', 10)")
    twins["sg1"].sql("SELECT pg_advisory_unlock(1)")
    upsert.result()
    assert twins["sg2"].sql("SELECT name, n FROM t ORDER BY name") == [("a", 1), ("b", 11)]


def test_racing_upserts_lose_nothing(twins):
    twins.define(COUNTERS)
    rounds = 40
    racers = [name for name in twins.sessions for _ in range(2)]
    rng = random.Random(1)
    homes = [[rng.choice(["NULL", "NULL", twins.key(rng.choice(racers))]) for _ in range(rounds)] for _ in racers]

    def race(session, ids):
        for number, key in enumerate(ids):
            session.sql(f"INSERT INTO t VALUES ({key}, 'k{number}', 1) {ADD}")

    for racer in [in_background(race, twins.connect(name), ids) for name, ids in zip(racers, homes, strict=True)]:
        racer.result()
    assert twins["sg1"].column("SELECT n FROM t") == [len(racers)] * rounds


def test_round_trips(twins):
    twins.define(COUNTERS)
    many = "INSERT INTO t SELECT NULL, g, 1 FROM generate_series({}, {}) g"
    assert twins.trips("sg1", f"INSERT INTO t VALUES (NULL, 'a', 1) {ADD}") == 1
    assert twins.trips("sg1", f"INSERT INTO t VALUES (NULL, 'a', 1) {ADD}") == 0
    assert twins.trips("va1", f"{many.format(1, 900)} {ADD}") == 1
    assert twins.trips("sg1", f"{many.format(1, 900)} ON CONFLICT DO NOTHING") == 1

    # These write on va1, and commit in two phases.
    assert twins.trips("sg1", f"{many.format(501, 1400)} {ADD}") == 3 + 2
    assert twins.trips("sg1", f"INSERT INTO t VALUES (NULL, '1', 1) {ADD}") == 2 + 2
    assert twins["sg2"].value("SELECT sum(n) FROM t") == 1803
