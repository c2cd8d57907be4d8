/*
 * apply.c
 *	  The worker that applies one source's log, or removes its copy.
 *
 * Several entries may share a transaction, but none is split, and the source's
 * replication origin records the position in the same commit: so each entry is
 * applied exactly once.  A snapshot is the exception.  It goes in many short
 * transactions, so as not to hold up a schema change, and starts over after a
 * crash, which is harmless since it begins by removing the source's rows.
 *
 * If the log does not fit the copy, the copy is declared void and the source
 * builds a new one.  After any other error the worker is simply started again.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "catalog/pg_replication_origin.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/waits.h"
#include "repl/copies.h"
#include "repl/reader.h"
#include "repl/repl.h"
#include "repl/state.h"

/* A transaction ends at the first chance after this many rows. */
#define BATCH_ROWS 2000
#define CLEAR_BATCH_ROWS 200000

/* Unless it is behind, apply begins no more often than this, so that small entries share a transaction. */
#define PACE_MS 10

#define TRIM_INTERVAL_MS 2000
#define IDLE_NAP_MS 2000
#define MAX_POLL_MS 100

/* What a number stands for in the current entry. */
typedef struct EntryTable
{
	StringInfoData description;
	bool superseded;
	TippyCopies *open; /* NULL until a row needs it */
} EntryTable;

PGDLLEXPORT void tippy_apply_main(Datum argument);

static TippyReplState *state;
static TippyNodeId source_id;
static TippySource *source;
static uint64 generation;
static bool removing;
static bool own_only;

static TippyEntryReader input;

static MemoryContext entry_context;
static MemoryContext row_context;
static List *entry_tables;
static bool in_snapshot;
static int64 snapshot_version;
static uint64 entry_tenure;
static bool repairing; /* see tippy_source_expect_repair() */

/* The current transaction. */
static bool holds_locks;
static uint64 batch_rows;
static XLogRecPtr batch_position;
static XLogRecPtr batch_settled;
static TimestampTz batch_commit_time;

static XLogRecPtr applied;
static XLogRecPtr settled;
static FullTransactionId committed_by;

/* Set when the transaction was given up for want of this table's lock. */
static Oid contested_table;

static TippySource
read_source(void)
{
	TippySource copy;

	SpinLockAcquire(&state->mutex);
	copy = *source;
	SpinLockRelease(&state->mutex);
	return copy;
}

/* Exit if the work has become pointless; the next worker finds out what to do instead. */
static void
check_still_wanted(void)
{
	static int64 revision_seen;
	TippyLogControl control;

	tippy_repl_worker_interrupts();
	if (read_source().generation != generation)
		proc_exit(0);

	if (!removing && tippy_map()->revision != revision_seen)
	{
		revision_seen = tippy_map()->revision;
		if (tippy_log_read_control(source_id, &control) && tippy_source_is_abandoned(source_id, &control))
			proc_exit(0);
	}
}

static void
nap(long ms)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, ms, tippy_wait_event(TIPPY_WAIT_IDLE));
	ResetLatch(MyLatch);
	check_still_wanted();
}

static void
begin_batch(void)
{
	if (!IsTransactionState())
		StartTransactionCommand();
	MemoryContextSwitchTo(row_context);
}

static void
publish_applied(void)
{
	SpinLockAcquire(&state->mutex);
	if (source->generation == generation)
	{
		source->applied = applied;
		source->settled = settled;
		source->committed_at = Max(source->committed_at, XactLastCommitEnd);
		source->committed_by = Max(source->committed_by, U64FromFullTransactionId(committed_by));
	}
	SpinLockRelease(&state->mutex);
}

/* Say whether the current transaction may hold rows; see wait_for_old_batches(). */
static void
set_holds_locks(bool holds)
{
	uint64 tenure = holds ? tippy_map()->nodes[source_id].tenure + 1 : 0;

	holds_locks = holds;
	SpinLockAcquire(&state->mutex);
	source->batch_tenure = tenure;
	SpinLockRelease(&state->mutex);
}

