/*
 * plan.c
 *	  Choose the next span to move.
 *
 * There is no plan beyond the next move.  The node that would give decides, from
 * weights that it has just measured, and a region makes one move at a time.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "cluster/placement.h"
#include "move/internal.h"
#include "store/store.h"

/* A region is balanced when its nodes differ by no more than this part of the lightest. */
#define BALANCED_FRACTION 20

/* Each redirection costs a record, so they become half as frequent with every so many records. */
#define SPANS_PER_DOUBLING 128

/* The nodes that can be given shards. */
TippyNodeSet
tippy_fit_nodes(const TippyRecords *records)
{
	TippyNodeSet fit = 0;

	foreach_node_id (id, tippy_nodes_in_state(&records->map, TIPPY_NODE_UP) & records->map.primaries)
		if (records->map.nodes[id].host == id && !tippy_has_duty(records, id, TIPPY_DUTY_DRAIN))
			fit |= TIPPY_NODE_BIT(id);
	return fit;
}

static bool
is_busy(const TippyRecords *records, TippyNodeSet nodes)
{
	for (const TippySpan *span = records->spans; span < records->spans + records->nspans; span++)
		if (span->phase != TIPPY_SPAN_SETTLED && (nodes & (TIPPY_NODE_BIT(span->giver) | TIPPY_NODE_BIT(span->holder))))
			return true;
	return false;
}

static TippyNodeId
extreme(TippyNodeSet nodes, const TippyWeight *weights, bool heaviest)
{
	TippyNodeId found = pg_rightmost_one_pos64(nodes);

	foreach_node_id (id, nodes)
		if (heaviest ? weights[id].bytes > weights[found].bytes : weights[id].bytes < weights[found].bytes)
			found = id;
	return found;
}

static uint64
total(TippyNodeSet nodes, const TippyWeight *weights)
{
	uint64 bytes = 0;

	foreach_node_id (id, nodes)
		bytes += weights[id].bytes;
	return bytes;
}

static bool
announce(TippyRecords *records, TippySpan span, TippyNodeId taker, const char *reason)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);

	ereport(LOG,
			(errmsg("moving shards from node \"%s\" to node \"%s\": %s", NameStr(records->map.nodes[span.holder].name),
					NameStr(records->map.nodes[taker].name), reason)));
	span.giver = span.holder;
	span.holder = (int16) taker;
	span.phase = TIPPY_SPAN_ANNOUNCED;
	tippy_records_put_span(txn, records, &span);
	tippy_mover_write(txn);
	return true;
}

/* Where a drained node's shards go: its region, or else the nearest one, as when the region is lost. */
static TippyNodeSet
takers_for(const TippyRecords *records, TippyNodeId node)
{
	const TippyMap *map = &records->map;
	TippyNodeSet fit = tippy_fit_nodes(records);
	TippyNodeSet counted = map->nodes[node].phase == TIPPY_LOG_DEPOSED ? map->primaries : map->admitted;

	if (fit == 0 || (tippy_region_of(&records->map, node) & counted & ~records->duties[TIPPY_DUTY_DRAIN]) != 0)
		return fit & tippy_region_of(&records->map, node);
	return fit & tippy_region_of(&records->map, tippy_nearest_node(records, node, fit));
}

