"""Each call gives what PyMongo gives with a real MongoDB: results, errors, and the documents afterwards."""

import datetime
import inspect
import random
import uuid

import bson
import pymongo
import pytest
from bson import Binary, Code, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.codec_options import CodecOptions
from bson.raw_bson import RawBSONDocument

import tippy.mongo
from python.helpers import outcome
from tippy.mongo import DeleteMany, DeleteOne, IndexModel, InsertOne, ReplaceOne, UpdateMany, UpdateOne
from tippy.mongo.errors import DuplicateKeyError

AFTER = tippy.mongo.ReturnDocument.AFTER
LONG = random.Random(1).randbytes(5000).hex()


def people():
    return [
        {"_id": 1, "name": "ana", "age": 31, "tags": ["a", "b"], "home": {"city": "Lima", "zip": 1}},
        {"_id": 2, "name": "bo", "age": 25, "tags": ["b"], "home": {"city": "Oslo", "zip": 2}},
        {"_id": 3, "name": "cy", "age": 31.5, "tags": [], "home": {"city": "Lima", "zip": 3}},
        {"_id": 4, "name": "di", "age": None, "pets": [{"kind": "cat", "n": 1}, {"kind": "dog", "n": 2}]},
        {"_id": 5, "name": "ed", "tags": "c"},
    ]


@pytest.fixture
def filled(twins):
    twins.agree(lambda c: c.insert_many(people()))
    return twins


def test_arguments_come_in_pymongos_order():
    def names(function):
        return [p.name for p in inspect.signature(function).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]

    compared = 0
    for ours, theirs in [
        (tippy.mongo.collection.Collection, pymongo.collection.Collection),
        (tippy.mongo.cursor.Cursor, pymongo.cursor.Cursor),
        (tippy.mongo.database.Database, pymongo.database.Database),
        (tippy.mongo.client_session.ClientSession, pymongo.client_session.ClientSession),
        (tippy.mongo.MongoClient, pymongo.MongoClient),
    ]:
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            if hasattr(theirs, name) and not name.startswith("_"):
                assert names(method) == names(getattr(theirs, name))[: len(names(method))], name
                compared += 1
    assert compared > 50


def test_inserts(twins):
    twins.agree(
        lambda c: c.insert_one({"_id": 1}),
        lambda c: c.insert_one({"_id": None, "a": 1}),
        lambda c: c.insert_one({"_id": {"a": 1}}),
        lambda c: [c.insert_one({"_id": LONG + end}) and c.find_one(LONG + end) for end in "ab"],
        lambda c: (c.insert_one(document := {"a": 2}).inserted_id == document["_id"]),
        lambda c: c.insert_many({"n": n} for n in range(3)),
        lambda c: c.insert_many([{"_id": "x"}, {"n": 9}]),
        lambda c: c.insert_one(RawBSONDocument(bson.encode({"_id": 2, "raw": True}))),
        lambda c: c.insert_many([RawBSONDocument(bson.encode({"raw": 2}))]),
    )
    twins.fail_alike(
        lambda c: c.insert_one({"_id": 1.0}),
        lambda c: c.insert_one({"_id": [1]}),
        lambda c: c.insert_one({"_id": Regex("a")}),
        lambda c: c.insert_one([{}]),
        lambda c: c.insert_one({1: 1}),
        lambda c: c.insert_one({"a": {1, 2}}),
        lambda c: c.insert_one({"a": 2**64}),
        lambda c: c.insert_one({"a\0b": 1}),
        lambda c: c.insert_many([]),
        lambda c: c.insert_many(iter([])),
        lambda c: c.insert_many({"a": 1}),
        lambda c: c.insert_many([{"_id": 10}, {"_id": 1}, {"_id": 11}]),
        lambda c: c.insert_many([{"_id": n} for n in (20, 1, 21, 20, [], 22)], ordered=False),
        lambda c: c.insert_many([{"_id": n % 1500} for n in range(100, 1600)]),
    )


