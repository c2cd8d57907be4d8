"""tippy as users get it: from its Debian package, and from a clone.  Neither is optimized, to save time."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import REPOSITORY, Cluster, MemoryNode, Server, workspace
from harness.installation import QUICK_BUILD, Installation

pytestmark = pytest.mark.timeout(3600)

META = json.loads((REPOSITORY / "META.json").read_text())


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def without_tippy(name):
    installation = Installation("pg_config", workspace().directory / name)
    installation.copy()
    return installation


def assert_it_works(installation, cleanup):
    """A row that is written in one region stays there, is copied to the other, and outlives a restart."""
    cluster = Cluster({"singapore": ["sg1"], "virginia": ["va1"]})
    cleanup.callback(cluster.close)
    for node in cluster:
        node.bindir = installation.bindir
    sg1, va1 = cluster.start()
    assert str(installation.pkglibdir / "tippy.so") in Path(f"/proc/{sg1.pid}/maps").read_text()

    sg1.sql("CREATE TABLE posts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy")
    for node in cluster:
        node.sql("INSERT INTO posts (body) VALUES (%s)", [f"from {node.name}"])
    sg1.restart()
    cluster.wait_ready()
    cluster.wait_for_replication()
    for node in cluster:
        posts = node.sql("SELECT (tippy.origin(id)).region, body FROM posts ORDER BY 1")
        assert posts == [("singapore", "from sg1"), ("virginia", "from va1")]
        assert node.sql("SELECT * FROM tippy.held_counts('posts') ORDER BY 1") == [("sg1", 1), ("va1", 1)]
    assert_a_memory_node_works(installation, cleanup)


def assert_a_memory_node_works(installation, cleanup):
    node = MemoryNode("--tcp")
    server = Server({"tippy.memory_node": node.address})
    for daemon in (node, server):
        cleanup.callback(daemon.close)
        daemon.bindir = installation.bindir
        daemon.start()
    server.sql("CREATE EXTENSION tippy; CREATE TABLE t USING tippy AS SELECT n FROM generate_series(1, 1000) n")
    server.restart()
    assert server.value("SELECT sum(n) FROM t") == 500500
    assert server.value("SELECT reads + requests FROM tippy.memory_node_stats()") > 0

    version = server.value("SELECT extversion FROM pg_extension WHERE extname = 'tippy'")
    assert run(installation.bindir / "tippy-memnode", "--version") == f"tippy-memnode {version}\n"


def rdma_libraries(installation):
    """Those that the library or the daemon needs."""
    headers = run("objdump", "-p", installation.pkglibdir / "tippy.so", installation.bindir / "tippy-memnode")
    return set(re.findall(r"NEEDED +lib(ibverbs|rdmacm)\.", headers))


def test_the_package(cleanup, tmp_path):
    installation = without_tippy("package")
    name = f"postgresql-{installation.major_version}-tippy"
    run("make", "deb", f"DEB_DIRECTORY={tmp_path}", "DEB_BUILD_OPTIONS=noopt noautodbgsym", cwd=REPOSITORY)
    [package] = tmp_path.glob(f"{name}_{META['version']}_*.deb")

    # dpkg checks the dependencies against a copy of its records, and leaves the system's alone.
    records = tmp_path / "dpkg"
    shutil.copytree("/var/lib/dpkg", records, ignore=shutil.ignore_patterns("[Ll]ock*", "*.md5sums", "*.symbols"))
    places = [f"--admindir={records}", f"--instdir={installation.root}", f"--log={tmp_path / 'log'}"]
    dpkg = ["dpkg", *places, "--no-triggers", "--force-not-root,bad-path"]
    run(*dpkg, "--install", package)
    assert rdma_libraries(installation) == {"ibverbs", "rdmacm"}
    assert_it_works(installation, cleanup)

    run(*dpkg, "--purge", name)
    assert list(installation.root.rglob("*tippy*")) == []


def test_a_clone_on_a_machine_without_rdma_libraries(cleanup, tmp_path, tmp_path_factory, monkeypatch):
    installation = without_tippy("clone")
    hiding = tmp_path_factory.mktemp("include")
    for header in (hiding / "infiniband/verbs.h", hiding / "rdma/rdma_cma.h"):
        header.parent.mkdir()
        header.write_text("#error not installed\n")
    monkeypatch.setenv("CPATH", str(hiding))
    run("git", "clone", "--quiet", "--depth=1", REPOSITORY.as_uri(), tmp_path)

    run("make", f"-j{os.cpu_count()}", *QUICK_BUILD, cwd=tmp_path)
    run("make", "install", *QUICK_BUILD, f"DESTDIR={installation.root}", cwd=tmp_path)
    assert run("git", "status", "--short", cwd=tmp_path) == ""
    shutil.rmtree(tmp_path)
    assert rdma_libraries(installation) == set()
    assert_it_works(installation, cleanup)


def test_the_metadata_names_this_version():
    provided = META["provides"]["tippy"]
    control = (REPOSITORY / provided["file"]).read_text()
    [version] = re.findall(r"^default_version = '(.*)'$", control, re.MULTILINE)
    assert re.fullmatch(rf"{re.escape(version)}\.\d+", META["version"])
    assert provided["version"] == META["version"]
