"""The command tippy-import, which loads a file from mongoexport in one transaction."""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from bson.errors import BSONError
from pymongo.errors import BulkWriteError, OperationFailure, PyMongoError

from ._bulk import BATCH_BYTES, BATCH_DOCUMENTS, Bulk
from ._export_file import BadDocument, ExportFile
from ._failures import TRANSIENT, UNKNOWN_COMMIT
from ._transaction import Transaction
from .client_session import ClientSession
from .collection import Collection
from .mongo_client import MongoClient

PROGRAM = "tippy-import"


def load(
    collection: Collection[Any], file: TextIO, replace: bool = False, progress: Callable[[int], None] | None = None
) -> int:
    """Insert all of a file's documents or none, and return their number.  "progress" gets the number so far."""
    client = collection.database.client
    with client.start_session() as session:
        # Unlike a program's transaction, this one waits for other writers, and for a slow pipe.
        session._open(Transaction(client._pool, collection._options.settings, "BEGIN"))
        if replace:
            collection.delete_many({}, session=session)
        total = 0
        batch = Batch(collection, session)
        for line, number, document in ExportFile(file):
            batch.add(line, number, document)
            if batch.full:
                total += batch.insert()
                batch = Batch(collection, session)
                if progress:
                    progress(total)
        total += batch.insert()
        session.commit_transaction()
    return total


class Batch:
    def __init__(self, collection: Collection[Any], session: ClientSession) -> None:
        self._bulk = Bulk(collection._write(session, None), ordered=True)
        self._places: list[tuple[int, int | None]] = []

    @property
    def full(self) -> bool:
        return len(self._places) == BATCH_DOCUMENTS or self._bulk.inserted_bytes >= BATCH_BYTES

    def add(self, line: int, number: int | None, document: dict[str, Any]) -> None:
        try:
            self._bulk.add_insert(document)
        except UnicodeError:
            raise BadDocument(line, number, "a string is not valid UTF-8; convert the file first") from None
        except OverflowError:
            raise BadDocument(line, number, "an integer needs more than 64 bits; write it as $numberDecimal") from None
        except (BSONError, PyMongoError, ValueError) as error:
            raise BadDocument(line, number, reason(error)) from None
        self._places.append((line, number))

    def insert(self) -> int:
        try:
            if self._places:
                self._bulk.run()
        except BulkWriteError as error:
            [first] = error.details["writeErrors"]
            line, number = self._places[first["index"]]
            raise BadDocument(line, number, first["errmsg"]) from None
        return len(self._places)


class Progress:
    """Reports on standard error: in place on a terminal, and otherwise a line each second."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self._size = os.fstat(source.fileno()).st_size if source.seekable() else 0
        self._in_place = sys.stderr.isatty()
        self._due = 0.0

    def __call__(self, documents: int) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.1 if self._in_place else 1)
            share = f" ({self._source.tell() / self._size:.0%})" if self._size else ""
            print(f"{documents:,} documents{share}", end="\r" if self._in_place else "\n", file=sys.stderr, flush=True)


def reason(error: BaseException) -> str:
    if isinstance(error, OperationFailure) and error.details:
        return str(error.details["errmsg"])
    return "interrupted" if isinstance(error, KeyboardInterrupt) else str(error).strip()


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(PROGRAM, description="Load a file from mongoexport, wholly or not at all.")
    parser.add_argument("file", help='JSON lines or an array, in Extended JSON; "-" is standard input')
    parser.add_argument("--uri", help="the server, as a libpq string or URI (default: PGHOST, PGDATABASE and so on)")
    parser.add_argument("-d", "--db", required=True, help="the database, as in client.DB")
    parser.add_argument("-c", "--collection", help="the collection (default: the file's name without its extension)")
    parser.add_argument("--replace", action="store_true", help="delete the collection's documents first")
    parser.add_argument("--quiet", action="store_true", help="report only errors")
    options = parser.parse_args(arguments)
    if options.collection is None:
        if options.file == "-":
            parser.error("standard input needs --collection")
        options.collection = Path(options.file).stem
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        with (
            sys.stdin.buffer if options.file == "-" else open(options.file, "rb") as source,
            MongoClient[Any](options.uri, serverSelectionTimeoutMS=5000) as client,
        ):
            collection = client[options.db][options.collection]
            client.admin.command("ping")

            # Bytes that are not UTF-8 pass for now, so that they can be reported with their line.
            text = io.TextIOWrapper(source, "utf-8-sig", "surrogateescape")
            total = load(collection, text, options.replace, None if options.quiet else Progress(source))
    except (BadDocument, OSError, PyMongoError, KeyboardInterrupt) as error:
        place = f"{options.file}: " if isinstance(error, BadDocument) else ""
        print(f"{PROGRAM}: {place}{reason(error)}", file=sys.stderr)
        if not (isinstance(error, PyMongoError) and error.has_error_label(UNKNOWN_COMMIT)):
            again = isinstance(error, PyMongoError) and error.has_error_label(TRANSIENT)
            print(f"{PROGRAM}: nothing was imported{'; try again' if again else ''}", file=sys.stderr)
        return 1
    if not options.quiet:
        print(f"imported {total:,} document{'s' * (total != 1)} into {collection.full_name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
