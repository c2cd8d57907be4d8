"""tippy's own bookkeeping stays out of what users publish."""

import psycopg
import pytest

from harness import wait_until


def test_a_server_without_tippy_follows_all_tables(db, make_server):
    db.sql("CREATE TABLE notes (id int PRIMARY KEY) USING tippy; INSERT INTO notes VALUES (1)")
    db.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    assert db.column("SELECT tablename FROM pg_publication_tables") == ["notes"]

    plain = make_server({"shared_preload_libraries": None}, extension=False)
    plain.sql("CREATE TABLE notes (id int PRIMARY KEY)")
    plain.sql(f"CREATE SUBSCRIPTION follower CONNECTION '{db.conninfo}' PUBLICATION everything")
    db.sql("INSERT INTO notes VALUES (2)")
    wait_until(lambda: plain.column("SELECT id FROM notes ORDER BY id") == [1, 2], "the subscriber to catch up")
    wait_until(lambda: plain.value("SELECT srsubstate FROM pg_subscription_rel") == "r", "the first copy to end")
    plain.sql("DROP SUBSCRIPTION follower")


def test_the_bookkeeping_cannot_be_refreshed(db):
    names = db.column("SELECT matviewname FROM pg_matviews WHERE schemaname = 'tippy'")
    assert "membership" in names
    for name in names:
        with pytest.raises(psycopg.errors.FeatureNotSupported):
            db.sql(f"REFRESH MATERIALIZED VIEW tippy.{name}")
