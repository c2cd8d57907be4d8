"""Every trigger fires once, and sees what it would on one server."""

from constraint.helpers import copy_in

LOG_ROW = """
CREATE FUNCTION log_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO log VALUES (concat_ws(' ', TG_NAME, TG_OP, OLD, NEW,
                                      CASE TG_WHEN WHEN 'AFTER' THEN (SELECT sum(n) FROM t) END));
    IF TG_WHEN = 'BEFORE' AND TG_LEVEL = 'ROW' AND TG_OP <> 'DELETE' THEN
        NEW.n := NEW.n + 1;
        RETURN CASE WHEN NEW.name <> 'skipped' THEN NEW END;
    END IF;
    RETURN OLD;
END $$
"""

LOG_TABLES = """
CREATE FUNCTION log_tables() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        INSERT INTO log SELECT concat('old ', string_agg(o::text, ' ' ORDER BY name)) FROM old_rows o;
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO log SELECT concat('new ', string_agg(n::text, ' ' ORDER BY name)) FROM new_rows n;
    END IF;
    RETURN NULL;
END $$
"""

EVENTS = "INSERT OR UPDATE OR DELETE ON t"


def test_triggers_fire_as_on_one_server(twins):
    twins.define(
        "CREATE TABLE log (line text)",
        "CREATE TABLE owners (name text PRIMARY KEY)",
        "CREATE TABLE t (id tippy.key, name text UNIQUE, n int, owner text REFERENCES owners ON DELETE CASCADE)",
        LOG_ROW,
        LOG_TABLES,
        *(
            f"CREATE TRIGGER {when}_{level} {when} {EVENTS} FOR EACH {level} EXECUTE FUNCTION log_row()"
            for when in ("before", "after")
            for level in ("row", "statement")
        ),
        "CREATE TRIGGER of_n AFTER UPDATE OF n ON t FOR EACH ROW WHEN (NEW.n > 3) EXECUTE FUNCTION log_row()",
        f"CREATE CONSTRAINT TRIGGER late AFTER {EVENTS} INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION log_row()",
        "CREATE TRIGGER emptied AFTER TRUNCATE ON t EXECUTE FUNCTION log_row()",
        *(
            f"CREATE TRIGGER all_{event} AFTER {event} ON t REFERENCING {tables} EXECUTE FUNCTION log_tables()"
            for event, tables in [
                ("insert", "NEW TABLE new_rows"),
                ("update", "OLD TABLE old_rows NEW TABLE new_rows"),
                ("delete", "OLD TABLE old_rows"),
            ]
        ),
    )
    keys = {name: twins.key(name) for name in twins.sessions}
    rows = ", ".join(f"({key}, '{name}', 1, 'o')" for name, key in keys.items())
    twins.succeed("va2", "INSERT INTO owners VALUES ('o')")

    def check(*statements):
        twins.succeed("sg1", *statements, "TABLE t")
        assert twins.succeed("sg2", "DELETE FROM log RETURNING line")

    check(f"INSERT INTO t VALUES {rows}, ({keys['va1']}, 'skipped', 1, NULL)")
    check("UPDATE t SET n = n + 1")
    check(f"UPDATE t SET owner = owner WHERE id = {keys['va1']}")
    check(f"UPDATE t SET id = {keys['va2']} WHERE name IN ('sg1', 'va1')")
    check("DELETE FROM t WHERE false")
    check("BEGIN", "UPDATE t SET n = 0 WHERE name = 'va2'", "DELETE FROM t WHERE name = 'va2'", "COMMIT")
    check(f"INSERT INTO t VALUES {rows} ON CONFLICT (name) DO UPDATE SET n = excluded.n")
    check(
        "MERGE INTO t USING (VALUES ('va1'), ('va2'), ('new')) AS s (name) ON s.name = t.name"
        " WHEN MATCHED AND s.name = 'va1' THEN DELETE WHEN MATCHED THEN UPDATE SET n = 7"
        f" WHEN NOT MATCHED THEN INSERT VALUES ({keys['sg2']}, s.name, 1)"
    )
    copied = [(key, f"copied to {name}", 1, "o") for name, key in keys.items()]
    assert copy_in(twins["sg1"], "t", copied) == copy_in(twins.heap, "t", copied) == "COPY 4"
    check()
    check("DELETE FROM owners")
    check("TRUNCATE t")
