"""The same seeded requests go to MongoDB and to tippy's functions, and must give the same results and error codes."""

import collections
import re

import psycopg
import pymongo.errors
import pytest

from doc.helpers import (
    OPTIONS,
    VALUE,
    Generator,
    call,
    code_of,
    create_collection,
    each_seed,
    exact,
    fetch,
    in_jsonb_order,
    parameter,
)
from harness.mongo import Mongod

DOCUMENTS = 120
INDEXED = ["a", "b", "a.a", "a.b", "a.0", "b.a", "a.0.a"]


@pytest.fixture(scope="module")
def mongo():
    with Mongod() as mongod, mongod.client() as client:
        yield client.get_database("test", OPTIONS)


@pytest.fixture
def sql(db):
    with db.connect() as connection:
        yield connection


@pytest.fixture
def generator(seed):
    return Generator(seed)


@pytest.fixture
def corpus(generator, mongo, sql):
    """The same documents in a collection "c" on each side."""
    documents = [{"_id": n} | generator.document() for n in range(DOCUMENTS)]
    mongo.c.drop()
    mongo.c.insert_many(documents)
    create_collection(sql, "c", documents)
    return documents


def outcome(action, *arguments):
    try:
        return exact(action(*arguments))
    except pymongo.errors.OperationFailure as error:
        return error.code
    except psycopg.Error as error:
        return code_of(error)


class Comparison:
    def __init__(self):
        self.differences = []
        self.errors = collections.Counter()
        self.count = 0
        self.other_faults = 0

    def add(self, request, expected, actual, several_parts=False):
        """A request of several parts may have several faults, and either side may report any of them."""
        self.count += 1
        if several_parts and isinstance(expected, int) and isinstance(actual, int) and actual != expected:
            self.other_faults += 1
            return
        if isinstance(expected, int):
            self.errors[expected] += 1
        if isinstance(expected, list) and isinstance(actual, list) and actual != expected:
            expected, actual = [x for x in expected if x not in actual], [x for x in actual if x not in expected]
            self.differences.append(f"{request}\n  only MongoDB: {expected[:2]}\n  only tippy:   {actual[:2]}")
        elif actual != expected:
            self.differences.append(f"{request}\n  MongoDB: {str(expected)[:999]}\n  tippy:   {str(actual)[:999]}")

    def check(self, codes=()):
        """They must agree, and must have met these errors, but mostly none."""
        if self.differences:
            shortest = sorted(self.differences, key=len)[:12]
            pytest.fail("\n".join([f"{len(self.differences)} of {self.count} differ", *shortest]), pytrace=False)
        assert set(codes) <= set(self.errors)
        assert self.other_faults <= 0.2 * self.errors.total() < 0.15 * self.count


def matching(sql, table, filter):
    query = f"SELECT doc -> '_id' FROM {table} WHERE tippy.doc_match(doc, {VALUE})"
    return fetch(sql, f"{query} ORDER BY tippy.doc_value_key(doc -> '_id')", filter)


@each_seed
def test_filters(generator, corpus, mongo, sql):
    create_collection(sql, "indexed", corpus, indexed=INDEXED)
    sql.sql("SET enable_seqscan = off; SET enable_indexscan = off; SET jit = off")
    comparison = Comparison()
    selective = 0
    for _ in range(1200):
        filter = generator.filter()
        expected = outcome(lambda f: [d["_id"] for d in mongo.c.find(f, ["_id"], batch_size=DOCUMENTS + 1)], filter)
        comparison.add(filter, expected, outcome(matching, sql, "c", filter))
        comparison.add(("indexed", filter), expected, outcome(matching, sql, "indexed", filter))
        selective += isinstance(expected, list) and 0 < len(expected) < DOCUMENTS
    comparison.check([2])
    assert selective > 250


