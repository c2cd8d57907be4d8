/*
 * send.c
 *	  The worker that keeps a stream to each follower, and acknowledges commits.
 *
 * It never waits for one follower, so a far or dead one delays no other.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "cluster/database.h"
#include "cluster/standing.h"
#include "repl/stream.h"

#define NAP_MS 5000
#define SKIPPED_RECHECK_MS 50

PGDLLEXPORT void tippy_sender_main(Datum argument);

static TippyReplState *state;
static XLogRecPtr wal_at_start;
static TippyStream streams[TIPPY_MAX_NODES];
static TippyNodeSet followers; /* that have a stream */

static void
wake_within(TippyRound *round, int ms)
{
	round->wake_at = Min(round->wake_at, TimestampTzPlusMilliseconds(round->now, (int64) ms));
}

static void
read_own_log(TippyRound *round)
{
	static uint64 requests_seen;

	SpinLockAcquire(&state->mutex);
	round->birth = state->birth;
	round->last = state->last;
	round->oldest_part = state->oldest_part;
	round->decoded = state->decoded;
	round->progress_wanted = state->progress_requests != requests_seen;
	round->hurried = state->hurried_until > round->now;
	requests_seen = state->progress_requests;
	SpinLockRelease(&state->mutex);

	round->log_is_ready = !XLogRecPtrIsInvalid(round->birth) && round->decoded >= wal_at_start;
}

/* A node that is still joining may lack the schema, so its stream waits. */
static void
follow_map(TippyNodeSet wanted)
{
	foreach_node_id (id, followers & ~wanted)
	{
		tippy_stream_close(&streams[id]);
		if (streams[id].last_problem != NULL)
			pfree(streams[id].last_problem);

		SpinLockAcquire(&state->mutex);
		state->followers[id] = (TippyFollower){0};
		SpinLockRelease(&state->mutex);
	}
	foreach_node_id (id, wanted & ~followers)
		streams[id] = (TippyStream){.id = id};
	followers = wanted;
}

/* A copy that the map calls stale counts for nothing until one has been made that is newer than this moment. */
static void
condemn_stale_copy(TippyStream *stream, const TippyRound *round)
{
	if (stream->stale_in == round->tenure + 1)
		return;
	stream->stale_in = round->tenure + 1;
	stream->valid_from = GetFlushRecPtr(NULL);
	if (stream->phase > TIPPY_STREAM_GREETING)
		tippy_stream_close(stream);
}

/* Tell the backends for how long no follower will take over. */
static void
publish_lease(const TippyNode *self)
{
	int64 end = self->synchronous != 0 ? PG_INT64_MAX : 0;
	bool all_tried = true;

	foreach_node_id (id, self->synchronous)
		end = Min(end, (followers & TIPPY_NODE_BIT(id)) ? streams[id].lease_end : 0);
	pg_atomic_write_u64(&state->lease_end, end);

	foreach_node_id (id, self->caught_up & followers & tippy_map()->primaries)
		all_tried &= streams[id].tried || tippy_node_is_silent(MyDatabaseId, id);
	state->vouched_for |= all_tried;
}

/*
 * A follower that holds the last entry holds every commit that has been decoded,
 * since the commits in between left nothing in the log.
 */
static void
acknowledge(TippyRound *round, TippyNodeSet synchronous)
{
	static int64 revision_seen;
	int64 revision = tippy_map()->revision;
	XLogRecPtr slowest = PG_UINT64_MAX;
	XLogRecPtr position;
	bool delivered = false;
	bool news = false;

	foreach_node_id (id, synchronous)
		slowest = Min(slowest, (followers & TIPPY_NODE_BIT(id)) ? streams[id].received : InvalidXLogRecPtr);
	position = slowest >= round->last ? round->decoded : slowest;

	round->needed = round->last;
	foreach_node_id (id, followers)
	{
		delivered |= (synchronous & TIPPY_NODE_BIT(id)) && streams[id].took_data && streams[id].received == slowest;
		streams[id].took_data = false;
		round->needed = Min(round->needed, streams[id].applied);
	}

	SpinLockAcquire(&state->mutex);
	if (!XLogRecPtrIsInvalid(round->birth) && position > state->acknowledged)
	{
		state->acknowledged = position;
		news = true;
	}
	if (delivered)
		state->delivered_at = round->now;
	state->needed = round->needed;
	round->acknowledged = state->acknowledged;

	foreach_node_id (id, followers)
	{
		TippyFollower *follower = &state->followers[id];

		news |= follower->applied != streams[id].applied || follower->received != streams[id].received;
		follower->connected = streams[id].phase > TIPPY_STREAM_GREETING;
		follower->own_only = streams[id].copy_state == TIPPY_COPY_OWN;
		follower->received = streams[id].received;
		follower->applied = streams[id].applied;
		follower->building |= follower->connected && streams[id].copy_state != TIPPY_COPY_WHOLE;
	}
	SpinLockRelease(&state->mutex);

	/* What a commit needs of the followers goes by the map. */
	if (revision != revision_seen)
		tippy_wake_waiters(PG_UINT64_MAX);
	else if (news)
		tippy_wake_waiters(round->acknowledged);
	revision_seen = revision;
}

