-- Schema changes in a cluster.  src/ddl calls these with search_path = pg_catalog.

CREATE MATERIALIZED VIEW tippy.shared_objects USING heap AS
    SELECT NULL::oid AS classid, NULL::oid AS objid, NULL::boolean AS received
    WHERE tippy.starts_with_row(false);
CREATE UNIQUE INDEX ON tippy.shared_objects (classid, objid);
COMMENT ON MATERIALIZED VIEW tippy.shared_objects IS
    'the schemas, types and functions that every node has, and the tables that this node received when it joined';
GRANT SELECT ON tippy.shared_objects TO PUBLIC;

CREATE FUNCTION tippy.hold_schema() RETURNS bytea
    LANGUAGE c AS 'MODULE_PATHNAME', 'tippy_hold_schema';
COMMENT ON FUNCTION tippy.hold_schema() IS
    'internal: hold off schema changes until the transaction ends, and describe the schema to a joining node';

CREATE FUNCTION tippy.set_privileges(classid oid, identity text, column_name name, acl aclitem[]) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tippy_set_privileges';
COMMENT ON FUNCTION tippy.set_privileges(oid, text, name, aclitem[]) IS
    'internal: give an object, or a column, exactly the privileges that it has on another node';

CREATE FUNCTION tippy.find_object(classid oid, identity text) RETURNS oid LANGUAGE sql STABLE AS $$
    SELECT CASE classid
        WHEN 'pg_class'::regclass THEN to_regclass(identity)::oid
        WHEN 'pg_type'::regclass THEN to_regtype(identity)::oid
        WHEN 'pg_proc'::regclass THEN to_regprocedure(identity)::oid
        WHEN 'pg_namespace'::regclass THEN to_regnamespace(identity)::oid
        WHEN 'pg_extension'::regclass THEN (SELECT oid FROM pg_extension WHERE quote_ident(extname) = identity)
    END
$$;
COMMENT ON FUNCTION tippy.find_object(oid, text) IS 'internal: the object with a given identity, or null';

CREATE FUNCTION tippy.obstacles(rel oid) RETURNS TABLE (feature text, cure text) LANGUAGE sql STABLE AS $$
    -- Values inside arrays and composite types reach other nodes as text, which those must accept.
    WITH RECURSIVE used (type, nested) AS (
        SELECT atttypid, false FROM pg_attribute WHERE attrelid = rel AND attnum > 0
        UNION
        SELECT part.* FROM used JOIN pg_type t ON t.oid = used.type, LATERAL (
            VALUES (t.typbasetype, used.nested), (t.typelem, true)
            UNION ALL
            SELECT atttypid, true FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0) AS part
    )
    SELECT feature, cure
    FROM pg_class c, LATERAL (VALUES
        (c.relkind = 'm', 'materialized views',
         'Create it USING heap, on each node that needs it.'),
        (c.relpersistence = 'u', 'unlogged tables',
         'Make the table logged, or create it USING heap to keep it on one node.'),
        (EXISTS (SELECT FROM pg_inherits WHERE rel IN (inhrelid, inhparent)), 'partitioning and inheritance',
         'Use one table, which tippy divides among the nodes, or create the tables USING heap.'),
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
        (EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND attidentity <> '' AND NOT attisdropped)
         OR EXISTS (SELECT FROM pg_depend d JOIN pg_class s ON s.oid = d.objid
                    WHERE d.refclassid = c.tableoid AND d.refobjid = rel AND d.classid = c.tableoid
                      AND s.relkind = 'S'),
         'serial and identity columns',
         'Use a column of type tippy.key with DEFAULT tippy.next_key().'),
        (EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND rel IN (conrelid, confrelid)), 'foreign keys',
         'Leave out the foreign key, and check the reference in the application.'),
        (EXISTS (SELECT FROM pg_index WHERE indrelid = rel AND indisexclusion), 'exclusion constraints',
         'Use a unique constraint, or check for overlaps in the application.'),
        (EXISTS (SELECT FROM pg_index WHERE indrelid = rel AND NOT indimmediate), 'deferrable unique constraints',
         'Declare the constraint NOT DEFERRABLE.'),
        (EXISTS (SELECT FROM pg_index WHERE indrelid = rel AND NOT indisvalid), 'invalid indexes',
         'Drop or rebuild the index.'),
        (EXISTS (SELECT FROM pg_rewrite WHERE ev_class = rel), 'rules',
         'Use a row-level trigger.'),
        (EXISTS (SELECT FROM pg_trigger
                 WHERE tgrelid = rel AND (tgtype & 1 = 0 OR coalesce(tgoldtable, tgnewtable) IS NOT NULL)),
         'statement-level triggers and transition tables',
         'Use a trigger FOR EACH ROW, without REFERENCING.'),
        (EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND (tgdeferrable OR tgconstrrelid <> 0)),
         'constraint triggers that are deferrable or name another table',
         'Use an ordinary AFTER trigger.'),
        (EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = rel AND deptype = 'e'),
         'tables that belong to an extension',
         'Create the extension with default_table_access_method = heap.')
    ) AS obstacle (found, feature, cure)
    WHERE c.oid = rel AND found
