/*
 * demand.c
 *	  Keep the policies "tolerate" and "survive" of the tables that a commit wrote.
 *
 * The synchronous followers are as few as the most lenient table allows.  Any
 * further ones will do for a stricter table, since a promotion takes the longest
 * log that a whole copy has.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "cluster/database.h"
#include "common/identity.h"
#include "repl/demand.h"
#include "repl/state.h"

#define ALL_FOLLOWERS TIPPY_MAX_NODES

TippyDemand tippy_own_demand;

void
tippy_demand_all_followers(void)
{
	tippy_watch_arm(tippy_commit_watch);
	tippy_own_demand.followers = ALL_FOLLOWERS;
}

void
tippy_demand_raise(TippyDemand *demand, Relation rel)
{
	const TippyRecords *records = tippy_records();
	TippyDemand more = tippy_demand_of(records, rel);

	/* What is not a row may concern any table.  Without a map, nothing is known to be enough. */
	if (rel == NULL)
		more.followers = records->map.self != TIPPY_NO_NODE ? Max(more.followers, records->map.tolerate) : 1;

	demand->followers = Max(demand->followers, more.followers);
	demand->abroad |= more.abroad;
}

TippyDemand
tippy_usual_demand(void)
{
	TippyDemand demand = {0};

	tippy_demand_raise(&demand, NULL);
	return demand;
}

static TippyNodeSet
usable_followers(const TippyMap *map)
{
	return map->nodes[map->self].caught_up & ~tippy_nodes_in_state(map, TIPPY_NODE_DOWN);
}

/* A pinned map keeps deposed nodes among its primaries, but they will never acknowledge anything. */
static TippyNodeSet
abroad(const TippyMap *map)
{
	TippyNodeSet nodes = map->primaries & ~tippy_nodes_in_region(map, tippy_region);

	foreach_node_id (id, nodes)
		if (map->nodes[id].phase == TIPPY_LOG_DEPOSED)
			nodes &= ~TIPPY_NODE_BIT(id);
	return nodes;
}

/* Does the other regions' silence rule out a commit?  It does not once they have been taken over from. */
static bool
is_cut_off(const TippyMap *map)
{
	return abroad(map) != 0 && (abroad(map) & ~tippy_nodes_in_state(map, TIPPY_NODE_DOWN)) == 0;
}

/* The usual case, in which there is nothing more to look at. */
static bool
is_synchronous_enough(const TippyMap *map, TippyDemand demand)
{
	return map->self == TIPPY_NO_NODE ||
		   (!demand.abroad && demand.followers <= pg_popcount64(map->nodes[map->self].synchronous));
}

TippyNodeSet
tippy_demand_relies_on(TippyDemand demand)
{
	const TippyMap *map = tippy_map();

	if (is_synchronous_enough(map, demand))
		return 0;
	return usable_followers(map) |
		   (demand.abroad && is_cut_off(map) ? map->nodes[map->self].followers & abroad(map) : 0);
}

bool
tippy_demand_is_met(TippyDemand demand, XLogRecPtr position)
{
	const TippyMap *map = tippy_map();
	TippyReplState *state = tippy_repl_state();
	TippyNodeSet holders = 0;
	TippyNodeSet usable;

	if (is_synchronous_enough(map, demand))
		return true;

	/* As in send.c, the last entry stands for all that has been decoded. */
	SpinLockAcquire(&state->mutex);
	foreach_node_id (id, map->nodes[map->self].caught_up)
	{
		XLogRecPtr received = state->followers[id].received;

		if (!XLogRecPtrIsInvalid(received) && (received >= state->last ? state->decoded : received) >= position)
			holders |= TIPPY_NODE_BIT(id);
	}
	SpinLockRelease(&state->mutex);

	usable = usable_followers(map);
	if (demand.abroad && (holders & abroad(map)) == 0 && ((usable & abroad(map)) != 0 || is_cut_off(map)))
		return false;
	return pg_popcount64(holders) >= demand.followers || (usable & ~holders) == 0;
}

static bool
all_silent(TippyNodeSet nodes)
{
	return nodes != 0 && (nodes & ~tippy_silent_nodes()) == 0;
}

/* Warns once for each session and state of the map.  A sole member knows that it has no copies. */
void
tippy_demand_check(TippyDemand demand)
{
	static int64 warned_at;
	const TippyMap *map = tippy_map();
	TippyNodeSet usable;

	if (is_synchronous_enough(map, demand) || demand.followers == ALL_FOLLOWERS)
		return;

	if (demand.abroad && (is_cut_off(map) || all_silent(abroad(map))))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not commit, since no other region can be reached"),
						errdetail("Policy \"survive\" is \"region\"."),
						errhint("If the other region is lost, see tippy.take_over().")));

	usable = usable_followers(map);
	if (warned_at == map->revision)
		return;
	if (pg_popcount64(usable) < Min(demand.followers, pg_popcount64(map->primaries) - 1))
	{
		warned_at = map->revision;
		ereport(WARNING, (errmsg("commits on this node wait for %d followers, but policy \"tolerate\" asks for %d",
								 pg_popcount64(usable), demand.followers),
						  errdetail("Too few followers are up and have a whole copy."),
						  errhint("See tippy.replication and tippy.nodes.")));
	}
	else if (demand.abroad && (usable & abroad(map)) == 0)
	{
		warned_at = map->revision;
		ereport(WARNING, (errmsg("commits on this node wait for no other region, but policy \"survive\" asks for one"),
						  errdetail("No node of another region is up and has a whole copy."),
						  errhint("See tippy.replication and tippy.nodes.")));
	}
}
