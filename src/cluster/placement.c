/*
 * placement.c
 *	  Choose followers by measured distance, and keep the choice steady.
 *
 * Moving a copy is expensive and measurements are noisy.  So distance only
 * rules out a candidate that is clearly farther than the nearest; among the
 * rest, one of the same region wins, then one that has the job already.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "cluster/placement.h"
#include "cluster/policy.h"

/* A busy machine must not make a neighbour look farther than another region. */
#define NEIGHBOUR_ALLOWANCE_US 20000

static int64
distance(const TippyRecords *records, TippyNodeId from, TippyNodeId to)
{
	int32 measured = records->members[from].distances[to];

	return measured != TIPPY_NO_DISTANCE ? measured : records->members[to].distances[from];
}

TippyNodeSet
tippy_region_of(const TippyMap *map, TippyNodeId node)
{
	return tippy_nodes_in_region(map, NameStr(map->nodes[node].region));
}

static TippyNodeSet
prefer(TippyNodeSet candidates, TippyNodeSet preferred)
{
	return (candidates & preferred) != 0 ? candidates & preferred : candidates;
}

/* The nearest of the candidates, as a set of one; empty if they are. */
static TippyNodeSet
nearest(const TippyRecords *records, TippyNodeId primary, TippyNodeSet candidates, TippyNodeSet incumbents)
{
	TippyNodeSet neighbours = tippy_region_of(&records->map, primary);
	int64 least = PG_INT32_MAX;

	foreach_node_id (id, candidates)
		if (distance(records, primary, id) != TIPPY_NO_DISTANCE)
			least = Min(least, distance(records, primary, id));

	foreach_node_id (id, candidates)
	{
		int64 allowance = neighbours & TIPPY_NODE_BIT(id) ? NEIGHBOUR_ALLOWANCE_US : 0;

		if (distance(records, primary, id) > least + least / 4 + TIPPY_DISTANCE_NOISE_US + allowance)
			candidates &= ~TIPPY_NODE_BIT(id);
	}
	candidates = prefer(prefer(candidates, neighbours), incumbents);

	/* Taking the next id in a circle spreads the copies. */
	candidates = prefer(candidates, ~(TIPPY_NODE_BIT(primary) - 1));
	return candidates != 0 ? TIPPY_NODE_BIT(pg_rightmost_one_pos64(candidates)) : 0;
}

/* Add the nearest candidates to a set until it has "count" nodes or they run out. */
static TippyNodeSet
fill(const TippyRecords *records, TippyNodeId primary, TippyNodeSet set, int count, TippyNodeSet candidates,
	 TippyNodeSet incumbents)
{
	while (pg_popcount64(set) < count && (candidates & ~set) != 0)
		set |= nearest(records, primary, candidates & ~set, incumbents);
	return set;
}

/* Add the nearest candidates of a part of the cluster, until the set has "count" in that part. */
static TippyNodeSet
fill_part(const TippyRecords *records, TippyNodeId primary, TippyNodeSet set, int count, TippyNodeSet candidates,
		  TippyNodeSet part)
{
	return set | fill(records, primary, set & part, count, candidates & part, records->map.nodes[primary].followers);
}

/* The nodes that can be given copies and shards. */
static TippyNodeSet
available(const TippyRecords *records)
{
	return tippy_nodes_in_state(&records->map, TIPPY_NODE_UP) & ~records->duties[TIPPY_DUTY_DRAIN];
}

TippyNodeId
tippy_nearest_node(const TippyRecords *records, TippyNodeId node, TippyNodeSet candidates)
{
	return pg_rightmost_one_pos64(nearest(records, node, candidates, 0));
}

/*
 * Any of these may be promoted, so every commit waits for them all, and they
 * are as few as the most lenient table allows.  Stricter ones wait for more.
 */
bool
tippy_place_synchronous(TippyRecords *records, TippyNodeId primary)
{
	TippyNode *node = &records->map.nodes[primary];
	TippyNodeSet before = node->synchronous;
	TippyNodeSet candidates = node->caught_up & ~tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN);
	TippyNodeSet heard = candidates & ~node->unheard;
	TippyNodeSet staying = ~records->duties[TIPPY_DUTY_DRAIN];
	TippyNodeSet abroad = ~tippy_region_of(&records->map, primary);

	node->synchronous = 0;
	if (tippy_least_demand(records).abroad)
	{
		node->synchronous = nearest(records, primary, prefer(prefer(candidates & abroad, heard), staying), before);

		/* A neighbour costs no time then, and as the heir it has followers that hold the shards already. */
		node->synchronous |= nearest(records, primary, heard & staying & ~abroad, before);
	}

	/* A follower that only this primary cannot reach is better waited for than done without. */
	node->synchronous = fill(records, primary, node->synchronous, records->map.tolerate, heard & staying, before);
	node->synchronous = fill(records, primary, node->synchronous, records->map.tolerate, heard, before);
	node->synchronous = fill(records, primary, node->synchronous, records->map.tolerate, candidates, before);

	/* Somebody must be fit to take over while the newcomers prove themselves. */
	if (node->synchronous & ~node->trusted)
		node->synchronous |= before & node->trusted & heard;
	return node->synchronous != before;
}

bool
tippy_placement_may_change(const TippyMap *map, TippyNodeId primary)
{
	foreach_node_id (id, map->primaries)
		if (map->nodes[id].phase == TIPPY_LOG_SEALED && map->nodes[id].heir == primary && map->nodes[id].end == 0 &&
			map->nodes[primary].synchronous != 0 &&
			!(map->nodes[primary].synchronous & tippy_nodes_in_state(map, TIPPY_NODE_DOWN)))
			return false;
	return map->nodes[primary].phase == TIPPY_LOG_SERVING;
}

