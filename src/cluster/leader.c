/*
 * leader.c
 *	  Elect a leader, which marks nodes down and up and chooses their followers.
 *
 * The leader is whoever created the key "leader", which goes when its lease
 * ends.  A leader may not have noticed that, so each of its writes is
 * conditional on the revision at which it created the key.
 */
#include "postgres.h"

#include "cluster/leader.h"
#include "cluster/monotonic.h"
#include "cluster/placement.h"
#include "cluster/settings.h"
#include "common/identity.h"

/* A follower that has been down for this many times tippy.failure_timeout is replaced. */
#define ABSENCE_TIMEOUTS 30
#define DEPOSED_ABSENCE_TIMEOUTS 8

typedef enum Evidence
{
	EVIDENCE_NONE,
	EVIDENCE_ALIVE, /* it holds a lease */
	EVIDENCE_GONE	/* it holds none, and does not answer the leader */
} Evidence;

typedef struct Transition
{
	TippyNodeState from;
	Evidence evidence;
	TippyNodeState to;
	const char *reason;
} Transition;

/*
 * A node that has lost only etcd still serves, so it stays up.  The step from
 * joining to up is taken by the node's own agent.  A node that is failed over
 * is marked down by its heir, and up by itself.
 */
static const Transition transitions[] = {
	{TIPPY_NODE_UP, EVIDENCE_GONE, TIPPY_NODE_DOWN, "its lease has ended and it does not answer"},
	{TIPPY_NODE_DOWN, EVIDENCE_ALIVE, TIPPY_NODE_UP, "it holds a lease again"},
};

/* When this process first saw each node down; 0 for the others. */
static int64 down_since[TIPPY_MAX_NODES];

static TippyEtcdTxn *
begin_as_leader(const TippyRecords *records)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);

	tippy_etcd_if_created(txn, "leader", records->leader_revision);
	return txn;
}

static void
campaign(const TippyRecords *records, int64 lease)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);

	tippy_etcd_if_created(txn, "leader", 0);
	tippy_etcd_put(txn, "leader", tippy_json(json_string(tippy_node)), lease);
	if (tippy_etcd_commit(txn))
		ereport(LOG, (errmsg("node \"%s\" is now the leader of \"%s\"", tippy_node, records->prefix)));
}

static bool
change_a_state(TippyRecords *records, TippyNodeSet silent)
{
	foreach_node_id (id, records->map.members)
	{
		TippyNode *node = &records->map.nodes[id];
		Evidence evidence = EVIDENCE_ALIVE;

		if (node->phase >= TIPPY_LOG_SEALED)
			continue;
		if (records->members[id].lease == 0)
			evidence = silent & TIPPY_NODE_BIT(id) ? EVIDENCE_GONE : EVIDENCE_NONE;

		for (const Transition *step = transitions; step < transitions + lengthof(transitions); step++)
		{
			TippyEtcdTxn *txn;

			if (step->from != node->state || step->evidence != evidence)
				continue;
			txn = begin_as_leader(records);
			node->state = step->to;
			tippy_records_put_node(txn, records, id);
			if (tippy_etcd_commit(txn))
				ereport(LOG, (errmsg("node \"%s\" goes from %s to %s: %s", NameStr(node->name),
									 tippy_state_names[step->from], tippy_state_names[step->to], step->reason)));
			return true;
		}
	}
	return false;
}

static TippyNodeSet
find_absent(const TippyMap *map)
{
	TippyNodeSet down = tippy_nodes_in_state(map, TIPPY_NODE_DOWN);
	TippyNodeSet absent = 0;
	int64 now = tippy_now_ms();

	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
	{
		int64 timeouts = map->nodes[id].phase == TIPPY_LOG_DEPOSED ? DEPOSED_ABSENCE_TIMEOUTS : ABSENCE_TIMEOUTS;

		if (!(down & TIPPY_NODE_BIT(id)))
			down_since[id] = 0;
		else if (down_since[id] == 0)
			down_since[id] = now;
		else if (now - down_since[id] > timeouts * tippy_failure_timeout)
			absent |= TIPPY_NODE_BIT(id);
	}
	return absent;
}

/*
 * Only a node itself gives up a trusted follower that is down.  It may have died
 * together with that one, which is then the only one that can ever succeed it.
 */
static bool
place_followers_of(TippyRecords *records, TippyNodeId id, TippyNodeSet absent)
{
	TippyNode *node = &records->map.nodes[id];
	TippyNode before = *node;

	(void) tippy_place_followers(records, id, absent);
	node->synchronous |= before.trusted & node->caught_up & tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN);
	return node->synchronous != before.synchronous || node->followers != before.followers;
}

/*
 * The log of a node without a lease stays as it is: the node may be running
 * behind a partition, where it would not hear of a change, and its synchronous
 * followers are those that have its commits.
 */
static bool
place_followers(TippyRecords *records, TippyNodeSet absent)
{
	TippyNodeSet changed = 0;
	TippyEtcdTxn *txn;

	foreach_node_id (id, records->map.primaries)
		if (records->members[id].lease != 0 && tippy_placement_may_change(&records->map, id) &&
			place_followers_of(records, id, absent))
			changed |= TIPPY_NODE_BIT(id);
	if (changed == 0)
		return false;

	txn = begin_as_leader(records);
	foreach_node_id (id, changed)
		tippy_records_put_log(txn, records, id);
	if (tippy_etcd_commit(txn))
		foreach_node_id (id, changed)
			tippy_placement_log(records, id, "the nodes, their distances or the policies call for it");
	return true;
}

bool
tippy_lead(TippyRecords *records, int64 lease, TippyNodeSet silent)
{
	const TippyMap *map = &records->map;
	TippyNodeSet absent = find_absent(map);

	if (records->leader_lease == lease)
		return change_a_state(records, silent) || place_followers(records, absent);

	if (records->leader_revision != 0 || records->members[map->self].lease != lease ||
		!(map->primaries & TIPPY_NODE_BIT(map->self)))
		return false;
	campaign(records, lease);
	return true;
}
