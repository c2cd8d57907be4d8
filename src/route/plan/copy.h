/*
 * copy.h
 *	  COPY from shared tables.
 */
#ifndef TIPPY_COPY_H
#define TIPPY_COPY_H

#include "nodes/plannodes.h"

/* For a COPY that names a table: lock that, and return the plan to run in its place. */
extern PlannedStmt *tippy_copy_route(PlannedStmt *plan, Oid *table);

#endif /* TIPPY_COPY_H */
