/*
 * utility.c
 *	  What utility statements mean for views.  In a cluster all this happens on each node.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "commands/matview.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "route/xact/call.h"
#include "view/capture.h"
#include "view/definition.h"
#include "view/guard.h"
#include "view/shared.h"
#include "view/state.h"
#include "view/status.h"
#include "view/view.h"
#include "view/wait.h"

#define BUILD_PATIENCE_MS (INT64CONST(3600) * 1000)

static ProcessUtility_hook_type next_utility_hook;

static bool
creates_view(Node *statement)
{
	return IsA(statement, CreateTableAsStmt) && ((CreateTableAsStmt *) statement)->objtype == OBJECT_MATVIEW &&
		   tippy_is_view_method(((CreateTableAsStmt *) statement)->into->accessMethod);
}

static void
before_creation(CreateTableAsStmt *statement)
{
	TippyDefinition *definition = tippy_view_analyze(castNode(Query, statement->query));

	/* Only a superuser or another node makes a view for an owner whose privileges are yet to come. */
	if (!tippy_view_schema_is_being_copied() || !(tippy_serving_peer() || superuser_arg(GetAuthenticatedUserId())))
		tippy_view_check_rights(definition, GetUserId());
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

	(void) tippy_views_need_worker(WARNING);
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

/*
 * A restore refreshes an ordinary materialized view just after it has made the views
 * that it reads, which are still empty.  Returns true if this has waited for one.
 */
static bool
await_builds(const RefreshMatViewStmt *statement, ProcessUtilityContext context)
{
	bool waited = false;
	ListCell *cell;

	if (statement->skipData)
		return false;
	foreach (cell, tippy_relations_read_by(RangeVarGetRelid(statement->relation, NoLock, true)))
	{
		Oid view = lfirst_oid(cell);

		if (!tippy_is_view_relation(view) || tippy_view_was_built(view))
			continue;
		if (XactReadOnly || IsolationUsesXactSnapshot() || IsInTransactionBlock(context == PROCESS_UTILITY_TOPLEVEL))
			ereport(WARNING,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("view \"%s\" has not been built yet, and may lack rows", get_rel_name(view)),
					 errhint("Refresh \"%s\" again, outside a transaction block.", statement->relation->relname)));
		else
		{
			tippy_view_wait(view, BUILD_PATIENCE_MS);
			waited = true;
		}
	}
	return waited;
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
	List *unfit = is_ddl ? tippy_view_guard_before(statement) : NIL;
	bool waited = false;

	if (is_ddl)
		tippy_capture_wake_at_commit();
	if (OidIsValid(vacated))
		tippy_views_interrupt(vacated);
	else if (creates)
		before_creation((CreateTableAsStmt *) statement);
	else if (is_ddl && IsA(statement, RefreshMatViewStmt))
	{
		if (refresh((RefreshMatViewStmt *) statement))
			return;
		waited = await_builds((RefreshMatViewStmt *) statement, context);
	}
	else if (IsA(statement, ExplainStmt))
		before_explaining((ExplainStmt *) statement);

	if (waited)
		PushActiveSnapshot(GetTransactionSnapshot());
	(next_utility_hook != NULL ? next_utility_hook : standard_ProcessUtility)(planned, text, read_only_tree, context,
																			  params, environment, dest, completion);
	if (waited)
		PopActiveSnapshot();

	/* Again, for a statement that has committed on its way. */
	if (is_ddl)
		tippy_capture_wake_at_commit();
	if (OidIsValid(vacated) && IsA(statement, DropdbStmt))
		tippy_views_forget_database(vacated);
	else if (creates)
		after_creation((CreateTableAsStmt *) statement);
	else if (is_ddl && (context != PROCESS_UTILITY_SUBCOMMAND || !IsA(statement, AlterTableStmt)))
		tippy_view_guard_after(statement, unfit);
	else if (IsA(statement, TransactionStmt) && ((TransactionStmt *) statement)->kind == TRANS_STMT_COMMIT_PREPARED)
		(void) tippy_views_wake(false);
}

void
tippy_views_init(void)
{
	tippy_view_catalog_init();
	tippy_views_shared_init();
	tippy_capture_init();
	tippy_view_guard_init();

	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
