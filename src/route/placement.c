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
#include "cluster/database.h"
#include "cluster/spans.h"
#include "common/identity.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/placement.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"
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

/* before_write() refuses a key that is not this node's. */
static bool
names_shard(Relation rel, Datum value, TippyKey *key)
{
	if (!tippy_home_key(rel, value, key))
		return false;
	(void) tippy_key_place(key);
	return true;
}

static TippyRowId
free_identity(uint64 clock)
{
	TippyKey issued = tippy_key_make(tippy_my_origin, clock);
	TippyRowId id;

	tippy_cluster_wait_open();
	if (!tippy_key_place_free(&id.key, clock, tippy_session_node()))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("node \"%s\" takes no new rows", tippy_node),
						errdetail("Its shards have been moved to other nodes."),
						errhint("Try again, or run the statement on another node.")));
	id.serial = memcmp(&id.key, &issued, sizeof(issued)) == 0 ? 0 : clock;
	return id;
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
	static const TippyPlacement placement = {tippy_is_shared_table, tippy_home_of, names_shard,
											 free_identity,			is_primary,	   before_write};

	tippy_placement = &placement;
}
