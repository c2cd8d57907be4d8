"""A collection's indexes.

Each is a GIN index, which serves filters and has MongoDB's description as its
comment.  A unique one also has a B-tree.  That holds one key for a document, so
when an array first turns up, it gives way to a table of keys that a trigger
keeps.  The names of all these start with the GIN index's.
"""

import dataclasses
import json
from typing import Any

import bson
from bson import json_util
from pymongo.errors import OperationFailure

from ._catalog import Catalog
from ._connection import value
from ._failures import Code, StatementError, failure, refuse, unsupported
from ._names import Table, digest, identifier, literal
from ._query import Document, Query, check_path

ID_INDEX: Document = {"v": 2, "key": {"_id": 1}, "name": "_id_"}
PREFIX = "$index_"
UNIQUE = "_unique"
KEYS = "_keys"
MOST_FIELDS = 32


@dataclasses.dataclass
class Index:
    table: Table
    relation: str
    description: dict[str, Any]
    has_key_table: bool = False

    @property
    def paths(self) -> list[str]:
        return list(self.description["key"])

    def each_path(self, function: str, operator_class: str = "") -> str:
        return ", ".join(f"tippy.{function}(doc, {literal(path)}) {operator_class}" for path in self.paths)

    def covered(self, catalog: Catalog) -> str:
        """A literal of the filter for the documents that the index covers."""
        filter = self.description.get("partialFilterExpression", {})
        if self.description.get("sparse"):
            filter = {"$or": [{path: {"$exists": True}} for path in self.paths]}
        query = Query(bson.DEFAULT_CODEC_OPTIONS)
        encoded = query.document(filter)
        statement = f"SELECT {encoded}::text, tippy.doc_match('{{}}', {encoded})"
        return literal(value(catalog.connection.run(statement, query.parameters, catalog.deadline)).decode())

    def create(self, catalog: Catalog) -> None:
        covered = self.covered(catalog)
        comment = json_util.dumps(self.description | {"key": list(self.description["key"].items())})
        catalog.script(f"""
            CREATE INDEX {identifier(self.relation)} ON {self.table.sql}
                USING gin ({self.each_path("doc_keys", "tippy.doc_keys_ops")}) WITH (fastupdate = off);
            COMMENT ON INDEX {self.table.beside(self.relation)} IS {literal(comment)}
        """)
        if not self.description.get("unique"):
            return
        partial = "" if covered == literal("{}") else f"WHERE tippy.doc_match(doc, {covered})"
        try:
            catalog.script(f"""
                SAVEPOINT scalars;
                CREATE UNIQUE INDEX {identifier(self.relation + UNIQUE)} ON {self.table.sql}
                    ({self.each_path("doc_key")}) {partial}
            """)
        except StatementError as error:
            if not error.met_array:
                raise
            catalog.script("ROLLBACK TO scalars")
            self.create_key_table(catalog)

    def create_key_table(self, catalog: Catalog) -> None:
        covered = self.covered(catalog)
        keys = self.relation + KEYS
        paths = ", ".join(map(literal, self.paths))
        keep = f"EXECUTE FUNCTION tippy.doc_keep_unique({literal(keys)}, {covered}, {paths})"
        for statement in [
            f"CREATE TABLE {self.table.beside(keys)}"
            f" (key bytea CONSTRAINT {identifier(self.relation + UNIQUE)} PRIMARY KEY) USING tippy",
            f"CREATE TRIGGER {identifier(self.relation)} AFTER INSERT OR UPDATE OR DELETE ON {self.table.sql}"
            f" FOR EACH ROW {keep}",
            f"CREATE TRIGGER {identifier(keys)} AFTER TRUNCATE ON {self.table.sql} {keep}",
            f"INSERT INTO {self.table.beside(keys)} SELECT unnest(tippy.doc_unique_keys(doc, ARRAY[{paths}]))"
            f" FROM {self.table.sql} WHERE tippy.doc_match(doc, {covered})",
        ]:
            catalog.script(statement)

        # The trigger runs as the writer.
        for [writer] in catalog.rows(f"""
            SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
            FROM pg_catalog.pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
            WHERE oid = {literal(self.table.sql)}::regclass
                AND privilege_type IN ('INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
        """):
            catalog.script(f"GRANT SELECT, INSERT, DELETE ON {self.table.beside(keys)} TO {writer}")

    def drop(self, catalog: Catalog) -> None:
        catalog.script(f"DROP INDEX {self.table.beside(self.relation)}")
        if self.has_key_table:
            for trigger in (self.relation, self.relation + KEYS):
                catalog.script(f"DROP TRIGGER {identifier(trigger)} ON {self.table.sql}")
            catalog.script(f"DROP TABLE {self.table.beside(self.relation + KEYS)}")
        elif self.description.get("unique"):
            catalog.script(f"DROP INDEX {self.table.beside(self.relation + UNIQUE)}")


