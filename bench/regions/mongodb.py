"""A sharded MongoDB cluster, with one collection that is hashed and one that has a zone for each region.

Each region has a router and the primary of a shard.  Like tippy's shards, that
has a secondary beside it and one in the other region, so a majority is near.
The configuration server is in Singapore, as etcd is.

Servers know each other by one host name, which nss_wrapper resolves to the
address of the region that asks.
"""

import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import bson
import pymongo

from harness import wait_until, workspace
from harness.mongo import Mongod, MongoDaemon, Mongos, initiate
from harness.wan import Wan

from .system import ADDRESSES, REGIONS, ROUND_TRIP_MS, SINGAPORE, VIRGINIA, Deployment, Key, Session, System, expect_one

HOST = "cluster.localhost"
HASHED_KEYS = 20_000

D = TypeVar("D", bound=MongoDaemon)


class MongoSession(Session):
    def __init__(self, router: Mongos, collection: str, keys: Iterator[Key]) -> None:
        self._client = router.client(w="majority", journal=True)
        self._items = self._client.bench[collection]
        self._keys = keys

    def insert(self, body: bytes) -> Key:
        return self._items.insert_one({"_id": next(self._keys), "body": body}).inserted_id

    def read(self, key: Key) -> bytes:
        found: Any = self._items.find_one({"_id": key})
        return bytes(found["body"])

    def update(self, key: Key, body: bytes) -> None:
        expect_one(self._items.update_one({"_id": key}, {"$set": {"body": body}}).modified_count)

    def delete(self, key: Key) -> None:
        expect_one(self._items.delete_one({"_id": key}).deleted_count)

    def close(self) -> None:
        self._client.close()


class Zoned(System):
    """A key begins with the name of the region that wrote it, and that range is pinned to the region's shard."""

    def __init__(self, routers: dict[str, Mongos]) -> None:
        self._routers = routers
        with routers[SINGAPORE].client() as client:
            bounds = [{"_id": bound} for bound in (bson.MinKey(), VIRGINIA, bson.MaxKey())]
            for region, (low, high) in zip(REGIONS, itertools.pairwise(bounds), strict=True):
                client.admin.command("addShardToZone", region, zone=region)
                client.admin.command("updateZoneKeyRange", "bench.zoned", min=low, max=high, zone=region)
            client.admin.command("shardCollection", "bench.zoned", key={"_id": 1})

    def connect(self, region: str) -> Session:
        return MongoSession(self._routers[region], "zoned", (f"{region} {bson.ObjectId()}" for _ in itertools.count()))


class Hashed(System):
    """A session's keys fall on the two shards in turn, so that a short run has the mean of a long one."""

    def __init__(self, routers: dict[str, Mongos]) -> None:
        self._routers = routers
        with routers[SINGAPORE].client() as client:
            client.admin.command("shardCollection", "bench.hashed", key={"_id": "hashed"})
            keys = [{"_id": key} for key in range(HASHED_KEYS)]
            sides = {"_id": {"$lt": [{"$toHashedIndexKey": "$_id"}, 0]}, "keys": {"$push": "$_id"}}
            self._sides = [iter(s["keys"]) for s in client.bench.aggregate([{"$documents": keys}, {"$group": sides}])]

    def connect(self, region: str) -> Session:
        return MongoSession(self._routers[region], "hashed", map(next, itertools.cycle(self._sides)))


class ShardedCluster(Deployment):
    def __init__(self) -> None:
        # Setting up takes hundreds of round trips, so the link is slow only afterwards.
        self._wan = Wan(round_trip_ms=0)
        self._daemons: list[MongoDaemon] = []
        self._hosts = workspace().new_directory("hosts")
        for region, address in ADDRESSES.items():
            (self._hosts / region).write_text(f"{address} {HOST}\n")

    def _launch(self, daemon: D, region: str) -> D:
        daemon.addresses.append(ADDRESSES[region])
        daemon.env |= {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(self._hosts / region)}
        for address in set(ADDRESSES.values()) - {ADDRESSES[region]}:
            self._wan.relay(address, daemon.port)
        self._daemons.append(daemon)
        return daemon.start(wait=False)

    def _launch_set(self, name: str, role: str, regions: list[str]) -> list[Mongod]:
        return [self._launch(Mongod(role, f"--replSet={name}", name=name, on_disk=True), region) for region in regions]

    @staticmethod
    def _initiate(name: str, members: list[Mongod]) -> None:
        """The first member leads and the second succeeds it.  Each copies straight from the primary."""
        hosts = [{"_id": i, "host": f"{HOST}:{m.port}", "priority": 2 - i} for i, m in enumerate(members)]
        for member in members:
            member.wait_ready()
        initiate(name, members, members=hosts, settings={"chainingAllowed": False})

    def start(self) -> Self:
        self._sets = {
            "config": self._launch_set("config", "--configsvr", [SINGAPORE]),
            SINGAPORE: self._launch_set(SINGAPORE, "--shardsvr", [SINGAPORE, SINGAPORE, VIRGINIA]),
            VIRGINIA: self._launch_set(VIRGINIA, "--shardsvr", [VIRGINIA, VIRGINIA, SINGAPORE]),
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._initiate, self._sets, self._sets.values()))
        seeds = {name: f"{name}/{HOST}:{members[0].port}" for name, members in self._sets.items()}

        routers = {region: self._launch(Mongos(f"--configdb={seeds['config']}"), region) for region in REGIONS}
        for router in routers.values():
            router.wait_ready()
        with routers[SINGAPORE].client() as client:
            client.admin.command("balancerStop")
            for region in REGIONS:
                client.admin.command("addShard", seeds[region], name=region)
        self.zoned = Zoned(routers)
        self.hashed = Hashed(routers)
        self._wan.round_trip_ms = ROUND_TRIP_MS
        return self

    def fail_node(self) -> None:
        with contextlib.closing(self.zoned.connect(SINGAPORE)) as session:
            key = session.insert(b"")
            self._sets[SINGAPORE][0].kill()

            def writes() -> bool:
                session.update(key, bson.ObjectId().binary)
                return True

            wait_until(writes, "an election", timeout=120, ignore=pymongo.errors.PyMongoError)

    def close(self) -> None:
        for daemon in self._daemons:
            daemon.close()
        self._wan.close()