/* Give the lightest node the first of the shards that are left, up to its fair share. */
bool
tippy_plan_drain(TippyRecords *records, TippyNodeId node)
{
	TippyNodeSet takers = takers_for(records, node);
	TippyWeight weights[TIPPY_MAX_NODES];
	TippyShard *shards;
	TippyNodeId taker;
	TippySpan span;
	uint64 share;
	uint64 bytes;
	int count;

	if (is_busy(records, takers | tippy_region_of(&records->map, node)))
		return false;
	shards = tippy_carved_shards(records, node, &count);
	if (count == 0)
		return tippy_confirm_empty(records, node);
	if (takers == 0)
	{
		tippy_progress_wait("a node that can take the shards");
		return false;
	}

	tippy_weigh(takers, weights);
	taker = extreme(takers, weights, false);
	share = (total(takers, weights) + tippy_weigh_here(records, node).bytes) / pg_popcount64(takers);

	span = tippy_span_at(records, shards[0].origin, shards[0].first);
	bytes = shards[0].bytes;
	for (int i = 1; i < count && shards[i - 1].last + 1 < span.end && records->nspans + 2 <= TIPPY_MAX_SPANS; i++)
	{
		if (bytes > 0 && shards[i].bytes > 0 && weights[taker].bytes + bytes + shards[i].bytes / 2 > share)
			span.end = shards[i].first;
		bytes += shards[i].bytes;
	}
	return announce(records, span, taker, "the node is being drained");
}

static uint64
difference(uint64 a, uint64 b)
{
	return a > b ? a - b : b - a;
}

/*
 * The stretch of closed shards that comes nearest to "wanted" bytes without going
 * over "limit": the beginning of a span, or one shard.  Empty if there is none;
 * then "large" is the shard to cut up, if any.  An open one is only if much is amiss.
 */
static TippySpan
choose_stretch(const TippyRecords *records, uint64 wanted, uint64 limit, const TippyShard **large)
{
	int count;
	TippyShard *shards = tippy_carved_shards(records, records->map.self, &count);
	TippySpan best = {0};
	uint64 best_miss = PG_UINT64_MAX;
	uint64 so_far = 0;

	for (const TippyShard *shard = shards; shard < shards + count; shard++)
	{
		TippySpan span = tippy_span_at(records, shard->origin, shard->first);
		bool is_open;

		so_far = shard->bytes + (shard->first != span.first ? so_far : 0);
		is_open = shard->last == TIPPY_COUNTER_MAX && tippy_span_issuer(records, &span) != TIPPY_NO_NODE;
		if (shard->bytes > (*large != NULL ? (*large)->bytes : 0) && (!is_open || limit > tippy_shard_bytes() / 2))
			*large = shard;
		if (shard->bytes == 0 || is_open)
			continue;
		span.end = shard->last + 1;
		if (so_far <= limit && difference(so_far, wanted) < best_miss)
		{
			best = span;
			best_miss = difference(so_far, wanted);
		}

		/* It takes a record more, so it must be clearly better. */
		span.first = shard->first;
		if (shard->bytes <= limit && difference(shard->bytes, wanted) + shard->bytes / 4 < best_miss)
		{
			best = span;
			best_miss = difference(shard->bytes, wanted) + shard->bytes / 4;
		}
	}
	return best;
}

/*
 * The heaviest node gives to the lightest.  Weights shift a little as LevelDB
 * compacts, so it aims at half a shard, and makes only moves that clearly help.
 */
bool
tippy_plan_rebalance(TippyRecords *records)
{
	TippyNodeId self = records->map.self;
	TippyNodeSet region = tippy_region_of(&records->map, self);
	TippyNodeSet nodes = region & tippy_fit_nodes(records);
	TippyWeight weights[TIPPY_MAX_NODES];
	TippyEtcdTxn *txn;

	if (is_busy(records, region) || (region & records->duties[TIPPY_DUTY_DRAIN] & ~records->duties[TIPPY_DUTY_EMPTY]) ||
		(nodes != 0 && !(nodes & TIPPY_NODE_BIT(self))))
		return false;

	if (pg_popcount64(nodes) > 1)
	{
		TippyNodeId lightest;
		uint64 mean;
		uint64 gap;

		tippy_weigh(nodes, weights);
		if (extreme(nodes, weights, true) != self)
			return false;
		lightest = extreme(nodes, weights, false);
		mean = total(nodes, weights) / pg_popcount64(nodes);
		gap = weights[self].bytes - weights[lightest].bytes;

		if (gap > weights[lightest].bytes / BALANCED_FRACTION &&
			gap > Min(weights[self].largest, tippy_shard_bytes()) / 2)
		{
			uint64 wanted = Min(weights[self].bytes - mean, mean - weights[lightest].bytes);
			const TippyShard *large = NULL;
			TippySpan span = choose_stretch(records, wanted, gap - gap / 8, &large);

			if (span.end == 0 && large != NULL)
			{
				tippy_carve_shard(large, gap / 2);
				span = choose_stretch(records, wanted, gap > weights[self].largest ? gap : gap - gap / 8, &large);
			}
			if (span.end != 0)
				return announce(records, span, lightest, "the region is being balanced");
		}
	}

	txn = tippy_records_begin(records);
	records->duties[TIPPY_DUTY_REBALANCE] &= ~region;
	tippy_records_put_duties(txn, records);
	tippy_mover_write(txn);
	return true;
}

