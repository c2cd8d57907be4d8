"""What PostgreSQL, etcd and MongoDB have in common: a directory, a log, and processes to signal."""

import contextlib
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from . import processes
from .service import Service
from .waiting import wait_until
from .workspace import workspace

# SIGKILL only ever comes from a test, so it is no crash.
CRASH = re.compile(r"^.*(terminated by signal (?!9\b)|TRAP: |PANIC: |Sanitizer:|: runtime error: ).*$", re.MULTILINE)


class Daemon(Service):
    def __init__(self, name: str, on_disk: bool = False) -> None:
        self.name = name
        self.directory = workspace().new_directory(name, on_disk)
        self.log_path = workspace().directory / f"{self.directory.name}.log"
        self.log_path.touch()
        self._process: subprocess.Popen[str] | None = None
        self._checked_to = 0
        workspace().daemons.append(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was not started"
        return self._process.pid

    def processes(self) -> list[psutil.Process]:
        """The main process, then its children."""
        return processes.family(psutil.Process(self.pid)) if self.running else []

    def _launch(self, command: Sequence[str | Path], env: dict[str, str], **options: Any) -> None:
        assert not self.running, f"{self.name} is running already"
        with self.log_path.open("a") as log:
            self._process = workspace().spawn(command, stdout=log, stderr=log, env=env, **options)

    def _shut_down(self, signum: signal.Signals, timeout: float) -> None:
        if self._process:
            self.thaw()
            self._process.send_signal(signum)
            self._process.wait(timeout)

    def freeze(self) -> None:
        """Stop every process where it is: connections stay open and nothing answers."""
        processes.send(self.processes()[:1], signal.SIGSTOP)
        processes.send(self.processes(), signal.SIGSTOP)

    def thaw(self) -> None:
        processes.send(self.processes(), signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def kill(self) -> None:
        """kill -9 every process, as at one instant."""
        self.freeze()
        victims = self.processes()
        processes.send(victims, signal.SIGKILL)
        wait_until(lambda: not self.running and not any(map(processes.is_alive, victims)), f"{self.name} to die")

    def close(self) -> None:
        """End it and remove its data.  Its log stays for the test's report."""
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def log_position(self) -> int:
        return self.log_path.stat().st_size

    def log(self, since: int = 0) -> str:
        """The log, from a log_position() on."""
        with self.log_path.open("rb") as file:
            file.seek(since)
            return file.read().decode(errors="replace")

    def wait_for_log(self, pattern: str, since: int = 0, timeout: float = 60) -> re.Match[str]:
        return wait_until(lambda: re.search(pattern, self.log(since)), f"{self.name} to log {pattern!r}", timeout)

    def take_crashes(self) -> list[str]:
        """The log's reports of crashes since the last call.  A test that provokes one takes it."""
        since, self._checked_to = self._checked_to, self.log_position()
        crashes = [match.group() for match in CRASH.finditer(self.log(since))]
        status = self._process.poll() if self._process else None
        if status is not None and status < 0 and -status not in (signal.SIGKILL, signal.SIGTERM):
            crashes.append(f"the main process was terminated by signal {-status}")
            self._process = None
        return crashes
