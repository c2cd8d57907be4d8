/*
 * commit.c
 *	  Hold a commit, and those who have read it, until it is acknowledged.
 *
 * PostgreSQL makes a transaction visible before it lets us wait.  So a writer
 * enters a register before it commits and leaves once it is acknowledged, and a
 * reader waits for the registered writers that it can see.  A writer that gives
 * up leaves its commit behind as an orphan, and readers wait for that instead.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "cluster/monotonic.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/database.h"
#include "cluster/settings.h"
#include "common/shared.h"
#include "common/waits.h"
#include "repl/demand.h"
#include "repl/repl.h"
#include "repl/state.h"

#define ALL_TABLES PG_UINT64_MAX

/* Time enough for the cluster to replace a synchronous follower that is silent, if it can. */
#define REPLACEMENT_MS 5000

/*
 * One for each backend.  Readers take no lock: if they see the fields of a later
 * registration, the ticket that they read first has changed, which ends their wait.
 */
typedef struct Writer
{
	pg_atomic_uint32 ticket; /* odd while registered */
	Oid database;
	TransactionId xid;		  /* invalid for COMMIT PREPARED, which readers take as visible */
	uint64 tables;			  /* see tippy_table_bit() */
	pg_atomic_uint64 awaited; /* a position in its database's log, or invalid */
} Writer;

typedef struct Awaited
{
	Writer *writer;
	uint32 ticket;
} Awaited;

TippyWatch tippy_commit_watch;

static Writer *writers;
static ProcessUtility_hook_type next_utility_hook;

static uint64 written_tables;
static Writer *registration;
static bool abandoned;

/* Of the present wait, of this backend's last commit, and of the transaction that it last prepared. */
static TippyDemand demand;
static TippyDemand commit_demand;
static TippyDemand prepared_demand;
static char prepared_gid[GIDSIZE];

/* The epoch in which this backend last committed or prepared, and where the WAL ended after a PREPARE. */
static uint64 commit_epoch;
static XLogRecPtr prepared_at;

static Size
area_size(void)
{
	return MaxBackends * sizeof(Writer);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	writers = memory;
	for (int i = 0; i < MaxBackends; i++)
	{
		pg_atomic_init_u32(&writers[i].ticket, 0);
		pg_atomic_init_u64(&writers[i].awaited, InvalidXLogRecPtr);
	}
}

/* Sets of tables are 64-bit filters.  A collision costs a needless wait. */
uint64
tippy_table_bit(Oid relid)
{
	return UINT64CONST(1) << (murmurhash32(relid) % 64);
}

void
tippy_repl_note_write(Relation rel)
{
	tippy_watch_arm(tippy_commit_watch);
	written_tables |= tippy_table_bit(RelationGetRelid(rel));
	tippy_demand_raise(&tippy_own_demand, rel);
	tippy_schema_note_write(rel);
}

/* The transaction puts something other than rows in the log. */
void
tippy_commit_note_entry(void)
{
	tippy_watch_arm(tippy_commit_watch);
	written_tables |= tippy_table_bit(InvalidOid);
	tippy_demand_raise(&tippy_own_demand, NULL);
}

bool
tippy_commit_has_entry(void)
{
	return written_tables != 0;
}

static uint64
own_epoch(void)
{
	const TippyMap *map = tippy_map();

	return map->self != TIPPY_NO_NODE ? map->nodes[map->self].epoch : 0;
}

/* The synchronous followers, or all nodes if the map has not been read yet or this node was failed over. */
static TippyNodeSet
synchronous_followers(void)
{
	const TippyMap *map = tippy_map();

	if (map->self == TIPPY_NO_NODE || !(map->members & TIPPY_NODE_BIT(map->self)) ||
		(map->nodes[map->self].phase >= TIPPY_LOG_SEALED && tippy_fenced()))
		return TIPPY_ALL_NODES;
	return map->nodes[map->self].synchronous;
}

static bool
is_acknowledged(TippyReplState *state, XLogRecPtr position)
{
	return demand.followers == 0 ||
		   ((tippy_repl_read(&state->acknowledged) >= position || synchronous_followers() == 0) &&
			tippy_demand_is_met(demand, position));
}

/* How many milliseconds to wait for the synchronous followers while they make no progress. */
int
tippy_commit_patience(void)
{
	TippyNodeSet awaited = synchronous_followers() | tippy_demand_relies_on(demand);

	if (awaited & tippy_silent_nodes())
		return Min(tippy_commit_timeout, tippy_failure_timeout + REPLACEMENT_MS);
	return tippy_commit_timeout;
}

/*
 * Milliseconds that a wait for "position" has left.  The clock starts anew
 * whenever the log moves toward it, for a large transaction takes its time.
 */
