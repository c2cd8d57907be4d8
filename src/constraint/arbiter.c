/*
 * arbiter.c
 *	  Both ends of the search for an upsert's conflicts.
 *
 * In the terms of wire.h and rival.h:
 *
 *		request		int8 manner, int8 holder, questions
 *		question	relation table, int8 lock + 1, int16 count, and that many times:
 *					string index, int64 the nodes that it concerns, key
 *		reply		for each question: int8 verdict; for a conflict, string index, tid,
 *					int8 sent, and if so the locked row as in owner.c
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "constraint/arbiter.h"
#include "repl/repl.h"
#include "route/access/destination.h"
#include "route/rows/far.h"
#include "route/rows/image.h"
#include "route/rows/owner.h"
#include "route/snapshot/snapshot.h"
#include "route/unique/probe.h"
#include "route/unique/rival.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

typedef struct Inquiry
{
	TippyManner manner;
	TippyNodeId holder;
	List *searches;
	bool locked; /* the rival that was last found */
} Inquiry;

TippyArbiters *
tippy_arbiters(ResultRelInfo *target, EState *estate, OnConflictAction action)
{
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	TippyArbiters *arbiters = palloc0(sizeof(TippyArbiters));
	List *named = target->ri_onConflictArbiterIndexes;
	ListCell *cell;

	arbiters->target = target;
	arbiters->lock = action == ONCONFLICT_UPDATE ? (int) ExecUpdateLockMode(estate, target) : TIPPY_NO_ROW_LOCK;
	foreach (cell, named != NIL ? named : RelationGetIndexList(target->ri_RelationDesc))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		/* The executor refuses a deferrable one. */
		if (tippy_index_constrains(index) && index->rd_index->indisvalid && index->rd_index->indimmediate)
		{
			arbiters->indexes = lappend_oid(arbiters->indexes, lfirst_oid(cell));
			arbiters->forms = lappend(arbiters->forms, tippy_key_form(target->ri_RelationDesc, index, estate));
		}
		index_close(index, NoLock);
	}
	MemoryContextSwitchTo(caller);
	return arbiters;
}

TippyQuestion *
tippy_question(const TippyArbiters *arbiters, TupleTableSlot *row)
{
	Relation rel = arbiters->target->ri_RelationDesc;
	TippyQuestion *question = palloc0(sizeof(TippyQuestion));
	TippyNodeId home = tippy_row_home(rel, row);
	StringInfoData keys;
	ListCell *cell;

	question->arbiters = arbiters;
	question->homed = home != TIPPY_NO_NODE;
	initStringInfo(&keys);
	foreach (cell, arbiters->forms)
	{
		TippyKeyForm *form = lfirst(cell);
		TippyNodeSet nodes = question->homed && form->has_home ? TIPPY_NODE_BIT(home) : tippy_map()->primaries;
		StringInfoData key;

		if (!tippy_key_of_row(form, row, &key))
			continue;
		question->nodes |= nodes;
		question->counters = lappend(question->counters, tippy_search_counter(form, form->values, form->nulls));
		tippy_wire_put_string(&keys, get_rel_name(form->index));
		pq_sendint64(&keys, nodes);
		pq_sendbytes(&keys, key.data, key.len);
		pfree(key.data);
	}

	initStringInfo(&question->message);
	tippy_wire_put_relation(&question->message, RelationGetRelid(rel));
	pq_sendint8(&question->message, arbiters->lock + 1);
	pq_sendint16(&question->message, list_length(question->counters));
	pq_sendbytes(&question->message, keys.data, keys.len);
	pfree(keys.data);
	return question;
}

static uint32
sum_counters(const TippyQuestion *question)
{
	uint32 sum = 0;
	ListCell *cell;

	pg_memory_barrier();
	foreach (cell, question->counters)
		sum += pg_atomic_read_u32(lfirst(cell));
	return sum;
}

bool
tippy_question_is_uncontested(const TippyQuestion *question)
{
	return sum_counters(question) == question->count;
}

void
tippy_question_contest(const TippyQuestion *question)
{
	ListCell *cell;

	foreach (cell, question->counters)
		pg_atomic_fetch_add_u32(lfirst(cell), 1);
}

static void
read_verdict(TippyQuestion *question, TippyNodeId node, StringInfo reply)
{
	Relation rel = question->arbiters->target->ri_RelationDesc;
	TippyArbitration verdict = pq_getmsgbyte(reply);

	question->verdict = Max(question->verdict, verdict);
	if (verdict != TIPPY_CONFLICT)
		return;
	question->index = get_relname_relid(tippy_wire_get_string(reply), RelationGetNamespace(rel));
	question->rival = tippy_image_get_tid(reply);
	tippy_serial_use(node);
	if (node != tippy_map()->self)
		question->rival = tippy_far_tid(node, &question->rival);
	if (pq_getmsgbyte(reply))
		tippy_far_get_locked(reply, rel, node, question->arbiters->lock);
}

/* The executor will ask whether the transaction sees its rivals, perhaps on nodes that it has not read yet. */
static void
take_snapshots(List *questions)
{
	TippyNodeSet nodes = 0;
	TippySnapshot *snapshot;
	ListCell *cell;

	foreach (cell, questions)
	{
		const TippyQuestion *question = lfirst(cell);

		if (question->verdict == TIPPY_CONFLICT && tippy_is_far_tid(&question->rival))
			nodes |= TIPPY_NODE_BIT(tippy_far_node(&question->rival));
	}
	if (nodes == 0)
		return;
	snapshot = tippy_snapshot_request(nodes);
	if (!tippy_snapshot_confirm(snapshot))
		tippy_snapshot_retake(snapshot);
}

