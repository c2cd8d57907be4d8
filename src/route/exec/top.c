/*
 * top.c
 *	  Carry out what statement.c has decided.
 *
 * The node's outer plan is the statement's local plan.  It runs alone, or beside
 * the same statement on other nodes, or not at all.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"

#include "common/compat.h"
#include "route/exec/results.h"
#include "route/exec/top.h"
#include "route/xact/participant.h"

#define TOP_NAME "Tippy Statement"

typedef struct TopState
{
	CustomScanState base;
	TippyStatement *statement; /* NULL until the first row is wanted */
	bool reading_local;
	Datum *values;
	bool *nulls;
} TopState;

CustomScan *
tippy_wrap_plan(Plan *outer, const CustomScanMethods *methods)
{
	CustomScan *node = makeNode(CustomScan);
	Plan *plan = &node->scan.plan;
	ListCell *cell;

	foreach (cell, outer->targetlist)
	{
		TargetEntry *entry = flatCopyTargetEntry(lfirst(cell));

		/* ModifyTable insists on seeing the NULL that stands for a dropped column. */
		if (!IsA(entry->expr, Const))
			entry->expr = (Expr *) makeVarFromTargetEntry(OUTER_VAR, entry);
		plan->targetlist = lappend(plan->targetlist, entry);
	}
	plan->lefttree = outer;
	plan->startup_cost = outer->startup_cost;
	plan->total_cost = outer->total_cost;
	plan->plan_rows = outer->plan_rows;
	plan->plan_width = outer->plan_width;
	plan->extParam = bms_copy(outer->extParam);
	plan->allParam = bms_copy(outer->allParam);
	node->methods = methods;
	return node;
}

void
tippy_begin_wrapper(CustomScanState *node, EState *estate, int eflags)
{
	outerPlanState(node) = ExecInitNode(outerPlan(node->ss.ps.plan), estate, eflags);
	node->ss.ps.resultopsset = true;
	node->ss.ps.resultopsfixed = false;
}

/* WHERE CURRENT OF looks for a cursor's scan, but not below this node; so this one poses as it. */
static void
begin_top(CustomScanState *node, EState *estate, int eflags)
{
	PlanState *below;

	tippy_begin_wrapper(node, estate, eflags);
	below = outerPlanState(node);
	while (below != NULL && (IsA(below, LimitState) || IsA(below, ResultState)))
		below = outerPlanState(below);
	if (below != NULL && IsA(below, CustomScanState))
	{
		node->ss.ss_currentRelation = ((ScanState *) below)->ss_currentRelation;
		node->ss.ss_ScanTupleSlot = ((ScanState *) below)->ss_ScanTupleSlot;
	}
}

/* An INSERT's rows are sent from below its local plan; see insert.c. */
static void
run_everywhere(TopState *top)
{
	TippyStatement *statement = top->statement;
	TippyFetch *whole = statement->whole;
	StringInfoData params;
	TupleTableSlot *row;

	statement->results = tippy_results_create(statement);
	if (whole->access->kind != TIPPY_ACCESS_INSERT)
	{
		initStringInfo(&params);
		tippy_fetch_put_params(whole, top->base.ss.ps.ps_ExprContext, &params);
		foreach_node_id (node, whole->far_nodes)
			tippy_results_send(statement->results, node, &params, 1,
							   !statement->runs_here && whole->all_named && pg_popcount64(whole->far_nodes) == 1);
	}
	while (statement->runs_here && (row = ExecProcNode(outerPlanState(top)), !TupIsNull(row)))
		tippy_results_add_local(statement->results, row);
	tippy_results_wait(statement->results);

	/* The far transaction has committed nothing; begin afresh. */
	if (statement->estate->es_processed == 0 && tippy_participant_committed() != TIPPY_NO_NODE &&
		(statement->attempts || statement->fallback != 0))
		tippy_participants_release();
	if (statement->estate->es_processed == 0 && statement->attempts)
		tippy_statement_run_here(statement);
	else if (statement->estate->es_processed == 0 && statement->fallback != 0)
	{
		whole->viewpoint.snapshot = NULL;
		foreach_node_id (node, statement->fallback)
			tippy_results_send(statement->results, node, &params, 1, false);
		tippy_results_wait(statement->results);
	}

	/* A caller that stops early expects the count of the rows that it was given. */
	if (statement->query->plannedstmt->hasReturning)
		statement->estate->es_processed = 0;
}

static void
start(TopState *top)
{
	int columns = list_length(top->base.ss.ps.plan->targetlist);

	top->statement = tippy_statement_of(top->base.ss.ps.state);
	top->values = palloc(columns * sizeof(Datum));
	top->nulls = palloc(columns * sizeof(bool));
	if (top->statement->query->operation == CMD_SELECT)
		top->reading_local = top->statement->runs_here;
	else if (top->statement->whole)
		run_everywhere(top);
}

