/*
 * search.c
 *	  Find nodes, origins and runs in the records.
 */
#include "postgres.h"

#include "lib/stringinfo.h"

#include "cluster/records.h"

TippyNodeId
tippy_records_find_node(const TippyRecords *records, const char *name)
{
	foreach_node_id (id, records->map.members)
		if (name != NULL && strcmp(NameStr(records->map.nodes[id].name), name) == 0)
			return id;
	return TIPPY_NO_NODE;
}

const TippyOriginRecord *
tippy_records_find_origin(const TippyRecords *records, TippyOrigin origin)
{
	for (int i = 0; i < records->norigins; i++)
		if (records->origins[i].origin == origin)
			return &records->origins[i];
	return NULL;
}

const TippyRun *
tippy_records_find_run(const TippyRecords *records, TippyOrigin origin, uint64 counter)
{
	int low = 0;
	int high = records->nruns;

	/* Find the first run that starts past the key. */
	while (low < high)
	{
		int middle = (low + high) / 2;
		const TippyRun *run = &records->runs[middle];

		if (run->origin < origin || (run->origin == origin && run->first <= counter))
			low = middle + 1;
		else
			high = middle;
	}
	return low > 0 && records->runs[low - 1].origin == origin ? &records->runs[low - 1] : NULL;
}

TippyNodeSet
tippy_records_others(const TippyRecords *records, TippyNodeId node)
{
	TippyNodeSet others = 0;

	foreach_node_id (id, records->map.members)
		if (id != node && !records->members[id].dropped)
			others |= TIPPY_NODE_BIT(id);
	return others;
}

TippyNodeSet
tippy_nodes_in_state(const TippyMap *map, TippyNodeState state)
{
	TippyNodeSet set = 0;

	foreach_node_id (id, map->members)
		if (map->nodes[id].state == state)
			set |= TIPPY_NODE_BIT(id);
	return set;
}

TippyNodeSet
tippy_nodes_in_region(const TippyMap *map, const char *region)
{
	TippyNodeSet set = 0;

	foreach_node_id (id, map->members)
		if (strcmp(NameStr(map->nodes[id].region), region) == 0)
			set |= TIPPY_NODE_BIT(id);
	return set;
}

char *
tippy_node_names(const TippyMap *map, TippyNodeSet set)
{
	StringInfoData names;

	initStringInfo(&names);
	foreach_node_id (id, set)
		appendStringInfo(&names, "%s\"%s\"", names.len > 0 ? ", " : "", NameStr(map->nodes[id].name));
	return set != 0 ? names.data : pstrdup("none");
}
