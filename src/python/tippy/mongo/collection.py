"""A collection, with the calls of PyMongo's."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn

import bson
from bson.codec_options import CodecOptions
from bson.raw_bson import RawBSONDocument
from pymongo import IndexModel, ReadPreference, ReturnDocument, WriteConcern, common
from pymongo.errors import BulkWriteError, DuplicateKeyError, OperationFailure, WriteError
from pymongo.read_concern import ReadConcern
from pymongo.results import BulkWriteResult, DeleteResult, InsertManyResult, InsertOneResult, UpdateResult

from . import _indexes
from ._bulk import Bulk
from ._call import Call
from ._catalog import Catalog
from ._configuration import HasOptions, ReadMode
from ._failures import Code, failure, refuse
from ._names import Table, identifier, literal
from ._pipeline import compile_pipeline
from ._pool import Stream
from ._query import Document, Keys, Projection, Query, has_plain_id, projection_of, sort_of
from ._writes import Change, Delete, Replace, Update, insert_one, new_document
from .client_session import ClientSession, transaction_of
from .command_cursor import DEFAULT_BATCH_SIZE, CommandCursor, DocumentType
from .cursor import Cursor

if TYPE_CHECKING:
    from .database import Database

__all__ = ["Collection", "ReturnDocument"]


class Collection(HasOptions, Generic[DocumentType]):
    """Any thread may use it.  Its table is created by the first call that needs it.

    There are no validators, so bypass_document_validation is always met.
    """

    def __init__(
        self,
        database: "Database[DocumentType]",
        name: str,
        *,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> None:
        self._database = database
        self._client = database.client
        self._table = Table(database.name, name)
        self._options = database._options.override(codec_options, read_preference, write_concern, read_concern)

    @property
    def name(self) -> str:
        return self._table.collection

    @property
    def full_name(self) -> str:
        return str(self._table)

    @property
    def table_name(self) -> str:
        """The collection's table, quoted for SQL."""
        return self._table.sql

    @property
    def database(self) -> "Database[DocumentType]":
        return self._database

    def with_options(
        self,
        codec_options: "CodecOptions[Any] | None" = None,
        read_preference: ReadMode | None = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> "Collection[Any]":
        other = Collection(self._database, self.name)
        other._options = self._options.override(codec_options, read_preference, write_concern, read_concern)
        return other

    def insert_one(
        self,
        document: DocumentType | RawBSONDocument,
        bypass_document_validation: bool | None = None,
        session: ClientSession | None = None,
        comment: Any = None,
    ) -> InsertOneResult:
        call = self._write(session, comment)
        new = new_document(call, document)
        insert_one(call, new)
        return InsertOneResult(None if isinstance(document, RawBSONDocument) else new.document["_id"], True)

    def insert_many(
        self,
        documents: Iterable[DocumentType | RawBSONDocument],
        ordered: bool = True,
        bypass_document_validation: bool | None = None,
        session: ClientSession | None = None,
        comment: Any = None,
    ) -> InsertManyResult:
        if not isinstance(documents, Iterable) or isinstance(documents, Mapping) or not documents:
            raise TypeError("documents must be a non-empty list")
        bulk = Bulk(self._write(session, comment), ordered)
        ids = []
        for document in documents:
            bulk.add_insert(document)
            if not isinstance(document, RawBSONDocument):
                ids.append(document["_id"])
        bulk.run()
        return InsertManyResult(ids, True)

    def bulk_write(
        self,
        requests: Sequence[Any],
        ordered: bool = True,
        bypass_document_validation: bool | None = None,
        session: ClientSession | None = None,
        comment: Any = None,
        let: Document | None = None,
    ) -> BulkWriteResult:
        refuse(let=let)
        bulk = Bulk(self._write(session, comment), ordered)
        for request in common.validate_list("requests", requests):
            if not hasattr(request, "_add_to_bulk"):
                raise TypeError(f"{request!r} is not a valid request")
            request._add_to_bulk(bulk)
        return BulkWriteResult(bulk.run(), True)

    def replace_one(
        self,
        filter: Document,
        replacement: Document,
        upsert: bool = False,
        bypass_document_validation: bool | None = None,
        collation: Any = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        sort: Document | None = None,
        comment: Any = None,
    ) -> UpdateResult:
        refuse(collation=collation, hint=hint, let=let)
        return updated(Replace(self._write(session, comment), filter, replacement, upsert, sort_of(sort)))

    def update_one(
        self,
        filter: Document,
        update: Document | Sequence[Document],
        upsert: bool = False,
        bypass_document_validation: bool | None = None,
        collation: Any = None,
        array_filters: Sequence[Document] | None = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        sort: Document | None = None,
        comment: Any = None,
    ) -> UpdateResult:
        refuse(collation=collation, hint=hint, let=let)
        call = self._write(session, comment)
        return updated(Update(call, filter, update, upsert, False, sort_of(sort), array_filters))

    def update_many(
        self,
        filter: Document,
        update: Document | Sequence[Document],
        upsert: bool = False,
        array_filters: Sequence[Document] | None = None,
        bypass_document_validation: bool | None = None,
        collation: Any = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
    ) -> UpdateResult:
        refuse(collation=collation, hint=hint, let=let)
        return updated(Update(self._write(session, comment), filter, update, upsert, True, None, array_filters))

    def delete_one(
        self,
        filter: Document,
        collation: Any = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
    ) -> DeleteResult:
        refuse(collation=collation, hint=hint, let=let)
        return DeleteResult({"n": Delete(self._write(session, comment), filter).run(), "ok": 1.0}, True)

    def delete_many(
        self,
        filter: Document,
        collation: Any = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
    ) -> DeleteResult:
        refuse(collation=collation, hint=hint, let=let)
        return DeleteResult({"n": Delete(self._write(session, comment), filter, many=True).run(), "ok": 1.0}, True)

    def find_one_and_delete(
        self,
        filter: Document,
        projection: Projection | None = None,
        sort: Keys | None = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
        **kwargs: Any,
    ) -> DocumentType | None:
        call = self._command(session, comment, hint=hint, let=let, **kwargs)
        found: DocumentType | None = Delete(call, filter, sort=sort_of(sort)).returning(projection_of(projection))
        return found

    def find_one_and_replace(
        self,
        filter: Document,
        replacement: Document,
        projection: Projection | None = None,
        sort: Keys | None = None,
        upsert: bool = False,
        return_document: bool = ReturnDocument.BEFORE,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
        **kwargs: Any,
    ) -> DocumentType | None:
        call = self._command(session, comment, hint=hint, let=let, **kwargs)
        return self._returning(Replace(call, filter, replacement, upsert, sort_of(sort)), projection, return_document)

    def find_one_and_update(
        self,
        filter: Document,
        update: Document | Sequence[Document],
        projection: Projection | None = None,
        sort: Keys | None = None,
        upsert: bool = False,
        return_document: bool = ReturnDocument.BEFORE,
        array_filters: Sequence[Document] | None = None,
        hint: Keys | None = None,
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
        **kwargs: Any,
    ) -> DocumentType | None:
        call = self._command(session, comment, hint=hint, let=let, **kwargs)
        change = Update(call, filter, update, upsert, False, sort_of(sort), array_filters)
        return self._returning(change, projection, return_document)

    def _returning(self, change: Change, projection: Projection | None, after: bool) -> DocumentType | None:
        if not isinstance(after, bool):
            raise TypeError("return_document must be ReturnDocument.BEFORE or ReturnDocument.AFTER")
        found: DocumentType | None = change.returning(projection_of(projection), after)
        return found

    def find(self, *args: Any, **kwargs: Any) -> Cursor[DocumentType]:
        """The arguments are those of Cursor."""
        return Cursor(self, *args, **kwargs)

    def find_one(self, filter: Any = None, *args: Any, **kwargs: Any) -> DocumentType | None:
        """A filter that is not a mapping is an _id."""
        if filter is not None and not isinstance(filter, Mapping):
            filter = {"_id": filter}
        return Cursor(self, filter, *args, **kwargs).limit(1).try_next()

    def count_documents(
        self, filter: Document, session: ClientSession | None = None, comment: Any = None, **kwargs: Any
    ) -> int:
        window = [{f"${name}": kwargs.pop(name)} for name in ("skip", "limit") if name in kwargs]
        pipeline = [{"$match": filter}, *window, {"$count": "n"}]
        call = self._command(session, comment, **kwargs)
        rows = call.select(lambda query, table: compile_pipeline(query, table, pipeline)).rows
        return int(bson.decode(rows[0])["n"]) if rows else 0

    def estimated_document_count(self, comment: Any = None, **kwargs: Any) -> int:
        """The count is exact, and takes a scan."""
        return self.count_documents({}, None, comment, **kwargs)

    def distinct(
        self,
        key: str,
        filter: Document | None = None,
        session: ClientSession | None = None,
        comment: Any = None,
        hint: Keys | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        if not isinstance(key, str):
            raise TypeError(f"key must be an instance of str, not {type(key)}")
        if "\0" in key:
            raise failure(31032, "the key of distinct() cannot contain the null character")

        def build(query: Query, table: str) -> str:
            query.reusable = False
            return (
                "SELECT DISTINCT ON (tippy.doc_value_key(v)) tippy.doc_to_bson(jsonb_build_object('v', v))"
                f" FROM {table}, tippy.doc_values(doc, {literal(key)}) AS v {query.where(filter)}"
                " ORDER BY tippy.doc_value_key(v), id"
            )

        call = self._command(session, comment, hint=hint, **kwargs)
        return [call.decode(row)["v"] for row in call.select(build).rows]

    def aggregate(
        self,
        pipeline: Sequence[Document],
        session: ClientSession | None = None,
        let: Document | None = None,
        comment: Any = None,
        **kwargs: Any,
    ) -> CommandCursor[DocumentType]:
        common.validate_list("pipeline", pipeline)
        cursor: CommandCursor[DocumentType] = CommandCursor(
            self, None, session, kwargs.pop("batchSize", None) or 0, kwargs.get("maxTimeMS")
        )

        # A sort that needs the disk always uses it.
        if kwargs.get("allowDiskUse"):
            del kwargs["allowDiskUse"]
        cursor._stream = self._command(session, comment, let=let, **kwargs).select(
            lambda query, table: compile_pipeline(query, table, pipeline), cursor._batch_size or DEFAULT_BATCH_SIZE
        )
        return cursor

    def create_index(self, keys: Keys, session: ClientSession | None = None, comment: Any = None, **kwargs: Any) -> str:
        milliseconds = kwargs.pop("maxTimeMS", None)
        return self.create_indexes([IndexModel(keys, **kwargs)], session, comment, maxTimeMS=milliseconds)[0]

    def create_indexes(
        self, indexes: Sequence[IndexModel], session: ClientSession | None = None, comment: Any = None, **kwargs: Any
    ) -> list[str]:
        if not all(isinstance(index, IndexModel) for index in common.validate_list("indexes", indexes)):
            raise TypeError("indexes must be instances of IndexModel")
        wanted = [_indexes.describe(index.document) for index in indexes]
        call = self._command(session, comment, **kwargs)

        # Programs ask for their indexes at every start, which must not cost a lock.
        existing = call.consult(lambda catalog: _indexes.descriptions(catalog, self._table))
        if not existing or any(_indexes.is_new(description, existing) for description in wanted):
            call.refuse_in_transaction("create an index")
            call.change(lambda catalog: _indexes.create(catalog, self._table, wanted))
        return [description["name"] for description in wanted]

    def drop_index(
        self, index_or_name: Keys, session: ClientSession | None = None, comment: Any = None, **kwargs: Any
    ) -> None:
        name = index_or_name if isinstance(index_or_name, str) else IndexModel(index_or_name).document["name"]
        call = self._command(session, comment, **kwargs)
        call.refuse_in_transaction("drop an index")
        call.drain_cursors()
        call.change(lambda catalog: _indexes.drop(catalog, self._table, name))

    def drop_indexes(self, session: ClientSession | None = None, comment: Any = None, **kwargs: Any) -> None:
        self.drop_index("*", session, comment, **kwargs)

    def list_indexes(
        self, session: ClientSession | None = None, comment: Any = None
    ) -> CommandCursor[MutableMapping[str, Any]]:
        found = self._call(session, comment).consult(lambda catalog: _indexes.descriptions(catalog, self._table))
        ordered = self.with_options(CodecOptions(bson.SON))
        return CommandCursor(ordered, Stream([bson.encode(description) for description in found]), session)

    def index_information(self, session: ClientSession | None = None, comment: Any = None) -> dict[str, Any]:
        return {
            index.pop("name"): dict(index, key=list(index["key"].items()))
            for index in self.list_indexes(session, comment)
        }

    def drop(
        self, session: ClientSession | None = None, comment: Any = None, encrypted_fields: Document | None = None
    ) -> None:
        call = self._command(session, comment, encrypted_fields=encrypted_fields)
        call.refuse_in_transaction("drop a collection")
        call.end_cursors()
        call.change(lambda catalog: _indexes.drop_collection(catalog, self._table))

    def rename(
        self, new_name: str, session: ClientSession | None = None, comment: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        target = self._database[new_name]
        drop_target = kwargs.pop("dropTarget", False)

        def rename(catalog: Catalog) -> None:
            if not catalog.exists(self._table):
                raise failure(Code.NamespaceNotFound, f"the collection {self._table} does not exist")
            if target == self:
                raise failure(Code.IllegalOperation, "cannot rename a collection to its own name")
            if drop_target:
                _indexes.drop_collection(catalog, target._table)
            elif catalog.exists(target._table):
                raise failure(Code.NamespaceExists, f"the collection {target._table} exists")
            catalog.script(f"ALTER TABLE {self._table.sql} RENAME TO {identifier(target._table.name)}")
            catalog.record_name(target._table)

        call = self._command(session, comment, **kwargs)
        call.refuse_in_transaction("rename a collection")
        call.end_cursors()
        if drop_target:
            target._call(None).end_cursors()
        call.change(rename)
        return {"ok": 1.0}

    def insert(self, doc_or_docs: Any, continue_on_error: bool = False, **kwargs: Any) -> Any:
        """The call of PyMongo 3: returns the _id, or a list of them."""
        collection = self._older(kwargs)
        if isinstance(doc_or_docs, Mapping):
            return collection.insert_one(doc_or_docs).inserted_id
        try:
            return collection.insert_many(doc_or_docs, not continue_on_error).inserted_ids
        except BulkWriteError as error:
            last = error.details["writeErrors"][-1]
            kind = DuplicateKeyError if last["code"] == Code.DuplicateKey else WriteError
            raise kind(last["errmsg"], last["code"], last) from None

    def save(self, to_save: MutableMapping[str, Any], **kwargs: Any) -> Any:
        """The call of PyMongo 3: inserts or replaces the document, and returns its _id."""
        common.validate_is_document_type("to_save", to_save)
        if "_id" not in to_save:
            return self.insert(to_save, **kwargs)
        key = to_save["_id"]
        self._older(kwargs).replace_one({"_id": key if has_plain_id(to_save) else {"$eq": key}}, to_save, True)
        return key

    def update(
        self, spec: Document, document: Document, upsert: bool = False, *, multi: bool = False, **kwargs: Any
    ) -> Document | None:
        """The call of PyMongo 3: a document without operators is a replacement."""
        common.validate_is_mapping("document", document)
        collection = self._older(kwargs)
        if multi:
            return collection.update_many(spec, document, upsert).raw_result
        if next(iter(document), "").startswith("$"):
            return collection.update_one(spec, document, upsert).raw_result
        return collection.replace_one(spec, document, upsert).raw_result

    def remove(self, spec_or_id: Any = None, multi: bool = True, **kwargs: Any) -> Document:
        """The call of PyMongo 3: without an argument, it deletes all documents."""
        filter = {} if spec_or_id is None else spec_or_id if isinstance(spec_or_id, Mapping) else {"_id": spec_or_id}
        collection = self._older(kwargs)
        return (collection.delete_many(filter) if multi else collection.delete_one(filter)).raw_result

    def _older(self, options: dict[str, Any]) -> "Collection[Any]":
        """The older calls take a write concern as keywords."""
        if not options:
            return self
        concern = {name: options.pop(name) for name in ("w", "wtimeout", "j", "fsync") if name in options}
        refuse(**options)
        return self.with_options(write_concern=WriteConcern(**concern))

    def _call(
        self,
        session: ClientSession | None,
        comment: Any = None,
        milliseconds: int | None = None,
        kind: type[OperationFailure] = OperationFailure,
    ) -> Call:
        transaction = None if session is None else transaction_of(session, self._client)
        options = self._options

        # A copy may lack what the session has seen or written on another connection.
        if session and session.options.causal_consistency and options.read_preference.mode:
            options = options.override(None, ReadPreference.PRIMARY, None, None)
        return Call(self._client._pool, self._table, options, transaction, comment, milliseconds, kind)

    def _write(self, session: ClientSession | None, comment: Any) -> Call:
        return self._call(session, comment, None, WriteError)

    def _command(self, session: ClientSession | None, comment: Any, **options: Any) -> Call:
        """For the calls that take the options of MongoDB's commands."""
        milliseconds = options.pop("maxTimeMS", None)
        refuse(**options)
        return self._call(session, comment, milliseconds)

    def __getitem__(self, name: str) -> "Collection[DocumentType]":
        other = self._database[f"{self.name}.{name}"]
        other._options = self._options
        return other

    def __getattr__(self, name: str) -> "Collection[DocumentType]":
        if name.startswith("_"):
            raise AttributeError(f"Collection has no attribute {name!r}; for a collection of that name, use []")
        return self[name]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"tippy.mongo has no method {self.name.rpartition('.')[2]}()")

    def __bool__(self) -> NoReturn:
        raise NotImplementedError("a Collection is neither true nor false; compare it with None")

    __iter__ = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collection) and (self._database, self.name) == (other._database, other.name)

    def __hash__(self) -> int:
        return hash((self._database, self.name))

    def __repr__(self) -> str:
        return f"Collection({self._database!r}, {self.name!r})"


def updated(change: Change) -> UpdateResult:
    return UpdateResult(change.run().raw_result(), True)
