/*
 * announce.c
 *	  What a node writes about itself in the records.
 */
#include "postgres.h"

#include "cluster/announce.h"
#include "cluster/join.h"
#include "cluster/launcher.h"
#include "cluster/monotonic.h"
#include "cluster/placement.h"
#include "cluster/settings.h"
#include "common/identity.h"

/* Say that we are alive, and which roster we would remember after a crash. */
static bool
say_alive(TippyRecords *records, int64 lease)
{
	TippyMember *me = &records->members[records->map.self];
	TippyEtcdTxn *txn;

	/* Under another lease, the name is a twin's. */
	if (me->lease != 0 && (me->lease != lease || me->roster == records->roster))
		return false;
	txn = tippy_records_begin(records);
	me->roster = records->roster;
	tippy_records_put_alive(txn, records, records->map.self, lease);
	tippy_etcd_commit(txn);
	return true;
}

/* Open an admitted node once no primary can miss its rows, even after a restart without etcd. */
static bool
open_node(TippyRecords *records)
{
	TippyNodeId self = records->map.self;
	TippyEtcdTxn *txn;

	if (records->map.nodes[self].state != TIPPY_NODE_JOINING || !(records->map.primaries & TIPPY_NODE_BIT(self)) ||
		tippy_join_unaware(records) != 0)
		return false;
	txn = tippy_records_begin(records);
	records->map.nodes[self].state = TIPPY_NODE_UP;
	tippy_records_put_node(txn, records, self);
	if (tippy_etcd_commit(txn))
		ereport(LOG, (errmsg("node \"%s\" goes from joining to up: every primary knows it", tippy_node)));
	return true;
}

/*
 * The followers that do not answer.  One that we are about to succeed is left
 * for a while to the write that does so, which ours would only get in the way of.
 */
static TippyNodeSet
find_unheard(const TippyRecords *records)
{
	static int64 heard_at[TIPPY_MAX_NODES];
	TippyNodeId self = records->map.self;
	TippyNodeSet silent = pg_atomic_read_u64(&tippy_my_database->silent);
	TippyNodeSet unheard = silent & records->map.nodes[self].followers;

	foreach_node_id (id, records->map.members)
	{
		const TippyNode *node = &records->map.nodes[id];

		if (!(silent & TIPPY_NODE_BIT(id)))
			heard_at[id] = tippy_now_ms();
		else if (node->state == TIPPY_NODE_DOWN || (tippy_failover && (node->trusted & TIPPY_NODE_BIT(self)) &&
													tippy_now_ms() - heard_at[id] < tippy_failure_timeout))
			unheard &= ~TIPPY_NODE_BIT(id);
	}
	return unheard;
}

/* Record what replication and the prober have found of our followers, and whether we obey our lease. */
static bool
record_copies(TippyRecords *records)
{
	TippyNodeId self = records->map.self;
	TippyNode *me = &records->map.nodes[self];
	TippyNodeSet unheard = find_unheard(records);
	TippyCopyReport report;
	const char *reason = NULL;
	TippyEtcdTxn *txn;

	if (!(records->map.primaries & TIPPY_NODE_BIT(self)) || !tippy_placement_may_change(&records->map, self))
		return false;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	report = tippy_my_database->report;
	LWLockRelease(tippy_cluster_lock);
	if (report.revision != records->members[self].log_revision)
		report = (TippyCopyReport){.caught_up = me->caught_up, .trusted = me->trusted};

	if (me->caught_up != report.caught_up)
		reason = (me->caught_up & ~report.caught_up) != 0 ? "a copy must be rebuilt" : "a copy has caught up";
	else if (me->trusted != report.trusted)
		reason = (me->trusted & ~report.trusted) != 0 ? "a copy has lost commits" : "a copy is fit to take over";
	else if ((me->unheard & ~tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN)) != unheard)
		reason = (unheard & ~me->unheard) != 0 ? "a follower does not answer" : "a follower answers again";
	else if (me->synchronous & tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN))
		reason = "a synchronous follower is down";
	else if (me->leased == records->map.promote)
		return false;

	txn = tippy_records_begin(records);
	me->caught_up = report.caught_up;
	me->trusted = report.trusted;
	me->unheard = unheard;
	me->leased = records->map.promote;
	tippy_place_synchronous(records, self);
	tippy_records_put_log(txn, records, self);
	if (tippy_etcd_commit(txn) && reason != NULL)
		tippy_placement_log(records, self, reason);
	return true;
}

/* Publish the prober's measurements when one is new or has moved enough to matter. */
static bool
publish_distances(TippyRecords *records)
{
	int32 *published = records->members[records->map.self].distances;
	bool changed = false;
	TippyEtcdTxn *txn;

	foreach_node_id (id, records->map.members)
	{
		int32 measured = tippy_my_database->distances[id];

		if (measured != TIPPY_NO_DISTANCE &&
			(published[id] == TIPPY_NO_DISTANCE ||
			 abs(measured - published[id]) > TIPPY_DISTANCE_NOISE_US / 2 + published[id] / 8))
		{
			published[id] = measured;
			changed = true;
		}
	}
	if (!changed)
		return false;

	txn = tippy_records_begin(records);
	tippy_records_put_distances(txn, records, records->map.self);
	tippy_etcd_commit(txn);
	return true;
}

bool
tippy_announce(TippyRecords *records, int64 lease)
{
	return say_alive(records, lease) || open_node(records) || record_copies(records) || publish_distances(records);
}
