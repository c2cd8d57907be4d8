"""pg_dump from any node restores into an empty cluster, and into a single server."""

import pytest

from ddl.helpers import definitions, fails
from harness import workspace

SCHEMA = """
CREATE TYPE mood AS ENUM ('sad', 'happy');
CREATE SEQUENCE tickets START 1000;
CREATE TABLE users (id serial PRIMARY KEY, email text UNIQUE, mood mood, invited_by int REFERENCES users);
CREATE TABLE posts (
    id tippy.key PRIMARY KEY DEFAULT tippy.next_key(),
    author int NOT NULL REFERENCES users ON DELETE CASCADE,
    ticket bigint UNIQUE DEFAULT nextval('tickets'),
    body text,
    size int GENERATED ALWAYS AS (length(body)) STORED
);
CREATE TABLE events (
    id bigint GENERATED ALWAYS AS IDENTITY,
    day date,
    post tippy.key REFERENCES posts ON DELETE CASCADE DEFERRABLE,
    UNIQUE (id, day)
) PARTITION BY RANGE (day);
CREATE TABLE events_old PARTITION OF events FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
CREATE TABLE events_new PARTITION OF events DEFAULT;
CREATE INDEX ON events (post);
CREATE TABLE rooms (during int4range, EXCLUDE USING gist (during WITH &&));
CREATE VIEW activity AS
    SELECT email, count(e.id) AS events
    FROM users u JOIN posts p ON author = u.id LEFT JOIN events e ON post = p.id GROUP BY u.id;
CREATE MATERIALIZED VIEW busy AS SELECT email FROM activity WHERE events > 10;
CREATE FUNCTION tidy(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT lower($1)';
CREATE FUNCTION tidy_email() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.email := tidy(NEW.email); RETURN NEW; END';
CREATE TRIGGER tidy BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION tidy_email();
"""

RELATIONS = ["users", "posts", "events", "events_old", "rooms", "activity", "busy"]
APPLICATION = ["--table=public.*"]


def write(node, number):
    with node.connect() as session:
        user = session.value(
            "INSERT INTO users (email, mood, invited_by) SELECT %s, 'happy', min(id) FROM users RETURNING id",
            [f"User{number}@example.com"],
        )
        session.sql(
            "INSERT INTO posts (author, body) SELECT %s, repeat(E'\\t\\\\', n) FROM generate_series(1, 5) n", [user]
        )
        session.sql("INSERT INTO events (day, post) SELECT date '2019-12-30' + size, id FROM posts")
        session.sql("INSERT INTO events (day, post) SELECT '2019-01-01', id FROM posts")
        session.sql("INSERT INTO rooms VALUES (int4range(%s, %s))", [number, number + 1])


def contents(database):
    return {name: sorted(database.column(f"SELECT r::text FROM {name} r")) for name in RELATIONS}


@pytest.fixture
def original(site):
    site["sg1"].psql(SCHEMA)
    for number, node in enumerate(site):
        write(node, number)
    site["sg2"].sql("REFRESH MATERIALIZED VIEW busy")
    return contents(site["sg1"])


def assert_restored(databases, original, schema):
    for database in databases:
        assert contents(database) == original
        assert definitions(database, *APPLICATION) == schema

    # New keys collide with none of the old, and the constraints hold.
    for number, database in enumerate(databases, 10):
        write(database, number)
        with fails("23505"):
            database.sql("INSERT INTO users (email) VALUES ('USER0@example.com')")
        with fails("23503"):
            database.sql("INSERT INTO posts (author) VALUES (-1)")
        with fails("23P01"):
            database.sql("INSERT INTO rooms VALUES ('[1,2)')")


def test_every_node_dumps_the_same_rows_into_a_single_server(site, lone_server, original):
    for node in site:
        single = lone_server.create_database(node.name, extension=False)
        single.psql(node.run("pg_dump").stdout)
        assert_restored([single], original, definitions(node, *APPLICATION))
        lone_server.drop_database(node.name)


def test_a_dump_restores_into_an_empty_cluster(site, make_cluster, original):
    archive = workspace().new_directory("dump") / "archive"
    site["va1"].run("pg_dump", "--format=custom", f"--file={archive}")

    # Nothing but the dump says that tippy is the access method here.
    target = make_cluster({"frankfurt": ["fr1"], "virginia": ["va1"]})
    target["fr1"].run("pg_restore", "--exit-on-error", "--dbname=postgres", archive)
    assert_restored(list(target), original, definitions(site["sg2"], *APPLICATION))
