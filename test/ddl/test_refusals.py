"""What cannot run right on every node fails, says why, and changes nothing."""

import pytest

from ddl.helpers import assert_same, dump, everywhere, fails, nodes_with

SETUP = """
    CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), a int, r int4range) USING tippy;
    CREATE INDEX i ON t (a);
    CREATE TABLE own (id tippy.key PRIMARY KEY, a int, r int4range);
    CREATE TABLE parted (id tippy.key NOT NULL, a int, r int4range) PARTITION BY LIST (a);
    CREATE SEQUENCE s;
    CREATE TYPE c AS (a int);
    CREATE OPERATOR === (FUNCTION = int4eq, LEFTARG = int, RIGHTARG = int);
"""

REFUSED = {
    "CREATE TABLE x (id tippy.key REFERENCES t)": "foreign keys",
    "ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES own": "foreign keys",
    "CREATE SCHEMA x CREATE UNLOGGED TABLE x (a int) USING tippy": "unlogged",
    "CREATE MATERIALIZED VIEW x AS TABLE t; ALTER MATERIALIZED VIEW x SET ACCESS METHOD tippy": "materialized views",
    "CREATE TABLE x () INHERITS (t) USING heap": "on one node only",
    "CREATE TABLE x () INHERITS (own) USING tippy": "depends on table own",
    "ALTER TABLE t INHERIT own": "on one node only",
    "ALTER TABLE own INHERIT t": "on one node only",
    "CREATE TABLE y PARTITION OF parted FOR VALUES IN (1); ALTER TABLE parted ATTACH PARTITION t DEFAULT": "one node",
    "ALTER TABLE t ADD audited regclass": "name database objects",
    "CREATE TABLE x (v c[]) USING tippy; ALTER TYPE c ADD ATTRIBUTE r regrole[]": "name database objects",
    "CREATE DOMAIN d int; CREATE TABLE x (v d[]) USING tippy; ALTER DOMAIN d ADD CHECK (VALUE > 0) NOT VALID": "VALID",
    "CREATE TABLE x OF c USING tippy": "typed tables",
    "CREATE RULE r AS ON INSERT TO t DO DELETE FROM own": "depends on table own",
    "ALTER TABLE t SET ACCESS METHOD heap": "another access method",
    "CREATE UNLOGGED TABLE x (a int); ALTER TABLE x SET ACCESS METHOD tippy": "unlogged",
    "ALTER TABLE t ALTER id TYPE tippy.key USING tippy.next_key()": "home column",
    "ALTER TABLE t DROP id": "home column",
    "ALTER TABLE t ALTER id TYPE uuid": "home column",
    "CREATE TABLE x (o own) USING tippy": "depends on table own",
    "CREATE POLICY p ON t USING (a IN (SELECT a FROM own))": "depends on table own",
    "ALTER TABLE t ADD CHECK (a === 1)": "depends on operator",
    "CREATE TYPE pg_temp.e AS ENUM (); CREATE TABLE x (e pg_temp.e) USING tippy": "not temporary",
    "CREATE SCHEMA x CREATE TABLE x (a int) USING tippy": "on one node",
    "EXPLAIN ANALYZE CREATE TABLE x USING tippy AS SELECT 1 WHERE false": "on one node",
    "PREPARE p AS SELECT 1; CREATE TABLE x USING tippy AS EXECUTE p": "EXECUTE",
    "ALTER EXTENSION plpgsql ADD TABLE t": "ALTER EXTENSION",
    "ALTER INDEX i DEPENDS ON EXTENSION plpgsql": "DEPENDS ON",
    "ALTER TABLE t ADD CHECK ('now'::timestamptz IS NOT NULL)": "another effect",
    "BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK t": "READ COMMITTED",
}


def test_unsupported_statements(nodes):
    nodes["sg2"].sql(SETUP)
    nodes["va1"].sql("INSERT INTO t (a) VALUES (1)")
    before = [dump(node) for node in nodes]
    for statement, reason in REFUSED.items():
        with fails("0A000", reason) as caught:
            nodes["sg2"].sql(statement)
        assert caught.value.diag.message_hint, statement
    assert [dump(node) for node in nodes] == before


