"""A private memory node, and a server that keeps its store on one."""

import signal
from pathlib import Path
from typing import Self

from .daemon import Daemon
from .server import Server, Settings
from .waiting import wait_until
from .workspace import free_port, workspace


class MemoryNode(Daemon):
    """self.bindir, self.arguments and self.env may be changed between starts."""

    def __init__(self, *arguments: str, host: str = "127.0.0.1", name: str = "memnode", on_disk: bool = False) -> None:
        super().__init__(name, on_disk)
        self.host = host
        self.port = free_port()
        self.address = f"{host}:{self.port}"
        self.bindir = workspace().bindir
        self.arguments = list(arguments)
        self.env = dict(workspace().sanitizer_environment)

    def start(self) -> Self:
        since = self.log_position()

        def listening() -> bool:
            if not self.running:
                raise RuntimeError(f"{self.name} exited:\n{self.log(since)}")
            return "listening on" in self.log(since)

        program = self.bindir / "tippy-memnode"
        self._launch([program, f"--listen={self.address}", f"--dir={self.directory}", *self.arguments], self.env)
        wait_until(listening, f"{self.name} to listen")
        return self

    def stop(self) -> None:
        self._shut_down(signal.SIGTERM, timeout=60)

    def store_of(self, server: Server) -> Path:
        """The directory that stands for the server's directory "tippy"."""
        ticket = dict(line.split(" ", 1) for line in (server.directory / "tippy/memory_node").read_text().splitlines())
        return self.directory / ticket["store"] / "tippy"


class ServerOnMemoryNode(Server):
    """The two stop and are killed together, and have the same environment.

    The node starts again at once, for single-user mode; it leaves the store alone until it is asked for.
    """

    def __init__(self, settings: Settings | None = None, name: str = "server", data: Path | None = None) -> None:
        super().__init__(settings, name, data)
        self.node = MemoryNode(name=f"{name}-memnode", on_disk=bool(self.settings["fsync"]))
        self.settings["tippy.memory_node"] = self.node.address

    @property
    def store(self) -> Path:
        moved = (self.directory / "tippy/memory_node").exists() and self.node.store_of(self).parent.exists()
        return self.node.store_of(self) if moved else super().store

    def start(self, wait: bool = True) -> Self:
        if not self.node.running or self.node.env != self.env:
            self.node.stop()
            self.node.env = dict(self.env)
            self.node.start()
        return super().start(wait)

    def stop(self, mode: str = "fast", timeout: float = 60) -> None:
        super().stop(mode, timeout)
        if self.node.running:
            self.node.stop()
            self.node.start()

    def kill(self) -> None:
        self.node.freeze()
        super().kill()
        if self.node.running:
            self.node.kill()
            self.node.start()

    def close(self) -> None:
        self.node.close()
        super().close()