static long
time_left(TippyReplState *state, XLogRecPtr position, TimestampTz start)
{
	SpinLockAcquire(&state->mutex);
	start = Max(start, state->delivered_at);
	if (state->decoded < position)
		start = Max(start, state->decoder_busy_at);
	SpinLockRelease(&state->mutex);

	/* Nothing wakes us when a follower falls silent. */
	return Min(TimestampDifferenceMilliseconds(tippy_steady_now(),
											   TimestampTzPlusMilliseconds(start, (int64) tippy_commit_patience())),
			   REPLACEMENT_MS / 5);
}

static void
enter_register(TransactionId xid, uint64 tables)
{
	TippyReplState *state = tippy_repl_state();
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_COMMIT, InvalidOid);

	/* An abort releases this, though it is the session's. */
	(void) LockAcquire(&tag, ShareLock, true, false);

	tippy_watch_arm(tippy_commit_watch);
	registration = &writers[MyProc - ProcGlobal->allProcs];
	registration->database = MyDatabaseId;
	registration->xid = xid;
	registration->tables = tables;
	pg_atomic_fetch_add_u32(&registration->ticket, 1);
	pg_atomic_fetch_add_u32(&state->writers, 1);
	abandoned = false;
}

static void
leave_register(void)
{
	TippyReplState *state = tippy_repl_state();

	pg_atomic_fetch_add_u32(&registration->ticket, 1);
	pg_atomic_fetch_sub_u32(&state->writers, 1);
	registration = NULL;
	ConditionVariableBroadcast(&state->released);
}

static void
make_orphan(TippyReplState *state, XLogRecPtr position)
{
	SpinLockAcquire(&state->mutex);
	state->orphaned = Max(state->orphaned, position);
	SpinLockRelease(&state->mutex);
}

/*
 * Tell the client that the outcome is unknown, and end the session.  Raising the
 * error would have PostgreSQL abort a transaction that has committed, so it is
 * only reported, and the session dies at its next check for interrupts.
 */
static void
abandon_commit(const char *reason)
{
	MemoryContext caller = CurrentMemoryContext;

	if (errstart(FATAL, TEXTDOMAIN))
	{
		errcode(ERRCODE_TRANSACTION_RESOLUTION_UNKNOWN);
		errmsg("the outcome of the commit is unknown");
		errdetail_internal("%s", reason);
		errhint("The transaction has committed on this node, but no follower is known to have it.  "
				"Check whether it took effect before you repeat it.");
		EmitErrorReport();
		FlushErrorState();
	}
	MemoryContextSwitchTo(caller);

	/* Some drivers drop the SQLSTATE if the connection ends before the command does. */
	ReadyForQuery(whereToSendOutput);
	whereToSendOutput = DestNone;
	ProcDiePending = true;
	InterruptPending = true;
	abandoned = true;
}

static bool
is_deposed(void)
{
	return commit_epoch != 0 && own_epoch() != commit_epoch && tippy_fenced();
}

/* Wake all who wait for the sender, but of the committers only those who wait for no more than a position. */
void
tippy_wake_waiters(XLogRecPtr up_to)
{
	pg_memory_barrier();
	for (int i = 0; i < MaxBackends; i++)
	{
		XLogRecPtr awaited = pg_atomic_read_u64(&writers[i].awaited);

		if (XLogRecPtrIsInvalid(awaited) || awaited > up_to)
			continue;
		pg_read_barrier();
		if (writers[i].database == MyDatabaseId)
			SetLatch(&GetPGProcByNumber(i)->procLatch);
	}
	ConditionVariableBroadcast(&tippy_repl_state()->advanced);
}

/*
 * Returns NULL once the position is acknowledged, or else why the wait ended.
 *
 * A condition variable will not do.  Its own sleep ignores the interrupts that
 * are held off here, and on PostgreSQL 15 two backends that prepare to sleep on it
 * anew can pass one wake-up back and forth for as long as they wait.
 */
static const char *
await_acknowledgement(TippyReplState *state, XLogRecPtr position)
{
	TimestampTz start = tippy_steady_now();
	Writer *writer = &writers[MyProc - ProcGlobal->allProcs];
	const char *failure = NULL;

	writer->database = MyDatabaseId;
	(void) pg_atomic_exchange_u64(&writer->awaited, position);
	for (;;)
	{
		long timeout;

		ResetLatch(MyLatch);
		if (is_acknowledged(state, position) && !is_deposed())
			break;

		if (tippy_demand_relies_on(demand) != 0)
			tippy_repl_hurry();
		timeout = time_left(state, position, start);
		if (is_deposed())
			failure = "This node was failed over while the session waited for the synchronous followers.";
		else if (ProcDiePending)
			failure = "The session was ended while it waited for the synchronous followers.";
		else if (QueryCancelPending)
			failure = "The wait for the synchronous followers was canceled.";
		else if (timeout <= 0)
			failure = "The synchronous followers did not answer in time.";
		else if (WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_POSTMASTER_DEATH, timeout,
						   tippy_wait_event(TIPPY_WAIT_FOLLOWERS)) &
				 WL_POSTMASTER_DEATH)
			failure = "The server ended while the session waited for the synchronous followers.";
		if (failure != NULL)
			break;
	}
	pg_atomic_write_u64(&writer->awaited, InvalidXLogRecPtr);
	return failure;
}

