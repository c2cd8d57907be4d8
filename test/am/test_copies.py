"""Copies of other nodes' rows are hidden from users, and kept by everything that moves rows."""

import psycopg
import pytest

from am.helpers import start, stored, wait_until_blocked

FAR = "cc000000-0000-8000-8000-000000000001"
COPIES = 400


@pytest.fixture
def session(tippy_db, probe):
    """Rows 1 to 400 are primary.  Between them lie copies with the same ids, whose serials are those ids."""
    with tippy_db.connect() as session:
        session.sql(probe["functions"])
        session.sql("SELECT share_tables()")
        session.sql(f"""
            CREATE TABLE t (id int PRIMARY KEY, kind text, body text) WITH (autovacuum_enabled = off);
            DO $$
            BEGIN
                FOR n IN 1..{COPIES} LOOP
                    PERFORM copy_put('t', '{FAR}', n, (n, 'copy', noise(n, n % 2 * 100))::t);
                    INSERT INTO t VALUES (n, 'primary');
                END LOOP;
            END $$
        """)
        assert session.value("SELECT announced()") == "i" * 256
        yield session


def identities(session):
    return session.sql("SELECT key, serial, is_primary FROM tippy.stubs('t') ORDER BY 1, 2")


def lost_rows(session):
    """Rows, primary or not, that cannot be found by identity."""
    return session.sql("SELECT * FROM tippy.stubs('t') WHERE copy_find('t', key, serial) IS DISTINCT FROM ctid")


@pytest.mark.parametrize(
    ("plan", "disabled", "query"),
    [
        ("Seq Scan", "", "SELECT kind FROM t"),
        ("Index Scan", "seqscan bitmapscan", "SELECT kind FROM t WHERE id > 0"),
        ("Bitmap Heap Scan", "seqscan indexscan", "SELECT kind FROM t WHERE id > 0"),
        ("Sample Scan", "", "SELECT kind FROM t TABLESAMPLE BERNOULLI (100)"),
        ("Tid Range Scan", "seqscan", "SELECT kind FROM t WHERE ctid < '(99,0)'"),
        ("Tid Scan", "seqscan", "SELECT kind FROM t WHERE ctid = ANY (ARRAY(SELECT ctid FROM tippy.stubs('t')))"),
    ],
)
def test_scans_hide_copies(session, plan, disabled, query):
    for method in disabled.split():
        session.sql(f"SET enable_{method} = off")
    assert plan in session.column(f"EXPLAIN {query}")[0]
    assert session.column(query) == ["primary"] * COPIES


def test_hidden_index_entries_are_not_killed(tippy_db, session):
    session.sql("SET enable_seqscan = off; SET enable_bitmapscan = off")
    for _ in range(2):
        assert session.column("SELECT kind FROM t WHERE id = 7") == ["primary"]

    # A session without the placement takes every row as primary, as after a promotion.
    options = "-c enable_seqscan=off -c enable_bitmapscan=off"
    assert sorted(tippy_db.column("SELECT kind FROM t WHERE id = 7", options=options)) == ["copy", "primary"]


def test_only_primary_rows_conflict(session):
    session.sql("DELETE FROM t WHERE id <= 2")
    session.sql("INSERT INTO t VALUES (1, 'primary')")
    assert session.column("INSERT INTO t VALUES (2), (3) ON CONFLICT DO NOTHING RETURNING id") == [2]
    with pytest.raises(psycopg.errors.UniqueViolation):
        session.sql("INSERT INTO t VALUES (1)")
    session.sql("ALTER TABLE t ADD EXCLUDE USING btree (id WITH =)")


@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
def test_index_builds_include_copies_but_not_in_uniqueness(tippy_db, session, how):
    session.sql(f"CREATE UNIQUE INDEX {how} negated ON t ((-id))")
    query = "SELECT kind FROM t WHERE -id = -7"
    assert "negated" in str(tippy_db.column(f"EXPLAIN {query}", options="-c enable_seqscan=off"))
    assert sorted(tippy_db.column(query, options="-c enable_seqscan=off")) == ["copy", "primary"]


