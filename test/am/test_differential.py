"""Seeded random work gives the same answers, and the same errors, on tippy as on heap.

No statement depends on the physical order of rows or on the plan.
"""

import random

import psycopg
import pytest

from am.helpers import NOISE, problems

TABLES = ["a", "b", "c"]
IDS = 400

# Heap corrupts its indexes if a move to another tablespace, and writes after it, are rolled back.
PROTECT_HEAP = "DO $$ BEGIN IF '{own}' = 'heap' THEN REINDEX TABLE {table}; END IF; END $$"

SETTINGS = {
    "tippy.sweep_interval": "50ms",
    "tippy.cache_size": "1MB",
    "autovacuum_naptime": 1,
    "allow_in_place_tablespaces": True,
}


class Twins:
    """One session on each database, which run every statement side by side."""

    def __init__(self, server):
        self.server = server
        self.history = []
        self.successes = 0
        self.connect()

    def connect(self):
        self.sessions = [
            self.server.connect(dbname=f"on_{method}", options=f"-c default_table_access_method={method}")
            for method in ("heap", "tippy")
        ]

    def close(self):
        for session in self.sessions:
            session.close()

    @staticmethod
    def outcome(session, statement, copy_data):
        try:
            with session.cursor() as cursor:
                if copy_data is None:
                    cursor.execute(statement)
                else:
                    with cursor.copy(statement) as copy:
                        copy.write(copy_data)
                return cursor.statusmessage, cursor.fetchall() if cursor.description else None
        except psycopg.Error as error:
            assert error.sqlstate is not None and not error.sqlstate.startswith("XX"), f"{statement}: {error}"
            return error.sqlstate

    def run(self, statement, copy_data=None):
        """Return whether it succeeded.  {own} stands for each side's access method."""
        self.history.append(statement)
        heap, tippy = (
            self.outcome(session, statement.replace("{own}", method), copy_data)
            for session, method in zip(self.sessions, ("heap", "tippy"), strict=True)
        )
        assert tippy == heap, "after:\n" + "\n".join(self.history[-15:])
        self.successes += not isinstance(heap, str)
        return not isinstance(heap, str)


