"""Commits that wait for one secondary, against heap's that wait for one standby."""

import contextlib
import functools
import random
import re
from collections.abc import Iterator

from bench.frame import Figure, at_least, medians
from bench.frame.settings import DURABLE, NODE
from harness import Cluster, Server, wait_until, workspace
from harness.server import Settings

from .common import PAIR

TABLE = "committing"
SCALE = 4
SECONDS = 2
ROUNDS = 5


@contextlib.contextmanager
def heap_with_standby() -> Iterator[Server]:
    settings: Settings = {**DURABLE, "shared_preload_libraries": None}
    with Server(settings, "heap") as primary:
        backup = workspace().new_directory("backup")
        primary.run("pg_basebackup", "--no-sync", "--checkpoint=fast", "--write-recovery-conf", f"--pgdata={backup}")
        with Server(settings, "standby", backup):
            primary.reload({"synchronous_standby_names": "*"})
            wait_until(lambda: primary.column("SELECT sync_state FROM pg_stat_replication") == ["sync"], "the standby")
            yield primary


def pgbench(server: Server, *options: str, script: str = "") -> float:
    """Transactions a second."""
    output = server.run("pgbench", "--no-vacuum", f"--time={SECONDS}", *options, stdin=script).stdout
    [rate] = re.findall(r"^tps = ([\d.]+)", output, re.MULTILINE)
    return float(rate)


def load(server: Server, method: str) -> None:
    server.run(
        "pgbench", "--initialize", f"--scale={SCALE}", env={"PGOPTIONS": f"-c default_table_access_method={method}"}
    )
    server.sql(f"CREATE TABLE messages (id bigserial PRIMARY KEY, body text) USING {method}")
    if method == "tippy":
        server.sql("SELECT tippy.wait_for_replication()")
    server.sql("CHECKPOINT")


def compare(servers: dict[str, Server]) -> Iterator[Figure]:
    for work, clients in (("TPC-B, one client", 1), (f"TPC-B, {SCALE} clients", SCALE)):
        rates = medians(
            {name: functools.partial(pgbench, on, f"--client={clients}") for name, on in servers.items()}, ROUNDS
        )
        yield Figure(TABLE, work, "commits/s", rates.pop("tippy"), rates, at_least(0.7))

    insert = f"INSERT INTO messages (body) VALUES ('{random.Random(1).randbytes(500).hex()}')"
    run = functools.partial(pgbench, script=insert)
    rates = medians({name: functools.partial(run, on, "--file=-", "--time=1") for name, on in servers.items()}, ROUNDS)
    latencies = {name: 1000 / rate for name, rate in rates.items()}
    yield Figure(TABLE, "insert of 1 kB, one client", "ms", latencies.pop("tippy"), latencies)


def measure() -> Iterator[Figure]:
    with Cluster(PAIR, NODE) as cluster, heap_with_standby() as heap:
        servers = {"tippy": cluster["sg1"], "heap": heap}
        for method, server in servers.items():
            load(server, method)
        yield from compare(servers)
