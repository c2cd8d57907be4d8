/*
 * rows.c
 *	  Move a span's rows, a batch at a time.
 *
 * A batch is an ordinary transaction on two nodes: it deletes rows here and inserts
 * them there, under the holder's hidden keys.  So it commits, is replicated and is
 * seen as any other is.  It fires no trigger and checks no row, but its unique keys
 * are probed for, since a rival's probes could fall on both sides of its commit.
 *
 * A row is deleted as one that goes to another partition is.  A statement that
 * waited for it then gets 40001, rather than taking it for gone.
 *
 *		request := relation description:string row...
 *		row := key:16 bytes clock:int64 value...
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/range.h"
#include "common/compat.h"
#include "common/scope.h"
#include "move/internal.h"
#include "move/move.h"
#include "repl/demand.h"
#include "repl/entry.h"
#include "repl/repl.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

/* Writers of a batch's rows wait for it, so it is small, but worth its round trips. */
#define BATCH_ROWS 4000
#define BATCH_BYTES (4 * 1024 * 1024)

/* Less than deadlock_timeout usually is, so that a batch gives way before a user does. */
#define LOCK_PATIENCE "500ms"

/* One table's share of a pass. */
typedef struct Sweep
{
	Oid table;
	TippyRowId next;
	TippyKey last;
	TippyNodeId holder;
	TippyOrigin stored_as; /* with the holder */
	bool patient;		   /* wait for a row that is in use */
	bool moved;
	bool found; /* some row, whether it could be moved or not */
} Sweep;

void (*tippy_move_arrival_hook)(Relation rel, ItemPointer tid);
void (*tippy_move_batch_hook)(const TippyMoveBatch *batch);

/* Until the transaction ends. */
static void
limit_lock_waits(void)
{
	(void) set_config_option("lock_timeout", LOCK_PATIENCE, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

static void
give_way(Relation rel, const char *why)
{
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("could not move rows of table \"%s\" for now", RelationGetRelationName(rel)),
					errdetail_internal("%s", why)));
}

static void
insert_row(ResultRelInfo *target, EState *executor, TippyColumns *columns, TupleTableSlot *row, StringInfo request)
{
	Relation rel = target->ri_RelationDesc;
	TippyRowId id;

	pq_copymsgbytes(request, (char *) id.key.bytes, TIPPY_KEY_LEN);
	if (tippy_row_primary(&id.key) != tippy_map()->self)
		give_way(rel, "This node is no longer their destination.");

	/* Two nodes' clocks may have given one serial to two rows of a key. */
	tippy_clock_advance(pq_getmsgint64(request));
	id.serial = tippy_clock_next();

	ExecClearTuple(row);
	memset(row->tts_isnull, true, row->tts_tupleDescriptor->natts * sizeof(bool));
	for (int i = 0; i < columns->count; i++)
		row->tts_values[columns->offsets[i]] =
			tippy_wire_get_value(request, &columns->types[i], &row->tts_isnull[columns->offsets[i]]);
	tippy_copy_insert(rel, &id, id.serial, ExecStoreVirtualTuple(row));
	if (tippy_move_arrival_hook != NULL)
		tippy_move_arrival_hook(rel, &row->tts_tid);

	/* A deferred check may have seen nothing here, and will not look again. */
	if (target->ri_NumIndices > 0 && tippy_insert_index_tuples(target, row, executor, TU_All) != NIL)
		give_way(rel, "Another transaction has written a key that conflicts with one of theirs.");
}

