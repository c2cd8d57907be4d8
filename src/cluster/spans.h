/*
 * spans.h
 *	  Which node holds the rows of a key, now that shards can move.
 *
 * A key that an origin issues, and that a home column may hold, lies in a span:
 * a stretch of that origin's counters with one holder.  A row is stored under a
 * hidden key that has the same counter and also says who its holder is.  So what
 * a hidden key means never changes, and a move replaces rows by others.
 *
 * A holder is a node.  While it is deposed, its host serves its rows.
 */
#ifndef TIPPY_SPANS_H
#define TIPPY_SPANS_H

#include "cluster/records.h"

#define TIPPY_COUNTER_END (TIPPY_COUNTER_MAX + 1)

extern const char *const tippy_span_phase_names[];

extern void tippy_spans_init(void);

/* The span around a counter.  Its holder is TIPPY_NO_NODE if the origin has no shards. */
extern TippySpan tippy_span_at(const TippyRecords *records, TippyOrigin origin, uint64 counter);

/* Visits the spans of all origins in order; start with "span" zeroed.  Returns false after the last. */
extern bool tippy_span_next(const TippyRecords *records, TippySpan *span);

/* Whose weight a span counts toward: the giver's, until it has settled. */
static inline TippyNodeId
tippy_span_owner(const TippySpan *span)
{
	return span->phase == TIPPY_SPAN_SETTLED ? span->holder : span->giver;
}

/* The origin of the keys that a member issues. */
extern TippyOrigin tippy_member_origin(const TippyMap *map, TippyNodeId node);

/* The member that is issuing the keys of a span's origin, if one is. */
extern TippyNodeId tippy_span_issuer(const TippyRecords *records, const TippySpan *span);

/* The first half of the hidden keys under which a node holds an origin's rows. */
extern TippyOrigin tippy_stored_origin(const TippyRecords *records, TippyOrigin origin, TippyNodeId holder);

/* The holder that a hidden key names, or TIPPY_NO_NODE. */
extern TippyNodeId tippy_row_holder(const TippyRecords *records, const TippyKey *key);

/* Might the hidden keys of these two origins be the same? */
extern bool tippy_origins_collide(TippyOrigin a, TippyOrigin b);

/*
 * Add to a transaction what makes these counters one span, with a new roster.  The
 * span lies within a present one.  What it leaves of that stays with, or goes back
 * to, that span's owner.
 */
extern void tippy_records_put_span(TippyEtcdTxn *txn, TippyRecords *records, const TippySpan *span);
extern void tippy_records_put_duties(TippyEtcdTxn *txn, TippyRecords *records);

/* Count the current transaction among those that a move waits for. */
extern void tippy_spans_use(void);
extern bool tippy_spans_in_use(void);

/*
 * Wait for the other transactions here that have used spans of a lower roster.
 * Returns 0, or at the deadline the process that runs one of them.
 */
extern int tippy_spans_await_users(int64 roster, int64 deadline);

/* The current transaction reads with a snapshot that may be older than itself. */
extern void tippy_spans_distrust_age(void);

/* The current transaction runs a statement whose caller has found that all its keys name this node. */
extern void tippy_spans_trust_caller(void);

/*
 * Make a shard key for a row that no value places and that is to be stored here:
 * the writer's with the given counter if that will do, else one that other rows
 * may have too.  Returns false if this node has no span that takes new rows.
 */
extern bool tippy_key_place_free(TippyKey *key, uint64 counter, TippyNodeId writer);

/* For the agent, before it replaces the records that the server sees. */
extern void tippy_spans_before_change(const TippyRecords *old, const TippyRecords *records);

/* For records.c. */
extern bool tippy_decode_span(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair);
extern bool tippy_decode_duties(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair);

#endif /* TIPPY_SPANS_H */
