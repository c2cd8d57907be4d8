/*
 * permit.c
 *	  A transaction's right to use this node's shards, and how it is withdrawn.
 *
 * A transaction enters at its first use of a shared table, if the node serves,
 * and keeps the map's account of who serves what until it ends.  It may go on
 * for as long as the node loses no shards.  Each statement also needs the lease
 * of the synchronous followers, without which one of them may have taken over.
 */
#include "postgres.h"

#include <signal.h>

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/snapmgr.h"

#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "common/identity.h"
#include "common/shared.h"
#include "common/waits.h"
#include "repl/handover.h"
#include "repl/repl.h"
#include "repl/state.h"

/* How long a transaction waits for this node to serve again, or to hear what its caller has. */
#define ENTRY_WAIT_MS 5000

#define LEASE_RECHECK_MS 20
#define HOLDERS_RECHECK_MS 5

typedef enum Stage
{
	STAGE_OUTSIDE,
	STAGE_ENTERED,
	STAGE_COMMITTING /* past its last check */
} Stage;

/* One for each backend, which alone writes it. */
typedef struct Holder
{
	pg_atomic_uint32 stage;
	Oid database;
	pid_t pid;
} Holder;

static Holder *holders;

/* All of these are the transaction's. */
static Holder *holder;
static uint64 entered_epoch;
static uint64 entered_fences;
static bool for_peer;

static Size
area_size(void)
{
	return MaxBackends * sizeof(Holder);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	holders = memory;
	for (int i = 0; i < MaxBackends; i++)
		pg_atomic_init_u32(&holders[i].stage, STAGE_OUTSIDE);
}

static const TippyNode *
own_node(void)
{
	const TippyMap *map = tippy_map();

	return &map->nodes[Max(map->self, 0)];
}

static void
refuse(const char *why)
{
	ereport(ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("could not use the rows of node \"%s\"", tippy_node),
			 errdetail_internal("%s", why), errhint("Try the transaction again, here or on another node.")));
}

/* A client's new rows would have nowhere to go on a node that lacks its own shards. */
static const char *
obstacle_to_entry(void)
{
	const TippyNode *self = own_node();

	if (self->phase == TIPPY_LOG_YIELDING)
		return "It is handing shards over to another node.";
	if (self->phase != TIPPY_LOG_SERVING || (!for_peer && self->host != tippy_map()->self))
		return "It was failed over, and does not have its shards back yet.";
	return NULL;
}

/* Was this snapshot taken before the rows that this node last gained were all here? */
static bool
predates_inheritance(TippyReplState *state, Snapshot snapshot)
{
	FullTransactionId last = FullTransactionIdFromU64(pg_atomic_read_u64(&state->inherited));

	return FullTransactionIdIsValid(last) && IsMVCCSnapshot(snapshot) &&
		   XidInMVCCSnapshot(XidFromFullTransactionId(last), snapshot) &&
		   U64FromFullTransactionId(ReadNextFullTransactionId()) - U64FromFullTransactionId(last) < PG_INT32_MAX;
}

/* Whoever fences shows the phase, then counts the fence, then looks at the stages; so go the other way. */
static void
enter(void)
{
	TippyReplState *state;
	int64 deadline = 0;
	Holder *mine;

	if (likely(holder != NULL) || !IsTransactionState() || RecoveryInProgress())
		return;

	state = tippy_repl_state();
	mine = &holders[MyProc - ProcGlobal->allProcs];
	mine->database = MyDatabaseId;
	mine->pid = MyProcPid;
	for (;;)
	{
		const char *obstacle;

		(void) pg_atomic_exchange_u32(&mine->stage, STAGE_ENTERED);
		entered_fences = pg_atomic_read_u64(&state->fences);
		pg_read_barrier();
		entered_epoch = own_node()->epoch;
		tippy_map_pin(true);
		if ((obstacle = obstacle_to_entry()) == NULL)
			break;

		tippy_map_pin(false);
		pg_atomic_write_u32(&mine->stage, STAGE_OUTSIDE);
		if (deadline == 0)
			deadline = tippy_now_ms() + Min(ENTRY_WAIT_MS, tippy_commit_timeout);
		if (!tippy_map_wait(deadline))
			refuse(obstacle);
	}
	if (deadline != 0)
		ConditionVariableCancelSleep();
	tippy_watch_arm(tippy_commit_watch);
	holder = mine;

	if ((ActiveSnapshotSet() && predates_inheritance(state, GetActiveSnapshot())) ||
		(FirstSnapshotSet && IsolationUsesXactSnapshot() && predates_inheritance(state, GetTransactionSnapshot())))
	{
		/* A savepoint must not get the transaction past this. */
		entered_epoch = 0;
		refuse("It has gained shards since the snapshot was taken.");
	}
}

bool
tippy_permit_is_held(void)
{
	return holder != NULL;
}

void
tippy_permit_check_tenure(void)
{
	if (holder == NULL || !tippy_fenced())
		return;
	if (own_node()->epoch != entered_epoch || pg_atomic_read_u64(&tippy_repl_state()->fences) != entered_fences)
		refuse("Its shards have changed hands since the transaction began.");
	if (tippy_cluster_has_resigned())
		refuse("It lacks commits that its followers hold, as after a restore from an old copy, and waits to be "
			   "failed over.");
}

