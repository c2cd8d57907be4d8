/*
 * status.c
 *	  How the storage worker is doing, and waiting for it.
 */
#include "postgres.h"

#include <time.h>

#include "miscadmin.h"
#include "postmaster/startup.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/pmsignal.h"
#include "storage/spin.h"

#include "common/compat.h"
#include "common/shared.h"
#include "common/waits.h"
#include "store/hooks.h"
#include "store/internal.h"

typedef struct Status
{
	slock_t mutex;
	int worker_pid;			  /* zero while the worker is down */
	TippyEngineError trouble; /* why it cannot write, or could not start */
} Status;

static Status *status;

static Size
status_size(void)
{
	return sizeof(Status);
}

static void
start_status(void *memory, LWLockPadded *locks)
{
	status = memory;
	SpinLockInit(&status->mutex);
}

void
tippy_status_init(void)
{
	static const TippySharedArea area = {"tippy status", 0, status_size, start_status};

	tippy_shared_request(&area);
}

/* Report that we could not "action" the store. */
void
tippy_report_fault(int level, const char *action, const TippyEngineError *error)
{
	int code = ERRCODE_IO_ERROR;
	const char *hint = NULL;

	switch (error->fault)
	{
		case TIPPY_FAULT_DISK_FULL:
			code = ERRCODE_DISK_FULL;
			hint = "Free some disk space. Writing then resumes by itself.";
			break;
		case TIPPY_FAULT_DAMAGE:
			code = ERRCODE_DATA_CORRUPTED;
			hint = "Restore from a backup, or start once with tippy.salvage = on to give up the damaged rows.";
			break;
		case TIPPY_FAULT_INCOMPLETE:
			code = ERRCODE_DATA_CORRUPTED;
			hint = "If this is a backup, copy all of directory \"" TIPPY_STORE_DIRECTORY "\" between its start and "
				   "its end. Otherwise put the file back, or start once with tippy.salvage = on to give up its rows.";
			break;
		case TIPPY_FAULT_VERSION:
			code = ERRCODE_FEATURE_NOT_SUPPORTED;
			hint = "Install the version of tippy that wrote this data.";
			break;
		case TIPPY_FAULT_MEMORY:
			code = ERRCODE_OUT_OF_MEMORY;
			break;
		case TIPPY_FAULT_IO:
			hint = "Remove the cause and restart the server.";
			break;
		case TIPPY_FAULT_UNREACHABLE:
			code = ERRCODE_CONNECTION_FAILURE;
			hint = "Check that tippy-memnode is running. A running server goes on by itself when it is back.";
			break;
		case TIPPY_FAULT_REFUSED:
			code = ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
			break;
		case TIPPY_FAULT_NONE:
			break;
	}
	ereport(level, (errcode(code), errmsg("could not %s the tippy store: %s", action, error->message),
					hint != NULL ? errhint("%s", hint) : 0));
}

void
tippy_status_set_worker(bool present)
{
	status->worker_pid = present ? MyProcPid : 0;
}

int
tippy_status_worker_pid(void)
{
	return status->worker_pid;
}

/* Tell backends what keeps the worker from writing, or with NULL that nothing does. */
void
tippy_status_publish(const TippyEngineError *error)
{
	SpinLockAcquire(&status->mutex);
	if (error != NULL)
		status->trouble = *error;
	else
		status->trouble.fault = TIPPY_FAULT_NONE;
	SpinLockRelease(&status->mutex);
}

/* An error would end recovery, and so a standby, which a memory node that is away is no reason for. */
bool
tippy_waits_out(const TippyEngineError *error)
{
	return error->fault == TIPPY_FAULT_UNREACHABLE && AmStartupProcess();
}

/* Refuse new values while those that we have cannot be written. */
void
tippy_status_check_writable(void)
{
	TippyEngineError trouble;

	if (likely(status->trouble.fault == TIPPY_FAULT_NONE))
		return;

	SpinLockAcquire(&status->mutex);
	trouble = status->trouble;
	SpinLockRelease(&status->mutex);
	if (trouble.fault != TIPPY_FAULT_NONE && !tippy_waits_out(&trouble))
		tippy_report_fault(ERROR, status->worker_pid != 0 ? "write to" : "open", &trouble);
}

/* Raise an error if a wait for the worker should not go on. */
void
tippy_wait_check(TippyWait *wait, bool needs_writes)
{
	bool running = status->worker_pid != 0;
	TippyEngineError error;
	instr_time elapsed;

	if (AmStartupProcess())
	{
		ProcessStartupProcInterrupts();

		/* After a crash, the postmaster restarts workers only when recovery ends, unless it is reminded. */
		if (!running)
			SendPostmasterSignal(PMSIGNAL_BACKGROUND_WORKER_CHANGE);
	}
	else
		CHECK_FOR_INTERRUPTS();

	if (!IsUnderPostmaster)
		tippy_status_publish(tippy_service_is_healthy(&error) ? NULL : &error);
	else if (!PostmasterIsAlive())
		proc_exit(1);

	if (needs_writes || !running)
		tippy_status_check_writable();

	/* Interrupts may be held off, and a shutdown brings no new worker. */
	if (!running && (ProcDiePending || proc_exit_inprogress))
		ereport(ERROR, (errcode(ERRCODE_ADMIN_SHUTDOWN), errmsg("the tippy storage worker has shut down")));

	INSTR_TIME_SET_CURRENT(elapsed);
	if (INSTR_TIME_IS_ZERO(wait->since))
		wait->since = elapsed;
	INSTR_TIME_SUBTRACT(elapsed, wait->since);

	/* An error would end recovery, which a slow disk is no reason for. */
	if (INSTR_TIME_GET_MILLISEC(elapsed) < tippy_store_timeout || (running && AmStartupProcess()))
		return;
	if (running)
		ereport(ERROR, (errcode(ERRCODE_IO_ERROR),
						errmsg("the tippy storage worker did not answer within %d ms", tippy_store_timeout),
						errhint("Check the disk, or raise tippy.store_timeout.")));
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("the tippy storage worker is not running"),
			 errhint("See the server log, and check that max_worker_processes leaves room for it.")));
}

/* One step of a wait for the worker to write. */
void
tippy_wait_nap(TippyWait *wait, long milliseconds)
{
	tippy_wait_check(wait, true);

	/* Our latch is left alone: the caller may be in a loop of its own that needs it. */
	WaitLatch(NULL, WL_TIMEOUT | (IsUnderPostmaster ? WL_EXIT_ON_PM_DEATH : 0), milliseconds,
			  tippy_wait_event(TIPPY_WAIT_STORE));
}

/* The end of a wait that begins now, on CLOCK_MONOTONIC. */
struct timespec
tippy_monotonic_after(long milliseconds)
{
	struct timespec until;

	clock_gettime(CLOCK_MONOTONIC, &until);
	until.tv_nsec += milliseconds * 1000000L;
	until.tv_sec += until.tv_nsec / 1000000000L;
	until.tv_nsec %= 1000000000L;
	return until;
}

/* Returns false after the time, or a signal. */
bool
tippy_semaphore_wait(sem_t *semaphore, long milliseconds)
{
	struct timespec until = tippy_monotonic_after(milliseconds);

	return sem_clockwait(semaphore, CLOCK_MONOTONIC, &until) == 0;
}
