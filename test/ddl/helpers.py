"""Compare the schemas of servers."""

import contextlib
import re

import psycopg
import pytest

ROLES = ["alice", "bob", 'o\'d "d"; --']

# One of everything that a definition can hold, and that a table can need.
EVERYTHING = r"""
CREATE SCHEMA "we ""ird""; --" AUTHORIZATION alice;
CREATE SCHEMA private;
GRANT USAGE ON SCHEMA "we ""ird""; --" TO bob WITH GRANT OPTION;
CREATE TYPE private.mood AS ENUM ('sad', 'it''s \ ok', 'happy');
ALTER TYPE private.mood ADD VALUE 'meh' AFTER 'sad';
COMMENT ON TYPE private.mood IS 'how it''s going';
CREATE FUNCTION private.is_short(text) RETURNS boolean IMMUTABLE RETURN length($1) < 100;
CREATE DOMAIN private.label AS varchar(200) COLLATE "C" DEFAULT 'none' NOT NULL CHECK (private.is_short(VALUE));
CREATE DOMAIN private.handle AS text;
ALTER DOMAIN private.handle ADD CONSTRAINT later CHECK (VALUE <> 'x') NOT VALID;
CREATE TYPE private.pair AS (gone int, mood private.mood, since date);
ALTER TYPE private.pair DROP ATTRIBUTE gone;
CREATE FUNCTION private.stamp() RETURNS trigger LANGUAGE plpgsql SET work_mem = '1MB'
    AS $f$ BEGIN NEW.note := '$function$'; RETURN NEW; END $f$;
REVOKE ALL ON FUNCTION private.stamp() FROM PUBLIC;
CREATE TABLE "we ""ird""; --"."Ta'ble.\" (
    gone int,
    id tippy.key PRIMARY KEY WITH (fillfactor = 70) DEFAULT tippy.next_key(),
    "co""l); --" private.label,
    pairs private.pair[],
    at timestamptz DEFAULT '2020-02-03 04:05:06+07',
    ratio float8 DEFAULT 0.1::float8 CHECK (ratio >= 0),
    twice float8 GENERATED ALWAYS AS (ratio * 2) STORED,
    note text COLLATE "C",
    UNIQUE NULLS NOT DISTINCT (note, ratio) INCLUDE (at)
) USING tippy WITH (autovacuum_vacuum_threshold = 7, toast.autovacuum_enabled = false);
SET search_path = "we ""ird""; --";
ALTER TABLE "Ta'ble.\" DROP COLUMN gone, ALTER note SET STORAGE EXTERNAL, ALTER note SET STATISTICS 5,
    ALTER note SET (n_distinct = 3), ALTER note SET COMPRESSION pglz, ADD CHECK (ratio < 9) NOT VALID,
    ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, REPLICA IDENTITY USING INDEX "Ta'ble.\_pkey",
    CLUSTER ON "Ta'ble.\_pkey";
CREATE INDEX by_note ON "Ta'ble.\" (lower(note) text_pattern_ops DESC) WHERE ratio > 1;
ALTER INDEX by_note ALTER COLUMN 1 SET STATISTICS 9;
CREATE TRIGGER "st amp" BEFORE INSERT ON "Ta'ble.\" FOR EACH ROW WHEN (NEW.ratio > 5) EXECUTE FUNCTION private.stamp();
ALTER TABLE "Ta'ble.\" ENABLE ALWAYS TRIGGER "st amp";
CREATE TABLE public.members (name text, sample "Ta'ble.\", handle private.handle) USING tippy;
CREATE FUNCTION public.is_sound(public.members) RETURNS boolean IMMUTABLE RETURN $1.name <> '';
ALTER TABLE public.members ADD CHECK (public.is_sound(members));
CREATE POLICY "mem bers" ON "Ta'ble.\" AS RESTRICTIVE FOR UPDATE TO bob, "o'd ""d""; --"
    USING (note IN (SELECT name FROM public.members)) WITH CHECK (ratio > 0);
ALTER TABLE "Ta'ble.\" OWNER TO "o'd ""d""; --";
GRANT SELECT, UPDATE (note) ON "Ta'ble.\" TO bob WITH GRANT OPTION;
SET ROLE bob;
GRANT SELECT ON "Ta'ble.\" TO alice;
RESET ROLE;
COMMENT ON TABLE "Ta'ble.\" IS E'two\nlines \\ ''';
COMMENT ON COLUMN "Ta'ble.\".note IS 'column';
COMMENT ON INDEX by_note IS 'index';
COMMENT ON TRIGGER "st amp" ON "Ta'ble.\" IS 'trigger';
COMMENT ON POLICY "mem bers" ON "Ta'ble.\" IS 'policy';
COMMENT ON CONSTRAINT "Ta'ble.\_pkey" ON "Ta'ble.\" IS 'constraint';
RESET search_path;
"""


def create_roles(server):
    for role in ROLES:
        server.sql(psycopg.sql.SQL("CREATE ROLE {} LOGIN").format(psycopg.sql.Identifier(role)))


def dump(database, *options):
    """The schema as pg_dump prints it, less the lines that differ from run to run."""
    text = database.run("pg_dump", "--schema-only", *options).stdout
    return [line for line in text.splitlines() if line and not line.startswith(("\\restrict", "\\unrestrict"))]


def definitions(database, *options):
    """The same, less the casts and parentheses that show whether a node parsed an expression or was sent it."""
    return [re.sub(r"[()]|::text(\[\])?", "", line) for line in dump(database, *options)]


def assert_same(databases, *options):
    first, *others = (dump(database, *options) for database in databases)
    for other in others:
        assert other == first
    return first


def everywhere(cluster, query, params=None):
    """The one value that the query has on every node."""
    first, *others = (node.value(query, params) for node in cluster)
    assert others == [first] * len(others)
    return first


def assert_copies_match(cluster, table):
    """Check that every node, of at most three, holds all of a table's rows, and return them as sorted text."""
    cluster.wait_for_replication()
    held = [sorted(node.sql("SELECT * FROM tippy.held_rows(%s)", [table])) for node in cluster]
    assert held == [held[0]] * len(held)
    rows = everywhere(cluster, f"SELECT array_agg(r::text) FROM (SELECT * FROM {table} r ORDER BY r::text) r")
    assert len(held[0]) == len(rows)
    return rows


def nodes_with(cluster, relation):
    return [node.name for node in cluster if node.value("SELECT to_regclass(%s) IS NOT NULL", [relation])]


@contextlib.contextmanager
def fails(sqlstate, match=None):
    with pytest.raises(psycopg.Error, match=match) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate, caught.value


def outcome(node, statement):
    try:
        node.sql(statement)
    except psycopg.Error as error:
        return error.sqlstate
    return "ok"
