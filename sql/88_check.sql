-- tippy.check() and its parts.

CREATE FUNCTION tippy.is_serving() RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_is_serving';
COMMENT ON FUNCTION tippy.is_serving IS 'internal: is this a single server, or a node that knows its cluster?';

CREATE FUNCTION tippy.member_findings() RETURNS TABLE (severity text, problem text, cure text)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'tippy_member_findings';
COMMENT ON FUNCTION tippy.member_findings IS 'internal: what is wrong between this node, its peers and etcd';

CREATE FUNCTION tippy.etcd_findings() RETURNS TABLE (severity text, problem text, cure text)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'tippy_etcd_findings';
COMMENT ON FUNCTION tippy.etcd_findings IS 'internal: what is risky in the number and the places of etcd''s members';

CREATE FUNCTION tippy.ask_for_findings() RETURNS TABLE (node text, findings json)
    LANGUAGE c ROWS 3 AS 'MODULE_PATHNAME', 'tippy_ask_for_findings';
COMMENT ON FUNCTION tippy.ask_for_findings IS 'internal: tippy.node_findings() of each other node that answers';

CREATE FUNCTION tippy.node_findings() RETURNS TABLE (severity text, problem text, cure text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    is_member boolean = EXISTS (TABLE tippy.membership);
    is_lost boolean = (SELECT node.is_lost FROM tippy.memory_node_stats() node);
    lacks_worker boolean;
    cause text;
    advice text;
BEGIN
    RETURN QUERY SELECT * FROM tippy.member_findings();
    BEGIN
        RETURN QUERY SELECT * FROM tippy.etcd_findings();
    EXCEPTION WHEN sqlclient_unable_to_establish_sqlconnection THEN
        GET STACKED DIAGNOSTICS cause = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT;
        RETURN QUERY VALUES ('error', SQLERRM || ': ' || cause, advice);
    END;

    BEGIN
        IF is_lost IS NOT TRUE THEN
            lacks_worker = (SELECT worker_pid IS NULL FROM tippy.stats);
        END IF;
    EXCEPTION WHEN connection_failure OR object_not_in_prerequisite_state OR out_of_memory THEN
        -- It may have been lost while we asked.
        is_lost = (SELECT node.is_lost FROM tippy.memory_node_stats() node);
        IF is_lost IS NOT TRUE THEN
            RAISE;
        END IF;
    END;

    RETURN QUERY
    WITH peers AS (
        SELECT rolsuper, NOT ssl AND NOT client_addr <<= ANY ('{127.0.0.0/8, ::1}'::inet[]) AS in_clear
        FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) JOIN pg_roles ON pg_roles.oid = usesysid
        WHERE datname = current_database() AND application_name LIKE 'tippy prober from %'
          AND has_function_privilege(usesysid, 'tippy.answer_probe(text)', 'EXECUTE')
    )
    SELECT finding.severity, finding.problem, finding.cure FROM (VALUES
        (NOT current_setting('fsync')::boolean,
         'error', 'fsync is off, so a power failure can damage the data', 'Set fsync = on.'),
        (current_setting('tippy.salvage')::boolean,
         'error', 'tippy.salvage is on, so damage would not stop the server',
         'Set tippy.salvage = off and restart.'),
        (is_lost,
         'error', 'the memory node is lost',
         'The log says why.  See that tippy-memnode is running, and has room for this store.'),
        (lacks_worker,
         'error', 'the storage worker is not running', 'See the log, and that max_worker_processes has room.'),
        ((SELECT needed_bytes > 0.9 * allowed_bytes FROM tippy.memory_node_stats()),
         'warning', 'the memory node is full, or more than nine tenths of it',
         'Restart tippy-memnode with more --memory or --memory-per-store.'),
        (NOT current_setting('autovacuum')::boolean,
         'warning', 'autovacuum is off, so old versions of rows stay in LevelDB', 'Set autovacuum = on.'),
        ((SELECT installed_version <> default_version FROM pg_available_extensions WHERE name = 'tippy'),
         'warning', 'the extension in this database is not the version that is installed',
         'Run ALTER EXTENSION tippy UPDATE.'),
        (is_member AND NOT current_setting('tippy.failover')::boolean,
         'warning', 'tippy.failover is off, so this node takes over from nobody',
         'Set tippy.failover = on and reload.'),
        (is_member AND current_setting('max_prepared_transactions')::int < current_setting('tippy.peer_connections')::int,
         'warning', 'max_prepared_transactions is below tippy.peer_connections, so commits on several nodes can fail',
         'Raise max_prepared_transactions to max_connections and restart.'),
        ((SELECT bool_or(rolsuper) FROM peers),
         'warning', 'other nodes connect as a superuser',
         'Create a role for them, pass it to tippy.allow_peer(), and name it in tippy.peer_conninfo.'),
        ((SELECT bool_or(in_clear) FROM peers),
         'warning', 'other nodes connect without TLS',
         'Set ssl = on, and add sslmode=verify-full to their tippy.peer_conninfo.'),
        (is_member AND current_setting('tippy.etcd')
                       ~ E'(^|[,\\s])(?!https://|(http://)?(127[.]|localhost:|\\[::1]))[^,\\s]',
         'warning', 'etcd is reached without TLS', 'Use https:// in tippy.etcd.'),
        (EXISTS (TABLE tippy.lost_writes),
         'warning', 'a failover has undone writes of this node',
         'Read tippy.lost_writes there, repeat what you need, and call tippy.forget_lost_writes().')
    ) AS finding (found, severity, problem, cure)
    WHERE finding.found;

    RETURN QUERY
    SELECT 'warning', format('transaction %L has been prepared since %s, and keeps its locks and the log', gid, prepared),
           CASE WHEN gid LIKE 'tippy:%' THEN 'Bring back the node that coordinated it, or have it taken over from.'
                ELSE 'End it with COMMIT PREPARED or ROLLBACK PREPARED.' END
    FROM pg_prepared_xacts WHERE is_member AND database = current_database() AND prepared < now() - interval '1 minute';

    RETURN QUERY
    SELECT 'error', format('view %s has stopped', view), 'Read why in tippy.views there, as the view''s owner.'
    FROM tippy.view_states() WHERE state = 'stopped';

    IF tippy.is_serving() THEN
        RETURN QUERY
        SELECT 'warning', format('the copy on node "%s" lags by %s and %s', target, pg_size_pretty(lag_bytes),
                                 date_trunc('second', lag_time)),
               'Look there for a lock that "tippy apply" waits for, a full disk or a slow link.  '
               'Past tippy.max_log_size the copy is built again.'
        FROM tippy.replication
        WHERE state <> 'building' AND (lag_time > '5 seconds'
                                       OR lag_bytes > pg_size_bytes(current_setting('tippy.max_log_size')) / 2);
    END IF;
