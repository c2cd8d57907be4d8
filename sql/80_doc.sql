-- Documents; docs/documents.md describes these.  Being immutable, they are sent along to other nodes.

CREATE FUNCTION tippy.doc_support(internal) RETURNS internal
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_support';
COMMENT ON FUNCTION tippy.doc_support(internal) IS
    'internal: checks constant requests, and adds index conditions to filters';

CREATE FUNCTION tippy.doc_from_bson(bson bytea) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_from_bson';
COMMENT ON FUNCTION tippy.doc_from_bson(bytea) IS 'a BSON document as jsonb';

CREATE FUNCTION tippy.doc_to_bson(doc jsonb) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_to_bson';
COMMENT ON FUNCTION tippy.doc_to_bson(jsonb) IS 'a document as BSON';

CREATE FUNCTION tippy.doc_match(doc jsonb, filter jsonb) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support AS 'MODULE_PATHNAME', 'tippy_doc_match';
COMMENT ON FUNCTION tippy.doc_match(jsonb, jsonb) IS 'whether a document passes a MongoDB filter';

CREATE FUNCTION tippy.doc_recheck(doc jsonb, filter jsonb) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_match';
COMMENT ON FUNCTION tippy.doc_recheck(jsonb, jsonb) IS 'what plans call for doc_match, beside its index conditions';

CREATE FUNCTION tippy.doc_update(doc jsonb, "update" jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_update';
COMMENT ON FUNCTION tippy.doc_update(jsonb, jsonb) IS 'a document after a MongoDB update';

CREATE FUNCTION tippy.doc_update(doc jsonb, "update" jsonb, filter jsonb, array_filters jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_update';
COMMENT ON FUNCTION tippy.doc_update(jsonb, jsonb, jsonb, jsonb) IS
    'a document after an update whose paths may have $ and $[identifier]';

CREATE FUNCTION tippy.doc_check_update("update" jsonb, array_filters jsonb DEFAULT '[]') RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_check_update';
COMMENT ON FUNCTION tippy.doc_check_update(jsonb, jsonb) IS 'true, unless the update is an error for any document';

-- These three fail for documents that they are not meant for.  Their cost has them tested after any other condition.

CREATE FUNCTION tippy.doc_changes(doc jsonb, "update" jsonb) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 200 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_changes';
COMMENT ON FUNCTION tippy.doc_changes(jsonb, jsonb) IS 'whether doc_update would change the document';

CREATE FUNCTION tippy.doc_changes(doc jsonb, "update" jsonb, filter jsonb, array_filters jsonb) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 200 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_changes';
COMMENT ON FUNCTION tippy.doc_changes(jsonb, jsonb, jsonb, jsonb) IS 'whether doc_update would change the document';

CREATE FUNCTION tippy.doc_replace(doc jsonb, replacement jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 200 AS 'MODULE_PATHNAME', 'tippy_doc_replace';
COMMENT ON FUNCTION tippy.doc_replace(jsonb, jsonb) IS 'the replacement, with the document''s _id';

CREATE FUNCTION tippy.doc_same(a jsonb, b jsonb) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_same';
COMMENT ON FUNCTION tippy.doc_same(jsonb, jsonb) IS 'whether two values are identical, in their types too';

CREATE FUNCTION tippy.doc_upsert(filter jsonb, "update" jsonb, fallback jsonb, array_filters jsonb DEFAULT '[]')
    RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_upsert';
COMMENT ON FUNCTION tippy.doc_upsert(jsonb, jsonb, jsonb, jsonb) IS
    'what an upsert inserts, with the fallback''s _id if it gets no other';

CREATE FUNCTION tippy.doc_upsert_replacement(filter jsonb, replacement jsonb, fallback jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_upsert_replacement';
COMMENT ON FUNCTION tippy.doc_upsert_replacement(jsonb, jsonb, jsonb) IS
    'what a replacement upserts, with the fallback''s _id if it gets no other';

CREATE FUNCTION tippy.doc_project(doc jsonb, projection jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_project';
COMMENT ON FUNCTION tippy.doc_project(jsonb, jsonb) IS 'a document under a projection of find';

CREATE FUNCTION tippy.doc_reshape(doc jsonb, specification jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_reshape';
COMMENT ON FUNCTION tippy.doc_reshape(jsonb, jsonb) IS 'a document after the stage $project';

CREATE FUNCTION tippy.doc_add_fields(doc jsonb, specification jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support
    AS 'MODULE_PATHNAME', 'tippy_doc_add_fields';
COMMENT ON FUNCTION tippy.doc_add_fields(jsonb, jsonb) IS 'a document after the stage $addFields';

CREATE FUNCTION tippy.doc_eval(doc jsonb, expression jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 SUPPORT tippy.doc_support AS 'MODULE_PATHNAME', 'tippy_doc_eval';
COMMENT ON FUNCTION tippy.doc_eval(jsonb, jsonb) IS 'the value of an aggregation expression; null if it is missing';

CREATE FUNCTION tippy.doc_values(doc jsonb, path text) RETURNS SETOF jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 ROWS 2 AS 'MODULE_PATHNAME', 'tippy_doc_values';
COMMENT ON FUNCTION tippy.doc_values(jsonb, text) IS 'the values of a field, as distinct sees them';

CREATE FUNCTION tippy.doc_unwind(doc jsonb, path text, preserve boolean DEFAULT false, index_field text DEFAULT '')
    RETURNS SETOF jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 ROWS 5 AS 'MODULE_PATHNAME', 'tippy_doc_unwind';
COMMENT ON FUNCTION tippy.doc_unwind(jsonb, text, boolean, text) IS 'the documents that the stage $unwind makes of one';

CREATE FUNCTION tippy.doc_value_key(value jsonb) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_value_key';
COMMENT ON FUNCTION tippy.doc_value_key(jsonb) IS 'a key that compares as MongoDB compares the value';

CREATE FUNCTION tippy.doc_sort_key(doc jsonb, path text, descending boolean) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_sort_key';
COMMENT ON FUNCTION tippy.doc_sort_key(jsonb, text, boolean) IS 'the key by which a document sorts in one direction';
