/*
 * statement.h
 *	  A running statement on shared tables.
 */
#ifndef TIPPY_STATEMENT_H
#define TIPPY_STATEMENT_H

#include "executor/execdesc.h"
#include "lib/ilist.h"

#include "route/exec/fetch.h"

typedef struct TippyStatement
{
	dlist_node link;
	MemoryContext context;
	MemoryContextCallback on_free;
	QueryDesc *query;
	EState *estate; /* once the executor has started */

	List *fetches;		/* one for each of the plan's accesses */
	TippyFetch *whole;	/* the statement or insertion, if it is sent away */
	bool runs_here;		/* is the local plan needed? */
	uint64 round_trips; /* the backend's count when it began */

	TippySnapshot *snapshot; /* NULL until a far node has been asked for one */
	TippyNodeSet covered;	 /* the nodes that have been */

	/* If "whole" goes to its row's likely node, the others, in case it changes nothing there. */
	TippyNodeSet fallback;
	bool attempts; /* it is an attempt, and the local plan is for that case */

	/* What a statement that writes on other nodes returned. */
	struct TippyResults *results;
} TippyStatement;

/*
 * Call around the executor's start.  "begin" chooses the nodes, settles their
 * snapshots and sends the scans off; it returns NULL if the plan needs none of
 * that.  It may change the query's snapshot in place.
 */
extern TippyStatement *tippy_statement_begin(QueryDesc *query, int eflags);
extern void tippy_statement_started(TippyStatement *statement, int eflags);

/* The statement that an executor, or its recheck, belongs to; or NULL. */
extern TippyStatement *tippy_statement_of(EState *estate);

/*
 * A fetch for the access at this position, for one scan node's sole use.  Any
 * "expressions" replace the access's own.
 */
extern TippyFetch *tippy_statement_claim_fetch(EState *estate, int access, List *expressions);

/* Did the client send it by itself, outside a transaction block? */
extern bool tippy_statement_is_lone(const TippyStatement *statement);

/* After an attempt has changed nothing. */
extern void tippy_statement_run_here(TippyStatement *statement);

/* Send prepared fetches, getting the snapshots that they lack in the same round trip. */
extern void tippy_statement_send(TippyStatement *statement, List *fetches);

#endif /* TIPPY_STATEMENT_H */
