"""Servers that form a cluster through a private etcd."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from .etcd import Etcd
from .server import Server, Settings
from .service import Service
from .waiting import wait_until
from .wan import Wan
from .workspace import workspace

Regions = Mapping[str, Sequence[str]]

TWO_REGIONS: Regions = {"singapore": ["sg1", "sg2"], "virginia": ["va1", "va2"]}

NODE_SETTINGS: Settings = {
    "wal_level": "logical",
    "max_wal_senders": 64,
    "max_replication_slots": 64,
    "tippy.peer_conninfo": "user=tippy_peer",
    "tippy.failover": "off",  # so that a node which a test has stopped stays the primary of its rows
    "tippy.failure_timeout": "2s",
}

DEFAULT_COPIES = 3


class Cluster(Service):
    """The members are the databases "postgres".  cluster["sg1"] is a Server; iterating gives them all.

    With "round_trip_ms", all traffic between regions crosses self.wan, and etcd
    is in the first region.  Each region then has a loopback address at which its
    nodes seek every peer: near ones listen there, and far ones are relayed.
    """

    def __init__(
        self, regions: Regions = TWO_REGIONS, settings: Settings | None = None, round_trip_ms: float | None = None
    ) -> None:
        self.etcd = Etcd()
        self.wan = None if round_trip_ms is None else Wan(round_trip_ms)
        self._addresses = {region: f"127.0.{number}.1" for number, region in enumerate(regions, 1)}
        if self.wan:
            for address in list(self._addresses.values())[1:]:
                self.wan.relay(address, self.etcd.port)
        self.settings = dict(NODE_SETTINGS) | {"tippy.etcd": self.etcd.url} | dict(settings or {})
        self.nodes: dict[str, Server] = {}
        for region, names in regions.items():
            for name in names:
                self.new_node(region, name)

    def __getitem__(self, name: str) -> Server:
        return self.nodes[name]

    def __iter__(self) -> Iterator[Server]:
        return iter(self.nodes.values())

    def new_node(self, region: str, name: str, settings: Settings | None = None, data: Path | None = None) -> Server:
        """A server with a node's settings, not yet started."""
        names = {"tippy.region": region, "tippy.node": name}
        settings = {**names, **self.settings, **(settings or {})}
        node = self.nodes[name] = Server(settings, name, data or workspace().node_template)
        node.settings.setdefault("tippy.advertise", f"{node.host}:{node.port}")
        if self.wan:
            self._place(node, self._addresses[region], self.wan)
        return node

    def _place(self, node: Server, home: str, wan: Wan) -> None:
        addresses = list(self._addresses.values())
        node.settings["listen_addresses"] = f"{node.host},{home}"
        node.settings["tippy.peer_conninfo"] = f"{node.settings['tippy.peer_conninfo']} hostaddr={home}"
        if home != addresses[0]:
            node.settings["tippy.etcd"] = f"http://{home}:{self.etcd.port}"
        for address in addresses:
            if address != home:
                wan.relay(address, node.port)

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
        if self.wan:
            self.wan.close()
