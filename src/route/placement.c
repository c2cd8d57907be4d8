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
#include "route/access/destination.h"
#include "route/placement.h"
#include "route/unique/unique.h"
#include "route/xact/deadlock.h"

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
