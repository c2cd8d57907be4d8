"""Far work runs as the caller, and users' names and values stay what they are."""

import pytest
from psycopg import sql

from route.helpers import KEYED, fails_with


@pytest.fixture(scope="module")
def letters(nodes):
    for node in nodes:
        node.sql("CREATE ROLE route_reader LOGIN")
    nodes["sg1"].sql(f"CREATE TABLE letters ({KEYED}, tenant text, body text, secret text) USING tippy")
    query = "INSERT INTO letters (tenant, body, secret) VALUES (%s, 'hello', 's') RETURNING id"
    yield {tenant: nodes["va1"].value(query, [tenant]) for tenant in ("red", "blue")}
    nodes["sg1"].sql("DROP TABLE letters CASCADE")
    for node in nodes:
        node.sql("DROP ROLE route_reader")


def test_privileges_and_policies(nodes, letters):
    with nodes["sg1"].connect(user="route_reader") as session:
        for query in ("SELECT body FROM letters", f"DELETE FROM letters WHERE id = '{letters['red']}'"):
            with fails_with("42501"):
                session.sql(query)

        nodes["sg1"].sql("GRANT SELECT (id, body), UPDATE (body) ON letters TO route_reader")
        nodes["sg1"].sql("ALTER TABLE letters ENABLE ROW LEVEL SECURITY")
        nodes["sg1"].sql("CREATE POLICY own ON letters USING (tenant = current_setting('app.tenant'))")
        session.sql("SET app.tenant = 'red'")
        assert session.column("SELECT id FROM letters") == [letters["red"]]
        assert session.value("SELECT count(*) FROM letters") == 1
        nodes["sg1"].sql("CREATE POLICY login ON letters AS RESTRICTIVE USING (session_user = 'route_reader')")
        assert session.value("SELECT count(*) FROM letters") == 1
        assert session.sql("SELECT body FROM letters WHERE id = %s", [letters["blue"]]) == []
        assert session.column("UPDATE letters SET body = current_user RETURNING body") == ["route_reader"]
        with fails_with("42501"):
            session.sql("SELECT secret FROM letters WHERE id = %s", [letters["red"]])


def test_a_policy_may_read_any_table(nodes, letters):
    nodes["sg1"].sql(
        """
        CREATE TABLE grants (tenant text, who name) USING tippy;
        CREATE TABLE memos (tenant text, n int, seen bool) USING tippy;
        GRANT SELECT ON grants TO route_reader;
        GRANT SELECT (tenant, n), UPDATE (seen) ON memos TO route_reader;
        ALTER TABLE memos ENABLE ROW LEVEL SECURITY;
        CREATE POLICY granted ON memos USING (tenant IN (SELECT tenant FROM grants WHERE who = current_user))
        """
    )
    nodes["va2"].sql("INSERT INTO grants VALUES ('red', 'route_reader')")
    nodes["va1"].sql("INSERT INTO memos VALUES ('red', 1), ('blue', 0)")
    with nodes["sg1"].connect(user="route_reader") as session:
        assert session.column("SELECT tenant FROM memos WHERE 1 / n = 1") == ["red"]
        assert session.value("SELECT count(*) FROM memos") == 1
        assert session.execute("UPDATE memos SET seen = true").rowcount == 1
        for query in ("SELECT seen FROM memos", "UPDATE memos SET n = 2", "DELETE FROM memos"):
            with fails_with("42501"):
                session.sql(query)
    nodes["sg1"].sql("DROP TABLE memos, grants")


def test_a_membership_counts_only_on_its_node(nodes, letters):
    nodes["sg1"].sql(f"CREATE TABLE drafts ({KEYED}, n int) USING tippy; GRANT pg_write_all_data TO route_reader")
    key = nodes["va1"].value("INSERT INTO drafts (n) VALUES (1) RETURNING id")
    for query in ("UPDATE drafts SET id = DEFAULT", f"WITH new AS (INSERT INTO drafts VALUES ('{key}')) SELECT 1"):
        with fails_with("42501", "drafts"):
            nodes["sg1"].sql(query, user="route_reader")
    nodes["sg1"].sql("DROP TABLE drafts; REVOKE pg_write_all_data FROM route_reader")


