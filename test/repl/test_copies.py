"""Copies equal their primaries."""

import random

import psycopg
import pytest

from harness import wait_until, workspace
from repl.helpers import Background, assert_copies_match, builds, counts, stream, worker_pid

NOISE = "(SELECT string_agg(md5(g::text || %s), '') FROM generate_series(1, %s) g)"


def random_statement(rng, session, origin):
    table = rng.choice(["keyed", "keyless"])
    mine = f"origin = '{origin}' AND n %% 7 = {rng.randrange(7)}"
    choice = rng.random()
    if choice < 0.4:
        session.sql(
            f"INSERT INTO {table} (origin, n, note) SELECT %s, g, 'same' FROM generate_series(%s::int, %s::int) g",
            [origin, start := rng.randrange(20), start + rng.randrange(15)],
        )
    elif choice < 0.5:
        session.sql(
            f"INSERT INTO {table} (origin, n, body) VALUES (%s, %s, {NOISE})",
            [origin, rng.randrange(20), str(rng.random()), rng.choice([100, 3000, 12000])],
        )
    elif choice < 0.8:
        session.sql(f"UPDATE {table} SET n = n + %s, note = left(note || 'x', 20) WHERE {mine}", [rng.randrange(3)])
    elif choice < 0.87:
        session.sql(f"UPDATE {table} SET body = %s WHERE {mine}", [rng.choice([None, "", "abc" * 5000])])
    else:
        session.sql(f"DELETE FROM {table} WHERE {mine} AND %s", [True])


@pytest.mark.parametrize("seed", [1, 2])
def test_random_work(trio, seed):
    rng = random.Random(seed)
    columns = "origin text, n int, note text, body text"
    trio["sg1"].sql(f"""
        CREATE TABLE keyed (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), {columns}) USING tippy;
        CREATE TABLE keyless ({columns}) USING tippy;
        CREATE INDEX ON keyed (n); CREATE INDEX ON keyless (lower(note)) WHERE n > 5""")
    before = builds(trio)

    sessions = {node.name: node.connect() for node in trio}
    for _ in range(120):
        origin = rng.choice(sorted(sessions))
        session = sessions[origin]
        with session.transaction(force_rollback=rng.random() < 0.1):
            for _ in range(rng.randrange(1, 5)):
                with session.transaction(force_rollback=rng.random() < 0.2):
                    random_statement(rng, session, origin)
    for session in sessions.values():
        session.close()

    assert assert_copies_match(trio, "keyed", "keyless") > 200
    assert builds(trio) == before
    trio["sg1"].sql("DROP TABLE keyed, keyless")


def test_copies_are_indexed(trio):
    source, target = trio["sg1"], trio["va1"]
    source.sql("CREATE TABLE indexed (n int) USING tippy; CREATE UNIQUE INDEX big ON indexed ((n * 2)) WHERE n > 10")
    source.sql("INSERT INTO indexed SELECT generate_series(1, 30); UPDATE indexed SET n = 31 WHERE n = 1")
    trio.wait_for_replication()
    with target.connect() as session, session.transaction(force_rollback=True):
        session.sql("CREATE EXTENSION pageinspect")
        assert session.value("SELECT count(*) FROM bt_page_items('big', 1)") == 21


def test_column_types(trio):
    trio["sg1"].sql("""
        CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TYPE pair AS (m mood, at timestamptz, f float8);
        CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE "odd ""table"" é" (
            gone int, b bool, s smallint, i bigint, f float8, d numeric, t text, c char(5), y bytea, ts timestamptz,
            iv interval, u uuid, j jsonb, a int[], p point, r tstzrange, net inet, v tsvector, bits varbit, nm name,
            m mood, ms mood[], pr pair, pos positive, twice bigint GENERATED ALWAYS AS (i * 2) STORED
        ) USING tippy;
        ALTER TABLE "odd ""table"" é" DROP gone""")
    before = builds(trio)
    trio["va1"].sql("""
        SET DateStyle = 'German, DMY'; SET TimeZone = 'Asia/Kathmandu'; SET extra_float_digits = -5;
        INSERT INTO "odd ""table"" é" VALUES (
            true, -1, 4e18, 0.1::float8 / 3, 'NaN', E'é''\\n', 'ab', '\\x00ff', '01.02.2003 04:05', '1 mon -2 days',
            gen_random_uuid(), '{"a": [1, null]}', '[2:3]={1,NULL}', '(1,2)', '[01.02.2003,)', '::1', 'a:1 b', '101',
            'n', 'glad', '{sad,NULL}', ('sad', '01.02.2003', 0.1::float8 / 3), 7);
        INSERT INTO "odd ""table"" é" DEFAULT VALUES""")
    assert assert_copies_match(trio, '"odd ""table"" é"') == 2
    assert builds(trio) == before


def private_memory(node, pid):
    """A worker's private memory, in MB; glibc keeps what small allocations have freed."""
    [process] = [process for process in node.processes() if process.pid == pid]
    info = process.memory_info()
    return (info.rss - info.shared) / 2**20


