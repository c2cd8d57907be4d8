/*
 * functions.c
 *	  The SQL functions that look after tables.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/xlog.h"
#include "commands/defrem.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"

#include "am/internal.h"
#include "common/progress.h"

typedef struct Listing
{
	ReturnSetInfo *result;
	bool shared;
} Listing;

PG_FUNCTION_INFO_V1(tippy_compact);
PG_FUNCTION_INFO_V1(tippy_verify);
PG_FUNCTION_INFO_V1(tippy_stored_size);
PG_FUNCTION_INFO_V1(tippy_stored_values);
PG_FUNCTION_INFO_V1(tippy_stubs);

static Relation
open_tippy_table(Oid relid)
{
	Relation rel = relation_open(relid, AccessShareLock);

	if (!tippy_is_tippy_table(rel))
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a tippy table", RelationGetRelationName(rel)),
						rel->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ? errhint("Name a partition instead.") : 0));
	if (RELATION_IS_OTHER_TEMP(rel))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot access temporary tables of other sessions")));
	return rel;
}

static List *
list_tippy_tables(void)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	List *tables = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_class_relam, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(get_table_am_oid("tippy", false)));
	scan = systable_beginscan(catalog, InvalidOid, false, NULL, 1, &key);
	while ((tuple = systable_getnext(scan)) != NULL)
		if (((Form_pg_class) GETSTRUCT(tuple))->relkind != RELKIND_TOASTVALUE)
			tables = lappend_oid(tables, ((Form_pg_class) GETSTRUCT(tuple))->oid);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return tables;
}

Datum
tippy_compact(PG_FUNCTION_ARGS)
{
	BufferAccessStrategy strategy = GetAccessStrategy(BAS_VACUUM);
	ListCell *cell;

	PreventCommandDuringRecovery("tippy.compact()");
	foreach (cell, list_tippy_tables())
	{
		Relation rel = try_relation_open(lfirst_oid(cell), ShareUpdateExclusiveLock);

		if (rel == NULL)
			continue;
		if (tippy_is_tippy_table(rel) && !RELATION_IS_OTHER_TEMP(rel))
			tippy_sweep(rel, strategy, true);
		relation_close(rel, ShareUpdateExclusiveLock);
	}
	tippy_janitor_sweep();
	tippy_janitor_sweep_uncataloged();
	tippy_progress_begin(InvalidOid, "compacting LevelDB", TIPPY_PROGRESS_UNKNOWN);
	tippy_store_compact(MyDatabaseId);
	tippy_progress_end();
	PG_RETURN_VOID();
}

Datum
tippy_verify(PG_FUNCTION_ARGS)
{
	Relation rel = open_tippy_table(PG_GETARG_OID(0));

	InitMaterializedSRF(fcinfo, 0);

	/* A standby has no pages of an unlogged table. */
	if (RelationIsPermanent(rel) || !RecoveryInProgress())
		tippy_verify_table(rel, (ReturnSetInfo *) fcinfo->resultinfo);
	relation_close(rel, AccessShareLock);
	return (Datum) 0;
}

/* Like pg_relation_size(), this is open to all, and NULL for a relation that is gone. */
Datum
tippy_stored_size(PG_FUNCTION_ARGS)
{
	Relation rel = try_relation_open(PG_GETARG_OID(0), AccessShareLock);
	uint64 size = 0;

	if (rel == NULL)
		PG_RETURN_NULL();
	if (tippy_is_tippy_table(rel))
		size = tippy_store_space_size(tippy_space_of(rel));
	relation_close(rel, AccessShareLock);
	PG_RETURN_INT64((int64) size);
}

/* Count the values of a table's space by walking it; garbage counts until it is swept. */
Datum
tippy_stored_values(PG_FUNCTION_ARGS)
{
	static const char *const names[] = {
		[TIPPY_KIND_ROW] = "row",
		[TIPPY_KIND_LARGE] = "large",
		[TIPPY_KIND_HANDLE] = "handle",
		[TIPPY_KIND_LOCATOR] = "locator",
	};
	Relation rel = open_tippy_table(PG_GETARG_OID(0));
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	InitMaterializedSRF(fcinfo, 0);
	for (TippyKind kind = TIPPY_KIND_ROW; kind <= TIPPY_KIND_LOCATOR; kind++)
	{
		TippyStoreScan *scan = tippy_space_scan(tippy_space_of(rel), kind, NULL, true);
		const TippyValue *value;
		int64 count = 0;
		int64 bytes = 0;

		while ((value = tippy_store_scan_next(scan)) != NULL)
		{
			CHECK_FOR_INTERRUPTS();
			count++;
			bytes += value->length;
		}
		tippy_store_scan_end(scan);
		tuplestore_putvalues(result->setResult, result->setDesc,
							 (Datum[]){CStringGetTextDatum(names[kind]), Int64GetDatum(count), Int64GetDatum(bytes)},
							 (bool[]){false, false, false});
	}
	relation_close(rel, AccessShareLock);
	return (Datum) 0;
}

static void
list_stub(HeapTuple stub, void *arg)
{
	Listing *listing = arg;
	TippyVersion version;

	tippy_stub_read(stub, &version);
	tuplestore_putvalues(listing->result->setResult, listing->result->setDesc,
						 (Datum[]){PointerGetDatum(&stub->t_self), PointerGetDatum(&version.id.key),
								   Int64GetDatum((int64) version.id.serial), Int64GetDatum((int64) version.clock),
								   BoolGetDatum(!listing->shared || tippy_placement->is_primary(&version.id.key))},
						 (bool[]){false, false, false, false, false});
}

Datum
tippy_stubs(PG_FUNCTION_ARGS)
{
	Relation rel = open_tippy_table(PG_GETARG_OID(0));
	Listing listing = {(ReturnSetInfo *) fcinfo->resultinfo, tippy_is_shared(rel)};

	InitMaterializedSRF(fcinfo, 0);
	if (RelationIsPermanent(rel) || !RecoveryInProgress())
		tippy_stub_walk(rel, GetActiveSnapshot(), GetAccessStrategy(BAS_BULKREAD), false, list_stub, &listing);
	relation_close(rel, AccessShareLock);
	return (Datum) 0;
}
