"""The counts of reads and writes, over TCP."""

import psycopg
import pytest

from harness import MemoryNode, Server
from memnode.helpers import await_tables, counting, create, on, right_rows
from memnode.reading import *  # noqa: F403
from memnode.reading import load
from store.helpers import flip_byte, install_probes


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
