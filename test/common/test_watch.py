"""Transaction callbacks are called in PostgreSQL's order, in just the transactions that arm them."""

from pathlib import Path

import pytest

from harness import workspace

BOTH_COMMIT = ["second pre-commit", "first pre-commit", "second commit", "first commit", "first kept"]
FIRST_COMMITS = ["first pre-commit", "first commit", "first kept"]

CASES = {
    "unarmed": (["SELECT 1"], []),
    "one": (["SELECT arm_first()"], FIRST_COMMITS),
    "the last registered goes first": (["SELECT arm_first(), arm_second()"], BOTH_COMMIT),
    "whichever is armed first": (["SELECT arm_second(), arm_first()"], BOTH_COMMIT),
    "one arms another": (["SELECT arm_relay()"], BOTH_COMMIT),
    "abort": (["BEGIN", "SELECT arm_first()", "ROLLBACK"], ["first abort", "first undone"]),
    "savepoint": (["BEGIN", "SAVEPOINT s", "SELECT arm_first()", "ROLLBACK TO s", "COMMIT"], FIRST_COMMITS),
    "prepare": (
        ["BEGIN", "SELECT arm_first()", "PREPARE TRANSACTION 'watched'", "ROLLBACK PREPARED 'watched'"],
        ["first pre-prepare", "first prepare", "first kept"],
    ),
    "procedure": (["DO $$BEGIN PERFORM arm_first(); COMMIT; PERFORM 1; END$$"], FIRST_COMMITS),
}


@pytest.fixture(scope="module")
def library():
    return workspace().build_module(Path(__file__).with_name("watched.c"))


@pytest.mark.parametrize(("statements", "expected"), CASES.values(), ids=CASES)
def test_calls(db, library, statements, expected):
    calls = []
    with db.connect() as session:
        for name in ("arm_first", "arm_second", "arm_relay"):
            session.sql(f"CREATE FUNCTION {name}() RETURNS void LANGUAGE c AS '{library}'")
        session.add_notice_handler(lambda notice: calls.append(notice.message_primary))
        for statement in [*statements, "SELECT 'the next transaction'"]:
            session.sql(statement)
    assert calls == expected
