/*
 * deadlock.h
 *	  Deadlocks that no single node can see.
 */
#ifndef TIPPY_DEADLOCK_H
#define TIPPY_DEADLOCK_H

#include "nodes/pg_list.h"
#include "storage/proc.h"

#include "cluster/cluster.h"

/* A client's session, cluster-wide: its process and its node. */
typedef uint64 TippySessionId;

/* A backend of this database that waits for a lock.  It may be over by the time that it is looked at. */
typedef struct TippyLockWait
{
	PGPROC *proc;
	int pid;
	TimestampTz since; /* with the pid, names the wait */
	LOCKTAG tag;
	List *holders; /* PGPROCs; a prepared transaction has none, and waits for nobody */
} TippyLockWait;

extern void tippy_deadlock_init(void);

extern List *tippy_lock_waits(void);

/* Make a wait raise 40P01.  Returns false if it was over. */
extern bool tippy_lock_wait_end(int pid, TimestampTz since);

extern TippySessionId tippy_session_id(void);

/* Count this backend's locks as another session's, or with 0 as its own again. */
extern void tippy_session_work_for(TippySessionId session);

/* The node of the session that this backend works for, which may be its own. */
extern TippyNodeId tippy_session_node(void);
extern TippyNodeId tippy_session_node_of(const PGPROC *proc);

/* Offer this backend as the first victim, should its next wait be in a cycle. */
extern void tippy_deadlock_volunteer(bool volunteer);

/* Have this backend chosen only if all in the cycle insist. */
extern void tippy_deadlock_insist(bool insist);

/* Has some backend here waited for longer than deadlock_timeout? */
extern bool tippy_deadlock_suspected(void);

/* Look for cycles, and fail those of their victims that wait on this node. */
extern void tippy_deadlock_break(void *unused);

#endif /* TIPPY_DEADLOCK_H */
