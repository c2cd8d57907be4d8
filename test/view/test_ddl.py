"""What schema changes do to views."""

import psycopg
import pytest

from harness import wait_until
from view.helpers import JOIN, as_text, assert_equal, create_view, wait_for_view


def test_ddl_that_would_break_a_view_is_refused(joined):
    joined.sql(
        """CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n + 1;
           CREATE FUNCTION g(n int) RETURNS int IMMUTABLE RETURN -n;
           CREATE OPERATOR !! (FUNCTION = g, RIGHTARG = int);
           CREATE FUNCTION zero() RETURNS int IMMUTABLE RETURN 0;
           CREATE FUNCTION h(n int, more int DEFAULT zero()) RETURNS int IMMUTABLE RETURN n + more;
           CREATE TABLE parts (n int) PARTITION BY LIST (n);
           CREATE TABLE plain (n int)"""
    )
    create_view(joined, "mapped", "SELECT f(n), !! n AS g, h(n) FROM parts")
    for statement in (
        "DROP TABLE a",
        "ALTER TABLE b DROP label",
        "ALTER TABLE b ALTER label TYPE varchar(9)",
        "ALTER TABLE b SET ACCESS METHOD heap",
        "ALTER TABLE b SET UNLOGGED",
        "CREATE TABLE child () INHERITS (a) USING heap",
        "CREATE TABLE part PARTITION OF parts FOR VALUES IN (1) USING heap",
        "ALTER TABLE parts ATTACH PARTITION plain FOR VALUES IN (1)",
        "CREATE SCHEMA s CREATE TABLE child () INHERITS (public.a) USING heap",
        "EXPLAIN ANALYZE CREATE MATERIALIZED VIEW w USING tippy_view AS TABLE a LIMIT 1",
        "ALTER FUNCTION g VOLATILE",
        "ALTER FUNCTION zero STABLE",
        "DROP FUNCTION f",
        "ALTER FUNCTION f VOLATILE",
        "CREATE OR REPLACE FUNCTION f(n int) RETURNS int RETURN n",
        "DROP INDEX joined_view_row_hash_idx",
        "ALTER MATERIALIZED VIEW joined SET ACCESS METHOD heap",
        "REFRESH MATERIALIZED VIEW joined WITH NO DATA",
    ):
        with pytest.raises((psycopg.errors.FeatureNotSupported, psycopg.errors.DependentObjectsStillExist)):
            joined.sql(statement)
    joined.sql("DELETE FROM a WHERE n = 3")
    assert_equal(joined, JOIN)


def test_other_ddl_is_followed(db):
    db.sql(
        """CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n + 1;
           CREATE TABLE parts (spare int, n int) PARTITION BY LIST (n);
           CREATE TABLE one USING tippy AS SELECT 0 AS spare, 1 AS n"""
    )
    create_view(db, "mapped", "SELECT f(n) FROM parts")
    attach = "ALTER TABLE parts ATTACH PARTITION one DEFAULT"
    for statement, expected in [
        (attach, [2]),
        (f"ALTER TABLE parts DETACH PARTITION one; INSERT INTO one VALUES (0, 2); {attach}", [2, 3]),
        ("CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN -n", [-2, -1]),
        ("ALTER TABLE parts DROP spare; ALTER TABLE parts RENAME n TO m; DELETE FROM one WHERE m = 1", [-2]),
        ("ALTER TABLE parts ADD r float8 DEFAULT random(); INSERT INTO parts VALUES (5)", [-5, -2]),
        ("DROP TABLE one", []),
    ]:
        db.sql(statement)
        wait_for_view(db, "mapped")
        assert db.column("TABLE mapped ORDER BY 1") == expected, statement


def test_a_view_is_built_again_when_its_query_comes_to_mean_something_else(db):
    define = "CREATE OR REPLACE FUNCTION app.f(n int, more int DEFAULT {}) RETURNS text IMMUTABLE LANGUAGE plpgsql {}"
    define += " AS $$ BEGIN RETURN g(n + more) || current_setting('lock_timeout'); END $$"
    queries = {"app.mapped": "SELECT app.f(n) FROM t", "grouped": "SELECT p, count(*) FROM t GROUP BY p"}
    with db.connect(options="-c search_path=app,public") as session:
        session.sql(
            f"""CREATE SCHEMA app; CREATE FUNCTION app.g(n int) RETURNS int IMMUTABLE RETURN n;
                {define.format(1, "SET lock_timeout = '1s'")};
                CREATE TYPE pair AS (x int, y text);
                CREATE TABLE t (n int, p pair) USING tippy;
                INSERT INTO t VALUES (1, (1, 'a')), (2, (1, 'b'))"""
        )
        for name, query in queries.items():
            create_view(session, name, query)
        for statement in (
            "SELECT",
            define.format(100, "SET lock_timeout = '1s'"),
            "ALTER FUNCTION f SET lock_timeout = '2s'",
            "ALTER TYPE pair DROP ATTRIBUTE y",
            "DELETE FROM t WHERE n = 1",
        ):
            session.sql(statement)
            for name, query in queries.items():
                wait_for_view(session, name)
                assert as_text(session, f"TABLE {name}") == as_text(session, query), statement


def test_a_statement_that_commits_on_its_way_is_followed_unasked(db):
    db.sql(
        "CREATE TABLE t (n int) PARTITION BY LIST (n); CREATE TABLE one PARTITION OF t FOR VALUES IN (1) USING tippy"
    )
    db.sql("INSERT INTO t VALUES (1)")
    create_view(db, "v", "TABLE t")
    assert_equal(db, {"v": "TABLE t"})
    db.sql("ALTER TABLE t DETACH PARTITION one CONCURRENTLY")
    wait_until(lambda: db.sql("TABLE v") == [])


