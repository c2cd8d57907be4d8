"""What the access method's tests share."""

import difflib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until

# Text that does not compress: 32 bytes for each part.
NOISE = """
CREATE FUNCTION noise(seed int, parts int) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (SELECT string_agg(md5(seed || ':' || n), '' ORDER BY n) FROM generate_series(1, parts) n)
"""


def stored(db, table):
    """How many values of each kind a table has in LevelDB, garbage included."""
    return dict(db.sql("SELECT kind, count FROM tippy.stored_values(%s) WHERE count > 0", [table]))


def problems(db):
    """What tippy.verify() finds in all of a database's tables."""
    return db.sql("""
        SELECT c.oid::regclass::text, v.* FROM pg_class c JOIN pg_am a ON a.oid = c.relam, tippy.verify(c.oid) v
        WHERE a.amname = 'tippy' AND c.relkind IN ('r', 'm') AND c.relpersistence <> 't'
    """)


def start(connection, query):
    """Run a statement in the background, and return a future of its rows."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(connection.sql, query)
    pool.shutdown(wait=False)
    return future


def wait_until_blocked(db, connection):
    pid = connection.info.backend_pid
    wait_until(lambda: db.value("SELECT pg_blocking_pids(%s) <> '{}'", [pid]), "a session to wait for a lock")


def assert_same_lines(heap, tippy):
    if heap != tippy:
        difference = difflib.unified_diff(heap, tippy, "heap", "tippy", lineterm="")
        pytest.fail("\n".join(line[:200] for line in itertools.islice(difference, 60)), pytrace=False)
