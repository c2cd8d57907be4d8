/*
 * position.h
 *	  How far a reader has got in this node's queue.  feed.h has the format.
 */
#ifndef TIPPY_VIEW_POSITION_H
#define TIPPY_VIEW_POSITION_H

#include "view/definition.h"
#include "view/state.h"

typedef struct TippyPosition
{
	uint64 xmin;
	uint64 xmax; /* 0 in an empty position */
	uint64 tenure;
	uint64 tokens[TIPPY_MAX_INPUTS];
	int nrunning;
	uint64 *running;
} TippyPosition;

/* Returns false to end the search. */
typedef bool (*TippyChangeVisitor)(const TippyQueued *change, void *argument);

/* A 32-bit xid that is near the present, with its epoch. */
extern uint64 tippy_widen_xid(TransactionId xid);

extern TippyPosition tippy_position_decode(StringInfoData bytes);
extern void tippy_position_encode(StringInfo out, Snapshot snapshot, uint64 tenure, const uint64 *tokens, int ninputs);

/* Visit a table's changes that the queue's snapshot sees, and the position does not. */
extern void tippy_position_visit(TippyBook *queue, Oid relid, const TippyPosition *position, TippyChangeVisitor visit,
								 void *argument);

/* When the oldest change was written that this node has committed past a position of its own; 0 if there is none. */
extern TimestampTz tippy_position_oldest_change(Oid view, StringInfo bytes);

#endif /* TIPPY_VIEW_POSITION_H */
