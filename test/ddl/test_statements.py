"""A statement on one node leaves every node as it leaves a single server."""

import itertools

import pytest

from ddl.helpers import EVERYTHING, assert_copies_match, assert_same, dump, everywhere, fails, nodes_with

HISTORIES = {
    "tables": [
        "CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), a int, b varchar(5)) USING tippy",
        "INSERT INTO t (a, b) VALUES (1, 'x'); CREATE INDEX ON t (a); CREATE UNIQUE INDEX ON t (lower(b))",
        "CREATE TABLE IF NOT EXISTS t (other int) USING tippy; CREATE INDEX IF NOT EXISTS t_a_idx ON t (b)",
        "ALTER TABLE t ADD c int NOT NULL DEFAULT 3, ALTER b TYPE text, ADD CHECK (a > 0), ADD UNIQUE (a, c)",
        """ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME CONSTRAINT t_a_check TO positive;
           ALTER INDEX t_a_idx RENAME TO i""",
        "CREATE TABLE copy (LIKE t INCLUDING ALL) USING tippy; ALTER TABLE t DROP c, ALTER z SET NOT NULL",
        "CREATE SCHEMA s; ALTER TABLE t SET SCHEMA s; ALTER TABLE s.t RENAME TO u; ALTER TABLE s.u OWNER TO alice",
        "ALTER SCHEMA s RENAME TO r; DROP INDEX r.i; DROP TABLE IF EXISTS missing, copy",
        "DROP SCHEMA r CASCADE",
    ],
    "needs": [
        """CREATE TYPE e AS ENUM ('a'); CREATE DOMAIN d AS int; CREATE TYPE c AS (x int);
           CREATE FUNCTION f(int, OUT int) IMMUTABLE RETURN $1;
           CREATE TABLE t (e e, d d, c c, n int DEFAULT f(1)) USING tippy""",
        "ALTER TYPE e ADD VALUE 'b'; ALTER TYPE e RENAME VALUE 'a' TO 'z'; ALTER TYPE c ADD ATTRIBUTE y e",
        """ALTER DOMAIN d ADD CONSTRAINT k CHECK (f(VALUE) > 0); ALTER DOMAIN d SET DEFAULT 1;
           ALTER DOMAIN d RENAME CONSTRAINT k TO l""",
        """CREATE FUNCTION g(int) RETURNS int IMMUTABLE RETURN $1 + 1;
           CREATE OR REPLACE FUNCTION f(int, OUT int) IMMUTABLE RETURN g($1); ALTER FUNCTION g STRICT""",
        """CREATE SCHEMA s; ALTER TYPE e SET SCHEMA s; ALTER FUNCTION g RENAME TO h; ALTER DOMAIN d OWNER TO bob;
           COMMENT ON FUNCTION f IS 'f'; COMMENT ON CONSTRAINT l ON DOMAIN d IS 'l'; COMMENT ON SCHEMA s IS 's'""",
        """REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC;
           GRANT USAGE ON SCHEMA s TO bob; GRANT USAGE ON TYPE c TO bob""",
        "DROP FUNCTION h CASCADE; DROP TYPE s.e CASCADE",
        "DROP TABLE t; DROP TYPE c; DROP DOMAIN d",
        "CREATE TYPE c AS ENUM ('again'); CREATE TABLE t (c c) USING tippy",
    ],
    "roles": [
        """CREATE SCHEMA s AUTHORIZATION alice; GRANT USAGE ON SCHEMA s TO bob; SET ROLE alice;
           CREATE TABLE s.t (a int, b text) USING tippy; GRANT SELECT (a), INSERT ON s.t TO bob""",
        "SET ROLE alice; CREATE POLICY p ON s.t TO bob USING (a > 0); ALTER TABLE s.t ENABLE ROW LEVEL SECURITY",
        "SET ROLE alice; ALTER POLICY p ON s.t TO alice, bob; ALTER POLICY p ON s.t RENAME TO q",
        "SET ROLE alice; CREATE INDEX ON s.t (a)",
        "GRANT UPDATE ON ALL TABLES IN SCHEMA s TO bob; REVOKE INSERT ON s.t FROM bob",
        "DROP OWNED BY bob",
        "REASSIGN OWNED BY alice TO bob",
        "DROP OWNED BY bob",
    ],
    "code": [
        """DO $$ BEGIN EXECUTE format('CREATE TABLE %I (a int) USING tippy', 'é; x');
           ALTER TABLE "é; x" ADD b int; END $$""",
        """CREATE FUNCTION grow() RETURNS void LANGUAGE sql AS 'SELECT 1; ALTER TABLE "é; x" ADD c int; SELECT 2';
           SELECT grow(); DROP FUNCTION grow""",
        """DO $$ BEGIN CREATE TABLE one (a int) USING tippy; COMMIT; CREATE TABLE two (a int) USING tippy; ROLLBACK;
           BEGIN DROP TABLE one; PERFORM 1 / 0;
           EXCEPTION WHEN division_by_zero THEN ALTER TABLE one ADD b int; END; END $$""",
        "SET default_table_access_method = tippy; CREATE TABLE t (a int); SELECT 1 AS one INTO selected",
        """CREATE FUNCTION tg() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
           CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION tg(); ALTER TRIGGER a ON t RENAME TO b""",
        """ALTER TABLE t DISABLE TRIGGER b;
           CREATE OR REPLACE TRIGGER b AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION tg()""",
        "DROP TRIGGER b ON t; DROP TRIGGER IF EXISTS b ON t",
        """SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Tokyo';
           SET extra_float_digits = -10; SET quote_all_identifiers = on;
           CREATE TABLE dated (d timestamptz DEFAULT '01/02/2020', f float8 DEFAULT '0.123456789012') USING tippy;
           ALTER TABLE dated ADD e timestamptz DEFAULT '03/04/2020', ADD g float8 DEFAULT '0.123456789012'""",
    ],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_nodes_follow_a_single_server(nodes, oracle, history):
    for statement, node in zip(HISTORIES[history], itertools.cycle(nodes)):
        oracle.sql(statement)
        node.sql(statement)
        assert_same([oracle, *nodes])


def test_every_feature_of_a_definition(nodes, oracle):
    oracle.psql(EVERYTHING)
    nodes["va1"].psql(EVERYTHING)
    assert_same([oracle, *nodes])


def test_dump_restores_into_a_cluster(nodes, oracle):
    oracle.psql(EVERYTHING + "INSERT INTO members VALUES ('ana'), ('bo');")
    nodes["sg2"].psql(oracle.run("pg_dump").stdout)
    assert_same([oracle, *nodes])
    assert everywhere(nodes, "SELECT array_agg(name ORDER BY name) FROM members") == ["ana", "bo"]


def test_rollback_and_savepoints(nodes):
    empty = dump(nodes["sg1"])
    with nodes["va1"].connect() as session:
        session.sql(
            "BEGIN; CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (e e) USING tippy; CREATE INDEX ON t (e); ROLLBACK"
        )
        assert assert_same(nodes) == empty

        session.sql("CREATE TABLE t (a int) USING tippy; INSERT INTO t VALUES (1)")
        session.sql("BEGIN; SAVEPOINT s; DROP TABLE t; ROLLBACK TO s; ALTER TABLE t ADD b int; SAVEPOINT s")
        with fails("23514"):
            session.sql("ALTER TABLE t ADD CHECK (a > 1)")
        session.sql("ROLLBACK TO s; CREATE TABLE u (a int) USING tippy; INSERT INTO t VALUES (2, 2); COMMIT")
    assert_same(nodes)
    assert nodes_with(nodes, "u") == ["sg1", "sg2", "va1"]
    assert everywhere(nodes, "SELECT array_agg(t::text ORDER BY a) FROM t") == ["(1,)", "(2,2)"]


def test_heap_and_temporary_tables_stay_on_their_node(nodes):
    nodes["sg1"].sql("CREATE TABLE own AS SELECT 1 AS a")
    with nodes["sg2"].connect() as session:
        session.sql("CREATE TABLE own (a int PRIMARY KEY); CREATE TEMP TABLE scratch (a int) USING tippy")
        session.sql("CREATE TABLE pg_temp.more (a int) USING tippy; CREATE INDEX ON scratch (a)")
        session.sql("CREATE TABLE t (LIKE own INCLUDING ALL) USING tippy; CREATE VIEW v AS TABLE t UNION TABLE own")
        assert nodes_with(nodes, "t_pkey") == ["sg1", "sg2", "va1"]
        assert nodes_with(nodes, "v") == ["sg2"]

        session.sql("INSERT INTO t VALUES (1); TRUNCATE own, t, scratch")
        assert everywhere(nodes, "SELECT count(*) FROM t") == 0

        session.sql("GRANT SELECT ON own, t TO bob; GRANT INSERT ON ALL TABLES IN SCHEMA public TO bob")
        assert everywhere(nodes, "SELECT has_table_privilege('bob', 't', 'INSERT')")
        assert not nodes["sg1"].value("SELECT has_table_privilege('bob', 'own', 'SELECT, INSERT')")

        session.sql("DROP TABLE own, t, scratch CASCADE")
    assert nodes_with(nodes, "t") == []
    assert nodes["sg1"].column("TABLE own") == [1]


def test_create_table_as(nodes):
    with nodes["sg2"].connect() as session:
        session.sql("CREATE TEMP TABLE source AS SELECT generate_series(1, 10) AS n")
        cursor = session.execute("CREATE TABLE t (m) USING tippy AS SELECT n, 'x' AS x FROM source WHERE n > %s", [3])
        assert cursor.statusmessage == "SELECT 7"
        session.sql("DO $$ DECLARE k int := 8; BEGIN CREATE TABLE u USING tippy AS SELECT m FROM t WHERE m > k; END $$")
        session.sql(
            "CREATE TABLE v USING tippy AS TABLE t WITH NO DATA; CREATE TABLE IF NOT EXISTS u USING tippy AS SELECT 1"
        )
    assert_same(nodes)
    sums = "SELECT ARRAY[(SELECT sum(m) FROM t), (SELECT sum(m) FROM u), (SELECT count(*) FROM v)]"
    assert everywhere(nodes, sums) == [49, 19, 0]


def test_create_table_as_a_query_that_writes(nodes):
    nodes["va1"].sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 3) AS n")
    nodes["sg2"].sql("CREATE TABLE old USING tippy AS WITH d AS (DELETE FROM t WHERE n < 3 RETURNING *) TABLE d")
    assert [assert_copies_match(nodes, table) for table in ["old", "t"]] == [["(1)", "(2)"], ["(3)"]]