static void
serve_rows(StringInfo request, StringInfo reply)
{
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy moved row", ALLOCSET_DEFAULT_SIZES);
	EState *executor = CreateExecutorState();
	ResultRelInfo *target = makeNode(ResultRelInfo);
	StringInfoData description;
	TippyColumns columns;
	TupleTableSlot *row;
	TippyMoveBatch batch;
	TippyRoleScope scope;
	Relation rel;

	tippy_cluster_wait_open();
	limit_lock_waits();
	pq_copymsgbytes(request, (char *) &batch, sizeof(batch));
	if (tippy_move_batch_hook != NULL)
		tippy_move_batch_hook(&batch);
	rel = relation_open(tippy_wire_get_relation(request, RowExclusiveLock), NoLock);
	initStringInfo(&description);
	tippy_describe_table(&description, rel);
	if (!tippy_is_shared_table(rel) || pq_getmsgint(request, 4) != (uint32) description.len ||
		memcmp(pq_getmsgbytes(request, description.len), description.data, description.len) != 0)
		give_way(rel, "It is being changed.");
	tippy_repl_note_write(rel);
	tippy_demand_all_followers();

	tippy_become_owner(&scope, rel->rd_rel->relowner);
	tippy_columns_init(&columns, rel);
	row = table_slot_create(rel, NULL);
	InitResultRelInfo(target, rel, 0, NULL, 0);
	ExecOpenIndices(target, false);
	while (request->cursor < request->len)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		CHECK_FOR_INTERRUPTS();
		insert_row(target, executor, &columns, row, request);
		ExecClearTuple(row);
		ResetPerTupleExprContext(executor);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	ExecCloseIndices(target);
	ExecDropSingleTupleTableSlot(row);
	FreeExecutorState(executor);
	tippy_scope_end(&scope);
	relation_close(rel, NoLock);
}

static void
begin_request(StringInfo request, Relation rel, TippyNodeId taker, TippyMoveBatch *batch)
{
	const TippyMap *map = tippy_map();
	StringInfoData description;

	initStringInfo(&description);
	tippy_describe_table(&description, rel);
	initStringInfo(request);
	*batch = (TippyMoveBatch){0, map->nodes[map->self].tenure, map->nodes[taker].tenure, map->self, taker};
	batch->serial = tippy_clock_next();
	pq_sendbytes(request, (const char *) batch, sizeof(*batch));
	tippy_wire_put_relation(request, RelationGetRelid(rel));
	pq_sendint32(request, description.len);
	pq_sendbytes(request, description.data, description.len);
}

/* Delete the row, in its newest version, which is left in the slot. */
static bool
take_row(Relation rel, TupleTableSlot *row, const TippyRowId *id, bool wait)
{
	CommandId command = GetCurrentCommandId(true);
	ItemPointerData tid = row->tts_tid;
	TM_FailureData failure;
	TippyRowId locked;
	uint64 clock;

	if (table_tuple_lock(rel, &tid, GetActiveSnapshot(), row, command, LockTupleExclusive,
						 wait ? LockWaitBlock : LockWaitSkip, TUPLE_LOCK_FLAG_FIND_LAST_VERSION, &failure) != TM_Ok)
		return false;

	/* An update of its home column may have taken it out of the span. */
	tippy_slot_identity(row, &locked, &clock);
	if (memcmp(&locked, id, sizeof(locked)) != 0)
		return false;

	slot_getallattrs(row);
	tid = row->tts_tid;
	if (table_tuple_delete(rel, &tid, command, GetActiveSnapshot(), InvalidSnapshot, true, &failure, true) != TM_Ok)
		elog(ERROR, "could not delete a locked row of table \"%s\"", RelationGetRelationName(rel));
	return true;
}

static void
put_row(StringInfo request, const Sweep *sweep, TippyColumns *columns, TupleTableSlot *row)
{
	TippyRowId id;
	uint64 clock;

	tippy_slot_identity(row, &id, &clock);
	id.key = tippy_key_make(sweep->stored_as, tippy_key_counter(&id.key));
	pq_sendbytes(request, (const char *) id.key.bytes, TIPPY_KEY_LEN);
	pq_sendint64(request, clock);
	for (int i = 0; i < columns->count; i++)
		tippy_wire_put_value(request, &columns->types[i], row->tts_values[columns->offsets[i]],
							 row->tts_isnull[columns->offsets[i]]);
}

