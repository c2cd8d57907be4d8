/*
 * placement.h
 *	  Choose the followers of a node's log.
 */
#ifndef TIPPY_PLACEMENT_H
#define TIPPY_PLACEMENT_H

#include "cluster/records.h"

/* Differences between round trips below this many microseconds, or below a quarter, are noise. */
#define TIPPY_DISTANCE_NOISE_US 5000

/*
 * These edit the primary's sets in the records, and return whether they changed
 * anything.  "absent" are the nodes that have been down long enough to replace.
 */
extern bool tippy_place_followers(TippyRecords *records, TippyNodeId primary, TippyNodeSet absent);
extern bool tippy_place_synchronous(TippyRecords *records, TippyNodeId primary);

/* May a log's sets be changed now?  A handover goes faster if its compare-and-swap finds them as they were. */
extern bool tippy_placement_may_change(const TippyMap *map, TippyNodeId primary);

/* The members in a node's region. */
extern TippyNodeSet tippy_region_of(const TippyMap *map, TippyNodeId node);

/* There must be a candidate. */
extern TippyNodeId tippy_nearest_node(const TippyRecords *records, TippyNodeId node, TippyNodeSet candidates);

/* Who should serve a node's shards: itself if it can, or else the nearest to it. */
extern TippyNodeId tippy_place_host(const TippyRecords *records, TippyNodeId node);

/* Does every node that is up have the followers that it should, and have they caught up?  Never raises. */
extern bool tippy_placement_is_settled(const TippyRecords *records);

/* Log the primary's sets, and why they are as they are. */
extern void tippy_placement_log(const TippyRecords *records, TippyNodeId primary, const char *reason);

#endif /* TIPPY_PLACEMENT_H */
