/*
 * fetch.h
 *	  One access of a running statement, on all the nodes that it reaches.
 */
#ifndef TIPPY_FETCH_H
#define TIPPY_FETCH_H

#include "commands/explain.h"
#include "nodes/execnodes.h"

#include "common/compat.h"
#include "route/cursor.h"
#include "route/snapshot.h"

typedef struct TippyFetch
{
	MemoryContext context;
	const TippyAccess *access;
	const PlannedStmt *plan;
	TippyViewpoint viewpoint; /* set by the statement */

	/* Where its rows may be; for a late access, everywhere until it is opened. */
	TippyNodeSet far_nodes;
	bool reaches_self;
	const TippyNear *near;	/* if the statement reads copies, */
	TippyNodeSet primaries; /* those that the nodes above stand in for */
	bool all_named;			/* every home value names a shard */

	bool open;
	bool claimed;  /* by a scan node */
	List *cursors; /* those not yet read to their ends */

	/* Made when first needed. */
	TippyRemoteQuery *query;
	ExprState *home;
	List *params;
} TippyFetch;

/* Starts out reaching every primary. */
extern TippyFetch *tippy_fetch_create(const TippyAccess *access, const PlannedStmt *plan);

/* Narrow the nodes down by the values of the home column. */
extern void tippy_fetch_locate(TippyFetch *fetch, ExprContext *econtext);

/* Append the parameters' values; the fetch's "query" is set afterwards. */
extern void tippy_fetch_put_params(TippyFetch *fetch, ExprContext *econtext, StringInfo out);

/* Ask all its far nodes without waiting; read their rows; let them go. */
extern void tippy_fetch_open(TippyFetch *fetch, ExprContext *econtext);
extern bool tippy_fetch_next(TippyFetch *fetch, Datum *values, bool *nulls);
extern void tippy_fetch_close(TippyFetch *fetch);

/* The node of the row that was read last. */
extern TippyNodeId tippy_fetch_node(const TippyFetch *fetch);

extern void tippy_fetch_explain(TippyFetch *fetch, ExplainState *es);

#endif /* TIPPY_FETCH_H */
