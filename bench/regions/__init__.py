"""Across regions: the experiments of the TippyDB paper, beside MongoDB and one PostgreSQL primary."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..frame import Figure, at_most, interleave, medians, wanted
from . import link, scale
from .mongodb import ShardedCluster
from .postgres import OnePrimary, Tippy, open_session
from .system import ROUND_TRIP_MS, VIRGINIA, Key, System
from .workload import FAR_EVERY, KB, MIXING_CLIENTS, OPERATIONS, Clients, clients_of, timed

T = TypeVar("T")

TIPPY, LIMIT, ZONED, HASHED, PRIMARY = "tippy", "limit", "zoned MongoDB", "hashed MongoDB", "one PostgreSQL"

# No system can do better than one round trip for each far row.
LIMIT_MS = ROUND_TRIP_MS / FAR_EVERY

# The rounds for each size of row.
SIZES = {KB: 5, 100 * KB: 3, 1000 * KB: 3}
INSERT_PERCENTS = (1, 5, 15, 25, 50)
TARGETS = {"insert": at_most(1), "read": at_most(1.04), "update": at_most(1.08), "delete": at_most(1.08)}


def in_rounds(rivals: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """The peers that mostly wait for the link take long and vary little, so they run in the first round only."""
    results = interleave(rivals, 1)
    for name, more in interleave({name: rivals[name] for name in (ZONED, TIPPY)}, rounds - 1).items():
        results[name] += more
    return results


def for_all(clients: Mapping[str, Clients], action: Callable[[Clients], T]) -> dict[str, T]:
    """Run an action on all systems at once."""
    with ThreadPoolExecutor(len(clients)) as pool:
        return dict(zip(clients, pool.map(action, clients.values()), strict=True))


def operations(systems: dict[str, System]) -> Iterator[Figure]:
    with clients_of(systems) as clients:
        for_all(clients, Clients.warm_up)
        for size, rounds in SIZES.items():
            results = in_rounds({name: functools.partial(c.life_cycle, size) for name, c in clients.items()}, rounds)
            for operation in OPERATIONS:
                times = {name: statistics.median(r[operation] for r in each) for name, each in results.items()}
                limit = {} if operation == "insert" else {LIMIT: LIMIT_MS}
                target = TARGETS[operation] if size == KB else None
                work = f"{operation}, {size // KB:,} KB"
                yield Figure("regions", work, "ms", times.pop(TIPPY), times | limit, target, LIMIT if limit else ZONED)


def operations_after_failure(systems: dict[str, System]) -> Iterator[Figure]:
    """Every system now waits for the link most of the time, so they run at once, and for one round."""
    with clients_of(systems) as clients:
        for_all(clients, Clients.warm_up)
        for size in SIZES:
            results = for_all(clients, functools.partial(Clients.life_cycle, size=size))
            for operation in OPERATIONS:
                times = {name: result[operation] for name, result in results.items()}
                yield Figure("regions-failed", f"{operation}, {size // KB:,} KB", "ms", times.pop(TIPPY), times)


def insert_shares(systems: dict[str, System]) -> Iterator[Figure]:
    with clients_of(systems, MIXING_CLIENTS) as clients:
        mixers = for_all(clients, Clients.mixer)
        for percent in INSERT_PERCENTS:
            results = in_rounds({name: functools.partial(mix, percent) for name, mix in mixers.items()}, 3)
            times = {name: statistics.median(each) for name, each in results.items()}
            peers = {name: times[name] for name in (ZONED, HASHED, PRIMARY)} | {LIMIT: LIMIT_MS * (1 - percent / 100)}
            yield Figure("regions-shares", f"{percent}% inserts", "ms", times[TIPPY], peers, against=LIMIT)


def first_read(system: System, key: Key) -> float:
    with contextlib.ExitStack() as stack:
        time = timed(lambda: stack.enter_context(contextlib.closing(system.connect(VIRGINIA))).read(key))
    return time


def single_statements(tippy: Tippy, systems: dict[str, System]) -> Iterator[Figure]:
    """Where a mean comes from: each kind of statement by itself, with the rows of Singapore."""
    table = "regions-statements"
    systems = {name: systems[name] for name in (TIPPY, ZONED, PRIMARY)}
    body = bytes(range(250)) * 4
    with clients_of(systems) as clients:
        for_all(clients, Clients.warm_up)
        near, far = ({name: c.sessions[number] for name, c in clients.items()} for number in range(2))
        keys = {name: session.insert(body) for name, session in near.items()}

        def figure(work: str, step: Callable[[str], object], tries: int) -> Figure:
            times = medians({name: functools.partial(timed, functools.partial(step, name)) for name in systems}, tries)
            return Figure(table, work, "ms", times.pop(TIPPY), times)

        yield figure("insert", lambda name: near[name].insert(body), 100)
        yield figure("read of a near row", lambda name: near[name].read(keys[name]), 100)
        with contextlib.closing(open_session(tippy.cluster["sg2"])) as session:
            time = statistics.median(timed(lambda: session.read(keys[TIPPY])) for _ in range(100))
            yield Figure(table, "the same, through the region's other node", "ms", time)
        yield figure("read of a far row", lambda name: far[name].read(keys[name]), 5)

    times = medians({name: functools.partial(first_read, systems[name], keys[name]) for name in systems})
    trips = {name: time / ROUND_TRIP_MS for name, time in times.items()}
    yield Figure(table, "connecting, and then that far read", "ms", times.pop(TIPPY), times)
    yield Figure(table, "the same", "round trips", trips[TIPPY], target=at_most(2))
    for size in (KB, 1000 * KB):
        yield Figure(table, f"fetching {size // KB:,} KB", "ms", link.fetch_ms(size, 5), subject="the link alone")


def comparisons() -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        tippy, mongodb, primary = Tippy(), ShardedCluster(), OnePrimary()
        deployments = [stack.enter_context(contextlib.closing(each)) for each in (tippy, mongodb, primary)]
        with ThreadPoolExecutor() as pool:
            for started in [pool.submit(deployment.start) for deployment in deployments]:
                started.result()
        systems = {TIPPY: tippy, ZONED: mongodb.zoned, HASHED: mongodb.hashed, PRIMARY: primary}

        if wanted("regions-statements"):
            yield from single_statements(tippy, systems)
        if wanted("regions-shares"):
            yield from insert_shares(systems)
        if wanted("regions"):
            yield from operations(systems)
        if wanted("regions-failed"):
            outages = {TIPPY: timed(tippy.fail_node) / 1000, ZONED: timed(mongodb.fail_node) / 1000}
            yield Figure("regions-outage", "from the kill to the next write", "s", outages.pop(TIPPY), outages)
            primary.fail_node()
            yield from operations_after_failure(systems)


def figures() -> Iterator[Figure]:
    if any(map(wanted, ("regions-statements", "regions-shares", "regions", "regions-failed"))):
        yield from comparisons()
    if wanted("regions-scale"):
        yield from scale.figures()
