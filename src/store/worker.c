/*
 * worker.c
 *	  The storage worker's main thread, which holds back checkpoints.
 *
 * A checkpoint lets go of the WAL before its redo pointer, so every value that
 * was logged there must be durable in LevelDB first.  Values enter the queue
 * before they are logged, and three rules cover them:
 *
 * - While the queue is open, the worker makes every checkpoint wait for a sync.
 * - The worker closes the queue and syncs before it exits.  While it is down,
 *	 therefore, nothing is pending, and checkpoints need no gate.
 * - If it cannot sync, it exits as if it had crashed.  The postmaster then ends
 *	 the checkpointer, and recovery replays the values.
 *
 * Restartpoints do not pass this gate; wal.c sees to those.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/procsignal.h"
#include "storage/sinvaladt.h"
#include "utils/guc.h"

#include "common/compat.h"
#include "common/waits.h"
#include "common/worker.h"
#include "store/internal.h"

#define WORKER_NAME "tippy storage worker"

/* Nothing tells of a checkpoint, so the worker looks; more often for a while after it saw one, and less once the WAL is still. */
#define IDLE_TICK_MS 200
#define TICKS_UNTIL_IDLE 60
#define TICK_MS 50
#define QUICK_TICK_MS 4
#define QUICK_TICKS 25

#define CRASH_EXIT_CODE 2

/* This one, the janitor, and PostgreSQL's launcher for logical replication, which registers before us. */
#define LEAST_WORKERS 3

PGDLLEXPORT void tippy_storage_worker_main(Datum argument);

static bool serving;
static bool gating;

void
tippy_worker_init(void)
{
	BackgroundWorker worker = {
		.bgw_name = WORKER_NAME,
		.bgw_type = WORKER_NAME,
		.bgw_flags = BGWORKER_SHMEM_ACCESS,
		.bgw_start_time = BgWorkerStart_PostmasterStart,
		.bgw_restart_time = 1,
		.bgw_library_name = "tippy",
		.bgw_function_name = "tippy_storage_worker_main",
	};

	if (!IsPostmasterEnvironment)
		return;
	if (max_worker_processes < LEAST_WORKERS)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("max_worker_processes leaves no room for tippy's workers"),
						errhint("Set max_worker_processes to at least %d; the default is 8.", LEAST_WORKERS)));
	RegisterBackgroundWorker(&worker);
}

/* Runs at every orderly exit, while this process still holds back checkpoints. */
static void
stop_serving(int code, Datum argument)
{
	bool recovered = gating || tippy_queue_is_open();
	TippyEngineError error;

	tippy_status_set_worker(false);
	tippy_queue_set_open(false);
	if (recovered)
	{
		tippy_clock_close();
		tippy_mark_stopped();
	}
	if (!tippy_service_stop(recovered ? TIPPY_POSITION_ALL : TIPPY_POSITION_SAME, &error))
	{
		tippy_report_fault(LOG, "close", &error);
		_exit(CRASH_EXIT_CODE);
	}
}

static void
start_serving(void)
{
	tippy_service_start();
	tippy_status_publish(NULL);
	tippy_status_set_worker(true);
	serving = true;
}

/* In single-user mode, run the worker's threads in this process. */
void
tippy_worker_need(void)
{
	if (likely(IsUnderPostmaster))
		return;
	if (!serving)
	{
		start_serving();
		on_shmem_exit(stop_serving, 0);
	}
	if (!tippy_queue_is_open() && !RecoveryInProgress())
	{
		tippy_queue_set_open(true);
		tippy_store_sync(TIPPY_POSITION_ALL);
		tippy_origin_register();
	}
}

/*
 * Checkpoints heed only processes in the ProcArray, which a connection to no
 * database joins.  A worker that starts before recovery may not register for a
 * connection, but nothing keeps it from making one afterwards.
 */
static void
raise_gate(void)
{
	MyBgworkerEntry->bgw_flags |= BGWORKER_BACKEND_DATABASE_CONNECTION;
	BackgroundWorkerInitializeConnectionByOid(InvalidOid, InvalidOid, 0);

	tippy_my_lxid = GetNextLocalTransactionId();
	MyProc->delayChkptFlags |= DELAY_CHKPT_START | DELAY_CHKPT_COMPLETE;
	pg_memory_barrier();
	gating = true;
}

/*
 * Once it has set its redo pointer, a checkpoint waits twice, once for each of
 * our flags, until our virtual transaction id changes.  The first change may
 * rest on an older reading of the pointer; the second cannot.
 *
 * Returns true if a sync is under way.
 */
static bool
tend_gate(void)
{
	XLogRecPtr redo = GetRedoRecPtr();

	tippy_service_request_sync(redo);
	if (tippy_service_synced() != redo)
		return true;

	pg_memory_barrier();
	tippy_my_lxid = GetNextLocalTransactionId();

	/* Not before the first sync, for until then the newest point claims to hold all WAL. */
	if (!tippy_queue_is_open())
	{
		tippy_origin_register();
		tippy_queue_set_open(true);
	}
	return false;
}

static bool
publish_health(void)
{
	static TippyFault last = TIPPY_FAULT_NONE;
	TippyEngineError error = {TIPPY_FAULT_NONE};
	bool healthy = tippy_service_is_healthy(&error);

	if (error.fault != last)
	{
		tippy_status_publish(&error);
		if (healthy)
			ereport(LOG, (errmsg("the tippy store can be written again")));
		else
			tippy_report_fault(WARNING, "write to", &error);
		last = error.fault;
	}
	return healthy;
}

static long
tick_ms(void)
{
	static XLogRecPtr seen;
	static int still_ticks;
	XLogRecPtr end = gating ? GetXLogInsertRecPtr() : InvalidXLogRecPtr;

	still_ticks = gating && end == seen ? Min(still_ticks + 1, TICKS_UNTIL_IDLE) : 0;
	seen = end;
	return still_ticks < TICKS_UNTIL_IDLE ? TICK_MS : IDLE_TICK_MS;
}

void
tippy_storage_worker_main(Datum argument)
{
	int quick_ticks = QUICK_TICKS;

	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGUSR1, procsignal_sigusr1_handler);
	BackgroundWorkerUnblockSignals();

	start_serving();
	before_shmem_exit(stop_serving, 0);

	while (!ShutdownRequestPending)
	{
		bool healthy = publish_health();

		CHECK_FOR_INTERRUPTS();
		tippy_worker_reload();
		if (!gating && !RecoveryInProgress())
			raise_gate();
		if (gating && tend_gate() && healthy)
			quick_ticks = QUICK_TICKS;

		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, quick_ticks > 0 ? QUICK_TICK_MS : tick_ms(),
				  tippy_wait_event(TIPPY_WAIT_IDLE));
		ResetLatch(MyLatch);
		quick_ticks = Max(quick_ticks - 1, 0);
	}

	/* Zero would tell the postmaster never to start us again. */
	proc_exit(1);
}
