"""Which nodes a statement asks, and how often it waits for them."""

import contextlib

import pytest

from harness import wait_until
from harness.processes import stopped_process
from route.helpers import KEYED, explain, primary_of


@pytest.fixture(scope="module")
def keys(nodes):
    nodes["sg1"].sql(f"CREATE TABLE notes ({KEYED}, body text, n int) USING tippy")
    nodes["sg1"].sql("CREATE TABLE marks (note tippy.key, who text, PRIMARY KEY (note, who)) USING tippy")
    nodes["sg1"].sql(f"CREATE TABLE accounts ({KEYED}, email text UNIQUE) USING tippy")
    query = "INSERT INTO notes (body, n) VALUES (%s, 0) RETURNING id"
    return {node.name: node.value(query, [f"from {node.name}"]) for node in nodes}


def nodes_in(plan):
    if "Nodes" in plan:
        return plan["Nodes"]
    return [name for child in plan.get("Plans", []) for name in nodes_in(child)]


def round_trips(node, run):
    with node.connect() as session:
        before = session.value("SELECT tippy.round_trips()")
        run(session)
        return session.value("SELECT tippy.round_trips()") - before


def test_an_insert_is_homed_at_its_writer(nodes, keys):
    for name in keys:
        assert primary_of(nodes, "notes", f"%from {name}%") == [name]


def test_a_row_follows_its_home_column(nodes, keys):
    nodes["sg1"].sql("INSERT INTO marks VALUES (%s, 'follower')", [keys["va2"]])
    assert primary_of(nodes, "marks", "%follower%") == ["va2"]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM notes WHERE id = '{}'",
        "SELECT count(who) FROM notes LEFT JOIN marks ON note = id WHERE id = '{}'",
        "UPDATE notes SET n = n + 1 WHERE id = '{}'",
        "DELETE FROM marks WHERE note = '{}' AND who = 'nobody'",
    ],
)
def test_a_key_leads_to_one_node(nodes, keys, query):
    far = explain(nodes["sg1"], query.format(keys["va1"]))
    assert (nodes_in(far), far["Round Trips"]) == (["va1"], 1)
    assert explain(nodes["sg1"], query.format(keys["sg1"]))["Round Trips"] == 0


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT * FROM notes ORDER BY body LIMIT 50", 4),
        ("SELECT max(n), count(*) FROM notes", 1),
        ("SELECT * FROM notes a JOIN notes b USING (body)", 4),
    ],
)
def test_all_nodes_are_asked_at_once(nodes, keys, query, rows):
    plan = explain(nodes["sg1"], query)
    assert (set(nodes_in(plan)), plan["Round Trips"], plan["Actual Rows"]) == (set(keys), 1, rows)


def test_far_nodes_filter_cut_and_aggregate_their_rows(nodes):
    nodes["sg1"].sql("CREATE TABLE bulk (n int, pad text) USING tippy")
    for name in ("va1", "va2"):
        nodes[name].sql("INSERT INTO bulk SELECT n, repeat(md5(n::text), 8) FROM generate_series(1, 20000) n")

    # Even the narrow column is too much for one answer.
    assert explain(nodes["sg1"], "SELECT n FROM bulk")["Round Trips"] > 1
    for query, rows in [
        ("SELECT * FROM bulk WHERE n % 10000 = 7", 4),
        ("SELECT * FROM bulk ORDER BY n DESC LIMIT 50", 50),
        ("SELECT n % 3, count(*), avg(n), max(pad) FROM bulk GROUP BY 1", 3),
    ]:
        plan = explain(nodes["sg1"], query)
        assert (plan["Round Trips"], plan["Actual Rows"]) == (1, rows), query


