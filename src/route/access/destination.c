/*
 * destination.c
 *	  Find a row's nodes by its home column.
 */
#include "postgres.h"

#include "utils/rel.h"

#include "am/am.h"
#include "cluster/database.h"
#include "cluster/spans.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/access/destination.h"
#include "route/xact/call.h"
#include "store/store.h"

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

/* A node's new rows may have been redirected. */
static TippyNodeId
receiver_for(TippyNodeId writer)
{
	TippyKey next;

	tippy_spans_use();
	if (tippy_records()->nspans == 0)
		return writer;
	next = tippy_key_make(tippy_member_origin(tippy_map(), writer), tippy_clock_next());
	return tippy_key_destination(&next);
}

TippyNodeId
tippy_row_destination(Relation rel, TupleTableSlot *row)
{
	Datum value;
	TippyKey key;

	tippy_cluster_wait_open();
	if (home_value(rel, row, &value) && tippy_home_key(rel, value, &key))
		return tippy_key_destination(&key);
	return tippy_serving_peer() ? tippy_map()->self : receiver_for(tippy_write_node());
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

TippyNodeSet
tippy_row_nodes(Relation rel, TupleTableSlot *row)
{
	Datum value;

	if (!home_value(rel, row, &value))
		return tippy_map()->primaries;
	return tippy_home_nodes(RelationGetRelid(rel), value,
							TupleDescAttr(RelationGetDescr(rel), tippy_home_of(rel) - 1)->atttypid);
}
