/*
 * feed.c
 *	  Turn the queue into batches of rows.
 *
 * A batch has the rows that were queued by the transactions which a new snapshot
 * sees and the last one did not, as that snapshot sees them.  So transactions
 * arrive whole, in whatever order they took their xids.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/hashfn.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/wire.h"
#include "repl/repl.h"
#include "view/attempt.h"
#include "view/definition.h"
#include "view/feed.h"
#include "view/moves.h"
#include "view/position.h"
#include "view/state.h"

#define MESSAGE_SIZE (256 * 1024)

/* How much of an input a batch has. */
typedef enum Extent
{
	EXTENT_CHANGES,
	EXTENT_INHERITED, /* the changes of this node's own shards, and all rows of those that it serves for others */
	EXTENT_WHOLE
} Extent;

/* A batch in the making. */
typedef struct Batch
{
	TippyFeed *feed;
	bool in_cluster;
	Snapshot snapshot;
	MemoryContext scratch;
	StringInfoData message;
	bool has_content;

	/* The table that is being read; the slot is NULL until a row of it is. */
	int input;
	Extent extent;
	const TippyInput *columns;
	Relation rel;
	BlockNumber nblocks;
	TupleTableSlot *row;
	AttrNumber *attnums;
	TippyWireType *types;
} Batch;

void
tippy_feed_begin_message(StringInfo message, TippyFeedKind kind, uint32 number)
{
	resetStringInfo(message);
	pq_sendint8(message, kind);
	pq_sendint32(message, number);
}

void
tippy_feed_put_failure(StringInfo message, uint32 number, const ErrorData *error)
{
	tippy_feed_begin_message(message, TIPPY_FEED_FAILURE, number);
	pq_sendint32(message, error->sqlerrcode);
	tippy_wire_put_string(message, error->message);
}

static void
flush_message(Batch *batch)
{
	if (batch->message.len > 0)
		batch->feed->send(&batch->message);
	resetStringInfo(&batch->message);
}

/* A partition has its parent's columns under the same names. */
static void
prepare_rows(Batch *batch)
{
	const TippyInput *input = batch->columns;
	ListCell *cell;

	batch->row = table_slot_create(batch->rel, NULL);
	batch->nblocks = RelationGetNumberOfBlocks(batch->rel);
	batch->attnums = palloc(input->stored->natts * sizeof(AttrNumber));
	batch->types = palloc(input->stored->natts * sizeof(TippyWireType));
	foreach (cell, input->attnums)
	{
		int i = foreach_current_index(cell);
		Form_pg_attribute column = TupleDescAttr(input->stored, i);

		batch->attnums[i] =
			get_attnum(RelationGetRelid(batch->rel), get_attname(input->relid, (AttrNumber) lfirst_int(cell), false));
		tippy_wire_type(&batch->types[i], column->atttypid, column->atttypmod);
	}
}

static TippyNodeId
holder_of(const Batch *batch, const TippyRowId *id)
{
	return batch->in_cluster ? tippy_row_holder(tippy_records(), &id->key) : 0;
}

/* Does the batch have only the changes of such a row?  Those of shards that this node has handed on are void. */
static bool
is_told_by_queue(const Batch *batch, const TippyRowId *id)
{
	return batch->extent == EXTENT_INHERITED ? holder_of(batch, id) == tippy_map()->self :
											   batch->extent == EXTENT_CHANGES;
}

/* If the row is present, it is in the batch's slot. */
static void
put_row(Batch *batch, const TippyRowId *id, bool present)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->scratch);
	StringInfo out = &batch->message;
	TippyNodeId holder = holder_of(batch, id);

	if (out->len == 0)
	{
		tippy_feed_begin_message(out, TIPPY_FEED_ROWS, batch->feed->number);
		pq_sendint8(out, batch->input);
	}
	pq_sendbytes(out, (const char *) id->key.bytes, TIPPY_KEY_LEN);
	pq_sendint64(out, id->serial);
	pq_sendint8(out, Max(holder, 0));
	pq_sendint8(out, present);
	for (int i = 0; present && i < batch->columns->stored->natts; i++)
	{
		bool isnull;
		Datum value = slot_getattr(batch->row, batch->attnums[i], &isnull);

		tippy_wire_put_value(out, &batch->types[i], value, isnull);
	}
	ExecClearTuple(batch->row);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(batch->scratch);

	batch->has_content = true;
	if (out->len >= MESSAGE_SIZE)
		flush_message(batch);
}

