"""The microblog on tippy, on heap with a trigger, and on MongoDB."""

import abc
import datetime
import re
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from uuid import UUID

import pymongo

from harness import REPOSITORY, Cluster, Connection, Server, wait_until
from harness.mongo import Mongod, initiate

from ..frame.settings import NODE
from ..regions.postgres import OnePrimary, open_session
from ..regions.system import ROUND_TRIP_MS, SINGAPORE
from .graph import FOLLOWER_COUNTS, PAGE, USERS, Graph, Tweet

COPIES = 3
TABLES = ("users", "follows", "tweets")

HEAP_SCHEMA = """
    CREATE TABLE users (id uuid PRIMARY KEY, name text NOT NULL UNIQUE);
    CREATE TABLE follows (
        follower uuid REFERENCES users, followee uuid REFERENCES users, PRIMARY KEY (followee, follower));
    CREATE TABLE tweets (
        author uuid REFERENCES users, id uuid DEFAULT gen_random_uuid(),
        at timestamptz NOT NULL DEFAULT clock_timestamp(), body text NOT NULL, PRIMARY KEY (author, id));
    CREATE INDEX ON tweets (author, at DESC);
    CREATE VIEW userline AS TABLE tweets;

    CREATE TABLE timeline (reader uuid, author uuid, id uuid, at timestamptz, body text);
    CREATE INDEX ON timeline (reader, at DESC);
    CREATE FUNCTION fan_out() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO timeline SELECT follower, NEW.* FROM follows WHERE followee = NEW.author;
        RETURN NULL;
    END $$;
    CREATE TRIGGER fan_out AFTER INSERT ON tweets FOR EACH ROW EXECUTE FUNCTION fan_out();
"""


class Microblog(abc.ABC):
    """One system, with a client in Singapore.  Reads return the bodies, the latest first."""

    @abc.abstractmethod
    def load(self, graph: Graph) -> None: ...

    @abc.abstractmethod
    def tweet(self, author: UUID, body: str) -> None: ...

    @abc.abstractmethod
    def touch(self, user: UUID) -> None:
        """A durable write that no timeline shows.  It takes the log that earlier work has left unflushed."""

    @abc.abstractmethod
    def userline(self, author: UUID) -> list[str]: ...

    @abc.abstractmethod
    def timeline(self, reader: UUID) -> list[str]: ...

    @abc.abstractmethod
    def disk_bytes(self) -> tuple[float, float]:
        """Of one copy of the tables, and of one of what is derived from them."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def settle(self) -> None:  # noqa: B027
        """Wait for what a tweet leaves to be done."""


def copy_rows(connection: Connection, table: str, rows: Iterable[Sequence[object]]) -> None:
    with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def read_page(connection: Connection, view: str, column: str, user: UUID) -> list[str]:
    query = f"SELECT body FROM {view} WHERE {column} = %s ORDER BY at DESC LIMIT {PAGE}"
    return connection.column(query, [user])


class SqlMicroblog(Microblog):
    connection: Connection

    def load(self, graph: Graph) -> None:
        copy_rows(self.connection, "follows", graph.follows())
        copy_rows(self.connection, "tweets", graph.tweets)

    def tweet(self, author: UUID, body: str) -> None:
        self.connection.execute("INSERT INTO tweets (author, body) VALUES (%s, %s)", [author, body])

    def touch(self, user: UUID) -> None:
        self.connection.execute("UPDATE users SET name = name WHERE id = %s", [user])

    def userline(self, author: UUID) -> list[str]:
        return read_page(self.connection, "userline", "author", author)

    def timeline(self, reader: UUID) -> list[str]:
        return read_page(self.connection, "timeline", "reader", reader)


def total_size(connection: Connection, function: str, relations: Iterable[str]) -> float:
    query = f"SELECT sum({function}(name::regclass)) FROM unnest(%s::text[]) name"
    return float(connection.value(query, [list(relations)]))


class Tippy(SqlMicroblog):
    """The schema is the manual's.  Setting up takes hundreds of round trips, so the link is slow only afterwards."""

    def __init__(self) -> None:
        self.cluster = Cluster(settings={**NODE, "tippy.shard_size": "128kB"}, round_trip_ms=0)
        self._waiters: dict[str, Connection] = {}

    def start(self) -> list[UUID]:
        """Returns the keys of the users, who sign up on all nodes alike, the first few on the client's."""
        self.cluster.start()
        manual = (REPOSITORY / "docs/microblog.md").read_text()
        self.cluster["sg1"].psql(re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)[0])
        sign_up = "INSERT INTO users (name) SELECT 'user ' || generate_series(%s::int, %s::int, %s::int) RETURNING id"
        nodes = list(self.cluster)
        first = self.cluster["sg1"].column(sign_up, [-len(FOLLOWER_COUNTS), -1, 1])
        groups = [node.column(sign_up, [number, USERS - 1, len(nodes)]) for number, node in enumerate(nodes)]
        self.reconnect()
        return first + [key for keys in zip(*groups, strict=True) for key in keys]

    def reconnect(self) -> None:
        self.connection = open_session(self.cluster["sg1"]).connection

    def load(self, graph: Graph) -> None:
        super().load(graph)
        self.settle()
        wait_until(lambda: not any(node.sql("TABLE tippy.moves") for node in self.cluster), "the moves to end")
        queued = "SELECT FROM tippy.view_queue LIMIT 1"
        wait_until(lambda: not any(node.sql(queued) for node in self.cluster), "the queues to empty")
        for node in self.cluster:
            node.sql("VACUUM ANALYZE")
            node.sql("SELECT tippy.flush()")
        self.set_round_trip(ROUND_TRIP_MS)

    def set_round_trip(self, ms: float) -> None:
        assert self.cluster.wan
        self.cluster.wan.round_trip_ms = ms

    def settle(self) -> None:
        """Its sessions are kept, since those that end would take the processor from whatever is timed next."""

        def wait(node: Server) -> None:
            if node.name not in self._waiters:
                self._waiters[node.name] = node.connect()
            self._waiters[node.name].sql("SELECT tippy.wait_for_view('timeline')")

        with ThreadPoolExecutor() as pool:
            list(pool.map(wait, [node for node in self.cluster if node.running]))

    def is_near(self, user: UUID) -> bool:
        return bool(self.connection.value("SELECT (tippy.origin(%s)).region = %s", [user, SINGAPORE]))

    def disk_bytes(self) -> tuple[float, float]:
        tables = 0.0
        for node in self.cluster:
            with node.connect() as connection:
                tables += total_size(connection, "tippy.total_size", TABLES)
        views = ("userline", "timeline", "tippy.view_state", "tippy.view_queue")
        return tables / COPIES, total_size(self.connection, "pg_total_relation_size", views)

    def close(self) -> None:
        self.cluster.close()


