/*
 * region.h
 *	  Where a session's new rows are homed; see also tippy_write_node().
 */
#ifndef TIPPY_REGION_H
#define TIPPY_REGION_H

#include "cluster/cluster.h"

extern void tippy_region_init(void);

/* The origin of the keys that a member issues. */
extern TippyOrigin tippy_node_origin(TippyNodeId node);

#endif /* TIPPY_REGION_H */
