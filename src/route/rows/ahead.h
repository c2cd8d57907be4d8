/*
 * ahead.h
 *	  The plan node that locks far rows in batches.
 */
#ifndef TIPPY_AHEAD_H
#define TIPPY_AHEAD_H

#include "nodes/plannodes.h"

extern void tippy_ahead_init(void);

/* Put the node below each of a finished plan's nodes that would lock every row that it reads. */
extern void tippy_ahead_add(PlannedStmt *plan, bool for_cursor);

#endif /* TIPPY_AHEAD_H */
