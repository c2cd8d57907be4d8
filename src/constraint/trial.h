/*
 * trial.h
 *	  Speculative insertion on any node.
 */
#ifndef TIPPY_TRIAL_H
#define TIPPY_TRIAL_H

#include "access/tableam.h"

#include "constraint/arbiter.h"

/* "beneath" has the access method's own callbacks for speculative insertion. */
extern void tippy_trial_init(const TableAmRoutine *beneath);

/*
 * Insert and index the row on trial, unless that node's arbiters may have a rival.
 * Others see it, and wait for the trial's end rather than the transaction's.  The
 * caller holds no speculative insertion lock, and notes the row's keys.
 */
extern bool tippy_trial_begin(const TippyArbiters *arbiters, EState *estate, TupleTableSlot *row, TippyNodeId node);
extern void tippy_trial_end(Relation rel, TupleTableSlot *row, bool keep);

#endif /* TIPPY_TRIAL_H */