def test_a_check_may_call_a_function_that_names_a_later_table(nodes):
    nodes["sg2"].sql("""
        SET check_function_bodies = off;
        CREATE FUNCTION ok(int) RETURNS boolean LANGUAGE sql STABLE AS 'SELECT $1 IN (TABLE later)';
        CREATE TABLE t (n int CHECK (ok(n))) USING tippy
    """)
    assert everywhere(nodes, "SELECT convalidated FROM pg_constraint WHERE conrelid = 't'::regclass")


def test_create_table_as_keeps_the_meaning_of_its_query(nodes):
    with nodes["sg2"].connect() as session:
        session.sql("CREATE SCHEMA s; CREATE TABLE t AS SELECT 1 AS n")
        session.sql("SET search_path = s, public; SET standard_conforming_strings = off; SET extra_float_digits = -9")
        session.sql(r"CREATE TABLE t USING tippy AS SELECT n, E'a\\b' AS s, '0.123456789'::float8 AS f FROM t")
    assert nodes["va1"].sql("TABLE s.t") == [(1, "a\\b", 0.123456789)]


def test_new_column_has_one_value_everywhere(nodes):
    nodes["sg2"].sql("CREATE DOMAIN stamp AS timestamptz DEFAULT now(); CREATE TABLE t (a int) USING tippy")
    for node in nodes:
        node.sql("INSERT INTO t VALUES (1)")
    nodes["sg2"].sql(
        "ALTER TABLE t ADD at timestamptz DEFAULT now(), ADD s stamp, "
        "ADD node text DEFAULT current_setting('tippy.node')"
    )
    assert everywhere(nodes, "SELECT ARRAY[count(*), count(DISTINCT t::text)] FROM t") == [3, 1]
    assert everywhere(nodes, "SELECT min(node) FROM t") == "sg2"
    assert nodes["va1"].value("INSERT INTO t VALUES (2) RETURNING node") == "va1"
    assert_same(nodes)


