/*
 * capture.c
 *	  Note which rows of the views' tables change, and forget that in time.
 *
 * A write of a primary row adds its identity and its place to the queue, in the
 * writer's transaction.  That costs the same whatever the views make of the row.
 * It is done around the access method, which no kind of statement gets past.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "utils/guc.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "am/am.h"
#include "common/compat.h"
#include "common/watch.h"
#include "common/scratch.h"
#include "move/move.h"
#include "repl/repl.h"
#include "view/capture.h"
#include "view/catalog.h"
#include "view/moves.h"
#include "view/position.h"
#include "view/shared.h"
#include "view/state.h"

#define TRIM_BATCH 50000

typedef struct KnownTable
{
	Oid relid;
	bool watched;
} KnownTable;

static int retention_seconds;
static TableAmRoutine next;

/* What is known as of one generation of the catalogs.  The table is NULL if the database has no views. */
static uint64 known_generation;
static HTAB *known_tables;

static bool wakes;
static bool has_queued;
static TippyWatch watch;

static bool
look_up_watched(Oid relid)
{
	while (known_generation != tippy_view_generation)
	{
		uint64 generation = tippy_view_generation;
		HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(KnownTable)};

		hash_destroy(known_tables);
		known_tables = NULL;
		if (tippy_all_views() != NIL)
			known_tables = hash_create("tippy watched tables", 16, &options, HASH_ELEM | HASH_BLOBS);
		known_generation = generation;
	}
	if (known_tables != NULL)
	{
		KnownTable *table = hash_search(known_tables, &relid, HASH_FIND, NULL);

		if (table == NULL)
		{
			bool watched = tippy_views_over(relid) != NIL;

			table = hash_search(known_tables, &relid, HASH_ENTER, NULL);
			table->watched = watched;
		}
		return table->watched;
	}
	return false;
}

static inline bool
is_watched(Relation rel)
{
	if (likely(known_tables == NULL && known_generation == tippy_view_generation))
		return false;
	return look_up_watched(RelationGetRelid(rel));
}

static TippyRowId
identity_at(Relation rel, ItemPointer tid)
{
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TippyRowId id;
	uint64 clock;

	if (!next.tuple_fetch_row_version(rel, tid, SnapshotAny, row))
		elog(ERROR, "row that was just written to table \"%s\" is gone", RelationGetRelationName(rel));
	tippy_slot_identity(row, &id, &clock);
	ExecDropSingleTupleTableSlot(row);
	return id;
}

/* Queue a version, and the one that it replaces if that was another row's.  "old" may be NULL. */
static void
enqueue(Relation rel, ItemPointer tid, ItemPointer old)
{
	MemoryContext caller = tippy_enter_scratch();
	TippyBook *queue = tippy_queue_open(RowExclusiveLock, NULL);
	TippyQueued change = {U64FromFullTransactionId(GetTopFullTransactionId()), GetCurrentTimestamp(),
						  identity_at(rel, tid), RelationGetRelid(rel), *tid};

	tippy_queue_insert(queue, &change);
	if (old != NULL)
	{
		TippyRowId new_id = change.id;

		change.id = identity_at(rel, old);
		change.tid = *old;
		if (memcmp(&change.id, &new_id, sizeof(new_id)) != 0)
			tippy_queue_insert(queue, &change);
	}
	tippy_book_close(queue);
	tippy_watch_arm(watch);
	wakes = has_queued = true;
	tippy_leave_scratch(caller);
}

static void
note_insertion(Relation rel, ItemPointer tid)
{
	if (is_watched(rel))
		enqueue(rel, tid, NULL);
}

static void
insert_row(Relation rel, TupleTableSlot *row, CommandId cid, int options, BulkInsertState bulk)
{
	next.tuple_insert(rel, row, cid, options, bulk);
	note_insertion(rel, &row->tts_tid);
}

static void
insert_many(Relation rel, TupleTableSlot **rows, int count, CommandId cid, int options, BulkInsertState bulk)
{
	next.multi_insert(rel, rows, count, cid, options, bulk);
	for (int i = 0; i < count; i++)
		note_insertion(rel, &rows[i]->tts_tid);
}

static void
insert_speculative(Relation rel, TupleTableSlot *row, CommandId cid, int options, BulkInsertState bulk, uint32 token)
{
	next.tuple_insert_speculative(rel, row, cid, options, bulk, token);
	note_insertion(rel, &row->tts_tid);
}

static TM_Result
update_row(Relation rel, ItemPointer tid, TupleTableSlot *row, CommandId cid, Snapshot snapshot, Snapshot crosscheck,
		   bool wait, TM_FailureData *failure, LockTupleMode *lockmode, TU_UpdateIndexes *update_indexes)
{
	ItemPointerData old = *tid;
	TM_Result result =
		next.tuple_update(rel, tid, row, cid, snapshot, crosscheck, wait, failure, lockmode, update_indexes);

	if (result == TM_Ok && is_watched(rel))
		enqueue(rel, &row->tts_tid, &old);
	return result;
}

