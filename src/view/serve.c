/*
 * serve.c
 *	  The session that feeds the views of another node.
 *
 * Like a WAL sender, it streams until the other side goes away, and never returns.
 * It holds no snapshot and no lock while it sends or waits.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "fmgr.h"
#include "libpq/libpq.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/portal.h"
#include "utils/timeout.h"

#include "cluster/monotonic.h"
#include "common/spool.h"
#include "common/waits.h"
#include "common/wire.h"
#include "repl/repl.h"
#include "view/attempt.h"
#include "view/capture.h"
#include "view/feed.h"
#include "view/shared.h"

#define IDLE_MS 60000

typedef struct Request
{
	StringInfo body;
	uint32 number;
	TippyFeed *feed;
} Request;

static List *feeds;
static uint64 barrier;
static TippySpool *outgoing;

PG_FUNCTION_INFO_V1(tippy_view_feed);

static void
send_message(StringInfo message)
{
	if (outgoing == NULL)
		outgoing = tippy_spool_create_lasting();
	tippy_spool_put(outgoing, message);
}

/* Only outside a transaction, since the reader may be busy or frozen. */
static void
flush_messages(void)
{
	/* A node that has ceased to serve must look unreachable, for its errors would stop the reader's views. */
	if (!tippy_cluster_is_open())
		proc_exit(0);
	if (outgoing != NULL)
	{
		StringInfoData message;

		initStringInfo(&message);
		while (tippy_spool_get(outgoing, &message))
			if (pq_putmessage('d', message.data, message.len) != 0)
				proc_exit(0);
		tippy_spool_free(outgoing);
		outgoing = NULL;
	}
	if (pq_flush() != 0)
		proc_exit(0);
}

static void
drop_feed(TippyFeed *feed)
{
	feeds = list_delete_ptr(feeds, feed);
	tippy_feed_destroy(feed);
}

static void
refuse_for_now(void)
{
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("a schema change is under way")));
}

/* The name means the same view on both nodes only in the same version of the schema. */
static void
subscribe(void *argument)
{
	Request *request = argument;
	StringInfo body = request->body;
	uint64 tenure = pq_getmsgint64(body);
	int64 version = pq_getmsgint64(body);
	Oid schema = get_namespace_oid(tippy_wire_get_string(body), true);
	const char *name = tippy_wire_get_string(body);
	Oid view = get_relname_relid(name, schema);
	MemoryContext caller;
	TippyFeed *feed;

	if (!OidIsValid(view))
		refuse_for_now();
	tippy_view_lock(view, AccessShareLock);
	if (tippy_repl_schema_version() != version || get_relname_relid(name, schema) != view ||
		!tippy_is_view_relation(view))
		refuse_for_now();

	feed = tippy_feed_create(view, request->number, tenure, body->data + body->cursor, body->len - body->cursor,
							 send_message);
	feed->is_far = true;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	feeds = lappend(feeds, feed);
	MemoryContextSwitchTo(caller);
}

static void
note_durable(void *argument)
{
	Request *request = argument;
	TippyNodeId reader = pq_getmsgbyte(request->body);

	tippy_capture_note_reader(request->feed->view, reader, pq_getmsgint64(request->body));
}

static void
serve_request(StringInfo body)
{
	TippyFeedKind kind = pq_getmsgbyte(body);
	Request request = {body, pq_getmsgint(body, 4)};
	ErrorData *error;
	ListCell *cell;

	foreach (cell, feeds)
		if (((TippyFeed *) lfirst(cell))->number == request.number)
			request.feed = lfirst(cell);

	if (kind == TIPPY_FEED_BARRIER)
		barrier = pq_getmsgint64(body);
	else if (kind == TIPPY_FEED_UNSUBSCRIBE && request.feed != NULL)
		drop_feed(request.feed);
	else if (kind == TIPPY_FEED_DURABLE && request.feed != NULL)
	{
		/* If it fails, the queue is only kept for longer. */
		if (tippy_view_attempt(note_durable, &request) == NULL)
			tippy_views_ask_to_trim();
	}
	else if (kind == TIPPY_FEED_SUBSCRIBE && (error = tippy_view_attempt(subscribe, &request)) != NULL)
	{
		tippy_feed_put_failure(body, request.number, error);
		send_message(body);
	}
}

/* Serve what has arrived, without waiting for more. */
static void
serve_requests(void)
{
	for (;;)
	{
		StringInfoData body;
		unsigned char type;
		int found;

		pq_startmsgread();
		found = pq_getbyte_if_available(&type);
		if (found == 0)
			break;
		initStringInfo(&body);
		if (found < 0 || type != 'd' || pq_getmessage(&body, PQ_LARGE_MESSAGE_LIMIT) != 0)
			proc_exit(0);
		serve_request(&body);
	}
	pq_endmsgread();
}

/* Returns when to call it again. */
static int64
run_feeds(bool woken)
{
	int64 deadline = tippy_now_ms() + IDLE_MS;
	ListCell *cell;

	foreach (cell, list_copy(feeds))
	{
		TippyFeed *feed = lfirst(cell);

		if (tippy_feed_is_due(feed, woken, barrier) && !tippy_feed_run(feed, barrier))
			drop_feed(feed);
		else if (feed->due_at != 0)
			deadline = Min(deadline, feed->due_at);
		flush_messages();
	}
	flush_messages();
	return deadline;
}

static void
start_copying(void)
{
	StringInfoData response;

	ForgetPortalSnapshots();
	CommitTransactionCommand();
	MemoryContextSwitchTo(TopMemoryContext);
	disable_timeout(STATEMENT_TIMEOUT, false);
	tippy_view_process_init();

	pq_beginmessage(&response, 'W');
	pq_sendbyte(&response, 0);
	pq_sendint16(&response, 0);
	pq_endmessage(&response);
}

Datum
tippy_view_feed(PG_FUNCTION_ARGS)
{
	MemoryContext round = AllocSetContextCreate(TopMemoryContext, "tippy feed round", ALLOCSET_DEFAULT_SIZES);
	TippyViewSlot *slot;
	uint64 wakes_seen = 0;

	if (!tippy_in_cluster() || strncmp(application_name, "tippy views ", 12) != 0 || fcinfo->context == NULL ||
		castNode(CallContext, fcinfo->context)->atomic)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("only another node can call tippy.view_feed()")));
	tippy_cluster_wait_joined();
	(void) tippy_views_wake(true);
	start_copying();

	/* The slot goes with the last view. */
	while ((slot = tippy_views_slot(MyDatabaseId)) != NULL)
	{
		uint64 wakes = tippy_views_take_wakes(slot, wakes_seen);
		int64 deadline;

		MemoryContextSwitchTo(round);
		ResetLatch(MyLatch);
		tippy_view_process_interrupts();
		serve_requests();
		deadline = run_feeds(wakes != wakes_seen);
		wakes_seen = wakes;
		MemoryContextReset(round);

		ConditionVariablePrepareToSleep(&slot->woken);
		if (pg_atomic_read_u64(&slot->wakes) == wakes)
			(void) WaitLatchOrSocket(MyLatch, WL_LATCH_SET | WL_SOCKET_READABLE | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
									 MyProcPort->sock, tippy_ms_until(deadline), tippy_wait_event(TIPPY_WAIT_IDLE));
		ConditionVariableCancelSleep();
	}
	proc_exit(0);
}