/* A version that is not visible was replaced, and whoever did that has queued the row too. */
static bool
put_change(const TippyQueued *change, void *argument)
{
	Batch *batch = argument;
	ItemPointerData tid = change->tid;
	bool present;

	if (!is_told_by_queue(batch, &change->id))
		return true;
	if (batch->row == NULL)
		prepare_rows(batch);
	present = ItemPointerGetBlockNumber(&tid) < batch->nblocks &&
			  table_tuple_fetch_row_version(batch->rel, &tid, batch->snapshot, batch->row);
	if (present)
	{
		TippyRowId id;
		uint64 clock;

		tippy_slot_identity(batch->row, &id, &clock);
		present = memcmp(&id, &change->id, sizeof(id)) == 0;
	}
	put_row(batch, &change->id, present);
	batch->feed->newest_xid = Max(batch->feed->newest_xid, change->xid);
	return true;
}

static void
put_table(Batch *batch)
{
	TableScanDesc scan = table_beginscan(batch->rel, batch->snapshot, 0, NULL);

	prepare_rows(batch);
	while (table_scan_getnextslot(scan, ForwardScanDirection, batch->row))
	{
		TippyRowId id;
		uint64 clock;

		CHECK_FOR_INTERRUPTS();
		tippy_slot_identity(batch->row, &id, &clock);
		if (!is_told_by_queue(batch, &id))
			put_row(batch, &id, true);
	}
	table_endscan(scan);
}

/* The rows of a node that has left have all moved away, and none of its own will say so. */
static void
announce_whole(Batch *batch)
{
	const TippyMap *map = batch->in_cluster ? tippy_map() : NULL;
	TippyNodeSet holders = map != NULL ? tippy_hosted_by(map, map->self) | ~map->admitted : PG_UINT64_MAX;

	if (map != NULL && batch->extent == EXTENT_INHERITED)
		holders &= ~TIPPY_NODE_BIT(map->self);
	tippy_feed_begin_message(&batch->message, TIPPY_FEED_WHOLE, batch->feed->number);
	pq_sendint8(&batch->message, batch->input);
	pq_sendint64(&batch->message, holders);
	flush_message(batch);
	batch->has_content = true;
	batch->feed->newest_xid = tippy_widen_xid(batch->snapshot->xmax) - 1;
}

/* What must stay the same for this node's queue to cover its own shards.  It loses those only with its epoch. */
static uint64
node_token(bool in_cluster)
{
	uint64 token = GetSystemIdentifier();

	if (in_cluster)
	{
		const TippyNode *self = &tippy_map()->nodes[tippy_map()->self];

		token = hash_combine64(token, GetWALInsertionTimeLine());
		token = hash_combine64(token, self->epoch);
		token = hash_combine64(token, self->host == tippy_map()->self);
	}
	return token;
}

/* TRUNCATE and rewrites change a table's file.  A partition that was detached meanwhile has queued nothing. */
static uint64
table_token(uint64 token, Relation rel)
{
	List *links = tippy_links_to_parents(RelationGetRelid(rel));

	token = hash_combine64(token, RelationGetRelid(rel));
	token = hash_combine64(token, rel->rd_rel->relfilenode);
	while (links != NIL)
	{
		HeapTuple link = linitial(links);

		token = hash_combine64(token, HeapTupleHeaderGetRawXmin(link->t_data));
		links = list_concat(list_delete_first(links), tippy_links_to_parents(tippy_link_parent(link)));
	}
	return token;
}

static List *
open_tables(const TippyInput *input)
{
	List *tables = NIL;
	ListCell *cell;

	tippy_view_lock(input->relid, AccessShareLock);
	foreach (cell, tippy_input_tables(input))
	{
		tippy_view_lock(lfirst_oid(cell), AccessShareLock);
		tables = lappend(tables, table_open(lfirst_oid(cell), NoLock));
	}
	return tables;
}

