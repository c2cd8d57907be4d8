/*
 * paths.c
 *	  Replace the planner's paths for a shared table.
 *
 * The access method shows only this node's primary rows, so the best local path
 * goes under a Tippy Scan that adds the other primaries' rows.  Where the plan
 * needs the rows themselves, to change or lock them, it keeps its local paths,
 * and a guard makes sure at run time that no far row is being passed over.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "nodes/extensible.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "parser/parse_relation.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "am/am.h"
#include "common/compat.h"
#include "route/execute.h"
#include "route/paths.h"
#include "route/planner.h"
#include "route/scan.h"

/* Enough to keep a scan of every node off the inner side of a loop. */
#define ROUND_TRIP_COST 100.0
#define FAR_ROW_COST 0.02

static get_relation_info_hook_type next_relation_info;
static set_rel_pathlist_hook_type next_pathlist;

static Plan *plan_table_scan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
							 List *children);

static const CustomPathMethods table_scan_methods = {.CustomName = TIPPY_SCAN_NAME, .PlanCustomPath = plan_table_scan};

/* An index cannot tell a copy from a primary row, so every scan visits the table. */
static void
forget_visibility(PlannerInfo *root, Oid relid, bool inherited, RelOptInfo *rel)
{
	if (next_relation_info)
		next_relation_info(root, relid, inherited, rel);
	if (tippy_is_shared_relid(relid))
		rel->allvisfrac = 0;
}

static bool
needs_running_plan(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, Param))
		return ((Param *) node)->paramkind == PARAM_EXEC;
	return expression_tree_walker(node, needs_running_plan, NULL);
}

List *
tippy_finish_access(TippyAccess *access, const TippyShipping *shipping)
{
	access->params = shipping->params;
	access->late = needs_running_plan((Node *) access->home, NULL) || needs_running_plan((Node *) access->params, NULL);
	return tippy_access_pack(access);
}

static bool
is_column(Node *node, Index relid, AttrNumber column)
{
	while (IsA(node, RelabelType))
		node = (Node *) ((RelabelType *) node)->arg;
	return IsA(node, Var) && ((Var *) node)->varno == relid && ((Var *) node)->varattno == column;
}

/* If the clause is "home = value" or "home = ANY (values)", the latter. */
static Expr *
home_value(Expr *clause, Index relid, AttrNumber home)
{
	Node *value = NULL;

	if (IsA(clause, OpExpr) && get_opcode(((OpExpr *) clause)->opno) == F_UUID_EQ)
	{
		if (is_column(get_leftop(clause), relid, home))
			value = get_rightop(clause);
		else if (is_column(get_rightop(clause), relid, home))
			value = get_leftop(clause);
	}
	else if (IsA(clause, ScalarArrayOpExpr))
	{
		ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) clause;

		if (any->useOr && get_opcode(any->opno) == F_UUID_EQ && is_column(linitial(any->args), relid, home))
			value = lsecond(any->args);
	}

	if (value == NULL || contain_var_clause(value) || contain_volatile_functions(value) || contain_subplans(value))
		return NULL;
	value = copyObject(value);
	fix_opfuncids(value);
	return (Expr *) value;
}

static Query *
empty_query(RangeTblEntry *original)
{
	Query *query = makeNode(Query);
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	RangeTblRef *reference = makeNode(RangeTblRef);

	rte->rtekind = RTE_RELATION;
	rte->relid = original->relid;
	rte->relkind = original->relkind;
	rte->rellockmode = AccessShareLock;
	rte->eref = makeAlias(get_rel_name(original->relid), NIL);
	rte->inFromCl = true;
	reference->rtindex = 1;

	query->commandType = CMD_SELECT;
	query->rtable = list_make1(rte);
	query->jointree = makeFromExpr(list_make1(reference), NULL);
	return query;
}

/*
 * Sort the table's conditions into those that other nodes apply and the rest.
 * A guard is checked once, before the plan runs, and only widens by leaving a
 * condition out.
 */
