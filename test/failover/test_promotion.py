"""A node fails, its neighbour takes over, and it comes back."""

import time

import psycopg
import pytest

from failover.helpers import (
    COLUMNS,
    FAILOVER,
    Counter,
    add_row,
    assert_sound,
    frozen_together,
    host,
    is_protected,
    link_pid,
    logs,
    read,
    retry,
    settle,
    wait_failed_over,
    wait_prepared,
    wait_silent,
)
from harness import wait_until
from harness.processes import stopped_process
from repl.helpers import Background, counts, stream

FILL = "INSERT INTO {} (filler) SELECT repeat(md5(i::text), 8) FROM generate_series(1, 2000) i"


def test_a_killed_node_is_succeeded_and_returns_with_only_what_it_missed(quad, table):
    sg1, sg2, va1 = quad["sg1"], quad["sg2"], quad["va1"]
    sg1.sql(FILL.format(table))
    key = add_row(sg1, table)
    epoch = va1.value("SELECT max(epoch) FROM tippy.shards WHERE origin_node = 'sg1'")
    quad.wait_for_replication()
    before = stream(sg2, sg1)

    with Counter(va1, table, key) as counter:
        sg1.kill()
        wait_failed_over(quad, "sg1")
        counter.wait_for_more()

        shards = "SELECT DISTINCT primary_node, secondaries, epoch FROM tippy.shards WHERE origin_node = 'sg1'"
        wait_until(lambda: va1.sql(shards) == [("sg2", ["va1", "va2"], epoch + 1)], "the copies to be restored")
        for node in (sg2, va1, quad["va2"]):
            assert retry(node, f"SELECT count(*) FROM {table}") == [(2001,)]
        assert va1.value("SELECT state FROM tippy.nodes WHERE node = 'sg1'") == "down"

        settle(quad)
        counter.wait_for_more()
    counter.assert_nothing_lost()

    after = stream(sg2, sg1)
    assert after.builds == before.builds
    assert after.sent_bytes - before.sent_bytes < 2000 + 300 * len(counter.times)
    assert assert_sound(quad, table) == 2001
    wait_until(lambda: "sg1" not in counts(quad["va2"], table), "the copy that is no longer needed to go")


def test_a_thawed_node_neither_reads_nor_writes_as_the_primary(quad, table):
    sg1, sg2 = quad["sg1"], quad["sg2"]
    key, other, far = add_row(sg1, table), add_row(sg1, table), add_row(sg2, table)
    with sg1.connect() as reader, sg1.connect() as writer:
        query = f"SELECT n FROM {table} WHERE id = '{key}'"
        assert reader.value(query) == 0
        writer.sql(f"BEGIN; UPDATE {table} SET n = -1 WHERE id IN ('{other}', '{far}')")

        with sg1.frozen():
            wait_failed_over(quad, "sg1")

            # The frozen node's transaction had a lock on the last of these.
            retry(sg2, f"UPDATE {table} SET n = 1")

            # It wakes up with the query waiting, and cannot learn from etcd what has happened.
            quad.etcd.freeze()
            reader.pgconn.send_query(f"SET tippy.commit_timeout = '1s'; {query}".encode())
        try:
            results = list(iter(reader.pgconn.get_result, None))
        finally:
            quad.etcd.thaw()
        assert results[-1].error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"40001"
        with pytest.raises(psycopg.OperationalError):
            writer.sql("COMMIT")

    assert assert_sound(quad, table) == 3
    assert retry(sg1, f"SELECT n FROM {table}") == [(1,)] * 3


def test_a_transaction_never_sees_a_row_twice_or_not_at_all(quad, table):
    sg1, sg2 = quad["sg1"], quad["sg2"]
    for node in quad:
        add_row(node, table)
    count = f"SELECT count(*) FROM {table}"

    with sg2.connect() as early, sg2.connect() as pinned:
        pinned.sql(f"BEGIN; {count}")
        early.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        late_key = add_row(sg1, table)
        sg1.kill()
        wait_failed_over(quad, "sg1")
        assert read(sg2, table, late_key) == 0

        # One has a snapshot without the last row, and the other a map with the old primary.
        for session in (early, pinned):
            with pytest.raises(psycopg.errors.SerializationFailure):
                session.sql(count)

    sg1.start()
    while host(quad, "sg1") != "sg1":
        for name in ("sg2", "va1", "va2"):
            assert retry(quad[name], count) == [(5,)]
    assert retry(sg1, count) == [(5,)]


def test_a_near_read_sees_each_row_once_and_its_own_writes(quad, table):
    sg1, va1 = quad["sg1"], quad["va1"]
    keys = {node.name: add_row(node, table) for node in quad}
    quad.wait_for_replication()

    with va1.connect() as session:
        session.sql("SET tippy.read = nearest")

        def write_and_read():
            [(n,)] = retry(session, f"UPDATE {table} SET n = n + 1 WHERE id = %s RETURNING n", [keys["sg1"]])
            assert retry(session, f"SELECT count(*), sum(n) FROM {table}") == [(4, n)]

        write_and_read()
        sg1.kill()
        wait_silent(va1, "sg1")
        write_and_read()
        sg1.start()
        while host(quad, "sg1") != "sg1":
            write_and_read()
        write_and_read()


