-- What monitors and other nodes may use.

REVOKE ALL ON FUNCTION
    tippy.list_nodes, tippy.list_shards, tippy.list_moves, tippy.list_policies, tippy.replication_streams,
    tippy.store_stats, tippy.memory_node_stats, tippy.remote_calls
FROM PUBLIC;
GRANT EXECUTE ON FUNCTION
    tippy.list_nodes, tippy.list_shards, tippy.list_moves, tippy.list_policies, tippy.replication_streams,
    tippy.store_stats, tippy.memory_node_stats, tippy.remote_calls
TO pg_monitor;
GRANT SELECT ON tippy.nodes, tippy.shards, tippy.moves, tippy.policies, tippy.replication, tippy.stats TO pg_monitor;

CREATE FUNCTION tippy.allow_peer(peer regrole) RETURNS void
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    EXECUTE format('GRANT EXECUTE ON FUNCTION
        tippy.serve, tippy.receive, tippy.confirm_part, tippy.answer_probe, tippy.pulse, tippy.stored_records,
        tippy.hold_schema, tippy.materialized_rows, tippy.describe_shards, tippy.restore_point_step,
        tippy.node_findings
        TO %s', peer);
    EXECUTE format('GRANT EXECUTE ON PROCEDURE tippy.view_feed TO %s', peer);
END
$$;
REVOKE ALL ON FUNCTION tippy.allow_peer FROM PUBLIC;
COMMENT ON FUNCTION tippy.allow_peer IS 'let other nodes connect to this database as a role that is no superuser';

SELECT tippy.allow_peer(to_regrole('tippy_peer'));
