/*
 * scan.c
 *	  Return the local child's rows, then those of each far node in turn.
 *
 * All nodes are asked before any is read, most often before the plan even starts
 * (see statement.c), so a scan of small results takes one round trip.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "route/access/wrap.h"
#include "route/exec/scan.h"
#include "route/exec/statement.h"
#include "route/rows/far.h"
#include "route/rows/image.h"

typedef struct ScanNodeState
{
	CustomScanState base;
	int access;
	List *columns;
	TippyFetch *own;   /* NULL until the first row is wanted */
	TippyFetch *fetch; /* that, or one that prefetch.c has opened */
	bool started;
	bool reading_local;
	bool reading_far;
	Datum *values;
	bool *nulls;

	/* If the plan reads xmin or its kin, the row is put here with a header. */
	TupleTableSlot *with_header;

	/* The far row that WHERE CURRENT OF names, until it has been returned. */
	TupleTableSlot *current;

	/* Far rows, kept if the plan above will ask for them again. */
	bool rewinds;
	Tuplestorestate *kept;
	TupleTableSlot *kept_slot;
} ScanNodeState;

static PlanState *
child_of(ScanNodeState *scan)
{
	return linitial(scan->base.custom_ps);
}

static void
begin_scan(CustomScanState *node, EState *estate, int eflags)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;
	ListCell *cell;

	node->custom_ps = list_make1(ExecInitNode(linitial(plan->custom_plans), estate, eflags));
	scan->access = tippy_scan_access(plan);
	scan->columns = lsecond(plan->custom_private);
	scan->values = palloc(list_length(scan->columns) * sizeof(Datum));
	scan->nulls = palloc(list_length(scan->columns) * sizeof(bool));
	scan->rewinds = (eflags & EXEC_FLAG_REWIND) != 0;

	foreach (cell, scan->columns)
		if (lfirst_int(cell) < SelfItemPointerAttributeNumber && scan->with_header == NULL)
			scan->with_header =
				ExecInitExtraTupleSlot(estate, node->ss.ss_ScanTupleSlot->tts_tupleDescriptor, &TTSOpsHeapTuple);
}

/* Has a recheck chosen this table's row?  The local child then returns it, near or far. */
static bool
is_rechecked(ScanNodeState *scan)
{
	EPQState *recheck = scan->base.ss.ps.state->es_epq_active;
	Index table = ((Scan *) scan->base.ss.ps.plan)->scanrelid;

	return recheck != NULL && table != 0 &&
		   (recheck->relsubs_done[table - 1] || recheck->relsubs_slot[table - 1] != NULL ||
			recheck->relsubs_rowmark[table - 1] != NULL);
}

static void
start_at_cursor(ScanNodeState *scan)
{
	PlanState *node = &scan->base.ss.ps;
	Relation rel = scan->base.ss.ss_currentRelation;
	CurrentOfExpr *cursor = linitial(((CustomScan *) node->plan)->custom_exprs);
	ItemPointerData tid;

	if (!execCurrentOf(cursor, node->ps_ExprContext, RelationGetRelid(rel), &tid) || !tippy_is_far_tid(&tid))
		return;
	if (scan->current == NULL)
		scan->current = table_slot_create(rel, &node->state->es_tupleTable);
	scan->reading_local = false;
	scan->reading_far = tippy_far_fetch_latest(rel, &tid, node->state->es_snapshot->curcid, scan->current);
}

