"""Includes between the folders of src/ run one way."""

import graphlib
import re
from collections import defaultdict

from harness import REPOSITORY


def test_no_folder_needs_one_that_needs_it():
    source = REPOSITORY / "src"
    needs = defaultdict(set)
    for path in source.glob("*/**/*"):
        if path.suffix in (".c", ".cpp", ".h"):
            folder = path.relative_to(source).parts[0]
            included = re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
            needs[folder] |= {name.split("/")[0] for name in included if (source / name).exists()} - {folder}

    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order[0] == "common"
    assert not {"doc", "view"} & set().union(*needs.values())
