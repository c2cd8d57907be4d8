/*
 * classify.c
 *	  Decide from a statement's names whether it concerns all nodes.
 *
 * Nothing here takes a lock, and a name that means nothing is left for
 * PostgreSQL to complain of.  A role that may not change a shared object is
 * turned away here, before it can make others wait.  Whatever this file does
 * not recognize runs on one node, where guard.c keeps it off shared objects.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_func.h"
#include "parser/parse_type.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "ddl/internal.h"

/* The shared whole that a relation is, or is a part of; or NULL. */
ObjectAddress *
tippy_shared_relation(const RangeVar *name)
{
	return tippy_shared_whole(RelationRelationId, RangeVarGetRelid(name, NoLock, true));
}

/* The shared whole that a name stands for, or for a part of; or NULL. */
static ObjectAddress *
shared_object(ObjectType type, Node *name)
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
			return shared_object(OBJECT_DOMAIN, name);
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

static void
add_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode)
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
	add_target(ddl, whole, mode);
}

/* For those that take any one of some privileges on a table. */
static void
add_permitted_target(TippyDdl *ddl, const ObjectAddress *table, LOCKMODE mode, AclMode privileges)
{
	if (table == NULL || table->classId != RelationRelationId)
		return;
	if (pg_class_aclcheck(table->objectId, GetUserId(), privileges) != ACLCHECK_OK)
		deny(ACLCHECK_NO_PRIV, table);
	add_target(ddl, table, mode);
}

/* For those that name either a relation or some other object. */
static void
add_named_target(TippyDdl *ddl, ObjectType type, RangeVar *relation, Node *name)
{
	if (relation != NULL || name != NULL)
		tippy_add_own_target(ddl, shared_object(type, relation != NULL ? (Node *) relation : name),
							 AccessExclusiveLock);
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

/* The shared table on which a name stands for an invalid index; or NULL. */
static ObjectAddress *
table_of_leftover(ObjectType type, Node *name, Oid *index)
{
	if (type != OBJECT_INDEX)
		return NULL;
	*index = RangeVarGetRelid(makeRangeVarFromNameList(castNode(List, name)), NoLock, true);
	return tippy_is_leftover(*index) ? tippy_shared_whole(RelationRelationId, IndexGetRelation(*index, true)) : NULL;
}

static void
classify_drop(TippyDdl *ddl, DropStmt *statement)
{
	ListCell *cell;

	foreach (cell, statement->objects)
	{
		ObjectAddress *whole = shared_object(statement->removeType, lfirst(cell));
		Oid index;
		ObjectAddress *table = table_of_leftover(statement->removeType, lfirst(cell), &index);

		/* That is how a node gives up its cluster, and src/cluster decides whether it may. */
		if (statement->removeType == OBJECT_EXTENSION && strcmp(strVal(lfirst(cell)), "tippy") == 0)
			ddl->kind = TIPPY_DDL_MAINTENANCE;
		if (table != NULL)
		{
			tippy_check_owner(table);
			tippy_add_table_lock(ddl, table->objectId, AccessExclusiveLock);
			ddl->leftovers = lappend_oid(ddl->leftovers, index);
			if (ddl->kind == TIPPY_DDL_LOCAL)
				ddl->kind = TIPPY_DDL_LOCK;
		}
		if (whole == NULL)
			continue;

		/* The owner of a schema may drop what is in it. */
		if (whole->classId != NamespaceRelationId &&
			tippy_owns(tippy_object(NamespaceRelationId, get_object_namespace(whole))))
			add_target(ddl, whole, AccessExclusiveLock);
		else
			tippy_add_own_target(ddl, whole, AccessExclusiveLock);
		ddl->positions = lappend_int(ddl->positions, foreach_current_index(cell));
	}
	if (statement->concurrent && ddl->kind != TIPPY_DDL_LOCAL)
		ddl->kind = TIPPY_DDL_CONCURRENT;
}

static void
classify_table_list(TippyDdl *ddl, List *names, LOCKMODE mode, AclMode privileges)
{
	ListCell *cell;

	foreach (cell, names)
	{
		ObjectAddress *whole = tippy_shared_relation(lfirst(cell));

		if (whole == NULL)
			continue;
		add_permitted_target(ddl, whole, mode, privileges);
		ddl->positions = lappend_int(ddl->positions, foreach_current_index(cell));
	}
}

static void
classify_lock(TippyDdl *ddl, LockStmt *statement)
{
	ListCell *cell;

	if (statement->mode < ShareLock)
		return;
	classify_table_list(ddl, statement->relations, statement->mode, ACL_UPDATE | ACL_DELETE | ACL_TRUNCATE);
	foreach (cell, statement->relations)
	{
		Oid relid = RangeVarGetRelid(lfirst(cell), NoLock, true);

		if (get_rel_relkind(relid) == RELKIND_VIEW &&
			pg_class_aclcheck(relid, GetUserId(), ACL_UPDATE | ACL_DELETE | ACL_TRUNCATE) == ACLCHECK_OK)
			tippy_lock_under_view(ddl, relid, statement->mode);
	}
	if (ddl->targets == NIL && ddl->locks == NIL)
		return;

	/* Its users count on a snapshot that is taken after the lock, and calling a peer takes one. */
	if (IsolationUsesXactSnapshot())
		tippy_refuse("LOCK TABLE above the isolation level READ COMMITTED",
					 "Lock the table after BEGIN ISOLATION LEVEL READ COMMITTED.");
	ddl->kind = TIPPY_DDL_LOCK;
	ddl->nowait = statement->nowait;
}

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

static List *
objects_to_grant(GrantStmt *statement, Node *name)
{
	ObjectAddress *whole;

	if (statement->targtype == ACL_TARGET_ALL_IN_SCHEMA)
		return tippy_shared_in_schema(statement->objtype, strVal(name));
	whole = shared_object(statement->objtype, name);

	/* An identity column's sequence has privileges of its own. */
	if (whole != NULL && IsA(name, RangeVar))
		return list_make1(tippy_object(RelationRelationId, RangeVarGetRelid((RangeVar *) name, NoLock, false)));
	return whole != NULL ? list_make1(whole) : NIL;
}

static void
classify_grant(TippyDdl *ddl, GrantStmt *statement)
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
			add_target(ddl, tippy_whole_of(object->classId, object->objectId), NoLock);
			ddl->positions = list_append_unique_int(ddl->positions, foreach_current_index(cell));
		}
	}
}

