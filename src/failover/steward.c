/*
 * steward.c
 *	  The worker that notices a failed node, and carries out failovers and returns.
 *
 * No leader takes part.  A follower decides for itself to succeed a node, and the
 * compare-and-swap settles who may, so it costs nothing if the leader has failed.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/lock.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/launcher.h"
#include "cluster/settings.h"
#include "common/waits.h"
#include "common/worker.h"
#include "failover/failover.h"
#include "failover/internal.h"

#define IDLE_MS 1000
#define FIRST_RETRY_MS 10
#define LAST_RETRY_MS 500
#define ETCD_USE_INTERVAL_MS 60000

/* Nodes that start together do not start at once.  One that has not been heard yet has so many timeouts. */
#define STARTING_TIMEOUTS 10

PGDLLEXPORT void tippy_steward_main(Datum argument);

static int64 started_at;

/* When etcd was last out of reach. */
static int64 cut_off_at;

List *
tippy_steward_query(const char *query, const char *parameter)
{
	MemoryContext caller = CurrentMemoryContext;
	Datum value = CStringGetTextDatum(parameter != NULL ? parameter : "");
	Oid type = TEXTOID;
	List *texts = NIL;

	tippy_worker_begin();
	SPI_connect();
	if (SPI_execute_with_args(query, 1, &type, &value, NULL, false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not run \"%s\"", query);
	MemoryContextSwitchTo(caller);
	for (uint64 i = 0; i < SPI_processed; i++)
		texts = lappend(texts, SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1));
	SPI_finish();
	tippy_worker_commit();
	return texts;
}

/* A frozen node's connections stay open, and its transactions here would keep their locks. */
static void
end_transactions_of(TippyNodeId node)
{
	static uint64 epochs[TIPPY_MAX_NODES];
	TippyNode failed = tippy_map()->nodes[node];

	if (failed.phase < TIPPY_LOG_SEALED || failed.epoch == epochs[node])
		return;
	(void) tippy_steward_query("SELECT pg_terminate_backend(pid)::text FROM pg_stat_activity"
							   " WHERE datname = current_database() AND xact_start IS NOT NULL"
							   " AND application_name = ('tippy link from ' || $1)::name",
							   NameStr(failed.name));
	epochs[node] = failed.epoch;
}

/*
 * Probes and the log come from different processes over different connections,
 * and both must have ceased.  After a partition, etcd may be back before they are.
 * Returns when the node will count as failed if nothing changes.
 */
static int64
fails_at(TippyNodeId node)
{
	bool heard;
	int64 time = tippy_source_lease_end(node, &heard);

	if (!heard)
		time = Max(time, started_at + (int64) STARTING_TIMEOUTS * tippy_failure_timeout);
	return Max(time, cut_off_at + tippy_failure_timeout);
}

/* A node can record its return before the prober has reached it again. */
static bool
has_had_time(TippyNodeId node, uint64 epoch)
{
	static uint64 epochs[TIPPY_MAX_NODES];
	static int64 since[TIPPY_MAX_NODES];

	if (epochs[node] != epoch)
		since[node] = tippy_now_ms();
	epochs[node] = epoch;
	return tippy_now_ms() - since[node] >= tippy_failure_timeout;
}

/* Returns false if it is to be called again soon. */
static bool
watch_over(TippyNodeId node)
{
	const TippyRecords *records = tippy_records();
	const TippyNode *watched = &records->map.nodes[node];
	TippyNodeId self = records->map.self;
	TippyGrounds grounds = (watched->trusted & TIPPY_NODE_BIT(self)) ? TIPPY_GROUNDS_TRUSTED : TIPPY_GROUNDS_POLICY;
	bool is_empty = tippy_hosted_by(&records->map, node) == 0;
	TippyLogControl control;
	uint64 epoch;

	if (watched->phase == TIPPY_LOG_SEALED && watched->heir == self)
	{
		static bool is_current;

		/* The steward before us may have recorded the log's end. */
		if (is_current)
			return !(watched->caught_up & TIPPY_NODE_BIT(self)) || tippy_promote(node, watched->epoch);
		tippy_map_sync();
		is_current = true;
		return false;
	}

	if (!tippy_failover || !(records->map.primaries & TIPPY_NODE_BIT(node)))
		return true;
	if (is_empty ? watched->host != self || !tippy_node_is_silent(MyDatabaseId, node) :
				   !tippy_may_seal(records, node, self, grounds) ||
					   (grounds == TIPPY_GROUNDS_POLICY && tippy_choose_heir(records, node) != self))
		return true;
	if (!is_empty && (!tippy_log_read_control(node, &control) || control.state != TIPPY_COPY_WHOLE))
		return true;
	if (tippy_now_ms() < fails_at(node))
		return false;

	/* A nearer heir goes first, unless it does nothing. */
	if (!is_empty && tippy_choose_heir(records, node) != self &&
		tippy_now_ms() < fails_at(node) + tippy_failure_timeout)
		return false;

	if (is_empty)
		return has_had_time(node, watched->epoch) && tippy_record_dismissal(node);
	epoch = tippy_record_seal(node, self, grounds);
	return epoch != 0 && tippy_promote(node, epoch);
}

