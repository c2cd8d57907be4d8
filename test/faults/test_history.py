"""The checks find each kind of wrong history, and pass a right one."""

import pytest

from faults.history import Operation, Outcome, check_bank, check_registers, check_set

DONE, FAILED, UNKNOWN = Outcome.DONE, Outcome.FAILED, Outcome.UNKNOWN


def in_turn(*steps, target="r"):
    return [
        Operation(kind, "node", target, value, 2 * n + 1, 2 * n + 2, outcome, result)
        for n, (kind, value, outcome, result) in enumerate(steps)
    ]


def test_registers():
    histories = {
        "right": [("swap", 1, DONE, 0), ("swap", 2, UNKNOWN, None), ("read", 3, DONE, 1), ("read", 4, DONE, 2)],
        "stale": [("swap", 5, DONE, 0), ("read", 6, DONE, 0)],
        "forked": [("swap", 7, DONE, 0), ("swap", 8, DONE, 0)],
        "undone": [("swap", 9, UNKNOWN, None), ("read", 10, DONE, 9), ("read", 11, DONE, 0)],
        "denied": [("swap", 12, FAILED, None), ("read", 13, DONE, 12)],
    }
    history = [operation for name, steps in histories.items() for operation in in_turn(*steps, target=name)]
    assert {problem.split()[1] for problem in check_registers(history)} == set(histories) - {"right"}


@pytest.mark.parametrize(
    ("final", "problem"),
    [
        ([1, 3], None),
        ([3], "lost"),
        ([1, 2, 3], "had failed"),
        ([1], "undone"),
        ([1, 1, 3], "twice"),
        ([1, 3, 9], "nobody"),
    ],
)
def test_set(final, problem):
    history = in_turn(
        ("add", 1, DONE, None), ("add", 2, FAILED, None), ("add", 3, UNKNOWN, None), ("list", 4, DONE, [3])
    )
    assert [problem in found for found in check_set(history, final)] == ([True] if problem else [])


@pytest.mark.parametrize(
    ("seen", "balances", "problem"),
    [([-5, 5], (-5, 5), None), ([-5, 0], (-5, 5), "not constant"), ([0, 0], (0, 0), "by the receipts")],
)
def test_bank(seen, balances, problem):
    history = in_turn(("transfer", 5, UNKNOWN, None), ("audit", 6, DONE, seen), target=("a", "b"))
    found = check_bank(history, dict(zip("ab", balances, strict=True)), [5])
    assert [problem in each for each in found] == ([True] if problem else [])
