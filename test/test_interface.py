"""The names that programs rely on.  A release may add to them, but not change them."""

import pytest

from cluster.helpers import refusal

# Each setting's default, and whether any session may set it.
SETTINGS = {
    "tippy.region": ("local", False),
    "tippy.node": ("node1", False),
    "tippy.etcd": ("", False),
    "tippy.cluster": ("tippy", False),
    "tippy.advertise": ("", False),
    "tippy.peer_conninfo": ("", False),
    "tippy.cache_size": ("128MB", False),
    "tippy.shard_size": ("32MB", False),
    "tippy.failure_timeout": ("1250ms", False),
    "tippy.memory_node": ("", False),
    "tippy.read": ("latest", True),
    "tippy.max_staleness": ("5s", True),
    "tippy.write_region": ("", True),
}

FUNCTIONS = {
    "next_key()",
    "origin(key uuid, OUT region text, OUT node text)",
    "flush()",
    "compact()",
    "verify(rel regclass)",
    "advise(rel regclass)",
    "check()",
    "wait_for_replication(timeout interval DEFAULT '00:01:00'::interval)",
    "set_policy(name text, value text, rel regclass DEFAULT NULL::regclass)",
    "drain_node(node text)",
    "remove_node(node text)",
    "rebalance()",
    "take_over(region text)",
    "create_restore_point(name text)",
    "doc_match(doc jsonb, filter jsonb)",
    "doc_update(doc jsonb, update jsonb)",
    "create_view(name text, query text)",
    "drop_view(name text)",
    "wait_for_view(name text, timeout interval DEFAULT '00:01:00'::interval)",
}

VIEWS = {
    "nodes": "node, region, address, state, is_leader, rtt_ms",
    "shards": "shard, origin_region, origin_node, primary_node, secondaries[1], epoch, bytes",
    "replication": "source, target, lag_bytes, lag_time",
    "stats": "cache_hits, level_files, buffer_stalls, leveldb_stalls, remote_calls",
    "policies": "name, value, rel",
    "lost_writes": "relation, operation, contents",
    "views": "name, query, lag",
}


def test_settings(db):
    query = "SELECT name, current_setting(name), context = 'user' FROM pg_settings WHERE name = ANY (%s)"
    assert {name: tuple(rest) for name, *rest in db.sql(query, [list(SETTINGS)])} == SETTINGS
    refusal(db, "SET ROLE pg_signal_backend; SHOW tippy.peer_conninfo", "42501")


def test_functions(db):
    query = """SELECT format('%s(%s)', proname, pg_get_function_arguments(oid)) FROM pg_proc
               WHERE pronamespace = 'tippy'::regnamespace"""
    assert FUNCTIONS - set(db.column(query)) == set()


def test_views(db):
    for view, columns in VIEWS.items():
        db.sql(f"SELECT {columns} FROM tippy.{view}")


@pytest.mark.local_disk
def test_a_server_that_has_not_loaded_tippy_says_what_to_set(make_server):
    server = make_server({"shared_preload_libraries": None}, extension=False)
    assert "Add tippy to shared_preload_libraries" in refusal(server, "CREATE EXTENSION tippy", "55000")
