/*
 * results.c
 *	  The far halves of INSERT, UPDATE and DELETE.
 *
 * Every node runs the statement to its end before any row is returned, as one
 * server does for RETURNING.  Clients pair the rows that an INSERT returns with
 * those that they sent, so those come back in the order in which they went.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/libpq.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "route/exec/results.h"
#include "route/unique/unique.h"
#include "route/xact/participant.h"

bool (*tippy_keeps_column_hook)(Relation rel, const Query *update, AttrNumber generated);

struct TippyResults
{
	TippyStatement *statement;
	List *running;					 /* cursors */
	List *finished[TIPPY_MAX_NODES]; /* cursors with rows to read, by node */
	Tuplestorestate *local;
	TupleTableSlot *local_slot;
	StringInfoData order; /* a node for each row */
};

TippyResults *
tippy_results_create(TippyStatement *statement)
{
	TippyResults *results = palloc0(sizeof(TippyResults));

	results->statement = statement;
	initStringInfo(&results->order);
	return results;
}

/* Is the statement all that the client asked for, with the commit to follow at once? */
static bool
commit_follows(TippyStatement *statement)
{
	bool sync;

	if (!tippy_statement_is_lone(statement))
		return false;

	/* A simple query's portal is hidden; an Execute is followed by another message. */
	if (!ActivePortal->visible)
		return true;
	if (!tippy_client_has_input())
		return false;
	pq_startmsgread();
	sync = pq_peekbyte() == 'S';
	pq_endmsgread();
	return sync;
}

/* The columns that an UPDATE may change; NULL for all. */
static Bitmapset *
written_columns(Relation rel, Query *query)
{
	Bitmapset *columns = NULL;
	ListCell *cell;

	if (query->commandType != CMD_UPDATE)
		return NULL;
	for (AttrNumber column = 1; column <= RelationGetNumberOfAttributes(rel); column++)
		if (TupleDescAttr(RelationGetDescr(rel), column - 1)->attgenerated == ATTRIBUTE_GENERATED_STORED &&
			(tippy_keeps_column_hook == NULL || !tippy_keeps_column_hook(rel, query, column)))
			return NULL;
	foreach (cell, query->targetList)
		columns = bms_add_member(columns, lfirst_node(TargetEntry, cell)->resno - FirstLowInvalidHeapAttributeNumber);
	return columns;
}

/* Might the far node's writes need a unique check on yet other nodes? */
static bool
may_need_probes(const TippyAccess *access)
{
	Query *query = access->query;
	Relation rel = table_open(access->table, NoLock);
	bool needs = false;

	if (query->commandType != CMD_DELETE)
		needs |= rel->rd_rel->relhassubclass || tippy_unique_crosses_nodes(rel, written_columns(rel, query));
	table_close(rel, NoLock);
	return needs;
}

bool
tippy_results_may_commit(TippyStatement *statement)
{
	PlannedStmt *plan = statement->query->plannedstmt;

	/* The client must not get an error, for a row that it cannot be sent, after the commit. */
	if (plan->hasReturning && pg_get_client_encoding() != GetDatabaseEncoding())
		return false;
	return !plan->hasModifyingCTE && !TransactionIdIsValid(GetTopTransactionIdIfAny()) &&
		   tippy_participants_written() == 0 && !may_need_probes(statement->whole->access) && commit_follows(statement);
}

void
tippy_results_send(TippyResults *results, TippyNodeId node, const StringInfoData *params, int sets, bool last)
{
	TippyStatement *statement = results->statement;
	TippyFetch *whole = statement->whole;
	MemoryContext caller = MemoryContextSwitchTo(statement->context);
	TippyCursor *cursor = tippy_cursor_execute(node, whole->query, &whole->viewpoint, params, sets,
											   last && tippy_results_may_commit(statement));

	results->running = lappend(results->running, cursor);
	if (whole->query->ncolumns > 0)
		results->finished[node] = lappend(results->finished[node], cursor);
	MemoryContextSwitchTo(caller);
}

void
tippy_results_wait(TippyResults *results)
{
	TippyStatement *statement = results->statement;
	ListCell *cell;

	foreach (cell, results->running)
	{
		uint64 processed = tippy_cursor_finish(lfirst(cell));

		if (statement->query->plannedstmt->canSetTag)
			statement->estate->es_processed += processed;
		if (statement->whole->query->ncolumns == 0)
			tippy_cursor_close(lfirst(cell));
	}
	list_free(results->running);
	results->running = NIL;
}

void
tippy_results_add_local(TippyResults *results, TupleTableSlot *row)
{
	if (results->local == NULL)
	{
		results->local = tuplestore_begin_heap(false, false, work_mem);
		results->local_slot =
			ExecInitExtraTupleSlot(results->statement->estate, row->tts_tupleDescriptor, &TTSOpsMinimalTuple);
	}
	tuplestore_puttupleslot(results->local, row);
}

void
tippy_results_expect(TippyResults *results, TippyNodeId node)
{
	if (results->statement->query->plannedstmt->hasReturning)
		appendStringInfoCharMacro(&results->order, (char) node);
}

static bool
next_from(TippyResults *results, TippyNodeId node, TupleTableSlot **local, Datum *values, bool *nulls)
{
	List **cursors = &results->finished[node];

	*local = node == tippy_map()->self ? results->local_slot : NULL;
	if (*local)
		return tuplestore_gettupleslot(results->local, true, false, *local);

	for (; *cursors != NIL; *cursors = list_delete_first(*cursors))
	{
		if (tippy_cursor_next(linitial(*cursors), values, nulls))
			return true;
		tippy_cursor_close(linitial(*cursors));
	}
	return false;
}

bool
tippy_results_next(TippyResults *results, TupleTableSlot **local, Datum *values, bool *nulls)
{
	StringInfo order = &results->order;

	while (order->cursor < order->len)
		if (next_from(results, (uint8) order->data[order->cursor++], local, values, nulls))
			return true;
	foreach_node_id (node, tippy_map()->primaries)
		if (next_from(results, node, local, values, nulls))
			return true;
	return false;
}

void
tippy_results_free(TippyResults *results)
{
	ListCell *cell;

	for (TippyNodeId node = 0; node < TIPPY_MAX_NODES; node++)
		foreach (cell, results->finished[node])
			tippy_cursor_close(lfirst(cell));
	if (results->local)
	{
		ExecClearTuple(results->local_slot);
		tuplestore_end(results->local);
	}
}
