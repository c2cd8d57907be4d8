/*
 * tables.c
 *	  Classify CREATE and ALTER TABLE, and list the tables that a statement locks.
 *
 * PostgreSQL also locks tables that a statement does not change: the other end
 * of a foreign key, a partition's parent and its default sibling.  They must be
 * fenced like the rest, or the lock would stop apply before the logs are drained.
 */
#include "postgres.h"

#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"

#include "ddl/internal.h"

/* Does nothing for a table that is not shared. */
void
tippy_add_table_lock(TippyDdl *ddl, Oid relid, LOCKMODE mode)
{
	TippyTableLock *lock;
	ListCell *cell;

	if (!tippy_table_is_shared(relid))
		return;
	mode = Max(mode, ShareRowExclusiveLock);
	foreach (cell, ddl->locks)
	{
		lock = lfirst(cell);
		if (lock->relid == relid)
		{
			lock->mode = Max(lock->mode, mode);
			return;
		}
	}
	lock = palloc(sizeof(TippyTableLock));
	*lock = (TippyTableLock){relid, mode};
	ddl->locks = lappend(ddl->locks, lock);
}

/* Lock a table with its descendants. */
static void
lock_tree(TippyDdl *ddl, Oid relid, LOCKMODE mode)
{
	ListCell *cell;

	if (tippy_table_is_shared(relid))
		foreach (cell, find_all_inheritors(relid, NoLock, NULL))
			tippy_add_table_lock(ddl, lfirst_oid(cell), mode);
}

/* LOCK TABLE reaches through views to those of their tables that each view's owner may lock. */
void
tippy_lock_under_view(TippyDdl *ddl, Oid view, LOCKMODE mode)
{
	Oid owner = tippy_object_owner(tippy_object(RelationRelationId, view));
	ListCell *cell;

	check_stack_depth();
	foreach (cell, tippy_sql_oids("SELECT DISTINCT refobjid FROM pg_rewrite r JOIN pg_depend ON (classid, objid) = "
								  "(r.tableoid, r.oid) WHERE ev_class = $1 AND rulename = '_RETURN' AND "
								  "refclassid = 'pg_class'::regclass AND refobjid <> $1",
								  view, NULL))
	{
		Oid relid = lfirst_oid(cell);

		if (pg_class_aclcheck(relid, owner, ACL_UPDATE | ACL_DELETE | ACL_TRUNCATE) != ACLCHECK_OK)
			continue;
		if (get_rel_relkind(relid) == RELKIND_VIEW)
			tippy_lock_under_view(ddl, relid, mode);
		else
			lock_tree(ddl, relid, mode);
	}
}

/* Lock both ends of a table's foreign keys.  A name limits them to those that involve such a constraint or column. */
static void
lock_key_partners(TippyDdl *ddl, Oid relid, const char *name, LOCKMODE mode)
{
	ListCell *cell;

	foreach (cell, tippy_sql_oids("SELECT tippy.key_partners($1, $2)", relid, name))
		lock_tree(ddl, lfirst_oid(cell), mode);
}

/* What it takes to give a table a partition, or to take one away. */
static void
lock_for_partition(TippyDdl *ddl, Oid parent, LOCKMODE key_mode)
{
	if (get_rel_relkind(parent) != RELKIND_PARTITIONED_TABLE)
		return;
	tippy_add_table_lock(ddl, parent, AccessExclusiveLock);
	lock_tree(ddl, get_default_partition_oid(parent), AccessExclusiveLock);
	lock_key_partners(ddl, parent, NULL, key_mode);
}

