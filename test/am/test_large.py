"""What large columns cost, and how large they can be."""

import pytest

from am.helpers import problems


@pytest.mark.parametrize(
    "body",
    ["noise(1, 3200)", "repeat('x', 102400)", "repeat(noise(1, 32), 100)"],
    ids=["incompressible", "compresses to little", "compresses to 1.4 kB"],
)
def test_an_update_beside_a_large_column_logs_under_1_kb(tippy_db, body):
    with tippy_db.connect() as session:
        session.sql(f"CREATE TABLE t (id int PRIMARY KEY, hits int, body text); INSERT INTO t VALUES (1, 0, {body})")
        [plan] = session.value("EXPLAIN (ANALYZE, WAL, FORMAT JSON) UPDATE t SET hits = hits + 1")
        assert 0 < plan["Plan"]["WAL Bytes"] < 1024
        assert session.sql(f"SELECT hits, length(body), body = {body} FROM t") == [(1, 102400, True)]


def test_row_bytes_are_not_in_the_pages(server, tippy_db):
    tippy_db.sql("CREATE TABLE t (small text, large text); INSERT INTO t VALUES ('needle', noise(1, 4000)); CHECKPOINT")
    assert b"needle" not in (server.directory / tippy_db.value("SELECT pg_relation_filepath('t')")).read_bytes()
    assert tippy_db.value("SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 't'") == 0


def test_true_sizes_include_leveldb(tippy_db):
    tippy_db.sql("CREATE TABLE t (id int PRIMARY KEY, body text); CREATE TABLE h (id int) USING heap")
    tippy_db.sql("INSERT INTO t SELECT n, noise(n, 30) FROM generate_series(1, 2000) n")
    [(stored, table, total)] = tippy_db.sql("""
        SELECT tippy.stored_size('t'), tippy.table_size('t') - pg_table_size('t'),
            tippy.total_size('t') - pg_total_relation_size('t')
    """)
    assert 1_500_000 < stored < 2_500_000
    assert table == total == stored
    assert tippy_db.sql("SELECT tippy.stored_size('h'), tippy.stored_size(0)") == [(0, None)]


def test_a_column_of_many_megabytes(tippy_db):
    body = "repeat(noise(1, 3000), 400)"
    tippy_db.sql(f"CREATE TABLE t AS SELECT {body} AS body")
    assert tippy_db.value("SELECT pg_column_size(body) FROM t") > 30_000_000
    assert tippy_db.value(f"SELECT body = {body} FROM t")


@pytest.mark.slow
def test_a_row_larger_than_any_one_value_can_be(tippy_db):
    """Each column is close to the 1 GB that a value may have, and too close for LZ4."""
    body = "repeat(noise(1, 3125), 10700)"
    tippy_db.sql("CREATE TABLE t (a text, b text); ALTER TABLE t ALTER a SET STORAGE EXTERNAL")
    tippy_db.sql(f"INSERT INTO t (a) VALUES ({body})")
    tippy_db.sql("UPDATE t SET b = a")
    assert tippy_db.sql("SELECT octet_length(a), octet_length(b) FROM t") == [(1_070_000_000, 1_070_000_000)]
    assert tippy_db.value("SELECT md5(b) FROM t") == tippy_db.value(f"SELECT md5({body})")
    assert tippy_db.value("SELECT substr(a, 1069900001) = noise(1, 3125) FROM t")
    assert problems(tippy_db) == []
