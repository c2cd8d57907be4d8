"""What the comparison with MongoDB cannot show: spellings, limits, tippy's own operators, and concurrency."""

import datetime
import decimal
import json
import math
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import bson
import psycopg
import pytest
from bson import Binary, Code, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.datetime_ms import DatetimeMS
from bson.decimal128 import create_decimal128_context

from doc.helpers import VALUE, call, code_of, create_collection, exact, fetch, insert, parameter

MEGABYTE = 2**20

SPELLINGS = [
    (5, "5"),
    (Int64(2**40), "1099511627776"),
    (5.0, "5.0"),
    (0.1, "0.1"),
    (1e18, "1000000000000000000.0"),
    (1e22, "10000000000000000000000"),
    (Int64(5), '{"$numberLong": "5"}'),
    (-0.0, '{"$numberDouble": "-0.0"}'),
    (math.nan, '{"$numberDouble": "NaN"}'),
    (-math.inf, '{"$numberDouble": "-Infinity"}'),
    (Decimal128("1.50"), '{"$numberDecimal": "1.50"}'),
    (ObjectId("0123456789abcdef01234567"), '{"$oid": "0123456789abcdef01234567"}'),
    (datetime.datetime(2020, 2, 29, 3, 4, 5, 678000), '{"$date": "2020-02-29T03:04:05.678Z"}'),
    (datetime.datetime(1, 1, 1), '{"$date": "0001-01-01T00:00:00.000Z"}'),
    (DatetimeMS(-(2**63)), '{"$date": -9223372036854775808}'),
    (Binary(b"\0\xff", 128), '{"$binary": {"base64": "AP8=", "subType": "80"}}'),
    (Regex("^a", "im"), '{"$regularExpression": {"options": "im", "pattern": "^a"}}'),
    (Timestamp(2**32 - 1, 2), '{"$timestamp": {"i": 2, "t": 4294967295}}'),
    (MinKey(), '{"$minKey": 1}'),
    (MaxKey(), '{"$maxKey": 1}'),
    (Code("f()"), '{"$code": "f()"}'),
    ("a\0\0é", '{"$string": ["a", "", "é"]}'),
    ({"$oid": "f" * 24}, '{"$$oid": "ffffffffffffffffffffffff"}'),
    ({"$$date": 1}, '{"$$$date": 1}'),
    (DBRef("c", 1, "d"), '{"$db": "d", "$id": 1, "$ref": "c"}'),
]


@pytest.fixture(scope="module")
def database(shared_server):
    return shared_server.create_database("document_functions")


@pytest.fixture
def sql(database):
    with database.connect() as connection:
        yield connection


def error_of(action, *arguments):
    with pytest.raises(psycopg.Error) as caught:
        action(*arguments)
    return caught.value.sqlstate, code_of(caught.value)


def nested(levels, value=1):
    return {"a": nested(levels - 1, value)} if levels else value


def test_spellings(sql):
    for value, text in SPELLINGS:
        assert sql.value(f"SELECT {VALUE}::text", [parameter(value)]) == text
        encoded = sql.value("SELECT tippy.doc_to_bson(jsonb_build_object('v', %s::jsonb))", [text])
        assert encoded == parameter(value), text


def test_what_only_resembles_a_tag_is_an_object(sql):
    for text in ['{"$oid": 5}', '{"$date": "2021-02-29T00:00:00Z"}', '{"$numberLong": "1", "a": 1}']:
        assert bson.decode(sql.value("SELECT tippy.doc_to_bson(%s)", [text])) == json.loads(text)
    document = {"a": {"$date": 1, "b": 2}}
    assert call(sql, "doc_match", document, {"a.$date": 1})
    assert call(sql, "doc_update", document, {"$unset": {"a.b": 1}}) == {"a": {"$date": 1}}


def random_decimal(chance):
    digits = chance.choice(["0", "5", "9" * 34, "5" + "0" * 33, str(chance.randrange(10 ** chance.randint(1, 34)))])
    exponent = chance.choice([0, chance.randint(-40, 40), chance.randint(-6176, 6111), -6176, 6111])
    return Decimal128(f"{chance.choice('+-')}{digits}E{exponent}")


