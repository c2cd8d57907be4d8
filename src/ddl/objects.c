/*
 * objects.c
 *	  Which objects are shared, what they consist of, and what uses them.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_index.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "ddl/internal.h"
#include "repl/entry.h"

ObjectAddress *
tippy_object(Oid classid, Oid objid)
{
	ObjectAddress *object = palloc(sizeof(ObjectAddress));

	ObjectAddressSet(*object, classid, objid);
	return object;
}

/* Append a copy of the object, unless the list has it. */
List *
tippy_objects_add(List *objects, const ObjectAddress *object)
{
	ListCell *cell;

	foreach (cell, objects)
	{
		const ObjectAddress *other = lfirst(cell);

		if (other->classId == object->classId && other->objectId == object->objectId)
			return objects;
	}
	return lappend(objects, tippy_object(object->classId, object->objectId));
}

/* An empty set of objects in the current context. */
HTAB *
tippy_object_set(void)
{
	HASHCTL control = {
		.keysize = sizeof(ObjectAddress), .entrysize = sizeof(ObjectAddress), .hcxt = CurrentMemoryContext};

	return hash_create("tippy objects", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

/* Returns false if the set had the object already. */
bool
tippy_object_set_add(HTAB *set, const ObjectAddress *object)
{
	bool found;

	hash_search(set, object, HASH_ENTER, &found);
	return !found;
}

/* For the kinds of whole that can be shared. */
bool
tippy_object_exists(const ObjectAddress *object)
{
	return SearchSysCacheExists1(get_object_catcache_oid(object->classId), ObjectIdGetDatum(object->objectId));
}

/* Likewise.  Returns InvalidOid if the object is gone. */
Oid
tippy_object_owner(const ObjectAddress *object)
{
	return GetSysCacheOid1(get_object_catcache_oid(object->classId), get_object_attnum_owner(object->classId),
						   ObjectIdGetDatum(object->objectId));
}

/* The object's name as SQL, the same on every node whatever the session's settings. */
char *
tippy_object_identity(const ObjectAddress *object)
{
	TippyRoleScope scope;
	char *identity;

	tippy_sql_begin(&scope, GetUserId());
	identity = getObjectIdentity(object, false);
	tippy_scope_end(&scope);
	return identity;
}

char *
tippy_qualified_name(Oid relid)
{
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relid)), get_rel_name(relid));
}

/* The rows whose object has its class in the given column, and its OID in the next. */
static List *
read_pg_depend(Oid index, AttrNumber column, const ObjectAddress *object)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	List *rows = NIL;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(object->classId));
	ScanKeyInit(&keys[1], column + 1, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(object->objectId));
	scan = systable_beginscan(catalog, index, true, NULL, lengthof(keys), keys);
	while ((tuple = systable_getnext(scan)) != NULL)
		rows = lappend(rows, GETSTRUCT(heap_copytuple(tuple)));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return rows;
}

/* The rows of pg_depend that lead from an object or its columns. */
List *
tippy_dependencies(const ObjectAddress *object)
{
	return read_pg_depend(DependDependerIndexId, Anum_pg_depend_classid, object);
}

/* The rows that lead to them. */
List *
tippy_dependents(const ObjectAddress *object)
{
	return read_pg_depend(DependReferenceIndexId, Anum_pg_depend_refclassid, object);
}

/* Materialized or not. */
bool
tippy_is_view(const ObjectAddress *object)
{
	char kind = object->classId == RelationRelationId ? get_rel_relkind(object->objectId) : '\0';

	return kind == RELKIND_VIEW || kind == RELKIND_MATVIEW;
}

/*
 * Is this an index that a concurrent build or drop has not finished with?  It
 * is no part of its table, since some nodes may lack it.
 */
bool
tippy_is_leftover(Oid relid)
{
	HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(relid));

	return HeapTupleIsValid(tuple) && !((Form_pg_index) GETSTRUCT(tuple))->indisvalid &&
		   get_rel_relkind(relid) == RELKIND_INDEX;
}

/* A constraint trigger also goes with the table in its FROM clause. */
static bool
is_trigger_of(Oid trigger, Oid relid)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	HeapTuple tuple = get_catalog_object_by_oid(catalog, Anum_pg_trigger_oid, trigger);

	table_close(catalog, AccessShareLock);
	return tuple != NULL && ((Form_pg_trigger) GETSTRUCT(tuple))->tgrelid == relid;
}