/* The policy counts too, for this node may not yet have read back that it has recorded itself as leased. */
static bool
lacks_etcd_lease(int64 time)
{
	return (own_node()->leased || tippy_map()->promote) && tippy_cluster_lease_end() <= time;
}

/* Has there been a moment since "time" at which nobody can have taken over? */
static bool
had_lease(TippyReplState *state, int64 time, bool reads)
{
	const TippyNode *self = own_node();

	if (lacks_etcd_lease(time))
		return false;
	if (self->synchronous != 0)
		return (int64) pg_atomic_read_u64(&state->lease_end) > (reads ? time : 0);

	/* Nobody can be promoted.  But this server may be an old copy of the node, with an old map. */
	return tippy_cluster_has_asked_etcd() && !tippy_cluster_has_resigned() &&
		   (self->caught_up == 0 || state->vouched_for);
}

static void
wait_for_lease(bool reads)
{
	TippyReplState *state = tippy_repl_state();
	int64 start = tippy_now_ms();
	bool slept = false;

	while (unlikely(!had_lease(state, start, reads)) && tippy_fenced())
	{
		bool lacks_etcd = lacks_etcd_lease(start);

		tippy_permit_check_tenure();
		if (tippy_now_ms() - start >= (lacks_etcd ? Min(ENTRY_WAIT_MS, tippy_commit_timeout) : tippy_commit_patience()))
			refuse(lacks_etcd ? "It has no lease in etcd, which policy \"on_region_loss\" requires." :
								"Its synchronous followers do not answer, so it may have been failed over.");
		(void) ConditionVariableTimedSleep(&state->advanced, LEASE_RECHECK_MS, tippy_wait_event(TIPPY_WAIT_LEASE));
		slept = true;
	}
	if (slept)
		ConditionVariableCancelSleep();

	/* Last, for the map that gave the lease may be one in which this node is deposed, and so has no followers. */
	tippy_permit_check_tenure();
}

void
tippy_repl_check_lease(bool reads)
{
	if (holder != NULL)
		wait_for_lease(reads);
}

void
tippy_repl_wait_vouched(void)
{
	tippy_cluster_wait_joined();
	wait_for_lease(false);
}

void
tippy_repl_work_for_peer(void)
{
	tippy_watch_arm(tippy_commit_watch);
	for_peer = true;
}

void
tippy_repl_expect_tenure(uint64 tenure)
{
	tippy_cluster_wait_joined();
	if (holder == NULL && own_node()->tenure < tenure)
	{
		int64 deadline = tippy_now_ms() + ENTRY_WAIT_MS;

		while (own_node()->tenure < tenure && tippy_map_wait(deadline))
			;
		ConditionVariableCancelSleep();
	}
	enter();
	if (own_node()->tenure != tenure && tippy_fenced())
		refuse("It serves other shards than the calling node takes it to.");
}

/* A write needs no lease from the followers, whose acknowledgement it waits for. */
void
tippy_permit_before_commit(void)
{
	if (holder == NULL)
		return;
	wait_for_lease(false);
	(void) pg_atomic_exchange_u32(&holder->stage, STAGE_COMMITTING);
	tippy_permit_check_tenure();
}

void
tippy_permit_end_transaction(void)
{
	for_peer = false;
	if (holder == NULL)
		return;
	(void) pg_atomic_exchange_u32(&holder->stage, STAGE_OUTSIDE);
	holder = NULL;
	tippy_map_pin(false);
}

/* Wait until no transaction is at a stage or past it, sending those that are a signal unless it is 0. */
static bool
wait_for_holders(Stage stage, int signal, int64 deadline)
{
	for (;; signal = 0)
	{
		bool found = false;

		pg_memory_barrier();
		for (Holder *other = holders; other < holders + MaxBackends; other++)
		{
			if (pg_atomic_read_u32(&other->stage) < stage || other->database != MyDatabaseId || other == holder)
				continue;
			found = true;
			if (signal != 0)
				(void) kill(other->pid, signal);
		}
		if (!found || tippy_now_ms() >= deadline)
			return !found;
		tippy_nap(HOLDERS_RECHECK_MS, TIPPY_WAIT_IDLE);
	}
}

bool
tippy_permits_withdraw(int64 grace_end, int64 deadline)
{
	(void) wait_for_holders(STAGE_ENTERED, 0, grace_end);
	pg_atomic_fetch_add_u64(&tippy_repl_state()->fences, 1);
	return wait_for_holders(STAGE_COMMITTING, 0, deadline);
}

bool
tippy_permits_terminate(int64 grace_end, int64 deadline)
{
	return wait_for_holders(STAGE_ENTERED, 0, grace_end) || wait_for_holders(STAGE_ENTERED, SIGTERM, deadline);
}

void
tippy_permit_init(void)
{
	static const TippySharedArea area = {"tippy permits", 0, area_size, area_start};

	tippy_shared_request(&area);
	tippy_cluster_entry_hook = enter;
}
