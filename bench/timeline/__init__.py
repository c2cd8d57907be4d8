"""The microblog of docs/microblog.md, beside fan-out by a trigger on heap and by the client on MongoDB."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import psycopg

from harness import wait_until

from ..frame import Figure, at_most, interleave, medians, percentile, wanted
from ..regions.postgres import open_session
from ..regions.system import ROUND_TRIP_MS, SINGAPORE
from ..regions.workload import timed
from .graph import FOLLOWER_COUNTS, Graph
from .systems import Heap, Microblog, MongoDB, Tippy, read_page

MB = 1e6
TWEETS, READS, READ_ROUNDS = 15, 200, 7
FOLLOWER_ROUNDS, PEER_FOLLOWER_ROUNDS = 60, 7
SHORT_ROUND_TRIP_MS = 20
DEALS = 101
DELAY_TRIES = 15
PAUSE = 0.02
PHASE_SECONDS = 3

Systems = Mapping[str, Microblog]

# For each round, the milliseconds of a tweet for each of FOLLOWER_COUNTS.
Rounds = list[list[float]]


def against_peers(table: str, work: str, unit: str, values: Mapping[str, float], bound: float | None = None) -> Figure:
    peers = {name: value for name, value in values.items() if name != "tippy"}
    return Figure(table, work, unit, values["tippy"], peers, at_most(bound) if bound else None)


def tweet_ms(system: Microblog, author: UUID, body: str) -> float:
    elapsed = timed(functools.partial(system.tweet, author, body))
    system.settle()
    return elapsed


def read_ms(read: Callable[[UUID], list[str]], users: Sequence[UUID]) -> float:
    return statistics.median(timed(functools.partial(read, user)) for user in users)


def operations(systems: Systems, graph: Graph, authors: Sequence[UUID]) -> Iterator[Figure]:
    times: dict[str, list[float]] = {name: [] for name in systems}
    for author in authors[:TWEETS]:
        body = graph.body()
        for name, system in systems.items():
            times[name].append(tweet_ms(system, author, body))
    yield against_peers("timeline", "tweet", "ms", {name: statistics.median(ms) for name, ms in times.items()})

    users = graph.random.sample(graph.active, READS)
    for work, bound in (("userline", None), ("timeline", 1.5)):
        reads = {name: getattr(system, work) for name, system in systems.items()}
        pages = [[read(user) for user in users] for read in reads.values()]
        if any(page != pages[0] for page in pages):
            raise RuntimeError(f"the systems disagree on a {work}")
        rivals = {name: functools.partial(read_ms, read, users) for name, read in reads.items()}
        yield against_peers("timeline", work, "ms", medians(rivals, READ_ROUNDS), bound)


def tweet_rounds(system: Microblog, graph: Graph, count: int) -> Rounds:
    """A fan-out leaves work for the disk, so no size may always follow the same other, as it would in a rotation."""
    rounds = []
    for _ in range(count):
        times = {}
        for size in graph.random.sample(FOLLOWER_COUNTS, len(FOLLOWER_COUNTS)):
            system.touch(graph.probes[size])
            times[size] = tweet_ms(system, graph.probes[size], graph.body())
        rounds.append([times[size] for size in FOLLOWER_COUNTS])
    return rounds


def median_by_size(rounds: Rounds) -> list[float]:
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def spread(rounds: Rounds) -> float:
    found = median_by_size(rounds)
    return max(found) / min(found)


def spread_by_chance(rounds: Rounds, generator: random.Random) -> float:
    """What noise alone would give: the spread when each round's times are dealt to the sizes at random."""
    return statistics.median(spread([generator.sample(times, len(times)) for times in rounds]) for _ in range(DEALS))


def followers(systems: Systems, tippy: Tippy, graph: Graph) -> Iterator[Figure]:
    """No tweet crosses the link, but waiting for its fan-out does.  A shorter one leaves time for more rounds."""
    tippy.set_round_trip(SHORT_ROUND_TRIP_MS)
    found = {
        name: tweet_rounds(system, graph, FOLLOWER_ROUNDS if system is tippy else PEER_FOLLOWER_ROUNDS)
        for name, system in systems.items()
    }
    tippy.set_round_trip(ROUND_TRIP_MS)
    for index, size in enumerate(FOLLOWER_COUNTS):
        times = {name: median_by_size(rounds)[index] for name, rounds in found.items()}
        yield against_peers("timeline-followers", f"{size:,}", "ms", times)

    spreads = {name: spread(rounds) for name, rounds in found.items()}
    spreads["tippy, by chance alone"] = spread_by_chance(found["tippy"], graph.random)
    for name, times_slower in spreads.items():
        target = at_most(1.2) if name == "tippy" else None
        yield Figure("timeline-spread", name, "times", times_slower, target=target, subject="slowest / fastest")


