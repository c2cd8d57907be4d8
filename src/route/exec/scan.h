/*
 * scan.h
 *	  The plan node that adds other nodes' rows to this node's.
 */
#ifndef TIPPY_SCAN_H
#define TIPPY_SCAN_H

#include "nodes/plannodes.h"

#define TIPPY_SCAN_NAME "Tippy Scan"

/* In place of an access: the scan is of the row that its one custom expression names. */
#define TIPPY_SCAN_CURRENT_OF (-1)

extern void tippy_scan_init(void);

/*
 * "access" is a position among the statement's accesses.  Its query and the one
 * child return the same columns, which go to "columns" of the scan's row.
 */
extern CustomScan *tippy_scan_plan(List *tlist, List *children, int access, List *columns);

extern bool tippy_is_scan_plan(const Plan *plan);
extern int tippy_scan_access(const CustomScan *plan);

#endif /* TIPPY_SCAN_H */
