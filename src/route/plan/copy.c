/*
 * copy.c
 *	  Bring COPY, which bypasses the planner, under routing.
 *
 * COPY table TO becomes COPY (SELECT ...) TO.  COPY FROM needs no change, as the
 * access method sends each far row on its way.
 */
#include "postgres.h"

#include "access/table.h"
#include "commands/copy.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "repl/repl.h"
#include "route/plan/copy.h"

static Node *
column_reference(Relation rel, int number)
{
	ColumnRef *column = makeNode(ColumnRef);

	column->fields = list_make1(makeString(pstrdup(NameStr(TupleDescAttr(rel->rd_att, number - 1)->attname))));
	column->location = -1;
	return (Node *) column;
}

static void
copy_from_query(CopyStmt *command, Relation rel)
{
	SelectStmt *select = makeNode(SelectStmt);
	RangeVar *table =
		makeRangeVar(get_namespace_name(RelationGetNamespace(rel)), pstrdup(RelationGetRelationName(rel)), -1);
	ListCell *cell;

	table->inh = false;
	select->fromClause = list_make1(table);
	foreach (cell, CopyGetAttnums(RelationGetDescr(rel), rel, command->attlist))
	{
		ResTarget *target = makeNode(ResTarget);

		target->val = column_reference(rel, lfirst_int(cell));
		target->location = -1;
		select->targetList = lappend(select->targetList, target);
	}
	command->query = (Node *) select;
	command->relation = NULL;
	command->attlist = NIL;
}

PlannedStmt *
tippy_copy_route(PlannedStmt *plan, Oid *table)
{
	CopyStmt *command = castNode(CopyStmt, plan->utilityStmt);
	Relation rel = table_openrv(command->relation, command->is_from ? RowExclusiveLock : AccessShareLock);

	*table = RelationGetRelid(rel);
	if (!command->is_from && rel->rd_rel->relkind == RELKIND_RELATION && tippy_is_shared_table(rel))
	{
		plan = copyObject(plan);
		copy_from_query(castNode(CopyStmt, plan->utilityStmt), rel);
	}
	table_close(rel, NoLock);
	return plan;
}
