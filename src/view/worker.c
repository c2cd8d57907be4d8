/*
 * worker.c
 *	  The process that maintains a database's views on this node.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "commands/defrem.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "utils/memutils.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "common/worker.h"
#include "view/attempt.h"
#include "view/capture.h"
#include "view/feed.h"
#include "view/follow.h"
#include "view/streams.h"

#define TIDY_MS 1000
#define IDLE_MS 60000

/* Nothing tells the worker that a peer has fallen silent. */
#define PEER_CHECK_MS 1000

PGDLLEXPORT void tippy_view_worker_main(Datum argument);

static TippyViewSlot *slot;
static TippyFollower *followers[TIPPY_MAX_VIEWS]; /* as in the slot */
static TippyViewRound current;
static bool in_cluster;
static uint64 wakes_seen;

static uint64 listed_generation;
static int nviews;
static bool may_exit;

static int64 tidy_at;

static void
report_error(const ErrorData *error)
{
	if (error != NULL && !tippy_view_error_passes(error->sqlerrcode))
		ereport(LOG, (errcode(error->sqlerrcode), errmsg("could not look after views: %s", error->message)));
}

static void
tidy_soon(void)
{
	tidy_at = Min(tidy_at, tippy_now_ms() + TIDY_MS);
}

static void
list_views(void *argument)
{
	uint64 generation = tippy_view_generation;
	List *views;

	if (generation == listed_generation)
		return;
	views = tippy_all_views();
	in_cluster = tippy_in_cluster();
	for (int i = 0; i < TIPPY_MAX_VIEWS; i++)
	{
		Oid view = slot->statuses[i].view;

		if (followers[i] != NULL && !list_member_oid(views, view))
		{
			tippy_follower_destroy(followers[i]);
			tippy_views_report(&slot->statuses[i], &(TippyViewStatus){InvalidOid});
			followers[i] = NULL;
			nviews--;
			tidy_soon();
		}
		else if (followers[i] != NULL)
			tippy_follower_review(followers[i]);
		views = list_delete_oid(views, view);
	}
	for (int i = 0; i < TIPPY_MAX_VIEWS && views != NIL; i++)
		if (followers[i] == NULL)
		{
			tippy_views_report(&slot->statuses[i], &(TippyViewStatus){linitial_oid(views), .unheard = true});
			followers[i] = tippy_follower_create(&slot->statuses[i]);
			views = list_delete_first(views);
			nviews++;
		}
	listed_generation = generation;
}

static void
trim(void *argument)
{
	TippyTrimmed trimmed =
		OidIsValid(get_am_oid(TIPPY_VIEW_METHOD, true)) ? tippy_capture_trim(current.members) : TIPPY_TRIMMED_ALL;

	tidy_at = trimmed == TIPPY_TRIMMED_SOME	  ? 0 :
			  trimmed == TIPPY_TRIMMED_ENOUGH ? tippy_now_ms() + tippy_capture_recheck_ms() :
												PG_INT64_MAX;
	may_exit = nviews == 0 && trimmed == TIPPY_TRIMMED_ALL;
}

/* Whoever creates a view after this finds no slot, and starts a new worker. */
static void
exit_if_unneeded(void *argument)
{
	if (tippy_views_lock_creation(ExclusiveLock, false) && tippy_all_views() == NIL)
	{
		tippy_views_release();
		proc_exit(0);
	}
}

static void
tidy(void)
{
	XLogFlush(XactLastCommitEnd);
	for (int i = 0; i < TIPPY_MAX_VIEWS; i++)
		if (followers[i] != NULL)
			tippy_follower_acknowledge(followers[i], &current);

	tidy_at = tippy_now_ms() + TIDY_MS;
	may_exit = false;
	report_error(tippy_view_attempt(trim, NULL));
	if (may_exit)
		report_error(tippy_view_attempt(exit_if_unneeded, NULL));
	if (nviews == 0)
		tidy_soon();
}

