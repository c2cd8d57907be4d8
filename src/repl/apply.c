/*
 * apply.c
 *	  The worker that applies one source's log, or removes its copy.
 *
 * If the log does not fit the copy, the copy is declared void and the source
 * builds a new one.  After any other error the worker is simply started again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_replication_origin.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "repl/batch.h"
#include "repl/replay.h"

/* Unless it is behind, apply begins no more often than this, so that small entries share a transaction. */
#define PACE_MS 10

#define TRIM_INTERVAL_MS 2000
#define IDLE_NAP_MS 2000

PGDLLEXPORT void tippy_apply_main(Datum argument);

/* A segment goes only once the commits that applied it are durable, and its parts are finished. */
static void
trim_log(void)
{
	static TimestampTz trimmed_at;
	static XLogRecPtr trimmed_to;
	TippySource now = tippy_applier_source();

	if (trimmed_to == tippy_applier.settled ||
		!TimestampDifferenceExceeds(trimmed_at, tippy_steady_now(), TRIM_INTERVAL_MS))
		return;

	XLogFlush(XactLastCommitEnd);
	tippy_source_lock(tippy_applier.source);
	if (tippy_applier_source().generation == tippy_applier.generation)
		tippy_log_trim(tippy_applier.source, now.needed, tippy_applier.settled);
	tippy_source_unlock(tippy_applier.source);
	trimmed_at = tippy_steady_now();
	trimmed_to = Min(tippy_applier.settled, now.needed);
}

static void
apply_for_ever(void)
{
	MemoryContextSwitchTo(TopMemoryContext);
	tippy_batch.position = tippy_applier.applied;
	tippy_batch.settled = tippy_applier.settled;
	tippy_replay_begin();
	MemoryContextSwitchTo(tippy_batch.row_context);

	/* Wait for it while we hold nothing else. */
	if (OidIsValid(tippy_batch.contested_table))
	{
		Oid relid = tippy_batch.contested_table;

		tippy_batch.contested_table = InvalidOid;
		tippy_batch_begin();
		tippy_batch_lock_table(relid, true);
	}

	for (;;)
	{
		TippySource now = tippy_applier_source();
		XLogRecPtr before = tippy_applier.applied;
		bool more;

		do
			more = now.received > tippy_batch.position && now.acknowledged > tippy_batch.position &&
				   tippy_replay_entry(&now);
		while (more && tippy_batch.rows < TIPPY_BATCH_ROWS);

		tippy_batch_commit();
		tippy_applier_publish();
		trim_log();
		if (more)
			tippy_applier_check_wanted();
		else if (tippy_applier.applied != before)
		{
			(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, PACE_MS, tippy_wait_event(TIPPY_WAIT_IDLE));
			tippy_applier_check_wanted();
		}
		else
		{
			pgstat_report_stat(false);
			tippy_applier_nap(IDLE_NAP_MS);
		}
	}
}

/* Might the same entry go through at another try? */
static bool
is_transient(int code)
{
	switch (ERRCODE_TO_CATEGORY(code))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
		case ERRCODE_TRANSACTION_ROLLBACK:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_OPERATOR_INTERVENTION:
		case ERRCODE_SYSTEM_ERROR:
			return true;
		default:
			return code == ERRCODE_LOCK_NOT_AVAILABLE;
	}
}

/* Clean up after an error.  Returns only if the transaction was given up on purpose. */
static void
recover_from_error(void)
{
	int code = geterrcode();
	bool yielded = OidIsValid(tippy_batch.contested_table);

	HOLD_INTERRUPTS();
	if (!yielded)
		EmitErrorReport();
	AbortOutOfAnyTransaction();
	LWLockReleaseAll();
	MemoryContextSwitchTo(TopMemoryContext);
	FlushErrorState();
	RESUME_INTERRUPTS();

	tippy_batch_forget();
	tippy_replay_end();
	if (yielded)
		return;

	if (!is_transient(code) && tippy_applier_source().generation == tippy_applier.generation)
	{
		ereport(LOG, (errmsg("giving up the copy of node \"%s\", which will build a new one",
							 NameStr(tippy_map()->nodes[tippy_applier.source].name))));
		tippy_applier_set_copy_state(TIPPY_COPY_VOID);
	}
	proc_exit(1);
}

