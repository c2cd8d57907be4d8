CREATE FUNCTION tippy.rebalance() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_rebalance';
COMMENT ON FUNCTION tippy.rebalance() IS 'move shards until the nodes of each region weigh about the same';

CREATE FUNCTION tippy.drain_node(node text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_drain_node';
COMMENT ON FUNCTION tippy.drain_node(text) IS 'move a node''s shards and copies to other nodes';

CREATE FUNCTION tippy.undrain_node(node text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_undrain_node';
COMMENT ON FUNCTION tippy.undrain_node(text) IS 'let a node that is draining take rows and copies again';

CREATE FUNCTION tippy.remove_node(node text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_remove_node';
COMMENT ON FUNCTION tippy.remove_node(text) IS 'drain a node, and take it out of the cluster';

CREATE FUNCTION tippy.list_moves(
    OUT source text, OUT target text, OUT reason text, OUT phase text, OUT shard uuid, OUT bytes bigint,
    OUT rows_moved bigint, OUT bytes_moved bigint, OUT waiting_for text
) RETURNS SETOF record
    LANGUAGE c ROWS 2 AS 'MODULE_PATHNAME', 'tippy_list_moves';
COMMENT ON FUNCTION tippy.list_moves() IS 'the rows of tippy.moves';

CREATE VIEW tippy.moves AS SELECT * FROM tippy.list_moves();
COMMENT ON VIEW tippy.moves IS 'the moves of shards that are under way, and what they wait for';
