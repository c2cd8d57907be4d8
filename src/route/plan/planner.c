/*
 * planner.c
 *	  Put a Tippy Statement node on top of every plan that uses a shared table.
 *
 * Which nodes a statement needs depends on its parameters and on the shard map,
 * so a plan decides nothing about that.  It holds a way to run here, whose scans
 * reach other nodes as needed, and where possible the statement itself in a form
 * that can be sent away.  statement.c chooses between them at each execution.
 */
#include "postgres.h"

#include "optimizer/planmain.h"
#include "optimizer/planner.h"

#include "cluster/cluster.h"
#include "route/access/ship.h"
#include "route/access/triggers.h"
#include "route/access/wrap.h"
#include "route/exec/insert.h"
#include "route/exec/prefetch.h"
#include "route/plan/planner.h"
#include "route/plan/sending.h"
#include "route/rows/ahead.h"

static planner_hook_type next_planner;

/* A statement that is being planned. */
typedef struct Planning
{
	List *accesses;
	bool names_rows; /* for WHERE CURRENT OF */
} Planning;

static Planning *innermost;

int
tippy_planner_add_access(List *packed)
{
	if (innermost == NULL)
		elog(ERROR, "a shared table was planned outside the planner's hook");
	innermost->accesses = lappend(innermost->accesses, packed);
	return list_length(innermost->accesses) - 1;
}

bool
tippy_planner_wants_tids(PlannerInfo *root)
{
	return innermost != NULL && innermost->names_rows && root->query_level == 1;
}

/* Is each row of the result one of a table's, as PostgreSQL wants of a cursor that locks nothing? */
static bool
is_simple_scan(Query *query)
{
	return list_length(query->jointree->fromlist) == 1 && IsA(linitial(query->jointree->fromlist), RangeTblRef) &&
		   !query->hasAggs && query->groupClause == NIL && query->distinctClause == NIL && query->sortClause == NIL;
}

static bool
updates_one_row(const TippyAccess *statement, List *accesses)
{
	return statement->kind == TIPPY_ACCESS_DIVISIBLE && statement->query->commandType == CMD_UPDATE &&
		   list_length(accesses) == 1 && tippy_access_unpack(linitial(accesses))->key != NIL;
}

static PlannedStmt *
plan_statement(Query *query, const char *text, int options, ParamListInfo params)
{
	planner_hook_type planner = next_planner ? next_planner : standard_planner;
	bool for_cursor = (options & CURSOR_OPT_FAST_PLAN) != 0 && query->commandType == CMD_SELECT;
	Planning *outer = innermost;
	Planning planning = {.names_rows = for_cursor && is_simple_scan(query)};
	TippyAccess *shipped = NULL;
	TippyAccess *attempt = NULL;
	bool looks_back;
	PlannedStmt *plan;

	if (!tippy_in_cluster())
		return planner(query, text, options, params);

	/* First, for the planner scribbles on the query. */
	if (!planning.names_rows && !(for_cursor && query->rowMarks != NIL))
		shipped = tippy_sending_form(query);
	looks_back = tippy_ship_may_look_back(query);

	innermost = &planning;
	PG_TRY();
	{
		plan = planner(query, text, options, params);
	}
	PG_FINALLY();
	{
		innermost = outer;
	}
	PG_END_TRY();

	if (shipped && updates_one_row(shipped, planning.accesses))
		attempt = tippy_sending_attempt(plan, shipped);
	if (shipped && OidIsValid(shipped->table) &&
		((shipped->needs = tippy_sending_needs(plan)) & TIPPY_NEEDS_COORDINATOR))
		shipped = NULL;
	if (plan->commandType == CMD_INSERT && shipped)
		outerPlan(plan->planTree) = tippy_insert_plan(outerPlan(plan->planTree), looks_back);
	else if (planning.accesses == NIL)
		return plan;

	/* A volatile function may rely on what was done for the rows before. */
	if (!looks_back)
	{
		tippy_prefetch_add(plan);
		tippy_ahead_add(plan, for_cursor);
	}
	plan->planTree = tippy_top_plan(plan->planTree, planning.accesses, shipped ? tippy_access_pack(shipped) : NIL,
									attempt ? tippy_access_pack(attempt) : NIL);
	if (options & CURSOR_OPT_SCROLL)
		plan->planTree = materialize_finished_plan(plan->planTree);
	return plan;
}

void
tippy_planner_init(void)
{
	next_planner = planner_hook;
	planner_hook = plan_statement;
}
