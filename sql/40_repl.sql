-- Replication.

CREATE MATERIALIZED VIEW tippy.schema_version USING heap AS
    SELECT '0'::bigint AS version, '0'::xid AS changed_by
    WHERE tippy.starts_with_row(true);
COMMENT ON MATERIALIZED VIEW tippy.schema_version IS 'internal: how many schema changes the cluster has made';

CREATE MATERIALIZED VIEW tippy.log_outbox USING heap AS
    SELECT NULL::oid AS superseded, NULL::bytea AS operations
    WHERE tippy.starts_with_row(false);
ALTER MATERIALIZED VIEW tippy.log_outbox ALTER operations SET STORAGE EXTERNAL;
COMMENT ON MATERIALIZED VIEW tippy.log_outbox IS 'internal: passes markers and resent tables to the replication log';

CREATE FUNCTION tippy.receive(message bytea) RETURNS bytea
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_receive';
COMMENT ON FUNCTION tippy.receive IS 'internal: store a piece of another node''s replication log';

CREATE FUNCTION tippy.replication_streams(
    OUT source text, OUT target text, OUT state text, OUT synchronous boolean,
    OUT lag_bytes bigint, OUT lag_time interval, OUT received pg_lsn, OUT applied pg_lsn,
    OUT sent_bytes bigint, OUT builds bigint
) RETURNS SETOF record
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'tippy_replication_streams';
COMMENT ON FUNCTION tippy.replication_streams IS 'the rows of the view tippy.replication';

CREATE VIEW tippy.replication AS SELECT * FROM tippy.replication_streams();
COMMENT ON VIEW tippy.replication IS 'the streams from this node to its followers, and how far each lags';

CREATE FUNCTION tippy.wait_for_replication(timeout interval DEFAULT '60s') RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_wait_for_replication';
COMMENT ON FUNCTION tippy.wait_for_replication IS
    'wait until every live copy has what was committed on this node before the call';

CREATE FUNCTION tippy.held_counts(rel regclass, OUT primary_node text, OUT rows bigint) RETURNS SETOF record
    LANGUAGE c STRICT ROWS 3 AS 'MODULE_PATHNAME', 'tippy_held_counts';
COMMENT ON FUNCTION tippy.held_counts IS 'how many rows of a table this node holds for each primary, copies included';

CREATE FUNCTION tippy.held_rows(rel regclass, OUT primary_node text, OUT shard_key uuid, OUT contents text)
    RETURNS SETOF record
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_held_rows';
COMMENT ON FUNCTION tippy.held_rows IS 'the rows of a table that this node holds, copies included, as text';
