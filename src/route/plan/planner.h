/*
 * planner.h
 *	  Plan statements on shared tables.
 */
#ifndef TIPPY_PLANNER_H
#define TIPPY_PLANNER_H

#include "nodes/pathnodes.h"

#include "route/access/access.h"

extern void tippy_planner_init(void);

/* Add a packed access to the statement being planned; returns its position. */
extern int tippy_planner_add_access(List *packed);

/* Is this the query of a cursor, whose rows WHERE CURRENT OF may name? */
extern bool tippy_planner_wants_tids(PlannerInfo *root);

#endif /* TIPPY_PLANNER_H */
