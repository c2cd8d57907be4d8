import pytest

from store.helpers import Faults
from store.load import BUSY


@pytest.fixture
def faults(make_server):
    server = make_server(BUSY, start=False)
    faults = Faults(server)
    server.start().sql("CREATE EXTENSION tippy")
    return faults
