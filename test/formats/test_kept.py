"""Servers that earlier versions wrote open whole, and can be brought up to date."""

import subprocess

import psycopg
import pytest

from formats.keep import HERE, NODES, SETTINGS, archive_of
from harness import Cluster, wait_until, workspace
from repl.helpers import assert_copies_match

# Whatever an update script must get right.
DEFINITIONS = """
    SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::text),
           CASE WHEN prokind = 'f' THEN pg_get_functiondef(p.oid) ELSE pg_get_viewdef(c.oid) END,
           ARRAY(SELECT item::text FROM unnest(coalesce(proacl, relacl)) item
                 WHERE item::text !~ '^tippy_peer' ORDER BY 1)
    FROM pg_depend
    LEFT JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
    LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid)
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'tippy') ORDER BY 1
"""


@pytest.fixture(scope="module", params=sorted({archive_of("0.1"), *HERE.glob("*.tar.xz")}), ids=lambda path: path.name)
def kept(request):
    directory = workspace().new_directory("kept")
    subprocess.run(["tar", "--extract", "--no-same-owner", "--file", request.param, "-C", directory], check=True)
    major = int((directory / "single/PG_VERSION").read_text())
    if major != workspace().major_version:
        pytest.skip(f"these are PostgreSQL {major}'s data directories")
    workspace().give(directory)
    return directory


def assert_derived(server):
    """Views, and the keys of documents in indexes, are as this version would make them."""
    server.sql("SELECT tippy.wait_for_view('liked')")
    query = server.value("SELECT query FROM tippy.views")
    assert sorted(server.sql("TABLE liked")) == sorted(server.sql(query))
    assert server.value("SELECT bool_and(id = tippy.doc_id(doc)) FROM documents")
    indexed = """SET enable_seqscan = off; SELECT count(*) FROM documents WHERE tippy.doc_match(doc, '{"tags": 7}')"""
    assert server.value(indexed) * 20 == server.value("SELECT count(*) FROM documents")


def assert_whole(server):
    tables = server.sql(
        """SELECT oid::regclass::text, relname FROM pg_class
           WHERE relkind = 'r' AND relam = (SELECT oid FROM pg_am WHERE amname = 'tippy')"""
    )
    assert len(tables) >= 4
    for table, name in tables:
        expected = server.column(f'SELECT t::text FROM expected."{name}" t ORDER BY 1')
        assert server.column(f"SELECT t::text FROM {table} t ORDER BY 1") == expected != []
        assert server.sql("SELECT * FROM tippy.verify(%s)", [table]) == []
    assert_derived(server)
    return [table for table, _ in tables]


def assert_goes_on(server, db):
    server.sql("ALTER EXTENSION tippy UPDATE")
    assert server.sql(DEFINITIONS) == db.sql(DEFINITIONS)
    server.psql((HERE / "rows.sql").read_text())
    assert_derived(server)


def test_a_single_server(kept, make_server, db):
    server = make_server(SETTINGS, data=kept / "single")
    assert_whole(server)
    assert_goes_on(server, db)


def test_a_cluster(kept, cleanup, db):
    cluster = Cluster({}, SETTINGS)
    cleanup.callback(cluster.close)
    etcd = cluster.etcd
    etcd.directory.rmdir()
    member = [f"--name={etcd.name}", f"--initial-advertise-peer-urls={etcd.peer_url}"]
    member += [f"--initial-cluster={etcd.name}={etcd.peer_url}"]
    restored = workspace().new_directory("restored", on_disk=True) / "etcd"
    etcd.ctl("snapshot", "restore", str(kept / "etcd"), f"--data-dir={restored}", *member)
    restored.rename(etcd.directory)
    for region, [name] in NODES.items():
        cluster.new_node(region, name, data=kept / name)
    cluster.start(join=False)
    wait_until(lambda: cluster.wait_ready() is None, "the nodes to have their new addresses", ignore=psycopg.Error)

    for node in cluster:
        tables = assert_whole(node)
    for node in cluster:
        assert_goes_on(node, db)
    assert_copies_match(cluster, *tables)
