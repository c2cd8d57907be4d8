-- Views that a background worker maintains.

CREATE ACCESS METHOD tippy_view TYPE TABLE HANDLER pg_catalog.heap_tableam_handler;
COMMENT ON ACCESS METHOD tippy_view IS 'heap, for the materialized views that tippy.create_view() makes';

-- src/view/state.h describes these two, whose columns C reads in this order.
CREATE MATERIALIZED VIEW tippy.view_queue USING heap AS
    SELECT NULL::bigint AS xid, NULL::timestamptz AS written_at, NULL::uuid AS key, NULL::bigint AS serial,
           NULL::oid AS relid, NULL::tid AS tid
    WHERE tippy.starts_with_row(false);
CREATE INDEX view_queue_by_xid ON tippy.view_queue (relid, xid);
COMMENT ON MATERIALIZED VIEW tippy.view_queue IS 'internal: the rows whose changes some view may have yet to apply';

CREATE MATERIALIZED VIEW tippy.view_state USING heap AS
    SELECT NULL::oid AS owner, NULL::integer AS part, NULL::bigint AS hash, NULL::bigint AS rank,
           NULL::uuid AS key, NULL::bigint AS serial, NULL::bytea AS data
    WHERE tippy.starts_with_row(false);
CREATE INDEX view_state_by_hash ON tippy.view_state (owner, part, hash, rank);
CREATE INDEX view_state_by_id ON tippy.view_state (owner, part, key, serial);
COMMENT ON MATERIALIZED VIEW tippy.view_state IS 'internal: each view''s copy of its inputs, its groups and its cursors';

CREATE FUNCTION tippy.view_row_hash(record) RETURNS integer
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'tippy_view_row_hash';
COMMENT ON FUNCTION tippy.view_row_hash IS 'a hash of a row''s bytes, by which a view''s rows are indexed';

CREATE PROCEDURE tippy.view_feed()
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_view_feed';
COMMENT ON PROCEDURE tippy.view_feed IS 'internal: stream this node''s changes to the views of another';

CREATE FUNCTION tippy.create_view(name text, query text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_create_view';
COMMENT ON FUNCTION tippy.create_view IS 'keep the result of a query over tippy tables as a relation';

CREATE FUNCTION tippy.drop_view(name text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_drop_view';
COMMENT ON FUNCTION tippy.drop_view IS 'drop a view that tippy.create_view() has made';

CREATE FUNCTION tippy.wait_for_view(name text, timeout interval DEFAULT '60s') RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_wait_for_view';
COMMENT ON FUNCTION tippy.wait_for_view IS
    'wait until a view has, on this node, what was committed on any node before the call';

CREATE FUNCTION tippy.view_states(OUT view regclass, OUT state text, OUT lag interval, OUT error text)
    RETURNS SETOF record
    LANGUAGE c ROWS 5 AS 'MODULE_PATHNAME', 'tippy_view_states';
COMMENT ON FUNCTION tippy.view_states IS 'the rows of the view tippy.views';

CREATE FUNCTION tippy.view_query(view regclass) RETURNS text
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'tippy_view_query_text';
COMMENT ON FUNCTION tippy.view_query IS 'the rows of tippy.views get their query from this; null while a lock hides it';

CREATE VIEW tippy.views AS
    SELECT view::text AS name, btrim(tippy.view_query(view), ' ;') AS query, lag, state, error
    FROM tippy.view_states();
COMMENT ON VIEW tippy.views IS 'the views that tippy maintains, and how far each lags on this node';
