"""insert_many() and bulk_write()."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pymongo.errors import BulkWriteError, InvalidOperation, WriteError

from ._call import Call
from ._failures import refuse
from ._query import Document, sort_of
from ._writes import Change, Delete, NewDocument, Replace, Update, insert_all, insert_one, new_document

BATCH_DOCUMENTS = 1000
BATCH_BYTES = 4 * 2**20


class Request(NamedTuple):
    position: int
    write: NewDocument | Change | Delete
    shown: Document  # as BulkWriteError shows it


def kind(request: Request) -> int:
    return 0 if isinstance(request.write, NewDocument) else 1 if isinstance(request.write, Change) else 2


class Bulk:
    """PyMongo's requests add themselves through the add_ methods.  Nothing is sent before run()."""

    def __init__(self, call: Call, ordered: bool) -> None:
        self._call = call
        self._ordered = ordered
        self._requests: list[Request] = []
        self._errors: list[dict[str, Any]] = []
        self._upserted: list[dict[str, Any]] = []
        self._counts = dict.fromkeys(["nInserted", "nUpserted", "nMatched", "nModified", "nRemoved"], 0)
        self.inserted_bytes = 0

    def add_insert(self, document: Any) -> None:
        new = new_document(self._call, document)
        self._requests.append(Request(len(self._requests), new, document))
        self.inserted_bytes += len(new.encoded)

    def add_update(
        self,
        filter: Document,
        update: Document,
        many: bool,
        upsert: bool | None,
        array_filters: Sequence[Document] | None = None,
        sort: Document | None = None,
        **others: Any,
    ) -> None:
        refuse(**others)
        write = Update(self._call, filter, update, bool(upsert), many, sort_of(sort), array_filters)
        self._add(write, q=filter, u=update, multi=many, upsert=upsert, arrayFilters=array_filters, sort=sort)

    def add_replace(
        self, filter: Document, replacement: Document, upsert: bool | None, sort: Document | None = None, **others: Any
    ) -> None:
        refuse(**others)
        write = Replace(self._call, filter, replacement, bool(upsert), sort_of(sort))
        self._add(write, q=filter, u=replacement, upsert=upsert, sort=sort)

    def add_delete(self, filter: Document, limit: int, **others: Any) -> None:
        refuse(**others)
        self._add(Delete(self._call, filter, many=limit == 0), q=filter, limit=limit)

    def _add(self, write: Change | Delete, **shown: Any) -> None:
        given = {name: value for name, value in shown.items() if value is not None}
        self._requests.append(Request(len(self._requests), write, given))

    def run(self) -> dict[str, Any]:
        """Returns what BulkWriteResult is made from."""
        if not self._requests:
            raise InvalidOperation("No operations to execute")

        # Unordered, PyMongo sends the inserts, then the updates, then the deletes.
        requests = self._requests if self._ordered else sorted(self._requests, key=kind)
        for _, run in itertools.groupby(requests, key=kind):
            for batch in batches(run):
                self._run_batch(batch)
        self._errors.sort(key=operator.itemgetter("index"))
        result = {"writeErrors": self._errors, "writeConcernErrors": [], **self._counts, "upserted": self._upserted}
        if self._errors:
            raise BulkWriteError(result)
        return result

    def _run_batch(self, batch: list[Request]) -> None:
        """Inserts go in one statement.  If that fails, halving finds those that are at fault."""
        if self._errors and (self._ordered or self._call.transaction):
            return
        if len(batch) == 1:
            self._run_one(batch[0])
        elif insert_all(self._call, [request.write for request in batch if isinstance(request.write, NewDocument)]):
            self._counts["nInserted"] += len(batch)
        else:
            self._run_batch(batch[: len(batch) // 2])
            self._run_batch(batch[len(batch) // 2 :])

    def _run_one(self, request: Request) -> None:
        try:
            if isinstance(request.write, NewDocument):
                insert_one(self._call, request.write)
                self._counts["nInserted"] += 1
            elif isinstance(request.write, Delete):
                self._counts["nRemoved"] += request.write.run()
            else:
                outcome = request.write.run()
                self._counts["nMatched"] += outcome.matched
                self._counts["nModified"] += outcome.modified
                if outcome.upserted is not None:
                    self._counts["nUpserted"] += 1
                    self._upserted.append({"index": request.position, "_id": outcome.upserted["_id"]})
        except WriteError as error:
            self._errors.append({"index": request.position, **(error.details or {}), "op": request.shown})


def batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Anything but an insert fills a batch."""
    batch: list[Request] = []
    size = 0
    for request in requests:
        batch.append(request)
        size += len(request.write.encoded) if isinstance(request.write, NewDocument) else BATCH_BYTES
        if size >= BATCH_BYTES or len(batch) == BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
