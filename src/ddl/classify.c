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
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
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

static ObjectAddress *
if_shared(Oid classid, Oid objid)
{
	ObjectAddress *whole = OidIsValid(objid) ? tippy_whole_of(classid, objid) : NULL;

	return whole != NULL && tippy_object_is_shared(whole) ? whole : NULL;
}

static ObjectAddress *
shared_relation(const RangeVar *name)
{
	return if_shared(RelationRelationId, RangeVarGetRelid(name, NoLock, true));
}

/* The shared whole that a name stands for, or for a part of; or NULL. */
static ObjectAddress *
shared_object(ObjectType type, Node *name)
{
	if (IsA(name, RangeVar))
		return shared_relation((RangeVar *) name);

	switch (type)
	{
		case OBJECT_TABLE:
		case OBJECT_INDEX:
			return shared_relation(makeRangeVarFromNameList(castNode(List, name)));
		case OBJECT_COLUMN:
		case OBJECT_TABCONSTRAINT:
		case OBJECT_POLICY:
		case OBJECT_TRIGGER:
		{
			List *table = list_delete_last(list_copy(castNode(List, name)));

			return table != NIL ? shared_relation(makeRangeVarFromNameList(table)) : NULL;
		}
		case OBJECT_DOMCONSTRAINT:
			if (IsA(linitial(castNode(List, name)), TypeName))
				name = linitial((List *) name);
			return shared_object(OBJECT_DOMAIN, name);
		case OBJECT_TYPE:
		case OBJECT_DOMAIN:
			if (IsA(name, List))
				name = (Node *) makeTypeNameFromNameList((List *) name);
			return if_shared(TypeRelationId, LookupTypeNameOid(NULL, castNode(TypeName, name), true));
		case OBJECT_FUNCTION:
		case OBJECT_PROCEDURE:
		case OBJECT_ROUTINE:
			return if_shared(ProcedureRelationId, LookupFuncWithArgs(type, castNode(ObjectWithArgs, name), true));
		case OBJECT_SCHEMA:
			return if_shared(NamespaceRelationId, get_namespace_oid(strVal(name), true));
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

static bool
owns(const ObjectAddress *object)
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

/* For the statements that only an owner may run. */
static void
add_own_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode)
{
	if (whole != NULL && !owns(whole))
		deny(ACLCHECK_NOT_OWNER, whole);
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
		add_own_target(ddl, shared_object(type, relation != NULL ? (Node *) relation : name), AccessExclusiveLock);
}

static void
refuse_concurrently(void)
{
	tippy_refuse("CONCURRENTLY", "Run the statement without it. Writers of the table then wait until it ends.");
}

static bool
is_tippy(const char *method)
{
	return strcmp(method != NULL ? method : default_table_access_method, "tippy") == 0;
}

static void
classify_create(TippyDdl *ddl, RangeVar *name, const char *method, bool if_not_exists)
{
	Oid schema;

	if (!is_tippy(method) || name->relpersistence == RELPERSISTENCE_TEMP)
		return;

	schema = RangeVarGetCreationNamespace(name);
	if (isAnyTempNamespace(schema) || !tippy_schema_permits(schema, GetUserId(), ACL_CREATE))
		return;
	if (if_not_exists && OidIsValid(get_relname_relid(name->relname, schema)))
		return;
	ddl->kind = TIPPY_DDL_CREATE;
}

/* A table of this node's becomes shared just as a new one does. */
static void
classify_conversion(TippyDdl *ddl, Oid relid)
{
	if (OidIsValid(relid) && get_rel_persistence(relid) != RELPERSISTENCE_TEMP &&
		owns(tippy_object(RelationRelationId, relid)))
		ddl->kind = TIPPY_DDL_CREATE;
}

static void
classify_alter_table(TippyDdl *ddl, AlterTableStmt *statement)
{
	Oid relid = RangeVarGetRelid(statement->relation, NoLock, true);
	ObjectAddress *whole = if_shared(RelationRelationId, relid);
	ListCell *cell;

	add_own_target(ddl, whole, AlterTableGetLockLevel(statement->cmds));

	foreach (cell, statement->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_SetUnLogged && whole != NULL)
			tippy_refuse("unlogged tables", "Copy the rows into an unlogged table USING heap.");
		if (command->subtype != AT_SetAccessMethod)
			continue;
		if (whole == NULL && is_tippy(command->name))
			classify_conversion(ddl, relid);
		if (whole != NULL && !is_tippy(command->name))
			tippy_refuse("a change to another access method",
						 "Gather the rows on one node with CREATE TABLE ... USING heap AS TABLE.");
	}
}

