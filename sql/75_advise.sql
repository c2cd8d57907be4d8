CREATE FUNCTION tippy.home_column(rel regclass) RETURNS name
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'tippy_home_column_name';
COMMENT ON FUNCTION tippy.home_column(regclass) IS 'the column that places a table''s rows in a cluster, or null';

CREATE FUNCTION tippy.has_unhomed_ids(rel regclass) RETURNS boolean
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'tippy_has_unhomed_ids';
COMMENT ON FUNCTION tippy.has_unhomed_ids(regclass) IS
    'internal: do some values of an integer home column name no shard?';

CREATE FUNCTION tippy.advise(rel regclass) RETURNS TABLE (kind text, name text, crossing text, advice text)
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    WITH links AS (
        SELECT * FROM pg_constraint
        WHERE contype = 'f' AND rel IN (conrelid, confrelid)
          AND NOT EXISTS (SELECT FROM pg_constraint up WHERE up.oid = pg_constraint.conparentid
                          AND rel IN (up.conrelid, up.confrelid))
    ), homes AS (
        SELECT relid, attnum, quote_ident(attname) AS home, atttypid = 'tippy.key'::regtype AS is_key
        FROM (SELECT rel::oid UNION SELECT conrelid FROM links UNION SELECT confrelid FROM links) AS _ (relid)
        LEFT JOIN pg_attribute ON attrelid = relid AND attname = tippy.home_column(relid)
    ), own AS (
        SELECT * FROM homes WHERE relid = rel
    ), indexes AS (
        SELECT relname::text, indisunique, indisexclusion, keys.*,
               (SELECT string_agg(pg_get_indexdef(indexrelid, n, true), ', ' ORDER BY n)
                FROM generate_series(1, indnkeyatts) n) AS columns
        FROM pg_index JOIN pg_class c ON c.oid = indexrelid
        LEFT JOIN pg_constraint x ON x.conindid = indexrelid AND x.contype = 'x', LATERAL (
            SELECT coalesce(bool_or(a.attnum = own.attnum AND coalesce(oprname, '=') = '='), false) AS has_home,
                   coalesce(bool_or(atttypid = 'tippy.random_uuid'::regtype AND indimmediate AND indisunique
                                    AND (attnotnull OR NOT indnullsnotdistinct)), false) AS is_random,
                   coalesce(bool_or(atttypid = 'uuid'::regtype), false) AS has_uuid
            FROM own, generate_series(1, indnkeyatts) n
            JOIN pg_attribute a ON a.attrelid = rel AND a.attnum = indkey[n - 1]
            LEFT JOIN pg_operator o ON o.oid = x.conexclop[n]) AS keys
        WHERE indrelid = rel
    ), keys AS (
        SELECT l.*, child.home AS child_home, parent.home AS parent_home,
               parent.attnum = ANY (confkey) AS names_parent,
               coalesce(child.is_key AND parent.is_key
                        AND array_position(conkey, child.attnum) = array_position(confkey, parent.attnum), false)
                   AS together
        FROM links l JOIN homes child ON child.relid = conrelid JOIN homes parent ON parent.relid = confrelid
    ), findings (rank, kind, name, crossing, advice) AS (
        SELECT 1, 'table', rel::text, 'It has no home column, so no condition leads to one node.',
               'Give it a column of type tippy.key, or a serial or identity primary key.'
        FROM own WHERE home IS NULL
        UNION ALL
        SELECT 1, 'table', rel::text,
               format('Some values of %s name no shard, and are looked up and checked as in any unique column.', home),
               'They are older than the key, or from a sparse import. Rows with new ids are not affected.'
        FROM own
        WHERE EXISTS (SELECT FROM (SELECT rel UNION SELECT relid FROM pg_partition_tree(rel)) AS _ (member)
                      WHERE tippy.has_unhomed_ids(member))
        UNION ALL
        SELECT 2, CASE WHEN indisexclusion THEN 'exclusion' ELSE 'unique' END, relname,
               format('Each insert, and each change of (%s), is checked in every region.', columns),
               concat(CASE WHEN home IS NULL THEN 'Give the table a home column, and include that.'
                           ELSE format('Include %s%s, if it need only hold among rows that share that.',
                                       home, CASE WHEN indisexclusion THEN ' WITH =' END) END,
                      CASE WHEN has_uuid AND indisunique
                           THEN ' If the UUIDs are random, change their type to tippy.random_uuid.' END)
        FROM indexes, own WHERE (indisunique OR indisexclusion) AND NOT has_home AND NOT is_random
        UNION ALL
        SELECT 3, 'look-up', relname,
               format('A search by (%s) asks every region%s.', columns,
                      CASE WHEN indisunique THEN ', unless the row is in this one' END),
               coalesce('Add a condition on ' || home || ', or use', 'Use') || ' tippy.read = nearest.'
        FROM indexes, own WHERE NOT has_home
        UNION ALL
        SELECT 4, 'foreign key', conname::text,
               format(CASE WHEN names_parent THEN 'A new reference is checked on the node of its row in %s.'
                           ELSE 'A new reference may be checked in every region, since it lacks the home column of %s.'
                      END, confrelid::regclass),
               'Refer from a home column of type tippy.key to another, so that each row lives with its parent.'
        FROM keys WHERE conrelid = rel AND NOT together
        UNION ALL
        SELECT 4, 'foreign key', conname::text,
               format('Deleting a row, or changing its key, searches %s in every region.', conrelid::regclass),
               'Refer from a home column of type tippy.key to another, so that each row lives with its parent.'
        FROM keys WHERE confrelid = rel AND NOT together
        UNION ALL
        SELECT 5, 'foreign key', conname::text,
               'Its triggers keep a write to a far row from being sent whole, which costs further round trips.',
               'Declare it NOT DEFERRABLE, and without ON DELETE SET NULL or SET DEFAULT.'
        FROM keys WHERE together AND (condeferrable OR (confrelid = rel AND confdeltype IN ('n', 'd')))
        UNION ALL
        SELECT 5, 'trigger', tgname::text,
               'It fires on the node that got the statement, so a write to a far row costs further round trips.',
               CASE WHEN tgisinternal THEN 'Declare the constraint NOT DEFERRABLE.'
                    ELSE 'Use a default, a generated column or a CHECK instead, or narrow it with UPDATE OF.' END
        FROM pg_trigger
        WHERE tgrelid = rel AND tgenabled <> 'D' AND (NOT tgisinternal OR tgfoid = 'unique_key_recheck'::regproc)
    )
    SELECT kind, name, crossing, advice FROM findings ORDER BY rank, name, crossing
$$;
COMMENT ON FUNCTION tippy.advise(regclass) IS
    'which of a table''s constraints and look-ups cross regions, and what to do';
