"""What a view's query may be, and that the view stays equal to it."""

import random

import psycopg
import pytest

from view.helpers import QUERIES, SCHEMA, Changes, as_text, assert_equal, create_view, wait_for_view, wait_queue_empty


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_views_follow_random_changes(db, seed):
    changes = Changes(random.Random(seed))
    db.sql(SCHEMA)
    changes.run(db, 30)
    for name, query in QUERIES.items():
        create_view(db, name, query)
    db.sql("CREATE INDEX ON timeline (follower, id); CREATE UNIQUE INDEX ON totals (author)")

    filled = assert_equal(db, QUERIES)
    for step in range(1, 25):
        changes.run(db, 10)
        if step % 5 == 0:
            db.sql(changes.upheaval())
        filled |= assert_equal(db, QUERIES)
    assert filled == set(QUERIES)

    db.sql("DELETE FROM posts; DELETE FROM people; TRUNCATE follows, parts")
    assert assert_equal(db, QUERIES) == {"overall", "counted"}
    wait_queue_empty(db)
    assert db.value("SELECT count(*) FROM tippy.view_state WHERE part >= 0") == 2


def test_changes_larger_than_memory(db):
    queries = {
        "pairs": "SELECT a.n, b.pad FROM big a JOIN big b ON a.n = b.n + 1",
        "same": "SELECT n % 2 AS parity FROM big",
        "ranges": "SELECT n % 2 AS parity, min(n), max(n % 5) AS most, count(*) FROM big GROUP BY 1",
    }
    db.sql(f"ALTER DATABASE {db.dbname} SET work_mem = '64kB'")
    db.sql("CREATE TABLE big (n int, pad text) USING tippy")
    for name, query in queries.items():
        create_view(db, name, query)
    assert assert_equal(db, queries) == set()

    with db.connect() as session, session.cursor().copy("COPY big FROM STDIN") as copy:
        copy.write("".join(f"{n}\t{n:040}\n" for n in range(12000)))
    assert assert_equal(db, queries) == set(queries)
    db.sql("DELETE FROM big WHERE n < 11000")
    assert assert_equal(db, queries) == set(queries)


def test_a_sum_forgets_what_was_taken_out(db):
    db.sql("CREATE TABLE t (f float8, r real, n numeric, m money, i bigint) USING tippy")
    query = "SELECT sum(f) AS f, sum(r) AS r, avg(r), sum(n) AS n, sum(m) AS m, sum(i) AS i FROM t"
    create_view(db, "sums", query)
    db.sql("INSERT INTO t VALUES (1, 0.5, 1.5, 1, 9e18), (1e300, 1e30, 0.00001, 2, 9e18)")
    assert_equal(db, {"sums": query})
    db.sql("DELETE FROM t WHERE f > 1")
    wait_for_view(db, "sums")
    assert db.value("SELECT (f, r, n, i)::text FROM sums") == "(1,0.5,1.5,9000000000000000000)"


def test_a_sum_has_the_sign_of_its_zeros_and_infinities(db):
    db.sql("CREATE TABLE t (n int, f float8, r real, i interval) USING tippy")
    queries = {"sums": "SELECT sum(f) AS f, sum(r) AS r, avg(f) AS mean, sum(i) AS i, avg(i) AS pace FROM t"}
    create_view(db, "sums", queries["sums"])
    far = "infinity" if int(db.value("SHOW server_version_num")) >= 170000 else "1000 years"
    for statement, zero in [
        (f"INSERT INTO t VALUES (1, '-0', '-0', '{far}'), (2, '-0', '-0', '1 day')", "-0"),
        ("INSERT INTO t VALUES (3, 0, 0, '2 days')", "0"),
        ("DELETE FROM t WHERE n <> 2", "-0"),
        (f"UPDATE t SET i = '-{far}'", "-0"),
    ]:
        db.sql(statement)
        assert_equal(db, queries)
        assert db.value("SELECT f::text FROM sums") == zero


def test_generated_columns(db):
    db.sql("CREATE TABLE t (n int, kept int GENERATED ALWAYS AS (2 * n) STORED) USING tippy")
    create_view(db, "v", "TABLE t")
    db.sql("INSERT INTO t VALUES (1), (2); UPDATE t SET n = 3 WHERE n = 1")
    assert assert_equal(db, {"v": "TABLE t"}) == {"v"}
    if int(db.value("SHOW server_version_num")) >= 180000:
        db.sql("ALTER TABLE t ADD computed int GENERATED ALWAYS AS (3 * n) VIRTUAL")
        with pytest.raises(psycopg.errors.FeatureNotSupported, match='virtual generated column "computed"'):
            create_view(db, "w", "TABLE t")


def test_a_group_shows_a_key_that_one_of_its_rows_has(db):
    db.sql("CREATE TABLE t (n int, k numeric, span interval) USING tippy; INSERT INTO t VALUES (1, 1.0, '1 day')")
    queries = {"groups": "SELECT k, span, sum(10 / k) FROM t GROUP BY k, span HAVING k <> 0"}
    create_view(db, "groups", queries["groups"])
    for statement in (
        "SELECT",
        "INSERT INTO t VALUES (2, 1.000, '24 hours'), (3, 0, NULL)",
        "DELETE FROM t WHERE n = 1",
    ):
        db.sql(statement)
        wait_for_view(db, "groups")
    assert db.value("SELECT (k, span)::text FROM groups") == "(1.000,24:00:00)"
    assert_equal(db, queries)


