/*
 * trial.c
 *	  Hold a speculative insertion open while other nodes are asked.
 *
 * On another node the trial spans two calls, and nothing else runs there in
 * between.  In the terms of wire.h, image.c and claims.c:
 *
 *		try		viewpoint, claims, relation, int16 count, string arbiter..., row
 *				answered by int8 inserted, and if so the row's header
 *		settle	relation, tid, int8 keep
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "constraint/trial.h"
#include "route/access/claims.h"
#include "route/rows/far.h"
#include "route/rows/known.h"
#include "route/rows/writes.h"
#include "route/snapshot/snapshot.h"
#include "route/unique/probe.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

static const TableAmRoutine *next;
static uint32 token; /* of the trial here */

/* The lock must outlast the call that takes it. */
static void
lock_trial(bool acquire)
{
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	if (acquire)
		token = SpeculativeInsertionLockAcquire(GetCurrentTransactionId());
	else
		SpeculativeInsertionLockRelease(GetCurrentTransactionId());
	CurrentResourceOwner = owner;
}

static void
end_here(Relation rel, TupleTableSlot *row, bool keep)
{
	next->tuple_complete_speculative(rel, row, token, keep);
	lock_trial(false);
}

/* Deferrable keys are not rechecked by a trigger, but from the keys that the caller notes. */
static bool
begin_here(ResultRelInfo *target, List *arbiters, EState *estate, TupleTableSlot *row, CommandId cid)
{
	bool conflict = false;
	ItemPointerData rival;

	/* The last look may be a round trip old, and a row that has a rival must break no other constraint. */
	if (arbiters != NIL && !tippy_check_index_constraints(target, row, estate, &rival, arbiters))
		return false;

	lock_trial(true);
	tippy_unique_ignores_rows = true;
	PG_TRY();
	{
		next->tuple_insert_speculative(target->ri_RelationDesc, row, cid, 0, NULL, token);
	}
	PG_FINALLY();
	{
		tippy_unique_ignores_rows = false;
	}
	PG_END_TRY();

	/* An empty list would make arbiters of all indexes, also of those that are being built. */
	(void) tippy_insert_speculative_index_tuples(target, row, estate, &conflict,
												 arbiters != NIL ? arbiters : list_make1_oid(InvalidOid));
	if (conflict)
		end_here(target->ri_RelationDesc, row, false);
	return !conflict;
}

static void
serve_try(StringInfo request, StringInfo reply)
{
	StringInfoData viewpoint = tippy_viewpoint_get(request);
	EState *estate = CreateExecutorState();
	ResultRelInfo *target = makeNode(ResultRelInfo);
	List *arbiters = NIL;
	TupleTableSlot *row;
	Relation rel;
	bool inserted;

	tippy_cluster_wait_open();
	tippy_viewpoint_push(&viewpoint, true);
	tippy_claims_check(request);
	rel = table_open(tippy_wire_get_relation(request, RowExclusiveLock), NoLock);
	for (int count = (int) pq_getmsgint(request, 2); count > 0; count--)
		arbiters = lappend_oid(
			arbiters, tippy_lock_constraint_index(RelationGetRelid(rel), tippy_wire_get_string(request), false));
	row = table_slot_create(rel, NULL);
	ExecForceStoreHeapTuple(tippy_image_get_row(request, tippy_image_types(rel->rd_att), rel->rd_att, NULL), row,
							false);

	InitResultRelInfo(target, rel, 0, NULL, 0);
	ExecOpenIndices(target, true);
	inserted = begin_here(target, arbiters, estate, row, GetCurrentCommandId(true));
	pq_sendint8(reply, inserted);
	if (inserted)
		tippy_image_put_header(reply, row);

	ExecCloseIndices(target);
	ExecDropSingleTupleTableSlot(row);
	FreeExecutorState(estate);
	table_close(rel, NoLock);
	PopActiveSnapshot();
}

static void
serve_settle(StringInfo request, StringInfo reply)
{
	Relation rel = table_open(tippy_wire_get_relation(request, RowExclusiveLock), NoLock);
	TupleTableSlot *row = table_slot_create(rel, NULL);

	row->tts_tid = tippy_image_get_tid(request);
	end_here(rel, row, pq_getmsgbyte(request));
	ExecDropSingleTupleTableSlot(row);
	table_close(rel, NoLock);
}

static bool
begin_there(const TippyArbiters *arbiters, TupleTableSlot *row, CommandId cid, TippyNodeId node)
{
	Relation rel = arbiters->target->ri_RelationDesc;
	StringInfoData request;
	StringInfoData reply;
	TippyRowHeader header;
	HeapTuple tuple;
	ListCell *cell;

	tippy_serial_use(node);
	initStringInfo(&request);
	tippy_viewpoint_put(&request, &(TippyViewpoint){.command = cid});
	tippy_writes_put_claims(&request);
	tippy_wire_put_relation(&request, RelationGetRelid(rel));
	pq_sendint16(&request, list_length(arbiters->indexes));
	foreach (cell, arbiters->indexes)
		tippy_wire_put_string(&request, get_rel_name(lfirst_oid(cell)));
	tippy_image_put_row(&request, tippy_image_types(RelationGetDescr(rel)), row, NULL);
	tippy_call_finish(tippy_call_start(node, "try", &request, NULL, TIPPY_EXCHANGE_NOTICES), &reply);
	if (!pq_getmsgbyte(&reply))
		return false;

	header = tippy_image_get_header(&reply);
	header.tid = tippy_far_tid(node, &header.tid);
	tuple = ExecCopySlotHeapTuple(row);
	tippy_image_set_header(tuple, &header);
	tippy_image_store(tuple, RelationGetRelid(rel), row);
	return true;
}

bool
tippy_trial_begin(const TippyArbiters *arbiters, EState *estate, TupleTableSlot *row, TippyNodeId node)
{
	if (node == tippy_map()->self)
		return begin_here(arbiters->target, arbiters->indexes, estate, row, estate->es_output_cid);
	return begin_there(arbiters, row, estate->es_output_cid, node);
}

/* Nobody waits for a far node's answer: had it failed, its next one would too. */
void
tippy_trial_end(Relation rel, TupleTableSlot *row, bool keep)
{
	StringInfoData request;
	ItemPointerData there;

	if (!tippy_is_far_tid(&row->tts_tid))
	{
		end_here(rel, row, keep);
		return;
	}

	there = tippy_far_tid_there(rel, &row->tts_tid);
	initStringInfo(&request);
	tippy_wire_put_relation(&request, RelationGetRelid(rel));
	tippy_image_put_tid(&request, &there);
	pq_sendint8(&request, keep);
	tippy_exchange_free(tippy_call_start(tippy_far_node(&row->tts_tid), "settle", &request, NULL, 0));
}

void
tippy_trial_init(const TableAmRoutine *beneath)
{
	next = beneath;
	tippy_call_register("try", serve_try);
	tippy_call_register_internal("settle", serve_settle);
}
