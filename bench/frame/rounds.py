"""Measure rivals in turns, so that whatever else the machine does falls on all alike."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def interleave(rivals: Mapping[str, Callable[[], T]], rounds: int = 3) -> dict[str, list[T]]:
    """What each rival returns in each round.  They take it in turns to go first."""
    names = list(rivals)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(rivals[name]())
    return results


def medians(rivals: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """Each rival's median over interleaved rounds."""
    return {name: statistics.median(values) for name, values in interleave(rivals, rounds).items()}


def percentile(values: Iterable[float], percent: float) -> float:
    """The least value that so many percent of the values do not exceed."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100), 1) - 1]
