/*
 * resolve.c
 *	  Ask coordinators about parts that stay prepared, and drop old decisions.
 *
 * A coordinator answers "commit" if it has the decision's row, and "abort" if
 * it has none and the transaction that would have written it has ended.  It
 * drops a row only when no node has that part prepared.  The row exists only
 * after all parts were prepared, so a part that is absent then is finished.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "libpq/pqformat.h"
#include "nodes/makefuncs.h"
#include "tcop/utility.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "repl/repl.h"
#include "route/call.h"
#include "route/commit.h"
#include "route/resolve.h"
#include "route/warden.h"

/* A part that is younger than this is most likely being looked after. */
#define ORPHAN_AGE_MS 1000

typedef enum Verdict
{
	VERDICT_WAIT,
	VERDICT_COMMIT,
	VERDICT_ABORT
} Verdict;

typedef struct Decision
{
	TippyCommitId id;
	TippyNodeSet writers;
	ItemPointerData row;
} Decision;

/* The decisions that are committed now. */
static List *
read_decisions(void)
{
	Relation table = table_open(tippy_decisions_table(), AccessShareLock);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(table, snapshot, 0, NULL);
	List *decisions = NIL;
	HeapTuple row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Decision *decision = palloc(sizeof(Decision));
		Datum values[2];
		bool nulls[2];

		heap_deform_tuple(row, RelationGetDescr(table), values, nulls);
		*decision = (Decision){DatumGetInt64(values[0]), DatumGetInt64(values[1]), row->t_self};
		decisions = lappend(decisions, decision);
	}
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(table, NoLock);
	return decisions;
}

static Verdict
verdict_on(TippyCommitId id)
{
	ListCell *cell;

	if (tippy_ledger_in_progress(id))
		return VERDICT_WAIT;
	foreach (cell, read_decisions())
		if (((Decision *) lfirst(cell))->id == id)
		{
			tippy_repl_wait_visible();
			return VERDICT_COMMIT;
		}
	return VERDICT_ABORT;
}

static void
serve_verdict(StringInfo request, StringInfo reply)
{
	/* A server that is not the member it claims to be knows no verdicts. */
	tippy_cluster_wait_open();
	pq_sendint8(reply, verdict_on(pq_getmsgint64(request)));
}

static void
serve_prepared(StringInfo request, StringInfo reply)
{
	ListCell *cell;

	foreach (cell, tippy_prepared_parts())
		pq_sendint64(reply, ((TippyPreparedPart *) lfirst(cell))->id);
}

static Verdict
ask_coordinator(TippyCommitId id)
{
	StringInfoData request;
	StringInfoData reply;

	initStringInfo(&request);
	pq_sendint64(&request, id);
	tippy_call_finish(tippy_call_start(TIPPY_COMMIT_COORDINATOR(id), "verdict", &request, NULL, 0), &reply);
	return pq_getmsgbyte(&reply);
}

/* Through ProcessUtility(), where replication waits for its followers. */
static void
finish_part(TippyPreparedPart *part, bool commit)
{
	TransactionStmt *finish = makeNode(TransactionStmt);
	PlannedStmt *statement = makeNode(PlannedStmt);

	finish->kind = commit ? TRANS_STMT_COMMIT_PREPARED : TRANS_STMT_ROLLBACK_PREPARED;
	finish->gid = part->gid;
	statement->commandType = CMD_UTILITY;
	statement->utilityStmt = (Node *) finish;
	ProcessUtility(statement, "", false, PROCESS_UTILITY_TOPLEVEL, NULL, NULL, None_Receiver, NULL);
	ereport(LOG, (errmsg(commit ? "committed prepared transaction \"%s\", as its coordinator had decided" :
								  "rolled back prepared transaction \"%s\", which its coordinator never committed",
						 part->gid)));
}

static void
resolve_part(void *arg)
{
	TippyPreparedPart *part = arg;
	Verdict verdict = ask_coordinator(part->id);

	if (verdict != VERDICT_WAIT)
		finish_part(part, verdict == VERDICT_COMMIT);
}

static void
list_parts(void *arg)
{
	/* A part must not end unseen by a reader whose snapshot is older. */
	tippy_ledger_recover();
	*(List **) arg = tippy_prepared_parts();
}

void
tippy_resolve_prepared(void)
{
	List *parts = NIL;
	ListCell *cell;

	tippy_warden_run(list_parts, &parts);
	foreach (cell, parts)
	{
		TippyPreparedPart *part = lfirst(cell);

		if (TimestampDifferenceExceeds(part->since, GetCurrentTimestamp(), ORPHAN_AGE_MS) &&
			(tippy_warden_reachable() & TIPPY_NODE_BIT(TIPPY_COMMIT_COORDINATOR(part->id))))
			tippy_warden_run(resolve_part, part);
	}
}

static bool
is_prepared(StringInfo ids, TippyCommitId id)
{
	for (ids->cursor = 0; ids->cursor < ids->len;)
		if (pq_getmsgint64(ids) == id)
			return true;
	return false;
}

static void
forget_decisions(void *arg)
{
	List *decisions = OidIsValid(tippy_decisions_table()) ? read_decisions() : NIL;
	StringInfoData prepared[TIPPY_MAX_NODES];
	TippyNodeSet asked = 0;
	Relation table;
	ListCell *cell;

	if (decisions == NIL)
		return;

	foreach (cell, decisions)
		asked |= ((Decision *) lfirst(cell))->writers;
	asked &= tippy_warden_reachable();
	tippy_call(asked, "prepared", NULL, prepared);

	table = table_open(tippy_decisions_table(), RowExclusiveLock);
	foreach (cell, decisions)
	{
		Decision *decision = lfirst(cell);
		bool needed = (decision->writers & ~asked) != 0;

		foreach_node_id (node, decision->writers & asked)
			needed |= is_prepared(&prepared[node], decision->id);
		if (!needed)
			simple_heap_delete(table, &decision->row);
	}
	table_close(table, NoLock);
}

void
tippy_resolve_forget_decisions(void)
{
	tippy_warden_run(forget_decisions, NULL);
}

void
tippy_resolve_init(void)
{
	tippy_call_register_internal("verdict", serve_verdict);
	tippy_call_register_internal("prepared", serve_prepared);
}
