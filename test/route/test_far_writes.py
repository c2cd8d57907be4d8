"""Statements that run here and change rows that are elsewhere."""

import pytest

from route.helpers import KEYED, explain, fails_with, in_background, primary_of, wait_for_lock_waiters


@pytest.fixture
def far(nodes):
    """The key of the one row of "cells", which lives on va1."""
    nodes["sg1"].sql(f"CREATE TABLE cells ({KEYED}, n int NOT NULL, pad text) USING tippy")
    nodes["sg1"].sql("CREATE FUNCTION route_same(int) RETURNS int LANGUAGE plpgsql STABLE AS 'BEGIN RETURN $1; END'")
    yield nodes["va1"].value("INSERT INTO cells (n) VALUES (0) RETURNING id")
    nodes["sg1"].sql("DROP TABLE cells CASCADE; DROP FUNCTION route_same")


def blocked_by(nodes, first, second, isolation="READ COMMITTED"):
    """Run "second" on sg1 while "first" holds the row on va1, and return its future after the commit."""

    def run():
        with nodes["sg1"].connect() as session:
            session.sql(f"SET default_transaction_isolation = '{isolation}'")
            return session.sql(second)

    with nodes["va1"].connect() as holder, holder.transaction():
        holder.sql(first)
        future = in_background(run)
        wait_for_lock_waiters(nodes["va1"])
    return future


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [
        ("UPDATE cells SET n = 5", "UPDATE cells SET n = route_same(n) + 1 RETURNING n", [(6,)]),
        ("UPDATE cells SET n = 5", "UPDATE cells SET n = 1 WHERE route_same(n) = 0 RETURNING n", []),
        ("UPDATE cells SET n = 5", "DELETE FROM cells WHERE n = 0 AND route_same(n) < 9 RETURNING n", []),
        ("UPDATE cells SET n = 5", "SELECT n FROM cells WHERE route_same(n) < 9 FOR UPDATE", [(5,)]),
        (
            "UPDATE cells SET n = 5",
            "UPDATE cells a SET n = a.n + b.n + 1 FROM cells b WHERE a.id = b.id RETURNING a.n, b.n",
            [(6, 0)],
        ),
        ("DELETE FROM cells", "UPDATE cells SET n = route_same(n) RETURNING n", []),
    ],
)
def test_a_row_that_changed_meanwhile_is_checked_again(nodes, far, first, second, rows):
    assert blocked_by(nodes, first, second).result() == rows


def test_repeatable_read_fails_instead(nodes, far):
    with fails_with("40001"):
        blocked_by(nodes, "UPDATE cells SET n = 5", "UPDATE cells SET n = route_same(n)", "REPEATABLE READ").result()


def test_a_waiter_does_not_overlook_a_row_that_moved(nodes, far):
    there = nodes["sg2"].value("SELECT tippy.next_key()")
    with fails_with("40001"):
        blocked_by(nodes, f"UPDATE cells SET id = '{there}', pad = 'moved'", "UPDATE cells SET n = n + 1").result()
    assert primary_of(nodes, "cells", "%moved%") == ["sg2"]


def test_a_queue_hands_out_each_job_once(nodes, far):
    for node in nodes:
        node.sql("INSERT INTO cells (n) SELECT 0 FROM generate_series(1, 10)")
    take = "UPDATE cells SET n = n + 1 WHERE id = (SELECT id FROM cells WHERE n = 0 LIMIT 1 FOR UPDATE SKIP LOCKED)"

    def work(node):
        with node.connect() as session:
            while session.execute(take).rowcount:
                pass

    for worker in [in_background(work, node) for node in nodes]:
        worker.result()
    assert nodes["sg1"].sql("SELECT n, count(*) FROM cells GROUP BY n") == [(1, 41)]


def test_nowait(nodes, far):
    with nodes["va1"].connect() as holder, holder.transaction(), fails_with("55P03"):
        holder.sql("UPDATE cells SET n = 1")
        nodes["sg1"].sql("SELECT route_same(n) FROM cells FOR SHARE NOWAIT")


