"""Leaders, states and followers while nodes and etcd come and go."""

import signal

import psutil
import pytest

from cluster.helpers import ONE, TWO, leaders, put, records, refusal, revision, sets, states, warnings, worker_pid
from harness import Etcd, processes, wait_until

THREE = {"east": ["a", "b"], "west": ["c"]}
NEIGHBOURS = {"sg1": {"sg2"}, "sg2": {"sg1"}, "va1": {"va2"}, "va2": {"va1"}}


def probes(node):
    """When each peer's prober last asked this node."""
    query = "SELECT application_name, state_change FROM pg_stat_activity WHERE application_name LIKE 'tippy prober%'"
    return dict(node.sql(query))


def wait_for_probes(node, rounds):
    for _ in range(rounds):
        before = wait_until(lambda: probes(node))
        wait_until(lambda before=before: not probes(node).items() & before.items(), "more probes")


def test_copies_go_to_the_neighbour_and_one_other_region(cluster):
    wait_until(lambda: sets(cluster.etcd, "synchronous") == NEIGHBOURS)
    wait_until(lambda: all(len(followers) == 2 for followers in sets(cluster.etcd, "followers").values()))
    for name, followers in sets(cluster.etcd, "followers").items():
        assert {follower[:2] for follower in followers} == {"sg", "va"}, name


def test_an_idle_cluster_writes_nothing_to_etcd(make_cluster):
    cluster = make_cluster(TWO)

    def quiet():
        before = revision(cluster.etcd)
        wait_for_probes(cluster["a"], 5)
        return revision(cluster.etcd) == before

    wait_until(quiet, "etcd's revision to stand still")


def test_the_leader_dies_and_returns(make_cluster):
    cluster = make_cluster(THREE)
    assert wait_until(lambda: leaders(cluster["b"]))
    [old] = leaders(cluster["b"])
    others = [node for node in cluster if node.name != old]
    followers = sets(cluster.etcd, "followers")
    old_log = records(cluster.etcd)[f"logs/{old}"]

    cluster[old].kill()
    wait_until(lambda: all(states(node)[old] == "down" for node in others), "the leader to be down")
    [new] = wait_until(lambda: leaders(others[0]) == leaders(others[1]) and leaders(others[0]))
    assert new != old
    assert others[0].value("SELECT rtt_ms FROM tippy.nodes WHERE node = %s", [old]) is None

    # Commits stop waiting for it, but it keeps its copies, and its own log stays as it was.
    expected = {others[0].name: {others[1].name}, others[1].name: {others[0].name}, old: set(old_log["synchronous"])}
    wait_until(lambda: sets(cluster.etcd, "synchronous") == expected)
    assert sets(cluster.etcd, "followers") == followers

    cluster[old].start()
    cluster.wait_ready()
    wait_until(lambda: sets(cluster.etcd, "synchronous")["a"] == {"b"})
    assert sets(cluster.etcd, "followers") == followers
    logs = "".join(node.log() for node in cluster)
    assert f'node "{old}" goes from up to down: its lease has ended' in logs
    assert f'node "{old}" goes from down to up' in logs


def test_a_deposed_leader_stands_back(make_cluster):
    cluster = make_cluster(TWO)
    [old] = wait_until(lambda: leaders(cluster["a"]))
    [other] = set(cluster.nodes) - {old}
    with cluster[old].frozen():
        wait_until(lambda: states(cluster[other])[old] == "down")
    cluster.wait_up()
    wait_until(lambda: leaders(cluster[old]) == [other])
    assert f'node "{other}" goes from up to down' not in cluster[old].log()


