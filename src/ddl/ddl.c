/*
 * ddl.c
 *	  Send each utility statement on its way: to this node, or to all.
 */
#include "postgres.h"

#include "access/xact.h"

#include "ddl/ddl.h"
#include "ddl/internal.h"

/*
 * Statements that may come in an aborted transaction or before its snapshot,
 * and the pieces of a statement that is already on its way.
 */
static bool
passes_untouched(const TippyUtility *utility)
{
	Node *statement = utility->statement->utilityStmt;

	return utility->context == PROCESS_UTILITY_SUBCOMMAND || IsA(statement, TransactionStmt) ||
		   IsA(statement, VariableSetStmt) || !tippy_in_cluster();
}

static void
process_utility(PlannedStmt *planned, const char *text, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	TippyUtility utility = {planned, text, read_only_tree, context, params, environment, dest, completion};
	Node *statement = planned->utilityStmt;
	TippyDdl ddl = {.kind = TIPPY_DDL_LOCAL};

	if (passes_untouched(&utility))
	{
		tippy_run_utility(&utility);
		return;
	}
	if (tippy_serve_concurrently(&utility))
		return;

	/* A read-only transaction may only lock; PostgreSQL refuses the rest. */
	if (!XactReadOnly || IsA(statement, LockStmt) || IsA(statement, VacuumStmt) || IsA(statement, ClusterStmt) ||
		IsA(statement, ReindexStmt))
		tippy_ddl_classify(statement, &ddl);

	/* This looks at the statement again, since its names may have changed hands meanwhile. */
	if (ddl.kind == TIPPY_DDL_CREATE || ddl.kind == TIPPY_DDL_CHANGE || ddl.kind == TIPPY_DDL_REFRESH ||
		ddl.kind == TIPPY_DDL_LOCK)
	{
		tippy_ddl_lock(statement, &ddl);
		if (ddl.adopted != NIL)
		{
			tippy_share(ddl.adopted, &ddl);
			tippy_ddl_lock(statement, &ddl);
		}
		tippy_discard_leftovers(&ddl);
	}

	switch (ddl.kind)
	{
		case TIPPY_DDL_LOCAL:
		case TIPPY_DDL_LOCK:
			tippy_run_watched(&utility, TIPPY_WATCH_REFUSE, NULL);
			break;
		case TIPPY_DDL_MAINTENANCE:
			tippy_run_watched(&utility, TIPPY_WATCH_IGNORE, NULL);
			break;
		case TIPPY_DDL_OFFER:
			tippy_run_and_offer(&utility);
			break;
		case TIPPY_DDL_EXTENSION:
			tippy_run_extension_script(&utility);
			break;
		case TIPPY_DDL_CONCURRENT:
			tippy_run_concurrently(&utility);
			break;
		case TIPPY_DDL_REFRESH:
			tippy_refresh_everywhere(&utility, &ddl);
			break;
		case TIPPY_DDL_CREATE:
			tippy_create_everywhere(&utility, &ddl);
			break;
		case TIPPY_DDL_CHANGE:
			tippy_change_everywhere(&utility, &ddl);
			break;
	}
}

void
tippy_ddl_init(void)
{
	tippy_guard_init(process_utility);
	tippy_fence_init();
	tippy_share_init();
	tippy_matview_init();
	tippy_extension_init();
	tippy_concurrent_init();
	tippy_leftover_init();
	tippy_change_init();
	tippy_unique_index_init();
	tippy_join_init();
}
