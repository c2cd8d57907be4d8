-- The describe_ functions return the statements that make an object.  They run
-- by phase (see TippyPhase), and within a phase by rank and then by text.
-- src/ddl calls them with search_path = pg_catalog.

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

CREATE FUNCTION tippy.describe_name(function oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc WHERE oid = function
$$;
COMMENT ON FUNCTION tippy.describe_name(oid) IS 'internal: a function''s name without its arguments, or null';

CREATE FUNCTION tippy.describe_counting(sequence oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('START WITH %s INCREMENT BY %s MINVALUE %s MAXVALUE %s CACHE %s %s', seqstart, seqincrement, seqmin,
                  seqmax, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END)
    FROM pg_sequence WHERE seqrelid = sequence
$$;
COMMENT ON FUNCTION tippy.describe_counting(oid) IS 'internal: a sequence''s options as SQL';

CREATE FUNCTION tippy.set_inherited(rel regclass, columns name[], constraints name[]) RETURNS void LANGUAGE sql AS $$
    UPDATE pg_attribute SET attislocal = NOT attislocal
    WHERE attrelid = rel AND attinhcount > 0 AND attislocal = (attname = ANY (columns));
    UPDATE pg_constraint SET conislocal = NOT conislocal
    WHERE conrelid = rel AND contype IN ('c', 'n') AND coninhcount > 0 AND conislocal = (conname = ANY (constraints));
$$;
COMMENT ON FUNCTION tippy.set_inherited(regclass, name[], name[]) IS
    'internal: say which columns and constraints a table has only from its parents, as no statement can';

-- A child is made with all its columns, indexes and constraints, and then linked
-- to its parents.  So all these keep their order and their names.
CREATE FUNCTION tippy.describe_relation(rel oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    WITH relation AS (
        SELECT *, CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE'
                               ELSE 'TABLE' END AS kind
        FROM pg_class WHERE oid = rel
    ), columns AS (
        SELECT a.*, pg_get_expr(d.adbin, rel) AS expression, t.typstorage,
               -- From version 18 on, NOT NULL is a constraint with a name.
               EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, conkey[1]) = (rel, 'n', a.attnum)) AS named
        FROM pg_attribute a
        JOIN pg_type t ON t.oid = a.atttypid
        LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (rel, a.attnum)
        WHERE a.attrelid = rel AND NOT a.attisdropped
    ), identities AS (
        SELECT s.oid, s.relacl, s.relowner, attname, attidentity
        FROM columns
        JOIN pg_depend d ON (refclassid, refobjid, refobjsubid, deptype) = ('pg_class'::regclass, rel, attnum, 'i')
        JOIN pg_class s ON (s.tableoid, s.oid, s.relkind) = (d.classid, d.objid, 'S')
    ), indexes AS (
        SELECT i.*, c.relname, c.reloptions, c.reltablespace, k.oid AS constraint_oid, k.conname,
               -- A view may rest on a primary key.
               CASE WHEN NOT indisvalid THEN 5 WHEN indisprimary THEN 1 ELSE 2 END AS phase
        FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        LEFT JOIN pg_constraint k ON (conrelid, conindid) = (rel, c.oid) AND contype IN ('p', 'u', 'x')
        WHERE i.indrelid = rel AND (indisvalid OR c.relkind = 'I')
    ), triggers AS (
        SELECT *, EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgisinternal AND tgenabled = 'D') AS all_off
        FROM pg_trigger WHERE tgrelid = rel AND NOT tgisinternal
    ), rules AS (
        SELECT * FROM pg_rewrite WHERE ev_class = rel AND rulename <> '_RETURN'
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
        SELECT 1, 4, format('ALTER COLUMN %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)', attname,
                            CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, oid::regclass,
                            tippy.describe_counting(oid))
        FROM identities
        UNION ALL
        SELECT CASE contype WHEN 'n' THEN 1 WHEN 'c' THEN 2 ELSE 3 END, 2,
               format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
        FROM pg_constraint k
        WHERE conrelid = rel AND contype IN ('c', 'f', 'n')
          -- PostgreSQL adds those that lead to the partitions of a referenced table.
          AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = k.conparentid AND conrelid = rel)
        UNION ALL
        SELECT phase, 3, format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(constraint_oid))
        FROM indexes WHERE conname IS NOT NULL
        UNION ALL
        SELECT 2, 4, action
        FROM relation, LATERAL (VALUES
            (CASE WHEN relrowsecurity THEN 'ENABLE ROW LEVEL SECURITY' END),
            (CASE WHEN relforcerowsecurity THEN 'FORCE ROW LEVEL SECURITY' END),
            ('REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' END)) AS _ (action)
        WHERE kind = 'TABLE'
        UNION ALL
        SELECT phase, 4, format('REPLICA IDENTITY USING INDEX %I', relname) FROM indexes WHERE indisreplident
        UNION ALL
        SELECT 4, inhseqno, 'INHERIT ' || inhparent::regclass
        FROM pg_inherits, relation WHERE inhrelid = rel AND NOT relispartition
        UNION ALL
        SELECT DISTINCT 6, 3, 'DISABLE TRIGGER ALL'
        FROM pg_trigger WHERE tgrelid = rel AND tgisinternal AND tgenabled = 'D'
        UNION ALL
        SELECT 6, 4, CASE tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'
                                    WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE' END || format(' TRIGGER %I', tgname)
        FROM triggers WHERE tgenabled <> 'O' OR all_off
        UNION ALL
        SELECT 6, 4, CASE ev_enabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE ALWAYS' END
                     || format(' RULE %I', rulename)
        FROM rules WHERE ev_enabled <> 'O'
        UNION ALL
        SELECT 7, 1, 'SET (' || tippy.describe_options(toast.reloptions, 'toast.') || ')'
        FROM relation c JOIN pg_class toast ON toast.oid = c.reltoastrelid
        UNION ALL
        SELECT 7, 1, format('CLUSTER ON %I', relname) FROM indexes WHERE indisclustered
        UNION ALL
        SELECT 7, 1, format('SET TABLESPACE %I', spcname) FROM relation JOIN pg_tablespace s ON s.oid = reltablespace
    ), comments (subject, comment) AS (
        SELECT format('COLUMN %s.%I', rel::regclass, attname), col_description(rel, attnum)
        FROM columns WHERE attnum > 0
        UNION ALL
        SELECT 'INDEX ' || indexrelid::regclass, obj_description(indexrelid, 'pg_class') FROM indexes
        UNION ALL
        SELECT 'SEQUENCE ' || oid::regclass, obj_description(oid, 'pg_class') FROM identities
        UNION ALL
        SELECT format('CONSTRAINT %I ON %s', conname, rel::regclass), obj_description(oid, 'pg_constraint')
        FROM pg_constraint WHERE conrelid = rel
        UNION ALL
        SELECT format('TRIGGER %I ON %s', tgname, rel::regclass), obj_description(oid, 'pg_trigger') FROM triggers
        UNION ALL
        SELECT format('RULE %I ON %s', rulename, rel::regclass), obj_description(oid, 'pg_rewrite') FROM rules
        UNION ALL
        SELECT format('POLICY %I ON %s', polname, rel::regclass), obj_description(oid, 'pg_policy')
        FROM pg_policy WHERE polrelid = rel
        UNION ALL
        SELECT kind || ' ' || rel::regclass, obj_description(rel, 'pg_class') FROM relation
        UNION ALL
        SELECT 'TYPE ' || reltype::regtype, obj_description(reltype, 'pg_type') FROM relation
    )
    SELECT 1, 1, concat('CREATE ', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, kind, ' ', rel::regclass,
        CASE kind
        WHEN 'TABLE' THEN concat(' (',
            (SELECT string_agg(concat(
                        quote_ident(attname), ' ', tippy.describe_column_type(atttypid, atttypmod, attcollation),
                        CASE attgenerated WHEN 's' THEN format(' GENERATED ALWAYS AS (%s) STORED', expression)
                                          WHEN 'v' THEN format(' GENERATED ALWAYS AS (%s) VIRTUAL', expression) END,
                        CASE WHEN attnotnull AND NOT named THEN ' NOT NULL' END), ', ' ORDER BY attnum)
             FROM columns WHERE attnum > 0), ')',
            ' PARTITION BY ' || pg_get_partkeydef(rel),
            (SELECT format(' USING %I', amname) FROM pg_am WHERE oid = relam),
            ' WITH (' || tippy.describe_options(reloptions) || ')')
        WHEN 'VIEW' THEN concat(' WITH (' || tippy.describe_options(reloptions) || ')', ' AS', pg_get_viewdef(rel))
        WHEN 'MATERIALIZED VIEW' THEN concat((SELECT format(' USING %I', amname) FROM pg_am WHERE oid = relam),
                                             ' WITH (' || tippy.describe_options(reloptions) || ')',
                                             ' AS', rtrim(pg_get_viewdef(rel), ';'), ' WITH NO DATA')
        ELSE (SELECT format(' AS %s %s', seqtypid::regtype, tippy.describe_counting(rel))
              FROM pg_sequence WHERE seqrelid = rel) END)
    FROM relation
    UNION ALL
    SELECT 2, 1, format('ALTER SEQUENCE %s OWNED BY %s.%I', rel::regclass, attrelid::regclass, attname)
    FROM relation s
    JOIN pg_depend ON (classid, objid, refclassid, deptype) = ('pg_class'::regclass, rel, 'pg_class'::regclass, 'a')
    JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
    JOIN pg_class owner ON owner.oid = attrelid
    WHERE s.relkind = 'S' AND (owner.relkind = 'p' OR tippy.relation_is_shared(attrelid))
    UNION ALL
    -- From version 17 on, ONLY is refused for an identity of a partitioned table, which has no partitions yet.
    SELECT phase, rank,
           concat('ALTER TABLE ', CASE WHEN phase <> 3 AND (phase, rank) <> (1, 4) THEN 'ONLY ' END, rel::regclass, ' ')
           || action
    FROM alterations
    UNION ALL
    SELECT phase, 3, pg_get_indexdef(indexrelid) FROM indexes WHERE conname IS NULL
    UNION ALL
    SELECT phase, 4, format('ALTER INDEX %s SET (', indexrelid::regclass) || tippy.describe_options(reloptions) || ')'
    FROM indexes WHERE conname IS NOT NULL
    UNION ALL
    SELECT phase, 4,
           format('ALTER INDEX %s ALTER COLUMN %s SET STATISTICS %s', indexrelid::regclass, attnum, attstattarget)
    FROM indexes JOIN pg_attribute ON attrelid = indexrelid WHERE attstattarget >= 0
    UNION ALL
    SELECT 7, 1, format('ALTER INDEX %s SET TABLESPACE %I', indexrelid::regclass, spcname)
    FROM indexes JOIN pg_tablespace s ON s.oid = reltablespace
    UNION ALL
    SELECT CASE tgconstrrelid WHEN 0 THEN 2 ELSE 3 END, 3, pg_get_triggerdef(oid) FROM triggers WHERE tgparentid = 0
    UNION ALL
    SELECT 5, 5, pg_get_ruledef(oid) FROM rules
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
    SELECT 4, 1, format('ALTER TABLE %s ATTACH PARTITION %s %s', inhparent::regclass, rel::regclass,
                        pg_get_expr(relpartbound, rel))
    FROM pg_inherits, relation WHERE inhrelid = rel AND relispartition
    UNION ALL
    SELECT 6, 0, format('ALTER INDEX %s ATTACH PARTITION %s', inhparent::regclass, inhrelid::regclass)
    FROM indexes JOIN pg_inherits ON inhrelid = indexrelid
    WHERE NOT (SELECT indisvalid FROM pg_index WHERE indexrelid = inhparent)
    UNION ALL
    SELECT 6, 0, format('SELECT tippy.set_inherited(%L, %L, %L)', rel::regclass,
        ARRAY(SELECT attname FROM columns WHERE NOT attislocal ORDER BY attname),
        ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = rel AND contype IN ('c', 'n') AND NOT conislocal
              ORDER BY conname))
    WHERE EXISTS (SELECT FROM pg_inherits WHERE inhrelid = rel)
    UNION ALL
    SELECT 6, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)',
                        'pg_class'::regclass::oid, object::regclass, name, acl)
    FROM (SELECT rel, '', coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner))
          FROM relation
          UNION ALL
          SELECT oid, '', coalesce(relacl, acldefault('s', relowner)) FROM identities
          UNION ALL
          SELECT rel, attname, attacl FROM columns WHERE attacl IS NOT NULL) AS _ (object, name, acl)
    UNION ALL
    SELECT 6, 2, format('COMMENT ON %s IS %L', subject, comment) FROM comments WHERE comment IS NOT NULL