TippyNodeId
tippy_place_host(const TippyRecords *records, TippyNodeId node)
{
	TippyNodeSet up = available(records);
	TippyNodeId host = records->map.nodes[node].host;

	if (tippy_nodes_in_state(&records->map, TIPPY_NODE_UP) & TIPPY_NODE_BIT(node) &
		(host == node ? ~(TippyNodeSet) 0 : ~records->duties[TIPPY_DUTY_REMOVE]))
		return node;
	return up != 0 ? pg_rightmost_one_pos64(nearest(records, node, up, TIPPY_NODE_BIT(host))) : host;
}

/*
 * Who must follow a primary for the sake of the shards that it has inherited:
 * the nodes that they came from, which the log is thus kept for, those that
 * are to have them next, and the followers that those will wait for.
 */
static TippyNodeSet
successors(const TippyRecords *records, TippyNodeId primary)
{
	TippyNodeSet wards = tippy_hosted_by(&records->map, primary) & ~TIPPY_NODE_BIT(primary);
	TippyNodeSet set = wards & ~records->duties[TIPPY_DUTY_REMOVE];

	foreach_node_id (ward, wards)
	{
		TippyNodeId next = tippy_place_host(records, ward);

		if (next != primary)
			set |= TIPPY_NODE_BIT(next) | records->map.nodes[next].synchronous;
	}
	return set & ~TIPPY_NODE_BIT(primary);
}

/*
 * Neighbours share their far follower, which then still has a whole copy when one
 * succeeds another.  They go by the first of them that is up.
 */
static TippyNodeSet
shared_followers(const TippyRecords *records, TippyNodeId primary)
{
	TippyNodeSet earlier = tippy_region_of(&records->map, primary) & available(records) & (TIPPY_NODE_BIT(primary) - 1);

	return earlier != 0 ? records->map.nodes[pg_rightmost_one_pos64(earlier)].followers : 0;
}

bool
tippy_place_followers(TippyRecords *records, TippyNodeId primary, TippyNodeSet absent)
{
	TippyNode *node = &records->map.nodes[primary];
	TippyNodeSet before = node->followers;
	TippyNodeSet up = available(records) & ~TIPPY_NODE_BIT(primary);
	TippyNodeSet abroad = ~tippy_region_of(&records->map, primary);
	TippyNodeSet extra = successors(records, primary);
	TippyDemand demand = tippy_most_demand(records);
	int count = records->policies[TIPPY_POLICY_COPIES] - 1;

	/* A follower that is down for a moment keeps its place. */
	TippyNodeSet candidates = up | (before & ~absent & ~extra & ~records->duties[TIPPY_DUTY_DRAIN]);
	TippyNodeSet wanted = fill(records, primary, 0, Min(count - demand.abroad, 1), candidates, before);

	for (const TippyQuota *quota = records->quotas; quota < records->quotas + records->nquotas; quota++)
	{
		TippyNodeSet region = tippy_nodes_in_region(&records->map, NameStr(quota->region));

		wanted = fill_part(records, primary, wanted, quota->copies - ((region & TIPPY_NODE_BIT(primary)) != 0),
						   candidates, region);
	}
	if (count >= 2 || demand.abroad)
		wanted = fill_part(records, primary, wanted, 1, prefer(candidates & abroad, shared_followers(records, primary)),
						   abroad);
	wanted = fill(records, primary, wanted, count, candidates, before);

	/* But commits need enough that are up, and a stale or a draining copy is better than none. */
	if (demand.abroad)
		wanted |= fill_part(records, primary, wanted & up, 1, up, abroad);
	wanted |= fill(records, primary, wanted & up, demand.followers, up, before);
	candidates = before & ~records->duties[TIPPY_DUTY_REMOVE];
	if (demand.abroad)
		wanted = fill_part(records, primary, wanted, 1, candidates, abroad);
	wanted = fill(records, primary, wanted, count, candidates, before) | extra;

	/* A whole copy is given up only when the new ones are whole. */
	node->followers = (wanted & up & ~node->caught_up) != 0 ? wanted | node->caught_up : wanted;
	node->caught_up &= node->followers;

	/* What a newcomer has left from an earlier time may lack shards that came since. */
	node->stale |= node->tenure > 0 ? node->followers & ~before : 0;

	return tippy_place_synchronous(records, primary) || node->followers != before;
}

bool
tippy_placement_is_settled(const TippyRecords *records)
{
	static TippyRecords trial;
	TippyNodeSet up = tippy_nodes_in_state(&records->map, TIPPY_NODE_UP);

	trial = *records;
	foreach_node_id (id, up & records->map.primaries)
		if (tippy_place_followers(&trial, id, 0) ||
			(trial.map.nodes[id].followers & up & ~trial.map.nodes[id].caught_up) != 0)
			return false;
	return true;
}

void
tippy_placement_log(const TippyRecords *records, TippyNodeId primary, const char *reason)
{
	const TippyMap *map = &records->map;
	const TippyNode *node = &map->nodes[primary];

	ereport(LOG, (errmsg("followers of node \"%s\" changed: %s", NameStr(node->name), reason),
				  errdetail("Followers: %s.  Caught up: %s.  Synchronous: %s.", tippy_node_names(map, node->followers),
							tippy_node_names(map, node->caught_up), tippy_node_names(map, node->synchronous))));
}
