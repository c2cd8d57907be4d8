import pytest

from harness import MemoryNode, Server

pytest.register_assert_rewrite("memnode.reading")


@pytest.fixture
def server_type():
    """These tests pair servers and nodes by themselves."""
    return Server


@pytest.fixture
def make_node(cleanup):
    def make(*arguments, start=True, **options):
        node = MemoryNode(*arguments, **options)
        cleanup.callback(node.close)
        return node.start() if start else node

    return make


@pytest.fixture
def node(make_node):
    return make_node()