static void
commit_batch(void)
{
	ListCell *cell;

	if (!IsTransactionState())
		return;

	tippy_copies_close();
	foreach (cell, entry_tables)
		((EntryTable *) lfirst(cell))->open = NULL;

	/* The origin advances only with a commit record. */
	if (batch_position > applied)
		committed_by = GetTopFullTransactionId();
	replorigin_session_origin_lsn = batch_position;
	replorigin_session_origin_timestamp = batch_commit_time;
	CommitTransactionCommand();
	applied = batch_position;
	settled = batch_settled;

	/* An abort's record would advance the origin too. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	MemoryContextSwitchTo(row_context);

	set_holds_locks(false);
	batch_rows = 0;
	pgstat_report_stat(false);
}

static void
restart_batch(void)
{
	commit_batch();
	check_still_wanted();
	begin_batch();
}

/*
 * We cannot queue for the lock, since its holder may admit us meanwhile.  So the
 * deadlock detector does not see us wait, and we give up what we hold in time.
 */
static void
lock_table(Oid relid)
{
	TimestampTz start = 0;

	for (long pause = 1; !tippy_copies_try_lock(relid, !in_snapshot && !removing); pause = Min(2 * pause, MAX_POLL_MS))
	{
		if (start == 0)
			start = tippy_steady_now();
		if (holds_locks && TimestampDifferenceExceeds(start, tippy_steady_now(), DeadlockTimeout))
		{
			contested_table = relid;
			ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE), errmsg_internal("apply yields its locks")));
		}
		nap(pause);
	}
	if (!holds_locks)
		set_holds_locks(true);
}

static void
mismatch(const char *why, const char *schema, const char *name)
{
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("cannot apply rows to table \"%s.%s\"", schema, name),
					errdetail_internal("%s", why)));
}

static Oid
find_table(const char *schema, const char *name)
{
	Oid relid = get_relname_relid(name, get_namespace_oid(schema, true));

	if (!OidIsValid(relid))
		mismatch("It does not exist on this node.", schema, name);
	return relid;
}

/* Which rows are the source's is told by the map, which must so be that of the entry. */
static void
check_tenure(void)
{
	if (tippy_map()->nodes[source_id].tenure != entry_tenure)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("shards changed hands before this copy had caught up")));
}

/* A snapshot's rows fit one version of the schema, and nothing drains them. */
static void
check_snapshot_version(void)
{
	if (in_snapshot)
		check_tenure();
	if (in_snapshot && tippy_repl_schema_version() != snapshot_version)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the schema changed while a new copy was being built")));
}

static TippyCopies *
open_table(StringInfo description)
{
	const char *schema;
	const char *name;
	TippyCopies *table = in_snapshot ? NULL : tippy_copies_described(description);
	Oid relid;

	if (table != NULL)
		return table;
	description->cursor = 0;
	schema = tippy_wire_get_string(description);
	name = tippy_wire_get_string(description);
	do
	{
		relid = find_table(schema, name);
		lock_table(relid);
		check_snapshot_version();
	} while (find_table(schema, name) != relid);

	table = tippy_copies_open(relid);
	if (!tippy_is_replicated_kind(table->rel))
		mismatch("It is not a permanent tippy table on this node.", schema, name);
	if (table != tippy_copies_described(description))
		mismatch("It has other columns on this node.", schema, name);
	return table;
}

/* Another worker may be adding rows that have become our source's since it checked them. */
static void
wait_for_old_batches(void)
{
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
		for (;;)
		{
			uint64 tenure = tippy_map()->nodes[id].tenure;
			TippySource *other = &state->sources[id];
			bool is_old;

			SpinLockAcquire(&state->mutex);
			is_old = other->apply_latch != NULL && other->batch_tenure != 0 && other->batch_tenure <= tenure;
			SpinLockRelease(&state->mutex);
			if (!is_old)
				break;
			nap(MAX_POLL_MS);
		}
}

static void
clear_all_tables(void)
{
	TippyNodeSet hosted = tippy_hosted_by(tippy_map(), source_id);
	List *tables;
	ListCell *cell;

	if (hosted == 0)
		return;
	commit_batch();
	wait_for_old_batches();
	begin_batch();
	tippy_decisions_remove(NIL, hosted);
	MemoryContextSwitchTo(entry_context);
	tables = tippy_shared_tables();

	foreach (cell, tables)
	{
		bool empty = false;

		while (!empty)
		{
			restart_batch();
			lock_table(lfirst_oid(cell));
			empty = !SearchSysCacheExists1(RELOID, ObjectIdGetDatum(lfirst_oid(cell)));
			if (!empty)
			{
				TippyCopies *table = tippy_copies_open(lfirst_oid(cell));

				empty = !tippy_is_replicated_kind(table->rel) || tippy_copies_clear(table, CLEAR_BATCH_ROWS);
				check_tenure();
			}
		}
	}
	restart_batch();
}

