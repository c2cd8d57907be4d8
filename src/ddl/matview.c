/*
 * matview.c
 *	  Give every node the rows of a shared materialized view.
 *
 * Each node keeps all of them, in a heap, and so reads them without traffic.  The
 * query runs on one node, which sends the result in the same transaction.  The
 * schema lock orders that against other refreshes and against joining nodes.
 *
 * batch := relation first:int8 populated:int8 (1:int8 value...)...
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "commands/matview.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "common/wire.h"
#include "ddl/internal.h"
#include "route/xact/call.h"

#define BATCH_SIZE (4 * 1024 * 1024)

typedef void (*BatchSink)(const StringInfoData *batch, void *argument);

PG_FUNCTION_INFO_V1(tippy_materialized_rows);

/* One with another access method is filled by that method's owner, on each node by itself. */
bool
tippy_is_heap_matview(const ObjectAddress *object)
{
	return object->classId == RelationRelationId && get_rel_relkind(object->objectId) == RELKIND_MATVIEW &&
		   GetSysCacheOid1(RELOID, Anum_pg_class_relam, ObjectIdGetDatum(object->objectId)) == HEAP_TABLE_AM_OID;
}

static TippyWireType *
column_types(Relation rel)
{
	TupleDesc columns = RelationGetDescr(rel);
	TippyWireType *types = palloc(columns->natts * sizeof(TippyWireType));

	for (int i = 0; i < columns->natts; i++)
		tippy_wire_type(&types[i], TupleDescAttr(columns, i)->atttypid, TupleDescAttr(columns, i)->atttypmod);
	return types;
}

static void
start_batch(StringInfo batch, Relation rel, bool first)
{
	resetStringInfo(batch);
	tippy_wire_put_relation(batch, RelationGetRelid(rel));
	pq_sendbyte(batch, first);
	pq_sendbyte(batch, RelationIsPopulated(rel));
}

/* Pass on a view's rows as they are now, in one batch or more. */
static void
emit_batches(Oid relid, BatchSink sink, void *argument)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy row", ALLOCSET_DEFAULT_SIZES);
	Relation rel = table_open(relid, AccessShareLock);
	TippyWireType *types = column_types(rel);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, snapshot, 0, NULL);
	StringInfoData batch;

	initStringInfo(&batch);
	start_batch(&batch, rel, true);
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		CHECK_FOR_INTERRUPTS();
		slot_getallattrs(row);
		pq_sendbyte(&batch, 1);
		for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
			tippy_wire_put_value(&batch, &types[i], row->tts_values[i], row->tts_isnull[i]);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);

		if (batch.len >= BATCH_SIZE)
		{
			sink(&batch, argument);
			start_batch(&batch, rel, false);
		}
	}
	sink(&batch, argument);

	pfree(batch.data);
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
	table_close(rel, NoLock);
	MemoryContextDelete(scratch);
}

/* Readers go on seeing the old rows until the commit, as during a concurrent refresh. */
static void
delete_rows(Relation rel, TupleTableSlot *row)
{
	TableScanDesc scan = table_beginscan(rel, GetActiveSnapshot(), 0, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		CHECK_FOR_INTERRUPTS();
		simple_table_tuple_delete(rel, &row->tts_tid, GetActiveSnapshot());
	}
	table_endscan(scan);
}

static void
insert_rows(Relation rel, TupleTableSlot *row, StringInfo batch)
{
	EState *estate = CreateExecutorState();
	ResultRelInfo *target = makeNode(ResultRelInfo);
	TippyWireType *types = column_types(rel);

	InitResultRelInfo(target, rel, 0, NULL, 0);
	ExecOpenIndices(target, false);
	while (batch->cursor < batch->len && pq_getmsgbyte(batch))
	{
		MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(estate));

		CHECK_FOR_INTERRUPTS();
		ExecClearTuple(row);
		for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
			row->tts_values[i] = tippy_wire_get_value(batch, &types[i], &row->tts_isnull[i]);
		simple_table_tuple_insert(rel, ExecStoreVirtualTuple(row));
		(void) tippy_insert_index_tuples(target, row, estate, TU_All);
		MemoryContextSwitchTo(caller);
		ResetPerTupleExprContext(estate);
	}
	ExecCloseIndices(target);
	FreeExecutorState(estate);
}

void
tippy_matview_take_batch(StringInfo batch)
{
	Relation rel = table_open(tippy_wire_get_relation(batch, ExclusiveLock), NoLock);
	bool first = pq_getmsgbyte(batch);
	bool populated = pq_getmsgbyte(batch);
	TupleTableSlot *row;
	TippyRoleScope scope;

	if (rel->rd_rel->relkind != RELKIND_MATVIEW || !tippy_relation_is_shared(RelationGetRelid(rel)))
		elog(ERROR, "\"%s\" is not a shared materialized view", RelationGetRelationName(rel));

	tippy_become_owner(&scope, rel->rd_rel->relowner);
	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());
	row = table_slot_create(rel, NULL);
	if (first)
		delete_rows(rel, row);
	if (populated != RelationIsPopulated(rel))
		SetMatViewPopulatedState(rel, populated);
	insert_rows(rel, row, batch);
	ExecDropSingleTupleTableSlot(row);
	PopActiveSnapshot();
	tippy_scope_end(&scope);
	table_close(rel, NoLock);
}

/* request := header batch */
static void
serve_batch(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);

	tippy_matview_take_batch(request);
	AtEOXact_GUC(true, level);
}

static void
send_batch(const StringInfoData *batch, void *argument)
{
	TippyDdl *ddl = argument;
	StringInfoData request;

	tippy_ddl_start_request(&request, ddl);
	pq_sendbytes(&request, batch->data, batch->len);
	tippy_call(ddl->peers, "ddl.rows", &request, NULL);
	pfree(request.data);
}

static void
send_rows(Oid relid)
{
	TippyDdl ddl = {0};

	/* The lock is held already; this learns the peers and the version. */
	tippy_ddl_lock(NULL, &ddl);
	CommandCounterIncrement();
	emit_batches(relid, send_batch, &ddl);
}

/* Fill the materialized views that the peers have made from a script. */
void
tippy_matview_fill(List *script)
{
	ListCell *cell;

	foreach (cell, script)
		if (tippy_is_heap_matview(&((TippyRecipe *) lfirst(cell))->object))
			send_rows(((TippyRecipe *) lfirst(cell))->object.objectId);
}

/* The caller holds the schema lock. */
void
tippy_refresh_everywhere(const TippyUtility *utility, const TippyDdl *ddl)
{
	tippy_run_watched(utility, TIPPY_WATCH_IGNORE, NULL);
	send_rows(((ObjectAddress *) linitial(ddl->targets))->objectId);
}

static void
return_batch(const StringInfoData *batch, void *argument)
{
	ReturnSetInfo *result = argument;
	text *bytes = cstring_to_text_with_len(batch->data, batch->len);
	Datum value = PointerGetDatum(bytes);
	bool isnull = false;

	tuplestore_putvalues(result->setResult, result->setDesc, &value, &isnull);
	pfree(bytes);
}

Datum
tippy_materialized_rows(PG_FUNCTION_ARGS)
{
	ListCell *cell;

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	foreach (cell, tippy_registered_objects(false))
		if (tippy_is_heap_matview(lfirst(cell)))
			emit_batches(((ObjectAddress *) lfirst(cell))->objectId, return_batch, fcinfo->resultinfo);
	return (Datum) 0;
}

void
tippy_matview_init(void)
{
	tippy_call_register("ddl.rows", serve_batch);
}
