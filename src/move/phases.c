/*
 * phases.c
 *	  Take a span through the phases of a move.  This runs where the giver's rows are.
 *
 *		from		to			once
 *		announced	turning		no transaction counts on the giver alone
 *		turning		emptying	none sends new rows to the giver
 *		emptying	settled		the giver has no row left, and the copies agree
 *
 * Every primary has a phase on disk before the next begins, so none is ever more
 * than one behind, also after a restart without etcd.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/procarray.h"

#include "cluster/monotonic.h"
#include "common/waits.h"
#include "move/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "store/store.h"

/* After this long a wait is reported, and begun anew. */
#define PATIENCE_MS 1000
#define POLL_MS 10
#define COPIES_TIMEOUT_MS 10000

/* The round trips and the work of a move that finds no rows. */
#define QUICK_MOVE_TRIPS 12
#define QUICK_MOVE_US 100000

/* Returns NULL, or at the deadline the name of one that is still prepared. */
static char *
await_prepared(int64 deadline)
{
	MemoryContext caller = CurrentMemoryContext;
	char *name = NULL;

	SPI_connect();
	if (SPI_execute("SELECT transaction, gid FROM pg_catalog.pg_prepared_xacts"
					" WHERE database OPERATOR(pg_catalog.=) pg_catalog.current_database()",
					true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not list prepared transactions");

	for (uint64 i = 0; i < SPI_processed && name == NULL; i++)
	{
		bool isnull;
		Datum xid = SPI_getbinval(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1, &isnull);

		while (name == NULL && TransactionIdIsInProgress(DatumGetTransactionId(xid)))
		{
			if (tippy_now_ms() >= deadline)
				name = MemoryContextStrdup(caller, SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 2));
			tippy_nap(POLL_MS, TIPPY_WAIT_MOVE);
		}
	}
	SPI_finish();
	return name;
}

/* request := known:int64 roster:int64 thorough:int8; the reply is empty, or says what is in the way */
static void
serve_await(StringInfo request, StringInfo reply)
{
	int64 deadline = tippy_now_ms() + PATIENCE_MS;
	int64 known = pq_getmsgint64(request);
	const char *prepared;
	int pid;

	/* The watch usually brings the records a moment after the call. */
	while (tippy_records()->roster < known && tippy_map_wait(deadline))
		;
	ConditionVariableCancelSleep();
	if (tippy_records()->roster < known)
		tippy_map_sync();

	pid = tippy_spans_await_users(pq_getmsgint64(request), deadline);
	if (pid != 0)
		appendStringInfo(reply, "the transaction of process %d", pid);
	else if (pq_getmsgbyte(request) && (prepared = await_prepared(deadline)) != NULL)
		appendStringInfo(reply, "prepared transaction \"%s\"", prepared);
}

/*
 * Wait a while until these nodes have our records, and the transactions there that
 * used spans below "roster" have ended; if "thorough", also those that are prepared.
 */
bool
tippy_await_transactions(TippyNodeSet nodes, int64 roster, bool thorough)
{
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	bool done = true;

	tippy_mover_begin();
	initStringInfo(&request);
	pq_sendint64(&request, tippy_records()->roster);
	pq_sendint64(&request, roster);
	pq_sendbyte(&request, thorough);
	tippy_call(nodes, "move.await", &request, replies);
	foreach_node_id (id, nodes)
		if (done && replies[id].len > 0)
		{
			tippy_progress_wait(psprintf("%s on node \"%s\"", replies[id].data, NameStr(tippy_map()->nodes[id].name)));
			done = false;
		}
	tippy_mover_commit();
	return done;
}

/* A counter that will be issued when a move that begins now, and finds no rows, is over. */
uint64
tippy_near_future(const TippyRecords *records)
{
	int64 farthest = 0;

	foreach_node_id (id, records->map.primaries)
		farthest = Max(farthest, records->members[records->map.self].distances[id]);
	return tippy_clock_next() + QUICK_MOVE_US + QUICK_MOVE_TRIPS * farthest;
}

/* request := origin:int64 first:int64... */
static void
serve_finish(StringInfo request, StringInfo reply)
{
	TippyOrigin origin = pq_getmsgint64(request);

	while (request->cursor < request->len)
		tippy_shard_cut(origin, pq_getmsgint64(request));
	tippy_cluster_wait_open();
	tippy_repl_check_lease(true);
	tippy_repl_wait_visible();
	tippy_repl_wait_applied(COPIES_TIMEOUT_MS);
}

/*
 * Tell the holder where the shards begin, and let both nodes' copies catch up:
 * a follower that took over without the last deletions would bring rows back.
 */
static void
finish(const TippyRecords *records, const TippySpan *span, TippyNodeSet nodes)
{
	int count;
	TippyShard *shards = tippy_span_shards(records, span, &count);
	StringInfoData request;

	initStringInfo(&request);
	pq_sendint64(&request, span->origin);
	for (int i = 0; i < count; i++)
		if (shards[i].first != 0)
			pq_sendint64(&request, shards[i].first);

	tippy_mover_begin();
	tippy_call(nodes, "move.finish", &request, NULL);
	tippy_mover_commit();
}

/* Has this node served a holder's rows without a break since it had these records?  Asks etcd. */
bool
tippy_still_hosts(const TippyRecords *before, TippyNodeId holder)
{
	const TippyNode *then = &before->map.nodes[before->map.self];
	const TippyMap *map;

	tippy_map_sync();
	map = tippy_map();
	return map->nodes[holder].host == map->self && map->nodes[map->self].tenure == then->tenure &&
		   map->nodes[map->self].epoch == then->epoch && !tippy_cluster_has_resigned();
}

static bool
empty(const TippyRecords *records, const TippySpan *span, int64 roster)
{
	TippyNodeSet self = TIPPY_NODE_BIT(records->map.self);
	TippyNodeSet taker = TIPPY_NODE_BIT(records->map.nodes[span->holder].host);
	bool patient = false;
	uint64 bytes = 0;
	int count;
	TippyShard *shards;

	/* After this, no row of the span comes into being here but by an update of one that is visible. */
	if (!tippy_await_transactions(self, roster, true))
		return false;

	shards = tippy_span_shards(records, span, &count);
	for (int i = 0; i < count; i++)
		bytes += shards[i].bytes;
	tippy_progress_expect(bytes);
	while (tippy_move_rows(records, span, &patient))
		;

	/* No snapshot that is taken after this, on any node, leaves a batch out. */
	if (!tippy_await_transactions(tippy_map()->primaries, 0, true))
		return false;
	finish(records, span, self | taker);
	return tippy_still_hosts(records, span->giver);
}

/* A roster at which this span was in its phase.  Keeping the first one seen lets a wait come to an end. */
static int64
roster_of_phase(const TippyRecords *records, const TippySpan *span)
{
	static TippySpan seen;
	static int64 roster;
	static uint64 tenure;

	/* The same move cannot have come round again without a write of ours, or a change of hosts. */
	if (seen.origin != span->origin || seen.first != span->first || seen.phase != span->phase ||
		seen.since != span->since || tenure != records->map.nodes[records->map.self].tenure)
		roster = records->roster;
	seen = *span;
	tenure = records->map.nodes[records->map.self].tenure;
	return roster;
}

/* Returns false if it must be tried again. */
bool
tippy_advance_move(TippyRecords *records, TippySpan span)
{
	int64 roster = roster_of_phase(records, &span);
	TippySpan now;
	TippyEtcdTxn *txn;

	if (span.phase == TIPPY_SPAN_EMPTYING ? !empty(records, &span, roster) :
											!tippy_await_transactions(records->map.primaries, roster, false))
		return false;

	/* Other changes may have raised the roster.  A new primary must be waited for like the others. */
	now = tippy_span_at(tippy_records(), span.origin, span.first);
	if (now.phase != span.phase || now.since != span.since || now.first != span.first ||
		(span.phase != TIPPY_SPAN_EMPTYING && (tippy_map()->primaries & ~records->map.primaries) != 0))
		return true;
	*records = *tippy_records();

	/* New rows that came while a redirection had to wait can stay where they are. */
	if (span.phase == TIPPY_SPAN_ANNOUNCED && span.end == TIPPY_COUNTER_END &&
		!tippy_has_duty(records, span.giver, TIPPY_DUTY_DRAIN) && tippy_span_issuer(records, &span) != TIPPY_NO_NODE)
		span.first = Max(span.first, tippy_clock_next());

	span.phase = span.phase == TIPPY_SPAN_EMPTYING ? TIPPY_SPAN_SETTLED : span.phase + 1;
	txn = tippy_records_begin(records);
	tippy_records_put_span(txn, records, &span);
	tippy_mover_write(txn);
	return true;
}

void
tippy_phases_init(void)
{
	tippy_call_register_internal("move.await", serve_await);
	tippy_call_register_internal("move.finish", serve_finish);
}
