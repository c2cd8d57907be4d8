import pytest

from harness import Cluster
from repl.helpers import THREE_NODES, wait_streaming


@pytest.fixture(scope="module")
def shared_trio():
    settings = {"tippy.failure_timeout": "5min", "tippy.max_log_size": "64MB"}
    with Cluster(THREE_NODES, settings) as cluster:
        yield cluster


@pytest.fixture
def trio(shared_trio):
    """Three nodes that all follow each other, and that never take a silent one for dead."""
    for node in shared_trio:
        if not node.running:
            node.start()
    wait_streaming(shared_trio)
    return shared_trio