@each_seed
def test_filters_on_unique_keys(generator, mongo, sql):
    mongo.c.drop()
    mongo.c.create_index("a", unique=True)
    create_collection(sql, "c", unique=["a"])
    comparison = Comparison()
    for _ in range(300):
        document = in_jsonb_order({"_id": generator.value(1), "a": generator.scalar()})
        try:
            actual = sql.sql(f"INSERT INTO c (doc) VALUES ({VALUE})", [parameter(document)])
        except psycopg.Error as error:
            actual = 11000 if error.sqlstate == "23505" else code_of(error)
        comparison.add(document, outcome(lambda d: mongo.c.insert_one(d) and [], document), actual)

    sql.sql("SET enable_seqscan = off; SET jit = off")
    for _ in range(600):
        filter = generator.filter(1, lambda: generator.pick("_id", "a"))
        expected = outcome(lambda f: [d["_id"] for d in mongo.c.find(f, hint=[("$natural", 1)]).sort("_id")], filter)
        comparison.add(filter, expected, outcome(matching, sql, "c", filter))
    comparison.check([53, 11000])


def update_in_mongodb(mongo, documents, statements):
    """For each statement, its error's code or the document with its number."""
    mongo.c.drop()
    if documents:
        mongo.c.insert_many(documents)
    reply = mongo.command("update", "c", updates=statements, ordered=False)
    results = {document["_id"]: exact(document) for document in mongo.c.find()}
    return results | {error["index"]: error["code"] for error in reply.get("writeErrors", [])}


@each_seed
def test_updates(generator, mongo, sql):
    documents, statements = [], []
    for case in range(2500):
        document = generator.document()
        update, array_filters = generator.update(document)
        positional = [path.split(".$")[0] for fields in update.values() for path in fields if ".$." in f"{path}."]
        filter = {"_id": case} | {path: generator.condition(1) for path in positional[:1]}
        documents.append({"_id": case} | document)
        statements.append({"q": in_jsonb_order(filter), "u": update, "arrayFilters": array_filters})

    def in_tippy(document, filter, update, array_filters):
        matches = call(sql, "doc_match", document, filter) if len(filter) > 1 else True
        if not matches:
            return call(sql, "doc_check_update", update, array_filters) and document
        query = f"""SELECT jsonb_build_array(tippy.doc_update(d, u, f, a), tippy.doc_changes(d, u, f, a))
                    FROM (SELECT {VALUE}, {VALUE}, {VALUE}, {VALUE}) q (d, u, f, a)"""
        [(result, changes)] = fetch(sql, query, document, update, filter, array_filters)
        assert changes == (exact(result) != exact(document)), (document, update)
        return result

    expected = update_in_mongodb(mongo, documents, statements)
    comparison = Comparison()
    for case, (document, statement) in enumerate(zip(documents, statements, strict=True)):
        several = sum(map(len, statement["u"].values())) + len(statement["arrayFilters"]) + len(statement["q"]) > 2
        several |= "$[]" in repr(statement["u"])
        actual = outcome(in_tippy, document, *statement.values())
        comparison.add((statement, document), expected[case], actual, several)
    comparison.check([2, 9, 14, 28, 40, 56, 66])


@each_seed
def test_upserts(generator, mongo, sql):
    statements = []
    for case in range(600):
        filter = in_jsonb_order(generator.filter(1) | {"_id": case})
        if re.search(r"'\$(n?in|all)': \[\]", repr(filter)):
            filter = {"_id": case}  # MongoDB forgets the equalities of a filter that it finds to be always false.
        update, array_filters = generator.update({})
        if generator.chance(0.15):
            update, array_filters = generator.document() | {"_id": generator.pick(case, -1)}, []
        statements.append({"q": filter, "u": update, "arrayFilters": array_filters, "upsert": True})

    def in_tippy(filter, update, array_filters, _):
        if "_id" in update:
            return call(sql, "doc_upsert_replacement", filter, update, {})
        return call(sql, "doc_upsert", filter, update, {}, array_filters)

    expected = update_in_mongodb(mongo, [], statements)
    comparison = Comparison()
    for case, statement in enumerate(statements):
        comparison.add(statement, expected.get(case), outcome(in_tippy, *statement.values()), several_parts=True)
    comparison.check([2, 66])