def delays(tippy: Tippy, graph: Graph) -> Iterator[Figure]:
    author = graph.probes[100]
    places = {"sg1": "the author's node", "sg2": "its neighbour", "va1": "the other region"}

    def until_shown(name: str) -> float:
        body = graph.body()
        with contextlib.closing(open_session(tippy.cluster[name])) as session:
            page = functools.partial(read_page, session.connection, "timeline", "reader", graph.followers[author][-1])
            page()
            start = time.perf_counter()
            tippy.tweet(author, body)
            while page()[:1] != [body]:
                time.sleep(0.001)
            elapsed = time.perf_counter() - start
        tippy.settle()
        return 1000 * elapsed

    found = interleave({name: functools.partial(until_shown, name) for name in places}, DELAY_TRIES)
    for name, place in places.items():
        bound = ROUND_TRIP_MS / 2 + 50 if name == "va1" else 20
        more = {"fastest": min(found[name]), "slowest": max(found[name])}
        yield Figure(
            "timeline-delay", place, "ms", statistics.median(found[name]), more, at_most(bound), subject="median"
        )


def while_running(
    tippy: Tippy, graph: Graph, authors: Sequence[UUID], phase: str, event: Callable[[], object]
) -> Iterator[Figure]:
    def persist(operation: Callable[[], object]) -> None:
        def attempt() -> bool:
            if tippy.connection.closed:
                tippy.reconnect()
            operation()
            return True

        wait_until(attempt, "the cluster to answer", ignore=psycopg.OperationalError)

    times: dict[str, list[float]] = {"tweet": [], "timeline": []}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(event)
        while not running.done():
            tweet = functools.partial(tippy.tweet, graph.random.choice(authors), graph.body())
            read = functools.partial(tippy.timeline, graph.random.choice(graph.active))
            times["tweet"].append(timed(functools.partial(persist, tweet)))
            times["timeline"].append(timed(functools.partial(persist, read)))
            time.sleep(PAUSE)
        running.result()
    for work, ms in times.items():
        tail = {"p99": percentile(ms, 99), "slowest": max(ms)}
        yield Figure("timeline-faults", f"{work}, {phase}", "ms", statistics.median(ms), tail, subject="median")


def faults(tippy: Tippy, graph: Graph, authors: Sequence[UUID]) -> Iterator[Figure]:
    cluster = tippy.cluster
    weights: dict[str, dict[str, float]] = {}

    def weigh(moment: str) -> None:
        rows = cluster["sg1"].sql("SELECT primary_node, sum(bytes) FROM tippy.shards GROUP BY 1")
        weights[moment] = {node: float(size or 0) / MB for node, size in rows}

    def join() -> None:
        weigh("four nodes")
        cluster.add_node(SINGAPORE, "sg3").sql("SELECT tippy.wait_for_view('timeline')")
        weigh("after the join")
        cluster["sg1"].sql("SELECT tippy.rebalance()")
        weigh("after rebalance()")

    def crash() -> None:
        cluster["sg2"].kill()
        cluster["va2"].kill()
        tippy.settle()
        time.sleep(PHASE_SECONDS)

    phases: dict[str, Callable[[], object]] = {
        "all up": functools.partial(time.sleep, PHASE_SECONDS),
        "a node joins": join,
        "two crash": crash,
    }
    for phase, event in phases.items():
        yield from while_running(tippy, graph, authors, phase, event)

    first, *later = weights
    for node in sorted(cluster.nodes):
        others = {moment: weights[moment].get(node, 0) for moment in later}
        yield Figure("timeline-balance", node, "MB", weights[first].get(node, 0), others, subject=first)


def check_views(tippy: Tippy) -> None:
    """The figures count only if the views are right after all that."""
    tippy.set_round_trip(0)
    tippy.settle()
    joined = "SELECT count(*) FROM tweets JOIN follows ON followee = author"
    [expected] = wait_until(lambda: tippy.connection.column(joined), ignore=psycopg.errors.SerializationFailure)
    for node in tippy.cluster:
        if node.running and node.value("SELECT count(*) FROM timeline") != expected:
            raise RuntimeError(f"the timeline on {node.name} is not its query's result")


def figures() -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        tippy = stack.enter_context(contextlib.closing(Tippy()))
        graph = Graph(tippy.start())
        tippy.load(graph)
        authors = [author for author in graph.random.sample(graph.active, 200) if tippy.is_near(author)]

        if any(map(wanted, ("timeline", "timeline-followers", "timeline-disk"))):
            with contextlib.closing(Heap()) as heap, contextlib.closing(MongoDB()) as mongodb:
                heap.load(graph)
                mongodb.load(graph)
                systems = {"tippy": tippy, "heap": heap, "MongoDB": mongodb}
                sizes = {name: system.disk_bytes() for name, system in systems.items()}
                for index, work in enumerate(("users, follows and tweets", "userlines and timelines")):
                    yield against_peers("timeline-disk", work, "MB", {name: sizes[name][index] / MB for name in sizes})
                if wanted("timeline"):
                    yield from operations(systems, graph, authors)
                if wanted("timeline-followers"):
                    yield from followers(systems, tippy, graph)

        if wanted("timeline-delay"):
            yield from delays(tippy, graph)
        if wanted("timeline-faults") or wanted("timeline-balance"):
            yield from faults(tippy, graph, authors)
        check_views(tippy)
