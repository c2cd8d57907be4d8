"""Tables, views of every kind over them, random changes, and the comparison of a view with its query."""

import collections
import contextlib
import json

import psycopg

from harness import wait_until

SCHEMA = """
    CREATE TYPE mood AS ENUM ('sad', 'fine', 'glad');
    CREATE FUNCTION twice(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN 2 * n; END';
    CREATE TABLE people (
        id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), gone int, n int, name text, mood mood) USING tippy;
    ALTER TABLE people DROP gone;
    CREATE TABLE follows (follower int, followee bigint) USING tippy;
    CREATE TABLE posts (
        id tippy.key DEFAULT tippy.next_key(), author int, score int, price numeric, weight float8, took interval,
        body text, tags text[], doc jsonb) USING tippy;
    CREATE TABLE parts (n int, v int) PARTITION BY RANGE (n);
    CREATE TABLE parts_low PARTITION OF parts FOR VALUES FROM (0) TO (4) USING tippy;
    CREATE TABLE parts_high (v int, n int) USING tippy;
    ALTER TABLE parts ATTACH PARTITION parts_high FOR VALUES FROM (4) TO (100);
"""

QUERIES = {
    "everything": "SELECT * FROM posts",
    "filtered": """SELECT twice(score), upper(body), hashtext(body), score % 2 = 0 AS even
                   FROM posts WHERE score > 2 OR body IS NULL""",
    "tagged": "SELECT author, tag, place FROM posts, unnest(tags) WITH ORDINALITY AS t (tag, place) WHERE tag <> 'p0'",
    "listed": "SELECT unnest(tags) AS tag, jsonb_object_keys(doc) AS field FROM posts",
    "expanded": """SELECT e.key, item ->> 'k' AS k, r.k AS typed
                   FROM posts p CROSS JOIN LATERAL jsonb_each(doc) e, jsonb_array_elements(e.value) item,
                        jsonb_to_record(item) AS r (k int)""",
    "timeline": "SELECT follower, p.id, body FROM follows f JOIN posts p ON p.author = f.followee",
    "chain": """SELECT a.name, a.mood, p.score FROM people a JOIN follows f ON f.follower = a.n
                JOIN posts p ON p.author = f.followee AND p.score >= a.n""",
    "mutual": """SELECT a.follower, a.followee FROM follows a, follows b
                 WHERE a.follower = b.followee AND a.followee = b.follower""",
    "triangles": """SELECT a.follower, count(*) FROM follows a JOIN follows b ON b.follower = a.followee
                    JOIN follows c ON c.follower = b.followee AND c.followee = a.follower GROUP BY 1""",
    "mentions": "SELECT u.id, p.score FROM posts p, unnest(p.tags) tag JOIN people u ON u.name = tag",
    "partitioned": "SELECT n, name, v FROM parts JOIN people USING (n)",
    "totals": """SELECT author, count(*), count(score) AS scored, sum(score), avg(score), min(score), max(score),
                        sum(price) AS price, avg(price) AS mean, max(price) AS dearest, sum(weight) AS weight,
                        avg(weight) AS usual, min(weight) AS lightest, sum(took) AS took, avg(took) AS pace,
                        min(body) AS first, max(body COLLATE "C") AS last
                 FROM posts GROUP BY author""",
    "overall": "SELECT count(*), sum(n), max(mood), min(name) FROM people",
    "counted": "SELECT count(*) FROM follows",
    "popular": """SELECT upper(tag), count(*) FILTER (WHERE score > 3) AS good, max(score) - min(score) AS spread
                  FROM posts, unnest(tags) tag GROUP BY tag HAVING count(*) > 1""",
    "keyless": "SELECT 1 AS one FROM posts GROUP BY unnest(tags), score / 3",
    "by_key": "SELECT u.id, u.name, sum(p.score) FROM people u JOIN posts p ON p.author = u.n GROUP BY u.id",
}

# The view of the fixture "joined".
JOIN = {"joined": "SELECT a.n, b.label FROM a JOIN b USING (n)"}


def create_view(database, name, query, **options):
    database.sql("SELECT tippy.create_view(%s, %s)", [name, query], **options)


def wait_for_view(database, name, **options):
    database.sql("SELECT tippy.wait_for_view(%s)", [name], **options)


def as_text(session, query):
    """Text tells 1.0 from 1.00, which equality does not."""
    return collections.Counter(session.column(f"SELECT q::text FROM ({query}) q"))


def assert_equal(database, queries):
    """Each view is its query's result.  Returns the names of those that have rows."""
    filled = set()
    with database.connect() as session:
        for name, query in queries.items():
            wait_for_view(session, name)
            expected = as_text(session, query)
            assert as_text(session, f"TABLE {name}") == expected, name
            if expected:
                filled.add(name)
    return filled


