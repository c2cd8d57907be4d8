/*
 * describe.h
 *	  Divide the scan of a shared table between this node and the others.
 */
#ifndef TIPPY_DESCRIBE_H
#define TIPPY_DESCRIBE_H

#include "nodes/pathnodes.h"

#include "route/access/access.h"
#include "route/access/ship.h"

typedef struct TippyTableScan
{
	Path *local;		/* this node's rows */
	TippyAccess access; /* the others' */
	TippyShipping shipping;
	List *kept_quals; /* those that other nodes cannot apply */
	List *far_quals;  /* those that need not be applied to their rows */
	List *columns;	  /* the attribute numbers that both return */
	bool joins_far;	  /* do they apply a join condition? */
	Expr *current_of; /* instead of an access */
} TippyTableScan;

/* The scan does what "local" does, and takes that path over. */
extern TippyTableScan *tippy_describe_scan(PlannerInfo *root, RelOptInfo *rel, Path *local, bool with_tids);

/* Put an expression of a partition's or a child's topmost parent in its own terms. */
extern Node *tippy_for_child(PlannerInfo *root, RelOptInfo *rel, Node *expression);

/* Complete an access with the parameters that its expressions need. */
extern List *tippy_finish_access(TippyAccess *access, const TippyShipping *shipping);

#endif /* TIPPY_DESCRIBE_H */
