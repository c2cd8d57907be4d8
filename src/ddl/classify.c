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

#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_type.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "ddl/internal.h"

/* For the statements that name either a relation or some other object. */
static void
add_named_target(TippyDdl *ddl, ObjectType type, RangeVar *relation, Node *name)
{
	if (relation != NULL || name != NULL)
		tippy_add_own_target(ddl, tippy_shared_object(type, relation != NULL ? (Node *) relation : name),
							 AccessExclusiveLock);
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
		ObjectAddress *whole = tippy_shared_object(statement->removeType, lfirst(cell));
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
			tippy_add_target(ddl, whole, AccessExclusiveLock);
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
		tippy_add_permitted_target(ddl, whole, mode, privileges);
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
	tippy_add_target(ddl, whole, NoLock);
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

		if (strcmp(option->defname, "owned_by") != 0 || tippy_shared_object(OBJECT_COLUMN, option->arg) != NULL)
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
	if (tippy_shared_object(type, name) != NULL)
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
			tippy_classify_default_privileges(ddl, (AlterDefaultPrivilegesStmt *) node);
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
				ddl, tippy_shared_object(((AlterOwnerStmt *) node)->objectType, ((AlterOwnerStmt *) node)->object),
				NoLock);
			break;
		case T_CommentStmt:
			tippy_add_own_target(
				ddl, tippy_shared_object(((CommentStmt *) node)->objtype, ((CommentStmt *) node)->object), NoLock);
			break;
		case T_CreateTrigStmt:
			tippy_add_permitted_target(ddl, tippy_shared_relation(((CreateTrigStmt *) node)->relation),
									   ShareRowExclusiveLock, ACL_TRIGGER);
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
			tippy_add_own_target(ddl, tippy_shared_object(OBJECT_TYPE, (Node *) ((AlterEnumStmt *) node)->typeName),
								 ((AlterEnumStmt *) node)->oldVal != NULL ? AccessExclusiveLock : NoLock);
			break;
		case T_AlterDomainStmt:
			tippy_add_own_target(ddl, tippy_shared_object(OBJECT_DOMAIN, (Node *) ((AlterDomainStmt *) node)->typeName),
								 ShareRowExclusiveLock);
			break;
		case T_CreateFunctionStmt:
			classify_function(ddl, (CreateFunctionStmt *) node);
			break;
		case T_AlterFunctionStmt:
			tippy_add_own_target(ddl, tippy_shared_object(OBJECT_ROUTINE, (Node *) ((AlterFunctionStmt *) node)->func),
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
			tippy_classify_grant(ddl, (GrantStmt *) node);
			break;
		case T_DropOwnedStmt:
			tippy_classify_owned(ddl, ((DropOwnedStmt *) node)->roles, false);
			break;
		case T_ReassignOwnedStmt:
			tippy_classify_owned(ddl, ((ReassignOwnedStmt *) node)->roles, true);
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
