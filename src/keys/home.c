/*
 * home.c
 *	  From a home column's value to a shard.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "am/am.h"
#include "keys/home.h"
#include "keys/lane.h"
#include "keys/leaser.h"
#include "keys/region.h"
#include "keys/registry.h"
#include "keys/shelf.h"

/* An explicit value that is in no block yet. */
typedef struct Claim
{
	TippyNodeId node;
	int64 ordinal;
} Claim;

AttrNumber
tippy_home_of(Relation rel)
{
	AttrNumber column = tippy_home_column(rel);
	const TippyKeySource *source;

	if (column != InvalidAttrNumber || (source = tippy_source_of(RelationGetRelid(rel))) == NULL)
		return column;
	return source->column;
}

bool
tippy_home_equality(Oid function)
{
	switch (function)
	{
		case F_UUID_EQ:
		case F_INT2EQ:
		case F_INT4EQ:
		case F_INT8EQ:
		case F_INT24EQ:
		case F_INT28EQ:
		case F_INT42EQ:
		case F_INT48EQ:
		case F_INT82EQ:
		case F_INT84EQ:
			return true;
		default:
			return false;
	}
}

static bool
claim(TippyBlocks *blocks, void *arg)
{
	return tippy_blocks_claim(blocks, ((Claim *) arg)->node, ((Claim *) arg)->ordinal);
}

/*
 * Get the key that a value stands for.  A reader that knows no block for an
 * integer asks all nodes.  A writer must know, since another node may be storing
 * that value's rows in one place, and checking nowhere else.
 */
static bool
key_of(Oid table, Datum value, Oid type, bool writing, TippyKey *key)
{
	const TippyKeySource *source;
	const TippyBlocks *blocks;
	const TippyBlock *block;
	int64 number;

	if (type == UUIDOID || (type >= FirstNormalObjectId && getBaseType(type) == UUIDOID))
	{
		memcpy(key->bytes, DatumGetPointer(value), TIPPY_KEY_LEN);
		return true;
	}

	number = tippy_integer_of(value, type);
	if ((source = tippy_source_of(table)) == NULL || tippy_ranges_contain(&source->unhomed, number))
		return false;
	number = tippy_ordinal(source->increment, number);
	blocks = tippy_shelf_get(source->token);
	block = blocks != NULL ? tippy_blocks_find(blocks, number) : NULL;
	if (block == NULL && writing)
		block =
			tippy_blocks_find(tippy_shelf_change(source->token, claim, &(Claim){tippy_write_node(), number}), number);

	if (block == NULL || block->origin == TIPPY_NO_ORIGIN)
		return false;
	*key = tippy_block_key(block, number);
	return true;
}

TippyNodeId
tippy_home_node(Oid table, Datum value, Oid type)
{
	TippyKey key;

	return key_of(table, value, type, false, &key) ? tippy_key_primary(&key) : TIPPY_NO_NODE;
}

TippyNodeSet
tippy_home_nodes(Oid table, Datum value, Oid type)
{
	TippyKey key;

	return key_of(table, value, type, false, &key) ? tippy_key_nodes(&key) : tippy_map()->primaries;
}

bool
tippy_home_key(Relation rel, Datum value, TippyKey *key)
{
	Oid type = TupleDescAttr(RelationGetDescr(rel), tippy_home_of(rel) - 1)->atttypid;

	tippy_cluster_wait_open();
	return key_of(RelationGetRelid(rel), value, type, true, key) && tippy_key_names_shard(key);
}

bool
tippy_index_is_random(Relation rel, Relation index)
{
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		AttrNumber column = index->rd_index->indkey.values[i];
		Form_pg_attribute attribute = column > 0 ? TupleDescAttr(RelationGetDescr(rel), column - 1) : NULL;

		/* Nulls are not random. */
		if (attribute != NULL && attribute->atttypid >= FirstNormalObjectId &&
			(attribute->attnotnull || !index->rd_index->indnullsnotdistinct) &&
			attribute->atttypid == GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("random_uuid"),
												   ObjectIdGetDatum(get_namespace_oid("tippy", true))))
			return true;
	}
	return false;
}

void
tippy_keys_init(void)
{
	tippy_region_init();
	tippy_registry_init();
	tippy_shelf_init();
	tippy_lane_init();
	tippy_leaser_init();
}