def test_a_join_meets_only_rows_that_were_there_together(db):
    db.sql("CREATE TABLE a USING tippy AS SELECT 1 AS k, 1 AS x; CREATE TABLE b USING tippy AS SELECT 1 AS k, 2 AS y")
    query = "SELECT 10 / (x - y) AS ratio FROM a JOIN b USING (k)"
    create_view(db, "ratios", query)
    assert_equal(db, {"ratios": query})
    db.sql("UPDATE a SET x = 2; UPDATE b SET y = 1")
    assert_equal(db, {"ratios": query})


def test_names_and_queries_are_taken_as_sql_has_them(db):
    db.sql("CREATE SCHEMA \"A b\"; CREATE TABLE t USING tippy AS SELECT 'it''s' AS \"x y\"")
    name = '"A b"."v; DROP TABLE t"'
    create_view(db, name, '/* a */ SELECT "x y" FROM t; -- b')
    wait_for_view(db, name)
    with db.connect() as session:
        assert as_text(session, f"TABLE {name}") == as_text(session, "TABLE t")
    assert db.column("SELECT name FROM tippy.views") == [name]
    db.sql("SELECT tippy.drop_view(%s)", [name])
    assert db.sql("TABLE tippy.views") == []


REFUSED = {
    "SELECT * FROM t LEFT JOIN u USING (n)": "LEFT JOIN",
    "SELECT * FROM t FULL JOIN u USING (n)": "FULL JOIN",
    "SELECT t.n FROM t, u": "CROSS JOIN",
    "SELECT t.n FROM t JOIN u ON t.n < u.n": "not an equi-join",
    "SELECT t.n FROM t JOIN u ON t.n = u.n OR t.n = 1": "not an equi-join",
    "SELECT DISTINCT n FROM t": "DISTINCT",
    "SELECT count(DISTINCT n) FROM t": "count with DISTINCT",
    "SELECT array_agg(n) FROM t": "aggregate array_agg",
    "SELECT sum(n ORDER BY n) FROM t": "sum with ORDER BY",
    "SELECT n FROM t ORDER BY n": "ORDER BY",
    "SELECT n FROM t LIMIT 1": "LIMIT",
    "SELECT n FROM t OFFSET 1": "OFFSET",
    "SELECT rank() OVER () FROM t": "window function",
    "SELECT n FROM t UNION ALL SELECT n FROM u": "UNION",
    "SELECT n FROM t EXCEPT SELECT n FROM u": "EXCEPT",
    "WITH w AS (TABLE t) TABLE w": "WITH",
    "SELECT n FROM t WHERE n IN (SELECT n FROM u)": "subquery",
    "SELECT n FROM (TABLE t) s": "subquery",
    "SELECT n FROM t GROUP BY ROLLUP (n)": "ROLLUP",
    "SELECT grouping(n) FROM t GROUP BY n": "GROUPING",
    "SELECT n::money FROM t GROUP BY 1": "stable function",
    "SELECT n::bit(3) FROM t GROUP BY 1": "GROUP BY on type bit",
    "SELECT generate_series(1, count(*)) FROM t": "set-returning function",
    "SELECT n FROM t FOR UPDATE": "FOR UPDATE",
    "SELECT n FROM t TABLESAMPLE SYSTEM (50)": "TABLESAMPLE",
    "SELECT random() FROM t": r"volatile function random\(\)",
    "SELECT n FROM t WHERE at > now()": r"stable function now\(\)",
    "SELECT n FROM t WHERE at > current_timestamp": "(?i)current_timestamp",
    "SELECT at::date FROM t": "stable function",
    "SELECT unmarked(n) FROM t": "volatile function unmarked",
    "SELECT marked(n) FROM t": r"stable function now\(\)",
    "SELECT marked(random()::int, at) FROM t": "volatile function random",
    "SELECT 'at ' || at FROM t": "stable function",
    "SELECT r.* FROM t, jsonb_to_record('{}') AS r (day date)": "stable function date_in",
    "SELECT ctid AS place FROM t": "system column",
    "SELECT t FROM t": "whole-row",
    "SELECT 1": "no table",
    "TABLE plain": '"plain", which is not a tippy table',
    "TABLE fleeting": 'unlogged table "fleeting"',
    "TABLE other": 'another view, "other"',
    "DELETE FROM t": "one SELECT",
    "TABLE t; TABLE u": "one SELECT",
    "": "one SELECT",
}


def test_all_else_is_refused_by_name(db):
    with db.connect() as session:
        session.sql(
            """CREATE TABLE t (n int, at timestamptz) USING tippy;
               CREATE TABLE u (n int) USING tippy;
               CREATE TABLE plain (n int);
               CREATE UNLOGGED TABLE fleeting (n int) USING tippy;
               CREATE VIEW other AS TABLE t;
               CREATE FUNCTION marked(n int, at timestamptz DEFAULT now()) RETURNS int IMMUTABLE RETURN n;
               CREATE FUNCTION unmarked(n int) RETURNS int RETURN n"""
        )
        for query, construct in REFUSED.items():
            with pytest.raises(psycopg.errors.FeatureNotSupported, match=construct):
                create_view(session, "v", query)
        assert session.sql("TABLE tippy.views") == []
