"""Damaged and senseless input must give a result or one of the functions' own errors, and never a crash."""

import json

import bson
import psycopg
import pytest

from doc.helpers import VALUE, Generator, code_of, each_seed, parameter

VOCABULARY = r"""
    $eq $ne $lt $gte $in $nin $exists $type $size $all $elemMatch $regex $options $and $or $nor $not $mod
    $set $unset $inc $mul $div $min $max $rename $bit $push $addToSet $pull $pullAll $pop $setOnInsert
    $each $slice $position $sort $expr $comment $ref $id $literal $cond $add $divide $arrayElemAt $year
    $oid $date $numberLong $numberInt $numberDouble $numberDecimal $binary $regularExpression $timestamp
    $minKey $code $string $$oid $$ROOT $$ $ $[] $[x] $[ base64 subType pattern options t i and xor
    a b _id 0 1 01 99999999999999999999 a.0 a.a.0 a.$[].a a.$ a. . é NaN 1E+6111 1e-9999 ==== ff ( ^a\
    2020-02-30T00:00:00Z 0000-01-01T00:00:00.000Z ffffffffffffffffffffffff 9223372036854775808
"""
WORDS = ["", *VOCABULARY.split()]
NUMBERS = [0, -1, 1.5, 2**31, 2**63, -(2**63), 2**63 - 1, 10**400, 1e-320, 1e308]

# An error that is not one of the functions' own has no such detail, and ends the statement.
ATTEMPT = """
    CREATE FUNCTION attempt(function text, doc jsonb, request jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
    DECLARE
        result jsonb;
        again jsonb;
        detail text;
    BEGIN
        result := CASE function
            WHEN 'match' THEN to_jsonb(tippy.doc_match(doc, request))
            WHEN 'update' THEN tippy.doc_update(doc, request, '{"a": {"$exists": true}}', '[]')
            WHEN 'upsert' THEN tippy.doc_upsert(doc, request, '{"_id": 1}')
            WHEN 'project' THEN tippy.doc_project(doc, request)
            WHEN 'eval' THEN tippy.doc_eval(doc, request)
        END;
        IF function = 'match' THEN
            EXECUTE 'SELECT FROM indexed WHERE tippy.doc_match(doc, $1)' USING request;
        END IF;

        -- The result must be sound jsonb, and survive as text and as BSON, which may respell it once.
        result := jsonb_build_object('v', result);
        ASSERT tippy.doc_same(result, result::text::jsonb), result::text;
        again := tippy.doc_from_bson(tippy.doc_to_bson(result));
        ASSERT length(tippy.doc_to_bson(again)) = length(tippy.doc_to_bson(result)), result::text;
        ASSERT tippy.doc_same(again, tippy.doc_from_bson(tippy.doc_to_bson(again))), result::text;
        PERFORM tippy.doc_keys(result, 'v.a'), tippy.doc_sort_key(result, 'v.a.a', true);
        RETURN true;
    EXCEPTION WHEN data_exception OR program_limit_exceeded OR feature_not_supported THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
        IF detail NOT LIKE 'MongoDB error code %' THEN
            RAISE;
        END IF;
        RETURN false;
    END $$;
    CREATE TABLE indexed (doc jsonb);
    CREATE INDEX ON indexed USING gin (tippy.doc_keys(doc, 'a') tippy.doc_keys_ops);
    CREATE INDEX ON indexed (tippy.doc_key(doc, 'b'))"""


def mutate(generator, value):
    """Replace a few names and values anywhere in JSON, also within the spelling of a BSON type."""
    if generator.chance(0.03):
        word = generator.pick(*WORDS)
        return generator.pick(word, word, generator.pick(*NUMBERS), None, True, [], {}, [value], {word: value})
    if isinstance(value, list):
        return [mutate(generator, item) for item in value]
    if isinstance(value, dict):
        return {
            generator.pick(*WORDS) if generator.chance(0.05) else name: mutate(generator, item)
            for name, item in value.items()
        }
    return value


@each_seed
@pytest.mark.parametrize(
    ("function", "count"), [("match", 2500), ("update", 2500), ("upsert", 400), ("project", 400), ("eval", 400)]
)
def test_mutated_requests(db, seed, function, count):
    generator = Generator(seed)
    requests = {
        "match": lambda document: generator.filter(),
        "update": lambda document: generator.update(document)[0],
        "upsert": lambda document: generator.update(document)[0],
        "project": lambda document: generator.projection(),
        "eval": lambda document: generator.expression(),
    }
    cases = [[document, requests[function](document)] for document in (generator.document() for _ in range(count))]
    with db.connect() as sql:
        sql.sql(ATTEMPT)
        spelled = sql.value(f"SELECT {VALUE}", [parameter(cases)])
        mutants = json.dumps([[mutate(generator, part) for part in case] for case in spelled])
        query = "SELECT avg(attempt(%s, c -> 0, c -> 1)::int) FROM jsonb_array_elements(%s::jsonb) c"
        assert 0.1 < sql.value(query, [function, mutants]) < 0.9


@each_seed
def test_damaged_bson(db, seed):
    generator = Generator(seed)
    accepted = 0
    with db.connect(prepare_threshold=0) as sql:
        for _ in range(1500):
            damaged = bytearray(bson.encode(generator.document()))
            for _ in range(generator.pick(1, 1, 2)):
                byte = generator.pick(0, 1, 0x7F, 0x80, 0xFF, generator.random.randrange(20))
                damaged[generator.random.randrange(len(damaged))] = byte
            try:
                query = """SELECT tippy.doc_same(d, d::text::jsonb)
                                  AND tippy.doc_same(d, tippy.doc_from_bson(tippy.doc_to_bson(d)))
                           FROM tippy.doc_from_bson(%b) d"""
                assert sql.value(query, [damaged[: generator.pick(None, None, None, -1, 3)]]), damaged
                accepted += 1
            except psycopg.Error as error:
                assert code_of(error) in (2, 22)
    assert 100 < accepted < 1400
