"""Partitioned and inherited tables give the answers of one server."""

import pytest

from route.helpers import explain, outcome

SCHEMA = """
CREATE TABLE events (room tippy.key, day int, n int, note text, UNIQUE (day, n)) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10) PARTITION BY HASH (n);
CREATE TABLE early_0 PARTITION OF early FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE early_1 PARTITION OF early FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE late (note text, gone int, n int, day int, room tippy.key);
ALTER TABLE late DROP COLUMN gone;
ALTER TABLE events ATTACH PARTITION late FOR VALUES FROM (10) TO (30);
CREATE INDEX ON events (n);
CREATE TABLE animals (name text, legs int);
CREATE TABLE birds (span int) INHERITS (animals);
"""

STATEMENTS = [
    "SELECT tableoid::regclass::text, events, * FROM events",
    "SELECT * FROM events WHERE room = {far}",
    "SELECT * FROM events WHERE day = 12 AND n = 12",
    "SELECT * FROM events WHERE day = (SELECT 3)",
    "SELECT n FROM events ORDER BY note DESC, n LIMIT 5 OFFSET 2",
    "SELECT count(*), avg(n), max(note) FROM events",
    "SELECT day / 3, sum(n) FROM events WHERE n > 4 GROUP BY 1 HAVING count(*) > 1",
    "SELECT count(*) FROM events WHERE day = 99",
    "SELECT count(*) FROM events WHERE day = 11",
    "SELECT a.n, b.note FROM events a JOIN events b USING (day, n) WHERE a.room = {near}",
    "SELECT n FROM events WHERE n > 30 FOR UPDATE",
    "SELECT legs, count(*) FROM animals GROUP BY legs",
    "SELECT name FROM animals ORDER BY legs, name LIMIT 3",
    "SELECT count(*) FROM ONLY animals",
    "UPDATE events SET note = note || '!' WHERE room = {far} RETURNING *",
    "UPDATE events SET note = NULL WHERE n % 3 = 0",
    "UPDATE events SET day = 29 - day RETURNING tableoid::regclass::text, n",
    "UPDATE events SET day = day + 5, room = {far} WHERE n < 30",
    "UPDATE events SET day = 99 WHERE room = {far}",
    "UPDATE events SET day = 0, n = 0",
    "UPDATE events SET note = name FROM ONLY animals WHERE legs = n",
    "UPDATE animals SET legs = n FROM events WHERE n = legs + 1 RETURNING name",
    "DELETE FROM events WHERE room = {far} RETURNING n",
    "DELETE FROM events USING animals WHERE legs = n",
    "INSERT INTO events SELECT room, day + 1, -n - 1 FROM events RETURNING n",
    "INSERT INTO events VALUES ({far}, 1, 1)",
    "MERGE INTO events USING generate_series(30, 50) g ON n = g WHEN MATCHED THEN UPDATE SET day = 29 - day"
    " WHEN NOT MATCHED THEN INSERT VALUES ({far}, g - 30, g)",
]


@pytest.fixture(scope="module")
def pair(nodes, shared_server):
    """Sessions on a heap database and on sg1, with the same rows, and keys of a near and a far node."""
    database = shared_server.create_database("route_parts")
    keys = [node.value("SELECT tippy.next_key()") for node in nodes]
    rows = "".join(f"{keys[n % 4]}\t{n % 20}\t{n}\tnote {n % 7}\n" for n in range(40))
    with database.connect() as heap, nodes["sg1"].connect() as session:
        for each, method in ((heap, "heap"), (session, "tippy")):
            each.sql(f"SET default_table_access_method = {method}; {SCHEMA}")
            with each.cursor().copy("COPY events FROM STDIN") as copy:
                copy.write(rows)
        for legs, node in enumerate(nodes):
            for each in (heap, node):
                each.sql(f"INSERT INTO animals VALUES ('a{legs}', {legs}); INSERT INTO birds VALUES ('b{legs}', 2)")
        yield heap, session, {"near": f"'{keys[0]}'", "far": f"'{keys[2]}'"}
    shared_server.drop_database("route_parts")


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("partitionwise", ["off", "on"])
def test_statement(pair, statement, partitionwise):
    *sessions, keys = pair
    settings = f"SET enable_partitionwise_join = {partitionwise}; SET enable_partitionwise_aggregate = {partitionwise}"
    script = ["BEGIN", settings, statement.format(**keys), "TABLE events", "TABLE animals", "ROLLBACK"]
    expected, actual = ([outcome(session, query) for query in script] for session in sessions)
    assert actual == expected
    assert not isinstance(expected[2], str) or expected[2].startswith("23")


@pytest.mark.parametrize(
    ("query", "sent"),
    [
        ("SELECT day, sum(n) FROM events GROUP BY day", "sum("),
        ("SELECT * FROM events ORDER BY n LIMIT 50", "LIMIT"),
        ("UPDATE events SET note = '' WHERE room = {far} AND n < 0", "UPDATE"),
    ],
)
def test_work_is_sent_to_all_partitions_at_once(pair, query, sent):
    _, session, keys = pair
    query = query.format(**keys)
    assert explain(session, query)["Round Trips"] == 1
    remote = [line for line in session.column(f"EXPLAIN (VERBOSE) {query}") if "Remote SQL" in line]
    assert remote
    assert all(sent in line for line in remote)


def test_privileges_and_policies_are_the_parents(nodes, pair):
    for node in nodes:
        node.sql("CREATE ROLE route_visitor LOGIN")
    nodes["sg1"].sql(
        """
        GRANT SELECT, UPDATE ON events TO route_visitor;
        ALTER TABLE events ENABLE ROW LEVEL SECURITY;
        CREATE POLICY some_days ON events USING (day IN (2, 14))
        """
    )
    with nodes["sg1"].connect(user="route_visitor") as session:
        assert session.column("SELECT n FROM events WHERE 1 / (n - 6) < 9 ORDER BY n") == [2, 14, 22, 34]
        assert session.value("SELECT count(*) FROM events") == 4
        assert session.execute("UPDATE events SET note = note").rowcount == 4
        assert outcome(session, "TABLE late") == "42501"
    nodes["sg1"].sql("REVOKE ALL ON events FROM route_visitor")
    for node in nodes:
        node.sql("DROP ROLE route_visitor")
