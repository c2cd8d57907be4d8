"""How long a call may take, and the pauses between its attempts."""

import contextlib
import contextvars
import math
import random
import time
from collections.abc import Iterator

# A reading of time.monotonic(), or None for no limit.
Deadline = float | None

block_deadline: contextvars.ContextVar[Deadline] = contextvars.ContextVar("block_deadline", default=None)


def within(seconds: float | None, deadline: Deadline = None) -> Deadline:
    """The earlier of a deadline and some seconds from now."""
    if seconds is None:
        return deadline
    return min(time.monotonic() + seconds, deadline or math.inf)


class Patience:
    """Pauses between attempts.  They grow, and are random so that rivals part."""

    def __init__(self, seconds: float, deadline: Deadline = None) -> None:
        self.end = min(time.monotonic() + seconds, deadline or math.inf)
        self._longest = 0.005

    def pause(self) -> bool:
        """Returns false, at once, if the time is up."""
        left = self.end - time.monotonic()
        if left > 0:
            time.sleep(min(random.uniform(0, self._longest), left))
            self._longest = min(self._longest * 1.5, 0.5)
        return left > 0


@contextlib.contextmanager
def timeout(seconds: float | None) -> Iterator[None]:
    """Give all calls in a "with" block one deadline, as pymongo.timeout() does."""
    if seconds and seconds < 0:
        raise ValueError("timeout cannot be negative")
    token = block_deadline.set(within(seconds or None, block_deadline.get()))
    try:
        yield
    finally:
        block_deadline.reset(token)
