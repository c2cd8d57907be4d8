/*
 * batch.c
 *	  The transactions of the apply worker.
 *
 * The source's replication origin records the position in the same commit as the
 * rows, so each entry is applied exactly once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/waits.h"
#include "repl/batch.h"
#include "repl/copies.h"

TippyApplier tippy_applier;
TippyBatch tippy_batch;

static TippyReplState *state;
static TippySource *source;
static bool holds_locks;
static FullTransactionId committed_by;

TippySource
tippy_applier_source(void)
{
	TippySource copy;

	SpinLockAcquire(&state->mutex);
	copy = *source;
	SpinLockRelease(&state->mutex);
	return copy;
}

void
tippy_applier_check_wanted(void)
{
	static int64 revision_seen;
	TippyLogControl control;

	tippy_repl_worker_interrupts();
	if (tippy_applier_source().generation != tippy_applier.generation)
		proc_exit(0);

	if (!tippy_applier.removing && tippy_map()->revision != revision_seen)
	{
		revision_seen = tippy_map()->revision;
		if (tippy_log_read_control(tippy_applier.source, &control) &&
			tippy_source_is_abandoned(tippy_applier.source, &control))
			proc_exit(0);
	}
}

void
tippy_applier_nap(long ms)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, ms, tippy_wait_event(TIPPY_WAIT_IDLE));
	ResetLatch(MyLatch);
	tippy_applier_check_wanted();
}

void
tippy_batch_begin(void)
{
	if (!IsTransactionState())
		StartTransactionCommand();
	MemoryContextSwitchTo(tippy_batch.row_context);
}

void
tippy_applier_publish(void)
{
	SpinLockAcquire(&state->mutex);
	if (source->generation == tippy_applier.generation)
	{
		source->applied = tippy_applier.applied;
		source->settled = tippy_applier.settled;
		source->committed_at = Max(source->committed_at, XactLastCommitEnd);
		source->committed_by = Max(source->committed_by, U64FromFullTransactionId(committed_by));
	}
	SpinLockRelease(&state->mutex);
}

/* Say whether the current transaction may hold rows; see tippy_batch_await_older(). */
static void
set_holds_locks(bool holds)
{
	uint64 tenure = holds ? tippy_map()->nodes[tippy_applier.source].tenure + 1 : 0;

	holds_locks = holds;
	SpinLockAcquire(&state->mutex);
	source->batch_tenure = tenure;
	SpinLockRelease(&state->mutex);
}

void
tippy_batch_commit(void)
{
	if (!IsTransactionState())
		return;

	tippy_copies_close();
	tippy_batch.number++;

	/* The origin advances only with a commit record. */
	if (tippy_batch.position > tippy_applier.applied)
		committed_by = GetTopFullTransactionId();
	replorigin_session_origin_lsn = tippy_batch.position;
	replorigin_session_origin_timestamp = tippy_batch.commit_time;
	CommitTransactionCommand();
	tippy_applier.applied = tippy_batch.position;
	tippy_applier.settled = tippy_batch.settled;

	/* An abort's record would advance the origin too. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	MemoryContextSwitchTo(tippy_batch.row_context);

	set_holds_locks(false);
	tippy_batch.rows = 0;
	pgstat_report_stat(false);
}

void
tippy_batch_restart(void)
{
	tippy_batch_commit();
	tippy_applier_check_wanted();
	tippy_batch_begin();
}

/*
 * We cannot queue for the lock, since its holder may admit us meanwhile.  So the
 * deadlock detector does not see us wait, and we give up what we hold in time.
 */
void
tippy_batch_lock_table(Oid relid, bool as_guest)
{
	TimestampTz start = 0;

	for (long pause = 1; !tippy_copies_try_lock(relid, as_guest); pause = Min(2 * pause, TIPPY_APPLY_POLL_MS))
	{
		if (start == 0)
			start = tippy_steady_now();
		if (holds_locks && TimestampDifferenceExceeds(start, tippy_steady_now(), DeadlockTimeout))
		{
			tippy_batch.contested_table = relid;
			ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE), errmsg_internal("apply yields its locks")));
		}
		tippy_applier_nap(pause);
	}
	if (!holds_locks)
		set_holds_locks(true);
}

void
tippy_batch_await_older(void)
{
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
		for (;;)
		{
			uint64 tenure = tippy_map()->nodes[id].tenure;
			TippySource *other = &state->sources[id];
			bool is_old;

			SpinLockAcquire(&state->mutex);
			is_old = other->apply_latch != NULL && other->batch_tenure != 0 && other->batch_tenure <= tenure;
			SpinLockRelease(&state->mutex);
			if (!is_old)
				break;
			tippy_applier_nap(TIPPY_APPLY_POLL_MS);
		}
}

void
tippy_applier_set_copy_state(TippyCopyState copy_state)
{
	TippyLogControl control;

	tippy_source_lock(tippy_applier.source);
	if (tippy_applier_source().generation == tippy_applier.generation)
	{
		if (!tippy_log_read_control(tippy_applier.source, &control) || copy_state == TIPPY_COPY_VOID)
			tippy_source_discard(tippy_applier.source, &control, TIPPY_COPY_VOID);
		else
		{
			control.state = copy_state;
			tippy_log_write_control(tippy_applier.source, &control);
			SpinLockAcquire(&state->mutex);
			source->state = copy_state;
			SpinLockRelease(&state->mutex);
		}
	}
	tippy_source_unlock(tippy_applier.source);
}

void
tippy_batch_forget(void)
{
	tippy_copies_forget();
	set_holds_locks(false);
	tippy_batch.rows = 0;
}

void
tippy_batch_init(void)
{
	state = tippy_repl_state();
	source = &state->sources[tippy_applier.source];
	tippy_batch.row_context = AllocSetContextCreate(TopMemoryContext, "tippy apply row", ALLOCSET_DEFAULT_SIZES);
	tippy_copies_init(tippy_applier.source);
	set_holds_locks(false);
}