/*
 * Does this row make one object a part of another?  Extended statistics and
 * entries of publications go with their table too, but are a node's own affair.
 */
bool
tippy_is_part(const FormData_pg_depend *dependency)
{
	if (dependency->deptype != DEPENDENCY_AUTO && dependency->deptype != DEPENDENCY_INTERNAL)
		return false;

	switch (dependency->classid)
	{
		case RelationRelationId:
			switch (get_rel_relkind(dependency->objid))
			{
				case RELKIND_RELATION:
				case RELKIND_PARTITIONED_TABLE:
				case RELKIND_FOREIGN_TABLE:
					/* A partition depends on its parent in this way, and a partition key on its own table. */
					return false;
				case RELKIND_SEQUENCE:
					/* OWNED BY comes and goes; an identity column's sequence does not. */
					return dependency->deptype == DEPENDENCY_INTERNAL;
				default:
					return !tippy_is_leftover(dependency->objid);
			}
		case TriggerRelationId:
			return dependency->refclassid != RelationRelationId ||
				   is_trigger_of(dependency->objid, dependency->refobjid);
		case AttrDefaultRelationId:
		case ConstraintRelationId:
		case PolicyRelationId:
		case ProcedureRelationId:
		case RewriteRelationId:
		case TypeRelationId:
			return true;
		default:
			return false;
	}
}

ObjectAddress *
tippy_whole_of(Oid classid, Oid objid)
{
	ObjectAddress *object = tippy_object(classid, objid);
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	foreach (cell, tippy_dependencies(object))
	{
		Form_pg_depend dependency = lfirst(cell);

		if (tippy_is_part(dependency))
			return tippy_whole_of(dependency->refclassid, dependency->refobjid);
	}
	return object;
}

/* The shared tables that hold rows. */
List *
tippy_table_objects(void)
{
	List *tables = NIL;
	ListCell *cell;

	foreach (cell, tippy_shared_tables())
		tables = lappend(tables, tippy_object(RelationRelationId, lfirst_oid(cell)));
	return tables;
}

static bool
is_foreign_key(Oid classid, Oid objid)
{
	HeapTuple tuple = classid == ConstraintRelationId ? SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(objid)) : NULL;

	return HeapTupleIsValid(tuple) && ((Form_pg_constraint) GETSTRUCT(tuple))->contype == CONSTRAINT_FOREIGN;
}

/*
 * OIDs of the shared tables that are among the objects, or depend on them at any
 * remove.  Foreign keys are not followed: they would lead through most schemas.
 */
List *
tippy_tables_using(List *objects)
{
	List *queue = list_copy(objects);
	HTAB *seen = tippy_object_set();
	List *tables = NIL;

	for (int i = 0; i < list_length(queue); i++)
	{
		const ObjectAddress *object = list_nth(queue, i);
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		if (!tippy_object_set_add(seen, object))
			continue;
		if (object->classId == RelationRelationId && tippy_table_is_shared(object->objectId))
			tables = lappend_oid(tables, object->objectId);

		queue = lappend(queue, tippy_whole_of(object->classId, object->objectId));
		foreach (cell, tippy_dependents(object))
		{
			Form_pg_depend dependency = lfirst(cell);

			if (!is_foreign_key(dependency->classid, dependency->objid))
				queue = lappend(queue, tippy_object(dependency->classid, dependency->objid));
		}
	}
	hash_destroy(seen);
	list_sort(tables, list_oid_cmp);
	return tables;
}

bool
tippy_object_is_shared(const ObjectAddress *whole)
{
	switch (whole->classId)
	{
		case RelationRelationId:
			return tippy_relation_is_shared(whole->objectId);
		case CollationRelationId:
		case NamespaceRelationId:
		case ProcedureRelationId:
		case TypeRelationId:
			return tippy_is_registered(whole);
		default:
			return false;
	}
}

/* The whole that an object belongs to, if that is shared; or NULL.  The OID may be invalid. */
ObjectAddress *
tippy_shared_whole(Oid classid, Oid objid)
{
	ObjectAddress *whole = OidIsValid(objid) ? tippy_whole_of(classid, objid) : NULL;

	return whole != NULL && tippy_object_is_shared(whole) ? whole : NULL;
}
