"""Work that goes on in the background while a test does something to the servers."""

import threading
from typing import Self

from .waiting import wait_until


class Activity(threading.Thread):
    """Runs work() until the block ends.  An exception ends it early, and is raised in the test."""

    stride = 1  # how much wait_for_more() waits for, unless it is told

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stopping = threading.Event()
        self.done = 0
        self._error: BaseException | None = None

    def work(self) -> None:
        """Count in "done" what succeeds, and return once "stopping" is set."""
        raise NotImplementedError

    def run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            self._error = error

    def wait_for_more(self, count: int | None = None) -> None:
        goal = self.done + (count or self.stride)
        wait_until(lambda: self.done >= goal or self._error, f"more from the {type(self).__name__}")
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self.join(120)
        assert not self.is_alive()
        if self._error:
            raise self._error
