"""The tests that "make test-rdma" runs in its guest, where HOST has an RDMA device and leads nowhere."""

import contextlib
import random
import struct
import subprocess

import psycopg
import pytest

from harness import REPOSITORY, MemoryNode, Server, wait_until, workspace
from memnode.helpers import SECRET, await_tables, counting, create, insert, on, right_rows, secret_file, stats
from memnode.peer import Peer, new_store, store_name
from memnode.reading import *  # noqa: F403
from memnode.reading import ROWS, load, look_up

HOST = "192.0.2.1"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def node():
    with MemoryNode(f"--secret-file={secret_file()}", host=HOST) as node:
        yield node


@pytest.fixture(scope="module")
def server(node):
    settings = {"tippy.memory_node_secret_file": secret_file()}
    with Server(on(node, settings | {"tippy.cache_size": "2MB", "max_parallel_workers_per_gather": 0})) as server:
        load(server, node)
        yield server


@pytest.fixture
def connections():
    return "queue_pairs"


def test_both_sides_use_rdma(server, node):
    assert "using RDMA on rxe0" in node.log() and "over RDMA on rxe0" in node.log()
    assert stats(server)["writes"] > 8 and stats(server)["tcp_connections"] == 0


def test_reads_go_on_while_the_node_has_no_processor(node, session):
    with counting(session) as grown, node.frozen():
        look_up(session, random.Random(2).sample(range(1, ROWS), 200))
    assert grown["reads"] > 100


@contextlib.contextmanager
def queue_pair(peer, to_write=False, password=None):
    """Gives the probe's first word, and a function that has it try an operation."""
    kind, offer = peer.call("Upgrade", ("B", to_write))
    assert kind == "Offer"
    command = [REPOSITORY / "build/rdma-probe", HOST, str(*struct.unpack_from("=H", offer)), password or offer[6:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as probe:
        try:
            yield (
                probe.stdout.readline().strip(),
                lambda *words: probe.communicate(" ".join(map(str, words)))[0].strip(),
            )
        finally:
            probe.kill()


def test_a_queue_pair_reaches_only_what_it_must(server, node):
    secret = SECRET.encode()
    mine, other = store_name(server, node), new_store(node, b"a" * 32, secret)
    await_tables(server, node)

    def attempt(store, to_write, operation, target):
        """The target is the writer's own slots, or a function of where a table of the server's is."""
        with Peer.to(node).greet(store, secret) as peer, queue_pair(peer, to_write) as (greeting, operate):
            assert greeting == "connected"
            address, size, key = struct.unpack("=QQI", peer.receive()[1])
            if store == mine and not to_write:
                table[:] = struct.unpack_from("=IQQQI", peer.call("Look")[1])[2:]
            if target != "slots":
                address, size, key = table
            return operate(operation, address + size - (7 if target == "beyond" else 8), key, 8)

    table = []
    assert attempt(mine, False, "read", "table") == "success"
    assert attempt(mine, True, "write", "slots") == "success"
    for forbidden in [
        (mine, False, "read", "beyond"),
        (mine, False, "write", "table"),
        (mine, True, "read", "table"),
        (mine, True, "write", "table"),
        (mine, True, "read", "slots"),
        (other, False, "read", "table"),
    ]:
        assert attempt(*forbidden).startswith("remote "), forbidden
    with Peer.to(node).greet(mine, secret) as peer, queue_pair(peer, password="0" * 32) as (greeting, _):
        assert greeting == "rejected"
    with server.connect() as session:
        look_up(session, random.Random(3).sample(range(1, ROWS), 50))


def test_a_node_that_dies_gives_errors_and_is_picked_up_again(server, node):
    server.restart({"tippy.memory_node_timeout": "10s"})
    create(server, 1000, "late")
    with server.connect() as session:
        look_up(session, random.Random(4).sample(range(1, ROWS), 50))
        node.kill()
        insert(session, 1001, 1010, "late")
        with pytest.raises(psycopg.errors.ConnectionFailure, match=f'memory node "{node.address}"'):
            look_up(session, random.Random(5).sample(range(1, ROWS), 50))
        node.start()
        wait_until(lambda: session.sql("SELECT tippy.flush()"), "the node", ignore=psycopg.errors.ConnectionFailure)
        await_tables(server, node)
        with counting(session) as grown:
            look_up(session, random.Random(6).sample(range(1, ROWS), 200))
        assert grown["reads"] > 100 and grown["tcp_connections"] == 0
    server.kill()
    server.settings["tippy.memory_node_timeout"] = "60s"
    assert right_rows(server.start(), "late") == 1010


def test_a_node_can_be_told_to_use_tcp(server, node):
    node.stop()
    node.arguments.append("--tcp")
    since = node.log_position()
    node.start().wait_for_log("over TCP", since)
    assert right_rows(server, "late") > 0


def test_a_node_listens_on_loopback_unless_told_otherwise():
    directory = f"--dir={workspace().new_directory('memnode')}"
    for options, said in [
        ([], "listening on 127.0.0.1:7432"),
        (["--listen=0.0.0.0:7432"], "off loopback, needs --secret-file"),
        (["--listen=0.0.0.0:7432", f"--secret-file={secret_file()}"], "using RDMA where an address has a device"),
    ]:
        with workspace().spawn(["tippy-memnode", directory, *options], stderr=subprocess.PIPE) as daemon:
            try:
                assert said in daemon.stderr.readline()
            finally:
                daemon.terminate()