static EntryTable *
entry_table(StringInfo body)
{
	uint32 number = pq_getmsgint(body, 4);
	MemoryContext caller = MemoryContextSwitchTo(entry_context);

	while ((uint32) list_length(entry_tables) <= number)
		entry_tables = lappend(entry_tables, palloc0(sizeof(EntryTable)));
	MemoryContextSwitchTo(caller);
	return list_nth(entry_tables, (int) number);
}

static void
define_table(StringInfo body)
{
	EntryTable *table = entry_table(body);
	MemoryContext caller = MemoryContextSwitchTo(entry_context);

	initStringInfo(&table->description);
	appendBinaryStringInfo(&table->description, body->data + body->cursor, body->len - body->cursor);
	table->open = NULL;
	MemoryContextSwitchTo(caller);
}

/* The table that an operation is about, or NULL if it is to be ignored. */
static TippyCopies *
target_table(StringInfo body)
{
	EntryTable *table = entry_table(body);

	if (table->superseded)
		return NULL;
	if (table->description.data == NULL)
		tippy_entry_damaged("a table is used before it is described");
	if (table->open == NULL)
		table->open = open_table(&table->description);
	tippy_copies_use(table->open);
	return table->open;
}

static void
read_row(TippyCopies *table, bool is_update)
{
	TupleTableSlot *row = ExecClearTuple(table->row);

	memset(row->tts_isnull, true, row->tts_tupleDescriptor->natts * sizeof(bool));
	for (int i = 0; i < table->columns.count; i++)
	{
		int offset = table->columns.offsets[i];
		StringInfoData body;
		TippyOperation kind = tippy_entry_read(&input, &body, true);

		if (kind == TIPPY_OP_VALUE)
			row->tts_values[offset] = tippy_wire_get_value(&body, &table->columns.types[i], &row->tts_isnull[offset]);
		else if (kind == TIPPY_OP_UNCHANGED && is_update)
			row->tts_values[offset] = slot_getattr(table->old, offset + 1, &row->tts_isnull[offset]);
		else
			tippy_entry_damaged("a row lacks a column");
		pfree(body.data);
	}
	ExecStoreVirtualTuple(row);
}

/* Is an operation, which this leaves unread, about a row of this node's own shards? */
static bool
is_own_row(TippyOperation kind, StringInfoData body)
{
	const TippyRecords *records = tippy_records();
	TippyRowId id = tippy_get_row_id(&body);
	bool own = tippy_row_holder(records, &id.key) == records->map.self;

	if (kind == TIPPY_OP_UPDATE)
	{
		id = tippy_get_row_id(&body);
		if ((tippy_row_holder(records, &id.key) == records->map.self) != own)
			tippy_entry_damaged("a row moves between shards of which this node follows only some");
	}
	return own;
}

static void
apply_row(TippyOperation kind, StringInfo body)
{
	TippyCopies *table = target_table(body);
	TippyRowId id = {0};
	bool found = true;
	uint64 clock;

	if (table == NULL || (own_only && !is_own_row(kind, *body)))
		return;
	batch_rows++;

	if (kind != TIPPY_OP_INSERT)
	{
		id = tippy_get_row_id(body);
		found = tippy_copies_find(table, &id, repairing || kind == TIPPY_OP_ERASE);
	}
	if (kind == TIPPY_OP_DELETE || kind == TIPPY_OP_ERASE)
	{
		if (found)
			tippy_copies_delete(table);
	}
	else
	{
		TippyRowId old_id = id;

		/* The repair of a row would not reach it under a new identity. */
		id = tippy_get_row_id(body);
		if (repairing && kind == TIPPY_OP_UPDATE && memcmp(&id, &old_id, sizeof(id)) != 0)
			tippy_entry_damaged("a row that may await repair is moved");
		if (!found)
			return;
		clock = pq_getmsgint64(body);
		read_row(table, kind == TIPPY_OP_UPDATE);
		if (kind == TIPPY_OP_UPDATE)
			tippy_copies_update(table, &id, clock);
		else
			tippy_copies_insert(table, &id, clock);
	}
	ExecClearTuple(table->row);
}

