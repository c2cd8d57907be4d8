/*
 * limits.c
 *	  What a shared table may not have, and the checks that take all nodes.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "catalog/pg_index.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "ddl/internal.h"

void
tippy_refuse(const char *feature, const char *cure)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("tippy tables in a cluster do not support %s", feature), errhint("%s", cure)));
}

void
tippy_refuse_inheritance(void)
{
	tippy_refuse("partitioning and inheritance",
				 "Use one table, which tippy divides among the nodes, or create the tables USING heap.");
}

void
tippy_check_table(Oid relid)
{
	List *obstacles = tippy_sql_rows("SELECT feature, cure FROM tippy.obstacles($1)", relid, NULL);
	List *first;

	if (obstacles == NIL)
		return;
	first = linitial(obstacles);
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("tippy tables in a cluster do not support %s", (char *) linitial(first)),
					errdetail("Table %s cannot be shared.", tippy_qualified_name(relid)),
					errhint("%s", (char *) lsecond(first))));
}

/* Does this node hold a primary row?  The caller has fenced the writers. */
bool
tippy_table_has_rows(Relation rel)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, snapshot, 0, NULL);
	bool found = table_scan_getnextslot(scan, ForwardScanDirection, slot);

	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(snapshot);
	return found;
}

/* An index's column or expression, to be grouped exactly as the index compares it. */
static char *
index_key_sql(Relation index, int column)
{
	Datum definition = DirectFunctionCall3(pg_get_indexdef_ext, ObjectIdGetDatum(RelationGetRelid(index)),
										   Int32GetDatum(column + 1), BoolGetDatum(false));
	Oid type = index->rd_opcintype[column];
	Oid equality = get_opfamily_member(index->rd_opfamily[column], type, type, BTEqualStrategyNumber);
	Oid collation = index->rd_indcollation[column];

	if (!IsPolymorphicType(type) && type != RECORDOID ? equality != lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr :
														strcmp(get_opname(equality), "=") != 0)
		tippy_refuse("unique indexes whose operator class has an equality of its own",
					 "Use the default operator class, on an expression if need be.");

	if (!OidIsValid(collation))
		return psprintf("(%s)", TextDatumGetCString(definition));
	return psprintf("((%s) COLLATE %s)", TextDatumGetCString(definition), generate_collation_name(collation));
}

/* A query for one key that the index would hold twice, as text. */
static char *
duplicate_query(Relation index)
{
	List *predicate = RelationGetIndexPredicate(index);
	Oid table = index->rd_index->indrelid;
	StringInfoData keys;
	StringInfoData filter;

	initStringInfo(&keys);
	initStringInfo(&filter);
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		char *key = index_key_sql(index, i);

		appendStringInfo(&keys, "%s%s", i > 0 ? ", " : "", key);

		/* IS NOT NULL would look inside a composite value. */
		if (!index->rd_index->indnullsnotdistinct)
			appendStringInfo(&filter, " AND num_nulls(%s) = 0", key);
	}
	if (predicate != NIL)
		appendStringInfo(&filter, " AND (%s)",
						 deparse_expression((Node *) make_ands_explicit(predicate),
											deparse_context_for(get_rel_name(table), table), false, false));

	return psprintf("SELECT concat_ws(', ', %s) FROM %s WHERE true%s GROUP BY %s HAVING count(*) > 1 LIMIT 1",
					keys.data, tippy_qualified_name(table), filter.data, keys.data);
}

/*
 * Each node has built a new index, and has checked its own rows if the index is
 * unique.  Now look for a key that two nodes hold.  The home column is no
 * excuse, since a value that names no shard may be anywhere.
 */
void
tippy_check_unique(Oid indexid)
{
	Relation index = index_open(indexid, AccessShareLock);
	TippySqlScope scope;
	Relation table;

	if (!index->rd_index->indisunique)
	{
		index_close(index, NoLock);
		return;
	}
	table = table_open(index->rd_index->indrelid, AccessShareLock);

	/* The transaction's snapshot may lack rows that were committed before the fence. */
	if (IsolationUsesXactSnapshot() && table->rd_createSubid == InvalidSubTransactionId)
		tippy_refuse("adding a unique index above the isolation level READ COMMITTED",
					 "Run the statement after BEGIN ISOLATION LEVEL READ COMMITTED.");

	/* Like the build, this runs the index's expressions as their owner. */
	tippy_sql_begin(&scope, index->rd_rel->relowner);
	tippy_set_local("row_security", "off");
	SPI_connect();
	if (SPI_execute(duplicate_query(index), false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not search for duplicate keys");
	if (SPI_processed > 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNIQUE_VIOLATION),
				 errmsg("could not create unique index \"%s\"", RelationGetRelationName(index)),
				 errdetail("Key (%s)=(%s) is duplicated on different nodes.", pg_get_indexdef_columns(indexid, true),
						   SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1)),
				 errtableconstraint(table, RelationGetRelationName(index))));
	SPI_finish();
	tippy_sql_end(&scope);
	table_close(table, NoLock);
	index_close(index, NoLock);
}
