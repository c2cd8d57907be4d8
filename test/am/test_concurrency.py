"""Writers, readers and every kind of maintenance at once.

Each row carries the checksum of its large column, and transfers keep the total
of the balances, so a value that was swept too early or mixed up shows at once.
"""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from am.helpers import problems, stored

ACCOUNTS = 30
WRITERS = 3

MAINTENANCE = [
    "VACUUM account",
    "VACUUM account",
    "VACUUM (FREEZE, ANALYZE) account",
    "SELECT tippy.compact()",
    "REINDEX INDEX CONCURRENTLY account_pkey",
    "CLUSTER account USING account_pkey",
]


def write(db, seed, transactions):
    rng = random.Random(seed)
    with db.connect() as session:
        for _ in range(transactions):
            low, high = sorted(rng.sample(range(ACCOUNTS), 2))
            amount = rng.randrange(100)
            with session.transaction():
                session.sql("UPDATE account SET balance = balance - %s WHERE id = %s", [amount, low])
                session.sql("UPDATE account SET balance = balance + %s WHERE id = %s", [amount, high])
                if rng.random() < 0.2:
                    session.sql(
                        "UPDATE account SET body = new, checksum = md5(new) FROM noise(%s, 80) new WHERE id = %s",
                        [rng.randrange(10000), high],
                    )
                if rng.random() < 0.1:
                    raise psycopg.Rollback


def read(db, stop):
    with db.connect() as session:
        while not stop.is_set():
            audit = "SELECT count(*), sum(balance), bool_and(md5(body) = checksum) FROM account"
            assert session.sql(audit) == [(ACCOUNTS, 0, True)]
            assert session.sql("SELECT * FROM tippy.verify('account')") == []


def maintain(db, stop):
    rng = random.Random(0)
    with db.connect() as session:
        while not stop.is_set():
            session.sql(rng.choice(MAINTENANCE))


@pytest.mark.parametrize("transactions", [400, pytest.param(15000, marks=pytest.mark.slow)])
def test_maintenance_under_load_loses_nothing(tippy_db, transactions):
    tippy_db.sql(f"""
        CREATE TABLE account (id int PRIMARY KEY, balance int, body text, checksum text);
        INSERT INTO account SELECT n, 0, noise(n, 80), md5(noise(n, 80)) FROM generate_series(0, {ACCOUNTS - 1}) n
    """)
    stop = threading.Event()
    with ThreadPoolExecutor(WRITERS + 2) as pool:
        others = [pool.submit(task, tippy_db, stop) for task in (read, maintain)]
        try:
            for writer in [pool.submit(write, tippy_db, seed, transactions) for seed in range(WRITERS)]:
                writer.result()
        finally:
            stop.set()
        for task in others:
            task.result()

    tippy_db.sql("VACUUM account")
    assert problems(tippy_db) == []
    assert stored(tippy_db, "account")["row"] < 3 * ACCOUNTS