def test_any_number_comes_back_and_sorts_in_its_place(sql):
    chance = random.Random(1)
    doubles = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(1000)]
    integers = [chance.choice([1, -1]) * chance.getrandbits(bits) for bits in range(64) for _ in range(9)]
    integers += [sign * 10**zeros for sign in (1, -1) for zeros in range(19)] + [-(2**63)]
    numbers = [*filter(math.isfinite, doubles), *integers, *map(float, integers), *(n / 1000 for n in integers)]
    numbers += [random_decimal(chance) for _ in range(1000)]
    assert sql.value(
        "SELECT tippy.doc_to_bson(tippy.doc_from_bson(%b)::text::jsonb)", [parameter(numbers)]
    ) == parameter(numbers)

    query = f"SELECT v FROM jsonb_array_elements({VALUE}) WITH ORDINALITY q (v, n) ORDER BY tippy.doc_value_key(v), n"
    expected = sorted(numbers, key=lambda n: n.to_decimal() if isinstance(n, Decimal128) else decimal.Decimal(n))
    assert exact(fetch(sql, query, numbers)) == exact(expected)


@pytest.mark.parametrize("operation", ["add", "subtract", "multiply", "divide"])
def test_decimal_arithmetic_is_ieee_754(sql, operation):
    chance = random.Random(operation)
    context = create_decimal128_context()
    context.clear_traps()
    pairs = [[random_decimal(chance), random_decimal(chance)] for _ in range(300)]
    pairs = [pair for pair in pairs if operation != "divide" or pair[1].to_decimal() != 0]
    expected = [Decimal128(getattr(context, operation)(a.to_decimal(), b.to_decimal())) for a, b in pairs]
    assert exact(call(sql, "doc_eval", {}, [{f"${operation}": pair} for pair in pairs])) == exact(expected)


def test_div(sql):
    for before, divisor, after in [
        (10, 2, 5),
        (7, 2, 3.5),
        (Int64(8), -2, Int64(-4)),
        (-(2**31), -1, 2**31),
        (1, 0.5, 2.0),
    ]:
        assert exact(call(sql, "doc_update", {"n": before}, {"$div": {"n": divisor}})) == exact({"n": after})
    assert call(sql, "doc_update", {}, {"$div": {"n": 2}}) == {"n": 0}
    assert error_of(call, sql, "doc_update", {"n": 1}, {"$div": {"n": 0.0}}) == ("22012", 2)
    assert error_of(call, sql, "doc_update", {"n": "1"}, {"$div": {"n": 2}}) == ("22023", 14)


def test_a_whole_number_beyond_64_bits_is_exact(sql):
    document = json.dumps({"a": 12345678901234567890})
    assert not sql.value("SELECT tippy.doc_match(%s, %s)", [document, json.dumps({"a": 12345678901234567891})])
    increased = sql.value("""SELECT tippy.doc_update(%s, '{"$inc": {"a": 1}}')""", [document])
    assert increased == {"a": {"$numberDecimal": "12345678901234567891"}}


def test_overflow_is_an_error(sql):
    for n, update in [(2**63 - 1, {"$inc": {"n": 1}}), (2**62, {"$mul": {"n": 2}}), (-(2**63), {"$div": {"n": -1}})]:
        assert error_of(call, sql, "doc_update", {"n": n}, update) == ("22003", 2)


def test_an_array_gives_the_order_that_an_object_has_lost(sql):
    assert call(sql, "doc_update", {"n": 1}, {"$bit": {"n": [{"or": 6}, {"and": 3}]}}) == {"n": 3}
    assert call(sql, "doc_update", {"n": 1}, {"$bit": {"n": {"or": 6, "and": 3}}}) == {"n": 7}
    rows = [{"a": 1, "b": 1}, {"a": 2, "b": 2}, {"a": 0, "b": 2}]
    pushed = call(sql, "doc_update", {}, {"$push": {"v": {"$each": rows, "$sort": [{"b": -1}, {"a": 1}]}}})
    assert pushed == {"v": rows[::-1]}
    unordered = {"$push": {"v": {"$each": rows, "$sort": {"b": -1, "a": 1}}}}
    assert error_of(call, sql, "doc_update", {}, unordered) == ("22023", 2)


