/*
 * deadlock.h
 *	  Deadlocks that no single node can see.
 */
#ifndef TIPPY_DEADLOCK_H
#define TIPPY_DEADLOCK_H

#include "cluster/cluster.h"

/* A client's session, cluster-wide: its process and its node. */
typedef uint64 TippySessionId;

extern void tippy_deadlock_init(void);

extern TippySessionId tippy_session_id(void);

/* Count this backend's locks as another session's, or with 0 as its own again. */
extern void tippy_session_work_for(TippySessionId session);

/* The node of the session that this backend works for, which may be its own. */
extern TippyNodeId tippy_session_node(void);

/* Offer this backend as the first victim, should its next wait be in a cycle. */
extern void tippy_deadlock_volunteer(bool volunteer);

/* Have this backend chosen only if all in the cycle insist. */
extern void tippy_deadlock_insist(bool insist);

/* Has some backend here waited for longer than deadlock_timeout? */
extern bool tippy_deadlock_suspected(void);

/* Look for cycles, and fail those of their victims that wait on this node. */
extern void tippy_deadlock_break(void *unused);

#endif /* TIPPY_DEADLOCK_H */