def test_values_come_back_as_they_went_in(twins):
    values = [
        *(None, True, "", "é\U0001f600", "a\0b", 0, -(2**31), 2**31, 2**63 - 1, -(2**63), Int64(5)),
        *(1.0, 0.1, -0.0, 5e-324, 1.7976931348623157e308, 2.0**63, 1e18, float("inf"), float("nan")),
        *(Decimal128(text) for text in ("1.50", "-0", "1E+6144", "NaN", "-Infinity", "1E-6176")),
        *(datetime.datetime(2020, 1, 2, 3, 4, 5, 678000), datetime.datetime.min, datetime.datetime(1969, 12, 31)),
        *(b"", b"\0\xff", Binary(b"x" * 16, 4), Binary(b"x", 128), Timestamp(1, 2), Regex("a.", "im")),
        *(MinKey(), MaxKey(), Code("f()"), DBRef("c", 1), [], {}, [[1], {"a": [None]}]),
        *({"$oid": "text"}, {"$date": 1}, {"$numberLong": "5"}, {"a.b": 1, "": 2}),
    ]
    documents = [{"_id": n, "v": value} for n, value in enumerate(values)]
    twins.agree(lambda c: c.insert_many(documents), lambda c: c.update_many({}, {"$set": {"touched": 1}}))
    key = ObjectId()
    twins.ours.insert_one({"_id": key, "v": [key]})
    assert twins.ours.find_one(key) == {"_id": key, "v": [key]}


def test_codec_options(twins):
    options = CodecOptions(bson.SON, tz_aware=True, uuid_representation=bson.binary.STANDARD)
    key = uuid.UUID(int=7)
    moment = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    twins.agree(
        lambda c: c.with_options(options).insert_one({"_id": key, "at": moment}),
        lambda c: c.with_options(options).find_one(key),
        lambda c: c.with_options(options).distinct("at"),
        lambda c: c.with_options(options).update_one({"_id": uuid.UUID(int=8)}, {"$set": {"a": 1}}, upsert=True),
        lambda c: type(c.with_options(options).find_one()),
        lambda c: c.with_options(CodecOptions(RawBSONDocument)).find_one(),
    )
    twins.fail_alike(lambda c: c.insert_one({"_id": key}), lambda c: c.with_options(options).insert_one({"_id": key}))


def test_finds(filled):
    filled.agree(
        lambda c: c.find(),
        lambda c: c.find({"tags": "b"}, {"name": 1}),
        lambda c: c.find({}, ["name", "home.city"], 1, 2),
        lambda c: c.find({}, {"_id": 0, "home": 0}),
        lambda c: c.find({"_id": 1}, {}),
        lambda c: c.find({"_id": 1}, []),
        lambda c: c.find({"_id": 1}).skip(1),
        lambda c: c.find({"_id": {"$in": [2, 3]}}),
        lambda c: c.find().sort([("age", -1), "name"]),
        lambda c: c.find().sort({"home.city": 1, "_id": -1}).skip(1).limit(3),
        lambda c: c.find(sort=[("tags", 1), ("_id", 1)], limit=-2),
        lambda c: c.find().sort("$natural", -1),
        lambda c: c.find().sort("name", -1).sort("_id").limit(0).batch_size(2),
        lambda c: c.find(comment="a\nb */", max_time_ms=60000, no_cursor_timeout=True, allow_disk_use=True),
        lambda c: [c.find_one(), c.find_one(2), c.find_one(9), c.find_one({"age": None}, ["name"])],
        lambda c: [c.find_one(2.0), c.find_one(True), c.find_one({"_id": Regex("a")}), c.find_one({"_id": [1]})],
        lambda c: c.find_one({}, sort=[("name", -1)], skip=1),
        lambda c: [c.count_documents({}), c.count_documents({"_id": 1}), c.count_documents({"age": 99})],
        lambda c: [c.count_documents({}, skip=1, limit=3), c.count_documents({}, skip=4, limit=3)],
        lambda c: c.estimated_document_count(),
        lambda c: [c.distinct("tags"), c.distinct("age"), c.distinct("pets.kind"), c.distinct("none")],
        lambda c: [c.distinct("home.city", {"age": {"$lt": 30}}), c.find({"_id": 1}).distinct("tags")],
    )
    filled.fail_alike(
        lambda c: c.find({"age": {"$near_enough": 1}}),
        lambda c: c.find({}, {"age": 1, "name": 0}),
        lambda c: c.find({}, 5),
        lambda c: c.find("name"),
        lambda c: c.find(skip="1"),
        lambda c: c.find().skip(-1),
        lambda c: c.find().limit(None),
        lambda c: c.find().sort([]),
        lambda c: c.find().sort("age", 2),
        lambda c: c.find().sort("age", "asc"),
        lambda c: c.find().sort("a..b"),
        lambda c: c.find().sort("$a"),
        lambda c: c.count_documents({}, limit=0),
        lambda c: c.count_documents(None),
        lambda c: c.distinct(1),
        lambda c: c.distinct("a", {"$nope": 1}),
        lambda c: bool(c),
        lambda c: iter(c),
        lambda c: c.no_such_call(),
    )


