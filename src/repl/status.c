/*
 * status.c
 *	  SQL functions that show the state of replication, or wait for it.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/tableam.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

#include "am/am.h"
#include "common/identity.h"
#include "repl/repl.h"
#include "repl/state.h"

PG_FUNCTION_INFO_V1(tippy_replication_streams);
PG_FUNCTION_INFO_V1(tippy_wait_for_replication);
PG_FUNCTION_INFO_V1(tippy_held_rows);
PG_FUNCTION_INFO_V1(tippy_held_counts);

enum StreamColumn
{
	STREAM_SOURCE,
	STREAM_TARGET,
	STREAM_STATE,
	STREAM_SYNCHRONOUS,
	STREAM_LAG_BYTES,
	STREAM_LAG_TIME,
	STREAM_RECEIVED,
	STREAM_APPLIED,
	STREAM_SENT_BYTES,
	STREAM_BUILDS,
	STREAM_COLUMNS
};

/* Measure what the log holds past a position.  Returns false if it no longer holds it all. */
static bool
measure_lag(XLogRecPtr applied, XLogRecPtr last, int64 *bytes, Interval *age)
{
	TippyLogReader reader;
	TippyFrame oldest;
	bool known;

	if (XLogRecPtrIsInvalid(applied) || applied >= last)
		return !XLogRecPtrIsInvalid(applied);

	tippy_log_begin_read(&reader, TIPPY_OUTGOING, applied);
	known = tippy_log_read(&reader, &oldest);
	if (known)
	{
		*bytes = (int64) (TippyFrameSize(&oldest) + tippy_log_unread_bytes(&reader));
		age->time = Max(GetCurrentTimestamp() - oldest.commit_time, 0);
	}
	tippy_log_end_read(&reader);
	return known;
}

static void
put_stream(ReturnSetInfo *result, const TippyMap *map, TippyNodeId id)
{
	TippyReplState *state = tippy_repl_state();
	const TippyNode *self = &map->nodes[map->self];
	Datum values[STREAM_COLUMNS];
	bool nulls[STREAM_COLUMNS] = {0};
	TippyFollower follower;
	XLogRecPtr last;
	Interval age = {0};
	int64 bytes = 0;
	const char *phase;

	SpinLockAcquire(&state->mutex);
	follower = state->followers[id];
	last = state->last;
	SpinLockRelease(&state->mutex);

	if (!follower.connected)
		phase = "disconnected";
	else if (follower.building || !(self->caught_up & TIPPY_NODE_BIT(id)))
		phase = "building";
	else
		phase = "streaming";

	values[STREAM_SOURCE] = CStringGetTextDatum(NameStr(self->name));
	values[STREAM_TARGET] = CStringGetTextDatum(NameStr(map->nodes[id].name));
	values[STREAM_STATE] = CStringGetTextDatum(phase);
	values[STREAM_SYNCHRONOUS] = BoolGetDatum((self->synchronous & TIPPY_NODE_BIT(id)) != 0);
	nulls[STREAM_LAG_BYTES] = nulls[STREAM_LAG_TIME] = !measure_lag(follower.applied, last, &bytes, &age);
	values[STREAM_LAG_BYTES] = Int64GetDatum(bytes);
	values[STREAM_LAG_TIME] = IntervalPGetDatum(&age);
	values[STREAM_RECEIVED] = LSNGetDatum(follower.received);
	nulls[STREAM_RECEIVED] = XLogRecPtrIsInvalid(follower.received);
	values[STREAM_APPLIED] = LSNGetDatum(follower.applied);
	nulls[STREAM_APPLIED] = XLogRecPtrIsInvalid(follower.applied);
	values[STREAM_SENT_BYTES] = Int64GetDatum((int64) follower.sent_bytes);
	values[STREAM_BUILDS] = Int64GetDatum((int64) follower.builds);
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
tippy_replication_streams(PG_FUNCTION_ARGS)
{
	const TippyMap *map;

	InitMaterializedSRF(fcinfo, 0);
	if (!tippy_in_cluster() || (map = tippy_map())->self == TIPPY_NO_NODE)
		return (Datum) 0;

	foreach_node_id (id, map->nodes[map->self].followers)
		put_stream((ReturnSetInfo *) fcinfo->resultinfo, map, id);
	return (Datum) 0;
}

Datum
tippy_wait_for_replication(PG_FUNCTION_ARGS)
{
	Interval *timeout = PG_GETARG_INTERVAL_P(0);
	double days = (double) timeout->month * DAYS_PER_MONTH + timeout->day;
	double ms = days * SECS_PER_DAY * 1000 + (double) timeout->time / 1000;

	if (ms < 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("timeout must not be negative")));
	if (tippy_in_cluster())
	{
		tippy_cluster_wait_joined();
		tippy_drain((long) Min(ms, INT_MAX), true);
	}
	PG_RETURN_VOID();
}

