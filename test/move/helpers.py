"""Tables to move, a workload that checks them meanwhile, and ways to look at the result."""

import contextlib
import random

import psycopg

from cluster.helpers import records
from harness import Activity, wait_until
from repl.helpers import assert_copies_match

SHARD = 64 * 1024
SETTINGS = {"tippy.shard_size": "64kB"}
RETRY = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)

# Bytes that do not compress.
NOISE = "(SELECT string_agg(sha512(convert_to(n || '/' || i, 'UTF8')), '') FROM generate_series(1, {}) i)"

SCHEMA = """
    SET default_table_access_method = tippy;
    CREATE TABLE accounts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), name text UNIQUE, balance int, pad bytea);
    CREATE TABLE notes (account tippy.key REFERENCES accounts, n int, PRIMARY KEY (account, n));
    CREATE TABLE events (id bigserial PRIMARY KEY, n int UNIQUE);
    CREATE TABLE loose (n int, gone int, pad bytea);
    ALTER TABLE loose DROP gone;
"""
TABLES = ("accounts", "notes", "events", "loose")


def fill(node, first, count):
    """Add accounts, with rows of the other tables in between, and return their keys."""
    with node.connect() as session:
        for start in range(first, first + count, 100):
            series = f"FROM generate_series({start}, {start + 99}) n"
            session.sql(
                f"""WITH new AS (
                        INSERT INTO accounts (name, balance, pad) SELECT n, 100, {NOISE.format(8)} {series} RETURNING id
                    ) INSERT INTO notes SELECT id, 0 FROM new;
                    INSERT INTO events (n) SELECT -n {series} LIMIT 10;
                    INSERT INTO loose SELECT n, {NOISE.format(200)} {series} LIMIT 1"""
            )
        return session.column("SELECT id FROM accounts ORDER BY id")


def contents(node):
    """Of the rows that the workload does not add, and without what it changes."""
    return node.sql(
        """SELECT (SELECT md5(string_agg(id || name || md5(pad), '' ORDER BY id)) FROM accounts),
                  (SELECT md5(string_agg(id || '/' || n, '' ORDER BY id)) FROM events WHERE n < 0),
                  (SELECT md5(string_agg(n || md5(pad), '' ORDER BY n)) FROM loose WHERE pad IS NOT NULL)"""
    )


def weights(node):
    return {name: int(size) for name, size in node.sql("SELECT primary_node, sum(bytes) FROM tippy.shards GROUP BY 1")}


def assert_balanced(node, names):
    found = [weights(node).get(name, 0) for name in names]
    largest = node.value("SELECT max(bytes) FROM tippy.shards")
    assert largest < 3 * SHARD
    assert max(found) - min(found) <= max(largest, min(found) // 20), found


def own_rows(node, table="accounts"):
    query = "SELECT coalesce(sum(n), 0) FROM tippy.held_counts(%s) AS held (node, n) WHERE node = %s"
    return node.value(query, [table, node.name])


def spans(etcd):
    return [value for key, value in records(etcd).items() if key.startswith("spans/")]


def wait_still(cluster):
    wait_until(lambda: not any(node.sql("TABLE tippy.moves") for node in cluster), "the moves to end")


def assert_sound(cluster, keys):
    """Each key leads to one node, and to its row; copies match; nothing is damaged."""
    wait_still(cluster)
    for node in cluster:
        with node.connect() as session:
            for key in keys[:: len(keys) // 10]:
                query = f"SELECT count(*) FROM accounts JOIN notes ON account = id WHERE id = '{key}' AND n = 0"
                assert session.value(query) == 1
                assert all("," not in line for line in session.column(f"EXPLAIN {query}") if "Nodes:" in line)
            for table in TABLES:
                assert session.sql("SELECT * FROM tippy.verify(%s)", [table]) == []
    streaming = "SELECT bool_and(state = 'streaming') FROM tippy.replication"
    wait_until(lambda: all(node.value(streaming) for node in cluster), "every stream")
    assert_copies_match(cluster, *TABLES)


class Workload(Activity):
    """Writes and reads through each node in turn until the block ends.  Only 40001 and 40P01 may fail it."""

    def __init__(self, nodes, keys, seed=1):
        super().__init__()
        self.sessions = [node.connect() for node in nodes]
        self.keys = keys
        self.random = random.Random(seed)
        self.before = self.count_added(self.sessions[0])
        self.added = 0

    @staticmethod
    def count_added(session):
        return session.sql(
            """SELECT (SELECT count(*) FROM notes WHERE n > 0), (SELECT count(*) FROM events WHERE n > 0),
                      (SELECT count(*) FROM loose WHERE pad IS NULL)"""
        )[0]

    def __enter__(self):
        self.start()
        self.wait_for_more()
        return self

    def __exit__(self, failure, *_):
        super().__exit__()
        if not failure:
            assert self.count_added(self.sessions[0]) == tuple(count + self.added for count in self.before)
        for session in self.sessions:
            session.close()

    def write(self, session):
        payer, payee = self.random.sample(self.keys, 2)
        number = self.before[0] + self.added + 1
        with session.transaction():
            for key, amount in ((payer, -1), (payee, 1)):
                changed = session.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", [amount, key])
                assert changed.rowcount == 1
            session.sql("INSERT INTO notes VALUES (%s, %s)", [payer, number])
            session.sql("INSERT INTO events (n) VALUES (%s)", [number])
            session.sql("INSERT INTO loose VALUES (%s)", [number])
        self.added += 1

    def read(self, session):
        key = self.random.choice(self.keys)
        assert session.value("SELECT count(*) FROM accounts WHERE id = %s", [key]) == 1
        name = session.value("SELECT name FROM accounts WHERE id = %s", [key])
        assert session.column("SELECT id FROM accounts WHERE name = %s", [name]) == [key]
        assert session.sql("SELECT count(*), sum(balance) FROM accounts") == [(len(self.keys), 100 * len(self.keys))]

    def work(self):
        while not self.stopping.wait(0.02):
            session = self.sessions[self.done % len(self.sessions)]
            self.read(session)
            with contextlib.suppress(*RETRY):
                self.write(session)
            self.done += 1
