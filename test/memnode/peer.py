"""The protocol of src/memnode/wire.h, for tests to say what no server would."""

import hmac
import re
import socket
import struct

from harness import REPOSITORY

TYPES = re.findall(r"\w+", re.search(r"std::variant<(.*?)>", (REPOSITORY / "src/memnode/wire.h").read_text(), re.S)[1])

NONCE = b"0" * 32
TURNS = (b"1" * 32, b"2" * 32)


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def frame(body):
    return struct.pack("=II", len(body), crc32c(body)) + body


def body(kind, *fields):
    """A field is bytes, or a pair of struct's format and a number."""
    parts = [struct.pack("=I", len(f)) + f if isinstance(f, bytes) else struct.pack(f"={f[0]}", f[1]) for f in fields]
    return bytes([TYPES.index(kind)]) + b"".join(parts)


def entry(key, data=None):
    return struct.pack("=BI", len(key), 0xFFFFFFFF if data is None else len(data)) + key + (data or b"")


class Refused(Exception):
    pass


class Peer:
    def __init__(self, connection):
        self.socket = connection
        self.socket.settimeout(60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to(cls, node):
        return cls(socket.create_connection((node.host, node.port)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def _read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("the connection was closed")
            data += more
        return data

    def send(self, kind, *fields):
        self.socket.sendall(frame(body(kind, *fields)))

    def receive(self):
        """The type and the bytes of the fields."""
        size, _ = struct.unpack("=II", self._read(8))
        data = self._read(size)
        if TYPES[data[0]] == "Refusal":
            raise Refused(data[6:].decode(errors="replace"))
        return TYPES[data[0]], data[1:]

    def call(self, kind, *fields):
        self.send(kind, *fields)
        return self.receive()

    def hello(self, store, secret=b"", create=False):
        """Takes the challenge, and returns the fields of the answer to it."""
        _, challenge = self.receive()
        proof = hmac.digest(secret, b"s" + store + str(int(create)).encode() + NONCE + challenge[8:], "sha256")
        return store, ("B", create), NONCE, proof

    def greet(self, store, secret=b"", create=False):
        assert self.call("Hello", *self.hello(store, secret, create))[0] == "Admitted"
        assert self.receive()[0] == "Welcome"
        return self

    def drain(self):
        """Say no more, and wait until the other side has finished."""
        try:
            self.socket.shutdown(socket.SHUT_WR)
            while self.socket.recv(65536):
                pass
        except TimeoutError:
            raise
        except OSError:
            pass


def store_name(server, node):
    return node.store_of(server).parent.name.encode()


def new_store(node, name, secret):
    with Peer.to(node).greet(name, secret, create=True) as peer:
        peer.call("Listing", ("Q", 1), ("Q", 0), b"state", ("I", 0))
        peer.call("Claim", *TURNS, ("B", 0), ("B", 0), b"state")
    return name


def feed(peer):
    assert peer.call("Feed", *TURNS, ("Q", 0), ("Q", 0), ("I", 100), ("B", 0), ("Q", 0))[0] == "Progress"