def indexes(catalog: Catalog, table: Table) -> list[Index]:
    """All but the one on _id, oldest first."""
    found = []
    for relation, comment, has_key_table in catalog.rows(f"""
        SELECT c.relname, d.description,
            EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = i.indrelid AND tgname = c.relname)
        FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
            JOIN pg_catalog.pg_description d ON d.objoid = c.oid AND d.classoid = 'pg_class'::regclass
        WHERE i.indrelid = to_regclass({literal(table.sql)}) AND starts_with(c.relname, {literal(PREFIX)})
        ORDER BY c.oid
    """):
        # The key is stored as pairs, since a path might otherwise be taken for a tag of Extended JSON.
        description = json_util.loads(comment)
        found.append(Index(table, relation, description | {"key": dict(description["key"])}, has_key_table == "t"))
    return found


def descriptions(catalog: Catalog, table: Table) -> list[Document]:
    return [ID_INDEX, *(index.description for index in indexes(catalog, table))] if catalog.exists(table) else []


def describe(request: Document) -> dict[str, Any]:
    """Check an IndexModel's document, and return the index as list_indexes() shows it."""
    options = dict(request)
    description = {"v": 2, "key": dict(options.pop("key")), "name": options.pop("name")}
    for path, direction in description["key"].items():
        if isinstance(direction, str):
            raise unsupported(f"{direction} indexes", "use ASCENDING")
        if "$**" in path:
            raise unsupported("wildcard indexes", "name the fields")
        if not isinstance(direction, int) or isinstance(direction, bool) or direction == 0:
            raise failure(Code.CannotCreateIndex, f"the direction of {path!r} in an index must be 1 or -1")
        if not all(name and not name.startswith("$") for name in path.replace(".$id", ".id").split(".")):
            raise failure(Code.CannotCreateIndex, f"a name in the path {path!r} is empty or starts with '$'")
        check_path(path)
    if len(description["key"]) > MOST_FIELDS:
        raise failure(13103, f"an index can have at most {MOST_FIELDS} fields")
    if not isinstance(description["name"], str) or description["name"] in ("", "*"):
        raise failure(Code.CannotCreateIndex, f"an index cannot have the name {description['name']!r}")

    # MongoDB has given "background" no meaning since 4.2.
    options.pop("background", None)
    description |= {name: True for name in ("unique", "sparse") if options.pop(name, False)}
    if (partial := options.pop("partialFilterExpression", None)) is not None:
        if "sparse" in description:
            raise failure(Code.CannotCreateIndex, "an index cannot be both sparse and partial")
        description["partialFilterExpression"] = bson.decode(bson.encode(partial))
    refuse(**options)
    if description["key"] == ID_INDEX["key"] and len(description) > len(ID_INDEX):
        raise failure(Code.InvalidIndexSpecificationOption, "the index on _id takes no options")
    return description


