/*
 * wait.c
 *	  Wait for a view to catch up, by drawing a barrier and watching its status.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "view/status.h"
#include "view/wait.h"

#define RECHECK_MS 500

/* How long a call with a timeout of 0 waits for the worker, and through it the other nodes, to say anything. */
#define ANSWER_MS 5000

static bool
holds_lock(Oid relid, LOCKMODE weakest)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	for (LOCKMODE mode = weakest; mode <= AccessExclusiveLock; mode++)
		if (tippy_lock_held_by_me(&tag, mode))
			return true;
	return false;
}

/* The worker would wait for this transaction's locks. */
static void
check_can_wait(Oid view, const char *name)
{
	ListCell *cell;

	if (RecoveryInProgress())
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot wait for a view on a standby"),
						errhint("Wait on the primary, which maintains the view.")));
	if (holds_lock(view, ShareLock))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot wait for view \"%s\" in a transaction that has created, changed or indexed it", name),
				 errhint("Commit first.")));
	foreach (cell, tippy_relations_read_by(view))
		if (holds_lock(lfirst_oid(cell), AccessExclusiveLock))
			ereport(
				ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg(
					 "cannot wait for view \"%s\" in a transaction that has truncated, altered or locked table \"%s\"",
					 name, get_rel_name(lfirst_oid(cell))),
				 errhint("Commit first.")));
}

/* What is known to keep a view behind, or NULL. */
static const char *
hindrance(const TippyViewStatus *status)
{
	if (status->unheard)
		return "The changes of some node are not arriving.";
	if (status->building)
		return "It is being built, or waits for writers that began before it was created.";
	if (status->held_up)
		return "It waits for a lock on itself or on one of its tables, or for a node to serve.";
	return status->behind_since != 0 ? "It has changes to apply." : NULL;
}

void
tippy_view_wait(Oid view, int64 timeout_ms)
{
	const char *name = get_rel_name(view);
	int64 deadline = tippy_now_ms() + (timeout_ms > 0 ? timeout_ms : ANSWER_MS);
	TippyViewSlot *slot = tippy_views_slot(MyDatabaseId);
	uint64 barrier;

	check_can_wait(view, name);
	if (slot == NULL)
		slot = tippy_views_need_worker(ERROR);
	barrier = pg_atomic_add_fetch_u64(&slot->barrier, 1);
	(void) tippy_views_need_worker(ERROR);

	ConditionVariablePrepareToSleep(&slot->reported);
	for (;;)
	{
		TippyViewStatus status = tippy_view_status(view);
		const char *why = hindrance(&status);

		if (status.reached >= barrier)
			break;
		if (status.error_code != 0 && status.failed_after >= barrier)
			ereport(ERROR, (errcode(status.error_code), errmsg("view \"%s\" has stopped: %s", name, status.error),
							errhint("It is tried again, and goes on once the cause is gone.")));
		if (tippy_now_ms() >= deadline || (timeout_ms == 0 && why != NULL && status.error_code == 0))
			ereport(ERROR,
					(errcode(ERRCODE_QUERY_CANCELED), errmsg("timed out waiting for view \"%s\"", name),
					 errdetail("%s", why != NULL ? why : "Its worker is busy, or awaits the other nodes' answers.")));
		if (ConditionVariableTimedSleep(&slot->reported, Min(RECHECK_MS, tippy_ms_until(deadline)),
										tippy_wait_event(TIPPY_WAIT_VIEW)) ||
			!OidIsValid(status.view))
		{
			AcceptInvalidationMessages();
			if (!tippy_is_view_relation(view))
				ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("view \"%s\" was dropped", name)));
		}
	}
	ConditionVariableCancelSleep();
}
