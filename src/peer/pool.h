/*
 * pool.h
 *	  The peer worker's connections: how many there are, and which is free.
 */
#ifndef TIPPY_POOL_H
#define TIPPY_POOL_H

#include "peer/connection.h"
#include "peer/reply.h"

/* The name of the worker's database, which is also its peers'. */
extern char *tippy_peer_database;

extern void tippy_pool_init(void);

/*
 * Borrow a connection, or return NULL; call again in every round until there is
 * one.  If there is no point in waiting on, "why" is set to a string of the
 * caller's, and "fault" too.
 */
extern TippyConnection *tippy_pool_borrow(TippyNodeId node, TimestampTz since, TippyLinkFault *fault, char **why);
extern void tippy_pool_return(TippyConnection *connection);

/* A round: advance what is not lent, serve the borrowers, adjust, sleep. */
extern void tippy_pool_advance(void);
extern void tippy_pool_adjust(void);
extern void tippy_pool_sleep(void);

/* Say goodbye to the peers, before exiting. */
extern void tippy_pool_close(void);

#endif /* TIPPY_POOL_H */
