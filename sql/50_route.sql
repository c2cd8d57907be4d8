CREATE FUNCTION tippy.serve(request bytea) RETURNS SETOF bytea
    LANGUAGE c STRICT ROWS 1 AS 'MODULE_PATHNAME', 'tippy_serve';
COMMENT ON FUNCTION tippy.serve(bytea) IS 'internal: does the work of a session on another node';

CREATE MATERIALIZED VIEW tippy.decisions USING heap AS
    SELECT NULL::bigint AS id, NULL::bigint AS writers
    WHERE tippy.starts_with_row(false);
COMMENT ON MATERIALIZED VIEW tippy.decisions IS
    'internal: commits that this node coordinated and others may not have finished';
