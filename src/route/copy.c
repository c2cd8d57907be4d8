/*
 * copy.c
 *	  Bring COPY, which bypasses the planner, under routing.
 *
 * COPY table TO becomes COPY (SELECT ...) TO.  COPY FROM gets a WHERE clause that
 * sets aside each row whose home column names another node; one INSERT stores
 * those afterwards.  Near rows keep COPY's own fast path.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "commands/copy.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/typcache.h"

#include "am/am.h"
#include "cluster/cluster.h"
#include "common/compat.h"
#include "repl/repl.h"
#include "route/copy.h"

#define FAR_ROWS "far_rows"

static TippyCopy *innermost;

PG_FUNCTION_INFO_V1(tippy_copy_keeps_row);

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

/* "second", evaluated only for the rows that pass "first". */
static Node *
in_turn(Node *first, Node *second)
{
	CaseExpr *both = makeNode(CaseExpr);
	CaseWhen *when = makeNode(CaseWhen);

	when->expr = (Expr *) first;
	when->result = (Expr *) second;
	when->location = both->location = -1;
	both->args = list_make1(when);
	return (Node *) both;
}

static void
set_far_rows_aside(TippyCopy *copy, CopyStmt *command, Relation rel)
{
	List *columns = CopyGetAttnums(RelationGetDescr(rel), rel, NIL);
	RowExpr *row = makeNode(RowExpr);
	StringInfoData names;
	Node *keeps;
	ListCell *cell;

	initStringInfo(&names);
	copy->desc = CreateTemplateTupleDesc(list_length(columns));
	foreach (cell, columns)
	{
		row->args = lappend(row->args, column_reference(rel, lfirst_int(cell)));
		TupleDescCopyEntry(copy->desc, (AttrNumber) list_length(row->args), rel->rd_att, (AttrNumber) lfirst_int(cell));
		appendStringInfo(&names, "%s%s", names.len > 0 ? ", " : "",
						 quote_identifier(NameStr(TupleDescAttr(rel->rd_att, lfirst_int(cell) - 1)->attname)));
	}
	row->row_format = COERCE_EXPLICIT_CALL;
	row->location = -1;

	keeps =
		(Node *) makeFuncCall(list_make2(makeString("tippy"), makeString("copy_keeps_row")),
							  list_make2(column_reference(rel, tippy_home_column(rel)), row), COERCE_EXPLICIT_CALL, -1);
	command->whereClause = command->whereClause ? in_turn(command->whereClause, keeps) : keeps;

	copy->rows = tuplestore_begin_heap(false, false, work_mem);
	copy->insert = psprintf(
		"INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT * FROM " FAR_ROWS,
		quote_qualified_identifier(get_namespace_name(RelationGetNamespace(rel)), RelationGetRelationName(rel)),
		names.data);
}

PlannedStmt *
tippy_copy_enter(TippyCopy *copy, PlannedStmt *plan)
{
	CopyStmt *command = castNode(CopyStmt, plan->utilityStmt);
	Relation rel = table_openrv(command->relation, command->is_from ? RowExclusiveLock : AccessShareLock);

	*copy = (TippyCopy){.outer = innermost};
	if (tippy_is_shared_table(rel))
	{
		plan = copyObject(plan);
		command = castNode(CopyStmt, plan->utilityStmt);
		if (!command->is_from)
			copy_from_query(command, rel);
		else if (list_member_int(CopyGetAttnums(RelationGetDescr(rel), rel, command->attlist), tippy_home_column(rel)))
			set_far_rows_aside(copy, command, rel);
	}
	table_close(rel, NoLock);
	innermost = copy;
	return plan;
}

void
tippy_copy_leave(TippyCopy *copy)
{
	innermost = copy->outer;
}

static bool
has_columns_of(HeapTupleHeader row, TupleDesc expected)
{
	TupleDesc actual = lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(row), HeapTupleHeaderGetTypMod(row));
	bool same = actual->natts == expected->natts;

	for (int i = 0; same && i < actual->natts; i++)
		same = TupleDescAttr(actual, i)->atttypid == TupleDescAttr(expected, i)->atttypid;
	ReleaseTupleDesc(actual);
	return same;
}

Datum
tippy_copy_keeps_row(PG_FUNCTION_ARGS)
{
	TippyNodeId home;
	HeapTupleData row = {0};

	if (PG_ARGISNULL(0) || PG_ARGISNULL(1))
		PG_RETURN_BOOL(true);

	/* Anyone may call this, with any row. */
	row.t_data = PG_GETARG_HEAPTUPLEHEADER(1);
	row.t_len = HeapTupleHeaderGetDatumLength(row.t_data);
	if (innermost == NULL || innermost->rows == NULL || !has_columns_of(row.t_data, innermost->desc))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("tippy.copy_keeps_row() is for tippy's own use")));

	tippy_cluster_wait_open();
	home = tippy_key_primary((const TippyKey *) PG_GETARG_POINTER(0));
	if (home == TIPPY_NO_NODE || home == tippy_map()->self)
		PG_RETURN_BOOL(true);
	tuplestore_puttuple(innermost->rows, &row);
	PG_RETURN_BOOL(false);
}

uint64
tippy_copy_send(TippyCopy *copy)
{
	EphemeralNamedRelationData source = {
		.md = {.name = FAR_ROWS, .tupdesc = copy->desc, .enrtype = ENR_NAMED_TUPLESTORE}, .reldata = copy->rows};
	uint64 stored = 0;

	if (copy->rows == NULL)
		return 0;

	source.md.enrtuples = (double) tuplestore_tuple_count(copy->rows);
	if (source.md.enrtuples > 0)
	{
		SPI_connect();
		if (SPI_register_relation(&source) != SPI_OK_REL_REGISTER ||
			SPI_execute(copy->insert, false, 0) != SPI_OK_INSERT)
			elog(ERROR, "could not insert the far rows of a COPY");
		stored = SPI_processed;
		SPI_finish();
	}
	tuplestore_end(copy->rows);
	return stored;
}
