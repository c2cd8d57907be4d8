/*
 * yield.c
 *	  Hand inherited shards back to their node, or to one that is nearer to it.
 *
 * The leader has made the taker follow this node.  New transactions are held
 * back by a phase in the records, not by a flag in memory: a node that crashed
 * with the handover under way must not serve again before it knows the outcome.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "cluster/placement.h"
#include "common/waits.h"
#include "common/worker.h"
#include "failover/internal.h"
#include "repl/repl.h"

/* How long running transactions have to finish, and how long each later step may take. */
#define GRACE_MS 1000
#define STEP_MS 2000

/* How long the taker's other followers have to get their copies first, which saves building those twice. */
#define SETTLING_MS 10000

#define FIRST_RETRY_MS 500
#define LAST_RETRY_MS 30000
#define RECHECK_MS 20

/* The followers whose copies have a node's shards. */
static TippyNodeSet
followers_with(TippyNodeId ward)
{
	TippyNodeSet nodes = tippy_map()->nodes[tippy_map()->self].caught_up;

	return tippy_confer_reachable(
		XLogRecPtrIsInvalid(tippy_follower_own_position(ward)) ? nodes : nodes | TIPPY_NODE_BIT(ward));
}

static bool
is_ready_to_take(TippyNodeId ward, TippyNodeId id, bool insist)
{
	TippyNodeSet holders = followers_with(ward) | TIPPY_NODE_BIT(tippy_map()->self);
	const TippyMap *map = tippy_map();
	const TippyNode *taker = &map->nodes[id];

	return taker->phase == TIPPY_LOG_SERVING && (holders & TIPPY_NODE_BIT(id)) &&
		   (map->tolerate == 0 || taker->synchronous != 0) && (taker->synchronous & ~(holders & taker->trusted)) == 0 &&
		   (insist || (taker->followers & tippy_nodes_in_state(map, TIPPY_NODE_UP) & ~taker->caught_up) == 0);
}

static bool
has_prepared_writers(void)
{
	return tippy_steward_query("SELECT gid FROM tippy.prepared_writers()", NULL) != NIL;
}

/* Bring the log to rest.  Returns its last entry, or an invalid position. */
static XLogRecPtr
quiesce(void)
{
	int64 deadline = tippy_now_ms() + GRACE_MS + STEP_MS;
	XLogRecPtr birth;

	if (!tippy_permits_withdraw(tippy_now_ms() + GRACE_MS, deadline))
		return InvalidXLogRecPtr;
	while (has_prepared_writers())
	{
		if (tippy_now_ms() >= deadline)
			return InvalidXLogRecPtr;
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}
	return tippy_outgoing_await(true, tippy_now_ms() + STEP_MS, &birth);
}

static TippyNodeSet
find_holders(TippyNodeId ward, XLogRecPtr last)
{
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet holders = TIPPY_NODE_BIT(self);
	TippyConference conference = {0};
	TippyNodeSet nodes = followers_with(ward);

	tippy_worker_begin();
	foreach_node_id (id, nodes)
		tippy_confer_advance(&conference, id, self, 0, last, STEP_MS / 2, NULL);
	nodes = tippy_confer_finish(&conference, tippy_now_ms() + STEP_MS);
	foreach_node_id (id, nodes)
		if (tippy_confer_progress(&conference, id).applied)
			holders |= TIPPY_NODE_BIT(id);
	tippy_worker_commit();
	return holders;
}

/* This keeps the pause short. */
static bool
let_followers_catch_up(TippyNodeId ward)
{
	int64 deadline = tippy_now_ms() + STEP_MS;
	XLogRecPtr birth;
	XLogRecPtr last = tippy_outgoing_await(false, deadline, &birth);
	XLogRecPtr position;

	tippy_worker_begin();
	tippy_repl_wait_applied(STEP_MS);
	tippy_worker_commit();

	while (!XLogRecPtrIsInvalid(position = tippy_follower_own_position(ward)) && position < last)
	{
		if (tippy_now_ms() >= deadline)
			return false;
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}
	return true;
}

/* If this fails, the steward's next round finds the node yielding and ends that. */
static bool
hand_over(TippyNodeId ward, TippyNodeId taker)
{
	XLogRecPtr last;

	if (!let_followers_catch_up(ward) || !tippy_record_yielding(true))
		return false;
	tippy_map_sync();
	if (tippy_map()->nodes[tippy_map()->self].phase != TIPPY_LOG_YIELDING || XLogRecPtrIsInvalid(last = quiesce()) ||
		!tippy_record_handover(ward, taker, find_holders(ward, last)))
		return false;
	tippy_map_sync();
	return true;
}

bool
tippy_yield(void)
{
	static int64 wanted_since;
	static int64 retry_at;
	static int64 retry_ms;
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet wards = tippy_hosted_by(tippy_map(), self) & ~TIPPY_NODE_BIT(self);
	bool wanted = false;

	foreach_node_id (ward, wards)
	{
		TippyNodeId taker = tippy_place_host(tippy_records(), ward);

		if (taker == self)
			continue;
		wanted = true;
		wanted_since = wanted_since != 0 ? wanted_since : tippy_now_ms();
		if (tippy_now_ms() < retry_at || !is_ready_to_take(ward, taker, tippy_now_ms() - wanted_since > SETTLING_MS))
			continue;

		retry_ms = Min(Max(2 * retry_ms, FIRST_RETRY_MS), LAST_RETRY_MS);
		retry_at = tippy_now_ms() + STEP_MS + retry_ms;
		if (hand_over(ward, taker))
			retry_at = retry_ms = 0;
		return false;
	}

	if (!wanted)
		wanted_since = retry_at = retry_ms = 0;
	return true;
}
