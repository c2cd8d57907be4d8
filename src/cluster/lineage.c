/*
 * lineage.c
 *	  Notice an etcd that has been put back to an old snapshot.
 *
 * Its revisions prove nothing for long: any client's writes raise them, and a
 * node that was down since the snapshot finds nothing wrong, and goes on writing
 * records.  So a node asks what etcd held at the revision of its own copy.  If
 * that has been compacted away, it goes by the counters that only ever grow.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "cluster/lineage.h"
#include "cluster/mapfile.h"
#include "common/identity.h"

static bool
has_counted_on(const TippyRecords *found, const TippyRecords *stored)
{
	foreach_node_id (id, stored->map.admitted & found->map.admitted)
		if (strcmp(found->members[id].token, stored->members[id].token) == 0 &&
			(found->map.nodes[id].epoch < stored->map.nodes[id].epoch ||
			 found->map.nodes[id].tenure < stored->map.nodes[id].tenure))
			return false;
	return found->roster >= stored->roster && found->changed >= stored->changed;
}

/* Both lists are in the order of their keys. */
static bool
includes(List *all, List *some)
{
	int matched = 0;
	ListCell *cell;

	foreach (cell, all)
	{
		const TippyEtcdPair *pair = lfirst(cell);
		const TippyEtcdPair *wanted = matched < list_length(some) ? list_nth(some, matched) : NULL;

		if (wanted != NULL && strcmp(pair->key, wanted->key) == 0 && strcmp(pair->value, wanted->value) == 0)
			matched++;
	}
	return matched == list_length(some);
}

bool
tippy_lineage_continues(const TippyRecords *found)
{
	char *text = tippy_mapfile_text(MyDatabaseId);
	List *pairs;
	List *then;
	const TippyRecords *stored = text != NULL ? tippy_mapfile_parse(text, found->prefix, &pairs) : NULL;

	if (stored == NULL)
		return true;
	if (strcmp(found->cluster_id, stored->cluster_id) != 0)
		return false;

	/* Records that were restored on purpose say in their charter what they cover. */
	if (found->changed >> TIPPY_ERA_SHIFT > stored->changed >> TIPPY_ERA_SHIFT)
		return true;
	return has_counted_on(found, stored) &&
		   (!tippy_etcd_read_past(found->prefix, stored->changed & ((INT64CONST(1) << TIPPY_ERA_SHIFT) - 1), &then) ||
			includes(then, pairs));
}

void
tippy_lineage_disown(const TippyRecords *found)
{
	TippyEtcdTxn *txn = tippy_records_begin(found);

	tippy_etcd_put(txn, "outdated", tippy_json(json_string(tippy_node)), 0);
	(void) tippy_etcd_commit(txn);
}
