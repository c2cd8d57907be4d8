/*
 * confer.c
 *	  Call the nodes that hold a log, any of which may fail to answer.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "failover/internal.h"
#include "route/xact/call.h"

/* How often a wait looks whether its node has fallen silent. */
#define SLICE_MS 50

TippyNodeSet
tippy_confer_reachable(TippyNodeSet nodes)
{
	const TippyMap *map = tippy_map();

	nodes &= map->primaries & ~TIPPY_NODE_BIT(map->self);
	foreach_node_id (id, nodes)
		if (map->nodes[id].phase == TIPPY_LOG_SEALED || tippy_node_is_silent(MyDatabaseId, id))
			nodes &= ~TIPPY_NODE_BIT(id);
	return nodes;
}

void
tippy_confer_call(TippyConference *conference, TippyNodeId node, const char *procedure, StringInfo request)
{
	conference->exchanges[node] = tippy_call_start(node, procedure, request, NULL, 0);
	conference->nodes |= TIPPY_NODE_BIT(node);
}

static bool
await_answer(TippyExchange *exchange, TippyNodeId node, int64 deadline)
{
	for (;;)
	{
		TimestampTz slice_end = TimestampTzPlusMilliseconds(tippy_steady_now(), SLICE_MS);

		if (tippy_exchange_succeeds(exchange, slice_end))
			return true;
		CHECK_FOR_INTERRUPTS();

		/* Only a failure ends the wait early. */
		if (tippy_steady_now() < TimestampTzPlusMilliseconds(slice_end, -SLICE_MS / 2) || tippy_now_ms() >= deadline ||
			tippy_node_is_silent(MyDatabaseId, node))
			return false;
	}
}

TippyNodeSet
tippy_confer_finish(TippyConference *conference, int64 deadline)
{
	TippyNodeSet answered = 0;

	foreach_node_id (node, conference->nodes)
		if (await_answer(conference->exchanges[node], node, deadline))
		{
			tippy_call_finish(conference->exchanges[node], &conference->replies[node]);
			answered |= TIPPY_NODE_BIT(node);
		}
	return answered;
}

static TippyNodeId
get_source(StringInfo request)
{
	TippyNodeId source = pq_getmsgbyte(request);

	if (source >= TIPPY_MAX_NODES)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("invalid node in a request")));
	return source;
}

/*
 * request := source:int8 epoch:int64 tenure:int64 last:int64 wait:int32 frame...
 * reply := whole:int8 birth:int64 last:int64 applied:int8
 */
static void
serve_advance(StringInfo request, StringInfo reply)
{
	TippyNodeId source = get_source(request);
	uint64 epoch = pq_getmsgint64(request);
	uint64 tenure = pq_getmsgint64(request);
	XLogRecPtr last = pq_getmsgint64(request);
	int64 deadline = tippy_now_ms() + pq_getmsgint(request, 4);
	TippySealedLog log = {.whole = true, .last = last};

	tippy_cluster_wait_joined();
	if (epoch != 0)
		log = tippy_sealed_extend(source, epoch, request);

	pq_sendint8(reply, log.whole);
	pq_sendint64(reply, log.birth);
	pq_sendint64(reply, log.last);
	pq_sendint8(reply, log.whole && log.last == last && tippy_source_apply_all(source, tenure, last, deadline));
}

void
tippy_confer_advance(TippyConference *conference, TippyNodeId node, TippyNodeId source, uint64 epoch, XLogRecPtr last,
					 int wait_ms, StringInfo frames)
{
	StringInfoData request;

	initStringInfo(&request);
	pq_sendint8(&request, source);
	pq_sendint64(&request, epoch);
	pq_sendint64(&request, tippy_map()->nodes[source].tenure);
	pq_sendint64(&request, last);
	pq_sendint32(&request, wait_ms);
	if (frames != NULL)
		pq_sendbytes(&request, frames->data, frames->len);
	tippy_confer_call(conference, node, "failover.advance", &request);
	pfree(request.data);
}

TippyProgress
tippy_confer_progress(TippyConference *conference, TippyNodeId node)
{
	StringInfo reply = &conference->replies[node];
	TippyProgress progress;

	progress.log.whole = pq_getmsgbyte(reply);
	progress.log.birth = pq_getmsgint64(reply);
	progress.log.last = pq_getmsgint64(reply);
	progress.applied = pq_getmsgbyte(reply);
	return progress;
}

/* request := source:int8 after:int64 last:int64 */
static void
serve_fetch(StringInfo request, StringInfo reply)
{
	TippyNodeId source = get_source(request);
	XLogRecPtr after = pq_getmsgint64(request);

	if (!tippy_sealed_read(source, after, pq_getmsgint64(request), reply))
		resetStringInfo(reply);
}

void
tippy_confer_fetch(TippyConference *conference, TippyNodeId node, TippyNodeId source, XLogRecPtr after, XLogRecPtr last)
{
	StringInfoData request;

	initStringInfo(&request);
	pq_sendint8(&request, source);
	pq_sendint64(&request, after);
	pq_sendint64(&request, last);
	tippy_confer_call(conference, node, "failover.fetch", &request);
}

void
tippy_confer_init(void)
{
	tippy_call_register_internal("failover.advance", serve_advance);
	tippy_call_register_internal("failover.fetch", serve_fetch);
}