/* Who should get the new rows that this node is getting from an issuer. */
static TippyNodeId
best_receiver(const TippyRecords *records, TippyNodeId issuer, TippyNodeSet nodes, const TippyWeight *weights)
{
	uint64 margin = tippy_shard_bytes() << (records->nspans / SPANS_PER_DOUBLING);
	TippyNodeId lightest = extreme(nodes, weights, false);
	TippyNodeId self = records->map.self;

	/* It has come back from being drained, to a region of its own. */
	if (!(tippy_region_of(&records->map, self) & TIPPY_NODE_BIT(issuer)))
		return tippy_fit_nodes(records) & TIPPY_NODE_BIT(issuer) ? issuer : self;

	if ((nodes & TIPPY_NODE_BIT(issuer)) && weights[issuer].bytes <= weights[lightest].bytes + margin)
		return issuer;
	return weights[self].bytes > weights[lightest].bytes + 2 * margin ? lightest : self;
}

/*
 * Send on, or send back, the keys that have yet to be issued.  "again" is set if
 * that could not be decided now.
 *
 * A long statement would hold the move up, and ask two nodes all the while.  So
 * the transactions that are running here are waited for first.
 */
bool
tippy_plan_redirect(TippyRecords *records, bool *again)
{
	TippyNodeId self = records->map.self;
	TippyNodeSet nodes = tippy_region_of(&records->map, self) & tippy_fit_nodes(records);
	TippyWeight weights[TIPPY_MAX_NODES];
	bool weighed = false;

	*again = false;
	for (TippySpan span = {0}; (nodes & TIPPY_NODE_BIT(self)) && tippy_span_next(records, &span);)
	{
		TippyNodeId issuer = tippy_span_issuer(records, &span);
		TippyNodeId receiver;

		if (span.end != TIPPY_COUNTER_END || span.holder != self || issuer == TIPPY_NO_NODE)
			continue;

		/* An idle or a small cluster makes no calls. */
		if (issuer == self &&
			(nodes == TIPPY_NODE_BIT(self) || tippy_weigh_here(records, self).bytes <= 2 * tippy_shard_bytes()))
			continue;
		if (is_busy(records, tippy_region_of(&records->map, self)) ||
			tippy_has_duty(records, self, TIPPY_DUTY_REBALANCE) ||
			(records->map.primaries & ~tippy_nodes_in_state(&records->map, TIPPY_NODE_UP)) != 0)
		{
			*again = true;
			break;
		}

		if (!weighed)
			tippy_weigh(nodes, weights);
		weighed = true;
		receiver = best_receiver(records, issuer, nodes, weights);
		if (receiver == self || records->nspans + 2 > TIPPY_MAX_SPANS)
			continue;

		*again = true;
		if (!tippy_await_transactions(TIPPY_NODE_BIT(self), PG_INT64_MAX, false))
			return false;
		span.first = Max(span.first, tippy_near_future(records));
		return announce(records, span, receiver,
						receiver == issuer ? "new rows return to the node that writes them" :
											 "new rows go to the region's lightest node");
	}
	return false;
}