void
tippy_questions_ask(List *questions, TippyManner manner, TippyNodeSet nodes, TippyNodeId holder)
{
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	ListCell *cell;

	initStringInfo(&request);
	pq_sendint8(&request, manner);
	pq_sendint8(&request, holder);
	foreach (cell, questions)
	{
		TippyQuestion *question = lfirst(cell);

		question->verdict = TIPPY_CLEAR;
		question->count = sum_counters(question);
		pq_sendbytes(&request, question->message.data, question->message.len);
	}

	tippy_call(nodes, "arbitrate", &request, replies);
	foreach_node_id (node, nodes)
		foreach (cell, questions)
			read_verdict(lfirst(cell), node, &replies[node]);
	if (IsolationUsesXactSnapshot())
		take_snapshots(questions);
}

static TippySearch *
search_for(Inquiry *inquiry, Oid index)
{
	ListCell *cell;

	foreach (cell, inquiry->searches)
		if (((TippySearch *) lfirst(cell))->form->index == index)
			return lfirst(cell);
	inquiry->searches = lappend(inquiry->searches, tippy_search_begin(index));
	return llast(inquiry->searches);
}

/* If the caller locked the row only afterwards, writers close to it would always get there first. */
static bool
lock_rival(Inquiry *inquiry, TippySearch *search, LockTupleMode mode)
{
	ItemPointerData tid = search->row->tts_tid;
	TM_FailureData failure;

	if (tippy_search_found_ours(search))
		return true;
	LockRelationOid(RelationGetRelid(search->table), RowExclusiveLock);
	inquiry->locked = table_tuple_lock(search->table, &tid, GetActiveSnapshot(), search->row, GetCurrentCommandId(true),
									   mode, LockWaitBlock, 0, &failure) == TM_Ok;
	return inquiry->locked;
}

/* Of two rows on trial, the one on the node with the lower number waits, and the other withdraws. */
static TippyArbitration
judge_key(Inquiry *inquiry, TippySearch *search, int lock)
{
	TippyNodeId self = tippy_map()->self;

	if (inquiry->holder != self)
		pg_atomic_fetch_add_u32(tippy_search_counter(search->form, search->values, search->nulls), 1);

	while (tippy_search_rival(search, NULL))
	{
		if (!TransactionIdIsValid(search->pending))
		{
			if (inquiry->manner != TIPPY_LOOK || lock == TIPPY_NO_ROW_LOCK || lock_rival(inquiry, search, lock))
				return TIPPY_CONFLICT;
		}
		else if (inquiry->manner == TIPPY_LOOK ||
				 (inquiry->manner == TIPPY_CHALLENGE && search->token != 0 && inquiry->holder < self))
			tippy_search_wait(search);
		else
			return TIPPY_PENDING;
		CHECK_FOR_INTERRUPTS();
	}
	return TIPPY_CLEAR;
}

static void
answer(Inquiry *inquiry, StringInfo request, StringInfo reply)
{
	Oid table = tippy_wire_get_relation(request, AccessShareLock);
	int lock = pq_getmsgbyte(request) - 1;
	TippyArbitration verdict = TIPPY_CLEAR;
	TippySearch *decisive = NULL;
	bool sends_row;

	inquiry->locked = false;
	for (int count = (int) pq_getmsgint(request, 2); count > 0; count--)
	{
		TippySearch *search =
			search_for(inquiry, tippy_lock_constraint_index(table, tippy_wire_get_string(request), false));
		TippyNodeSet nodes = pq_getmsgint64(request);

		tippy_search_read_key(search, request);
		if (verdict == TIPPY_CLEAR && (nodes & TIPPY_NODE_BIT(tippy_map()->self)))
		{
			verdict = judge_key(inquiry, search, lock);
			decisive = search;
		}
	}

	pq_sendint8(reply, verdict);
	if (verdict != TIPPY_CONFLICT)
		return;
	tippy_wire_put_string(reply, RelationGetRelationName(decisive->index));
	tippy_image_put_tid(reply, &decisive->row->tts_tid);

	/* That spares the caller a round trip, unless it must know whether its snapshot sees the row. */
	sends_row = inquiry->locked && tippy_serving_peer() && !IsolationUsesXactSnapshot();
	pq_sendint8(reply, sends_row);
	if (sends_row)
		tippy_owner_put_row(reply, decisive->table, tippy_image_types(decisive->table->rd_att), decisive->row);
}

static void
serve_arbitrate(StringInfo request, StringInfo reply)
{
	Inquiry inquiry = {.manner = pq_getmsgbyte(request)};
	ListCell *cell;

	inquiry.holder = pq_getmsgbyte(request);
	tippy_cluster_wait_open();
	while (request->cursor < request->len)
		answer(&inquiry, request, reply);
	foreach (cell, inquiry.searches)
		tippy_search_end(lfirst(cell));

	/* The search has seen past any snapshot. */
	tippy_repl_wait_visible();
}

void
tippy_arbiter_init(void)
{
	tippy_call_register("arbitrate", serve_arbitrate);
}
