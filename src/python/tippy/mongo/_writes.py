"""Inserts, updates and deletes.

Each change is one statement, which locks its documents and checks the filter
again on their newest versions, so none is lost.  A statement that changed
nothing does not tell why: nothing matched, the document was already as wanted,
or a rival came first.  A second one looks, and in the last case all starts over.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import bson
from bson.raw_bson import RawBSONDocument
from psycopg.pq.abc import PGresult
from pymongo import common
from pymongo.errors import DuplicateKeyError
from pymongo.write_concern import validate_boolean

from . import _indexes
from ._call import Call
from ._connection import value
from ._deadlines import Patience
from ._failures import Code, failure, unsupported
from ._operators import for_the_server, is_positional
from ._query import Document, Query, Sort, encode, has_plain_id, is_by_id, key_of, order_by

TRUE = b"\1"

# After meeting a duplicate this often and still matching nothing, an upsert is at odds with a document, not racing it.
UPSERT_RACES = 2

ATTEMPTS_WITHOUT_PAUSE = 10


class NewDocument(NamedTuple):
    document: Document
    encoded: bytes
    fresh: bool  # its _id was made just now, so no other node can have it


def new_document(call: Call, document: Any) -> NewDocument:
    """Gives the caller's document an _id if it has none."""
    common.validate_is_document_type("document", document)
    if fresh := "_id" not in document:
        if isinstance(document, RawBSONDocument):
            document = dict(document)
        document["_id"] = bson.ObjectId()
    return NewDocument(document, encode(document, call.options.codec), fresh)


def insert_one(call: Call, new: NewDocument) -> None:
    query = call.query()
    statement = f"INSERT INTO {call.table.sql} (doc) VALUES {row_of(query, new)}"

    # Plain inserts of one key on two nodes wait for each other until the deadlock is noticed.  With ON CONFLICT one
    # wins at once.  The others need a plain insert only to learn the index, or to end their transaction.
    if not new.fresh:
        if count(call.insert(f"{statement} ON CONFLICT DO NOTHING", query, new.encoded)):
            return
        key = {"_id": new.document["_id"]}
        if is_by_id(key) and not call.transaction and Selection(call, key).look():
            raise call.duplicate(_indexes.ID_INDEX, new.encoded)
    call.insert(statement, query, new.encoded)


def insert_all(call: Call, batch: Sequence[NewDocument]) -> bool:
    """Inserts none, and returns false, if any of them is at fault."""
    query = call.query()
    query.reusable = False
    rows = ", ".join(row_of(query, new) for new in batch)
    return call.try_insert(f"INSERT INTO {call.table.sql} (doc) VALUES {rows}", query)


def row_of(query: Query, new: NewDocument) -> str:
    document = query.encoded(new.encoded)
    return f"(tippy.doc_fresh({document}))" if new.fresh else f"({document})"


class Selection:
    """The documents that a filter picks: all of them, or the first in some order."""

    def __init__(self, call: Call, filter: Document, many: bool = False, sort: Sort | None = None) -> None:
        common.validate_is_mapping("filter", filter)
        self.call = call
        self.table = call.table.sql
        self.query = call.query()
        self.many = many
        self.by_id = is_by_id(filter)
        self.filter = self.query.document(filter)
        self.matching = self.query.matching(filter, self.filter)

        # A statement without a subquery is sent whole to the node that has the row.
        self.first = "" if many or has_plain_id(filter) else f"{order_by(sort or [])} LIMIT 1"
        self.rows = self._first_row(sort or []) if self.first else self.matching

    def _first_row(self, sort: Sort) -> str:
        """If a rival changes the first document, it must still match, and keep its place in the order."""
        keys = ", ".join(["id", *(key_of(*key) for key in sort)])
        first = f"SELECT {keys} FROM {self.table} WHERE {self.matching} {self.first}"
        return f"({keys}) = ({first}) AND tippy.doc_recheck(doc, {self.filter})"

    def attempts(self) -> Iterator[int]:
        """Numbers the attempts at a change, and raises an error if they seem not to end."""
        yield from range(ATTEMPTS_WITHOUT_PAUSE)
        patience = Patience(self.call.pool.configuration.selection_seconds, self.call.deadline)
        while patience.pause():
            yield ATTEMPTS_WITHOUT_PAUSE
        cause = "other writers kept coming first, or a trigger or policy of the table holds the change back"
        raise failure(Code.WriteConflict, f"could not change the document: {cause}")

    def look(self, condition: str = "true", check: str = "true") -> bool | None:
        """Whether the first document meets a condition, or None if there is none."""
        statement = f"SELECT {condition} FROM {self.table} WHERE {check} AND {self.matching} {self.first or 'LIMIT 1'}"
        result = self.call.run(statement, self.query)
        if result is None:
            self.call.check(f"SELECT tippy.doc_match('{{}}', {self.filter}), {check}", self.query)
        return value(result) == TRUE if result and result.ntuples else None


class Delete(Selection):
    def run(self) -> int:
        return count(self._delete("", self.query))

    def returning(self, projection: Document | None) -> Any:
        query = self.query.copy()
        result = self._delete(f"RETURNING {query.projected(projection)}", query)
        return self.call.decode(value(result)) if result and result.ntuples else None

    def _delete(self, returning: str, query: Query) -> PGresult | None:
        for _ in self.attempts():
            result = self.call.run(f"DELETE FROM {self.table} WHERE {self.rows} {returning}", query, writes=True)
            if count(result) or (result and not self.first) or not self.look():
                break
        return result