$$;
COMMENT ON FUNCTION tippy.obstacles(oid) IS 'internal: the features that keep a table from being shared in a cluster';

-- The describe_ functions return the statements that make an object.  They run
-- by phase (see TippyPhase), and within a phase by rank and then by text.

CREATE FUNCTION tippy.describe_options(options text[], prefix text DEFAULT '') RETURNS text LANGUAGE sql STABLE AS $$
    SELECT string_agg(format('%s%I = %L', prefix, option_name, option_value), ', ') FROM pg_options_to_table(options)
    WHERE option_name <> 'pg_attver' -- kept by the server for itself, and different on each
$$;
COMMENT ON FUNCTION tippy.describe_options(text[], text) IS 'internal: storage options as SQL';

CREATE FUNCTION tippy.describe_column_type(type oid, typmod integer, collid oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format_type(type, typmod) || CASE WHEN collid = typcollation THEN ''
                                             ELSE ' COLLATE ' || collid::regcollation END
    FROM pg_type WHERE oid = type
$$;
COMMENT ON FUNCTION tippy.describe_column_type(oid, integer, oid) IS 'internal: a type and its collation as SQL';

CREATE FUNCTION tippy.describe_table(rel oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    WITH columns AS (
        SELECT a.*, pg_get_expr(d.adbin, rel) AS expression, t.typstorage,
               -- From version 18 on, NOT NULL is a constraint with a name.
               EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, conkey[1]) = (rel, 'n', a.attnum)) AS named
        FROM pg_attribute a
        JOIN pg_type t ON t.oid = a.atttypid
        LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (rel, a.attnum)
        WHERE a.attrelid = rel AND NOT a.attisdropped
    ), indexes AS (
        SELECT i.*, c.relname, c.reloptions, c.reltablespace,
               EXISTS (SELECT FROM pg_constraint WHERE conrelid = rel AND conindid = c.oid) AS is_constraint
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE i.indrelid = rel
    ), alterations (phase, rank, action) AS (
        SELECT 2, 1, format('ALTER COLUMN %I ', attname) || action
        FROM columns, LATERAL (VALUES
            (CASE WHEN attgenerated = '' THEN 'SET DEFAULT ' || expression END),
            ('SET STORAGE ' || CASE nullif(attstorage, typstorage)
                WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END),
            ('SET COMPRESSION ' || CASE attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END),
            ('SET STATISTICS ' || nullif(attstattarget, -1)),
            ('SET (' || tippy.describe_options(attoptions) || ')')) AS _ (action)
        WHERE attnum > 0
        UNION ALL
        SELECT 2, CASE contype WHEN 'n' THEN 1 ELSE 2 END,
               format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
        FROM pg_constraint WHERE conrelid = rel AND contype IN ('c', 'n', 'p', 'u')
        UNION ALL
        SELECT 2, 4, action
        FROM pg_class, LATERAL (VALUES
            (CASE WHEN relrowsecurity THEN 'ENABLE ROW LEVEL SECURITY' END),
            (CASE WHEN relforcerowsecurity THEN 'FORCE ROW LEVEL SECURITY' END),
            ('REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' END)) AS _ (action)
        WHERE oid = rel
        UNION ALL
        SELECT 2, 4, format('REPLICA IDENTITY USING INDEX %I', relname) FROM indexes WHERE indisreplident
        UNION ALL
        SELECT 2, 4, CASE tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE ALWAYS' END
                     || format(' TRIGGER %I', tgname)
        FROM pg_trigger WHERE tgrelid = rel AND tgenabled <> 'O'
        UNION ALL
        SELECT 4, 1, 'SET (' || tippy.describe_options(toast.reloptions, 'toast.') || ')'
        FROM pg_class c JOIN pg_class toast ON toast.oid = c.reltoastrelid WHERE c.oid = rel
        UNION ALL
        SELECT 4, 1, format('CLUSTER ON %I', relname) FROM indexes WHERE indisclustered
        UNION ALL
        SELECT 4, 1, format('SET TABLESPACE %I', spcname)
        FROM pg_class c JOIN pg_tablespace s ON s.oid = c.reltablespace WHERE c.oid = rel
    ), comments (subject, comment) AS (
        SELECT format('COLUMN %s.%I', rel::regclass, attname), col_description(rel, attnum)
        FROM columns WHERE attnum > 0
        UNION ALL
        SELECT 'INDEX ' || indexrelid::regclass, obj_description(indexrelid, 'pg_class') FROM indexes
        UNION ALL
        SELECT format('CONSTRAINT %I ON %s', conname, rel::regclass), obj_description(oid, 'pg_constraint')
        FROM pg_constraint WHERE conrelid = rel
        UNION ALL
        SELECT format('TRIGGER %I ON %s', tgname, rel::regclass), obj_description(oid, 'pg_trigger')
        FROM pg_trigger WHERE tgrelid = rel
        UNION ALL
        SELECT format('POLICY %I ON %s', polname, rel::regclass), obj_description(oid, 'pg_policy')
        FROM pg_policy WHERE polrelid = rel
        UNION ALL
        SELECT 'TABLE ' || rel::regclass, obj_description(rel, 'pg_class')
        UNION ALL
        SELECT 'TYPE ' || reltype::regtype, obj_description(reltype, 'pg_type') FROM pg_class WHERE oid = rel
    )
    SELECT 1, 1, format('CREATE TABLE %s (%s) USING tippy%s', rel::regclass,
        (SELECT string_agg(concat(
                    quote_ident(attname), ' ', tippy.describe_column_type(atttypid, atttypmod, attcollation),
                    CASE attgenerated WHEN 's' THEN format(' GENERATED ALWAYS AS (%s) STORED', expression)
                                      WHEN 'v' THEN format(' GENERATED ALWAYS AS (%s) VIRTUAL', expression) END,
                    CASE WHEN attnotnull AND NOT named THEN ' NOT NULL' END), ', ' ORDER BY attnum)
         FROM columns WHERE attnum > 0),
        ' WITH (' || tippy.describe_options(reloptions) || ')')
    FROM pg_class WHERE oid = rel
    UNION ALL
    SELECT phase, rank, format('ALTER TABLE %s ', rel::regclass) || action FROM alterations
    UNION ALL
    SELECT 2, 3, pg_get_indexdef(indexrelid) FROM indexes WHERE NOT is_constraint
    UNION ALL
    SELECT 2, 4, format('ALTER INDEX %s SET (', indexrelid::regclass) || tippy.describe_options(reloptions) || ')'
    FROM indexes WHERE is_constraint
    UNION ALL
    SELECT 2, 4, format('ALTER INDEX %s ALTER COLUMN %s SET STATISTICS %s', indexrelid::regclass, attnum, attstattarget)
    FROM indexes JOIN pg_attribute ON attrelid = indexrelid WHERE attstattarget >= 0
    UNION ALL
    SELECT 4, 1, format('ALTER INDEX %s SET TABLESPACE %I', indexrelid::regclass, spcname)
    FROM indexes JOIN pg_tablespace s ON s.oid = reltablespace
    UNION ALL
    SELECT 2, 3, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = rel
    UNION ALL
    SELECT 2, 3, format('CREATE POLICY %I ON %s AS %s FOR %s TO %s%s%s', polname, rel::regclass,
        CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
        CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
                    ELSE 'ALL' END,
        (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ')
         FROM unnest(polroles) AS role),
        ' USING (' || pg_get_expr(polqual, rel) || ')',
        ' WITH CHECK (' || pg_get_expr(polwithcheck, rel) || ')')
    FROM pg_policy WHERE polrelid = rel
    UNION ALL
    SELECT 3, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)',
                        'pg_class'::regclass::oid, rel::regclass, name, acl)
    FROM (SELECT '', coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = rel
          UNION ALL
          SELECT attname, attacl FROM columns WHERE attacl IS NOT NULL) AS _ (name, acl)
    UNION ALL
    SELECT 3, 2, format('COMMENT ON %s IS %L', subject, comment) FROM comments WHERE comment IS NOT NULL
