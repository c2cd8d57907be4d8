CREATE FUNCTION tippy.origin(key uuid, OUT region text, OUT node text)
    LANGUAGE c STRICT STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_origin';
COMMENT ON FUNCTION tippy.origin(uuid) IS 'the region and node that issued a key; nulls if they are unknown';

CREATE FUNCTION tippy.list_nodes(
    OUT node text, OUT region text, OUT address text, OUT state text, OUT is_leader boolean, OUT rtt_ms float8
) RETURNS SETOF record
    LANGUAGE c ROWS 4 AS 'MODULE_PATHNAME', 'tippy_list_nodes';
COMMENT ON FUNCTION tippy.list_nodes() IS 'the rows of tippy.nodes';

CREATE VIEW tippy.nodes AS SELECT * FROM tippy.list_nodes();
COMMENT ON VIEW tippy.nodes IS 'the members of the cluster, and the round trip from this node to each';

CREATE FUNCTION tippy.describe_shards() RETURNS bytea
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_describe_shards';
COMMENT ON FUNCTION tippy.describe_shards() IS 'internal: this node''s shards, for tippy.shards on another';

CREATE FUNCTION tippy.list_shards(
    OUT shard uuid, OUT origin_region text, OUT origin_node text, OUT primary_node text, OUT secondaries text[],
    OUT epoch bigint, OUT bytes bigint
) RETURNS SETOF record
    LANGUAGE c ROWS 100 AS 'MODULE_PATHNAME', 'tippy_list_shards';
COMMENT ON FUNCTION tippy.list_shards() IS 'the rows of tippy.shards';

CREATE VIEW tippy.shards AS SELECT * FROM tippy.list_shards();
COMMENT ON VIEW tippy.shards IS 'every node''s shards, each named by its lowest key, and the copies that have caught up';

CREATE FUNCTION tippy.list_progress(OUT pid integer, OUT rel regclass, OUT step text, OUT done bigint, OUT total bigint)
    RETURNS SETOF record
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'tippy_list_progress';
COMMENT ON FUNCTION tippy.list_progress() IS 'internal: the rows of tippy.progress';

CREATE VIEW tippy.progress AS SELECT * FROM tippy.list_progress();
COMMENT ON VIEW tippy.progress IS 'how far VACUUM, tippy.verify() and tippy.compact() are on this node';

CREATE FUNCTION tippy.remote_calls() RETURNS bigint
    LANGUAGE c PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_remote_calls';
COMMENT ON FUNCTION tippy.remote_calls() IS 'batches of commands that this server''s sessions have sent to other nodes';

CREATE FUNCTION tippy.round_trips() RETURNS bigint
    LANGUAGE c PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'tippy_session_round_trips';
COMMENT ON FUNCTION tippy.round_trips() IS 'how often this session has waited for other nodes, commits included';

CREATE VIEW tippy.stats AS SELECT *, tippy.remote_calls() FROM tippy.store_stats();
COMMENT ON VIEW tippy.stats IS 'counters of this server''s cache, LevelDB and calls to other nodes';