/* Wait until this node has the marker's schema; if "between_entries", outside a transaction. */
static void
pass_marker(StringInfo body, bool between_entries)
{
	int64 version = pq_getmsgint64(body);
	TippyNodeSet drained = pq_getmsgint64(body);

	if (!(drained & TIPPY_NODE_BIT(tippy_map()->self)))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the schema changed before this copy had caught up")));

	for (long pause = 1; !tippy_schema_has_reached(version); pause = Min(2 * pause, MAX_POLL_MS))
	{
		if (between_entries)
		{
			commit_batch();
			publish_applied();
		}
		nap(pause);
		begin_batch();
	}
	snapshot_version = version;
}

/* Read an entry that changes the schema through once, for what governs its earlier operations. */
static void
look_ahead(void)
{
	while (tippy_entry_has_more(&input))
	{
		StringInfoData body;
		TippyOperation kind = tippy_entry_read(&input, &body, false);

		if (kind == TIPPY_OP_SUPERSEDE)
			entry_table(&body)->superseded = true;
		else if (kind == TIPPY_OP_MARKER)
			pass_marker(&body, true);
		MemoryContextReset(row_context);
	}
}

static void
apply_operation(void)
{
	StringInfoData body;
	TippyOperation kind = tippy_entry_read(&input, &body, false);
	TippyCopies *table;
	TippyDecision decision;

	switch (kind)
	{
		case TIPPY_OP_TABLE:
			if (in_snapshot)
				restart_batch();
			define_table(&body);
			break;
		case TIPPY_OP_INSERT:
		case TIPPY_OP_UPDATE:
		case TIPPY_OP_DELETE:
		case TIPPY_OP_ERASE:
			apply_row(kind, &body);
			break;
		case TIPPY_OP_CLEAR:
			if ((table = target_table(&body)) != NULL)
				(void) tippy_copies_clear(table, PG_UINT64_MAX);
			check_tenure();
			break;
		case TIPPY_OP_TENURE:
			entry_tenure = pq_getmsgint64(&body);
			check_tenure();
			break;
		case TIPPY_OP_DECISION:
			decision.id = pq_getmsgint64(&body);
			decision.writers = pq_getmsgint64(&body);
			tippy_decision_store(&decision);
			break;
		case TIPPY_OP_MARKER:
			pass_marker(&body, in_snapshot);
			if (in_snapshot)
				clear_all_tables();
			break;
		case TIPPY_OP_SUPERSEDE:
			if (!entry_table(&body)->superseded)
				tippy_entry_damaged("a table is superseded without notice");
			break;
		case TIPPY_OP_VALUE:
		case TIPPY_OP_UNCHANGED:
			/* They belong to an ignored row. */
		case TIPPY_OP_PART:
		case TIPPY_OP_FINISH:
		case TIPPY_OP_NOTHING:
			break;
		default:
			tippy_entry_damaged("an operation is of an unknown kind");
	}
}

/* Record a state of the copy, unless its log has been discarded meanwhile. */
static void
set_copy_state(TippyCopyState copy_state)
{
	TippyLogControl control;

	tippy_source_lock(source_id);
	if (read_source().generation == generation)
	{
		if (!tippy_log_read_control(source_id, &control) || copy_state == TIPPY_COPY_VOID)
			tippy_source_discard(source_id, &control, TIPPY_COPY_VOID);
		else
		{
			control.state = copy_state;
			tippy_log_write_control(source_id, &control);
			SpinLockAcquire(&state->mutex);
			source->state = copy_state;
			SpinLockRelease(&state->mutex);
		}
	}
	tippy_source_unlock(source_id);
}