/* A new connection would add round trips to a failover. */
static void
keep_etcd_warm(void)
{
	static int64 next_use;
	int64 revision;

	if (tippy_now_ms() < next_use)
		return;
	next_use = tippy_now_ms() + ETCD_USE_INTERVAL_MS;
	(void) tippy_etcd_read(psprintf("%sleader", tippy_records()->prefix), &revision);
}

/* Returns false if something is under way. */
static bool
run_round(void)
{
	const TippyMap *map = tippy_map();
	TippyNodeSet others;
	bool done = true;

	if (tippy_my_database->problem.code != 0)
		cut_off_at = tippy_now_ms();
	if (!tippy_cluster_is_open() || !tippy_cluster_has_asked_etcd() || tippy_my_database->problem.code != 0)
		return true;

	switch (map->nodes[map->self].phase)
	{
		case TIPPY_LOG_SERVING:
			break;
		case TIPPY_LOG_YIELDING:
			(void) tippy_record_yielding(false);
			tippy_map_sync();
			return false;
		case TIPPY_LOG_SEALED:
			tippy_unseal();
			return true;
		case TIPPY_LOG_DEPOSED:
			return (tippy_records()->duties[TIPPY_DUTY_CLOSED] & TIPPY_NODE_BIT(map->self)) || tippy_return();
	}
	if (tippy_cluster_has_resigned())
		return true;

	others = map->admitted & ~TIPPY_NODE_BIT(map->self);
	foreach_node_id (node, others)
	{
		end_transactions_of(node);
		done &= watch_over(node);
	}
	if (done && tippy_failover && others != 0)
		keep_etcd_warm();
	return done && tippy_yield();
}

/* A reason is logged once, however often it comes back in a row. */
static void
note_error(MemoryContext context)
{
	static char last[256];
	ErrorData *error;

	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	HOLD_INTERRUPTS();
	if (strncmp(last, error->message, sizeof(last) - 1) != 0)
		EmitErrorReport();
	strlcpy(last, error->message, sizeof(last));
	AbortOutOfAnyTransaction();
	LockReleaseAll(DEFAULT_LOCKMETHOD, true);
	LWLockReleaseAll();
	ConditionVariableCancelSleep();
	FlushErrorState();
	RESUME_INTERRUPTS();
}

void
tippy_steward_main(Datum argument)
{
	static long pause_ms;
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy steward", ALLOCSET_DEFAULT_SIZES);

	tippy_worker_connect(DatumGetObjectId(argument), 0);
	tippy_worker_set("search_path", "pg_catalog");
	tippy_worker_set("lock_timeout", "10s");
	started_at = tippy_now_ms();

	for (;;)
	{
		MemoryContextSwitchTo(context);
		MemoryContextReset(context);
		tippy_worker_reload();

		PG_TRY();
		{
			int64 revision = tippy_map()->revision;
			uint64 silent = pg_atomic_read_u64(&tippy_my_database->silent);

			if (run_round())
				pause_ms = IDLE_MS;
			else
				pause_ms = pause_ms == IDLE_MS ? FIRST_RETRY_MS : Min(pause_ms + pause_ms / 4 + 1, LAST_RETRY_MS);

			/* A wait within the round may have swallowed a wake-up. */
			if (revision == tippy_map()->revision && silent == pg_atomic_read_u64(&tippy_my_database->silent))
				tippy_nap(pause_ms, TIPPY_WAIT_IDLE);
		}
		PG_CATCH();
		{
			note_error(context);
			tippy_nap(LAST_RETRY_MS, TIPPY_WAIT_IDLE);
		}
		PG_END_TRY();
	}
}

void
tippy_failover_init(void)
{
	tippy_confer_init();
	tippy_return_init();
	tippy_cluster_register_worker("tippy steward", "tippy_steward_main");
}
