/*
 * spans.c
 *	  The records of moved shards and of duties, and hidden keys.
 *
 *	spans/HEX/HEX	{holder, phase, giver, since}, by origin and first counter
 *	duties			{rebalance, drain, empty, remove, closed: [node, ...], retired}
 *
 * A span reaches to the origin's next.  Before its first, the origin's own node
 * is the holder.  That node stores rows under the keys as they were issued.  Any
 * other holder replaces a key's first byte by its id, and the UUID's version,
 * which is 8 in every key that is issued, by 15.
 */
#include "postgres.h"

#include "cluster/spans.h"

#define HOLDER_SHIFT 56
#define HOLDER_BITS (UINT64CONST(0xFF) << HOLDER_SHIFT)
#define MOVED_MARK UINT64CONST(0xF000)

const char *const tippy_span_phase_names[] = {
	[TIPPY_SPAN_SETTLED] = "settled",
	[TIPPY_SPAN_ANNOUNCED] = "announced",
	[TIPPY_SPAN_TURNING] = "turning",
	[TIPPY_SPAN_EMPTYING] = "emptying",
};

static const char *const duty_names[TIPPY_DUTY_COUNT] = {
	[TIPPY_DUTY_REBALANCE] = "rebalance", [TIPPY_DUTY_DRAIN] = "drain",	  [TIPPY_DUTY_EMPTY] = "empty",
	[TIPPY_DUTY_REMOVE] = "remove",		  [TIPPY_DUTY_CLOSED] = "closed",
};

static TippyNodeId
first_holder(const TippyRecords *records, TippyOrigin origin, uint64 counter)
{
	const TippyRun *run = tippy_records_find_run(records, origin, counter);

	return run != NULL ? run->primary : TIPPY_NO_NODE;
}

TippyOrigin
tippy_member_origin(const TippyMap *map, TippyNodeId node)
{
	return tippy_origin_from_names(NameStr(map->nodes[node].region), NameStr(map->nodes[node].name));
}

TippyNodeId
tippy_span_issuer(const TippyRecords *records, const TippySpan *span)
{
	TippyNodeId owner = first_holder(records, span->origin, 0);

	return owner != TIPPY_NO_NODE && tippy_member_origin(&records->map, owner) == span->origin ? owner : TIPPY_NO_NODE;
}

TippyOrigin
tippy_stored_origin(const TippyRecords *records, TippyOrigin origin, TippyNodeId holder)
{
	if (holder == first_holder(records, origin, 0))
		return origin;
	return (origin & ~HOLDER_BITS) | (uint64) holder << HOLDER_SHIFT | MOVED_MARK;
}

TippyNodeId
tippy_row_holder(const TippyRecords *records, const TippyKey *key)
{
	TippyOrigin origin = tippy_key_origin(key);
	uint64 holder = origin >> HOLDER_SHIFT;

	if ((origin & MOVED_MARK) != MOVED_MARK)
		return first_holder(records, origin, tippy_key_counter(key));
	return holder < TIPPY_MAX_NODES && (records->map.admitted & TIPPY_NODE_BIT(holder)) ? (TippyNodeId) holder :
																						  TIPPY_NO_NODE;
}

bool
tippy_origins_collide(TippyOrigin a, TippyOrigin b)
{
	return (a & ~HOLDER_BITS) == (b & ~HOLDER_BITS);
}

