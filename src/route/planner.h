/*
 * planner.h
 *	  Plan statements on shared tables.
 */
#ifndef TIPPY_PLANNER_H
#define TIPPY_PLANNER_H

#include "route/access.h"

extern void tippy_planner_init(void);

/* Add a packed access to the statement being planned; returns its position. */
extern int tippy_planner_add_access(List *packed);

#endif /* TIPPY_PLANNER_H */
