"""Documents in SQL, and a seeded source of documents and requests."""

import math
import os
import random
import re

import bson
import psycopg
import pytest
from bson import Binary, Code, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.datetime_ms import DatetimeMS

OPTIONS = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS)

# A parameter that holds any value, as jsonb.
VALUE = "(tippy.doc_from_bson(%b) -> 'v')"

FIRST_SEED = int(os.environ.get("SEED", 1))
each_seed = pytest.mark.parametrize(
    "seed", [FIRST_SEED, *(pytest.param(FIRST_SEED + n, marks=pytest.mark.slow) for n in range(1, 11))]
)


def parameter(value):
    return bson.encode({"v": value})


def call(connection, function, *arguments):
    """The value that a function of jsonb gives."""
    return fetch(connection, f"SELECT tippy.{function}({', '.join([VALUE] * len(arguments))})", *arguments)[0]


def fetch(connection, query, *arguments):
    """The values of a query of one column, which has VALUE for each argument."""
    wrapped = f"SELECT tippy.doc_to_bson(jsonb_build_object('v', v)) FROM ({query}) AS q (v)"
    rows = connection.execute(wrapped, [parameter(argument) for argument in arguments], binary=True)
    return [bson.decode(row, OPTIONS)["v"] for (row,) in rows]


def create_collection(connection, name, documents=(), indexed=(), unique=()):
    connection.sql(f"""
        CREATE TABLE {name} (
            id bytea GENERATED ALWAYS AS (tippy.doc_id(doc)) STORED PRIMARY KEY, doc jsonb NOT NULL) USING tippy""")
    for path in indexed:
        connection.sql(f"CREATE INDEX ON {name} USING gin (tippy.doc_keys(doc, '{path}') tippy.doc_keys_ops)")
    for path in unique:
        connection.sql(f"CREATE UNIQUE INDEX ON {name} (tippy.doc_key(doc, '{path}'))")
    insert(connection, name, documents)


def insert(connection, name, documents):
    query = f"INSERT INTO {name} (doc) SELECT tippy.doc_from_bson(b) FROM unnest(%b::bytea[]) b"
    connection.sql(query, [[bson.encode(document) for document in documents]])


def code_of(error: psycopg.Error):
    """MongoDB's code for an error.  Any other error is raised again."""
    match = re.fullmatch(r"MongoDB error code (\d+)\.", error.diag.message_detail or "")
    if match is None:
        raise error
    return int(match[1])


def exact(value):
    """What is equal only for the same values of the same types, in any order of fields."""
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [exact(item) for item in value]
    if isinstance(value, Decimal128) and value.to_decimal().is_nan():
        return "Decimal128 NaN"
    if isinstance(value, Regex):
        value = Regex(value.pattern, int(value.flags))
    if type(value) is int and not -(2**31) <= value < 2**31:
        value = Int64(value)
    return f"{type(value).__name__} {value!r}"


def in_jsonb_order(value):
    """MongoDB compares objects in the order of their fields, so both sides get the one that jsonb has."""
    if isinstance(value, dict):
        return {name: in_jsonb_order(value[name]) for name in sorted(value, key=lambda n: (len(n.encode()), n))}
    return [in_jsonb_order(item) for item in value] if isinstance(value, list) else value


SMALL = [0, 1, 2, 3, -1, 5]
NUMBERS = [
    *(2**31 - 1, -(2**31), 2**31, Int64(1), Int64(3), 2**53 + 1, 2**63 - 1, -(2**63)),
    *(0.0, -0.0, 1.0, 2.5, 0.1, -1.5, 2.0**53, 2.0**63, 1e300, 5e-324, math.nan, math.inf, -math.inf),
    *map(Decimal128, ["1", "1.00", "2.5", "0.1", "-0", "1E+3", "NaN", "-Infinity", "9" * 34, "7E-6176", "3E+6144"]),
]
STRINGS = ["", "a", "ab", "abc", "A", "b", "é", "a\nb", "a\0b", "1", "x" * 600, "x" * 600 + "y"]
OTHERS = [
    *(True, False, None, None, None, MinKey(), MaxKey(), Code("a"), Timestamp(1, 2), Timestamp(2**32 - 1, 1)),
    *(ObjectId("0" * 24), ObjectId("f1" * 12), b"", b"b", b"aa", Binary(b"a", 128)),
    *map(DatetimeMS, [0, -1, 1_700_000_000_123, -(2**50), 2**50]),
]
PATTERNS = ["^a", "b$", "^ab?", "^ab*c", "a.b", "^A", "^b", "^a|b", "", "^é", r"^\d", "^x{599}", "^" + "x" * 600 + "y"]
NAMES = ["a", "a", "a", "b", "b", "c", "0", "1"]
TYPES = ["number", "string", "array", "object", "null", "int", "long", "double", "decimal", "regex", 1, 8, 9, -1, 127]


