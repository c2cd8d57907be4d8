"""What CREATE EXTENSION checks, and what it leaves behind."""

import concurrent.futures
import contextlib
import random
import time

import psycopg
import pytest

from cluster.helpers import ONE, TWO, put, records, refusal, self_signed, sets, states
from harness import Cluster, free_port, wait_until

CREATE = "CREATE EXTENSION tippy"


@pytest.fixture(scope="module")
def founded():
    """A cluster of one node that no test here manages to join."""
    with Cluster(ONE) as cluster:
        yield cluster


@pytest.fixture
def candidate(founded):
    """Start a server that would be node "b", but for some settings."""

    def start(settings):
        return founded.new_node("east", "b", settings).start()

    yield start
    founded.nodes.pop("b").close()
    assert [key for key in records(founded.etcd) if key.startswith("nodes/")] == ["nodes/a"]


def test_a_single_server_starts_no_cluster_worker(db):
    types = db.column("SELECT backend_type FROM pg_stat_activity")
    assert not {"tippy launcher", "tippy agent", "tippy prober"} & set(types)
    assert db.sql("TABLE tippy.membership") == []


def test_every_low_setting_is_named_with_its_cure(candidate):
    low = {"wal_level": "replica", "max_prepared_transactions": 0, "max_worker_processes": 8}
    node = candidate(low | {"max_replication_slots": 0, "tippy.advertise": None})
    text = refusal(node, CREATE, "55000")
    for cure in ("wal_level = logical", "max_prepared_transactions = 64", "max_worker_processes = 64"):
        assert cure in text
    assert "max_replication_slots = 64" in text
    assert "tippy.advertise is not set" in text


def test_malformed_settings(candidate):
    node = candidate({})
    good = dict(node.settings)
    for name, value, sqlstate in [
        ("tippy.advertise", "localhost", "55000"),
        ("tippy.advertise", "a,b:5432", "55000"),
        ("tippy.etcd", "ftp://127.0.0.1:1", "22023"),
        ("tippy.peer_conninfo", "password=secret nonsense", "22023"),
    ]:
        node.restart(good | {name: value})
        text = refusal(node, CREATE, sqlstate)
        assert name in text
        assert "secret" not in text


def test_unreachable_etcd_names_each_endpoint(candidate):
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    text = refusal(candidate({"tippy.etcd": ",".join(urls)}), CREATE, "08001")
    assert "could not reach etcd" in text
    assert "tippy.etcd" in text
    assert all(url in text for url in urls)


def test_a_wait_for_etcd_can_be_cancelled(founded, candidate):
    node = candidate({})
    with founded.etcd.frozen():
        refusal(node, f"SET statement_timeout = '200ms'; {CREATE}", "57014")


def test_a_name_that_is_taken(founded, candidate):
    text = refusal(candidate({"tippy.node": "a", "tippy.region": "west"}), CREATE, "42710")
    assert 'node name "a" is already taken' in text
    assert founded["a"].settings["tippy.advertise"] in text


def test_an_address_that_is_taken(founded, candidate):
    node = candidate({"tippy.advertise": founded["a"].settings["tippy.advertise"]})
    assert 'is already taken by node "a"' in refusal(node, CREATE, "42710")


def test_an_origin_that_is_taken(make_cluster):
    # The checksums of these two names differ only in the bits that a key gives to its UUID version.
    cluster = make_cluster({"east": ["wklvscc"]})
    text = refusal(cluster.new_node("east", "xprciqo").start(), CREATE, "42710")
    assert 'origin id of node "xprciqo" in region "east" is taken by member "wklvscc"' in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("ENCODING 'LATIN1'", 'encoding is "LATIN1", but that of the cluster\'s members is "UTF8"'),
        ("LC_COLLATE 'C.UTF-8'", "LC_COLLATE"),
    ],
)
def test_a_database_unlike_the_members(candidate, options, expected):
    node = candidate({})
    node.sql("DROP DATABASE postgres", dbname="template1")
    node.sql(f"CREATE DATABASE postgres TEMPLATE template0 {options}", dbname="template1")
    assert expected in refusal(node, CREATE, "55000")


def test_another_architecture_or_format(make_cluster):
    cluster = make_cluster(ONE)
    cluster["a"].stop()
    node = cluster.new_node("east", "b").start()
    charter = records(cluster.etcd)["cluster"]

    put(cluster.etcd, "cluster", charter | {"traits": charter["traits"] | {"architecture": "36-bit"}})
    assert "architecture" in refusal(node, CREATE, "55000")
    put(cluster.etcd, "cluster", charter | {"format": 2})
    assert "have format 2" in refusal(node, CREATE, "55000")
    put(cluster.etcd, "cluster", "nonsense")
    assert '"/tippy/postgres/cluster" in etcd is damaged' in refusal(node, CREATE, "XX001")


def test_what_is_rolled_back_joins_nothing(candidate):
    node = candidate({})
    node.sql(f"BEGIN; {CREATE}; ROLLBACK")
    node.sql(f"BEGIN; SAVEPOINT s; {CREATE}; ROLLBACK TO s; COMMIT")
    node.sql(f"BEGIN; {CREATE}; DROP EXTENSION tippy; COMMIT")
    assert "cannot prepare" in refusal(node, f"BEGIN; {CREATE}; PREPARE TRANSACTION 'x'", "0A000")
    assert "template database" in refusal(node.database("template1"), CREATE, "0A000")
    assert node.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'tippy agent'") == 0


