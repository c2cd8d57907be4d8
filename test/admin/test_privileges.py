"""Who may use tippy's own objects does not depend on the installer's default privileges."""

import pytest

ALLOWED = """
    SELECT oid::regprocedure::text FROM pg_proc
    WHERE pronamespace = 'tippy'::regnamespace AND has_function_privilege('own', oid, 'EXECUTE')
    UNION ALL
    SELECT privilege || ' ' || oid::regclass FROM pg_class, unnest('{SELECT, INSERT, TRIGGER}'::text[]) AS privilege
    WHERE relnamespace = 'tippy'::regnamespace AND has_table_privilege('own', oid, privilege)
    UNION ALL
    SELECT oid::regtype::text FROM pg_type
    WHERE typnamespace = 'tippy'::regnamespace AND typtype = 'd' AND has_type_privilege('own', oid, 'USAGE')
    UNION ALL
    SELECT privilege FROM unnest('{USAGE, CREATE}'::text[]) AS privilege
    WHERE has_schema_privilege('own', 'tippy', privilege)
"""


@pytest.mark.parametrize("change", ["GRANT ALL ON {} TO own, PUBLIC", "REVOKE ALL ON {} FROM PUBLIC"])
def test_default_privileges_change_nothing(make_server, change):
    server = make_server()
    server.sql("CREATE ROLE own")
    database = server.create_database("app", extension=False)
    for kind in ("FUNCTIONS", "TABLES", "TYPES", "SCHEMAS"):
        database.sql(f"ALTER DEFAULT PRIVILEGES {change.format(kind)}")
    database.sql("CREATE EXTENSION tippy")

    allowed = set(database.column(ALLOWED))
    assert allowed == set(server.column(ALLOWED))
    assert {"USAGE", "tippy.key", "tippy.next_key()"} <= allowed
    assert not {"CREATE", "tippy.serve(bytea)", "SELECT tippy.lost_writes"} & allowed