@each_seed
def test_sorting_and_distinct(generator, corpus, mongo, sql):
    comparison = Comparison()
    for path in ["a", "b", "c", "a.a", "a.b", "b.a", "a.a.a", "a.b.c"]:
        for direction in ("ASC", "DESC"):
            order = f"tippy.doc_sort_key(doc, '{path}', {direction == 'DESC'}) {direction}, id"
            expected = mongo.c.find({}, ["_id"]).sort([(path, 1 if direction == "ASC" else -1), ("_id", 1)])
            actual = fetch(sql, f"SELECT doc -> '_id' FROM c ORDER BY {order}")
            comparison.add((path, direction), str([document["_id"] for document in expected]), str(actual))

    key = "to_jsonb(tippy.doc_value_key(v))"
    for path in [generator.path() for _ in range(30)]:
        expected = fetch(sql, f"SELECT {key} FROM jsonb_array_elements({VALUE}) v ORDER BY 1", mongo.c.distinct(path))
        actual = fetch(sql, f"SELECT DISTINCT {key} FROM c, tippy.doc_values(doc, '{path}') v ORDER BY 1")
        comparison.add(("distinct", path), expected, actual)
    comparison.check()


@each_seed
def test_projections(generator, corpus, mongo, sql):
    comparison = Comparison()
    for _ in range(250):
        projection = generator.projection() or {"_id": 0}
        query = f"SELECT tippy.doc_project(doc, {VALUE}) FROM c ORDER BY id LIMIT 30"
        expected = outcome(lambda p: list(mongo.c.find({}, p, limit=30)), projection)
        comparison.add(projection, expected, outcome(fetch, sql, query, projection), several_parts=True)
    comparison.check()


@each_seed
def test_expressions(generator, corpus, mongo, sql):
    """MongoDB's engines differ in their codes here, so only whether there is an error is compared."""
    comparison = Comparison()
    for _ in range(700):
        operands = {
            "m": generator.number(),
            "n": generator.number(),
            "s": generator.pick("", "a"),
            "t": generator.scalar(),
        }
        document = generator.pick(*corpus) | operands
        fields = {generator.path(): generator.expression()}
        pipeline = [{"$documents": {"$literal": [document]}}, {"$addFields": fields}]
        expected = outcome(lambda p: next(mongo.aggregate(p)), pipeline)
        actual = outcome(call, sql, "doc_add_fields", document, fields)
        comparison.add((fields, document), *(0 if isinstance(x, int) else x for x in (expected, actual)))
    comparison.check()


@each_seed
def test_accumulators_and_unwinding(generator, corpus, mongo, sql):
    comparison = Comparison()
    for path in ["a", "b", "a.a"]:
        stage = {"path": f"${path}", "preserveNullAndEmptyArrays": path != "b", "includeArrayIndex": "n"}
        query = f"SELECT u FROM c, tippy.doc_unwind(doc, '{path}', {path != 'b'}, 'n') WITH ORDINALITY q (u, n)"
        expected = exact(list(mongo.c.aggregate([{"$unwind": stage}])))
        comparison.add(stage, expected, exact(fetch(sql, f"{query} ORDER BY id, n")))

    # MongoDB's $group wraps MinKey and MaxKey in objects, and turns code into strings.
    extremes = {"a": {"$type": ["minKey", "maxKey", "javascript"]}}
    mongo.c.delete_many(extremes)
    sql.sql(f"DELETE FROM c WHERE tippy.doc_match(doc, {VALUE})", [parameter(extremes)])
    for name in ["sum", "avg", "min", "max", "first", "last", "push"]:
        group = {"_id": {"$mod": ["$_id", 20]}, "v": {f"${name}": "$a"}}
        expected = exact([row["v"] for row in mongo.c.aggregate([{"$group": group}, {"$sort": {"_id": 1}}])])
        key = f"tippy.doc_value_key(tippy.doc_eval(doc, {VALUE}))"
        query = (
            f"SELECT tippy.doc_{name}(doc -> 'a' ORDER BY id) FROM (SELECT *, {key} k FROM c) c GROUP BY k ORDER BY k"
        )
        comparison.add(name, expected, exact(fetch(sql, query, group["_id"])))
    comparison.check()
