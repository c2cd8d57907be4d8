-- The columns are laid out as TippyMembership.
CREATE MATERIALIZED VIEW tippy.membership USING heap AS
    SELECT NULL::name AS cluster,
           NULL::name AS database,
           NULL::name AS region,
           NULL::name AS node,
           NULL::name AS cluster_id,
           NULL::name AS token,
           NULL::oid AS database_oid,
           NULL::boolean AS bound
    WHERE tippy.starts_with_row(false);
COMMENT ON MATERIALIZED VIEW tippy.membership IS
    'the names under which this database joined its cluster; empty on a single server';

CREATE FUNCTION tippy.prepare_to_join() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_prepare_to_join';
SELECT tippy.prepare_to_join();
DROP FUNCTION tippy.prepare_to_join();

CREATE FUNCTION tippy.answer_probe(token text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_answer_probe';
COMMENT ON FUNCTION tippy.answer_probe(text) IS 'internal: is this database the member with that token?';

CREATE FUNCTION tippy.stored_records() RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_stored_records';
COMMENT ON FUNCTION tippy.stored_records() IS 'internal: this node''s copy of the records, for tippy.restore_etcd';

CREATE FUNCTION tippy.restore_etcd(gone text[] DEFAULT '{}') RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_restore_etcd';
COMMENT ON FUNCTION tippy.restore_etcd(text[]) IS
    'write the newest records that a member has into an etcd that lost them; returns that member';

CREATE FUNCTION tippy.set_policy(name text, value text, rel regclass DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_set_policy';
COMMENT ON FUNCTION tippy.set_policy(text, text, regclass) IS 'set a policy of the cluster, or of one table';

CREATE FUNCTION tippy.list_policies(OUT name text, OUT value text, OUT rel regclass) RETURNS SETOF record
    LANGUAGE c ROWS 4 AS 'MODULE_PATHNAME', 'tippy_list_policies';
COMMENT ON FUNCTION tippy.list_policies() IS 'the rows of tippy.policies';

CREATE VIEW tippy.policies AS SELECT * FROM tippy.list_policies();
COMMENT ON VIEW tippy.policies IS 'the policies in force';