@pytest.mark.parametrize("clash", [False, True])
def test_a_concurrent_build_adds_the_rows_that_came_meanwhile(tippy_db, session, clash):
    """The build waits inside the index expression, with its snapshot taken."""
    session.sql("""
        CREATE FUNCTION gate(int) RETURNS int LANGUAGE plpgsql IMMUTABLE
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1 % 10000; END'
    """)
    with tippy_db.connect() as writer:
        writer.sql("SELECT share_tables(), pg_advisory_lock(1)")
        build = start(session, "CREATE UNIQUE INDEX CONCURRENTLY late ON t (gate(id))")
        wait_until_blocked(tippy_db, session)
        writer.sql("INSERT INTO t VALUES (500, 'new')")
        writer.sql("UPDATE t SET kind = 'primary' WHERE id = 500")
        writer.sql("SELECT copy_put('t', %s, 500, (500, 'copy', NULL)::t)", [FAR])
        if clash:
            writer.sql("INSERT INTO t VALUES (10500)")

    if clash:
        assert isinstance(build.exception(), psycopg.errors.UniqueViolation)
        return
    build.result()
    query = "SELECT kind FROM t WHERE gate(id) = 500"
    assert "late" in str(tippy_db.column(f"EXPLAIN {query}", options="-c enable_seqscan=off"))
    assert sorted(tippy_db.column(query, options="-c enable_seqscan=off")) == ["copy", "primary"]


@pytest.mark.parametrize(
    "statement",
    [
        "VACUUM t",
        "VACUUM FULL t",
        "SET enable_indexscan = off; CLUSTER t USING t_pkey",
        "SET enable_sort = off; CLUSTER t USING t_pkey",
        "ALTER TABLE t ALTER id TYPE bigint",
        "ALTER TABLE t ADD COLUMN luck float8 DEFAULT random()",
        "ALTER TABLE t SET TABLESPACE {tablespace}",
    ],
)
def test_rewrites_keep_identities_and_copies(tablespace, tippy_db, session, statement):
    digest = "SELECT md5(string_agg((id, kind, body)::text, '' ORDER BY id, kind)), count(*) FROM t"
    before = identities(session), tippy_db.sql(digest)
    session.sql(statement.format(tablespace=tablespace))
    assert (identities(session), tippy_db.sql(digest)) == before
    assert session.value("SELECT announced()") == ""
    assert session.value("SELECT count(kind) FROM t") == COPIES
    assert lost_rows(session) == []
    assert session.sql("SELECT * FROM tippy.verify('t')") == []


def test_copies_are_updated_and_deleted_by_identity(tippy_db, session):
    for version in range(5):
        session.sql("SELECT copy_put('t', %s, 7, (1007, %s::text, NULL)::t)", [FAR, f"version {version}"])
    assert session.value("SELECT copy_delete('t', %s, 8)", [FAR])
    assert not session.value("SELECT copy_delete('t', %s, 8)", [FAR])
    assert session.value("SELECT announced()") == ""
    assert tippy_db.column("SELECT kind FROM t WHERE id = 1007") == ["version 4"]

    # Until the sweep, the locators of old versions point to places that others take.
    session.sql("VACUUM t")
    session.sql("INSERT INTO t SELECT generate_series(2000, 2100)")
    assert session.value("SELECT copy_find('t', %s, 8)", [FAR]) is None
    with tippy_db.connect() as newcomer:
        assert lost_rows(newcomer) == []
    assert stored(tippy_db, "t")["locator"] == len(identities(session))


def test_writes_are_announced_with_their_kind(session):
    session.sql("INSERT INTO t VALUES (1000); UPDATE t SET id = 1001 WHERE id = 1000; DELETE FROM t WHERE id = 1001")
    with session.cursor().copy("COPY t (id) FROM STDIN") as copy:
        copy.write("1002\n1003\n")
    session.sql("CREATE UNLOGGED TABLE private AS SELECT 1")
    assert session.value("SELECT announced()") == "iudii"


def test_rows_from_before_a_table_was_shared_can_be_located(tippy_db, session):
    tippy_db.sql("INSERT INTO t VALUES (1000)")

    # By itself, for it would be found as the neighbour of another row.
    found = "SELECT copy_find('t', key, serial) FROM tippy.stubs('t') WHERE ctid = (SELECT ctid FROM t WHERE id = 1000)"
    assert session.value(found) is None
    assert session.column("SELECT problem FROM tippy.verify('t')") == ["locator is missing from LevelDB"]
    session.sql("SELECT locate_rows('t')")
    assert session.value(found) is not None
    assert lost_rows(session) == []


def test_a_heap_row_of_another_node_does_not_become_a_copy(session):
    session.sql(f"CREATE TABLE visitor USING heap AS SELECT '{FAR}'::tippy.key AS home")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="home is on another node"):
        session.sql("ALTER TABLE visitor SET ACCESS METHOD tippy")