@pytest.mark.parametrize("outcome", ["participant dies", "both die undecided", "both die decided"])
def test_a_distributed_commit_is_finished_by_the_heirs(quad, table, outcome):
    coordinator, participant, slow = quad["va1"], quad["sg1"], quad["va2"]
    for node in (coordinator, participant, slow):
        add_row(node, table)
    session = coordinator.connect()
    session.sql(f"BEGIN; UPDATE {table} SET n = 1")
    participant_pid = link_pid(participant, coordinator)

    with stopped_process(link_pid(slow, coordinator)):
        session.pgconn.send_query(b"COMMIT")
        wait_until(lambda: participant_pid in wait_prepared(participant), "the confirmation")
        if outcome == "both die undecided":
            coordinator.kill()
        if outcome == "both die decided":
            participant.freeze()
        else:
            participant.kill()
    if outcome == "both die decided":
        wait_until(lambda: slow.value(f"SELECT count(*) FROM tippy.held_rows('{table}') WHERE contents LIKE '%%,1,%%'"))
        coordinator.kill()
        participant.kill()
    session.close()

    expected = [(int(outcome != "both die undecided"),)] * 3
    wait_failed_over(quad, *(node.name for node in quad if not node.running))
    wait_until(lambda: slow.value("SELECT count(*) FROM pg_prepared_xacts") == 0, "the other part to be finished")
    assert retry(slow, f"SELECT n FROM {table}") == expected

    assert assert_sound(quad, table) == 3
    assert retry(participant, f"SELECT n FROM {table}") == expected
    for node in quad:
        assert node.value("SELECT count(*) FROM pg_prepared_xacts") == 0
        assert node.value("SELECT count(*) FROM tippy.lost_writes WHERE relation LIKE %s", [f"%.{table}"]) == 0
        wait_until(lambda node=node: node.value("SELECT count(*) FROM tippy.decisions") == 0, "decisions to go")