$$;
COMMENT ON FUNCTION tippy.describe_relation(oid) IS 'internal: the statements that make a table, view or sequence';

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
        WHEN 'r' THEN (
            SELECT concat('CREATE TYPE ', type::regtype, ' AS RANGE (SUBTYPE = ', rngsubtype::regtype,
                          format(', SUBTYPE_OPCLASS = %s.%I', opcnamespace::regnamespace, opcname),
                          ', COLLATION = ' || nullif(rngcollation, 0)::regcollation,
                          ', SUBTYPE_DIFF = ' || tippy.describe_name(rngsubdiff),
                          ', MULTIRANGE_TYPE_NAME = ', rngmultitypid::regtype, ')')
            FROM pg_range JOIN pg_opclass c ON c.oid = rngsubopc WHERE rngtypid = type)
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
    SELECT 6, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', tableoid, type::regtype, '',
                        coalesce(typacl, acldefault('T', typowner)))
    FROM pg_type WHERE oid = type
    UNION ALL
    SELECT 6, 2, format('COMMENT ON %s IS %L', subject, comment)
    FROM (SELECT 'TYPE ' || type::regtype, obj_description(type, 'pg_type')
          UNION ALL
          SELECT format('COLUMN %s.%I', type::regtype, attname), col_description(attrelid, attnum) FROM attributes
          UNION ALL
          SELECT format('CONSTRAINT %I ON DOMAIN %s', conname, type::regtype), obj_description(oid, 'pg_constraint')
          FROM checks) AS _ (subject, comment)
    WHERE comment IS NOT NULL
