"""Start a cluster across two regions, load the world's cities, and use them from both sides."""

import argparse
import contextlib
import signal
import textwrap
import time

from harness import TWO_REGIONS, Cluster, Server, workspace

from .cities import CREDIT, City, read_cities

ROUND_TRIP_MS = 253.5

CREATE_TABLE = """CREATE TABLE cities (
    id         tippy.key PRIMARY KEY DEFAULT tippy.next_key(),
    name       text NOT NULL,
    country    text NOT NULL,
    population integer NOT NULL,
    latitude   double precision NOT NULL,
    longitude  double precision NOT NULL
) USING tippy;"""


def say(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def show(node: Server, statement: str) -> None:
    """Run a statement in psql, and print it as a user at that node would have seen it."""
    prompt = f"{node.name}=# "
    print(prompt + textwrap.indent(statement, " " * len(prompt)).lstrip())
    print(node.psql(f"\\set QUIET off\n{statement}").rstrip("\n") + "\n", flush=True)


def load(cluster: Cluster, cities: list[City]) -> None:
    for region, names in TWO_REGIONS.items():
        near = [city for city in cities if city.nearer_region() == region]
        for turn, name in enumerate(names):
            share = near[turn :: len(names)]
            with cluster[name].connect() as session:
                with session.cursor().copy(f"COPY cities ({', '.join(City._fields)}) FROM STDIN") as copy:
                    for city in share:
                        copy.write_row(city)
            print(f"{len(share):,} cities through {name} in {region}", flush=True)


def find_key(node: Server, name: str, country: str) -> str:
    return str(node.value("SELECT id FROM cities WHERE name = %s AND country = %s", [name, country]))


def show_time(node: Server, what: str, statement: str) -> None:
    times = []
    with node.connect() as session:
        for _ in range(5):
            began = time.monotonic()
            session.sql(statement)
            times.append(time.monotonic() - began)
    print(f"{sorted(times)[2] * 1000:6.1f} ms  {what}", flush=True)


def tour(cluster: Cluster) -> None:
    sg1, sg2, va1, va2 = cluster
    show(sg1, "SELECT node, region, state, is_leader, round(rtt_ms::numeric, 1) AS rtt_ms FROM tippy.nodes ORDER BY 1;")

    say("A table is created once, on any node")
    show(sg1, CREATE_TABLE)

    cities = read_cities()
    say(f"Loading {len(cities):,} cities, each through its nearer region")
    load(cluster, cities)
    print(f"\n{CREDIT}")
    cluster.wait_for_replication()

    say("Rows live where they were written")
    show(va2, "SELECT (tippy.origin(id)).*, count(*) FROM cities GROUP BY 1, 2 ORDER BY 1, 2;")

    say("Each shard is copied to the nearest node, and to one in the other region")
    show(
        va2,
        "SELECT origin_region, primary_node, secondaries, pg_size_pretty(bytes::bigint) AS size\n"
        "FROM tippy.shards ORDER BY 1, 2;",
    )

    say("Any node sees every row, once")
    show(va1, "SELECT count(*), sum(population) AS people FROM cities;")
    show(va1, "SELECT name, population, (tippy.origin(id)).region FROM cities ORDER BY population DESC LIMIT 5;")

    say("Each region reads and changes the other's rows")
    hanoi, boston = find_key(va1, "Hanoi", "VN"), find_key(sg1, "Boston", "US")
    show(va1, f"SELECT name, population FROM cities WHERE id = '{hanoi}';")
    show(va1, f"UPDATE cities SET population = population + 1 WHERE id = '{hanoi}';")
    show(sg2, f"SELECT name, population FROM cities WHERE id = '{hanoi}';")
    show(sg1, f"DELETE FROM cities WHERE id = '{boston}' RETURNING name, country;")
    show(va2, "SELECT count(*), sum(population) AS people FROM cities;")

    say("Only what is far costs the distance (the median of five tries)")
    read = f"SELECT * FROM cities WHERE id = '{hanoi}'"
    show_time(sg1, "inserting a row in Singapore", "INSERT INTO cities VALUES (DEFAULT, 'Atlantis', '', 0, 0, 0)")
    show_time(sg1, "reading Hanoi by key in Singapore", read)
    show_time(va1, "reading Hanoi by key in Virginia", read)
    sg1.sql("DELETE FROM cities WHERE name = 'Atlantis' AND country = ''")


def stay_up(cluster: Cluster) -> None:
    say("The cluster is up.  Connect from another terminal; Ctrl-C here stops it and removes its data")
    for node in cluster:
        print(f"psql -h {node.host} -p {node.port} -U postgres    # {node.name} in {node.settings['tippy.region']}")
    print(f"\nThe logs are in {workspace().directory}.", flush=True)
    while True:
        signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(prog="demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave the cluster up until interrupted")
    keep = parser.parse_args().keep

    say("Building tippy, and starting etcd and two nodes in each of singapore and virginia")
    print(f"They all run on this machine; traffic between the regions is delayed by {ROUND_TRIP_MS} ms a round trip.\n")
    with Cluster(TWO_REGIONS, {"fsync": True}, ROUND_TRIP_MS) as cluster:
        tour(cluster)
        if keep:
            stay_up(cluster)
    say("The cluster has stopped.  To keep it up and use it with psql, run: make demo KEEP=1")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
