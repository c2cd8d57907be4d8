"""Random statements on random nodes agree with one server that has heap tables."""

import collections
import random
import uuid

import pytest

from constraint.statements import EVERYTHING, SCHEMA, STORED_TABLES, Statements
from repl.helpers import assert_copies_match
from route.helpers import outcome


def agree(found, expected):
    """A statement that breaks two constraints may report either."""
    both_violations = all(isinstance(result, str) and result[:2] in ("21", "23") for result in (found, expected))
    return found == expected or both_violations


def compare(twins, seed, transactions):
    """Returns how often each SQLSTATE, or success, came about."""
    rng = random.Random(seed)
    names = list(twins.sessions)
    statements = Statements(
        rng, lambda: [*map(twins.key, names), f"'{uuid.UUID(int=rng.getrandbits(128), version=4)}'"]
    )
    seen = collections.Counter()
    twins.define(*SCHEMA)

    for number in range(transactions):
        name = rng.choice(names)
        history = f"seed {seed}, transaction {number}, on {name}:"
        for statement in statements.transaction():
            history += f"\n{statement};"
            expected = outcome(twins.heap, statement)
            found = outcome(twins[name], statement)
            assert agree(found, expected), f"{history}\n{found} instead of {expected}"
            seen[expected if isinstance(expected, str) else "success"] += 1
        assert outcome(twins[rng.choice(names)], EVERYTHING) == outcome(twins.heap, EVERYTHING), history

    rows = assert_copies_match(twins.cluster, *(f"{twins.schema}.{table}" for table in STORED_TABLES))
    assert rows == len(twins.heap.sql(EVERYTHING))
    return seen


def test_random_statements(twins):
    seen = compare(twins, 0, 300)
    assert seen["success"] > seen.total() / 2
    assert {"23503", "23505", "23P01"} <= set(seen)
    assert not [state for state in seen if state.startswith("42")]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", range(1, 9))
def test_many_random_statements(twins, seed):
    compare(twins, seed, 2000)