END
$$;
COMMENT ON FUNCTION tippy.node_findings IS 'internal: what tippy.check() finds on this node';

CREATE FUNCTION tippy.check() RETURNS TABLE (severity text, node text, problem text, cure text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_column
BEGIN
    IF NOT tippy.is_serving() OR NOT EXISTS (TABLE tippy.membership) THEN
        RETURN QUERY SELECT severity, current_setting('tippy.node'), problem, cure FROM tippy.node_findings() ORDER BY 1;
        RETURN;
    END IF;

    RETURN QUERY
    WITH nodes AS MATERIALIZED (TABLE tippy.nodes),
    answers AS MATERIALIZED (SELECT * FROM tippy.ask_for_findings()),
    copies AS (
        SELECT DISTINCT primary_node AS node,
               ARRAY(SELECT node FROM nodes WHERE state <> 'down' AND node = ANY (secondaries || primary_node)) AS holders
        FROM tippy.shards
    ), wanted AS (
        SELECT nullif(substr(name, 8), '') AS region, value::int AS required
        FROM tippy.policies WHERE name ~ '^copies($|[.])' AND rel IS NULL
    )
    SELECT severity, current_setting('tippy.node'), problem, cure FROM tippy.node_findings()
    UNION ALL
    SELECT f.severity, node, f.problem, f.cure
    FROM answers, json_to_recordset(findings) AS f (severity text, problem text, cure text)
    UNION ALL
    SELECT 'error', node, 'it could not be checked from here', 'Run tippy.check() there, and see its log.'
    FROM answers WHERE findings IS NULL
    UNION ALL
    SELECT 'error', node, 'it is down, and no other node serves its shards',
           'Start it.  If its region is lost, call tippy.take_over().'
    FROM nodes JOIN copies USING (node) WHERE state = 'down'
    UNION ALL
    SELECT CASE WHEN cardinality(holders) < 2 THEN 'error' ELSE 'warning' END, node,
           format('its shards have %s of %s copies%s', held, required, ' in region "' || region || '"'),
           CASE WHEN available > held THEN 'Wait until the new copies are built; see tippy.replication.'
                ELSE 'Start or add a node, or ask for fewer with tippy.set_policy().' END
    FROM copies, wanted, LATERAL (
        SELECT count(*) FILTER (WHERE n.node = ANY (holders)) AS held, count(*) FILTER (WHERE state = 'up') AS available
        FROM nodes n WHERE n.region = coalesce(wanted.region, n.region)) AS counts
    WHERE held < required
    UNION ALL
    SELECT 'warning', NULL, format('policy "tolerate" is 0%s, so a failover can lose commits', ' for table ' || rel),
           'Set it to 1 with tippy.set_policy(), unless that is meant.'
    FROM tippy.policies WHERE (name, value) = ('tolerate', '0')
    UNION ALL
    SELECT DISTINCT 'warning', NULL, 'policy "survive" is "region", but there is only one region',
           'Add a node in another region.'
    FROM tippy.policies WHERE (name, value) = ('survive', 'region') AND (SELECT count(DISTINCT region) = 1 FROM nodes)
    ORDER BY 1, 2, 3;
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    -- The node has only just begun to refuse.
    RETURN QUERY SELECT severity, current_setting('tippy.node'), problem, cure FROM tippy.node_findings() ORDER BY 1;
END
$$;
COMMENT ON FUNCTION tippy.check IS 'what is wrong or risky on any node, and the cure for each; no rows if all is well';
