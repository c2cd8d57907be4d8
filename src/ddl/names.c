/*
 * names.c
 *	  What the names in a statement stand for.  Nothing here takes a lock.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_func.h"
#include "parser/parse_type.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"

#include "common/compat.h"
#include "ddl/internal.h"

/* The shared whole that a relation is, or is a part of; or NULL. */
ObjectAddress *
tippy_shared_relation(const RangeVar *name)
{
	return tippy_shared_whole(RelationRelationId, RangeVarGetRelid(name, NoLock, true));
}

/* The shared whole that a name stands for, or for a part of; or NULL. */
ObjectAddress *
tippy_shared_object(ObjectType type, Node *name)
{
	if (IsA(name, RangeVar))
		return tippy_shared_relation((RangeVar *) name);

	switch (type)
	{
		case OBJECT_TABLE:
		case OBJECT_INDEX:
		case OBJECT_MATVIEW:
		case OBJECT_SEQUENCE:
		case OBJECT_VIEW:
			return tippy_shared_relation(makeRangeVarFromNameList(castNode(List, name)));
		case OBJECT_COLUMN:
		case OBJECT_TABCONSTRAINT:
		case OBJECT_POLICY:
		case OBJECT_RULE:
		case OBJECT_TRIGGER:
		{
			List *table = list_delete_last(list_copy(castNode(List, name)));

			return table != NIL ? tippy_shared_relation(makeRangeVarFromNameList(table)) : NULL;
		}
		case OBJECT_DOMCONSTRAINT:
			if (IsA(linitial(castNode(List, name)), TypeName))
				name = linitial((List *) name);
			return tippy_shared_object(OBJECT_DOMAIN, name);
		case OBJECT_TYPE:
		case OBJECT_DOMAIN:
			if (IsA(name, List))
				name = (Node *) makeTypeNameFromNameList((List *) name);
			return tippy_shared_whole(TypeRelationId, LookupTypeNameOid(NULL, castNode(TypeName, name), true));
		case OBJECT_COLLATION:
			return tippy_shared_whole(CollationRelationId, get_collation_oid(castNode(List, name), true));
		case OBJECT_AGGREGATE:
		case OBJECT_FUNCTION:
		case OBJECT_PROCEDURE:
		case OBJECT_ROUTINE:
			return tippy_shared_whole(ProcedureRelationId,
									  LookupFuncWithArgs(type, castNode(ObjectWithArgs, name), true));
		case OBJECT_SCHEMA:
			return tippy_shared_whole(NamespaceRelationId, get_namespace_oid(strVal(name), true));
		default:
			return NULL;
	}
}

/* The objects that "ALL TABLES IN SCHEMA" or one of its kin stands for, as far as they are shared. */
List *
tippy_shared_in_schema(ObjectType type, const char *name)
{
	static const char *const relations =
		"SELECT oid FROM pg_class WHERE relnamespace = $1 AND strpos($2, relkind::text) > 0";
	static const char *const routines =
		"SELECT oid FROM pg_proc WHERE pronamespace = $1 AND strpos($2, prokind::text) > 0";
	Oid classid = type == OBJECT_TABLE || type == OBJECT_SEQUENCE ? RelationRelationId : ProcedureRelationId;
	const char *kinds = type == OBJECT_TABLE	 ? "mprv" :
						type == OBJECT_SEQUENCE	 ? "S" :
						type == OBJECT_FUNCTION	 ? "afw" :
						type == OBJECT_PROCEDURE ? "p" :
												   "afwp";
	List *found = NIL;
	ListCell *cell;

	foreach (cell,
			 tippy_sql_oids(classid == RelationRelationId ? relations : routines, get_namespace_oid(name, true), kinds))
		if (tippy_shared_whole(classid, lfirst_oid(cell)) != NULL)
			found = lappend(found, tippy_object(classid, lfirst_oid(cell)));
	return found;
}

/* NULL stands for the default access method. */
bool
tippy_names_tippy(const char *method)
{
	return strcmp(method != NULL ? method : default_table_access_method, "tippy") == 0;
}

/* Would a permanent relation come of this name? */
bool
tippy_may_create(RangeVar *name, bool if_not_exists)
{
	Oid schema;

	if (name->relpersistence == RELPERSISTENCE_TEMP)
		return false;
	schema = RangeVarGetCreationNamespace(name);
	return !isAnyTempNamespace(schema) && tippy_schema_permits(schema, GetUserId(), ACL_CREATE) &&
		   !(if_not_exists && OidIsValid(get_relname_relid(name->relname, schema)));
}