class Workload:
    def __init__(self, twins, seed):
        self.twins = twins
        self.random = random.Random(seed)

    def condition(self):
        low = self.random.randrange(IDS)
        return self.random.choice(
            [f"id = {low}", f"id BETWEEN {low} AND {low + 40}", f"id % 7 = {low % 7}", f"n = {low % 10}", "true"]
        )

    def text(self):
        seed = self.random.randrange(1000)
        return self.random.choice(
            ["NULL", "''", f"'t{seed}'", f"noise({seed}, 30)", f"noise({seed}, 90)", f"repeat('r{seed}', 3000)"]
        )

    def digest(self, table, condition="true"):
        return f"SELECT count(*), md5(string_agg(md5(t::text), '' ORDER BY id)) FROM {table} t WHERE {condition}"

    def create(self, table):
        persistence = self.random.choice(["", "", "UNLOGGED"])
        return f"CREATE {persistence} TABLE IF NOT EXISTS {table} (id int PRIMARY KEY, n int, body text)"

    def data_statement(self):
        table, other = self.random.sample(TABLES, 2)
        low = self.random.randrange(IDS)
        rows = f"SELECT g, g % 10, {self.text()} FROM generate_series({low}, {low + self.random.randrange(120)}) g"
        insert = f"INSERT INTO {table} (id, n, body)"
        where = f"WHERE {self.condition()}"
        return self.random.choice(
            [
                f"{insert} VALUES ({low}, 1, {self.text()})",
                f"{insert} {rows} ON CONFLICT DO NOTHING",
                f"{insert} {rows} ON CONFLICT (id) DO UPDATE SET n = {table}.n + 1",
                f"{insert} SELECT id, n, body FROM {other} {where} ON CONFLICT (id) DO UPDATE SET body = excluded.body",
                f"UPDATE {table} SET n = (n + 1) % 10 {where}",
                f"UPDATE {table} SET body = {self.text()} {where}",
                f"UPDATE {table} SET body = left(body, 5000) || id {where}",
                f"UPDATE {table} SET id = {self.random.randrange(IDS)} WHERE id = {low}",
                f"UPDATE {table} SET n = n + 0 * (1 / (id - {low}))",
                f"DELETE FROM {table} WHERE {self.condition()} AND id % 3 > 0",
                f"MERGE INTO {table} t USING {other} o ON t.id = o.id WHEN MATCHED AND o.n = 3 THEN DELETE"
                " WHEN MATCHED THEN UPDATE SET n = o.n WHEN NOT MATCHED THEN INSERT (id, body) VALUES (o.id, o.body)",
                f"SELECT id FROM {table} {where} ORDER BY id FOR UPDATE",
                self.digest(table, self.condition()),
                f"SET enable_{self.random.choice(['seqscan', 'indexscan', 'bitmapscan'])} = {low % 2}",
            ]
        )

    def schema_statement(self):
        table = self.random.choice(TABLES)
        column = f"x{self.random.randrange(3)}"
        index = self.random.choice(["btree (n)", "hash (body)", "brin (id)", "btree (length(body)) WHERE n > 3"])
        return self.random.choice(
            [
                self.create(table),
                f"DROP TABLE {table}; {self.create(table)}",
                f"TRUNCATE {table}",
                f"CREATE INDEX IF NOT EXISTS {table}_{column} ON {table} USING {index}",
                f"DROP INDEX IF EXISTS {table}_{column}",
                f"REINDEX TABLE {table}",
                f"CLUSTER {table} USING {table}_pkey",
                f"ANALYZE {table}",
                f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {column} text DEFAULT {self.text()}",
                f"ALTER TABLE {table} DROP COLUMN IF EXISTS {column}",
                f"ALTER TABLE {table} ALTER n TYPE {self.random.choice(['int', 'bigint'])}",
                f"ALTER TABLE {table} ALTER body SET STORAGE {self.random.choice(['MAIN', 'EXTERNAL', 'EXTENDED'])}",
                f"ALTER TABLE {table} SET {self.random.choice(['LOGGED', 'UNLOGGED'])}",
                f"ALTER TABLE {table} SET TABLESPACE {self.random.choice(['pg_default', 'elsewhere'])};"
                + PROTECT_HEAP.replace("{table}", table),
                f"ALTER TABLE {table} SET ACCESS METHOD heap; ALTER TABLE {table} SET ACCESS METHOD {{own}}",
            ]
        )

    def statement(self):
        if self.random.random() < 0.08:
            first = self.random.randrange(IDS, 10 * IDS)
            data = "".join(f"{i}\t{f'{i:x}.' * self.random.choice([1, 900])}\n" for i in range(first, first + 20))
            return self.twins.run(f"COPY {self.random.choice(TABLES)} (id, body) FROM STDIN", data)
        return self.twins.run(self.schema_statement() if self.random.random() < 0.15 else self.data_statement())

    def cursor_statement(self):
        if self.random.random() < 0.3:
            query = f"SELECT id, n, md5(body) FROM {self.random.choice(TABLES)} ORDER BY id"
            return f"CLOSE ALL; DECLARE c SCROLL CURSOR FOR {query}"
        return f"FETCH {self.random.choice(['FORWARD 30', 'BACKWARD 20', 'LAST', 'ABSOLUTE 9'])} FROM c"

    def transaction(self):
        """Leave a transaction open, with savepoints that were released, rolled back or neither."""
        run = self.twins.run
        run("BEGIN")
        depth = 0
        for _ in range(self.random.randrange(12)):
            run(f"SAVEPOINT s{depth}")
            succeeded = run(self.cursor_statement()) if self.random.random() < 0.3 else self.statement()
            depth += 1
            if not succeeded or self.random.random() < 0.2:
                depth = self.random.randrange(depth)
                run(f"ROLLBACK TO s{depth}")
            elif self.random.random() < 0.3:
                depth = self.random.randrange(depth)
                run(f"RELEASE s{depth}")

    def restart(self):
        if self.random.random() < 0.5:
            self.transaction()
        self.twins.server.restart(mode=self.random.choice(["fast", "immediate"]))
        self.twins.close()
        self.twins.connect()

    def step(self):
        dice = self.random.random()
        if dice < 0.02:
            self.restart()
        elif dice < 0.12:
            options = self.random.choice(["FULL", "FREEZE", "ANALYZE", "INDEX_CLEANUP off"])
            self.twins.run(f"VACUUM ({options}) {self.random.choice(TABLES)}")
        elif dice < 0.14:
            self.twins.run(self.random.choice(["CHECKPOINT", "SELECT tippy.compact()"]))
        elif dice < 0.35:
            self.transaction()
            self.twins.run(self.random.choice(["COMMIT", "COMMIT", "ROLLBACK"]))
        else:
            self.statement()
        self.twins.run(self.digest(self.random.choice(TABLES)))


def compare(make_server, seed, steps):
    server = make_server(SETTINGS)
    server.sql("CREATE TABLESPACE elsewhere LOCATION ''")
    for method in "heap", "tippy":
        server.create_database(f"on_{method}").sql(NOISE)
    twins = Twins(server)
    try:
        workload = Workload(twins, seed)
        for table in TABLES:
            twins.run(workload.create(table))
        for _ in range(steps):
            workload.step()
    finally:
        twins.close()
    assert twins.successes > 0.8 * len(twins.history)
    assert problems(server.database("on_tippy")) == []


def test_random_work(make_server):
    compare(make_server, 1, 250)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_long_random_work(make_server, seed):
    compare(make_server, seed, 1500)