static void
start_fetch(ScanNodeState *scan)
{
	PlanState *node = &scan->base.ss.ps;
	TippyStatement *statement = tippy_statement_of(node->state);
	TippyFetch *ready = ((TippyFetch *) list_nth(statement->fetches, scan->access))->ready;

	if (scan->own == NULL)
		scan->own = tippy_statement_claim_fetch(node->state, scan->access, ((CustomScan *) node->plan)->custom_exprs);
	scan->fetch = ready && ready->open && !ready->read && node->state->es_epq_active == NULL ? ready : scan->own;
	if (scan->rewinds && scan->kept == NULL && !scan->fetch->access->late)
	{
		scan->kept = tuplestore_begin_heap(false, false, work_mem);
		tuplestore_set_eflags(scan->kept, EXEC_FLAG_REWIND);
		scan->kept_slot = ExecInitExtraTupleSlot(node->state, ExecGetResultType(child_of(scan)), &TTSOpsMinimalTuple);
	}
	if (!scan->fetch->open)
	{
		List *one = list_make1(scan->fetch);

		tippy_fetch_prepare(scan->fetch, node->ps_ExprContext);
		tippy_statement_send(statement, one);
		list_free(one);
	}
	scan->fetch->read = true;
	scan->reading_local = scan->fetch->reaches_self;
	scan->reading_far = true;
}

static void
start(ScanNodeState *scan)
{
	scan->started = scan->reading_local = true;
	scan->reading_far = false;
	if (is_rechecked(scan))
		return;
	if (scan->access == TIPPY_SCAN_CURRENT_OF)
		start_at_cursor(scan);
	else
		start_fetch(scan);
}

static TupleTableSlot *
store_row(ScanNodeState *scan, const Datum *values, const bool *nulls)
{
	TupleTableSlot *row = ExecClearTuple(scan->base.ss.ss_ScanTupleSlot);
	Relation rel = scan->base.ss.ss_currentRelation;
	TippyRowHeader header = {0};
	HeapTuple tuple;
	ListCell *cell;

	memset(row->tts_isnull, true, row->tts_tupleDescriptor->natts);
	foreach (cell, scan->columns)
	{
		Datum value = values[foreach_current_index(cell)];
		int column = lfirst_int(cell);

		if (column > 0)
		{
			row->tts_values[column - 1] = value;
			row->tts_isnull[column - 1] = nulls[foreach_current_index(cell)];
		}
		else if (column == SelfItemPointerAttributeNumber)
			header.tid = *(ItemPointer) DatumGetPointer(value);
		else if (column == MinTransactionIdAttributeNumber)
			header.xmin = DatumGetTransactionId(value);
		else if (column == MaxTransactionIdAttributeNumber)
			header.xmax = DatumGetTransactionId(value);
		else
			header.command = DatumGetCommandId(value);
	}
	ExecStoreVirtualTuple(row);
	row->tts_tid = header.tid;
	row->tts_tableOid = rel ? RelationGetRelid(rel) : InvalidOid;
	if (scan->with_header == NULL)
		return row;

	/* The expressions were compiled for a virtual slot, and so deform nothing. */
	tuple = ExecCopySlotHeapTuple(row);
	tippy_image_set_header(tuple, &header);
	slot_getallattrs(ExecStoreHeapTuple(tuple, scan->with_header, false));
	scan->with_header->tts_tableOid = row->tts_tableOid;
	return scan->with_header;
}

static bool
next_at_cursor(ScanNodeState *scan)
{
	ListCell *cell;

	foreach (cell, scan->columns)
	{
		int i = foreach_current_index(cell);

		scan->values[i] = lfirst_int(cell) > 0 ? slot_getattr(scan->current, lfirst_int(cell), &scan->nulls[i]) :
												 slot_getsysattr(scan->current, lfirst_int(cell), &scan->nulls[i]);
	}
	scan->reading_far = false;
	return true;
}

static bool
next_fetched(ScanNodeState *scan)
{
	ListCell *cell;

	if (!tippy_fetch_next(scan->fetch, scan->values, scan->nulls))
		return false;
	foreach (cell, scan->columns)
		if (lfirst_int(cell) == SelfItemPointerAttributeNumber)
		{
			ItemPointer tid = (ItemPointer) DatumGetPointer(scan->values[foreach_current_index(cell)]);

			*tid = tippy_far_tid(tippy_fetch_node(scan->fetch), tid);
		}
	if (scan->kept)
		tuplestore_putvalues(scan->kept, scan->kept_slot->tts_tupleDescriptor, scan->values, scan->nulls);
	return true;
}

