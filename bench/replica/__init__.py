"""What replication costs, what an idle node costs, and small rows against MongoDB."""

from collections.abc import Iterator

from bench.frame import Figure, wanted

from . import applying, committing, idling, small_rows


def figures() -> Iterator[Figure]:
    for module in (idling, applying, committing, small_rows):
        if wanted(module.TABLE):
            yield from module.measure()
