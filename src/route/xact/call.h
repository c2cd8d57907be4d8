/*
 * call.h
 *	  Run a procedure on other nodes as part of the current transaction.
 *
 * The far side of a call belongs to the caller's transaction: it follows
 * savepoints, and commits with it, in two phases if several nodes wrote.  It
 * runs as the calling role and under the caller's settings.
 */
#ifndef TIPPY_CALL_H
#define TIPPY_CALL_H

#include "lib/stringinfo.h"

#include "common/watch.h"
#include "route/xact/participant.h"

/* Reads its request, and appends its answer to "reply". */
typedef void (*TippyProcedure)(StringInfo request, StringInfo reply);

extern void tippy_call_init(void);

/* Sends the work that was put off, so that no call overtakes it.  Set while the library is preloaded. */
extern void (*tippy_before_call_hook)(void);

/*
 * Call while the library is preloaded.  The name is part of the protocol.  An
 * internal procedure runs no users' code, and so as a superuser.
 */
extern void tippy_call_register(const char *name, TippyProcedure procedure);
extern void tippy_call_register_internal(const char *name, TippyProcedure procedure);

/*
 * Call a procedure on all the given nodes at once, this one too if it is among
 * them, and wait for all.  A far error is raised here with its SQLSTATE.  If
 * "replies" is not NULL, it has TIPPY_MAX_NODES elements, and each node's is set.
 */
extern void tippy_call(TippyNodeSet nodes, const char *name, const StringInfoData *request, StringInfoData *replies);

/* Begin a call to one other node; "then" and "flags" are tippy_exchange_send()'s. */
extern TippyExchange *tippy_call_start(TippyNodeId node, const char *name, const StringInfoData *request,
									   const char *then, int flags);

/* Wait for a call that sends no parts, and free it.  "reply" may be NULL. */
extern void tippy_call_finish(TippyExchange *exchange, StringInfo reply);

/* In a procedure: send a message ahead of the reply. */
extern void tippy_call_send_part(const StringInfoData *part);

/* Is this backend working for a session on another node?  Then it may call no others. */
extern bool tippy_serving_peer(void);

/* Armed when it begins to. */
extern TippyWatch tippy_serving_watch;

#endif /* TIPPY_CALL_H */
