CREATE FUNCTION tippy.memory_node_stats(
    OUT reads bigint,
    OUT writes bigint,
    OUT requests bigint,
    OUT bytes_sent bigint,
    OUT bytes_received bigint,
    OUT tcp_connections bigint,
    OUT queue_pairs bigint,
    OUT resident_bytes bigint,
    OUT needed_bytes bigint,
    OUT allowed_bytes bigint,
    OUT is_lost boolean)
    LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_memory_node_stats';
COMMENT ON FUNCTION tippy.memory_node_stats() IS 'this server''s traffic with its memory node, and the room there';
