/*
 * top.c
 *	  Carry out what statement.c has decided.
 *
 * The node's outer plan is the statement's local plan.  It runs alone, or beside
 * the same statement on other nodes, or not at all.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"

#include "common/compat.h"
#include "route/access/wrap.h"
#include "route/exec/results.h"
#include "route/exec/top.h"
#include "route/xact/participant.h"

typedef struct TopState
{
	CustomScanState base;
	TippyStatement *statement; /* NULL until the first row is wanted */
	bool reading_local;
	Datum *values;
	bool *nulls;
} TopState;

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
	.CustomName = TIPPY_TOP_NAME,
	.BeginCustomScan = begin_top,
	.ExecCustomScan = exec_top,
	.EndCustomScan = end_top,
	.ReScanCustomScan = rescan_top,
	.ExplainCustomScan = explain_top,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(TopState), &exec_methods);
}

void
tippy_top_init(void)
{
	tippy_top_methods.CreateCustomScanState = create_state;
	RegisterCustomScanMethods(&tippy_top_methods);
}
