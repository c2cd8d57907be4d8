/*
 * narrow.h
 *	  Keep a statement in its region, if that has the rows that its unique keys name.
 */
#ifndef TIPPY_NARROW_H
#define TIPPY_NARROW_H

#include "route/exec/statement.h"

/* The far nodes to get snapshots from before the plan runs.  Keys that come later may spare other regions. */
extern TippyNodeSet tippy_first_nodes(const TippyFetch *fetch);

/*
 * Narrow down the fetches that have a key, if the statement then needs no other
 * region.  If it does, returns the likely node of the row that is missing, or TIPPY_NO_NODE.
 */
extern TippyNodeId tippy_narrow_by_keys(TippyStatement *statement, ExprContext *econtext);

#endif /* TIPPY_NARROW_H */
