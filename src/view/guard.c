/*
 * guard.c
 *	  What utility statements mean for views.
 *
 * PostgreSQL's dependencies already refuse to drop or retype what a view uses.
 * Whatever else could take a query past the limits is let run, and the views that
 * it touches are then analyzed again.  In a cluster all this happens on each node.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_database.h"
#include "catalog/pg_proc.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "commands/matview.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "route/xact/call.h"
#include "view/capture.h"
#include "view/definition.h"
#include "view/shared.h"
#include "view/state.h"
#include "view/view.h"

static ProcessUtility_hook_type next_utility_hook;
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

static bool
names_view_method(const char *method)
{
	return strcmp(method != NULL ? method : default_table_access_method, TIPPY_VIEW_METHOD) == 0;
}

static bool
creates_view(Node *statement)
{
	return IsA(statement, CreateTableAsStmt) && ((CreateTableAsStmt *) statement)->objtype == OBJECT_MATVIEW &&
		   names_view_method(((CreateTableAsStmt *) statement)->into->accessMethod);
}

static void
before_creation(CreateTableAsStmt *statement)
{
	tippy_view_check_rights(tippy_view_analyze(castNode(Query, statement->query)), GetUserId());
	(void) tippy_views_lock_creation(RowExclusiveLock, true);
	if (list_length(tippy_all_views()) >= TIPPY_MAX_VIEWS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a database cannot have more than %d tippy views", TIPPY_MAX_VIEWS)));
}

/* EXPLAIN ANALYZE runs its statement past all hooks. */
static void
before_explaining(const ExplainStmt *statement)
{
	Node *explained = IsA(statement->query, Query) ? ((Query *) statement->query)->utilityStmt : NULL;

	if (explained != NULL && creates_view(explained))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot create a tippy view under EXPLAIN"),
						errhint("Use tippy.create_view().")));
}

/* The worker is started now, since the transaction may end as a prepared one, in another session. */
static void
after_creation(CreateTableAsStmt *statement)
{
	RangeVar *name = statement->into->rel;
	Oid view;
	Relation rel;

	CommandCounterIncrement();
	view = get_relname_relid(name->relname, RangeVarGetCreationNamespace(name));
	if (!tippy_is_view_relation(view))
		return;
	rel = table_open(view, AccessShareLock);
	if (!RelationIsPopulated(rel))
		SetMatViewPopulatedState(rel, true);
	table_close(rel, NoLock);

	if (!tippy_views_wake(true))
		ereport(WARNING, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED), errmsg("could not start a worker for views"),
						  errhint("Increase max_worker_processes by one for each database that has views.")));
}

/* Have this node's worker build a view anew.  Returns false if the statement is about something else. */
static bool
refresh(RefreshMatViewStmt *statement)
{
	TippyBook *state;
	Oid view;

	if (XactReadOnly || !tippy_is_view_relation(RangeVarGetRelid(statement->relation, NoLock, true)))
		return false;
	view = RangeVarGetRelidExtended(statement->relation, ExclusiveLock, 0, RangeVarCallbackOwnsRelation, NULL);
	if (statement->skipData)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot empty a tippy view"),
						errhint("Drop it with tippy.drop_view().")));

	state = tippy_state_open(RowExclusiveLock, SnapshotSelf);
	tippy_mark_set(state, view, TIPPY_PART_BUILT, 0, NULL, 0);
	tippy_book_close(state);
	CacheInvalidateRelcacheByRelid(view);
	(void) tippy_views_wake(true);
	return true;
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
			names_view_method(command->name) != tippy_is_view_relation(relid))
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("cannot change an access method to or from " TIPPY_VIEW_METHOD),
							errhint("Use tippy.create_view() and tippy.drop_view().")));
	}
}

/*
 * One of several such indexes may go, so that a bloated one can be replaced.  So may the
 * last in a restore, which begins by turning check_function_bodies off and drops the view next.
 */
