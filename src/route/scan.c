/*
 * scan.c
 *	  Return the local child's rows, then those of each far node in turn.
 *
 * All nodes are asked before any is read, most often before the plan even starts
 * (see statement.c), so a scan of small results takes one round trip.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "route/scan.h"
#include "route/statement.h"

typedef struct ScanNodeState
{
	CustomScanState base;
	int access;
	List *columns;
	TippyFetch *fetch; /* NULL until the first row is wanted */
	bool started;
	bool reading_local;
	Datum *values;
	bool *nulls;

	/* Far rows, kept if the plan above will ask for them again. */
	bool rewinds;
	Tuplestorestate *kept;
	TupleTableSlot *kept_slot;
} ScanNodeState;

static void
begin_scan(CustomScanState *node, EState *estate, int eflags)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;

	node->custom_ps = list_make1(ExecInitNode(linitial(plan->custom_plans), estate, eflags));
	scan->access = intVal(linitial(plan->custom_private));
	scan->columns = lsecond(plan->custom_private);
	scan->values = palloc(list_length(scan->columns) * sizeof(Datum));
	scan->nulls = palloc(list_length(scan->columns) * sizeof(bool));
	scan->rewinds = (eflags & EXEC_FLAG_REWIND) != 0;
}

static void
start(ScanNodeState *scan)
{
	PlanState *node = &scan->base.ss.ps;

	if (scan->fetch == NULL)
	{
		scan->fetch = tippy_statement_claim_fetch(node->state, scan->access);
		if (scan->rewinds && !scan->fetch->access->late)
		{
			scan->kept = tuplestore_begin_heap(false, false, work_mem);
			tuplestore_set_eflags(scan->kept, EXEC_FLAG_REWIND);
			scan->kept_slot = ExecInitExtraTupleSlot(node->state, scan->base.ss.ss_ScanTupleSlot->tts_tupleDescriptor,
													 &TTSOpsMinimalTuple);
		}
	}
	if (!scan->fetch->open)
		tippy_fetch_open(scan->fetch, node->ps_ExprContext);
	scan->reading_local = scan->fetch->reaches_self;
	scan->started = true;
}

static void
store_row(ScanNodeState *scan, const Datum *values, const bool *nulls)
{
	TupleTableSlot *row = scan->base.ss.ss_ScanTupleSlot;
	ListCell *cell;

	ExecClearTuple(row);
	memset(row->tts_isnull, true, row->tts_tupleDescriptor->natts);
	foreach (cell, scan->columns)
	{
		row->tts_values[lfirst_int(cell) - 1] = values[foreach_current_index(cell)];
		row->tts_isnull[lfirst_int(cell) - 1] = nulls[foreach_current_index(cell)];
	}
	ExecStoreVirtualTuple(row);
}

/* Put the next row in the scan slot. */
static bool
next_row(ScanNodeState *scan)
{
	TupleTableSlot *row = scan->base.ss.ss_ScanTupleSlot;
	MemoryContext caller;
	bool found;

	if (scan->reading_local)
	{
		TupleTableSlot *local = ExecProcNode(linitial(scan->base.custom_ps));

		if (!TupIsNull(local))
		{
			slot_getsomeattrs(local, list_length(scan->columns));
			store_row(scan, local->tts_values, local->tts_isnull);
			return true;
		}
		scan->reading_local = false;
	}

	if (scan->kept && !tuplestore_ateof(scan->kept) &&
		tuplestore_gettupleslot(scan->kept, true, false, scan->kept_slot))
	{
		ExecCopySlot(row, scan->kept_slot);
		return true;
	}

	caller = MemoryContextSwitchTo(scan->base.ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	found = tippy_fetch_next(scan->fetch, scan->values, scan->nulls);
	MemoryContextSwitchTo(caller);
	if (found)
		store_row(scan, scan->values, scan->nulls);
	if (found && scan->kept)
		tuplestore_puttupleslot(scan->kept, row);
	return found;
}

/* Not ExecScan(), which would take this for a pushed-down join in a recheck. */
static TupleTableSlot *
exec_scan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	ExprContext *econtext = node->ss.ps.ps_ExprContext;
	TupleTableSlot *row = node->ss.ss_ScanTupleSlot;

	if (!scan->started)
		start(scan);

	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		ResetExprContext(econtext);
		if (!next_row(scan))
			return NULL;

		row->tts_tableOid = scan->fetch->access->table;
		econtext->ecxt_scantuple = row;
		if (ExecQual(node->ss.ps.qual, econtext))
			return node->ss.ps.ps_ProjInfo ? ExecProject(node->ss.ps.ps_ProjInfo) : row;
		InstrCountFiltered1(node, 1);
	}
}

static void
rescan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;
	PlanState *child = linitial(node->custom_ps);

	if (node->ss.ps.chgParam != NULL)
		UpdateChangedParamSet(child, node->ss.ps.chgParam);
	if (child->chgParam == NULL)
		ExecReScan(child);

	if (scan->kept)
		tuplestore_rescan(scan->kept);
	else if (scan->started)
		tippy_fetch_close(scan->fetch);
	scan->started = false;
}

static void
end_scan(CustomScanState *node)
{
	ScanNodeState *scan = (ScanNodeState *) node;

	if (scan->fetch)
		tippy_fetch_close(scan->fetch);
	if (scan->kept)
	{
		ExecClearTuple(scan->kept_slot);
		tuplestore_end(scan->kept);
	}
	ExecEndNode(linitial(node->custom_ps));
}

static void
explain_scan(CustomScanState *node, List *ancestors, ExplainState *es)
{
	TippyStatement *statement = tippy_statement_of(node->ss.ps.state);

	tippy_fetch_explain(list_nth(statement->fetches, ((ScanNodeState *) node)->access), es);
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
	CustomScanState *node = (CustomScanState *) newNode(sizeof(ScanNodeState), T_CustomScanState);

	node->methods = &exec_methods;
	return (Node *) node;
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

void
tippy_scan_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
