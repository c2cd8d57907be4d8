/*
 * fence.c
 *	  Take the locks of a schema change on every primary.
 *
 * The schema lock comes first, on the primary with the lowest number, its
 * "keeper".  That orders all schema changes and joins.  Then the tables are
 * fenced against writers, every log is applied, and the statement's own locks
 * are taken, each step on all nodes at once.
 *
 * A transaction that holds a table's lock on one node may be about to ask for it
 * on another, and no node sees that deadlock.  So an attempt waits only briefly,
 * in a subtransaction, and on failure lets go of everything and tries again.  The
 * longest attempts leave time for the deadlock detector to end such transactions.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_class.h"
#include "cluster/monotonic.h"
#include "commands/extension.h"
#include "common/pg_prng.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "common/waits.h"
#include "common/wire.h"
#include "ddl/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"

/*
 * An attempt's wait for a table doubles from the least to the most, and then
 * starts over.  The most outlasts a search for deadlocks.
 */
#define LEAST_PATIENCE_MS 100
#define MOST_PATIENCE_MS Max(3200, 3 * (int64) DeadlockTimeout)

/* The sub-object under which a table's lock records that all nodes have fenced it. */
#define FENCED_MARK 1

static int ddl_timeout_ms = 60000;

/* How long one attempt may wait, in milliseconds. */
typedef struct Waits
{
	int schema;
	int table;
	int apply;
} Waits;

static int
timeout_ms(void)
{
	return LockTimeout > 0 ? Min(LockTimeout, ddl_timeout_ms) : ddl_timeout_ms;
}

/* Pass the result to AtEOXact_GUC(). */
static int
limit_lock_waits(int milliseconds)
{
	int level = NewGUCNestLevel();

	tippy_set_local("lock_timeout", psprintf("%d", milliseconds));
	return level;
}

TippyNodeId
tippy_lock_keeper(TippyNodeSet primaries)
{
	return pg_rightmost_one_pos64(primaries);
}

/* ExclusiveLock to change the schema, ShareLock to copy it. */
void
tippy_lock_schema(LOCKMODE mode)
{
	LockDatabaseObject(RelationRelationId, tippy_registry_relid(), 0, mode);
}

static bool
holds_object_lock(Oid relid, int subid, LOCKMODE mode)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, relid, subid);
	return tippy_lock_held_by_me(&tag, mode);
}

/* Being a lock, the record goes away exactly when the fences do. */
void
tippy_note_fenced(Oid relid, LOCKMODE mode)
{
	LockDatabaseObject(RelationRelationId, relid, FENCED_MARK, mode);
}

static bool
is_fenced(const TippyTableLock *lock)
{
	return holds_object_lock(lock->relid, FENCED_MARK, lock->mode) ||
		   holds_object_lock(lock->relid, FENCED_MARK, AccessExclusiveLock);
}

/* Each request begins:  timeout:int32 version:int64 */
void
tippy_ddl_start_request(StringInfo request, const TippyDdl *ddl)
{
	initStringInfo(request);
	pq_sendint32(request, timeout_ms());
	pq_sendint64(request, ddl->version);
}

/*
 * Take this node's schema lock, which the change before may still hold until
 * its commit arrives.  Pass the result to AtEOXact_GUC().
 */
int
tippy_ddl_accept_request(StringInfo request)
{
	int level = limit_lock_waits((int) pq_getmsgint(request, 4));
	int64 expected = pq_getmsgint64(request);
	int64 version;

	tippy_lock_schema(ExclusiveLock);
	version = tippy_repl_schema_version();
	if (version != expected)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("nodes disagree about the version of the schema"),
				 errdetail("This node has version " INT64_FORMAT ", and the statement's node has " INT64_FORMAT ".",
						   version, expected),
				 errhint("A node that was restored from an old backup must be rebuilt.")));
	return level;
}

