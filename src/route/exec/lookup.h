/*
 * lookup.h
 *	  Find the node of a row that is named by a unique key.
 *
 * A unique key holds across nodes.  So a node that has the key, in a snapshot
 * that the statement will use, is the only one that need be asked.
 */
#ifndef TIPPY_LOOKUP_H
#define TIPPY_LOOKUP_H

#include "route/exec/fetch.h"
#include "route/xact/participant.h"

extern void tippy_lookup_init(void);

/*
 * Both answer with the primary of the row that a node holds under the fetch's key,
 * or TIPPY_NO_NODE.  Any other node than the one asked is but a guess, from a copy.
 */
extern TippyNodeId tippy_lookup_here(TippyFetch *fetch, ExprContext *econtext);
extern TippyExchange *tippy_lookup_start(TippyFetch *fetch, ExprContext *econtext, TippyNodeId node);
extern TippyNodeId tippy_lookup_finish(TippyExchange *exchange);

#endif /* TIPPY_LOOKUP_H */