@pytest.mark.parametrize(("name", "trips"), [("sg1", 0), ("va1", 1)])
def test_a_row_is_read_updated_and_deleted_by_its_key(nodes, keys, name, trips):
    key = nodes[name].value("INSERT INTO notes (body) VALUES ('brief') RETURNING id")
    for query in (
        "SELECT body FROM notes WHERE id = %s",
        "UPDATE notes SET n = 1 WHERE id = %s RETURNING body",
        "DELETE FROM notes WHERE id = %s RETURNING body",
    ):

        def run(session, query=query):
            assert session.column(query, [key]) == ["brief"]

        assert round_trips(nodes["sg1"], run) == trips, query


@pytest.mark.parametrize("extended", [False, True])
def test_a_lone_far_write_takes_its_commit_along(nodes, keys, extended):
    for query in ("UPDATE notes SET n = n + 1 WHERE id = %s RETURNING n", "INSERT INTO marks VALUES (%s, random())"):
        arguments = (query, [keys["va1"]]) if extended else (query % f"'{keys['va1']}'",)
        assert round_trips(nodes["sg1"], lambda session, arguments=arguments: session.sql(*arguments)) == 1


@pytest.mark.parametrize(
    ("query", "rows", "alone"),
    [
        ("SELECT body FROM notes WHERE id = %s", 1, True),
        ("SELECT body FROM notes WHERE id = %s FOR SHARE", 1, False),
        ("SELECT body, generate_series(1, 50000) FROM notes WHERE id = %s", 50000, False),
        ("SELECT body FROM notes, generate_series(1, 50000) WHERE id = %s", 50000, False),
    ],
)
def test_a_lone_read_by_key_leaves_nothing_to_roll_back(nodes, keys, query, rows, alone):
    links = "FROM pg_stat_activity WHERE application_name = 'tippy link from sg1' AND query !~ '^$|set_config'"
    last_command = f"SELECT (array_agg(query ORDER BY query_start DESC))[1] {links} HAVING bool_and(state = 'idle')"
    wait_until(lambda: not nodes["va1"].sql(f"SELECT {links} AND state <> 'idle'"), "earlier transactions to end")
    assert len(nodes["sg1"].sql(query, [keys["va1"]])) == rows
    [command] = wait_until(lambda: nodes["va1"].column(last_command), "the far transaction to end")
    assert (command == "SELECT tippy.serve($1)") == alone


def test_a_write_after_such_a_read_is_still_part_of_its_transaction(nodes, keys):
    with nodes["sg1"].connect() as session, pytest.raises(Exception, match="division by zero"), session.pipeline():
        session.execute("SELECT n FROM notes WHERE id = %s", [keys["va1"]])
        session.execute("UPDATE notes SET n = -1 WHERE id = %s", [keys["va1"]])
        session.execute("SELECT 1 / 0")
    assert nodes["va1"].value("SELECT n FROM notes WHERE id = %s", [keys["va1"]]) >= 0


@pytest.mark.parametrize("how", ["string", "pipeline", "function"])
def test_a_write_that_is_not_alone_does_not(nodes, keys, how):
    update = f"UPDATE notes SET n = -1 WHERE id = '{keys['va1']}'"
    with nodes["sg1"].connect() as session, pytest.raises(Exception, match="division by zero"):
        if how == "string":
            session.sql(f"{update}; SELECT 1 / 0")
        elif how == "function":
            session.sql(f"PREPARE p AS {update}")
            session.sql("DO $$ BEGIN EXECUTE 'EXECUTE p'; PERFORM 1 / 0; END $$")
        else:
            with session.pipeline():
                session.execute(update)
                session.execute("SELECT 1 / 0")
    assert nodes["va1"].value("SELECT n FROM notes WHERE id = %s", [keys["va1"]]) >= 0


def test_only_a_unique_key_without_the_home_column_asks_other_nodes(nodes, keys):
    assert round_trips(nodes["sg1"], lambda session: session.sql("INSERT INTO accounts DEFAULT VALUES")) == 0
    assert round_trips(nodes["sg1"], lambda session: session.sql("INSERT INTO accounts (email) VALUES ('a')")) == 1


