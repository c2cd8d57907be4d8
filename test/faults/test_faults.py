"""Clients on all nodes are never told anything wrong, whatever fails."""

import collections
import itertools
import os
import random
import time

import pytest

from failover.helpers import assert_sound, logs, settle
from faults.nemesis import Mesh, Nemesis
from faults.workload import Workload
from harness import REPOSITORY, wait_until

SEED = int(os.environ.get("SEED", "1"))

# Some faults end before they are noticed, and most after a failover.
SECONDS = (0.5, 2.5, 4, 4, 6)


@pytest.fixture
def mesh():
    with Mesh() as cluster:
        yield settle(cluster)


def shuffled(rng, faults):
    """Every kind once, and so on."""
    while True:
        yield from rng.sample(faults, len(faults))


def recover(cluster, workload):
    settle(cluster)
    since = time.monotonic_ns()
    wait_until(lambda: workload.has_succeeded_everywhere(since), "every node to serve its clients")


def run(cluster, count, faults=Nemesis.FAULTS):
    """Inject faults, a third of them before the last one has been recovered from, and return the problems."""
    rng = random.Random(SEED)
    with Workload(cluster, SEED) as workload:
        nemesis = Nemesis(cluster, workload, rng)
        recover(cluster, workload)
        for number, fault in enumerate(itertools.islice(shuffled(rng, faults), count), 1):
            name, seconds = rng.choice(list(cluster.nodes)), rng.choice(SECONDS)
            print(f"{time.strftime('%X')} fault {number}: {fault.__name__} {name} for {seconds} s", flush=True)
            with fault(nemesis, name):
                time.sleep(seconds)
            if rng.random() < 2 / 3 or number == count:
                recover(cluster, workload)

    settle(cluster)
    problems = workload.problems()
    outcomes = collections.Counter(operation.outcome.value for operation in workload.history)
    print(f"seed {SEED}: {dict(outcomes)}; epochs {[log['epoch'] for log in logs(cluster).values()]}")
    if problems:
        (REPOSITORY / "build/history.txt").write_text("".join(f"{operation}\n" for operation in workload.history))
    return problems


def check(cluster, count):
    before = sum(log["epoch"] for log in logs(cluster).values())
    assert run(cluster, count) == []
    assert sum(log["epoch"] for log in logs(cluster).values()) > before, "nothing failed over"
    for table in ("registers", "elements", "accounts", "receipts"):
        assert_sound(cluster, table)


@pytest.mark.timeout(600)
def test_each_fault_once(mesh):
    check(mesh, len(Nemesis.FAULTS))


@pytest.mark.slow
@pytest.mark.timeout(3 * 3600)
def test_many_faults(mesh):
    check(mesh, int(os.environ.get("FAULTS", "200")))


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("FENCING") != "off", reason='it needs the build of "make test-unfenced"')
def test_the_checker_catches_a_build_without_fencing(mesh):
    problems = run(mesh, 4, [Nemesis.isolate])
    print(*problems[:10], sep="\n")
    assert any("not linearizable" in problem for problem in problems)
