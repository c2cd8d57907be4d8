/*
 * constraint.c
 *	  Steer the queries that PostgreSQL runs for foreign keys.
 *
 * Its triggers fire on the node that got the statement, and their queries are
 * routed like any other.  There is no hook for them, but they can be told by how
 * they are run: nothing else has SPI skip a statement's triggers.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/fmgroids.h"

#include "constraint/constraint.h"
#include "constraint/parents.h"
#include "constraint/upsert.h"
#include "constraint/validate.h"
#include "repl/shared.h"
#include "route/snapshot/view.h"
#include "route/unique/deferred.h"

static ExecutorStart_hook_type next_start;

static bool
uses_shared_table(const PlannedStmt *plan)
{
	ListCell *cell;

	foreach (cell, plan->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && tippy_is_shared_relid(entry->relid))
			return true;
	}
	return false;
}

/* Have the query return one row, or none, without looking. */
static void
answer(QueryDesc *query, bool found)
{
	Result *result = makeNode(Result);

	result->plan.targetlist = list_make1(makeTargetEntry((Expr *) makeBoolConst(true, false), 1, "found", false));
	result->resconstantqual = (Node *) list_make1(makeBoolConst(found, false));
	query->plannedstmt = makeNode(PlannedStmt);
	query->plannedstmt->commandType = CMD_SELECT;
	query->plannedstmt->canSetTag = true;
	query->plannedstmt->planTree = &result->plan;
}

/*
 * A schema change looks for orphans before the other nodes have made it, and then
 * on each of them, which can reach no further.  validate.c does it once, afterwards.
 * Only the check of a partition that is being detached is of use where it begins.
 */
static bool
is_untimely_search(const QueryDesc *query)
{
	return !tippy_validating() &&
		   (tippy_repeats_changes() || strstr(query->sourceText, " fk LEFT OUTER JOIN ") != NULL);
}

/* Answer the query if that is possible.  Returns whether it must see all that has been committed. */
static bool
steer_query(QueryDesc *query)
{
	if (query->operation != CMD_SELECT || strstr(query->sourceText, " x WHERE $1") != NULL)
		return true;

	if (strncmp(query->sourceText, "SELECT fk.", strlen("SELECT fk.")) == 0)
	{
		if (is_untimely_search(query))
			answer(query, false);
		return true;
	}

	/* Outside a trigger, this is a schema change that validates row by row. */
	if (InNoForceRLSOperation() &&
		(DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH)) == 0 || tippy_parents_vouch(query)))
		answer(query, true);
	return query->crosscheck_snapshot != InvalidSnapshot;
}

static void
start_executor(QueryDesc *query, int eflags)
{
	bool outer_latest = tippy_snapshot_latest;

	if (!tippy_in_cluster())
	{
		(next_start ? next_start : standard_ExecutorStart)(query, eflags);
		return;
	}

	tippy_snapshot_latest = (eflags & EXEC_FLAG_SKIP_TRIGGERS) && query->dest->mydest == DestSPI &&
							uses_shared_table(query->plannedstmt) && steer_query(query);
	PG_TRY();
	{
		(next_start ? next_start : standard_ExecutorStart)(query, eflags);
	}
	PG_FINALLY();
	{
		tippy_snapshot_latest = outer_latest;
	}
	PG_END_TRY();
	tippy_upsert_watch(query);
}

void
tippy_constraint_init(void)
{
	tippy_deferred_init();
	tippy_parents_init();
	tippy_upsert_init();
	tippy_validate_init();

	next_start = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
}
