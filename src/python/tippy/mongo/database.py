"""One of MongoDB's databases, which is a schema of PostgreSQL's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn

from bson.codec_options import CodecOptions
from pymongo import WriteConcern
from pymongo.errors import CollectionInvalid
from pymongo.read_concern import ReadConcern

from ._configuration import HasOptions, ReadMode
from ._failures import Code, failure, refuse
from ._names import schema_name
from ._query import Document
from .client_session import ClientSession
from .collection import Collection
from .command_cursor import DocumentType

if TYPE_CHECKING:
    from .mongo_client import MongoClient

# The commands with which programs see whether the server is there.
GREETINGS: dict[str, Document] = {"ping": {}, "hello": {"isWritablePrimary": True}, "ismaster": {"ismaster": True}}


class Database(HasOptions, Generic[DocumentType]):
    def __init__(
        self,
        client: "MongoClient[DocumentType]",
        name: str,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> None:
        self._client = client
        self._name = name
        self._schema = schema_name(name)
        self._options = client._options.override(codec_options, read_preference, write_concern, read_concern)

    @property
    def client(self) -> "MongoClient[DocumentType]":
        return self._client

    @property
    def name(self) -> str:
        return self._name

    def with_options(
        self,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> "Database[Any]":
        other = Database(self._client, self._name)
        other._options = self._options.override(codec_options, read_preference, write_concern, read_concern)
        return other

    def get_collection(
        self,
        name: str,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> Collection[Any]:
        return self[name].with_options(codec_options, read_preference, write_concern, read_concern)

    def create_collection(
        self,
        name: str,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
        session: ClientSession | None = None,
        check_exists: bool | None = True,
        **kwargs: Any,
    ) -> Collection[Any]:
        collection = self.get_collection(name, codec_options, read_preference, write_concern, read_concern)
        call = collection._command(session, kwargs.pop("comment", None), **kwargs)
        if not call.change(lambda catalog: catalog.create(call.table)) and check_exists:
            raise CollectionInvalid(f"collection {name} already exists")
        return collection

    def drop_collection(
        self,
        name_or_collection: str | Collection[Any],
        session: ClientSession | None = None,
        comment: Any = None,
        encrypted_fields: Document | None = None,
    ) -> dict[str, Any]:
        name = name_or_collection.name if isinstance(name_or_collection, Collection) else name_or_collection
        self[name].drop(session, comment, encrypted_fields)
        return {"ok": 1.0}

    def list_collection_names(
        self, session: ClientSession | None = None, filter: Document | None = None, comment: Any = None, **kwargs: Any
    ) -> list[str]:
        """A filter sees each collection's name and type."""
        refuse(**kwargs)
        if others := (filter or {}).keys() - {"name", "type"}:
            refuse(**{f"filter[{name!r}]": True for name in others})
        return self._client._consult(session, lambda catalog: catalog.collections(self._schema, filter or {}))

    def command(
        self, command: str | Document, value: Any = 1, *, session: ClientSession | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Only ping, hello and isMaster."""
        name, *options = command if isinstance(command, Mapping) else [command]
        if name.lower() not in GREETINGS:
            raise failure(Code.CommandNotFound, f"tippy does not support the command {name!r}")
        refuse(**kwargs, **dict.fromkeys(options, True))
        self._client._consult(session, lambda catalog: catalog.script("SELECT"))
        return {**GREETINGS[name.lower()], "ok": 1.0}

    def __getitem__(self, name: str) -> Collection[DocumentType]:
        return Collection(self, name)

    def __getattr__(self, name: str) -> Collection[DocumentType]:
        if name.startswith("_"):
            raise AttributeError(f"Database has no attribute {name!r}; for a collection of that name, use []")
        return Collection(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"tippy.mongo has no method {self._name}()")

    def __bool__(self) -> NoReturn:
        raise NotImplementedError("a Database is neither true nor false; compare it with None")

    __iter__ = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Database) and (self._client, self._name) == (other._client, other._name)

    def __hash__(self) -> int:
        return hash((self._client, self._name))

    def __repr__(self) -> str:
        return f"Database({self._client!r}, {self._name!r})"
