/*
 * deadlock.c
 *	  Find cycles in the union of the nodes' waits-for graphs.
 *
 * The vertices are sessions; a backend that serves a peer stands for the
 * session that it serves.  The nodes' edges are not read at one moment, so they
 * are read twice, and only waits that lasted from one reading to the next count.
 * A cycle's victim is its highest-ranking member, so that every node picks the
 * same one; the node where the victim waits ends that wait, as PostgreSQL's own
 * detector would, and the victim raises 40P01.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/array.h"
#include "utils/fmgrprotos.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "common/shared.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"
#include "route/xact/warden.h"

#define VOLUNTEER_RANK (UINT64CONST(1) << 62)
#define ORDINARY_RANK (UINT64CONST(1) << 61)

/* One for each PGPROC, written by its owner alone. */
typedef struct Slot
{
	pg_atomic_uint64 session; /* whom it works for, or 0 */
	pg_atomic_uint32 volunteer;
	pg_atomic_uint32 insists;
} Slot;

/* Sent as it is, between members of one architecture. */
typedef struct Edge
{
	TippySessionId waiter;
	TippySessionId holder;
	uint64 rank;  /* the waiter's */
	uint64 since; /* with the next two, names the wait */
	int32 node;
	int32 pid;
} Edge;

static Slot *slots;

static Slot *
slot_of(const PGPROC *proc)
{
	return &slots[proc - ProcGlobal->allProcs];
}

static TippySessionId
own_session(int pid)
{
	return (uint64) pid * TIPPY_MAX_NODES + tippy_map()->self;
}

static TippySessionId
session_of(const PGPROC *proc, int pid)
{
	TippySessionId served = pg_atomic_read_u64(&slot_of(proc)->session);

	return served != 0 ? served : own_session(pid);
}

TippySessionId
tippy_session_id(void)
{
	return own_session(MyProcPid);
}

TippyNodeId
tippy_session_node_of(const PGPROC *proc)
{
	return (TippyNodeId) (session_of(proc, proc->pid) % TIPPY_MAX_NODES);
}

TippyNodeId
tippy_session_node(void)
{
	return tippy_session_node_of(MyProc);
}

void
tippy_session_work_for(TippySessionId session)
{
	pg_atomic_write_u64(&slot_of(MyProc)->session, session);
}

void
tippy_deadlock_volunteer(bool volunteer)
{
	pg_atomic_write_u32(&slot_of(MyProc)->volunteer, volunteer);
}

void
tippy_deadlock_insist(bool insist)
{
	pg_atomic_write_u32(&slot_of(MyProc)->insists, insist);
}

/* When the process began to wait for a lock, or 0.  Only a hint, read unlocked. */
static TimestampTz
waiting_since(PGPROC *proc)
{
	if (proc->pid == 0 || proc->databaseId != MyDatabaseId || proc->waitLock == NULL)
		return 0;
	return (TimestampTz) pg_atomic_read_u64(&proc->waitStart);
}

bool
tippy_deadlock_suspected(void)
{
	TimestampTz now = GetCurrentTimestamp();

	for (int i = 0; i < MaxBackends; i++)
	{
		TimestampTz since = waiting_since(&ProcGlobal->allProcs[i]);

		/* The wall clock may have been set back since. */
		if (since != 0 && llabs(now - since) >= DeadlockTimeout * INT64CONST(1000))
			return true;
	}
	return false;
}

static List *
holders_before(int pid)
{
	ArrayType *pids = DatumGetArrayTypeP(DirectFunctionCall1(pg_blocking_pids, Int32GetDatum(pid)));
	List *holders = NIL;

	for (int i = 0; i < ArrayGetNItems(ARR_NDIM(pids), ARR_DIMS(pids)); i++)
	{
		PGPROC *holder = BackendPidGetProc(((int32 *) ARR_DATA_PTR(pids))[i]);

		if (holder != NULL && holder - ProcGlobal->allProcs < MaxBackends)
			holders = lappend(holders, holder);
	}
	return holders;
}

List *
tippy_lock_waits(void)
{
	List *waits = NIL;

	for (PGPROC *proc = ProcGlobal->allProcs; proc < ProcGlobal->allProcs + MaxBackends; proc++)
	{
		TippyLockWait wait = {.proc = proc, .pid = proc->pid, .since = waiting_since(proc)};
		const LOCK *lock;

		/* Should the wait change meanwhile, "since" no longer names it. */
		pg_read_barrier();
		lock = proc->waitLock;
		if (wait.since == 0 || lock == NULL)
			continue;
		wait.tag = lock->tag;
		wait.holders = holders_before(wait.pid);
		waits = lappend(waits, memcpy(palloc(sizeof(wait)), &wait, sizeof(wait)));
	}
	return waits;
}

