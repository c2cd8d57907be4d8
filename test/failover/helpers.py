"""Look at who serves which shards, and work through failures."""

import contextlib
import shutil
import signal
import time

import psycopg

from cluster.helpers import records
from harness import Activity, processes, wait_until
from repl.helpers import assert_copies_match

FAILOVER = {"tippy.failover": "on", "tippy.failure_timeout": "1250ms"}  # the defaults, which the harness changes
COLUMNS = "(id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), n int DEFAULT 0, filler text) USING tippy"


def logs(cluster):
    return {key.removeprefix("logs/"): log for key, log in records(cluster.etcd).items() if key.startswith("logs/")}


def host(cluster, name):
    return logs(cluster)[name]["host"]


def wait_failed_over(cluster, *names):
    wait_until(lambda: all(logs(cluster)[name]["phase"] == "deposed" for name in names), f"{names} to be deposed")


def wait_silent(node, other):
    """Until a node has noticed that another is silent, a write that it sends there may end in 08007."""
    query = "SELECT rtt_ms IS NULL FROM tippy.nodes WHERE node = %s"
    wait_until(lambda: node.value(query, [other]), f"{node.name} to miss {other}")


def is_protected(log, down=()):
    """Are its live followers whole, and would one take over?"""
    live = set(log["followers"]) - set(down)
    return log["phase"] == "serving" and live <= set(log["caught_up"]) and log["trusted"] == log["synchronous"] != []


def settle(cluster):
    """Start what is stopped, and wait until every node serves its own shards and could fail."""
    for node in cluster:
        if not node.running:
            node.start()

    def is_settled():
        return all(log["host"] == name and is_protected(log) for name, log in logs(cluster).items())

    wait_until(is_settled, "every node to serve its own shards")
    for node in cluster:
        query = "SELECT bool_and(primary_node = origin_node) FROM tippy.shards"
        wait_until(lambda node=node, query=query: node.value(query), f"{node.name} to know it")
    return cluster


def retry(node, query, params=None):
    """Run a statement until it is not told to try again, which is all that it may be told."""

    def attempt():
        with contextlib.suppress(psycopg.errors.SerializationFailure):
            return [node.sql(query, params)]

    return wait_until(attempt, query)[0]


def add_row(node, table, n=0):
    return retry(node, f"INSERT INTO {table} (n) VALUES (%s) RETURNING id", [n])[0][0]


def read(node, table, key):
    return retry(node, f"SELECT n FROM {table} WHERE id = %s", [key])[0][0]


def assert_sound(cluster, table):
    """Every node is back, and each copy is exactly its primary's rows.  Returns how many those are."""
    settle(cluster)

    def compare():
        with contextlib.suppress(AssertionError):
            return [assert_copies_match(cluster, table)]

    # Followers that were needed only for a while come and go.
    with contextlib.suppress(TimeoutError):
        return wait_until(compare, "the copies to match", 20)[0]
    return assert_copies_match(cluster, table)


def kill_together(cluster, *names):
    """Finding a server's processes can take long enough for its neighbour to act, so find all first."""
    processes.send([process for name in names for process in cluster[name].processes()], signal.SIGSTOP)
    for name in names:
        cluster[name].kill()


def link_pid(node, coordinator):
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s AND backend_xid IS NOT NULL"
    return node.value(query, [f"tippy link from {coordinator.name}"])


def wait_prepared(node):
    """Until its part is prepared, and that has been confirmed to the coordinator."""
    query = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'SELECT tippy.confirm%%' AND state = 'idle'"
    prepared = "SELECT count(*) FROM pg_prepared_xacts"
    return wait_until(lambda: node.value(prepared) and node.column(query), "a prepared part")


def replace_directory(node, source):
    owner = node.directory.stat()
    shutil.rmtree(node.directory)
    shutil.copytree(source, node.directory)
    for path in [node.directory, *node.directory.rglob("*")]:
        shutil.chown(path, owner.st_uid, owner.st_gid)


class Counter(Activity):
    """Increments one row through one node until the block ends, and keeps count of the outcomes."""

    stride = 3

    def __init__(self, node, table, key):
        super().__init__()
        self.node, self.table, self.key = node, table, key
        self.times = []
        self.unknown = 0

    def __enter__(self):
        self.start()
        self.wait_for_more()
        return self

    def work(self):
        while not self.stopping.is_set():
            with self.node.connect() as session:
                while not self.stopping.is_set() and not session.closed and self.increment(session):
                    self.stopping.wait(0.01)

    def increment(self, session):
        """Returns whether the session is still of use."""
        try:
            assert session.execute(f"UPDATE {self.table} SET n = n + 1 WHERE id = %s", [self.key]).rowcount == 1
            self.times.append(time.monotonic())
            self.done += 1
        except psycopg.errors.TransactionResolutionUnknown:
            self.unknown += 1
            return False
        except psycopg.errors.SerializationFailure:
            pass
        return True

    def assert_nothing_lost(self):
        assert self.done <= read(self.node, self.table, self.key) <= self.done + self.unknown


@contextlib.contextmanager
def frozen_together(daemons):
    """To find a daemon's processes can take longer than a failover, so all are found before any is stopped."""
    everyone = [process for daemon in daemons for process in daemon.processes()]
    processes.send(everyone, signal.SIGSTOP)
    try:
        yield
    finally:
        processes.send(everyone, signal.SIGCONT)
