/*
 * streams.c
 *	  The worker's connections to the feeds of the other primaries.
 *
 * Each calls tippy.view_feed(), which switches the session to COPY in both
 * directions.  So a primary pushes its changes, and they take half a round trip.
 */
#include "postgres.h"

#include <poll.h>

#include "libpq-fe.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "view/streams.h"

#define CONNECT_TIMEOUT_MS 15000
#define RECONNECT_MS 250

/* So that one busy stream leaves time for all else. */
#define BYTES_PER_TURN (4 * 1024 * 1024)

typedef enum Phase
{
	PHASE_CLOSED,
	PHASE_CONNECTING,
	PHASE_CALLING,
	PHASE_OPEN
} Phase;

typedef struct Stream
{
	PGconn *connection;
	int64 deadline; /* to open; or if it is closed, to try again */
	Phase phase;
	int awaits; /* WL_SOCKET_ flags */
	bool is_ready;
	bool has_more;
	bool has_complained;
} Stream;

static Stream streams[TIPPY_MAX_NODES];
static TippyNodeSet wanted;
static TippyNodeSet lost;

/* "why" is NULL if it is closed on purpose. */
static void
close_stream(TippyNodeId node, const char *why)
{
	Stream *stream = &streams[node];
	bool has_complained = stream->has_complained;

	if (why != NULL && !has_complained)
		ereport(LOG, (errmsg("views are not getting the changes of node \"%s\": %s",
							 NameStr(tippy_map()->nodes[node].name), pchomp(why))));
	if (stream->phase == PHASE_OPEN)
		lost |= TIPPY_NODE_BIT(node);
	PQfinish(stream->connection);
	*stream = (Stream){.deadline = tippy_now_ms() + RECONNECT_MS, .has_complained = has_complained || why != NULL};
}

static void
fail(TippyNodeId node)
{
	close_stream(node, PQerrorMessage(streams[node].connection));
}

static void
flush(TippyNodeId node)
{
	int unsent = PQflush(streams[node].connection);

	streams[node].awaits = WL_SOCKET_READABLE | (unsent != 0 ? WL_SOCKET_WRITEABLE : 0);
	if (unsent < 0)
		fail(node);
}

void
tippy_streams_keep(const TippyMap *map, TippyNodeSet nodes)
{
	wanted = nodes;
	for (TippyNodeId node = 0; node < TIPPY_MAX_NODES; node++)
	{
		Stream *stream = &streams[node];

		if (!(nodes & TIPPY_NODE_BIT(node)))
		{
			if (stream->phase != PHASE_CLOSED)
				close_stream(node, NULL);
		}
		else if (stream->phase == PHASE_CLOSED && tippy_now_ms() >= stream->deadline)
		{
			stream->connection = tippy_connect_start(map->nodes[node].address,
													 NameStr(tippy_database_find(MyDatabaseId)->name), "views");
			stream->phase = PHASE_CONNECTING;
			stream->awaits = WL_SOCKET_WRITEABLE;
			stream->deadline = tippy_now_ms() + CONNECT_TIMEOUT_MS;
			if (PQstatus(stream->connection) == CONNECTION_BAD)
				fail(node);
		}
		else if (stream->phase != PHASE_CLOSED && stream->phase != PHASE_OPEN && tippy_now_ms() >= stream->deadline)
			close_stream(node, "it does not answer");
	}
}

static void
go_on_connecting(TippyNodeId node)
{
	Stream *stream = &streams[node];
	PostgresPollingStatusType status = PQconnectPoll(stream->connection);

	if (status == PGRES_POLLING_READING || status == PGRES_POLLING_WRITING)
		stream->awaits = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
	else if (status != PGRES_POLLING_OK || PQsetnonblocking(stream->connection, 1) != 0 ||
			 !PQsendQuery(stream->connection, "CALL tippy.view_feed()"))
		fail(node);
	else
	{
		stream->phase = PHASE_CALLING;
		flush(node);
	}
}

