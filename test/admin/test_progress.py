"""tippy.progress follows the operations that PostgreSQL's own views do not."""

import psycopg
import pytest

from harness import wait_until
from repl.helpers import Background

ROWS = 50_000


@pytest.mark.parametrize(
    ("call", "steps"),
    [
        ("tippy.verify('t')", ["reading stubs", "checking values"]),
        ("tippy.compact()", ["reading stubs", "sweeping values", "compacting LevelDB"]),
    ],
)
def test_each_step_is_seen_on_its_way(db, call, steps):
    db.sql(f"CREATE TABLE t USING tippy WITH (autovacuum_enabled = off) AS SELECT generate_series(1, {ROWS}) AS n")
    pages = db.value("SELECT pg_relation_size('t') / 8192")
    expected = {"reading stubs": ("t", pages), "compacting LevelDB": (None, None)}
    work = Background(db, f"DO $$ BEGIN LOOP PERFORM {call}; END LOOP; END $$")
    seen = {}

    def look():
        for _ in range(200):
            for step, rel, done, total in monitor.sql(
                "SELECT step, rel::text, done, total FROM tippy.progress WHERE pid = %s", [work.pid]
            ):
                if total is None or 0 < done < total:
                    seen[step] = (rel, total)
        return len(seen) == len(steps)

    with db.connect() as monitor:
        monitor.sql("SET ROLE pg_monitor")
        try:
            wait_until(look, "each step")
        finally:
            db.sql("SELECT pg_cancel_backend(%s)", [work.pid])
    assert seen == {step: expected.get(step, ("t", ROWS)) for step in steps}

    with pytest.raises(psycopg.errors.QueryCanceled):
        work.result()
    assert db.sql("SELECT FROM tippy.progress WHERE pid = %s", [work.pid]) == []