def test_round_trips_do_not_grow_with_the_rows(nodes, far):
    for name in ("va1", "va2"):
        nodes[name].sql("INSERT INTO cells (n) SELECT g FROM generate_series(1, 500) g")
    for query, trips in [
        ("UPDATE cells SET n = route_same(n) + 1", 3),
        ("SELECT route_same(n) FROM cells FOR UPDATE", 2),
        ("DELETE FROM cells WHERE route_same(n) > 0 RETURNING n", 3),
    ]:
        assert explain(nodes["sg1"], query)["Round Trips"] == trips


def test_system_columns_are_those_of_the_far_row(nodes, far):
    written = nodes["sg1"].sql("UPDATE cells SET n = route_same(n) + 1 RETURNING ctid::text, xmin::text")
    assert nodes["sg2"].sql("SELECT ctid::text, xmin::text FROM cells") == written
    assert nodes["va1"].value("SELECT xmin::text FROM cells") == written[0][1]


def test_many_large_rows_with_triggers_fit_in_little_memory(nodes, far):
    nodes["va1"].sql("INSERT INTO cells (n, pad) SELECT 1, repeat(md5(g::text), 3000) FROM generate_series(1, 400) g")
    nodes["sg1"].sql(
        """
        CREATE FUNCTION route_weigh() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT new.n = old.n + 1 AND new.pad IS NOT DISTINCT FROM old.pad || '!';
            INSERT INTO weights SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name LIKE 'tippy%';
            RETURN NULL;
        END $$;
        CREATE TRIGGER weigh AFTER UPDATE ON cells FOR EACH ROW EXECUTE FUNCTION route_weigh()
        """
    )
    with nodes["sg1"].connect() as session:
        session.sql("CREATE TEMP TABLE weights (bytes numeric) USING heap")
        assert explain(session, "UPDATE cells SET n = n + 1, pad = pad || '!'")["Round Trips"] < 30
        count, heaviest = session.sql("SELECT count(*), max(bytes) FROM weights")[0]
    assert count == 401
    assert heaviest < 25_000_000
    nodes["sg1"].sql("DROP FUNCTION route_weigh CASCADE")


def test_an_exception_block_neither_undoes_nor_hides_its_callers_writes(nodes, far):
    nodes["va1"].sql("INSERT INTO cells (n) VALUES (1), (2); CREATE UNIQUE INDEX ON cells (pad)")
    with nodes["sg1"].connect() as session:
        session.sql(
            """
            CREATE FUNCTION pg_temp.careless(int) RETURNS int LANGUAGE plpgsql AS $$
            BEGIN
                PERFORM count(*) FROM cells;
                RAISE division_by_zero;
            EXCEPTION WHEN OTHERS THEN
                RETURN $1;
            END $$
            """
        )
        session.sql("UPDATE cells SET pad = 'p' || pg_temp.careless(n)")
        with fails_with("23505"):
            session.sql("UPDATE cells SET pad = 'q' || pg_temp.careless(n) / 2")
        assert session.column("SELECT pad FROM cells ORDER BY n") == ["p0", "p1", "p2"]


def test_a_trigger_that_changes_a_row_ahead_of_its_statement_is_caught(nodes, far):
    nodes["va1"].sql("INSERT INTO cells (n) VALUES (1)")
    nodes["sg1"].sql(
        """
        CREATE FUNCTION route_meddle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            UPDATE cells SET pad = 'meddled' WHERE id <> old.id;
            RETURN old;
        END $$;
        CREATE TRIGGER meddle BEFORE DELETE ON cells FOR EACH ROW EXECUTE FUNCTION route_meddle()
        """
    )
    with fails_with("27000"):
        nodes["sg1"].sql("DELETE FROM cells")
    nodes["sg1"].sql("DROP FUNCTION route_meddle CASCADE")


def test_a_join_asks_for_the_few_rows_that_it_needs(nodes, far):
    nodes["va1"].sql("INSERT INTO cells (n) SELECT g FROM generate_series(1, 60000) g; CREATE INDEX ON cells (n)")
    nodes.wait_for_replication()
    with nodes["sg1"].connect() as session:
        session.sql("CREATE TEMP TABLE few (k int, key uuid) USING heap; SET cpu_tuple_cost = 0.1")
        session.sql("INSERT INTO few VALUES (7, %s), (-1, NULL)", [far])
        session.sql("INSERT INTO cells (n) SELECT -g FROM generate_series(2, 60000) g; ANALYZE few, cells")
        for condition, rows in [("n = k", [(-1, None), (7, 7)]), ("id = key", [(-1, None), (7, 0)])]:
            query = f"SELECT k, n FROM few LEFT JOIN cells ON {condition} ORDER BY k"
            assert session.sql(query) == rows
            assert explain(session, query)["Round Trips"] <= 3
            assert "= $1" in "".join(session.column(f"EXPLAIN (VERBOSE) {query}"))


