"""One tippy server against one plain PostgreSQL server, both with default settings."""

from collections.abc import Iterator

from ..frame import Figure, wanted
from . import tables


def figures() -> Iterator[Figure]:
    for name, measure in {
        "server-cached": tables.cached,
        "server-uncached": tables.uncached,
        "server-large": tables.large_values,
        "server-writers": tables.writers,
        "server-growth": tables.growth,
    }.items():
        if wanted(name):
            yield from measure(name)