/* They apply wherever a table is created, so every node has them, and the schemas that they name. */
static void
classify_default_privileges(TippyDdl *ddl, AlterDefaultPrivilegesStmt *statement)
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

static void
classify_view(TippyDdl *ddl, ViewStmt *statement)
{
	ddl->kind = TIPPY_DDL_OFFER;
	if (statement->replace && statement->view->relpersistence != RELPERSISTENCE_TEMP)
		tippy_add_own_target(
			ddl,
			tippy_shared_whole(RelationRelationId, get_relname_relid(statement->view->relname,
																	 RangeVarGetCreationNamespace(statement->view))),
			NoLock);
}

static void
classify_refresh(TippyDdl *ddl, RefreshMatViewStmt *statement)
{
	ObjectAddress *whole = tippy_shared_relation(statement->relation);

	if (whole == NULL || !tippy_is_heap_matview(whole))
		return;
	if (!tippy_may_maintain(whole->objectId))
		tippy_check_owner(whole);
	add_target(ddl, whole, NoLock);
	ddl->kind = TIPPY_DDL_REFRESH;
}

static void
classify_rule(TippyDdl *ddl, RuleStmt *statement)
{
	ObjectAddress *whole = tippy_shared_relation(statement->relation);

	tippy_add_own_target(ddl, whole, AccessExclusiveLock);
	if (whole != NULL && statement->event == CMD_SELECT && tippy_table_is_shared(whole->objectId))
		tippy_refuse("ON SELECT rules", "Drop the table, and create a view.");
}

/* "positions" gets the options that mean something on other nodes. */
static void
classify_alter_sequence(TippyDdl *ddl, AlterSeqStmt *statement)
{
	ListCell *cell;

	ddl->kind = TIPPY_DDL_OFFER;
	tippy_add_own_target(ddl, tippy_shared_relation(statement->sequence), ShareRowExclusiveLock);
	foreach (cell, statement->options)
	{
		DefElem *option = lfirst(cell);

		if (strcmp(option->defname, "owned_by") != 0 || shared_object(OBJECT_COLUMN, option->arg) != NULL)
			ddl->positions = lappend_int(ddl->positions, foreach_current_index(cell));
	}
}

static void
classify_function(TippyDdl *ddl, CreateFunctionStmt *statement)
{
	List *types = NIL;
	Oid *array;
	char *name;
	Oid schema;
	ListCell *cell;

	ddl->kind = TIPPY_DDL_OFFER;
	if (!statement->replace)
		return;
	foreach (cell, statement->parameters)
	{
		FunctionParameter *parameter = lfirst(cell);

		if (parameter->mode != FUNC_PARAM_OUT && parameter->mode != FUNC_PARAM_TABLE)
			types = lappend_oid(types, LookupTypeNameOid(NULL, parameter->argType, true));
	}
	array = palloc(sizeof(Oid) * (list_length(types) + 1));
	foreach (cell, types)
		array[foreach_current_index(cell)] = lfirst_oid(cell);

	schema = QualifiedNameGetCreationNamespace(statement->funcname, &name);
	tippy_add_own_target(ddl,
						 tippy_shared_whole(ProcedureRelationId,
											GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name),
															PointerGetDatum(buildoidvector(array, list_length(types))),
															ObjectIdGetDatum(schema))),
						 ShareRowExclusiveLock);
}

