/*
 * admit.c
 *	  Make a registered node a primary, which cannot be undone.
 */
#include "postgres.h"

#include "access/xact.h"

#include "cluster/join.h"
#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "cluster/spans.h"
#include "common/identity.h"
#include "store/store.h"

#define PEER_TIMEOUT_MS 10000

TippyNodeSet
tippy_join_unaware(const TippyRecords *records)
{
	TippyNodeSet unaware = 0;

	foreach_node_id (id, records->map.primaries)
		if (id != records->map.self && records->members[id].roster < records->roster)
			unaware |= TIPPY_NODE_BIT(id);
	return unaware;
}

/* A primary that the others cannot reach would fail every statement that needs all rows. */
static void
wait_until_reached(TippyDatabase *database)
{
	int64 deadline = tippy_now_ms() + PEER_TIMEOUT_MS;
	TippyNodeSet missing;

	do
	{
		const TippyRecords *records = tippy_records();

		missing = 0;
		foreach_node_id (id, records->map.primaries)
			if (id != records->map.self && records->members[id].distances[records->map.self] == TIPPY_NO_DISTANCE)
				missing |= TIPPY_NODE_BIT(id);
	} while (missing != 0 && tippy_database_wait(database, deadline));
	ConditionVariableCancelSleep();

	if (missing != 0)
		ereport(ERROR, (errcode(ERRCODE_CONNECTION_FAILURE),
						errmsg("node \"%s\" at %s has not been reached by %s", tippy_node, tippy_advertise,
							   tippy_node_names(tippy_map(), missing)),
						errhint("Check that they are running, and check tippy.advertise and pg_hba.conf here and "
								"tippy.peer_conninfo there.")));
}

/* The agent opens an admitted node, so that happens even if we do not live to see it. */
static void
wait_until_open(TippyDatabase *database)
{
	int64 deadline = tippy_now_ms() + PEER_TIMEOUT_MS;

	while (!database->open)
		if (!tippy_database_wait(database, deadline))
			ereport(ERROR, (errcode(ERRCODE_CONNECTION_FAILURE),
							errmsg("node \"%s\" is not yet known to %s", tippy_node,
								   tippy_node_names(tippy_map(), tippy_join_unaware(tippy_records()))),
							errhint("Check that they are running and can reach etcd.")));
	ConditionVariableCancelSleep();
}

/* From here on the database's tables are the cluster's, and it never again serves alone. */
static void
bind_membership(void)
{
	MemoryContext caller = CurrentMemoryContext;
	TippyMembership membership;

	StartTransactionCommand();
	if (tippy_membership_read(&membership) && !membership.bound)
	{
		membership.bound = true;
		tippy_membership_write(&membership);
	}
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
}

/* Try to become a primary.  The roster in the transaction's condition vouches for the set of primaries. */
static void
propose_admission(TippyRecords *records, uint64 floor)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);
	TippyNodeId self = records->map.self;
	int nruns = records->nruns;

	records->map.nodes[self].epoch = 1;
	tippy_records_put_log(txn, records, self);
	for (int i = 0; i < records->norigins; i++)
	{
		TippyOriginRecord *origin = &records->origins[i];

		if (origin->owner != self)
			continue;
		if (++nruns > TIPPY_MAX_RUNS)
			ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
							errmsg("a cluster can have at most %d runs of shards", TIPPY_MAX_RUNS)));

		/* The keys of a removed namesake have named their shards all along. */
		if (tippy_span_at(records, origin->origin, 0).holder == TIPPY_NO_NODE)
			origin->floor = floor;
		tippy_records_put_origin(txn, records, origin);
		tippy_records_put_run(txn, records, &(TippyRun){origin->origin, 0, self});
	}
	tippy_records_next_roster(txn, records);
	tippy_etcd_commit(txn);
}

/* Fill a copy of the records that is as new as etcd, for the caller to edit. */
static TippyNodeId
fetch_records(TippyRecords *records)
{
	tippy_map_sync();
	*records = *tippy_records();
	if (records->map.self == TIPPY_NO_NODE)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this database is not in a cluster")));
	return records->map.self;
}

/* It goes by what etcd holds, not by what a write returned, so it does not matter where an earlier call ended. */
bool
tippy_cluster_admit(TippyNodeSet primaries, bool has_tables)
{
	TippyRecords *records = palloc(sizeof(*records));
	TippyNodeId self = fetch_records(records);
	TippyDatabase *database = tippy_membership_entry();

	if (IsTransactionState())
		elog(ERROR, "cannot admit a node inside a transaction");

	while (!(records->map.primaries & TIPPY_NODE_BIT(self)))
	{
		if (records->map.primaries != primaries)
			return false;
		bind_membership();
		wait_until_reached(database);

		/* A founder's keys can be in no rows but its own, and those are where their keys say. */
		propose_admission(records, has_tables && primaries != 0 ? tippy_clock_next() : 0);
		fetch_records(records);
	}
	wait_until_open(database);
	return true;
}
