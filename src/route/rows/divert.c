/*
 * divert.c
 *	  Pass the executor's calls for far rows to far.h, and the rest on.
 *
 * This is what lets any statement change rows of other nodes: PostgreSQL's own
 * executor runs it here, with its joins, triggers, checks and rechecks, and only
 * the storing of each row happens elsewhere.
 */
#include "postgres.h"

#include "utils/datum.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/compat.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/access/destination.h"
#include "route/rows/divert.h"
#include "route/rows/far.h"
#include "route/rows/index.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

/* The callbacks as they were. */
static TableAmRoutine near;

/* What another node sends is to be stored here, and so is what fills a table anew. */
static bool
may_send(Relation rel)
{
	return tippy_is_shared_table(rel) && !tippy_serving_peer() && !OidIsValid(rel->rd_rel->relrewrite);
}

static void
note_far_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, TippyNodeId node)
{
	tippy_unique_note_far_row(rel, old, row, tippy_row_home(rel, row) != TIPPY_NO_NODE, node);
}

static void
insert_at(Relation rel, TippyNodeId node, TupleTableSlot *row, CommandId cid)
{
	note_far_row(rel, NULL, row, node);
	tippy_far_insert(rel, node, row, cid);
	tippy_index_skip_far(rel);
}

/* Send a new row if it belongs elsewhere. */
static bool
sends(Relation rel, TupleTableSlot *row, CommandId cid)
{
	TippyNodeId node = tippy_row_destination(rel, row);

	if (node == tippy_map()->self)
		return false;
	insert_at(rel, node, row, cid);
	return true;
}

static void
insert_row(Relation rel, TupleTableSlot *row, CommandId cid, int options, struct BulkInsertStateData *bulk)
{
	if (!may_send(rel) || !sends(rel, row, cid))
		near.tuple_insert(rel, row, cid, options, bulk);
}

static void
insert_many(Relation rel, TupleTableSlot **rows, int count, CommandId cid, int options,
			struct BulkInsertStateData *bulk)
{
	TupleTableSlot **staying = palloc(count * sizeof(TupleTableSlot *));
	bool shared = may_send(rel);
	int nstaying = 0;

	for (int i = 0; i < count; i++)
		if (!shared || !sends(rel, rows[i], cid))
			staying[nstaying++] = rows[i];
	near.multi_insert(rel, staying, nstaying, cid, options, bulk);
	pfree(staying);
}

static bool
fetch_version(Relation rel, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot)
{
	ItemPointerData wanted = *tid;

	if (tippy_is_far_tid(tid))
		return tippy_far_fetch(rel, &wanted, snapshot, slot);
	return near.tuple_fetch_row_version(rel, tid, snapshot, slot);
}

static bool
index_fetch(IndexFetchTableData *fetch, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot, bool *call_again,
			bool *all_dead)
{
	if (!tippy_is_far_tid(tid))
		return near.index_fetch_tuple(fetch, tid, snapshot, slot, call_again, all_dead);

	*call_again = false;
	if (all_dead)
		*all_dead = false;
	return fetch_version(fetch->rel, tid, snapshot, slot);
}

static bool
satisfies_snapshot(Relation rel, TupleTableSlot *slot, Snapshot snapshot)
{
	if (tippy_is_far_tid(&slot->tts_tid))
		return tippy_far_fetch(rel, &slot->tts_tid, snapshot, NULL);
	return near.tuple_satisfies_snapshot(rel, slot, snapshot);
}

/* A TID scan is of this node's rows; the Tippy Scan above it adds the others'. */
static bool
tid_valid(TableScanDesc scan, ItemPointer tid)
{
	return !tippy_is_far_tid(tid) && near.tuple_tid_valid(scan, tid);
}

static TM_Result
lock_row(Relation rel, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot, CommandId cid, LockTupleMode mode,
		 LockWaitPolicy wait_policy, uint8 flags, TM_FailureData *failure)
{
	if (tippy_is_far_tid(tid))
		return tippy_far_lock(rel, tid, slot, cid, mode, wait_policy, flags, failure);
	return near.tuple_lock(rel, tid, snapshot, slot, cid, mode, wait_policy, flags, failure);
}

static TM_Result
lock_for_write(Relation rel, ItemPointerData tid, TupleTableSlot *old, CommandId cid, LockTupleMode mode,
			   Snapshot crosscheck, bool wait, TM_FailureData *failure)
{
	TM_Result result = tippy_far_lock(rel, &tid, old, cid, mode, wait ? LockWaitBlock : LockWaitError, 0, failure);

	if (result == TM_Invisible)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("attempted to change an invisible row of \"%s\"", RelationGetRelationName(rel))));
	if (result == TM_Ok && crosscheck != InvalidSnapshot && !tippy_far_fetch(rel, &tid, crosscheck, NULL))
		return TM_Updated;
	return result;
}

