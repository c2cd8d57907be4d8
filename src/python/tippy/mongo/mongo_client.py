"""The client of one server, or of a cluster through any of its nodes."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from bson.codec_options import CodecOptions, TypeRegistry
from psycopg.conninfo import conninfo_to_dict
from pymongo import WriteConcern
from pymongo.errors import ConfigurationError
from pymongo.read_concern import ReadConcern

from ._catalog import Catalog, consult
from ._configuration import Configuration, HasOptions, Host, ReadMode
from ._failures import refuse
from ._pool import Pool
from .client_session import ClientSession, SessionOptions, TransactionOptions, transaction_of
from .command_cursor import DocumentType
from .database import Database

T = TypeVar("T")


class MongoClient(HasOptions, Generic[DocumentType]):
    """Any thread may use it, and so may a forked child.  It connects when first used, whatever "connect" says.

    "host" is a libpq string or URI, a mongodb:// URI, or one or more of "host[:port]".  The further keywords are
    PyMongo's and libpq's, such as dbname.  What none of them gives comes from libpq's environment variables.
    """

    def __init__(
        self,
        host: Host = None,
        port: int | None = None,
        document_class: type[DocumentType] | None = None,
        tz_aware: bool | None = None,
        connect: bool | None = None,
        type_registry: TypeRegistry | None = None,
        **kwargs: Any,
    ) -> None:
        codec = {"document_class": document_class, "tz_aware": tz_aware, "type_registry": type_registry}
        configuration = Configuration(host, port, kwargs | {name: v for name, v in codec.items() if v is not None})
        self._options = configuration.options
        self._pool = Pool(configuration)
        weakref.finalize(self, self._pool.close)

    @property
    def address(self) -> tuple[str, int]:
        return self._consult(None, lambda catalog: catalog.connection.address)

    def server_info(self, session: ClientSession | None = None) -> dict[str, Any]:
        """The version is that of the MongoDB whose rules tippy follows."""
        query = "SELECT extversion, current_setting('server_version') FROM pg_extension WHERE extname = 'tippy'"
        [[tippy, postgresql]] = self._consult(session, lambda catalog: catalog.rows(query))
        return {"version": "8.0.0", "versionArray": [8, 0, 0, 0], "tippy": tippy, "postgresql": postgresql, "ok": 1.0}

    def get_database(
        self,
        name: str | None = None,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> Database[DocumentType]:
        if name is None and (name := self._pool.configuration.default_database) is None:
            raise ConfigurationError("No default database defined")
        return Database(self, name, codec_options, read_preference, write_concern, read_concern)

    def get_default_database(self, default: str | None = None, *args: Any, **kwargs: Any) -> Database[DocumentType]:
        """The database in a mongodb:// URI.  The further arguments are those of get_database()."""
        return self.get_database(self._pool.configuration.default_database or default, *args, **kwargs)

    def list_database_names(self, session: ClientSession | None = None, comment: Any = None) -> list[str]:
        return self._consult(session, Catalog.databases)

    def drop_database(
        self, name_or_database: str | Database[Any], session: ClientSession | None = None, comment: Any = None
    ) -> None:
        """Drops the collections.  The schema stays, with whatever else it holds."""
        database = self[name_or_database.name if isinstance(name_or_database, Database) else name_or_database]
        for name in database.list_collection_names(session):
            database[name].drop(session, comment)

    def start_session(
        self,
        causal_consistency: bool | None = None,
        default_transaction_options: TransactionOptions | None = None,
        snapshot: bool | None = False,
    ) -> ClientSession:
        refuse(snapshot=snapshot or None)
        return ClientSession(self, SessionOptions(causal_consistency, default_transaction_options))

    def close(self) -> None:
        self._pool.close()

    def _consult(self, session: ClientSession | None, action: Callable[[Catalog], T]) -> T:
        if session is not None:
            transaction_of(session, self)
        return consult(self._pool, self._pool.deadline(), action)

    def __getitem__(self, name: str) -> Database[DocumentType]:
        return Database(self, name)

    def __getattr__(self, name: str) -> Database[DocumentType]:
        if name.startswith("_"):
            raise AttributeError(f"MongoClient has no attribute {name!r}; for a database of that name, use []")
        return Database(self, name)

    __iter__ = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        given = conninfo_to_dict(self._pool.configuration.conninfo)
        shown = [f"{name}={given[name]!r}" for name in ("host", "port", "dbname", "user") if name in given]
        return f"MongoClient({', '.join(shown)})"


class HyperDatabase(Database[dict[str, Any]]):
    """HyperDex's way in: the database "db", with a client of its own.  The arguments are MongoClient's."""

    def __init__(self, host: Host = None, port: int | None = None, **kwargs: Any) -> None:
        super().__init__(MongoClient(host, port, **kwargs), "db")

    def close(self) -> None:
        self.client.close()