/* request := timeout:int32 */
static void
serve_keeper(StringInfo request, StringInfo reply)
{
	int level = limit_lock_waits((int) pq_getmsgint(request, 4));

	tippy_lock_schema(ExclusiveLock);
	AtEOXact_GUC(true, level);
}

/* In a deadlock, the other statement yields: a stream of them could otherwise keep the change out for ever. */
static Oid
lock_insistently(StringInfo request, LOCKMODE mode)
{
	volatile Oid relid = InvalidOid;

	tippy_deadlock_insist(true);
	PG_TRY();
	{
		relid = tippy_wire_get_relation(request, mode);
	}
	PG_FINALLY();
	{
		tippy_deadlock_insist(false);
	}
	PG_END_TRY();
	return relid;
}

/* request := header patience:int32 (mode:int8 relation)... */
static void
lock_tables(StringInfo request, void (*before)(Oid relid), void (*after)(Oid relid))
{
	int level = tippy_ddl_accept_request(request);

	limit_lock_waits((int) pq_getmsgint(request, 4));
	while (request->cursor < request->len)
	{
		LOCKMODE mode = pq_getmsgbyte(request);
		int start = request->cursor;
		Oid relid;

		if (before != NULL)
		{
			before(tippy_wire_get_relation(request, NoLock));
			request->cursor = start;
		}
		relid = lock_insistently(request, mode);
		if (after != NULL)
			after(relid);
	}
	AtEOXact_GUC(true, level);
}

static void
serve_fence(StringInfo request, StringInfo reply)
{
	lock_tables(request, NULL, tippy_repl_admit_apply);
}

static void
serve_drain(StringInfo request, StringInfo reply)
{
	tippy_repl_wait_applied((int) pq_getmsgint(request, 4));
}

static void
serve_seize(StringInfo request, StringInfo reply)
{
	lock_tables(request, tippy_repl_dismiss_apply, NULL);
}

static void
call_with_timeout(TippyNodeSet nodes, const char *procedure, int timeout)
{
	StringInfoData request;

	initStringInfo(&request);
	pq_sendint32(&request, timeout);
	tippy_call(nodes, procedure, &request, NULL);
}

/* Ask all nodes for some TippyTableLocks, but for none stronger than "limit". */
static void
call_with_tables(const TippyDdl *ddl, const char *procedure, List *locks, LOCKMODE limit, int patience)
{
	StringInfoData request;
	ListCell *cell;

	tippy_ddl_start_request(&request, ddl);
	pq_sendint32(&request, patience);
	foreach (cell, locks)
	{
		const TippyTableLock *lock = lfirst(cell);

		pq_sendbyte(&request, Min(lock->mode, limit));
		tippy_wire_put_relation(&request, lock->relid);
	}
	tippy_call(ddl->peers | TIPPY_NODE_BIT(tippy_map()->self), procedure, &request, NULL);
}

/*
 * A node is admitted only under its keeper's lock, so once that is ours and the
 * map is fresh, the primaries are settled.  Returns false if the keeper changed.
 */
static bool
lock_cluster_schema(int timeout)
{
	TippyNodeId keeper = tippy_lock_keeper(tippy_map()->primaries);

	/* Taken last, this node's lock vouches for the rest. */
	if (holds_object_lock(tippy_registry_relid(), 0, ExclusiveLock))
		return true;

	call_with_timeout(TIPPY_NODE_BIT(keeper), "ddl.keeper", timeout);
	tippy_map_sync();
	if (tippy_lock_keeper(tippy_map()->primaries) != keeper)
		return false;
	call_with_timeout(TIPPY_NODE_BIT(tippy_map()->self), "ddl.keeper", timeout);
	return true;
}

