/*
 * decode.c
 *	  The worker that turns this node's WAL into its outgoing log.
 *
 * The log need not be synced before it is sent, for all that is in it can be
 * decoded again until the slot moves on, and the slot moves only after a sync.
 * If the log and the slot do not fit together, as after a restore from a backup,
 * a new log is born, and the followers get new copies.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "replication/origin.h"
#include "replication/slot.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "am/am.h"
#include "common/compat.h"
#include "repl/entry.h"
#include "repl/repl.h"
#include "repl/state.h"

#define CHECKPOINT_INTERVAL_MS 5000

/* Commits wake the decoder.  It keeps up with other WAL, so that they find none in their way. */
#define BUSY_NAP_MS 50
#define IDLE_NAP_MS 1000

/* A table that the current entry has described.  Its number is its place in the list, from 1. */
typedef struct DescribedTable
{
	Oid relid;
	uint32 number;
	bool current; /* not invalidated since */
	TippyColumns columns;
	Datum *values;
	bool *nulls;
} DescribedTable;

PGDLLEXPORT void tippy_decoder_main(Datum argument);
PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks);

static TippyReplState *state;
static NameData slot_name;
static LogicalDecodingContext *decoding;
static TippyLogControl control;
static TippyLogWriter outgoing;
static TimestampTz next_checkpoint;

static TippyEntryWriter entry;
static MemoryContext entry_context;
static List *described;

static void
note_busy(void)
{
	TimestampTz now = GetCurrentTimestamp();

	SpinLockAcquire(&state->mutex);
	state->decoder_busy_at = now;
	SpinLockRelease(&state->mutex);
}

/* Tell the sender that the log holds every commit up to a position. */
static void
publish(XLogRecPtr decoded)
{
	bool news;

	SpinLockAcquire(&state->mutex);
	news = decoded > state->decoded;
	state->decoded = Max(state->decoded, decoded);
	state->last = Max(state->last, outgoing.last);
	SpinLockRelease(&state->mutex);

	if (news)
		tippy_repl_wake(&state->sender_latch);
}

static void
trim(void)
{
	tippy_log_trim(TIPPY_OUTGOING, tippy_repl_read(&state->needed), outgoing.last);
}

static void
write_frame(const TippyFrame *frame)
{
	if (tippy_log_append(&outgoing, frame))
		trim();
	if (!(frame->flags & TIPPY_FRAME_LAST))
		note_busy();
}

/* Make the log durable, and then let go of the WAL that it was made from. */
static void
checkpoint(void)
{
	XLogRecPtr processed = decoding->reader->EndRecPtr;

	if (processed > control.confirmed)
	{
		tippy_log_sync(&outgoing);
		control.durable = outgoing.last;
		control.confirmed = processed;
		tippy_log_write_control(TIPPY_OUTGOING, &control);
		LogicalConfirmReceivedLocation(processed);
	}
	trim();
	next_checkpoint = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), CHECKPOINT_INTERVAL_MS);
}