/* Returns false, having done nothing, if the next entry lies past the limit. */
static bool
apply_entry(const TippySource *now)
{
	TippyLogReader start;

	tippy_entry_next(&input);
	start = input.log;
	start.offset -= TippyFrameSize(&input.frame);
	start.position = batch_position;
	start.next_part = 0;
	if (input.frame.position > now->acknowledged)
	{
		tippy_log_rewind(&input.log, &start);
		return false;
	}

	begin_batch();
	in_snapshot = input.frame.flags & TIPPY_FRAME_WHOLE;
	repairing = input.frame.position <= now->repaired;
	if (input.frame.flags & TIPPY_FRAME_PART)
		tippy_entry_skip(&input);
	else if (input.frame.flags & TIPPY_FRAME_SCHEMA)
	{
		restart_batch();
		look_ahead();
		tippy_log_rewind(&input.log, &start);
		tippy_entry_next(&input);
	}

	while (tippy_entry_has_more(&input))
	{
		CHECK_FOR_INTERRUPTS();
		apply_operation();
		MemoryContextReset(row_context);
		if (in_snapshot && batch_rows >= BATCH_ROWS)
			restart_batch();
	}
	check_snapshot_version();

	batch_position = input.frame.position;
	batch_settled = in_snapshot ? batch_position : Max(batch_settled, input.frame.settled);
	batch_commit_time = input.frame.commit_time;
	entry_tables = NIL;
	MemoryContextReset(entry_context);

	if (in_snapshot)
	{
		commit_batch();
		XLogFlush(XactLastCommitEnd);
		set_copy_state(TIPPY_COPY_WHOLE);
		in_snapshot = false;
	}
	return true;
}

/* A segment goes only once the commits that applied it are durable, and its parts are finished. */
static void
trim_log(void)
{
	static TimestampTz trimmed_at;
	static XLogRecPtr trimmed_to;
	TippySource now = read_source();

	if (trimmed_to == settled || !TimestampDifferenceExceeds(trimmed_at, tippy_steady_now(), TRIM_INTERVAL_MS))
		return;

	XLogFlush(XactLastCommitEnd);
	tippy_source_lock(source_id);
	if (read_source().generation == generation)
		tippy_log_trim(source_id, now.needed, settled);
	tippy_source_unlock(source_id);
	trimmed_at = tippy_steady_now();
	trimmed_to = Min(settled, now.needed);
}

static void
apply_for_ever(void)
{
	MemoryContextSwitchTo(TopMemoryContext);
	tippy_log_begin_read(&input.log, source_id, batch_position = applied);
	batch_settled = settled;
	MemoryContextSwitchTo(row_context);

	/* Wait for it while we hold nothing else. */
	if (OidIsValid(contested_table))
	{
		Oid relid = contested_table;

		contested_table = InvalidOid;
		begin_batch();
		lock_table(relid);
	}

	for (;;)
	{
		TippySource now = read_source();
		XLogRecPtr before = applied;
		bool more;

		do
			more = now.received > batch_position && now.acknowledged > batch_position && apply_entry(&now);
		while (more && batch_rows < BATCH_ROWS);

		commit_batch();
		publish_applied();
		trim_log();
		if (more)
			check_still_wanted();
		else if (applied != before)
		{
			(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, PACE_MS, tippy_wait_event(TIPPY_WAIT_IDLE));
			check_still_wanted();
		}
		else
		{
			pgstat_report_stat(false);
			nap(IDLE_NAP_MS);
		}
	}
}

/* Might the same entry go through at another try? */
static bool
is_transient(int code)
{
	switch (ERRCODE_TO_CATEGORY(code))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
		case ERRCODE_TRANSACTION_ROLLBACK:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_OPERATOR_INTERVENTION:
		case ERRCODE_SYSTEM_ERROR:
			return true;
		default:
			return code == ERRCODE_LOCK_NOT_AVAILABLE;
	}
}

/* Clean up after an error.  Returns only if the transaction was given up on purpose. */
static void
recover_from_error(void)
{
	int code = geterrcode();
	bool yielded = OidIsValid(contested_table);

	HOLD_INTERRUPTS();
	if (!yielded)
		EmitErrorReport();
	AbortOutOfAnyTransaction();
	LWLockReleaseAll();
	MemoryContextSwitchTo(TopMemoryContext);
	FlushErrorState();
	RESUME_INTERRUPTS();

	tippy_copies_forget();
	tippy_log_end_read(&input.log);
	entry_tables = NIL;
	set_holds_locks(false);
	batch_rows = 0;
	in_snapshot = false;
	MemoryContextReset(entry_context);
	if (yielded)
		return;

	if (!is_transient(code) && read_source().generation == generation)
	{
		ereport(LOG, (errmsg("giving up the copy of node \"%s\", which will build a new one",
							 NameStr(tippy_map()->nodes[source_id].name))));
		set_copy_state(TIPPY_COPY_VOID);
	}
	proc_exit(1);
}

