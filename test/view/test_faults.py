"""Random changes, crashes, failovers and moves always end with each view equal to its query."""

import contextlib
import random

import psycopg
import pytest

from failover.helpers import FAILOVER, is_protected, logs, retry, settle, wait_failed_over
from harness import Activity, wait_until
from view.helpers import QUERIES, SCHEMA, Changes, assert_equal, assert_equal_on, create_view, wait_queue_empty, workers

SOME = {name: QUERIES[name] for name in ("timeline", "chain", "mentions", "partitioned", "totals", "overall")}


def seeds(count):
    return [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, count + 1))]


class Writer(Activity):
    """Changes rows through some servers until the block ends, whatever becomes of them."""

    stride = 10

    def __init__(self, servers, seed):
        super().__init__()
        self.servers = servers
        self.changes = Changes(random.Random(seed))

    def __enter__(self):
        self.start()
        self.wait_for_more()
        return self

    def work(self):
        while not self.stopping.wait(0.02):
            with contextlib.suppress(psycopg.OperationalError):
                self.changes.run(self.changes.random.choice(self.servers), 2)
                self.done += 2


@pytest.mark.parametrize("seed", seeds(10))
def test_a_single_server(make_server, seed):
    generator = random.Random(seed)
    server = make_server({"max_worker_processes": None, "max_prepared_transactions": None})
    server.sql(SCHEMA)
    for name, query in QUERIES.items():
        create_view(server, name, query)

    def worker():
        return wait_until(lambda: workers(server), "the worker")[0]

    faults = [
        lambda: (server.kill(), server.start()),
        lambda: server.restart(mode="immediate"),
        lambda: server.kill_process(worker()),
        lambda: server.sql("SELECT pg_terminate_backend(%s)", [worker()]),
        lambda: server.sql("SELECT pg_cancel_backend(%s)", [worker()]),
        lambda: server.sql(Changes(generator).upheaval()),
    ]
    with Writer([server], seed) as writer:
        for fault in generator.sample(faults, len(faults)):
            fault()
            writer.wait_for_more()
    assert len(assert_equal(server, QUERIES)) > 5

    # Nobody asks for the view or writes after this crash.
    with contextlib.closing(server.connect()) as blocker:
        blocker.sql("BEGIN; CREATE INDEX ON counted (count)")
        server.sql("INSERT INTO follows VALUES (1, 1)")
        server.kill()
    server.start()
    wait_until(lambda: server.sql("TABLE counted") == server.sql(QUERIES["counted"]), "the view to catch up")


@pytest.mark.parametrize("seed", seeds(6))
def test_a_cluster(make_cluster, seed):
    generator = random.Random(seed)
    cluster = settle(make_cluster(settings=FAILOVER | {"tippy.shard_size": "64kB"}))
    nodes = list(cluster)
    retry(nodes[0], SCHEMA)
    for name, query in SOME.items():
        retry(generator.choice(nodes), "SELECT tippy.create_view(%s, %s)", [name, query])

    def fail_over():
        victim = generator.choice(nodes)
        victim.kill()
        wait_failed_over(cluster, victim.name)
        writer.wait_for_more()
        victim.start()

    def crash_worker():
        victim = generator.choice(nodes)
        victim.kill_process(wait_until(lambda: workers(victim), "the worker")[0])

    def truncate():
        statement = f"TRUNCATE {generator.choice(['follows', 'parts'])}"
        wait_until(lambda: [generator.choice(nodes).sql(statement)], statement, ignore=psycopg.OperationalError)

    faults = [fail_over, crash_worker, truncate] * (1 if seed == 1 else 3)
    with Writer(nodes, seed) as writer:
        for fault in generator.sample(faults, len(faults)):
            fault()
            settle(cluster)
            writer.wait_for_more()
    assert_equal_on(nodes, SOME)

    # A node joins, takes the rows of one that leaves, and then serves for one that stays down.
    leaver, victim = generator.sample([cluster["va1"], cluster["sg1"]], 2)
    nodes.remove(leaver)
    with Writer(nodes, -seed) as writer:
        newcomer = cluster.add_node(leaver.settings["tippy.region"], "new")
        nodes.append(newcomer)
        retry(newcomer, "SELECT tippy.remove_node(%s)", [leaver.name])
        del cluster.nodes[leaver.name]
        leaver.close()
        writer.wait_for_more()
    assert_equal_on(nodes, SOME)
    for node in nodes:
        wait_queue_empty(node)

    wait_until(lambda: is_protected(logs(cluster)[victim.name]), "the last victim's copies")
    with Writer(nodes, 100 + seed) as writer:
        victim.kill()
        wait_failed_over(cluster, victim.name)
        writer.wait_for_more()
    assert_equal_on([node for node in nodes if node is not victim], SOME)
