/*
 * fetch.h
 *	  One access of a running statement, on all the nodes that it reaches.
 */
#ifndef TIPPY_FETCH_H
#define TIPPY_FETCH_H

#include "commands/explain.h"
#include "executor/execdesc.h"

#include "common/compat.h"
#include "route/exec/cursor.h"
#include "route/snapshot/snapshot.h"

typedef struct TippyFetch
{
	MemoryContext context;
	const TippyAccess *access;
	const QueryDesc *query_desc;
	TippyViewpoint viewpoint; /* its snapshot is set by the statement */

	/* Where its rows may be; for a late access, everywhere until it is opened. */
	TippyNodeSet far_nodes;
	bool reaches_self;
	const TippyNear *near;	/* if the statement reads copies, */
	TippyNodeSet primaries; /* those that the nodes above stand in for */
	bool all_named;			/* every home value names a shard */

	bool alone;				  /* it reads one row, and its transaction does nothing else */
	bool claimed;			  /* by a scan node */
	struct TippyFetch *ready; /* for that node's next pass; see prefetch.c */

	/* Of one pass. */
	bool open;
	bool read;
	StringInfoData values; /* of the parameters, if any far node is to be asked */
	List *cursors;		   /* those not yet read to their ends */

	/* Made when first needed. */
	TippyRemoteQuery *query;
	ExprState *home;
	List *key;
	List *params;
} TippyFetch;

/* Starts out reaching every primary. */
extern TippyFetch *tippy_fetch_create(const TippyAccess *access, const QueryDesc *query_desc);

extern void tippy_fetch_set_nodes(TippyFetch *fetch, TippyNodeSet primaries);

/* Could a look-up of its unique key spare some node? */
extern bool tippy_fetch_wants_lookup(const TippyFetch *fetch);

/* Narrow the nodes down by the values of the home column. */
extern void tippy_fetch_locate(TippyFetch *fetch, ExprContext *econtext);

/* Append the parameters' values; the fetch's "query" is set afterwards. */
extern void tippy_fetch_put_params(TippyFetch *fetch, ExprContext *econtext, StringInfo out);

/* Settle the nodes and the parameters of a pass, which may then be handed to a copy of the fetch. */
extern void tippy_fetch_prepare(TippyFetch *fetch, ExprContext *econtext);
extern void tippy_fetch_move(TippyFetch *fetch, TippyFetch *copy);

/* Ask all its far nodes, anew if need be, without waiting; read their rows; let them go. */
extern void tippy_fetch_send(TippyFetch *fetch);
extern bool tippy_fetch_next(TippyFetch *fetch, Datum *values, bool *nulls);
extern void tippy_fetch_close(TippyFetch *fetch);

/* The node of the row that was read last. */
extern TippyNodeId tippy_fetch_node(const TippyFetch *fetch);

extern void tippy_fetch_explain(TippyFetch *fetch, ExplainState *es);

#endif /* TIPPY_FETCH_H */
