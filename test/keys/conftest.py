import pytest


@pytest.fixture
def nodes(cluster):
    """The shared cluster, with schema k, which is first on the search path and is dropped afterwards."""
    for node in cluster:
        node.sql("CREATE SCHEMA IF NOT EXISTS k; ALTER ROLE postgres SET search_path = k, public")
    yield cluster
    for node in cluster:
        node.sql("DROP SCHEMA IF EXISTS k CASCADE; ALTER ROLE postgres RESET search_path")
