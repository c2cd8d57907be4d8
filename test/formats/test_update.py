"""The manual's steps for upgrading a cluster, one node at a time."""

from failover.helpers import COLUMNS, FAILOVER, Counter, add_row, assert_sound, settle
from harness import workspace

UPDATE = """
    CREATE FUNCTION tippy.added() RETURNS int LANGUAGE sql RETURN 1;
    CREATE OR REPLACE VIEW tippy.nodes AS SELECT *, tippy.added() FROM tippy.list_nodes();
    CREATE MATERIALIZED VIEW tippy.more_bookkeeping USING heap AS SELECT 1 AS n;
    REVOKE ALL ON FUNCTION tippy.added FROM PUBLIC;
    COMMENT ON FUNCTION tippy.next_key IS 'changed';
"""


def test_a_rolling_upgrade_under_writes(make_cluster, cleanup):
    cluster = settle(make_cluster({"here": ["a", "b", "c"]}, FAILOVER))
    a, b, c = cluster
    version = a.value("SELECT extversion FROM pg_extension WHERE extname = 'tippy'")
    script = workspace().sharedir / f"extension/tippy--{version}--next.sql"
    script.write_text(UPDATE)
    cleanup.callback(script.unlink)
    a.sql(f"CREATE TABLE t {COLUMNS}")

    updated = set()
    for node, other in ((a, b), (b, c), (c, a)):
        with Counter(other, "t", add_row(node, "t")) as counter:
            node.restart()
            settle(cluster)
            node.sql("SET default_table_access_method = tippy; ALTER EXTENSION tippy UPDATE TO next")
            counter.wait_for_more()
        counter.assert_nothing_lost()
        updated.add(node.name)
        assert {member.name for member in cluster if member.value("SELECT to_regproc('tippy.added')")} == updated

    a.sql("ALTER TABLE t ADD later int")
    assert assert_sound(cluster, "t") == 3
