/*
 * paths.h
 *	  The ways to read a shared table.
 */
#ifndef TIPPY_PATHS_H
#define TIPPY_PATHS_H

#include "route/plan/describe.h"

extern void tippy_paths_init(void);
extern void tippy_aggregate_init(void);

/* The scan behind a path, or NULL if that is of another kind. */
extern TippyTableScan *tippy_table_scan_of(Path *path);

/* A path that returns the rows of "local", then those of other nodes. */
extern CustomPath *tippy_scan_path(RelOptInfo *rel, PathTarget *target, Path *local, bool by_key,
								   const struct CustomPathMethods *methods);

#endif /* TIPPY_PATHS_H */
