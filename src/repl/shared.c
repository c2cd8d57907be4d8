/*
 * shared.c
 *	  The test for a shared relation, and the registry of shared objects.
 *
 * An object stays in the registry until it is dropped, so that the statement
 * which drops it reaches every node that was sent it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "commands/defrem.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "cluster/cluster.h"
#include "common/bookkeeping.h"
#include "repl/shared.h"

typedef struct RegistryRow
{
	Oid classid;
	Oid objid;
	bool received;
} RegistryRow;

/* The table that takes another's rows during a rewrite is this node's alone. */
bool
tippy_relation_is_shared(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	ObjectAddress object = {RelationRelationId, relid};
	Form_pg_class class;
	bool shared;

	if (!HeapTupleIsValid(tuple))
		return false;
	class = (Form_pg_class) GETSTRUCT(tuple);
	if (class->relkind == RELKIND_PARTITIONED_TABLE || class->relkind == RELKIND_VIEW ||
		class->relkind == RELKIND_MATVIEW || class->relkind == RELKIND_SEQUENCE)
		shared = tippy_is_registered(&object);
	else
		shared = tippy_class_can_replicate(class) && class->relam == get_table_am_oid("tippy", true) &&
				 !OidIsValid(class->relrewrite);
	ReleaseSysCache(tuple);
	return shared;
}

bool
tippy_table_is_shared(Oid relid)
{
	char kind = get_rel_relkind(relid);

	return (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE) && tippy_relation_is_shared(relid);
}

bool
tippy_is_shared_relid(Oid table)
{
	return tippy_in_cluster() && tippy_table_is_shared(table);
}

Oid
tippy_registry_relid(void)
{
	return tippy_own_relid("shared_objects");
}

/* Like a catalog, the registry is read as it is now, whatever the isolation level. */
static bool
find_in_registry(const ObjectAddress *object, bool remove)
{
	Oid relid = tippy_registry_relid();
	LOCKMODE mode = remove ? RowExclusiveLock : AccessShareLock;
	Relation registry = OidIsValid(relid) ? try_table_open(relid, mode) : NULL;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	List *indexes;

	if (registry == NULL)
		return false;
	indexes = RelationGetIndexList(registry);
	ScanKeyInit(&keys[0], 1, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(object->classId));
	ScanKeyInit(&keys[1], 2, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(object->objectId));
	scan = systable_beginscan(registry, indexes != NIL ? linitial_oid(indexes) : InvalidOid, indexes != NIL,
							  SnapshotSelf, lengthof(keys), keys);
	tuple = systable_getnext(scan);
	if (tuple != NULL && remove)
		CatalogTupleDelete(registry, &tuple->t_self);
	systable_endscan(scan);
	list_free(indexes);
	table_close(registry, mode);
	return tuple != NULL;
}

bool
tippy_is_registered(const ObjectAddress *object)
{
	return find_in_registry(object, false);
}

void
tippy_register_object(const ObjectAddress *object, bool received)
{
	Datum values[] = {ObjectIdGetDatum(object->classId), ObjectIdGetDatum(object->objectId), BoolGetDatum(received)};
	bool nulls[lengthof(values)] = {0};
	Relation registry;

	if (tippy_is_registered(object))
		return;
	registry = table_open(tippy_registry_relid(), RowExclusiveLock);
	CatalogTupleInsert(registry, heap_form_tuple(RelationGetDescr(registry), values, nulls));
	table_close(registry, RowExclusiveLock);
	CommandCounterIncrement();
}

void
tippy_forget_object(const ObjectAddress *object)
{
	find_in_registry(object, true);
}

List *
tippy_registered_objects(bool only_received)
{
	Relation registry = table_open(tippy_registry_relid(), AccessShareLock);
	SysScanDesc scan = systable_beginscan(registry, InvalidOid, false, SnapshotSelf, 0, NULL);
	List *objects = NIL;
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)) != NULL)
	{
		const RegistryRow *row = (const RegistryRow *) GETSTRUCT(tuple);
		ObjectAddress *object = palloc(sizeof(ObjectAddress));

		ObjectAddressSet(*object, row->classid, row->objid);
		if ((row->received || !only_received) &&
			SearchSysCacheExists1(get_object_catcache_oid(row->classid), ObjectIdGetDatum(row->objid)))
			objects = lappend(objects, object);
	}
	systable_endscan(scan);
	table_close(registry, AccessShareLock);
	return objects;
}
