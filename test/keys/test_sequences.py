"""The functions and statements of sequences, and dumps of them."""

import pytest

from harness import wait_until
from keys.helpers import copy_in, insert_on_each, remote_calls
from route.helpers import fails_with, outcome

# Run on one node, these must all come out as on a single server.
SCRIPT = """
    CREATE TABLE t (id serial PRIMARY KEY, v text)
    CREATE TABLE u (id bigint GENERATED ALWAYS AS IDENTITY (START 10 INCREMENT 5) PRIMARY KEY, v text)
    CREATE TEMPORARY TABLE scratch (id serial) USING heap
    SELECT pg_get_serial_sequence('t', 'id'), pg_get_serial_sequence('u', 'id')
    SELECT column_default FROM information_schema.columns WHERE table_schema = 'k'
    SELECT last_value, is_called FROM u_id_seq
    SELECT last_value FROM pg_sequences WHERE schemaname = 'k'
    SELECT currval('t_id_seq')
    SELECT lastval()
    INSERT INTO t (v) VALUES ('a'), ('b') RETURNING id
    INSERT INTO u (v) SELECT v FROM t RETURNING id
    SELECT currval('t_id_seq'), lastval()
    INSERT INTO scratch DEFAULT VALUES
    SELECT lastval(), nextval('t_id_seq'::text), lastval()
    SELECT s.last_value, is_called FROM t JOIN t_id_seq s ON true
    SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = 'k'
    INSERT INTO u VALUES (1, 'refused')
    UPDATE u SET id = DEFAULT WHERE v = 'a' RETURNING id
    MERGE INTO u USING (VALUES ('c')) AS s (v) ON u.v = s.v WHEN NOT MATCHED THEN INSERT (v) VALUES (s.v)
    CREATE FUNCTION inlined() RETURNS bigint LANGUAGE sql AS $$ SELECT NextVal('t_id_seq') $$
    CREATE FUNCTION parsed() RETURNS bigint LANGUAGE sql RETURN nextval('t_id_seq')
    CREATE FUNCTION simple() RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN RETURN nextval('t_id_seq'); END $$
    CREATE PROCEDURE store(id bigint) LANGUAGE sql AS $$ INSERT INTO t VALUES (id) $$
    SELECT inlined(), parsed(), simple()
    CALL store(nextval('t_id_seq'))
    PREPARE p (int) AS SELECT $1
    EXECUTE p (nextval('t_id_seq'))
    SELECT setval('t_id_seq', 100), currval('t_id_seq'), nextval('t_id_seq')
    SELECT setval('t_id_seq', 15000, false), currval('t_id_seq')
    SELECT last_value, is_called FROM t_id_seq
    SELECT nextval('t_id_seq')
    SELECT setval('t_id_seq', 700000), nextval('t_id_seq'), nextval('t_id_seq')
    SELECT setval('t_id_seq', 0)
    SELECT setval(pg_get_serial_sequence('t', 'id'), coalesce(max(id), 1), max(id) IS NOT NULL) FROM t
    INSERT INTO t (v) VALUES ('after reset') RETURNING id
    BEGIN
    ALTER SEQUENCE t_id_seq RESTART WITH 500
    INSERT INTO t (v) VALUES ('undone') RETURNING id
    ROLLBACK
    INSERT INTO t (v) VALUES ('after rollback') RETURNING id
    ALTER SEQUENCE t_id_seq RESTART
    INSERT INTO t (v) VALUES ('duplicate')
    ALTER TABLE u ALTER id RESTART WITH 1000
    INSERT INTO u (v) VALUES ('restarted') RETURNING id
    ALTER TABLE u ALTER id SET INCREMENT 2
    ALTER TABLE u ALTER id SET MAXVALUE 100
    ALTER SEQUENCE u_id_seq RENAME TO renamed
    SELECT nextval('renamed')
    SELECT * FROM t, u
    TRUNCATE t, u RESTART IDENTITY
    WITH a AS (INSERT INTO t DEFAULT VALUES RETURNING id) INSERT INTO u (v) SELECT id FROM a RETURNING *
    BEGIN READ ONLY
    SELECT nextval('t_id_seq')
    ROLLBACK
    GRANT USAGE ON SCHEMA k TO pg_monitor
    GRANT INSERT ON t, u TO pg_monitor
    SET ROLE pg_monitor
    INSERT INTO u (v) VALUES ('needs no privilege')
    INSERT INTO t (v) VALUES ('needs one')
    SELECT nextval('renamed')
    SELECT setval('renamed', 5)
    SELECT currval('renamed')
    SELECT lastval()
    SELECT last_value FROM renamed
    RESET ROLE
    DISCARD SEQUENCES
    SELECT currval('t_id_seq')
    SELECT lastval()
"""


def test_one_node_behaves_as_one_server(nodes, db):
    with nodes["va1"].connect() as session, db.connect() as oracle:
        session.sql("SET default_table_access_method = tippy")
        oracle.sql("CREATE SCHEMA k; SET search_path = k")
        for statement in SCRIPT.strip().splitlines():
            assert outcome(session, statement) == outcome(oracle, statement), statement


def test_a_far_row_draws_where_the_statement_runs(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, m serial) USING tippy")
    far = nodes["va1"].value("INSERT INTO t DEFAULT VALUES RETURNING id")
    with nodes["sg1"].connect() as session:
        assert session.sql(f"UPDATE t SET n = DEFAULT, m = DEFAULT WHERE id = {far} RETURNING n, m") == [(1, 1)]
        assert session.sql(f"INSERT INTO t (id) VALUES ({far + 1}) RETURNING n, m, lastval()") == [(2, 2, 2)]
        assert session.value(f"SELECT currval('t_n_seq') FROM t WHERE id = {far}") == 2


