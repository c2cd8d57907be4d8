/*
 * streams.h
 *	  The worker's connections to the feeds of the other primaries.
 *
 * Nothing here blocks, or raises because of a peer.
 */
#ifndef TIPPY_VIEW_STREAMS_H
#define TIPPY_VIEW_STREAMS_H

#include "lib/stringinfo.h"

#include "cluster/cluster.h"

/* Connect to these nodes, and keep trying; drop all other connections. */
extern void tippy_streams_keep(const TippyMap *map, TippyNodeSet nodes);

/* Hand over the messages that have arrived.  Returns the nodes whose connections were lost since the last call. */
extern TippyNodeSet tippy_streams_receive(void (*deliver)(TippyNodeId node, StringInfo message));

/* A request to a node that is not open is dropped. */
extern TippyNodeSet tippy_streams_open(void);
extern void tippy_streams_send(TippyNodeId node, StringInfo request);

/* Sleep until a connection has work, the latch is set, or the deadline, which is in tippy_now_ms(). */
extern void tippy_streams_wait(int64 deadline);

#endif /* TIPPY_VIEW_STREAMS_H */
