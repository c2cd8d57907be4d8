/*
 * shared.h
 *	  What the processes of a database know about its views, and the start of its worker.
 *
 * A database has a slot, and a worker, only while it has views.
 */
#ifndef TIPPY_VIEW_SHARED_H
#define TIPPY_VIEW_SHARED_H

#include "datatype/timestamp.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/lockdefs.h"
#include "storage/lwlock.h"

#include "view/catalog.h"

/*
 * A "barrier" is a number that a waiter draws.  A view has reached it once it has
 * all that every primary had committed by then.
 */
typedef struct TippyViewStatus
{
	Oid view; /* invalid for a free entry */
	bool building;
	bool unheard;			  /* some primary's changes are not arriving */
	bool held_up;			  /* it could not get a lock, or a feed had to be put off */
	TimestampTz behind_since; /* when the oldest that have arrived, and wait, did; or 0 */
	uint64 reached;

	/* Of a view that has stopped. */
	int error_code;
	uint64 failed_after; /* the barrier that its last try followed */
	char error[400];
} TippyViewStatus;

/* tippy_views_lock protects all but the counters. */
typedef struct TippyViewSlot
{
	Oid database; /* invalid for a free slot */
	pid_t worker; /* 0 unless it runs */
	Latch *latch;
	int64 next_launch;

	pg_atomic_uint64 barrier;
	pg_atomic_uint64 wakes;
	pg_atomic_uint32 trim_wanted;
	ConditionVariable woken;	/* for the feeds */
	ConditionVariable reported; /* for those who wait for a status */

	TippyViewStatus statuses[TIPPY_MAX_VIEWS];
} TippyViewSlot;

extern LWLock *tippy_views_lock;

extern void tippy_views_shared_init(void);

/* A database's slot, or NULL. */
extern TippyViewSlot *tippy_views_slot(Oid database);

/*
 * Have the current database's worker and feeds look for work.  Without "needed",
 * do nothing unless it has a slot.  Returns false if no worker could be started.
 * Never raises.
 */
extern bool tippy_views_wake(bool needed);

/* The same, when it is needed.  Returns the slot, or reports at this level and returns NULL. */
extern TippyViewSlot *tippy_views_need_worker(int level);

/* Have the worker trim the queue soon. */
extern void tippy_views_ask_to_trim(void);

/* For the worker: replace a status in its slot, and wake those who wait for it. */
extern void tippy_views_report(TippyViewStatus *shared, const TippyViewStatus *status);

/* End a database's worker, which comes back after a second if the database is still there. */
extern void tippy_views_interrupt(Oid database);
extern void tippy_views_forget_database(Oid database);

/* For the worker: take the place in its slot, or get NULL; and give up the slot for good. */
extern TippyViewSlot *tippy_views_attach(Oid database);
extern void tippy_views_release(void);

/* Creators of views share this lock, and the worker takes it alone before it concludes that there are none. */
extern bool tippy_views_lock_creation(LOCKMODE mode, bool wait);

/*
 * Read the count of wake-ups, after a short pause if it has grown.  That lets the
 * writer answer its client first, and gathers a stream of commits into batches.
 */
extern uint64 tippy_views_take_wakes(TippyViewSlot *slot, uint64 seen);

#endif /* TIPPY_VIEW_SHARED_H */
