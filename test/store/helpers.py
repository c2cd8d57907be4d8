"""What the tests of the store share."""

import functools
from pathlib import Path

from psycopg import sql

from harness import workspace

HERE = Path(__file__).parent

PROBES = {
    "probe_put": "(bytea[], bytea[]) RETURNS void",
    "probe_get": "(bytea) RETURNS bytea",
    "probe_get_many": "(bytea[]) RETURNS TABLE (key bytea, data bytea)",
    "probe_scan": "(bytea, bytea, boolean) RETURNS TABLE (key bytea, data bytea)",
    "probe_delete": "(bytea[]) RETURNS void",
    "probe_delete_space": "(bytea) RETURNS void",
    "probe_spaces": "() RETURNS TABLE (key bytea, bytes bigint)",
    "probe_compact": "(oid) RETURNS void",
    "probe_shards": "(oid) RETURNS TABLE (first uuid, number integer, bytes bigint)",
}


@functools.cache
def module(name):
    return workspace().build_module(HERE / f"{name}.c")


def install_probes(database):
    for name, signature in PROBES.items():
        create = sql.SQL(f"CREATE FUNCTION {name}{signature} LANGUAGE c STRICT AS {{}}")
        database.sql(create.format(module("probe")))


def stat(database, name):
    return database.value(f"SELECT {name} FROM tippy.store_stats()")