def test_cursors(filled):
    def stages(c):
        cursor = c.find().batch_size(2)
        seen = [cursor.alive, next(cursor), cursor.next(), cursor.alive, cursor.clone().to_list(1)]
        seen += [outcome(cursor.limit, 1), cursor.to_list(), cursor.alive, list(cursor), list(cursor.rewind())]
        with cursor.rewind():
            seen += [next(cursor), next(cursor)]
        return [*seen, cursor.alive, list(cursor)]

    filled.agree(
        stages,
        lambda c: [c.find()[2], c.find().skip(1)[0], c.find()[1:3], c.find()[3:], c.find()[2:2], c.find()[:1]],
        lambda c: c.aggregate([], batchSize=2).to_list(3),
    )
    filled.fail_alike(
        lambda c: c.find()[9],
        lambda c: c.find()[-1],
        lambda c: c.find()[::2],
        lambda c: c.find()[3:1],
        lambda c: c.find()["a"],
        lambda c: c.find({"_id": 9}).next(),
        lambda c: c.find().to_list(0),
    )


def test_a_missing_collection_is_empty_and_stays_missing(twins):
    calls = [
        lambda c, f: c.find(f).sort("a"),
        lambda c, f: c.find_one(f),
        lambda c, f: c.count_documents(f),
        lambda c, f: c.distinct("a", f),
        lambda c, f: c.aggregate([{"$match": f}, {"$group": {"_id": 1}}]),
        lambda c, f: c.update_one(f, {"$set": {"a": 1}}),
        lambda c, f: c.update_many(f, {"$set": {"a": 1}}),
        lambda c, f: c.replace_one(f, {}),
        lambda c, f: c.delete_one(f),
        lambda c, f: c.delete_many(f),
        lambda c, f: c.find_one_and_delete(f),
        lambda c, f: c.find_one_and_update(f, {"$set": {"a": 1}}),
    ]
    for _ in ("missing", "empty"):
        for call in calls:
            twins.agree(lambda c, call=call: [call(c, {"_id": 1}), call(c, {"a": 1})])
            twins.fail_alike(lambda c, call=call: call(c, {"a": {"$nope": 1}}))
        twins.fail_alike(
            lambda c: c.update_one({"_id": 1}, {"$nope": {"a": 1}}),
            lambda c: c.update_many({}, {"$inc": {"a": "x"}}),
            lambda c: c.find_one_and_update({}, {"$nope": {"a": 1}}),
            lambda c: c.find({}, {"a": 1, "b": 0}),
            lambda c: c.aggregate([{"$group": {"_id": {"$nope": 1}}}]),
        )
        twins.agree(
            lambda c: [c.database.list_collection_names(), c.index_information(), c.drop_indexes(), c.drop()],
            lambda c: c.database.create_collection(c.name).name,
        )


