/*
 * warden.c
 *	  Break deadlocks between nodes and resolve abandoned commits, in rounds.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/monotonic.h"
#include "common/waits.h"
#include "common/worker.h"
#include "route/xact/deadlock.h"
#include "route/xact/resolve.h"
#include "route/xact/stranded.h"
#include "route/xact/warden.h"

#define ROUND_MS 250
#define SHORTEST_ROUND_MS 10
#define RESOLVE_INTERVAL_US USECS_PER_SEC

PGDLLEXPORT void tippy_warden_main(Datum arg);

TippyNodeSet
tippy_warden_reachable(void)
{
	return tippy_map()->primaries & ~tippy_silent_nodes();
}

void
tippy_warden_run(void (*chore)(void *arg), void *arg)
{
	MemoryContext round = CurrentMemoryContext;

	PG_TRY();
	{
		tippy_worker_begin();
		chore(arg);
		tippy_worker_commit();
	}
	PG_CATCH();
	{
		HOLD_INTERRUPTS();
		EmitErrorReport();
		AbortOutOfAnyTransaction();
		MemoryContextSwitchTo(round);
		FlushErrorState();
		RESUME_INTERRUPTS();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(round);
}

static long
round_ms(void)
{
	return Min(Max(DeadlockTimeout / 4, SHORTEST_ROUND_MS), ROUND_MS);
}

void
tippy_warden_main(Datum arg)
{
	MemoryContext round = AllocSetContextCreate(TopMemoryContext, "tippy warden", ALLOCSET_DEFAULT_SIZES);
	int64 next_resolve = 0;

	tippy_worker_connect(DatumGetObjectId(arg), 0);

	for (;;)
	{
		tippy_nap(round_ms(), TIPPY_WAIT_IDLE);
		tippy_worker_reload();
		if (!tippy_cluster_is_open())
			continue;

		MemoryContextReset(round);
		MemoryContextSwitchTo(round);
		if (tippy_deadlock_suspected())
		{
			tippy_warden_run(tippy_stranded_relieve, NULL);
			tippy_warden_run(tippy_deadlock_break, NULL);
		}
		if (tippy_now_us() >= next_resolve)
		{
			tippy_resolve_prepared();
			tippy_resolve_forget_decisions();
			next_resolve = tippy_now_us() + RESOLVE_INTERVAL_US;
		}
	}
}

void
tippy_warden_init(void)
{
	tippy_stranded_init();
	tippy_cluster_register_worker("tippy warden", "tippy_warden_main");
}