static TupleTableSlot *
next_row(ScanNodeState *scan)
{
	TupleTableSlot *source = scan->reading_local ? ExecProcNode(child_of(scan)) : NULL;
	TupleTableSlot *row = NULL;
	MemoryContext caller;

	scan->reading_local = !TupIsNull(source);
	if (!scan->reading_local && scan->reading_far && scan->kept && !tuplestore_ateof(scan->kept) &&
		tuplestore_gettupleslot(scan->kept, true, false, scan->kept_slot))
		source = scan->kept_slot;

	caller = MemoryContextSwitchTo(scan->base.ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	if (!TupIsNull(source))
	{
		slot_getsomeattrs(source, list_length(scan->columns));
		row = store_row(scan, source->tts_values, source->tts_isnull);
	}
	else if (scan->reading_far && (scan->fetch ? next_fetched(scan) : next_at_cursor(scan)))
		row = store_row(scan, scan->values, scan->nulls);
	MemoryContextSwitchTo(caller);
	return row;
}

/* Not ExecScan(), which would take this for a pushed-down join in a recheck. */
static TupleTableSlot *
exec_scan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	ExprContext *econtext = node->ss.ps.ps_ExprContext;

	if (!scan->started)
		start(scan);

	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		ResetExprContext(econtext);
		econtext->ecxt_scantuple = next_row(scan);
		if (econtext->ecxt_scantuple == NULL)
			return NULL;
		if (ExecQual(node->ss.ps.qual, econtext))
			return node->ss.ps.ps_ProjInfo ? ExecProject(node->ss.ps.ps_ProjInfo) : node->ss.ss_ScanTupleSlot;
		InstrCountFiltered1(node, 1);
	}
}

static void
rescan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	PlanState *child = child_of(scan);

	if (node->ss.ps.chgParam != NULL)
		UpdateChangedParamSet(child, node->ss.ps.chgParam);
	if (child->chgParam == NULL)
		ExecReScan(child);

	if (scan->kept)
		tuplestore_rescan(scan->kept);
	else if (scan->started && scan->own)
		tippy_fetch_close(scan->own);

	/* A second pass makes more likely. */
	scan->rewinds |= scan->started;
	scan->started = false;
}

static void
end_scan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;

	if (scan->own)
		tippy_fetch_close(scan->own);
	if (scan->kept)
	{
		ExecClearTuple(scan->kept_slot);
		tuplestore_end(scan->kept);
	}
	ExecEndNode(child_of(scan));
}

static void
explain_scan(CustomScanState *node, List *ancestors, ExplainState *es)
{
	int access = ((ScanNodeState *) node)->access;

	if (access == TIPPY_SCAN_CURRENT_OF)
		ExplainPropertyText("Nodes", "that of the cursor's row", es);
	else
		tippy_fetch_explain(list_nth(tippy_statement_of(node->ss.ps.state)->fetches, access), es);
}

static const CustomExecMethods exec_methods = {
	.CustomName = TIPPY_SCAN_NAME,
	.BeginCustomScan = begin_scan,
	.ExecCustomScan = exec_scan,
	.EndCustomScan = end_scan,
	.ReScanCustomScan = rescan,
	.ExplainCustomScan = explain_scan,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(ScanNodeState), &exec_methods);
}

static const CustomScanMethods plan_methods = {TIPPY_SCAN_NAME, create_state};

CustomScan *
tippy_scan_plan(List *tlist, List *children, int access, List *columns)
{
	CustomScan *plan = makeNode(CustomScan);

	plan->scan.plan.targetlist = tlist;
	plan->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	plan->custom_plans = children;
	plan->custom_private = list_make2(makeInteger(access), columns);
	plan->methods = &plan_methods;
	return plan;
}

bool
tippy_is_scan_plan(const Plan *plan)
{
	return IsA(plan, CustomScan) && ((const CustomScan *) plan)->methods == &plan_methods;
}

int
tippy_scan_access(const CustomScan *plan)
{
	return intVal(linitial(plan->custom_private));
}

void
tippy_scan_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
