"""Each script in scripts/ prints on tippy tables what it prints on heap tables."""

from pathlib import Path

import pytest

from am.helpers import assert_same_lines, problems

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.sql"))


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_script(tippy_db, heap_db, path):
    script = path.read_text()
    expected = heap_db.psql(script, "--echo-all", stop_on_error=False)

    # A mistake in a script would fail alike on both sides, and test nothing.
    errors = [line for line in expected.splitlines() if "ERROR:" in line]
    marked = script.count("-- fails")
    assert len(errors) == marked, "\n".join(errors)

    actual = tippy_db.psql(script, "--echo-all", stop_on_error=False)
    assert_same_lines(expected.splitlines(), actual.splitlines())
    assert problems(tippy_db) == []
    tippy_db.sql("SELECT tippy.compact()")
    assert problems(tippy_db) == []
