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
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "replication/origin.h"
#include "replication/slot.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "am/am.h"
#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "repl/reader.h"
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

static List *parts;			   /* those that are unfinished */
static TippyLogPart *new_part; /* the one that is being written, once it has begun */

static void
note_busy(void)
{
	TimestampTz now = tippy_steady_now();

	SpinLockAcquire(&state->mutex);
	state->decoder_busy_at = now;
	SpinLockRelease(&state->mutex);
}

static XLogRecPtr
oldest_part(void)
{
	return parts != NIL ? ((TippyLogPart *) linitial(parts))->position : InvalidXLogRecPtr;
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
	state->oldest_part = oldest_part();
	SpinLockRelease(&state->mutex);

	if (news)
		tippy_repl_wake(&state->sender_latch);
}

/*
 * Should this node be failed over, it must find what its heir lacks, and the
 * parts that its heir took for unfinished.  So an entry may go only once it is
 * settled as of an entry that is acknowledged.
 */
static void
advance_settled(void)
{
	static XLogRecPtr candidate;
	static XLogRecPtr as_of;
	XLogRecPtr acknowledged = tippy_repl_read(&state->acknowledged);

	if (as_of > acknowledged)
		return;
	control.settled = Max(control.settled, candidate);
	candidate = tippy_parts_settled(parts, outgoing.last);
	as_of = outgoing.last;
	if (as_of <= acknowledged)
		control.settled = Max(control.settled, candidate);
}

static void
trim(void)
{
	advance_settled();
	tippy_log_trim(TIPPY_OUTGOING, tippy_repl_read(&state->needed), control.settled);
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
		advance_settled();
		control.durable = outgoing.last;
		control.confirmed = processed;
		tippy_log_write_control(TIPPY_OUTGOING, &control);
		LogicalConfirmReceivedLocation(processed);
	}
	trim();
	next_checkpoint = TimestampTzPlusMilliseconds(tippy_steady_now(), CHECKPOINT_INTERVAL_MS);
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
		if (decoding != NULL && tippy_steady_now() >= next_checkpoint)
			checkpoint();
		if (page + length <= flushed)
			break;

		/* Waits in between may have swallowed a wake-up, so look again. */
		if (GetFlushRecPtr(NULL) == flushed)
			(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, nap,
							 tippy_wait_event(TIPPY_WAIT_IDLE));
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

/*
 * Printing a composite value would lock its type, which a prepared transaction
 * may hold while it waits for us.  Our historic snapshot needs no lock, so put the
 * descriptors in the type cache without one.
 */