def test_a_stall_of_the_whole_machine_is_no_silence(make_cluster):
    cluster = make_cluster(TWO)

    # Listing a server's processes can take seconds, during which it would really be the only one stopped.
    everything = [*cluster["a"].processes(), *cluster["b"].processes()]
    processes.send(everything, signal.SIGSTOP)
    try:
        wait_until(lambda: not any(key.startswith("alive/") for key in records(cluster.etcd)), "the leases to end")
    finally:
        processes.send(everything, signal.SIGCONT)
    wait_until(lambda: {"alive/a", "alive/b", "leader"} <= records(cluster.etcd).keys())
    wait_for_probes(cluster["a"], 2)
    for node in cluster:
        assert "does not answer" not in node.log()


def test_a_node_that_has_lost_only_its_lease_stays_up(make_cluster):
    cluster = make_cluster(TWO)
    agent = psutil.Process(worker_pid(cluster["b"], "tippy agent"))
    agent.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: "alive/b" not in records(cluster.etcd))
        wait_for_probes(cluster["b"], 2)
        assert states(cluster["a"]) == {"a": "up", "b": "up"}
    finally:
        agent.send_signal(signal.SIGCONT)
    wait_until(lambda: "alive/b" in records(cluster.etcd))


def test_a_follower_that_stays_away_is_replaced(make_cluster):
    cluster = make_cluster({"east": ["a", "b", "c"]})
    cluster["a"].sql("SELECT tippy.set_policy('tolerate', '0'), tippy.set_policy('copies', '2')")
    [gone] = wait_until(lambda: len(found := sets(cluster.etcd, "followers")["a"]) == 1 and found)
    [spare] = {"b", "c"} - {gone}

    cluster[gone].stop()
    wait_until(lambda: states(cluster["a"])[gone] == "down")
    assert sets(cluster.etcd, "followers")["a"] == {gone}
    for name in ("a", spare):
        cluster[name].reload({"tippy.failure_timeout": "100ms"})
    wait_until(lambda: sets(cluster.etcd, "followers")["a"] == {spare})


def test_distances_count_for_more_than_names(make_cluster):
    """All three claim one region, but "b" is far away."""
    cluster = make_cluster({"here": ["a"], "there": ["b"]}, {"tippy.region": "one"}, round_trip_ms=80)
    assert sets(cluster.etcd, "synchronous")["a"] == {"b"}
    cluster.add_node("here", "c")
    wait_until(lambda: sets(cluster.etcd, "synchronous")["a"] == {"c"})
    assert cluster["a"].value("SELECT rtt_ms FROM tippy.nodes WHERE node = 'b'") >= 80


def test_policies(make_cluster):
    cluster = make_cluster()
    cluster["sg1"].sql("SELECT tippy.set_policy('copies', '4'), tippy.set_policy('tolerate', '2')")
    expected = [
        ("copies", "4", None),
        ("tolerate", "2", None),
        ("survive", "node", None),
        ("on_region_loss", "wait", None),
    ]
    assert cluster["sg1"].sql("TABLE tippy.policies") == expected
    wait_until(lambda: cluster["va2"].sql("TABLE tippy.policies") == expected)
    wait_until(lambda: all(len(found) == 3 for found in sets(cluster.etcd, "caught_up").values()))
    for name, synchronous in sets(cluster.etcd, "synchronous").items():
        assert len(synchronous) == 2
        assert synchronous > NEIGHBOURS[name]

    assert "capped at 1" in warnings(cluster["va1"], "SELECT tippy.set_policy('copies', '2')")
    wait_until(lambda: sets(cluster.etcd, "followers") == sets(cluster.etcd, "synchronous") == NEIGHBOURS)


@pytest.mark.parametrize(
    ("arguments", "sqlstate"),
    [
        ("'survive', 'zone'", "22023"),
        ("'survival', 'region'", "22023"),
        ("'copies.atlantis', '1'", "22023"),
        ("'tolerate', '1', 'pg_class'", "42809"),
        ("'copies', '1', 'pg_class'", "0A000"),
        ("'copies', '0'", "22023"),
        ("'copies', '3x'", "22023"),
        ("'tolerate', ''", "22023"),
        ("'copies', NULL", "22004"),
    ],
)
def test_bad_policies(cluster, arguments, sqlstate):
    refusal(cluster["sg1"], f"SELECT tippy.set_policy({arguments})", sqlstate)