@dataclasses.dataclass
class Outcome:
    matched: int = 0
    modified: int = 0
    upserted: Document | None = None  # has the _id

    def raw_result(self) -> dict[str, Any]:
        result = {"n": self.matched, "nModified": self.modified, "ok": 1.0, "updatedExisting": self.matched > 0}
        return result if self.upserted is None else result | {"n": 1, "upserted": self.upserted["_id"]}


class Change(Selection):
    """An update or a replacement.  The subclasses supply the SQL."""

    upsert: bool
    changed: str  # the new document
    changes: str  # whether that differs from the old
    check = "true"  # raises the errors that need no document
    inserts_unasked = False  # an upsert's insert can do no harm where there is a match, so it need not look first

    def upserted(self, fallback: str) -> str:
        raise NotImplementedError

    def run(self) -> Outcome:
        update = f"UPDATE {self.table} SET doc = {self.changed} WHERE {self.rows} AND {self.changes}"
        for attempt in self.attempts():
            unchanged = self._count_unchanged() if self.many else 0
            modified = count(self.call.run(update, self.query, writes=True))
            if modified or unchanged:
                return Outcome(modified + unchanged, modified)
            if self.inserts_unasked and (outcome := self._upsert(attempt)):
                return outcome
            would_change = self.look(self.changes, self.check)
            if would_change is False and not self.many:
                return Outcome(matched=1)
            if would_change is None and not self.upsert:
                break
            if would_change is None and (outcome := self._upsert(attempt)):
                return outcome
        return Outcome()

    def _upsert(self, attempt: int) -> Outcome | None:
        if (inserted := self._insert(attempt, {"_id": 1})) is None:
            return None
        return Outcome(upserted=self.call.decode_as_dict(inserted))

    def returning(self, projection: Document | None, after: bool) -> Any:
        query = self.query.copy()
        update = f"UPDATE {self.table} SET doc = {self.changed}"
        if after:
            update += f" WHERE {self.rows} RETURNING {query.projected(projection)}"
        else:
            before = query.projected(projection, "(SELECT doc FROM chosen)")
            chosen = f"SELECT id, doc FROM {self.table} WHERE {self.rows} FOR UPDATE"
            row = "id = (SELECT id FROM chosen)" if self.first else f"{self.rows} AND EXISTS (SELECT FROM chosen)"
            update = f"WITH chosen AS MATERIALIZED ({chosen}) {update} WHERE {row} RETURNING {before}"
        for attempt in self.attempts():
            result = self.call.run(update, query, writes=True)
            if result and result.ntuples:
                return self.call.decode(value(result))
            if self.look(check=self.check) is None:
                if not self.upsert:
                    break
                if (inserted := self._insert(attempt, projection if after else {"_id": 1})) is not None:
                    return self.call.decode(inserted) if after else None
        return None

    def _count_unchanged(self) -> int:
        statement = f"SELECT count(*) FROM {self.table} WHERE {self.matching} AND NOT {self.changes}"
        result = self.call.run(statement, self.query)
        return int.from_bytes(value(result)) if result else 0

    def _insert(self, attempt: int, projection: Document | None) -> bytes | None:
        """Returns None if another document has one of the new one's keys, and may be the one to update."""
        query = self.query.copy()
        document = self.upserted(query.document({"_id": bson.ObjectId()}))
        racing = attempt < UPSERT_RACES
        conflict = "ON CONFLICT (id) DO NOTHING" if self.by_id else "ON CONFLICT DO NOTHING" if racing else ""
        statement = f"INSERT INTO {self.table} (doc) VALUES ({document}) {conflict} RETURNING "
        statement += query.projected(projection)
        try:
            result = self.call.insert(statement, query)
        except DuplicateKeyError:
            # ON CONFLICT does not cover a table of keys.
            if not racing or self.call.transaction:
                raise
            return None
        return value(result) if result.ntuples else None


class Update(Change):
    def __init__(
        self,
        call: Call,
        filter: Document,
        update: Document | Sequence[Document],
        upsert: bool,
        many: bool = False,
        sort: Sort | None = None,
        array_filters: Sequence[Document] | None = None,
    ) -> None:
        super().__init__(call, filter, many, sort)
        common.validate_ok_for_update(update)
        common.validate_list_or_none("array_filters", array_filters)
        if not isinstance(update, Mapping):
            raise unsupported("a pipeline as an update", "use update operators")
        self.upsert = validate_boolean("upsert", upsert)
        self.update = self.query.document(for_the_server(update))
        self.array_filters = self.query.value(array_filters) if array_filters else "'[]'"
        arguments = f"doc, {self.update}"
        if array_filters or is_positional(update):
            arguments += f", {self.filter}, {self.array_filters}"
        self.changed = f"tippy.doc_update({arguments})"
        self.changes = f"tippy.doc_changes({arguments})"
        self.check = f"tippy.doc_check_update({self.update}, {self.array_filters})"

    def upserted(self, fallback: str) -> str:
        return f"tippy.doc_upsert({self.filter}, {self.update}, {fallback}, {self.array_filters})"


class Replace(Change):
    def __init__(
        self, call: Call, filter: Document, replacement: Document, upsert: bool, sort: Sort | None = None
    ) -> None:
        super().__init__(call, filter, sort=sort)
        common.validate_ok_for_replace(replacement)
        self.upsert = validate_boolean("upsert", upsert)
        self.inserts_unasked = upsert and self.by_id
        self.replacement = self.query.document(replacement)
        self.changed = f"tippy.doc_replace(doc, {self.replacement})"
        self.changes = f"NOT tippy.doc_same(doc, {self.changed})"

    def upserted(self, fallback: str) -> str:
        return f"tippy.doc_upsert_replacement({self.filter}, {self.replacement}, {fallback})"


def count(result: PGresult | None) -> int:
    return (result.command_tuples or 0) if result else 0
