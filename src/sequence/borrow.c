/*
 * borrow.c
 *	  tippy.next_key() under tippy.write_region.
 *
 * A key's shard is its issuer's, and only the issuer's clock knows which keys are
 * new.  So a session gets them from a node of that region, in growing batches.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "cluster/spans.h"
#include "keys/home.h"
#include "route/xact/call.h"
#include "sequence/internal.h"
#include "store/shard.h"
#include "store/store.h"

/* A batch puts the issuer's clock at most this many microseconds ahead of time. */
#define FIRST_BATCH 1024
#define LARGEST_BATCH 65536

static TippyOrigin lender;
static StringInfoData counters;
static int batch = FIRST_BATCH;

/*
 * request := count:int32
 * reply   := counter:int64...
 */
static void
serve_keys(StringInfo request, StringInfo reply)
{
	uint32 count = pq_getmsgint(request, 4);

	for (uint32 i = 0; i < count && i < LARGEST_BATCH; i++)
		pq_sendint64(reply, tippy_clock_next());
}

static void
borrow_from(TippyNodeId node)
{
	StringInfoData request;
	StringInfoData reply;

	initStringInfo(&request);
	pq_sendint32(&request, batch);
	tippy_call_finish(tippy_call_start(node, "sequence.keys", &request, NULL, 0), &reply);
	batch = Min(batch * 4, LARGEST_BATCH);

	if (counters.data == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&counters);
		MemoryContextSwitchTo(caller);
	}
	resetStringInfo(&counters);
	appendBinaryStringInfo(&counters, reply.data, reply.len);
	lender = tippy_member_origin(tippy_map(), node);
}

static bool
issue_key(TippyKey *key)
{
	TippyNodeId node;

	if (!tippy_in_cluster())
		return false;

	/* A node that does not know this origin yet would home the key's rows with itself. */
	tippy_cluster_wait_open();
	if (tippy_serving_peer() || (node = tippy_write_node()) == tippy_map()->self)
		return false;

	if (counters.cursor == counters.len || lender != tippy_member_origin(tippy_map(), node))
		borrow_from(node);
	*key = tippy_key_make(lender, pq_getmsgint64(&counters));
	return true;
}

void
tippy_borrow_init(void)
{
	tippy_call_register_internal("sequence.keys", serve_keys);
	tippy_key_hook = issue_key;
}
