"""One program, with one client, on tippy.mongo and on PyMongo: 16 kB documents of 1,000 fields.

Every write is on disk when it returns, and where there is a copy, on its disk too.
"""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tippy.mongo
from harness import Cluster, Server
from harness.daemon import Daemon
from harness.mongo import Mongod, initiate
from harness.server import Settings

from .frame import CpuMeter, Figure, at_least, interleave, wanted

DOCUMENTS = 400
ROUNDS = 3
FIELDS = [f"field_{number:04}" for number in range(1000)]
SETTINGS: Settings = {"fsync": True, "shared_buffers": "128MB"}

# HyperDex's ratios to the MongoDB of its day.
TARGETS = {"sorted load": 2, "random save": 2, "$inc": 2, "$set": 1.5, "remove": 4}


@dataclass
class Rival:
    database: Any
    daemons: Sequence[Daemon]


class Cost(NamedTuple):
    """Seconds for each operation."""

    elapsed: float
    cpu: float


def measure(rival: Rival, operation: Callable[[int], Any], keys: Sequence[int]) -> Cost:
    servers, client, began = CpuMeter(*rival.daemons), time.process_time(), time.perf_counter()
    done = sum(map(operation, keys))
    elapsed, cpu = time.perf_counter() - began, time.process_time() - client + servers.seconds()
    assert done == len(keys), "an operation changed nothing"
    return Cost(elapsed / done, cpu / done)


def play(rival: Rival, number: int) -> dict[str, Cost]:
    """One round.  Both rivals get the same documents, in the same order."""
    chance = random.Random(number)
    collection = rival.database.documents
    keys = range(number * DOCUMENTS, (number + 1) * DOCUMENTS)
    bodies = [{field: chance.randrange(2**30) for field in FIELDS} for _ in range(50)]
    first, second = ({key: {"_id": key} | bodies[(key + shift) % len(bodies)] for key in keys} for shift in (0, 1))

    def change(key: int, update: dict[str, Any]) -> Any:
        return collection.update_one({"_id": key}, update).modified_count

    operations: dict[str, Callable[[int], Any]] = {
        "sorted load": lambda key: collection.insert_one(first[key]).acknowledged,
        "random save": lambda key: collection.replace_one({"_id": key}, second[key], upsert=True).modified_count,
        "$inc": lambda key: change(key, {"$inc": {chance.choice(FIELDS): 1}}),
        "$set": lambda key: change(key, {"$set": {chance.choice(FIELDS): -1 - key}}),
        "remove": lambda key: collection.delete_one({"_id": key}).deleted_count,
    }
    collection.replace_one({"_id": -1}, {}, upsert=True)
    return {
        work: measure(rival, operation, keys if work == "sorted load" else chance.sample(keys, len(keys)))
        for work, operation in operations.items()
    }


def compare(table: str, setting: str, rivals: dict[str, Rival]) -> Iterator[Figure]:
    def rounds_of(rival: Rival) -> Callable[[], dict[str, Cost]]:
        numbers = itertools.count()
        return lambda: play(rival, next(numbers))

    results = interleave({name: rounds_of(rival) for name, rival in rivals.items()}, ROUNDS)
    for work, target in TARGETS.items():
        rates = {name: 1 / statistics.median(costs[work].elapsed for costs in results[name]) for name in rivals}
        cpu = {name: 1e6 * statistics.median(costs[work].cpu for costs in results[name]) for name in rivals}
        yield Figure(table, work, "ops/s", rates.pop("tippy"), rates, at_least(target))
        yield Figure("documents-cpu", f"{work}, {setting}", "µs", cpu.pop("tippy"), cpu)


def alone() -> Iterator[Figure]:
    with Server(SETTINGS) as server, Mongod(cache_gb=1, on_disk=True) as mongod:
        server.sql("CREATE EXTENSION tippy")
        with tippy.mongo.MongoClient[Any](server.conninfo) as ours, mongod.client(w=1, journal=True) as theirs:
            rivals = {"tippy": Rival(ours.bench, [server]), "MongoDB": Rival(theirs.bench, [mongod])}
            yield from compare("documents", "alone", rivals)


def with_a_copy() -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster({"local": ["one", "two"]}, SETTINGS))
        members = [stack.enter_context(Mongod("--replSet=bench", cache_gb=1, on_disk=True)) for _ in range(2)]
        initiate("bench", members)
        ours = stack.enter_context(tippy.mongo.MongoClient[Any](cluster["one"].conninfo))
        theirs = stack.enter_context(members[0].client(w="majority", journal=True))
        rivals = {"tippy": Rival(ours.bench, [*cluster, cluster.etcd]), "MongoDB": Rival(theirs.bench, members)}
        yield from compare("documents-replicated", "with a copy", rivals)


def figures() -> Iterator[Figure]:
    if wanted("documents"):
        yield from alone()
    if wanted("documents-replicated"):
        yield from with_a_copy()