/* The registered transaction is now visible, and its WAL is flushed up to "position". */
static void
finish_commit(XLogRecPtr position)
{
	TippyReplState *state = tippy_repl_state();
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_COMMIT, InvalidOid);
	const char *failure;

	tippy_repl_wake(&state->decoder_latch);
	LockRelease(&tag, ShareLock, true);

	demand = commit_demand;
	failure = await_acknowledgement(state, position);
	if (failure != NULL)
	{
		make_orphan(state, position);
		abandon_commit(failure);
	}
	leave_register();
}

bool
tippy_repl_wait_commit(void)
{
	if (registration != NULL)
		finish_commit(XactLastCommitEnd);
	return !abandoned;
}

void
tippy_repl_wait_prepared(void)
{
	XLogRecPtr position = prepared_at;
	const char *failure;

	prepared_at = InvalidXLogRecPtr;
	demand = prepared_demand;
	if (XLogRecPtrIsInvalid(position) || (failure = await_acknowledgement(tippy_repl_state(), position)) == NULL)
		return;
	CHECK_FOR_INTERRUPTS();
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("could not replicate a prepared transaction"),
					errdetail_internal("%s", failure)));
}

static void
settle_demand(void)
{
	uint64 changed = tippy_schema_before_commit();

	if (changed != 0)
		tippy_commit_note_entry();
	written_tables |= changed;
	commit_demand = tippy_own_demand;
	if (written_tables != 0 && TransactionIdIsValid(GetTopTransactionIdIfAny()))
		tippy_demand_check(commit_demand);
}

static void
transaction_event(XactEvent event)
{
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			settle_demand();
			if (written_tables != 0 && TransactionIdIsValid(GetTopTransactionIdIfAny()))
			{
				commit_epoch = own_epoch();
				tippy_permit_before_commit();

				/* Only WAL that is flushed can be decoded. */
				ForceSyncCommit();
				enter_register(GetTopTransactionIdIfAny(), written_tables);
			}
			return;
		case XACT_EVENT_PRE_PREPARE:
			settle_demand();
			prepared_demand = commit_demand;
			commit_epoch = own_epoch();
			tippy_permit_before_commit();
			return;
		case XACT_EVENT_ABORT:
			if (registration != NULL)
				leave_register();
			break;
		case XACT_EVENT_PREPARE:
			if (written_tables != 0)
			{
				prepared_at = GetFlushRecPtr(NULL);
				tippy_repl_wake(&tippy_repl_state()->decoder_latch);
			}
			break;
		case XACT_EVENT_COMMIT:
		case XACT_EVENT_PARALLEL_COMMIT:
		case XACT_EVENT_PARALLEL_ABORT:
			break;
		default:
			return;
	}
	written_tables = 0;
	tippy_own_demand = (TippyDemand){0};
	tippy_schema_end_transaction();
	tippy_drain_end_transaction();
	tippy_permit_end_transaction();
}

/* Not before its locks are gone, which the decoder or a type's output function might wait for. */
static void
after_transaction(bool committed)
{
	if (committed)
		(void) tippy_repl_wait_commit();
}

static void
subtransaction_event(SubXactEvent event, SubTransactionId subtransaction, SubTransactionId parent, void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		tippy_schema_end_subtransaction(subtransaction);
}

