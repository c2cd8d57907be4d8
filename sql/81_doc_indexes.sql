-- The indexes of documents, which src/doc/plan.c recognizes by these functions.

CREATE FUNCTION tippy.doc_id(doc jsonb) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_id';
COMMENT ON FUNCTION tippy.doc_id(jsonb) IS 'the index key of a document''s _id';

CREATE FUNCTION tippy.doc_fresh(doc jsonb) RETURNS jsonb
    LANGUAGE c VOLATILE STRICT AS 'MODULE_PATHNAME', 'tippy_doc_fresh';
COMMENT ON FUNCTION tippy.doc_fresh(jsonb) IS
    'the document, whose newly made ObjectId need not be looked for on other nodes';

CREATE FUNCTION tippy.doc_key(doc jsonb, path text) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_key';
COMMENT ON FUNCTION tippy.doc_key(jsonb, text) IS 'the one index key of a field, for a unique index';

CREATE FUNCTION tippy.doc_keys(doc jsonb, path text) RETURNS bytea[]
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_keys';
COMMENT ON FUNCTION tippy.doc_keys(jsonb, text) IS 'the index keys of a field, for a GIN index';

CREATE FUNCTION tippy.doc_keys_within(keys bytea[], bounds bytea[]) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100 AS 'MODULE_PATHNAME', 'tippy_doc_keys_within';
COMMENT ON FUNCTION tippy.doc_keys_within(bytea[], bytea[]) IS 'the function of the operator <@>';

CREATE FUNCTION tippy.doc_keys_selectivity(internal, oid, internal, integer) RETURNS float8
    LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_keys_selectivity';
COMMENT ON FUNCTION tippy.doc_keys_selectivity(internal, oid, internal, integer) IS
    'internal: the selectivity of the operator <@>';

CREATE OPERATOR tippy.<@> (
    LEFTARG = bytea[], RIGHTARG = bytea[], FUNCTION = tippy.doc_keys_within, RESTRICT = tippy.doc_keys_selectivity);
COMMENT ON OPERATOR tippy.<@> (bytea[], bytea[]) IS 'whether any key lies within any pair of bounds';

CREATE FUNCTION tippy.doc_gin_extract_query(bytea[], internal, smallint, internal, internal, internal, internal)
    RETURNS internal
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_gin_extract_query';
COMMENT ON FUNCTION tippy.doc_gin_extract_query(bytea[], internal, smallint, internal, internal, internal, internal) IS
    'internal: support for GIN';

CREATE FUNCTION tippy.doc_gin_compare_partial(bytea, bytea, smallint, internal) RETURNS integer
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_gin_compare_partial';
COMMENT ON FUNCTION tippy.doc_gin_compare_partial(bytea, bytea, smallint, internal) IS 'internal: support for GIN';

CREATE FUNCTION tippy.doc_gin_consistent(internal, smallint, bytea[], integer, internal, internal, internal)
    RETURNS "char"
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_doc_gin_consistent';
COMMENT ON FUNCTION tippy.doc_gin_consistent(internal, smallint, bytea[], integer, internal, internal, internal) IS
    'internal: support for GIN';

CREATE OPERATOR CLASS tippy.doc_keys_ops FOR TYPE bytea[] USING gin AS
    OPERATOR 1 tippy.<@> (bytea[], bytea[]),
    FUNCTION 1 pg_catalog.byteacmp(bytea, bytea),
    FUNCTION 2 pg_catalog.ginarrayextract(anyarray, internal, internal),
    FUNCTION 3 tippy.doc_gin_extract_query(bytea[], internal, smallint, internal, internal, internal, internal),
    FUNCTION 5 tippy.doc_gin_compare_partial(bytea, bytea, smallint, internal),
    FUNCTION 6 tippy.doc_gin_consistent(internal, smallint, bytea[], integer, internal, internal, internal),
    STORAGE bytea;
COMMENT ON OPERATOR CLASS tippy.doc_keys_ops USING gin IS 'for tippy.doc_keys';

CREATE FUNCTION tippy.doc_unique_keys(doc jsonb, paths text[]) RETURNS bytea[]
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10 AS 'MODULE_PATHNAME', 'tippy_doc_unique_keys';
COMMENT ON FUNCTION tippy.doc_unique_keys(jsonb, text[]) IS
    'the keys that a unique index over arrays holds for a document';

-- No index method keeps several unique keys for a row, so a table does.  The arguments are its name, in the
-- collection's schema, a filter for the documents that have keys, and the paths.
CREATE FUNCTION tippy.doc_keep_unique() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    keys text := format('%I.%I', TG_TABLE_SCHEMA, TG_ARGV[0]);
    before bytea[] := '{}';
    after bytea[] := '{}';
    gone bytea[];
    deleted bigint;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        EXECUTE format('DELETE FROM %s', keys);
        RETURN NULL;
    END IF;

    IF tippy.doc_match(OLD.doc, TG_ARGV[1]::jsonb) THEN
        before := tippy.doc_unique_keys(OLD.doc, TG_ARGV[2:]);
    END IF;
    IF tippy.doc_match(NEW.doc, TG_ARGV[1]::jsonb) THEN
        after := tippy.doc_unique_keys(NEW.doc, TG_ARGV[2:]);
    END IF;

    IF before <> after AND before <> '{}' THEN
        gone := ARRAY(SELECT unnest(before) EXCEPT SELECT unnest(after));
        EXECUTE format('DELETE FROM %s WHERE key = ANY ($1)', keys) USING gone;

        -- A snapshot that is older than the table of keys cannot see them, and would leave them taken forever.
        GET DIAGNOSTICS deleted = ROW_COUNT;
        IF deleted < cardinality(gone) AND current_setting('transaction_isolation') <> 'read committed' THEN
            RAISE serialization_failure USING MESSAGE = 'could not serialize access due to a new unique index';
        END IF;
    END IF;
    IF before <> after AND after <> '{}' THEN
        EXECUTE format('INSERT INTO %s (key) SELECT unnest($1) EXCEPT SELECT unnest($2) ORDER BY 1', keys)
            USING after, before;
    END IF;
    RETURN NULL;
END
$$;
COMMENT ON FUNCTION tippy.doc_keep_unique() IS 'a trigger that keeps the values of arrays unique among documents';
