"""What must hold of reads and writes on any transport.  The fixtures "server" and "node" have ROWS rows in "t"."""

import random

import pytest

from memnode.helpers import BODY, await_tables, counting, create, right_rows, stats
from store.helpers import stat

ROWS = 12000

# LevelDB may make a table at any time, and a reader then asks for the new list.
STRAY_REQUESTS = 6


def load(server, node):
    server.sql("CREATE EXTENSION tippy")
    create(server, ROWS)
    server.sql("SELECT tippy.compact()")
    await_tables(server, node)


def look_up(session, ids):
    query = f"SELECT count(*) FROM unnest(%s::int[]) u(id) WHERE (SELECT body FROM t WHERE t.id = u.id) = {BODY}"
    assert session.value(query, [ids]) == len(ids)


@pytest.fixture
def session(server):
    """It has its connection to the node, and the cache has the tables' indexes."""
    with server.connect() as session:
        for seed in 100, 101:
            look_up(session, random.Random(seed).sample(range(1, ROWS), 100))
        yield session


def test_a_point_read_is_one_read(session):
    misses = stat(session, "cache_misses")
    with counting(session) as grown:
        look_up(session, random.Random(1).sample(range(1, ROWS), 500))
    misses = stat(session, "cache_misses") - misses
    assert 300 < grown["reads"] <= 1.05 * misses
    assert grown["requests"] <= STRAY_REQUESTS


@pytest.mark.parametrize("order", ["ASC", "DESC"])
def test_a_scan_reads_ahead(session, order):
    session.sql("SET enable_sort = off")
    with counting(session) as grown:
        query = f"SELECT count(*) FROM (SELECT * FROM t ORDER BY id {order} OFFSET 0) t WHERE body = {BODY}"
        assert session.value(query) == ROWS
    assert 0.8 * 448 * ROWS < grown["bytes_received"] < 3 * 448 * ROWS
    assert grown["bytes_received"] / grown["reads"] > 32 * 1024
    assert grown["requests"] <= STRAY_REQUESTS


def test_each_reader_has_its_own_connection(server, connections):
    with counting(server) as grown, server.connect() as first, server.connect() as second:
        for seed, session in enumerate([first, second, first, second]):
            look_up(session, random.Random(10 + seed).sample(range(1, ROWS), 50))
    assert grown["tcp_connections"] + grown["queue_pairs"] == grown[connections] == 2


def test_values_cross_the_network_once(server):
    with counting(server) as grown:
        create(server, 4000, "other")
        server.sql("SELECT tippy.flush()")
    assert 448 * 4000 < grown["bytes_sent"] < 1.2 * 448 * 4000
    assert right_rows(server, "other") == 4000
    server.sql("DROP TABLE other")


def test_an_idle_reader_keeps_obsolete_tables_only_until_it_is_cut_off(server, node, session):
    server.sql("SELECT tippy.compact()")
    await_tables(server, node)
    look_up(session, random.Random(20).sample(range(1, ROWS), 100))
    before = stats(session)["resident_bytes"]

    server.sql("VACUUM FULL t")
    server.sql("SELECT tippy.compact()")
    await_tables(server, node)
    assert stats(session)["resident_bytes"] < 1.1 * before

    with counting(session) as grown:
        assert right_rows(session) == ROWS
    assert grown["tcp_connections"] + grown["queue_pairs"] >= 1
    assert grown["reads"] > grown["requests"]