def test_updates(filled):
    filled.agree(
        lambda c: c.update_one({"_id": 1}, {"$inc": {"age": 1}}),
        lambda c: c.update_one({"_id": 1}, {"$set": {"age": 32}}),
        lambda c: c.update_one({"_id": 1}, {"$set": {"age": 32.0}}),
        lambda c: c.update_one({"_id": 9}, {"$set": {"age": 1}}),
        lambda c: c.update_one({"_id": 1, "name": "bo"}, {"$set": {"age": 1}}),
        lambda c: c.update_one({"tags": "b"}, {"$inc": {"hits": 1}}),
        lambda c: c.update_one({"tags": "b"}, {"$inc": {"hits": 1}}),
        lambda c: c.update_one({"tags": "b"}, {"$set": {"hits": 2}}),
        lambda c: c.update_one({}, {"$set": {"last": True}}, sort={"name": -1}),
        lambda c: c.update_many({}, {"$set": {"hits": 2}}),
        lambda c: c.update_many({}, {"$set": {"hits": 2}}),
        lambda c: c.update_many({"_id": 9}, {"$set": {"hits": 2}}),
        lambda c: c.update_one({"pets.kind": "dog"}, {"$inc": {"pets.$.n": 5}}),
        lambda c: c.update_one({"_id": 4}, {"$inc": {"pets.$[].n": 1}}),
        lambda c: c.update_one({"_id": 4}, {"$set": {"pets.$[p].old": 1}}, array_filters=[{"p.n": {"$gt": 3}}]),
        lambda c: c.update_one({"_id": 4}, {"$push": {"pets": {"$each": [], "$sort": {"kind": -1, "n": 1}}}}),
        lambda c: c.update_one({"_id": 2}, {"$bit": {"age": {"and": 1, "or": 6}}}),
        lambda c: c.replace_one({"_id": 2}, {"name": "new"}),
        lambda c: c.replace_one({"name": "new"}, {"_id": 2, "name": "new"}),
        lambda c: c.replace_one({"name": "none"}, {}),
        lambda c: [
            c.update_one({"_id": 2}, {"$currentDate": {"d": True, "t": {"$type": "timestamp"}}, "$set": {"a": 1}}),
            {name: type(value) for name, value in c.find_one_and_replace({"_id": 2}, {}).items()},
        ],
    )
    filled.fail_alike(
        lambda c: c.update_one({"_id": 1}, {"$inc": {"name": 1}}),
        lambda c: c.update_one({"_id": 1}, {"$set": {"_id": 2}}),
        lambda c: c.update_one({"_id": 1}, {"$set": {"a": 1}, "$currentDate": {"a": True}}),
        lambda c: c.update_one({"_id": 1}, {"$currentDate": {"a": 1}}),
        lambda c: c.update_one({"_id": 1}, {"age": 1}),
        lambda c: c.update_one({"_id": 1}, {}),
        lambda c: c.update_one(1, {"$set": {"a": 1}}),
        lambda c: c.update_one({}, {"$set": {"a": 1}}, upsert=1),
        lambda c: c.update_one({}, {"$set": {"a": 1}}, array_filters=[{"unused": 1}]),
        lambda c: c.replace_one({"_id": 1}, {"$set": {"a": 1}}),
        lambda c: c.replace_one({"_id": 1}, {"_id": 2}),
    )
    filled.agree(lambda c: c.update_one({"_id": 1}, {"$set": {"big": 2**63 - 1}}))
    filled.fail_alike(lambda c: c.update_one({"_id": 1}, {"$inc": {"big": 1}}))


def test_upserts(twins):
    twins.agree(
        lambda c: c.update_one({"_id": 1}, {"$inc": {"n": 1}, "$setOnInsert": {"new": True}}, upsert=True),
        lambda c: c.update_one({"_id": 1}, {"$inc": {"n": 1}, "$setOnInsert": {"new": False}}, upsert=True),
        lambda c: c.update_one({"_id": 1}, {"$setOnInsert": {"new": False}}, upsert=True),
        lambda c: c.update_one({"a.b": 1, "c": {"$gt": 1}}, {"$set": {"d": 1}}, upsert=True),
        lambda c: c.update_many({"kind": "x"}, {"$set": {"d": 1}}, upsert=True),
        lambda c: c.update_many({"kind": "x"}, {"$set": {"d": 1}}, upsert=True),
        lambda c: c.update_one({"_id": None}, {"$set": {"d": 1}}, upsert=True),
        lambda c: c.replace_one({"_id": 2}, {"a": 1}, upsert=True),
        lambda c: c.replace_one({"_id": 2}, {"_id": 2, "a": 1}, upsert=True),
        lambda c: c.replace_one({"_id": 2}, {"a": 2}, upsert=True),
        lambda c: c.replace_one({"no": "match"}, {"a": 3}, upsert=True),
    )
    twins.fail_alike(
        lambda c: c.update_one({"_id": 1, "n": 99}, {"$inc": {"n": 1}}, upsert=True),
        lambda c: c.replace_one({"no": "match"}, {"_id": 1}, upsert=True),
        lambda c: c.replace_one({"_id": 7}, {"_id": 8}, upsert=True),
        lambda c: c.replace_one({"_id": 7}, {"_id": 1}, upsert=True),
        lambda c: c.update_one({"_id": 7}, {"$set": {"_id": 1}}, upsert=True),
    )


