-- Schema changes in a cluster.  src/ddl calls these with search_path = pg_catalog.

CREATE MATERIALIZED VIEW tippy.shared_objects USING heap AS
    SELECT NULL::oid AS classid, NULL::oid AS objid, NULL::boolean AS received
    WHERE tippy.starts_with_row(false);
CREATE UNIQUE INDEX ON tippy.shared_objects (classid, objid);
COMMENT ON MATERIALIZED VIEW tippy.shared_objects IS
    'the objects that every node has, except tables with rows that this node did not receive when it joined';

CREATE FUNCTION tippy.hold_schema() RETURNS bytea
    LANGUAGE c SECURITY DEFINER AS 'MODULE_PATHNAME', 'tippy_hold_schema';
COMMENT ON FUNCTION tippy.hold_schema() IS
    'internal: hold off schema changes until the transaction ends, and describe the schema to a joining node';

CREATE FUNCTION tippy.materialized_rows() RETURNS SETOF bytea
    LANGUAGE c SECURITY DEFINER AS 'MODULE_PATHNAME', 'tippy_materialized_rows';
COMMENT ON FUNCTION tippy.materialized_rows() IS
    'internal: the rows of the shared materialized views, for a joining node';

CREATE FUNCTION tippy.set_privileges(classid oid, identity text, column_name name, acl aclitem[]) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_set_privileges';
COMMENT ON FUNCTION tippy.set_privileges(oid, text, name, aclitem[]) IS
    'internal: give an object, or a column, exactly the privileges that it has on another node';

CREATE FUNCTION tippy.find_object(classid oid, identity text) RETURNS oid LANGUAGE sql STABLE AS $$
    SELECT CASE classid
        WHEN 'pg_class'::regclass THEN to_regclass(identity)::oid
        WHEN 'pg_type'::regclass THEN to_regtype(identity)::oid
        WHEN 'pg_proc'::regclass THEN to_regprocedure(identity)::oid
        WHEN 'pg_collation'::regclass THEN to_regcollation(identity)::oid
        WHEN 'pg_namespace'::regclass THEN to_regnamespace(identity)::oid
        WHEN 'pg_extension'::regclass THEN (SELECT oid FROM pg_extension WHERE quote_ident(extname) = identity)
    END
$$;
COMMENT ON FUNCTION tippy.find_object(oid, text) IS 'internal: the object with a given identity, or null';

CREATE FUNCTION tippy.relation_is_shared(rel oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE relkind
        WHEN 'r' THEN relpersistence = 'p' AND relam = (SELECT oid FROM pg_am WHERE amname = 'tippy')
        ELSE EXISTS (SELECT FROM tippy.shared_objects WHERE (classid, objid) = (c.tableoid, rel)) END
    FROM pg_class c WHERE oid = rel
$$;
COMMENT ON FUNCTION tippy.relation_is_shared(oid) IS 'internal: does every node have a table, view or sequence?';

CREATE FUNCTION tippy.obstacles(rel oid) RETURNS TABLE (feature text, cure text) LANGUAGE sql STABLE AS $$
    -- Values inside arrays and composite types reach other nodes as text, which those must accept.
    WITH RECURSIVE used (type, nested) AS (
        SELECT atttypid, false FROM pg_attribute WHERE attrelid = rel AND attnum > 0
            AND (SELECT relkind FROM pg_class WHERE oid = rel) <> 'v'
        UNION
        SELECT part.* FROM used JOIN pg_type t ON t.oid = used.type, LATERAL (
            VALUES (t.typbasetype, used.nested), (t.typelem, true)
            UNION ALL
            SELECT atttypid, true FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0) AS part
    )
    SELECT feature, cure
    FROM pg_class c, LATERAL (VALUES
        (c.relpersistence = 'u' AND c.relkind <> 'S', 'unlogged tables',
         'Make the table logged, or create it USING heap to keep it on one node.'),
        (EXISTS (SELECT FROM pg_inherits WHERE rel IN (inhrelid, inhparent)
                 AND NOT (tippy.relation_is_shared(inhrelid) AND tippy.relation_is_shared(inhparent))),
         'parents, children or partitions that are on one node only',
         'Create all of them USING tippy, or convert them with ALTER TABLE ... SET ACCESS METHOD tippy.'),
        (EXISTS (SELECT FROM tippy.key_partners(rel, '') AS other WHERE NOT tippy.relation_is_shared(other)),
         'foreign keys from or to a table that is on one node only',
         'Create that table USING tippy, or convert it with SET ACCESS METHOD tippy.'),
        (EXISTS (SELECT FROM used JOIN pg_type t ON t.oid = used.type
                 WHERE t.typnamespace = 'pg_catalog'::regnamespace AND t.typname ~ '^(reg|aclitem$)'),
         'columns that name database objects, such as regclass',
         'Store the name as text; another node may lack the object.'),
        (EXISTS (SELECT FROM used JOIN pg_constraint ON contypid = used.type
                 WHERE contypid <> 0 AND nested AND NOT convalidated),
         'NOT VALID constraints of domains inside arrays or composite types',
         'Put a CHECK constraint on the table instead.'),
        (c.reloftype <> 0, 'typed tables',
         'List the columns, or copy them with LIKE.'),
        (EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgtype & 32 <> 0 AND tgenabled IN ('A', 'R')),
         'TRUNCATE triggers that are enabled ALWAYS or on a REPLICA',
         'Use ENABLE TRIGGER; otherwise every node would fire it.'),
        (EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = rel AND deptype = 'e'),
         'tables that belong to an extension',
         'Create the extension with default_table_access_method = heap.')
    ) AS obstacle (found, feature, cure)
    WHERE c.oid = rel AND found