/* Returns false if the locks that it took are to be given up. */
static bool
take_locks(Node *statement, TippyDdl *ddl, const Waits *waits)
{
	List *unfenced = NIL;
	ListCell *cell;

	if (!lock_cluster_schema(waits->schema))
		return false;

	if (statement != NULL)
		tippy_ddl_classify(statement, ddl);
	ddl->peers = tippy_map()->primaries & ~TIPPY_NODE_BIT(tippy_map()->self);
	ddl->version = tippy_repl_schema_version();

	foreach (cell, ddl->locks)
		if (!is_fenced(lfirst(cell)))
			unfenced = lappend(unfenced, lfirst(cell));
	if (unfenced == NIL)
		return true;

	call_with_tables(ddl, "ddl.fence", unfenced, ShareRowExclusiveLock, waits->table);
	call_with_timeout(ddl->peers | TIPPY_NODE_BIT(tippy_map()->self), "ddl.drain", waits->apply);
	call_with_tables(ddl, "ddl.seize", unfenced, AccessExclusiveLock, waits->table);
	foreach (cell, unfenced)
		tippy_note_fenced(((TippyTableLock *) lfirst(cell))->relid, ((TippyTableLock *) lfirst(cell))->mode);
	return true;
}

/*
 * A deadlock that comes again is over something that the transaction had before,
 * such as its snapshot, and no further attempt would end it.
 */
static bool
attempt(Node *statement, TippyDdl *ddl, const Waits *waits, int *deadlocks)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;
	volatile bool taken = false;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		taken = take_locks(statement, ddl, waits);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();

	if (taken)
		ReleaseCurrentSubTransaction();
	else
		RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;

	if (error != NULL && error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE &&
		(error->sqlerrcode != ERRCODE_T_R_DEADLOCK_DETECTED || ++*deadlocks > 1))
		ReThrowError(error);
	return taken;
}

/*
 * Take the locks that a statement needs on all nodes, and classify it again
 * under them.  Given no statement and an empty "ddl", take the schema lock alone.
 */
void
tippy_ddl_lock(Node *statement, TippyDdl *ddl)
{
	bool nowait = ddl->nowait;
	int patience = LEAST_PATIENCE_MS;
	int deadlocks = 0;
	TimestampTz deadline;

	if (tippy_serving_peer() || creating_extension)
		tippy_refuse(creating_extension ? "schema changes in an extension's script" :
										  "schema changes in a function that runs for another node",
					 "Run the change as a statement of its own.");
	tippy_cluster_wait_open();

	deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), timeout_ms());
	for (;;)
	{
		int left = (int) Max(TimestampDifferenceMilliseconds(tippy_steady_now(), deadline), 1);
		Waits waits = {nowait ? 1 : left, nowait ? 1 : Min(patience, left), ddl_timeout_ms};

		if (attempt(statement, ddl, &waits, &deadlocks))
			return;
		if (nowait || tippy_steady_now() >= deadline)
			ereport(ERROR,
					(errcode(ERRCODE_LOCK_NOT_AVAILABLE), errmsg("could not obtain locks on all nodes"),
					 errdetail("Another transaction is using the table or changing the schema, or a node is joining."),
					 nowait ? 0 :
							  errhint("Look for long transactions in pg_stat_activity on each node, or raise %s.",
									  timeout_ms() < ddl_timeout_ms ? "lock_timeout" : "tippy.ddl_timeout")));

		/* Let those whom the attempt held up get on, and fall out of step with them. */
		tippy_nap((long) pg_prng_uint64_range(&pg_global_prng_state, 1, waits.table), TIPPY_WAIT_SCHEMA_LOCK);
		patience = patience < Min(MOST_PATIENCE_MS, INT_MAX / 2) ? patience * 2 : LEAST_PATIENCE_MS;
	}
}

void
tippy_fence_init(void)
{
	DefineCustomIntVariable("tippy.ddl_timeout", "Longest time that a schema change waits for its locks on all nodes.",
							NULL, &ddl_timeout_ms, ddl_timeout_ms, 1, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL, NULL,
							NULL);
	tippy_call_register("ddl.keeper", serve_keeper);
	tippy_call_register("ddl.fence", serve_fence);
	tippy_call_register("ddl.drain", serve_drain);
	tippy_call_register("ddl.seize", serve_seize);
}
