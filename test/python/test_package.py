"""The package installs with pip, and then works without the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pymongo
import pytest

from harness import REPOSITORY

PROGRAM = """
import importlib.resources, sys
import tippy.mongo as pymongo
from tippy.mongo.errors import DuplicateKeyError

assert pymongo.__file__.startswith(sys.prefix)
assert importlib.resources.files("tippy").joinpath("py.typed").is_file()
print(pymongo.MongoClient()[sys.argv[1]].things.find_one_and_update({}, {"$inc": {"n": 1}}, return_document=True))
"""


@pytest.fixture
def checkout(tmp_path):
    """A repository with the package as it is now, since pip builds inside the source."""
    checkout = tmp_path / "checkout"
    ignored = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(REPOSITORY / "src/python", checkout / "src/python", symlinks=True, ignore=ignored)
    shutil.copy(REPOSITORY / "LICENSE", checkout)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm package"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True)
    return checkout


@pytest.mark.parametrize("source", ["wheel", "git", pytest.param("git and the index", marks=pytest.mark.slow)])
def test_pip_installs_the_package(source, checkout, tmp_path, documents_db, name):
    """Only the slow form fetches anything: the newest dependencies.  The others take those that the tests use."""

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    offline = "index" not in source
    environment = os.environ | documents_db.client_environment()
    environment["PYTHONPATH"] = str(Path(pymongo.__file__).parents[1]) if offline else ""
    run(sys.executable, "-m", "venv", *(["--system-site-packages", "--without-pip"] if offline else []), "venv")
    python = tmp_path / "venv/bin/python"
    options = ["--quiet", *(["--no-index", "--no-build-isolation"] if offline else [])]
    requirement = f"git+file://{checkout}#subdirectory=src/python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", *options, "--no-deps", checkout / "src/python")
        [requirement] = tmp_path.glob("tippy-*-py3-none-any.whl")
    run(python, "-m", "pip", "install", *options, requirement)
    shutil.rmtree(checkout)

    (tmp_path / "things.json").write_text('{"_id": 1, "n": 1}')
    run(tmp_path / "venv/bin/tippy-import", "--db", name, "things.json")
    assert run(python, "-c", PROGRAM, name) == b"{'_id': 1, 'n': 2}\n"
