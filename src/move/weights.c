/*
 * weights.c
 *	  Measure shards and nodes.
 *
 * Only a shard's holder knows where it begins, and LevelDB knows what it weighs.
 * A node weighs what the shards in its spans do; copies do not count.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"

#include "move/internal.h"
#include "route/xact/call.h"
#include "store/store.h"

/* A shard that is cut up is measured in this many pieces at a time. */
#define PIECES 64

static void
append_span(StringInfo shards, const TippyRecords *records, const TippySpan *span)
{
	tippy_shards_append(shards, span->origin, tippy_stored_origin(records, span->origin, tippy_span_owner(span)),
						span->first, span->end - 1);
}

static TippyShard *
measure(StringInfo shards, int *count)
{
	*count = shards->len / (int) sizeof(TippyShard);
	tippy_shards_measure(MyDatabaseId, (TippyShard *) shards->data, *count);
	return (TippyShard *) shards->data;
}

/* Of a span that is moving, what the giver has or had. */
TippyShard *
tippy_span_shards(const TippyRecords *records, const TippySpan *span, int *count)
{
	StringInfoData shards;

	initStringInfo(&shards);
	append_span(&shards, records, span);
	return measure(&shards, count);
}

TippyShard *
tippy_held_shards(const TippyRecords *records, TippyNodeId holder, int *count)
{
	StringInfoData shards;

	initStringInfo(&shards);
	for (TippySpan span = {0}; tippy_span_next(records, &span);)
		if (tippy_span_owner(&span) == holder)
			append_span(&shards, records, &span);
	return measure(&shards, count);
}

/* Cut wherever "size" bytes have gone by.  "open" is what has since the last cut. */
static void
carve(const TippyShard *shard, uint64 size, uint64 *open)
{
	uint64 width = (shard->last - shard->first) / PIECES + 1;
	TippyShard *pieces = palloc(PIECES * sizeof(TippyShard));
	int count = 0;

	for (uint64 first = shard->first; first <= shard->last; first += width)
		pieces[count++] = (TippyShard){.origin = shard->origin,
									   .stored_as = shard->stored_as,
									   .first = first,
									   .last = Min(first + width - 1, shard->last)};
	tippy_shards_measure(MyDatabaseId, pieces, count);

	for (const TippyShard *piece = pieces; piece < pieces + count; piece++)
	{
		if (piece->bytes > size / 4 && width > 1)
		{
			carve(piece, size, open);
			continue;
		}
		if (*open > 0 && *open + piece->bytes > size)
		{
			tippy_shard_cut(piece->origin, piece->first);
			*open = 0;
		}
		*open += piece->bytes;
	}
	pfree(pieces);
}

void
tippy_carve_shard(const TippyShard *shard, uint64 size)
{
	carve(shard, size, &(uint64){0});
}

/*
 * As tippy_held_shards(), but first cut up those that are too large to balance
 * with.  Rows may join a shard long after it has closed, and a node that was
 * rebuilt has forgotten where its shards begin.
 */
TippyShard *
tippy_carved_shards(const TippyRecords *records, TippyNodeId holder, int *count)
{
	TippyShard *shards = tippy_held_shards(records, holder, count);
	bool carved = false;

	for (int i = 0; i < *count; i++)
		if (shards[i].bytes > 2 * tippy_shard_bytes())
		{
			tippy_carve_shard(&shards[i], tippy_shard_bytes());
			carved = true;
		}
	return carved ? tippy_held_shards(records, holder, count) : shards;
}

TippyWeight
tippy_weigh_here(const TippyRecords *records, TippyNodeId holder)
{
	int count;
	TippyShard *shards = tippy_held_shards(records, holder, &count);
	TippyWeight weight = {0};

	for (int i = 0; i < count; i++)
	{
		weight.bytes += shards[i].bytes;
		weight.largest = Max(weight.largest, shards[i].bytes);
	}
	pfree(shards);
	return weight;
}

/* request := roster:int64; reply := bytes:int64 largest:int64 */
static void
serve_weigh(StringInfo request, StringInfo reply)
{
	TippyWeight weight;

	if (tippy_records()->roster < pq_getmsgint64(request))
		tippy_map_sync();
	weight = tippy_weigh_here(tippy_records(), tippy_map()->self);
	pq_sendint64(reply, weight.bytes);
	pq_sendint64(reply, weight.largest);
}

/* Set the weights of nodes that host themselves. */
void
tippy_weigh(TippyNodeSet nodes, TippyWeight *weights)
{
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;

	tippy_mover_begin();
	initStringInfo(&request);
	pq_sendint64(&request, tippy_records()->roster);
	tippy_call(nodes, "move.weigh", &request, replies);
	foreach_node_id (id, nodes)
	{
		weights[id].bytes = pq_getmsgint64(&replies[id]);
		weights[id].largest = pq_getmsgint64(&replies[id]);
	}
	tippy_mover_commit();
}

void
tippy_weights_init(void)
{
	tippy_call_register_internal("move.weigh", serve_weigh);
}
