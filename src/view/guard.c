/*
 * guard.c
 *	  Refuse the statements that would break a view.
 *
 * PostgreSQL's dependencies already refuse to drop or retype what a view uses.
 * Whatever else could take a query past the limits, or cost its owner a right as a
 * side effect, is let run, and the views that it touches are then analyzed again.
 *
 * A statement whose purpose is to withdraw a privilege is not refused, or else any
 * reader could keep one for ever.  It stops the view.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_proc.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "route/xact/call.h"
#include "view/catalog.h"
#include "view/definition.h"
#include "view/guard.h"

static object_access_hook_type next_access_hook;

/* The function that the present statement has last made or changed. */
static Oid changed_function;

static void
on_object_access(ObjectAccessType access, Oid classid, Oid objid, int subid, void *argument)
{
	if (next_access_hook != NULL)
		next_access_hook(access, classid, objid, subid, argument);
	if (classid == ProcedureRelationId && (access == OAT_POST_CREATE || access == OAT_POST_ALTER))
		changed_function = objid;
}

/* A restore, and the copying of a schema between nodes, both begin by turning check_function_bodies off. */
bool
tippy_view_schema_is_being_copied(void)
{
	return !check_function_bodies || tippy_serving_peer();
}

static void
before_altering(AlterTableStmt *statement)
{
	Oid relid = RangeVarGetRelid(statement->relation, NoLock, true);
	ListCell *cell;

	foreach (cell, statement->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_SetAccessMethod && OidIsValid(relid) &&
			tippy_is_view_method(command->name) != tippy_is_view_relation(relid))
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("cannot change an access method to or from " TIPPY_VIEW_METHOD),
							errhint("Use tippy.create_view() and tippy.drop_view().")));
	}
}

/* One of several such indexes may go, so that a bloated one can be replaced. */
static void
before_dropping_indexes(DropStmt *statement)
{
	List *dropped = NIL;
	ListCell *cell;

	foreach (cell, statement->objects)
		dropped = lappend_oid(dropped, RangeVarGetRelid(makeRangeVarFromNameList(lfirst(cell)), NoLock, true));
	foreach (cell, dropped)
	{
		Oid view = IndexGetRelation(lfirst_oid(cell), true);
		bool has_other = false;
		Relation rel;
		ListCell *other;

		if (!tippy_is_view_relation(view) || !tippy_is_row_index(lfirst_oid(cell)))
			continue;
		rel = table_open(view, AccessShareLock);
		foreach (other, list_difference_oid(RelationGetIndexList(rel), dropped))
			has_other |= tippy_is_row_index(lfirst_oid(other));
		table_close(rel, AccessShareLock);
		if (!has_other)
			ereport(ERROR, (errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
							errmsg("cannot drop index \"%s\" because view \"%s\" is maintained through it",
								   get_rel_name(lfirst_oid(cell)), get_rel_name(view))));
	}
}

static void
name_broken_view(void *argument)
{
	errcontext("view \"%s\" would no longer work after this statement", (char *) argument);
}

static TippyDefinition *
analyze(Oid view)
{
	ErrorContextCallback context = {error_context_stack, name_broken_view, get_rel_name(view)};
	TippyDefinition *definition;

	error_context_stack = &context;
	definition = tippy_view_definition(view);
	error_context_stack = context.previous;
	return definition;
}

static void
check_views(List *views)
{
	ListCell *cell;

	foreach (cell, views)
		(void) analyze(lfirst_oid(cell));
}

static void
check_views_over(const RangeVar *name)
{
	Oid relid = RangeVarGetRelid(name, NoLock, true);

	if (OidIsValid(relid))
		check_views(tippy_views_over(relid));
}

static bool
changes_rights(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach (cell, statement->cmds)
	{
		AlterTableType type = lfirst_node(AlterTableCmd, cell)->subtype;

		if (type == AT_ChangeOwner || type == AT_EnableRowSecurity || type == AT_ForceRowSecurity)
			return true;
	}
	return false;
}

/* The views whose owners may lose a right by a statement. */
static List *
views_at_stake(Node *statement)
{
	if (tippy_view_schema_is_being_copied())
		return NIL;
	if (IsA(statement, ReassignOwnedStmt))
		return tippy_all_views();
	if (IsA(statement, AlterTableStmt) && changes_rights((AlterTableStmt *) statement))
	{
		Oid relid = RangeVarGetRelid(((AlterTableStmt *) statement)->relation, NoLock, true);

		return tippy_is_view_relation(relid) ? list_make1_oid(relid) : tippy_views_over(relid);
	}
	if (IsA(statement, AlterOwnerStmt))
	{
		AlterOwnerStmt *change = (AlterOwnerStmt *) statement;

		if (change->objectType == OBJECT_DATABASE)
			return tippy_all_views();
		if (change->objectType == OBJECT_FUNCTION || change->objectType == OBJECT_ROUTINE)
			return tippy_views_calling(
				LookupFuncWithArgs(change->objectType, castNode(ObjectWithArgs, change->object), true));
	}
	return NIL;
}

static const char *
missing_right(Oid view)
{
	return tippy_view_missing_right(analyze(view), tippy_view_owner(view));
}

List *
tippy_view_guard_before(Node *statement)
{
	List *unfit = NIL;
	ListCell *cell;

	if (IsA(statement, AlterTableStmt))
		before_altering((AlterTableStmt *) statement);
	else if (IsA(statement, DropStmt) && ((DropStmt *) statement)->removeType == OBJECT_INDEX &&
			 !tippy_view_schema_is_being_copied())
		before_dropping_indexes((DropStmt *) statement);

	foreach (cell, views_at_stake(statement))
		if (missing_right(lfirst_oid(cell)) != NULL)
			unfit = lappend_oid(unfit, lfirst_oid(cell));
	return unfit;
}

static void
check_rights_kept(Oid view)
{
	const char *missing = missing_right(view);

	if (missing != NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			 errmsg("view \"%s\" would no longer work after this statement", get_rel_name(view)),
			 errdetail("It would run as role \"%s\", and stop with: %s.",
					   GetUserNameFromId(tippy_view_owner(view), false), missing),
			 errhint("First give that role the right, or drop the view, or stop it by revoking the role's SELECT.")));
}

void
tippy_view_guard_after(Node *statement, List *unfit)
{
	ListCell *cell;

	CommandCounterIncrement();
	if (IsA(statement, CreateStmt) || IsA(statement, CreateForeignTableStmt))
	{
		foreach (cell, ((CreateStmt *) statement)->inhRelations)
			check_views_over(lfirst(cell));
	}
	else if (IsA(statement, AlterTableStmt))
		check_views_over(((AlterTableStmt *) statement)->relation);
	else if (IsA(statement, CreateFunctionStmt) || IsA(statement, AlterFunctionStmt))
		check_views(tippy_views_calling(changed_function));

	foreach (cell, list_difference_oid(views_at_stake(statement), unfit))
		check_rights_kept(lfirst_oid(cell));
}

void
tippy_view_guard_init(void)
{
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}
