"""What large columns cost, and how large they can be."""

import psycopg
import pytest

from am.helpers import NOISE, problems, stored
from harness import wait_until
from store.helpers import Faults, stat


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


@pytest.mark.local_disk
def test_a_large_column_waits_for_leveldb_only_when_its_handle_may_come_round_again(make_server, probe):
    server = make_server({"tippy.cache_size": "32MB", "autovacuum": False}, start=False)
    faults = Faults(server)
    server.start().sql("CREATE EXTENSION tippy")
    server.sql(probe["functions"] + NOISE)
    server.sql("CREATE TABLE t (id int, body text) USING tippy; CREATE TABLE flood (body text) USING tippy")
    server.sql("ALTER TABLE flood ALTER body SET STORAGE EXTERNAL; INSERT INTO flood VALUES ('')")
    insert = "INSERT INTO t SELECT id, noise(id, 70) FROM generate_series(%s::int, %s) id"

    with faults.disk("stuck"), server.connect() as session:
        while not stat(session, "leveldb_stalls"):
            session.sql("INSERT INTO flood VALUES (repeat('x', 500000))")
            wait_until(lambda: stat(session, "leveldb_stalls") or not stat(session, "buffered_bytes"), "LevelDB")
        server.sql(insert, [1, 300])
        assert stat(session, "buffered_bytes") > 300 * 2240

        # The next block is the first of the two that this took.
        session.sql("SELECT skip_handles(%s)", [2**24 - 2])
        session.sql("SET statement_timeout = 300")
        with pytest.raises(psycopg.errors.QueryCanceled):
            session.sql(insert, [301, 301])

    server.sql("SELECT skip_handles(%s)", [2**24 - 1])
    server.sql(insert, [301, 600])

    # A session knows one column for each handle, and the sort holds all rows' pointers before it reads any.
    rows = "SELECT * FROM t ORDER BY id DESC OFFSET 0"
    assert server.value(f"SELECT count(*) FROM ({rows}) sorted WHERE body = noise(id, 70)") == 600


def test_copied_values_leave_the_write_buffer_at_once(make_server):
    """The search for free handles relies on that."""
    server = make_server({"autovacuum": False, "allow_in_place_tablespaces": True})
    server.sql("CREATE TABLESPACE elsewhere LOCATION ''")
    server.sql("CREATE TABLE t USING tippy AS SELECT 1 AS n")
    with server.connect() as session:
        session.sql("BEGIN; ALTER TABLE t SET TABLESPACE elsewhere")
        assert stat(session, "buffered_bytes") == 0


def test_a_packed_column_that_is_read_often_is_kept_unpacked(make_server):
    server = make_server({"autovacuum": False})
    line = "noise(id * 10000 + n, 1) || repeat('x', 32)"
    body = f"(SELECT string_agg({line}, '' ORDER BY n) FROM generate_series(1, 1800) n)"
    server.sql(f"{NOISE}; CREATE TABLE t USING tippy AS SELECT id, {body} AS body FROM generate_series(1, 2) id")
    assert server.value("SELECT bytes FROM tippy.stored_values('t') WHERE kind = 'large'") < 2 * 100_000
    bodies = server.column(f"SELECT {body} FROM generate_series(1, 2) id")

    with server.connect() as session:

        def hits_to_read():
            before = stat(session, "cache_hits")
            assert session.column("SELECT body FROM t ORDER BY id") == bodies
            return stat(session, "cache_hits") - before

        # Each row has two parts, and the hits count only those that are still fetched packed.
        hits = [hits_to_read() for _ in range(20)]
        assert hits[-1] == hits[0] - 4
        for start, length in (0, 65536), (1, 65536), (65536, 99999), (65535, 99999), (0, 65537), (70000, 5):
            found = session.column("SELECT substr(body, %s::int + 1, %s::int) FROM t ORDER BY id", [start, length])
            assert found == [each[start : start + length] for each in bodies]


def test_row_bytes_are_not_in_the_pages(server, tippy_db):
    tippy_db.sql("CREATE TABLE t (small text, large text); INSERT INTO t VALUES ('needle', noise(1, 4000)); CHECKPOINT")
    assert b"needle" not in (server.directory / tippy_db.value("SELECT pg_relation_filepath('t')")).read_bytes()
    assert tippy_db.value("SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 't'") == 0