static void
read_answer(TippyNodeId node)
{
	Stream *stream = &streams[node];
	PGresult *result;

	if (PQisBusy(stream->connection))
		return;
	result = PQgetResult(stream->connection);
	if (PQresultStatus(result) == PGRES_COPY_BOTH)
	{
		stream->phase = PHASE_OPEN;
		stream->has_complained = false;
	}
	else
		fail(node);
	PQclear(result);
}

static void
read_messages(TippyNodeId node, void (*deliver)(TippyNodeId node, StringInfo message))
{
	Stream *stream = &streams[node];
	StringInfoData message = {0};

	stream->has_more = true;
	for (int bytes = 0; bytes < BYTES_PER_TURN; bytes += message.len)
	{
		message = (StringInfoData){0};
		message.len = PQgetCopyData(stream->connection, &message.data, true);
		if (message.len == 0)
		{
			stream->has_more = false;
			return;
		}
		if (message.len < 0)
		{
			close_stream(node, "its feed has ended");
			return;
		}
		deliver(node, &message);
		PQfreemem(message.data);
	}
}

TippyNodeSet
tippy_streams_receive(void (*deliver)(TippyNodeId node, StringInfo message))
{
	TippyNodeSet result;

	foreach_node_id (node, wanted)
	{
		Stream *stream = &streams[node];

		if (stream->phase == PHASE_CLOSED || (!stream->is_ready && !stream->has_more))
			continue;
		stream->is_ready = false;
		if (stream->phase == PHASE_CONNECTING)
			go_on_connecting(node);
		else if (!PQconsumeInput(stream->connection))
			fail(node);
		else
		{
			flush(node);
			if (stream->phase == PHASE_CALLING)
				read_answer(node);
			if (stream->phase == PHASE_OPEN)
				read_messages(node, deliver);
		}
	}
	result = lost;
	lost = 0;
	return result;
}

TippyNodeSet
tippy_streams_open(void)
{
	TippyNodeSet open = 0;

	foreach_node_id (node, wanted)
		if (streams[node].phase == PHASE_OPEN)
			open |= TIPPY_NODE_BIT(node);
	return open;
}

/* Writing may read too, which the socket then no longer shows. */
void
tippy_streams_send(TippyNodeId node, StringInfo request)
{
	if (streams[node].phase != PHASE_OPEN)
		return;
	streams[node].has_more = true;
	if (PQputCopyData(streams[node].connection, request->data, request->len) != 1)
		fail(node);
	else
		flush(node);
}

/* A latch that is set would hide the sockets from PostgreSQL's wait, so they are looked at afterwards. */
void
tippy_streams_wait(int64 deadline)
{
	WaitEventSet *set = tippy_create_wait_set(TIPPY_MAX_NODES + 2);
	struct pollfd sockets[TIPPY_MAX_NODES];
	WaitEvent event;
	int count = 0;

	AddWaitEventToSet(set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	foreach_node_id (node, wanted)
	{
		Stream *stream = &streams[node];

		sockets[count++] = (struct pollfd){.fd = PQsocket(stream->connection),
										   .events = (short) ((stream->awaits & WL_SOCKET_READABLE ? POLLIN : 0) |
															  (stream->awaits & WL_SOCKET_WRITEABLE ? POLLOUT : 0))};
		if (stream->phase != PHASE_CLOSED)
			AddWaitEventToSet(set, stream->awaits, PQsocket(stream->connection), NULL, NULL);
		if (stream->phase != PHASE_OPEN)
			deadline = Min(deadline, stream->deadline);
		if (stream->has_more || lost != 0)
			deadline = 0;
	}
	(void) WaitEventSetWait(set, tippy_ms_until(deadline), &event, 1, tippy_wait_event(TIPPY_WAIT_IDLE));
	FreeWaitEventSet(set);

	if (count == 0 || poll(sockets, count, 0) <= 0)
		return;
	count = 0;
	foreach_node_id (node, wanted)
		streams[node].is_ready = sockets[count++].revents != 0;
}
