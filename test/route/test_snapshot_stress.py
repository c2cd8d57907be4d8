"""Readers of every kind, under commits within and across regions, over a slow link."""

import random
import re
import statistics
import threading

import pytest

from route.helpers import ADD, in_background, make_wallets, transfers

ONE = "SELECT coins FROM wallets WHERE id = %s"


@pytest.mark.slow
@pytest.mark.parametrize("round_trip_ms", [None, 60])
def test_readers_see_whole_commits_with_their_causes(make_cluster, round_trip_ms):
    cluster = make_cluster(round_trip_ms=round_trip_ms)
    counters = make_wallets(cluster)
    cluster["sg1"].sql("UPDATE wallets SET coins = 0")
    insert = "INSERT INTO wallets (coins) SELECT 0 FROM generate_series(1, 6) RETURNING id"
    purses = {node.name: node.column(insert) for node in cluster}
    keys = [key for held in purses.values() for key in held]
    stop = threading.Event()

    def count_in_turn():
        """Raise the counters one after another, so that none is ever above an earlier one."""
        with cluster["sg2"].connect() as session:
            while not stop.is_set():
                for key in counters.values():
                    session.sql(ADD, [1, key])

    def check(rows):
        assert sum(rows[key] for key in keys) == 0
        counts = [rows[key] for key in counters.values()]
        assert counts == sorted(counts, reverse=True)
        assert counts[0] - counts[-1] <= 1

    def read(name):
        rng = random.Random(name)
        trips = []
        with cluster[name].connect() as session:
            mine = cluster["va2" if name.startswith("sg") else "sg1"].value(
                "INSERT INTO wallets (coins) VALUES (0) RETURNING id"
            )
            for number in range(1, 41):
                check(dict(session.sql("TABLE wallets")))
                plan = "\n".join(session.column("EXPLAIN ANALYZE TABLE wallets"))
                trips.append(int(re.search(r"Round Trips: (\d+)", plan)[1]))

                session.sql(ADD, [1, mine])
                session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                rows = {}
                for node in [name, *rng.sample(sorted(purses.keys() - {name}), 3)]:
                    query = "SELECT * FROM wallets WHERE id = ANY (%s)"
                    rows |= dict(session.sql(query, [[counters[node], *purses[node]]]))
                check(rows)
                assert session.value(ONE, [mine]) == number
                session.sql("COMMIT")
        return trips

    counting = in_background(count_in_turn)
    try:
        with (
            transfers(cluster, keys, [*cluster.nodes] * 2) as everywhere,
            transfers(cluster, purses["sg1"] + purses["sg2"], ["sg1"]),
            transfers(cluster, purses["va1"] + purses["va2"], ["va1"]),
        ):
            readers = [in_background(read, name) for name in cluster.nodes]
            trips = [count for reader in readers for count in reader.result()]
    finally:
        stop.set()
    counting.result()
    print(f"{len(everywhere)} transfers; round trips of a scan: mean {statistics.mean(trips):.2f}, most {max(trips)}")