$$;
COMMENT ON FUNCTION tippy.describe_type(oid) IS
    'internal: the statements that make an enum, composite type, range type or domain';

CREATE FUNCTION tippy.describe_aggregate(function oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('CREATE AGGREGATE %s (%s) (%s)', tippy.describe_name(function),
        coalesce(nullif(pg_get_function_arguments(function), ''), '*'), concat_ws(', ',
        'SFUNC = ' || tippy.describe_name(aggtransfn), 'STYPE = ' || aggtranstype::regtype,
        'SSPACE = ' || aggtransspace, 'INITCOND = ' || quote_literal(agginitval),
        'FINALFUNC = ' || tippy.describe_name(aggfinalfn),
        'FINALFUNC_EXTRA = ' || aggfinalextra, 'FINALFUNC_MODIFY = ' || (modes ->> aggfinalmodify::text),
        'COMBINEFUNC = ' || tippy.describe_name(aggcombinefn), 'SERIALFUNC = ' || tippy.describe_name(aggserialfn),
        'DESERIALFUNC = ' || tippy.describe_name(aggdeserialfn), 'MSFUNC = ' || tippy.describe_name(aggmtransfn),
        'MINVFUNC = ' || tippy.describe_name(aggminvtransfn), 'MSTYPE = ' || nullif(aggmtranstype, 0)::regtype,
        'MSSPACE = ' || nullif(aggmtransspace, 0), 'MINITCOND = ' || quote_literal(aggminitval),
        'MFINALFUNC = ' || tippy.describe_name(aggmfinalfn), 'MFINALFUNC_EXTRA = ' || aggmfinalextra,
        'MFINALFUNC_MODIFY = ' || (modes ->> aggmfinalmodify::text),
        (SELECT format('SORTOP = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
         FROM pg_operator WHERE oid = aggsortop),
        'PARALLEL = ' || CASE proparallel WHEN 's' THEN 'SAFE' WHEN 'r' THEN 'RESTRICTED' END,
        CASE aggkind WHEN 'h' THEN 'HYPOTHETICAL' END))
    FROM pg_aggregate JOIN pg_proc p ON p.oid = aggfnoid,
         jsonb_build_object('r', 'READ_ONLY', 's', 'SHAREABLE', 'w', 'READ_WRITE') AS modes
    WHERE aggfnoid = function
$$;
COMMENT ON FUNCTION tippy.describe_aggregate(oid) IS 'internal: the statement that makes an aggregate';

CREATE FUNCTION tippy.describe_function(function oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT step.* FROM pg_proc p, LATERAL (VALUES
        (1, 1, CASE prokind WHEN 'a' THEN tippy.describe_aggregate(p.oid) ELSE pg_get_functiondef(p.oid) END),
        (6, 1, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', p.tableoid, p.oid::regprocedure, '',
                      coalesce(proacl, acldefault('f', proowner)))),
        (6, 2, format('COMMENT ON ROUTINE %s IS %L', p.oid::regprocedure, obj_description(p.oid, 'pg_proc')))
    ) AS step
    WHERE p.oid = function
$$;
COMMENT ON FUNCTION tippy.describe_function(oid) IS 'internal: the statements that make a function';

CREATE FUNCTION tippy.describe_collation(collid oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    -- The columns differ between versions.
    SELECT step.* FROM pg_collation c, to_jsonb(c) AS field, LATERAL (VALUES
        (1, 1, concat('CREATE COLLATION ', collid::regcollation, ' (PROVIDER = ',
            CASE collprovider WHEN 'c' THEN 'libc' WHEN 'i' THEN 'icu' ELSE 'builtin' END,
            ', DETERMINISTIC = ' || collisdeterministic,
            coalesce(', LOCALE = ' || quote_literal(coalesce(field ->> 'colllocale', field ->> 'colliculocale')),
                     format(', LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype)),
            ', RULES = ' || quote_literal(field ->> 'collicurules'), ')')),
        (6, 1, format('COMMENT ON COLLATION %s IS %L', collid::regcollation, obj_description(collid, 'pg_collation')))
    ) AS step
    WHERE c.oid = collid
$$;
COMMENT ON FUNCTION tippy.describe_collation(oid) IS 'internal: the statements that make a collation';

-- Those for all schemas replace the built-in ones; those for one schema add to them.
CREATE FUNCTION tippy.describe_default_privileges(schema oid) RETURNS TABLE (rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT rank, format('ALTER DEFAULT PRIVILEGES FOR ROLE %s%s %s', defaclrole::regrole,
                        ' IN SCHEMA ' || nullif(schema, 0)::regnamespace, action)
    FROM pg_default_acl,
         LATERAL (SELECT CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
                         WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END) AS _ (objects),
         LATERAL (
            SELECT 1, format('REVOKE ALL ON %s FROM PUBLIC, %s', objects, defaclrole::regrole)
            UNION ALL
            SELECT 2, format('GRANT %s ON %s TO %s%s', privilege_type, objects,
                             CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                             CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
            FROM aclexplode(CASE WHEN cardinality(defaclacl) > 0 THEN defaclacl END)) AS step (rank, action)
    WHERE defaclnamespace = schema
$$;
COMMENT ON FUNCTION tippy.describe_default_privileges(oid) IS
    'internal: the statements that set the default privileges of a schema, or, given 0, of the database';

CREATE FUNCTION tippy.describe_schema(schema oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT step.* FROM pg_namespace n, LATERAL (VALUES
        (1, 1, format('CREATE SCHEMA %I', nspname)),
        (6, 1, format('ALTER SCHEMA %I OWNER TO %s', nspname, nspowner::regrole)),
        (6, 2, format('SELECT tippy.set_privileges(%s, %L, %L, %L)', n.tableoid, quote_ident(nspname), '',
                      coalesce(nspacl, acldefault('n', nspowner)))),
        (6, 3, format('COMMENT ON SCHEMA %I IS %L', nspname, obj_description(n.oid, 'pg_namespace')))
    ) AS step
    WHERE n.oid = schema
    UNION ALL
    SELECT 6, 3 + rank, statement FROM tippy.describe_default_privileges(schema)
$$;
COMMENT ON FUNCTION tippy.describe_schema(oid) IS 'internal: the statements that make a schema';

CREATE FUNCTION tippy.describe_extension(extension oid) RETURNS TABLE (phase integer, rank integer, statement text)
LANGUAGE sql STABLE AS $$
    SELECT 1, 1, format('CREATE EXTENSION %I SCHEMA %s', extname, extnamespace::regnamespace)
    FROM pg_extension WHERE oid = extension
$$;
COMMENT ON FUNCTION tippy.describe_extension(oid) IS 'internal: the statement that makes an extension';

CREATE FUNCTION tippy.describe_own_uses() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT statement FROM (
        SELECT 1, concat(format('ALTER PUBLICATION %I ADD TABLE ONLY %s', pubname, prrelid::regclass),
            (SELECT ' (' || string_agg(quote_ident(attname), ', ') || ')'
             FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs)),
            ' WHERE (' || pg_get_expr(prqual, prrelid) || ')')
        FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE tippy.relation_is_shared(prrelid)
        UNION ALL
        SELECT 1, format('ALTER PUBLICATION %I ADD TABLES IN SCHEMA %s', pubname, pnnspid::regnamespace)
        FROM pg_publication_namespace JOIN pg_publication p ON p.oid = pnpubid
        UNION ALL
        SELECT step.* FROM pg_statistic_ext, LATERAL (VALUES
            (1, pg_get_statisticsobjdef(oid)),
            (2, format('ALTER STATISTICS %s.%I OWNER TO %s', stxnamespace::regnamespace, stxname, stxowner::regrole))
        ) AS step
        WHERE tippy.relation_is_shared(stxrelid)
    ) AS _ (rank, statement)
    ORDER BY rank
$$;
COMMENT ON FUNCTION tippy.describe_own_uses() IS
    'internal: the statements that put shared tables in this node''s publications, and make its extended statistics';