/* As read_local_xlog_page(), which would poll every millisecond. */
static int
read_page(XLogReaderState *reader, XLogRecPtr page, int length, XLogRecPtr record, char *buffer)
{
	for (long nap = BUSY_NAP_MS;; nap = IDLE_NAP_MS)
	{
		XLogRecPtr flushed;

		tippy_repl_worker_interrupts();
		flushed = GetFlushRecPtr(NULL);
		if (decoding != NULL && page + length > flushed)
			publish(flushed);
		if (decoding != NULL && GetCurrentTimestamp() >= next_checkpoint)
			checkpoint();
		if (page + length <= flushed)
			break;

		/* Waits in between may have swallowed a wake-up, so look again. */
		if (GetFlushRecPtr(NULL) == flushed)
			(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, nap, PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
	}
	note_busy();
	return read_local_xlog_page(reader, page, length, record, buffer);
}

static void
invalidate_table(Datum argument, Oid relid)
{
	ListCell *cell;

	foreach (cell, described)
	{
		DescribedTable *table = lfirst(cell);

		if (!OidIsValid(relid) || table->relid == relid)
			table->current = false;
	}
}

static DescribedTable *
describe(Relation rel)
{
	int natts = RelationGetNumberOfAttributes(rel);
	MemoryContext caller;
	DescribedTable *table;

	for (int i = list_length(described) - 1; i >= 0; i--)
	{
		table = list_nth(described, i);
		if (table->relid == RelationGetRelid(rel) && table->current)
			return table;
	}

	caller = MemoryContextSwitchTo(entry_context);
	table = palloc(sizeof(DescribedTable));
	table->relid = RelationGetRelid(rel);
	table->number = list_length(described) + 1;
	table->current = true;
	table->values = palloc(natts * sizeof(Datum));
	table->nulls = palloc(natts * sizeof(bool));
	tippy_columns_init(&table->columns, rel);
	described = lappend(described, table);
	MemoryContextSwitchTo(caller);

	tippy_entry_put_table(&entry, table->number, rel);
	return table;
}

static void
decode_row(Relation rel, ReorderBufferChange *change)
{
	DescribedTable *table = describe(rel);
	bool has_old = change->action != REORDER_BUFFER_CHANGE_INSERT;
	bool has_new = change->action != REORDER_BUFFER_CHANGE_DELETE;
	TippyChange identity;

	tippy_decode_identity(change, &identity);
	if (has_new)
		heap_deform_tuple(tippy_decoded_tuple(change->data.tp.newtuple), RelationGetDescr(rel), table->values,
						  table->nulls);
	tippy_entry_put_row(&entry, table->number, &table->columns, has_old ? &identity.old_id : NULL,
						has_new ? &identity.new_id : NULL, identity.clock, table->values, table->nulls);
}

/* See schema.c. */
static void
decode_outbox(Relation rel, ReorderBufferChange *change)
{
	Datum values[2];
	bool nulls[2];
	bytea *operations;
	ListCell *cell;

	heap_deform_tuple(tippy_decoded_tuple(change->data.tp.newtuple), RelationGetDescr(rel), values, nulls);
	foreach (cell, described)
	{
		DescribedTable *table = lfirst(cell);

		if (table->relid == DatumGetObjectId(values[0]))
			tippy_entry_put_number(&entry, TIPPY_OP_SUPERSEDE, table->number);
	}

	operations = DatumGetByteaPCopy(values[1]);
	tippy_entry_append(&entry, VARDATA(operations), VARSIZE(operations) - VARHDRSZ);
	pfree(operations);
}

static void
plugin_startup(LogicalDecodingContext *context, OutputPluginOptions *options, bool is_new)
{
	if (state == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("output plugin \"tippy\" is for tippy's own use"),
				 errhint("Use pgoutput or another plugin to read the changes of tippy tables.")));
	options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
}

static void
plugin_begin(LogicalDecodingContext *context, ReorderBufferTXN *transaction)
{
	tippy_entry_begin(&entry, rbtxn_has_catalog_changes(transaction) ? TIPPY_FRAME_SCHEMA : 0, transaction->end_lsn,
					  outgoing.last, transaction->xact_time.commit_time);
}

static void
plugin_change(LogicalDecodingContext *context, ReorderBufferTXN *transaction, Relation rel, ReorderBufferChange *change)
{
	/* After a restart, the log may be ahead of the slot. */
	if (transaction->end_lsn <= outgoing.last)
		return;

	if (tippy_is_replicated_kind(rel))
		decode_row(rel, change);
	else if (change->action == REORDER_BUFFER_CHANGE_INSERT && tippy_is_outbox(rel))
		decode_outbox(rel, change);
}

static void
plugin_commit(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr commit_start)
{
	tippy_entry_end(&entry);
	publish(transaction->end_lsn);
	described = NIL;
	MemoryContextReset(entry_context);
}

/* Leave out what was applied from other nodes, but not what a subscription brought. */
static bool
plugin_filter(LogicalDecodingContext *context, RepOriginId origin)
{
	bool applied = false;

	if (origin == InvalidRepOriginId)
		return false;

	SpinLockAcquire(&state->mutex);
	for (int i = 0; i < TIPPY_MAX_NODES && !applied; i++)
		applied = state->sources[i].origin == origin;
	SpinLockRelease(&state->mutex);
	return applied;
}

void
_PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
	callbacks->startup_cb = plugin_startup;
	callbacks->begin_cb = plugin_begin;
	callbacks->change_cb = plugin_change;
	callbacks->commit_cb = plugin_commit;
	callbacks->filter_by_origin_cb = plugin_filter;
}

/* Learn the origins of earlier runs; apply publishes the ones that it creates. */
static void
load_origins(void)
{
	for (TippyNodeId source = 0; source < TIPPY_MAX_NODES; source++)
	{
		RepOriginId origin = replorigin_by_name(tippy_repl_origin_name(source), true);

		SpinLockAcquire(&state->mutex);
		if (origin != InvalidRepOriginId)
			state->sources[source].origin = origin;
		SpinLockRelease(&state->mutex);
	}
}

static bool
slot_exists(void)
{
	return SearchNamedReplicationSlot(NameStr(slot_name), true) != NULL;
}