static void
put_edges_from(StringInfo out, const TippyLockWait *wait)
{
	Slot *slot = slot_of(wait->proc);
	Edge edge = {.node = tippy_map()->self, .pid = wait->pid, .since = wait->since};
	ListCell *cell;

	edge.waiter = session_of(wait->proc, wait->pid);
	edge.rank = edge.waiter | (pg_atomic_read_u32(&slot->volunteer) ? VOLUNTEER_RANK : 0) |
				(pg_atomic_read_u32(&slot->insists) ? 0 : ORDINARY_RANK);
	foreach (cell, wait->holders)
	{
		const PGPROC *holder = lfirst(cell);

		edge.holder = session_of(holder, holder->pid);
		pq_sendbytes(out, (const char *) &edge, sizeof(edge));
	}
}

static void
serve_waits(StringInfo request, StringInfo reply)
{
	ListCell *cell;

	foreach (cell, tippy_lock_waits())
		put_edges_from(reply, lfirst(cell));
}

static List *
read_edges(void)
{
	TippyNodeSet nodes = tippy_warden_reachable();
	StringInfoData replies[TIPPY_MAX_NODES];
	List *edges = NIL;

	tippy_call(nodes, "waits", NULL, replies);
	foreach_node_id (node, nodes)
		while (replies[node].cursor < replies[node].len)
		{
			Edge *edge = palloc(sizeof(Edge));

			pq_copymsgbytes(&replies[node], (char *) edge, sizeof(Edge));
			edges = lappend(edges, edge);
		}
	return edges;
}

static List *
edges_in_both(List *first, List *second)
{
	List *both = NIL;
	ListCell *a;
	ListCell *b;

	foreach (a, first)
		foreach (b, second)
			if (memcmp(lfirst(a), lfirst(b), sizeof(Edge)) == 0)
				both = lappend(both, lfirst(a));
	return both;
}

/* Does the edge lead back to its waiter through lower-ranking waiters alone? */
static bool
is_victim(const Edge *start, List *edges)
{
	List *unused = list_copy(edges);
	List *reached = list_make1(unconstify(Edge *, start));

	for (int i = 0; i < list_length(reached); i++)
	{
		const Edge *last = list_nth(reached, i);
		ListCell *cell;

		if (last->holder == start->waiter)
			return true;
		foreach (cell, unused)
		{
			Edge *next = lfirst(cell);

			if (next->waiter == last->holder && next->rank < start->rank)
			{
				reached = lappend(reached, next);
				unused = foreach_delete_current(unused, cell);
			}
		}
	}
	return false;
}

static List *
local_victims(List *edges)
{
	List *victims = NIL;
	ListCell *cell;

	foreach (cell, edges)
		if (((Edge *) lfirst(cell))->node == tippy_map()->self && is_victim(lfirst(cell), edges))
			victims = lappend(victims, lfirst(cell));
	return victims;
}

bool
tippy_lock_wait_end(int pid, TimestampTz since)
{
	PGPROC *proc = BackendPidGetProc(pid);
	bool ended;

	if (proc == NULL)
		return false;

	for (int i = 0; i < NUM_LOCK_PARTITIONS; i++)
		LWLockAcquire(LockHashPartitionLockByIndex(i), LW_EXCLUSIVE);
	ended = proc->pid == pid && proc->waitStatus == PROC_WAIT_STATUS_WAITING && waiting_since(proc) == since;
	if (ended)
	{
		RemoveFromWaitQueue(proc, LockTagHashCode(&proc->waitLock->tag));
		SetLatch(&proc->procLatch);
	}
	for (int i = NUM_LOCK_PARTITIONS - 1; i >= 0; i--)
		LWLockRelease(LockHashPartitionLockByIndex(i));
	return ended;
}

void
tippy_deadlock_break(void *unused)
{
	List *edges;
	ListCell *cell;

	elog(DEBUG1, "looking for deadlocks between nodes");
	edges = read_edges();
	if (local_victims(edges) == NIL)
		return;
	foreach (cell, local_victims(edges_in_both(edges, read_edges())))
	{
		const Edge *victim = lfirst(cell);

		if (tippy_lock_wait_end(victim->pid, victim->since))
			ereport(LOG, (errmsg("ended the lock wait of process %d to break a deadlock between nodes", victim->pid)));
	}
}

static Size
slots_size(void)
{
	return MaxBackends * sizeof(Slot);
}

static void
start_slots(void *memory, LWLockPadded *locks)
{
	slots = memory;
	for (int i = 0; i < MaxBackends; i++)
	{
		pg_atomic_init_u64(&slots[i].session, 0);
		pg_atomic_init_u32(&slots[i].volunteer, 0);
		pg_atomic_init_u32(&slots[i].insists, 0);
	}
}

void
tippy_deadlock_init(void)
{
	static const TippySharedArea area = {"tippy sessions", 0, slots_size, start_slots};

	tippy_shared_request(&area);
	tippy_call_register_internal("waits", serve_waits);
}