static void
before_dropping_indexes(DropStmt *statement)
{
	List *dropped = NIL;
	ListCell *cell;

	if (!check_function_bodies || tippy_serving_peer())
		return;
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

static void
check_views(List *views)
{
	ListCell *cell;

	foreach (cell, views)
	{
		ErrorContextCallback context = {error_context_stack, name_broken_view, get_rel_name(lfirst_oid(cell))};
		TippyViewScope scope;

		error_context_stack = &context;
		tippy_view_become_owner(&scope, lfirst_oid(cell));
		(void) tippy_view_analyze(tippy_view_query(lfirst_oid(cell)));
		tippy_view_leave_owner(&scope);
		error_context_stack = context.previous;
	}
}

static void
check_views_over(const RangeVar *name)
{
	Oid relid;

	CommandCounterIncrement();
	relid = RangeVarGetRelid(name, NoLock, true);
	if (OidIsValid(relid))
		check_views(tippy_views_over(relid));
}

static void
after_statement(Node *statement)
{
	List *parents = IsA(statement, CreateStmt) || IsA(statement, CreateForeignTableStmt) ?
						((CreateStmt *) statement)->inhRelations :
						NIL;
	ListCell *cell;

	foreach (cell, parents)
		check_views_over(lfirst(cell));
	if (IsA(statement, AlterTableStmt))
		check_views_over(((AlterTableStmt *) statement)->relation);
	else if (IsA(statement, CreateFunctionStmt) || IsA(statement, AlterFunctionStmt))
	{
		CommandCounterIncrement();
		check_views(tippy_views_calling(changed_function));
	}
}

/* The database that a statement needs to have to itself, if its caller may have it; or InvalidOid. */
static Oid
database_to_vacate(Node *statement)
{
	const char *name = NULL;
	HeapTuple tuple;
	Form_pg_database database;
	ListCell *cell;

	if (IsA(statement, DropdbStmt))
		name = ((DropdbStmt *) statement)->dbname;
	else if (IsA(statement, RenameStmt) && ((RenameStmt *) statement)->renameType == OBJECT_DATABASE)
		name = ((RenameStmt *) statement)->subname;
	else if (IsA(statement, AlterDatabaseStmt))
	{
		foreach (cell, ((AlterDatabaseStmt *) statement)->options)
			if (strcmp(lfirst_node(DefElem, cell)->defname, "tablespace") == 0)
				name = ((AlterDatabaseStmt *) statement)->dbname;
	}
	else if (IsA(statement, CreatedbStmt))
	{
		name = "template1";
		foreach (cell, ((CreatedbStmt *) statement)->options)
			if (strcmp(lfirst_node(DefElem, cell)->defname, "template") == 0 && lfirst_node(DefElem, cell)->arg != NULL)
				name = defGetString(lfirst(cell));
	}
	if (name == NULL)
		return InvalidOid;

	tuple = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(get_database_oid(name, true)));
	database = HeapTupleIsValid(tuple) ? (Form_pg_database) GETSTRUCT(tuple) : NULL;
	if (database == NULL || !(has_privs_of_role(GetUserId(), database->datdba) ||
							  (IsA(statement, CreatedbStmt) && database->datistemplate)))
		return InvalidOid;
	return database->oid;
}

static bool
changes_schema(Node *statement)
{
	return !IsBinaryUpgrade && (IsA(statement, TruncateStmt) || IsA(statement, CreateTableAsStmt) ||
								(!IsA(statement, ExecuteStmt) && GetCommandLogLevel(statement) == LOGSTMT_DDL));
}

static void
process_utility(PlannedStmt *planned, const char *text, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	Node *statement = planned->utilityStmt;
	bool is_ddl = changes_schema(statement);
	bool creates = is_ddl && creates_view(statement);
	Oid vacated = is_ddl ? database_to_vacate(statement) : InvalidOid;

	if (is_ddl)
		tippy_capture_wake_at_commit();
	if (OidIsValid(vacated))
		tippy_views_interrupt(vacated);
	else if (creates)
		before_creation((CreateTableAsStmt *) statement);
	else if (is_ddl && IsA(statement, RefreshMatViewStmt) && refresh((RefreshMatViewStmt *) statement))
		return;
	else if (IsA(statement, ExplainStmt))
		before_explaining((ExplainStmt *) statement);
	else if (is_ddl && IsA(statement, AlterTableStmt))
		before_altering((AlterTableStmt *) statement);
	else if (is_ddl && IsA(statement, DropStmt) && ((DropStmt *) statement)->removeType == OBJECT_INDEX)
		before_dropping_indexes((DropStmt *) statement);

	(next_utility_hook != NULL ? next_utility_hook : standard_ProcessUtility)(planned, text, read_only_tree, context,
																			  params, environment, dest, completion);

	/* Again, for a statement that has committed on its way. */
	if (is_ddl)
		tippy_capture_wake_at_commit();
	if (OidIsValid(vacated) && IsA(statement, DropdbStmt))
		tippy_views_forget_database(vacated);
	else if (creates)
		after_creation((CreateTableAsStmt *) statement);
	else if (is_ddl && (context != PROCESS_UTILITY_SUBCOMMAND || !IsA(statement, AlterTableStmt)))
		after_statement(statement);
	else if (IsA(statement, TransactionStmt) && ((TransactionStmt *) statement)->kind == TRANS_STMT_COMMIT_PREPARED)
		(void) tippy_views_wake(false);
}

void
tippy_views_init(void)
{
	tippy_view_catalog_init();
	tippy_views_shared_init();
	tippy_capture_init();

	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}
