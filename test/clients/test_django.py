"""A Django project does on a cluster, moving from node to node, what it does on one server with heap tables."""

import shutil
import sys
from pathlib import Path

from ddl.helpers import definitions
from harness import workspace


def run_project(databases):
    directory = workspace().new_directory("django") / "project"
    shutil.copytree(Path(__file__).parent / "project", directory)
    workspace().give(directory)
    ports = [str(database.port) for database in databases]
    return databases[0].run(sys.executable, "-B", "story.py", *ports, cwd=directory).stdout.splitlines()


def test_migrations_and_orm(site, single):
    expected = run_project([single])
    assert expected[-1] == "the end"
    assert run_project(list(site)) == expected

    schema = definitions(single, "--no-table-access-method", "--table=public.*")
    for node in site:
        assert definitions(node, "--no-table-access-method", "--table=public.*") == schema
        assert node.column(
            "SELECT DISTINCT amname FROM pg_class JOIN pg_am a ON a.oid = relam "
            "WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
        ) == ["tippy"]