def test_a_commit_that_reached_no_follower_is_undone_and_kept(quad, table):
    sg1, sg2 = quad["sg1"], quad["sg2"]
    changed, deleted = add_row(sg1, table, 1), add_row(sg1, table, 2)
    sg1.sql("SELECT tippy.forget_lost_writes()")
    before = stream(sg2, sg1).builds

    with sg1.connect() as session:
        session.sql(f"BEGIN; UPDATE {table} SET n = 10 WHERE id = '{changed}'")
        session.sql(f"DELETE FROM {table} WHERE id = '{deleted}'; INSERT INTO {table} (n) VALUES (30)")
        with stopped_process(sg1.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy sender'")):
            session.pgconn.send_query(b"COMMIT")
            wait_until(lambda: sg1.sql(f"SELECT FROM tippy.held_rows('{table}') WHERE contents LIKE '%%,30,%%'"))
            sg1.kill()
        session.close()
    wait_failed_over(quad, "sg1")
    retry(sg2, f"UPDATE {table} SET n = n + 100")

    assert assert_sound(quad, table) == 2
    assert retry(sg1, f"SELECT n FROM {table} ORDER BY n") == [(101,), (102,)]
    assert stream(sg2, sg1).builds == before
    lost = sg1.sql("SELECT relation, operation, contents->>'n' FROM tippy.lost_writes ORDER BY operation")
    name = f"public.{table}"
    assert lost == [(name, "delete", None), (name, "insert", "30"), (name, "update", "10")]
    assert sg1.value("SELECT tippy.forget_lost_writes()") == 3
    assert sg1.sql("TABLE tippy.lost_writes") == []


def test_nothing_rests_on_a_commit_that_the_failover_undoes(quad, table):
    sg1, va1 = quad["sg1"], quad["va1"]
    retry(sg1, "CREATE TABLE parents (n int PRIMARY KEY) USING tippy")
    retry(sg1, f"ALTER TABLE {table} ADD FOREIGN KEY (n) REFERENCES parents; INSERT INTO parents VALUES (0)")
    key = add_row(va1, table)

    with stopped_process(va1.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy decoder'")):
        delete = Background(va1, f"DELETE FROM {table} WHERE id = '{key}'").wait_held()
        reader = Background(va1, f"SELECT count(*) FROM {table} WHERE id = '{key}'").wait_held()
        orphaner = Background(sg1, "DELETE FROM parents").wait_held()
        va1.freeze()
        wait_failed_over(quad, "va1")
    va1.thaw()

    # The reader had its lease, and wakes up on a node that has no followers left to wait for.
    with pytest.raises(psycopg.errors.TransactionResolutionUnknown):
        delete.result()
    for statement in (reader, orphaner):
        with pytest.raises(psycopg.OperationalError):
            statement.result()
    assert assert_sound(quad, table) == 1
    assert retry(sg1, f"SELECT count(*) FROM {table} JOIN parents USING (n)") == [(1,)]


def test_with_tolerate_2_two_nodes_can_fail_at_once(make_cluster):
    cluster = make_cluster({"here": ["a", "b", "c"]}, FAILOVER)
    cluster["a"].sql(f"SELECT tippy.set_policy('tolerate', '2'); CREATE TABLE t {COLUMNS}")
    wait_until(lambda: all(len(log["trusted"]) == 2 for log in logs(cluster).values()), "two trusted followers")
    for node in cluster:
        add_row(node, "t")

    cluster["a"].kill()
    cluster["b"].kill()
    wait_failed_over(cluster, "a", "b")
    assert len(retry(cluster["c"], "UPDATE t SET n = 1 RETURNING id")) == 3
    assert assert_sound(cluster, "t") == 3
    assert retry(cluster["a"], "SELECT sum(n) FROM t") == [(3,)]


def test_with_tolerate_0_a_commit_waits_for_nobody_and_only_take_over_promotes(make_cluster):
    cluster = make_cluster({"east": ["a"], "west": ["w"]}, FAILOVER)
    a, w = cluster
    a.sql(f"SELECT tippy.set_policy('tolerate', '0'); CREATE TABLE t {COLUMNS}")
    wait_until(lambda: not any(log["synchronous"] for log in logs(cluster).values()), "no synchronous follower")
    key = add_row(w, "t", 1)
    cluster.wait_for_replication()
    with stopped_process(w.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'tippy sender'")):
        w.sql("UPDATE t SET n = 2 WHERE id = %s", [key])
        w.kill()

    wait_until(lambda: a.value("SELECT state FROM tippy.nodes WHERE node = 'w'") == "down")
    assert logs(cluster)["w"]["phase"] == "serving"
    a.sql("SELECT tippy.take_over('west')")
    assert read(a, "t", key) == 1

    w.start()
    lost = "SELECT operation, contents->>'n' FROM tippy.lost_writes"
    assert wait_until(lambda: w.sql(lost), "the lost write") == [("update", "2")]
    assert read(w, "t", key) == 1


def test_a_region_of_one_node_among_three_fails_over_and_returns(make_cluster):
    cluster = settle(make_cluster({"east": ["e"], "north": ["n"], "west": ["w"]}, FAILOVER))
    e, n, w = cluster
    e.sql(f"CREATE TABLE t {COLUMNS}")
    for node in (e, n):
        add_row(node, "t")
    with Counter(e, "t", add_row(w, "t")) as counter:
        w.kill()
        wait_failed_over(cluster, "w")
        counter.wait_for_more()
        settle(cluster)
        counter.wait_for_more()
    counter.assert_nothing_lost()
    assert assert_sound(cluster, "t") == 3


def test_a_node_that_did_not_follow_its_heir_fetches_only_its_own_changes(make_cluster):
    cluster = settle(make_cluster({"singapore": ["sg1", "sg2", "sg3"], "virginia": ["va1"]}, FAILOVER))
    before = logs(cluster)
    name = next(name for name, log in before.items() if name not in before[log["trusted"][0]]["followers"])
    victim, heir = cluster[name], cluster[before[name]["trusted"][0]]
    heir.sql(f"CREATE TABLE t {COLUMNS}")
    for node in (victim, heir):
        node.sql(FILL.format("t"))
    changed, deleted, foreign = add_row(victim, "t"), add_row(victim, "t"), add_row(heir, "t")

    victim.kill()
    wait_failed_over(cluster, name)
    retry(heir, "UPDATE t SET n = 1 WHERE id IN (%s, %s)", [changed, foreign])
    heir.sql("DELETE FROM t WHERE id = %s", [deleted])
    since = heir.log_position()

    assert assert_sound(cluster, "t") == 4002
    assert retry(victim, "SELECT count(*), sum(n) FROM t") == [(4002, 2)]
    assert f'building a new copy on node "{name}"' not in heir.log(since)


def test_the_heir_can_fail_too(quad, table):
    key = add_row(quad["sg1"], table)
    quad["sg1"].kill()
    wait_failed_over(quad, "sg1")
    retry(quad["sg2"], f"UPDATE {table} SET n = 1")
    wait_until(lambda: is_protected(logs(quad)["sg2"], down=["sg1"]), "another follower to be trusted")
    quad["sg2"].kill()
    wait_failed_over(quad, "sg2")
    retry(quad["va2"], f"UPDATE {table} SET n = n + 1")

    assert assert_sound(quad, table) == 1
    assert read(quad["sg1"], table, key) == 2


def test_a_node_that_is_only_busy_keeps_its_shards(quad, table):
    epochs = {name: log["epoch"] for name, log in logs(quad).items()}

    # A machine that stalls takes all its nodes along, and none may blame another.
    with frozen_together(quad):
        time.sleep(3)
    work = [Background(node, "SELECT count(*) FROM generate_series(1, 2000000)") for node in quad]
    assert [job.result() for job in work] == [[(2000000,)]] * 4

    for node in quad:
        add_row(node, table)
    assert {name: log["epoch"] for name, log in logs(quad).items()} == epochs
