"""Servers that form a cluster through a private etcd."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from .etcd import Etcd
from .server import Server, Settings
from .waiting import wait_until

Regions = Mapping[str, Sequence[str]]

TWO_REGIONS: Regions = {"singapore": ["sg1", "sg2"], "virginia": ["va1", "va2"]}

NODE_SETTINGS: Settings = {
    "wal_level": "logical",
    "max_wal_senders": 64,
    "max_replication_slots": 64,
    "tippy.peer_conninfo": "user=postgres",
}

DEFAULT_COPIES = 3


class Cluster:
    """The members are the databases "postgres".  cluster["sg1"] is a Server; iterating gives them all.

    As a context manager, it is started on entry and closed on exit.
    """

    def __init__(self, regions: Regions = TWO_REGIONS, settings: Settings | None = None) -> None:
        self.etcd = Etcd()
        self.settings = {**NODE_SETTINGS, "tippy.etcd": self.etcd.url, **(settings or {})}
        self.nodes: dict[str, Server] = {}
        for region, names in regions.items():
            for name in names:
                self.new_node(region, name)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Server:
        return self.nodes[name]

    def __iter__(self) -> Iterator[Server]:
        return iter(self.nodes.values())

    def new_node(self, region: str, name: str, settings: Settings | None = None) -> Server:
        """A server with a node's settings, not yet started."""
        node = self.nodes[name] = Server(name=name)
        node.settings |= {"tippy.region": region, "tippy.node": name, "tippy.advertise": f"{node.host}:{node.port}"}
        node.settings |= {**self.settings, **(settings or {})}
        return node

    def add_node(self, region: str, name: str, settings: Settings | None = None, wait: bool = True) -> Server:
        """Have one more node join the running cluster."""
        node = self.new_node(region, name, settings).start()
        node.sql("CREATE EXTENSION tippy")
        if wait:
            self.wait_ready()
        return node

    def start(self, join: bool = True, wait: bool = True) -> Self:
        """Start etcd and the servers; create the extension if "join"; then wait_ready() if also "wait"."""
        self.etcd.start()
        for node in self:
            node.start(wait=False)
        for node in self:
            node.wait_ready()
            if join:
                node.sql("CREATE EXTENSION tippy")
        if join and wait:
            self.wait_ready()
        return self

    def wait_up(self) -> None:
        """Wait until every node sees every node as up."""
        query = "SELECT node FROM tippy.nodes WHERE state = 'up'"
        wait_until(lambda: all(set(node.column(query)) == set(self.nodes) for node in self), "all nodes to be up")

    def wait_ready(self) -> None:
        """Wait until, as every node sees it, all nodes are up and every shard has its secondaries."""
        self.wait_up()
        secondaries = min(DEFAULT_COPIES, len(self.nodes)) - 1
        query = "SELECT count(*) = 0 FROM tippy.shards WHERE coalesce(cardinality(secondaries), 0) < %s"
        wait_until(lambda: all(node.value(query, [secondaries]) for node in self), "every shard's secondaries")

    def wait_for_replication(self) -> None:
        for node in self:
            if node.running:
                node.sql("SELECT tippy.wait_for_replication()")

    def close(self) -> None:
        for node in self:
            node.close()
        self.etcd.close()
