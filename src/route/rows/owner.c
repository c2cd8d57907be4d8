/*
 * owner.c
 *	  Lock, fetch and write this node's rows by TID, for another node's executor.
 *
 * That executor fires the triggers and checks the constraints and policies.  The
 * requests, in the terms of wire.h, image.c and claims.c:
 *
 *		reach	viewpoint, claims, operations:
 *				TABLE relation | FETCH_* tid | LOCK tid, int8 mode, wait policy, flags
 *		write	viewpoint, int32 the caller's command, claims, operations:
 *				TABLE relation | INSERT row | UPDATE tid, row | DELETE tid | MOVE_AWAY tid
 *
 * "write" answers with the header of each new row.  "reach" answers as many of
 * its operations as fit, each with:
 *
 *		for LOCK, int8 TM_Result, int8 traversed, tid successor, int32 cmax
 *		int8 found; if so int8 own, int8 visible, header, row
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/compat.h"
#include "common/watch.h"
#include "repl/repl.h"
#include "route/access/claims.h"
#include "route/rows/image.h"
#include "route/rows/owner.h"
#include "route/snapshot/snapshot.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

#define LARGEST_REPLY (8 * 1024 * 1024)

typedef struct Table
{
	Relation rel;
	TippyWireType *types;
	TupleTableSlot *old;
	TupleTableSlot *row;
	ResultRelInfo *indexes; /* NULL until a row is written */
} Table;

typedef struct Work
{
	EState *estate; /* its context holds the tables */
	List *tables;
	Table *table;
} Work;

/* Performs one operation, and says whether to go on. */
typedef bool (*Operation)(Work *work, char operation, StringInfo in, StringInfo reply);

/* For each command of this transaction, the caller's that it served; see callers_command(). */
static List *callers_commands;
static TippyWatch watch;

static void
switch_table(Work *work, StringInfo in, LOCKMODE mode)
{
	Oid relid = tippy_wire_get_relation(in, mode);
	MemoryContext caller;
	ListCell *cell;

	foreach (cell, work->tables)
	{
		work->table = lfirst(cell);
		if (RelationGetRelid(work->table->rel) == relid)
			return;
	}

	caller = MemoryContextSwitchTo(work->estate->es_query_cxt);
	work->table = palloc0(sizeof(Table));
	work->table->rel = table_open(relid, NoLock);
	if (!tippy_is_shared_table(work->table->rel))
		elog(ERROR, "another node asked for a row of \"%s\", which is not shared", get_rel_name(relid));
	work->table->types = tippy_image_types(RelationGetDescr(work->table->rel));
	work->table->old = table_slot_create(work->table->rel, &work->estate->es_tupleTable);
	work->table->row = table_slot_create(work->table->rel, &work->estate->es_tupleTable);
	work->tables = lappend(work->tables, work->table);
	MemoryContextSwitchTo(caller);
}

static void
perform_all(Operation perform, LOCKMODE mode, StringInfo in, StringInfo reply)
{
	Work work = {.estate = CreateExecutorState()};
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(work.estate));
	ListCell *cell;

	tippy_claims_check(in);
	while (in->cursor < in->len)
	{
		char operation = (char) pq_getmsgbyte(in);

		CHECK_FOR_INTERRUPTS();
		ResetPerTupleExprContext(work.estate);
		if (operation == TIPPY_FAR_OP_TABLE)
			switch_table(&work, in, mode);
		else if (work.table == NULL)
			elog(ERROR, "another node named no table");
		else if (!perform(&work, operation, in, reply))
			break;
	}
	MemoryContextSwitchTo(caller);

	ExecResetTupleTable(work.estate->es_tupleTable, false);
	foreach (cell, work.tables)
	{
		Table *table = lfirst(cell);

		if (table->indexes)
			ExecCloseIndices(table->indexes);
		table_close(table->rel, NoLock);
	}
	FreeExecutorState(work.estate);
}

/* Statements that were sent whole are not listed, and no caller's command has this number. */
static CommandId
callers_command(CommandId ours)
{
	return ours < (CommandId) list_length(callers_commands) ? (CommandId) list_nth_int(callers_commands, (int) ours) :
															  InvalidCommandId;
}

static void
note_callers_command(CommandId callers)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

	tippy_watch_arm(watch);
	while ((CommandId) list_length(callers_commands) < GetCurrentCommandId(true))
		callers_commands = lappend_int(callers_commands, (int) InvalidCommandId);
	callers_commands = lappend_int(callers_commands, (int) callers);
	MemoryContextSwitchTo(caller);
}

static void
check_primary(Table *table)
{
	TippyRowId id;
	uint64 clock;

	tippy_slot_identity(table->old, &id, &clock);
	if (!tippy_placement->is_primary(&id.key))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("a row of \"%s\" now lives on another node", RelationGetRelationName(table->rel)),
						errhint("The transaction might succeed if retried.")));
}

static bool
lock_row(Table *table, ItemPointer tid, StringInfo in, StringInfo reply)
{
	LockTupleMode mode = pq_getmsgbyte(in);
	LockWaitPolicy wait_policy = pq_getmsgbyte(in);
	uint8 flags = pq_getmsgbyte(in);
	TM_FailureData failure = {0};
	TM_Result result = table_tuple_lock(table->rel, tid, GetActiveSnapshot(), table->old, GetActiveSnapshot()->curcid,
										mode, wait_policy, flags, &failure);

	pq_sendint8(reply, result);
	pq_sendint8(reply, failure.traversed);
	tippy_image_put_tid(reply, &failure.ctid);
	pq_sendint32(reply, result == TM_SelfModified ? callers_command(failure.cmax) : InvalidCommandId);
	return !TTS_EMPTY(table->old);
}

