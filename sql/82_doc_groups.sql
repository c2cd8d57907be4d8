-- The accumulators of $group.  To them a null is a missing value.

CREATE FUNCTION tippy.doc_sum_step(internal, jsonb) RETURNS internal
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_sum_step';
COMMENT ON FUNCTION tippy.doc_sum_step(internal, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_push_step(internal, jsonb) RETURNS internal
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_push_step';
COMMENT ON FUNCTION tippy.doc_push_step(internal, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_add_to_set_step(internal, jsonb) RETURNS internal
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_add_to_set_step';
COMMENT ON FUNCTION tippy.doc_add_to_set_step(internal, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_sum_final(internal) RETURNS jsonb
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_sum_final';
COMMENT ON FUNCTION tippy.doc_sum_final(internal) IS 'internal: the result of an aggregate';

CREATE FUNCTION tippy.doc_avg_final(internal) RETURNS jsonb
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_avg_final';
COMMENT ON FUNCTION tippy.doc_avg_final(internal) IS 'internal: the result of an aggregate';

CREATE FUNCTION tippy.doc_gather_final(internal) RETURNS jsonb
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_gather_final';
COMMENT ON FUNCTION tippy.doc_gather_final(internal) IS 'internal: the result of an aggregate';

CREATE FUNCTION tippy.doc_min_step(jsonb, jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_min_step';
COMMENT ON FUNCTION tippy.doc_min_step(jsonb, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_max_step(jsonb, jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_max_step';
COMMENT ON FUNCTION tippy.doc_max_step(jsonb, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_first_step(jsonb, jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_first_step';
COMMENT ON FUNCTION tippy.doc_first_step(jsonb, jsonb) IS 'internal: a step of an aggregate';

CREATE FUNCTION tippy.doc_last_step(jsonb, jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_last_step';
COMMENT ON FUNCTION tippy.doc_last_step(jsonb, jsonb) IS 'internal: a step of an aggregate';

CREATE AGGREGATE tippy.doc_sum(jsonb) (
    SFUNC = tippy.doc_sum_step, STYPE = internal, FINALFUNC = tippy.doc_sum_final, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_sum(jsonb) IS 'the accumulator $sum';

CREATE AGGREGATE tippy.doc_avg(jsonb) (
    SFUNC = tippy.doc_sum_step, STYPE = internal, FINALFUNC = tippy.doc_avg_final, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_avg(jsonb) IS 'the accumulator $avg';

CREATE AGGREGATE tippy.doc_push(jsonb) (
    SFUNC = tippy.doc_push_step, STYPE = internal, FINALFUNC = tippy.doc_gather_final, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_push(jsonb) IS 'the accumulator $push';

CREATE AGGREGATE tippy.doc_add_to_set(jsonb) (
    SFUNC = tippy.doc_add_to_set_step, STYPE = internal, FINALFUNC = tippy.doc_gather_final, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_add_to_set(jsonb) IS 'the accumulator $addToSet';

CREATE AGGREGATE tippy.doc_min(jsonb) (SFUNC = tippy.doc_min_step, STYPE = jsonb, INITCOND = 'null', PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_min(jsonb) IS 'the accumulator $min';

CREATE AGGREGATE tippy.doc_max(jsonb) (SFUNC = tippy.doc_max_step, STYPE = jsonb, INITCOND = 'null', PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_max(jsonb) IS 'the accumulator $max';

CREATE AGGREGATE tippy.doc_first(jsonb) (SFUNC = tippy.doc_first_step, STYPE = jsonb, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_first(jsonb) IS 'the accumulator $first';

CREATE AGGREGATE tippy.doc_last(jsonb) (SFUNC = tippy.doc_last_step, STYPE = jsonb, PARALLEL = SAFE);
COMMENT ON AGGREGATE tippy.doc_last(jsonb) IS 'the accumulator $last';
