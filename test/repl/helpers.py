"""Look at streams and copies."""

import contextlib
import threading

import psycopg

from harness import Activity, wait_until
from harness.processes import stopped_process

THREE_NODES = {"singapore": ["sg1", "sg2"], "virginia": ["va1"]}

DIGEST = """
    SELECT primary_node, count(*), md5(string_agg(md5(shard_key || contents), '' ORDER BY shard_key, md5(contents)))
    FROM tippy.held_rows(%s) GROUP BY 1
"""


def digests(node, table):
    """For each primary, the number of its rows that a node holds, and a hash of them."""
    return {primary: (count, digest) for primary, count, digest in node.sql(DIGEST, [table])}


def counts(node, table):
    return dict(node.sql("SELECT * FROM tippy.held_counts(%s)", [table]))


def stream(source, target):
    with source.connect(row_factory=psycopg.rows.namedtuple_row) as session:
        return session.execute("SELECT * FROM tippy.replication WHERE target = %s", [target.name]).fetchone()


def followers(cluster, source, condition="true"):
    return [cluster[name] for name in source.column(f"SELECT target FROM tippy.replication WHERE {condition}")]


def synchronous_follower(cluster, source):
    [follower] = wait_until(lambda: followers(cluster, source, "synchronous"), "a synchronous follower")
    return follower


def other_follower(cluster, source):
    synchronous_follower(cluster, source)
    [follower] = followers(cluster, source, "NOT synchronous")
    return follower


def wait_streaming(cluster):
    cluster.wait_up()
    query = "SELECT count(*) = %s AND bool_and(state = 'streaming') AND bool_or(synchronous) FROM tippy.replication"
    expected = min(len(cluster.nodes), 3) - 1
    wait_until(lambda: all(node.value(query, [expected]) for node in cluster), "every stream")


def builds(cluster):
    return {node.name: node.value("SELECT sum(builds) FROM tippy.replication") for node in cluster}


def assert_copies_match(cluster, *tables):
    """Every follower holds exactly its primaries' rows.  Returns how many primary rows there are."""
    cluster.wait_for_replication()
    total = 0
    for table in tables:
        held = {node.name: digests(node, table) for node in cluster}
        for source in cluster:
            original = held[source.name].get(source.name)
            total += original[0] if original else 0
            assert followers(cluster, source)
            for follower in followers(cluster, source):
                assert held[follower.name].get(source.name) == original, f"{table} of {source.name} on {follower.name}"
    return total


def worker_pid(node, name):
    """The process whose title holds "name"."""
    return wait_until(lambda: [p.pid for p in node.processes() if name in " ".join(p.cmdline())], name)[0]


@contextlib.contextmanager
def unable_to_apply(node):
    with contextlib.ExitStack() as stack:
        for pid in node.column("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy apply'"):
            stack.enter_context(stopped_process(pid))
        yield


def log_files(node, log="out"):
    return sorted(path for path in node.directory.glob(f"tippy_log/*/{log}/*") if not path.name.startswith("control"))


class Background(threading.Thread):
    """Runs statements in a session of its own."""

    def __init__(self, node, *statements):
        super().__init__(daemon=True)
        self.node, self.statements = node, statements
        self.session = node.connect()
        self.pid = self.session.info.backend_pid
        self.rows = self.error = None
        self.start()

    def run(self):
        with contextlib.closing(self.session):
            try:
                for statement in self.statements:
                    self.rows = self.session.sql(statement)
            except psycopg.Error as error:
                self.error = error

    def wait_held(self):
        """Wait until it sleeps in tippy, in its last statement."""
        query = "SELECT count(*) FROM pg_stat_activity WHERE pid = %s AND wait_event_type = 'Extension' AND query = %s"
        wait_until(
            lambda: not self.is_alive() or self.node.value(query, [self.pid, self.statements[-1]]), "a held statement"
        )
        assert self.is_alive(), f"it was not held: {self.rows or self.error}"
        return self

    def result(self):
        self.join(60)
        assert not self.is_alive()
        if self.error:
            raise self.error
        return self.rows


class Writer(Activity):
    """Adds numbered rows to (n int, hits int), and bumps earlier ones, through any failure, until the block ends."""

    stride = 20

    def __init__(self, node, table):
        super().__init__()
        self.node, self.table = node, table
        self.acknowledged = []

    def work(self):
        n = 0
        while not self.stopping.is_set():
            try:
                with self.node.connect() as session:
                    while not self.stopping.is_set():
                        n += 1
                        key = session.value(f"INSERT INTO {self.table} (n) VALUES (%s) RETURNING id", [n])
                        self.acknowledged.append(n)
                        self.done += 1
                        session.sql(f"UPDATE {self.table} SET hits = hits + 1 WHERE id = %s", [key])
            except psycopg.Error:
                self.stopping.wait(0.05)


WRITER_COLUMNS = "(id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), n int, hits int DEFAULT 0) USING tippy"
