/*
 * statement.c
 *	  Decide where a statement runs, just before it does.
 *
 * A statement goes whole to a far node that has all the rows it needs.  One that
 * treats each row by itself goes to every node that may have some.  Any other
 * runs here, and its scans reach out.  All requests that can be are sent before
 * the executor starts, so that they share one round trip, and so that the local
 * snapshot can still be changed to agree with the far ones.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "port/pg_bitutils.h"
#include "tcop/pquery.h"
#include "utils/acl.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "route/access/triggers.h"
#include "route/access/wrap.h"
#include "route/exec/narrow.h"
#include "route/exec/results.h"
#include "route/exec/statement.h"
#include "route/rows/far.h"
#include "route/xact/participant.h"

static dlist_head statements = DLIST_STATIC_INIT(statements);

static void
forget_statement(void *arg)
{
	dlist_delete(&((TippyStatement *) arg)->link);
}

TippyStatement *
tippy_statement_of(EState *estate)
{
	dlist_iter iter;

	while (estate->es_epq_active != NULL)
		estate = estate->es_epq_active->parentestate;
	dlist_foreach (iter, &statements)
	{
		TippyStatement *statement = dlist_container(TippyStatement, link, iter.cur);

		if (statement->estate == estate)
			return statement;
	}
	return NULL;
}

TippyFetch *
tippy_statement_claim_fetch(EState *estate, int access, List *expressions)
{
	TippyFetch *first = list_nth(tippy_statement_of(estate)->fetches, access);
	TippyFetch *fetch = first;

	/* A recheck has scan nodes of its own. */
	if (first->claimed || expressions != NIL)
	{
		fetch = tippy_fetch_create(expressions != NIL ? tippy_access_with_expressions(first->access, expressions) :
														first->access,
								   first->query_desc);
		fetch->viewpoint = first->viewpoint;
		fetch->far_nodes = first->far_nodes;
		fetch->reaches_self = first->reaches_self;
	}
	fetch->claimed = true;
	return fetch;
}

/* Gather the nodes of all the statement's scans; can the statement be sent to them? */
static bool
locate_whole(TippyStatement *statement, TippyFetch *whole)
{
	ListCell *cell;

	whole->far_nodes = whole->primaries = 0;
	whole->reaches_self = false;
	whole->all_named = true;
	foreach (cell, statement->fetches)
	{
		TippyFetch *fetch = lfirst(cell);

		whole->far_nodes |= fetch->far_nodes;
		whole->reaches_self |= fetch->reaches_self;
		whole->primaries |= fetch->primaries;
		whole->all_named &= fetch->all_named;
	}
	if (whole->access->kind == TIPPY_ACCESS_DIVISIBLE)
		return whole->far_nodes != 0;
	return !whole->reaches_self && pg_popcount64(whole->far_nodes) == 1;
}

/* Send the statement away, if that is possible and some far node is needed. */
static void
choose_whole(TippyStatement *statement, const TippyAccess *access)
{
	TippyFetch *whole = tippy_fetch_create(access, statement->query);
	bool inserts = access->kind == TIPPY_ACCESS_INSERT;
	ListCell *cell;

	if (!inserts && !locate_whole(statement, whole))
		return;
	if (OidIsValid(access->table))
	{
		tippy_far_flush();
		if (!tippy_triggers_allow_sending(access->needs, inserts || whole->all_named))
			return;
	}

	/* What is left for the local plan is this node's rows. */
	foreach (cell, inserts ? NIL : statement->fetches)
		((TippyFetch *) lfirst(cell))->far_nodes = 0;
	statement->runs_here = inserts || whole->reaches_self;
	statement->whole = whole;
}

/* A parameter's function may run queries, which have to see what the statement does. */
static bool
reads_alone(TippyFetch *whole, ExprContext *econtext)
{
	if (contain_mutable_functions((Node *) whole->access->params) &&
		!contain_volatile_functions((Node *) whole->access->params))
		tippy_fetch_put_params(whole, econtext, makeStringInfo());
	return tippy_snapshot_is_implied(pg_rightmost_one_pos64(whole->far_nodes));
}

