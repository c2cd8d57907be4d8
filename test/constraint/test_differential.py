"""Random statements on random nodes agree with one server that has heap tables."""

import collections
import random
import uuid

import pytest

from constraint.statements import EVERYTHING, SCHEMA, STORED_TABLES, VIOLATIONS, Statements
from repl.helpers import assert_copies_match
from route.helpers import in_background, outcome


def agree(found, expected):
    """A statement that breaks two constraints may report either."""
    both_violations = all(isinstance(result, str) and result[:2] in ("21", "23") for result in (found, expected))
    return found == expected or both_violations


def new_keys(twins, rng):
    """Literals: one key of each node, and one that names none."""
    return [*map(twins.key, twins.sessions), f"'{uuid.UUID(int=rng.getrandbits(128), version=4)}'"]


def compare(twins, seed, transactions):
    """Returns how often each SQLSTATE, or success, came about."""
    rng = random.Random(seed)
    names = list(twins.sessions)
    statements = Statements(rng, [key for _ in range(5) for key in new_keys(twins, rng)])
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


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_concurrent_statements_break_no_constraint(twins):
    twins.define(*SCHEMA)
    keys = [key for number in range(5) for key in new_keys(twins, random.Random(number))]

    def run(name):
        statements = Statements(random.Random(name), keys)
        seen = collections.Counter()
        for number in range(300):
            for statement in statements.transaction():
                result = outcome(twins[name], statement)
                seen[result if isinstance(result, str) else "success"] += 1
                assert not isinstance(result, str) or result[:2] not in ("0A", "42", "XX"), f"{result}: {statement}"
            if number % 10 == 0:
                assert twins[name].sql(VIOLATIONS[number // 10 % len(VIOLATIONS)]) == []
        return seen

    seen = sum(
        (runner.result() for runner in [in_background(run, name) for name in twins.sessions]), collections.Counter()
    )
    assert seen["success"] > seen.total() / 2
    for query in VIOLATIONS:
        assert twins["sg1"].sql(query) == [], query
    assert_copies_match(twins.cluster, *(f"{twins.schema}.{table}" for table in STORED_TABLES))
