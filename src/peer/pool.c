/*
 * pool.c
 *	  The peer worker's connections: how many there are, and which is free.
 */
#include "postgres.h"

#include <limits.h>

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "common/waits.h"
#include "peer/pool.h"

#define IDLE_LIFETIME_MS 60000
#define REOPEN_PAUSE_MS 1000

/* For opening, for draining and for one cancel request. */
#define STEP_TIMEOUT_MS 10000

/* A node that has come back counts as silent until the next probe, so a connection gets its own chance. */
#define SILENCE_GRACE_MS 2000

#define CHECK_INTERVAL_MS 250

/* Nothing wakes the worker when a cancel request is done or due. */
#define CANCEL_POLL_MS 5

typedef struct Peer
{
	int nconnections;
	int nopening;
	int nlent;
	int nwanted;			  /* by borrowers, in this round */
	TimestampTz silent_since; /* when it was first seen to be silent; 0 if it is not */

	/* The last attempt to connect that failed. */
	char *failure;
	TimestampTz failed_at;
} Peer;

char *tippy_peer_database;

static int max_connections_per_peer;
static int spare_connections;
static int wait_timeout_ms;

/* The most recently returned come first, so that those not needed grow old. */
static dlist_head connections = DLIST_STATIC_INIT(connections);
static int nconnections;
static Peer peers[TIPPY_MAX_NODES];
static TimestampTz last_check;

/* The wait set is kept for as long as it has the right sockets in it. */
static WaitEventSet *wait_set;
static bool wait_set_is_stale = true;

void
tippy_pool_init(void)
{
	DefineCustomIntVariable("tippy.peer_connections", "Sets how many connections sessions may use to each other node.",
							"Each counts towards max_connections on that node.", &max_connections_per_peer, 32, 1, 1000,
							PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.peer_spare_connections",
							"Sets how many connections to each other node are kept open beyond those in use.",
							"Opening one takes several round trips.", &spare_connections, 2, 0, 1000, PGC_SIGHUP, 0,
							NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.peer_wait_timeout",
							"Sets how long a session waits while all connections to a node are in use.", NULL,
							&wait_timeout_ms, 30000, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);
}

static bool
is_member(const TippyMap *map, TippyNodeId node)
{
	return (map->members & TIPPY_NODE_BIT(node)) != 0;
}

static void
note_silence(TippyNodeId node)
{
	if (!tippy_node_is_silent(MyDatabaseId, node))
		peers[node].silent_since = 0;
	else if (peers[node].silent_since == 0)
		peers[node].silent_since = tippy_peer_now;
}

/*
 * A commit that is sent into silence has an unknown outcome, whereas one that
 * is held back has simply failed.  So a connection to a silent node is lent only
 * once it has shown that the node is back.
 */
static TippyConnection *
find_idle(TippyNodeId node)
{
	TippyConnection *found = NULL;
	dlist_iter iter;

	note_silence(node);
	dlist_foreach (iter, &connections)
	{
		TippyConnection *connection = dlist_container(TippyConnection, in_pool, iter.cur);

		if (connection->node != node || connection->state != TIPPY_CONNECTION_IDLE || connection->failure ||
			connection->bloated || connection->last_heard < peers[node].silent_since)
			continue;
		if (connection->nchores == 0)
			return connection;
		if (!found)
			found = connection;
	}
	return found;
}

TippyConnection *
tippy_pool_borrow(TippyNodeId node, TimestampTz since, TippyLinkFault *fault, char **why)
{
	TippyConnection *connection = find_idle(node);
	Peer *peer = &peers[node];
	bool refused = peer->failure && peer->failed_at >= since;

	if (connection)
	{
		tippy_connection_set_state(connection, TIPPY_CONNECTION_LENT);
		peer->nlent++;
		return connection;
	}

	/* A node that refuses more connections may still serve those it has. */
	*fault = TIPPY_FAULT_UNREACHABLE;
	if (refused && peer->nconnections == peer->nopening)
		*why = pstrdup(peer->failure);
	else if (!is_member(tippy_map(), node))
		*why = pstrdup("It is not a member of the cluster.");
	else if (tippy_peer_elapsed(since, wait_timeout_ms))
	{
		*fault = TIPPY_FAULT_ALL_LENT;
		*why = psprintf("None of the %d connections to it came free within %d ms.%s%s", peer->nconnections,
						wait_timeout_ms, refused ? "\n" : "", refused ? peer->failure : "");
	}
	else
		peer->nwanted++;
	return NULL;
}

