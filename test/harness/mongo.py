"""A private MongoDB, as an oracle and as a peer in benchmarks.

The make targets fetch it, name its directory in MONGODB, and put PyMongo on the path.
"""

import os
import shutil
import signal
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import pymongo

from .daemon import Daemon
from .waiting import wait_until
from .workspace import free_port

# Without these an idle server samples itself every second.
QUIET = ["--quiet", "--setParameter=diagnosticDataCollectionEnabled=false"]


class MongoDaemon(Daemon):
    """It listens at self.addresses, and self.env is added to its environment."""

    def __init__(self, program: str, arguments: Sequence[str], name: str, on_disk: bool) -> None:
        self.program = Path(os.environ["MONGODB"]) / "bin" / program
        if not self.program.exists() and not shutil.which("micromamba"):
            raise unittest.SkipTest("it needs MongoDB, which Debian lacks: install micromamba, and make will fetch it")
        super().__init__(name, on_disk)
        self.arguments = list(arguments)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.addresses = ["127.0.0.1"]
        self.env: dict[str, str] = {}

    def start(self, wait: bool = True) -> Self:
        listen = [f"--bind_ip={','.join(self.addresses)}", f"--port={self.port}", "--nounixsocket"]

        # It runs as the caller, since the servers' user may be unable to reach the caller's cache.
        self._launch(
            [self.program, *listen, *QUIET, *self.arguments], self.env, user=None, group=None, extra_groups=None
        )
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self) -> None:
        wait_until(self._listening, f"{self.name} to listen", timeout=120)

    def _listening(self) -> bool:
        if not self.running:
            raise RuntimeError(f"{self.name} exited:\n{self.log()}")
        return "Waiting for connections" in self.log(self._started_at)

    def _launch(self, command: Sequence[str | Path], env: dict[str, str], **options: Any) -> None:
        self._started_at = self.log_position()
        super()._launch(command, env, **options)

    def stop(self) -> None:
        self._shut_down(signal.SIGTERM, timeout=60)

    def client(self, **options: Any) -> "pymongo.MongoClient[dict[str, Any]]":
        """A client of this process alone, with PyMongo's options.  The caller closes it."""
        options.setdefault("directConnection", True)
        return pymongo.MongoClient(self.address, **options)


class Mongod(MongoDaemon):
    """For a replica set, pass "--replSet=NAME" to each member and call initiate().  A timed run wants on_disk."""

    def __init__(self, *arguments: str, name: str = "mongod", cache_gb: float = 0.25, on_disk: bool = False) -> None:
        super().__init__("mongod", arguments, name, on_disk)
        self.arguments += [f"--dbpath={self.directory}", f"--wiredTigerCacheSizeGB={cache_gb}"]


class Mongos(MongoDaemon):
    """A router; pass "--configdb=SET/ADDRESS"."""

    def __init__(self, *arguments: str, name: str = "mongos") -> None:
        super().__init__("mongos", arguments, name, on_disk=False)


def initiate(name: str, members: Sequence[Mongod], /, **config: Any) -> None:
    """Make a replica set of running members, and wait until the first leads it and the others follow."""
    hosts = [{"_id": i, "host": member.address, "priority": int(i == 0)} for i, member in enumerate(members)]
    with members[0].client() as client:
        client.admin.command("replSetInitiate", {"_id": name, "members": hosts} | config)

        def settled() -> bool:
            states = [member["stateStr"] for member in client.admin.command("replSetGetStatus")["members"]]
            return set(states[1:]) <= {"SECONDARY"} and bool(client.admin.command("hello")["isWritablePrimary"])

        wait_until(settled, f"the replica set {name} to form", timeout=120)
