import pytest

from harness import Cluster, Server

REGIONS = {"singapore": ["sg1", "sg2"], "virginia": ["va1"]}


@pytest.fixture(scope="module")
def site_cluster():
    with Cluster(REGIONS, {"default_table_access_method": "tippy"}) as cluster:
        yield cluster


@pytest.fixture
def site(site_cluster):
    """sg1, sg2 and va1, where tippy is the default access method.  The schema public is emptied afterwards."""
    yield site_cluster
    site_cluster["sg1"].sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


@pytest.fixture(scope="module")
def lone_server():
    with Server(name="lone") as server:
        yield server


@pytest.fixture
def single(lone_server):
    """An empty database with the extension, on a server that is in no cluster."""
    yield lone_server.create_database("single")
    lone_server.drop_database("single")
