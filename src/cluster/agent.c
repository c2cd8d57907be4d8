/*
 * agent.c
 *	  The worker that speaks for a member database in etcd.
 *
 * It works in rounds.  A round reads the records if they may have changed,
 * checks that they are still this node's, stores them on disk and then in
 * shared memory, and makes at most one write.  No round relies on the outcome
 * of an earlier write, so an error needs no more than another round.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/announce.h"
#include "cluster/http.h"
#include "cluster/join.h"
#include "cluster/launcher.h"
#include "cluster/leader.h"
#include "cluster/lineage.h"
#include "cluster/mapfile.h"
#include "cluster/monotonic.h"
#include "cluster/protocol.h"
#include "cluster/settings.h"
#include "common/identity.h"
#include "common/worker.h"

#define LEAST_LEASE_SECONDS 2
#define RENEWALS_PER_LEASE 3

/* A watch can fall silent without ending. */
#define REREAD_INTERVAL_MS 30000

/* etcd may lengthen a lease. */
#define TWIN_PATIENCE_MS 5000

#define FIRST_RETRY_MS 50
#define LAST_RETRY_MS 1000

PGDLLEXPORT void tippy_agent_main(Datum argument);

static TippyMembership membership;
static bool registered;
static bool started;

/* As last read from etcd, but for our edits since; then next_read is 0. */
static TippyRecords records;
static int64 next_read;

/* Has the watch been unbroken since etcd was found to have the records that are on disk? */
static bool same_etcd;

/* What they were decoded from. */
static MemoryContext pairs_context;
static List *known_pairs;
static int64 known_revision;

static int64 lease;
static int lease_seconds;
static int64 next_renewal;
static int64 renewed_at; /* when the last renewal that worked was sent */
static int64 twin_deadline;

static void
revoke_lease(int code, Datum argument)
{
	pg_atomic_write_u64(&tippy_my_database->lease_end, 0);
	if (lease != 0)
		tippy_etcd_revoke(lease);
}

static void
keep_lease(void)
{
	int seconds = Max(LEAST_LEASE_SECONDS, (tippy_failure_timeout + 999) / 1000);
	int64 now = tippy_now_ms();

	if (lease != 0 && now < next_renewal)
		return;
	if (lease != 0 && seconds != lease_seconds)
	{
		pg_atomic_write_u64(&tippy_my_database->lease_end, 0);
		tippy_etcd_revoke(lease);
		lease = 0;
	}
	if (lease == 0 || !tippy_etcd_renew(lease))
	{
		lease = tippy_etcd_grant(seconds);
		lease_seconds = seconds;
		next_read = 0;
	}
	renewed_at = now;
	next_renewal = now + seconds * 1000 / RENEWALS_PER_LEASE;
}

/*
 * A lease counts once it has been seen in the records, for they then also show
 * what was done to this node while it had none.  A tenth is for clocks that drift.
 */
static void
publish_lease(void)
{
	if (lease != 0 && records.members[records.map.self].lease == lease)
		pg_atomic_write_u64(&tippy_my_database->lease_end, renewed_at + (int64) lease_seconds * 900);
}

/* Learn who we are, registering if need be.  Returns false if that must be tried again. */
static bool
find_membership(void)
{
	MemoryContext caller = CurrentMemoryContext;
	bool found;

	StartTransactionCommand();
	if (!OidIsValid(tippy_membership_table()))
	{
		/* A backend that had not yet seen DROP EXTENSION claimed the entry. */
		tippy_database_set_phase(tippy_my_database, TIPPY_PHASE_LEAVING);
		proc_exit(0);
	}

	found = tippy_membership_read(&membership);
	if (found && !membership.bound && !tippy_my_database->loaded)
	{
		/* Nothing depends on us yet, and our names or our cluster may have changed: start over. */
		if (membership.database_oid == MyDatabaseId)
			tippy_join_leave(tippy_records_prefix(NameStr(membership.cluster), NameStr(membership.database)),
							 NameStr(membership.token));
		found = false;
	}
	if (found)
		tippy_membership_verify(&membership, NameStr(tippy_my_database->name));
	tippy_settings_check();
	if (!found)
	{
		keep_lease();
		found = tippy_join_register(lease, &membership);
		if (found)
			tippy_membership_write(&membership);
	}
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
	return found;
}

/* Are these the records of the cluster that we joined, and do they list us?  Sets map.self. */
static bool
recognize(TippyRecords *found)
{
	TippyNodeId self = found->map.self = tippy_records_find_node(found, tippy_node);

	return strcmp(found->cluster_id, NameStr(membership.cluster_id)) == 0 && self != TIPPY_NO_NODE &&
		   strcmp(found->members[self].token, NameStr(membership.token)) == 0 && !found->members[self].dropped;
}

static bool
was_restored(const TippyRecords *found)
{
	const TippyMember *me = &found->members[found->map.self];
	uint32 backup = tippy_backup_id();

	return me->timeline != GetWALInsertionTimeLine() || (backup != 0 && backup != me->backup);
}

