CREATE DOMAIN tippy.random_uuid AS uuid;
COMMENT ON DOMAIN tippy.random_uuid IS 'a UUID that is trusted to be unique without asking other nodes';

CREATE MATERIALIZED VIEW tippy.key_sources USING heap AS
    SELECT NULL::oid AS relid, NULL::smallint AS home, NULL::bigint AS token, NULL::bigint AS increment,
           NULL::bytea AS unhomed
    WHERE tippy.starts_with_row(false);
CREATE UNIQUE INDEX key_sources_index ON tippy.key_sources (relid);
COMMENT ON MATERIALIZED VIEW tippy.key_sources IS
    'internal: the shared sequences, and the tables whose home column draws from one';

CREATE MATERIALIZED VIEW tippy.sequence_blocks USING heap AS
    SELECT NULL::bigint AS token, NULL::bigint AS epoch, NULL::bigint AS mark, NULL::bigint AS version,
           NULL::text AS record
    WHERE tippy.starts_with_row(false);
CREATE UNIQUE INDEX sequence_blocks_index ON tippy.sequence_blocks (token);
COMMENT ON MATERIALIZED VIEW tippy.sequence_blocks IS
    'internal: this node''s copy of each shared sequence''s blocks, and how far it has issued';

-- In a cluster, plans call these in place of their namesakes in pg_catalog.

CREATE FUNCTION tippy.nextval(regclass) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_nextval';
COMMENT ON FUNCTION tippy.nextval(regclass) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.currval(regclass) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_currval';
COMMENT ON FUNCTION tippy.currval(regclass) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.lastval() RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_lastval';
COMMENT ON FUNCTION tippy.lastval() IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.setval(regclass, bigint) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_setval';
COMMENT ON FUNCTION tippy.setval(regclass, bigint) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.setval(regclass, bigint, boolean) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_setval';
COMMENT ON FUNCTION tippy.setval(regclass, bigint, boolean) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.pg_sequence_last_value(regclass) RETURNS bigint
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_sequence_last_value';
COMMENT ON FUNCTION tippy.pg_sequence_last_value(regclass) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.pg_get_sequence_data(regclass, OUT last_value bigint, OUT is_called boolean)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_sequence_data';
COMMENT ON FUNCTION tippy.pg_get_sequence_data(regclass) IS 'internal: its namesake, for shared sequences too';

CREATE FUNCTION tippy.sequence_row(regclass, OUT last_value bigint, OUT log_cnt bigint, OUT is_called boolean)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_sequence_row';
COMMENT ON FUNCTION tippy.sequence_row(regclass) IS 'internal: what SELECT shows of a shared sequence';