/* Whoever locks a table after the view has come to be sees it.  The others are waited for, without blocking. */
static bool
old_writers_have_ended(TippyFeed *feed, List *tables)
{
	ListCell *cell;

	foreach (cell, feed->has_listed_writers ? NIL : tables)
	{
		LOCKTAG tag;
		int count;
		VirtualTransactionId *writers;
		MemoryContext caller = MemoryContextSwitchTo(feed->context);

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, RelationGetRelid((Relation) lfirst(cell)));
		writers = GetLockConflicts(&tag, ShareLock, &count);
		for (int i = 0; i < count; i++)
			feed->old_writers = lappend(feed->old_writers, &writers[i]);
		MemoryContextSwitchTo(caller);
	}
	feed->has_listed_writers = true;

	while (feed->old_writers != NIL && VirtualXactLock(*(VirtualTransactionId *) llast(feed->old_writers), false))
		feed->old_writers = list_delete_last(feed->old_writers);
	return feed->old_writers == NIL;
}

/* A crash must not let this node issue again an xid that another node takes for done. */
static void
flush_wal(void)
{
	XLogRecPtr end = GetXLogInsertRecPtr();

	if (XLogSegmentOffset(end, wal_segment_size) == SizeOfXLogLongPHD)
		end -= SizeOfXLogLongPHD;
	else if (end % XLOG_BLCKSZ == SizeOfXLogShortPHD)
		end -= SizeOfXLogShortPHD;
	XLogFlush(end);
}

static Extent
choose_extent(const Batch *batch, List *tables, const TippyPosition *old, uint64 token)
{
	TippyBook *state = tippy_state_open(AccessShareLock, batch->snapshot);
	bool has_gap = old->xmax == 0 || old->tokens[batch->input] != token;
	ListCell *cell;

	foreach (cell, tables)
		has_gap = has_gap || tippy_mark_number(state, RelationGetRelid((Relation) lfirst(cell)), TIPPY_PART_TRIMMED,
											   0) >= old->xmin;
	tippy_book_close(state);
	return has_gap ? EXTENT_WHOLE : old->tenure != batch->feed->tenure ? EXTENT_INHERITED : EXTENT_CHANGES;
}

static bool
serves_for_others(void)
{
	return (tippy_hosted_by(tippy_map(), tippy_map()->self) & ~TIPPY_NODE_BIT(tippy_map()->self)) != 0;
}

static void
put_input(Batch *batch, List *tables, const TippyPosition *old)
{
	TippyBook *queue = tippy_queue_open(AccessShareLock, batch->snapshot);
	ListCell *cell;

	if (batch->extent != EXTENT_CHANGES)
		announce_whole(batch);
	foreach (cell, tables)
	{
		batch->rel = lfirst(cell);
		batch->row = NULL;
		if (batch->extent == EXTENT_WHOLE || (batch->extent == EXTENT_INHERITED && serves_for_others()))
			put_table(batch);
		if (batch->extent != EXTENT_WHOLE)
			tippy_position_visit(queue, RelationGetRelid(batch->rel), old, put_change, batch);
		if (batch->row != NULL)
			ExecDropSingleTupleTableSlot(batch->row);
	}
	flush_message(batch);
	tippy_book_close(queue);
}

/* The queue cannot be emptied until the reader has a position whose xmin is past all that it was sent. */
static bool
should_settle(TippyFeed *feed, uint64 xmin)
{
	return feed->told_xmin <= feed->newest_xid && xmin > feed->told_xmin && tippy_now_ms() >= feed->settles_at;
}

static void
commit_batch(Batch *batch)
{
	TippyFeed *feed = batch->feed;

	if (batch->in_cluster)
	{
		tippy_repl_wait_visible();
		tippy_repl_check_lease(true);
	}
	if (feed->is_far)
		flush_wal();

	tippy_feed_begin_message(&batch->message, TIPPY_FEED_COMMIT, feed->number);
	pq_sendint64(&batch->message, feed->barrier);
	pq_sendint32(&batch->message, feed->moves.len);
	pq_sendbytes(&batch->message, feed->moves.data, feed->moves.len);
	pq_sendbytes(&batch->message, feed->position.data, feed->position.len);
	flush_message(batch);
	feed->owes_batch = false;
	feed->told_xmin = tippy_widen_xid(batch->snapshot->xmin);
	feed->settles_at = tippy_now_ms() + TIPPY_FEED_SETTLE_MS;
}

