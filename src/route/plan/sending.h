/*
 * sending.h
 *	  Statements that can be sent away whole.
 */
#ifndef TIPPY_SENDING_H
#define TIPPY_SENDING_H

#include "nodes/plannodes.h"

#include "route/access/access.h"

/* For a query that has not been planned yet; NULL if it must run here. */
extern TippyAccess *tippy_sending_form(Query *query);

/* What must hold for a writing statement to be sent away; see triggers.h. */
extern int tippy_sending_needs(PlannedStmt *plan);

/*
 * ORMs assign every column of a row, and seldom change its keys.  For an UPDATE of
 * one row, this makes another that needs only the row's node, and that does the same
 * or, if a key would change, nothing.  NULL if there is no such statement.
 */
extern TippyAccess *tippy_sending_attempt(PlannedStmt *plan, const TippyAccess *update);

#endif /* TIPPY_SENDING_H */