/* Lock the shared tables that a column or constraint refers to.  Returns true if there are any. */
static bool
lock_referenced(TippyDdl *ddl, Node *element)
{
	bool found = false;
	ListCell *cell;

	if (IsA(element, ColumnDef))
	{
		foreach (cell, ((ColumnDef *) element)->constraints)
			found |= lock_referenced(ddl, lfirst(cell));
	}
	else if (IsA(element, Constraint) && ((Constraint *) element)->contype == CONSTR_FOREIGN)
	{
		Oid relid = RangeVarGetRelid(((Constraint *) element)->pktable, NoLock, true);

		found = tippy_table_is_shared(relid) &&
				(pg_class_aclcheck(relid, GetUserId(), ACL_REFERENCES) == ACLCHECK_OK ||
				 pg_attribute_aclcheck_all(relid, GetUserId(), ACL_REFERENCES, ACLMASK_ANY) == ACLCHECK_OK);
		if (found)
			lock_tree(ddl, relid, ShareRowExclusiveLock);
	}
	return found;
}

void
tippy_classify_create_table(TippyDdl *ddl, CreateStmt *statement)
{
	bool shared = tippy_names_tippy(statement->accessMethod);
	bool permanent = tippy_may_create(statement->relation, false);
	ListCell *cell;

	if (statement->if_not_exists && permanent && !tippy_may_create(statement->relation, true))
		return;

	foreach (cell, statement->inhRelations)
	{
		ObjectAddress *parent = tippy_shared_relation(lfirst(cell));

		if (parent == NULL)
			continue;
		tippy_check_owner(parent);
		if (statement->relation->relpersistence == RELPERSISTENCE_TEMP ||
			(statement->accessMethod != NULL && !tippy_names_tippy(statement->accessMethod)))
			tippy_refuse_mixed_family();
		tippy_add_table_lock(ddl, parent->objectId, ShareRowExclusiveLock);
		lock_for_partition(ddl, parent->objectId, ShareRowExclusiveLock);
		shared = true;
	}

	/* A partitioned table may have no access method to say what it is meant to be. */
	foreach (cell, statement->tableElts)
		if (lock_referenced(ddl, lfirst(cell)) && statement->partspec != NULL)
			shared = true;

	if (shared && permanent)
		ddl->kind = TIPPY_DDL_CREATE;
}

/* Join a table of this node's to a shared one.  That is right only if it holds no rows itself. */
static void
adopt(TippyDdl *ddl, Oid relid)
{
	ObjectAddress *table = tippy_object(RelationRelationId, relid);

	if (!OidIsValid(relid) || tippy_object_is_shared(table))
		return;
	tippy_check_owner(table);
	if (get_rel_relkind(relid) != RELKIND_PARTITIONED_TABLE)
		tippy_refuse_mixed_family();
	ddl->adopted = tippy_objects_add(ddl->adopted, table);
	ddl->kind = TIPPY_DDL_CHANGE;
}

/* For the commands that make or break the link between a parent and a child. */
static void
classify_link(TippyDdl *ddl, Oid relid, const RangeVar *name, bool makes)
{
	Oid other = RangeVarGetRelid(name, NoLock, true);

	if (makes && (tippy_table_is_shared(relid) || tippy_table_is_shared(other)))
	{
		adopt(ddl, relid);
		adopt(ddl, other);
	}
	if (!tippy_table_is_shared(relid) || !tippy_table_is_shared(other) ||
		!tippy_owns(tippy_object(RelationRelationId, makes ? other : relid)))
		return;

	if (get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE)
	{
		lock_for_partition(ddl, relid, AccessExclusiveLock);
		lock_tree(ddl, other, AccessExclusiveLock);
		lock_key_partners(ddl, other, NULL, AccessExclusiveLock);
	}
	else
		tippy_add_table_lock(ddl, other, ShareRowExclusiveLock);
}

/* A table of this node's becomes shared just as a new one does. */
static void
classify_method(TippyDdl *ddl, Oid relid, const char *method)
{
	if (get_rel_relkind(relid) == RELKIND_MATVIEW)
	{
		if (tippy_names_tippy(method))
			tippy_refuse("materialized views that are stored by tippy", "Leave it a heap; each node has all its rows.");
	}
	else if (tippy_table_is_shared(relid))
	{
		if (!tippy_names_tippy(method))
			tippy_refuse("a change to another access method",
						 "Gather the rows on one node with CREATE TABLE ... USING heap AS TABLE.");
	}
	else if (tippy_names_tippy(method) && get_rel_persistence(relid) != RELPERSISTENCE_TEMP &&
			 tippy_owns(tippy_object(RelationRelationId, relid)))
		ddl->kind = TIPPY_DDL_CREATE;
}

