/*
 * move.h
 *	  Moving shards between nodes.  docs/growth.md explains the protocol.
 */
#ifndef TIPPY_MOVE_H
#define TIPPY_MOVE_H

#include "storage/itemptr.h"
#include "utils/relcache.h"

#include "cluster/records.h"
#include "store/shard.h"

extern void tippy_move_init(void);

/* Called for each row that a move has stored here, which it does past the access method's callbacks. */
extern void (*tippy_move_arrival_hook)(Relation rel, ItemPointer tid);

/* One transaction that moves rows.  It has no padding, and travels as it is. */
typedef struct TippyMoveBatch
{
	uint64 serial;
	uint64 giver_tenure;
	uint64 taker_tenure;
	TippyNodeId giver;
	TippyNodeId taker;
} TippyMoveBatch;

/* Called within that transaction, on both nodes. */
extern void (*tippy_move_batch_hook)(const TippyMoveBatch *batch);

/* The shards of a node that this one hosts, in order, with their bytes; palloc'd. */
extern TippyShard *tippy_held_shards(const TippyRecords *records, TippyNodeId holder, int *count);

#endif /* TIPPY_MOVE_H */
