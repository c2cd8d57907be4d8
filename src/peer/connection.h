/*
 * connection.h
 *	  One of the peer worker's libpq connections.  Nothing here blocks.
 */
#ifndef TIPPY_CONNECTION_H
#define TIPPY_CONNECTION_H

#include "lib/ilist.h"

#include "peer/cancel.h"
#include "peer/link.h"

/* Replies are handed to the backend when this many bytes have gathered, if not before. */
#define TIPPY_REPLY_BUFFER_SIZE (32 * 1024)

typedef enum TippyConnectionState
{
	TIPPY_CONNECTION_OPENING, /* -> IDLE */
	TIPPY_CONNECTION_IDLE,	  /* -> LENT; a chore may still be under way */
	TIPPY_CONNECTION_LENT,	  /* -> DRAINING */
	TIPPY_CONNECTION_DRAINING /* -> IDLE, once its batches and its cancel are over */
} TippyConnectionState;

typedef struct TippyConnection
{
	dlist_node in_pool;
	TippyNodeId node;
	char address[TIPPY_ADDRESS_LEN];
	TippyConnectionState state;
	TimestampTz state_since;
	TimestampTz last_heard;

	PGconn *libpq;
	char *failure; /* if set, why the connection is of no more use */
	uint32 awaited_events;
	bool readable; /* as the last wait found */
	bool writable; /* likewise */
	bool must_write;
	bool bloated; /* libpq has grown its buffers, and never shrinks them */

	/* Batches whose end has not been read.  The worker's own chores are always the oldest. */
	int nbatches;
	int nchores;
	StringInfo replies; /* where the borrower's replies go, or NULL */
	bool paused;		/* the borrower has no room for more */

	TippyCancel *cancel;
	TimestampTz cancel_time; /* when the request under way began, or the next is due */
	int cancel_pause_ms;	 /* 0 unless something is to be cancelled */
} TippyConnection;

/* When the worker last woke. */
extern TimestampTz tippy_peer_now;

static inline bool
tippy_peer_elapsed(TimestampTz since, int64 ms)
{
	return tippy_peer_now - since >= ms * 1000;
}

extern TippyConnection *tippy_connection_open(TippyNodeId node, const char *address);
extern void tippy_connection_close(TippyConnection *connection);
extern void tippy_connection_set_state(TippyConnection *connection, TippyConnectionState state);
extern void tippy_connection_fail(TippyConnection *connection, const char *why);

/* The socket events to wait for, if any. */
extern uint32 tippy_connection_events(const TippyConnection *connection);

/* Do what the socket allows.  Returns how many of the borrower's batches ended. */
extern int tippy_connection_advance(TippyConnection *connection);

/* Send the commands at a request's cursor as one batch. */
extern void tippy_connection_send(TippyConnection *connection, StringInfo commands);

/* Call again and again for as long as the batches under way are to be cancelled. */
extern void tippy_connection_cancel(TippyConnection *connection);
extern void tippy_connection_stop_cancelling(TippyConnection *connection);

#endif /* TIPPY_CONNECTION_H */
