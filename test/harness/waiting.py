"""Wait for a condition instead of sleeping."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None],
    what: str = "a condition",
    timeout: float = 60,
    ignore: type[Exception] | tuple[type[Exception], ...] = (),
) -> T:
    """Return the condition's first true value.  An exception in "ignore" counts as false."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        try:
            value = condition()
            if value:
                return value
            last: object = value
        except ignore as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}; the last answer was {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
