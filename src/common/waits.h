/*
 * waits.h
 *	  What pg_stat_activity calls tippy's waits.
 */
#ifndef TIPPY_WAITS_H
#define TIPPY_WAITS_H

/* waits.c has their names, and docs/reference.md their meanings. */
typedef enum TippyWaitEvent
{
	TIPPY_WAIT_IDLE,
	TIPPY_WAIT_STORE,
	TIPPY_WAIT_MEMORY_NODE,
	TIPPY_WAIT_ETCD,
	TIPPY_WAIT_CLUSTER,
	TIPPY_WAIT_PEER,
	TIPPY_WAIT_FOLLOWERS,
	TIPPY_WAIT_LEASE,
	TIPPY_WAIT_DECODER,
	TIPPY_WAIT_LOG_FILE,
	TIPPY_WAIT_COMMIT_OUTCOME,
	TIPPY_WAIT_SEQUENCE_BLOCK,
	TIPPY_WAIT_SCHEMA_LOCK,
	TIPPY_WAIT_MOVE,
	TIPPY_WAIT_VIEW
} TippyWaitEvent;

extern void tippy_waits_init(void);

/* The wait_event_info for a wait.  Takes no lock, and never raises. */
extern uint32 tippy_wait_event(TippyWaitEvent wait);

/* Sleep until the latch is set or the time is up; then reset the latch, and serve interrupts. */
extern void tippy_nap(long ms, TippyWaitEvent wait);

#endif /* TIPPY_WAITS_H */
