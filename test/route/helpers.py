"""What the tests of routing share."""

import concurrent.futures
import contextlib
import random
import re
import threading

import psycopg
import pytest

from harness import wait_until

KEYED = "id tippy.key PRIMARY KEY DEFAULT tippy.next_key()"
ADD = "UPDATE wallets SET coins = coins + %s WHERE id = %s"


@contextlib.contextmanager
def fails_with(sqlstate, match=None):
    with pytest.raises(psycopg.Error, match=match) as caught:
        yield
    assert caught.value.sqlstate == sqlstate, caught.value


def outcome(session, query, params=None):
    """A statement's status and rows, which are sorted unless it orders them; or its SQLSTATE."""
    try:
        cursor = session.execute(query, params)
    except psycopg.Error as error:
        if error.sqlstate is None:
            raise
        return error.sqlstate
    rows = cursor.fetchall() if cursor.description is not None else []
    return cursor.statusmessage, rows if re.search(r"ORDER BY[^()]*$", query) else sorted(rows, key=repr)


def explain(node, query):
    return node.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")[0]["Plan"]


def in_background(function, *arguments):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def wait_for_lock_waiters(node, count=1):
    query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    wait_until(lambda: node.value(query) >= count, f"{count} lock waits on {node.name}")


def primary_of(cluster, table, pattern):
    """The nodes that hold, as primary, a row whose text is like the pattern."""
    query = "SELECT count(*) FROM tippy.held_rows(%s) WHERE contents LIKE %s AND primary_node = %s"
    return [node.name for node in cluster if node.value(query, [table, pattern, node.name])]


def make_wallets(cluster):
    next(iter(cluster)).sql(f"DROP TABLE IF EXISTS wallets; CREATE TABLE wallets ({KEYED}, coins int) USING tippy")
    return {node.name: node.value("INSERT INTO wallets (coins) VALUES (100) RETURNING id") for node in cluster}


def coins(node):
    return node.column("SELECT coins FROM wallets ORDER BY coins")


@contextlib.contextmanager
def transfers(cluster, keys, coordinators):
    """Move coins between random wallets from each coordinator.  Gives a list that grows with each commit."""
    stop = threading.Event()
    made = []

    def run(number, name):
        rng = random.Random(number)
        with cluster[name].connect() as session:
            while not stop.is_set():
                amount = rng.randint(1, 99)
                with session.transaction():
                    for change, key in zip((amount, -amount), sorted(rng.sample(keys, 2)), strict=True):
                        session.sql(ADD, [change, key])
                made.append(name)

    writers = [in_background(run, number, name) for number, name in enumerate(coordinators)]
    try:
        yield made
    finally:
        stop.set()
        for writer in writers:
            writer.result()
