"""pg_upgrade, to the same major version and from an older one."""

import shutil

import pytest

from harness import REPOSITORY, ServerError, workspace
from harness.installation import QUICK_BUILD, Installation
from store.load import Load, check_copy

pytestmark = pytest.mark.local_disk

FILL = """
    CREATE TABLE posts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy;
    INSERT INTO posts (body) SELECT repeat(md5(n::text), n * n) FROM generate_series(1, 100) n;
    ALTER TABLE posts ADD votes int DEFAULT 7
"""
POSTS = "SELECT id, md5(body), votes FROM posts ORDER BY id"


@pytest.fixture
def older():
    """The system's PostgreSQL, if the tests run on a newer one.  Its tippy is built from a copy of the source."""
    if not shutil.which("pg_config"):
        pytest.skip("the system has no PostgreSQL")
    installation = Installation("pg_config", workspace().directory / "older")
    if installation.major_version >= workspace().major_version:
        pytest.skip("the tests do not run on a newer PostgreSQL than the system's")
    source = workspace().directory / "source"
    for folder in "src", "sql":
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=shutil.ignore_patterns("*.[od]"))
    (source / "test").mkdir()
    for file in "Makefile", "tippy.control", "test/targets.mk":
        shutil.copy(REPOSITORY / file, source / file)
    installation.install(source, *QUICK_BUILD)
    return installation


def new_server(make_server, installation):
    """A server that has never run, with a system identifier of its own.  Versions differ in their default checksums."""
    server = make_server({"autovacuum": False}, data=workspace().initdb(installation, "--data-checksums"), start=False)
    server.bindir = installation.bindir
    return server


def copy_store(old, new):
    shutil.copytree(old.directory / "tippy", new.directory / "tippy")
    workspace().give(new.directory)
    with pytest.raises(ServerError, match='"tippy" was made by another database cluster'):
        new.start()


def pg_upgrade(old, new):
    """Returns whether it succeeded, and what it printed and logged."""
    (new.directory / "postgresql.conf").write_text("shared_preload_libraries = tippy\nfsync = off\n")
    command = ["pg_upgrade", "--link", "--no-sync", "--username=postgres", f"--old-bindir={old.bindir}"]
    command += [f"--old-datadir={old.directory}", f"--old-port={old.port}"]
    command += [f"--new-datadir={new.directory}", f"--new-port={new.port}"]
    result = workspace().run(*command, check=False, env=workspace().sanitizer_environment)
    logs = "".join(file.read_text() for file in new.directory.glob("pg_upgrade_output.d/*/log/*dump*.log"))
    return result.returncode == 0, result.stdout + logs


@pytest.mark.parametrize("version", ["same", pytest.param("older", marks=pytest.mark.timeout(900))])
def test_an_upgrade_with_a_copy_of_the_store_keeps_every_row(make_server, request, version):
    old = new_server(make_server, request.getfixturevalue("older") if version == "older" else workspace())
    new = new_server(make_server, workspace())
    old.start().sql("CREATE EXTENSION tippy;" + FILL)
    posts = old.sql(POSTS)
    load = Load(old)
    with load.running():
        load.advance(50)

    # Some releases keep an option of their own on every column, heap's too, which others dump but cannot restore.
    if version == "older":
        old.sql("UPDATE pg_attribute SET attoptions = NULL WHERE attoptions IS NOT NULL")
    old.stop()
    copy_store(old, new)

    succeeded, output = pg_upgrade(old, new)
    assert succeeded, output
    assert new.start().sql(POSTS) == posts
    assert new.value("INSERT INTO posts DEFAULT VALUES RETURNING id") > posts[-1][0]
    check_copy(new, load.acknowledged)


@pytest.mark.parametrize("copy", ["none", "stale"])
def test_an_upgrade_without_a_current_copy_fails_and_loses_nothing(make_server, copy):
    old, new = new_server(make_server, workspace()), new_server(make_server, workspace())
    old.start().sql("CREATE EXTENSION tippy;" + FILL)
    if copy == "stale":
        old.stop()
        copy_store(old, new)
        old.start()
    old.sql("UPDATE posts SET votes = 8")
    posts = old.sql(POSTS)
    old.stop()

    succeeded, output = pg_upgrade(old, new)
    assert not succeeded
    assert "lacks a current copy of the rows of tippy tables" in output
    assert old.start().sql(POSTS) == posts