def test_a_view_lends_its_owners_rights(nodes, letters):
    nodes["sg1"].sql("CREATE VIEW secrets AS SELECT id, secret FROM letters; GRANT SELECT ON secrets TO route_reader")
    assert nodes["sg1"].column("SELECT secret FROM secrets", user="route_reader") == ["s", "s"]
    assert nodes["sg1"].value("SELECT secret FROM secrets WHERE id = %s", [letters["red"]], user="route_reader") == "s"


def test_so_does_a_view_of_a_table_in_a_private_schema(nodes, letters):
    nodes["sg1"].sql("CREATE SCHEMA route_private; CREATE TABLE route_private.t (n int) USING tippy")
    nodes["va1"].sql("INSERT INTO route_private.t VALUES (7)")
    nodes["sg1"].sql("CREATE VIEW window_on_t AS TABLE route_private.t; GRANT SELECT ON window_on_t TO route_reader")
    assert nodes["sg1"].value("SELECT n FROM window_on_t WHERE n > 0", user="route_reader") == 7
    nodes["sg1"].sql("DROP SCHEMA route_private CASCADE")


def test_a_role_that_a_peer_lacks(nodes, letters):
    with nodes["sg1"].connect() as session:
        session.sql("BEGIN; CREATE ROLE route_newcomer SUPERUSER; SET ROLE route_newcomer")
        with fails_with("42704", "Create the role on every node"):
            session.sql("TABLE letters")
        session.sql("ROLLBACK")


def test_ordinary_roles_cannot_pose_as_peers(nodes, letters):
    with fails_with("42501"):
        nodes["sg1"].sql("SELECT tippy.serve('')", user="route_reader")


def test_a_trigger_fires_once_and_keeps_the_callers_role(nodes, letters):
    nodes["sg1"].sql(
        f"""
        CREATE TABLE stamped ({KEYED}, n int, who text) USING tippy;
        GRANT ALL ON stamped TO route_reader;
        CREATE FUNCTION route_stamp() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            RAISE NOTICE 'stamping';
            new.n = new.n + 1; new.who = current_user; RETURN new;
        END $$;
        CREATE TRIGGER stamp BEFORE UPDATE ON stamped FOR EACH ROW EXECUTE FUNCTION route_stamp()
        """
    )
    nodes["va1"].sql("INSERT INTO stamped (n) VALUES (0)")
    notices = []
    with nodes["sg1"].connect(user="route_reader") as session:
        session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        assert session.sql("UPDATE stamped SET n = 10 RETURNING n, who") == [(11, "route_reader")]
    assert notices == ["stamping"]
    nodes["sg1"].sql("DROP TABLE stamped")


def test_after_triggers_see_all_the_rows_that_were_sent(nodes):
    nodes["sg1"].sql(
        """
        CREATE TABLE entries (book tippy.key, amount int) USING tippy;
        CREATE FUNCTION route_balanced() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT (SELECT sum(amount) FROM entries WHERE book = new.book) = 0;
            RETURN NULL;
        END $$;
        CREATE TRIGGER balanced AFTER INSERT OR UPDATE ON entries FOR EACH ROW EXECUTE FUNCTION route_balanced()
        """
    )
    book = nodes["va1"].value("SELECT tippy.next_key()")
    nodes["sg1"].sql("INSERT INTO entries VALUES (%s, 1), (%s, -1)", [book, book])
    for query in ("INSERT INTO entries VALUES (%s, 1)", "UPDATE entries SET amount = 3 WHERE book = %s"):
        with fails_with("P0004"):
            nodes["sg1"].sql(query, [book])
    assert nodes["sg2"].column("SELECT amount FROM entries ORDER BY amount") == [-1, 1]