def test_deletes(filled):
    filled.agree(
        lambda c: [c.delete_one({"_id": 5}), c.delete_one({"_id": 5}), c.delete_one({"_id": 1, "age": 0})],
        lambda c: c.delete_one({"home.city": "Lima"}),
        lambda c: c.delete_many({"home.city": "Rome"}),
        lambda c: c.delete_many({}),
    )
    filled.fail_alike(lambda c: c.delete_one(None), lambda c: c.delete_many(None))


def test_find_and_modify(filled):
    increment = {"$inc": {"n": 1}}
    filled.agree(
        lambda c: c.find_one_and_update({"_id": 1}, increment),
        lambda c: c.find_one_and_update({"_id": 1}, increment, ["n"], return_document=AFTER),
        lambda c: c.find_one_and_update({"_id": 1}, {"$set": {"n": 2}}, {"_id": 0, "none": 1}),
        lambda c: c.find_one_and_update({}, increment, {"name": 1, "n": 1}, [("name", -1)]),
        lambda c: c.find_one_and_update({}, increment, sort=[("age", -1)], return_document=AFTER),
        lambda c: c.find_one_and_update({"_id": 7}, increment),
        lambda c: c.find_one_and_update({"_id": 7}, increment, upsert=True),
        lambda c: c.find_one_and_update({"k": 8}, increment, {"_id": 0}, upsert=True, return_document=AFTER),
        lambda c: c.find_one_and_replace({"name": "bo"}, {"a": 1}),
        lambda c: c.find_one_and_replace({"_id": 9}, {"a": 1}, upsert=True, return_document=AFTER, maxTimeMS=60000),
        lambda c: c.find_one_and_delete({"home.city": "Lima"}, ["name"], [("age", -1)]),
        lambda c: [c.find_one_and_delete({"_id": 1}), c.find_one_and_delete({"_id": 1})],
    )
    filled.fail_alike(
        lambda c: c.find_one_and_update({"_id": 4}, {"$inc": {"name": 1}}),
        lambda c: c.find_one_and_update({"_id": 4, "n": 99}, increment, upsert=True),
        lambda c: c.find_one_and_update({"_id": 4}, increment, {"a": 1, "b": 0}),
        lambda c: c.find_one_and_update({"_id": 4}, increment, return_document="after"),
        lambda c: c.find_one_and_replace({"_id": 4}, increment),
    )


@pytest.mark.parametrize("ordered", [True, False])
def test_bulk_writes(filled, ordered):
    filled.agree(
        lambda c: c.bulk_write(
            [
                DeleteOne({"_id": 6}),
                InsertOne({"_id": 6}),
                InsertOne({"made": "up"}),
                UpdateOne({"_id": 7}, {"$set": {"a": 1}}, upsert=True),
                UpdateMany({"home.city": "Lima"}, {"$set": {"home.zip": 1}}),
                ReplaceOne({"_id": 8}, {"b": 1}, upsert=True),
                DeleteMany({"age": 25}),
            ],
            ordered,
        )
    )
    filled.fail_alike(
        lambda c: c.bulk_write(
            [
                InsertOne({"_id": 10}),
                UpdateOne({"_id": 1}, {"$inc": {"name": 1}}),
                InsertOne({"_id": 1}),
                DeleteOne({"$nope": 1}),
                UpdateOne({"_id": 11}, {"$set": {"a": 1}}, upsert=True),
                ReplaceOne({"_id": 1}, {"_id": 2}),
            ],
            ordered,
        ),
        lambda c: c.bulk_write([], ordered),
        lambda c: c.bulk_write([InsertOne({}), {"a": 1}], ordered),
        lambda c: c.bulk_write([InsertOne({}), UpdateOne({}, {"a": 1})], ordered),
    )


