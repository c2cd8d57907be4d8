CREATE MATERIALIZED VIEW tippy.restore_points USING heap AS
    SELECT NULL::text AS name, NULL::timestamptz AS created, NULL::text AS records
    WHERE tippy.starts_with_row(false);
COMMENT ON MATERIALIZED VIEW tippy.restore_points IS
    'the cluster''s restore points that are in this node''s WAL, with the records that etcd had at each';

CREATE FUNCTION tippy.create_restore_point(name text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_create_restore_point';
COMMENT ON FUNCTION tippy.create_restore_point(text) IS 'marks one consistent point in the WAL of all nodes';

CREATE FUNCTION tippy.restore_point_step(request bytea) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_restore_point_step';
COMMENT ON FUNCTION tippy.restore_point_step(bytea) IS 'internal: does one node''s part of create_restore_point';

CREATE FUNCTION tippy.resume_from_restore_point(name text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_resume_from_restore_point';
COMMENT ON FUNCTION tippy.resume_from_restore_point(text) IS
    'lets a server that was recovered to a restore point serve as its node again';
