import itertools

import pytest

from failover.helpers import COLUMNS, FAILOVER, retry, settle
from harness import Cluster

table_numbers = itertools.count()


@pytest.fixture(scope="module")
def shared_quad():
    with Cluster(settings=FAILOVER) as cluster:
        yield cluster


@pytest.fixture
def quad(shared_quad):
    """Two regions of two nodes, each serving its own shards, and ready to fail over."""
    return settle(shared_quad)


@pytest.fixture
def table(quad):
    name = f"t{next(table_numbers)}"
    retry(quad["sg1"], f"CREATE TABLE {name} {COLUMNS}")
    return name