def test_indexes(filled):
    filled.agree(
        lambda c: [c.create_index("age"), c.create_index("age"), c.create_index("_id")],
        lambda c: c.create_index([("home.city", 1), ("name", -1)], unique=True, name="place"),
        lambda c: c.create_indexes([IndexModel("mail", unique=True, sparse=True), IndexModel("tags")]),
        lambda c: c.create_index("seat", unique=True, partialFilterExpression={"seat": {"$gt": 0}}),
        lambda c: [c.index_information(), c.list_indexes()],
        lambda c: c.insert_many([{"name": "a", "mail": "m", "seat": 0}, {"name": "b", "seat": 0}]),
        lambda c: c.update_one({"_id": 1}, {"$set": {"seat": 1}}),
        lambda c: [c.insert_one({"name": LONG + end, "tags": LONG}) and c.find({"name": LONG + end}) for end in "ab"],
        lambda c: [c.find({"age": {"$gt": 30}}).sort("_id"), c.find({"tags": "b"}), c.find({"mail": "m"})],
    )
    filled.fail_alike(
        lambda c: c.insert_one({"name": "ed"}),
        lambda c: c.insert_one({"name": "z", "mail": "m"}),
        lambda c: c.update_one({"_id": 2}, {"$set": {"seat": 1.0}}),
        lambda c: c.update_one({"name": "z"}, {"$set": {"mail": "m"}}, upsert=True),
        lambda c: c.find_one_and_update({"_id": 2}, {"$set": {"mail": "m"}}),
        lambda c: c.create_index("home.city", unique=True),
        lambda c: c.create_index("age", unique=True),
        lambda c: c.create_index("age", name="other"),
        lambda c: c.create_index("name", name="place"),
        lambda c: c.create_index("_id", unique=True),
        lambda c: c.create_index([("a", 0)]),
        lambda c: c.create_index("$a"),
        lambda c: c.create_index([]),
        lambda c: c.create_index("a", partialFilterExpression={"a": {"$nope": 1}}),
        lambda c: c.drop_index("none"),
        lambda c: c.drop_index("_id_"),
    )
    filled.agree(
        lambda c: [c.drop_index("place"), c.drop_index([("age", 1)]), c.index_information()],
        lambda c: c.insert_one({"name": "ed"}),
        lambda c: [c.drop_indexes(), c.index_information()],
    )


def test_a_duplicate_names_its_index_and_key(filled):
    def details(c, document):
        with pytest.raises(DuplicateKeyError, match="E11000 .* index: (_id_|name_1_home.zip_1) dup key") as caught:
            c.insert_one(document)
        return [caught.value.details[name] for name in ("keyPattern", "keyValue")]

    filled.agree(
        lambda c: c.create_index(["name", "home.zip"], unique=True),
        lambda c: [details(c, {"_id": 1}), details(c, {"name": "bo", "home": {"zip": 2}}), details(c, {"name": "ed"})],
    )


@pytest.mark.parametrize("first", [["a", "b"], "a"], ids=["arrays before the index", "arrays after it"])
def test_a_unique_index_covers_the_elements_of_arrays(twins, first):
    twins.agree(
        lambda c: c.insert_one({"_id": 1, "k": first}),
        lambda c: c.create_index("k", unique=True),
        lambda c: c.insert_many([{"_id": 2, "k": ["c", "d", "d"]}, {"_id": 3, "k": "e"}]),
        lambda c: [c.index_information(), c.database.list_collection_names()],
    )
    twins.fail_alike(
        lambda c: c.insert_one({"k": ["z", "a"]}),
        lambda c: c.update_one({"_id": 2}, {"$push": {"k": "e"}}),
        lambda c: c.update_one({"_id": 4}, {"$set": {"k": "d"}}, upsert=True),
    )
    twins.agree(
        lambda c: [
            c.delete_one({"k": "e"}),
            c.update_one({"_id": 2}, {"$set": {"k": ["e"]}}),
            c.insert_one({"k": "d"}),
        ],
        lambda c: [c.drop_index("k_1"), c.insert_one({"k": "d"}), c.delete_many({"k": "d"})],
        lambda c: [c.create_index("k", unique=True), c.insert_one({"k": ["x", "y"]}), c.drop()],
    )
    assert twins.ours.database.list_collection_names() == []


