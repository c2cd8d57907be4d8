"""Dependencies between the folders of src/ run one way."""

import graphlib
import re
import subprocess
from collections import Counter, defaultdict

import pytest

from harness import REPOSITORY

SOURCE = REPOSITORY / "src"
FILES = [path.relative_to(SOURCE) for path in SOURCE.glob("*/**/*") if path.suffix in (".c", ".cpp", ".h")]


def includes():
    for path in FILES:
        for name in re.findall(r'^#include "(.*)"', (SOURCE / path).read_text(), re.MULTILINE):
            if (SOURCE / name).exists():
                yield path, (SOURCE / name).relative_to(SOURCE)


def links():
    """A header may declare what another folder defines, which the includes do not show."""
    objects = [path.with_suffix(".o") for path in FILES if path.suffix != ".h"]
    built = {str(path): path for path in objects if (SOURCE / path).exists()}
    listing = subprocess.check_output(["nm", "--portability", "--print-file-name", *built], cwd=SOURCE, text=True)
    symbols = re.findall(r"^(.*): (\S+) ([BDRTU]) ", listing, re.MULTILINE)
    owners = {name: built[file] for file, name, kind in symbols if kind != "U"}
    return [(built[file], owners[name]) for file, name, kind in symbols if kind == "U" and name in owners]


@pytest.fixture(scope="module", params=[includes, links])
def uses(request):
    """Pairs of a file and one that it needs."""
    return list(request.param())


def needs_of_folders(uses, depth):
    needs = defaultdict(set)
    for pair in uses:
        user, used = ("/".join(path.parent.parts[:depth]) for path in pair)
        if user != used:
            needs[user].add(used)
    return needs


def test_no_folder_needs_one_that_needs_it(uses):
    needs = needs_of_folders(uses, depth=1)
    assert next(graphlib.TopologicalSorter(needs).static_order()) == "common"
    assert not {"doc", "view"} & set().union(*needs.values())


def test_nor_does_a_subfolder(uses):
    graphlib.TopologicalSorter(needs_of_folders(uses, depth=2)).prepare()


def test_the_layers_of_route_are_as_documented(uses):
    table = (REPOSITORY / "docs/development.md").read_text().split("| in `src/route` |")[1]
    layers = [f"route/{name}" for name in re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)]
    for folder, needs in needs_of_folders(uses, depth=2).items():
        if folder.startswith("route/"):
            assert {name for name in needs if name.startswith("route")} <= set(layers[: layers.index(folder)]), folder


def test_no_header_shuts_out_another():
    guards = Counter(
        re.findall(r"^#ifndef (TIPPY\w*_H)$", "".join((SOURCE / path).read_text() for path in FILES), re.M)
    )
    assert max(guards.values()) == 1, guards.most_common(1)