static bool
has_moved(const TippyRecords *found)
{
	return strcmp(found->map.nodes[found->map.self].address, tippy_advertise) != 0 || was_restored(found);
}

/* Is our name alive under a lease that is not ours? */
static bool
has_twin(const TippyRecords *found)
{
	return found->members[found->map.self].lease != 0 && found->members[found->map.self].lease != lease;
}

static void
refuse_twin(const TippyRecords *found)
{
	ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("another server is running as node \"%s\", at %s", tippy_node,
						   found->map.nodes[found->map.self].address),
					errhint("Stop one of the two servers.")));
}

static bool
are_lost(const TippyRecords *found)
{
	if (strcmp(found->cluster_id, NameStr(membership.cluster_id)) != 0 || found->outdated)
		return true;
	if (found->roster >= records.roster && found->map.revision >= records.map.revision &&
		(same_etcd || tippy_lineage_continues(found)))
		return false;
	tippy_lineage_disown(found);
	return true;
}

static void
verify(TippyRecords *found)
{
	bool recognized = recognize(found);

	if (strcmp(found->cluster_id, NameStr(membership.cluster_id)) == 0 &&
		tippy_records_passed_over(found, records.changed))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the cluster's records were restored without those of node \"%s\"", tippy_node),
						errdetail("It has newer ones, and may have acted on them."),
						errhint("Remove it with tippy.remove_node(), and join again with a new database.")));
	if (are_lost(found))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("etcd has lost the records of this database's cluster"),
						errdetail("What it holds under \"%s\" is missing, older than a node has seen, or from "
								  "another cluster.",
								  found->prefix),
						errhint("Check that tippy.etcd names the etcd that the cluster was formed with.  If its data "
								"is gone, call tippy.restore_etcd().")));
	if (!recognized)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this database is no longer the cluster's node \"%s\"", tippy_node),
						errhint("Drop it, and join with a new database under another tippy.node.")));

	if (lease == 0 || found->members[found->map.self].lease != lease)
		tippy_protocol_check_members(found);

	/* Once its shards have passed to another node, it has nothing stale to serve. */
	if (was_restored(found) && (found->map.primaries & TIPPY_NODE_BIT(found->map.self)) &&
		(found->map.admitted & ~TIPPY_NODE_BIT(found->map.self)) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this server is a promoted standby or a restored backup of node \"%s\"", tippy_node),
						errdetail("It may lack commits that the cluster has acknowledged."),
						errhint("Start the node from its own data directory, or wait until it has been failed over.")));

	/* After a crash the twin is our own last run, but then its lease ends. */
	if (!has_twin(found))
		twin_deadline = 0;
	else if (twin_deadline == 0)
		twin_deadline = tippy_now_ms() + TWIN_PATIENCE_MS + (int64) 2 * tippy_failure_timeout;
	else if (tippy_now_ms() >= twin_deadline)
		refuse_twin(found);
}

/* Record our new address or history, unless we are a copy of a server that is running. */
static void
move_in(TippyRecords *found)
{
	TippyNodeId self = found->map.self;
	TippyEtcdTxn *txn;

	if (has_twin(found))
		refuse_twin(found);

	keep_lease();
	txn = tippy_records_begin(found);
	strlcpy(found->map.nodes[self].address, tippy_advertise, TIPPY_ADDRESS_LEN);
	found->members[self].timeline = GetWALInsertionTimeLine();
	found->members[self].backup = tippy_backup_id();
	tippy_records_put_node(txn, found, self);
	tippy_records_put_alive(txn, found, self, lease);
	tippy_etcd_commit(txn);
}

static void
load_from_disk(const char *prefix)
{
	TippyRecords *found;

	/* An agent before us may have left newer records, or a refusal. */
	if (tippy_my_database->loaded)
	{
		records = tippy_my_database->records;
		return;
	}

	found = tippy_mapfile_read(MyDatabaseId, prefix);
	if (found == NULL || !recognize(found))
		return;
	records = *found;
	if (!has_moved(found))
		tippy_database_publish(tippy_my_database, found);
}

static void
remember_pairs(List *pairs, int64 revision)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy records", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	ListCell *cell;

	known_pairs = NIL;
	known_revision = revision;
	foreach (cell, pairs)
	{
		TippyEtcdPair *pair = memcpy(palloc(sizeof(*pair)), lfirst(cell), sizeof(*pair));

		pair->key = pstrdup(pair->key);
		pair->value = pstrdup(pair->value);
		known_pairs = lappend(known_pairs, pair);
	}
	MemoryContextSwitchTo(caller);
	if (pairs_context != NULL)
		MemoryContextDelete(pairs_context);
	pairs_context = context;
}