static TippyTableScan *
describe_scan(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte, TippyAccessKind kind)
{
	TippyTableScan *scan = palloc0(sizeof(TippyTableScan));
	Relation table = table_open(rte->relid, NoLock);
	AttrNumber home = tippy_home_column(table);
	List *shipped = NIL;
	ListCell *cell;

	table_close(table, NoLock);
	scan->access = (TippyAccess){.kind = kind, .table = rte->relid, .check_as = rel->userid, .query = empty_query(rte)};
	scan->shipping.relid = rel->relid;
	tippy_ship_learn_types(&scan->shipping, rte->relid);

	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		Expr *qual;

		if (info->pseudoconstant || (kind == TIPPY_ACCESS_GUARD && (needs_running_plan((Node *) info->clause, NULL) ||
																	contain_volatile_functions((Node *) info))))
			continue;

		if (home != InvalidAttrNumber &&
			(scan->access.home == NULL || needs_running_plan((Node *) scan->access.home, NULL)) &&
			(qual = home_value(info->clause, rel->relid, home)) != NULL)
			scan->access.home = qual;

		/* Policies are each node's to apply; they may read columns that the role may not. */
		if (info->security_level < list_length(rte->securityQuals))
			scan->far_quals = lappend(scan->far_quals, info->clause);
		else if ((qual = tippy_ship_expression(&scan->shipping, info->clause)) != NULL)
		{
			scan->far_quals = lappend(scan->far_quals, info->clause);
			shipped = lappend(shipped, qual);
		}
		else
			scan->kept_quals = lappend(scan->kept_quals, info->clause);
	}
	if (shipped != NIL)
		scan->access.query->jointree->quals = (Node *) make_ands_explicit(shipped);
	return scan;
}

static void
set_limit(Query *query, int64 count)
{
	query->limitCount = (Node *) makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(count), false, true);
	query->limitOption = LIMIT_OPTION_COUNT;
}

static void
add_guard(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte)
{
	TippyTableScan *scan = describe_scan(root, rel, rte, TIPPY_ACCESS_GUARD);

	set_limit(scan->access.query, 1);

	/* Policies might hide from a SELECT a row that this statement would change. */
	if (rte->securityQuals != NIL)
		scan->access.query = NULL;
	(void) tippy_planner_add_access(tippy_finish_access(&scan->access, &scan->shipping));
}

/* The attributes that the plan above needs, offset as pull_varattnos() does. */
static Bitmapset *
needed_attributes(RelOptInfo *rel, List *quals, ParamPathInfo *params)
{
	Bitmapset *attributes = NULL;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &attributes);
	pull_varattnos((Node *) quals, rel->relid, &attributes);
	if (params)
		pull_varattnos((Node *) extract_actual_clauses(params->ppi_clauses, false), rel->relid, &attributes);
	return bms_del_member(attributes, TableOidAttributeNumber - FirstLowInvalidHeapAttributeNumber);
}

/* Have the local path and the far query return the same plain columns. */
static void
choose_columns(TippyTableScan *scan, Index relid, Bitmapset *attributes)
{
	Relation table = table_open(scan->access.table, NoLock);
	bool whole_row = bms_is_member(-FirstLowInvalidHeapAttributeNumber, attributes);
	Query *query = scan->access.query;
	PathTarget *target = create_empty_pathtarget();

	for (AttrNumber number = 1; number <= RelationGetNumberOfAttributes(table); number++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), number - 1);
		Var *var;

		if (column->attisdropped ||
			(!whole_row && !bms_is_member(number - FirstLowInvalidHeapAttributeNumber, attributes)))
			continue;
		scan->columns = lappend_int(scan->columns, number);
		var = makeVar((int) relid, number, column->atttypid, column->atttypmod, column->attcollation, 0);
		add_column_to_pathtarget(target, (Expr *) var, 0);
		var = makeVar(1, number, column->atttypid, column->atttypmod, column->attcollation, 0);
		query->targetList = lappend(query->targetList, makeTargetEntry((Expr *) var, list_length(scan->columns),
																	   pstrdup(NameStr(column->attname)), false));
	}
	table_close(table, NoLock);
	target->width = scan->local->pathtarget->width;
	scan->local->pathtarget = target;
}

static bool
is_constant_or_absent(Node *node)
{
	return node == NULL || IsA(node, Const);
}

/*
 * With ORDER BY and LIMIT over this table alone, each node need only return its
 * own first rows; the plan above sorts those and keeps the first of all.
 */
static bool
push_limit(PlannerInfo *root, RelOptInfo *rel, TippyTableScan *scan)
{
	Query *parse = root->parse;
	TippyShipping shipping = scan->shipping;
	List *keys = NIL;
	ListCell *cell;

	if (root->limit_tuples <= 0 || !is_constant_or_absent(parse->limitCount) ||
		!is_constant_or_absent(parse->limitOffset) || parse->limitOption == LIMIT_OPTION_WITH_TIES ||
		rel->reloptkind != RELOPT_BASEREL || !bms_equal(root->all_baserels, rel->relids) || scan->kept_quals != NIL ||
		contain_volatile_functions((Node *) scan->far_quals))
		return false;

	shipping.params = list_copy(shipping.params);
	foreach (cell, parse->sortClause)
	{
		TargetEntry *entry = flatCopyTargetEntry(get_sortgroupclause_tle(lfirst(cell), root->processed_tlist));

		if (contain_volatile_functions((Node *) entry->expr) ||
			(entry->expr = tippy_ship_expression(&shipping, entry->expr)) == NULL)
			return false;
		entry->resjunk = true;
		entry->resname = NULL;
		keys = lappend(keys, entry);
	}

	scan->shipping = shipping;
	scan->access.query->sortClause = copyObject(parse->sortClause);
	scan->access.query->targetList = keys;
	set_limit(scan->access.query, (int64) root->limit_tuples);
	return true;
}

