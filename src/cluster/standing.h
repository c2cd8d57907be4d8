/*
 * standing.h
 *	  For a worker that keeps one libpq pipeline to each peer, and never blocks on one.
 */
#ifndef TIPPY_STANDING_H
#define TIPPY_STANDING_H

#include "libpq-fe.h"

#include "cluster/cluster.h"

/* Have the next wait, and only that, watch a node's connection for these events. */
extern void tippy_standing_watch(TippyNodeId node, const PGconn *connection, uint32 events);

/*
 * Wait, reset the latch, and return the nodes whose sockets are ready.  A latch
 * that is set may hide those; "latched", unless NULL, tells if it was.
 */
extern TippyNodeSet tippy_standing_wait(long timeout_ms, bool *latched);

/*
 * Send the one query that a connection is for, with a text parameter or none, and
 * a sync.  Its result is binary.  "prepared" is whether PGRES_COMMAND_OK has ever
 * come back.  Returns false if the connection has failed.
 */
extern bool tippy_standing_ask(PGconn *connection, bool prepared, const char *query, const char *parameter);

/* The next result that has arrived, or NULL. */
extern PGresult *tippy_standing_result(PGconn *connection);

#endif /* TIPPY_STANDING_H */
