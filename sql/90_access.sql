-- Who may use what.  An object that is not named here is for superusers.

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
COMMENT ON FUNCTION tippy.allow_peer IS 'let other nodes connect to this database as a role that is no superuser';

-- The installing role's default privileges may have given anything to anybody.
DO $$
DECLARE
    object text;
    grantee text;
BEGIN
    FOR object, grantee IN
        SELECT DISTINCT name, CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END
        FROM (SELECT 'SCHEMA tippy', nspowner, nspacl FROM pg_namespace WHERE nspname = 'tippy'
              UNION ALL
              SELECT 'TABLE ' || oid::regclass, relowner, relacl
              FROM pg_class WHERE relnamespace = 'tippy'::regnamespace
              UNION ALL
              SELECT 'ROUTINE ' || oid::regprocedure, proowner, coalesce(proacl, acldefault('f', proowner))
              FROM pg_proc WHERE pronamespace = 'tippy'::regnamespace) AS member (name, owner, acl),
             aclexplode(acl) AS item
        WHERE item.grantee <> owner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', object, grantee);
    END LOOP;
END
$$;

-- For everyone.
GRANT USAGE ON SCHEMA tippy TO PUBLIC;
GRANT USAGE ON DOMAIN tippy.key, tippy.random_uuid TO PUBLIC;
GRANT SELECT ON tippy.shared_objects, tippy.views TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    tippy.handler, tippy.next_key, tippy.origin, tippy.home_column, tippy.has_unhomed_ids, tippy.advise,
    tippy.round_trips, tippy.wait_for_replication, tippy.stored_size, tippy.table_size, tippy.total_size,

    tippy.nextval, tippy.currval, tippy.lastval, tippy.setval(regclass, bigint),
    tippy.setval(regclass, bigint, boolean), tippy.sequence_row, tippy.pg_sequence_last_value,
    tippy.pg_get_sequence_data,

    tippy.create_view, tippy.drop_view, tippy.wait_for_view, tippy.view_states, tippy.view_query, tippy.view_row_hash,

    tippy.doc_match, tippy.doc_recheck, tippy.doc_update(jsonb, jsonb), tippy.doc_update(jsonb, jsonb, jsonb, jsonb),
    tippy.doc_changes(jsonb, jsonb), tippy.doc_changes(jsonb, jsonb, jsonb, jsonb), tippy.doc_check_update,
    tippy.doc_replace, tippy.doc_upsert, tippy.doc_upsert_replacement, tippy.doc_fresh, tippy.doc_same,
    tippy.doc_from_bson, tippy.doc_to_bson, tippy.doc_project, tippy.doc_values, tippy.doc_eval, tippy.doc_add_fields,
    tippy.doc_reshape, tippy.doc_unwind, tippy.doc_id, tippy.doc_key, tippy.doc_keys, tippy.doc_keys_within,
    tippy.doc_unique_keys, tippy.doc_keep_unique, tippy.doc_sort_key, tippy.doc_value_key, tippy.doc_sum,
    tippy.doc_avg, tippy.doc_min, tippy.doc_max, tippy.doc_first, tippy.doc_last, tippy.doc_push, tippy.doc_add_to_set
TO PUBLIC;

-- For monitors.
GRANT SELECT ON tippy.nodes, tippy.shards, tippy.moves, tippy.policies, tippy.replication, tippy.stats, tippy.progress
TO pg_monitor;
GRANT EXECUTE ON FUNCTION
    tippy.list_nodes, tippy.list_shards, tippy.list_moves, tippy.list_policies, tippy.replication_streams,
    tippy.list_progress, tippy.store_stats, tippy.memory_node_stats, tippy.remote_calls, tippy.held_counts, tippy.check
TO pg_monitor;

-- For other nodes.
SELECT tippy.allow_peer(to_regrole('tippy_peer'));
