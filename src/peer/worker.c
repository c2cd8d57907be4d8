/*
 * worker.c
 *	  The peer worker: carry batches from backends to peers, and replies back.
 *
 * The worker never blocks on a backend or a peer.  It holds at most one batch
 * and one message of replies for each link; the rest waits in the backend or at
 * the peer.  It speaks to a backend only to answer a batch, so a duct whose
 * batches have all ended is empty.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/dbcommands.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/allocator.h"
#include "common/worker.h"
#include "peer/duct.h"
#include "peer/pool.h"

/* How long backends that are finishing a commit may keep the worker from exiting. */
#define SHUTDOWN_GRACE_MS 3000

/* The worker's side of a duct, and of the link that it now serves. */
typedef struct Borrower
{
	dlist_node in_list;
	TippyDuct *duct;
	uint64 nsent;  /* batches given to a connection, over the life of the duct */
	uint64 nended; /* likewise */

	StringInfoData batch; /* received and not yet sent, if "data" is set; points into the duct */
	TippyNodeId node;
	TimestampTz waiting_since;
	TippyConnection *connection;
	bool used; /* has the link sent anything? */

	StringInfoData replies;
	bool stalled; /* the replies are partly in the queue, and must not change */

	/* Why the link broke; kept until there is a batch to answer with it. */
	char *failure;
	TippyLinkFault fault;
	bool told;
} Borrower;

PGDLLEXPORT void tippy_peer_main(Datum database);

/* Those that wait for a connection are in the order in which they began to. */
static dlist_head borrowers = DLIST_STATIC_INIT(borrowers);

static void
return_connection(Borrower *borrower)
{
	if (borrower->connection)
		tippy_pool_return(borrower->connection);
	borrower->connection = NULL;
}

static void
end_link(Borrower *borrower)
{
	return_connection(borrower);
	if (borrower->failure)
		pfree(borrower->failure);
	borrower->failure = NULL;
	borrower->used = false;
}

static void
accept_borrowers(void)
{
	TippyDuct *duct;

	while ((duct = tippy_duct_accept()) != NULL)
	{
		Borrower *borrower = palloc0(sizeof(Borrower));

		borrower->duct = duct;
		initStringInfo(&borrower->replies);
		dlist_push_tail(&borrowers, &borrower->in_list);
	}
}

static void
drop_borrower(Borrower *borrower)
{
	end_link(borrower);
	tippy_duct_close(borrower->duct);
	dlist_delete(&borrower->in_list);
	pfree(borrower->replies.data);
	pfree(borrower);
}

/* Have the next batch at hand, if there is one. */
static bool
receive_batch(Borrower *borrower)
{
	while (!borrower->batch.data)
	{
		StringInfoData request;

		if (tippy_duct_receive(borrower->duct, &request) != SHM_MQ_SUCCESS)
			return false;
		if (pq_getmsgbyte(&request) == TIPPY_REQUEST_RELEASE)
		{
			end_link(borrower);
			continue;
		}
		borrower->node = (TippyNodeId) pq_getmsgint(&request, 4);
		borrower->batch = request;
	}
	return true;
}

static void
borrow_connection(Borrower *borrower)
{
	borrower->connection =
		tippy_pool_borrow(borrower->node, borrower->waiting_since, &borrower->fault, &borrower->failure);
	if (borrower->connection)
		borrower->connection->replies = &borrower->replies;
	else if (!borrower->failure && tippy_duct_cancelled_through(borrower->duct) > borrower->nsent)
	{
		borrower->fault = TIPPY_FAULT_CANCELLED;
		borrower->failure = pstrdup("The statement was cancelled.");
	}
}

static bool
may_send(Borrower *borrower)
{
	const TippyConnection *connection = borrower->connection;
	uint64 cancelled = tippy_duct_cancelled_through(borrower->duct);

	/* A batch sent after a cancel waits until nothing is left to cancel, and no request is on its way. */
	if (connection->cancel || (borrower->nended < cancelled && borrower->nsent >= cancelled))
		return false;
	return !connection->failure && !connection->must_write && !borrower->stalled;
}

static void
send_batches(Borrower *borrower)
{
	while (borrower->connection && receive_batch(borrower) && borrower->connection && may_send(borrower))
	{
		borrower->used = true;
		borrower->nsent++;
		tippy_connection_send(borrower->connection, &borrower->batch);
		borrower->batch.data = NULL;
	}
}

/* Returns whether there is room for more. */
static bool
deliver_replies(Borrower *borrower)
{
	StringInfo replies = &borrower->replies;

	if (replies->len == 0)
		return true;

	borrower->stalled = tippy_duct_send(borrower->duct, replies->data, replies->len) != SHM_MQ_SUCCESS;
	if (borrower->connection)
		borrower->connection->paused = borrower->stalled;
	if (borrower->stalled)
		return false;

	if (replies->maxlen > 4 * TIPPY_REPLY_BUFFER_SIZE)
	{
		pfree(replies->data);
		initStringInfo(replies);
	}
	resetStringInfo(replies);
	return true;
}

