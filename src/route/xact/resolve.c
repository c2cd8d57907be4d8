/*
 * resolve.c
 *	  Ask coordinators about parts that stay prepared, and drop old decisions.
 *
 * A coordinator answers "commit" if it has the decision's row, and "abort" if
 * it has none and the transaction that would have written it has ended.  It
 * drops a row only when no node has that part prepared.  The row exists only
 * after all parts were prepared, so a part that is absent then is finished.
 *
 * The decisions of a coordinator that is failed over go with its shards.  Its heir
 * answers as soon as the log's end is settled, before it has resolved the parts in
 * that log, so that two failovers at once do not wait for each other.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "tcop/utility.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "repl/decisions.h"
#include "repl/handover.h"
#include "repl/repl.h"
#include "route/history/ledger.h"
#include "route/history/parts.h"
#include "route/xact/call.h"
#include "route/xact/resolve.h"
#include "route/xact/warden.h"

/* A part that is younger than this is most likely being looked after. */
#define ORPHAN_AGE_MS 1000

/* Copies of other nodes' decisions are looked at once in so many rounds. */
#define ROUNDS_PER_COPY 5

TippyNodeId
tippy_verdict_judge(uint64 id)
{
	const TippyMap *map = tippy_map();
	TippyNodeId host = map->nodes[TippyDecisionCoordinator(id)].host;

	return map->nodes[host].phase == TIPPY_LOG_SEALED ? map->nodes[host].heir : host;
}

static TippyVerdict
verdict_on(TippyCommitId id)
{
	const TippyMap *map = tippy_map();
	TippyNodeId host = map->nodes[TippyDecisionCoordinator(id)].host;
	ListCell *cell;

	if (tippy_verdict_judge(id) != map->self ||
		(TippyDecisionCoordinator(id) == map->self && tippy_ledger_in_progress(id)))
		return TIPPY_VERDICT_WAIT;
	if (host != map->self && map->nodes[host].end == 0)
		return TIPPY_VERDICT_WAIT;
	if (host != map->self && tippy_sealed_has_decision(host, id))
		return TIPPY_VERDICT_COMMIT;

	foreach (cell, tippy_decisions_read(NULL))
		if (((TippyDecision *) lfirst(cell))->id == id)
		{
			tippy_repl_wait_distributed();
			return TIPPY_VERDICT_COMMIT;
		}
	return TIPPY_VERDICT_ABORT;
}

/* Neither a node that was failed over nor an old copy of a node knows what became of a commit. */
static void
check_fit_to_answer(void)
{
	tippy_repl_work_for_peer();
	tippy_cluster_wait_open();
	tippy_repl_check_lease(false);
}

static void
serve_verdict(StringInfo request, StringInfo reply)
{
	check_fit_to_answer();
	while (request->cursor < request->len)
		pq_sendint8(reply, verdict_on(pq_getmsgint64(request)));
}

/* A part whose commit is not acknowledged would be prepared again to this node's heir. */
static void
serve_prepared(StringInfo request, StringInfo reply)
{
	ListCell *cell;

	check_fit_to_answer();
	foreach (cell, tippy_prepared_parts())
		pq_sendint64(reply, ((TippyPreparedPart *) lfirst(cell))->id);
	tippy_repl_wait_distributed();
}

/* Through ProcessUtility(), where replication waits for its followers. */
void
tippy_finish_prepared(char *gid, bool commit)
{
	TransactionStmt *finish = makeNode(TransactionStmt);
	PlannedStmt *statement = makeNode(PlannedStmt);

	finish->kind = commit ? TRANS_STMT_COMMIT_PREPARED : TRANS_STMT_ROLLBACK_PREPARED;
	finish->gid = gid;
	statement->commandType = CMD_UTILITY;
	statement->utilityStmt = (Node *) finish;
	ProcessUtility(statement, "", false, PROCESS_UTILITY_TOPLEVEL, NULL, NULL, None_Receiver, NULL);
}

static void
resolve_part(void *arg)
{
	TippyPreparedPart *part = arg;
	TippyNodeId judge = tippy_verdict_judge(part->id);
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	TippyVerdict verdict;

	initStringInfo(&request);
	pq_sendint64(&request, part->id);
	tippy_call(TIPPY_NODE_BIT(judge), "verdict", &request, replies);
	verdict = pq_getmsgbyte(&replies[judge]);
	if (verdict == TIPPY_VERDICT_WAIT)
		return;

	tippy_finish_prepared(part->gid, verdict == TIPPY_VERDICT_COMMIT);
	ereport(LOG, (errmsg(verdict == TIPPY_VERDICT_COMMIT ?
							 "committed prepared transaction \"%s\", as its coordinator had decided" :
							 "rolled back prepared transaction \"%s\", which its coordinator never committed",
						 part->gid)));
}

/* A node that was failed over leaves its parts to its heir. */
static bool
is_failed_over(TippyNodeId node)
{
	return tippy_map()->nodes[node].phase >= TIPPY_LOG_SEALED;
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

		/* The wall clock may have been set back since. */
		if (llabs(GetCurrentTimestamp() - part->since) >= ORPHAN_AGE_MS * INT64CONST(1000) &&
			!is_failed_over(tippy_map()->self) && !tippy_node_is_silent(MyDatabaseId, tippy_verdict_judge(part->id)))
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

static List *
decisions_to_look_at(void)
{
	static int round;
	TippyNodeSet own = tippy_hosted_by(tippy_map(), tippy_map()->self);
	List *decisions = OidIsValid(tippy_decisions_table()) ? tippy_decisions_read(NULL) : NIL;
	ListCell *cell;

	round = (round + 1) % ROUNDS_PER_COPY;
	foreach (cell, decisions)
		if (round != 0 && !(own & TIPPY_NODE_BIT(TippyDecisionCoordinator(((TippyDecision *) lfirst(cell))->id))))
			decisions = foreach_delete_current(decisions, cell);
	return decisions;
}

/* A writer that is deposed has had its parts finished by its heir. */
static void
forget_decisions(void *arg)
{
	List *decisions = decisions_to_look_at();
	TippyNodeSet primaries = tippy_map()->primaries;
	StringInfoData prepared[TIPPY_MAX_NODES];
	TippyNodeSet asked = 0;
	ListCell *cell;

	if (decisions == NIL || is_failed_over(tippy_map()->self))
		return;

	foreach (cell, decisions)
		asked |= ((TippyDecision *) lfirst(cell))->writers;
	asked &= tippy_warden_reachable();
	foreach_node_id (node, asked)
		if (tippy_map()->nodes[node].phase != TIPPY_LOG_SERVING)
			asked &= ~TIPPY_NODE_BIT(node);
	tippy_call(asked, "prepared", NULL, prepared);

	foreach (cell, decisions)
	{
		TippyDecision *decision = lfirst(cell);
		bool needed = (decision->writers & primaries & ~asked) != 0;

		foreach_node_id (node, decision->writers & asked)
			needed |= is_prepared(&prepared[node], decision->id);
		if (needed)
			decisions = foreach_delete_current(decisions, cell);
	}
	tippy_decisions_remove(decisions, 0);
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
