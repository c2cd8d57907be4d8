"""What replication does to save work, and that it loses nothing by it."""

from repl.helpers import (
    WRITER_COLUMNS,
    assert_copies_match,
    builds,
    log_files,
    unable_to_apply,
    wait_streaming,
    worker_pid,
)

TRIPS = "SELECT worker_requests FROM tippy.store_stats()"


def test_small_entries_that_are_applied_together(trio):
    """Each change meets a row that an earlier entry of the same batch has left in a run of inserts, or changed."""
    source = trio["sg1"]
    for table in ("left_rows", "right_rows"):
        source.sql(f"CREATE TABLE {table} {WRITER_COLUMNS}; CREATE INDEX ON {table} (n)")
    trio.wait_for_replication()
    before = builds(trio)

    with unable_to_apply(trio["sg2"]), source.connect() as session:
        for n in range(0, 900, 300):
            session.sql("INSERT INTO left_rows (n) SELECT generate_series(%s::int, %s)", [n, n + 298])
            session.sql("INSERT INTO left_rows (n) VALUES (%s)", [n + 299])
            session.sql("UPDATE left_rows SET hits = hits + 1 WHERE n = %s", [n + 299])
            session.sql("INSERT INTO right_rows (n) VALUES (%s), (-1)", [n])
            session.sql("DELETE FROM left_rows WHERE n = %s", [n + 298])
            session.sql("UPDATE right_rows SET n = -2 WHERE n = -1")
            session.sql("INSERT INTO right_rows (n) VALUES (-3); DELETE FROM right_rows WHERE n = -3")
    assert assert_copies_match(trio, "left_rows", "right_rows") == 897 + 6
    assert builds(trio) == before


def test_apply_looks_up_one_row_of_a_page(trio):
    source, follower = trio["sg1"], trio["sg2"]
    source.sql(f"CREATE TABLE paged {WRITER_COLUMNS}; ALTER TABLE paged SET (autovacuum_enabled = off)")
    source.sql("INSERT INTO paged (n) SELECT generate_series(1, 5000)")
    trio.wait_for_replication()

    # The next worker has no hints.
    follower.sql("SELECT pg_terminate_backend(%s, 60000)", [worker_pid(follower, "tippy apply for sg1")])
    before = follower.value(TRIPS)
    source.sql("UPDATE paged SET hits = 1")
    source.sql("DELETE FROM paged WHERE n % 2 = 0")
    trio.wait_for_replication()
    assert 0 < follower.value(TRIPS) - before < 250
    assert assert_copies_match(trio, "paged") == 2500


def test_a_log_with_zeros_ahead_outlives_a_crash(make_cluster):
    cluster = make_cluster(
        {"singapore": ["sg1", "sg2"]}, {"tippy.max_log_size": "1MB", "tippy.failure_timeout": "5min"}
    )
    source, follower = cluster
    source.sql("CREATE TABLE padded (body text) USING tippy")
    follower.reload({"fsync": True})
    cluster.wait_for_replication()
    before = builds(cluster)["sg1"]

    def write(rows):
        with source.connect() as session:
            for _ in range(rows):
                session.sql("INSERT INTO padded VALUES (repeat('x', 10000))")

    # Apply has yet to read any of this, across the end of a segment.
    with unable_to_apply(follower):
        write(40)
        *_, finished, last = log_files(follower, "from_*")
        assert finished.read_bytes().endswith(b"x")
        assert last.read_bytes().endswith(bytes(4096))
        follower.kill()
    follower.start()
    wait_streaming(cluster)

    write(30)
    assert assert_copies_match(cluster, "padded") == 70
    assert builds(cluster)["sg1"] == before
