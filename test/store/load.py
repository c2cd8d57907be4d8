"""A workload that keeps a tippy table equal to a heap table, and remembers what was acknowledged."""

import contextlib
import itertools
import random
import threading

import psycopg

from harness import wait_until

# A small cache makes LevelDB flush and compact all the time.
BUSY = {"tippy.cache_size": "1MB", "tippy.shard_size": "256kB", "tippy.sweep_interval": "200ms"}

SCHEMA = """
    CREATE TABLE stored (id bigint PRIMARY KEY, writer int, version int, body bytea) USING tippy;
    CREATE TABLE oracle (id bigint PRIMARY KEY, writer int, version int, digest text) USING heap;
    CREATE TABLE commits (id bigint PRIMARY KEY) USING heap;
"""

DIFFERENCES = """
    SELECT count(*) FROM (SELECT id, writer, version, md5(body) AS digest FROM stored) s
    NATURAL FULL JOIN oracle o WHERE s.id IS NULL OR o.id IS NULL
"""

CHORES = [
    "CHECKPOINT",
    "CHECKPOINT",
    "VACUUM stored",
    "SELECT tippy.compact()",
    "SELECT tippy.flush()",
    "CREATE TABLE scratch USING tippy AS SELECT * FROM stored LIMIT 200; DROP TABLE scratch",
]

WRITERS = 3
ROWS_PER_WRITER = 1500


def check_tables(database):
    """The tippy table holds what the heap table says, by scan and by index, and in LevelDB itself."""
    with database.connect() as session:
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert session.value(DIFFERENCES) == 0
        assert session.sql("SELECT * FROM tippy.verify('stored')") == []
        session.sql("SET enable_seqscan = off")
        wrong = (
            "SELECT count(*) FROM oracle o WHERE digest IS DISTINCT FROM (SELECT md5(body) FROM stored WHERE id = o.id)"
        )
        assert session.value(wrong + " AND id % 5 = 0") == 0


def check_copy(copy, acknowledged):
    """It is whole in itself, has what was acknowledged before the backup, and goes on working."""
    assert acknowledged <= set(copy.column("SELECT id FROM commits"))
    check_tables(copy)
    copy.sql(
        "UPDATE stored SET body = body || 'x'; UPDATE oracle o SET digest = md5(body) FROM stored s WHERE s.id = o.id"
    )
    copy.sql("SELECT tippy.compact()")
    copy.restart()
    check_tables(copy)


class Load:
    def __init__(self, server, seed=1, chores=CHORES):
        self.server = server
        self.chores = chores
        self.rng = random.Random(seed)
        self.ids = itertools.count(1)
        self.acknowledged = set()
        self.in_doubt = set()
        self.errors = []
        self.chores_done = 0
        server.sql(SCHEMA)

    def transact(self, session, writer, rng):
        """Each writer has rows of its own, so transactions never conflict."""
        number = next(self.ids)
        first = writer * ROWS_PER_WRITER + rng.randrange(ROWS_PER_WRITER - 40)
        size = rng.choices([0, 500, 2000, 200_000], [1, 20, 20, 1])[0]
        last = first + (0 if size > 2000 else rng.randrange(40))
        rows = f"id BETWEEN {first} AND {last}"

        session.sql("BEGIN")
        action = rng.choices(["write", "touch", "delete"], [6, 2, 1])[0]
        if action == "write":
            source = f"SELECT id, {writer}, {number}, {{}} FROM unnest(%b::bytea[]) WITH ORDINALITY u(body, n), "
            source += f"LATERAL (SELECT {first} + n - 1) i(id)"
            bodies = [rng.randbytes(size) for _ in range(first, last + 1)]
            for table, column, value in (("stored", "body", "body"), ("oracle", "digest", "md5(body)")):
                update = f"ON CONFLICT (id) DO UPDATE SET version = excluded.version, {column} = excluded.{column}"
                session.sql(f"INSERT INTO {table} {source.format(value)} {update}", [bodies])
        else:
            change = f"UPDATE {{}} SET version = {number}" if action == "touch" else "DELETE FROM {}"
            for table in ("stored", "oracle"):
                session.sql(f"{change.format(table)} WHERE {rows}")
        session.sql("INSERT INTO commits VALUES (%s)", [number])

        if rng.random() < 0.1:
            session.sql("ROLLBACK")
            return
        self.in_doubt.add(number)
        session.sql("COMMIT")
        self.acknowledged.add(number)
        self.in_doubt.remove(number)

    def _work(self, writer, rng, stop):
        try:
            with self.server.connect(application_name="load") as session:
                while not stop.is_set():
                    if writer < WRITERS:
                        self.transact(session, writer, rng)
                    elif self.chores:
                        session.sql(rng.choice(self.chores))
                        self.chores_done += 1
                        stop.wait(rng.random() / 5)
                    else:
                        stop.wait()
        except psycopg.Error as error:
            self.errors.append(error)

    @contextlib.contextmanager
    def running(self, crash=False):
        """With "crash", the sessions may lose their connections."""
        stop = threading.Event()
        threads = [
            threading.Thread(target=self._work, args=(writer, random.Random(self.rng.random()), stop), daemon=True)
            for writer in range(WRITERS + 1)
        ]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        errors, self.errors = self.errors, []
        assert [error for error in errors if not (crash and (error.sqlstate or "57P").startswith("57P"))] == []

    def advance(self, commits):
        goal = len(self.acknowledged) + commits
        wait_until(lambda: len(self.acknowledged) >= goal or self.errors, f"{commits} more commits")

    def check(self, database=None):
        """Every acknowledged commit is there, and nothing else but those in doubt."""
        database = database or self.server
        committed = set(database.column("SELECT id FROM commits"))
        assert self.acknowledged <= committed <= self.acknowledged | self.in_doubt
        self.acknowledged, self.in_doubt = committed, set()
        check_tables(database)
