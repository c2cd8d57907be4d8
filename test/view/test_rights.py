"""A view runs as its owner, and what becomes of it when that role's rights change."""

import types

import psycopg
import pytest

from view.helpers import assert_equal, create_view, status, wait_for_view

MINE = {"mine": "SELECT f(n) FROM t"}


def test_a_view_has_its_owners_rights(joined):
    owner, stranger = f"{joined.dbname}_owner", f"{joined.dbname}_stranger"
    joined.sql(
        f"""CREATE ROLE {owner} LOGIN; CREATE ROLE {stranger} LOGIN; GRANT CREATE ON SCHEMA public TO {owner};
            GRANT SELECT (n) ON b TO {owner};
            CREATE FUNCTION who(int) RETURNS text LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN current_user; END';
            CREATE FUNCTION climb(int) RETURNS text LANGUAGE plpgsql IMMUTABLE
                AS $$ BEGIN RETURN set_config('role', 'postgres', false); END $$"""
    )
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="table b"):
        create_view(joined, "mine", "SELECT label FROM b", user=owner)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="table b"):
        create_view(joined, "mine", "SELECT label FROM b", user=owner, options="-c check_function_bodies=off")
    create_view(joined, "mine", "SELECT n, who(n) FROM b", user=owner)
    wait_for_view(joined, "mine")
    assert joined.column("SELECT DISTINCT who FROM mine") == [owner]

    create_view(joined, "climber", "SELECT climb(n) FROM b", user=owner)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="security-restricted"):
        wait_for_view(joined, "climber")
    for statement in ("TABLE mine", "SELECT tippy.drop_view('mine')", "REFRESH MATERIALIZED VIEW mine"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            joined.sql(statement, user=stranger)
    with pytest.raises(psycopg.errors.WrongObjectType):
        joined.sql("DELETE FROM mine")


@pytest.fixture
def roles(db):
    """The owner of the view reads the table as one of a team, and calls the function as its owner."""
    names = {role: f"{db.dbname}_{role}" for role in ("keeper", "team", "owner", "stranger")}
    db.sql("; ".join(f"CREATE ROLE {name} LOGIN" for name in names.values()))
    db.sql(
        """GRANT CREATE ON SCHEMA public TO {owner}; GRANT {team} TO {owner};
           CREATE TABLE t USING tippy AS SELECT 1 AS n; ALTER TABLE t OWNER TO {keeper}; GRANT SELECT ON t TO {team};
           CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n; ALTER FUNCTION f OWNER TO {owner};
           REVOKE ALL ON FUNCTION f FROM PUBLIC""".format(**names)
    )
    create_view(db, "mine", MINE["mine"], user=names["owner"])
    assert_equal(db, MINE)
    return types.SimpleNamespace(**names)


def test_ddl_that_would_cost_the_owner_a_right_is_refused(db, roles):
    owns_table = f"ALTER TABLE t OWNER TO {roles.owner}; REVOKE ALL ON t FROM {roles.team};"
    owns_database = f"""ALTER DATABASE {db.dbname} OWNER TO {roles.owner};
                        GRANT SELECT ON t TO pg_database_owner; REVOKE ALL ON t FROM {roles.team};"""
    for statement, why in [
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY", "row-level security"),
        (f"{owns_table} ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "row-level security"),
        (f"{owns_table} ALTER TABLE t OWNER TO {roles.keeper}", "table t"),
        (f"ALTER MATERIALIZED VIEW mine OWNER TO {roles.stranger}", "table t"),
        (f"ALTER TABLE mine OWNER TO {roles.keeper}", "function f"),
        (f"ALTER FUNCTION f OWNER TO {roles.keeper}", "function f"),
        (f"REASSIGN OWNED BY {roles.owner} TO {roles.stranger}", "table t"),
        (f"{owns_database} ALTER DATABASE {db.dbname} OWNER TO {roles.keeper}", "table t"),
    ]:
        with pytest.raises(psycopg.errors.DependentObjectsStillExist, match=f'(?s)"mine" would no longer work.*{why}'):
            db.sql(statement)
    with pytest.raises(psycopg.errors.DependentObjectsStillExist, match="materialized view mine"):
        db.sql(f"DROP ROLE {roles.owner}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="function f"):
        db.sql(
            f"GRANT CREATE ON SCHEMA public TO {roles.keeper}; SET LOCAL ROLE {roles.keeper};"
            f"SELECT tippy.create_view('other', '{MINE['mine']}')"
        )

    for harmless in (
        f"ALTER TABLE t OWNER TO {roles.stranger}",
        f"REASSIGN OWNED BY {roles.owner} TO {roles.stranger}",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
    ):
        db.sql(f"{harmless}; INSERT INTO t VALUES (2)")
        assert_equal(db, MINE)


def test_withdrawing_a_privilege_stops_the_view_until_it_is_given_back(db, roles):
    grant = "GRANT SELECT ON t TO {team}"
    for take, give, why in [
        ("REVOKE SELECT ON t FROM {team}", grant, "denied for table t"),
        ("DROP OWNED BY {team}", grant, "denied for table t"),
        ("REVOKE {team} FROM {owner}", "GRANT {team} TO {owner}", "denied for table t"),
        ("REVOKE ALL ON FUNCTION f FROM {owner}", "GRANT ALL ON FUNCTION f TO {owner}", "denied for function f"),
        (
            "REVOKE SELECT ON t FROM {team}; ALTER TABLE t ENABLE ROW LEVEL SECURITY; " + grant,
            "ALTER ROLE {owner} BYPASSRLS",
            "row-level security",
        ),
        ("ALTER ROLE {owner} NOBYPASSRLS", "ALTER TABLE t DISABLE ROW LEVEL SECURITY", "row-level security"),
    ]:
        db.sql(take.format(**vars(roles)))
        db.sql("INSERT INTO t SELECT max(n) + 1 FROM t")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match=why):
            wait_for_view(db, "mine", user=roles.owner)
        assert db.value("SELECT max(f) FROM mine") == db.value("SELECT max(n) - 1 FROM t")
        assert status(db, "mine", user=roles.stranger) == ("stopped", "only the view's owner may see why")
        db.sql(give.format(**vars(roles)))
        assert_equal(db, MINE)


@pytest.mark.parametrize("options", [[], ["--use-set-session-authorization"]])
def test_a_restore_may_grant_the_owners_rights_last(db, roles, server, cleanup, options):
    db.sql("ALTER TABLE t OWNER TO postgres")
    copy = server.create_database(f"{db.dbname}_copy", extension=False)
    cleanup.callback(server.drop_database, copy.dbname)
    copy.sql("GRANT CREATE ON SCHEMA public TO PUBLIC")
    copy.psql(db.run("pg_dump", *options).stdout)
    assert assert_equal(copy, MINE) == {"mine"}
    assert copy.value("SELECT matviewowner FROM pg_matviews WHERE matviewname = 'mine'") == roles.owner