/* The place of the first record that starts past a counter. */
static int
search(const TippyRecords *records, TippyOrigin origin, uint64 counter)
{
	int low = 0;
	int high = records->nspans;

	while (low < high)
	{
		int middle = (low + high) / 2;
		const TippySpan *span = &records->spans[middle];

		if (span->origin < origin || (span->origin == origin && span->first <= counter))
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

TippySpan
tippy_span_at(const TippyRecords *records, TippyOrigin origin, uint64 counter)
{
	int next = search(records, origin, counter);
	TippySpan span = {.origin = origin, .giver = TIPPY_NO_NODE};

	if (next > 0 && records->spans[next - 1].origin == origin)
		span = records->spans[next - 1];
	else
		span.holder = (int16) first_holder(records, origin, 0);
	span.end = next < records->nspans && records->spans[next].origin == origin ? records->spans[next].first :
																				 TIPPY_COUNTER_END;
	return span;
}

bool
tippy_span_next(const TippyRecords *records, TippySpan *span)
{
	if (span->end != 0 && span->end != TIPPY_COUNTER_END)
	{
		*span = tippy_span_at(records, span->origin, span->end);
		return true;
	}
	for (int i = 0; i < records->norigins; i++)
		if (records->origins[i].origin > span->origin)
		{
			*span = tippy_span_at(records, records->origins[i].origin, 0);
			if (span->holder != TIPPY_NO_NODE)
				return true;
		}
	return false;
}

static int16
decode_name(const TippyRecords *records, const json_t *value, const char *field)
{
	return (int16) tippy_records_find_node(records, json_string_value(json_object_get(value, field)));
}

bool
tippy_decode_span(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	const char *phase;
	json_int_t since;
	TippySpan *span;

	if (records->nspans == TIPPY_MAX_SPANS || json_unpack(value, "{ss sI}", "phase", &phase, "since", &since) != 0)
		return false;
	span = &records->spans[records->nspans++];
	span->since = since;
	span->holder = decode_name(records, value, "holder");
	span->giver = decode_name(records, value, "giver");
	for (; strcmp(tippy_span_phase_names[span->phase], phase) != 0; span->phase++)
		if (span->phase == lengthof(tippy_span_phase_names) - 1)
			return false;
	return span->holder != TIPPY_NO_NODE && tippy_span_owner(span) != TIPPY_NO_NODE &&
		   tippy_parse_hex(name, '/', &span->origin) && tippy_parse_hex(strchr(name, '/') + 1, '\0', &span->first) &&
		   tippy_records_find_origin(records, span->origin) != NULL;
}

static char *
span_key(TippyOrigin origin, uint64 first)
{
	return psprintf("spans/%s/%s", tippy_hex(origin), tippy_hex(first));
}

static void
put(TippyEtcdTxn *txn, const TippyRecords *records, const TippySpan *span, uint64 first)
{
	const TippyNode *nodes = records->map.nodes;
	json_t *value = json_pack("{ss ss ss* sI}", "holder", NameStr(nodes[span->holder].name), "phase",
							  tippy_span_phase_names[span->phase], "giver",
							  span->phase != TIPPY_SPAN_SETTLED ? NameStr(nodes[span->giver].name) : NULL, "since",
							  (json_int_t) span->since);

	tippy_etcd_put(txn, span_key(span->origin, first), tippy_json(value), 0);
}

static bool
can_merge(const TippySpan *a, const TippySpan *b)
{
	return a->phase == TIPPY_SPAN_SETTLED && b->phase == TIPPY_SPAN_SETTLED && a->holder == b->holder;
}

/* A merged span takes the later "since", which only makes old transactions ask more nodes. */
void
tippy_records_put_span(TippyEtcdTxn *txn, TippyRecords *records, const TippySpan *span)
{
	TippySpan rest = tippy_span_at(records, span->origin, span->first);
	bool was_moving = rest.phase != TIPPY_SPAN_SETTLED;
	TippySpan new_span = *span;
	uint64 first = span->first;
	TippySpan other;

	if (!was_moving && records->nspans + 2 > TIPPY_MAX_SPANS && (first > rest.first || span->end < rest.end))
		ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						errmsg("a cluster can have at most %d spans of shards", TIPPY_MAX_SPANS),
						errhint("Drain a node of the region, which merges them.")));
	tippy_records_next_roster(txn, records);
	new_span.since = span->phase == TIPPY_SPAN_SETTLED ? records->roster : rest.since;
	rest.holder = (int16) tippy_span_owner(&rest);
	rest.phase = TIPPY_SPAN_SETTLED;

	if (was_moving && first > rest.first)
	{
		other = rest.first > 0 ? tippy_span_at(records, span->origin, rest.first - 1) : new_span;
		if (can_merge(&other, &rest) && other.since >= rest.since)
			tippy_etcd_delete(txn, span_key(span->origin, rest.first));
		else
			put(txn, records, &rest, rest.first);
	}
	else if (first > 0 && first == rest.first)
	{
		other = tippy_span_at(records, span->origin, first - 1);
		if (can_merge(&other, span))
		{
			tippy_etcd_delete(txn, span_key(span->origin, first));
			first = other.first;
		}
	}
	put(txn, records, &new_span, first);

	if (span->end < rest.end)
		put(txn, records, &rest, span->end);
	else if (span->end != TIPPY_COUNTER_END)
	{
		other = tippy_span_at(records, span->origin, span->end);
		if (can_merge(span, &other))
			tippy_etcd_delete(txn, span_key(span->origin, span->end));
	}
}

bool
tippy_decode_duties(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	const char *retired;

	for (int duty = 0; duty < TIPPY_DUTY_COUNT; duty++)
		if (!tippy_decode_set(records, json_object_get(value, duty_names[duty]), &records->duties[duty]))
			return false;
	return json_unpack(value, "{ss}", "retired", &retired) == 0 && tippy_parse_hex(retired, '\0', &records->retired);
}

void
tippy_records_put_duties(TippyEtcdTxn *txn, TippyRecords *records)
{
	json_t *value = tippy_json(json_pack("{ss}", "retired", tippy_hex(records->retired)));
	TippyNodeSet named = records->retired;

	for (int duty = 0; duty < TIPPY_DUTY_COUNT; duty++)
	{
		json_object_set(value, duty_names[duty], tippy_encode_set(records, records->duties[duty]));
		named |= records->duties[duty];
	}
	if (named != 0)
		tippy_etcd_put(txn, "duties", value, 0);
	else
		tippy_etcd_delete(txn, "duties");
	tippy_records_next_roster(txn, records);
}