def test_checks_see_this_nodes_time_and_all_nodes_rows(nodes, far):
    nodes["sg1"].sql(
        """
        CREATE FUNCTION route_known(int) RETURNS bool LANGUAGE sql STABLE
            AS 'SELECT $1 IN (SELECT n FROM public.cells)';
        CREATE DOMAIN route_now AS timestamptz CHECK (VALUE = now());
        CREATE TABLE timed (cell tippy.key, at timestamptz CHECK (at = current_timestamp)) USING tippy;
        CREATE TABLE typed (cell tippy.key, at route_now) USING tippy;
        CREATE TABLE listed (cell tippy.key, n int CHECK (route_known(n))) USING tippy
        """
    )
    nodes["sg2"].sql("INSERT INTO cells (n) VALUES (7)")
    for table, column, value in [("timed", "at", "now()"), ("typed", "at", "now()"), ("listed", "n", "7")]:
        nodes["sg1"].sql(f"INSERT INTO {table} VALUES (%s, {value})", [far])
        assert nodes["sg1"].sql(f"UPDATE {table} SET {column} = {value} WHERE cell = %s RETURNING 1", [far]) == [(1,)]
    with fails_with("23514"):
        nodes["sg1"].sql("UPDATE listed SET n = 8")
    nodes["sg1"].sql("DROP TABLE timed, typed, listed; DROP DOMAIN route_now; DROP FUNCTION route_known")


@pytest.mark.parametrize("begin", ["SELECT", "BEGIN"])
def test_saving_all_columns_costs_more_only_if_a_key_changes(nodes, far, begin):
    columns = f"{KEYED}, name varchar(9) UNIQUE, cell uuid REFERENCES cells, n int"
    nodes["sg1"].sql(f"CREATE TABLE saved ({columns}) USING tippy")
    nodes["sg2"].sql("INSERT INTO saved (name) VALUES ('taken')")
    key = nodes["va2"].value("INSERT INTO saved (name, cell) VALUES ('a', %s) RETURNING id", [far])
    save = "UPDATE saved SET id = %s, name = %s, cell = %s, n = %s WHERE id = %s RETURNING name, cell, n"
    with nodes["sg1"].connect() as session:
        session.sql(begin)
        assert session.sql(save, [key, "a", far, 1, key]) == [("a", far, 1)]
        assert session.value("SELECT tippy.round_trips()") == 1
        assert session.sql(save, [key, "b", None, 2, key]) == [("b", None, 2)]
        assert session.sql(save, [key, "b", None, 3, key]) == [("b", None, 3)]
        session.sql("COMMIT")
        for name, cell, sqlstate in [("taken", None, "23505"), ("b", key, "23503")]:
            with fails_with(sqlstate):
                session.sql(save, [key, name, cell, 4, key])
        assert session.sql("SELECT name, n FROM saved WHERE id = %s", [key]) == [("b", 3)]
        session.sql("DROP TABLE saved")


def test_a_cursor_outlives_the_savepoint_in_which_it_reached_a_node(nodes, far):
    nodes["va1"].sql("INSERT INTO cells (n, pad) SELECT 1, repeat('x', 1500) FROM generate_series(1, 400)")
    with nodes["sg1"].connect() as session, session.transaction():
        inner = "SELECT pad FROM cells WHERE n >= g AND pad IS NOT NULL OFFSET 0"
        session.sql(f"SAVEPOINT a; DECLARE c CURSOR FOR SELECT pad FROM generate_series(0, 1) g, LATERAL ({inner}) c")
        session.sql("SAVEPOINT b; MOVE 10 c; ROLLBACK TO b")
        assert session.execute("MOVE 400 c").statusmessage == "MOVE 400"
        session.sql("ROLLBACK TO a; TRUNCATE cells")
