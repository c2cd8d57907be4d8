"""tippy.check() finds each fault, on whichever node, and stops finding it once it is cured."""

import re

from failover.helpers import FAILOVER, settle
from harness import wait_until, workspace
from harness.processes import stopped_process
from repl.helpers import Background, unable_to_apply, worker_pid

# The harness turns fsync off.
CHECK = "SELECT concat(severity, ' ', node, ': ', problem) FROM tippy.check() WHERE problem !~ '^fsync' AND cure <> ''"


def wait_for_findings(node, *patterns, about_etcd=False):
    def are_found():
        found = [text for text in node.column(CHECK) if ("etcd has" in text) == about_etcd]
        assert len(found) == len(patterns), found
        assert all(map(re.match, patterns, found)), found
        return True

    wait_until(are_found, "the findings", ignore=AssertionError)


def test_a_single_server(make_server):
    server = make_server({"fsync": True})
    assert server.sql("SELECT * FROM tippy.check()") == []
    server.reload({"fsync": False, "autovacuum": False})
    assert server.sql("SELECT severity, node, cure FROM tippy.check()") == [
        ("error", "node1", "Set fsync = on."),
        ("warning", "node1", "Set autovacuum = on."),
    ]


def test_a_cluster(make_cluster):
    cluster = settle(make_cluster({"east": ["a", "b"], "west": ["w"]}, FAILOVER | {"tippy.max_log_size": "1MB"}, 100))
    a, b, w = cluster
    beside_etcd = ['etcd has no majority without region "east"', "etcd has one member"]
    expected = [f"warning {name}: {fault}" for name in "ab" for fault in beside_etcd]
    wait_for_findings(w, *expected, "warning w: etcd has one member", about_etcd=True)
    wait_for_findings(w)

    a.sql("SELECT tippy.set_policy('copies.west', '2')")
    wait_for_findings(b, *(f'warning {name}: its shards have 1 of 2 copies in region "west"' for name in "abw"))
    a.sql("SELECT tippy.set_policy('copies.west', 'default'); CREATE TABLE t (pad text) USING tippy")

    a.sql("SELECT tippy.set_policy('tolerate', '0')")
    wait_for_findings(b, 'warning : policy "tolerate" is 0')
    a.sql("SELECT tippy.set_policy('tolerate', 'default')")

    w.reload({"tippy.failover": False, "tippy.failure_timeout": "300ms"})
    wait_for_findings(a, "warning w: tippy.failover is off", "warning w: tippy.failure_timeout is too short")
    w.reload(FAILOVER)

    with unable_to_apply(w):
        a.sql("INSERT INTO t SELECT md5(i::text) FROM generate_series(1, 9000) i")
        wait_for_findings(b, 'warning a: the copy on node "w" lags by')
    wait_for_findings(b)

    for node in cluster:
        node.reload({"tippy.failover": False})
    w.kill()
    found = wait_until(lambda: "no other node serves" in (text := "\n".join(a.column(CHECK))) and text)
    assert re.search('error a: node "w" does not answer: .*', found)
    assert "warning a: its shards have 2 of 3 copies" in found

    cluster.etcd.kill()
    wait_until(lambda: any(text.startswith("error b: could not reach etcd") for text in a.column(CHECK)))


def test_one_region_with_careless_settings(make_cluster):
    careless = {"tippy.peer_conninfo": "user=postgres", "max_prepared_transactions": 8, "tippy.peer_connections": 16}
    a, _ = make_cluster({"east": ["a", "b"]}, FAILOVER | careless | {"standard_conforming_strings": False})
    a.sql("SELECT tippy.set_policy('copies', '2'), tippy.set_policy('survive', 'region')")
    faults = ["max_prepared_transactions is below", "other nodes connect as a superuser"]
    expected = [f"warning {name}: {fault}" for name in "ab" for fault in faults]
    wait_for_findings(a, *expected, 'warning : policy "survive" is "region"')
    assert "nonstandard use" not in a.log()


def test_every_object_has_a_comment(db):
    missing = db.column(
        """SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
           WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'tippy')
             AND classid IN ('pg_proc'::regclass, 'pg_class'::regclass)
             AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (classid, objid))"""
    )
    assert missing == []


def test_waits_have_names(cluster):
    source = cluster["sg1"]
    source.sql("CREATE TABLE awaited (n int) USING tippy")
    with stopped_process(worker_pid(source, "decoder")):
        insert = Background(source, "INSERT INTO awaited VALUES (1)").wait_held()
        event = "SELECT wait_event FROM pg_stat_activity WHERE pid = %s"
        expected = "TippyFollowers" if workspace().major_version >= 17 else "Extension"
        wait_until(lambda: source.value(event, [insert.pid]) == expected, expected)
    insert.result()
    source.sql("DROP TABLE awaited")
