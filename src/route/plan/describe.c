/*
 * describe.c
 *	  Make the query by which a scan asks other nodes for their rows.
 *
 * Where it can, that is a query that the caller could have run there, under that
 * node's own checks.  Otherwise it is vouched for (see claims.h), and row
 * security is among the conditions that are sent or kept.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/heap.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/appendinfo.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "keys/home.h"
#include "route/plan/describe.h"

#define ATTRIBUTE_BIT(number) ((number) -FirstLowInvalidHeapAttributeNumber)

/* A Var here is a column of the outer side of a join. */
static bool
needs_running_plan(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, Param))
		return ((Param *) node)->paramkind == PARAM_EXEC;
	return IsA(node, Var) || expression_tree_walker(node, needs_running_plan, NULL);
}

List *
tippy_finish_access(TippyAccess *access, const TippyShipping *shipping)
{
	access->params = shipping->params;
	access->late = needs_running_plan((Node *) tippy_access_expressions(access), NULL);
	return tippy_access_pack(access);
}

static bool
inherits(PlannerInfo *root, RelOptInfo *rel)
{
	return rel->reloptkind == RELOPT_OTHER_MEMBER_REL && OidIsValid(root->append_rel_array[rel->relid]->parent_reloid);
}

Node *
tippy_for_child(PlannerInfo *root, RelOptInfo *rel, Node *expression)
{
	return rel->reloptkind == RELOPT_BASEREL ? expression : tippy_adjust_for_child(root, expression, rel);
}

static bool
is_column(Node *node, Index relid, AttrNumber column)
{
	while (IsA(node, RelabelType))
		node = (Node *) ((RelabelType *) node)->arg;
	return IsA(node, Var) && ((Var *) node)->varno == relid && ((Var *) node)->varattno == column;
}

/* Is it the same for all the table's rows, and can it be evaluated apart from the plan? */
static bool
is_value(Node *node, Index relid)
{
	ListCell *cell;

	foreach (cell, pull_var_clause(node, PVC_INCLUDE_PLACEHOLDERS))
		if (!IsA(lfirst(cell), Var) || lfirst_node(Var, cell)->varno == relid)
			return false;
	return !contain_volatile_functions(node) && !contain_subplans(node);
}

/* If the clause is "home = value" or "home = ANY (values)", the latter. */
static Expr *
home_value(Expr *clause, Index relid, AttrNumber home)
{
	Node *value = NULL;

	if (IsA(clause, OpExpr) && tippy_home_equality(get_opcode(((OpExpr *) clause)->opno)))
	{
		if (is_column(get_leftop(clause), relid, home))
			value = get_rightop(clause);
		else if (is_column(get_rightop(clause), relid, home))
			value = get_leftop(clause);
	}
	else if (IsA(clause, ScalarArrayOpExpr))
	{
		ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) clause;

		if (any->useOr && tippy_home_equality(get_opcode(any->opno)) && is_column(linitial(any->args), relid, home))
			value = lsecond(any->args);
	}

	if (value == NULL || !is_value(value, relid))
		return NULL;
	value = copyObject(value);
	fix_opfuncids(value);
	return (Expr *) value;
}

/* Add to the key the value to which a condition sets this column of the index, if one does. */
static bool
add_key_column(TippyTableScan *scan, IndexOptInfo *index, int column, List *conditions)
{
	ListCell *cell;

	foreach (cell, conditions)
	{
		OpExpr *clause = (OpExpr *) lfirst_node(RestrictInfo, cell)->clause;
		Oid types[2];

		if (!is_opclause(clause) || list_length(clause->args) != 2 ||
			get_op_opfamily_strategy(clause->opno, index->opfamily[column]) != BTEqualStrategyNumber ||
			(OidIsValid(index->indexcollations[column]) && clause->inputcollid != index->indexcollations[column]))
			continue;

		op_input_types(clause->opno, &types[0], &types[1]);
		for (int side = 0; side < 2; side++)
		{
			Node *value = copyObjectImpl(list_nth(clause->args, side));

			if (!match_index_to_operand(list_nth(clause->args, 1 - side), column, index) ||
				!is_value(value, scan->shipping.relid) || !tippy_ship_carries(exprType(value)) ||
				!OidIsValid(get_opfamily_member(index->opfamily[column], index->opcintype[column], types[side],
												BTEqualStrategyNumber)))
				continue;
			fix_opfuncids(value);
			scan->access.key = lappend(scan->access.key, value);
			scan->access.key_types = lappend_oid(scan->access.key_types, types[side]);
			return true;
		}
	}
	return false;
}