/* DROP OWNED and REASSIGN OWNED, which reach whatever mentions the roles. */
static void
classify_owned(TippyDdl *ddl, List *roles, bool only_owned)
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
				add_target(ddl, tippy_shared_whole(atooid(linitial(fields)), atooid(lsecond(fields))),
						   AccessExclusiveLock);
		}
	}
}

static bool
has_option(List *options, const char *name)
{
	ListCell *cell;

	foreach (cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0 && defGetBoolean(lfirst(cell)))
			return true;
	return false;
}

/* Whatever rebuilds an invalid index makes it valid, which one node must not do by itself. */
static void
classify_maintenance(TippyDdl *ddl, Node *node)
{
	ListCell *cell;

	ddl->kind = TIPPY_DDL_MAINTENANCE;
	if (IsA(node, ClusterStmt))
		tippy_refuse_rebuild(((ClusterStmt *) node)->relation);
	else if (IsA(node, ReindexStmt))
	{
		ReindexStmt *statement = (ReindexStmt *) node;

		if (statement->kind == REINDEX_OBJECT_INDEX ||
			(statement->kind != REINDEX_OBJECT_SYSTEM && !has_option(statement->params, "concurrently")))
			tippy_refuse_rebuild(statement->relation);
	}
	else if (has_option(((VacuumStmt *) node)->options, "full"))
	{
		if (((VacuumStmt *) node)->rels == NIL)
			tippy_refuse_rebuild(NULL);
		foreach (cell, ((VacuumStmt *) node)->rels)
			tippy_refuse_rebuild(lfirst_node(VacuumRelation, cell)->relation);
	}
}

/* These change what a recipe cannot say, and pass by the object access hook. */
static void
refuse_if_shared(ObjectType type, Node *name, const char *feature)
{
	if (shared_object(type, name) != NULL)
		tippy_refuse(feature, "Leave out the statement, or use an object that no tippy table needs.");
}