/*
 * End a follower's time of building, unless a schema change that passed it over
 * is still running.  Returns whether it is still building.
 */
static bool
finish_building(TippyStream *stream, TippyRound *round)
{
	TippyFollower *follower = &state->followers[stream->id];
	TransactionId skipped_by;
	bool building;

	SpinLockAcquire(&state->mutex);
	building = follower->building;
	skipped_by = follower->skipped_by;
	SpinLockRelease(&state->mutex);

	if (!building || stream->phase != TIPPY_STREAM_LIVE || stream->copy_state != TIPPY_COPY_WHOLE)
		return building;

	if (!TransactionIdIsValid(skipped_by) || !TransactionIdIsInProgress(skipped_by))
	{
		SpinLockAcquire(&state->mutex);
		if (follower->skipped_by == skipped_by)
		{
			follower->skipped_by = InvalidTransactionId;
			building = follower->building = false;
		}
		SpinLockRelease(&state->mutex);
	}

	if (building)
		wake_within(round, SKIPPED_RECHECK_MS);
	else
		ConditionVariableBroadcast(&state->advanced);
	return building;
}

/*
 * Keep the map's record of a copy true.  A new copy counts once it has applied
 * all that was committed when it was found whole, and so has passed the marker of
 * any schema change that could void it.
 */
static bool
is_whole(TippyStream *stream, TippyRound *round, bool recorded)
{
	bool whole = !finish_building(stream, round);

	if (!whole || recorded || stream->phase != TIPPY_STREAM_LIVE)
		stream->proof = InvalidXLogRecPtr;

	if (whole && !recorded)
	{
		if (stream->phase != TIPPY_STREAM_LIVE || stream->snapshot < stream->valid_from)
			return false;
		if (XLogRecPtrIsInvalid(stream->proof))
		{
			stream->proof = GetFlushRecPtr(NULL);
			tippy_repl_wake(&state->decoder_latch);
		}
		if (round->decoded < stream->proof || stream->applied < Min(stream->proof, round->last))
			return false;
	}

	return whole;
}

/*
 * May a synchronous follower take over?  It must hold all that was committed
 * before commits began to wait for it.  It knows nothing of the parts that were
 * prepared before its snapshot, so that moment must come after they are finished.
 */
static bool
is_trusted(TippyStream *stream, const TippyRound *round, bool recorded)
{
	if (recorded && !stream->regressed)
		return true;
	if (stream->phase != TIPPY_STREAM_LIVE || round->decoded < stream->snapshot ||
		(!XLogRecPtrIsInvalid(round->oldest_part) && round->oldest_part < stream->snapshot))
	{
		stream->awaited_from = InvalidXLogRecPtr;
		return false;
	}

	if (XLogRecPtrIsInvalid(stream->awaited_from))
	{
		stream->awaited_from = GetFlushRecPtr(NULL);
		tippy_repl_wake(&state->decoder_latch);
	}
	if (round->decoded < stream->awaited_from || stream->received < Min(stream->awaited_from, round->last))
		return false;
	stream->regressed = false;
	return true;
}

/* Have the agent record what differs from the record that this round went by. */
static void
report_copies(TippyRound *round, const TippyNode *self, int64 revision)
{
	static TippyCopyReport last;
	TippyCopyReport report = {revision, self->caught_up & ~followers};

	foreach_node_id (id, followers)
		if (is_whole(&streams[id], round, (self->caught_up & TIPPY_NODE_BIT(id)) != 0))
			report.caught_up |= TIPPY_NODE_BIT(id);

	/* Between two revisions there may have been one under which commits did not wait. */
	foreach_node_id (id, followers)
		if (revision != last.revision)
			streams[id].awaited_from = InvalidXLogRecPtr;
	foreach_node_id (id, followers & self->synchronous & report.caught_up)
		if (is_trusted(&streams[id], round, (self->trusted & TIPPY_NODE_BIT(id)) != 0))
			report.trusted |= TIPPY_NODE_BIT(id);

	if (report.revision != last.revision || report.caught_up != last.caught_up || report.trusted != last.trusted)
		tippy_cluster_report_copies(&report);
	last = report;
}