static void
classify_drop(TippyDdl *ddl, DropStmt *statement)
{
	ListCell *cell;

	foreach (cell, statement->objects)
	{
		ObjectAddress *whole = shared_object(statement->removeType, lfirst(cell));

		/* That is how a node gives up its cluster, and src/cluster decides whether it may. */
		if (statement->removeType == OBJECT_EXTENSION && strcmp(strVal(lfirst(cell)), "tippy") == 0)
			ddl->kind = TIPPY_DDL_MAINTENANCE;
		if (whole == NULL)
			continue;
		if (statement->concurrent)
			refuse_concurrently();

		/* The owner of a schema may drop what is in it. */
		if (whole->classId != NamespaceRelationId &&
			owns(tippy_object(NamespaceRelationId, get_object_namespace(whole))))
			add_target(ddl, whole, AccessExclusiveLock);
		else
			add_own_target(ddl, whole, AccessExclusiveLock);
		ddl->positions = lappend_int(ddl->positions, foreach_current_index(cell));
	}
}

static void
classify_table_list(TippyDdl *ddl, List *names, LOCKMODE mode, AclMode privileges)
{
	ListCell *cell;

	foreach (cell, names)
	{
		ObjectAddress *whole = shared_relation(lfirst(cell));

		if (whole == NULL)
			continue;
		add_permitted_target(ddl, whole, mode, privileges);
		ddl->positions = lappend_int(ddl->positions, foreach_current_index(cell));
	}
}

static void
classify_lock(TippyDdl *ddl, LockStmt *statement)
{
	if (statement->mode < ShareLock)
		return;
	classify_table_list(ddl, statement->relations, statement->mode, ACL_UPDATE | ACL_DELETE | ACL_TRUNCATE);
	if (ddl->targets == NIL)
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

	if (!HeapTupleIsValid(tuple) || owns(whole))
		return true;
	acl = SysCacheGetAttr(cache, tuple, get_object_attnum_acl(whole->classId), &isnull);
	if (!isnull &&
		aclmask(DatumGetAclP(acl), GetUserId(), tippy_object_owner(whole), ACLITEM_ALL_GOPTION_BITS, ACLMASK_ANY) != 0)
		return true;
	return whole->classId == RelationRelationId &&
		   pg_attribute_aclcheck_all(whole->objectId, GetUserId(), ACL_GRANT_OPTION_FOR(ACL_ALL_RIGHTS_COLUMN),
									 ACLMASK_ANY) == ACLCHECK_OK;
}

/* The shared objects that "ALL TABLES IN SCHEMA" or one of its kin stands for. */
static List *
shared_in_schema(ObjectType type, const char *name)
{
	Oid schema = get_namespace_oid(name, true);
	List *found = NIL;
	ListCell *cell;

	if (type == OBJECT_SEQUENCE)
		return NIL;
	foreach (cell, type == OBJECT_TABLE ? tippy_table_objects() : tippy_registered_objects(false))
	{
		ObjectAddress *object = lfirst(cell);
		bool matches = type == OBJECT_TABLE;

		if (object->classId == ProcedureRelationId)
			matches = type == OBJECT_ROUTINE ||
					  (type == OBJECT_PROCEDURE) == (get_func_prokind(object->objectId) == PROKIND_PROCEDURE);
		if (matches && get_object_namespace(object) == schema)
			found = lappend(found, object);
	}
	return found;
}

static void
classify_grant(TippyDdl *ddl, GrantStmt *statement)
{
	ListCell *cell;

	foreach (cell, statement->objects)
	{
		List *wholes = statement->targtype == ACL_TARGET_ALL_IN_SCHEMA ?
						   shared_in_schema(statement->objtype, strVal(lfirst(cell))) :
						   list_make1(shared_object(statement->objtype, lfirst(cell)));
		ListCell *whole;

		foreach (whole, wholes)
		{
			if (lfirst(whole) == NULL || !may_grant(lfirst(whole)))
				continue;
			add_target(ddl, lfirst(whole), NoLock);
			ddl->positions = list_append_unique_int(ddl->positions, foreach_current_index(cell));
		}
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
	add_own_target(
		ddl,
		if_shared(ProcedureRelationId, GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name),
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
				add_target(ddl, if_shared(atooid(linitial(fields)), atooid(lsecond(fields))), AccessExclusiveLock);
		}
	}
}

static void
classify_reindex(TippyDdl *ddl, ReindexStmt *statement)
{
	ListCell *cell;

	ddl->kind = TIPPY_DDL_MAINTENANCE;
	foreach (cell, statement->params)
	{
		DefElem *option = lfirst(cell);

		if (strcmp(option->defname, "concurrently") != 0 || !defGetBoolean(option))
			continue;
		if (statement->relation != NULL && shared_relation(statement->relation) != NULL)
			refuse_concurrently();
		ddl->kind = TIPPY_DDL_LOCAL;
	}
}

/* These change what a recipe cannot say, and pass by the object access hook. */
static void
refuse_if_shared(ObjectType type, Node *name, const char *feature)
{
	if (shared_object(type, name) != NULL)
		tippy_refuse(feature, "Leave out the statement, or use an object that no tippy table needs.");
}

