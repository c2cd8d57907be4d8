/*
 * targets.c
 *	  Note the shared objects that a statement changes, if its role may.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/syscache.h"

#include "ddl/internal.h"

void
tippy_add_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode)
{
	if (whole == NULL)
		return;
	ddl->kind = TIPPY_DDL_CHANGE;
	ddl->targets = tippy_objects_add(ddl->targets, whole);
	ddl->lockmode = mode;
}

bool
tippy_owns(const ObjectAddress *object)
{
	return has_privs_of_role(GetUserId(), tippy_object_owner(object));
}

static void
deny(AclResult result, const ObjectAddress *whole)
{
	Datum name;
	bool isnull;
	int cache = get_object_catcache_oid(whole->classId);
	HeapTuple tuple = SearchSysCacheCopy1(cache, ObjectIdGetDatum(whole->objectId));

	/* If it has just been dropped, the next look at the statement will tell. */
	if (!HeapTupleIsValid(tuple))
		return;
	name = SysCacheGetAttr(cache, tuple, get_object_attnum_name(whole->classId), &isnull);
	aclcheck_error(result, get_object_type(whole->classId, whole->objectId), NameStr(*DatumGetName(name)));
}

void
tippy_check_owner(const ObjectAddress *whole)
{
	if (!tippy_owns(whole))
		deny(ACLCHECK_NOT_OWNER, whole);
}

/* For the statements that only an owner may run.  "whole" may be NULL. */
void
tippy_add_own_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode)
{
	if (whole != NULL)
		tippy_check_owner(whole);
	tippy_add_target(ddl, whole, mode);
}

/* For the statements that take any one of some privileges on a table. */
void
tippy_add_permitted_target(TippyDdl *ddl, const ObjectAddress *table, LOCKMODE mode, AclMode privileges)
{
	if (table == NULL || table->classId != RelationRelationId)
		return;
	if (pg_class_aclcheck(table->objectId, GetUserId(), privileges) != ACLCHECK_OK)
		deny(ACLCHECK_NO_PRIV, table);
	tippy_add_target(ddl, table, mode);
}