def test_create_extension_returns_with_the_node_open_and_copied(make_cluster):
    cluster = make_cluster(TWO, join=False)
    cluster["a"].sql(CREATE)
    cluster["b"].sql(CREATE)
    assert states(cluster["b"]) == {"a": "up", "b": "up"}
    assert sets(cluster.etcd, "synchronous") == {"a": {"b"}, "b": {"a"}}


def test_nodes_join_all_at_once(make_cluster):
    cluster = make_cluster(join=False)
    with concurrent.futures.ThreadPoolExecutor(len(cluster.nodes)) as pool:
        list(pool.map(lambda node: node.sql(CREATE), cluster))
    cluster.wait_ready()
    ids = [value["id"] for key, value in records(cluster.etcd).items() if key.startswith("nodes/")]
    assert sorted(ids) == [0, 1, 2, 3]


def test_joining_survives_crashes(make_cluster):
    cluster = make_cluster(ONE)
    node = cluster.new_node("east", "b")
    delays = random.Random(1)

    def create():
        with contextlib.suppress(psycopg.OperationalError):
            node.sql("CREATE EXTENSION IF NOT EXISTS tippy")

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for attempt in range(6):
            node.start()
            creating = pool.submit(create)
            time.sleep(delays.uniform(0, 0.05 * attempt))
            node.kill()
            creating.result()
    node.start()
    create()
    cluster.wait_ready()
    assert len([key for key in records(cluster.etcd) if key.startswith(("origins/", "runs/"))]) == 4


def test_a_node_opens_only_when_every_primary_knows_it(make_cluster):
    cluster = make_cluster(TWO)
    cluster["a"].stop()
    cluster["b"].stop()

    # As if "b" had crashed right after its admission.
    wait_until(lambda: not any(key.startswith("alive/") for key in records(cluster.etcd)), "the leases to end")
    put(cluster.etcd, "nodes/b", records(cluster.etcd)["nodes/b"] | {"state": "joining"})
    cluster["b"].start()
    wait_until(lambda: states(cluster["b"]) == {"a": "down", "b": "joining"})
    refusal(cluster["b"], "SET statement_timeout = '200ms'; SELECT tippy.next_key()", "57014")
    cluster["a"].start()
    cluster.wait_up()


def test_a_node_that_peers_cannot_reach_is_not_admitted(make_cluster):
    cluster = make_cluster(ONE, {"tippy.failure_timeout": "500ms"})
    node = cluster.new_node("east", "b", {"tippy.advertise": f"127.0.0.1:{free_port()}"}).start()
    with node.connect() as session, concurrent.futures.ThreadPoolExecutor(1) as pool:
        creating = pool.submit(session.sql, CREATE)
        cluster["a"].wait_for_log('node "b" at .* does not answer')
        session.cancel()
        creating.result()
    assert states(cluster["a"]) == {"a": "up", "b": "joining"}
    assert "logs/b" not in records(cluster.etcd)

    node.restart({"tippy.advertise": f"127.0.0.1:{node.port}"})
    cluster.wait_ready()


def test_the_number_of_member_databases_is_bounded(make_cluster):
    node = make_cluster(ONE, {"max_worker_processes": 200})["a"]
    for number in range(15):
        node.create_database(f"db{number}")
    extra = node.create_database("extra", extension=False)
    assert "at most 16 databases" in refusal(extra, CREATE, "53400")
    node.drop_database("db0")
    extra.sql(CREATE)
    assert states(extra) == {"a": "up"}


def test_any_name_of_a_database_is_a_cluster_of_its_own(make_cluster):
    cluster = make_cluster(TWO)
    name = "postgres/nodes/é host='x"
    members = [node.create_database(name) for node in cluster]
    assert states(members[1]) == {"a": "up", "b": "up"}
    assert "cluster" in records(cluster.etcd, "/tippy/postgres%2Fnodes%2F%C3%A9%20host%3D%27x/")


def test_two_clusters_share_an_etcd_and_need_no_wal_sender(make_cluster):
    cluster = make_cluster(ONE)
    others = [cluster.new_node("east", name, {"tippy.cluster": "other", "max_wal_senders": 0}) for name in "bc"]
    for node in others:
        node.start().sql(CREATE)
    others[0].sql("CREATE TABLE t USING tippy AS SELECT 1 AS n; SELECT tippy.set_policy('copies', '2')")
    others[0].sql("SELECT tippy.wait_for_replication()")
    wait_until(lambda: others[1].sql("SELECT * FROM tippy.held_counts('t')") == [("b", 1)], "the copy")
    assert set(states(others[1])) == {"b", "c"}
    assert "nodes/b" in records(cluster.etcd, "/other/postgres/")
    assert states(cluster["a"]) == {"a": "up"}
    assert cluster["a"].sql("SELECT to_regclass('t'), value FROM tippy.policies WHERE name = 'copies'") == [(None, "3")]


def test_etcd_with_certificates(make_cluster):
    (certificate, key), (other, _) = self_signed("good"), self_signed("other")

    url = f"https://127.0.0.1:{free_port()}"
    cluster = make_cluster(ONE, {"tippy.etcd": url, "tippy.etcd_ca_file": other}, join=False)
    cluster.etcd.stop()
    cluster.etcd.arguments = [f"--listen-client-urls={cluster.etcd.url},{url}", "--client-cert-auth"]
    cluster.etcd.arguments += [f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"]
    cluster.etcd.start()

    node = cluster["a"]
    assert "certificate" in refusal(node, CREATE, "08001")
    node.reload({"tippy.etcd_ca_file": certificate})
    refusal(node, CREATE, "08001")
    node.reload({"tippy.etcd_cert_file": certificate, "tippy.etcd_key_file": key})
    node.sql(CREATE)
    assert states(node) == {"a": "up"}
