"""Rows and schema changes keep their order on the followers."""

import pytest

from harness import wait_until
from repl.helpers import WRITER_COLUMNS, Writer, assert_copies_match, builds, other_follower, stream, wait_streaming

WRITE = "INSERT INTO t (n) VALUES (10), (11); UPDATE t SET n = n + 100 WHERE n = 1"

# What one transaction does to t, which has a row on each of three nodes, and how many rows that leaves.
TRANSACTIONS = {
    "create, write": ("DROP TABLE t; CREATE TABLE t (n int) USING tippy; INSERT INTO t VALUES (1)", 1),
    "alter, write": (f"ALTER TABLE t ADD extra int DEFAULT 5; {WRITE}", 5),
    "write, index": (f"{WRITE}; CREATE INDEX ON t (n)", 5),
    "write, add column, write": (
        f"{WRITE}; ALTER TABLE t ADD extra int DEFAULT 5; INSERT INTO t VALUES (7, 'x', 8)",
        6,
    ),
    "write, drop column": (f"{WRITE}; ALTER TABLE t DROP note", 5),
    "write, rewrite": (f"{WRITE}; ALTER TABLE t ALTER n TYPE int USING n * 2", 5),
    "write, truncate, write": (f"{WRITE}; TRUNCATE t; INSERT INTO t VALUES (7)", 1),
    "write, drop, create": (f"{WRITE}; DROP TABLE t; CREATE TABLE t (n int, note text) USING tippy", 0),
    "write between renames": (
        f"{WRITE}; ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (7); ALTER TABLE u RENAME TO t",
        6,
    ),
    "alter rolled back": (f"{WRITE}; SAVEPOINT s; ALTER TABLE t DROP n; INSERT INTO t VALUES ('x'); ROLLBACK TO s", 5),
    "write rolled back": (f"SAVEPOINT s; {WRITE}; ROLLBACK TO s; ALTER TABLE t DROP note", 3),
}


@pytest.mark.parametrize("case", TRANSACTIONS)
def test_writes_and_changes_in_one_transaction(trio, case):
    statements, rows = TRANSACTIONS[case]
    trio["sg1"].sql("DROP TABLE IF EXISTS t; CREATE TABLE t (n int, note text) USING tippy")
    for number, node in enumerate(trio, 1):
        node.sql("INSERT INTO t VALUES (%s, 'old')", [number])
    before = builds(trio)

    trio["sg1"].sql(f"BEGIN; {statements}; COMMIT")
    assert assert_copies_match(trio, "t") == rows
    assert builds(trio) == before


@pytest.mark.parametrize(
    "statements",
    [
        "UPDATE typed SET n = 2; ALTER TYPE spot DROP ATTRIBUTE a, ADD ATTRIBUTE z int",
        "ALTER TYPE spot ADD ATTRIBUTE z int; UPDATE typed SET n = 2",
        "UPDATE typed SET n = 2; ALTER TYPE side RENAME VALUE 'l' TO 'x'; ALTER TYPE side RENAME VALUE 'r' TO 'l'",
        "CREATE TYPE fresh AS (a int); ALTER TABLE typed ADD f fresh; UPDATE typed SET f = ROW(1)",
    ],
)
def test_writes_and_changes_of_their_types_in_one_transaction(trio, statements):
    trio["sg1"].sql("DROP TABLE IF EXISTS typed; DROP TYPE IF EXISTS spot, side, fresh")
    trio["sg1"].sql("CREATE TYPE side AS ENUM ('l', 'r'); CREATE TYPE spot AS (a int, b int, s side[])")
    trio["sg1"].sql("CREATE TABLE typed (n int, at spot) USING tippy")
    for node in trio:
        node.sql("INSERT INTO typed VALUES (1, (1, 2, '{l,r}'))")
    before = builds(trio)

    trio["sg1"].sql(f"BEGIN; {statements}; COMMIT")
    assert assert_copies_match(trio, "typed") == 3
    assert builds(trio) == before


def test_a_resent_table_spans_many_frames(trio):
    trio["sg1"].sql("CREATE TABLE wide (n int, body text) USING tippy")
    trio["va1"].sql("INSERT INTO wide SELECT g, repeat(md5(g::text), 100 * g) FROM generate_series(1, 40) g")
    before = builds(trio)
    trio["sg1"].sql("BEGIN; UPDATE wide SET n = -n WHERE n < 5; ALTER TABLE wide RENAME n TO m; COMMIT")
    assert assert_copies_match(trio, "wide") == 40
    assert builds(trio) == before


def test_schema_changes_under_writes(trio):
    trio["sg1"].sql(f"CREATE TABLE busy {WRITER_COLUMNS}")
    before = builds(trio)
    with Writer(trio["sg1"], "busy") as near, Writer(trio["va1"], "busy") as far:
        for change in ["ALTER TABLE busy ADD extra int", "CREATE INDEX ON busy (n)", "TRUNCATE busy"] + [
            "ALTER TABLE busy ALTER hits TYPE bigint USING hits + 1",
            "ALTER TABLE busy DROP extra",
        ]:
            trio["sg2"].sql(change)
            near.wait_for_more()
            far.wait_for_more()
    assert assert_copies_match(trio, "busy") > 0
    assert builds(trio) == before


def test_a_copy_that_is_being_built_neither_blocks_a_change_nor_is_broken_by_it(trio):
    source = trio["sg1"]
    source.sql("CREATE TABLE held (n int PRIMARY KEY) USING tippy; CREATE TABLE changed (n int) USING tippy")
    source.sql("INSERT INTO changed VALUES (1), (2)")
    target = other_follower(trio, source)
    before = stream(source, target).builds

    # The lock keeps the snapshots from being applied.
    target.sql("BEGIN; REINDEX TABLE held; PREPARE TRANSACTION 'holder'")
    target.stop()
    for path in target.directory.glob("tippy_log/*/from_*/control"):
        path.unlink()
    target.start()
    wait_until(lambda: stream(source, target).builds > before and stream(source, target).received, "the snapshot")

    source.sql("ALTER TABLE changed ALTER n TYPE int USING n * 10")
    assert stream(source, target).state == "building"
    target.sql("ROLLBACK PREPARED 'holder'")

    wait_streaming(trio)
    assert assert_copies_match(trio, "changed") == 2
    assert sorted(target.column("SELECT contents FROM tippy.held_rows('changed')")) == ["(10)", "(20)"]
