/*
 * insert.c
 *	  Pass near rows up to be inserted here, and send far ones off in batches.
 *
 * A row is far if its home column names another node's shard.  Defaults have been
 * evaluated by now; constraints, triggers, ON CONFLICT and RETURNING are left to
 * the node that stores the row.  That saves the round trips of far.h, where the
 * statement allows it.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "port/pg_bitutils.h"

#include "common/compat.h"
#include "keys/home.h"
#include "route/access/wrap.h"
#include "route/exec/insert.h"
#include "route/exec/results.h"

#define INSERT_NAME "Tippy Insert"
#define BATCH_SIZE (4 * 1024 * 1024)

typedef struct InsertState
{
	CustomScanState base;
	TippyStatement *statement;
	bool inserted;		 /* some row has gone, here or there */
	TippyNodeSet queued; /* the nodes that have a batch */
	int queued_bytes;
	struct
	{
		StringInfoData params;
		int rows;
	} batches[TIPPY_MAX_NODES];
} InsertState;

static void
send_batches(InsertState *insert, bool last)
{
	TippyResults *results = insert->statement->results;

	foreach_node_id (node, insert->queued)
	{
		tippy_results_send(results, node, &insert->batches[node].params, insert->batches[node].rows,
						   last && !insert->inserted && pg_popcount64(insert->queued) == 1);
		pfree(insert->batches[node].params.data);
	}
	insert->queued = 0;
	insert->queued_bytes = 0;
	insert->inserted = true;
	tippy_results_wait(results);
}

static void
queue_row(InsertState *insert, TippyNodeId node, TupleTableSlot *row)
{
	ExprContext *econtext = insert->base.ss.ps.ps_ExprContext;
	StringInfo params = &insert->batches[node].params;

	if (!(insert->queued & TIPPY_NODE_BIT(node)))
	{
		initStringInfo(params);
		insert->batches[node].rows = 0;
		insert->queued |= TIPPY_NODE_BIT(node);
	}

	ResetExprContext(econtext);
	econtext->ecxt_outertuple = row;
	insert->queued_bytes -= params->len;
	tippy_fetch_put_params(insert->statement->whole, econtext, params);
	insert->queued_bytes += params->len;
	insert->batches[node].rows++;
	if (insert->queued_bytes >= BATCH_SIZE || linitial_int(((CustomScan *) insert->base.ss.ps.plan)->custom_private))
		send_batches(insert, false);
}

static TippyNodeId
home_of(InsertState *insert, TupleTableSlot *row)
{
	const TippyAccess *access = insert->statement->whole->access;
	Var *home = castNode(Var, access->home);
	bool isnull;
	Datum value = slot_getattr(row, home->varattno, &isnull);
	TippyNodeId node = isnull ? TIPPY_NO_NODE : tippy_home_node(access->table, value, home->vartype);

	return node != TIPPY_NO_NODE ? node : tippy_map()->self;
}

static TupleTableSlot *
exec_insert(CustomScanState *node)
{
	InsertState *insert = (InsertState *) node;

	if (insert->statement == NULL)
		insert->statement = tippy_statement_of(node->ss.ps.state);
	if (insert->statement->whole == NULL)
		return ExecProcNode(outerPlanState(node));

	for (;;)
	{
		TupleTableSlot *row = ExecProcNode(outerPlanState(node));
		TippyNodeId home;

		if (TupIsNull(row))
		{
			send_batches(insert, true);
			return NULL;
		}

		home = home_of(insert, row);
		tippy_results_expect(insert->statement->results, home);
		if (home == tippy_map()->self)
		{
			insert->inserted = true;
			return row;
		}
		queue_row(insert, home, row);
	}
}

static void
rescan_insert(CustomScanState *node)
{
	elog(ERROR, "the source of an INSERT cannot be rescanned");
}

static const CustomExecMethods exec_methods = {
	.CustomName = INSERT_NAME,
	.BeginCustomScan = tippy_begin_wrapper,
	.ExecCustomScan = exec_insert,
	.EndCustomScan = tippy_end_wrapper,
	.ReScanCustomScan = rescan_insert,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(InsertState), &exec_methods);
}

static const CustomScanMethods plan_methods = {INSERT_NAME, create_state};

Plan *
tippy_insert_plan(Plan *source, bool row_by_row)
{
	CustomScan *plan = tippy_wrap_plan(source, &plan_methods);

	plan->custom_private = list_make1_int(row_by_row);
	return &plan->scan.plan;
}

void
tippy_insert_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
