/*
 * upsert.c
 *	  Decide between inserting a row and a conflict, and have the executor follow.
 *
 * When this node's indexes show no conflict, the executor inserts the row
 * speculatively.  That call is where the other nodes come in.  They are asked for
 * a rival; if there is none, the row goes on trial on its node.  It stays if no
 * other writer has looked for its keys in the meantime, or else if a second look
 * finds nothing.  docs/constraints.md says why that is enough.
 *
 * The executor then goes on to index the row, and learns of conflicts only from
 * its indexes.  So it is shown none if the row is in place.  If there is a rival,
 * it is shown one index, which rejects the row, and on the executor's next try
 * finds the rival.  The executor does the rest as for any row.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "access/relscan.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/rel.h"

#include "am/am.h"
#include "constraint/parents.h"
#include "constraint/trial.h"
#include "constraint/upsert.h"
#include "repl/repl.h"
#include "route/access/destination.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

/* What the executor is being shown, if "target" is set. */
static struct
{
	ResultRelInfo *target;
	int index_count; /* its own */
	int first_index; /* the one that is shown */

	Relation index; /* NULL if there is no rival */
	IndexAmRoutine *own_routine;
	IndexAmRoutine routine;
	TupleTableSlot *row;
	ItemPointerData rival;
	bool rejected;
} shown;

static TableAmRoutine next;
static ExecProcNodeMtd modify_table;
static dlist_head upserts = DLIST_STATIC_INIT(upserts);
static TippyUpsert *running;

static void
stop_showing(void)
{
	if (shown.target == NULL)
		return;
	shown.target->ri_NumIndices = shown.index_count;
	shown.target->ri_IndexRelationDescs -= shown.first_index;
	shown.target->ri_IndexRelationInfo -= shown.first_index;
	if (shown.index != NULL)
		shown.index->rd_indam = shown.own_routine;
	memset(&shown, 0, sizeof(shown));
}

static void
show_no_index(ResultRelInfo *target)
{
	shown.target = target;
	shown.index_count = target->ri_NumIndices;
	target->ri_NumIndices = 0;
}

static bool
reject_entry(Relation index, Datum *values, bool *nulls, ItemPointer tid, Relation table, IndexUniqueCheck check,
			 bool unchanged, IndexInfo *info)
{
	return false;
}

static bool
find_rival(IndexScanDesc scan, ScanDirection direction)
{
	scan->xs_heaptid = shown.rival;
	scan->xs_recheck = false;
	return true;
}

/* Only the TID matters, so the proposed row stands in for the rival's contents. */
static bool
fetch_from_index(IndexFetchTableData *fetch, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot, bool *call_again,
				 bool *all_dead)
{
	if (shown.index == NULL || fetch->rel != shown.target->ri_RelationDesc || !ItemPointerEquals(tid, &shown.rival))
		return next.index_fetch_tuple(fetch, tid, snapshot, slot, call_again, all_dead);

	ExecCopySlot(slot, shown.row);
	slot->tts_tid = shown.rival;
	snapshot->xmin = snapshot->xmax = InvalidTransactionId;
	snapshot->speculativeToken = 0;
	*call_again = false;
	if (shown.rejected)
		stop_showing();
	return true;
}

static void
show_rival(ResultRelInfo *target, TupleTableSlot *row, const TippyQuestion *question)
{
	int position = 0;

	while (position < target->ri_NumIndices &&
		   RelationGetRelid(target->ri_IndexRelationDescs[position]) != question->index)
		position++;
	if (position == target->ri_NumIndices)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the indexes of \"%s\" have been changed", RelationGetRelationName(target->ri_RelationDesc)),
				 errhint("The transaction might succeed if retried.")));

	show_no_index(target);
	shown.first_index = position;
	target->ri_NumIndices = 1;
	target->ri_IndexRelationDescs += position;
	target->ri_IndexRelationInfo += position;

	shown.index = target->ri_IndexRelationDescs[0];
	shown.own_routine = shown.index->rd_indam;
	shown.routine = *shown.own_routine;
	shown.routine.aminsert = reject_entry;
	shown.routine.amgettuple = find_rival;
	shown.index->rd_indam = &shown.routine;

	shown.row = row;
	shown.rival = question->rival;
	ItemPointerSet(&row->tts_tid, MaxBlockNumber, MaxOffsetNumber);
	row->tts_tableOid = RelationGetRelid(target->ri_RelationDesc);
}

