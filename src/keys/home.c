/*
 * home.c
 *	  From a home column's value to a shard.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "am/am.h"
#include "keys/home.h"
#include "keys/region.h"

AttrNumber
tippy_home_of(Relation rel)
{
	return tippy_home_column(rel);
}

bool
tippy_home_equality(Oid function)
{
	return function == F_UUID_EQ;
}

TippyNodeId
tippy_home_node(Oid table, Datum value, Oid type)
{
	return tippy_key_primary((const TippyKey *) DatumGetPointer(value));
}

bool
tippy_home_key(Relation rel, Datum value, TippyKey *key)
{
	tippy_cluster_wait_open();
	memcpy(key->bytes, DatumGetPointer(value), TIPPY_KEY_LEN);
	return tippy_key_primary(key) != TIPPY_NO_NODE;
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
}
