/*
 * feed.h
 *	  The changes of this node's primary rows, for one view on one node.
 *
 * The reader sends a "request", and gets batches of messages.  On the way between
 * nodes these travel as CopyData; a node's own are the same, and do not travel.
 *
 *	request	:= SUBSCRIBE number:int32 tenure:int64 schema_version:int64 relation position
 *			 | UNSUBSCRIBE number
 *			 | BARRIER number barrier:int64			for all; each answers with a batch
 *			 | DURABLE number node:int8 xid:int64		the reader needs no change below this
 *	message	:= WHOLE number input:int8 holders:int64	it has no rows of these but what follows
 *			 | ROWS number input:int8 row...
 *			 | COMMIT number barrier:int64 length:int32 moves position	ends a batch; see moves.h
 *			 | FAILURE number sqlstate:int32 text		ends the subscription
 *	row		:= key:16 serial:int64 holder:int8 (0:int8 | 1:int8 value...)
 *	position := xmin:int64 xmax:int64 tenure:int64 ninputs:int8 token:int64... xid:int64...
 *
 * A row says what its identity holds now, if anything.  So a batch can be applied
 * twice without harm.  A position is a snapshot of the feeding node; an empty one
 * asks for everything.  A token changes when the queue no longer tells the whole
 * story of an input.  If only the tenure has changed, it still tells that of the
 * node's own shards, and just those that it serves for others are sent whole.
 */
#ifndef TIPPY_VIEW_FEED_H
#define TIPPY_VIEW_FEED_H

#include "lib/stringinfo.h"
#include "storage/lock.h"

#include "cluster/cluster.h"

typedef enum TippyFeedKind
{
	TIPPY_FEED_SUBSCRIBE = 'S',
	TIPPY_FEED_UNSUBSCRIBE = 'U',
	TIPPY_FEED_BARRIER = 'B',
	TIPPY_FEED_DURABLE = 'D',
	TIPPY_FEED_WHOLE = 'W',
	TIPPY_FEED_ROWS = 'R',
	TIPPY_FEED_COMMIT = 'C',
	TIPPY_FEED_FAILURE = 'F'
} TippyFeedKind;

/* How soon a feed that wants to be called again should be, if nothing commits. */
#define TIPPY_FEED_RETRY_MS 50
#define TIPPY_FEED_SETTLE_MS 1000

typedef struct TippyFeed
{
	Oid view;
	uint32 number;
	uint64 tenure;
	bool is_far; /* the reader is another node */
	void (*send)(StringInfo message);

	MemoryContext context;
	StringInfoData position;
	StringInfoData moves; /* as last reported */
	uint64 barrier;		  /* to answer next */
	bool owes_batch;	  /* even an empty one */
	uint64 newest_xid;	  /* that it has sent a change of */
	uint64 told_xmin;	  /* of the last position that it has sent */
	int64 settles_at;	  /* when that may be brought up to date with an empty batch */
	int64 due_at;		  /* when to call it again in any case, or 0 */

	/* Those who were writing to the tables when a new reader came, and may not know of the view. */
	bool has_listed_writers;
	List *old_writers;
} TippyFeed;

extern TippyFeed *tippy_feed_create(Oid view, uint32 number, uint64 tenure, const char *position, int length,
									void (*send)(StringInfo message));
extern void tippy_feed_destroy(TippyFeed *feed);

/* "woken" says that something may have committed. */
extern bool tippy_feed_is_due(const TippyFeed *feed, bool woken, uint64 barrier);

/* Send a batch if there is cause, in a transaction of its own.  Returns false after a FAILURE. */
extern bool tippy_feed_run(TippyFeed *feed, uint64 barrier);

extern void tippy_feed_begin_message(StringInfo message, TippyFeedKind kind, uint32 number);
extern void tippy_feed_put_failure(StringInfo message, uint32 number, const ErrorData *error);

#endif /* TIPPY_VIEW_FEED_H */