def test_copy_keeps_its_checks(nodes):
    nodes["sg1"].sql(
        """
        CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text, w text) USING tippy;
        GRANT USAGE ON SCHEMA k TO pg_monitor; GRANT INSERT (v) ON t TO pg_monitor
        """
    )
    with nodes["sg1"].connect() as session:
        assert copy_in(session, "COPY t (v) FROM STDIN WHERE v <> 'b'", "abc") == 2
        assert session.sql("SELECT id, v, lastval() FROM t ORDER BY id") == [(1, "a", 3), (3, "c", 3)]
        with fails_with("25006"), session.transaction():
            session.sql("SET TRANSACTION READ ONLY")
            copy_in(session, "COPY t (v) FROM STDIN", "d")
        session.sql("SET ROLE pg_monitor")
        assert copy_in(session, "COPY t (v) FROM STDIN", "d") == 1
        with fails_with("42501"):
            copy_in(session, "COPY t (w) FROM STDIN", "e")
        with fails_with("42501"):
            session.sql("COPY t (v) FROM 'PG_VERSION'")
        nodes["sg1"].sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
        with fails_with("0A000"):
            copy_in(session, "COPY t (v) FROM STDIN", "f")


@pytest.mark.parametrize("value", [5, 25_000, 900_000])
def test_setval_reaches_every_node(nodes, value):
    nodes["sg1"].sql("CREATE TABLE t (id serial PRIMARY KEY, v text) USING tippy")
    nodes["va2"].sql(f"SELECT setval('t_id_seq', {value})")
    ids = insert_on_each(nodes, "t", 2)
    assert ids["va2"][0] == value + 1
    assert min(min(drawn) for drawn in ids.values()) > value
    assert nodes["sg2"].value("SELECT last_value FROM t_id_seq") == nodes["sg2"].value("SELECT max(id) FROM t")
    with nodes["va2"].connect() as session:
        # The server's count would include its workers' calls after the schema change.
        session.sql("INSERT INTO t (v) VALUES ('near')")
        assert session.value("SELECT tippy.round_trips()") == 0


@pytest.mark.slow
def test_repeated_resets_do_not_inflate_ids(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id serial PRIMARY KEY, v text) USING tippy")
    for _ in range(10):
        insert_on_each(nodes, "t")
        nodes["sg2"].sql("SELECT setval('t_id_seq', max(id)) FROM t")
    assert nodes["sg1"].value("SELECT max(id) FROM t") < 10 * 4 * 15_000


def test_what_cannot_be_shared_is_refused(nodes):
    node = nodes["sg1"]
    with fails_with("0A000", "CYCLE"):
        node.sql("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (CYCLE)) USING tippy")
    node.sql("CREATE TABLE t (id serial) USING tippy; INSERT INTO t DEFAULT VALUES; CREATE SEQUENCE s")
    with fails_with("0A000", "CYCLE"):
        node.sql("ALTER SEQUENCE t_id_seq CYCLE")
    with fails_with("0A000", "has rows"):
        node.sql("ALTER TABLE t ADD n int DEFAULT nextval('s')")

    node.sql("CREATE TABLE mine (id serial) USING heap; CREATE TABLE ours (LIKE mine INCLUDING DEFAULTS) USING tippy")
    with fails_with("0A000", "one node only"):
        node.sql("TRUNCATE mine RESTART IDENTITY")

    # A call that tippy cannot redirect must not issue a value.
    node.sql("CREATE TABLE own (n int CHECK (n < nextval('t_id_seq'))) USING heap")
    with fails_with("2200H"):
        node.sql("INSERT INTO own VALUES (0)")


def test_a_dropped_sequence_leaves_nothing_behind(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id serial PRIMARY KEY) USING tippy")
    token = nodes["sg1"].value("SELECT token FROM tippy.key_sources WHERE relid = 't'::regclass")
    key = f"/tippy/postgres:sequences/{token % 2**64:016x}"
    assert nodes.etcd.ctl("get", key)
    nodes["sg1"].sql("CREATE TABLE later () USING tippy")
    nodes["sg1"].sql("DROP TABLE t")
    query = "SELECT FROM tippy.sequence_blocks WHERE token = %s"
    wait_until(lambda: not any(node.sql(query, [token]) for node in nodes), "the copies to go")
    wait_until(lambda: not nodes.etcd.ctl("get", key), "the record to go")


def test_a_dump_restores_anywhere(nodes, db):
    for table, key in (("t", "serial"), ("u", "bigint GENERATED ALWAYS AS IDENTITY"), ("unused", "serial")):
        nodes["sg1"].sql(f"CREATE TABLE {table} (id {key} PRIMARY KEY, v text) USING tippy")
    highest = {table: max(max(ids) for ids in insert_on_each(nodes, table, 3).values()) for table in "tu"}
    dump = nodes["sg2"].run("pg_dump", "--schema=k").stdout
    assert "tippy." not in dump
    nodes["sg1"].sql("DROP SCHEMA k CASCADE")

    for target in (db, nodes["va1"]):
        target.psql(dump)
        for table, value in (highest | {"unused": 0}).items():
            assert target.value(f"INSERT INTO k.{table} DEFAULT VALUES RETURNING id") == value + 1
    for node in nodes:
        with node.connect() as session:
            assert remote_calls(session, "INSERT INTO t DEFAULT VALUES", "INSERT INTO u DEFAULT VALUES") == 0
            assert session.value("SELECT v FROM t WHERE id = 2") == "new"
    assert nodes["sg1"].value("SELECT count(DISTINCT id) FROM t") == 17