def test_a_view_that_a_domain_stops_goes_on_without_the_row(db):
    db.sql("CREATE DOMAIN small AS int; CREATE TABLE t USING tippy AS VALUES (1), (9)")
    queries = {"v": "SELECT column1::small + 1 AS n FROM t"}
    create_view(db, "v", queries["v"])
    assert_equal(db, queries)
    db.sql("ALTER DOMAIN small ADD CHECK (value < 5)")
    with pytest.raises(psycopg.errors.CheckViolation):
        wait_for_view(db, "v")
    db.sql("DELETE FROM t WHERE column1 = 9")
    assert assert_equal(db, queries) == {"v"}


def test_only_the_worker_runs_a_views_functions(db, server, cleanup):
    """A planner would run these at once, since their arguments are constants."""
    db.sql(
        """CREATE TABLE t USING tippy AS SELECT 1 AS n;
           CREATE FUNCTION g() RETURNS int IMMUTABLE RETURN 0;
           CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN g(); END';
           CREATE OPERATOR !! (FUNCTION = f, RIGHTARG = int);
           CREATE DOMAIN large AS int CHECK (value > f(0))"""
    )
    queries = {"v": "SELECT 'no. ' || n::large::int AS label FROM t WHERE n > f(1) AND n > !! 2"}
    create_view(db, "v", queries["v"])
    copy = server.create_database(f"{db.dbname}_copy", extension=False)
    cleanup.callback(server.drop_database, copy.dbname)
    copy.psql(db.run("pg_dump").stdout)
    assert assert_equal(copy, queries) == {"v"}

    db.sql("DROP FUNCTION g; INSERT INTO t VALUES (2); REFRESH MATERIALIZED VIEW v")
    with pytest.raises(psycopg.errors.UndefinedFunction):
        wait_for_view(db, "v")
    db.sql("ALTER TABLE t ADD spare int, ENABLE ROW LEVEL SECURITY; CREATE TABLE kid () INHERITS (t) USING tippy")


def test_a_check_runs_no_function_that_hides_in_a_cast_or_a_default(db):
    db.sql(
        """CREATE FUNCTION fail() RETURNS text IMMUTABLE STRICT LANGUAGE plpgsql AS 'BEGIN RETURN 1 / 0; END';
           CREATE TYPE mood AS ENUM ('sad', 'glad');
           CREATE FUNCTION label(m mood) RETURNS text IMMUTABLE STRICT RETURN fail() || (m = 'sad')::text;
           CREATE CAST (mood AS text) WITH FUNCTION label;
           CREATE DOMAIN checked AS text CHECK (value > fail());
           CREATE TYPE boxed AS (inside checked);
           CREATE FUNCTION f(a anyelement, b anyelement DEFAULT '(x)') RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1';
           CREATE OPERATOR <+> (FUNCTION = textanycat, LEFTARG = text, RIGHTARG = anynonarray);
           CREATE TABLE t (s text, m mood, b boxed) USING tippy"""
    )
    for expression in ("s || m", "m || s", "s <+> m", "quote_literal(m)", "quote_nullable(m)"):
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="an unwritten cast of mood to text"):
            create_view(db, "v", f"SELECT {expression} AS x FROM t")

    create_view(db, "v", "SELECT s || m::text AS x, f(b) FROM t")
    db.sql("ALTER TABLE t ADD spare int; INSERT INTO t VALUES ('a', 'sad')")
    with pytest.raises(psycopg.errors.DivisionByZero):
        wait_for_view(db, "v")


def test_a_view_is_built_again_when_a_function_in_a_default_changes(db):
    db.sql(
        """CREATE TABLE t USING tippy AS SELECT generate_series(1, 3) AS n;
           CREATE FUNCTION more() RETURNS int IMMUTABLE RETURN 0;
           CREATE FUNCTION inner_more(n int DEFAULT more()) RETURNS int IMMUTABLE RETURN n;
           CREATE FUNCTION f(a int DEFAULT inner_more(), b int DEFAULT more(), at timestamptz DEFAULT now())
               RETURNS int IMMUTABLE RETURN a + b"""
    )
    queries = {
        "named": "SELECT f(at => '2000-01-01', b => n) FROM t",
        "mixed": "SELECT f(n, at => '2000-01-01') FROM t",
        "given": "SELECT f(n, n, '2000-01-01') FROM t",
    }
    for name, query in queries.items():
        create_view(db, name, query)
    assert_equal(db, queries)
    db.sql("CREATE OR REPLACE FUNCTION more() RETURNS int IMMUTABLE RETURN 100; DELETE FROM t WHERE n = 1")
    assert_equal(db, queries)
    assert db.column("TABLE named ORDER BY 1") == [102, 103]


def test_a_view_in_another_schema_finds_other_functions(db):
    db.sql(
        """CREATE SCHEMA app; CREATE TABLE t USING tippy AS SELECT 1 AS n;
           CREATE FUNCTION app.g() RETURNS text IMMUTABLE RETURN 'app';
           CREATE FUNCTION g() RETURNS text IMMUTABLE RETURN 'public';
           CREATE FUNCTION f(int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN g(); END'"""
    )
    create_view(db, "app.v", "SELECT f(n) FROM t")
    wait_for_view(db, "app.v")
    assert db.column("TABLE app.v") == ["app"]
    db.sql("ALTER MATERIALIZED VIEW app.v SET SCHEMA public; INSERT INTO t VALUES (2)")
    wait_for_view(db, "v")
    assert db.column("TABLE v") == ["public"] * 2
