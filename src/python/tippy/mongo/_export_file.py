"""Reading what mongoexport writes: documents in Extended JSON, one after another or as one array."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from bson import json_util
from bson.codec_options import DatetimeConversion
from bson.errors import BSONError

CHUNK = 2**20

# Text takes more room than BSON, so this leaves some for the largest document.
LONGEST_TEXT = 128 * 2**20

# An error this near the end of what has been read may only mean that a token is cut in two.
LONGEST_TOKEN = 16

SPACE = re.compile(r"[ \t\r\n]*")
OPTIONS = json_util.JSONOptions(datetime_conversion=DatetimeConversion.DATETIME_AUTO)


class BadDocument(Exception):
    """An array is often all on one line, so "number" tells which of its documents is meant."""

    def __init__(self, line: int, number: int | None, reason: str) -> None:
        super().__init__(f"line {line}{f', document {number}' if number else ''}: {reason}")


def convert(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {twice!r} appears twice")
    if deprecated := fields.keys() & {"$undefined", "$symbol", "$dbPointer"}:
        raise ValueError(f"the deprecated type {deprecated.pop()} is not supported")

    # This is a saved filter.  PyMongo would take it for a regular expression, and drop its other fields.
    if "$regex" in fields and fields.keys() - {"$regex", "$options"}:
        return fields
    try:
        return json_util.object_hook(fields, OPTIONS)
    except (ArithmeticError, AttributeError, BSONError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{str(fields)[:100]} is not valid Extended JSON") from error


def finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"{digits[:100]} is too large for a double")
    return number


class ExportFile:
    """Holds one chunk of the file at a time, or one document if that is larger."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(object_pairs_hook=convert, parse_float=finite)
        self._text = ""
        self._position = 0
        self._line = 1
        self._number: int | None = None

    def __iter__(self) -> Iterator[tuple[int, int | None, dict[str, Any]]]:
        """Each document, after the line where it starts and its number in the array, if there is one."""
        first = self._peek()
        if not first.isascii() or "\0" in self._text[:2] or first == "\x1f":
            raise self._bad("this is not JSON in UTF-8; if the file is compressed or in UTF-16, convert it first")
        if first != "[":
            while self._peek():
                yield self._line, None, self._document()
            return
        self._advance(self._position + 1)
        self._number = 0
        while (following := self._peek()) != "]":
            if not following:
                raise self._bad("the file ends before its array does")
            if self._number:
                if following != ",":
                    raise self._bad("expected ',' or ']' after it")
                self._advance(self._position + 1)
                self._peek()
            self._number += 1
            yield self._line, self._number, self._document()
        self._advance(self._position + 1)
        self._number = None
        if self._peek():
            raise self._bad("there is more after the array")

    def _document(self) -> dict[str, Any]:
        if self._peek() != "{":
            found = self._text[self._position :][:20].partition("\n")[0]
            raise self._bad(f"expected a document, but found {ascii(found) if found else 'the end of the file'}")
        while True:
            try:
                document, end = self._decoder.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                cut = error.pos + LONGEST_TOKEN > len(self._text) or error.msg.startswith("Unterminated string")
                reason = self._explain(error)
                if not (cut and self._read_more()):
                    raise self._bad(reason) from None
            except RecursionError:
                raise self._bad("the document has more than 200 levels") from None
            except ValueError as error:
                raise self._bad(str(error)) from None
        if not isinstance(document, dict):
            raise self._bad(f"expected a document, but found a value of type {type(document).__name__}")
        self._advance(end)
        return document

    def _explain(self, error: json.JSONDecodeError) -> str:
        found = self._text[error.pos : error.pos + 20].strip().partition("\n")[0]
        lines = self._text.count("\n", self._position, error.pos)
        place = f"{found!a} on line {self._line + lines}" if found and lines else ascii(found) if found else "the end"
        return f"not valid JSON: {error.msg.removesuffix(' at').lower()} at {place}"

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            space = SPACE.match(self._text, self._position)
            assert space
            self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        if len(rest) >= LONGEST_TEXT:
            raise self._bad(f"the document has over {LONGEST_TEXT >> 20} MB of text; the limit is 32 MB of BSON")
        more = self._file.read(max(CHUNK, len(rest)))
        self._text, self._position = rest + more, 0
        return bool(more)

    def _bad(self, reason: str) -> BadDocument:
        return BadDocument(self._line, self._number, reason)
