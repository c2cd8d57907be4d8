/*
 * result.c
 *	  Change the rows of a view.
 *
 * A view has no hidden columns.  A row to be removed is found by an index on a hash
 * of its bytes, and any of several equal ones will do.  A row that is both removed
 * and added is left alone.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "common/compat.h"
#include "view/apply.h"
#include "view/catalog.h"

struct TippyResult
{
	Relation view;
	TupleDesc columns;
	Relation row_index;
	EState *executor;
	ResultRelInfo *target;
	TupleTableSlot *row;
	MemoryContext context;
	TippyDelta *delta; /* NULL until a row needs sorting */
	bool adds_at_once;
};

/* A row, and the sum of its signs. */
typedef struct Net
{
	Datum *values;
	bool *isnull;
	int64 count;
} Net;

PG_FUNCTION_INFO_V1(tippy_view_row_hash);

static uint32
hash_image(TupleDesc columns, const Datum *values, const bool *isnull)
{
	uint32 hash = 0;

	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);
		Datum value = values[i];

		/* A function may leave an int4's sign unextended, which some releases' datum_image_hash() does not mend. */
		if (column->attbyval && column->attlen == sizeof(int32))
			value = Int32GetDatum(DatumGetInt32(value));
		hash = hash_combine(hash, isnull[i] ? 0 : datum_image_hash(value, column->attbyval, column->attlen));
	}
	return hash;
}

Datum
tippy_view_row_hash(PG_FUNCTION_ARGS)
{
	HeapTupleHeader header = PG_GETARG_HEAPTUPLEHEADER(0);
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(header), .t_data = header};
	TupleDesc columns = lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(header), HeapTupleHeaderGetTypMod(header));
	Datum *values = palloc(columns->natts * sizeof(Datum));
	bool *isnull = palloc(columns->natts * sizeof(bool));
	uint32 hash;

	heap_deform_tuple(&tuple, columns, values, isnull);
	hash = hash_image(columns, values, isnull);
	ReleaseTupleDesc(columns);
	PG_RETURN_INT32((int32) hash);
}

TippyResult *
tippy_result_begin(Relation view)
{
	TippyResult *result = palloc0(sizeof(TippyResult));

	result->view = view;
	result->columns = RelationGetDescr(view);
	result->context = CurrentMemoryContext;
	result->row = MakeSingleTupleTableSlot(result->columns, &TTSOpsVirtual);
	result->executor = CreateExecutorState();
	result->target = makeNode(ResultRelInfo);
	InitResultRelInfo(result->target, view, 0, NULL, 0);
	ExecOpenIndices(result->target, false);

	for (int i = 0; i < result->target->ri_NumIndices && result->row_index == NULL; i++)
		if (tippy_is_row_index(RelationGetRelid(result->target->ri_IndexRelationDescs[i])))
			result->row_index = result->target->ri_IndexRelationDescs[i];
	if (result->row_index == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("view \"%s\" lacks an index on tippy.view_row_hash() of its whole row",
							   RelationGetRelationName(view))));
	return result;
}

static void
insert_row(TippyResult *result, const Datum *values, const bool *isnull)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(result->executor));
	TupleTableSlot *row = ExecClearTuple(result->row);

	memcpy(row->tts_values, values, result->columns->natts * sizeof(Datum));
	memcpy(row->tts_isnull, isnull, result->columns->natts * sizeof(bool));
	table_tuple_insert(result->view, ExecStoreVirtualTuple(row), GetCurrentCommandId(true), TABLE_INSERT_NO_LOGICAL,
					   NULL);
	(void) tippy_insert_index_tuples(result->target, row, result->executor, TU_All);
	MemoryContextSwitchTo(caller);
	ResetPerTupleExprContext(result->executor);
}

void
tippy_result_add(TippyResult *result, const Datum *values, const bool *isnull, int sign)
{
	if (result->adds_at_once)
	{
		insert_row(result, values, isnull);
		return;
	}
	if (result->delta == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(result->context);

		result->delta = tippy_delta_begin(result->columns);
		MemoryContextSwitchTo(caller);
	}
	tippy_delta_add(result->delta, values, isnull, hash_image(result->columns, values, isnull), sign);
}

void
tippy_result_remove_all(TippyResult *result)
{
	TableScanDesc scan = table_beginscan(result->view, GetActiveSnapshot(), 0, NULL);
	TupleTableSlot *row = table_slot_create(result->view, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(result->executor));

		CHECK_FOR_INTERRUPTS();
		slot_getallattrs(row);
		tippy_result_add(result, row->tts_values, row->tts_isnull, -1);
		MemoryContextSwitchTo(caller);
		ResetPerTupleExprContext(result->executor);
	}
	ExecDropSingleTupleTableSlot(row);
	table_endscan(scan);
}

