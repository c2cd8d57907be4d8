/*
 * aggregate.c
 *	  Have each node aggregate its own rows, and combine the states here.
 */
#include "postgres.h"

#include "access/transam.h"
#include "nodes/extensible.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/planner.h"
#include "optimizer/prep.h"
#include "optimizer/tlist.h"
#include "utils/lsyscache.h"
#include "utils/selfuncs.h"

#include "common/compat.h"
#include "route/exec/scan.h"
#include "route/plan/paths.h"
#include "route/plan/planner.h"

/* Built-in aggregates whose states hold neither OIDs nor client-encoded text. */
static const char *const portable_aggregates[] = {
	"avg", "bit_and", "bit_or",		"bit_xor",	   "bool_and", "bool_or", "count",	  "every",	  "max",
	"min", "stddev",  "stddev_pop", "stddev_samp", "sum",	   "var_pop", "var_samp", "variance",
};

static create_upper_paths_hook_type next_upper_paths;

static bool
is_portable(Aggref *aggregate)
{
	const char *name = get_func_name(aggregate->aggfnoid);

	for (int i = 0; aggregate->aggfnoid < FirstGenbkiObjectId && i < lengthof(portable_aggregates); i++)
		if (strcmp(name, portable_aggregates[i]) == 0)
			return true;
	return false;
}

/* Add the aggregates to a target that has the groups; true if more is needed. */
static bool
collect_aggregates(Node *node, PathTarget *target)
{
	if (node == NULL || list_member(target->exprs, node))
		return false;
	if (IsA(node, Aggref))
	{
		add_column_to_pathtarget(target, (Expr *) node, 0);
		return !is_portable((Aggref *) node);
	}
	if (IsA(node, Var) || IsA(node, PlaceHolderVar) || IsA(node, GroupingFunc))
		return true;
	return expression_tree_walker(node, collect_aggregates, target);
}

/* The groups and the aggregates, or NULL if the result needs more than those. */
static PathTarget *
grouped_inputs(PlannerInfo *root, RelOptInfo *grouped, Node *having)
{
	PathTarget *target = create_empty_pathtarget();
	ListCell *cell;

	foreach (cell, tippy_group_clause(root))
	{
		TargetEntry *entry = get_sortgroupclause_tle(lfirst(cell), root->processed_tlist);

		add_column_to_pathtarget(target, entry->expr, entry->ressortgroupref);
	}
	if (collect_aggregates((Node *) grouped->reltarget->exprs, target) || collect_aggregates(having, target))
		return NULL;
	return target;
}

static PathTarget *
target_for(PlannerInfo *root, RelOptInfo *table, PathTarget *target)
{
	target = copy_pathtarget(target);
	target->exprs = (List *) tippy_for_child(root, table, (Node *) target->exprs);
	return target;
}

/* The same with the aggregates' states in place of their values. */
static PathTarget *
states_of(PlannerInfo *root, PathTarget *target)
{
	ListCell *cell;

	target = copy_pathtarget(target);
	foreach (cell, target->exprs)
		if (IsA(lfirst(cell), Aggref))
		{
			lfirst(cell) = copyObjectImpl(lfirst(cell));
			mark_partial_aggref(lfirst(cell), AGGSPLIT_INITIAL_SERIAL);
		}
	return set_pathtarget_cost_width(root, target);
}

/* Have the query return the target; execute.c has it stop short of the final values. */
static bool
ship_target(PathTarget *target, TippyShipping *shipping, Query *query)
{
	ListCell *cell;

	query->targetList = NIL;
	foreach (cell, target->exprs)
	{
		int position = foreach_current_index(cell);
		Expr *shipped = tippy_ship_expression(shipping, lfirst(cell));
		TargetEntry *entry = makeTargetEntry(shipped, (AttrNumber) (position + 1), NULL, false);

		if (shipped == NULL)
			return false;
		entry->ressortgroupref = get_pathtarget_sortgroupref(target, position);
		query->targetList = lappend(query->targetList, entry);
		if (IsA(shipped, Aggref))
		{
			mark_partial_aggref((Aggref *) shipped, AGGSPLIT_INITIAL_SERIAL);
			((Aggref *) shipped)->aggsplit = AGGSPLIT_SIMPLE; /* the state's type, the plain text */
		}
		if (!tippy_ship_carries(exprType((Node *) shipped)))
			return false;
	}
	return true;
}

static Plan *
plan_aggregate_scan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses, List *children)
{
	List *states = make_tlist_from_pathtarget(linitial_node(AggPath, path->custom_paths)->path.pathtarget);
	List *columns = NIL;
	CustomScan *plan;

	for (int i = 1; i <= list_length(states); i++)
		columns = lappend_int(columns, i);
	plan = tippy_scan_plan(tlist, children, tippy_planner_add_access(path->custom_private), columns);
	plan->custom_scan_tlist = states;
	return &plan->scan.plan;
}

