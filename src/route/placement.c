/*
 * placement.c
 *	  The shard map, as the access method needs it.
 *
 * Every write of a primary row passes through here, whatever statement makes it,
 * so this is where a row that was routed by an outdated map is refused.
 */
#include "postgres.h"

#include "utils/rel.h"

#include "am/am.h"
#include "cluster/cluster.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/call.h"
#include "route/placement.h"
#include "route/unique.h"

/* Get the value of the home column; false if there is none, or it is null. */
static bool
home_value(Relation rel, TupleTableSlot *row, Datum *value)
{
	AttrNumber column = tippy_home_of(rel);
	bool isnull = true;

	if (column != InvalidAttrNumber)
		*value = slot_getattr(row, column, &isnull);
	return !isnull;
}

TippyNodeId
tippy_row_destination(Relation rel, TupleTableSlot *row)
{
	Datum value;
	TippyKey key;

	tippy_cluster_wait_open();
	if (home_value(rel, row, &value) && tippy_home_key(rel, value, &key))
		return tippy_key_destination(&key);
	return tippy_serving_peer() ? tippy_map()->self : tippy_write_node();
}

TippyNodeId
tippy_row_home(Relation rel, TupleTableSlot *row)
{
	Datum value;

	if (!home_value(rel, row, &value))
		return TIPPY_NO_NODE;
	return tippy_home_node(RelationGetRelid(rel), value,
						   TupleDescAttr(RelationGetDescr(rel), tippy_home_of(rel) - 1)->atttypid);
}

static bool
is_primary(const TippyKey *key)
{
	return tippy_row_primary(key) == tippy_map()->self;
}

static void
before_write(Relation rel, const TippyRowId *id, TupleTableSlot *old, TupleTableSlot *row)
{
	tippy_cluster_wait_open();
	if (row && !is_primary(&id->key))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("a row of \"%s\" now belongs on node \"%s\"", RelationGetRelationName(rel),
							   NameStr(tippy_map()->nodes[tippy_row_primary(&id->key)].name)),
						errhint("The transaction might succeed if retried.")));

	tippy_repl_note_write(rel);
	if (row && tippy_map()->primaries != TIPPY_NODE_BIT(tippy_map()->self))
		tippy_unique_note_row(rel, old, row, tippy_row_home(rel, row) != TIPPY_NO_NODE);
}

void
tippy_placement_init(void)
{
	static const TippyPlacement placement = {tippy_is_shared_table, tippy_home_of, tippy_home_key, is_primary,
											 before_write};

	tippy_placement = &placement;
}