void
tippy_result_end_removals(TippyResult *result)
{
	result->adds_at_once = result->delta == NULL;
}

static Net *
find_net(const TippyResult *result, List *nets, TupleTableSlot *row)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(result->executor));
	Net *found = NULL;
	ListCell *cell;

	foreach (cell, nets)
		if (found == NULL &&
			tippy_same_image(result->columns, ((Net *) lfirst(cell))->values, ((Net *) lfirst(cell))->isnull, row))
			found = lfirst(cell);
	MemoryContextSwitchTo(caller);
	ResetPerTupleExprContext(result->executor);
	return found;
}

static Net *
make_net(TupleDesc columns, TupleTableSlot *row)
{
	Net *net = palloc(sizeof(Net));

	*net = (Net){palloc(columns->natts * sizeof(Datum)), palloc(columns->natts * sizeof(bool))};
	heap_deform_tuple(heap_form_tuple(columns, row->tts_values, row->tts_isnull), columns, net->values, net->isnull);
	return net;
}

/* Delete as many rows with this hash as the nets owe. */
static void
delete_rows(TippyResult *result, uint32 hash, List *nets, int64 owed)
{
	IndexScanDesc scan = tippy_index_beginscan(result->view, result->row_index, GetActiveSnapshot(), 1);
	TupleTableSlot *row = table_slot_create(result->view, NULL);
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_INT4EQ, Int32GetDatum((int32) hash));
	index_rescan(scan, &key, 1, NULL, 0);
	while (owed > 0)
	{
		Net *net;

		CHECK_FOR_INTERRUPTS();
		if (!index_getnext_slot(scan, ForwardScanDirection, row))
			tippy_view_diverged(RelationGetRelid(result->view));
		slot_getallattrs(row);
		if ((net = find_net(result, nets, row)) != NULL && net->count < 0)
		{
			simple_table_tuple_delete(result->view, &row->tts_tid, GetActiveSnapshot());
			net->count++;
			owed--;
		}
	}
	ExecDropSingleTupleTableSlot(row);
	index_endscan(scan);
}

/* Insertions wait for all deletions, since the view may have a unique index. */
static void
settle_nets(TippyResult *result, uint32 hash, List *nets, Tuplestorestate *insertions)
{
	int64 owed = 0;
	ListCell *cell;

	foreach (cell, nets)
	{
		Net *net = lfirst(cell);

		owed += Max(-net->count, 0);
		for (int64 i = 0; i < net->count; i++)
			tuplestore_putvalues(insertions, result->columns, net->values, net->isnull);
	}
	if (owed > 0)
		delete_rows(result, hash, nets, owed);
}

static void
write_delta(TippyResult *result)
{
	Tuplestorestate *insertions = tuplestore_begin_heap(false, false, work_mem);
	TupleTableSlot *inserted = MakeSingleTupleTableSlot(result->columns, &TTSOpsMinimalTuple);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy view nets", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	uint32 hash;
	int sign;
	TupleTableSlot *row = tippy_delta_next(result->delta, &hash, &sign);

	while (row != NULL)
	{
		uint32 current = hash;
		List *nets = NIL;

		for (; row != NULL && hash == current; row = tippy_delta_next(result->delta, &hash, &sign))
		{
			Net *net = find_net(result, nets, row);

			if (net == NULL)
				nets = lappend(nets, net = make_net(result->columns, row));
			net->count += sign;
		}
		settle_nets(result, current, nets, insertions);
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);

	while (tuplestore_gettupleslot(insertions, true, false, inserted))
	{
		CHECK_FOR_INTERRUPTS();
		slot_getallattrs(inserted);
		insert_row(result, inserted->tts_values, inserted->tts_isnull);
	}
	ExecDropSingleTupleTableSlot(inserted);
	tuplestore_end(insertions);
}

void
tippy_result_end(TippyResult *result)
{
	if (result->delta != NULL)
		write_delta(result);
	ExecDropSingleTupleTableSlot(result->row);
	ExecCloseIndices(result->target);
	FreeExecutorState(result->executor);
}

void
tippy_view_diverged(Oid view)
{
	ereport(ERROR, (errcode(ERRCODE_DATA_EXCEPTION),
					errmsg("the query of view \"%s\" no longer gives what it gave for the same row: a function has "
						   "changed or is not immutable; REFRESH MATERIALIZED VIEW builds the view anew",
						   get_rel_name(view))));
}
