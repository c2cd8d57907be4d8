/*
 * drain.c
 *	  Wait until the followers have applied this node's log.
 *
 * A schema change does so behind its fence, which keeps writers out.  Other nodes
 * are waiting for this one meanwhile, so it admits the apply workers.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "repl/repl.h"
#include "repl/state.h"

/* How often a drain looks whether a follower has fallen silent. */
#define DRAIN_RECHECK_MS 200

/* Both are the transaction's. */
static int admitted;
static TippyNodeSet drained = TIPPY_ALL_NODES;

/* The admission is a lock, so that an abort ends it; apply probes for that lock. */
void
tippy_repl_admit_apply(Oid relid)
{
	TippyReplState *state = tippy_repl_state();
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_ADMITTED, relid);
	ResourceOwner caller = CurrentResourceOwner;

	if (tippy_lock_held_by_me(&tag, ExclusiveLock))
		return;

	CurrentResourceOwner = CurTransactionResourceOwner;
	(void) LockAcquire(&tag, ExclusiveLock, false, false);
	CurrentResourceOwner = caller;
	tippy_watch_arm(tippy_commit_watch);
	admitted++;

	for (TippyNodeId source = 0; source < TIPPY_MAX_NODES; source++)
		tippy_repl_wake(&state->sources[source].apply_latch);
}

void
tippy_repl_dismiss_apply(Oid relid)
{
	LOCKTAG admission = tippy_repl_lock_tag(TIPPY_LOCK_ADMITTED, relid);
	LOCKTAG guests = tippy_repl_lock_tag(TIPPY_LOCK_GUEST, relid);
	ResourceOwner caller = CurrentResourceOwner;

	if (tippy_lock_held_by_me(&admission, ExclusiveLock))
	{
		CurrentResourceOwner = CurTransactionResourceOwner;
		LockRelease(&admission, ExclusiveLock, false);
		CurrentResourceOwner = caller;
		admitted--;
	}

	(void) LockAcquire(&guests, ExclusiveLock, false, false);
	LockRelease(&guests, ExclusiveLock, false);
}

/*
 * The followers that have yet to apply the log up to "target" and are waited
 * for; an invalid target is not known yet.  "done" gets those that have.
 */
static TippyNodeSet
lagging_followers(TippyReplState *state, XLogRecPtr target, bool builds_too, TippyNodeSet *done)
{
	const TippyMap *map = tippy_map();
	TransactionId xid = admitted > 0 ? GetTopTransactionId() : InvalidTransactionId;
	TippyNodeSet lagging = 0;

	*done = 0;
	if (map->self == TIPPY_NO_NODE)
		return 0;

	foreach_node_id (id, map->nodes[map->self].followers & map->primaries)
	{
		TippyFollower *follower = &state->followers[id];
		bool dead = map->nodes[id].state == TIPPY_NODE_DOWN || tippy_node_is_silent(MyDatabaseId, id);

		SpinLockAcquire(&state->mutex);
		if (follower->building && !builds_too)
		{
			if (TransactionIdIsValid(xid))
				follower->skipped_by = xid;
		}
		else if (!follower->building && !XLogRecPtrIsInvalid(target) && follower->applied >= target)
			*done |= TIPPY_NODE_BIT(id);
		else if (!dead || admitted > 0)
			lagging |= TIPPY_NODE_BIT(id);
		SpinLockRelease(&state->mutex);
	}
	return lagging;
}

/* See tippy_repl_wait_applied(); this can wait for the copies that are being built, too. */
void
tippy_drain(long timeout_ms, bool builds_too)
{
	TippyReplState *state = tippy_repl_state();
	TimestampTz deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), timeout_ms);
	XLogRecPtr flushed = GetFlushRecPtr(NULL);
	XLogRecPtr target = InvalidXLogRecPtr;
	TippyNodeSet lagging;
	TippyNodeSet done;

	SpinLockAcquire(&state->mutex);
	state->progress_requests++;
	SpinLockRelease(&state->mutex);
	tippy_repl_wake(&state->decoder_latch);
	tippy_repl_wake(&state->sender_latch);

	for (;;)
	{
		long left = TimestampDifferenceMilliseconds(tippy_steady_now(), deadline);

		tippy_repl_hurry();
		SpinLockAcquire(&state->mutex);
		if (XLogRecPtrIsInvalid(target) && state->decoded >= flushed)
			target = state->last;
		SpinLockRelease(&state->mutex);

		lagging = lagging_followers(state, target, builds_too, &done);
		if (lagging == 0 || left <= 0)
			break;
		(void) ConditionVariableTimedSleep(&state->advanced, Min(left, DRAIN_RECHECK_MS),
										   tippy_wait_event(TIPPY_WAIT_FOLLOWERS));
	}
	ConditionVariableCancelSleep();

	foreach_node_id (id, lagging)
		ereport(ERROR,
				(errcode(ERRCODE_QUERY_CANCELED),
				 errmsg("node \"%s\" did not catch up within %ld ms", NameStr(tippy_map()->nodes[id].name), timeout_ms),
				 errhint("See tippy.replication here, and look for locks that hold up apply there.")));

	if (admitted > 0)
		drained &= done;
}

void
tippy_repl_wait_applied(long timeout_ms)
{
	tippy_drain(timeout_ms, false);
}

/* The followers that every drain behind this transaction's fences has waited for. */
TippyNodeSet
tippy_drained_followers(void)
{
	return drained;
}

void
tippy_drain_end_transaction(void)
{
	admitted = 0;
	drained = TIPPY_ALL_NODES;
}
