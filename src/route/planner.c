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

#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planmain.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "utils/rel.h"

#include "am/am.h"
#include "cluster/cluster.h"
#include "common/compat.h"
#include "route/execute.h"
#include "route/insert.h"
#include "route/planner.h"
#include "route/ship.h"
#include "route/top.h"

static planner_hook_type next_planner;

/* Those of the innermost statement being planned. */
static List **accesses;

int
tippy_planner_add_access(List *packed)
{
	if (accesses == NULL)
		elog(ERROR, "a shared table was planned outside the planner's hook");
	*accesses = lappend(*accesses, packed);
	return list_length(*accesses) - 1;
}

static bool
is_routed(const RangeTblEntry *rte)
{
	return rte->rtekind == RTE_RELATION && !tippy_wants_local_rows(rte) && tippy_is_shared_relid(rte->relid);
}

static bool
names_routed_table(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, RangeTblEntry))
		return is_routed((RangeTblEntry *) node);
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, names_routed_table, NULL, QTW_EXAMINE_RTES_BEFORE);
	return expression_tree_walker(node, names_routed_table, NULL);
}

static bool
results_travel(const TippyAccess *access)
{
	ListCell *cell;

	foreach (cell, tippy_access_result_types(access))
		if (!tippy_ship_carries(lfirst_oid(cell)))
			return false;
	return true;
}

/* Does the statement treat each row of its one table without regard to others? */
static bool
is_divisible(Query *query, const TippyShipping *shipping)
{
	if (list_length(query->rtable) != 1 || shipping->has_sublinks)
		return false;
	return query->commandType != CMD_SELECT ||
		   (query->rowMarks != NIL && linitial_node(RangeTblEntry, query->rtable)->rtekind == RTE_RELATION &&
			query->sortClause == NIL && query->limitCount == NULL && query->limitOffset == NULL);
}

static List *
ship_statement(Query *query)
{
	TippyShipping shipping = {0};
	TippyAccess access = {0};

	if (!names_routed_table((Node *) query, NULL) || (access.query = tippy_ship_query(&shipping, query)) == NULL ||
		!results_travel(&access))
		return NIL;

	access.kind = is_divisible(query, &shipping) ? TIPPY_ACCESS_DIVISIBLE : TIPPY_ACCESS_WHOLE;
	access.params = shipping.params;
	if (query->resultRelation != 0)
		access.table = rt_fetch(query->resultRelation, query->rtable)->relid;
	return tippy_access_pack(&access);
}

/* Is the value a new key of this node, whatever the row? */
static bool
is_always_near(TargetEntry *home)
{
	Node *value = strip_implicit_coercions((Node *) home->expr);

	return IsA(value, FuncExpr) && tippy_is_own_function(((FuncExpr *) value)->funcid, "next_key");
}

/*
 * The insertion of one row, with its ON CONFLICT and RETURNING.  The first
 * parameters stand for the row's columns, as Vars of the plan's source.
 */
static List *
ship_insertion(Query *query)
{
	RangeTblEntry *target = rt_fetch(query->resultRelation, query->rtable);
	TippyShipping shipping = {0};
	TippyAccess access = {.kind = TIPPY_ACCESS_INSERT, .table = target->relid};
	List *columns = NIL;
	Relation rel;
	AttrNumber home;
	ListCell *cell;

	if (!is_routed(target))
		return NIL;
	rel = table_open(target->relid, NoLock);
	home = tippy_home_column(rel);
	foreach (cell, query->targetList)
	{
		TargetEntry *entry = lfirst(cell);
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(rel), entry->resno - 1);
		Var *var;

		if (entry->resjunk || column->attgenerated)
			continue;
		var = makeVar(OUTER_VAR, entry->resno, column->atttypid, -1, column->attcollation, 0);
		columns = lappend(columns, makeTargetEntry(tippy_ship_parameter(&shipping, (Expr *) var), entry->resno,
												   pstrdup(NameStr(column->attname)), false));
		if (entry->resno == home && !is_always_near(entry))
			access.home = (Expr *) var;
	}
	table_close(rel, NoLock);
	if (access.home == NULL)
		return NIL;

	/* Leave out the source of the rows, keeping the range table's numbers. */
	query = memcpy(palloc(sizeof(Query)), query, sizeof(Query));
	query->rtable = list_copy(query->rtable);
	foreach (cell, query->rtable)
		if (lfirst_node(RangeTblEntry, cell)->rtekind != RTE_RELATION)
			lfirst(cell) = tippy_ship_empty_entry();
	query->jointree = makeFromExpr(NIL, NULL);
	query->cteList = NIL;
	query->hasRecursive = query->hasModifyingCTE = false;
	query->targetList = NIL;
	query->override = OVERRIDING_SYSTEM_VALUE;

	access.query = tippy_ship_query(&shipping, query);
	if (access.query == NULL || shipping.has_sublinks || !results_travel(&access))
		return NIL;
	access.query->targetList = columns;
	access.params = shipping.params;
	return tippy_access_pack(&access);
}

static PlannedStmt *
plan_statement(Query *query, const char *text, int options, ParamListInfo params)
{
	planner_hook_type planner = next_planner ? next_planner : standard_planner;
	List **outer_accesses = accesses;
	List *own_accesses = NIL;
	List *shipped;
	bool row_by_row;
	PlannedStmt *plan;

	if (!tippy_in_cluster())
		return planner(query, text, options, params);

	/* First, for the planner scribbles on the query. */
	shipped = query->commandType == CMD_INSERT ? ship_insertion(query) : ship_statement(query);
	row_by_row = query->commandType == CMD_INSERT && shipped != NIL && tippy_ship_may_look_back(query);

	accesses = &own_accesses;
	PG_TRY();
	{
		plan = planner(query, text, options, params);
	}
	PG_FINALLY();
	{
		accesses = outer_accesses;
	}
	PG_END_TRY();

	if (plan->commandType == CMD_INSERT && shipped != NIL)
		outerPlan(plan->planTree) = tippy_insert_plan(outerPlan(plan->planTree), row_by_row);
	else if (own_accesses == NIL)
		return plan;

	plan->planTree = tippy_top_plan(plan->planTree, own_accesses, shipped);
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
