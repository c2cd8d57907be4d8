"""A node that joins gets the schema, or says why it cannot."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg

from ddl.helpers import EVERYTHING, assert_same, create_roles, everywhere, nodes_with
from harness import wait_until


def start_joining(node):
    """Create the extension without waiting for the node to open."""
    session = node.connect()
    session.pgconn.send_query(b"CREATE EXTENSION tippy")
    wait_until(lambda: node.value("SELECT count(*) FROM pg_extension WHERE extname = 'tippy'"), "the extension")
    session.cancel()
    session.close()


def single_server(cluster, name, script):
    """A node of the cluster that has first run a script as a single server.  It is stopped."""
    node = cluster.new_node("singapore", name, {"tippy.etcd": None}).start()
    create_roles(node)
    node.psql(f"CREATE EXTENSION tippy; {script}")
    node.stop()
    node.settings["tippy.etcd"] = cluster.etcd.url
    return node


def test_founder_brings_its_tables_and_later_nodes_get_them(make_cluster):
    cluster = make_cluster({}, wait=False)
    founder = single_server(cluster, "sg1", EVERYTHING + "INSERT INTO members VALUES ('ana');").start()
    founder.sql("ALTER TABLE members ADD since date DEFAULT now(); REVOKE USAGE ON SCHEMA public FROM PUBLIC")

    joiner = cluster.new_node("virginia", "va1").start()
    create_roles(joiner)
    joiner.sql("CREATE EXTENSION tippy")
    cluster.wait_ready()
    assert_same(cluster)

    joiner.sql("INSERT INTO members VALUES ('bo'); ALTER TYPE private.mood ADD VALUE 'new'")
    joiner.sql("ALTER TABLE members DROP sample")
    assert everywhere(cluster, "SELECT array_agg(name ORDER BY name) FROM members WHERE since IS NOT NULL") == ["ana", "bo"]
    assert_same(cluster)


def test_nodes_join_at_once_while_the_schema_changes(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"]})
    joiners = [cluster.new_node("virginia", name).start() for name in ["va1", "va2", "va3"]]
    stop = threading.Event()

    def change():
        count = 0
        while not stop.is_set():
            try:
                cluster["sg1"].sql(f"CREATE TABLE t{count} (a int) USING tippy; DROP TABLE IF EXISTS t{count - 3 & 0xFFFF}")
                count += 1
            except psycopg.errors.SerializationFailure:
                pass
        return count

    with ThreadPoolExecutor() as pool:
        changer = pool.submit(change)
        try:
            list(pool.map(lambda node: node.sql("CREATE EXTENSION tippy"), joiners))
            cluster.wait_up()
        finally:
            stop.set()
        count = changer.result()
    assert nodes_with(cluster, f"t{count - 1}") == ["sg1", "va1", "va2", "va3"]
    cluster["va2"].sql(f"ALTER TABLE t{count - 1} ADD b int")
    assert_same(cluster)


def test_joining_waits_for_what_the_schema_needs(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"]})
    cluster["sg1"].sql("CREATE EXTENSION citext; CREATE ROLE carol")
    cluster["sg1"].sql("CREATE TABLE t (c citext) USING tippy; ALTER TABLE t OWNER TO carol")
    joiner = cluster.new_node("virginia", "va1").start()
    joiner.sql("CREATE TABLE t ()")
    start_joining(joiner)

    for reason, cure in [
        ("extension citext does not exist", "CREATE EXTENSION citext"),
        ("relation public.t already exists", "DROP TABLE t"),
        ('role "carol" does not exist', "CREATE ROLE carol"),
    ]:
        joiner.wait_for_log(reason)
        assert cluster["sg1"].value("SELECT state FROM tippy.nodes WHERE node = 'va1'") == "joining"
        joiner.sql(cure)
    cluster.wait_ready()
    assert_same(cluster)


def test_tables_that_keep_a_server_out(make_cluster):
    cluster = make_cluster({}, wait=False)
    founder = single_server(cluster, "sg1", "CREATE TABLE counted (id serial) USING tippy;").start()
    founder.wait_for_log("Table public.counted cannot be shared")

    founder.restart({"tippy.etcd": None})
    founder.sql("DROP TABLE counted; CREATE TABLE t (a int) USING tippy")
    founder.restart({"tippy.etcd": cluster.etcd.url})
    cluster.wait_up()

    second = single_server(cluster, "sg2", "CREATE TABLE mine USING tippy AS SELECT 1;").start()
    second.wait_for_log("cannot join an existing cluster with tippy table public.mine")
    assert nodes_with(cluster, "t") == ["sg1"]
    second.restart({"tippy.etcd": None})
    assert second.column("TABLE mine") == [1]
