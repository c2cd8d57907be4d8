"""A memory node over TCP on loopback, at the store's interface, beside plain LevelDB in the calling process."""

import functools
import os
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

from harness import REPOSITORY, MemoryNode, workspace

from ..frame import Figure, at_least, at_most, interleave, wanted

PROGRAM = "build/memnode-bench"
ROWS = 200_000
READS = 20_000
ROW_BYTES = 20 + 400
JUDGED_THREADS = 4
PLAIN = "plain LevelDB"


class Work(NamedTuple):
    operations: float
    seconds: float
    reads: float
    requests: float
    bytes: float


Run = dict[str, Work]


def run(threads: int, *node: str) -> Run:
    directory = workspace().new_directory("store", on_disk=True)
    command = [str(REPOSITORY / PROGRAM), str(ROWS), str(READS), str(threads), str(directory), *node]
    lines = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.splitlines()
    shutil.rmtree(directory)
    return {name: Work(*map(float, numbers)) for name, *numbers in map(str.split, lines)}


def run_on_node(threads: int) -> Run:
    with MemoryNode("--tcp", on_disk=True) as node:
        return run(threads, node.address)


def rate(runs: list[Run], work: str) -> float:
    return statistics.median(each[work].operations / each[work].seconds for each in runs)


def counts(runs: list[Run]) -> Iterator[Figure]:
    """The worst of all runs."""

    def each(work: str, what: str) -> Callable[[Run], float]:
        return lambda run: float(getattr(run[work], what) / run[work].operations)

    def sent(run: Run) -> float:
        return (run["fillrandom"].bytes + run["compaction"].bytes) / (ROWS * ROW_BYTES)

    for work, unit, count, target in [
        ("hit", "READs", each("readrandom", "reads"), at_most(1.05)),
        ("hit", "requests", each("readrandom", "requests"), None),
        ("hit while writing", "READs", each("readwhilewriting", "reads"), at_most(1.05)),
        ("hit while writing", "requests", each("readwhilewriting", "requests"), None),
        ("miss", "READs", each("readmissing", "reads"), at_most(0.05)),
        ("miss", "requests", each("readmissing", "requests"), None),
        ("value in a scan forward", "READs", each("forward", "reads"), None),
        ("value in a scan backward", "READs", each("backward", "reads"), None),
        ("byte written, with its compactions", "network bytes", sent, at_most(1.2)),
    ]:
        yield Figure("memnode-counts", f"for each {work}", unit, max(map(count, runs)), target=target)


def figures() -> Iterator[Figure]:
    if not wanted("memnode-counts") and not wanted("memnode-speed"):
        return
    workspace()
    make = ["make", "-s", PROGRAM, f"PG_CONFIG={os.environ.get('PG_CONFIG', 'pg_config')}"]
    subprocess.run(make, cwd=REPOSITORY, check=True)

    results = {
        threads: interleave(
            {"tippy": functools.partial(run_on_node, threads), PLAIN: functools.partial(run, threads)},
            rounds=3 if threads == JUDGED_THREADS else 1,
        )
        for threads in (1, 2, 4, 8, 16)
    }
    yield from counts([each for runs in results.values() for each in runs["tippy"]])
    for work in "fillrandom", "readrandom", "readwhilewriting":
        for threads, runs in results.items():
            target = at_least(1) if (work, threads) == ("fillrandom", JUDGED_THREADS) else None
            name = f"{work}, {threads} thread{'s' * (threads > 1)}"
            yield Figure(
                "memnode-speed", name, "ops/s", rate(runs["tippy"], work), {PLAIN: rate(runs[PLAIN], work)}, target
            )
