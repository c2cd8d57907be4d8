"""A long history of migrations, over tables with rows, ends on every node as on one server with heap tables."""

import itertools
from pathlib import Path

import pytest

from ddl.helpers import definitions

STEPS = Path(__file__).with_name("migrations.sql").read_text().split("\n\n")
ROWS = ["SELECT email, role, st, z FROM people", "SELECT user_id, body, tsv FROM a2.posts", "TABLE v", "TABLE m"]


@pytest.mark.slow
def test_nodes_end_as_a_single_server_does(nodes, oracle):
    for step, node in zip(STEPS, itertools.cycle(nodes)):
        oracle.sql(step)
        node.sql(step, options="-c default_table_access_method=tippy")
    for node in nodes:
        assert definitions(node, "--no-table-access-method") == definitions(oracle, "--no-table-access-method")
        for query in ROWS:
            assert sorted(node.sql(query)) == sorted(oracle.sql(query))
