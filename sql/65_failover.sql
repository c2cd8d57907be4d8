-- Failover.

CREATE FUNCTION tippy.take_over(region text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_take_over';
COMMENT ON FUNCTION tippy.take_over IS
    'promote the shards of a region''s failed nodes, giving up what they had not replicated';

-- The columns are those of LostColumn.
CREATE MATERIALIZED VIEW tippy.lost_log USING heap AS
    SELECT NULL::bigint AS epoch,
           NULL::pg_lsn AS lsn,
           NULL::timestamptz AS committed_at,
           NULL::text AS relation,
           NULL::text AS operation,
           NULL::uuid AS shard_key,
           NULL::json AS contents
    WHERE tippy.starts_with_row(false);
COMMENT ON MATERIALIZED VIEW tippy.lost_log IS 'internal: the rows of tippy.lost_writes';

CREATE VIEW tippy.lost_writes AS SELECT * FROM tippy.lost_log;
COMMENT ON VIEW tippy.lost_writes IS 'changes that this node had committed, but not replicated, when it was failed over';

CREATE FUNCTION tippy.forget_lost_writes() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_forget_lost_writes';
COMMENT ON FUNCTION tippy.forget_lost_writes IS 'empty tippy.lost_writes on this node, and say how many rows it had';

CREATE FUNCTION tippy.confirm_part() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_confirm_part';
COMMENT ON FUNCTION tippy.confirm_part IS 'internal: wait until the followers have what this session last prepared';

CREATE FUNCTION tippy.prepared_writers(OUT gid text) RETURNS SETOF text
    LANGUAGE sql SET search_path = pg_catalog
AS $$
    WITH held AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IS NULL)
    SELECT gid FROM pg_prepared_xacts
    WHERE database = current_database() AND (gid LIKE 'tippy:%' OR EXISTS (
        SELECT FROM held own
        JOIN held other USING (virtualtransaction)
        JOIN pg_class ON pg_class.oid = other.relation
        JOIN pg_am ON pg_am.oid = relam
        WHERE own.transactionid = transaction AND other.mode <> 'AccessShareLock' AND amname = 'tippy'))
$$;
COMMENT ON FUNCTION tippy.prepared_writers IS 'internal: the prepared transactions that may have written shared rows';