void
tippy_pool_return(TippyConnection *connection)
{
	peers[connection->node].nlent--;
	connection->replies = NULL;
	connection->paused = false;
	tippy_connection_set_state(connection, TIPPY_CONNECTION_DRAINING);
	dlist_move_head(&connections, &connection->in_pool);
	tippy_connection_advance(connection);
}

static void
open_connection(TippyNodeId node, const char *address)
{
	TippyConnection *connection = tippy_connection_open(node, address);

	dlist_push_tail(&connections, &connection->in_pool);
	nconnections++;
	peers[node].nconnections++;
	peers[node].nopening++;
	wait_set_is_stale = true;
}

static void
close_connection(TippyConnection *connection)
{
	Peer *peer = &peers[connection->node];

	if (connection->state == TIPPY_CONNECTION_OPENING)
	{
		peer->nopening--;
		if (peer->failure)
			pfree(peer->failure);
		peer->failure = connection->failure;
		peer->failed_at = tippy_peer_now;
		connection->failure = NULL;
	}
	nconnections--;
	peer->nconnections--;
	dlist_delete(&connection->in_pool);
	tippy_connection_close(connection);
	wait_set_is_stale = true;
}

static void
check_health(TippyConnection *connection, const TippyMap *map)
{
	bool passing = connection->state == TIPPY_CONNECTION_OPENING || connection->state == TIPPY_CONNECTION_DRAINING;

	if (!is_member(map, connection->node) || strcmp(map->nodes[connection->node].address, connection->address) != 0)
		tippy_connection_fail(connection, "The node has moved or left the cluster.");
	else if (map->nodes[connection->node].phase >= TIPPY_LOG_SEALED && connection->node != map->self)
		tippy_connection_fail(connection, "The node has been failed over.");
	else if (tippy_peer_elapsed(connection->last_heard, SILENCE_GRACE_MS) &&
			 tippy_node_is_silent(MyDatabaseId, connection->node))
		tippy_connection_fail(connection, "The node has been silent for longer than tippy.failure_timeout.");
	else if ((passing && tippy_peer_elapsed(connection->state_since, STEP_TIMEOUT_MS)) ||
			 (connection->cancel && tippy_peer_elapsed(connection->cancel_time, STEP_TIMEOUT_MS)))
		tippy_connection_fail(connection, "The node did not answer within " CppAsString2(STEP_TIMEOUT_MS) " ms.");
}

static bool
is_surplus(const TippyConnection *connection)
{
	const Peer *peer = &peers[connection->node];

	if (connection->state != TIPPY_CONNECTION_IDLE || connection->nchores > 0)
		return false;
	return connection->bloated || peer->nconnections > max_connections_per_peer ||
		   (peer->nconnections - peer->nlent > spare_connections &&
			tippy_peer_elapsed(connection->state_since, IDLE_LIFETIME_MS));
}

void
tippy_pool_advance(void)
{
	static int64 revision_seen;
	const TippyMap *map = tippy_map();
	bool check = tippy_peer_elapsed(last_check, CHECK_INTERVAL_MS) || tippy_peer_now < last_check ||
				 map->revision != revision_seen;
	dlist_mutable_iter iter;

	revision_seen = map->revision;
	if (check)
	{
		last_check = tippy_peer_now;
		foreach_node_id (node, map->members)
			note_silence(node);
	}

	dlist_foreach_modify (iter, &connections)
	{
		TippyConnection *connection = dlist_container(TippyConnection, in_pool, iter.cur);
		bool opening = connection->state == TIPPY_CONNECTION_OPENING;

		/* What has arrived counts as heard before the silence is judged. */
		if (check && !connection->readable)
			check_health(connection, map);
		if (connection->state == TIPPY_CONNECTION_LENT)
			continue;

		/* While opening, libpq may swap its socket for another with the same number. */
		wait_set_is_stale |= opening && (connection->readable || connection->writable);
		tippy_connection_advance(connection);
		if (opening && connection->state != TIPPY_CONNECTION_OPENING)
			peers[connection->node].nopening--;
		if (connection->failure || is_surplus(connection))
			close_connection(connection);
	}
}