def test_rewrite_gives_a_row_one_value_on_all_its_nodes(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int PRIMARY KEY) USING tippy")
    for number, node in enumerate(nodes):
        node.sql("INSERT INTO t VALUES (%s)", [number])
    nodes["sg2"].sql("ALTER TABLE t ALTER a TYPE bigint, ADD u uuid DEFAULT gen_random_uuid() UNIQUE")
    assert len(assert_copies_match(nodes, "t")) == 3
    with fails("23505", "different nodes"):
        nodes["sg2"].sql("ALTER TABLE t ALTER a TYPE int USING 0")
    assert_same(nodes)


def test_heap_table_becomes_shared(nodes):
    nodes["sg2"].sql(
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (n int PRIMARY KEY, e e); INSERT INTO t VALUES (1, 'a')"
    )
    nodes["sg2"].sql("ALTER TABLE t SET ACCESS METHOD tippy")
    nodes["va1"].sql("INSERT INTO t VALUES (2); UPDATE t SET n = 3 WHERE n = 1")
    assert assert_copies_match(nodes, "t") == ["(2,)", "(3,a)"]
    assert_same(nodes)


def test_rows_written_around_a_change_reach_the_copies(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int, b text) USING tippy")
    nodes["va1"].sql("INSERT INTO t VALUES (1, 'far')")
    nodes["sg1"].sql(
        "INSERT INTO t VALUES (2, 'x'); UPDATE t SET a = a * 10; ALTER TABLE t DROP b; INSERT INTO t VALUES (3)"
    )
    assert assert_copies_match(nodes, "t") == ["(10)", "(20)", "(3)"]
    nodes["sg2"].sql("INSERT INTO t VALUES (4); TRUNCATE t; INSERT INTO t VALUES (5)")
    assert assert_copies_match(nodes, "t") == ["(5)"]


