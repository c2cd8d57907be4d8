/*
 * takeover.c
 *	  tippy.take_over(): promote a lost region's shards on the operator's word.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "cluster/settings.h"
#include "common/waits.h"
#include "failover/internal.h"

#define PROMOTION_TIMEOUT_MS 60000
#define RECHECK_MS 50

PG_FUNCTION_INFO_V1(tippy_take_over);

/* The nodes may have stopped only a moment ago. */
static TippyNodeSet
find_failed(TippyNodeSet nodes)
{
	int64 deadline = tippy_now_ms() + (int64) 2 * tippy_failure_timeout;

	nodes &= ~TIPPY_NODE_BIT(tippy_map()->self);
	for (;;)
	{
		TippyNodeSet failed = nodes & ~tippy_confer_reachable(nodes);

		if (failed == nodes || tippy_now_ms() >= deadline)
			return failed;
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}
}

/* Seal the log unless a live heir is at work on it.  Returns false if nobody can be its heir. */
static bool
see_to(TippyNodeId node)
{
	TippyNodeId heir = tippy_choose_heir(tippy_records(), node);
	bool changed;

	if (tippy_hosted_by(tippy_map(), node) == 0)
		changed = tippy_record_dismissal(node);
	else if (heir == TIPPY_NO_NODE)
		return false;
	else
		changed = tippy_record_seal(node, heir, TIPPY_GROUNDS_OPERATOR) != 0;
	if (changed)
		tippy_map_sync();
	return true;
}

/* Those that are neither deposed nor back. */
static TippyNodeSet
still_failed(TippyNodeSet nodes)
{
	const TippyMap *map = tippy_map();

	foreach_node_id (id, nodes)
		if (map->nodes[id].phase == TIPPY_LOG_DEPOSED)
			nodes &= ~TIPPY_NODE_BIT(id);
	return nodes & ~tippy_confer_reachable(nodes);
}

Datum
tippy_take_over(PG_FUNCTION_ARGS)
{
	char *region = text_to_cstring(PG_GETARG_TEXT_PP(0));
	int64 deadline = tippy_now_ms() + PROMOTION_TIMEOUT_MS;
	TippyNodeSet heirless = 0;
	TippyNodeSet nodes;

	if (!tippy_in_cluster())
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this database is not in a cluster")));
	tippy_map_sync();
	nodes = tippy_nodes_in_region(tippy_map(), region) & tippy_map()->admitted;
	if (nodes == 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("region \"%s\" has no nodes", region),
						errhint("See tippy.nodes.")));
	nodes = find_failed(nodes);
	if (nodes == 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot take over region \"%s\", all of whose nodes answer", region)));

	while ((nodes = still_failed(nodes) & ~heirless) != 0)
	{
		if (tippy_now_ms() >= deadline)
			ereport(ERROR,
					(errcode(ERRCODE_QUERY_CANCELED),
					 errmsg("the shards of %s have not been taken over yet", tippy_node_names(tippy_map(), nodes)),
					 errhint("The heirs keep trying, and their logs say what they wait for.")));
		foreach_node_id (id, nodes)
			if (!see_to(id))
				heirless |= TIPPY_NODE_BIT(id);
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}

	if (heirless != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot take over the shards of %s", tippy_node_names(tippy_map(), heirless)),
						errdetail("No node that is up has a whole copy of them."),
						errhint("Bring back the node, or one of its secondaries in tippy.shards.")));
	PG_RETURN_VOID();
}
