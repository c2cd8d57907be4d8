/*
 * apply.h
 *	  Bring a view up to date with the batches that have arrived.
 *
 * Rows pass from apply.c through join.c and, if the view is grouped, reduce.c to
 * result.c.  Each has a sign: +1 if it is added, and -1 if it is removed.
 */
#ifndef TIPPY_VIEW_APPLY_H
#define TIPPY_VIEW_APPLY_H

#include "cluster/cluster.h"
#include "common/spool.h"
#include "view/definition.h"
#include "view/state.h"

/* apply.c */

/* The first "count" messages in one primary's spool make whole batches. */
typedef struct TippyArrival
{
	TippyNodeId node;
	TippySpool *messages;
	int64 count;
} TippyArrival;

/* Does the state belong to the view as it is defined now? */
extern bool tippy_view_is_built(TippyBook *state, const TippyDefinition *definition);

/*
 * For a "build", the arrivals are whole and from all primaries, and replace all
 * that the view had.  Otherwise this does nothing, and returns false, if it needs one.
 */
extern bool tippy_view_apply(Oid view, bool build, List *arrivals, TippyNodeSet members);

/* delta.c: signed rows, sorted by a hash and with removals first */

typedef struct TippyDelta TippyDelta;

extern TippyDelta *tippy_delta_begin(TupleDesc columns);
extern void tippy_delta_add(TippyDelta *delta, const Datum *values, const bool *isnull, uint32 hash, int sign);

/* NULL at the end, which also frees the delta.  The row lasts until the next call. */
extern TupleTableSlot *tippy_delta_next(TippyDelta *delta, uint32 *hash, int *sign);

/* Are these values, byte for byte, the leading columns of a row whose columns have all been read? */
extern bool tippy_same_image(TupleDesc columns, const Datum *values, const bool *isnull, TupleTableSlot *row);

/* result.c: the view's own rows */

typedef struct TippyResult TippyResult;

extern TippyResult *tippy_result_begin(Relation view);
extern void tippy_result_add(TippyResult *result, const Datum *values, const bool *isnull, int sign);
extern void tippy_result_remove_all(TippyResult *result);

/* A promise that only additions follow, which then need not be sorted if nothing was removed. */
extern void tippy_result_end_removals(TippyResult *result);
extern void tippy_result_end(TippyResult *result);

/* Raise the error for a row that is to be removed and is not there. */
extern void tippy_view_diverged(Oid view) __attribute__((noreturn));

/* reduce.c */

typedef struct TippyReducer TippyReducer;

extern TippyReducer *tippy_reduce_begin(TippyDefinition *definition, TippyBook *state, TippyResult *result);
extern void tippy_reduce_add(TippyReducer *reducer, TupleTableSlot *row, int sign);
extern void tippy_reduce_end(TippyReducer *reducer);

/* join.c */

typedef struct TippyJoin
{
	TippyDefinition *definition;
	TippyBook *state;
	TippyReducer *reducer; /* or NULL */
	TippyResult *result;
} TippyJoin;

extern TippyRowId tippy_tagged_identity(const Datum *tags);

/*
 * Pass on what some tagged rows of one input yield together with the stored rows
 * of the others.  Rows that are added are then stored themselves.
 */
extern void tippy_join_rows(TippyJoin *join, int input, Tuplestorestate *rows, int sign);

#endif /* TIPPY_VIEW_APPLY_H */
