"""Filters use indexes, and in a cluster leave their region only when they must."""

import json
import random

import psycopg
import pytest
from bson import ObjectId

from doc.helpers import VALUE, code_of, create_collection, fetch, insert, parameter


def people(first, count):
    for n in range(first, first + count):
        yield {"_id": n, "email": f"user{n}@example.com", "age": n, "tags": [f"t{n}", "all"], "pets": [{"n": n}]}


def rows_read(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0) if "Relation Name" in plan else 0
    return own + sum(map(rows_read, plan.get("Plans", [])))


@pytest.mark.parametrize("analyzed", [False, True])
def test_filters_read_only_their_candidates(db, analyzed):
    with db.connect() as sql:
        create_collection(sql, "c", people(0, 2000), indexed=["age", "tags", "pets.n"], unique=["email"])
        if analyzed:
            sql.sql("ANALYZE c")
        for filter, expected in [
            ({"_id": 7}, [7]),
            ({"_id": 7.0, "other": None}, [7]),
            ({"_id": {"$in": [7, 9, "x"]}}, [7, 9]),
            ({"_id": {"$gt": 7, "$lte": 9}}, [8, 9]),
            ({"email": "user7@example.com"}, [7]),
            ({"email": {"$regex": "^user7@"}}, [7]),
            ({"email": None}, []),
            ({"age": {"$gte": 1998}}, [1998, 1999]),
            ({"age": {"$gt": 1000, "$lt": 1003}}, [1001, 1002]),
            ({"age": {"$in": [*range(-20, 2)]}}, [0, 1]),
            ({"tags": "t7"}, [7]),
            ({"tags": ["t7", "all"]}, [7]),
            ({"tags": {"$all": ["all", "t7"]}}, [7]),
            ({"tags": {"$elemMatch": {"$gte": "t999", "$lt": "t99a"}}}, [999]),
            ({"pets.n": 7}, [7]),
            ({"pets": {"$elemMatch": {"n": 7}}}, [7]),
            ({"$or": [{"_id": 1}, {"age": 2}, {"tags": "t3", "age": 3}]}, [1, 2, 3]),
        ]:
            query = "SELECT doc -> '_id' FROM c WHERE tippy.doc_match(doc, %s) ORDER BY id LIMIT 3"
            assert sql.column(query, [json.dumps(filter)]) == expected
            [explained] = sql.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", [json.dumps(filter)])
            assert rows_read(explained["Plan"]) <= len(expected) + 2, (filter, explained)


def test_a_long_list_is_looked_up_in_ranges(db):
    with db.connect() as sql:
        create_collection(sql, "c", people(0, 100), indexed=["age"])
        sql.sql("SET enable_seqscan = off")
        query = f"SELECT doc -> '_id' FROM c WHERE tippy.doc_match(doc, {VALUE})"
        assert sorted(fetch(sql, query, {"age": {"$in": [*range(-9000, 9000, 3)]}})) == [*range(0, 100, 3)]


def test_added_conditions_change_no_result_wherever_the_call_is(db):
    match = """tippy.doc_match(c.doc, '{"_id": 1, "age": 1}')"""
    with db.connect() as sql:
        create_collection(sql, "c", people(0, 3), indexed=["age"])
        assert sql.column(f"SELECT NOT {match} FROM c ORDER BY id") == [True, False, True]
        assert sql.column(f"SELECT count(*) FROM c GROUP BY doc HAVING {match} OR count(*) > 1") == [1]
        assert sql.column(f"SELECT {match} FROM (SELECT) a LEFT JOIN c ON false") == [None]
        nothing = """tippy.doc_match(c.doc, '{"_id": {"$in": []}}')"""
        assert sql.column(f"SELECT {nothing} FROM (SELECT) a LEFT JOIN c ON false") == [None]
        assert sql.column(f"SELECT (SELECT {match}) FROM c ORDER BY id") == [False, True, False]
        assert sql.column(f"""UPDATE c SET doc = doc || '{{"age": 2}}' WHERE {match} RETURNING {match}""") == [False]
        upsert = f"""INSERT INTO c (doc) VALUES ('{{"_id": 1}}') ON CONFLICT (id) DO UPDATE SET doc = c.doc
                     WHERE NOT {match} AND tippy.doc_match(excluded.doc, '{{"_id": 1}}') RETURNING true"""
        assert sql.column(upsert) == [True]

        sql.sql("CREATE ROLE reader; GRANT SELECT (doc) ON c TO reader; SET ROLE reader")
        assert sql.value("""SELECT count(*) FROM c WHERE tippy.doc_match(doc, '{"_id": 1, "age": 2}')""") == 1
        sql.sql("RESET ROLE; DROP OWNED BY reader; DROP ROLE reader")


