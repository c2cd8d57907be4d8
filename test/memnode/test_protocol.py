"""The daemon's options, the secret, and peers that say what they should not."""

import concurrent.futures
import contextlib
import os
import random
import socket
import struct

import pytest

from harness import MemoryNode, Server, ServerError, free_port, workspace
from memnode.helpers import SECRET, await_tables, create, on, right_rows, secret_file
from memnode.peer import NONCE, TURNS, Peer, Refused, body, entry, feed, frame, new_store, store_name

KEY = b"k" * 20


@pytest.fixture(scope="module")
def node():
    with MemoryNode(f"--secret-file={secret_file(SECRET + chr(10))}") as node:
        yield node


@pytest.fixture(scope="module")
def server(node):
    """Its secret was saved on another kind of system."""
    with Server(on(node, {"tippy.memory_node_secret_file": secret_file(SECRET + "\r\n")})) as server:
        server.sql("CREATE EXTENSION tippy")
        create(server, 3000)
        server.sql("SELECT tippy.compact()")
        await_tables(server, node)
        yield server


def enter(node, store, create=False):
    return Peer.to(node).greet(store, SECRET.encode(), create)


def batch(sequence, entries):
    return "Batch", ("Q", sequence), ("B", 0), ("Q", 0), b"state", entries


def test_bad_options_are_refused_with_their_cure(node):
    open_secret = secret_file()
    open_secret.chmod(0o644)
    usual = [f"--dir={workspace().new_directory('unused')}", f"--listen=127.0.0.1:{free_port()}"]
    for option, message in [
        # This address is kept for documentation, so no machine has it to listen on.
        ("--listen=192.0.2.1:7432", "off loopback, needs --secret-file"),
        ("--listen=7432", "not of the form host:port"),
        (f"--listen={node.address}", "Address already in use"),
        (f"--dir={node.directory}", "in use by another tippy-memnode"),
        ("--dir=", "--dir is missing"),
        ("--memory=12", "takes a number and kB, MB, GB or TB"),
        ("--memory=99999999999TB", "takes a number and"),
        ("--memory-per-store=1MB", "must be at least 16 MB"),
        (f"--secret-file={secret_file('short')}", "must have 16 to 1024 bytes"),
        (f"--secret-file={open_secret}", "is open to all users"),
        ("--secret-file=missing", "could not open file"),
        ("--unknown", "try --help"),
    ]:
        result = workspace().run("tippy-memnode", *usual, option, check=False, env=node.env)
        assert result.returncode == 1 and message in result.stderr, option


def test_a_server_needs_the_secret(node, make_node, make_server):
    before = set(node.directory.iterdir())
    server = make_server(start=False)
    for where, secret, message in [
        (node, None, "the secret is wrong or missing"),
        (node, secret_file(SECRET.upper()), "the secret is wrong or missing"),
        (node, "missing", 'could not open file "missing"'),
        (make_node(), secret_file(), "the server has a secret, and the node none"),
    ]:
        with pytest.raises(ServerError, match=f'memory node "{where.address}": {message}'):
            server.restart(on(where, {"tippy.memory_node_secret_file": secret}))
    assert set(node.directory.iterdir()) <= before


def test_a_proof_is_good_for_one_connection_and_one_store(node, server):
    with Peer.to(node) as first, Peer.to(node) as second:
        hello = first.hello(store_name(server, node), SECRET.encode())
        second.receive()
        with pytest.raises(Refused, match="the secret is wrong"):
            second.call("Hello", *hello)
        with pytest.raises(Refused, match="the secret is wrong"):
            first.call("Hello", b"f" * 32, *hello[1:])
    with Peer.to(node) as peer, pytest.raises(Refused, match="it is no greeting"):
        peer.receive()
        peer.call("Stats")


