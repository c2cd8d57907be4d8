CREATE FUNCTION tippy.serve(request bytea) RETURNS SETOF bytea
	LANGUAGE c STRICT ROWS 1 AS 'MODULE_PATHNAME', 'tippy_serve';
COMMENT ON FUNCTION tippy.serve(bytea) IS 'internal: does the work of a session on another node';
REVOKE ALL ON FUNCTION tippy.serve(bytea) FROM PUBLIC;

CREATE TABLE tippy.decisions (id bigint NOT NULL, writers bigint NOT NULL) USING heap;
COMMENT ON TABLE tippy.decisions IS 'internal: commits that this node coordinated and others may not have finished';

