/*
 * handover.h
 *	  What replication offers to those who pass shards from one node to another.
 *
 * Deadlines are in tippy_now_ms().
 */
#ifndef TIPPY_REPL_HANDOVER_H
#define TIPPY_REPL_HANDOVER_H

#include "utils/relcache.h"

#include "repl/reader.h"

/*
 * permit.c.  Both are for a node whose phase keeps new transactions out, and let
 * the running ones finish until "grace_end".  After "withdraw" has returned true
 * none of them can commit or prepare; after "terminate", none is left.
 */
extern bool tippy_permits_withdraw(int64 grace_end, int64 deadline);
extern bool tippy_permits_terminate(int64 grace_end, int64 deadline);

/* This node's copy of a log that takes no more from its source. */
typedef struct TippySealedLog
{
	bool whole; /* if not, the rest means nothing */
	XLogRecPtr birth;
	XLogRecPtr last;
} TippySealedLog;

/* sealed.c.  Durably refuse the source's epochs before this one, and add any frames that continue the log. */
extern TippySealedLog tippy_sealed_extend(TippyNodeId source, uint64 epoch, StringInfo frames);

/* Append some megabytes of whole entries; false if the log does not go back so far. */
extern bool tippy_sealed_read(TippyNodeId source, XLogRecPtr after, XLogRecPtr last, StringInfo frames);

/* The unfinished parts, and adding the entry that finishes the first of them, which returns the rest. */
extern List *tippy_sealed_parts(TippyNodeId source, XLogRecPtr last);
extern List *tippy_sealed_finish(TippyNodeId source, uint64 epoch, List *parts, bool commit);

/* Is a decision among the entries that have not been applied?  Look in the table afterwards. */
extern bool tippy_sealed_has_decision(TippyNodeId source, uint64 id);

/* When the last lease that this node may have given a source ends, and whether it has heard from it since starting. */
extern int64 tippy_source_lease_end(TippyNodeId source, bool *heard);

/*
 * Apply a source's log, which has no more to come in this tenure, to its last
 * entry, and make that durable.  Returns false at the deadline.
 */
extern bool tippy_source_apply_all(TippyNodeId source, uint64 tenure, XLogRecPtr last, int64 deadline);

/* Give up the copy of a source, which will build a new one. */
extern void tippy_source_give_up(TippyNodeId source);

/*
 * Begin to follow this node's heir for the sake of this node's own shards, whose
 * rows are here as they were at that position of its log.  Call outside a transaction.
 */
extern void tippy_source_follow_own(TippyNodeId source, const TippyLogControl *log, XLogRecPtr position);

/* How far a follower that does so has applied this node's log; invalid for any other. */
extern XLogRecPtr tippy_follower_own_position(TippyNodeId follower);

/* Let the source's entries up to a position find rows missing, for it has sent those again by then. */
extern void tippy_source_expect_repair(TippyNodeId source, XLogRecPtr position);

/* Wait until this node's log holds all that is committed, and return its last entry; invalid at the deadline. */
extern XLogRecPtr tippy_outgoing_await(bool acknowledged, int64 deadline, XLogRecPtr *birth);

/* schema.c.  Have this transaction send rows to the followers as they are now, or their absence. */
extern void tippy_repl_resend_rows(Relation rel, const TippyRowId *ids, int count);

#endif /* TIPPY_REPL_HANDOVER_H */
