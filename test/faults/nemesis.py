"""A cluster whose every link can be cut in either direction, and the faults to do to it."""

import contextlib
import glob
import itertools
import time

from failover.helpers import FAILOVER
from harness import Cluster, wait_until, workspace
from harness.wan import Wan

ETCD = "etcd"
FAR_ROUND_TRIP_MS = 20


class Mesh(Cluster):
    """Each node seeks its peers and etcd at a loopback address of its own, and has a wall clock of its own."""

    def __init__(self):
        super().__init__(settings=FAILOVER)
        self.wan = Wan(FAR_ROUND_TRIP_MS)
        self.offsets = dict.fromkeys(self.nodes, 0)
        self.clocks = workspace().new_directory("clocks")
        for number, node in enumerate(self, 1):
            address = f"127.1.{number}.1"
            node.settings["tippy.peer_conninfo"] += f" hostaddr={address}"
            node.settings["tippy.etcd"] = f"http://{address}:{self.etcd.port}"
            self.wan.relay(address, self.etcd.port, (node.name, ETCD), 0)
            for peer in self:
                near = self.region_of(peer.name) == self.region_of(node.name)
                self.wan.relay(address, peer.port, (node.name, peer.name), 0 if near else None)

            self.shift_clock(node.name, 0)
            [library] = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
            node.env |= {
                "LD_PRELOAD": f"{node.env.get('LD_PRELOAD', '')} {library}".strip(),
                "FAKETIME_TIMESTAMP_FILE": str(self.clocks / node.name),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "NO_FAKE_STAT": "1",
            }

    def region_of(self, name):
        return self[name].settings["tippy.region"]

    def shift_clock(self, name, seconds):
        self.offsets[name] += seconds
        (self.clocks / "next").write_text(f"{self.offsets[name]:+}")
        (self.clocks / "next").rename(self.clocks / name)

        def has_jumped():
            now = self[name].value("SELECT date_part('epoch', clock_timestamp())")
            return abs(now - time.time() - self.offsets[name]) < 2

        if seconds:
            wait_until(has_jumped, "the clock to jump")

    @contextlib.contextmanager
    def cut(self, directions):
        self.wan.cut(directions)
        try:
            yield
        finally:
            self.wan.restore()


def both_ways(these, those):
    return [*itertools.product(these, those), *itertools.product(those, these)]


class Nemesis:
    """Each fault is a context manager, which takes the node that it is mainly aimed at."""

    def __init__(self, cluster, workload, rng):
        self.cluster, self.workload, self.rng = cluster, workload, rng

    def others(self, name):
        return [other for other in self.cluster.nodes if other != name]

    def some(self, names):
        return self.rng.sample(names, self.rng.randint(1, len(names)))

    @contextlib.contextmanager
    def kill(self, name):
        self.cluster[name].kill()
        yield
        self.cluster[name].start()

    def freeze(self, name):
        return self.cluster[name].frozen()

    def isolate(self, name):
        return self.cluster.cut(both_ways([name], [*self.others(name), ETCD]))

    def partition(self, name):
        return self.cluster.cut(both_ways([name], self.some([*self.others(name), ETCD])))

    def partition_one_way(self, name):
        order = self.rng.choice([1, -1])
        return self.cluster.cut([(name, other)[::order] for other in self.some([*self.others(name), ETCD])])

    def cut_regions(self, name):
        region = [
            other for other in self.cluster.nodes if self.cluster.region_of(other) == self.cluster.region_of(name)
        ]
        return self.cluster.cut(both_ways(region, [*(set(self.cluster.nodes) - set(region)), ETCD]))

    @contextlib.contextmanager
    def jump_clock(self, name):
        """The clock stays wrong."""
        self.cluster.shift_clock(name, self.rng.choice([-3600, -5, 5, 3600]))
        yield

    @contextlib.contextmanager
    def cancel_commits(self, name):
        """With the node frozen, its neighbour's commits wait for it, and so do far ones."""
        with self.cluster[name].frozen():
            for _ in range(3):
                time.sleep(self.rng.uniform(0.1, 0.4))
                self.workload.cancel_on(self.cluster[other] for other in self.others(name))
        yield

    @contextlib.contextmanager
    def restart_etcd(self, _):
        self.cluster.etcd.kill()
        yield
        self.cluster.etcd.start()

    @contextlib.contextmanager
    def kill_two(self, name):
        with self.kill(name):
            time.sleep(self.rng.uniform(0, 3))
            with self.kill(self.rng.choice(self.others(name))):
                yield

    @contextlib.contextmanager
    def kill_and_set_clocks_back(self, name):
        """Those that wait to try the node again must not wait by the wall clock."""
        with self.kill(name):
            time.sleep(self.rng.uniform(0, 3))
            for other in self.others(name):
                self.cluster.shift_clock(other, -3600)
            yield

    FAULTS = (
        kill,
        freeze,
        isolate,
        partition,
        partition_one_way,
        cut_regions,
        jump_clock,
        cancel_commits,
        restart_etcd,
        kill_two,
        kill_and_set_clocks_back,
    )
