/*
 * link.h
 *	  Sessions on other nodes, lent by a worker that keeps them open.
 *
 * A link is one libpq connection in pipeline mode, lent to one backend until
 * it is released.  Only tippy_link_wait() and tippy_link_next_row() wait for the
 * network, and only the latter raises because of the peer: failures arrive as replies.
 *
 * The far session outlives the link, so leave nothing in it that outlasts a
 * transaction.
 */
#ifndef TIPPY_LINK_H
#define TIPPY_LINK_H

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"

#include "cluster/cluster.h"

typedef struct TippyLink TippyLink;

typedef enum TippyReplyKind
{
	TIPPY_REPLY_ROW,	/* data: the first column of a result row, in binary; empty if null */
	TIPPY_REPLY_NOTICE, /* error: a notice or warning */
	TIPPY_REPLY_ERROR,	/* error: a command failed; the rest of its batch is skipped */
	TIPPY_REPLY_END,	/* a batch is over, also after an error */
	TIPPY_REPLY_BROKEN	/* error: the link is lost; every later reply says so again */
} TippyReplyKind;

typedef struct TippyReply
{
	TippyReplyKind kind;
	StringInfoData data; /* allocated in the current context */
	ErrorData *error;	 /* likewise; with the peer's SQLSTATE and all its fields */
	bool unsent;		 /* BROKEN: the peer surely received nothing on this link */
} TippyReply;

extern void tippy_link_init(void);

/* The link is the caller's until released, or until the process exits. */
extern TippyLink *tippy_link_acquire(TippyNodeId node);

/* Add one command to the current batch.  "argument" is its bytea $1, or NULL. */
extern void tippy_link_add(TippyLink *link, const char *sql, const StringInfoData *argument);

/* Send the batch, closed by a Sync.  Several batches may be under way; each holds at most 1 GB. */
extern void tippy_link_send(TippyLink *link);

/* Take the link's next reply, if one has arrived. */
extern bool tippy_link_poll(TippyLink *link, TippyReply *reply);

/*
 * Sleep until a reply may have arrived on any link, serving interrupts unless
 * they are held.  Returns false at the deadline, a time of tippy_steady_now()
 * (0 for none: a link to a silent node breaks by itself).
 */
extern bool tippy_link_wait(TimestampTz deadline);

/* Wait for the next row, passing over notices.  Returns false at the end of a batch, and raises if that fails. */
extern bool tippy_link_next_row(TippyLink *link, StringInfo row);

/*
 * The rest never wait or raise, so they may be called while aborting.
 *
 * "cancel" interrupts the batches sent so far; their replies still arrive, and
 * later batches are held back until the cancel can no longer hit them.  A link
 * that is still waiting for a connection breaks instead, with "unsent" set.
 *
 * "release" drops unread replies.  The worker cancels what is still running,
 * rolls back an open transaction and keeps the connection for another backend.
 */
extern void tippy_link_cancel(TippyLink *link);
extern void tippy_link_release(TippyLink *link);

/* Report a reply's notice or error at "elevel", naming the node. */
extern void tippy_link_report(int elevel, TippyNodeId node, const TippyReply *reply);

/* Batches that this server's backends have sent to peers. */
extern uint64 tippy_link_calls(void);

#endif /* TIPPY_LINK_H */