/* The reader waits for a batch of moved rows also if none of them is the view's. */
static void
update_moves(Batch *batch)
{
	TippyBook *state = tippy_state_open(AccessShareLock, batch->snapshot);
	StringInfo told = &batch->feed->moves;
	StringInfoData moves;

	initStringInfo(&moves);
	tippy_moves_report(state, &moves);
	tippy_book_close(state);
	batch->has_content |= moves.len != told->len || memcmp(moves.data, told->data, moves.len) != 0;
	resetStringInfo(told);
	appendBinaryStringInfo(told, moves.data, moves.len);
}

static void
make_batch(Batch *batch, const TippyDefinition *definition, List **tables, const TippyPosition *old)
{
	TippyFeed *feed = batch->feed;
	uint64 tokens[TIPPY_MAX_INPUTS];

	PushActiveSnapshot(GetTransactionSnapshot());
	batch->snapshot = GetActiveSnapshot();
	batch->scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy feed row", ALLOCSET_DEFAULT_SIZES);
	initStringInfo(&batch->message);
	for (int i = 0; i < definition->ninputs; i++)
	{
		ListCell *cell;

		tokens[i] = node_token(batch->in_cluster);
		foreach (cell, tables[i])
			tokens[i] = table_token(tokens[i], lfirst(cell));
		batch->input = i;
		batch->columns = &definition->inputs[i];
		batch->extent = choose_extent(batch, tables[i], old, tokens[i]);
		put_input(batch, tables[i], old);
	}

	if (batch->in_cluster)
		update_moves(batch);
	tippy_position_encode(&feed->position, batch->snapshot, feed->tenure, tokens, definition->ninputs);
	if (batch->has_content || feed->owes_batch || should_settle(feed, tippy_widen_xid(batch->snapshot->xmin)))
		commit_batch(batch);
	if (feed->told_xmin <= feed->newest_xid)
		feed->due_at = tippy_now_ms() + TIPPY_FEED_SETTLE_MS;
	PopActiveSnapshot();
}

static void
run_feed(void *argument)
{
	TippyFeed *feed = argument;
	Batch batch = {.feed = feed, .in_cluster = tippy_in_cluster()};
	TippyPosition old = tippy_position_decode(feed->position);
	List *tables[TIPPY_MAX_INPUTS] = {NIL};
	List *all = NIL;
	TippyDefinition *definition;
	ListCell *cell;

	if (batch.in_cluster)
	{
		tippy_repl_work_for_peer();
		tippy_repl_expect_tenure(feed->tenure);
	}
	tippy_view_lock(feed->view, AccessShareLock);
	definition = tippy_view_definition(feed->view);
	for (int i = 0; i < definition->ninputs; i++)
	{
		tables[i] = open_tables(&definition->inputs[i]);
		all = list_concat(all, tables[i]);
	}

	if (old.xmax != 0 || old_writers_have_ended(feed, all))
		make_batch(&batch, definition, tables, &old);
	else
		feed->due_at = tippy_now_ms() + TIPPY_FEED_RETRY_MS;
	foreach (cell, all)
		table_close(lfirst(cell), NoLock);
}

bool
tippy_feed_is_due(const TippyFeed *feed, bool woken, uint64 barrier)
{
	return woken || barrier != feed->barrier || (feed->due_at != 0 && feed->due_at <= tippy_now_ms());
}

bool
tippy_feed_run(TippyFeed *feed, uint64 barrier)
{
	ErrorData *error;
	StringInfoData message;

	feed->owes_batch |= barrier != feed->barrier;
	feed->barrier = barrier;
	feed->due_at = 0;
	if ((error = tippy_view_attempt(run_feed, feed)) == NULL)
		return true;

	initStringInfo(&message);
	tippy_feed_put_failure(&message, feed->number, error);
	feed->send(&message);
	return false;
}

TippyFeed *
tippy_feed_create(Oid view, uint32 number, uint64 tenure, const char *position, int length,
				  void (*send)(StringInfo message))
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy feed", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyFeed *feed = palloc(sizeof(TippyFeed));

	*feed = (TippyFeed){view, number, tenure, .send = send, .context = context, .owes_batch = true, .due_at = 1};
	initStringInfo(&feed->moves);
	initStringInfo(&feed->position);
	appendBinaryStringInfo(&feed->position, position, length);
	MemoryContextSwitchTo(caller);
	return feed;
}

void
tippy_feed_destroy(TippyFeed *feed)
{
	MemoryContextDelete(feed->context);
}
