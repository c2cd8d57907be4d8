"""A private etcd of one member."""

import json
import signal
import urllib.request
from typing import Self

from .daemon import Daemon
from .waiting import wait_until
from .workspace import free_port, workspace


class Etcd(Daemon):
    def __init__(self, *arguments: str, name: str = "etcd") -> None:
        # It reserves 128 MB for its log, which costs nothing on a disk.
        super().__init__(name, on_disk=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.arguments = list(arguments)
        self.user = ""  # "name:password" for ctl(), once authentication is on

    def start(self, wait: bool = True) -> Self:
        command = [
            "etcd",
            f"--name={self.name}",
            f"--data-dir={self.directory}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster={self.name}={self.peer_url}",
            "--heartbeat-interval=50",
            "--election-timeout=250",
            "--unsafe-no-fsync",
        ]
        self._launch(command + self.arguments, {})
        if wait:
            wait_until(self._healthy, "etcd to answer", ignore=OSError)
        return self

    def _healthy(self) -> bool:
        if not self.running:
            raise RuntimeError(f"etcd exited:\n{self.log()}")
        return bool(json.loads(self.get("/health"))["health"] == "true")

    def get(self, path: str) -> str:
        """A page that it serves over HTTP, fetched past any proxy."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url + path, timeout=5) as response:
            return str(response.read(), "utf-8")

    def stop(self) -> None:
        self._shut_down(signal.SIGTERM, timeout=60)

    def ctl(self, *arguments: str) -> str:
        """What etcdctl prints."""
        return workspace().run("etcdctl", f"--endpoints={self.url}", f"--user={self.user}", *arguments).stdout