static void
classify(Node *node, TippyDdl *ddl)
{
	switch (nodeTag(node))
	{
		case T_CreateStmt:
			tippy_classify_create_table(ddl, (CreateStmt *) node);
			break;
		case T_CreateTableAsStmt:
		{
			CreateTableAsStmt *statement = (CreateTableAsStmt *) node;

			if (statement->objtype == OBJECT_MATVIEW)
				ddl->kind = TIPPY_DDL_OFFER;
			else if (tippy_names_tippy(statement->into->accessMethod) &&
					 tippy_may_create(statement->into->rel, statement->if_not_exists))
				ddl->kind = TIPPY_DDL_CREATE;
			break;
		}
		case T_CreateSchemaStmt:
		case T_CreateSeqStmt:
		case T_CreateEnumStmt:
		case T_CompositeTypeStmt:
		case T_CreateDomainStmt:
		case T_CreateRangeStmt:
		case T_DefineStmt:
			ddl->kind = TIPPY_DDL_OFFER;
			break;
		case T_CreateExtensionStmt:
		case T_AlterExtensionStmt:
			ddl->kind = TIPPY_DDL_EXTENSION;
			break;
		case T_AlterCollationStmt:
			/* Each node has a library of its own, and so a version. */
			ddl->kind = TIPPY_DDL_MAINTENANCE;
			break;
		case T_AlterDefaultPrivilegesStmt:
			classify_default_privileges(ddl, (AlterDefaultPrivilegesStmt *) node);
			break;
		case T_RefreshMatViewStmt:
			classify_refresh(ddl, (RefreshMatViewStmt *) node);
			break;
		case T_ViewStmt:
			classify_view(ddl, (ViewStmt *) node);
			break;
		case T_AlterSeqStmt:
			classify_alter_sequence(ddl, (AlterSeqStmt *) node);
			break;
		case T_IndexStmt:
			tippy_add_own_target(ddl, tippy_shared_relation(((IndexStmt *) node)->relation), ShareLock);
			if (ddl->targets != NIL && ((IndexStmt *) node)->concurrent)
				ddl->kind = TIPPY_DDL_CONCURRENT;
			break;
		case T_AlterTableStmt:
			tippy_classify_alter_table(ddl, (AlterTableStmt *) node);
			break;
		case T_RenameStmt:
		{
			RenameStmt *statement = (RenameStmt *) node;

			add_named_target(ddl, statement->renameType, statement->relation,
							 statement->renameType == OBJECT_SCHEMA ? (Node *) makeString(statement->subname) :
																	  statement->object);
			break;
		}
		case T_AlterObjectSchemaStmt:
		{
			AlterObjectSchemaStmt *statement = (AlterObjectSchemaStmt *) node;

			add_named_target(ddl, statement->objectType, statement->relation, statement->object);
			break;
		}
		case T_AlterOwnerStmt:
			tippy_add_own_target(
				ddl, shared_object(((AlterOwnerStmt *) node)->objectType, ((AlterOwnerStmt *) node)->object), NoLock);
			break;
		case T_CommentStmt:
			tippy_add_own_target(ddl, shared_object(((CommentStmt *) node)->objtype, ((CommentStmt *) node)->object),
								 NoLock);
			break;
		case T_CreateTrigStmt:
			add_permitted_target(ddl, tippy_shared_relation(((CreateTrigStmt *) node)->relation), ShareRowExclusiveLock,
								 ACL_TRIGGER);
			break;
		case T_CreatePolicyStmt:
			tippy_add_own_target(ddl, tippy_shared_relation(((CreatePolicyStmt *) node)->table), AccessExclusiveLock);
			break;
		case T_AlterPolicyStmt:
			tippy_add_own_target(ddl, tippy_shared_relation(((AlterPolicyStmt *) node)->table), AccessExclusiveLock);
			break;
		case T_RuleStmt:
			classify_rule(ddl, (RuleStmt *) node);
			break;
		case T_AlterEnumStmt:
			/* A new label troubles no row that is on its way; a renamed one does. */
			tippy_add_own_target(ddl, shared_object(OBJECT_TYPE, (Node *) ((AlterEnumStmt *) node)->typeName),
								 ((AlterEnumStmt *) node)->oldVal != NULL ? AccessExclusiveLock : NoLock);
			break;
		case T_AlterDomainStmt:
			tippy_add_own_target(ddl, shared_object(OBJECT_DOMAIN, (Node *) ((AlterDomainStmt *) node)->typeName),
								 ShareRowExclusiveLock);
			break;
		case T_CreateFunctionStmt:
			classify_function(ddl, (CreateFunctionStmt *) node);
			break;
		case T_AlterFunctionStmt:
			tippy_add_own_target(ddl, shared_object(OBJECT_ROUTINE, (Node *) ((AlterFunctionStmt *) node)->func),
								 ShareRowExclusiveLock);
			break;
		case T_DropStmt:
			classify_drop(ddl, (DropStmt *) node);
			break;
		case T_TruncateStmt:
			classify_table_list(ddl, ((TruncateStmt *) node)->relations, AccessExclusiveLock, ACL_TRUNCATE);
			break;
		case T_LockStmt:
			classify_lock(ddl, (LockStmt *) node);
			break;
		case T_GrantStmt:
			classify_grant(ddl, (GrantStmt *) node);
			break;
		case T_DropOwnedStmt:
			classify_owned(ddl, ((DropOwnedStmt *) node)->roles, false);
			break;
		case T_ReassignOwnedStmt:
			classify_owned(ddl, ((ReassignOwnedStmt *) node)->roles, true);
			break;
		case T_VacuumStmt:
		case T_ClusterStmt:
		case T_ReindexStmt:
			classify_maintenance(ddl, node);
			break;
		case T_SecLabelStmt:
			refuse_if_shared(((SecLabelStmt *) node)->objtype, ((SecLabelStmt *) node)->object, "security labels");
			break;
		case T_AlterExtensionContentsStmt:
		{
			AlterExtensionContentsStmt *statement = (AlterExtensionContentsStmt *) node;

			refuse_if_shared(statement->objtype, statement->object, "ALTER EXTENSION on shared objects");
			break;
		}
		case T_AlterObjectDependsStmt:
		{
			AlterObjectDependsStmt *statement = (AlterObjectDependsStmt *) node;

			refuse_if_shared(statement->objectType,
							 statement->relation != NULL ? (Node *) statement->relation : statement->object,
							 "DEPENDS ON EXTENSION");
			break;
		}
		default:
			break;
	}
}

void
tippy_ddl_classify(Node *statement, TippyDdl *ddl)
{
	*ddl = (TippyDdl){.kind = TIPPY_DDL_LOCAL};
	classify(statement, ddl);
	if (ddl->kind == TIPPY_DDL_CHANGE || ddl->kind == TIPPY_DDL_LOCK)
		tippy_plan_locks(ddl, statement);
}