const TippyArbiters *
tippy_upsert_arbiters(TippyUpsert *upsert, Relation rel)
{
	ModifyTableState *node = upsert->node;
	ResultRelInfo *target = node->resultRelInfo;
	MemoryContext caller;
	ListCell *cell;

	foreach (cell, upsert->arbiters)
		if (((TippyArbiters *) lfirst(cell))->target->ri_RelationDesc == rel)
			return lfirst(cell);

	foreach (cell, node->ps.state->es_tuple_routing_result_relations)
	{
		ResultRelInfo *partition = lfirst(cell);

		if (partition->ri_RelationDesc == rel && partition->ri_RootResultRelInfo == node->rootResultRelInfo)
			target = partition;
	}
	if (target->ri_RelationDesc != rel)
		elog(ERROR, "table \"%s\" is not a target of the running upsert", RelationGetRelationName(rel));

	caller = MemoryContextSwitchTo(node->ps.state->es_query_cxt);
	upsert->arbiters =
		lappend(upsert->arbiters,
				tippy_arbiters(target, node->ps.state, castNode(ModifyTable, node->ps.plan)->onConflictAction));
	MemoryContextSwitchTo(caller);
	return llast(upsert->arbiters);
}

/* A trigger may have changed the row since, and a nested statement the table. */
static bool
recall_peek(TippyQuestion *question)
{
	const TippyQuestion *peeked = running->peeked;

	running->peeked = NULL;
	if (peeked == NULL || peeked->verdict == TIPPY_PENDING || running->peeked_in != GetCurrentCommandId(false) ||
		(peeked->verdict == TIPPY_CLEAR && !tippy_question_is_uncontested(peeked)) ||
		peeked->message.len != question->message.len ||
		memcmp(peeked->message.data, question->message.data, question->message.len) != 0)
		return false;
	*question = *peeked;
	return true;
}

static bool
passes_trial(TippyQuestion *question, TupleTableSlot *row, TippyNodeId node)
{
	TippyNodeSet others = question->nodes & ~TIPPY_NODE_BIT(node);

	if (!tippy_trial_begin(question->arbiters, running->node->ps.state, row, node))
		return false;
	if (others != 0 && (node != tippy_map()->self || !tippy_question_is_uncontested(question)))
		tippy_questions_ask(list_make1(question), TIPPY_CHALLENGE, others, node);
	tippy_trial_end(question->arbiters->target->ri_RelationDesc, row, question->verdict == TIPPY_CLEAR);
	return question->verdict == TIPPY_CLEAR;
}

/* Returns with the row inserted, or with a rival. */
static TippyQuestion *
decide(Relation rel, TupleTableSlot *row)
{
	TippyNodeId node = tippy_serving_peer() ? tippy_map()->self : tippy_row_destination(rel, row);
	TippyQuestion *question = tippy_question(tippy_upsert_arbiters(running, rel), row);

	/* The executor has just looked here. */
	if (!recall_peek(question))
		tippy_questions_ask(list_make1(question), TIPPY_LOOK, question->nodes & ~TIPPY_NODE_BIT(tippy_map()->self),
							node);

	while (question->verdict == TIPPY_CLEAR && !passes_trial(question, row, node))
	{
		CHECK_FOR_INTERRUPTS();
		tippy_questions_ask(list_make1(question), TIPPY_LOOK, question->nodes, node);
	}

	if (question->verdict == TIPPY_CLEAR)
	{
		tippy_unique_note_upsert(rel, row, question->homed, node, question->arbiters->indexes);
		tippy_parents_note_child(rel, row);

		/* The statement's later rows will not find this one here. */
		if (node != tippy_map()->self)
			tippy_question_contest(question);
	}
	return question;
}

