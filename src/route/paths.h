/*
 * paths.h
 *	  The ways to read a shared table.
 */
#ifndef TIPPY_PATHS_H
#define TIPPY_PATHS_H

#include "nodes/pathnodes.h"

#include "route/access.h"
#include "route/ship.h"

/* How a table is scanned. */
typedef struct TippyTableScan
{
	Path *local;		/* this node's rows */
	TippyAccess access; /* the others' */
	TippyShipping shipping;
	List *kept_quals; /* those that other nodes cannot apply */
	List *far_quals;  /* those that need not be applied to their rows */
	List *columns;	  /* the attribute numbers that both return */
} TippyTableScan;

extern void tippy_paths_init(void);
extern void tippy_aggregate_init(void);

/* The scan behind a relation's cheapest path, or NULL if that is of another kind. */
extern TippyTableScan *tippy_table_scan_of(RelOptInfo *rel);

/* Complete an access with the parameters that its expressions need. */
extern List *tippy_finish_access(TippyAccess *access, const TippyShipping *shipping);

/* A path that returns the rows of "local", then those of other nodes. */
extern CustomPath *tippy_scan_path(RelOptInfo *rel, PathTarget *target, Path *local, bool by_key,
								   const struct CustomPathMethods *methods);

#endif /* TIPPY_PATHS_H */