/* Open the log and take the slot, or else say why they cannot go on. */
static const char *
resume_log(void)
{
	if (!slot_exists())
		return "Its replication slot is gone.";
	if (!tippy_log_read_control(TIPPY_OUTGOING, &control) || !tippy_log_recover(&outgoing, TIPPY_OUTGOING) ||
		outgoing.last < control.durable)
		return "Its files are missing or damaged.";
	if (outgoing.last > GetFlushRecPtr(NULL))
		return "It is ahead of the WAL.";

	tippy_acquire_slot(NameStr(slot_name), false);
	if (!XLogRecPtrIsInvalid(MyReplicationSlot->data.restart_lsn) &&
		MyReplicationSlot->data.confirmed_flush <= control.confirmed)
		return NULL;

	ReplicationSlotRelease();
	return "Its replication slot was advanced, or has lost WAL to max_slot_wal_keep_size.";
}

static void
create_log(XLogReaderRoutine *routine)
{
	LogicalDecodingContext *context;

	SpinLockAcquire(&state->mutex);
	state->birth = InvalidXLogRecPtr;
	for (int i = 0; i < TIPPY_MAX_NODES; i++)
		state->followers[i].building = true;
	SpinLockRelease(&state->mutex);
	ConditionVariableBroadcast(&state->advanced);
	tippy_repl_wake(&state->sender_latch);

	tippy_log_remove(TIPPY_OUTGOING);
	if (slot_exists())
		ReplicationSlotDrop(NameStr(slot_name), false);

	/* This waits for the transactions that are running now, in any database. */
	tippy_create_logical_slot(NameStr(slot_name), RS_EPHEMERAL);
	context = CreateInitDecodingContext("tippy", NIL, false, InvalidXLogRecPtr, routine, NULL, NULL, NULL);
	DecodingContextFindStartpoint(context);
	FreeDecodingContext(context);
	ReplicationSlotPersist();

	control = (TippyLogControl){.system = GetSystemIdentifier()};
	control.birth = control.durable = control.confirmed = MyReplicationSlot->data.confirmed_flush;
	tippy_log_create(&outgoing, TIPPY_OUTGOING, control.birth);
	tippy_log_write_control(TIPPY_OUTGOING, &control);
}

static Latch **
decoder_latch(TippyReplState *shared)
{
	return &shared->decoder_latch;
}

void
tippy_decoder_main(Datum argument)
{
	XLogReaderRoutine routine = {read_page, wal_segment_open, wal_segment_close};
	LogicalDecodingContext *context;
	const char *problem;

	tippy_repl_worker_start(DatumGetObjectId(argument), decoder_latch);
	state = tippy_repl_state();
	slot_name = tippy_repl_slot_name(MyDatabaseId);

	StartTransactionCommand();
	tippy_repl_drop_stale_origins();
	load_origins();
	CommitTransactionCommand();

	MemoryContextSwitchTo(TopMemoryContext);
	CheckLogicalDecodingRequirements();

	/* Newer minor versions list the plugins in use.  Other sessions keep the server's list. */
	if (GetConfigOption("output_plugin_libraries", true, false) != NULL)
		SetConfigOption("output_plugin_libraries", "tippy", PGC_SUSET, PGC_S_OVERRIDE);

	problem = resume_log();
	if (problem != NULL)
	{
		if (tippy_log_exists(TIPPY_OUTGOING))
			ereport(WARNING, (errmsg("starting a new replication log; the followers will need new copies"),
							  errdetail_internal("The old one cannot go on.  %s", problem)));
		create_log(&routine);
	}

	SpinLockAcquire(&state->mutex);
	state->birth = control.birth;
	state->last = state->decoded = outgoing.last;
	SpinLockRelease(&state->mutex);
	tippy_repl_wake(&state->sender_latch);

	tippy_entry_init(&entry, write_frame);
	entry_context = AllocSetContextCreate(TopMemoryContext, "tippy log entry", ALLOCSET_DEFAULT_SIZES);
	CacheRegisterRelcacheCallback(invalidate_table, 0);

	context = CreateDecodingContext(InvalidXLogRecPtr, NIL, false, &routine, NULL, NULL, NULL);
	XLogBeginRead(context->reader, MyReplicationSlot->data.restart_lsn);
	InvalidateSystemCaches();
	decoding = context;

	for (;;)
	{
		char *error = NULL;

		if (XLogReadRecord(context->reader, &error) == NULL)
			ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
							errmsg("could not read WAL for replication: %s", error ? error : "no record")));
		LogicalDecodingProcessRecord(context, context->reader);
		MemoryContextSwitchTo(TopMemoryContext);
	}
}
