/*
 * state.h
 *	  What the processes of replication share.  Private to this directory.
 *
 *	commit.c, gate.c	backends: wait for acknowledgement
 *	permit.c			backends: the right to use this node's shards
 *	schema.c			backends: markers and resent tables
 *	drain.c				backends: wait for the followers to apply
 *	decode.c			one worker: WAL to the outgoing log
 *	send.c, stream.c	one worker: the outgoing log to the followers
 *	build.c				a worker for each new copy: a snapshot to the sender
 *	receive.c			a backend for each source: the network to an incoming log
 *	apply.c				a worker for each source: that log to the tables
 *	replay.c			in that worker: entries
 *	batch.c				likewise: its transactions
 *	copies.c			likewise: rows and their index entries
 *	supervise.c			in the sender: starts those workers
 *	sealed.c			failover: the logs whose shards are changing hands
 *
 * A position in a node's log is the end of a commit record in that node's WAL.
 */
#ifndef TIPPY_REPL_STATE_H
#define TIPPY_REPL_STATE_H

#include "access/htup.h"
#include "access/xlogdefs.h"
#include "datatype/timestamp.h"
#include "port/atomics.h"
#include "postmaster/bgworker.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/lock.h"
#include "storage/spin.h"
#include "utils/relcache.h"
#include "utils/snapshot.h"

#include "cluster/cluster.h"
#include "common/watch.h"
#include "repl/decisions.h"
#include "repl/demand.h"
#include "repl/log.h"

#define TIPPY_ALL_NODES (~(TippyNodeSet) 0)

/* A follower of this node's log, as the sender last heard. */
typedef struct TippyFollower
{
	bool connected;
	bool own_only;			  /* its copy is TIPPY_COPY_OWN */
	bool building;			  /* schema changes do not wait for it */
	TransactionId skipped_by; /* the last one that did not */
	XLogRecPtr received;
	XLogRecPtr applied;
	uint64 sent_bytes;
	uint64 builds;
} TippyFollower;

/* A log that this node follows.  It is changed under the source's lock. */
typedef struct TippySource
{
	TippyCopyState state; /* TIPPY_COPY_VOID until the source has called */
	uint64 session;		  /* of the one backend that may append */
	uint64 generation;	  /* grows whenever the stored log is thrown away */
	XLogRecPtr received;
	XLogRecPtr acknowledged; /* announced by the source: apply stops here */
	XLogRecPtr needed;		 /* likewise: some follower lacks what comes after */
	XLogRecPtr applied;
	XLogRecPtr settled;		 /* that of the last entry applied */
	XLogRecPtr repaired;	 /* as in the control file */
	XLogRecPtr committed_at; /* apply's last commit in this node's WAL */
	uint64 committed_by;	 /* and its full transaction id */
	uint64 batch_tenure;	 /* one more than the tenure in which apply's open transaction began; or 0 */
	int64 lease_end;		 /* of the last lease given to the source, in tippy_now_ms() */
	RepOriginId origin;
	Latch *apply_latch;
} TippySource;

/* One database's replication. */
typedef struct TippyReplState
{
	Oid database;
	ConditionVariable advanced; /* acknowledged, or a follower's state, has changed; see tippy_wake_waiters() */
	ConditionVariable released; /* a writer has left the register */
	pg_atomic_uint32 writers;	/* how many are in it */

	/* For permit.c.  Times are in tippy_now_ms(). */
	pg_atomic_uint64 lease_end; /* of the synchronous followers' leases, the first to end */
	pg_atomic_uint64 fences;	/* how often the permits have been withdrawn */
	pg_atomic_uint64 inherited; /* the last transaction that applied rows which this node may have gained */
	int64 earlier_leases_end;	/* those that it gave before it started */
	bool vouched_for;			/* each whole follower has been asked whether this node has lost commits */

	slock_t mutex; /* guards all that follows */

	XLogRecPtr birth;		 /* where the outgoing log began; invalid until it is open */
	XLogRecPtr last;		 /* its last entry */
	XLogRecPtr decoded;		 /* it holds every commit up to here */
	XLogRecPtr acknowledged; /* and so do the synchronous followers up to here */
	XLogRecPtr oldest_part;	 /* of those that are unfinished; or invalid */
	XLogRecPtr orphaned;	 /* commits up to here may have no writer waiting for them */
	XLogRecPtr needed;		 /* some follower has not applied what comes after */
	TimestampTz decoder_busy_at;
	TimestampTz delivered_at;  /* when the slowest synchronous follower last took data */
	uint64 progress_requests;  /* raised by those who wait for "applied" */
	TimestampTz hurried_until; /* see tippy_repl_hurry() */
	Latch *decoder_latch;
	Latch *sender_latch;

	TippyFollower followers[TIPPY_MAX_NODES];
	TippySource sources[TIPPY_MAX_NODES];
} TippyReplState;