void
tippy_ddl_classify(Node *node, TippyDdl *ddl)
{
	*ddl = (TippyDdl){.kind = TIPPY_DDL_LOCAL};

	switch (nodeTag(node))
	{
		case T_CreateStmt:
		{
			CreateStmt *statement = (CreateStmt *) node;

			if (statement->partspec == NULL || statement->accessMethod != NULL)
				classify_create(ddl, statement->relation, statement->accessMethod, statement->if_not_exists);
			if (ddl->kind == TIPPY_DDL_CREATE && statement->partspec != NULL)
				tippy_refuse_inheritance();
			break;
		}
		case T_CreateTableAsStmt:
		{
			CreateTableAsStmt *statement = (CreateTableAsStmt *) node;

			classify_create(ddl, statement->into->rel, statement->into->accessMethod, statement->if_not_exists);
			break;
		}
		case T_IndexStmt:
			add_own_target(ddl, shared_relation(((IndexStmt *) node)->relation), ShareLock);
			if (ddl->targets != NIL && ((IndexStmt *) node)->concurrent)
				refuse_concurrently();
			break;
		case T_AlterTableStmt:
			classify_alter_table(ddl, (AlterTableStmt *) node);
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
			add_own_target(ddl, shared_object(((AlterOwnerStmt *) node)->objectType, ((AlterOwnerStmt *) node)->object),
						   NoLock);
			break;
		case T_CommentStmt:
			add_own_target(ddl, shared_object(((CommentStmt *) node)->objtype, ((CommentStmt *) node)->object), NoLock);
			break;
		case T_CreateTrigStmt:
			add_permitted_target(ddl, shared_relation(((CreateTrigStmt *) node)->relation), ShareRowExclusiveLock,
								 ACL_TRIGGER);
			break;
		case T_CreatePolicyStmt:
			add_own_target(ddl, shared_relation(((CreatePolicyStmt *) node)->table), AccessExclusiveLock);
			break;
		case T_AlterPolicyStmt:
			add_own_target(ddl, shared_relation(((AlterPolicyStmt *) node)->table), AccessExclusiveLock);
			break;
		case T_RuleStmt:
			if (shared_relation(((RuleStmt *) node)->relation) != NULL)
				tippy_refuse("rules", "Use a row-level trigger.");
			break;
		case T_AlterEnumStmt:
			/* A new label troubles no row that is on its way; a renamed one does. */
			add_own_target(ddl, shared_object(OBJECT_TYPE, (Node *) ((AlterEnumStmt *) node)->typeName),
						   ((AlterEnumStmt *) node)->oldVal != NULL ? AccessExclusiveLock : NoLock);
			break;
		case T_AlterDomainStmt:
			add_own_target(ddl, shared_object(OBJECT_DOMAIN, (Node *) ((AlterDomainStmt *) node)->typeName),
						   ShareRowExclusiveLock);
			break;
		case T_CreateFunctionStmt:
			classify_function(ddl, (CreateFunctionStmt *) node);
			break;
		case T_AlterFunctionStmt:
			add_own_target(ddl, shared_object(OBJECT_ROUTINE, (Node *) ((AlterFunctionStmt *) node)->func),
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
			ddl->kind = TIPPY_DDL_MAINTENANCE;
			break;
		case T_ReindexStmt:
			classify_reindex(ddl, (ReindexStmt *) node);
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

static List *
keep_positions(List *names, List *positions)
{
	List *kept = NIL;
	ListCell *cell;

	foreach (cell, names)
		if (list_member_int(positions, foreach_current_index(cell)))
			kept = lappend(kept, lfirst(cell));
	return kept;
}

/* A table or function as the grammar of GRANT would name it. */
static Node *
name_for_grant(const ObjectAddress *object)
{
	char *schema = get_namespace_name(get_object_namespace(object));
	ObjectWithArgs *function;
	Oid *types;
	int count;

	if (object->classId == RelationRelationId)
		return (Node *) makeRangeVar(schema, get_rel_name(object->objectId), -1);

	function = makeNode(ObjectWithArgs);
	function->objname = list_make2(makeString(schema), makeString(get_func_name(object->objectId)));
	get_func_signature(object->objectId, &types, &count);
	for (int i = 0; i < count; i++)
		function->objargs = lappend(function->objargs, makeTypeNameFromOid(types[i], -1));
	return (Node *) function;
}

static void
narrow_grant(GrantStmt *statement, List *positions)
{
	List *names = NIL;
	ListCell *cell;

	statement->objects = keep_positions(statement->objects, positions);
	if (statement->targtype != ACL_TARGET_ALL_IN_SCHEMA)
		return;

	foreach (cell, statement->objects)
	{
		ListCell *object;

		foreach (object, shared_in_schema(statement->objtype, strVal(lfirst(cell))))
			names = lappend(names, name_for_grant(lfirst(object)));
	}
	statement->targtype = ACL_TARGET_OBJECT;
	statement->objects = names;
}

/* Rid another node's statement of the names that belong to that node alone. */
void
tippy_ddl_narrow(Node *node, List *positions)
{
	if (IsA(node, DropStmt))
		((DropStmt *) node)->objects = keep_positions(((DropStmt *) node)->objects, positions);
	else if (IsA(node, TruncateStmt))
		((TruncateStmt *) node)->relations = keep_positions(((TruncateStmt *) node)->relations, positions);
	else if (IsA(node, GrantStmt))
		narrow_grant((GrantStmt *) node, positions);
}
