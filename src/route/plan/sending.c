/*
 * sending.c
 *	  Put a whole statement in a form that other nodes can run.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "keys/home.h"
#include "repl/shared.h"
#include "route/access/ship.h"
#include "route/access/triggers.h"
#include "route/exec/execute.h"
#include "route/plan/sending.h"
#include "route/unique/unique.h"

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

TippyAccess *
tippy_sending_form(Query *query)
{
	return query->commandType == CMD_INSERT ? ship_insertion(query) : ship_statement(query);
}

static bool
checks_stay_here(Relation rel)
{
	TupleConstr *constraints = RelationGetDescr(rel)->constr;

	for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
		if (!tippy_ship_definition(stringToNode(constraints->check[i].ccbin)))
			return true;
	return false;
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

	if (modify->operation != CMD_DELETE && checks_stay_here(rel))
		needs |= TIPPY_NEEDS_COORDINATOR;
	if (modify->onConflictAction != ONCONFLICT_NONE && !tippy_unique_arbiters_stay_home(rel, modify->arbiterIndexes))
		needs |= TIPPY_NEEDS_COORDINATOR;
	if (modify->onConflictAction == ONCONFLICT_UPDATE)
		needs |= update_needs(plan, rel, modify->onConflictCols);
	table_close(rel, NoLock);
	return needs;
}

int
tippy_sending_needs(PlannedStmt *plan)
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

static Node *
row_of(List *values)
{
	RowExpr *row = makeNode(RowExpr);

	row->args = values;
	row->row_typeid = RECORDOID;
	row->row_format = COERCE_EXPLICIT_CALL;
	row->location = -1;
	return (Node *) row;
}

/* Would a change of this column involve other nodes than the row's? */
static bool
is_touchy(PlannedStmt *plan, Relation rel, AttrNumber column)
{
	return (update_needs(plan, rel, list_make1_int(column)) & TIPPY_NEEDS_COORDINATOR) ||
		   tippy_unique_crosses_nodes(rel, bms_make_singleton(column - FirstLowInvalidHeapAttributeNumber));
}

static bool
assigns_touchy(PlannedStmt *plan, Relation rel, const Query *query)
{
	ListCell *cell;

	foreach (cell, query->targetList)
		if (is_touchy(plan, rel, lfirst_node(TargetEntry, cell)->resno))
			return true;
	return false;
}

/* Turn the touchy assignments into a condition; false if there are no others. */
static bool
require_unchanged(PlannedStmt *plan, Relation rel, Query *query)
{
	List *columns = NIL;
	List *values = NIL;
	ListCell *cell;

	foreach (cell, query->targetList)
	{
		TargetEntry *entry = lfirst(cell);
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(rel), entry->resno - 1);
		Node *value = (Node *) entry->expr;

		if (!is_touchy(plan, rel, entry->resno))
			continue;
		if ((!IsA(value, Var) && contain_var_clause(value)) || contain_volatile_functions(value) ||
			exprType(value) != column->atttypid)
			return false;
		columns =
			lappend(columns, makeVar(1, entry->resno, column->atttypid, column->atttypmod, column->attcollation, 0));
		values = lappend(values, value);
		query->targetList = foreach_delete_current(query->targetList, cell);
	}
	query->jointree->quals =
		make_and_qual(query->jointree->quals,
					  (Node *) makeFuncExpr(F_RECORD_IMAGE_EQ, BOOLOID, list_make2(row_of(columns), row_of(values)),
											InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
	return query->targetList != NIL;
}

TippyAccess *
tippy_sending_attempt(PlannedStmt *plan, const TippyAccess *update)
{
	Relation rel = table_open(update->table, NoLock);
	TippyAccess *attempt = memcpy(palloc(sizeof(TippyAccess)), update, sizeof(TippyAccess));
	bool possible = list_length(update->query->targetList) > 1 && !rel->rd_rel->relhassubclass &&
					!(rel->rd_att->constr && rel->rd_att->constr->has_generated_stored) && !checks_stay_here(rel) &&
					assigns_touchy(plan, rel, update->query);
	List *assigned = NIL;
	ListCell *cell;

	if (possible)
	{
		attempt->query = copyObject(update->query);
		possible = require_unchanged(plan, rel, attempt->query);
	}
	foreach (cell, possible ? attempt->query->targetList : NIL)
		assigned = lappend_int(assigned, lfirst_node(TargetEntry, cell)->resno);
	if (possible)
		attempt->needs = update_needs(plan, rel, assigned);
	table_close(rel, NoLock);
	return possible ? attempt : NULL;
}