/* No callback runs for COMMIT PREPARED, and nothing says what the transaction wrote. */
static void
process_utility(PlannedStmt *statement, const char *text, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
				QueryCompletion *completion)
{
	Node *tree = statement->utilityStmt;
	bool commits = IsA(tree, TransactionStmt) && castNode(TransactionStmt, tree)->kind == TRANS_STMT_COMMIT_PREPARED &&
				   !IsTransactionBlock() && !IsSubTransaction() && !RecoveryInProgress() && tippy_in_cluster();

	if (IsA(tree, TransactionStmt) && castNode(TransactionStmt, tree)->kind == TRANS_STMT_PREPARE)
	{
		tippy_watch_arm(tippy_commit_watch);
		strlcpy(prepared_gid, castNode(TransactionStmt, tree)->gid, sizeof(prepared_gid));
	}

	if (commits)
	{
		/* The part was replicated as its own tables demand when it was prepared. */
		commit_demand =
			strcmp(prepared_gid, castNode(TransactionStmt, tree)->gid) == 0 ? prepared_demand : tippy_usual_demand();
		commit_epoch = own_epoch();
		if (commit_epoch != 0 && tippy_map()->nodes[tippy_map()->self].phase >= TIPPY_LOG_SEALED && tippy_fenced())
			ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
							errmsg("could not commit a prepared transaction on a node that was failed over")));
		enter_register(InvalidTransactionId, ALL_TABLES);
	}

	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(statement, text, read_only_tree, context,
																	  parameters, environment, destination, completion);

	if (commits)
	{
		HOLD_INTERRUPTS();
		XLogFlush(XactLastRecEnd);
		finish_commit(XactLastRecEnd);
		RESUME_INTERRUPTS();
	}
}

/* Might a reader have to wait?  Call after taking the snapshot. */
bool
tippy_commits_are_pending(void)
{
	TippyReplState *state = tippy_repl_state();
	XLogRecPtr orphaned;
	bool orphans;

	/* A writer makes its orphan before it leaves, so look in the other order. */
	pg_memory_barrier();
	if (pg_atomic_read_u32(&state->writers) > 0)
		return true;

	SpinLockAcquire(&state->mutex);
	orphaned = state->orphaned;
	orphans = orphaned > state->acknowledged;
	SpinLockRelease(&state->mutex);
	return orphans || !tippy_demand_is_met(tippy_most_demand(tippy_records()), orphaned);
}

static bool
is_visible(TransactionId xid, Snapshot snapshot)
{
	if (!TransactionIdIsValid(xid))
		return true;
	return snapshot != NULL ? !XidInMVCCSnapshot(xid, snapshot) : !TransactionIdIsInProgress(xid);
}

static void
reader_sleep(TippyReplState *state, ConditionVariable *event, XLogRecPtr position, TimestampTz start)
{
	long timeout = time_left(state, position, start);

	tippy_permit_check_tenure();
	if (timeout <= 0)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not read rows that are not known to be replicated"),
						errdetail("The synchronous followers did not answer in time."),
						errhint("See tippy.replication and tippy.nodes for the state of the followers.")));
	(void) ConditionVariableTimedSleep(event, timeout, tippy_wait_event(TIPPY_WAIT_FOLLOWERS));
}

/*
 * Wait for the acknowledgement of every commit that wrote to one of the tables
 * and is visible to an MVCC snapshot, or, without one, is visible now.
 */
void
tippy_wait_for_commits(Snapshot snapshot, uint64 tables, TippyDemand of_tables)
{
	TippyReplState *state = tippy_repl_state();
	TimestampTz start = tippy_steady_now();
	XLogRecPtr position = GetFlushRecPtr(NULL);
	Awaited *awaited = palloc(MaxBackends * sizeof(Awaited));
	int count = 0;

	demand = of_tables;
	for (int i = 0; i < MaxBackends; i++)
	{
		Writer *writer = &writers[i];
		uint32 ticket = pg_atomic_read_u32(&writer->ticket);

		if (ticket % 2 == 0 || writer == registration)
			continue;
		pg_read_barrier();
		if (writer->database == MyDatabaseId && (writer->tables & tables) && is_visible(writer->xid, snapshot))
			awaited[count++] = (Awaited){writer, ticket};
	}

	for (int i = 0; i < count; i++)
		while (pg_atomic_read_u32(&awaited[i].writer->ticket) == awaited[i].ticket)
			reader_sleep(state, &state->released, position, start);
	pfree(awaited);

	position = tippy_repl_read(&state->orphaned);
	while (!is_acknowledged(state, position))
		reader_sleep(state, &state->advanced, position, start);
	ConditionVariableCancelSleep();

	/* What a later epoch acknowledges says nothing of those commits. */
	tippy_permit_check_tenure();
}

void
tippy_repl_wait_visible(void)
{
	if (tippy_in_cluster() && !RecoveryInProgress() && tippy_commits_are_pending())
		tippy_wait_for_commits(NULL, ALL_TABLES, tippy_usual_demand());
}

void
tippy_repl_wait_distributed(void)
{
	if (tippy_commits_are_pending())
		tippy_wait_for_commits(NULL, tippy_table_bit(InvalidOid), tippy_usual_demand());
}

void
tippy_commit_init(void)
{
	static const TippySharedArea area = {"tippy writers", 0, area_size, area_start};

	tippy_shared_request(&area);
	tippy_watch_events(&tippy_commit_watch, transaction_event);
	tippy_watch_release(&tippy_commit_watch, after_transaction);
	RegisterSubXactCallback(subtransaction_event, NULL);
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
