/*
 * batch.h
 *	  The apply worker's standing with its source, and its current transaction.
 */
#ifndef TIPPY_REPL_BATCH_H
#define TIPPY_REPL_BATCH_H

#include "repl/state.h"

/* A transaction ends at the first chance after this many rows. */
#define TIPPY_BATCH_ROWS 2000

/* The longest pause between two looks at what the worker waits for. */
#define TIPPY_APPLY_POLL_MS 100

typedef struct TippyApplier
{
	TippyNodeId source;
	uint64 generation; /* of the stored log that it works on */
	bool removing;	   /* it removes the copy instead */
	bool own_only;	   /* the copy is TIPPY_COPY_OWN */

	/* As of its last commit. */
	XLogRecPtr applied;
	XLogRecPtr settled;
} TippyApplier;

typedef struct TippyBatch
{
	uint64 number; /* grows at each commit */
	uint64 rows;
	MemoryContext row_context;

	/* Of its last entry. */
	XLogRecPtr position;
	XLogRecPtr settled;
	TimestampTz commit_time;

	/* Set when the transaction was given up for want of this table's lock. */
	Oid contested_table;
} TippyBatch;

extern TippyApplier tippy_applier;
extern TippyBatch tippy_batch;

/* A copy of the source's shared state, and the way to put the applied position there. */
extern TippySource tippy_applier_source(void);
extern void tippy_applier_publish(void);

/* Both exit if the work has become pointless; the next worker finds out what to do instead. */
extern void tippy_applier_check_wanted(void);
extern void tippy_applier_nap(long ms);

/* Record a state of the copy, unless its log has been discarded meanwhile. */
extern void tippy_applier_set_copy_state(TippyCopyState copy_state);

/* Call once tippy_applier.source is set. */
extern void tippy_batch_init(void);

/* Each may be called with or without a transaction, and switches to the row context if it begins or ends one. */
extern void tippy_batch_begin(void);
extern void tippy_batch_commit(void);
extern void tippy_batch_restart(void);

/* Call after an abort. */
extern void tippy_batch_forget(void);

/* If this waits too long while it holds other locks, it sets contested_table and raises. */
extern void tippy_batch_lock_table(Oid relid, bool as_guest);

/* Another worker may be adding rows that have become our source's since it checked them.  Wait for it. */
extern void tippy_batch_await_older(void);

#endif /* TIPPY_REPL_BATCH_H */
