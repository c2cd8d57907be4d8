"""Clients in both regions, which find four in five of their rows at home.

Nearly all of a mean is the wait for far rows, so their share is exact and not
drawn at random.  Each client runs one operation at a time.
"""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from .system import REGIONS, ROUND_TRIP_MS, Key, Session, System

OPERATIONS = ("insert", "read", "update", "delete")
FAR_EVERY = 5
KB = 1000

# What a client does in a round: two far rows, and as many rows on one hashed shard as on the other.
STEPS = 2 * FAR_EVERY
MIXING_CLIENTS = 10

Step = Callable[[], object]


def timed(step: Step) -> float:
    """The milliseconds that it takes."""
    began = time.perf_counter()
    step()
    return (time.perf_counter() - began) * 1000


def side_by_side(scripts: Sequence[Sequence[Step]]) -> float:
    """The mean time of the steps.  Clients begin apart, lest they move in step on the cores that they share."""

    def run(number: int) -> list[float]:
        time.sleep(ROUND_TRIP_MS / 1000 * number / len(scripts))
        return [timed(step) for step in scripts[number]]

    with ThreadPoolExecutor(len(scripts)) as pool:
        return statistics.mean(ms for times in pool.map(run, range(len(scripts))) for ms in times)


def check_read(session: Session, key: Key, body: bytes) -> None:
    if session.read(key) != body:
        raise RuntimeError("a read returned another body than was written")


class Clients:
    """Sessions in the regions by turns, so that number n ^ 1 is in the other region than number n."""

    def __init__(self, system: System, count: int = len(REGIONS)) -> None:
        regions = [REGIONS[number % len(REGIONS)] for number in range(count)]
        with ThreadPoolExecutor(count) as pool:
            self.sessions = list(pool.map(system.connect, regions))
        self._random = random.Random(1)

    def close(self) -> None:
        for session in self.sessions:
            session.close()

    def _load(self, bodies: Sequence[bytes]) -> tuple[float, list[list[Key]]]:
        """Have each client insert the bodies; return the mean time, and each client's keys."""
        keys: list[list[Key]] = [[] for _ in self.sessions]

        def insert(number: int, body: bytes) -> None:
            keys[number].append(self.sessions[number].insert(body))

        return side_by_side([[functools.partial(insert, n, body) for body in bodies] for n in range(len(keys))]), keys

    def _bodies(self, size: int, count: int = STEPS) -> list[bytes]:
        return [self._random.randbytes(size) for _ in range(count)]

    def life_cycle(self, size: int, steps: int = STEPS, far_every: int = FAR_EVERY) -> dict[str, float]:
        """Insert, read, update and delete some rows, each once, and return the mean time of each operation."""
        bodies, updates = self._bodies(size, steps), self._bodies(size, steps)
        inserting, keys = self._load(bodies)

        def visit(operation: Callable[[Session, Key, int], object]) -> float:
            def script(n: int) -> Iterator[Step]:
                for row in range(steps):
                    writer = n ^ 1 if (row + 1) % far_every == 0 else n
                    yield functools.partial(operation, self.sessions[n], keys[writer][row], row)

            return side_by_side([list(script(n)) for n in range(len(keys))])

        return {
            "insert": inserting,
            "read": visit(lambda session, key, row: check_read(session, key, bodies[row])),
            "update": visit(lambda session, key, row: session.update(key, updates[row])),
            "delete": visit(lambda session, key, row: session.delete(key)),
        }

    def warm_up(self) -> None:
        """Have statements prepared, and routes and connections to both regions made."""
        self.life_cycle(KB, steps=2, far_every=2)

    def mixer(self) -> Callable[[int], float]:
        """Load rows, and return a function that times a mix of reads with so many percent of inserts."""
        bodies = self._bodies(KB, 2)
        _, keys = self._load(bodies)
        count = len(self.sessions)

        def read(n: int, row: int, far: bool) -> Step:
            return functools.partial(check_read, self.sessions[n], keys[n ^ far][row % 2], bodies[row % 2])

        def mix(percent: int) -> float:
            inserts = count * STEPS * percent // 100
            far_reads = round((count * STEPS - inserts) / FAR_EVERY)
            scripts: list[list[Step]] = [[] for _ in range(count)]
            for position in range(count * STEPS):
                row, n = divmod(position, count)
                if position < inserts:
                    scripts[n].append(functools.partial(self.sessions[n].insert, bodies[row % 2]))
                else:
                    scripts[n].append(read(n, row + n // 2, far=position < inserts + far_reads))
            for script in scripts:
                self._random.shuffle(script)
            return side_by_side(scripts)

        side_by_side([[read(n, row, far) for row in range(2) for far in (False, True)] for n in range(count)])
        return mix


@contextlib.contextmanager
def clients_of(systems: dict[str, System], count: int = len(REGIONS)) -> Iterator[dict[str, Clients]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(Clients(s, count))) for name, s in systems.items()}
