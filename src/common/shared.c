/*
 * shared.c
 *	  The one pair of shared memory hooks.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

#include "common/shared.h"
#include "common/waits.h"

static List *areas;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static void
request_areas(void)
{
	ListCell *cell;

	if (next_request_hook)
		next_request_hook();

	foreach (cell, areas)
	{
		const TippySharedArea *area = lfirst(cell);

		RequestAddinShmemSpace(area->size());
		if (area->nlocks > 0)
			RequestNamedLWLockTranche(area->name, area->nlocks);
	}
}

/* Runs in the postmaster, whose children inherit the pointers. */
static void
start_areas(void)
{
	ListCell *cell;

	if (next_startup_hook)
		next_startup_hook();

	foreach (cell, areas)
	{
		const TippySharedArea *area = lfirst(cell);
		Size size = area->size();
		bool found;

		/* The segment is newly mapped, so its pages are zero and untouched. */
		void *memory = ShmemInitStruct(area->name, size, &found);

		area->start(memory, area->nlocks > 0 ? GetNamedLWLockTranche(area->name) : NULL);
	}
}

void
tippy_shared_request(const TippySharedArea *area)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	areas = lappend(areas, unconstify(TippySharedArea *, area));
	MemoryContextSwitchTo(caller);
}

void
tippy_shared_init(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_areas;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_areas;
	tippy_waits_init();
}