class Heap(SqlMicroblog):
    def __init__(self) -> None:
        self._servers = OnePrimary()

    def load(self, graph: Graph) -> None:
        self.connection = self._servers.start().connect(SINGAPORE).connection
        self.connection.sql(HEAP_SCHEMA)
        copy_rows(self.connection, "users", ((key, f"user {number}") for number, key in enumerate(graph.users)))
        super().load(graph)
        self.connection.sql("VACUUM ANALYZE")

    def disk_bytes(self) -> tuple[float, float]:
        size = "pg_total_relation_size"
        return total_size(self.connection, size, TABLES), total_size(self.connection, size, ["timeline"])

    def close(self) -> None:
        self._servers.close()


class MongoDB(Microblog):
    def __init__(self) -> None:
        self._members = [Mongod("--replSet=blog", on_disk=True) for _ in range(2)]

    def load(self, graph: Graph) -> None:
        for member in self._members:
            member.start()
        initiate("blog", self._members)
        self._blog = self._members[0].client(w="majority", journal=True, uuidRepresentation="standard").blog
        self._blog.users.create_index("name", unique=True)
        self._blog.follows.create_index([("followee", 1), ("follower", 1)], unique=True)
        self._blog.tweets.create_index([("author", 1), ("at", -1)])
        self._blog.timeline.create_index([("reader", 1), ("at", -1)])

        self._blog.users.insert_many({"_id": key, "name": f"user {n}"} for n, key in enumerate(graph.users))
        self._blog.follows.insert_many({"follower": one, "followee": other} for one, other in graph.follows())
        self._store([(tweet, graph.followers[tweet[0]]) for tweet in graph.tweets])

    def _store(self, tweets: Sequence[tuple[Tweet, Sequence[UUID]]]) -> None:
        """The timelines' write is the later, so waiting for it covers the tweets' too."""
        self._blog.tweets.with_options(write_concern=pymongo.WriteConcern(w=1)).insert_many(
            {"_id": key, "author": author, "at": at, "body": body} for (author, key, at, body), _ in tweets
        )
        self._blog.timeline.insert_many(
            {"reader": reader, "author": author, "id": key, "at": at, "body": body}
            for (author, key, at, body), readers in tweets
            for reader in readers
        )

    def tweet(self, author: UUID, body: str) -> None:
        readers = [row["follower"] for row in self._blog.follows.find({"followee": author}, {"follower": 1, "_id": 0})]
        self._store([((author, uuid.uuid4(), datetime.datetime.now(datetime.UTC), body), readers)])

    def touch(self, user: UUID) -> None:
        self._blog.users.update_one({"_id": user}, {"$inc": {"visits": 1}})

    def _page(self, collection: str, where: dict[str, Any]) -> list[str]:
        found = self._blog[collection].find(where, {"body": 1, "_id": 0}).sort("at", -1).limit(PAGE)
        return [row["body"] for row in found]

    def userline(self, author: UUID) -> list[str]:
        return self._page("tweets", {"author": author})

    def timeline(self, reader: UUID) -> list[str]:
        return self._page("timeline", {"reader": reader})

    def disk_bytes(self) -> tuple[float, float]:
        self._blog.client.admin.command("fsync")
        sizes = {name: self._blog.command("collStats", name)["totalSize"] for name in (*TABLES, "timeline")}
        return sum(sizes[name] for name in TABLES), sizes["timeline"]

    def close(self) -> None:
        if hasattr(self, "_blog"):
            self._blog.client.close()
        for member in self._members:
            member.close()
