/*
 * supervise.c
 *	  Keep an apply worker running for each source that has work for one.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/database.h"
#include "repl/state.h"

#define RESTART_INTERVAL_MS 1000

typedef struct Applier
{
	BackgroundWorkerHandle *handle;
	TimestampTz started_at;
	uint64 generation; /* of the log that it was started for */
	bool removes;	   /* the copy is no longer wanted */
} Applier;

static Applier appliers[TIPPY_MAX_NODES];

static bool
is_running(Applier *applier)
{
	pid_t pid;

	if (applier->handle == NULL)
		return false;
	if (GetBackgroundWorkerPid(applier->handle, &pid) != BGWH_STOPPED)
		return true;
	pfree(applier->handle);
	applier->handle = NULL;
	return false;
}

static bool
has_unwanted_copy(TippyNodeId source)
{
	TippyLogControl control;

	if (!tippy_log_exists(source))
		return false;
	(void) tippy_log_read_control(source, &control);
	return tippy_source_is_abandoned(source, &control);
}

/*
 * A node that we do not follow may have gained shards whose rows we hold.  An
 * empty log from it has those rows removed like any other copy that is unwanted.
 */
static void
note_strays(TippyNodeId source)
{
	static uint64 tenures[TIPPY_MAX_NODES]; /* one more than the last seen */
	const TippyMap *map = tippy_map();
	uint64 seen = tenures[source];

	tenures[source] = map->nodes[source].tenure + 1;
	if (seen == 0 || seen == tenures[source] || tippy_hosted_by(map, source) == 0)
		return;
	tippy_source_lock(source);
	if (!tippy_log_exists(source))
		tippy_log_write_control(source, &(TippyLogControl){0});
	tippy_source_unlock(source);
}

static void
supervise(TippyNodeId id, bool map_changed, TimestampTz now, TimestampTz *wake_at)
{
	TippyReplState *state = tippy_repl_state();
	Applier *applier = &appliers[id];
	TimestampTz due = TimestampTzPlusMilliseconds(applier->started_at, (int64) RESTART_INTERVAL_MS);
	MemoryContext caller;
	TippySource source;

	if (map_changed)
		note_strays(id);
	if (map_changed && has_unwanted_copy(id))
	{
		applier->removes = true;
		tippy_repl_wake(&state->sources[id].apply_latch);
	}

	SpinLockAcquire(&state->mutex);
	source = state->sources[id];
	SpinLockRelease(&state->mutex);
	if ((source.state == TIPPY_COPY_VOID && !applier->removes) || is_running(applier))
		return;

	applier->removes = applier->removes && has_unwanted_copy(id);
	if (source.state == TIPPY_COPY_VOID && !applier->removes)
		return;
	if (source.generation == applier->generation && now < due)
	{
		*wake_at = Min(*wake_at, due);
		return;
	}

	caller = MemoryContextSwitchTo(TopMemoryContext);
	applier->handle = tippy_repl_launch("tippy apply", "tippy_apply_main", id, 0);
	applier->started_at = now;
	applier->generation = source.generation;
	MemoryContextSwitchTo(caller);
}

/* Call whenever the latch was set.  Lowers "wake_at" if a worker is due earlier. */
void
tippy_supervise_apply(TimestampTz now, TimestampTz *wake_at)
{
	static int64 revision_seen = -1;
	const TippyMap *map = tippy_map();
	TippyNodeSet others = (map->members | tippy_records()->retired) & ~TIPPY_NODE_BIT(map->self);
	bool map_changed = map->revision != revision_seen;

	revision_seen = map->revision;
	foreach_node_id (id, others)
		supervise(id, map_changed, now, wake_at);
}

void
tippy_stop_apply(void)
{
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
		if (appliers[id].handle != NULL)
			TerminateBackgroundWorker(appliers[id].handle);
}