def assert_equal_on(nodes, queries):
    """While shards change hands, a query on the tables may be told to try again."""
    for node in nodes:
        wait_until(lambda node=node: assert_equal(node, queries), ignore=psycopg.errors.SerializationFailure)


def status(database, name, **options):
    [row] = database.sql("SELECT state, error FROM tippy.views WHERE name = %s", [name], **options)
    return row


def workers(database):
    return database.column(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy view worker' AND datname = current_database()"
    )


def wait_queue_empty(database):
    wait_until(lambda: database.value("SELECT count(*) = 0 FROM tippy.view_queue"), "the queue to be emptied")


class Changes:
    """Random statements.  Values come from small ranges, so that rows join, repeat and share groups."""

    def __init__(self, generator):
        self.random = generator

    def maybe(self, *values):
        return None if self.random.random() < 0.1 else self.random.choice(values)

    def number(self):
        return self.maybe(*range(7))

    def post(self):
        tags = [self.maybe("p0", "p1", "p2", "p3") for _ in range(self.random.randrange(4))]
        doc = {key: [{"k": self.number()}] * self.random.randrange(3) for key in self.random.sample("abc", 2)}
        large = self.random.randbytes(6000).hex()
        return [
            self.number(),
            self.number(),
            self.maybe(
                "1", "2.5", "-3.125", "7.00", "1e30", *(["NaN", "Infinity", "-Infinity"] * (self.number() == 0))
            ),
            self.maybe("0.25", "-8", "1024.5", *(["NaN", "Infinity"] * (self.number() == 0))),
            self.maybe("1 day", "3 hours", "-1 month 2 s"),
            self.maybe("", "a", "B", "é", "hello there", "hello world", large),
            tags,
            json.dumps(doc),
        ]

    def statement(self):
        number = self.number
        post = "author, score, price, weight, took, body, tags, doc"
        person = [number(), self.maybe("p0", "p1", "p2"), self.maybe("sad", "fine", "glad")]
        choices = [
            (5, f"INSERT INTO posts ({post}) VALUES (%s, %s, %s, %s, %s, %s, %s, %s)", self.post()),
            (1, f"UPDATE posts SET ({post}) = (%s, %s, %s, %s, %s, %s, %s, %s) WHERE score = 3", self.post()),
            (1, "UPDATE posts SET score = (score + 1) %% 7 WHERE author = %s", [number()]),
            (1, "UPDATE posts SET id = tippy.next_key() WHERE score = %s", [number()]),
            (1, "DELETE FROM posts WHERE score = %s OR price = 'NaN'", [number()]),
            (3, "INSERT INTO follows VALUES (%s, %s), (%s, %s)", [number() for _ in range(4)]),
            (1, "UPDATE follows SET followee = %s WHERE follower = %s", [number(), number()]),
            (1, "DELETE FROM follows WHERE followee = %s", [number()]),
            (2, "INSERT INTO people (n, name, mood) VALUES (%s, %s, %s)", person),
            (1, "UPDATE people SET (n, name, mood) = (%s, %s, %s) WHERE n = 2 OR n IS NULL", person),
            (
                1,
                "INSERT INTO people SELECT * FROM people WHERE n = %s ON CONFLICT (id) DO UPDATE SET n = 1",
                [number()],
            ),
            (1, "DELETE FROM people WHERE n = %s", [number()]),
            (2, "INSERT INTO parts VALUES (%s, %s)", [self.random.randrange(7), number()]),
            (1, "UPDATE parts SET n = (n + 3) %% 7 WHERE v = %s", [number()]),
            (0.5, "DELETE FROM parts WHERE v = %s", [number()]),
        ]
        [(_, text, values)] = self.random.choices(choices, [weight for weight, _, _ in choices])
        return text, values

    def transaction(self, session):
        """A few statements, of which some or all may be rolled back."""
        with session.transaction(force_rollback=self.random.random() < 0.1):
            for _ in range(self.random.randint(1, 3)):
                nested = self.random.random() < 0.2
                with session.transaction(force_rollback=True) if nested else contextlib.nullcontext():
                    session.execute(*self.statement())

    def upheaval(self):
        table = self.random.choice(["posts", "follows", "people", "parts_low"])
        return self.random.choice([f"TRUNCATE {table}", f"VACUUM FULL {table}", "VACUUM", "VACUUM FULL timeline"])

    def run(self, database, count):
        with database.connect() as session:
            for _ in range(count):
                self.transaction(session)