static void
insert_speculative(Relation rel, TupleTableSlot *row, CommandId cid, int options, struct BulkInsertStateData *bulk,
				   uint32 token)
{
	MemoryContext caller;
	TippyQuestion *question;

	if (running == NULL || !tippy_is_shared_table(rel))
	{
		next.tuple_insert_speculative(rel, row, cid, options, bulk, token);
		return;
	}

	/* A transaction has one such lock at a time.  The executor expects to release one. */
	caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(running->node->ps.state));
	SpeculativeInsertionLockRelease(GetCurrentTransactionId());
	question = decide(rel, row);
	(void) SpeculativeInsertionLockAcquire(GetCurrentTransactionId());

	if (question->verdict == TIPPY_CLEAR)
		show_no_index(question->arbiters->target);
	else
		show_rival(question->arbiters->target, row, question);
	MemoryContextSwitchTo(caller);
}

static void
complete_speculative(Relation rel, TupleTableSlot *row, uint32 token, bool succeeded)
{
	if (shown.target == NULL)
		next.tuple_complete_speculative(rel, row, token, succeeded);
	else if (succeeded != (shown.index == NULL))
		elog(ERROR, "the executor did not follow an upsert's outcome");
	else if (succeeded)
		stop_showing();
	else
		shown.rejected = true;
}

TippyUpsert *
tippy_upsert_running(void)
{
	return running;
}

static TupleTableSlot *
run_upsert(PlanState *node)
{
	TippyUpsert *outer = running;
	TupleTableSlot *volatile result = NULL;
	dlist_iter iter;

	dlist_foreach (iter, &upserts)
		if (&dlist_container(TippyUpsert, link, iter.cur)->node->ps == node)
			running = dlist_container(TippyUpsert, link, iter.cur);
	PG_TRY();
	{
		result = modify_table(node);
	}
	PG_FINALLY();
	{
		running = outer;
		stop_showing();
	}
	PG_END_TRY();
	return result;
}

static void
forget_upsert(void *arg)
{
	dlist_delete(&((TippyUpsert *) arg)->link);
}

static void
watch_node(PlanState *node)
{
	TippyUpsert *upsert;

	while (node != NULL && IsA(node, CustomScanState))
		node = outerPlanState(node);
	if (node == NULL || !IsA(node, ModifyTableState) || node->ExecProcNodeReal == run_upsert ||
		((ModifyTable *) node->plan)->onConflictAction == ONCONFLICT_NONE)
		return;

	upsert = MemoryContextAllocZero(node->state->es_query_cxt, sizeof(TippyUpsert));
	upsert->node = (ModifyTableState *) node;
	upsert->on_free = (MemoryContextCallback){.func = forget_upsert, .arg = upsert};
	dlist_push_head(&upserts, &upsert->link);
	MemoryContextRegisterResetCallback(node->state->es_query_cxt, &upsert->on_free);
	modify_table = node->ExecProcNodeReal;
	ExecSetExecProcNode(node, run_upsert);
}

void
tippy_upsert_watch(QueryDesc *query)
{
	ListCell *cell;

	watch_node(query->planstate);
	foreach (cell, query->estate->es_auxmodifytables)
		watch_node(lfirst(cell));
}

void
tippy_upsert_init(void)
{
	TableAmRoutine *routine = tippy_am_routine();

	next = *routine;
	routine->tuple_insert_speculative = insert_speculative;
	routine->tuple_complete_speculative = complete_speculative;
	routine->index_fetch_tuple = fetch_from_index;
	tippy_trial_init(&next);
	tippy_arbiter_init();
	tippy_peek_init();
}
