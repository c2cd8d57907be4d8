/*
 * peek.c
 *	  Read an upsert's rows ahead, and look for their rivals in one round trip.
 *
 * The node stands right below the ModifyTable.  What it finds is only advice:
 * upsert.c takes it if the row is still the same, and otherwise asks again.
 */
#include "postgres.h"

#include "access/tupconvert.h"
#include "access/xact.h"
#include "executor/execPartition.h"
#include "executor/executor.h"
#include "nodes/extensible.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "constraint/upsert.h"
#include "repl/repl.h"
#include "repl/shared.h"
#include "route/access/ship.h"
#include "route/access/wrap.h"
#include "route/rows/far.h"
#include "route/xact/call.h"

#define PEEK_NAME "Tippy Conflicts"
#define BATCH_ROWS 1000
#define BATCH_BYTES (8 * 1024 * 1024)

typedef struct PeekState
{
	CustomScanState base;
	MemoryContext context; /* of the batch */
	TupleTableSlot *slot;
	List *rows;
	List *questions; /* for each row; NULL if no other node is concerned */
	int position;
	CommandId command;
	bool exhausted;
} PeekState;

static planner_hook_type next_planner;

static TippyQuestion *
question_for(TippyUpsert *upsert, TupleTableSlot *row)
{
	ModifyTableState *node = upsert->node;
	ResultRelInfo *target = node->resultRelInfo;
	TippyQuestion *question;

	if (node->mt_partition_tuple_routing != NULL)
	{
		AttrMap *map;

		target = ExecFindPartition(node, target, node->mt_partition_tuple_routing, row, node->ps.state);
		map = tippy_attribute_map(RelationGetDescr(node->resultRelInfo->ri_RelationDesc),
								  RelationGetDescr(target->ri_RelationDesc));
		if (map != NULL)
			row = execute_attr_map_slot(map, row, target->ri_PartitionTupleSlot);
	}

	/* A row that a trigger would change or drop must not lock its rival. */
	if (!tippy_is_shared_table(target->ri_RelationDesc) ||
		(target->ri_TrigDesc != NULL && target->ri_TrigDesc->trig_insert_before_row &&
		 castNode(ModifyTable, node->ps.plan)->onConflictAction == ONCONFLICT_UPDATE))
		return NULL;
	question = tippy_question(tippy_upsert_arbiters(upsert, target->ri_RelationDesc), row);
	return (question->nodes & ~TIPPY_NODE_BIT(tippy_map()->self)) != 0 ? question : NULL;
}

static bool
is_listed(const TippyFarLock *locks, int count, Oid table, ItemPointer tid)
{
	for (int i = 0; i < count; i++)
		if (locks[i].table == table && ItemPointerEquals(unconstify(ItemPointerData *, &locks[i].tid), tid))
			return true;
	return false;
}

/* The second row to meet a rival finds it updated by the first, and so has to ask again. */
static void
lock_rivals(List *questions, CommandId cid)
{
	TippyFarLock *locks = palloc(list_length(questions) * sizeof(TippyFarLock));
	int count = 0;
	ListCell *cell;

	foreach (cell, questions)
	{
		TippyQuestion *question = lfirst(cell);
		Oid table = RelationGetRelid(question->arbiters->target->ri_RelationDesc);

		if (question->verdict != TIPPY_CONFLICT || question->arbiters->lock == TIPPY_NO_ROW_LOCK)
			continue;
		if (is_listed(locks, count, table, &question->rival))
			question->verdict = TIPPY_PENDING;
		else
			locks[count++] = (TippyFarLock){table, question->rival, question->arbiters->lock};
	}
	if (count > 0)
		(void) tippy_far_lock_ahead(locks, count, cid);
}

