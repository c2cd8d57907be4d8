/*
 * waits.c
 *	  Name the wait events, on servers that let an extension do so.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/wait_event.h"

#include "common/compat.h"
#include "common/shared.h"
#include "common/waits.h"

static const char *const names[] = {
	[TIPPY_WAIT_IDLE] = "TippyIdle",
	[TIPPY_WAIT_STORE] = "TippyStore",
	[TIPPY_WAIT_MEMORY_NODE] = "TippyMemoryNode",
	[TIPPY_WAIT_ETCD] = "TippyEtcd",
	[TIPPY_WAIT_CLUSTER] = "TippyCluster",
	[TIPPY_WAIT_PEER] = "TippyPeer",
	[TIPPY_WAIT_FOLLOWERS] = "TippyFollowers",
	[TIPPY_WAIT_LEASE] = "TippyLease",
	[TIPPY_WAIT_DECODER] = "TippyDecoder",
	[TIPPY_WAIT_LOG_FILE] = "TippyLogFile",
	[TIPPY_WAIT_COMMIT_OUTCOME] = "TippyCommitOutcome",
	[TIPPY_WAIT_SEQUENCE_BLOCK] = "TippySequenceBlock",
	[TIPPY_WAIT_SCHEMA_LOCK] = "TippySchemaLock",
	[TIPPY_WAIT_MOVE] = "TippyMove",
	[TIPPY_WAIT_VIEW] = "TippyView",
};

static uint32 *events;

uint32
tippy_wait_event(TippyWaitEvent wait)
{
	return events != NULL ? events[wait] : PG_WAIT_EXTENSION;
}

void
tippy_nap(long ms, TippyWaitEvent wait)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, ms, tippy_wait_event(wait));
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

static Size
events_size(void)
{
	return lengthof(names) * sizeof(uint32);
}

/* All at once, since some waits come where no lock may be taken. */
static void
register_events(void *memory, LWLockPadded *locks)
{
	events = memory;
	for (size_t i = 0; i < lengthof(names); i++)
		events[i] = tippy_new_wait_event(names[i]);
}

void
tippy_waits_init(void)
{
	static const TippySharedArea area = {"tippy wait events", 0, events_size, register_events};

	tippy_shared_request(&area);
}
