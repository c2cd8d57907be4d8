CREATE FUNCTION tippy.handler(internal) RETURNS table_am_handler
    AS 'MODULE_PATHNAME', 'tippy_handler' LANGUAGE C STRICT;
COMMENT ON FUNCTION tippy.handler(internal) IS 'handler of the table access method tippy';

CREATE ACCESS METHOD tippy TYPE TABLE HANDLER tippy.handler;
COMMENT ON ACCESS METHOD tippy IS 'tables whose rows live in LevelDB shards';

CREATE FUNCTION tippy.compact() RETURNS void
    AS 'MODULE_PATHNAME', 'tippy_compact' LANGUAGE C;
COMMENT ON FUNCTION tippy.compact() IS 'remove garbage from this database''s shards on this node, and compact them';

CREATE FUNCTION tippy.verify(rel regclass) RETURNS TABLE (ctid tid, problem text)
    AS 'MODULE_PATHNAME', 'tippy_verify' LANGUAGE C STRICT;
COMMENT ON FUNCTION tippy.verify(regclass) IS 'a row for each problem in this node''s copy of a table';

CREATE FUNCTION tippy.stubs(rel regclass)
    RETURNS TABLE (ctid tid, key uuid, serial bigint, clock bigint, is_primary boolean)
    AS 'MODULE_PATHNAME', 'tippy_stubs' LANGUAGE C STRICT;
COMMENT ON FUNCTION tippy.stubs(regclass) IS 'the hidden identity and clock of each visible row on this node, copies too';

CREATE FUNCTION tippy.stored_values(rel regclass) RETURNS TABLE (kind text, count bigint, bytes bigint)
    AS 'MODULE_PATHNAME', 'tippy_stored_values' LANGUAGE C STRICT;
COMMENT ON FUNCTION tippy.stored_values(regclass) IS 'an exact count of a table''s values in LevelDB, garbage included';

CREATE FUNCTION tippy.stored_size(rel regclass) RETURNS bigint
    AS 'MODULE_PATHNAME', 'tippy_stored_size' LANGUAGE C STRICT;
COMMENT ON FUNCTION tippy.stored_size(regclass) IS 'bytes that a table takes in LevelDB on this node';

CREATE FUNCTION tippy.table_size(rel regclass) RETURNS bigint LANGUAGE sql STRICT
    RETURN pg_catalog.pg_table_size(rel) + tippy.stored_size(rel);
COMMENT ON FUNCTION tippy.table_size(regclass) IS 'pg_table_size(), with LevelDB included';

CREATE FUNCTION tippy.total_size(rel regclass) RETURNS bigint LANGUAGE sql STRICT
    RETURN pg_catalog.pg_total_relation_size(rel) + tippy.stored_size(rel);
COMMENT ON FUNCTION tippy.total_size(regclass) IS 'pg_total_relation_size(), with LevelDB included';