static void
classify_command(TippyDdl *ddl, Oid relid, AlterTableCmd *command)
{
	bool shared = tippy_table_is_shared(relid);

	switch (command->subtype)
	{
		case AT_SetAccessMethod:
			classify_method(ddl, relid, command->name);
			break;
		case AT_AddColumn:
		case AT_AddConstraint:
			if (lock_referenced(ddl, command->def) && get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE)
				adopt(ddl, relid);
			break;
		case AT_DropColumn:
		case AT_DropConstraint:
		case AT_AlterColumnType:
			if (shared)
				lock_key_partners(ddl, relid, command->name, AccessExclusiveLock);
			break;
		case AT_ValidateConstraint:
			if (shared)
				lock_key_partners(ddl, relid, command->name, ShareRowExclusiveLock);
			break;
		case AT_AttachPartition:
		case AT_DetachPartition:
			classify_link(ddl, relid, castNode(PartitionCmd, command->def)->name,
						  command->subtype == AT_AttachPartition);
			break;
		case AT_AddInherit:
		case AT_DropInherit:
			classify_link(ddl, relid, castNode(RangeVar, command->def), command->subtype == AT_AddInherit);
			break;
		default:
			break;
	}
}

void
tippy_classify_alter_table(TippyDdl *ddl, AlterTableStmt *statement)
{
	Oid relid = RangeVarGetRelid(statement->relation, NoLock, true);
	ListCell *cell;

	if (!OidIsValid(relid))
		return;
	tippy_add_own_target(ddl, tippy_shared_whole(RelationRelationId, relid), AlterTableGetLockLevel(statement->cmds));
	foreach (cell, statement->cmds)
		classify_command(ddl, relid, lfirst(cell));
}

/* Might the statement drop tables, or the foreign keys that rest on what it drops? */
static bool
may_drop_keys(const Node *statement)
{
	const DropStmt *drop = (const DropStmt *) statement;

	return IsA(statement, DropOwnedStmt) ||
		   (IsA(statement, DropStmt) && (drop->removeType == OBJECT_TABLE || drop->behavior == DROP_CASCADE));
}

static int
compare_locks(const ListCell *a, const ListCell *b)
{
	Oid first = ((const TippyTableLock *) lfirst(a))->relid;
	Oid second = ((const TippyTableLock *) lfirst(b))->relid;

	return (first > second) - (first < second);
}

/* Complete "tables" and "locks" from the targets. */
void
tippy_plan_locks(TippyDdl *ddl, Node *statement)
{
	ListCell *cell;

	if (ddl->lockmode != NoLock)
		ddl->tables = tippy_tables_using(ddl->targets);

	foreach (cell, ddl->tables)
	{
		Oid relid = lfirst_oid(cell);

		tippy_add_table_lock(ddl, relid, ddl->lockmode);
		if (!may_drop_keys(statement))
			continue;
		lock_key_partners(ddl, relid, NULL, AccessExclusiveLock);
		if (get_rel_relispartition(relid))
			lock_for_partition(ddl, get_partition_parent(relid, true), AccessExclusiveLock);
	}

	if (IsA(statement, TruncateStmt) && ((TruncateStmt *) statement)->behavior == DROP_CASCADE)
	{
		List *reached = list_copy(ddl->tables);
		List *more;

		while ((more = heap_truncate_find_FKs(reached)) != NIL)
			reached = list_concat(reached, more);
		foreach (cell, reached)
			tippy_add_table_lock(ddl, lfirst_oid(cell), AccessExclusiveLock);
	}
	list_sort(ddl->locks, compare_locks);
}
