import itertools

import pytest

import tippy.mongo
from harness import Cluster
from harness.mongo import Mongod, initiate
from python.helpers import Twins

numbers = itertools.count(1)


@pytest.fixture(scope="session")
def documents_db(shared_server):
    """A PostgreSQL database for all these tests, in which each has a schema."""
    shared_server.wait_ready()
    return shared_server.create_database("documents")


@pytest.fixture
def connect(server, documents_db, cleanup):
    """Make a client; by default, of the shared server."""

    def make(database=documents_db, **options):
        return cleanup.enter_context(tippy.mongo.MongoClient(database.conninfo, **options))

    return make


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def name():
    """A name for a MongoDB database that no other test uses."""
    return f"mongo_{next(numbers)}"


@pytest.fixture
def things(client, name):
    return client[name].things


@pytest.fixture(scope="module")
def oracle():
    """A replica set, since a lone MongoDB has no transactions."""
    with Mongod("--replSet=oracle", "--setParameter=maxTransactionLockRequestTimeoutMillis=60000") as mongod:
        initiate("oracle", [mongod])
        with mongod.client(w=1) as real:
            yield real


@pytest.fixture(scope="module")
def regions():
    """The distance is enough for every race between the regions to overlap."""
    with Cluster({"singapore": ["sg1", "sg2"], "virginia": ["va1"]}, round_trip_ms=10) as cluster:
        yield cluster


@pytest.fixture(params=["one server", pytest.param("two regions", marks=pytest.mark.slow)])
def twins(request, oracle, connect, name):
    clients = [connect()] if request.param == "one server" else map(connect, request.getfixturevalue("regions"))
    return Twins(oracle[name].things, [client[name].things for client in clients])