def test_a_unique_key_stays_in_the_region_that_has_it(make_cluster):
    cluster = make_cluster({"sg": ["sg1", "sg2"], "va": ["va1"]}, round_trip_ms=1)
    here = cluster["sg1"]
    here.sql(f"CREATE TABLE users ({KEYED}, email text, n int DEFAULT 0, friend uuid) USING tippy")
    here.sql("CREATE UNIQUE INDEX ON users (lower(email))")
    for node in cluster:
        node.sql("INSERT INTO users (email) VALUES (%s)", [node.name.upper()])
    here.sql("UPDATE users SET friend = (SELECT id FROM users WHERE email = 'SG2')")

    cluster.wan.cut()
    for name in ("sg1", "sg2"):
        by_key = f"lower(email) = '{name}'"
        assert here.column(f"UPDATE users SET n = n + 1 WHERE {by_key} RETURNING n") == [1]
        assert here.column(f"SELECT n FROM users WHERE {by_key} FOR UPDATE") == [1]
        join = f"SELECT f.email FROM (SELECT * FROM users WHERE {by_key}) u JOIN users f ON f.id = u.friend"
        assert here.column(join) == ["SG2"]
    assert explain(here, "SELECT n FROM users WHERE lower(email) = 'sg1'")["Round Trips"] == 0


def test_a_lone_far_write_by_unique_key_takes_its_commit_along(nodes, keys):
    nodes["sg1"].sql("CREATE TABLE handles (name text PRIMARY KEY, n int) USING tippy")
    nodes["va1"].sql("INSERT INTO handles VALUES ('a', 0)")
    nodes.wait_for_replication()
    here = next(nodes[name] for name in ("sg1", "sg2") if nodes[name].sql("SELECT FROM tippy.held_rows('handles')"))
    update = "UPDATE handles SET n = n + 1 WHERE name = 'a' RETURNING n"
    assert round_trips(here, lambda session: session.sql(update)) == 1

    # With its copies held back, the node guesses wrong.
    with contextlib.ExitStack() as stack:
        for pid in here.column("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy apply'"):
            stack.enter_context(stopped_process(pid))
        nodes["va2"].sql("DELETE FROM handles; INSERT INTO handles VALUES ('a', 10)")
        assert here.column(update) == [11]
        assert here.column("SELECT n FROM handles WHERE name = 'a'") == [11]


@pytest.mark.parametrize(("sizes", "trips"), [([1_000_000], 1), ([1_000_000, 5], 2), ([1_000_000] * 3, 2)])
def test_one_large_row_is_one_round_trip(nodes, sizes, trips):
    nodes["va1"].sql("CREATE TABLE IF NOT EXISTS blobs (body text) USING tippy; TRUNCATE blobs")
    nodes["va1"].sql("INSERT INTO blobs SELECT repeat('x', unnest(%s::int[]))", [sizes])

    def read(session):
        assert session.column("SELECT body FROM blobs") == ["x" * size for size in sizes]

    assert round_trips(nodes["sg1"], read) == trips


def test_large_results_stream(nodes):
    nodes["va1"].sql("CREATE TABLE big (n int, pad text) USING tippy")
    nodes["va1"].sql("INSERT INTO big SELECT g, repeat('x', 500) || g FROM generate_series(1, 60000) g")
    nodes["va2"].sql("INSERT INTO big VALUES (0, repeat('y', 20000000))")
    with nodes["sg1"].connect() as session, session.transaction():
        session.sql("DECLARE c CURSOR FOR SELECT n, pad FROM big WHERE n > 0")
        session.sql("MOVE 50000 c")
        held = session.value("SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name LIKE 'tippy%'")
        assert held < 20_000_000
        assert session.execute("MOVE ALL c").statusmessage == "MOVE 10000"
        assert session.value("SELECT pad FROM big WHERE n = 0") == "y" * 20_000_000
        assert len(session.sql("UPDATE big SET n = n + 1 WHERE n > 40000 RETURNING pad")) == 20000