def test_200_levels(sql):
    deepest = nested(200, Binary(b"a scalar is not a level", 128))
    path = ".".join("a" * 200)
    assert call(sql, "doc_match", deepest, {path: {"$type": "binData"}})
    assert call(sql, "doc_update", {}, {"$set": {path: 1}}) == nested(200)
    assert call(sql, "doc_update", {}, {"$set": deepest}) == deepest

    for function, *arguments in [
        ("doc_match", nested(201), {}),
        ("doc_match", nested(200, []), {}),
        ("doc_id", {"_id": 1} | nested(201)),
        ("doc_update", nested(201), {"$unset": {"a": 1}}),
        ("doc_update", {}, {"$set": {path: {}}}),
        ("doc_update", {}, {"$push": {path: 1}}),
        ("doc_update", {}, {"$set": {f"{path}.a": 1}}),
        ("doc_match", {}, nested(300)),
    ]:
        assert error_of(call, sql, function, *arguments) == ("54000", 15)
    deep = "(repeat('{\"$and\": [', 1000) || '{}' || repeat(']}', 1000))::jsonb"
    assert error_of(sql.sql, f"SELECT tippy.doc_match('{{}}', {deep})") == ("54000", 15)


def test_32_megabytes(sql):
    room = 32 * MEGABYTE - len(bson.encode({"_id": 1, "s": ""}))
    create_collection(sql, "large", [{"_id": 1, "s": "x" * room}])
    assert sql.value("SELECT length(tippy.doc_to_bson(doc)) FROM large") == 32 * MEGABYTE
    assert error_of(insert, sql, "large", [{"_id": 2, "s": "x" * (room + 1)}]) == ("54000", 10334)
    assert error_of(sql.sql, """UPDATE large SET doc = tippy.doc_update(doc, '{"$set": {"n": 1}}')""") == (
        "54000",
        10334,
    )


def test_a_small_update_cannot_take_much_memory(sql):
    assert error_of(call, sql, "doc_update", {"a": []}, {"$set": {"a.1500001": 1}}) == ("54000", 34)
    padding = {"$set": {"a.$[].1500000": 1}}
    assert error_of(call, sql, "doc_update", {"a": [[]] * 1000}, padding) == ("54000", 10334)


def test_a_runaway_regular_expression_can_be_cancelled(sql):
    sql.sql("SET statement_timeout = '100ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        call(sql, "doc_match", {"s": "a" * MEGABYTE + "!b"}, {"s": {"$regex": ".{1,60000}?ab"}})


def test_constant_requests_are_checked_without_documents(sql):
    sql.sql("CREATE TEMPORARY TABLE nothing (doc jsonb)")
    for function, code in [("doc_match", 2), ("doc_update", 9), ("doc_project", 16410), ("doc_eval", 168)]:
        assert error_of(sql.sql, f"""SELECT tippy.{function}(doc, '{{"$nope": 1}}') FROM nothing""") == ("22023", code)


def test_the_request_may_differ_from_row_to_row(sql):
    query = """SELECT tippy.doc_match('{"a": 2}', jsonb_build_object('a', n / 2)) FROM generate_series(2, 6) n"""
    assert sql.column(query) == [False, False, True, True, False]


def test_concurrent_updates_lose_nothing(database):
    database.sql("CREATE TABLE counter (doc jsonb) USING tippy; INSERT INTO counter VALUES ('{}')")

    def work(writer):
        with database.connect() as sql:
            for n in range(50):
                update = {"$inc": {"n": 1}, "$push": {"log": writer * 50 + n}, "$max": {"top": writer * 50 + n}}
                sql.sql("UPDATE counter SET doc = tippy.doc_update(doc, %s)", [json.dumps(update)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    result = database.value("SELECT doc FROM counter")
    assert (result["n"], result["top"], sorted(result["log"])) == (200, 199, list(range(200)))


def test_only_the_chosen_document_is_asked_whether_it_changes(sql):
    create_collection(sql, "tiny", [{"_id": 1, "n": "text"}, {"_id": 2, "n": 1}])
    sql.sql("SET plan_cache_mode = force_generic_plan; SET enable_indexscan = off; SET enable_bitmapscan = off")
    sql.prepare_threshold = 0
    for changes, request in [
        ("tippy.doc_changes(doc, tippy.doc_from_bson(%b))", {"$inc": {"n": 1}}),
        ("doc <> tippy.doc_replace(doc, tippy.doc_from_bson(%b))", {"_id": 2}),
    ]:
        query = f"SELECT doc FROM tiny WHERE id = tippy.doc_id(tippy.doc_from_bson(%b)) AND {changes}"
        rows = sql.execute(query, [bson.encode({"_id": 2}), bson.encode(request)]).fetchall()
        assert rows == [({"_id": 2, "n": 1},)]