def test_pipelines(filled):
    by_id = {"$sort": {"_id": 1}}
    pipelines = [
        [],
        [{"$match": {"_id": 2}}],
        [{"$match": {"tags": "b"}}, {"$match": {"age": 25}}, {"$project": {"n": "$name", "_id": 0}}],
        [{"$sort": {"age": -1, "_id": -1}}, {"$skip": 1}, {"$limit": 3}, {"$match": {"_id": {"$ne": 1}}}],
        [{"$sort": {"name": -1}}, {"$project": {"_id": 1}}, {"$limit": 2.0}, {"$skip": 1}],
        [{"$limit": 2}, {"$match": {"_id": 3}}],
        [{"$limit": 4}, {"$sort": {"_id": -1}}],
        [{"$unwind": "$tags"}],
        [{"$unwind": {"path": "$tags", "preserveNullAndEmptyArrays": True, "includeArrayIndex": "i"}}],
        [{"$unwind": "$pets"}, {"$match": {"_id": 4}}, {"$sort": {"pets.n": -1}}, {"$unset": ["age", "name"]}],
        [{"$unwind": "$tags"}, {"$group": {"_id": "$tags", "n": {"$sum": 1}}}, {"$sort": {"n": -1, "_id": 1}}],
        [{"$group": {"_id": "$home.city", "age": {"$avg": "$age"}, "n": {"$count": {}}}}, by_id],
        [{"$group": {"_id": None, "a": {"$min": "$age"}, "b": {"$max": "$age"}, "c": {"$sum": "$age"}}}],
        [{"$sort": {"name": -1}}, {"$group": {"_id": 0, "a": {"$first": "$name"}, "b": {"$last": "$name"}}}],
        [{"$sort": {"name": -1}}, {"$group": {"_id": "$home.city", "all": {"$push": "$name"}}}, by_id],
        [{"$match": {"home.city": "Lima"}}, {"$group": {"_id": 1, "cities": {"$addToSet": "$home.city"}}}],
        [{"$match": {"age": {"$gt": 0}}}, {"$group": {"_id": {"town": "$home.city", "a": "$age"}}}, by_id],
        [{"$group": {"_id": "$home.city"}}, {"$group": {"_id": None, "n": {"$sum": 1}}}],
        [{"$match": {"_id": 9}}, {"$group": {"_id": None, "n": {"$sum": 1}}}],
        [{"$match": {"tags": "b"}}, {"$count": "it's"}],
        [{"$match": {"_id": 9}}, {"$count": "n"}],
        [{"$count": "n"}, {"$match": {"n": 5}}, {"$limit": 1}, {"$set": {"twice": {"$multiply": ["$n", 2]}}}],
        [{"$match": {"tags": {"$type": "array"}}}, {"$project": {"n": {"$size": "$tags"}}}, {"$match": {"n": 1}}],
        [{"$match": {"tags": {"$type": "array"}}}, {"$match": {"$expr": {"$eq": [{"$size": "$tags"}, 1]}}}],
        [{"$addFields": {"_id": "$name"}}, {"$match": {"_id": "bo"}}, by_id],
    ]
    filled.agree(*(lambda c, p=p: [p, c.aggregate(p, allowDiskUse=True)] for p in pipelines))
    stages = [
        *({"$nope": 1}, {}, {"$match": {}, "$limit": 1}, {"$match": 1}, {"$project": {}}, {"$project": 1}),
        *({"$limit": 0}, {"$limit": -1}, {"$limit": "1"}, {"$skip": -1}, {"$skip": 1.5}),
        *({"$sort": {}}, {"$sort": 1}, {"$sort": {"a": 0}}, {"$count": ""}, {"$count": "$a"}, {"$count": "a.b"}),
        *({"$unwind": "a"}, {"$unwind": 1}, {"$unwind": {}}, {"$unwind": {"path": "$a", "nope": 1}}),
        *({"$group": {}}, {"$group": {"_id": 1, "a": 1}}, {"$group": {"_id": 1, "a": {"$nope": 1}}}),
        *({"$group": {"_id": 1, "a.b": {"$sum": 1}}}, {"$group": {"_id": 1, "a": {"$sum": [1]}}}),
    ]
    filled.fail_alike(*(lambda c, s=s: c.aggregate([s]) for s in stages), lambda c: c.aggregate({"$match": {}}))


