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

#include "executor/executor.h"
#include "optimizer/optimizer.h"
#include "port/pg_bitutils.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "route/far.h"
#include "route/participant.h"
#include "route/statement.h"
#include "route/top.h"
#include "route/triggers.h"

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
								   first->plan);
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
	TippyFetch *whole = tippy_fetch_create(access, statement->query->plannedstmt);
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
	whole->viewpoint.command = statement->query->snapshot->curcid;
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

static TippyNodeSet
nodes_needing_snapshots(TippyStatement *statement, ExprContext *econtext)
{
	TippyFetch *whole = statement->whole;
	TippyNodeSet nodes = whole && whole->access->kind != TIPPY_ACCESS_INSERT ? whole->far_nodes : 0;
	ListCell *cell;

	if (!statement->runs_here && pg_popcount64(nodes) == 1 && reads_alone(whole, econtext))
		return 0;
	foreach (cell, statement->fetches)
		nodes |= ((TippyFetch *) lfirst(cell))->far_nodes;
	return nodes;
}

static void
open_early_fetches(TippyStatement *statement, TippySnapshot *snapshot, ExprContext *econtext)
{
	ListCell *cell;

	foreach (cell, statement->fetches)
	{
		TippyFetch *fetch = lfirst(cell);

		fetch->viewpoint = (TippyViewpoint){snapshot, statement->query->snapshot->curcid};
		if (!fetch->access->late)
			tippy_fetch_open(fetch, econtext);
	}
}

static void
send_scans(TippyStatement *statement, TippyNodeSet nodes, ExprContext *econtext)
{
	QueryDesc *query = statement->query;
	TippySnapshot *snapshot;
	ListCell *cell;

	/* The executor will check too, but only after we have vouched for the scans. */
	tippy_check_permissions(query->plannedstmt);
	snapshot = tippy_snapshot_request(nodes);
	if (statement->whole && statement->whole->access->kind != TIPPY_ACCESS_INSERT)
		statement->whole->viewpoint.snapshot = snapshot;
	open_early_fetches(statement, snapshot, econtext);
	if (tippy_snapshot_confirm(snapshot))
		return;

	foreach (cell, statement->fetches)
		tippy_fetch_close(lfirst(cell));
	tippy_snapshot_retake(snapshot);
	open_early_fetches(statement, snapshot, econtext);
}

TippyStatement *
tippy_statement_begin(QueryDesc *query, int eflags)
{
	CustomScan *top = tippy_top_of(query->plannedstmt);
	MemoryContext context;
	MemoryContext caller;
	TippyStatement *statement;
	ExprContext *econtext;
	TippyNodeSet nodes;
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
		TippyFetch *fetch = tippy_fetch_create(tippy_access_unpack(lfirst(cell)), query->plannedstmt);

		if (!fetch->access->late && !(eflags & EXEC_FLAG_EXPLAIN_GENERIC))
			tippy_fetch_locate(fetch, econtext);
		statement->fetches = lappend(statement->fetches, fetch);
	}
	if (tippy_top_whole(top) != NIL)
		choose_whole(statement, tippy_access_unpack(tippy_top_whole(top)));

	nodes = eflags & EXEC_FLAG_EXPLAIN_ONLY ? 0 : nodes_needing_snapshots(statement, econtext);
	if (nodes != 0)
		send_scans(statement, nodes, econtext);
	FreeExprContext(econtext, true);
	MemoryContextSwitchTo(caller);
	return statement;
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
		tippy_fetch_open(whole, GetPerTupleExprContext(estate));
}
