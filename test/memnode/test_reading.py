"""The counts of reads and writes, over TCP."""

import random

import psycopg
import pytest

from harness import MemoryNode, Server, wait_until
from memnode.helpers import await_tables, counting, create, insert, on, right_rows, stats
from memnode.reading import *  # noqa: F403
from memnode.reading import load
from store.helpers import flip_byte, install_probes, make_key, put


@pytest.fixture(scope="module")
def node():
    with MemoryNode() as node:
        yield node


@pytest.fixture(scope="module")
def server(node):
    with Server(on(node, {"tippy.cache_size": "2MB", "max_parallel_workers_per_gather": 0})) as server:
        load(server, node)
        yield server


@pytest.fixture
def connections():
    return "tcp_connections"


def test_the_node_says_which_transport_it_uses(server, node):
    assert f"listening on {node.address} with" in node.log()
    assert "using TCP" in node.log() and "over TCP" in node.log()
    assert not list(server.directory.glob("tippy/*/*"))


def test_no_table_crosses_the_network_for_a_compaction(server, node):
    install_probes(server)
    before = set(node.store_of(server).glob("leveldb/*.ldb"))
    create(server, 4000, "other")
    server.sql("SELECT tippy.flush()")
    with counting(server) as grown:
        server.sql("SELECT probe_compact(oid) FROM pg_database WHERE datname = current_database()")
    written = sum(file.stat().st_size for file in set(node.store_of(server).glob("leveldb/*.ldb")) - before)
    assert written > 448 * 4000
    assert grown["bytes_sent"] + grown["bytes_received"] < 0.1 * written
    server.sql("DROP TABLE other")


def test_the_filters_spare_a_miss_its_read(make_node, make_server):
    node = make_node()
    server = make_server(on(node, {"tippy.cache_size": "4MB"}))
    install_probes(server)
    rng = random.Random(1)
    keys = [make_key(shard_key=rng.randbytes(16)) for _ in range(8000)]
    with server.connect() as session:
        put(session, {key: rng.randbytes(1500) for key in keys[:6000]})
        session.sql("SELECT probe_compact(1)")
        await_tables(server, node)

        def look_up(keys):
            with counting(session) as grown:
                found = session.value("SELECT count(probe_get(key)) FROM unnest(%b::bytea[]) key", [keys])
            return found, grown["reads"]

        found, reads = look_up(keys[:500])
        assert found == 500 and reads > 400
        found, reads = look_up(keys[6000:])
        assert found == 0 and reads <= 0.05 * 2000


def test_several_batches_are_in_flight(make_node, make_server):
    node = make_node()
    server = make_server(on(node, {"tippy.cache_size": "16MB"}))
    create(server, 10)
    server.sql("SELECT tippy.flush()")
    before = stats(server)["writes"]
    with node.frozen():
        insert(server, 11, 3000)
        wait_until(lambda: stats(server)["writes"] >= before + 3, "batches that nobody has acknowledged")
    assert right_rows(server) == 3000


def test_a_damaged_block_in_memory_is_never_believed(make_node, make_server):
    node = make_node()
    server = make_server(on(node))
    create(server, 5000)
    server.sql("SELECT tippy.compact()")
    server.stop()
    node.stop()
    table = max(node.store_of(server).glob("leveldb/*.ldb"), key=lambda file: file.stat().st_size)
    flip_byte(table, table.stat().st_size // 2)
    node.start()
    server.start()
    await_tables(server, node)
    with pytest.raises(psycopg.errors.DataCorrupted, match=f'memory node "{node.address}": .*{table.name}" is damaged'):
        right_rows(server)

    # The memory still has the damage, and the directory no longer.
    flip_byte(table, table.stat().st_size // 2)
    assert right_rows(server) == 5000
