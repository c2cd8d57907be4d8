"""The processor time of a node that nobody uses."""

import time
from collections.abc import Iterator

from bench.frame import CpuMeter, Figure, at_most
from bench.frame.settings import NODE
from harness import Cluster

TABLE = "idling"
SETTLING_SECONDS = 8
SECONDS = 8


def measure() -> Iterator[Figure]:
    with Cluster(settings=NODE) as cluster:
        cluster["sg1"].sql("CREATE TABLE notes (id tippy.key PRIMARY KEY DEFAULT tippy.next_key()) USING tippy")
        for node in cluster:
            node.sql("INSERT INTO notes DEFAULT VALUES")
        time.sleep(SETTLING_SECONDS)

        began = time.monotonic()
        meters = [CpuMeter(node) for node in cluster]
        time.sleep(SECONDS)
        elapsed = time.monotonic() - began
        busiest = max(meter.seconds() for meter in meters)
    yield Figure(
        TABLE, "all processes of the busiest of four nodes", "% of a core", 100 * busiest / elapsed, {}, at_most(1)
    )
