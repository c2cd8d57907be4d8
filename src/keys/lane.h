/*
 * lane.h
 *	  Issue the values of this node's blocks.
 */
#ifndef TIPPY_LANE_H
#define TIPPY_LANE_H

#include "keys/blocks.h"

extern void tippy_lane_init(void);

/*
 * Get the next ordinal for a row that is to live on the given node; false if
 * there is none up to the limit.  Waits for etcd only when the reserve has run
 * out, or for a new block of another node.
 */
extern bool tippy_lane_draw(TippyToken token, TippyNodeId node, int64 limit, int64 *ordinal);

/* After every node has learned of the epoch: let its setter issue "start", whoever holds that. */
extern void tippy_lane_give_start(TippyToken token, int64 epoch);

/* At least the highest ordinal that this node has issued in the epoch; PG_INT64_MIN for none. */
extern int64 tippy_lane_highest(TippyToken token);

#endif /* TIPPY_LANE_H */
