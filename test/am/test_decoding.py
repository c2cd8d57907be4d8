"""Logical decoding delivers for a tippy table what it delivers for a heap table."""

import re

import pytest

from am.helpers import NOISE, assert_same_lines, start, wait_until_blocked
from harness import wait_until

TABLES = """
CREATE TABLE keyed (id int PRIMARY KEY, hits int DEFAULT 0, body text);
CREATE TABLE keyless (id int, body text);
CREATE TABLE whole (id int, body text);
ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE by_index (id int, name text NOT NULL UNIQUE);
ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_name_key;
CREATE TABLE plain_heap (id int PRIMARY KEY) USING heap;
CREATE TABLE no_columns () USING heap;
ALTER TABLE no_columns REPLICA IDENTITY FULL;
CREATE UNLOGGED TABLE silent (id int);
"""

CHANGES = """
BEGIN;
INSERT INTO keyed (id, body) VALUES (1, 'short'), (2, noise(2, 5000)), (3, NULL), (4, repeat('la', 90000));
COPY keyed (id, body) FROM STDIN;
5\tcopied
6\t{long}
7\t\\N
8\t{long}
\\.
INSERT INTO keyed (id, body) SELECT n, noise(n, n % 4 * 40) FROM generate_series(100, 700) n;
UPDATE keyed SET hits = hits + 1 WHERE id < 10;
UPDATE keyed SET id = -id WHERE id IN (1, 2);
UPDATE keyed SET body = noise(9, 3000) WHERE id = 3;
SAVEPOINT regretted;
INSERT INTO keyed (id, body) VALUES (9, repeat(noise(9, 200), 15));
DELETE FROM keyed WHERE id < 0;
ROLLBACK TO regretted;
INSERT INTO keyed (id, body) VALUES (5, noise(5, 200)), (10, noise(10, 200)) ON CONFLICT (id) DO UPDATE SET hits = 50;
INSERT INTO keyed (id) VALUES (5), (11) ON CONFLICT DO NOTHING;
DELETE FROM keyed WHERE id IN (4, 6);
COMMIT;

INSERT INTO keyless VALUES (1, 'a'), (2, noise(1, 200));
UPDATE keyless SET id = id + 1;
DELETE FROM keyless;
INSERT INTO whole VALUES (1, 'a'), (2, noise(1, 6000));
ALTER TABLE whole ADD COLUMN late int DEFAULT 7;
UPDATE whole SET id = id + 1;
DELETE FROM whole;
INSERT INTO by_index VALUES (1, 'a'), (2, noise(1, 70));
UPDATE by_index SET id = id + 1;
UPDATE by_index SET name = 'b' WHERE name = 'a';
DELETE FROM by_index;
INSERT INTO plain_heap VALUES (1);
UPDATE plain_heap SET id = 2;
DELETE FROM plain_heap;
INSERT INTO no_columns DEFAULT VALUES;
DELETE FROM no_columns;
INSERT INTO silent VALUES (1);

BEGIN;
INSERT INTO keyed (id) VALUES (12);
ROLLBACK;
VACUUM FULL keyed;
ALTER TABLE keyed ALTER hits TYPE bigint;
UPDATE keyed SET hits = 99 WHERE id = 3;
TRUNCATE keyed;
INSERT INTO keyed (id) VALUES (13);
""".replace("{long}", "".join(f"{n * 2654435761 % 2**32:x}" for n in range(1000)))


def create_slot(db, plugin="test_decoding"):
    if db.column("SELECT name FROM pg_settings WHERE name = 'output_plugin_libraries'"):
        db.sql(f"ALTER DATABASE {db.dbname} SET output_plugin_libraries = '{plugin}'")
    db.sql("SELECT pg_create_logical_replication_slot(%s, %s)", [db.dbname, plugin])


def changes(db, *options, memory="64MB"):
    with db.connect(options=f"-c logical_decoding_work_mem={memory}") as session:
        query = "SELECT data FROM pg_logical_slot_peek_changes(%s, NULL, NULL, VARIADIC %s::text[])"
        return session.column(query, [db.dbname, list(options)])


def readable(db, *options, memory="64MB"):
    return changes(db, "include-xids", "0", "skip-empty-xacts", "1", *options, memory=memory)


def test_test_decoding_prints_what_it_prints_for_heap(tippy_db, heap_db):
    for db in tippy_db, heap_db:
        db.sql(TABLES)
        create_slot(db)
        db.psql(CHANGES)
    expected = readable(heap_db)
    assert len(expected) > 650
    assert_same_lines(expected, readable(tippy_db))

    assert_same_lines(expected, readable(tippy_db, memory="64kB"))
    assert tippy_db.value("SELECT spill_count FROM pg_stat_replication_slots WHERE slot_name = current_database()") > 0


def test_changes_under_an_origin_can_be_filtered(tippy_db):
    tippy_db.sql("CREATE TABLE t (id int PRIMARY KEY, body text)")
    create_slot(tippy_db)
    with tippy_db.connect() as session:
        session.sql("SELECT pg_replication_origin_create(current_database())")
        session.sql("BEGIN")
        session.sql("SELECT pg_replication_origin_session_setup(current_database())")
        session.sql("INSERT INTO t VALUES (1, noise(1, 200)); UPDATE t SET id = 2; DELETE FROM t")
        session.sql("SELECT pg_replication_origin_session_reset()")
        session.sql("INSERT INTO t VALUES (3, 'local'); COMMIT")
        session.sql("SELECT pg_replication_origin_drop(current_database())")
    assert len(readable(tippy_db)) == 6
    assert readable(tippy_db, "only-local", "1")[1:-1] == ["table public.t: INSERT: id[integer]:3 body[text]:'local'"]


