/*
 * progress.c
 *	  Keep each backend's current step in shared memory.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/spin.h"
#include "utils/builtins.h"

#include "common/progress.h"
#include "common/shared.h"
#include "common/watch.h"

typedef struct Slot
{
	slock_t mutex;
	TippyProgress progress; /* its pid is zero between steps */
} Slot;

static Slot *slots;
static Slot *mine; /* during a step */
static TippyWatch watch;

void
tippy_progress_begin(Oid relid, const char *step, int64 total)
{
	TippyProgress progress = {.pid = MyProcPid, .database = MyDatabaseId, .relid = relid, .total = total};

	namestrcpy(&progress.step, step);
	tippy_watch_arm(watch);
	mine = &slots[MyProc - ProcGlobal->allProcs];
	SpinLockAcquire(&mine->mutex);
	mine->progress = progress;
	SpinLockRelease(&mine->mutex);
}

void
tippy_progress_advance(void)
{
	if (mine == NULL)
		return;
	SpinLockAcquire(&mine->mutex);
	mine->progress.done++;
	SpinLockRelease(&mine->mutex);
}

void
tippy_progress_end(void)
{
	if (mine == NULL)
		return;
	SpinLockAcquire(&mine->mutex);
	mine->progress.pid = 0;
	SpinLockRelease(&mine->mutex);
	mine = NULL;
}

bool
tippy_progress_read(int backend, TippyProgress *progress)
{
	SpinLockAcquire(&slots[backend].mutex);
	*progress = slots[backend].progress;
	SpinLockRelease(&slots[backend].mutex);
	return progress->pid != 0;
}

static void
end_with_transaction(XactEvent event)
{
	tippy_progress_end();
}

static void
end_with_subtransaction(SubXactEvent event, SubTransactionId subid, SubTransactionId parent, void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		tippy_progress_end();
}

static Size
slots_size(void)
{
	return mul_size(MaxBackends, sizeof(Slot));
}

static void
start_slots(void *memory, LWLockPadded *locks)
{
	slots = memory;
	for (int i = 0; i < MaxBackends; i++)
		SpinLockInit(&slots[i].mutex);
}

void
tippy_progress_init(void)
{
	static const TippySharedArea area = {"tippy progress", 0, slots_size, start_slots};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, end_with_transaction);
	RegisterSubXactCallback(end_with_subtransaction, NULL);
}