/* Sleep, and return the streams whose sockets are ready. */
static TippyNodeSet
sleep_until(TimestampTz wake_at)
{
	TippyNodeSet ready;
	bool latched;

	foreach_node_id (id, followers)
		tippy_standing_watch(id, streams[id].connection, streams[id].events);
	ready = tippy_standing_wait(TimestampDifferenceMilliseconds(tippy_steady_now(), wake_at), &latched);

	/* A busy decoder must not hide the answers. */
	foreach_node_id (id, latched ? followers : 0)
		if (streams[id].phase >= TIPPY_STREAM_GREETING && streams[id].sent > streams[id].answered)
			ready |= TIPPY_NODE_BIT(id);
	return ready;
}

/*
 * A node that has been failed over, or waits to be, sends and acknowledges
 * nothing.  It keeps its whole log, to find in it what its heir lacks.
 */
static void
stand_down(void)
{
	follow_map(0);
	pg_atomic_write_u64(&state->lease_end, 0);
	SpinLockAcquire(&state->mutex);
	state->needed = InvalidXLogRecPtr;
	SpinLockRelease(&state->mutex);
	tippy_wake_waiters(PG_UINT64_MAX);
}

/* The log is kept for a follower that is deposed, but it gets none of it until it has put its copy in order. */
static void
serve_followers(TippyRound *round, TippyNodeSet ready, const TippyNode *self, TippyNodeSet primaries)
{
	foreach_node_id (id, followers & ~primaries)
		tippy_stream_close(&streams[id]);
	foreach_node_id (id, followers & self->stale)
		condemn_stale_copy(&streams[id], round);

	foreach_node_id (id, followers & primaries)
		tippy_stream_receive(&streams[id], round, (ready & TIPPY_NODE_BIT(id)) != 0);
	publish_lease(self);
	acknowledge(round, self->synchronous);

	foreach_node_id (id, followers & self->synchronous)
		tippy_stream_send(&streams[id], round);
	foreach_node_id (id, followers & ~self->synchronous)
		tippy_stream_send(&streams[id], round);
}

static void
run_round(TippyRound *round, TippyNodeSet ready)
{
	const TippyRecords *records;
	const TippyMap *map;
	TippyNode self;
	int64 revision;

	/* In this order, no entry is of a later tenure than the round's. */
	read_own_log(round);
	records = tippy_records();
	map = &records->map;
	if (map->self == TIPPY_NO_NODE || !(map->members & TIPPY_NODE_BIT(map->self)))
		return;

	self = map->nodes[map->self];
	revision = records->members[map->self].log_revision;
	round->epoch = self.epoch;
	round->tenure = self.tenure;
	round->synchronous = self.synchronous;
	round->hurried |= self.phase == TIPPY_LOG_YIELDING;
	round->may_build = self.phase == TIPPY_LOG_SERVING;

	if (self.phase >= TIPPY_LOG_SEALED || tippy_cluster_has_resigned())
		stand_down();
	else
	{
		TippyNodeSet primaries = map->primaries;

		follow_map(self.followers & map->admitted);
		serve_followers(round, ready, &self, primaries);
		report_copies(round, &self, revision);
	}
	tippy_supervise_apply(round->now, &round->wake_at);
}

static void
stop_helpers(int code, Datum argument)
{
	tippy_stop_apply();
	foreach_node_id (id, followers)
	{
		tippy_stream_close(&streams[id]);
		SpinLockAcquire(&state->mutex);
		state->followers[id].connected = false;
		SpinLockRelease(&state->mutex);
	}
}

static Latch **
sender_latch(TippyReplState *shared)
{
	return &shared->sender_latch;
}

void
tippy_sender_main(Datum argument)
{
	MemoryContext round_context;
	TippyNodeSet ready = 0;
	const char *database;

	tippy_repl_worker_start(DatumGetObjectId(argument), sender_latch);
	state = tippy_repl_state();
	wal_at_start = GetFlushRecPtr(NULL);
	before_shmem_exit(stop_helpers, 0);

	StartTransactionCommand();
	database = MemoryContextStrdup(TopMemoryContext, get_database_name(MyDatabaseId));
	CommitTransactionCommand();
	round_context = AllocSetContextCreate(TopMemoryContext, "tippy sender round", ALLOCSET_DEFAULT_SIZES);

	for (;;)
	{
		TippyRound round = {.now = tippy_steady_now(), .database = database};

		round.wake_at = TimestampTzPlusMilliseconds(round.now, (int64) NAP_MS);
		MemoryContextSwitchTo(round_context);
		tippy_repl_worker_interrupts();
		run_round(&round, ready);
		MemoryContextReset(round_context);
		ready = sleep_until(round.wake_at);
	}
}