static void
read_batch(PeekState *peek, TippyUpsert *upsert)
{
	MemoryContext caller = CurrentMemoryContext;
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet nodes = 0;
	List *asked = NIL;

	ExecClearTuple(peek->slot);
	MemoryContextReset(peek->context);
	peek->rows = peek->questions = NIL;
	peek->position = 0;
	while (list_length(peek->rows) < BATCH_ROWS && MemoryContextMemAllocated(peek->context, true) < BATCH_BYTES)
	{
		TupleTableSlot *row = ExecProcNode(outerPlanState(peek));
		TippyQuestion *question;

		peek->exhausted = TupIsNull(row);
		if (peek->exhausted)
			break;
		MemoryContextSwitchTo(peek->context);
		peek->rows = lappend(peek->rows, ExecCopySlotMinimalTuple(row));
		question = question_for(upsert, row);
		peek->questions = lappend(peek->questions, question);
		if (question != NULL)
		{
			asked = lappend(asked, question);
			nodes |= question->nodes;
		}
		MemoryContextSwitchTo(caller);
	}

	/* A lone row does better by itself. */
	peek->command = list_length(asked) > 1 ? GetCurrentCommandId(false) : InvalidCommandId;
	if (list_length(asked) > 1)
	{
		MemoryContextSwitchTo(peek->context);
		tippy_questions_ask(asked, TIPPY_PEEK, nodes & ~TIPPY_NODE_BIT(self), self);
		lock_rivals(asked, peek->base.ss.ps.state->es_output_cid);
		MemoryContextSwitchTo(caller);
	}
}

static TupleTableSlot *
exec_peek(CustomScanState *node)
{
	PeekState *peek = (PeekState *) node;
	TippyUpsert *upsert = tippy_upsert_running();

	upsert->peeked = NULL;
	if (peek->position == list_length(peek->rows) && !peek->exhausted)
		read_batch(peek, upsert);
	if (peek->position == list_length(peek->rows))
		return NULL;

	upsert->peeked = list_nth(peek->questions, peek->position);
	upsert->peeked_in = peek->command;
	return ExecStoreMinimalTuple(list_nth(peek->rows, peek->position++), peek->slot, false);
}

static void
begin_peek(CustomScanState *node, EState *estate, int eflags)
{
	PeekState *peek = (PeekState *) node;

	tippy_begin_wrapper(node, estate, eflags);
	peek->context = AllocSetContextCreate(CurrentMemoryContext, "tippy conflicts", ALLOCSET_DEFAULT_SIZES);
	peek->slot = ExecInitExtraTupleSlot(estate, ExecGetResultType(outerPlanState(node)), &TTSOpsMinimalTuple);
}

static void
rescan_peek(CustomScanState *node)
{
	elog(ERROR, "the source of an upsert cannot be rescanned");
}

static const CustomExecMethods exec_methods = {
	.CustomName = PEEK_NAME,
	.BeginCustomScan = begin_peek,
	.ExecCustomScan = exec_peek,
	.EndCustomScan = tippy_end_wrapper,
	.ReScanCustomScan = rescan_peek,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(PeekState), &exec_methods);
}

static const CustomScanMethods plan_methods = {PEEK_NAME, create_state};

static void
add_peek(ModifyTable *modify, List *range_table)
{
	Plan *source = outerPlan(modify);

	if (modify->onConflictAction != ONCONFLICT_NONE && !(IsA(source, Result) && outerPlan(source) == NULL) &&
		tippy_is_shared_relid(rt_fetch(linitial_int(modify->resultRelations), range_table)->relid))
		outerPlan(modify) = &tippy_wrap_plan(source, &plan_methods)->scan.plan;
}

/* A volatile function might look for the rows before its own, which must then be stored. */
static PlannedStmt *
plan_statement(Query *query, const char *text, int options, ParamListInfo params)
{
	bool peeks = (query->onConflict != NULL || query->hasModifyingCTE) && tippy_in_cluster() && !tippy_serving_peer() &&
				 !tippy_ship_may_look_back(query);
	PlannedStmt *plan = (next_planner ? next_planner : standard_planner)(query, text, options, params);
	ListCell *cell;

	foreach (cell, peeks ? tippy_modify_plans(plan) : NIL)
		add_peek(lfirst(cell), plan->rtable);
	return plan;
}

void
tippy_peek_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
	next_planner = planner_hook;
	planner_hook = plan_statement;
}
