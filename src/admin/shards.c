/*
 * shards.c
 *	  The functions behind tippy.shards.
 *
 * The map holds only spans of shards.  Where the shards of a span begin, and what
 * they weigh, is known to its primary, so the view asks all primaries at once.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "funcapi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "admin/admin.h"
#include "cluster/membership.h"
#include "cluster/spans.h"
#include "common/identity.h"
#include "move/move.h"
#include "store/shard.h"

/* Time for a new connection and a query across an ocean. */
#define ANSWER_TIMEOUT_MS 3000

PG_FUNCTION_INFO_V1(tippy_describe_shards);
PG_FUNCTION_INFO_V1(tippy_list_shards);

static void
describe(StringInfo out, const TippyShard *shards, int count, bool with_empty)
{
	for (const TippyShard *shard = shards; shard < shards + count; shard++)
	{
		if (!with_empty && shard->bytes == 0 && shard->number > 1 && shard->last != TIPPY_COUNTER_MAX)
			continue;
		pq_sendint64(out, shard->origin);
		pq_sendint64(out, shard->first);
		pq_sendint64(out, shard->bytes);
	}
}

/*
 * For each shard that is served here: its origin, its first counter and its bytes,
 * 8 bytes each.  A node's origins close their shards together, so many are empty.
 */
static void
describe_shards(StringInfo out)
{
	TippyShard *shards;
	int count;

	if (!tippy_in_cluster())
	{
		shards = tippy_local_shards(MyDatabaseId, &count);
		describe(out, shards, count, true);
		return;
	}
	foreach_node_id (holder, tippy_hosted_by(tippy_map(), tippy_map()->self))
	{
		shards = tippy_held_shards(tippy_records(), holder, &count);
		describe(out, shards, count, false);
	}
}

Datum
tippy_describe_shards(PG_FUNCTION_ARGS)
{
	StringInfoData out;

	tippy_cluster_wait_registered();
	pq_begintypsend(&out);
	describe_shards(&out);
	PG_RETURN_BYTEA_P(pq_endtypsend(&out));
}

/* The map is NULL on a single server, and "bytes" is negative if unknown. */
static void
add_shard(ReturnSetInfo *result, const TippyMap *map, const TippyRun *shard, int64 bytes)
{
	const TippyNode *primary = map != NULL ? &map->nodes[map->nodes[shard->primary].host] : NULL;
	TippyKey first = tippy_key_make(shard->origin, shard->first);
	Datum secondaries[TIPPY_MAX_NODES];
	int nsecondaries = 0;
	Datum values[7];
	bool nulls[7] = {false};

	foreach_node_id (id, primary != NULL ? primary->caught_up : 0)
		secondaries[nsecondaries++] = CStringGetTextDatum(NameStr(map->nodes[id].name));

	values[0] = PointerGetDatum(&first);
	nulls[1] = nulls[2] = !tippy_origin_names(shard->origin, &values[1], &values[2]);
	values[3] = CStringGetTextDatum(primary != NULL ? NameStr(primary->name) : tippy_node);
	values[4] = PointerGetDatum(construct_array(secondaries, nsecondaries, TEXTOID, -1, false, TYPALIGN_INT));
	values[5] = Int64GetDatum(primary != NULL ? (int64) map->nodes[shard->primary].epoch : 1);
	values[6] = Int64GetDatum(bytes);
	nulls[6] = bytes < 0;
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

/* Add the described shards that lie in a span, or all if it is NULL.  Returns how many. */
static int
add_described(ReturnSetInfo *result, const TippyRecords *records, const TippySpan *span, StringInfo description)
{
	int count = 0;

	for (description->cursor = 0; description->cursor < description->len;)
	{
		TippyRun shard = {.primary = span != NULL ? tippy_span_owner(span) : TIPPY_NO_NODE};
		int64 bytes;

		shard.origin = pq_getmsgint64(description);
		shard.first = pq_getmsgint64(description);
		bytes = pq_getmsgint64(description);
		if (span == NULL || (shard.origin == span->origin && shard.first >= span->first && shard.first < span->end))
		{
			add_shard(result, span != NULL ? &records->map : NULL, &shard, bytes);
			count++;
		}
	}
	return count;
}

Datum
tippy_list_shards(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	StringInfoData *descriptions;
	StringInfoData local;
	TippyRecords *records;

	InitMaterializedSRF(fcinfo, 0);
	if (tippy_in_cluster())
		tippy_cluster_wait_registered();
	initStringInfo(&local);
	describe_shards(&local);
	if (!tippy_in_cluster())
	{
		add_described(result, NULL, NULL, &local);
		return (Datum) 0;
	}

	records = palloc(sizeof(*records));
	*records = *tippy_records();
	descriptions = tippy_ask_nodes(tippy_answering_peers(&records->map, records->map.primaries),
								   "SELECT tippy.describe_shards()", ANSWER_TIMEOUT_MS);
	descriptions[records->map.self] = local;

	for (TippySpan span = {0}; tippy_span_next(records, &span);)
	{
		TippyRun whole = {span.origin, span.first, tippy_span_owner(&span)};

		if (add_described(result, records, &span, &descriptions[records->map.nodes[whole.primary].host]) == 0)
			add_shard(result, &records->map, &whole, -1);
	}
	return (Datum) 0;
}
