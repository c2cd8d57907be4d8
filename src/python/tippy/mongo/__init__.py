"""PyMongo's interface to collections that are tippy tables.

    import tippy.mongo as pymongo

    client = pymongo.MongoClient("host=localhost dbname=app")
    client.db.profiles.insert_one({"_id": "jane", "visits": 1})

Calls mean what they do in PyMongo, and use its classes of values, requests, results and errors.
"""

from pymongo import (
    ASCENDING,
    DESCENDING,
    GEO2D,
    GEOSPHERE,
    HASHED,
    TEXT,
    CursorType,
    DeleteMany,
    DeleteOne,
    IndexModel,
    InsertOne,
    ReadPreference,
    ReplaceOne,
    ReturnDocument,
    UpdateMany,
    UpdateOne,
    WriteConcern,
    __version__,
    has_c,
    version,
    version_tuple,
)

from . import errors, operations, read_concern, read_preferences, results, write_concern
from ._deadlines import timeout
from .mongo_client import HyperDatabase, MongoClient

__all__ = [
    "ASCENDING",
    "DESCENDING",
    "GEO2D",
    "GEOSPHERE",
    "HASHED",
    "TEXT",
    "CursorType",
    "DeleteMany",
    "DeleteOne",
    "HyperDatabase",
    "IndexModel",
    "InsertOne",
    "MongoClient",
    "ReadPreference",
    "ReplaceOne",
    "ReturnDocument",
    "UpdateMany",
    "UpdateOne",
    "WriteConcern",
    "__version__",
    "errors",
    "has_c",
    "operations",
    "read_concern",
    "read_preferences",
    "results",
    "timeout",
    "version",
    "version_tuple",
    "write_concern",
]