static void
load_row_types(TupleDesc descriptor)
{
	check_stack_depth();
	for (int i = 0; i < descriptor->natts; i++)
	{
		Oid type = TupleDescAttr(descriptor, i)->atttypid;
		TypeCacheEntry *cached;
		Relation rel;
		Oid element;

		if (type < FirstNormalObjectId)
			continue;
		while (OidIsValid(element = get_element_type(type = getBaseType(type))))
			type = element;
		cached = lookup_type_cache(type, 0);
		if (cached->typtype != TYPTYPE_COMPOSITE)
			continue;

		rel = RelationIdGetRelation(cached->typrelid);
		if (cached->tupDesc == NULL)
		{
			cached->tupDesc = RelationGetDescr(rel);
			cached->tupDesc->tdrefcount++;
		}
		load_row_types(RelationGetDescr(rel));
		RelationClose(rel);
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
	DescribedTable *table;
	bool has_old = change->action != REORDER_BUFFER_CHANGE_INSERT;
	bool has_new = change->action != REORDER_BUFFER_CHANGE_DELETE;
	TippyChange identity;

	load_row_types(RelationGetDescr(rel));
	table = describe(rel);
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
decode_decision(Relation rel, ReorderBufferChange *change)
{
	TippyDecision decision = tippy_decision_of_row(rel, tippy_decoded_tuple(change->data.tp.newtuple));

	tippy_entry_put_decision(&entry, decision.id, decision.writers);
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
begin_entry(uint8 flags, XLogRecPtr position, TimestampTz time)
{
	tippy_entry_begin(&entry, &(TippyFrame){.flags = flags,
											.position = position,
											.previous = outgoing.last,
											.settled = tippy_parts_settled(parts, position),
											.commit_time = time});
}

static void
plugin_begin(LogicalDecodingContext *context, ReorderBufferTXN *transaction)
{
	begin_entry(rbtxn_has_catalog_changes(transaction) ? TIPPY_FRAME_SCHEMA : 0, transaction->end_lsn,
				transaction->xact_time.commit_time);
}

/* A part that changes nothing of ours leaves no trace, so its entry begins only with a change. */
static void
begin_part(ReorderBufferTXN *transaction)
{
	new_part = MemoryContextAlloc(TopMemoryContext, sizeof(TippyLogPart));
	*new_part = (TippyLogPart){
		.id = strtou64(transaction->gid + strlen(TIPPY_GID_PREFIX), NULL, 16),
		.xid = transaction->xid,
		.position = transaction->end_lsn,
		.previous = outgoing.last,
		.segment = outgoing.segment,
		.offset = outgoing.size,
	};
	entry.frame.flags |= TIPPY_FRAME_PART;
	entry.frame.settled = tippy_parts_settled(parts, outgoing.last);
	tippy_entry_put_part(&entry, new_part->id, new_part->xid);
}

static void
plugin_change(LogicalDecodingContext *context, ReorderBufferTXN *transaction, Relation rel, ReorderBufferChange *change)
{
	void (*decode)(Relation, ReorderBufferChange *);

	/* After a restart, the log may be ahead of the slot. */
	if (transaction->end_lsn <= outgoing.last)
		return;

	if (tippy_is_replicated_kind(rel))
		decode = decode_row;
	else if (change->action == REORDER_BUFFER_CHANGE_INSERT && tippy_is_outbox(rel))
		decode = decode_outbox;
	else if (change->action == REORDER_BUFFER_CHANGE_INSERT && RelationGetRelid(rel) == tippy_decisions_table())
		decode = decode_decision;
	else
		return;

	if (transaction->gid != NULL && new_part == NULL)
		begin_part(transaction);
	decode(rel, change);
}

static void
plugin_commit(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr commit_start)
{
	/* Ending the entry may trim the log, which must know of the part by then. */
	if (new_part != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		parts = lappend(parts, new_part);
		new_part = NULL;
		MemoryContextSwitchTo(caller);
	}
	tippy_entry_end(&entry);
	publish(transaction->end_lsn);
	described = NIL;
	MemoryContextReset(entry_context);
}

/* Other prepared transactions enter the log when they commit. */
static bool
plugin_filter_prepare(LogicalDecodingContext *context, TransactionId xid, const char *gid)
{
	return strncmp(gid, TIPPY_GID_PREFIX, strlen(TIPPY_GID_PREFIX)) != 0;
}

static void
finish_part(ReorderBufferTXN *transaction, bool commit)
{
	ListCell *cell;

	foreach (cell, parts)
	{
		TippyLogPart *part = lfirst(cell);

		if (part->xid != transaction->xid || transaction->end_lsn <= outgoing.last)
			continue;
		parts = foreach_delete_current(parts, cell);
		tippy_part_finish(&entry, &outgoing, part, commit, transaction->end_lsn, transaction->xact_time.commit_time,
						  parts);
		pfree(part);
	}
	publish(transaction->end_lsn);
}

static void
plugin_commit_prepared(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr commit_start)
{
	finish_part(transaction, true);
}

static void
plugin_rollback_prepared(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr prepare_end,
						 TimestampTz prepare_time)
{
	finish_part(transaction, false);
}

/* Give a builder's cut an entry.  It says nothing, so it matters not who wrote the message. */
static void
plugin_message(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr end, bool transactional,
			   const char *prefix, Size size, const char *message)
{
	if (transactional || strcmp(prefix, TIPPY_CUT_PREFIX) != 0 || end <= outgoing.last)
		return;
	begin_entry(0, end, GetCurrentTimestamp());
	tippy_entry_put_integer(&entry, TIPPY_OP_NOTHING, 0);
	tippy_entry_end(&entry);
	publish(end);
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
	callbacks->message_cb = plugin_message;
	callbacks->filter_prepare_cb = plugin_filter_prepare;
	callbacks->begin_prepare_cb = plugin_begin;
	callbacks->prepare_cb = plugin_commit;
	callbacks->commit_prepared_cb = plugin_commit_prepared;
	callbacks->rollback_prepared_cb = plugin_rollback_prepared;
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

/* Returns false if the log cannot be read. */
static bool
find_parts(void)
{
	XLogRecPtr first = tippy_log_first(TIPPY_OUTGOING);
	volatile bool found = true;

	PG_TRY();
	{
		parts = tippy_parts_scan(TIPPY_OUTGOING, Max(first, control.settled), outgoing.last);
	}
	PG_CATCH();
	{
		if (geterrcode() != ERRCODE_DATA_CORRUPTED)
			PG_RE_THROW();
		MemoryContextSwitchTo(TopMemoryContext);
		FlushErrorState();
		found = false;
	}
	PG_END_TRY();
	return found;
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
	if (!find_parts())
		return "Its files are damaged.";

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

	parts = NIL;
	tippy_log_remove(TIPPY_OUTGOING);
	if (slot_exists())
		ReplicationSlotDrop(NameStr(slot_name), false);

	/* This waits for the transactions that are running now, in any database. */
	tippy_create_logical_slot(NameStr(slot_name), RS_EPHEMERAL);
	MyReplicationSlot->data.two_phase = true;
	context = CreateInitDecodingContext("tippy", NIL, false, InvalidXLogRecPtr, routine, NULL, NULL, NULL);
	DecodingContextFindStartpoint(context);
	FreeDecodingContext(context);
	ReplicationSlotPersist();

	control = (TippyLogControl){.system = GetSystemIdentifier()};
	control.birth = control.durable = control.confirmed = control.settled = MyReplicationSlot->data.confirmed_flush;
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
	state->oldest_part = oldest_part();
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
