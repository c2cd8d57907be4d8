import pytest

from constraint.helpers import Twins


@pytest.fixture
def twins(cluster, db):
    """An empty schema in the shared cluster, and its twin of heap tables on one server."""
    with Twins(cluster, db) as both:
        yield both
