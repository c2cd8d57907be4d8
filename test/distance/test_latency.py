"""Write near and read anywhere, with Singapore and Virginia 253.5 ms apart.

A busy machine can only add time, so each figure that is checked is the best of
many tries.  Nothing crosses the link and comes back in less than a round trip,
so a time also bounds how many round trips a statement waited for.
"""

import statistics
import time

import pytest

from harness import Cluster

ROUND_TRIP_MS = 253.5
NEAR_MS = 25
INSERT = "INSERT INTO posts (body) VALUES (repeat('x', 1000)) RETURNING id"


@pytest.fixture(scope="module")
def distant():
    with Cluster(settings={"fsync": True}, round_trip_ms=ROUND_TRIP_MS) as cluster:
        cluster["sg1"].sql(
            "CREATE TABLE posts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy"
        )
        yield cluster


def measure(tries, action):
    """The milliseconds that each try of an action takes."""
    times = []
    for _ in range(tries):
        began = time.monotonic()
        action()
        times.append((time.monotonic() - began) * 1000)
    return times


def read(session, key):
    assert session.value(f"SELECT length(body) FROM posts WHERE id = '{key}'") == 1000


@pytest.mark.parametrize("node", ["sg1", "va1"])
def test_an_insert_does_not_wait_for_the_other_region(distant, node):
    with distant[node].connect() as session:
        times = measure(100, lambda: session.value(INSERT))
    assert min(times) < NEAR_MS
    assert statistics.median(times) < ROUND_TRIP_MS


@pytest.mark.parametrize(("writer", "reader"), [("sg1", "sg1"), ("sg1", "sg2"), ("va1", "va2")])
def test_a_near_read_does_not_wait_for_the_other_region(distant, writer, reader):
    key = distant[writer].value(INSERT)
    with distant[reader].connect() as session:
        times = measure(100, lambda: read(session, key))
    assert min(times) < NEAR_MS
    assert statistics.median(times) < ROUND_TRIP_MS


def test_a_far_read_by_key_is_one_round_trip(distant):
    key = distant["sg1"].value(INSERT)
    with distant["va1"].connect() as session:
        times = measure(10, lambda: read(session, key))
    assert min(times) // ROUND_TRIP_MS == 1


def test_so_is_the_first_read_of_a_new_session(distant):
    key = distant["va1"].value(INSERT)

    def connect_and_read():
        with distant["sg2"].connect() as session:
            read(session, key)

    assert min(measure(10, connect_and_read)) // ROUND_TRIP_MS == 1
