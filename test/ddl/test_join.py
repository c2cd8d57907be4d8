"""A node that joins gets the schema, or says why it cannot."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg

from ddl.helpers import EVERYTHING, assert_copies_match, assert_same, create_roles, everywhere, nodes_with
from failover.helpers import FAILOVER, retry, settle, wait_failed_over
from harness import wait_until
from harness.workspace import free_port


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
    founder = single_server(
        cluster, "sg1", EVERYTHING + "CREATE TABLE people USING tippy AS SELECT 1 AS gone, 'ana' AS name;"
    ).start()
    founder.sql("ALTER TABLE people DROP gone, ADD since date DEFAULT now(); REVOKE USAGE ON SCHEMA public FROM PUBLIC")

    joiner = cluster.new_node("virginia", "va1").start()
    create_roles(joiner)
    joiner.sql("CREATE EXTENSION tippy")
    cluster.wait_ready()
    assert_same(cluster)

    joiner.sql("INSERT INTO people VALUES ('bo'); ALTER TYPE private.mood ADD VALUE 'new'")
    joiner.sql("UPDATE people SET name = upper(name); ALTER TABLE people ADD n int")
    assert everywhere(cluster, "SELECT array_agg(name ORDER BY name) FROM people WHERE since IS NOT NULL") == [
        "ANA",
        "BO",
    ]
    assert len(assert_copies_match(cluster, "people")) == 2
    assert founder.sql("SELECT * FROM tippy.verify('people')") == []
    assert_same(cluster)


def test_nodes_join_at_once_while_the_schema_changes(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"]})
    joiners = [cluster.new_node("virginia", name).start() for name in ["va1", "va2", "va3"]]
    stop = threading.Event()

    def change():
        count = 0
        while not stop.is_set():
            try:
                cluster["sg1"].sql(
                    f"CREATE TABLE t{count} (a int) USING tippy; DROP TABLE IF EXISTS t{count - 3 & 0xFFFF}"
                )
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
    assert "Run CREATE EXTENSION citext" in joiner.psql("CREATE EXTENSION tippy")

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


def test_joining_starts_over_after_a_crash(make_cluster):
    cluster = make_cluster({"singapore": ["sg1"]})
    cluster["sg1"].sql("CREATE TYPE e AS ENUM ('a'); CREATE TABLE old (e e) USING tippy")

    # At an address where nobody listens, it gets as far as the copy and is not admitted.
    joiner = cluster.new_node("virginia", "va1")
    address = joiner.settings["tippy.advertise"]
    joiner.settings["tippy.advertise"] = f"{joiner.host}:{free_port()}"
    joiner.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(joiner.sql, "CREATE EXTENSION tippy")
        wait_until(lambda: "va1" in nodes_with(cluster, "old"), "the first copy")
        joiner.kill()

    cluster["sg1"].sql("DROP TABLE old; ALTER TYPE e ADD VALUE 'b'; CREATE TABLE new (e e) USING tippy")
    joiner.restart({"tippy.advertise": address})
    cluster.wait_ready()
    assert nodes_with(cluster, "old") == []
    joiner.sql("ALTER TABLE new ADD n int")
    assert_same(cluster)


def test_a_node_that_missed_a_change_copies_the_schema_anew(make_cluster):
    cluster = make_cluster({"singapore": ["sg1", "sg2", "sg3"]}, FAILOVER | {"default_table_access_method": "tippy"})
    sg1, sg2, _ = settle(cluster)
    sg1.sql("""
        CREATE TYPE kept AS ENUM ('a'); CREATE TYPE changed AS ENUM ('a'); CREATE SCHEMA gone;
        CREATE TABLE t (id serial PRIMARY KEY, up int REFERENCES t, k kept, c changed) PARTITION BY HASH (id);
        CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        INSERT INTO t DEFAULT VALUES;
        CREATE MATERIALIZED VIEW m AS SELECT count(*) FROM t;
        CREATE TABLE own USING heap AS SELECT 'a'::kept AS k;
        CREATE VIEW mixed AS SELECT id FROM t, own;
        SET default_table_access_method = heap;
        CREATE FUNCTION everyone() RETURNS SETOF t LANGUAGE sql AS 'TABLE t';
        CREATE PUBLICATION feed FOR TABLE t0 (id, up) WHERE (id > 0)
    """)
    sg1.kill()
    wait_failed_over(cluster, "sg1")
    retry(sg2, "ALTER TYPE changed ADD VALUE 'b'; DROP SCHEMA gone; INSERT INTO t (up) VALUES (1)")
    retry(sg2, "REFRESH MATERIALIZED VIEW m")

    settle(cluster)
    sg1.wait_for_log("dropping view public.mixed")
    assert retry(sg1, "INSERT INTO t (c) VALUES ('b') RETURNING (TABLE m), (SELECT count(*) FROM t)") == [(2, 2)]
    assert sg1.column("TABLE own") == ["a"]
    sg1.wait_for_log("dropping function public.everyone")
    assert sg1.sql("SELECT attnames, rowfilter FROM pg_publication_tables") == [(["id", "up"], "(id > 0)")]
    assert_same(cluster, "--exclude-table=own", "--no-publications")


def test_tables_that_keep_a_server_out(make_cluster):
    cluster = make_cluster({}, wait=False)
    founder = single_server(cluster, "sg1", "CREATE TABLE counted (id regclass) USING tippy;").start()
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
