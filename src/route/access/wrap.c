/*
 * wrap.c
 *	  Add nodes to a finished plan, and find them again.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/makefuncs.h"

#include "route/access/wrap.h"

CustomScanMethods tippy_top_methods = {.CustomName = TIPPY_TOP_NAME};

CustomScan *
tippy_wrap_plan(Plan *outer, const CustomScanMethods *methods)
{
	CustomScan *node = makeNode(CustomScan);
	Plan *plan = &node->scan.plan;
	ListCell *cell;

	foreach (cell, outer->targetlist)
	{
		TargetEntry *entry = flatCopyTargetEntry(lfirst(cell));

		/* ModifyTable insists on seeing the NULL that stands for a dropped column. */
		if (!IsA(entry->expr, Const))
			entry->expr = (Expr *) makeVarFromTargetEntry(OUTER_VAR, entry);
		plan->targetlist = lappend(plan->targetlist, entry);
	}
	plan->lefttree = outer;
	plan->startup_cost = outer->startup_cost;
	plan->total_cost = outer->total_cost;
	plan->plan_rows = outer->plan_rows;
	plan->plan_width = outer->plan_width;
	plan->extParam = bms_copy(outer->extParam);
	plan->allParam = bms_copy(outer->allParam);
	node->methods = methods;
	return node;
}

void
tippy_begin_wrapper(CustomScanState *node, EState *estate, int eflags)
{
	outerPlanState(node) = ExecInitNode(outerPlan(node->ss.ps.plan), estate, eflags);
	node->ss.ps.resultopsset = true;
	node->ss.ps.resultopsfixed = false;
}

void
tippy_end_wrapper(CustomScanState *node)
{
	ExecEndNode(outerPlanState(node));
}

Node *
tippy_node_state(Size size, const CustomExecMethods *methods)
{
	CustomScanState *node = (CustomScanState *) newNode(size, T_CustomScanState);

	node->methods = methods;
	return (Node *) node;
}

Plan *
tippy_top_plan(Plan *local, List *accesses, List *whole, List *attempt)
{
	CustomScan *top = tippy_wrap_plan(local, &tippy_top_methods);

	top->custom_private = list_make3(accesses, whole, attempt);
	return &top->scan.plan;
}

CustomScan *
tippy_top_of(const PlannedStmt *plan)
{
	Plan *top = IsA(plan->planTree, Material) ? outerPlan(plan->planTree) : plan->planTree;

	return IsA(top, CustomScan) && ((CustomScan *) top)->methods == &tippy_top_methods ? (CustomScan *) top : NULL;
}

List *
tippy_modify_plans(const PlannedStmt *plan)
{
	CustomScan *top = tippy_top_of(plan);
	List *modifiers = NIL;
	ListCell *cell;

	foreach (cell, lappend(list_copy(plan->subplans), top ? outerPlan(top) : plan->planTree))
		if (lfirst(cell) != NULL && IsA(lfirst(cell), ModifyTable))
			modifiers = lappend(modifiers, lfirst(cell));
	return modifiers;
}