@pytest.mark.parametrize("memory", ["64MB", "64kB"])
@pytest.mark.parametrize("identity", ["DEFAULT", "FULL", "NOTHING"])
def test_identities_are_decoded(tippy_db, probe, identity, memory):
    tippy_db.sql("CREATE TABLE t (id int PRIMARY KEY, home tippy.key, body text)")
    tippy_db.sql(f"ALTER TABLE t REPLICA IDENTITY {identity}")
    create_slot(tippy_db, probe["library"])
    with tippy_db.connect() as session, session.transaction():

        def versions():
            rows = session.sql("SELECT key || '/' || serial, clock FROM t JOIN tippy.stubs('t') s ON s.ctid = t.ctid")
            assert len(rows) == 1
            return rows[0]

        session.sql("INSERT INTO t VALUES (1, NULL, noise(1, 6000)) ON CONFLICT DO NOTHING")
        first, inserted = versions()
        session.sql("UPDATE t SET id = 2")
        _, updated = versions()
        session.sql("UPDATE t SET home = tippy.next_key(), body = noise(2, 6000)")
        second, moved = versions()
        session.sql("DELETE FROM t")

    assert first != second
    assert changes(tippy_db, memory=memory) == [
        f"{inserted} -> {first}",
        f"{updated} {first} -> {first}",
        f"{moved} {first} -> {second}",
        f"{moved} {second} ->",
    ]


def test_a_speculative_insert_that_loses_is_not_decoded(tippy_db, cleanup):
    """The loser passes its check for conflicts, and then waits inside the index expression."""
    tippy_db.sql("""
        CREATE FUNCTION gate(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$
        BEGIN
            IF current_setting('application_name') = 'loser' THEN PERFORM pg_advisory_xact_lock(1); END IF;
            RETURN $1;
        END $$;
        CREATE TABLE t (id int, body text);
        CREATE INDEX ON t (gate(id));
        CREATE UNIQUE INDEX ON t (id);
    """)
    create_slot(tippy_db)
    winner = cleanup.enter_context(tippy_db.connect())
    loser = cleanup.enter_context(tippy_db.connect(application_name="loser"))
    winner.sql("SELECT pg_advisory_lock(1)")
    upsert = start(loser, "INSERT INTO t VALUES (1, noise(1, 200)) ON CONFLICT (id) DO UPDATE SET body = 'second'")
    wait_until_blocked(tippy_db, loser)
    winner.sql("INSERT INTO t VALUES (1, 'first')")
    winner.sql("SELECT pg_advisory_unlock(1)")
    upsert.result()

    assert [re.sub(r".*: (\w+): .*'(.*)'", r"\1 \2", line) for line in readable(tippy_db) if "table" in line] == [
        "INSERT first",
        "UPDATE second",
    ]


@pytest.mark.parametrize("streaming", ["off", "on"])
def test_a_subscriber_follows_a_publication(tippy_db, make_server, streaming):
    schema = """
        CREATE TABLE keyed (id int PRIMARY KEY, hits int, body text) USING tippy;
        CREATE TABLE whole (id int, body text) USING tippy;
        ALTER TABLE whole REPLICA IDENTITY FULL;
    """
    subscriber = make_server()
    subscriber.sql(schema + NOISE)
    tippy_db.sql(schema)
    tippy_db.sql("INSERT INTO keyed SELECT n, 0, noise(n, n) FROM generate_series(1, 100) n")
    tippy_db.sql("CREATE PUBLICATION everything FOR TABLE keyed WHERE (id <> 50), whole")
    tippy_db.sql(f"ALTER DATABASE {tippy_db.dbname} SET logical_decoding_work_mem = '64kB'")
    subscriber.sql(
        f"CREATE SUBSCRIPTION follower CONNECTION '{tippy_db.conninfo}' PUBLICATION everything"
        f" WITH (streaming = {streaming})"
    )
    wait_until(lambda: subscriber.column("SELECT srsubstate FROM pg_subscription_rel") == ["r", "r"], "the first copy")

    tippy_db.sql("""
        INSERT INTO keyed SELECT n, 0, noise(n, n) FROM generate_series(101, 300) n;
        UPDATE keyed SET hits = id;
        UPDATE keyed SET id = -id WHERE id % 7 = 0;
        DELETE FROM keyed WHERE id % 5 = 1;
        INSERT INTO whole SELECT n % 3, noise(n % 3, 100) FROM generate_series(1, 9) n;
        UPDATE whole SET id = 8 WHERE id = 1;
        DELETE FROM whole WHERE id = 2;
    """)
    digest = """
        SELECT (SELECT md5(string_agg(k::text, '' ORDER BY id)) FROM keyed k WHERE id <> 50),
               (SELECT md5(string_agg(w::text, '' ORDER BY id)) FROM whole w)
    """
    wait_until(lambda: subscriber.sql(digest) == tippy_db.sql(digest), "the subscriber to catch up")
    assert subscriber.value("SELECT count(*) FROM keyed WHERE id = 50") == 0
    subscriber.sql("DROP SUBSCRIPTION follower")
