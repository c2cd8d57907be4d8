/*
 * standing.c
 *	  Wait on standing connections, and ask the same question over them cheaply.
 *
 * These workers wake many times a second for as long as the server runs.  So the
 * wait set is kept while it fits, and the far side plans a question only once.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "cluster/standing.h"
#include "common/compat.h"
#include "common/waits.h"

#define STATEMENT "tippy_question"

typedef struct Watch
{
	pgsocket socket;
	uint32 events;
	bool connecting;
} Watch;

static Watch watches[TIPPY_MAX_NODES];
static TippyNodeSet wanted;

static WaitEventSet *wait_set;
static TippyNodeSet in_wait_set;
static bool is_stale = true;

void
tippy_standing_watch(TippyNodeId node, const PGconn *connection, uint32 events)
{
	Watch watch = {PQsocket(connection), events, PQstatus(connection) != CONNECTION_OK};
	Watch *before = &watches[node];

	if (connection == NULL || events == 0)
		return;

	/* A new socket may have the number of an old one, but only while connecting. */
	is_stale |= watch.connecting || before->connecting || watch.socket != before->socket || events != before->events;
	*before = watch;
	wanted |= TIPPY_NODE_BIT(node);
}

static void
rebuild_wait_set(void)
{
	if (wait_set != NULL)
		FreeWaitEventSet(wait_set);
	wait_set = tippy_create_wait_set(TIPPY_MAX_NODES + 2);
	AddWaitEventToSet(wait_set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(wait_set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	foreach_node_id (node, wanted)
		AddWaitEventToSet(wait_set, watches[node].events, watches[node].socket, NULL, &watches[node]);
	in_wait_set = wanted;
	is_stale = false;
}

TippyNodeSet
tippy_standing_wait(long timeout_ms, bool *latched)
{
	WaitEvent events[TIPPY_MAX_NODES + 2];
	TippyNodeSet ready = 0;
	bool was_set = false;
	int count;

	if (is_stale || wanted != in_wait_set)
		rebuild_wait_set();
	wanted = 0;

	count = WaitEventSetWait(wait_set, timeout_ms, events, lengthof(events), tippy_wait_event(TIPPY_WAIT_IDLE));
	ResetLatch(MyLatch);
	for (int i = 0; i < count; i++)
		if (events[i].user_data != NULL)
			ready |= TIPPY_NODE_BIT((Watch *) events[i].user_data - watches);
		else
			was_set = true;
	if (latched != NULL)
		*latched = was_set;
	return ready;
}

/* A question is far smaller than a socket's buffer, which is empty, so sending does not block. */
bool
tippy_standing_ask(PGconn *connection, bool prepared, const char *query, const char *parameter)
{
	return PQenterPipelineMode(connection) && (prepared || PQsendPrepare(connection, STATEMENT, query, 0, NULL)) &&
		   PQsendQueryPrepared(connection, STATEMENT, parameter != NULL, &parameter, NULL, NULL, 1) &&
		   PQpipelineSync(connection);
}

PGresult *
tippy_standing_result(PGconn *connection)
{
	PGresult *result = NULL;

	/* One null ends a command's results; two in a row mean that there are no more. */
	for (int nulls = 0; nulls < 2 && result == NULL && !PQisBusy(connection); nulls++)
		result = PQgetResult(connection);
	return result;
}
