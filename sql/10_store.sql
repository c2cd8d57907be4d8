CREATE FUNCTION tippy.next_key() RETURNS tippy.key
    LANGUAGE c VOLATILE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'tippy_next_key';
COMMENT ON FUNCTION tippy.next_key() IS 'a new key homed in this region; never issued twice';

CREATE FUNCTION tippy.flush() RETURNS void
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'tippy_flush';
COMMENT ON FUNCTION tippy.flush() IS 'wait until LevelDB durably holds all that was committed here';

CREATE FUNCTION tippy.store_stats(
    OUT cache_hits bigint,
    OUT cache_misses bigint,
    OUT direct_reads bigint,
    OUT worker_requests bigint,
    OUT buffered_bytes bigint,
    OUT buffer_stalls bigint,
    OUT leveldb_stalls bigint,
    OUT level_files integer[],
    OUT disk_bytes bigint,
    OUT obsolete_bytes bigint,
    OUT leveldb_memory_bytes bigint,
    OUT syncs bigint,
    OUT reclaims bigint,
    OUT worker_pid integer)
    LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_store_stats';
COMMENT ON FUNCTION tippy.store_stats() IS 'counters of this server''s cache, write buffer and LevelDB';
