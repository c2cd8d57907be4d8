/*
 * unique.c
 *	  Check a new unique index across nodes.
 *
 * Each node's build has checked its own rows.  Here all nodes' keys go through
 * the sort of a btree build once more, which raises the build's own error if
 * two are equal.  Unlike a query, that compares exactly as the index does, and
 * depends on no privilege, policy or isolation level.  The home column is no
 * excuse, since a value that names no shard may be anywhere.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplesort.h"

#include "common/wire.h"
#include "ddl/internal.h"
#include "route/xact/call.h"

#define PART_SIZE (64 * 1024)

typedef struct Keys
{
	Relation table;
	Relation index;
	IndexInfo *info;
	TippyWireType types[INDEX_MAX_KEYS];
	TippyRoleScope scope;

	/* Keys go into the sort on the statement's node, and into parts on its peers. */
	Tuplesortstate *sort;
	uint64 count;
	StringInfo part;
} Keys;

/* Like the build, all that follows runs the index's expressions as their owner. */
static void
begin_keys(Keys *keys, Oid index)
{
	int expression = 0;

	keys->index = index_open(index, AccessShareLock);
	keys->table = table_open(keys->index->rd_index->indrelid, AccessShareLock);
	tippy_become_owner(&keys->scope, keys->table->rd_rel->relowner);

	keys->info = BuildIndexInfo(keys->index);
	for (int i = 0; i < keys->info->ii_NumIndexKeyAttrs; i++)
	{
		AttrNumber column = keys->info->ii_IndexAttrNumbers[i];
		Oid type = column != InvalidAttrNumber ? TupleDescAttr(RelationGetDescr(keys->table), column - 1)->atttypid :
												 exprType(list_nth(keys->info->ii_Expressions, expression++));

		tippy_wire_type(&keys->types[i], getBaseType(type), -1);
	}
}

static void
end_keys(Keys *keys)
{
	tippy_scope_end(&keys->scope);
	table_close(keys->table, NoLock);
	index_close(keys->index, NoLock);
}

/* The sort breaks ties by TID, so each key gets one of its own. */
static void
sort_key(Keys *keys, Datum *values, bool *isnull)
{
	ItemPointerData tid;

	for (int i = keys->info->ii_NumIndexKeyAttrs; i < keys->info->ii_NumIndexAttrs; i++)
		isnull[i] = true;
	ItemPointerSet(&tid, (BlockNumber) (keys->count / MaxOffsetNumber),
				   (OffsetNumber) (keys->count % MaxOffsetNumber + 1));
	keys->count++;
	tuplesort_putindextuplevalues(keys->sort, keys->index, &tid, values, isnull);
}

/* part := value...  for whole keys */
static void
send_key(Keys *keys, const Datum *values, const bool *isnull)
{
	for (int i = 0; i < keys->info->ii_NumIndexKeyAttrs; i++)
		tippy_wire_put_value(keys->part, &keys->types[i], values[i], isnull[i]);
	if (keys->part->len >= PART_SIZE)
	{
		tippy_call_send_part(keys->part);
		resetStringInfo(keys->part);
	}
}

/* Writers are fenced, or check their own keys, so the latest snapshot has all rows that matter. */
static void
scan_keys(Keys *keys)
{
	EState *state = CreateExecutorState();
	ExprContext *context = GetPerTupleExprContext(state);
	ExprState *predicate = ExecPrepareQual(keys->info->ii_Predicate, state);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *row = table_slot_create(keys->table, NULL);
	TableScanDesc scan = table_beginscan(keys->table, snapshot, 0, NULL);

	context->ecxt_scantuple = row;
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
		Datum values[INDEX_MAX_KEYS];
		bool isnull[INDEX_MAX_KEYS];

		CHECK_FOR_INTERRUPTS();
		if (ExecQual(predicate, context))
		{
			FormIndexDatum(keys->info, row, state, values, isnull);
			if (keys->sort != NULL)
				sort_key(keys, values, isnull);
			else
				send_key(keys, values, isnull);
		}
		MemoryContextSwitchTo(caller);
		ResetExprContext(context);
	}

	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
	FreeExecutorState(state);
}

/* request := relation;  the reply is the last part */
static void
serve_keys(StringInfo request, StringInfo reply)
{
	Keys keys = {.part = reply};

	begin_keys(&keys, tippy_wire_get_relation(request, AccessShareLock));
	scan_keys(&keys);
	end_keys(&keys);
}

static void
receive_keys(Keys *keys, TippyExchange *exchange)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy keys", ALLOCSET_DEFAULT_SIZES);
	StringInfoData part;

	while (tippy_exchange_next(exchange, &part))
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		while (part.cursor < part.len)
		{
			Datum values[INDEX_MAX_KEYS];
			bool isnull[INDEX_MAX_KEYS];

			for (int i = 0; i < keys->info->ii_NumIndexKeyAttrs; i++)
				values[i] = tippy_wire_get_value(&part, &keys->types[i], &isnull[i]);
			sort_key(keys, values, isnull);
		}
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
		CHECK_FOR_INTERRUPTS();
	}
	MemoryContextDelete(scratch);
	tippy_exchange_free(exchange);
}

static void
explain_sort(void *argument)
{
	errcontext("comparing the keys of different nodes");
}

void
tippy_check_new_index(Oid index, TippyNodeSet peers)
{
	ErrorContextCallback context = {.previous = error_context_stack, .callback = explain_sort};
	TippyExchange *exchanges[TIPPY_MAX_NODES];
	StringInfoData request;
	Keys keys = {0};

	initStringInfo(&request);
	tippy_wire_put_relation(&request, index);
	foreach_node_id (node, peers)
		exchanges[node] = tippy_call_start(node, "ddl.keys", &request, NULL, 0);

	begin_keys(&keys, index);
	error_context_stack = &context;
	keys.sort = tuplesort_begin_index_btree(keys.table, keys.index, true, keys.info->ii_NullsNotDistinct,
											maintenance_work_mem, NULL, TUPLESORT_NONE);
	scan_keys(&keys);
	foreach_node_id (node, peers)
		receive_keys(&keys, exchanges[node]);

	/* A sort that has spilled makes its last comparisons as it is read. */
	tuplesort_performsort(keys.sort);
	while (tuplesort_getindextuple(keys.sort, true) != NULL)
		CHECK_FOR_INTERRUPTS();
	tuplesort_end(keys.sort);
	error_context_stack = context.previous;
	end_keys(&keys);
}

void
tippy_unique_index_init(void)
{
	tippy_call_register("ddl.keys", serve_keys);
}
