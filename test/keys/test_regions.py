"""tippy.write_region, tippy.random_uuid and tippy.advise()."""

import pytest

from keys.helpers import copy_in, primaries, remote_calls
from route.helpers import KEYED, fails_with


@pytest.mark.parametrize(
    "key", [KEYED, "id serial PRIMARY KEY", "id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "id int"]
)
def test_an_import_is_homed_in_another_region(nodes, key):
    nodes["sg1"].sql(f"CREATE TABLE t ({key}, v text UNIQUE) USING tippy")
    with nodes["sg1"].connect() as session:
        session.sql("SET tippy.write_region = virginia")
        session.sql("INSERT INTO t (v) VALUES ('one')")
        assert remote_calls(session, "INSERT INTO t (v) SELECT 'n' || generate_series(1, 1500)") < 30
        assert copy_in(session, "COPY t (v) FROM STDIN", range(500)) == 500
        with fails_with("23505"):
            session.sql("INSERT INTO t (v) VALUES ('one')")
        session.sql("UPDATE t SET v = 'stays' WHERE v = 'one'")
        session.sql("RESET tippy.write_region; INSERT INTO t (v) VALUES ('near')")
    nodes["va1"].sql("INSERT INTO t (v) VALUES ('own')")
    assert primaries(nodes, "t") == {"sg1": 1, "va1": 2002}
    if key == KEYED:
        assert nodes["sg2"].value("SELECT count(*) FROM t WHERE (tippy.origin(id)).region = 'virginia'") == 2002


def test_explicit_ids_are_imported_too(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id serial PRIMARY KEY) USING tippy")
    nodes["sg1"].sql("SET tippy.write_region = virginia; INSERT INTO t SELECT generate_series(100000, 199999, 1000)")
    assert primaries(nodes, "t") == {"va1": 100}


def test_an_unknown_region_is_refused(nodes, db):
    for target in (nodes["sg1"], db):
        with fails_with("22023"):
            target.sql("SET tippy.write_region = atlantis")
    nodes["sg1"].sql("CREATE TABLE t (n int) USING tippy")
    with fails_with("22023", "atlantis"):
        nodes["sg1"].sql("INSERT INTO t VALUES (1)", options="-c tippy.write_region=atlantis")


def test_random_uuids_can_opt_out_of_the_check(nodes):
    nodes["sg1"].sql("CREATE TABLE t (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), n int) USING tippy")
    with nodes["sg1"].connect() as session:
        assert remote_calls(session, "INSERT INTO t (n) VALUES (0)") > 0
        session.sql("ALTER TABLE t ALTER id TYPE tippy.random_uuid")
        assert remote_calls(session, "INSERT INTO t (n) VALUES (0)") == 0
        with fails_with("23505"):
            session.sql("INSERT INTO t SELECT * FROM t")
    nodes["va1"].sql("INSERT INTO t SELECT * FROM t ON CONFLICT (id) DO UPDATE SET n = 1")
    assert nodes["va1"].column("SELECT n FROM t") == [1, 1]


def test_advice(db):
    db.sql(
        f"""
        SET default_table_access_method = tippy;
        CREATE TABLE users (id serial PRIMARY KEY, email text UNIQUE, team int, UNIQUE (team, id));
        CREATE INDEX ON users (team);
        CREATE TABLE posts ({KEYED}, author int REFERENCES users);
        CREATE TABLE likes (post tippy.key REFERENCES posts ON DELETE CASCADE, who text, PRIMARY KEY (post, who));
        CREATE TABLE events (id uuid PRIMARY KEY, during int4range, EXCLUDE USING gist (during WITH &&));
        CREATE TABLE clicks (id tippy.random_uuid PRIMARY KEY);
        CREATE TRIGGER quiet BEFORE UPDATE ON clicks FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()
        """
    )

    def advice(table):
        return db.column("SELECT kind || ' ' || name FROM tippy.advise(%s)", [table])

    assert advice("likes") == []
    assert advice("posts") == ["foreign key posts_author_fkey"]
    assert advice("users") == [
        "unique users_email_key",
        "look-up users_email_key",
        "look-up users_team_idx",
        "foreign key posts_author_fkey",
    ]
    assert advice("events")[:3] == ["table public.events", "exclusion events_during_excl", "unique events_pkey"]
    assert "tippy.random_uuid" in db.value("SELECT advice FROM tippy.advise('events') WHERE kind = 'unique'")
    assert advice("clicks") == ["table public.clicks", "look-up clicks_pkey", "trigger quiet"]
    with fails_with("42809"):
        advice("users_id_seq")