/* Returns the nodes that no longer feed what they did. */
static TippyNodeSet
follow_map(void)
{
	const TippyMap *map = tippy_map();
	TippyNodeSet primaries = tippy_cluster_is_open() && nviews > 0 ? map->primaries : 0;
	TippyNodeSet changed = current.primaries & ~primaries;
	TippyNodeSet peers = primaries != 0 ? primaries & ~TIPPY_NODE_BIT(map->self) & ~tippy_silent_nodes() : 0;

	foreach_node_id (node, primaries)
	{
		if (map->nodes[node].tenure != current.tenures[node])
			changed |= TIPPY_NODE_BIT(node);
		current.tenures[node] = map->nodes[node].tenure;
	}

	/* Any batch gives a view the chance to forget a node that has left. */
	if (current.members & ~map->admitted)
		changed |= primaries;

	current.self = map->self;
	current.members = map->admitted;
	current.primaries = primaries;
	current.reachable =
		primaries != 0 && map->nodes[map->self].phase == TIPPY_LOG_SERVING ? primaries & TIPPY_NODE_BIT(map->self) : 0;
	tippy_streams_keep(map, peers);
	return changed;
}

static void
talk_to_peers(void)
{
	static uint64 told[TIPPY_MAX_NODES];
	TippyNodeSet changed = follow_map();
	TippyNodeSet lost = tippy_streams_receive(tippy_follower_deliver);
	StringInfoData request;

	for (int i = 0; i < TIPPY_MAX_VIEWS; i++)
		if (followers[i] != NULL)
			tippy_follower_reset(followers[i], changed | lost);
	foreach_node_id (node, lost)
		told[node] = 0;

	current.reachable |= tippy_streams_open();
	initStringInfo(&request);
	tippy_feed_begin_message(&request, TIPPY_FEED_BARRIER, 0);
	pq_sendint64(&request, current.barrier);
	foreach_node_id (node, tippy_streams_open())
		if (told[node] != current.barrier)
		{
			told[node] = current.barrier;
			tippy_streams_send(node, &request);
		}
	current.deadline = Min(current.deadline, tippy_now_ms() + PEER_CHECK_MS);
}

static void
run_round(void)
{
	uint64 wakes = tippy_views_take_wakes(slot, wakes_seen);
	bool applied = false;

	/* The barrier is read before the catalogs, the map and the snapshots that answer it. */
	current.barrier = pg_atomic_read_u64(&slot->barrier);
	pg_read_barrier();
	current.woken = wakes != wakes_seen;
	current.deadline = tippy_now_ms() + IDLE_MS;
	wakes_seen = wakes;

	if (current.woken || listed_generation != tippy_view_generation)
		report_error(tippy_view_attempt(list_views, NULL));
	if (in_cluster)
		talk_to_peers();
	else
		current.members = current.primaries = current.reachable = TIPPY_NODE_BIT(0);

	for (int i = 0; i < TIPPY_MAX_VIEWS; i++)
		if (followers[i] != NULL)
			applied |= tippy_follower_step(followers[i], &current);
	if (applied || current.woken || pg_atomic_exchange_u32(&slot->trim_wanted, 0) != 0)
		tidy_soon();
	if (tippy_now_ms() >= tidy_at)
		tidy();
	current.deadline = Min(current.deadline, tidy_at);
}

void
tippy_view_worker_main(Datum argument)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy view round", ALLOCSET_DEFAULT_SIZES);

	if ((slot = tippy_views_attach(DatumGetObjectId(argument))) == NULL)
		return;
	tippy_worker_connect(DatumGetObjectId(argument), BGWORKER_BYPASS_ALLOWCONN);
	tippy_view_process_init();

	for (;;)
	{
		TippyDatabase *member;

		MemoryContextSwitchTo(context);
		ResetLatch(MyLatch);
		tippy_view_process_interrupts();
		run_round();
		MemoryContextReset(context);

		/* Waits within the round may have swallowed a wake-up. */
		if (pg_atomic_read_u64(&slot->wakes) != wakes_seen)
			current.deadline = 0;
		if (in_cluster && (member = tippy_database_find(MyDatabaseId)) != NULL)
			ConditionVariablePrepareToSleep(&member->changed);
		tippy_streams_wait(current.deadline);
		ConditionVariableCancelSleep();
	}
}
