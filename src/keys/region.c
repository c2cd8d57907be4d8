/*
 * region.c
 *	  The setting tippy.write_region.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "utils/guc.h"

#include "cluster/spans.h"
#include "cluster/records.h"
#include "common/identity.h"
#include "keys/home.h"
#include "keys/region.h"

static char *write_region;

static bool
is_own(const char *region)
{
	return region[0] == '\0' || strcmp(region, tippy_region) == 0;
}

TippyNodeId
tippy_write_node(void)
{
	const TippyMap *map = tippy_map();
	TippyNodeId candidates[TIPPY_MAX_NODES];
	TippyNodeSet nodes;
	int count = 0;

	if (likely(is_own(write_region)))
		return map->self;

	nodes = tippy_nodes_in_region(map, write_region);
	foreach_node_id (node, nodes & map->primaries)
		if (map->nodes[node].state == TIPPY_NODE_UP)
			candidates[count++] = node;
	if (count == 0)
		ereport(ERROR, (errcode(nodes != 0 ? ERRCODE_T_R_SERIALIZATION_FAILURE : ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("no node of region \"%s\" can take new rows", write_region),
						errhint("Set tippy.write_region to the region of a node that is up in tippy.nodes.")));

	/* Imports through several nodes fill several nodes. */
	return candidates[map->self % count];
}

/* Only SET is checked here: a role's or the server's value is read before there is a map. */
static bool
check_write_region(char **value, void **extra, GucSource source)
{
	if (source != PGC_S_SESSION || is_own(*value) || !IsTransactionState() || IsParallelWorker() ||
		(tippy_in_cluster() && tippy_nodes_in_region(tippy_map(), *value) != 0))
		return true;
	GUC_check_errdetail("No node in tippy.nodes is in that region.");
	return false;
}

void
tippy_region_init(void)
{
	DefineCustomStringVariable("tippy.write_region", "Region in which new rows are homed.",
							   "Empty stands for this node's.", &write_region, "", PGC_USERSET, 0, check_write_region,
							   NULL, NULL);
}