static void
read_replies(Borrower *borrower)
{
	TippyConnection *connection = borrower->connection;
	bool filled;

	do
	{
		borrower->nended += tippy_connection_advance(connection);
		filled = borrower->replies.len >= TIPPY_REPLY_BUFFER_SIZE;
	} while (deliver_replies(borrower) && filled);

	if (borrower->nended < tippy_duct_cancelled_through(borrower->duct))
		tippy_connection_cancel(connection);
	else
		tippy_connection_stop_cancelling(connection);
}

static void
report_failure(Borrower *borrower)
{
	if (borrower->told || !deliver_replies(borrower))
		return;

	/* A link that is released before its next batch never learns of the failure. */
	if ((borrower->nended < borrower->nsent || receive_batch(borrower)) && borrower->failure)
	{
		tippy_reply_put_broken(&borrower->replies, borrower->fault, !borrower->used, borrower->failure);
		borrower->told = true;
		deliver_replies(borrower);
	}
}

static void
serve(Borrower *borrower)
{
	deliver_replies(borrower);
	if (borrower->connection)
		read_replies(borrower);
	send_batches(borrower);

	if (borrower->connection && borrower->connection->failure)
	{
		borrower->fault = borrower->used ? TIPPY_FAULT_LOST : TIPPY_FAULT_UNREACHABLE;
		borrower->failure = pstrdup(borrower->connection->failure);
		return_connection(borrower);
	}
	if (borrower->failure)
		report_failure(borrower);
}

static bool
needs_connection(Borrower *borrower)
{
	return !borrower->connection && !borrower->failure && receive_batch(borrower);
}

/* Returns whether any link is in use. */
static bool
serve_all(void)
{
	dlist_head newly_waiting = DLIST_STATIC_INIT(newly_waiting);
	dlist_mutable_iter iter;
	bool busy = false;

	dlist_foreach_modify (iter, &borrowers)
	{
		Borrower *borrower = dlist_container(Borrower, in_list, iter.cur);

		if (tippy_duct_abandoned(borrower->duct))
		{
			drop_borrower(borrower);
			continue;
		}
		serve(borrower);
		if (borrower->waiting_since == 0 && needs_connection(borrower))
		{
			borrower->waiting_since = tippy_peer_now;
			dlist_delete(&borrower->in_list);
			dlist_push_tail(&newly_waiting, &borrower->in_list);
		}
	}
	while (!dlist_is_empty(&newly_waiting))
		dlist_push_tail(&borrowers, dlist_pop_head_node(&newly_waiting));

	/* Now that this round's releases are in, lend. */
	dlist_foreach_modify (iter, &borrowers)
	{
		Borrower *borrower = dlist_container(Borrower, in_list, iter.cur);

		if (borrower->waiting_since != 0)
			borrow_connection(borrower);
		if (borrower->waiting_since != 0 && (borrower->connection || borrower->failure))
		{
			borrower->waiting_since = 0;
			serve(borrower);
		}
		busy |= borrower->connection || borrower->waiting_since != 0;
	}
	return busy;
}

static void
connect_to_database(Oid database)
{
	BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, 0);
	tippy_worker_set("role", "none");
	StartTransactionCommand();
	tippy_peer_database = MemoryContextStrdup(TopMemoryContext, get_database_name(database));
	CommitTransactionCommand();
}

void
tippy_peer_main(Datum database)
{
	TimestampTz stopping_since = 0;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	BackgroundWorkerUnblockSignals();
	connect_to_database(DatumGetObjectId(database));
	MemoryContextSwitchTo(AllocSetContextCreate(TopMemoryContext, "tippy peer worker", ALLOCSET_DEFAULT_SIZES));
	tippy_keep_freed_memory();
	tippy_duct_listen();

	for (;;)
	{
		bool busy;

		/* pg_cancel_backend() finds nothing to cancel here. */
		QueryCancelPending = false;
		CHECK_FOR_INTERRUPTS();
		tippy_worker_reload();

		tippy_peer_now = tippy_steady_now();
		accept_borrowers();
		tippy_pool_advance();
		busy = serve_all();

		if (ShutdownRequestPending && stopping_since == 0)
			stopping_since = tippy_peer_now;
		if (stopping_since != 0 && (!busy || tippy_peer_elapsed(stopping_since, SHUTDOWN_GRACE_MS)))
			break;

		tippy_pool_adjust();
		tippy_pool_sleep();
	}

	tippy_pool_close();
	proc_exit(0);
}