def test_true_sizes_include_leveldb(tippy_db):
    tippy_db.sql("CREATE TABLE t (id int PRIMARY KEY, body text); CREATE TABLE h (id int) USING heap")
    tippy_db.sql("INSERT INTO t SELECT n, noise(n, 30) FROM generate_series(1, 2000) n")
    [(size, table, total)] = tippy_db.sql("""
        SELECT tippy.stored_size('t'), tippy.table_size('t') - pg_table_size('t'),
            tippy.total_size('t') - pg_total_relation_size('t')
    """)
    assert 1_500_000 < size < 2_500_000
    assert table == total == size
    assert tippy_db.sql("SELECT tippy.stored_size('h'), tippy.stored_size(0)") == [(0, None)]


def test_large_columns_are_packed_or_else_compressed_with_lz4(tippy_db):
    if "--with-lz4" not in tippy_db.value("SELECT setting FROM pg_config WHERE name = 'CONFIGURE'"):
        pytest.skip("the server was built without LZ4")
    tippy_db.sql(
        "CREATE TABLE t AS SELECT repeat(noise(1, parts), 8) AS body FROM unnest('{100,300,1500}'::int[]) parts"
    )
    assert tippy_db.column("SELECT pg_column_compression(body) FROM t ORDER BY length(body)") == ["pglz", None, "lz4"]
    assert problems(tippy_db) == []

    [plan] = tippy_db.value("EXPLAIN (ANALYZE, WAL, FORMAT JSON) INSERT INTO t VALUES (repeat(noise(2, 300), 4))")
    assert 9000 < plan["Plan"]["WAL Bytes"] < 11000


@pytest.mark.parametrize(
    ("statements", "dead_columns"),
    [
        ("UPDATE t SET id = 2", 0),
        ("INSERT INTO t VALUES (2, noise(2, 6400))", 0),
        ("UPDATE t SET body = noise(2, 6400)", 1),
        ("DELETE FROM t", 1),
        ("BEGIN; INSERT INTO t VALUES (2, noise(2, 6400)); ROLLBACK", 1),
        ("BEGIN; INSERT INTO t TABLE t; SAVEPOINT s; INSERT INTO t TABLE t; ROLLBACK TO s; COMMIT", 2),
    ],
)
def test_dead_large_columns_count_towards_autovacuum(tippy_db, statements, dead_columns):
    """Each column here is some 100 chunks of 2 kB."""
    tippy_db.sql("CREATE TABLE t WITH (autovacuum_enabled = off) AS SELECT 1 AS id, noise(1, 6400) AS body")
    with tippy_db.connect() as session:
        session.sql(statements)
        session.sql("SELECT pg_stat_force_next_flush()")
        assert session.value("SELECT pg_stat_get_dead_tuples('t'::regclass)") // 100 == dead_columns


@pytest.mark.parametrize("rewrite", ["VACUUM FULL t", "CLUSTER t USING t_pkey"])
def test_versions_still_share_a_large_column_after_a_rewrite(tippy_db, rewrite):
    tippy_db.sql("CREATE TABLE t (id int PRIMARY KEY, n int, body text); INSERT INTO t VALUES (1, 0, noise(1, 200))")
    with tippy_db.connect() as reader, tippy_db.connect() as writer:
        reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for change in ["n = n + 1"] * 5 + ["body = noise(2, 200)"] + ["n = n + 1"] * 5:
            writer.sql(f"UPDATE t SET {change}")
        writer.sql(rewrite)
        assert stored(tippy_db, "t") == {"row": 12, "large": 2, "handle": 2}
        assert reader.sql("SELECT n, body = noise(1, 200) FROM t") == [(0, True)]
        assert writer.sql("SELECT n, body = noise(2, 200) FROM t") == [(10, True)]


@pytest.mark.parametrize("disabled", ["indexscan bitmapscan", "seqscan bitmapscan", "seqscan indexscan"])
def test_a_finished_partition_keeps_no_rows_in_memory(tippy_db, disabled):
    with tippy_db.connect() as session:
        session.sql("CREATE TABLE t (id int PRIMARY KEY, body text) PARTITION BY RANGE (id)")
        for n in range(5):
            session.sql(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES FROM ({n * 100}) TO ({n * 100 + 100})")

        # Rows that lie together in the cache would be read one by one.
        session.sql("INSERT INTO t SELECT id, 'body' FROM generate_series(0, 499) id ORDER BY id % 100")
        session.sql(";".join(f"SET enable_{method} = off" for method in disabled.split()))
        session.sql("BEGIN; DECLARE c CURSOR FOR SELECT * FROM t WHERE id >= 0; FETCH 450 FROM c")
        assert session.value("SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'tippy page'") == 1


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