def test_names_and_values_stay_names_and_values(nodes):
    table, column = sql.Identifier('a"; DROP TABLE x; --'), sql.Identifier("é'\\ $1")
    text = 'it\'s \\ a "ñ"; --$1'
    nodes["sg1"].sql(
        sql.SQL("CREATE TABLE {} (id tippy.key, {} text UNIQUE, day date, f float8) USING tippy").format(table, column)
    )
    key = nodes["va1"].value("SELECT tippy.next_key()")
    with nodes["sg1"].connect(client_encoding="LATIN1") as session:
        session.sql("SET DateStyle = 'SQL, DMY'; SET extra_float_digits = -10; SET standard_conforming_strings = off")
        session.sql(
            sql.SQL("INSERT INTO {} VALUES ({}, {}, '02/01/2026', 0.1234567890123)").format(table, str(key), text)
        )
        query = "SELECT {column}, day::text FROM {} WHERE {column} = {} AND day = '02/01/2026' AND f = 0.1234567890123"
        for ending in ("", f" AND id = '{key}'"):
            assert session.sql(sql.SQL(query + ending).format(table, text, column=column)) == [(text, "02/01/2026")]


def test_the_far_nodes_own_settings_change_nothing(make_cluster):
    near, far = make_cluster({"east": ["near"], "west": ["far"]})
    near.sql(f"CREATE TABLE t ({KEYED}, word text, at timestamptz, shown text) USING tippy")
    far.sql(
        """CREATE SCHEMA decoy;
           CREATE TABLE decoy.t (LIKE t);
           CREATE FUNCTION decoy.upper(text) RETURNS text IMMUTABLE RETURN 'decoy'"""
    )
    key = far.value("SELECT tippy.next_key()")
    far.reload({"search_path": "decoy, pg_catalog", "DateStyle": "SQL, DMY", "TimeZone": "Asia/Tokyo"})

    # These are the server's, so the session has set nothing that differs from its defaults.
    near.reload({"DateStyle": "ISO, MDY", "TimeZone": "America/Lima"})
    with near.connect() as session:
        session.sql(f"INSERT INTO t VALUES ('{key}', 'tea', '02/01/2026 23:00')")
        for ending in ("", f" AND id = '{key}'"):
            rows = f"WHERE upper(word) = 'TEA' AND at::date = '02/01/2026'{ending}"
            assert session.column(f"SELECT at::text FROM t {rows}") == ["2026-02-01 23:00:00-05"]
            update = f"UPDATE t SET shown = upper(word) || ' ' || at {rows} RETURNING shown"
            assert session.column(update) == ["TEA 2026-02-01 23:00:00-05"]
    assert far.sql("SELECT primary_node FROM tippy.held_rows('public.t')") == [("far",)]


def test_an_extensions_operators_keep_their_meaning(nodes):
    for node in nodes:
        node.sql("CREATE EXTENSION citext")
    nodes["sg1"].sql(f"CREATE TABLE folded ({KEYED}, e citext) USING tippy")
    key = nodes["va1"].value("INSERT INTO folded (e) VALUES ('Abc') RETURNING id")
    for condition in [
        "e = 'ABC'",
        "e IS NOT DISTINCT FROM 'ABC'",
        "nullif(e, 'ABC') IS NULL",
        "CASE e WHEN 'ABC' THEN true END",
        "(e, 1) > ('ABC', 0) AND (e, 1) < ('ABC', 2)",
        "(e, 1) IN (SELECT 'ABC'::citext, 1)",
        "EXISTS (SELECT FROM (SELECT e) a JOIN (SELECT 'ABC'::citext AS e) b USING (e))",
    ]:
        for ending in ("", f" AND id = '{key}'"):
            assert nodes["sg1"].value(f"SELECT count(*) FROM folded WHERE {condition}{ending}") == 1, condition
    assert nodes["sg1"].sql("DELETE FROM folded WHERE e IS DISTINCT FROM 'ABC' RETURNING e") == []
    nodes["sg1"].sql("DROP TABLE folded")
    for node in nodes:
        node.sql("DROP EXTENSION citext")


def test_a_row_that_the_client_cannot_be_sent_is_not_committed(nodes):
    nodes["sg1"].sql(f"CREATE TABLE words ({KEYED}, word text) USING tippy")
    key = nodes["va1"].value("INSERT INTO words (word) VALUES ('old') RETURNING id")
    with fails_with("22P05"):
        nodes["sg1"].sql(f"UPDATE words SET word = chr(20000) WHERE id = '{key}' RETURNING *", client_encoding="LATIN1")
    assert nodes["va1"].value("SELECT word FROM words") == "old"
