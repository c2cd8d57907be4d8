"""Fixtures for comparing tippy with heap, and for looking inside the access method."""

from pathlib import Path

import pytest

from am.helpers import NOISE
from harness import workspace


def use_access_method(database, method):
    database.sql(f"ALTER DATABASE {database.dbname} SET default_table_access_method = {method}")
    database.sql(NOISE)
    return database


@pytest.fixture
def tippy_db(db):
    """A database whose tables are tippy tables."""
    return use_access_method(db, "tippy")


@pytest.fixture
def heap_db(server, db):
    """Its twin, whose tables are heap tables."""
    twin = server.create_database(f"{db.dbname}_heap")
    yield use_access_method(twin, "heap")
    server.drop_database(twin.dbname)


@pytest.fixture(scope="session")
def probe():
    """SQL that declares the functions of probe.c."""
    library = workspace().build_module(Path(__file__).with_name("probe.c"))
    functions = {
        "share_tables() RETURNS void": "probe_share_tables",
        "announced() RETURNS text": "probe_announced",
        "copy_put(regclass, key uuid, serial bigint, contents record) RETURNS void": "probe_copy_put",
        "copy_delete(regclass, key uuid, serial bigint) RETURNS boolean": "probe_copy_delete",
        "copy_find(regclass, key uuid, serial bigint) RETURNS tid": "probe_copy_find",
        "locate_rows(regclass) RETURNS void": "probe_locate_rows",
        "spaces(database oid) RETURNS int": "probe_spaces",
        "lose_value(regclass, kind int) RETURNS void": "probe_lose_value",
        "skip_handles(blocks bigint) RETURNS void": "probe_skip_handles",
    }
    script = "".join(f"CREATE FUNCTION {f} AS '{library}', '{symbol}' LANGUAGE C;" for f, symbol in functions.items())
    return {"library": library, "functions": script}


@pytest.fixture(scope="session")
def tablespace(shared_server):
    """The name of a second tablespace on the shared server."""
    shared_server.sql("CREATE TABLESPACE elsewhere LOCATION ''", options="-c allow_in_place_tablespaces=on")
    return "elsewhere"