/* Heavyweight locks of our own, within the database. */
typedef enum TippyReplLock
{
	TIPPY_LOCK_COMMIT,	  /* shared while a commit becomes visible; see build.c */
	TIPPY_LOCK_SOURCE,	  /* the files of one incoming log */
	TIPPY_LOCK_DECISIONS, /* to remove some */
	TIPPY_LOCK_ADMITTED,  /* held by a schema change that lets apply pass its fence */
	TIPPY_LOCK_GUEST	  /* held by apply while it does */
} TippyReplLock;

/* The message that a builder puts in the WAL, so that its snapshot's position is that of an entry. */
#define TIPPY_CUT_PREFIX "tippy"

extern int tippy_commit_timeout;
extern int tippy_max_log_size;

/* Arm it with any state of a transaction in commit.c, demand.c, drain.c, permit.c or schema.c. */
extern TippyWatch tippy_commit_watch;

/* repl.c */
extern bool tippy_is_replicated_kind(Relation rel);

/* state.c */
extern void tippy_repl_state_init(void);
extern TippyReplState *tippy_repl_state(void);
extern NameData tippy_repl_slot_name(Oid database);
extern void tippy_repl_drop_stale_origins(void);
extern LOCKTAG tippy_repl_lock_tag(TippyReplLock kind, Oid object);
extern char *tippy_repl_origin_name(TippyNodeId source);
extern XLogRecPtr tippy_repl_read(const XLogRecPtr *field);
extern void tippy_repl_wake(Latch *const *field);
extern void tippy_repl_hurry(void);
extern void tippy_repl_worker_start(Oid database, Latch **(*latch_field)(TippyReplState *) );
extern void tippy_repl_worker_interrupts(void);
extern BackgroundWorkerHandle *tippy_repl_launch(const char *type, const char *function, TippyNodeId peer,
												 uint32 argument);
extern uint32 tippy_repl_launch_argument(void);

/* commit.c */
extern void tippy_commit_init(void);
extern uint64 tippy_table_bit(Oid relid);
extern void tippy_commit_note_entry(void);
extern bool tippy_commit_has_entry(void);
extern int tippy_commit_patience(void);
extern bool tippy_commits_are_pending(void);
extern void tippy_wake_waiters(XLogRecPtr up_to);
extern void tippy_wait_for_commits(Snapshot snapshot, uint64 tables, TippyDemand of_tables);

/* permit.c */
extern void tippy_permit_init(void);
extern bool tippy_permit_is_held(void);
extern void tippy_permit_check_tenure(void);
extern void tippy_permit_before_commit(void);
extern void tippy_permit_end_transaction(void);

/* decisions.c */
extern TippyDecision tippy_decision_of_row(Relation table, HeapTuple row);

/* gate.c */
extern void tippy_gate_init(void);

/* schema.c */
extern void tippy_schema_note_write(Relation rel);
extern uint64 tippy_schema_before_commit(void);
extern void tippy_schema_end_subtransaction(SubTransactionId aborted);
extern void tippy_schema_end_transaction(void);
extern int64 tippy_schema_version_at(Snapshot snapshot);
extern bool tippy_schema_has_reached(int64 version);
extern bool tippy_is_outbox(Relation rel);

/* drain.c */
extern void tippy_drain(long timeout_ms, bool builds_too);
extern TippyNodeSet tippy_drained_followers(void);
extern void tippy_drain_end_transaction(void);

/* apply.c */
extern RepOriginId tippy_source_origin(TippyNodeId source, const XLogRecPtr *position);

/* supervise.c */
extern void tippy_supervise_apply(TimestampTz now, TimestampTz *wake_at);
extern void tippy_stop_apply(void);

/* receive.c */
extern void tippy_source_lock(TippyNodeId source);
extern void tippy_source_unlock(TippyNodeId source);
extern void tippy_source_resume(TippyNodeId source, const TippyLogControl *control, XLogRecPtr received);
extern void tippy_source_discard(TippyNodeId source, TippyLogControl *control, TippyCopyState state);
extern bool tippy_source_is_abandoned(TippyNodeId source, const TippyLogControl *control);

#endif /* TIPPY_REPL_STATE_H */
