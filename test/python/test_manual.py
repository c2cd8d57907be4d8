"""The examples of docs/documents.md run, and print what their comments say."""

import contextlib
import io
import re
import shlex

import pytest

from harness import REPOSITORY
from tippy.mongo import importer

PAGE = (REPOSITORY / "docs/documents.md").read_text()
SERVER = "host=localhost dbname=app"


def run_page(database, directory):
    """In Python and SQL, a comment that starts a line is a line of output.  A JSON block is the file to import."""
    names = {}
    ran = set()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.replace(SERVER, database.conninfo), re.M | re.S):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if language == "python":
                exec(code, names)
            elif language == "sql":
                print(database.psql(code, "--no-align", "--tuples-only"), end="")
            elif language == "json":
                (directory / "cities.json").write_text(code)
            elif code.startswith("tippy-import"):
                with contextlib.chdir(directory):
                    assert importer.main(shlex.split(code, comments=True)[1:]) == 0
            else:
                assert code.startswith("pip install")
        assert output.getvalue().splitlines() == re.findall(r"^(?:#|--) (.*)", code, re.M), code
        ran.add(language)
    names["client"].close()
    assert ran == {"python", "sql", "json", "sh"}


def test_on_one_server(db, tmp_path):
    run_page(db, tmp_path)


@pytest.fixture
def tidied(cluster):
    yield cluster
    cluster["sg1"].sql("DROP SCHEMA IF EXISTS db CASCADE")


def test_on_a_cluster(tidied, connect, tmp_path):
    run_page(tidied["sg1"], tmp_path)
    near, far = (connect(tidied[node]).db for node in ("sg1", "va2"))
    assert far.list_collection_names() == near.list_collection_names() != []
    for collection in near.list_collection_names():
        assert list(far[collection].find()) == list(near[collection].find())
        assert far[collection].index_information() == near[collection].index_information()