/* Take the next rows into a request, and return how many.  "more" is set if the batch was full. */
static int
gather(Sweep *sweep, Relation rel, TippyNodeId taker, StringInfo request, bool *more)
{
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy moved row", ALLOCSET_DEFAULT_SIZES);
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TippyStoreScan *scan = tippy_range_begin(rel, &sweep->next, &sweep->last);
	TippyColumns columns;
	int count = 0;

	tippy_columns_init(&columns, rel);
	while (!*more && tippy_range_next(scan, rel, GetActiveSnapshot(), row))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);
		uint64 clock;

		sweep->found = true;
		tippy_slot_identity(row, &sweep->next, &clock);
		if (take_row(rel, row, &sweep->next, sweep->patient && count == 0))
		{
			put_row(request, sweep, &columns, row);
			tippy_unique_note_far_row(rel, NULL, row, false, taker);
			*more = ++count == BATCH_ROWS || request->len >= BATCH_BYTES;
		}
		ExecClearTuple(row);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	tippy_store_scan_end(scan);
	ExecDropSingleTupleTableSlot(row);
	return count;
}

/* Returns true if there may be more rows after the batch. */
static bool
move_batch(Sweep *sweep)
{
	TippyUniqueScope unique;
	StringInfoData request;
	volatile int count = 0;
	TippyMoveBatch batch;
	TippyRoleScope scope;
	bool more = false;
	Relation rel;
	int bytes;

	tippy_mover_begin();
	limit_lock_waits();
	rel = try_relation_open(sweep->table, RowExclusiveLock);
	if (rel == NULL || !tippy_is_shared_table(rel))
	{
		if (rel != NULL)
			relation_close(rel, NoLock);
		tippy_mover_commit();
		return false;
	}

	/* A snapshot from before the lock would not see the rows of a table that was rewritten meanwhile. */
	PushActiveSnapshot(GetTransactionSnapshot());
	tippy_demand_all_followers();
	tippy_cluster_wait_open();
	begin_request(&request, rel, tippy_map()->nodes[sweep->holder].host, &batch);
	tippy_become_owner(&scope, rel->rd_rel->relowner);
	tippy_unique_enter(&unique, TIPPY_UNIQUE_CHECK);
	PG_TRY();
	{
		count = gather(sweep, rel, tippy_map()->nodes[sweep->holder].host, &request, &more);
	}
	PG_FINALLY();
	{
		tippy_unique_leave(&unique);
	}
	PG_END_TRY();
	tippy_scope_end(&scope);

	if (count > 0 && tippy_move_batch_hook != NULL)
		tippy_move_batch_hook(&batch);
	CommandCounterIncrement();
	if (count > 0)
		tippy_call(TIPPY_NODE_BIT(tippy_map()->nodes[sweep->holder].host), "move.rows", &request, NULL);
	tippy_unique_check(&unique);
	bytes = request.len;
	relation_close(rel, NoLock);
	PopActiveSnapshot();
	tippy_mover_commit();

	if (count > 0)
		tippy_progress_add(count, bytes);
	sweep->moved |= count > 0;
	return more;
}

/*
 * Pass once over all tables.  Returns false if there was no row of the span to be found.
 *
 * Rows that are in use are passed over, until a pass has moved none; that sets "patient".
 * The next then waits for them, though only with a batch that holds no locks yet.
 */
bool
tippy_move_rows(const TippyRecords *records, const TippySpan *span, bool *patient)
{
	TippyOrigin stored_as = tippy_stored_origin(records, span->origin, span->giver);
	MemoryContext caller = CurrentMemoryContext;
	bool found = false;
	bool moved = false;
	List *tables;
	ListCell *cell;

	tippy_mover_begin();
	MemoryContextSwitchTo(caller);
	tables = tippy_shared_tables();
	tippy_mover_commit();

	foreach (cell, tables)
	{
		Sweep sweep = {
			.table = lfirst_oid(cell),
			.next.key = tippy_key_make(stored_as, span->first),
			.last = tippy_key_make(stored_as, span->end - 1),
			.holder = span->holder,
			.patient = *patient,
			.stored_as = tippy_stored_origin(records, span->origin, span->holder),
		};

		while (move_batch(&sweep))
			;
		found |= sweep.found;
		moved |= sweep.moved;
	}
	list_free(tables);
	*patient = !moved;
	return found && tippy_still_hosts(records, span->giver);
}

void
tippy_rows_init(void)
{
	tippy_call_register_internal("move.rows", serve_rows);
}
