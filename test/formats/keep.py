"""Keep servers that this version wrote, for later ones to open: "make keep-formats".

The archive has a single server and a cluster of two, each stopped as by a crash, and a snapshot of etcd.  Every tippy
table has a heap twin in schema "expected".
"""

import re
import subprocess
from pathlib import Path

from harness import REPOSITORY, Cluster, Server, workspace

HERE = Path(__file__).parent
NODES = {"east": ["a"], "west": ["b"]}
SETTINGS = {"tippy.shard_size": "64kB", "wal_init_zero": False}

TWINS = """
    DROP SCHEMA IF EXISTS expected CASCADE;
    CREATE SCHEMA expected;
    SELECT format('CREATE TABLE expected.%I USING heap AS TABLE %s', relname, oid::regclass)
    FROM pg_class WHERE relkind = 'r' AND relam = (SELECT oid FROM pg_am WHERE amname = 'tippy') \\gexec
"""


def archive_of(version):
    return HERE / f"{version}.tar.xz"


def fill(servers):
    """Leave some of the rows in LevelDB's tables, some in its log, and some only in the WAL."""
    servers[0].psql((HERE / "schema.sql").read_text())
    for step in ("SELECT tippy.compact(); CHECKPOINT", "CHECKPOINT", "SELECT"):
        for server in servers:
            server.psql((HERE / "rows.sql").read_text())
            server.psql(step)
    for server in servers:
        server.psql(TWINS)


def main():
    version = re.search("default_version = '(.*)'", (REPOSITORY / "tippy.control").read_text())[1]
    stage = workspace().new_directory("kept")
    with Server(SETTINGS, name="single") as single, Cluster(NODES, SETTINGS) as cluster:
        single.sql("CREATE EXTENSION tippy")
        fill([single])
        fill(list(cluster))
        servers = [single, *cluster]
        for server in servers:
            server.freeze()
        cluster.etcd.ctl("snapshot", "save", str(stage / "etcd"))
        for server in servers:
            server.kill()
            subprocess.run(["cp", "--archive", server.directory, stage / server.name], check=True)

    pack = ["tar", "--create", "--sparse", "--sort=name", "--exclude=postmaster.*", "--exclude=postgresql.conf"]
    subprocess.run([*pack, "--use-compress-program=xz -9", "--file", archive_of(version), "-C", stage, "."], check=True)


if __name__ == "__main__":
    main()
