/*
 * prefetch.c
 *	  Read a nested loop's outer rows ahead, and send the inner scan's queries for all.
 *
 * With each outer row, the node hands the inner scan the fetch that was opened for
 * it.  Batches start small, for a reader that stops early.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"

#include "common/compat.h"
#include "route/access/wrap.h"
#include "route/exec/prefetch.h"
#include "route/exec/scan.h"
#include "route/exec/statement.h"

#define PREFETCH_NAME "Tippy Prefetch"

/* Each answer brings at most TIPPY_FIRST_BATCH bytes. */
#define FIRST_BATCH 64
#define LARGEST_BATCH 256

typedef struct PrefetchState
{
	CustomScanState base;
	TippyFetch *inner; /* the statement's own for the inner scan; NULL until a row is wanted */
	TippyFetch *model;
	List *fetches; /* one for each row of the batch */
	List *spare;
	int next;
	int batch_size;
	bool exhausted;
	Tuplestorestate *rows;
	TupleTableSlot *slot;
} PrefetchState;

#define plan_of(prefetch) ((CustomScan *) (prefetch)->base.ss.ps.plan)
#define loop_params(prefetch) ((List *) lthird(plan_of(prefetch)->custom_private))

static void
start(PrefetchState *prefetch)
{
	EState *estate = prefetch->base.ss.ps.state;
	int access = intVal(linitial(plan_of(prefetch)->custom_private));

	prefetch->inner = list_nth(tippy_statement_of(estate)->fetches, access);
	prefetch->model = tippy_statement_claim_fetch(estate, access, lsecond(plan_of(prefetch)->custom_private));
	prefetch->batch_size = FIRST_BATCH;
	prefetch->rows = tuplestore_begin_heap(false, false, work_mem);
	prefetch->slot = ExecInitExtraTupleSlot(estate, ExecGetResultType(outerPlanState(prefetch)), &TTSOpsMinimalTuple);
}

static void
end_batch(PrefetchState *prefetch)
{
	ListCell *cell;

	foreach (cell, prefetch->fetches)
		tippy_fetch_close(lfirst(cell));
	prefetch->spare = list_concat(prefetch->spare, prefetch->fetches);
	list_free(prefetch->fetches);
	prefetch->fetches = NIL;
	prefetch->next = 0;
	prefetch->inner->ready = NULL;
	ExecClearTuple(prefetch->slot);
	tuplestore_clear(prefetch->rows);
}

/* The loop sets its parameters again before it scans. */
static void
add_row(PrefetchState *prefetch, TupleTableSlot *row)
{
	ExprContext *econtext = prefetch->base.ss.ps.ps_ExprContext;
	TippyFetch *fetch = prefetch->spare != NIL ? llast(prefetch->spare) : palloc(sizeof(TippyFetch));
	ListCell *cell;

	foreach (cell, loop_params(prefetch))
	{
		NestLoopParam *param = lfirst(cell);
		ParamExecData *value = &econtext->ecxt_param_exec_vals[param->paramno];

		value->value = slot_getattr(row, param->paramval->varattno, &value->isnull);
	}
	ResetExprContext(econtext);
	tippy_fetch_prepare(prefetch->model, econtext);
	tippy_fetch_move(prefetch->model, fetch);

	prefetch->spare = list_truncate(prefetch->spare, Max(list_length(prefetch->spare) - 1, 0));
	prefetch->fetches = lappend(prefetch->fetches, fetch);
	tuplestore_puttupleslot(prefetch->rows, row);
}

static void
read_batch(PrefetchState *prefetch)
{
	end_batch(prefetch);
	while (!prefetch->exhausted && list_length(prefetch->fetches) < prefetch->batch_size)
	{
		TupleTableSlot *row = ExecProcNode(outerPlanState(prefetch));

		prefetch->exhausted = TupIsNull(row);
		if (!prefetch->exhausted)
			add_row(prefetch, row);
	}
	tippy_statement_send(tippy_statement_of(prefetch->base.ss.ps.state), prefetch->fetches);
	prefetch->batch_size = Min(prefetch->batch_size * 4, LARGEST_BATCH);
}

static TupleTableSlot *
exec_prefetch(CustomScanState *node)
{
	PrefetchState *prefetch = (PrefetchState *) node;

	if (node->ss.ps.state->es_epq_active != NULL)
		return ExecProcNode(outerPlanState(node));
	if (prefetch->inner == NULL)
		start(prefetch);

	if (prefetch->next > 0)
		tippy_fetch_close(list_nth(prefetch->fetches, prefetch->next - 1));
	if (prefetch->next == list_length(prefetch->fetches))
		read_batch(prefetch);
	if (!tuplestore_gettupleslot(prefetch->rows, true, false, prefetch->slot))
		return NULL;
	prefetch->inner->ready = list_nth(prefetch->fetches, prefetch->next++);
	return prefetch->slot;
}

static void
rescan_prefetch(CustomScanState *node)
{
	PrefetchState *prefetch = (PrefetchState *) node;

	if (prefetch->inner)
		end_batch(prefetch);
	prefetch->exhausted = false;
	if (outerPlanState(node)->chgParam == NULL)
		ExecReScan(outerPlanState(node));
}

static void
end_prefetch(CustomScanState *node)
{
	PrefetchState *prefetch = (PrefetchState *) node;

	if (prefetch->inner)
	{
		end_batch(prefetch);
		tuplestore_end(prefetch->rows);
	}
	ExecEndNode(outerPlanState(node));
}

static const CustomExecMethods exec_methods = {
	.CustomName = PREFETCH_NAME,
	.BeginCustomScan = tippy_begin_wrapper,
	.ExecCustomScan = exec_prefetch,
	.EndCustomScan = end_prefetch,
	.ReScanCustomScan = rescan_prefetch,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(PrefetchState), &exec_methods);
}

static const CustomScanMethods plan_methods = {PREFETCH_NAME, create_state};

static void
add_to_loop(NestLoop *loop)
{
	Plan *inner = IsA(innerPlan(loop), Memoize) ? outerPlan(innerPlan(loop)) : innerPlan(loop);
	CustomScan *scan = (CustomScan *) inner;
	CustomScan *node;

	if (!tippy_is_scan_plan(inner) || scan->custom_exprs == NIL || loop->nestParams == NIL ||
		tippy_scan_access(scan) == TIPPY_SCAN_CURRENT_OF)
		return;
	node = tippy_wrap_plan(outerPlan(loop), &plan_methods);
	node->custom_private = list_make3(makeInteger(tippy_scan_access(scan)), scan->custom_exprs, loop->nestParams);
	outerPlan(loop) = &node->scan.plan;
}

static List *
further_children(Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Append:
			return ((Append *) plan)->appendplans;
		case T_MergeAppend:
			return ((MergeAppend *) plan)->mergeplans;
		case T_SubqueryScan:
			return list_make1(((SubqueryScan *) plan)->subplan);
		default:
			return NIL;
	}
}

static void
add_to_loops(List *plans)
{
	ListCell *cell;

	check_stack_depth();
	foreach (cell, plans)
	{
		Plan *plan = lfirst(cell);

		if (plan == NULL)
			continue;
		add_to_loops(list_concat(list_make2(outerPlan(plan), innerPlan(plan)), further_children(plan)));
		if (IsA(plan, NestLoop))
			add_to_loop((NestLoop *) plan);
	}
}

void
tippy_prefetch_add(PlannedStmt *plan)
{
	add_to_loops(lappend(list_copy(plan->subplans), plan->planTree));
}

void
tippy_prefetch_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
