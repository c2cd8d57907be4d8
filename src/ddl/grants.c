/*
 * grants.c
 *	  Classify the statements about privileges and ownership.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/syscache.h"

#include "ddl/internal.h"

/* Without any grant option, GRANT and REVOKE change nothing, so they need not leave this node. */
static bool
may_grant(const ObjectAddress *whole)
{
	int cache = get_object_catcache_oid(whole->classId);
	HeapTuple tuple = SearchSysCacheCopy1(cache, ObjectIdGetDatum(whole->objectId));
	Datum acl;
	bool isnull;

	if (!HeapTupleIsValid(tuple) || tippy_owns(whole))
		return true;
	acl = SysCacheGetAttr(cache, tuple, get_object_attnum_acl(whole->classId), &isnull);
	if (!isnull &&
		aclmask(DatumGetAclP(acl), GetUserId(), tippy_object_owner(whole), ACLITEM_ALL_GOPTION_BITS, ACLMASK_ANY) != 0)
		return true;
	return whole->classId == RelationRelationId &&
		   pg_attribute_aclcheck_all(whole->objectId, GetUserId(), ACL_GRANT_OPTION_FOR(ACL_ALL_RIGHTS_COLUMN),
									 ACLMASK_ANY) == ACLCHECK_OK;
}

static List *
objects_to_grant(GrantStmt *statement, Node *name)
{
	ObjectAddress *whole;

	if (statement->targtype == ACL_TARGET_ALL_IN_SCHEMA)
		return tippy_shared_in_schema(statement->objtype, strVal(name));
	whole = tippy_shared_object(statement->objtype, name);

	/* An identity column's sequence has privileges of its own. */
	if (whole != NULL && IsA(name, RangeVar))
		return list_make1(tippy_object(RelationRelationId, RangeVarGetRelid((RangeVar *) name, NoLock, false)));
	return whole != NULL ? list_make1(whole) : NIL;
}

void
tippy_classify_grant(TippyDdl *ddl, GrantStmt *statement)
{
	ListCell *cell;

	foreach (cell, statement->objects)
	{
		ListCell *object_cell;

		foreach (object_cell, objects_to_grant(statement, lfirst(cell)))
		{
			const ObjectAddress *object = lfirst(object_cell);

			if (!may_grant(object))
				continue;
			tippy_add_target(ddl, tippy_whole_of(object->classId, object->objectId), NoLock);
			ddl->positions = list_append_unique_int(ddl->positions, foreach_current_index(cell));
		}
	}
}

/* They apply wherever a table is created, so every node has them, and the schemas that they name. */
void
tippy_classify_default_privileges(TippyDdl *ddl, AlterDefaultPrivilegesStmt *statement)
{
	ListCell *option_cell;

	foreach (option_cell, statement->options)
	{
		DefElem *option = lfirst(option_cell);
		ListCell *cell;

		foreach (cell, castNode(List, option->arg))
		{
			ObjectAddress *schema;

			if (strcmp(option->defname, "roles") == 0)
			{
				if (!has_privs_of_role(GetUserId(), get_rolespec_oid(lfirst(cell), false)))
					ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
									errmsg("permission denied to change default privileges")));
				continue;
			}
			schema = tippy_object(NamespaceRelationId, get_namespace_oid(strVal(lfirst(cell)), false));
			if (tippy_can_share(schema))
				ddl->adopted = tippy_objects_add(ddl->adopted, schema);
		}
	}
	ddl->kind = TIPPY_DDL_CHANGE;
}

/* DROP OWNED and REASSIGN OWNED, which reach whatever mentions the roles. */
void
tippy_classify_owned(TippyDdl *ddl, List *roles, bool only_owned)
{
	ListCell *cell;

	foreach (cell, roles)
	{
		Oid role = get_rolespec_oid(lfirst(cell), false);
		ListCell *row;

		if (!has_privs_of_role(GetUserId(), role))
		{
			ddl->kind = TIPPY_DDL_LOCAL;
			return;
		}
		foreach (row, tippy_sql_rows("SELECT classid, objid, deptype FROM pg_shdepend "
									 "WHERE refclassid = 'pg_authid'::regclass AND refobjid = $1 AND "
									 "dbid = (SELECT oid FROM pg_database WHERE datname = current_database())",
									 role, NULL))
		{
			List *fields = lfirst(row);

			if (!only_owned || strcmp(lthird(fields), "o") == 0)
				tippy_add_target(ddl, tippy_shared_whole(atooid(linitial(fields)), atooid(lsecond(fields))),
								 AccessExclusiveLock);
		}
	}
}
