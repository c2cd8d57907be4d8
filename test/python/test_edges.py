"""Unique indexes that meet their first array, and pipelines whose SQL could go wrong."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymongo.errors import DuplicateKeyError, OperationFailure

from tippy.mongo._export_file import convert


def test_racing_first_arrays(things):
    things.create_index("e", unique=True)
    things.insert_one({"e": 1})
    barrier = threading.Barrier(4)

    def insert(number):
        barrier.wait()
        try:
            return things.insert_one({"e": [100 + number, 200]}).acknowledged
        except DuplicateKeyError:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(insert, range(4))) == 1


def test_other_writers_outlast_the_first_array(connect, documents_db, things, name):
    things.create_index("e", unique=True)
    documents_db.sql(f"""
        CREATE ROLE {name} LOGIN; GRANT USAGE ON SCHEMA {name} TO {name};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {name} TO {name}""")
    theirs = connect(username=name)[name].things
    with pytest.raises(OperationFailure, match="owner write the first array"):
        theirs.insert_one({"e": [2, 3]})
    things.insert_one({"e": [2, 3]})
    theirs.insert_one({"e": 7})
    with pytest.raises(DuplicateKeyError):
        theirs.insert_one({"e": 3})
    assert theirs.delete_one({"e": 2}).deleted_count == 1


def test_an_unused_result_is_still_checked(things):
    things.insert_one({})
    for stage in [{"$project": {"x": {"$bad": 1}}}, {"$group": {"_id": None, "c": {"$sum": {"$bad": 1}}}}]:
        with pytest.raises(OperationFailure, match="unknown expression operator"):
            things.aggregate([stage, {"$count": "n"}])


def test_a_group_key_of_one_field(things):
    things.insert_many([{"a": [3, 1]}, {"a": [2]}, {"a": None}, {}])
    groups = things.aggregate([{"$group": {"_id": {"k": "$a"}, "n": {"$sum": 1}}}, {"$sort": {"_id": 1}}])
    assert [(group["_id"]["k"], group["n"]) for group in groups] == [(None, 2), ([2], 1), ([3, 1], 1)]


def test_an_import_drops_no_field():
    saved_filter = {"$regex": "^a", "$options": "i", "$ne": "ab"}
    assert json.loads(json.dumps(saved_filter), object_pairs_hook=convert) == saved_filter
    with pytest.raises(ValueError, match="deprecated"):
        json.loads('{"$undefined": false, "x": 1}', object_pairs_hook=convert)
