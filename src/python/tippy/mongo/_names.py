"""A database is a schema, and a collection is a table in it.

Each has its own name if PostgreSQL can give it that.  Otherwise the name is
shortened and gets "$" and a digest, and the object's comment has the whole of
it.  Names that contain "$" get the same, so no two come out alike, and those
that start with "$" are left for indexes.
"""

import hashlib

from pymongo.errors import InvalidName

LONGEST = 63
DIGEST_LENGTH = 24


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def fitted(kind: str, name: str, reserved: bool = False) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be an instance of str, not {type(name)}")
    if not name or "\0" in name:
        raise InvalidName(f"{kind} names can neither be empty nor contain the null character")
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise InvalidName(f"the {kind} name {name!r} is not valid Unicode") from None
    if len(encoded) <= LONGEST and "$" not in name and not reserved:
        return name
    start = encoded[: LONGEST - DIGEST_LENGTH - 2].decode(errors="ignore")
    return f"_{start}${digest(name)}"


def schema_name(database: str) -> str:
    reserved = isinstance(database, str) and (database.startswith("pg_") or database in ("tippy", "information_schema"))
    return fitted("database", database, reserved)


class Table:
    def __init__(self, database: str, collection: str) -> None:
        self.database = database
        self.collection = collection
        self.schema = schema_name(database)
        self.name = fitted("collection", collection)
        self.sql = self.beside(self.name)

    def __str__(self) -> str:
        return f"{self.database}.{self.collection}"

    def beside(self, name: str) -> str:
        """SQL for a relation in the same schema."""
        return f"{identifier(self.schema)}.{identifier(name)}"