def test_collections_and_databases(filled):
    filled.agree(
        lambda c: [c.name, c.full_name, c.sub.name, c == c.database[c.name], c == c.sub],
        lambda c: [c.sub.insert_one({"_id": 1}), sorted(c.database.list_collection_names())],
        lambda c: c.database.list_collection_names(filter={"name": {"$regex": "sub"}}),
        lambda c: c.database.name in c.database.client.list_database_names(),
        lambda c: c.database.client.admin.command("ping")["ok"],
    )
    filled.fail_alike(
        lambda c: c.database.create_collection(c.name),
        lambda c: c.rename("things.sub"),
        lambda c: c.none.rename("other"),
        lambda c: c.database[""],
        lambda c: c.database["a\0"],
        lambda c: c.database[1],
        lambda c: c.database._private,
        lambda c: c.database.command("nope"),
    )
    filled.agree(
        lambda c: [c.sub.rename("things", dropTarget=True)["ok"], c.database.list_collection_names()],
        lambda c: c.database.client.drop_database(c.database),
        lambda c: c.database.name in c.database.client.list_database_names(),
    )


def test_transactions(filled):
    def committed(c):
        with c.database.client.start_session() as s, s.start_transaction():
            c.insert_many([{"_id": 6}, {"_id": 7}], session=s)
            c.update_many({}, {"$set": {"a": 1}}, session=s)
            seen = [c.count_documents({"a": 1}), c.count_documents({"a": 1}, session=s), s.in_transaction]
            seen += [c.missing.find_one(session=s), c.missing.delete_many({}, session=s)]
            c.new.update_one({"_id": 1}, {"$inc": {"n": 1}}, upsert=True, session=s)
            seen += [list(c.find(session=s)), list(c.aggregate([{"$count": "n"}], session=s))]
        return [*seen, s.in_transaction, s.has_ended, c.new.find()]

    def aborted(c):
        with c.database.client.start_session() as s:
            with pytest.raises(KeyError), s.start_transaction():
                c.delete_many({}, session=s)
                raise KeyError
            s.start_transaction()
            c.delete_many({}, session=s)

    def snapshot(c):
        with c.database.client.start_session() as s:
            s.start_transaction()
            before = c.find_one(1, session=s)
            c.update_one({"_id": 1}, {"$inc": {"age": 1}})
            seen = [before == c.find_one(1, session=s)]
            seen.append(outcome(lambda: c.update_one({"_id": 1}, {"$inc": {"age": 1}}, session=s)))
            return [*seen, outcome(s.commit_transaction)]

    def rivals(c):
        with c.database.client.start_session() as s, c.database.client.start_session() as t:
            s.start_transaction()
            t.start_transaction()
            c.delete_one({"_id": 2}, session=s)
            return [outcome(lambda: c.delete_one({"_id": 2}, session=t)), s.commit_transaction()]

    def an_error_ends_it(c):
        with c.database.client.start_session() as s:
            s.start_transaction()
            c.insert_one({"_id": 20}, session=s)
            return [
                outcome(lambda: c.insert_many([{"_id": 21}, {"_id": 1}, {"_id": 22}], session=s)),
                outcome(lambda: c.find_one(session=s)),
                outcome(s.commit_transaction),
            ]

    def misuse(c):
        s = c.database.client.start_session()
        start, commit, abort = (lambda: s.start_transaction() and None), s.commit_transaction, s.abort_transaction
        steps = [commit, abort, start, start, commit, commit, abort, start, abort, abort, commit, s.end_session, start]
        return [*map(outcome, steps), outcome(lambda: c.find_one(session=s))]

    def dropping(c):
        with c.database.client.start_session() as s:
            s.start_transaction()
            return [outcome(lambda: c.drop(session=s))]

    def with_transaction(c):
        attempts = []

        def callback(s):
            attempts.append(c.find_one(1, session=s)["age"])
            if len(attempts) == 1:
                c.update_one({"_id": 1}, {"$inc": {"age": 10}})
            return c.update_one({"_id": 1}, {"$set": {"age": attempts[-1] + 1}}, session=s)

        with c.database.client.start_session() as s:
            result = s.with_transaction(callback, write_concern=pymongo.WriteConcern("majority", wtimeout=60000))
            return [result, attempts, outcome(s.with_transaction, lambda s: c.insert_one({"_id": 1}, session=s))]

    filled.agree(committed, aborted, snapshot, rivals, an_error_ends_it, misuse, dropping, with_transaction)