static void
choose_key(RelOptInfo *rel, TippyTableScan *scan, List *conditions)
{
	ListCell *cell;

	foreach (cell, rel->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);
		int column = 0;

		if (!index->unique || !index->immediate || (index->indpred != NIL && !index->predOK))
			continue;
		while (column < index->nkeycolumns && add_key_column(scan, index, column, conditions))
			column++;
		if (column == index->nkeycolumns)
		{
			scan->access.key_index = index->indexoid;
			return;
		}
		scan->access.key = scan->access.key_types = NIL;
	}
}

static Expr *
sample_argument(TippyTableScan *scan, Expr *argument)
{
	if (!is_value((Node *) argument, scan->shipping.relid))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot send this argument of TABLESAMPLE to other nodes"),
						errhint("Compute it first, and pass it as a parameter.")));
	return tippy_ship_parameter(&scan->shipping, argument);
}

/* The built-in methods take a share of the rows, which each node can take of its own. */
static TableSampleClause *
ship_sample(TippyTableScan *scan, TableSampleClause *sample)
{
	if (sample->tsmhandler >= FirstGenbkiObjectId)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("tablesample method %s cannot sample a table that spans nodes",
							   get_func_name(sample->tsmhandler)),
						errhint("Use SYSTEM or BERNOULLI.")));

	sample = copyObject(sample);
	sample->args = list_make1(sample_argument(scan, linitial(sample->args)));
	if (sample->repeatable)
		sample->repeatable = sample_argument(scan, sample->repeatable);
	return sample;
}

static Query *
empty_query(TippyTableScan *scan, RangeTblEntry *original)
{
	Query *query = makeNode(Query);
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	RangeTblRef *reference = makeNode(RangeTblRef);

	rte->rtekind = RTE_RELATION;
	rte->relid = original->relid;
	rte->relkind = original->relkind;
	rte->rellockmode = AccessShareLock;
	rte->tablesample = original->tablesample ? ship_sample(scan, original->tablesample) : NULL;
	rte->eref = makeAlias(get_rel_name(original->relid), NIL);
	rte->inFromCl = true;
	reference->rtindex = 1;

	query->commandType = CMD_SELECT;
	query->rtable = list_make1(rte);
	query->jointree = makeFromExpr(list_make1(reference), NULL);
	return query;
}

/* The far node orders what it gets by cost, so nothing that could leak a row may go along with a policy. */
static Expr *
ship_condition(TippyTableScan *scan, RelOptInfo *rel, RestrictInfo *info)
{
	if (scan->access.vouched && !restriction_is_securely_promotable(info, rel))
		return NULL;
	return tippy_ship_expression(&scan->shipping, info->clause);
}

/* Sort the conditions into those that other nodes apply and the rest. */
static void
divide_conditions(PlannerInfo *root, RelOptInfo *rel, TippyTableScan *scan, List *conditions, AttrNumber home)
{
	int policy_levels = scan->access.vouched ? 0 : list_length(planner_rt_fetch(rel->relid, root)->securityQuals);
	List *shipped = NIL;
	ListCell *cell;

	foreach (cell, conditions)
	{
		RestrictInfo *info = lfirst(cell);
		Expr *qual;

		if (info->pseudoconstant)
			continue;
		if (home != InvalidAttrNumber &&
			(scan->access.home == NULL || needs_running_plan((Node *) scan->access.home, NULL)) &&
			(qual = home_value(info->clause, rel->relid, home)) != NULL)
			scan->access.home = qual;

		if (info->clause == scan->current_of || info->security_level < policy_levels)
			scan->far_quals = lappend(scan->far_quals, info->clause);
		else if (scan->current_of == NULL && (qual = ship_condition(scan, rel, info)) != NULL)
		{
			scan->far_quals = lappend(scan->far_quals, info->clause);
			scan->joins_far |= !bms_is_subset(info->clause_relids, rel->relids);
			shipped = lappend(shipped, qual);
		}
		else
			scan->kept_quals = lappend(scan->kept_quals, info->clause);
	}
	if (shipped != NIL)
		scan->access.query->jointree->quals = (Node *) make_ands_explicit(shipped);
}

/* The attributes that these and the plan above need, as pull_varattnos() gives them. */
static Bitmapset *
needed_attributes(RelOptInfo *rel, List *quals)
{
	Bitmapset *attributes = NULL;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &attributes);
	pull_varattnos((Node *) quals, rel->relid, &attributes);
	return bms_del_member(attributes, ATTRIBUTE_BIT(TableOidAttributeNumber));
}

