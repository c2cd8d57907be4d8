"""A tippy cluster, and one PostgreSQL primary with its standbys."""

import contextlib
from typing import Self

import psycopg

from harness import Cluster, Connection, Server, wait_until, workspace
from harness.server import Settings
from harness.wan import Wan

from ..frame.settings import DURABLE, NODE
from .system import ADDRESSES, ROUND_TRIP_MS, SINGAPORE, VIRGINIA, Deployment, Key, Session, System, expect_one


class SqlSession(Session):
    """Its statements are prepared, and its values binary."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._cursor = connection.cursor(binary=True)

    def _run(self, statement: str, *values: object) -> None:
        expect_one(self._cursor.execute(statement, values).rowcount)

    def insert(self, body: bytes) -> Key:
        self._run("INSERT INTO items (body) VALUES (%b) RETURNING id", body)
        return next(iter(self._cursor))[0]

    def read(self, key: Key) -> bytes:
        self._run("SELECT body FROM items WHERE id = %b", key)
        return bytes(next(iter(self._cursor))[0])

    def update(self, key: Key, body: bytes) -> None:
        self._run("UPDATE items SET body = %b WHERE id = %b", body, key)

    def delete(self, key: Key) -> None:
        self._run("DELETE FROM items WHERE id = %b", key)

    def close(self) -> None:
        self.connection.close()


def open_session(server: Server, host: str = Server.host) -> SqlSession:
    """As drivers do, it prepares a statement once that has run before, since preparing takes a round trip."""
    return SqlSession(server.connect(host=host, sslmode="disable", gssencmode="disable", prepare_threshold=1))


class Tippy(Deployment, System):
    def __init__(self) -> None:
        self.cluster = Cluster(settings=NODE, round_trip_ms=ROUND_TRIP_MS)
        self._entries = {SINGAPORE: self.cluster["sg1"], VIRGINIA: self.cluster["va1"]}

    def start(self) -> Self:
        self.cluster.start()
        self.cluster["sg1"].sql(
            "CREATE TABLE items (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body bytea) USING tippy"
        )

        # Until its neighbour has a whole copy, a node's commits wait for a far one.
        def waits_for_neighbour(node: Server) -> bool:
            query = "SELECT target FROM tippy.replication WHERE synchronous"
            regions = [self.cluster[target].settings["tippy.region"] for target in node.column(query)]
            return regions == [node.settings["tippy.region"]]

        wait_until(lambda: all(map(waits_for_neighbour, self.cluster)), "every node to commit with its neighbour")
        return self

    def connect(self, region: str) -> SqlSession:
        return open_session(self._entries[region])

    def fail_node(self) -> None:
        with contextlib.closing(self.connect(SINGAPORE)) as session:
            key = session.insert(b"")
        self.cluster["sg1"].kill()
        self._entries[SINGAPORE] = self.cluster["sg2"]

        def writes() -> bool:
            with contextlib.closing(self.connect(SINGAPORE)) as session:
                session.update(key, b"")
            return True

        wait_until(writes, "sg2 to take over", ignore=psycopg.errors.SerializationFailure)

    def close(self) -> None:
        self.cluster.close()


class OnePrimary(Deployment, System):
    """The primary is in Singapore.  It has a standby in each region, and waits for the nearer that is up."""

    def __init__(self) -> None:
        self._wan = Wan(round_trip_ms=0)
        self._servers: list[Server] = []

    def _add(self, name: str, settings: Settings, source: Server | None = None) -> Server:
        backup = None
        if source:
            backup = workspace().new_directory("backup")
            source.run("pg_basebackup", "--no-sync", "--checkpoint=fast", f"--pgdata={backup}")
            (backup / "standby.signal").touch()
        server = Server({**DURABLE, "shared_preload_libraries": None, "cluster_name": name, **settings}, name, backup)
        self._servers.append(server)
        self._wan.relay(ADDRESSES[VIRGINIA], server.port)
        return server.start()

    def _following(self, host: str) -> Settings:
        return {"primary_conninfo": f"host={host} port={self._primary.port} user=postgres"}

    def start(self) -> Self:
        self._primary = self._add("sg1", {"wal_keep_size": "1GB"})
        self._primary.sql("CREATE TABLE items (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), body bytea)")
        successor = {"wal_keep_size": "1GB", "synchronous_standby_names": "va1"}
        self._near = self._add("sg2", {**self._following(Server.host), **successor}, self._primary)
        self._far = self._add("va1", self._following(ADDRESSES[VIRGINIA]), self._primary)
        self._primary.reload({"synchronous_standby_names": "sg2"})
        self._wait_for_standby()
        self._wan.round_trip_ms = ROUND_TRIP_MS
        return self

    def _wait_for_standby(self) -> None:
        query = "SELECT pid FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
        wait_until(lambda: self._primary.column(query), "a synchronous standby")

    def connect(self, region: str) -> SqlSession:
        return open_session(self._primary, Server.host if region == SINGAPORE else ADDRESSES[VIRGINIA])

    def fail_node(self) -> None:
        """PostgreSQL does not fail over by itself, so this plays the operator."""
        end = self._primary.value("SELECT pg_current_wal_flush_lsn()")
        query = "SELECT pg_last_wal_receive_lsn() >= %s"
        wait_until(lambda: bool(self._near.value(query, [end])), "the near standby to be the most advanced")
        self._primary.kill()
        self._primary = self._near
        self._primary.sql("SELECT pg_promote()")
        self._far.reload(self._following(ADDRESSES[VIRGINIA]))
        self._wait_for_standby()

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self._wan.close()
