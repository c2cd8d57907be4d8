/*
 * wrap.h
 *	  Plan nodes that wrap others, such as the top one, which holds a statement's accesses.
 */
#ifndef TIPPY_WRAP_H
#define TIPPY_WRAP_H

#include "nodes/extensible.h"
#include "nodes/plannodes.h"

#define TIPPY_TOP_NAME "Tippy Statement"

/* top.c, which runs that node, completes these. */
extern CustomScanMethods tippy_top_methods;

/* "accesses" are packed, as are the forms of the statement to send away, unless NIL; see sending.h. */
extern Plan *tippy_top_plan(Plan *local, List *accesses, List *whole, List *attempt);

/* The plan's top node, or NULL if it uses no shared table. */
extern CustomScan *tippy_top_of(const PlannedStmt *plan);

#define tippy_top_accesses(top) ((List *) linitial((top)->custom_private))
#define tippy_top_whole(top) ((List *) lsecond((top)->custom_private))
#define tippy_top_attempt(top) ((List *) lthird((top)->custom_private))

/* The ModifyTable nodes of a plan, those of its WITH queries included. */
extern List *tippy_modify_plans(const PlannedStmt *plan);

/* A node for a finished plan that returns the rows of its outer plan unchanged. */
extern CustomScan *tippy_wrap_plan(Plan *outer, const CustomScanMethods *methods);
extern void tippy_begin_wrapper(CustomScanState *node, EState *estate, int eflags);
extern void tippy_end_wrapper(CustomScanState *node);

/* The state of any node of tippy's: a zeroed struct of that size, which begins with a CustomScanState. */
extern Node *tippy_node_state(Size size, const CustomExecMethods *methods);

#endif /* TIPPY_WRAP_H */
