/*
 * advise.c
 *	  What tippy.advise() cannot read from the catalogs.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_class.h"
#include "fmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "am/am.h"
#include "keys/registry.h"
#include "keys/shelf.h"
#include "sequence/sequence.h"

PG_FUNCTION_INFO_V1(tippy_home_column_name);
PG_FUNCTION_INFO_V1(tippy_has_unhomed_ids);

Datum
tippy_home_column_name(PG_FUNCTION_ARGS)
{
	Oid table = PG_GETARG_OID(0);
	Relation rel = table_open(table, AccessShareLock);
	AttrNumber column = tippy_home_column(rel);
	Oid sequence;

	if (rel->rd_rel->relkind != RELKIND_RELATION && rel->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not a table", RelationGetRelationName(rel))));
	if (column == InvalidAttrNumber)
		column = tippy_serial_key(table, &sequence);
	table_close(rel, AccessShareLock);

	if (column == InvalidAttrNumber)
		PG_RETURN_NULL();
	return DirectFunctionCall1(namein, CStringGetDatum(get_attname(table, column, false)));
}

Datum
tippy_has_unhomed_ids(PG_FUNCTION_ARGS)
{
	const TippyKeySource *source = tippy_in_cluster() ? tippy_source_of(PG_GETARG_OID(0)) : NULL;
	const TippyBlocks *blocks = source != NULL ? tippy_shelf_get(source->token) : NULL;
	bool found = source != NULL && source->unhomed.count > 0;

	for (int i = 0; blocks != NULL && i < blocks->count; i++)
		found |= blocks->blocks[i].origin == TIPPY_NO_ORIGIN;
	PG_RETURN_BOOL(found);
}
