/*
 * map.c
 *	  A backend's view of the map, and its requests to the agent.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "cluster/database.h"
#include "cluster/membership.h"
#include "cluster/monotonic.h"
#include "cluster/spans.h"
#include "common/identity.h"

#define OPEN_TIMEOUT_MS 30000
#define SYNC_TIMEOUT_MS 10000

/* When the agent is already failing, allow it only a few more tries. */
#define SYNC_RETRY_TIMEOUT_MS 3000

/* Static, so that bringing it up to date cannot fail. */
static TippyRecords copy;
static TippyDatabase *source;
static uint64 copied_generation;

static bool is_pinned;
static bool is_outdated;

void (*tippy_cluster_entry_hook)(void);

/* Take newer records, but for who serves which shards. */
static void
refresh_pinned(const TippyRecords *records)
{
	TippyNodeSet primaries = copy.map.primaries;
	TippyNodeId hosts[TIPPY_MAX_NODES];
	uint64 tenures[TIPPY_MAX_NODES];

	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
	{
		hosts[id] = copy.map.nodes[id].host;
		tenures[id] = copy.map.nodes[id].tenure;
		is_outdated |= (records->map.admitted & TIPPY_NODE_BIT(id)) && records->map.nodes[id].tenure != tenures[id];
	}
	copy = *records;
	if (!is_outdated)
		return;

	copy.map.primaries |= primaries;
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
	{
		copy.map.nodes[id].host = hosts[id];
		copy.map.nodes[id].tenure = tenures[id];

		/* Such a mixture must not be written back. */
		copy.members[id].log_revision = -1;
	}
}

static void
refresh_copy(void)
{
	source = tippy_database_find(MyDatabaseId);
	if (!is_pinned)
	{
		memset(&copy.map, 0, sizeof(copy.map));
		copy.map.self = copy.map.leader = TIPPY_NO_NODE;
		copy.norigins = copy.nruns = copy.nspans = 0;
	}
	if (source == NULL)
		return;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	if (source->loaded && source->oid == MyDatabaseId)
	{
		if (is_pinned)
			refresh_pinned(&source->records);
		else
			copy = source->records;
	}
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

void
tippy_map_pin(bool pinned)
{
	if (is_outdated && !pinned)
		source = NULL;
	is_pinned = pinned;
	is_outdated &= pinned;
}

bool
tippy_map_is_outdated(void)
{
	(void) tippy_records();
	return is_outdated;
}

bool
tippy_map_wait(int64 deadline)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL && tippy_database_wait(database, deadline);
}

TippyNodeSet
tippy_hosted_by(const TippyMap *map, TippyNodeId host)
{
	TippyNodeSet hosted = 0;

	foreach_node_id (id, map->admitted)
		if (map->nodes[id].host == host)
			hosted |= TIPPY_NODE_BIT(id);
	return hosted;
}

TippyNodeId
tippy_row_primary(const TippyKey *key)
{
	const TippyRecords *records = tippy_records();
	TippyNodeId holder = tippy_row_holder(records, key);

	return holder != TIPPY_NO_NODE ? records->map.nodes[holder].host : TIPPY_NO_NODE;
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
tippy_cluster_wait_joined(void)
{
	wait_for_entry(is_open);
}

void
tippy_cluster_wait_open(void)
{
	if (wait_for_entry(is_open) != NULL && tippy_cluster_entry_hook != NULL)
		tippy_cluster_entry_hook();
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
tippy_cluster_report_copies(const TippyCopyReport *report)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	if (database == NULL)
		return;
	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	database->report = *report;
	LWLockRelease(tippy_cluster_lock);
	tippy_database_wake(database, TIPPY_AGENT);
}

void
tippy_cluster_resign(void)
{
	const TippyMap *map = tippy_map();

	if (map->self != TIPPY_NO_NODE && source != NULL)
		pg_atomic_write_u64(&source->resigned_epoch, map->nodes[map->self].epoch);
}

bool
tippy_cluster_has_resigned(void)
{
	const TippyMap *map = tippy_map();

	return map->self != TIPPY_NO_NODE && source != NULL && map->nodes[map->self].epoch != 0 &&
		   pg_atomic_read_u64(&source->resigned_epoch) == map->nodes[map->self].epoch;
}

/* Records from the disk have no revisions. */
bool
tippy_cluster_has_asked_etcd(void)
{
	const TippyRecords *records = tippy_records();

	return records->map.self != TIPPY_NO_NODE && source != NULL &&
		   (records->members[records->map.self].node_revision != 0 || source->problem.code != 0);
}

int64
tippy_cluster_lease_end(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL ? (int64) pg_atomic_read_u64(&database->lease_end) : 0;
}

bool
tippy_node_is_silent(Oid database, TippyNodeId node)
{
	TippyDatabase *entry = tippy_database_find(database);

	return entry != NULL && (pg_atomic_read_u64(&entry->silent) & TIPPY_NODE_BIT(node)) != 0;
}

TippyNodeSet
tippy_silent_nodes(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL ? pg_atomic_read_u64(&database->silent) : 0;
}
