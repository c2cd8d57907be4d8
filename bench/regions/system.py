"""What the experiments ask of a database that is deployed in two regions."""

import abc
from typing import Any

from harness.service import Service

ROUND_TRIP_MS = 253.5
SINGAPORE, VIRGINIA = REGIONS = ("singapore", "virginia")

# At its region's address a process finds every server: near ones listen there, and far ones are relayed.
ADDRESSES = {SINGAPORE: "127.0.1.1", VIRGINIA: "127.0.2.1"}

Key = Any


class Session(abc.ABC):
    """One client's connection.  Each operation is a transaction, and raises unless it met exactly one row."""

    @abc.abstractmethod
    def insert(self, body: bytes) -> Key: ...

    @abc.abstractmethod
    def read(self, key: Key) -> bytes: ...

    @abc.abstractmethod
    def update(self, key: Key, body: bytes) -> None: ...

    @abc.abstractmethod
    def delete(self, key: Key) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class System(abc.ABC):
    """A table of keys and bodies.  A write returns when two servers have it on disk."""

    @abc.abstractmethod
    def connect(self, region: str) -> Session: ...


class Deployment(Service):
    """Servers, two to a region, that offer one system or more."""

    @abc.abstractmethod
    def fail_node(self) -> None:
        """Kill the server that takes Singapore's writes, and return when another does."""


def expect_one(count: int) -> None:
    if count != 1:
        raise RuntimeError(f"an operation met {count} rows instead of one")
