"""The manual's example gives the results that it shows."""

import re

from harness import REPOSITORY

BLOCKS = re.findall(r"```sql\n(.*?)```", (REPOSITORY / "docs/microblog.md").read_text(), re.DOTALL)


def run_example(database):
    compared = 0
    for block in BLOCKS:
        shown = re.findall(r"^--  (.*)", block, re.MULTILINE)
        printed = database.psql(block, "--tuples-only", "--no-align")
        assert [line for line in printed.splitlines() if line] == shown
        compared += len(shown)
    assert compared > 0


def test_on_a_single_server(db):
    run_example(db)


def test_in_a_cluster(make_cluster):
    run_example(make_cluster({"singapore": ["sg1"], "virginia": ["va1"]})["va1"])
