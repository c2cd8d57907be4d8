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

#include "access/sysattr.h"
#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planmain.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "cluster/cluster.h"
#include "common/compat.h"
#include "keys/home.h"
#include "route/ahead.h"
#include "route/execute.h"
#include "route/triggers.h"
#include "route/unique.h"
#include "route/insert.h"
#include "route/planner.h"
#include "route/prefetch.h"
#include "route/ship.h"
#include "route/top.h"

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

static TippyAccess *
ship_statement(Query *query)
{
	TippyShipping shipping = {0};
	TippyAccess access = {0};

	if (!names_routed_table((Node *) query, NULL) || (access.query = tippy_ship_query(&shipping, query)) == NULL ||
		!results_travel(&access))
		return NULL;

	access.kind = is_divisible(query, &shipping) ? TIPPY_ACCESS_DIVISIBLE : TIPPY_ACCESS_WHOLE;
	access.params = shipping.params;
	if (query->resultRelation != 0)
		access.table = rt_fetch(query->resultRelation, query->rtable)->relid;
	return memcpy(palloc(sizeof(access)), &access, sizeof(access));
}

/* Is the value a new key, whatever the row?  That is near, unless the session says otherwise. */
static bool
is_new_key(TargetEntry *home)
{
	Node *value = strip_implicit_coercions((Node *) home->expr);

	if (IsA(value, FuncExpr))
		return ((FuncExpr *) value)->funcid == F_NEXTVAL ||
			   tippy_is_own_function(((FuncExpr *) value)->funcid, "next_key");
	return IsA(value, NextValueExpr);
}

/*
 * The insertion of one row, with its ON CONFLICT and RETURNING.  The first
 * parameters stand for the row's columns, as Vars of the plan's source.
 */
static TippyAccess *
ship_insertion(Query *query)
{
	RangeTblEntry *target = rt_fetch(query->resultRelation, query->rtable);
	TippyShipping shipping = {0};
	TippyAccess access = {.kind = TIPPY_ACCESS_INSERT, .table = target->relid};
	List *columns = NIL;
	Relation rel;
	AttrNumber home;
	ListCell *cell;

	/* A foreign key would be checked there before a WITH query had written its rows. */
	if (!is_routed(target) || target->relkind != RELKIND_RELATION || query->hasModifyingCTE)
		return NULL;
	rel = table_open(target->relid, NoLock);
	home = tippy_home_of(rel);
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
		if (entry->resno == home && !is_new_key(entry))
			access.home = (Expr *) var;
	}
	table_close(rel, NoLock);
	if (access.home == NULL)
		return NULL;

	/* Leave out the source of the rows, keeping the range table's numbers. */
	query = memcpy(palloc(sizeof(Query)), query, sizeof(Query));
	query->rtable = list_copy(query->rtable);
	foreach (cell, query->rtable)
		if (lfirst_node(RangeTblEntry, cell)->rtekind != RTE_RELATION)
			lfirst(cell) = tippy_ship_empty_entry();
	query->jointree = makeFromExpr(NIL, NULL);
	query->cteList = NIL;
	query->hasRecursive = false;
	query->targetList = NIL;
	query->override = OVERRIDING_SYSTEM_VALUE;

	access.query = tippy_ship_query(&shipping, query);
	if (access.query == NULL || shipping.has_sublinks || !results_travel(&access))
		return NULL;
	access.query->targetList = columns;
	access.params = shipping.params;
	return memcpy(palloc(sizeof(access)), &access, sizeof(access));
}

/* What an UPDATE of these columns needs.  One that may move its row must run here. */
static int
update_needs(PlannedStmt *plan, Relation rel, List *numbers)
{
	AttrNumber home = tippy_home_of(rel);
	Bitmapset *columns = NULL;
	ListCell *cell;

	if (home != InvalidAttrNumber &&
		(list_member_int(numbers, home) || TupleDescAttr(RelationGetDescr(rel), home - 1)->attgenerated))
		return TIPPY_NEEDS_COORDINATOR;
	foreach (cell, numbers)
		columns = bms_add_member(columns, lfirst_int(cell) - FirstLowInvalidHeapAttributeNumber);
	return tippy_triggers_need(rel, CMD_UPDATE, columns, &plan->relationOids);
}

static int
table_needs(PlannedStmt *plan, ModifyTable *modify, Index table, List *updated)
{
	Relation rel = table_open(rt_fetch(table, plan->rtable)->relid, NoLock);
	int needs = modify->operation == CMD_UPDATE ?
					update_needs(plan, rel, updated) :
					tippy_triggers_need(rel, modify->operation, NULL, &plan->relationOids);

	if (modify->onConflictAction != ONCONFLICT_NONE && !tippy_unique_arbiters_stay_home(rel, modify->arbiterIndexes))
		needs |= TIPPY_NEEDS_COORDINATOR;
	if (modify->onConflictAction == ONCONFLICT_UPDATE)
		needs |= update_needs(plan, rel, modify->onConflictCols);
	table_close(rel, NoLock);
	return needs;
}

/* What must hold for a writing statement to be sent away; see triggers.h. */
static int
write_needs(PlannedStmt *plan)
{
	ModifyTable *modify = castNode(ModifyTable, plan->planTree);
	int needs = modify->partColsUpdated ? TIPPY_NEEDS_COORDINATOR : 0;
	ListCell *cell;

	/* For its statement triggers. */
	if (modify->rootRelation != 0)
		needs |= table_needs(plan, modify, modify->rootRelation, NIL);
	foreach (cell, modify->resultRelations)
		needs |= table_needs(
			plan, modify, lfirst_int(cell),
			modify->updateColnosLists ? list_nth(modify->updateColnosLists, foreach_current_index(cell)) : NIL);
	return needs;
}

/* Is each row of the result one of a table's, as PostgreSQL wants of a cursor that locks nothing? */
static bool
is_simple_scan(Query *query)
{
	return list_length(query->jointree->fromlist) == 1 && IsA(linitial(query->jointree->fromlist), RangeTblRef) &&
		   !query->hasAggs && query->groupClause == NIL && query->distinctClause == NIL && query->sortClause == NIL;
}

static PlannedStmt *
plan_statement(Query *query, const char *text, int options, ParamListInfo params)
{
	planner_hook_type planner = next_planner ? next_planner : standard_planner;
	bool for_cursor = (options & CURSOR_OPT_FAST_PLAN) != 0 && query->commandType == CMD_SELECT;
	Planning *outer = innermost;
	Planning planning = {.names_rows = for_cursor && is_simple_scan(query)};
	TippyAccess *shipped = NULL;
	bool looks_back;
	PlannedStmt *plan;

	if (!tippy_in_cluster())
		return planner(query, text, options, params);

	/* First, for the planner scribbles on the query. */
	if (!planning.names_rows && !(for_cursor && query->rowMarks != NIL))
		shipped = query->commandType == CMD_INSERT ? ship_insertion(query) : ship_statement(query);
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

	if (shipped && OidIsValid(shipped->table) && ((shipped->needs = write_needs(plan)) & TIPPY_NEEDS_COORDINATOR))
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
	plan->planTree = tippy_top_plan(plan->planTree, planning.accesses, shipped ? tippy_access_pack(shipped) : NIL);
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
