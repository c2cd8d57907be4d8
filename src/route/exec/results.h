/*
 * results.h
 *	  Run a writing statement on far nodes, and keep what it returns.
 */
#ifndef TIPPY_RESULTS_H
#define TIPPY_RESULTS_H

#include "route/exec/statement.h"

typedef struct TippyResults TippyResults;

extern TippyResults *tippy_results_create(TippyStatement *statement);

/* Is the statement the whole transaction, with nothing to follow the far work? */
extern bool tippy_results_may_commit(TippyStatement *statement);

/*
 * Send the statement to a node, without waiting.  If "last", it is all that the
 * statement does anywhere, and the commit goes along if it may.
 */
extern void tippy_results_send(TippyResults *results, TippyNodeId node, const StringInfoData *params, int sets,
							   bool last);

/* Wait for all that was sent, and count its rows as processed. */
extern void tippy_results_wait(TippyResults *results);

extern void tippy_results_add_local(TippyResults *results, TupleTableSlot *row);

/* Say which node is to supply the next row, so that rows return in that order. */
extern void tippy_results_expect(TippyResults *results, TippyNodeId node);

/* The next row: a local one in "local", or, if that is NULL, a far one in the arrays. */
extern bool tippy_results_next(TippyResults *results, TupleTableSlot **local, Datum *values, bool *nulls);

extern void tippy_results_free(TippyResults *results);

/* If set, says whether an UPDATE is sure to leave a generated column as it is. */
extern bool (*tippy_keeps_column_hook)(Relation rel, const Query *update, AttrNumber generated);

#endif /* TIPPY_RESULTS_H */
