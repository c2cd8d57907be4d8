"""Find and signal the processes that the harness started, and their descendants.

Run as a program, this is the janitor.  It reads process ids from a pipe that
only the harness holds open; when the pipe closes, however the harness ended, it
ends those processes and removes the directories named by its arguments.
"""

import contextlib
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator

import psutil


def family(process: psutil.Process) -> list[psutil.Process]:
    """The process, then its descendants; nothing if it has gone."""
    try:
        return [process, *process.children(recursive=True)] if process.is_running() else []
    except psutil.NoSuchProcess:
        return []


def send(processes: Iterable[psutil.Process], signum: signal.Signals) -> None:
    """psutil checks each start time, so a process that reuses an id is never hit."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


@contextlib.contextmanager
def stopped_process(pid: int) -> Iterator[None]:
    """The process may be killed meanwhile."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        send([process], signal.SIGCONT)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def main(directories: Iterable[str]) -> None:
    started = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            started.append(psutil.Process(int(line)))
    everyone = [member for process in started for member in family(process)]

    # A postmaster that gets SIGQUIT removes its shared memory; one that is killed cannot.
    send(everyone, signal.SIGCONT)
    send(started, signal.SIGQUIT)
    psutil.wait_procs([process for process in started if is_alive(process)], timeout=3)
    send(everyone, signal.SIGKILL)
    psutil.wait_procs([process for process in everyone if is_alive(process)], timeout=3)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