/* Open what the borrowers of this round wanted, and the spares that the next will not have to wait for. */
void
tippy_pool_adjust(void)
{
	const TippyMap *map = tippy_map();

	foreach_node_id (node, map->members)
	{
		Peer *peer = &peers[node];
		int missing = peer->nwanted - peer->nopening;
		int nspare = peer->nconnections - peer->nlent - peer->nwanted;
		bool may_retry = !peer->failure || tippy_peer_elapsed(peer->failed_at, REOPEN_PAUSE_MS);

		peer->nwanted = 0;

		/* Soon after a failure, try only for a borrower that has nothing else to wait for. */
		if (!may_retry)
			missing = peer->nconnections == 0 ? Min(missing, 1) : 0;
		else if (nspare < spare_connections && node != map->self && !tippy_node_is_silent(MyDatabaseId, node))
			missing = Max(missing, spare_connections - nspare);

		for (; missing > 0 && peer->nconnections < max_connections_per_peer; missing--)
			open_connection(node, map->nodes[node].address);
	}
}

static void
rebuild_wait_set(void)
{
	dlist_iter iter;

	if (wait_set)
		FreeWaitEventSet(wait_set);
	wait_set = tippy_create_wait_set(2 + nconnections);
	AddWaitEventToSet(wait_set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(wait_set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	dlist_foreach (iter, &connections)
	{
		TippyConnection *connection = dlist_container(TippyConnection, in_pool, iter.cur);

		if (connection->awaited_events != 0)
			AddWaitEventToSet(wait_set, connection->awaited_events, PQsocket(connection->libpq), NULL, connection);
	}
	wait_set_is_stale = false;
}

void
tippy_pool_sleep(void)
{
	long timeout_ms = CHECK_INTERVAL_MS;
	WaitEvent events[64];
	int nevents;
	dlist_iter iter;

	dlist_foreach (iter, &connections)
	{
		TippyConnection *connection = dlist_container(TippyConnection, in_pool, iter.cur);
		uint32 wanted = tippy_connection_events(connection);

		wait_set_is_stale |= wanted != connection->awaited_events;
		connection->awaited_events = wanted;
		if (connection->failure && connection->state != TIPPY_CONNECTION_LENT)
			timeout_ms = 0;
		else if (connection->cancel || connection->cancel_pause_ms > 0)
			timeout_ms = Min(timeout_ms, CANCEL_POLL_MS);
	}
	if (wait_set_is_stale)
		rebuild_wait_set();

	nevents = WaitEventSetWait(wait_set, timeout_ms, events, lengthof(events), tippy_wait_event(TIPPY_WAIT_IDLE));
	ResetLatch(MyLatch);

	/* A latch that is set may hide the sockets, and busy backends could starve them. */
	if (nevents == 1 && (events[0].events & WL_LATCH_SET))
		nevents = WaitEventSetWait(wait_set, 0, events, lengthof(events), tippy_wait_event(TIPPY_WAIT_IDLE));

	for (int i = 0; i < nevents; i++)
	{
		TippyConnection *connection = events[i].user_data;

		if (events[i].events & WL_SOCKET_READABLE)
			connection->readable = true;
		if (events[i].events & WL_SOCKET_WRITEABLE)
			connection->writable = true;
	}
}

void
tippy_pool_close(void)
{
	while (!dlist_is_empty(&connections))
		close_connection(dlist_head_element(TippyConnection, in_pool, &connections));
}