/* The cheapest way to this node's first rows, if not sorting them all. */
static Path *
ordered_path(PlannerInfo *root, RelOptInfo *rel, Path *cheapest)
{
	double fraction = Min(root->limit_tuples / Max(rel->rows, 1), 1);
	Path *ordered = get_cheapest_fractional_path_for_pathkeys(rel->pathlist, root->sort_pathkeys, NULL, fraction);

	if (ordered == NULL ||
		ordered->startup_cost + fraction * (ordered->total_cost - ordered->startup_cost) > cheapest->total_cost)
		return NULL;
	return ordered;
}

CustomPath *
tippy_scan_path(RelOptInfo *rel, PathTarget *target, Path *local, bool by_key, const CustomPathMethods *methods)
{
	CustomPath *path = makeNode(CustomPath);
	Cost far_cost = by_key ? 0 : ROUND_TRIP_COST;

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

static bool
add_scan(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte)
{
	TippyTableScan *scan = describe_scan(root, rel, rte, TIPPY_ACCESS_SCAN);
	Query *query = scan->access.query;
	Path *ordered = NULL;
	Bitmapset *attributes;
	List *sort_keys;
	CustomPath *path;
	ListCell *cell;

	scan->local = get_cheapest_path_for_pathkeys(rel->pathlist, NIL, rel->lateral_relids, TOTAL_COST, false);
	attributes = needed_attributes(rel, scan->kept_quals, scan->local->param_info);

	/* System columns mean something only where the row is. */
	if (!bms_is_empty(attributes) && bms_next_member(attributes, -1) < -FirstLowInvalidHeapAttributeNumber)
		return false;

	if (push_limit(root, rel, scan) && (ordered = ordered_path(root, rel, scan->local)) != NULL)
		scan->local = ordered;
	sort_keys = query->targetList;
	query->targetList = NIL;
	choose_columns(scan, rel->relid, attributes);
	foreach (cell, sort_keys)
	{
		query->targetList = lappend(query->targetList, lfirst(cell));
		lfirst_node(TargetEntry, cell)->resno = (AttrNumber) list_length(query->targetList);
	}
	if (ordered)
		scan->local = (Path *) create_limit_path(root, rel, ordered, NULL, query->limitCount, LIMIT_OPTION_COUNT, 0,
												 (int64) root->limit_tuples);

	path = tippy_scan_path(rel, rel->reltarget, scan->local, scan->access.home != NULL, &table_scan_methods);
	path->custom_private = list_make1(scan);
	rel->pathlist = list_make1(path);
	return true;
}

TippyTableScan *
tippy_table_scan_of(RelOptInfo *rel)
{
	Path *path = rel->cheapest_total_path;

	if (IsA(path, ProjectionPath))
		path = ((ProjectionPath *) path)->subpath;
	if (!IsA(path, CustomPath) || ((CustomPath *) path)->methods != &table_scan_methods)
		return NULL;
	return linitial(((CustomPath *) path)->custom_private);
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

	plan = tippy_scan_plan(
		tlist, children, tippy_planner_add_access(tippy_finish_access(&scan->access, &scan->shipping)), scan->columns);
	plan->scan.scanrelid = rel->relid;
	plan->scan.plan.qual = quals;
	return &plan->scan.plan;
}

static void
route_table(PlannerInfo *root, RelOptInfo *rel, Index index, RangeTblEntry *rte)
{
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

	if (bms_is_member((int) index, root->all_result_relids) || get_plan_rowmark(root->rowMarks, index) != NULL ||
		rte->tablesample != NULL || !add_scan(root, rel, rte))
		add_guard(root, rel, rte);
}

void
tippy_paths_init(void)
{
	next_relation_info = get_relation_info_hook;
	get_relation_info_hook = forget_visibility;
	next_pathlist = set_rel_pathlist_hook;
	set_rel_pathlist_hook = route_table;
}