@pytest.mark.parametrize(
    ("says", "message"),
    [
        (lambda version: frame(body("Challenge", ("I", version + 1), NONCE)), "it runs another version of tippy"),
        (
            lambda version: frame(body("Challenge", ("I", version), NONCE)) + frame(body("Admitted", b"x" * 32)),
            "it does not know the secret",
        ),
        (lambda _: b"HTTP/1.1 400 Bad Request\r\n\r\n", "malformed message"),
    ],
    ids=["version", "impostor", "garbage"],
)
def test_a_server_gives_nothing_to_what_is_not_its_node(node, make_server, says, message):
    with Peer.to(node) as peer:
        [version] = struct.unpack_from("=I", peer.receive()[1])
    heard = []

    def pretend(listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
                    connection.sendall(says(version))
                    heard.append(b"".join(iter(lambda c=connection: c.recv(65536), b"")))

    with concurrent.futures.ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        pool.submit(pretend, listener)
        settings = {"tippy.memory_node": f"127.0.0.1:{listener.getsockname()[1]}", "tippy.store_timeout": "200ms"}
        try:
            with pytest.raises(ServerError, match=message):
                make_server(settings | {"tippy.memory_node_secret_file": secret_file()})
        finally:
            listener.shutdown(socket.SHUT_RDWR)
    assert all(len(said) < 150 and SECRET.encode() not in said for said in heard)


def test_a_peer_reaches_only_what_it_was_granted(node, server):
    mine = store_name(server, node)
    with enter(node, mine) as peer:
        _, _, _, size, key = struct.unpack_from("=IQQQI", peer.call("Look")[1])
        assert peer.call("Read", ("Q", size - 8), ("I", key), ("I", 8))[1].endswith(bytes.fromhex("57fb808b247547db"))

    other = new_store(node, b"a" * 32, SECRET.encode())
    with enter(node, other) as writer:
        feed(writer)
        for store, look, request, message in [
            (mine, False, ("Read", ("Q", 0), ("I", key), ("I", 8)), "not granted"),
            (other, True, ("Read", ("Q", 0), ("I", key), ("I", 8)), "not granted"),
            (mine, True, ("Read", ("Q", size - 7), ("I", key), ("I", 8)), "not granted"),
            (mine, True, ("Read", ("Q", 2**64 - 1), ("I", key), ("I", 8)), "not granted"),
            (other, False, ("Fetch", b"../../../" + mine + b"/turn", ("Q", 0), ("I", 32)), "names no file"),
            (mine, False, ("Put", b"000005.ldb", b"x"), "exists already"),
            (mine, False, ("Listing", ("Q", 99), ("Q", 0), b"state", ("I", 0)), "exists already"),
            (mine, False, batch(1, entry(KEY)), "it is no request"),
            (mine, False, ("Feed", *TURNS, ("Q", 0), ("Q", 0), ("I", 0), ("B", 0), ("Q", 0)), "not of the same moment"),
            (mine, False, ("Claim", *TURNS, ("B", 0), ("B", 1), b"state"), "not of the same moment"),
            (mine, False, ("Turns", *TURNS), "not of the same moment"),
            (mine, False, ("Get", ("I", 2**31), entry(KEY)), "too much"),
        ]:
            with enter(node, store) as peer, pytest.raises(Refused, match=message):
                if look:
                    peer.call("Look")
                peer.call(*request)
    with pytest.raises(Refused, match="not hexadecimal"), Peer.to(node) as peer:
        peer.greet(b"../" * 10 + b"..", SECRET.encode(), create=True)
    assert right_rows(server) == 3000


def test_strangers_who_say_nothing_keep_nobody_out(node, server):
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(Peer.to(node)) for _ in range(600)]
        for stranger in strangers[-10:]:
            stranger.receive()
            stranger.socket.sendall(b"\x70\0\0")
        assert right_rows(server) == 3000
        with pytest.raises(ConnectionError):
            strangers[0].receive()
            strangers[0].receive()


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        length = rng.choice([1, 1, 4, 8])
        data[at : at + rng.choice([0, length, length, length, len(data)])] = rng.choice(
            [rng.randbytes(length), bytes(length), b"\xff" * length, b"\x01"]
        )
    return bytes(data)


def test_the_node_survives_malformed_messages(node, server):
    """Most have a right checksum, and so reach the parser.  "make test-fuzz" goes deeper into that alone."""
    rng = random.Random(int(os.environ.get("SEED", "1")))
    ends = entry(b"a" * 12) + entry(b"z" * 12)
    requests = [
        ("Upgrade", ("B", 1)),
        ("Export",),
        ("Listing", ("Q", 1), ("Q", 0), b"state", ("I", 1), b"000005.log", ("Q", 0), ("I", 0)),
        ("Fetch", b"MANIFEST-000002", ("Q", 0), ("I", 10)),
        ("Put", b"000005.ldb", b"bytes"),
        ("Look",),
        ("Read", ("Q", 0), ("I", 1), ("I", 10)),
        ("Get", ("I", 1000), entry(KEY) * 9),
        ("Scan", ("I", 1000), ("I", 10), ("B", 1), ends),
        ("Measure", ends * 2),
        ("Compact", ends),
        ("Compacted", ("Q", 1)),
        ("Stats",),
    ]
    store = new_store(node, b"b" * 32, SECRET.encode())
    with enter(node, store) as anchor:
        with enter(node, store) as writer:
            feed(writer)
        processes = [node.pid, *(p.pid for p in node.processes() if p.cwd().endswith(store.decode()))]
        for _ in range(1500):
            stage = rng.choice(["greeting", "request", "request", "batch"])
            with Peer.to(node) if stage == "greeting" else enter(node, store) as peer:
                if stage == "greeting":
                    sound = body("Hello", *peer.hello(store, SECRET.encode()))
                elif stage == "batch":
                    feed(peer)
                    sound = body(*batch(1, entry(KEY, b"value") + entry(KEY) + entry(KEY + b"2", b"")))
                else:
                    sound = body(*rng.choice(requests))
                peer.socket.sendall(frame(mutate(rng, sound)) if rng.random() < 0.9 else mutate(rng, frame(sound)))
                peer.drain()
        assert anchor.call("Stats")[0] == "Answer"
        assert set(processes) <= {process.pid for process in node.processes()}
    for reason in "cut short", "checksum mismatch", "too long", "out of range", "wrong size":
        assert reason in node.log()
    assert right_rows(server) == 3000