static bool
has_system_column(const Bitmapset *attributes)
{
	return !bms_is_empty(attributes) && bms_next_member(attributes, -1) < ATTRIBUTE_BIT(0);
}

static void
add_column(TippyTableScan *scan, PathTarget *target, const FormData_pg_attribute *column)
{
	Var *here = makeVar((int) scan->shipping.relid, column->attnum, column->atttypid, column->atttypmod,
						column->attcollation, 0);
	Var *there = copyObject(here);
	Query *query = scan->access.query;

	there->varno = there->varnosyn = 1;
	scan->columns = lappend_int(scan->columns, column->attnum);
	add_column_to_pathtarget(target, (Expr *) here, 0);
	query->targetList = lappend(query->targetList, makeTargetEntry((Expr *) there, list_length(scan->columns),
																   pstrdup(NameStr(column->attname)), false));
}

/* Have the local path and the far query return the same plain columns. */
static void
choose_columns(TippyTableScan *scan, Relation table, const Bitmapset *attributes)
{
	bool whole_row = bms_is_member(ATTRIBUTE_BIT(0), attributes);
	PathTarget *target = create_empty_pathtarget();

	for (AttrNumber number = 1; number <= RelationGetNumberOfAttributes(table); number++)
		if (!TupleDescAttr(RelationGetDescr(table), number - 1)->attisdropped &&
			(whole_row || bms_is_member(ATTRIBUTE_BIT(number), attributes)))
			add_column(scan, target, TupleDescAttr(RelationGetDescr(table), number - 1));
	for (AttrNumber number = -1; number > FirstLowInvalidHeapAttributeNumber; number--)
		if (bms_is_member(ATTRIBUTE_BIT(number), attributes))
			add_column(scan, target, SystemAttributeDefinition(number));

	target->width = scan->local->pathtarget->width;
	scan->local->pathtarget = target;
}

/* Does LIMIT count this table's rows, or those of all the partitions that it is one of? */
static bool
limit_applies(PlannerInfo *root, RelOptInfo *rel)
{
	Query *parse = root->parse;

	if (parse->groupClause || parse->groupingSets || parse->distinctClause || parse->hasAggs || parse->hasWindowFuncs ||
		parse->hasTargetSRFs || root->hasHavingQual || parse->rowMarks != NIL)
		return false;
	return parse->limitCount != NULL && parse->limitOption != LIMIT_OPTION_WITH_TIES &&
		   is_value((Node *) list_make2(parse->limitCount, parse->limitOffset), rel->relid) &&
		   bms_equal(root->all_baserels, inherits(root, rel) ? rel->top_parent_relids : rel->relids);
}

/* GREATEST or LEAST, which also gives the bound in place of NULL. */
static Node *
bounded(Node *count, MinMaxOp op, int64 bound)
{
	MinMaxExpr *expression = makeNode(MinMaxExpr);

	expression->minmaxtype = INT8OID;
	expression->op = op;
	expression->args =
		list_make2(count, makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(bound), false, true));
	expression->location = -1;
	return (Node *) expression;
}