def test_home_column_of_an_empty_table_may_change(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy; ALTER TABLE t ADD id tippy.key")
    assert everywhere(nodes, "SELECT count(id) FROM t") == 0


def test_name_taken_on_a_peer(nodes):
    nodes["va1"].sql("CREATE TABLE t AS SELECT 1 AS a; CREATE TABLE u_a_idx ()")
    with fails("42P07", "va1"):
        nodes["sg1"].sql("CREATE TABLE IF NOT EXISTS t (a int) USING tippy")
    assert nodes_with(nodes, "t") == ["va1"]

    nodes["sg1"].sql("CREATE TABLE u (a int) USING tippy")
    with fails("0A000", "u_a_idx1"):
        nodes["sg1"].sql("CREATE INDEX ON u (a)")
    with fails("42P07", "va1"):
        nodes["sg1"].sql("ALTER TABLE u RENAME TO t")
    assert_same(nodes, "--table=u")


def test_name_means_another_table_on_a_peer(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    nodes["va1"].sql("CREATE SCHEMA postgres CREATE TABLE t (a int); INSERT INTO postgres.t VALUES (1)")
    with fails("0A000", "same objects"):
        nodes["sg1"].sql("TRUNCATE t")
    nodes["sg1"].sql("DROP TABLE public.t")
    assert nodes["va1"].column("TABLE t") == [1]


def test_cascade_spares_the_rows_of_a_peers_own_table(nodes):
    nodes["sg1"].sql("CREATE SCHEMA s; CREATE TYPE s.e AS ENUM ('a'); CREATE TABLE s.t (e s.e) USING tippy")
    nodes["va1"].sql("CREATE TABLE s.own (e s.e); CREATE TABLE own (); CREATE VIEW v AS SELECT FROM s.t, own")
    for statement in ["DROP SCHEMA s CASCADE", "DROP TYPE s.e CASCADE"]:
        with fails("0A000", "s.own"):
            nodes["sg1"].sql(statement)
    with fails("2BP01", "va1"):
        nodes["sg1"].sql("DROP TABLE s.t")
    nodes["sg1"].sql("DROP TABLE s.t CASCADE")
    assert nodes_with(nodes, "v") == []


def test_namesake_on_a_peer_is_adopted_only_if_equal(nodes):
    nodes["sg1"].sql("CREATE TYPE e AS ENUM ('a', 'b')")
    nodes["va1"].sql("CREATE TYPE e AS ENUM ('a')")
    with fails("42710", "another definition"):
        nodes["sg1"].sql("CREATE TABLE t (e e) USING tippy")
    nodes["va1"].sql("ALTER TYPE e ADD VALUE 'b'")
    nodes["sg1"].sql("CREATE TABLE t (e e) USING tippy")
    nodes["va1"].sql("ALTER TYPE e ADD VALUE 'c'")
    assert_same(nodes)


@pytest.mark.parametrize(
    "statement",
    [
        "GRANT SELECT ON t TO lonely",
        "ALTER TABLE t OWNER TO lonely",
        "CREATE TYPE e AS ENUM (); ALTER TYPE e OWNER TO lonely; ALTER TABLE t ADD e e",
    ],
)
def test_role_missing_on_a_peer(nodes, statement):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    before = dump(nodes["sg1"])
    with fails("42704", 'role "lonely" does not exist'):
        nodes["sg1"].sql(f"CREATE ROLE lonely; {statement}")
    assert assert_same(nodes) == before


def test_extension_missing_on_a_peer(nodes):
    nodes["sg1"].sql("CREATE EXTENSION citext")
    nodes["sg2"].sql("CREATE EXTENSION citext")
    with fails("42704", "CREATE EXTENSION citext"):
        nodes["sg1"].sql("CREATE TABLE t (c citext) USING tippy")
    assert nodes_with(nodes, "t") == []

    nodes["va1"].sql("CREATE EXTENSION citext")
    nodes["sg1"].sql("CREATE TABLE t (c citext) USING tippy; INSERT INTO t VALUES ('a')")
    nodes["va1"].sql("INSERT INTO t VALUES ('A')")
    with fails("23505"):
        nodes["sg2"].sql("ALTER TABLE t ADD UNIQUE (c)")
    with fails("0A000", "on one node"):
        nodes["sg1"].sql("DROP EXTENSION citext CASCADE")
    assert_same(nodes)


def test_privileges_are_checked_before_any_lock(nodes):
    nodes["sg1"].sql("CREATE TYPE e AS ENUM (); CREATE TABLE t (a int, e e) USING tippy")
    with nodes["sg1"].connect() as holder:
        holder.sql("BEGIN; LOCK t")
        for statement in [
            "CREATE TABLE u () USING tippy",
            "CREATE INDEX ON t (a)",
            "ALTER TABLE t ADD b int",
            "ALTER TYPE e ADD VALUE 'a'",
            "DROP TABLE t",
            "TRUNCATE t",
            "BEGIN; LOCK t",
            "DROP OWNED BY alice",
            # From version 18 on, PostgreSQL's own GRANT locks the table before it checks.
            *(["GRANT SELECT ON t TO bob"] if holder.info.server_version < 180000 else []),
        ]:
            with fails("42501"):
                nodes["va1"].sql(statement, user="bob", options="-c lock_timeout=5s")
        holder.sql("ROLLBACK")


def test_peer_checks_the_callers_rights_itself(nodes):
    nodes["sg1"].sql("GRANT CREATE ON SCHEMA public TO alice")
    with fails("42501", "permission denied for schema public"):
        nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy", user="alice")
    assert nodes_with(nodes, "t") == []


def test_peers_run_a_users_code_as_that_user(nodes):
    nodes["sg1"].sql("CREATE SCHEMA s AUTHORIZATION alice")
    nodes["sg1"].sql(
        """
        CREATE FUNCTION s.as_alice() RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN ASSERT current_user = ''alice''; RETURN true; END';
        CREATE DOMAIN s.d AS int CHECK (s.as_alice());
        CREATE TABLE s.t (a s.d[] DEFAULT '{1}', g boolean GENERATED ALWAYS AS (s.as_alice()) STORED,
            CHECK (s.as_alice())) USING tippy
        """,
        user="alice",
    )
    assert_same(nodes)