$$;
COMMENT ON FUNCTION tippy.obstacles(oid) IS 'internal: the features that keep a table from being shared in a cluster';

CREATE FUNCTION tippy.key_partners(rel oid, name text) RETURNS SETOF oid LANGUAGE sql STABLE AS $$
    SELECT DISTINCT unnest(ARRAY[conrelid, confrelid])
    FROM pg_constraint k
    WHERE contype = 'f' AND rel IN (conrelid, confrelid) AND (
        name IN ('', conname, (SELECT relname FROM pg_class WHERE oid = conindid))
        OR EXISTS (SELECT FROM pg_attribute
                   WHERE attrelid = rel AND attname = name
                     AND (conrelid = rel AND attnum = ANY (conkey) OR confrelid = rel AND attnum = ANY (confkey))))
$$;
COMMENT ON FUNCTION tippy.key_partners(oid, text) IS
    'internal: the tables at both ends of a table''s foreign keys, or of those that involve a constraint or column';

-- PostgreSQL records no dependencies for a body that is a string, so this goes by its words.
CREATE FUNCTION tippy.mentioned_by(function oid) RETURNS TABLE (classid oid, objid oid) LANGUAGE sql STABLE AS $$
    WITH words AS (
        SELECT DISTINCT parse_ident(word[2]) AS parts, p.pronamespace,
               word[1] IS NOT NULL AS counted, word[3] IS NOT NULL AS called
        FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang,
             regexp_matches(prosrc, format(E'(nextval\\s*[(]\\s*''+)?(%1$s(?:[.]%1$s)?)(\\s*[(])?',
                                           E'(?:"[^"\n]+"|[[:alpha:]_][[:alnum:]_]*)'), 'gi') AS word
        WHERE p.oid = function AND lanname IN ('sql', 'plpgsql')
    )
    SELECT object.*
    FROM words
    JOIN pg_namespace n ON CASE cardinality(parts) WHEN 2 THEN nspname = parts[1]
                                                   ELSE n.oid = pronamespace OR nspname = 'public' END,
    LATERAL (SELECT parts[cardinality(parts)]::name) AS _ (name),
    LATERAL (
        SELECT tableoid, oid FROM pg_proc p WHERE called AND (proname, p.pronamespace) = (name, n.oid)
        UNION ALL
        SELECT tableoid, oid FROM pg_type WHERE (typname, typnamespace) = (name, n.oid)
        UNION ALL
        SELECT tableoid, oid FROM pg_class WHERE counted AND (relname, relnamespace, relkind) = (name, n.oid, 'S')
    ) AS object
$$;
COMMENT ON FUNCTION tippy.mentioned_by(oid) IS
    'internal: the functions, types, views and sequences that a function''s body seems to use';

CREATE FUNCTION tippy.is_mentioned(class oid, object oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM tippy.shared_objects s
        JOIN pg_proc p ON (p.tableoid, p.oid) = (s.classid, s.objid)
        WHERE strpos(lower(prosrc), lower(CASE class
                  WHEN 'pg_proc'::regclass THEN (SELECT proname FROM pg_proc WHERE oid = object)
                  WHEN 'pg_type'::regclass THEN (SELECT typname FROM pg_type WHERE oid = object)
                  WHEN 'pg_class'::regclass THEN (SELECT relname FROM pg_class WHERE oid = object) END)) > 0
          AND (class, object) IN (SELECT * FROM tippy.mentioned_by(p.oid)))
$$;
COMMENT ON FUNCTION tippy.is_mentioned(oid, oid) IS
    'internal: does the body of a shared function seem to use an object?';