/* A source's replication origin, made if need be, and durably set to a position if one is given. */
RepOriginId
tippy_source_origin(TippyNodeId id, const XLogRecPtr *position)
{
	MemoryContext caller = CurrentMemoryContext;
	RepOriginId origin;
	char *name;

	StartTransactionCommand();
	name = tippy_repl_origin_name(id);
	origin = replorigin_by_name(name, true);
	if (origin == InvalidRepOriginId)
		origin = replorigin_create(name);
	if (position != NULL)
	{
		LockRelationOid(ReplicationOriginRelationId, RowExclusiveLock);
		replorigin_advance(origin, *position, InvalidXLogRecPtr, true, true);
		XLogFlush(XactLastRecEnd);
	}
	ForceSyncCommit();
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
	return origin;
}

/* Have this session's changes left out of the outgoing log, and learn how far it had got. */
static void
take_origin(bool from_start)
{
	RepOriginId origin = tippy_source_origin(source_id, from_start ? &(XLogRecPtr){InvalidXLogRecPtr} : NULL);

	SpinLockAcquire(&state->mutex);
	source->origin = origin;
	SpinLockRelease(&state->mutex);

	tippy_origin_session_setup(origin);
	replorigin_session_origin = origin;
	applied = batch_position = replorigin_session_get_progress(true);
}

/* If the source has chosen other followers, discard its log and return true. */
static bool
begin_removal(void)
{
	TippyLogControl control;
	bool abandoned;

	entry_tenure = tippy_map()->nodes[source_id].tenure;
	tippy_source_lock(source_id);
	(void) tippy_log_read_control(source_id, &control);
	abandoned = tippy_source_is_abandoned(source_id, &control);
	if (abandoned)
	{
		SpinLockAcquire(&state->mutex);
		source->session++;
		SpinLockRelease(&state->mutex);
		tippy_source_discard(source_id, &control, TIPPY_COPY_VOID);
	}
	generation = read_source().generation;
	tippy_source_unlock(source_id);
	return abandoned;
}

/* The directory goes last, as the reminder that rows may be left. */
static void
remove_copy(void)
{
	clear_all_tables();
	commit_batch();
	XLogFlush(XactLastCommitEnd);

	tippy_source_lock(source_id);
	if (read_source().generation == generation)
		tippy_log_remove(source_id);
	tippy_source_unlock(source_id);
	ereport(LOG, (errmsg("removed the copy of node \"%s\"", NameStr(tippy_map()->nodes[source_id].name))));
}

static Latch **
apply_latch(TippyReplState *shared)
{
	return &shared->sources[source_id].apply_latch;
}

void
tippy_apply_main(Datum argument)
{
	TippySource start;

	source_id = DatumGetInt32(argument);
	tippy_repl_worker_start(InvalidOid, apply_latch);
	state = tippy_repl_state();
	source = &state->sources[source_id];
	entry_context = AllocSetContextCreate(TopMemoryContext, "tippy apply entry", ALLOCSET_DEFAULT_SIZES);
	row_context = AllocSetContextCreate(TopMemoryContext, "tippy apply row", ALLOCSET_DEFAULT_SIZES);
	tippy_copies_init(source_id);
	set_holds_locks(false);

	removing = begin_removal();
	start = read_source();
	if (start.generation != generation || (start.state == TIPPY_COPY_VOID && !removing))
		return;

	own_only = start.state == TIPPY_COPY_OWN;
	take_origin(start.state != TIPPY_COPY_WHOLE && !own_only);
	if (removing)
	{
		remove_copy();
		return;
	}

	for (;;)
	{
		PG_TRY();
		{
			apply_for_ever();
		}
		PG_CATCH();
		{
			recover_from_error();
		}
		PG_END_TRY();
	}
}