static bool
fetch_row(Table *table, ItemPointer tid, char operation)
{
	Snapshot snapshot = operation == TIPPY_FAR_OP_FETCH_ANY	 ? SnapshotAny :
						operation == TIPPY_FAR_OP_FETCH_SELF ? SnapshotSelf :
															   GetActiveSnapshot();

	if (operation == TIPPY_FAR_OP_FETCH_LATEST)
	{
		TableScanDesc scan = table_beginscan_tid(table->rel, snapshot);

		table_tuple_get_latest_tid(scan, tid);
		table_endscan(scan);
	}
	return table_tuple_fetch_row_version(table->rel, tid, snapshot, table->old);
}

void
tippy_owner_put_row(StringInfo reply, Relation rel, TippyWireType *types, TupleTableSlot *row)
{
	bool isnull;
	bool own;

	pq_sendint8(reply, row != NULL);
	if (row == NULL)
		return;
	own = TransactionIdIsCurrentTransactionId(
		DatumGetTransactionId(slot_getsysattr(row, MinTransactionIdAttributeNumber, &isnull)));
	pq_sendint8(reply, own);
	pq_sendint8(reply, own || table_tuple_satisfies_snapshot(rel, row, GetActiveSnapshot()));
	tippy_image_put_header(reply, row);
	tippy_image_put_row(reply, types, row, NULL);
}

static bool
reach_row(Work *work, char operation, StringInfo in, StringInfo reply)
{
	Table *table = work->table;
	ItemPointerData tid = tippy_image_get_tid(in);
	bool found = operation == TIPPY_FAR_OP_LOCK ? lock_row(table, &tid, in, reply) : fetch_row(table, &tid, operation);

	if (found)
		check_primary(table);
	tippy_owner_put_row(reply, table->rel, table->types, found ? table->old : NULL);
	ExecClearTuple(table->old);
	return reply->len < LARGEST_REPLY;
}

static void
serve_reach(StringInfo in, StringInfo reply)
{
	StringInfoData viewpoint = tippy_viewpoint_get(in);

	tippy_cluster_wait_open();
	tippy_viewpoint_push(&viewpoint, false);
	perform_all(reach_row, RowShareLock, in, reply);
	PopActiveSnapshot();

	/* A lock follows its row past any snapshot. */
	tippy_repl_wait_visible();
}

static void
index_row(Work *work, TU_UpdateIndexes which)
{
	Table *table = work->table;

	if (table->indexes == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(work->estate->es_query_cxt);

		table->indexes = makeNode(ResultRelInfo);
		InitResultRelInfo(table->indexes, table->rel, 0, NULL, 0);
		ExecOpenIndices(table->indexes, false);
		MemoryContextSwitchTo(caller);
	}

	/* The caller sees to deferrable constraints. */
	if (which != TU_None)
		(void) tippy_insert_index_tuples(table->indexes, table->row, work->estate, which);
}

static bool
write_row(Work *work, char operation, StringInfo in, StringInfo reply)
{
	Table *table = work->table;
	Relation rel = table->rel;
	CommandId cid = GetCurrentCommandId(true);
	TU_UpdateIndexes indexes = TU_All;
	TM_Result result = TM_Ok;
	TM_FailureData failure;
	LockTupleMode mode;
	ItemPointerData tid;

	if (operation != TIPPY_FAR_OP_INSERT)
		tid = tippy_image_get_tid(in);
	if (operation == TIPPY_FAR_OP_UPDATE && !table_tuple_fetch_row_version(rel, &tid, SnapshotAny, table->old))
		elog(ERROR, "locked row of table \"%s\" is gone", RelationGetRelationName(rel));
	if (operation == TIPPY_FAR_OP_INSERT || operation == TIPPY_FAR_OP_UPDATE)
		ExecForceStoreHeapTuple(
			tippy_image_get_row(in, table->types, RelationGetDescr(rel), TTS_EMPTY(table->old) ? NULL : table->old),
			table->row, false);

	if (operation == TIPPY_FAR_OP_INSERT)
		table_tuple_insert(rel, table->row, cid, 0, NULL);
	else if (operation == TIPPY_FAR_OP_UPDATE)
		result = table_tuple_update(rel, &tid, table->row, cid, GetActiveSnapshot(), InvalidSnapshot, true, &failure,
									&mode, &indexes);
	else
		result = table_tuple_delete(rel, &tid, cid, GetActiveSnapshot(), InvalidSnapshot, true, &failure,
									operation == TIPPY_FAR_OP_MOVE_AWAY);
	if (result != TM_Ok)
		elog(ERROR, "could not write a locked row of table \"%s\": %d", RelationGetRelationName(rel), result);

	if (!TTS_EMPTY(table->row))
	{
		index_row(work, indexes);
		tippy_image_put_header(reply, table->row);
	}
	ExecClearTuple(table->row);
	ExecClearTuple(table->old);
	return true;
}

static void
serve_write(StringInfo in, StringInfo reply)
{
	StringInfoData viewpoint = tippy_viewpoint_get(in);

	tippy_cluster_wait_open();
	tippy_viewpoint_push(&viewpoint, true);
	note_callers_command(pq_getmsgint(in, 4));

	/* The caller has noted the keys that need a check on other nodes. */
	tippy_unique_ignores_rows = true;
	PG_TRY();
	{
		perform_all(write_row, RowExclusiveLock, in, reply);
	}
	PG_FINALLY();
	{
		tippy_unique_ignores_rows = false;
	}
	PG_END_TRY();
	PopActiveSnapshot();
}

static void
on_transaction_event(XactEvent event)
{
	callers_commands = NIL;
}

void
tippy_owner_init(void)
{
	tippy_call_register("reach", serve_reach);
	tippy_call_register("write", serve_write);
	tippy_watch_events(&watch, on_transaction_event);
}