/* Returns false if the records must be read again before they can be used. */
static bool
take_records(const char *prefix, List *pairs, int64 revision, uint64 syncs)
{
	TippyRecords *found = tippy_records_decode(prefix, pairs, revision);

	verify(found);
	same_etcd = true;
	if (has_moved(found))
	{
		move_in(found);
		return false;
	}

	if (found->map.admitted & TIPPY_NODE_BIT(found->map.self))
		tippy_mapfile_write(MyDatabaseId, pairs);
	if (tippy_my_database->problem.code != 0)
		ereport(LOG, (errmsg("node \"%s\" has the records of \"%s\" from etcd again", tippy_node, prefix)));
	tippy_database_publish(tippy_my_database, found);
	memcpy(&records, found, sizeof(records));
	remember_pairs(pairs, revision);

	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	tippy_my_database->syncs_done = syncs;
	LWLockRelease(tippy_cluster_lock);
	ConditionVariableBroadcast(&tippy_my_database->changed);
	return true;
}

/* Returns when the next round is due. */
static int64
run_round(void)
{
	char *prefix = tippy_records_prefix(tippy_cluster, NameStr(tippy_my_database->name));
	List *pairs = list_copy(known_pairs);
	int64 revision = known_revision;
	bool watch_suffices;
	uint64 syncs;

	if (!registered && !(registered = find_membership()))
		return 0;
	if (!started)
		load_from_disk(prefix);
	started = true;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	syncs = tippy_my_database->syncs_wanted;
	LWLockRelease(tippy_cluster_lock);

	/* What the watch has brought comes first, since a failover may be waiting for it. */
	watch_suffices = tippy_etcd_watch_apply(prefix, &pairs, &revision);
	same_etcd &= watch_suffices && tippy_http_stream_is_open();
	if (watch_suffices && next_read != 0 && revision != known_revision &&
		!take_records(prefix, pairs, revision, tippy_my_database->syncs_done))
		next_read = 0;

	if (!watch_suffices || syncs != tippy_my_database->syncs_done || tippy_now_ms() >= next_read ||
		(twin_deadline != 0 && twin_deadline < next_read))
	{
		next_read = 0;
		pairs = tippy_etcd_read(prefix, &revision);
		if (!take_records(prefix, pairs, revision, syncs))
			return 0;
		next_read = twin_deadline != 0 ? twin_deadline : tippy_now_ms() + REREAD_INTERVAL_MS;
	}

	/* A node that is refused never gets here, so its lease ends. */
	keep_lease();
	publish_lease();
	tippy_etcd_watch(prefix);

	if (next_read != 0 && (tippy_announce(&records, lease) ||
						   tippy_lead(&records, lease, pg_atomic_read_u64(&tippy_my_database->silent))))
		next_read = 0;
	return Min(next_read, next_renewal);
}

/* Does this error say that the database must not serve, rather than that etcd is out of reach? */
static bool
is_refusal(const ErrorData *error)
{
	switch (error->sqlerrcode)
	{
		case ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE:
		case ERRCODE_DUPLICATE_OBJECT:
		case ERRCODE_INVALID_PARAMETER_VALUE:
		case ERRCODE_CONFIGURATION_LIMIT_EXCEEDED:
			return true;
		case ERRCODE_OBJECT_IN_USE:
			/* At a start, the other server may be our own last run, whose lease is about to end. */
			return tippy_my_database->loaded;
		default:
			return false;
	}
}

static void
note_error(MemoryContext context)
{
	ErrorData *error;

	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	FlushErrorState();
	HOLD_INTERRUPTS();
	AbortOutOfAnyTransaction();
	LWLockReleaseAll();
	RESUME_INTERRUPTS();
	MemoryContextSwitchTo(context);

	if (tippy_database_set_problem(tippy_my_database, error, is_refusal(error)))
	{
		error->elevel = WARNING;
		ThrowErrorData(error);
	}
	next_read = next_renewal = 0;
	same_etcd = false;

	/* Leases start afresh when etcd has been away. */
	if (error->sqlerrcode != ERRCODE_OBJECT_IN_USE)
		twin_deadline = 0;
}

void
tippy_agent_main(Datum argument)
{
	static int64 retry_ms = FIRST_RETRY_MS;
	static int64 retry_at;
	static int64 due;
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy agent", ALLOCSET_DEFAULT_SIZES);

	tippy_worker_connect(DatumGetObjectId(argument), BGWORKER_BYPASS_ALLOWCONN);
	tippy_worker_set("synchronous_commit", "local");
	before_shmem_exit(revoke_lease, 0);

	for (;;)
	{
		MemoryContextSwitchTo(context);
		MemoryContextReset(context);
		tippy_worker_reload();

		PG_TRY();
		{
			if (tippy_now_ms() >= retry_at)
			{
				due = run_round();
				retry_ms = FIRST_RETRY_MS;
			}
			tippy_etcd_sleep(tippy_ms_until(due));
		}
		PG_CATCH();
		{
			note_error(context);
			due = retry_at = tippy_now_ms() + retry_ms;
			retry_ms = Min(retry_ms * 2, LAST_RETRY_MS);
		}
		PG_END_TRY();
	}
}