/* LIMIT plus OFFSET, without overflow. */
static Node *
rows_wanted(PlannerInfo *root)
{
	Query *parse = root->parse;
	Node *count = copyObject(parse->limitCount);

	if (parse->limitOffset == NULL)
		return count;
	return eval_const_expressions(
		root, (Node *) makeFuncExpr(F_INT8PL, INT8OID,
									list_make2(bounded(count, IS_LEAST, PG_INT64_MAX / 2),
											   bounded(bounded(copyObject(parse->limitOffset), IS_GREATEST, 0),
													   IS_LEAST, PG_INT64_MAX / 2)),
									InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
}

/* The planner's guess for a LIMIT that it does not know is a tenth. */
static double
fraction_wanted(PlannerInfo *root, RelOptInfo *rel)
{
	return root->limit_tuples > 0 ? Min(root->limit_tuples / Max(rel->rows, 1), 1) : 0.1;
}

/*
 * With ORDER BY and LIMIT over this table alone, each node need only return its
 * own first rows; the plan above sorts those and keeps the first of all.
 */
static bool
push_limit(PlannerInfo *root, RelOptInfo *rel, TippyTableScan *scan, List **keys)
{
	TippyShipping shipping = scan->shipping;
	Query *query = scan->access.query;
	ListCell *cell;

	if (!limit_applies(root, rel) || scan->kept_quals != NIL || contain_volatile_functions((Node *) scan->far_quals))
		return false;

	shipping.params = list_copy(shipping.params);
	foreach (cell, root->parse->sortClause)
	{
		TargetEntry *entry = flatCopyTargetEntry(get_sortgroupclause_tle(lfirst(cell), root->processed_tlist));

		entry->expr = (Expr *) tippy_for_child(root, rel, (Node *) entry->expr);
		if (contain_volatile_functions((Node *) entry->expr) ||
			(entry->expr = tippy_ship_expression(&shipping, entry->expr)) == NULL)
			return false;
		entry->resjunk = true;
		entry->resname = NULL;
		*keys = lappend(*keys, entry);
	}

	query->limitCount = rows_wanted(root);
	if (!IsA(query->limitCount, Const))
		query->limitCount = (Node *) tippy_ship_parameter(&shipping, (Expr *) query->limitCount);
	scan->shipping = shipping;
	query->sortClause = copyObject(root->parse->sortClause);
	query->limitOption = LIMIT_OPTION_COUNT;
	return true;
}

/* The cheapest way to this node's first rows, if not sorting them all. */
static Path *
ordered_path(PlannerInfo *root, RelOptInfo *rel, Path *cheapest)
{
	double fraction = fraction_wanted(root, rel);
	Path *ordered = get_cheapest_fractional_path_for_pathkeys(rel->pathlist, root->sort_pathkeys, NULL, fraction);

	if (ordered == NULL || IsA(ordered, MaterialPath) ||
		ordered->startup_cost + fraction * (ordered->total_cost - ordered->startup_cost) > cheapest->total_cost)
		return NULL;
	return ordered;
}

static void
choose_rows(PlannerInfo *root, RelOptInfo *rel, TippyTableScan *scan, Relation table, const Bitmapset *attributes)
{
	Query *query = scan->access.query;
	List *sort_keys = NIL;
	bool limited = scan->local->param_info == NULL && push_limit(root, rel, scan, &sort_keys);
	Path *ordered = limited ? ordered_path(root, rel, scan->local) : NULL;
	ListCell *cell;

	if (ordered)
		scan->local = ordered;
	choose_columns(scan, table, attributes);
	foreach (cell, limited ? sort_keys : NIL)
	{
		query->targetList = lappend(query->targetList, lfirst(cell));
		lfirst_node(TargetEntry, cell)->resno = (AttrNumber) list_length(query->targetList);
	}
	if (ordered)
		scan->local = (Path *) create_limit_path(root, rel, ordered, NULL, rows_wanted(root), LIMIT_OPTION_COUNT, 0,
												 (int64) clamp_row_est(fraction_wanted(root, rel) * rel->rows));
}

TippyTableScan *
tippy_describe_scan(PlannerInfo *root, RelOptInfo *rel, Path *local, bool with_tids)
{
	RangeTblEntry *rte = planner_rt_fetch(rel->relid, root);
	Relation table = table_open(rte->relid, NoLock);
	List *conditions =
		list_concat_copy(rel->baserestrictinfo, local->param_info ? local->param_info->ppi_clauses : NIL);
	TippyTableScan *scan = palloc0(sizeof(TippyTableScan));
	Bitmapset *attributes;
	ListCell *cell;

	foreach (cell, conditions)
		if (IsA(lfirst_node(RestrictInfo, cell)->clause, CurrentOfExpr))
			scan->current_of = lfirst_node(RestrictInfo, cell)->clause;

	scan->local = local;
	scan->shipping.relid = rel->relid;
	tippy_ship_learn_types(&scan->shipping, rte->relid);
	scan->access = (TippyAccess){.kind = TIPPY_ACCESS_SCAN, .table = rte->relid, .check_as = rel->userid};
	scan->access.query = empty_query(scan, rte);
	scan->access.vouched = with_tids || inherits(root, rel) || has_system_column(needed_attributes(rel, NIL)) ||
						   !tippy_ship_policies(rte->relid, rel->userid);
	divide_conditions(root, rel, scan, conditions, tippy_home_of(table));
	choose_key(rel, scan, conditions);

	attributes = needed_attributes(rel, scan->kept_quals);
	if (with_tids)
		attributes = bms_add_member(attributes, ATTRIBUTE_BIT(SelfItemPointerAttributeNumber));
	choose_rows(root, rel, scan, table, attributes);
	table_close(table, NoLock);
	return scan;
}
