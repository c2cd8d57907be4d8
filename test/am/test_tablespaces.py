"""A table's indexes stay true to it when it moves to another tablespace."""

import pytest

from am.helpers import problems

TABLE = """
    CREATE {} TABLE t (id int PRIMARY KEY, n int) USING tippy;
    CREATE INDEX ON t USING hash (n) TABLESPACE elsewhere;
    INSERT INTO t VALUES (0, 0)
"""
MOVE = "ALTER TABLE t SET TABLESPACE elsewhere; INSERT INTO t SELECT n, n FROM generate_series(1, 1000) n"
TABLESPACES = "SELECT indexname, tablespace FROM pg_indexes WHERE tablename = 't' ORDER BY 1"


def found_by_index(session, column):
    session.sql("SET enable_seqscan = off")
    lookup = f"(SELECT FROM t WHERE {column} = wanted OFFSET 0)"
    return session.column(f"SELECT wanted FROM generate_series(0, 1000) wanted, LATERAL {lookup} found")


@pytest.mark.parametrize("persistence", ["", "UNLOGGED", "TEMPORARY"])
@pytest.mark.parametrize("undone", ["BEGIN; {}; ROLLBACK", "BEGIN; SAVEPOINT s; {}; ROLLBACK TO s; COMMIT"])
def test_a_move_that_is_rolled_back_leaves_no_index_entries(db, tablespace, persistence, undone):
    with db.connect() as session:
        session.sql(TABLE.format(persistence))
        session.sql(undone.format(MOVE))
        session.sql("INSERT INTO t VALUES (-1, -1)")
        assert found_by_index(session, "id") == found_by_index(session, "n") == [0]
        session.sql(MOVE)
        assert found_by_index(session, "id") == found_by_index(session, "n") == list(range(1001))
        assert session.sql(TABLESPACES) == [("t_n_idx", tablespace), ("t_pkey", None)]


@pytest.mark.parametrize(
    ("wal_level", "persistence", "rows"), [("replica", "", 1001), ("minimal", "", 1001), ("replica", "UNLOGGED", 0)]
)
def test_a_move_survives_a_crash(make_server, wal_level, persistence, rows):
    server = make_server({"allow_in_place_tablespaces": True, "wal_level": wal_level, "max_wal_senders": 0})
    server.sql("CREATE TABLESPACE elsewhere LOCATION ''")
    server.sql(TABLE.format(persistence))
    server.sql("SET wal_skip_threshold = 0;" + MOVE)
    server.restart(mode="immediate")
    with server.connect() as session:
        assert found_by_index(session, "id") == found_by_index(session, "n") == list(range(rows))
    assert problems(server) == []
