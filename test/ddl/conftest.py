import pytest

from ddl.helpers import create_roles
from harness import Cluster, Server

SCHEMAS = (
    "SELECT oid::regnamespace::text FROM pg_namespace WHERE nspname !~ '^(pg_|tippy$|information_schema$|public$)'"
)
OWN_TABLES = """
    SELECT format('TABLE IF EXISTS %s', c.oid::regclass) FROM pg_class c LEFT JOIN pg_am a ON a.oid = relam
    WHERE relkind IN ('r', 'p') AND amname IS DISTINCT FROM 'tippy' AND relpersistence <> 't'
      AND relnamespace::regnamespace::text NOT IN ('tippy', 'pg_catalog', 'information_schema')
"""


@pytest.fixture(scope="module")
def three_nodes():
    with Cluster({"singapore": ["sg1", "sg2"], "virginia": ["va1"]}) as cluster:
        for node in cluster:
            create_roles(node)
        yield cluster


@pytest.fixture
def nodes(three_nodes):
    """sg1, which keeps the schema lock, sg2 and va1, with the roles of helpers.py.  All else is dropped afterwards."""
    yield three_nodes
    for node in three_nodes:
        with node.connect() as session:
            for table in session.column(OWN_TABLES):
                session.sql(f"DROP {table} CASCADE")
    for node in three_nodes:
        with node.connect() as session:
            for schema in [*session.column(SCHEMAS), "public"]:
                session.sql(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
    for node in three_nodes:
        node.sql("CREATE SCHEMA public AUTHORIZATION pg_database_owner; GRANT USAGE ON SCHEMA public TO PUBLIC")
        node.sql("COMMENT ON SCHEMA public IS 'standard public schema'")


@pytest.fixture(scope="module")
def single():
    with Server(name="single") as server:
        create_roles(server)
        yield server


@pytest.fixture
def oracle(single):
    yield single.create_database("oracle")
    single.drop_database("oracle")
