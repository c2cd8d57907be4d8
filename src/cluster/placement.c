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

/* A busy machine must not make a neighbour look farther than another region. */
#define NEIGHBOUR_ALLOWANCE_US 20000

static int64
distance(const TippyRecords *records, TippyNodeId from, TippyNodeId to)
{
	int32 measured = records->members[from].distances[to];

	return measured != TIPPY_NO_DISTANCE ? measured : records->members[to].distances[from];
}

static TippyNodeSet
same_region(const TippyMap *map, TippyNodeId node)
{
	TippyNodeSet set = 0;

	foreach_node_id (id, map->members)
		if (strcmp(NameStr(map->nodes[id].region), NameStr(map->nodes[node].region)) == 0)
			set |= TIPPY_NODE_BIT(id);
	return set;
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
	TippyNodeSet neighbours = same_region(&records->map, primary);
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

bool
tippy_place_synchronous(TippyRecords *records, TippyNodeId primary)
{
	TippyNode *node = &records->map.nodes[primary];
	TippyNodeSet before = node->synchronous;
	TippyNodeSet candidates = node->caught_up & ~tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN);
	TippyNodeSet heard = candidates & ~node->unheard;

	/* A follower that only this primary cannot reach is better waited for than done without. */
	node->synchronous = fill(records, primary, 0, records->map.tolerate, heard, before);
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
	TippyNodeSet up = tippy_nodes_in_state(&records->map, TIPPY_NODE_UP);
	TippyNodeId host = records->map.nodes[node].host;

	if (up & TIPPY_NODE_BIT(node))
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
	TippyNodeSet set = wards;

	foreach_node_id (ward, wards)
	{
		TippyNodeId next = tippy_place_host(records, ward);

		if (next != primary)
			set |= TIPPY_NODE_BIT(next) | records->map.nodes[next].synchronous;
	}
	return set & ~TIPPY_NODE_BIT(primary);
}

bool
tippy_place_followers(TippyRecords *records, TippyNodeId primary, TippyNodeSet absent)
{
	TippyNode *node = &records->map.nodes[primary];
	TippyNodeSet before = node->followers;
	TippyNodeSet up = tippy_nodes_in_state(&records->map, TIPPY_NODE_UP) & ~TIPPY_NODE_BIT(primary);
	TippyNodeSet abroad = ~same_region(&records->map, primary);
	int count = records->policies[TIPPY_POLICY_COPIES] - 1;

	TippyNodeSet extra = successors(records, primary);

	/* A follower that is down for a moment keeps its place. */
	TippyNodeSet candidates = up | (before & ~absent & ~extra);
	TippyNodeSet wanted = fill(records, primary, 0, Min(count, 1), candidates, before);

	if (count >= 2 && (wanted & abroad) == 0)
		wanted |= nearest(records, primary, candidates & abroad, before);
	wanted = fill(records, primary, wanted, count, candidates, before);

	/* But commits need enough that are up, and a stale copy is better than none. */
	wanted |= fill(records, primary, wanted & up, records->map.tolerate, up, before);
	wanted = fill(records, primary, wanted, count, before, before) | extra;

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
	foreach_node_id (id, up)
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