static TM_Result
delete_row(Relation rel, ItemPointer tid, CommandId cid, Snapshot snapshot, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure, bool changing_partition)
{
	TM_Result result = next.tuple_delete(rel, tid, cid, snapshot, crosscheck, wait, failure, changing_partition);

	if (result == TM_Ok && is_watched(rel))
		enqueue(rel, tid, NULL);
	return result;
}

void
tippy_capture_wake_at_commit(void)
{
	tippy_watch_arm(watch);
	wakes = true;
}

/* By this phase the transaction is visible, has sent its invalidations and holds no locks. */
static void
after_transaction(bool committed)
{
	if (!wakes)
		return;

	/* The feeds could only wait for the followers too, and would take processor time from them. */
	if (committed)
	{
		(void) tippy_repl_wait_commit();
		(void) tippy_views_wake(has_queued);
	}
	wakes = has_queued = false;
}

void
tippy_capture_note_reader(Oid view, TippyNodeId node, uint64 xid)
{
	TippyBook *state = tippy_state_open(RowExclusiveLock, SnapshotSelf);

	tippy_mark_set(state, view, TIPPY_PART_READER, node, &xid, sizeof(xid));
	tippy_book_close(state);
}

static uint64
oldest_needed(TippyBook *state, List *views, TippyNodeSet readers)
{
	uint64 oldest = PG_INT64_MAX;
	ListCell *cell;

	foreach (cell, views)
		foreach_node_id (node, readers)
		{
			uint64 needed = tippy_mark_number(state, lfirst_oid(cell), TIPPY_PART_READER, node);

			oldest = Min(oldest, needed);
		}
	return oldest;
}

/* Nothing goes that a running transaction precedes, so a reader that has just caught up is never too late. */
static TippyTrimmed
trim_table(TippyBook *queue, TippyBook *state, Oid relid, TippyNodeSet readers)
{
	List *views = tippy_views_over(relid);
	uint64 needed = oldest_needed(state, views, readers);
	uint64 running = tippy_widen_xid(queue->snapshot->xmin);
	TimestampTz expired = GetCurrentTimestamp() - retention_seconds * USECS_PER_SEC;
	SysScanDesc scan = tippy_queue_scan(queue, relid, 0, PG_INT64_MAX);
	uint64 trimmed = 0;
	int count = 0;
	HeapTuple tuple;

	while ((tuple = tippy_book_next(scan)) != NULL)
	{
		const TippyQueued *change = (TippyQueued *) GETSTRUCT(tuple);

		if (count == TRIM_BATCH || change->xid >= running || (change->xid >= needed && change->written_at > expired))
		{
			systable_endscan_ordered(scan);
			break;
		}
		trimmed = change->xid;
		count++;
		simple_heap_delete(queue->rel, &tuple->t_self);
	}

	if (views != NIL && trimmed > tippy_mark_number(state, relid, TIPPY_PART_TRIMMED, 0))
		tippy_mark_set(state, relid, TIPPY_PART_TRIMMED, 0, &trimmed, sizeof(trimmed));
	return tuple == NULL ? TIPPY_TRIMMED_ALL : count == TRIM_BATCH ? TIPPY_TRIMMED_SOME : TIPPY_TRIMMED_ENOUGH;
}

TippyTrimmed
tippy_capture_trim(TippyNodeSet readers)
{
	Snapshot snapshot = RegisterSnapshot(GetTransactionSnapshot());
	TippyBook *queue = tippy_queue_open(RowExclusiveLock, snapshot);
	TippyBook *state = tippy_state_open(RowExclusiveLock, snapshot);
	TippyTrimmed result = TIPPY_TRIMMED_ALL;

	for (Oid relid = InvalidOid; OidIsValid(relid = tippy_queue_next_table(queue, relid));)
	{
		TippyTrimmed trimmed = trim_table(queue, state, relid, readers);

		result = Max(result, trimmed);
	}
	for (Oid owner = InvalidOid; OidIsValid(owner = tippy_state_next_owner(state, owner));)
		if (!tippy_is_view_relation(owner) && tippy_views_over(owner) == NIL &&
			!tippy_state_clear(state, owner, TIPPY_PART_TRIMMED, TRIM_BATCH))
			result = TIPPY_TRIMMED_SOME;

	tippy_book_close(state);
	tippy_book_close(queue);
	UnregisterSnapshot(snapshot);
	return result;
}

int
tippy_capture_recheck_ms(void)
{
	return Min(retention_seconds, 10) * 1000;
}

void
tippy_capture_init(void)
{
	TableAmRoutine *routine = tippy_am_routine();

	DefineCustomIntVariable("tippy.view_retention", "How long changes are kept for a view that has not applied them.",
							NULL, &retention_seconds, 3600, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S, NULL, NULL, NULL);

	next = *routine;
	routine->tuple_insert = insert_row;
	routine->multi_insert = insert_many;
	routine->tuple_insert_speculative = insert_speculative;
	routine->tuple_update = update_row;
	routine->tuple_delete = delete_row;
	tippy_move_arrival_hook = note_insertion;
	tippy_move_batch_hook = tippy_moves_note;
	tippy_watch_release(&watch, after_transaction);
}
