/*
 * capture.h
 *	  Note which rows of the views' tables change, and forget that in time.
 */
#ifndef TIPPY_VIEW_CAPTURE_H
#define TIPPY_VIEW_CAPTURE_H

#include "cluster/cluster.h"

extern void tippy_capture_init(void);

/* Have the worker and the feeds look, once this transaction has committed. */
extern void tippy_capture_wake_at_commit(void);

/* Record that a node has durably applied all of a view's changes below an xid. */
extern void tippy_capture_note_reader(Oid view, TippyNodeId node, uint64 xid);

typedef enum TippyTrimmed
{
	TIPPY_TRIMMED_ALL,
	TIPPY_TRIMMED_ENOUGH, /* the rest is still needed */
	TIPPY_TRIMMED_SOME	  /* call again, in a new transaction */
} TippyTrimmed;

/* Remove the changes that all readers have, and the state of dropped views.  Only the worker may. */
extern TippyTrimmed tippy_capture_trim(TippyNodeSet readers);

/* How soon to trim again what was still needed, in case no reader reports. */
extern int tippy_capture_recheck_ms(void);

#endif /* TIPPY_VIEW_CAPTURE_H */