def test_long_keys_stay_distinct(db):
    ids = [random.Random(1).randbytes(5000).hex() + end for end in "ab"]
    with db.connect() as sql:
        create_collection(sql, "c", [{"_id": key, "u": key} for key in ids], unique=["u"])
        for filter in [{"_id": ids[1]}, {"u": {"$gt": ids[0]}}]:
            assert fetch(sql, f"SELECT doc -> '_id' FROM c WHERE tippy.doc_match(doc, {VALUE})", filter) == ids[1:]
        with pytest.raises(psycopg.errors.UniqueViolation):
            insert(sql, "c", [{"_id": 1, "u": ids[0]}])


def test_unique_values_of_arrays(db):
    with db.connect() as sql:
        create_collection(sql, "single", unique=["a"])
        with pytest.raises(psycopg.errors.FeatureNotSupported) as caught:
            insert(sql, "single", [{"_id": 1, "a": [1, 2]}])
        assert code_of(caught.value) == 171

        create_collection(sql, "c")
        sql.sql("""
            CREATE TABLE keys (key bytea PRIMARY KEY) USING tippy;
            CREATE TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON c
                FOR EACH ROW EXECUTE FUNCTION tippy.doc_keep_unique('keys', '{"off": null}', 'a', 'b')""")
        insert(sql, "c", [{"_id": 1, "a": [1, 2, 2]}, {"_id": 2, "a": 2, "b": 1}, {"_id": 3, "a": 2, "off": True}])
        with pytest.raises(psycopg.errors.UniqueViolation):
            insert(sql, "c", [{"_id": 4, "a": [3, 2.0]}])
        sql.sql("""UPDATE c SET doc = tippy.doc_update(doc, '{"$pull": {"a": 2}}') WHERE doc -> '_id' = '1'""")
        insert(sql, "c", [{"_id": 4, "a": [3, 2.0]}])
        assert sql.value("SELECT count(*) FROM keys") == 4
        sql.sql("DELETE FROM c")
        assert sql.value("SELECT count(*) FROM keys") == 0


def test_round_trips_in_a_cluster(make_cluster):
    cluster = make_cluster({"near": ["here"], "far": ["there"]})

    def trips(query, *arguments):
        before = sql.value("SELECT tippy.round_trips()")
        rows = sql.sql(query, [parameter(argument) for argument in arguments])
        return [row for (row,) in rows], sql.value("SELECT tippy.round_trips()") - before

    with cluster["here"].connect() as sql, cluster["there"].connect() as far:
        create_collection(sql, "c", people(0, 50), indexed=["tags"], unique=["email"])
        insert(far, "c", people(50, 50))
        cluster.wait_for_replication()

        find = f"SELECT doc -> '_id' FROM c WHERE tippy.doc_match(doc, {VALUE})"
        assert trips(find, {"_id": 7, "age": 7}) == trips(find, {"email": "user7@example.com"}) == ([7], 0)
        assert trips(find, {"_id": 57}) == trips(find, {"tags": "t57"}) == ([57], 1)

        create_collection(sql, "log", people(7, 1))
        insert(far, "log", people(57, 1))
        cluster.wait_for_replication()
        update = f"UPDATE log SET doc = tippy.doc_update(doc, {VALUE}) WHERE tippy.doc_match(doc, {VALUE})"
        assert trips(f"{update} RETURNING doc -> 'age'", {"$inc": {"age": 1}}, {"_id": 7}) == ([8], 0)
        assert trips(f"{update} RETURNING doc -> 'age'", {"$inc": {"age": 1}}, {"_id": 57}) == ([58], 1)
        with pytest.raises(psycopg.Error) as caught:
            trips(update, {"$inc": {"email": 1}}, {"_id": 57})
        assert code_of(caught.value) == 14

        # Any other assignment may change the key.
        with pytest.raises(psycopg.errors.UniqueViolation):
            trips(f"UPDATE log SET doc = doc || {VALUE} WHERE id = tippy.doc_id({VALUE})", {"_id": 7}, {"_id": 57})

        fresh, given = f"(tippy.doc_fresh({VALUE}))", f"({VALUE})"
        first, second, third = ({"_id": ObjectId()} for _ in range(3))
        assert trips(f"INSERT INTO log (doc) VALUES {fresh}, {fresh}", first, second) == ([], 0)
        assert trips(f"INSERT INTO log (doc) VALUES {given}", third) == ([], 1)
        with pytest.raises(psycopg.errors.UniqueViolation):
            far.sql(
                f"INSERT INTO log (doc) VALUES {fresh}, {given}", [parameter({"_id": ObjectId()}), parameter(first)]
            )

        # Only the primary key is trusted.
        with pytest.raises(psycopg.errors.UniqueViolation):
            trips(f"INSERT INTO c (doc) VALUES {fresh}", {"_id": ObjectId(), "email": "user57@example.com"})
