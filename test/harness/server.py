"""A private PostgreSQL server."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psycopg
from psycopg import sql

from .daemon import Daemon
from .database import Database
from .waiting import wait_until
from .workspace import free_port, workspace

# None leaves a setting at PostgreSQL's default.
Settings = Mapping[str, str | int | float | bool | None]

DEFAULT_SETTINGS: Settings = {
    "shared_preload_libraries": "tippy",
    "listen_addresses": Database.host,
    "unix_socket_directories": "",
    "fsync": False,
    "shared_buffers": "32MB",
    "max_prepared_transactions": 64,
    "max_worker_processes": 64,
    "log_line_prefix": "%m [%p] %b: ",
}

SHUTDOWN_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}


class ServerError(Exception):
    """The server did not start.  The message holds what it logged."""


class Server(Daemon, Database):
    """A server, which also stands for its database "postgres".  The extension is not created in it.

    "directory" is the data directory: a copy of "data", such as a base backup,
    or else a new one.  It may be in memory unless "settings" turn fsync on.
    self.env is added to the server's environment.
    """

    def __init__(self, settings: Settings | None = None, name: str = "server", data: Path | None = None) -> None:
        self.settings = dict(DEFAULT_SETTINGS) | dict(settings or {})
        Daemon.__init__(self, name, on_disk=bool(self.settings["fsync"]))
        Database.__init__(self, free_port(), "postgres")
        self.bindir = workspace().bindir
        self.env = dict(workspace().sanitizer_environment)
        subprocess.run(["cp", "--archive", f"{data or workspace().template}/.", self.directory], check=True)
        self.directory.chmod(0o700)
        if data:
            workspace().give(self.directory)

    @property
    def store(self) -> Path:
        """The directory with LevelDB and its points."""
        return self.directory / "tippy"

    def _write_settings(self) -> None:
        with (self.directory / "postgresql.conf").open("w") as file:
            for name, value in [("port", self.port), *self.settings.items()]:
                if value is not None:
                    text = str(value).replace("\\", "\\\\").replace("'", "''")
                    print(f"{name} = '{text}'", file=file)

    def start(self, wait: bool = True) -> Self:
        """Start, and wait until it takes connections."""
        since = self.log_position()
        self._write_settings()
        self._launch([self.bindir / "postgres", "-D", self.directory], self.env)
        if wait:
            self.wait_ready(since)
        return self

    def wait_ready(self, since: int = 0) -> None:
        """Wait until it takes connections, as after the crash of a backend."""

        def ready() -> bool:
            if not self.running:
                raise ServerError(f"{self.name} exited:\n{self.log(since)}")
            return psycopg.pq.PGconn.ping(self.conninfo.encode()) == psycopg.pq.Ping.OK

        wait_until(ready, f"{self.name} to take connections", timeout=120)

    def stop(self, mode: str = "fast", timeout: float = 60) -> None:
        self._shut_down(SHUTDOWN_SIGNALS[mode], timeout)

    def restart(self, settings: Settings | None = None, mode: str = "fast") -> None:
        """Stop if running, change some settings, and start."""
        self.stop(mode)
        self.settings.update(settings or {})
        self.start()

    def reload(self, settings: Settings | None = None) -> None:
        """Change some settings, and wait until new sessions have them."""
        loaded = self.value("SELECT pg_conf_load_time()")
        self.settings.update(settings or {})
        self._write_settings()
        self.sql("SELECT pg_reload_conf()")
        wait_until(lambda: self.column("SELECT 1 WHERE pg_conf_load_time() > %s", [loaded]), f"{self.name} to reload")

    def kill_process(self, pid: int) -> None:
        """kill -9 one of the server's processes, and wait until the server has recovered."""
        since = self.log_position()
        [victim] = [process for process in self.processes() if process.pid == pid]
        victim.kill()
        self.wait_for_log("all server processes terminated; reinitializing", since)
        self.wait_ready(since)

    def close(self) -> None:
        # Unlike kill -9, this lets the server remove its shared memory.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop("immediate", timeout=10)
        super().close()

    def database(self, dbname: str) -> Database:
        return Database(self.port, dbname)

    def create_database(self, dbname: str, extension: bool = True) -> Database:
        self.sql(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(dbname)))
        database = self.database(dbname)
        if extension:
            database.sql("CREATE EXTENSION tippy")
        return database

    def drop_database(self, dbname: str) -> None:
        self.sql(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(dbname)))
