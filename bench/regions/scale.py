"""What membership costs in clusters of two sizes, and where that leads at 50 nodes."""

import contextlib
import re
import time
from collections.abc import Iterator

from harness import Cluster, Etcd, Server

from ..frame import CpuMeter, Figure
from ..frame.settings import FAILING_OVER

REGION_COUNTS = (2, 5)
NODES_A_REGION = 2
PROJECTED_NODES = 50
IDLE_SECONDS = 4
SCANS = 200


def etcd_requests(etcd: Etcd) -> float:
    counts = re.findall(r"^grpc_server_msg_received_total\S* (\S+)$", etcd.get("/metrics"), re.M)
    return sum(map(float, counts))


def idle_costs(cluster: Cluster) -> dict[tuple[str, str], float]:
    """Those of the mean node, and etcd's."""
    nodes = list(cluster)
    peers = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'tippy % from %'"
    connections = sum(node.value(peers) for node in nodes)
    streams = sum(node.value("SELECT count(*) FROM tippy.replication") for node in nodes)

    requests, meter, began = etcd_requests(cluster.etcd), CpuMeter(*nodes), time.monotonic()
    time.sleep(IDLE_SECONDS)
    cpu, seconds = meter.seconds(), time.monotonic() - began
    requests = etcd_requests(cluster.etcd) - requests
    memory = sum(process.memory_full_info().uss for node in nodes for process in node.processes())
    return {
        ("connections that a node accepts", "count"): connections / len(nodes),
        ("replication streams that it sends", "count"): streams / len(nodes),
        ("its private memory", "MB"): memory / len(nodes) / 1e6,
        ("its CPU when idle", "% of a core"): 100 * cpu / seconds / len(nodes),
        ("requests to etcd from all nodes", "a second"): requests / seconds,
    }


def scan_cpu_ms(cluster: Cluster, coordinator: Server) -> float:
    """What all nodes together spend on a statement that has to ask each of them."""
    with coordinator.connect() as session:
        session.sql("CREATE TABLE t (n int) USING tippy")
        for _ in range(SCANS // 10):
            session.sql("SELECT count(*) FROM t")
        meter = CpuMeter(*cluster)
        for _ in range(SCANS):
            session.sql("SELECT count(*) FROM t")
        spent = meter.seconds()
    return 1000 * spent / SCANS


def costs(region_count: int) -> dict[tuple[str, str], float]:
    regions = {f"r{r}": [f"r{r}n{n}" for n in range(NODES_A_REGION)] for r in range(region_count)}
    with contextlib.closing(Cluster(regions, FAILING_OVER)) as cluster:
        cluster.start()
        time.sleep(IDLE_SECONDS)  # for the copies that were only needed while nodes joined to go
        return idle_costs(cluster) | {("a scan of all nodes", "ms of CPU"): scan_cpu_ms(cluster, cluster["r0n0"])}


def figures() -> Iterator[Figure]:
    few, more = (count * NODES_A_REGION for count in REGION_COUNTS)
    small, large = map(costs, REGION_COUNTS)
    for (work, unit), value in small.items():
        slope = (large[work, unit] - value) / (more - few)
        others = {f"{more} nodes": large[work, unit]}
        others[f"{PROJECTED_NODES} nodes, projected"] = value + slope * (PROJECTED_NODES - few)
        yield Figure("regions-scale", work, unit, value, others, subject=f"{few} nodes")