$$;
COMMENT ON FUNCTION tippy.describe_table(oid) IS 'internal: the statements that make a table';

CREATE FUNCTION tippy.describe_type(type oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    WITH attributes AS (
        SELECT a.* FROM pg_attribute a JOIN pg_type t ON t.typrelid = a.attrelid WHERE t.oid = type AND NOT attisdropped
    ), checks AS (
        SELECT oid, conname, convalidated, format(' CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)) AS clause
        FROM pg_constraint WHERE contypid = type AND contype = 'c'
    )
    SELECT 1, 1, CASE typtype
        WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s)', type::regtype,
            (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder)
             FROM pg_enum WHERE enumtypid = type))
        WHEN 'c' THEN format('CREATE TYPE %s AS (%s)', type::regtype,
            (SELECT string_agg(format('%I %s', attname, tippy.describe_column_type(atttypid, atttypmod, attcollation)),
                               ', ' ORDER BY attnum)
             FROM attributes))
        WHEN 'd' THEN concat('CREATE DOMAIN ', type::regtype, ' AS ',
            tippy.describe_column_type(typbasetype, typtypmod, typcollation),
            ' DEFAULT ' || pg_get_expr(typdefaultbin, 0),
            (SELECT format(' CONSTRAINT %I', conname) FROM pg_constraint WHERE contypid = type AND contype = 'n'),
            CASE WHEN typnotnull THEN ' NOT NULL' END,
            (SELECT string_agg(clause, '' ORDER BY conname) FROM checks WHERE convalidated))
        END
    FROM pg_type WHERE oid = type
    UNION ALL
    SELECT 1, 2, format('ALTER DOMAIN %s ADD%s', type::regtype, clause) FROM checks WHERE NOT convalidated
    UNION ALL
    SELECT 3, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', tableoid, type::regtype, '',
                        coalesce(typacl, acldefault('T', typowner)))
    FROM pg_type WHERE oid = type
    UNION ALL
    SELECT 3, 2, format('COMMENT ON %s IS %L', subject, comment)
    FROM (SELECT 'TYPE ' || type::regtype, obj_description(type, 'pg_type')
          UNION ALL
          SELECT format('COLUMN %s.%I', type::regtype, attname), col_description(attrelid, attnum) FROM attributes
          UNION ALL
          SELECT format('CONSTRAINT %I ON DOMAIN %s', conname, type::regtype), obj_description(oid, 'pg_constraint')
          FROM checks) AS _ (subject, comment)
    WHERE comment IS NOT NULL