@pytest.mark.parametrize("rows", [100_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_large_transaction_and_value(trio, rows):
    source, target = trio["sg1"], trio["sg2"]
    table = f"bulk_{rows}"
    source.sql(f"CREATE TABLE {table} (n int, body text) USING tippy")
    before = builds(trio)
    source.sql(f"INSERT INTO {table} SELECT g, repeat('x', 100) FROM generate_series(1, %s) g", [rows])
    source.sql("SELECT tippy.wait_for_replication('50min')")

    # AddressSanitizer holds on to memory that was freed.
    if not workspace().sanitizer_environment:
        for node, worker in [(source, "tippy sender"), (target, "tippy apply for sg1")]:
            assert private_memory(node, worker_pid(node, worker)) < 16
    assert counts(target, table) == {"sg1": rows}

    source.sql(f"TRUNCATE {table}")
    source.sql(f"INSERT INTO {table} VALUES (1, {NOISE})", ["seed", 300_000])
    source.sql("SELECT tippy.wait_for_replication()")
    sent = stream(source, target).sent_bytes
    source.sql(f"UPDATE {table} SET n = 2")
    assert assert_copies_match(trio, table) == 1
    assert stream(source, target).sent_bytes - sent < 1000
    assert builds(trio) == before
    source.sql(f"DROP TABLE {table}")


def test_only_shared_tables_are_in_the_log(trio):
    source, target = trio["sg1"], trio["sg2"]
    source.sql("CREATE TABLE relayed (n int) USING tippy")
    target.sql("INSERT INTO relayed VALUES (1)")
    trio.wait_for_replication()
    sent = stream(source, target).sent_bytes

    target.sql("INSERT INTO relayed VALUES (2)")
    source.sql("CREATE TEMP TABLE scratch (n int) USING tippy; INSERT INTO scratch VALUES (1)")
    source.sql("SELECT pg_logical_emit_message(true, 'tippy', 'M')")
    assert assert_copies_match(trio, "relayed") == 2
    assert stream(source, target).sent_bytes == sent


def test_rows_from_a_subscription_are_replicated(trio):
    source = trio["sg1"]
    source.sql("CREATE TABLE subscribed (n int) USING tippy")
    with source.connect() as session:
        session.sql("SELECT pg_replication_origin_create('elsewhere')")
        session.sql("SELECT pg_replication_origin_session_setup('elsewhere')")
        session.sql("INSERT INTO subscribed VALUES (1)")
    assert assert_copies_match(trio, "subscribed") == 1


def test_triggers_fire_on_the_primary_only(trio):
    trio["sg1"].sql("""
        CREATE TABLE triggered (n int) USING tippy;
        CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := NEW.n + 1; RETURN NEW; END';
        CREATE TRIGGER bump BEFORE INSERT ON triggered FOR EACH ROW EXECUTE FUNCTION bump();
        ALTER TABLE triggered ENABLE ALWAYS TRIGGER bump""")
    trio["sg1"].sql("INSERT INTO triggered VALUES (1)")
    trio.wait_for_replication()
    assert trio["va1"].column("SELECT contents FROM tippy.held_rows('triggered')") == ["(2)"]


def test_a_lock_on_the_follower_delays_apply_but_no_commit(trio):
    source = trio["sg1"]
    source.sql("CREATE TABLE locked (n int) USING tippy; CREATE TABLE unlocked (n int) USING tippy")
    trio.wait_for_replication()
    before = builds(trio)

    # REINDEX takes its lock on one node only.
    source.sql("CREATE INDEX ON locked (n); CREATE INDEX ON unlocked (n)")
    with trio["sg2"].connect() as near, trio["va1"].connect() as far:
        for session in near, far:
            session.sql("BEGIN; REINDEX TABLE locked")
        source.sql("INSERT INTO unlocked VALUES (1); INSERT INTO locked VALUES (1)")

        lag = stream(source, trio["sg2"])
        assert lag.lag_bytes > 0
        assert lag.lag_time.total_seconds() > 0
        with pytest.raises(psycopg.errors.QueryCanceled, match="did not catch up"):
            source.sql("SELECT tippy.wait_for_replication('50ms')")

        # Apply holds "unlocked" while it waits, which would be a deadlock if it never let go.
        waiter = Background(source, "SELECT tippy.wait_for_replication()")
        for session in near, far:
            session.sql("REINDEX TABLE unlocked; COMMIT")
        waiter.result()

    assert assert_copies_match(trio, "locked", "unlocked") == 2
    assert builds(trio) == before
    wait_until(lambda: stream(source, trio["sg2"]).lag_bytes == 0)


def test_privileges_and_bad_arguments(trio):
    node = trio["sg1"]
    node.sql("CREATE ROLE visitor LOGIN; CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    node.sql("CREATE TABLE private (n int) USING tippy; INSERT INTO private VALUES (1)")

    assert node.sql("SELECT * FROM tippy.held_counts('private')", user="watcher") == [("sg1", 1)]
    for user, query in [
        ("visitor", "SELECT tippy.held_counts('private')"),
        ("watcher", "SELECT tippy.held_rows('private')"),
        ("watcher", "SELECT tippy.receive('H')"),
        ("watcher", "INSERT INTO tippy.log_outbox VALUES (0, '')"),
    ]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            node.sql(query, user=user)

    with pytest.raises(psycopg.errors.WrongObjectType):
        node.sql("SELECT tippy.held_rows('pg_class')")
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        node.sql("SELECT tippy.wait_for_replication('-1s')")
    with pytest.raises(psycopg.Error, match="for tippy's own use|may not be used as an output plugin"):
        node.sql("SELECT pg_create_logical_replication_slot('mine', 'tippy', true)")


def test_a_single_server_has_nothing_to_wait_for(db):
    db.sql("CREATE TABLE t (n int) USING tippy; INSERT INTO t VALUES (1)")
    db.sql("SELECT tippy.wait_for_replication('0')")
    assert db.sql("TABLE tippy.replication") == []
    assert counts(db, "t") == {"node1": 1}