def test_a_restart_while_etcd_is_down(make_cluster):
    cluster = make_cluster(TWO)
    cluster["a"].sql("SELECT tippy.set_policy('copies', '5')")
    cluster.etcd.kill()
    cluster["a"].kill()
    cluster["a"].start()

    assert states(cluster["a"]) == {"a": "up", "b": "up"}
    assert cluster["a"].value("SELECT value FROM tippy.policies WHERE name = 'copies'") == "5"
    wait_until(lambda: leaders(cluster["a"]) == leaders(cluster["b"]) == [])
    assert "could not reach etcd" in refusal(cluster["a"], "SELECT tippy.set_policy('copies', '4')", "08001")

    cluster.etcd.start()
    wait_until(lambda: leaders(cluster["a"]) == leaders(cluster["b"]) != [])
    cluster["a"].sql("SELECT tippy.set_policy('copies', '4')")
    wait_until(lambda: ("copies", "4", None) in cluster["b"].sql("TABLE tippy.policies"))
    assert "goes from up to down" not in cluster["a"].log() + cluster["b"].log()


def test_a_damaged_map_file_is_replaced(make_cluster):
    node = make_cluster(ONE)["a"]
    node.stop()
    [path] = node.directory.glob("pg_tippy_map/[0-9]*")
    sound = path.read_text()
    path.write_text(sound.replace("east", "west"))
    node.start()
    assert node.sql("SELECT node, region FROM tippy.nodes") == [("a", "east")]
    assert "is damaged" in node.log()
    assert path.read_text() == sound


def test_a_damaged_record_leaves_the_last_map_in_force(make_cluster):
    cluster = make_cluster(ONE)
    log = records(cluster.etcd)["logs/a"]
    put(cluster.etcd, "logs/a", log | {"followers": ["nobody"]})
    cluster["a"].wait_for_log('logs/a" in etcd is damaged')
    assert states(cluster["a"]) == {"a": "up"}
    put(cluster.etcd, "logs/a", log | {"epoch": 7, "unknown": True})
    wait_until(lambda: cluster["a"].column("SELECT DISTINCT epoch FROM tippy.shards") == [7])


def test_one_of_three_etcd_members_hangs(make_cluster, cleanup):
    members = [Etcd(name=f"etcd{number}") for number in range(3)]
    for member in members:
        member.arguments = ["--initial-cluster=" + ",".join(f"{each.name}={each.peer_url}" for each in members)]
        cleanup.callback(member.close)
        member.start(wait=False)
    wait_until(lambda: members[0].ctl("put", "ready", "1"), ignore=RuntimeError)
    cluster = make_cluster(TWO, {"tippy.etcd": ", ".join(member.url for member in members)})

    members[0].freeze()
    wait_until(lambda: members[1].ctl("--command-timeout=1s", "put", "ready", "2"), ignore=RuntimeError)
    cluster["a"].sql("SELECT tippy.set_policy('copies', '4')")
    wait_until(lambda: ("copies", "4", None) in cluster["b"].sql("TABLE tippy.policies"), timeout=20)
    assert states(cluster["b"]) == {"a": "up", "b": "up"}


def test_workers_are_restarted_once_each(make_cluster):
    cluster = make_cluster(TWO)
    node = cluster["a"]
    kinds = ["tippy launcher", "tippy agent", "tippy prober"]
    for kind in kinds:
        pid = worker_pid(node, kind)
        node.sql("SELECT pg_terminate_backend(%s)", [pid])
        wait_until(lambda kind=kind, pid=pid: worker_pid(node, kind) != pid, f"a new {kind}")
    running = node.column("SELECT backend_type FROM pg_stat_activity WHERE backend_type = ANY (%s)", [kinds])
    assert sorted(running) == sorted(kinds)

    node.kill_process(worker_pid(node, "tippy agent"))
    cluster.wait_ready()