static Relation
open_tippy_table(Oid relid)
{
	Relation rel = relation_open(relid, AccessShareLock);

	if (!tippy_is_tippy_table(rel))
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a tippy table", RelationGetRelationName(rel))));
	if (RELATION_IS_OTHER_TEMP(rel))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot access temporary tables of other sessions")));
	return rel;
}

/* A row's primary, or TIPPY_MAX_NODES if it is this server's alone. */
static int
primary_of(TupleTableSlot *slot, bool shared, TippyRowId *id)
{
	TippyNodeId primary;
	uint64 clock;

	tippy_slot_identity(slot, id, &clock);
	primary = shared ? tippy_row_primary(&id->key) : TIPPY_NO_NODE;
	return primary == TIPPY_NO_NODE ? TIPPY_MAX_NODES : primary;
}

static Datum
node_name(int primary)
{
	return CStringGetTextDatum(primary == TIPPY_MAX_NODES ? tippy_node : NameStr(tippy_map()->nodes[primary].name));
}

Datum
tippy_held_rows(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	Relation rel = open_tippy_table(PG_GETARG_OID(0));
	bool shared = tippy_is_shared_table(rel);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = tippy_beginscan_all(rel, GetActiveSnapshot());
	MemoryContext row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy held row", ALLOCSET_DEFAULT_SIZES);

	InitMaterializedSRF(fcinfo, 0);
	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);
		TippyRowId id;
		Datum values[3];
		bool nulls[3] = {0};

		CHECK_FOR_INTERRUPTS();
		values[0] = node_name(primary_of(slot, shared, &id));
		values[1] = UUIDPGetDatum((pg_uuid_t *) &id.key);
		slot_getallattrs(slot);
		values[2] = HeapTupleGetDatum(heap_form_tuple(RelationGetDescr(rel), slot->tts_values, slot->tts_isnull));
		values[2] = CStringGetTextDatum(OidOutputFunctionCall(F_RECORD_OUT, values[2]));
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}

	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	relation_close(rel, NoLock);
	return (Datum) 0;
}

Datum
tippy_held_counts(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	Relation rel = open_tippy_table(PG_GETARG_OID(0));
	bool shared = tippy_is_shared_table(rel);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = tippy_beginscan_all(rel, GetActiveSnapshot());
	int64 counts[TIPPY_MAX_NODES + 1] = {0};
	TippyRowId id;

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		CHECK_FOR_INTERRUPTS();
		counts[primary_of(slot, shared, &id)]++;
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	relation_close(rel, NoLock);

	InitMaterializedSRF(fcinfo, 0);
	for (int primary = 0; primary <= TIPPY_MAX_NODES; primary++)
		if (counts[primary] > 0)
		{
			Datum values[] = {node_name(primary), Int64GetDatum(counts[primary])};
			bool nulls[] = {false, false};

			tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
		}
	return (Datum) 0;
}