def is_new(description: Document, existing: list[Document]) -> bool:
    """Raises an error if it is at odds with an index that exists."""

    def meaning(index: Document) -> str:
        return json.dumps([index["key"], index.get("unique"), index.get("sparse")]) + json_util.dumps(
            index.get("partialFilterExpression"), sort_keys=True
        )

    if description["key"] == ID_INDEX["key"]:
        return False
    for other in existing:
        same_name, same_meaning = other["name"] == description["name"], meaning(other) == meaning(description)
        if same_name and same_meaning:
            return False
        if same_name:
            raise failure(Code.IndexKeySpecsConflict, f"the index {other['name']} has other keys or options: {other}")
        if same_meaning:
            raise failure(Code.IndexOptionsConflict, f"the index exists under the name {other['name']}")
    return True


def create(catalog: Catalog, table: Table, wanted: list[dict[str, Any]]) -> None:
    catalog.create(table)
    for description in wanted:
        if is_new(description, descriptions(catalog, table)):
            # Rivals choose the same name, so one of them fails and looks again.  It outlasts a renaming of the table.
            [[primary_key]] = catalog.rows(
                f"SELECT conname FROM pg_catalog.pg_constraint WHERE conrelid = {literal(table.sql)}::regclass"
                " AND contype = 'p'"
            )
            try:
                Index(table, PREFIX + digest(primary_key + description["name"]), description).create(catalog)
            except StatementError as error:
                if error.code != Code.DuplicateKey or error.constraint.startswith("pg_"):
                    raise
                raise duplicate(table, description) from error


def admit_arrays(catalog: Catalog, table: Table, error: StatementError) -> bool:
    """Give tables of keys to the unique indexes on the path that "error" names.  Returns whether there are any."""
    if catalog.rows(
        f"SELECT FROM pg_catalog.pg_class WHERE oid = to_regclass({literal(table.sql)})"
        " AND NOT pg_has_role(relowner, 'USAGE')"
    ):
        cure = "have the collection's owner write the first array, which rebuilds the index"
        raise failure(error.code, f"{error}; {cure}")

    # A rival may be doing the same.
    catalog.script(f"LOCK TABLE {table.sql}")
    unique = [index for index in indexes(catalog, table) if index.description.get("unique")]

    # A message has only the start of a long path.
    named = [index for index in unique if any(f'"{path}"'[:40] in str(error) for path in index.paths)]
    for index in named:
        if not index.has_key_table:
            catalog.script(f"DROP INDEX {table.beside(index.relation + UNIQUE)}")
            index.create_key_table(catalog)
    return bool(named)


def drop(catalog: Catalog, table: Table, name: str) -> None:
    """The name "*" stands for all that can be dropped."""
    if not catalog.exists(table):
        return
    if name == ID_INDEX["name"]:
        raise failure(Code.InvalidOptions, "cannot drop the index on _id")
    chosen = [index for index in indexes(catalog, table) if name in ("*", index.description["name"])]
    if not chosen and name != "*":
        raise failure(Code.IndexNotFound, f"the collection {table} has no index {name!r}")
    for index in chosen:
        index.drop(catalog)


def drop_collection(catalog: Catalog, table: Table) -> None:
    if catalog.exists(table):
        key_tables = [table.beside(index.relation + KEYS) for index in indexes(catalog, table) if index.has_key_table]
        catalog.script(f"DROP TABLE {', '.join([table.sql, *key_tables])}")


def violated(catalog: Catalog, table: Table, constraint: str) -> Document | None:
    """The description of the index that a constraint belongs to."""
    return next((i.description for i in indexes(catalog, table) if i.relation + UNIQUE == constraint), None)


def duplicate(table: Table, description: Document, document: Document | None = None) -> OperationFailure:
    """Programs look for "E11000" and for the index's name in the message."""
    message = f"E11000 duplicate key error collection: {table} index: {description['name']}"
    details: dict[str, Any] = {"keyPattern": dict(description["key"])}
    if document is not None and (key := key_of(document, description)) is not None:
        details["keyValue"] = key
        message += f" dup key: {key}"
    return failure(Code.DuplicateKey, message, **details)


def key_of(document: Document, description: Document) -> dict[str, Any] | None:
    """None if an array gives the document several."""
    key = {}
    for path in description["key"]:
        found: Any = document
        for name in path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
            if isinstance(found, list):
                return None
        key[path] = found
    return key
