"""Finding, creating and dropping the tables that are collections."""

import secrets
from collections.abc import Callable
from typing import TypeVar

import bson
from psycopg.pq.abc import PGresult

from ._connection import Connection, value
from ._deadlines import Deadline, Patience
from ._failures import CONFLICTS, DUPLICATE, LOCKED, MISSING, Code, StatementError, failure
from ._names import Table, identifier, literal
from ._pool import Pool
from ._query import Document, Query

T = TypeVar("T")

# The name of a collection's primary key is this and a random token.
PRIMARY_KEY = "$id_"

CHANGE_SECONDS = 60

# Other statements queue behind a change that waits for a lock, so it waits briefly and often.  With tippy as the
# default, a new schema is made on all nodes.
BEGIN_CHANGE = "BEGIN; SET LOCAL lock_timeout = '2s'; SET LOCAL default_table_access_method = tippy"

# What a change gets when another client has just made or dropped the same thing.
OVERTAKEN = (*CONFLICTS, *MISSING, LOCKED, "42P06", "42P07", "42710", "42704")

# Any table with a column that tippy.doc_id() generates.
COLLECTIONS = """
    pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace AND c.oid IN (
        SELECT a.adrelid FROM pg_catalog.pg_attrdef a JOIN pg_catalog.pg_depend d ON d.objid = a.oid
        WHERE d.classid = 'pg_attrdef'::regclass AND d.refclassid = 'pg_proc'::regclass
            AND d.refobjid = 'tippy.doc_id(jsonb)'::regprocedure)
"""


class Catalog:
    def __init__(self, connection: Connection, deadline: Deadline) -> None:
        self.connection = connection
        self.deadline = deadline

    def script(self, statements: str) -> PGresult:
        return self.connection.script(statements, self.deadline)

    def rows(self, query: str) -> list[list[str]]:
        result = self.script(query)
        return [[value(result, i, j).decode() for j in range(result.nfields)] for i in range(result.ntuples)]

    def databases(self) -> list[str]:
        name = whole_name("nspname", "n.oid", "pg_namespace")
        return sorted(name for [name] in self.rows(f"SELECT DISTINCT {name} FROM {COLLECTIONS}"))

    def collections(self, schema: str, filter: Document) -> list[str]:
        name = whole_name("relname", "c.oid", "pg_class")
        query = Query(bson.DEFAULT_CODEC_OPTIONS)
        statement = f"""
            SELECT {name} FROM {COLLECTIONS} AND nspname = {literal(schema)}
            WHERE tippy.doc_match(jsonb_build_object('name', {name}, 'type', 'collection'), {query.document(filter)})
        """
        result = self.connection.run(statement, query.parameters, self.deadline)
        return sorted(value(result, row).decode() for row in range(result.ntuples))

    def exists(self, table: Table) -> bool:
        """Raises an error if something else has the collection's name."""
        found = self.rows(
            f"SELECT r.oid IN (SELECT c.oid FROM {COLLECTIONS}) FROM pg_catalog.pg_class r"
            f" WHERE r.oid = to_regclass({literal(table.sql)})"
            # A table needs its name for a type as well.  PostgreSQL would move an array type out of its way.
            " UNION ALL SELECT false FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = typnamespace"
            f" WHERE (nspname, typname) = ({literal(table.schema)}, {literal(table.name)}) AND typrelid = 0"
            " AND NOT EXISTS (SELECT FROM pg_catalog.pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid)"
        )
        if ["f"] in found:
            raise failure(Code.NamespaceExists, f"{table.sql} is not a collection; choose another name")
        return bool(found)

    def create(self, table: Table) -> bool:
        """Returns false if it is there already."""
        if self.exists(table):
            return False

        # IF NOT EXISTS would ask for the privilege to create schemas in any case.
        schema = identifier(table.schema)
        if not self.rows(f"SELECT FROM pg_catalog.pg_namespace WHERE nspname = {literal(table.schema)}"):
            # CREATE SCHEMA takes the name on its own node before it waits its turn, so rivals would block each other.
            provisional = identifier("$" + secrets.token_hex(12))
            self.script(f"CREATE SCHEMA {provisional}")
            self.script(f"ALTER SCHEMA {provisional} RENAME TO {schema}")
            if table.schema != table.database:
                self.script(f"COMMENT ON SCHEMA {schema} IS {literal(table.database)}")
        self.script(f"""
            CREATE TABLE {table.sql} (
                id bytea GENERATED ALWAYS AS (tippy.doc_id(doc)) STORED
                    CONSTRAINT {identifier(PRIMARY_KEY + secrets.token_hex(12))} PRIMARY KEY,
                doc jsonb NOT NULL
            ) USING tippy
        """)
        self.record_name(table)
        return True

    def record_name(self, table: Table) -> None:
        if table.name != table.collection:
            self.script(f"COMMENT ON TABLE {table.sql} IS {literal(table.collection)}")


def whole_name(column: str, oid: str, catalog: str) -> str:
    return f"coalesce(CASE WHEN {column} LIKE '%$%' THEN obj_description({oid}, '{catalog}') END, {column}::text)"


def consult(pool: Pool, deadline: Deadline, action: Callable[[Catalog], T]) -> T:
    """Run "action" on a connection of its own, apart from any session's transaction."""
    connection = pool.take_extra(deadline)
    try:
        return action(Catalog(connection, deadline))
    except StatementError as error:
        raise error.translated() from error
    finally:
        pool.give_back_extra(connection)


def change(pool: Pool, deadline: Deadline, action: Callable[[Catalog], T]) -> T:
    """Like consult(), in a transaction.  If a rival gets in the way, "action" runs again, and must look afresh."""

    def insist(catalog: Catalog) -> T:
        patience = Patience(CHANGE_SECONDS, deadline)
        while True:
            try:
                catalog.script(BEGIN_CHANGE)
                outcome = action(catalog)
                catalog.script("COMMIT")
                return outcome
            except StatementError as error:
                in_catalog = error.sqlstate == DUPLICATE and error.constraint.startswith("pg_")
                if not (in_catalog or error.sqlstate in OVERTAKEN):
                    raise
                if not catalog.connection.idle:
                    catalog.script("ROLLBACK")
                if not patience.pause():
                    raise

    return consult(pool, deadline, insist)
