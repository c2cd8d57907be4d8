/*
 * prefetch.h
 *	  The plan node that lets a nested loop's far look-ups share round trips.
 */
#ifndef TIPPY_PREFETCH_H
#define TIPPY_PREFETCH_H

#include "nodes/plannodes.h"

extern void tippy_prefetch_init(void);

/* Put the node on the outer side of each loop, in a finished plan, that scans a shared table for every row. */
extern void tippy_prefetch_add(PlannedStmt *plan);

#endif /* TIPPY_PREFETCH_H */
