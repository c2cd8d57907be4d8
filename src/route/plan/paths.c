/*
 * paths.c
 *	  Replace the planner's paths for a shared table.
 *
 * The access method shows only this node's primary rows, so the best local path
 * goes under a Tippy Scan that adds the other primaries' rows.  So does each path
 * for the inner side of a join, which then asks once for every outer row.
 */
#include "postgres.h"

#include "nodes/extensible.h"
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/restrictinfo.h"

#include "common/compat.h"
#include "repl/shared.h"
#include "route/exec/execute.h"
#include "route/exec/scan.h"
#include "route/plan/paths.h"
#include "route/plan/planner.h"

/* Enough to keep a scan of every node off the inner side of a loop. */
#define ROUND_TRIP_COST 100.0
#define FAR_ROW_COST 0.02

/*
 * For each outer row of a join: a far node plans and runs a query, or every node
 * does.  For a partition, which prefetch.c cannot serve, there is a wait as well.
 */
#define KEYED_LOOP_COST 4.0
#define LOOP_COST 12.0
#define WAITING_LOOP_COST 1000.0

static get_relation_info_hook_type next_relation_info;
static set_rel_pathlist_hook_type next_pathlist;

/* An index cannot tell a copy from a primary row, so every scan visits the table. */
static void
forget_visibility(PlannerInfo *root, Oid relid, bool inherited, RelOptInfo *rel)
{
	if (next_relation_info)
		next_relation_info(root, relid, inherited, rel);
	if (!inherited && tippy_is_shared_relid(relid))
		rel->allvisfrac = 0;
}

static Plan *
plan_table_scan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses, List *children)
{
	TippyTableScan *scan = linitial(path->custom_private);
	List *quals = list_difference_ptr(extract_actual_clauses(clauses, false), scan->far_quals);
	Plan *child = linitial(children);
	CustomScan *plan;

	/* The scan applies these to every row, so the local one need not. */
	while (outerPlan(child) != NULL && IsA(child, Result))
		child = outerPlan(child);
	child->qual = list_difference(child->qual, quals);

	plan = tippy_scan_plan(tlist, children,
						   scan->current_of ?
							   TIPPY_SCAN_CURRENT_OF :
							   tippy_planner_add_access(tippy_finish_access(&scan->access, &scan->shipping)),
						   scan->columns);
	plan->scan.scanrelid = rel->relid;
	plan->scan.plan.qual = quals;

	/* The planner replaces the outer side's columns in these by parameters. */
	if (scan->current_of)
		plan->custom_exprs = list_make1(copyObject(scan->current_of));
	else if (path->path.param_info && scan->access.late)
		plan->custom_exprs = copyObject(tippy_access_expressions(&scan->access));
	return &plan->scan.plan;
}

static const CustomPathMethods table_scan_methods = {.CustomName = TIPPY_SCAN_NAME, .PlanCustomPath = plan_table_scan};

CustomPath *
tippy_scan_path(RelOptInfo *rel, PathTarget *target, Path *local, bool by_key, const CustomPathMethods *methods)
{
	CustomPath *path = makeNode(CustomPath);
	Cost far_cost = by_key ? 0 : ROUND_TRIP_COST;

	if (!bms_is_subset(PATH_REQ_OUTER(local), rel->lateral_relids))
		far_cost = rel->reloptkind != RELOPT_BASEREL ? WAITING_LOOP_COST : by_key ? KEYED_LOOP_COST : LOOP_COST;

	path->path.pathtype = T_CustomScan;
	path->path.parent = rel;
	path->path.pathtarget = target;
	path->path.param_info = local->param_info;
	path->path.rows = local->rows;
	path->path.startup_cost = local->startup_cost + far_cost;
	path->path.total_cost = local->total_cost + far_cost + local->rows * FAR_ROW_COST;
	path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	path->custom_paths = list_make1(local);
	path->methods = methods;
	return path;
}

static Path *
table_scan_path(PlannerInfo *root, RelOptInfo *rel, Path *local)
{
	TippyTableScan *scan;
	CustomPath *path;

	/* A sample that could differ on a second pass. */
	if (IsA(local, MaterialPath))
		return (Path *) create_material_path(rel, table_scan_path(root, rel, ((MaterialPath *) local)->subpath));

	scan = tippy_describe_scan(root, rel, local, tippy_planner_wants_tids(root));
	path = tippy_scan_path(rel, rel->reltarget, scan->local, scan->access.home != NULL || scan->access.key != NIL,
						   &table_scan_methods);
	path->custom_private = list_make1(scan);
	return &path->path;
}

TippyTableScan *
tippy_table_scan_of(Path *path)
{
	if (IsA(path, ProjectionPath))
		path = ((ProjectionPath *) path)->subpath;
	if (!IsA(path, CustomPath) || ((CustomPath *) path)->methods != &table_scan_methods)
		return NULL;
	return linitial(((CustomPath *) path)->custom_private);
}

/* A partitionwise join would translate a path's outer columns, but not those of its scan. */
static List *
join_paths(PlannerInfo *root, RelOptInfo *rel)
{
	List *paths = NIL;
	ListCell *cell;

	foreach (cell, enable_partitionwise_join ? NIL : rel->pathlist)
	{
		Path *path = lfirst(cell);

		if (bms_is_subset(PATH_REQ_OUTER(path), rel->lateral_relids) || path->pathtype == T_TidScan)
			continue;
		path = table_scan_path(root, rel, path);
		if (tippy_table_scan_of(path)->joins_far)
			paths = lappend(paths, path);
	}
	return paths;
}

static void
route_table(PlannerInfo *root, RelOptInfo *rel, Index index, RangeTblEntry *rte)
{
	List *paths;
	ListCell *cell;

	if (next_pathlist)
		next_pathlist(root, rel, index, rte);
	if (rte->rtekind != RTE_RELATION || rte->inh || IS_DUMMY_REL(rel) || !tippy_is_shared_relid(rte->relid))
		return;

	rel->consider_parallel = false;
	rel->partial_pathlist = NIL;
	foreach (cell, rel->pathlist)
	{
		Path *path = lfirst(cell);

		path->parallel_safe = false;
		if (path->pathtype == T_IndexOnlyScan)
			path->pathtype = T_IndexScan;
	}
	if (tippy_wants_local_rows(rte))
		return;

	paths = list_make1(table_scan_path(
		root, rel, get_cheapest_path_for_pathkeys(rel->pathlist, NIL, rel->lateral_relids, TOTAL_COST, false)));
	paths = list_concat(paths, join_paths(root, rel));
	rel->pathlist = NIL;
	foreach (cell, paths)
		add_path(rel, lfirst(cell));
}

void
tippy_paths_init(void)
{
	next_relation_info = get_relation_info_hook;
	get_relation_info_hook = forget_visibility;
	next_pathlist = set_rel_pathlist_hook;
	set_rel_pathlist_hook = route_table;
}
