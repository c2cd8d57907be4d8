"""CPU time, which other work on the machine disturbs far less than it does elapsed time."""

import contextlib
from pathlib import Path

from harness.daemon import Daemon


class CpuMeter:
    """Counts the time that daemons' threads run, from the scheduler's own clock; its ticks are too coarse."""

    def __init__(self, *daemons: Daemon) -> None:
        self._daemons = daemons
        self._before = self._read()

    def _read(self) -> dict[str, int]:
        nanoseconds = {}
        for process in (process for daemon in self._daemons for process in daemon.processes()):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{process.pid}/task").iterdir():
                    nanoseconds[thread.name] = int((thread / "schedstat").read_text().split()[0])
        return nanoseconds

    def seconds(self) -> float:
        """Since it was made, of the threads that are still there."""
        return sum(ran - self._before.get(thread, 0) for thread, ran in self._read().items()) / 1e9