static TM_Result
delete_row(Relation rel, ItemPointer tid, CommandId cid, Snapshot snapshot, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure, bool moves)
{
	TM_Result result;

	if (!tippy_is_far_tid(tid))
		return near.tuple_delete(rel, tid, cid, snapshot, crosscheck, wait, failure, moves);

	result = lock_for_write(rel, *tid, NULL, cid, LockTupleExclusive, crosscheck, wait, failure);
	if (result == TM_Ok)
		tippy_far_delete(rel, tid, cid, moves);
	return result;
}

/* The node for a row's new version, given that of the old.  Only a change of the home column moves it. */
static TippyNodeId
next_node(Relation rel, ItemPointer tid, TupleTableSlot *row, TippyNodeId node)
{
	AttrNumber home = may_send(rel) ? tippy_home_of(rel) : InvalidAttrNumber;
	Form_pg_attribute column;
	TupleTableSlot *old;
	bool changed;

	if (home == InvalidAttrNumber || tippy_row_home(rel, row) == node)
		return node;

	old = table_slot_create(rel, NULL);
	if (!fetch_version(rel, tid, SnapshotAny, old))
		elog(ERROR, "row of table \"%s\" is gone", RelationGetRelationName(rel));
	column = TupleDescAttr(RelationGetDescr(rel), home - 1);
	changed = !slot_attisnull(row, home) &&
			  (slot_attisnull(old, home) ||
			   !datumIsEqual(old->tts_values[home - 1], row->tts_values[home - 1], column->attbyval, column->attlen));
	ExecDropSingleTupleTableSlot(old);
	return changed ? tippy_row_destination(rel, row) : node;
}

static TM_Result
update_far(Relation rel, ItemPointerData tid, TupleTableSlot *row, CommandId cid, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure)
{
	TupleTableSlot *old = table_slot_create(rel, NULL);
	TM_Result result = lock_for_write(rel, tid, old, cid, LockTupleNoKeyExclusive, crosscheck, wait, failure);

	if (result == TM_Ok)
	{
		note_far_row(rel, old, row, tippy_far_node(&tid));
		tippy_far_update(rel, &tid, row, cid);
		tippy_index_skip_far(rel);
	}
	ExecDropSingleTupleTableSlot(old);
	return result;
}

/*
 * A row moves between nodes as it does between partitions: whoever was waiting
 * to change it cannot follow, and gets a serialization failure.
 */
static TM_Result
update_row(Relation rel, ItemPointer tid, TupleTableSlot *row, CommandId cid, Snapshot snapshot, Snapshot crosscheck,
		   bool wait, TM_FailureData *failure, LockTupleMode *mode, TU_UpdateIndexes *update_indexes)
{
	TippyNodeId self = tippy_in_cluster() ? tippy_map()->self : TIPPY_NO_NODE;
	TippyNodeId from = tippy_is_far_tid(tid) ? tippy_far_node(tid) : self;
	TippyNodeId to = next_node(rel, tid, row, from);
	TM_Result result;

	if (from == self && to == self)
		return near.tuple_update(rel, tid, row, cid, snapshot, crosscheck, wait, failure, mode, update_indexes);

	*mode = from == to ? LockTupleNoKeyExclusive : LockTupleExclusive;
	result = from == to ? update_far(rel, *tid, row, cid, crosscheck, wait, failure) :
						  delete_row(rel, tid, cid, snapshot, crosscheck, wait, failure, true);
	if (result == TM_Ok && to == self)
		near.tuple_insert(rel, row, cid, 0, NULL);
	else if (result == TM_Ok && from != to)
		insert_at(rel, to, row, cid);
	*update_indexes = result == TM_Ok ? TU_All : TU_None;
	return result;
}

void
tippy_divert_init(void)
{
	TableAmRoutine *routine = tippy_am_routine();

	near = *routine;
	routine->tuple_insert = insert_row;
	routine->multi_insert = insert_many;
	routine->tuple_fetch_row_version = fetch_version;
	routine->index_fetch_tuple = index_fetch;
	routine->tuple_satisfies_snapshot = satisfies_snapshot;
	routine->tuple_tid_valid = tid_valid;
	routine->tuple_lock = lock_row;
	routine->tuple_delete = delete_row;
	routine->tuple_update = update_row;
}