def test_constraints_are_validated_on_every_node(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int) USING tippy")
    nodes["va1"].sql("INSERT INTO t VALUES (NULL), (-1)")
    with fails("23502"):
        nodes["sg1"].sql("ALTER TABLE t ALTER a SET NOT NULL")
    with fails("23514"):
        nodes["sg1"].sql("ALTER TABLE t ADD CHECK (a > 0)")
    assert_same(nodes)


def test_unique_indexes_are_checked_across_nodes(nodes):
    nodes["sg1"].sql("CREATE TYPE c AS (x int); CREATE TABLE t (n int, name text, nothing int, c c) USING tippy")
    nodes["sg2"].sql("INSERT INTO t VALUES (1, 'Ana', NULL, ROW(NULL))")
    nodes["va1"].sql("INSERT INTO t VALUES (2, 'ana', NULL, ROW(NULL))")
    before = dump(nodes["sg1"])
    for keys in ["(lower(name))", "(nothing) NULLS NOT DISTINCT", "(c)", "((n > 0)) WHERE n < 3"]:
        with fails("23505", "different nodes"):
            nodes["sg1"].sql(f"CREATE UNIQUE INDEX ON t {keys}")
    with fails("23505"):
        nodes["sg1"].sql("ALTER TABLE t ADD k int DEFAULT 1 PRIMARY KEY")
    assert assert_same(nodes) == before

    for keys in ["(name text_pattern_ops)", "(nothing)", "(lower(name)) WHERE n = 1", "(n) INCLUDE (name)"]:
        nodes["sg1"].sql(f"CREATE UNIQUE INDEX ON t {keys}")
    with fails("23505"):
        nodes["sg1"].sql("INSERT INTO t VALUES (2)")


def test_unique_check_sees_every_row(nodes):
    nodes["sg1"].sql("""
        CREATE TABLE t (n int, name name) USING tippy;
        ALTER TABLE t OWNER TO alice, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
    """)
    for start, node in enumerate(nodes):
        node.sql("INSERT INTO t SELECT n, n FROM generate_series(%s::int, 60000, 3) n", [start])
    with nodes["sg2"].connect(options="-c maintenance_work_mem=1MB") as session:
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM t")
        nodes["va1"].sql("INSERT INTO t VALUES (59997, 'late')")
        session.sql("CREATE UNIQUE INDEX ON t (name)")
        with fails("23505", "different nodes"):
            session.sql("CREATE UNIQUE INDEX ON t (n)")


def test_maintenance_needs_no_other_node(nodes):
    nodes["sg1"].sql("CREATE TABLE t (a int PRIMARY KEY) USING tippy; INSERT INTO t VALUES (1)")
    nodes["sg2"].sql("INSERT INTO t VALUES (2)")
    with nodes["sg1"].connect() as holder:
        holder.sql("BEGIN; CREATE TABLE holds_the_schema_lock () USING tippy")
        for statement in ["VACUUM FULL t", "VACUUM ANALYZE t", "CLUSTER t USING t_pkey", "REINDEX TABLE t"]:
            nodes["sg2"].sql(statement)
        nodes["sg2"].sql("CREATE STATISTICS s ON (a + 1) FROM t; CREATE PUBLICATION p FOR TABLE t; DROP PUBLICATION p")
        holder.sql("ROLLBACK")
    nodes["va1"].sql("ALTER TABLE t ADD b int")
    assert everywhere(nodes, "SELECT sum(a) FROM t") == 3


def test_event_triggers_fire_on_the_first_node_only(nodes):
    for node in nodes:
        node.sql("""
            CREATE TABLE events (tag text);
            CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO public.events VALUES (tg_tag); END';
            CREATE EVENT TRIGGER note ON ddl_command_end WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE')
                EXECUTE FUNCTION note()
        """)
    nodes["sg2"].sql("CREATE TABLE t (a int DEFAULT 1) USING tippy; ALTER TABLE t ADD b int")
    assert [node.column("TABLE events") for node in nodes] == [[], ["CREATE TABLE", "ALTER TABLE"], []]