$$;
COMMENT ON FUNCTION tippy.describe_type(oid) IS 'internal: the statements that make an enum, composite type or domain';

CREATE FUNCTION tippy.describe_function(function oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT step.* FROM pg_proc p, LATERAL (VALUES
        (1, 1, pg_get_functiondef(p.oid)),
        (3, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', p.tableoid, p.oid::regprocedure, '',
                      coalesce(proacl, acldefault('f', proowner)))),
        (3, 2, format('COMMENT ON ROUTINE %s IS %L', p.oid::regprocedure, obj_description(p.oid, 'pg_proc')))
    ) AS step
    WHERE p.oid = function
$$;
COMMENT ON FUNCTION tippy.describe_function(oid) IS 'internal: the statements that make a function';

CREATE FUNCTION tippy.describe_schema(schema oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT step.* FROM pg_namespace n, LATERAL (VALUES
        (1, 1, format('CREATE SCHEMA %I', nspname)),
        (3, 1, format('ALTER SCHEMA %I OWNER TO %s', nspname, nspowner::regrole)),
        (3, 2, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', n.tableoid, quote_ident(nspname), '',
                      coalesce(nspacl, acldefault('n', nspowner)))),
        (3, 3, format('COMMENT ON SCHEMA %I IS %L', nspname, obj_description(n.oid, 'pg_namespace')))
    ) AS step
    WHERE n.oid = schema
$$;
COMMENT ON FUNCTION tippy.describe_schema(oid) IS 'internal: the statements that make a schema';

CREATE FUNCTION tippy.describe_extension(extension oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT 1, 1, format('CREATE EXTENSION %I SCHEMA %s', extname, extnamespace::regnamespace)
    FROM pg_extension WHERE oid = extension
$$;
COMMENT ON FUNCTION tippy.describe_extension(oid) IS 'internal: the statement that makes an extension';

REVOKE ALL ON FUNCTION
    tippy.hold_schema, tippy.set_privileges, tippy.find_object, tippy.obstacles, tippy.describe_options,
    tippy.describe_column_type, tippy.describe_table, tippy.describe_type, tippy.describe_function,
    tippy.describe_schema, tippy.describe_extension
FROM PUBLIC;