/* The attempt reads columns that the statement only assigns, and the local plan may need later snapshots. */
static void
choose_attempt(TippyStatement *statement, const TippyAccess *access)
{
	TippyFetch *scan = linitial(statement->fetches);

	if (scan->reaches_self || pg_popcount64(scan->far_nodes) != 1 || IsolationUsesXactSnapshot() ||
		!statement->query->plannedstmt->canSetTag ||
		pg_class_aclcheck(access->table, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
		return;
	choose_whole(statement, access);
	statement->attempts = statement->whole != NULL;
}

void
tippy_statement_run_here(TippyStatement *statement)
{
	TippyFetch *scan = linitial(statement->fetches);

	tippy_fetch_close(scan);
	scan->far_nodes = statement->whole->far_nodes;
	statement->whole = NULL;
	statement->runs_here = true;
	statement->covered = 0;
}

/*
 * A write by a unique key can take its commit along if it goes to one node.  Should
 * it find nothing there, the others need no common snapshot: a row that they all
 * miss was changed meanwhile, and one that they lock cannot turn up a second time.
 */
static void
try_likely_node(TippyStatement *statement, TippyNodeId likely)
{
	TippyFetch *whole = statement->whole;

	if (whole == NULL || statement->attempts || whole->access->kind != TIPPY_ACCESS_DIVISIBLE ||
		!OidIsValid(whole->access->table) || list_length(statement->fetches) != 1 ||
		!(whole->far_nodes & TIPPY_NODE_BIT(likely)) || IsolationUsesXactSnapshot() ||
		!tippy_snapshot_is_implied(likely) || !tippy_results_may_commit(statement))
		return;
	statement->fallback = whole->far_nodes & ~TIPPY_NODE_BIT(likely);
	statement->runs_here = false;
	tippy_fetch_set_nodes(whole, TIPPY_NODE_BIT(likely));
	whole->all_named = true;
}

static void
send_fetches(TippyStatement *statement, List *fetches)
{
	ListCell *cell;

	foreach (cell, fetches)
	{
		((TippyFetch *) lfirst(cell))->viewpoint.snapshot = statement->snapshot;
		tippy_fetch_send(lfirst(cell));
	}
}

static void
send_with_snapshots(TippyStatement *statement, List *fetches, TippyNodeSet nodes)
{
	MemoryContext caller = MemoryContextSwitchTo(statement->context);

	statement->snapshot = tippy_snapshot_request(nodes & ~statement->covered);
	send_fetches(statement, fetches);
	if (!tippy_snapshot_confirm(statement->snapshot))
	{
		tippy_snapshot_retake(statement->snapshot);
		send_fetches(statement, fetches);
	}
	statement->covered |= nodes;
	MemoryContextSwitchTo(caller);
}

void
tippy_statement_send(TippyStatement *statement, List *fetches)
{
	TippyNodeSet nodes = 0;
	ListCell *cell;

	foreach (cell, fetches)
		nodes |= ((TippyFetch *) lfirst(cell))->far_nodes;
	if ((nodes & ~statement->covered) != 0)
		send_with_snapshots(statement, fetches, nodes);
	else
		send_fetches(statement, fetches);
}

static void
send_early(TippyStatement *statement, ExprContext *econtext)
{
	TippyFetch *whole = statement->whole;
	TippyNodeSet nodes = whole && whole->access->kind != TIPPY_ACCESS_INSERT ? whole->far_nodes : 0;
	List *early = NIL;
	ListCell *cell;

	if (!statement->runs_here && pg_popcount64(nodes) == 1 && reads_alone(whole, econtext))
		return;
	foreach (cell, statement->fetches)
		nodes |= tippy_first_nodes(lfirst(cell));
	if (nodes == 0)
		return;

	/* The executor will check too, but only after we have vouched for the scans. */
	tippy_check_permissions(statement->query->plannedstmt);
	foreach (cell, statement->fetches)
		if (!((TippyFetch *) lfirst(cell))->access->late)
		{
			tippy_fetch_prepare(lfirst(cell), econtext);
			early = lappend(early, lfirst(cell));
		}
	send_with_snapshots(statement, early, nodes);
	if (whole && whole->access->kind != TIPPY_ACCESS_INSERT)
		whole->viewpoint.snapshot = statement->snapshot;
}

TippyStatement *
tippy_statement_begin(QueryDesc *query, int eflags)
{
	CustomScan *top = tippy_top_of(query->plannedstmt);
	MemoryContext context;
	MemoryContext caller;
	TippyStatement *statement;
	ExprContext *econtext;
	TippyNodeId likely;
	ListCell *cell;

	if (top == NULL)
		return NULL;
	tippy_cluster_wait_open();

	context = AllocSetContextCreate(CurrentMemoryContext, "tippy statement", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	statement = palloc(sizeof(TippyStatement));
	*statement = (TippyStatement){.context = context,
								  .on_free = {.func = forget_statement, .arg = statement},
								  .query = query,
								  .runs_here = true,
								  .round_trips = tippy_round_trips};
	dlist_push_head(&statements, &statement->link);
	MemoryContextRegisterResetCallback(context, &statement->on_free);

	econtext = CreateStandaloneExprContext();
	econtext->ecxt_param_list_info = query->params;
	foreach (cell, tippy_top_accesses(top))
	{
		TippyFetch *fetch = tippy_fetch_create(tippy_access_unpack(lfirst(cell)), query);

		if (!fetch->access->late && !(eflags & EXEC_FLAG_EXPLAIN_GENERIC))
			tippy_fetch_locate(fetch, econtext);
		statement->fetches = lappend(statement->fetches, fetch);
	}
	likely = (eflags & EXEC_FLAG_EXPLAIN_ONLY) ? TIPPY_NO_NODE : tippy_narrow_by_keys(statement, econtext);
	if (tippy_top_attempt(top) != NIL)
		choose_attempt(statement, tippy_access_unpack(tippy_top_attempt(top)));
	if (tippy_top_whole(top) != NIL && statement->whole == NULL)
		choose_whole(statement, tippy_access_unpack(tippy_top_whole(top)));
	if (likely != TIPPY_NO_NODE)
		try_likely_node(statement, likely);
	if (!(eflags & EXEC_FLAG_EXPLAIN_ONLY))
		send_early(statement, econtext);
	FreeExprContext(econtext, true);
	MemoryContextSwitchTo(caller);
	return statement;
}

/* Only the client can use the unnamed portal. */
bool
tippy_statement_is_lone(const TippyStatement *statement)
{
	return !IsTransactionBlock() && ActivePortal != NULL && ActivePortal->name[0] == '\0' &&
		   list_length(ActivePortal->stmts) == 1 && linitial(ActivePortal->stmts) == statement->query->plannedstmt;
}

/* Such a read leaves nothing on its node that the transaction could need again: no lock, snapshot or cursor. */
static bool
is_lone_read_by_key(const TippyStatement *statement)
{
	const Query *query = statement->whole->access->query;

	return statement->snapshot == NULL && !IsolationUsesXactSnapshot() && list_length(statement->fetches) == 1 &&
		   ((TippyFetch *) linitial(statement->fetches))->access->key != NIL && list_length(query->rtable) == 1 &&
		   linitial_node(RangeTblEntry, query->rtable)->rtekind == RTE_RELATION && !query->hasSubLinks &&
		   query->rowMarks == NIL && !query->hasTargetSRFs && query->groupingSets == NIL &&
		   tippy_statement_is_lone(statement);
}

void
tippy_statement_started(TippyStatement *statement, int eflags)
{
	EState *estate = statement->query->estate;
	TippyFetch *whole = statement->whole;

	statement->estate = estate;
	MemoryContextSetParent(statement->context, estate->es_query_cxt);

	/* A cursor must not see what its transaction does before the first FETCH. */
	if (whole && statement->query->operation == CMD_SELECT && !(eflags & EXEC_FLAG_EXPLAIN_ONLY))
	{
		whole->alone = is_lone_read_by_key(statement);
		tippy_fetch_prepare(whole, GetPerTupleExprContext(estate));
		tippy_fetch_send(whole);
	}
}
