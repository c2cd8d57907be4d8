"""PostgreSQL's errors, and the errors of PyMongo that stand for them."""

import enum
import re
from typing import Any, Self

from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult
from pymongo.errors import AutoReconnect, DuplicateKeyError, ExecutionTimeout, OperationFailure, PyMongoError

TRANSIENT = "TransientTransactionError"
UNKNOWN_COMMIT = "UnknownTransactionCommitResult"


class Code(enum.IntEnum):
    """MongoDB's error codes, under its names for them."""

    BadValue = 2
    UnknownError = 8
    FailedToParse = 9
    Unauthorized = 13
    TypeMismatch = 14
    Overflow = 15
    AuthenticationFailed = 18
    IllegalOperation = 20
    LockTimeout = 24
    NamespaceNotFound = 26
    IndexNotFound = 27
    ConflictingUpdateOperators = 40
    NamespaceExists = 48
    MaxTimeMSExpired = 50
    CommandNotFound = 59
    CannotCreateIndex = 67
    InvalidOptions = 72
    IndexOptionsConflict = 85
    IndexKeySpecsConflict = 86
    WriteConflict = 112
    CommandNotSupported = 115
    DocumentValidationFailure = 121
    CannotIndexParallelArrays = 171
    QueryPlanKilled = 175
    InvalidIndexSpecificationOption = 197
    NoSuchTransaction = 251
    OperationNotSupportedInTransaction = 263
    DuplicateKey = 11000


CODE_NAMES = {code.value: code.name for code in Code}

CONFLICTS = ("40001", "40P01")  # nothing happened, so another try is safe
MISSING = ("42P01", "3F000")  # the table, or its schema
LOCKED = "55P03"
DUPLICATE = "23505"
CANCELED = "57014"
DISCONNECTED = "08006"

CODES = {
    DUPLICATE: Code.DuplicateKey,
    "23514": Code.DocumentValidationFailure,
    "42501": Code.Unauthorized,
    "0A000": Code.CommandNotSupported,
    CANCELED: Code.MaxTimeMSExpired,
    LOCKED: Code.LockTimeout,
    **dict.fromkeys(MISSING, Code.NamespaceNotFound),
}


class StatementError(Exception):
    """A statement failed.  Programs see this only as the cause of one of PyMongo's errors."""

    def __init__(self, sqlstate: str, message: str, constraint: str = "", code: int | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.constraint = constraint
        self.code = int(CODES.get(sqlstate, Code.UnknownError)) if code is None else code

        # The fault lies with one document or request, so the rest of a bulk write can go on.
        self.of_request = code is not None or sqlstate.startswith(("22", "23", "54"))
        self.disconnected = sqlstate.startswith(("08", "57P")) or sqlstate == "25P03"
        self.met_array = sqlstate == "0A000" and code == Code.CannotIndexParallelArrays

    @classmethod
    def of(cls, result: PGresult) -> Self:
        def field(name: DiagnosticField) -> str:
            return (result.error_field(name) or b"").decode(errors="replace")

        detail = field(DiagnosticField.MESSAGE_DETAIL)
        coded = re.fullmatch(r"MongoDB error code (\d+)\.", detail)
        message = field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message.decode(errors="replace")
        advice = f"{'' if coded else detail} {field(DiagnosticField.MESSAGE_HINT)}".strip()
        return cls(
            field(DiagnosticField.SQLSTATE) or DISCONNECTED,
            f"{message}. {advice}" if advice else message,
            field(DiagnosticField.CONSTRAINT_NAME),
            int(coded[1]) if coded else None,
        )

    def translated(self, in_transaction: bool = False, kind: type[OperationFailure] = OperationFailure) -> PyMongoError:
        """A fault of the request gets the class "kind"."""
        labels = [TRANSIENT] if in_transaction else []
        if in_transaction and self.sqlstate in (*CONFLICTS, *MISSING, LOCKED):
            return failure(Code.WriteConflict, str(self), errorLabels=labels, sqlstate=self.sqlstate)
        if self.disconnected or self.sqlstate in CONFLICTS:
            return AutoReconnect(str(self), {"errorLabels": labels, "sqlstate": self.sqlstate})
        return failure(self.code, str(self), kind if self.of_request else OperationFailure, sqlstate=self.sqlstate)


def failure(code: int, message: str, kind: type[OperationFailure] = OperationFailure, **more: Any) -> OperationFailure:
    code = int(code)
    if code == Code.DuplicateKey:
        kind = DuplicateKeyError
    elif code == Code.MaxTimeMSExpired:
        kind = ExecutionTimeout
    if code in CODE_NAMES:
        more["codeName"] = CODE_NAMES[code]
    return kind(message, code, {"code": code, "errmsg": message, **more})


def unsupported(what: str, cure: str = "leave it out") -> OperationFailure:
    return failure(Code.CommandNotSupported, f"tippy does not support {what}; {cure}")


def refuse(**options: Any) -> None:
    """Raise an error if any of these options has been given."""
    for name, value in options.items():
        if value is not None:
            raise unsupported(f"the option {name}")
