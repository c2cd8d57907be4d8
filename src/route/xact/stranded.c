/*
 * stranded.c
 *	  Keep a cut link from blocking this region's own rows for as long as it lasts.
 *
 * A silent node's open transaction is ended once somebody waits for it.  Its
 * prepared part must keep its locks, as it may have been decided.  So a wait for
 * such a row is ended instead, and fails with 40001.
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/timestamp.h"

#include "cluster/settings.h"
#include "common/shared.h"
#include "repl/repl.h"
#include "route/history/parts.h"
#include "route/xact/deadlock.h"
#include "route/xact/resolve.h"
#include "route/xact/stranded.h"

/* Time for a failover to finish the part. */
#define PATIENCE_TIMEOUTS 2

/* For each PGPROC: 1 more than the node for whose sake its wait was ended, or 0. */
static pg_atomic_uint32 *causes;

static pg_atomic_uint32 *
cause_of(const PGPROC *proc)
{
	return &causes[proc - ProcGlobal->allProcs];
}

static bool
is_silent(TippyNodeId node)
{
	return tippy_node_is_silent(MyDatabaseId, node);
}

/* The silent node that alone can tell the outcome of the transaction that is waited for, if any. */
static TippyNodeId
silent_judge(const TippyLockWait *wait, List *parts)
{
	ListCell *cell;

	foreach (cell, parts)
	{
		const TippyPreparedPart *part = lfirst(cell);

		if (wait->tag.locktag_type == LOCKTAG_TRANSACTION && wait->tag.locktag_field1 == part->xid &&
			is_silent(tippy_verdict_judge(part->id)))
			return tippy_verdict_judge(part->id);
	}
	return TIPPY_NO_NODE;
}

static void
fail_wait(const TippyLockWait *wait, TippyNodeId node)
{
	pg_atomic_write_u32(cause_of(wait->proc), node + 1);
	if (!tippy_lock_wait_end(wait->pid, wait->since))
		pg_atomic_write_u32(cause_of(wait->proc), 0);
}

/* Those that stand in line for the same row go with the first. */
static void
fail_waits(const TippyLockWait *first, List *waits, TippyNodeId node)
{
	ListCell *cell;

	foreach (cell, waits)
	{
		const TippyLockWait *wait = lfirst(cell);

		if (wait->tag.locktag_type == LOCKTAG_TUPLE && list_member_ptr(wait->holders, first->proc))
			fail_wait(wait, node);
	}
	fail_wait(first, node);
}

static void
end_silent_holders(const TippyLockWait *wait)
{
	ListCell *cell;

	foreach (cell, wait->holders)
	{
		const PGPROC *holder = lfirst(cell);
		int pid = holder->pid;
		TippyNodeId node = tippy_session_node_of(holder);

		if (pid != 0 && is_silent(node) && kill(pid, SIGTERM) == 0)
			ereport(LOG, (errmsg("ended process %d, which held a lock for node \"%s\", as that does not answer", pid,
								 NameStr(tippy_map()->nodes[node].name))));
	}
}

void
tippy_stranded_relieve(void *unused)
{
	List *waits;
	List *parts;
	ListCell *cell;

	if ((tippy_map()->members & tippy_silent_nodes()) == 0)
		return;

	waits = tippy_lock_waits();
	parts = tippy_prepared_parts();
	foreach (cell, waits)
	{
		const TippyLockWait *wait = lfirst(cell);
		TippyNodeId judge = silent_judge(wait, parts);

		if (llabs(GetCurrentTimestamp() - wait->since) < INT64CONST(1000) * PATIENCE_TIMEOUTS * tippy_failure_timeout)
			continue;
		if (judge != TIPPY_NO_NODE)
			fail_waits(wait, waits, judge);
		else
			end_silent_holders(wait);
	}
}

/* PostgreSQL takes any wait that was ended for a deadlock. */
static void
report_cause(void)
{
	uint32 cause = pg_atomic_exchange_u32(cause_of(MyProc), 0);

	if (cause == 0)
		return;
	FlushErrorState();
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("could not lock a row, since node \"%s\" does not answer",
						   NameStr(tippy_map()->nodes[cause - 1].name)),
					errdetail("The row is part of a commit whose outcome only that node knows."),
					errhint("If its region is lost, see tippy.take_over().")));
}

static Size
causes_size(void)
{
	return MaxBackends * sizeof(pg_atomic_uint32);
}

static void
start_causes(void *memory, LWLockPadded *locks)
{
	causes = memory;
	for (int i = 0; i < MaxBackends; i++)
		pg_atomic_init_u32(&causes[i], 0);
}

void
tippy_stranded_init(void)
{
	static const TippySharedArea area = {"tippy stranded waits", 0, causes_size, start_causes};

	tippy_shared_request(&area);
	tippy_repl_deadlock_hook = report_cause;
}