/* A source's replication origin, made if need be, and durably set to a position if one is given. */
RepOriginId
tippy_source_origin(TippyNodeId id, const XLogRecPtr *position)
{
	MemoryContext caller = CurrentMemoryContext;
	RepOriginId origin;
	char *name;

	StartTransactionCommand();
	name = tippy_repl_origin_name(id);
	origin = replorigin_by_name(name, true);
	if (origin == InvalidRepOriginId)
		origin = replorigin_create(name);
	if (position != NULL)
	{
		LockRelationOid(ReplicationOriginRelationId, RowExclusiveLock);
		replorigin_advance(origin, *position, InvalidXLogRecPtr, true, true);
		XLogFlush(XactLastRecEnd);
	}
	ForceSyncCommit();
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
	return origin;
}

/* Have this session's changes left out of the outgoing log, and learn how far it had got. */
static void
take_origin(bool from_start)
{
	TippyReplState *state = tippy_repl_state();
	RepOriginId origin =
		tippy_source_origin(tippy_applier.source, from_start ? &(XLogRecPtr){InvalidXLogRecPtr} : NULL);

	SpinLockAcquire(&state->mutex);
	state->sources[tippy_applier.source].origin = origin;
	SpinLockRelease(&state->mutex);

	tippy_origin_session_setup(origin);
	replorigin_session_origin = origin;
	tippy_applier.applied = tippy_batch.position = replorigin_session_get_progress(true);
}

/* If the source has chosen other followers, discard its log and return true. */
static bool
begin_removal(void)
{
	TippyReplState *state = tippy_repl_state();
	TippyLogControl control;
	bool abandoned;

	tippy_source_lock(tippy_applier.source);
	(void) tippy_log_read_control(tippy_applier.source, &control);
	abandoned = tippy_source_is_abandoned(tippy_applier.source, &control);
	if (abandoned)
	{
		SpinLockAcquire(&state->mutex);
		state->sources[tippy_applier.source].session++;
		SpinLockRelease(&state->mutex);
		tippy_source_discard(tippy_applier.source, &control, TIPPY_COPY_VOID);
	}
	tippy_applier.generation = tippy_applier_source().generation;
	tippy_source_unlock(tippy_applier.source);
	return abandoned;
}

/* The directory goes last, as the reminder that rows may be left. */
static void
remove_copy(void)
{
	tippy_replay_clear();
	tippy_batch_commit();
	XLogFlush(XactLastCommitEnd);

	tippy_source_lock(tippy_applier.source);
	if (tippy_applier_source().generation == tippy_applier.generation)
		tippy_log_remove(tippy_applier.source);
	tippy_source_unlock(tippy_applier.source);
	ereport(LOG, (errmsg("removed the copy of node \"%s\"", NameStr(tippy_map()->nodes[tippy_applier.source].name))));
}

static Latch **
apply_latch(TippyReplState *shared)
{
	return &shared->sources[tippy_applier.source].apply_latch;
}

void
tippy_apply_main(Datum argument)
{
	TippySource start;

	tippy_applier.source = DatumGetInt32(argument);
	tippy_repl_worker_start(InvalidOid, apply_latch);
	tippy_batch_init();
	tippy_replay_init();

	tippy_applier.removing = begin_removal();
	start = tippy_applier_source();
	if (start.generation != tippy_applier.generation || (start.state == TIPPY_COPY_VOID && !tippy_applier.removing))
		return;

	tippy_applier.own_only = start.state == TIPPY_COPY_OWN;
	take_origin(start.state != TIPPY_COPY_WHOLE && !tippy_applier.own_only);
	if (tippy_applier.removing)
	{
		remove_copy();
		return;
	}

	for (;;)
	{
		PG_TRY();
		{
			apply_for_ever();
		}
		PG_CATCH();
		{
			recover_from_error();
		}
		PG_END_TRY();
	}
}
