/*
 * placement.c
 *	  The shard map, as the access method needs it.
 *
 * Every write of a primary row passes through here, whatever statement makes it,
 * so this is where a row that routing could not bring home is refused.
 */
#include "postgres.h"

#include "utils/rel.h"

#include "am/am.h"
#include "cluster/cluster.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/placement.h"
#include "route/unique.h"
#include "store/shard.h"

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
		return tippy_row_primary(&key);
	return tippy_write_node();
}

/* Is every row with this one's home value on one node? */
static bool
is_homed(Relation rel, TupleTableSlot *row)
{
	Datum value;

	return home_value(rel, row, &value) &&
		   tippy_home_node(RelationGetRelid(rel), value,
						   TupleDescAttr(RelationGetDescr(rel), tippy_home_of(rel) - 1)->atttypid) != TIPPY_NO_NODE;
}

static bool
is_primary(const TippyKey *key)
{
	return tippy_row_primary(key) == tippy_map()->self;
}

static void
report_far_home(Relation rel, const TippyRowId *id, bool update)
{
	const char *node = NameStr(tippy_map()->nodes[tippy_row_primary(&id->key)].name);
	const char *column = NameStr(TupleDescAttr(RelationGetDescr(rel), tippy_home_of(rel) - 1)->attname);

	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					update ? errmsg("cannot move a row of \"%s\" to node \"%s\"", RelationGetRelationName(rel), node) :
							 errmsg("this statement cannot send a row of \"%s\" to node \"%s\"",
									RelationGetRelationName(rel), node),
					errdetail("The value of column \"%s\" decides where the row lives.", column),
					update ? errhint("Delete the row and insert it again.") :
							 errhint("Use a plain INSERT or COPY, or run the statement on that node.")));
}

static void
before_write(Relation rel, const TippyRowId *id, TupleTableSlot *old, TupleTableSlot *row)
{
	tippy_cluster_wait_open();
	if (row && !is_primary(&id->key))
		report_far_home(rel, id, old != NULL);

	tippy_repl_note_write(rel);
	if (row && tippy_map()->primaries != TIPPY_NODE_BIT(tippy_map()->self))
		tippy_unique_note_row(rel, old, row, is_homed(rel, row));
}

/* A node that does not know this origin yet would home the key's rows with itself. */
static void
before_key(void)
{
	if (tippy_in_cluster())
		tippy_cluster_wait_open();
}

void
tippy_placement_init(void)
{
	static const TippyPlacement placement = {tippy_is_shared_table, tippy_home_of, tippy_home_key, is_primary,
											 before_write};

	tippy_placement = &placement;
	tippy_before_key_hook = before_key;
}
