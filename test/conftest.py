"""Fixtures for all tests, the collection of SQL scripts and specs, and the checks that follow every test."""

import contextlib
import itertools
import os
import re
import signal
from pathlib import Path

import pytest

from harness import REPOSITORY, TWO_REGIONS, Cluster, Etcd, MemoryNode, Server, ServerOnMemoryNode, workspace
from harness.scripts import run_pgtap, run_spec

TIMEOUT = 300
SLOW_TIMEOUT = 3600
LOG_LINES_SHOWN = 30
MOST_PROCESSES = 8

# "make test-memnode" gives every single server a memory node.
SERVER_TYPE = ServerOnMemoryNode if os.environ.get("MEMORY_NODE") else Server

database_numbers = itertools.count(1)
log_positions = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def shared_server():
    with SERVER_TYPE({"wal_level": "logical"}, name="shared") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A single server that all tests share.  To restart one or change its settings, use make_server."""
    if not shared_server.running:
        shared_server.start()
    shared_server.wait_ready()
    return shared_server


@pytest.fixture
def db(server):
    """A new database with the extension, on the shared server."""
    database = server.create_database(f"test_{next(database_numbers)}")
    yield database
    server.wait_ready()
    server.drop_database(database.dbname)


@pytest.fixture(scope="session")
def cluster():
    """sg1 and sg2 in singapore, va1 and va2 in virginia, shared by all tests.  Leave it as you found it."""
    with Cluster() as shared:
        yield shared


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server_type():
    return SERVER_TYPE


@pytest.fixture
def make_server(cleanup, server_type):
    """Make a server for this test alone: started, with the extension in its database "postgres"."""

    def make(settings=None, start=True, extension=True, **options):
        server = server_type(settings, **options)
        cleanup.callback(server.close)
        if start:
            server.start()
            if extension and "data" not in options:
                server.sql("CREATE EXTENSION tippy")
        return server

    return make


@pytest.fixture
def make_cluster(cleanup):
    """Make a cluster for this test alone.  The further options are those of Cluster.start()."""

    def make(regions=TWO_REGIONS, settings=None, round_trip_ms=None, **options):
        cluster = Cluster(regions, settings, round_trip_ms)
        cleanup.callback(cluster.close)
        return cluster.start(**options)

    return make


@pytest.fixture
def etcd():
    with Etcd() as private:
        yield private


class Script(pytest.Module):
    """A pgTAP script or an isolation spec: one test, in a new database."""

    def _getobj(self):
        return self

    def collect(self):
        run = run_pgtap if self.path.suffix == ".sql" else run_spec
        yield pytest.Function.from_parent(self, name=self.path.stem, callobj=lambda db: run(db, self.path))


def pytest_collect_file(file_path, parent):
    if (file_path.parent.name, file_path.suffix) in (("sql", ".sql"), ("specs", ".spec")):
        return Script.from_parent(parent, path=file_path)
    return None


def pytest_xdist_auto_num_workers(config):
    """Spread the files over one process more than there are cores, since tests also wait.  A narrow run gets none."""
    paths = {Path(argument.partition("::")[0]) for argument in config.args}
    if config.option.keyword or config.option.capture == "no" or (len(paths) == 1 and paths.pop().is_file()):
        return 0

    # Under -v, xdist queries each worker, which may then run its tests on a thread that the alarm cannot reach.
    if config.option.verbose > 0:
        return 0
    return min(len(os.sched_getaffinity(0)) + 1, MOST_PROCESSES)


def pytest_sessionstart():
    try:
        workspace().share()
    except Exception as error:
        pytest.exit(f"could not build and install tippy: {error}", returncode=2)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("timeout")
    seconds = marker.args[0] if marker else SLOW_TIMEOUT if item.get_closest_marker("slow") else TIMEOUT
    item.stash[log_positions] = {daemon: daemon.log_position() for daemon in workspace().daemons}
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"the test took more than {seconds} s"))

    # The alarm repeats, since cleaning up after a hang may hang too.
    signal.setitimer(signal.ITIMER_REAL, seconds, 30)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Fail a test during which a server crashed; show and keep the logs of a test that failed."""
    report = (yield).get_result()
    crashes = [f"{daemon.name}: {line}" for daemon in workspace().daemons for line in daemon.take_crashes()]
    if crashes and report.failed:
        report.sections.append(("a server crashed", "\n".join(crashes)))
    elif crashes:
        report.outcome = "failed"
        report.longrepr = "\n".join(["a server crashed:", *crashes])
    if not report.failed:
        return

    kept = REPOSITORY / "build/logs" / re.sub(r"[^\w.]+", "-", item.nodeid)[:200]
    kept.mkdir(parents=True, exist_ok=True)
    for daemon in workspace().daemons:
        if log := daemon.log(item.stash[log_positions].get(daemon, 0)):
            path = kept / f"{daemon.name}.log"
            path.write_text(log)
            if isinstance(daemon, Server | MemoryNode):
                report.sections.append((str(path), "\n".join(log.splitlines()[-LOG_LINES_SHOWN:])))