static const CustomPathMethods aggregate_scan_methods = {.CustomName = TIPPY_SCAN_NAME,
														 .PlanCustomPath = plan_aggregate_scan};

static Path *
aggregate_path(PlannerInfo *root, RelOptInfo *grouped, Path *input, PathTarget *target, AggSplit split, List *having,
			   double groups)
{
	List *clause = tippy_group_clause(root);
	AggClauseCosts costs = {0};

	get_agg_clause_costs(root, split, &costs);
	return (Path *) create_agg_path(root, grouped, input, target, clause != NIL ? AGG_HASHED : AGG_PLAIN, split, clause,
									having, &costs, groups);
}

/* All nodes' states for one table or partition, or NULL if its rows must come here. */
static Path *
states_path(PlannerInfo *root, RelOptInfo *input, Path *rows, RelOptInfo *grouped, PathTarget *target, double groups)
{
	TippyTableScan *scan = tippy_table_scan_of(rows);
	TippyShipping shipping;
	TippyAccess access;
	CustomPath *states;
	Path *local;

	if (scan == NULL || scan->kept_quals != NIL || scan->local->param_info != NULL)
		return NULL;
	shipping = scan->shipping;
	shipping.params = list_copy(shipping.params);
	access = scan->access;
	access.kind = TIPPY_ACCESS_AGGREGATE;
	access.query = copyObject(access.query);
	access.query->hasAggs = root->parse->hasAggs;
	access.query->groupClause = tippy_group_clause(root);
	target = target_for(root, rows->parent, target);
	if (!ship_target(target, &shipping, access.query))
		return NULL;

	target = states_of(root, target);
	local = (Path *) create_projection_path(root, rows->parent, scan->local,
											target_for(root, rows->parent, input->reltarget));
	local = aggregate_path(root, grouped, local, target, AGGSPLIT_INITIAL_SERIAL, NIL, groups);
	states = tippy_scan_path(grouped, target, local, access.home != NULL, &aggregate_scan_methods);
	states->custom_private = tippy_finish_access(&access, &shipping);
	return &states->path;
}

static void
push_aggregates(PlannerInfo *root, RelOptInfo *input, RelOptInfo *grouped, GroupPathExtraData *extra)
{
	double groups = ((Path *) linitial(grouped->pathlist))->rows;
	Path *rows = input->cheapest_total_path;
	List *parts = NIL;
	PathTarget *target;
	Path *states = NULL;
	ListCell *cell;

	if (IsA(rows, ProjectionPath))
		rows = ((ProjectionPath *) rows)->subpath;
	if (IsA(rows, AppendPath) ? ((AppendPath *) rows)->subpaths == NIL : tippy_table_scan_of(rows) == NULL)
		return;
	if ((target = grouped_inputs(root, grouped, extra->havingQual)) == NULL)
		return;

	foreach (cell, IsA(rows, AppendPath) ? ((AppendPath *) rows)->subpaths : list_make1(rows))
	{
		if ((states = states_path(root, input, lfirst(cell), grouped, target, groups)) == NULL)
			return;
		parts = lappend(parts, states);
	}
	if (IsA(rows, AppendPath))
	{
		states = (Path *) create_append_path(root, grouped, parts, NIL, NIL, NULL, 0, false, -1);
		states->pathtarget = states_of(root, target);
	}
	grouped->pathlist = list_make1(aggregate_path(root, grouped, states, grouped->reltarget, AGGSPLIT_FINAL_DESERIAL,
												  (List *) extra->havingQual, groups));
}

static void
on_upper_paths(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input, RelOptInfo *output, void *extra)
{
	Query *parse = root->parse;

	if (next_upper_paths)
		next_upper_paths(root, stage, input, output, extra);

	/* A pseudoconstant condition sits above the table's scan, and so would be lost. */
	if (stage != UPPERREL_GROUP_AGG || input->reloptkind != RELOPT_BASEREL || input->rtekind != RTE_RELATION ||
		root->hasPseudoConstantQuals)
		return;
	if (parse->groupingSets != NIL || root->hasNonPartialAggs || root->hasNonSerialAggs ||
		!grouping_is_hashable(parse->groupClause) ||
		(tippy_group_clause(root) == NIL && (parse->groupClause != NIL || !parse->hasAggs)))
		return;
	push_aggregates(root, input, output, extra);
}

void
tippy_aggregate_init(void)
{
	next_upper_paths = create_upper_paths_hook;
	create_upper_paths_hook = on_upper_paths;
}
