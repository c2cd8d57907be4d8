/*
 * map.c
 *	  A backend's view of the map, and its requests to the agent.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "cluster/database.h"
#include "cluster/membership.h"
#include "cluster/monotonic.h"
#include "common/identity.h"

#define OPEN_TIMEOUT_MS 30000
#define SYNC_TIMEOUT_MS 10000

/* When the agent is already failing, allow it only a few more tries. */
#define SYNC_RETRY_TIMEOUT_MS 3000

/* Static, so that bringing it up to date cannot fail. */
static TippyRecords copy;
static TippyDatabase *source;
static uint64 copied_generation;

static void
refresh_copy(void)
{
	source = tippy_database_find(MyDatabaseId);
	memset(&copy.map, 0, sizeof(copy.map));
	copy.map.self = copy.map.leader = TIPPY_NO_NODE;
	copy.norigins = copy.nruns = 0;
	if (source == NULL)
		return;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	if (source->loaded && source->oid == MyDatabaseId)
		copy = source->records;
	copied_generation = pg_atomic_read_u64(&source->generation);
	LWLockRelease(tippy_cluster_lock);
}

const TippyRecords *
tippy_records(void)
{
	if (unlikely(source == NULL || source->oid != MyDatabaseId ||
				 pg_atomic_read_u64(&source->generation) != copied_generation))
		refresh_copy();
	return &copy;
}

const TippyMap *
tippy_map(void)
{
	return &tippy_records()->map;
}

TippyNodeId
tippy_row_primary(const TippyKey *key)
{
	const TippyRun *run = tippy_records_find_run(tippy_records(), tippy_key_origin(key), tippy_key_counter(key));

	return run != NULL ? run->primary : TIPPY_NO_NODE;
}

TippyNodeId
tippy_key_primary(const TippyKey *key)
{
	const TippyRecords *records = tippy_records();
	const TippyRun *run = tippy_records_find_run(records, tippy_key_origin(key), tippy_key_counter(key));

	if (run == NULL || tippy_key_counter(key) < tippy_records_find_origin(records, run->origin)->floor)
		return TIPPY_NO_NODE;
	return run->primary;
}

bool
tippy_cluster_is_open(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL && database->open;
}

static bool
is_open(const TippyDatabase *database)
{
	return database->open;
}

static bool
is_loaded(const TippyDatabase *database)
{
	return database->loaded && !database->refused;
}

/* Wait for the current database's entry to pass a test; returns NULL if the extension is dropped meanwhile. */
static TippyDatabase *
wait_for_entry(bool (*ready)(const TippyDatabase *))
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);
	int64 deadline;

	if (likely(database != NULL && ready(database)))
		return database;

	deadline = tippy_now_ms() + OPEN_TIMEOUT_MS;
	while ((database = tippy_membership_entry()) != NULL && !ready(database))
		if (database->refused || !tippy_database_wait(database, deadline))
			tippy_database_report(ERROR, database, psprintf("node \"%s\" has not joined its cluster yet", tippy_node));
	ConditionVariableCancelSleep();
	return database;
}

void
tippy_cluster_wait_open(void)
{
	wait_for_entry(is_open);
}

void
tippy_cluster_wait_registered(void)
{
	wait_for_entry(is_loaded);
}

void
tippy_map_sync(void)
{
	TippyDatabase *database = wait_for_entry(is_loaded);
	int64 began = tippy_now_ms();
	int64 deadline;
	uint64 ticket;
	bool done;

	if (database == NULL)
		return;
	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	ticket = ++database->syncs_wanted;
	LWLockRelease(tippy_cluster_lock);
	tippy_database_wake(database, TIPPY_AGENT);

	do
	{
		LWLockAcquire(tippy_cluster_lock, LW_SHARED);
		done = database->syncs_done >= ticket;
		deadline = began + (database->problem.code != 0 ? SYNC_RETRY_TIMEOUT_MS : SYNC_TIMEOUT_MS);
		LWLockRelease(tippy_cluster_lock);
	} while (!done && !database->refused && tippy_database_wait(database, deadline));
	ConditionVariableCancelSleep();

	if (!done)
		tippy_database_report(ERROR, database, "could not bring the cluster's map up to date");
}

void
tippy_cluster_report_copy(TippyNodeId follower, bool caught_up)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	if (database == NULL)
		return;
	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	database->reported_whole &= ~TIPPY_NODE_BIT(follower);
	database->reported_broken &= ~TIPPY_NODE_BIT(follower);
	*(caught_up ? &database->reported_whole : &database->reported_broken) |= TIPPY_NODE_BIT(follower);
	LWLockRelease(tippy_cluster_lock);
	tippy_database_wake(database, TIPPY_AGENT);
}

bool
tippy_node_is_silent(Oid database, TippyNodeId node)
{
	TippyDatabase *entry = tippy_database_find(database);

	return entry != NULL && (pg_atomic_read_u64(&entry->silent) & TIPPY_NODE_BIT(node)) != 0;
}