class Generator:
    """Few names and values, so that they often meet; and now and then something that does not belong."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, make, least=0, most=3):
        return [make() for _ in range(self.random.randint(least, most))]

    def mostly(self, value):
        return self.value(1) if self.chance(0.04) else value

    def number(self):
        return self.pick(*self.pick(SMALL, NUMBERS))

    def regex(self):
        return Regex(self.pick(*PATTERNS), self.pick("", "", "", "i", "m", "s"))

    def scalar(self):
        return self.regex() if self.chance(0.03) else self.pick(*self.pick(SMALL, SMALL, NUMBERS, STRINGS, OTHERS))

    def value(self, depth=2):
        if depth == 0 or self.chance(0.6 - 0.1 * depth):
            return self.scalar()
        return self.some(lambda: self.value(depth - 1)) if self.chance(0.55) else self.object(depth - 1)

    def object(self, depth):
        return dict(self.some(lambda: (self.pick(*NAMES), self.value(depth))))

    def document(self):
        return in_jsonb_order({name: self.value(3) for name in "abc" if self.chance(0.85)})

    def path(self):
        return ".".join([self.pick(*"aaabbc"), *(self.pick(*NAMES) for _ in range(self.pick(0, 0, 0, 1, 1, 2, 3)))])

    def operator(self, depth):
        name = self.pick(
            *("$eq", "$ne", "$lt", "$lte", "$gt", "$gte", "$in", "$nin", "$exists", "$type", "$size", "$all", "$regex"),
            *(("$mod", "$elemMatch", "$elemMatch", "$not") if depth > 0 else ()),
        )
        match name:
            case "$in" | "$nin":
                operand = self.some(lambda: self.value(1))
            case "$all":
                searches = depth > 0 and self.chance(0.3)
                operand = self.some(lambda: {"$elemMatch": self.search(depth - 1)} if searches else self.value(1), 0, 2)
            case "$exists":
                operand = self.pick(True, False)
            case "$type":
                operand = self.pick(*TYPES) if self.chance(0.8) else self.some(lambda: self.pick(*TYPES))
            case "$size":
                operand = self.pick(0, 1, 2, 3, 2.0)
            case "$mod":
                operand = [self.number(), self.pick(0, 1, -1, 1.5)]
            case "$regex":
                pattern = self.mostly(self.pick(*PATTERNS, "(", self.regex()))
                return {name: pattern} | ({"$options": self.pick("i", "ms", "x", "q")} if self.chance(0.3) else {})
            case "$elemMatch":
                operand = self.search(depth - 1)
            case "$not":
                operand = self.regex() if self.chance(0.2) else self.operators(depth - 1)
            case _:
                operand = self.value(self.pick(0, 1, 2))
        return {"$nope" if self.chance(0.005) else name: self.mostly(operand)}

    def operators(self, depth):
        return self.operator(depth) | (self.operator(depth) if self.chance(0.3) else {})

    def condition(self, depth):
        return self.value(1) if self.chance(0.25) else self.operators(depth)

    def search(self, depth):
        return self.operators(depth) if self.chance(0.5) else self.filter(depth, lambda: self.pick(*NAMES, "a.b"))

    def filter(self, depth=2, path=None):
        result = {}
        for _ in range(self.pick(1, 1, 1, 2)):
            if depth > 0 and self.chance(0.2):
                branches = self.some(lambda: self.filter(depth - 1, path), 1)
                result[self.pick("$and", "$or", "$or", "$nor")] = self.mostly(branches)
            else:
                result[(path or self.path)()] = self.condition(depth)
        return in_jsonb_order(result)

    def push(self):
        clauses = {
            "$slice": lambda: self.pick(0, 1, 2, -1, -2, 9, 2.0),
            "$position": lambda: self.pick(0, 1, -1, -9, 9),
            "$sort": lambda: self.pick(1, -1, {"a": 1}, {"b": -1}, {"a.b": 1}),
        }
        each = {"$each": self.mostly(self.some(self.value))}
        return each | {name: self.mostly(make()) for name, make in clauses.items() if self.chance(0.3)}

    def operand(self, operator):
        match operator:
            case "$inc" | "$mul":
                return self.number()
            case "$rename":
                return self.path()
            case "$bit":
                return {self.pick("and", "or", "xor"): self.mostly(self.pick(5, -2, Int64(6), 2**40 + 1))}
            case "$push" if self.chance(0.7):
                return self.push()
            case "$addToSet" if self.chance(0.5):
                return {"$each": self.mostly(self.some(lambda: self.value(1), 0, 4))}
            case "$pull":
                # MongoDB refuses $not here, if it comes first.
                search = self.search(1)
                return self.value(1) if self.chance(0.4) or "$not" in search else search
            case "$pullAll":
                return self.some(lambda: self.value(1))
            case "$pop":
                return self.pick(1, -1)
        return self.value()

    def path_into(self, value, wanted):
        """A path that exists, by preference to a value of the types wanted, and mostly one that ends there."""

        def paths(value, prefix):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                part = self.pick(name, name, name, "$[]", "$[x]", "$") if isinstance(value, list) else name
                yield f"{prefix}{part}", item
                if isinstance(item, dict | list):
                    yield from paths(item, f"{prefix}{part}.")

        found = [path for path, item in paths(value, "") if isinstance(item, wanted)]
        if not found or self.chance(0.25):
            return self.pick("_id", "a..b", "", "a.5", "$a") if self.chance(0.1) else self.path()
        return self.pick(*found) + (f".{self.pick(*NAMES)}" if self.chance(0.1) else "")

    def update(self, document):
        """An update, and the array filters that it needs."""
        numbers = (int, float, Decimal128)
        targets = {"$inc": numbers, "$mul": numbers, "$bit": int}
        targets |= dict.fromkeys(["$push", "$addToSet", "$pull", "$pullAll", "$pop"], list)
        targets |= dict.fromkeys(["$set", "$unset", "$min", "$max", "$rename", "$setOnInsert"], object)
        update = {}
        for _ in range(self.pick(1, 1, 1, 2, 3)):
            operator = self.pick(*targets)
            field = {self.path_into(document, targets[operator]): self.mostly(self.operand(operator))}
            update.setdefault("$nope" if self.chance(0.005) else operator, {}).update(field)
        selects = any("$[x]" in path for fields in update.values() for path in fields)
        array_filters = [{self.pick("x", "x", "x.a"): self.condition(0)}] if selects != self.chance(0.01) else []
        return in_jsonb_order(update), in_jsonb_order(array_filters)

    def expression(self, depth=2):
        """It has no constants, since MongoDB raises their errors even in branches that are not taken."""
        if depth == 0 or self.chance(0.2):
            return "$" + self.pick(self.path(), *"mnst")
        arities = dict.fromkeys(["$abs", "$size", "$not", "$type", "$sum", "$avg", "$min", "$max"], 1)
        arities |= dict.fromkeys(["$add", "$subtract", "$multiply", "$divide", "$concat", "$in", "$arrayElemAt"], 2)
        arities |= dict.fromkeys(["$ifNull", "$eq", "$ne", "$lt", "$gte", "$cmp", "$and", "$or"], 2) | {"$cond": 3}
        operator = self.pick(*arities)
        return {operator: [self.expression(depth - 1) for _ in range(arities[operator])]}

    def projection(self):
        flag = self.pick(0, 1, 1)
        result = dict.fromkeys(self.some(self.path, 0, 2), flag)
        if self.chance(0.3):
            result[self.path()] = self.pick(
                1 - flag, {"$slice": self.pick(0, 1, -1, -2, [1, 1], [-2, 5])}, f"${self.path()}", {"b": flag}
            )
        if self.chance(0.15):
            result[self.pick(*"abc")] = {"$elemMatch": self.search(0)}
        return in_jsonb_order(result | ({"_id": self.pick(0, 1)} if self.chance(0.3) else {}))