/* Far nodes send no junk columns. */
static TupleTableSlot *
store_far_row(TopState *top)
{
	TupleTableSlot *row = ExecClearTuple(top->base.ss.ps.ps_ResultTupleSlot);
	int next = 0;
	ListCell *cell;

	foreach (cell, top->base.ss.ps.plan->targetlist)
	{
		bool junk = lfirst_node(TargetEntry, cell)->resjunk;

		row->tts_values[foreach_current_index(cell)] = junk ? (Datum) 0 : top->values[next];
		row->tts_isnull[foreach_current_index(cell)] = junk || top->nulls[next];
		next += !junk;
	}
	return ExecStoreVirtualTuple(row);
}

static TupleTableSlot *
exec_top(CustomScanState *node)
{
	TopState *top = (TopState *) node;
	ExprContext *econtext = node->ss.ps.ps_ExprContext;
	TupleTableSlot *local = NULL;
	TippyStatement *statement;
	MemoryContext caller;
	bool found;

	if (top->statement == NULL)
		start(top);
	statement = top->statement;
	if (statement->whole == NULL)
		return ExecProcNode(outerPlanState(node));

	if (top->reading_local && (local = ExecProcNode(outerPlanState(node)), !TupIsNull(local)))
		return local;
	top->reading_local = false;
	local = NULL;

	ResetExprContext(econtext);
	caller = MemoryContextSwitchTo(econtext->ecxt_per_tuple_memory);
	if (statement->results == NULL)
		found = tippy_fetch_next(statement->whole, top->values, top->nulls);
	else
		found = tippy_results_next(statement->results, &local, top->values, top->nulls);
	MemoryContextSwitchTo(caller);

	if (!found)
		return NULL;
	if (statement->results && statement->query->plannedstmt->canSetTag)
		statement->estate->es_processed++;
	return local ? local : store_far_row(top);
}

static void
rescan_top(CustomScanState *node)
{
	TopState *top = (TopState *) node;

	/* A scrollable cursor has a Material node above, and never asks. */
	if (top->statement && top->statement->whole)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("cursor can only scan forward"),
						errhint("Declare it with SCROLL option to enable backward scan.")));
	ExecReScan(outerPlanState(node));
}

static void
end_top(CustomScanState *node)
{
	TippyStatement *statement = tippy_statement_of(node->ss.ps.state);
	ListCell *cell;

	ExecEndNode(outerPlanState(node));
	foreach (cell, statement->fetches)
		tippy_fetch_close(lfirst(cell));
	if (statement->whole)
		tippy_fetch_close(statement->whole);
	if (statement->results)
		tippy_results_free(statement->results);
}

static void
explain_top(CustomScanState *node, List *ancestors, ExplainState *es)
{
	TippyStatement *statement = tippy_statement_of(node->ss.ps.state);

	if (statement->whole)
		tippy_fetch_explain(statement->whole, es);
	if (es->analyze)
		ExplainPropertyUInteger("Round Trips", NULL, tippy_round_trips - statement->round_trips, es);
}

static const CustomExecMethods exec_methods = {
	.CustomName = TOP_NAME,
	.BeginCustomScan = begin_top,
	.ExecCustomScan = exec_top,
	.EndCustomScan = end_top,
	.ReScanCustomScan = rescan_top,
	.ExplainCustomScan = explain_top,
};

static Node *
create_state(CustomScan *plan)
{
	CustomScanState *node = (CustomScanState *) newNode(sizeof(TopState), T_CustomScanState);

	node->methods = &exec_methods;
	return (Node *) node;
}

static const CustomScanMethods plan_methods = {TOP_NAME, create_state};

Plan *
tippy_top_plan(Plan *local, List *accesses, List *whole, List *attempt)
{
	CustomScan *top = tippy_wrap_plan(local, &plan_methods);

	top->custom_private = list_make3(accesses, whole, attempt);
	return &top->scan.plan;
}

CustomScan *
tippy_top_of(const PlannedStmt *plan)
{
	Plan *top = IsA(plan->planTree, Material) ? outerPlan(plan->planTree) : plan->planTree;

	return IsA(top, CustomScan) && ((CustomScan *) top)->methods == &plan_methods ? (CustomScan *) top : NULL;
}

List *
tippy_modify_plans(const PlannedStmt *plan)
{
	CustomScan *top = tippy_top_of(plan);
	List *modifiers = NIL;
	ListCell *cell;

	foreach (cell, lappend(list_copy(plan->subplans), top ? outerPlan(top) : plan->planTree))
		if (lfirst(cell) != NULL && IsA(lfirst(cell), ModifyTable))
			modifiers = lappend(modifiers, lfirst(cell));
	return modifiers;
}

void
tippy_top_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
