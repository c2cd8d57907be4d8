/*
 * promote.c
 *	  Take over the shards of a node whose log is sealed for this one.
 *
 * The heir need not be the follower that has come farthest: it fetches what
 * that one has, and passes it on to the rest.  A follower that takes no part is
 * left with a stale copy, which is built again afterwards.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"

#include "common/worker.h"
#include "failover/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "route/xact/resolve.h"

/* How long one round waits for apply, and for an answer beyond that. */
#define APPLY_WAIT_MS 500
#define ANSWER_WAIT_MS 5000

/* Once the heir is ready it waits this long for others to apply; longer for those that its commits will wait for. */
#define FOLLOWER_PATIENCE_MS 500
#define SYNCHRONOUS_PATIENCE_MS 30000

typedef struct Promotion
{
	TippyNodeId node;
	uint64 epoch;
	TippySealedLog log;
	TippyNodeSet peers;				   /* the other followers that take part */
	XLogRecPtr lasts[TIPPY_MAX_NODES]; /* theirs; invalid until they have said */
	TippyNodeSet applied;			   /* who has applied the log as it is now, this node included */
} Promotion;

/* What lasts from one attempt in an epoch to the next. */
typedef struct Attempts
{
	uint64 epoch;
	int64 ready_at;		/* when the heir had first applied the log; or 0 */
	TippyNodeSet peers; /* those that may take part */
} Attempts;

static Attempts attempts[TIPPY_MAX_NODES];

/* Seal all copies, send each what it is known to lack, and have those that are level apply. */
static void
advance(Promotion *promotion)
{
	TippyNodeId node = promotion->node;
	TippyConference conference = {0};
	int64 deadline = tippy_now_ms() + APPLY_WAIT_MS;

	tippy_worker_begin();
	foreach_node_id (id, promotion->peers)
	{
		StringInfoData frames;

		initStringInfo(&frames);
		if (XLogRecPtrIsInvalid(promotion->lasts[id]) ||
			tippy_sealed_read(node, promotion->lasts[id], promotion->log.last, &frames))
			tippy_confer_advance(&conference, id, node, promotion->epoch, promotion->log.last, APPLY_WAIT_MS, &frames);
		pfree(frames.data);
	}

	promotion->applied = 0;
	if (tippy_source_apply_all(node, tippy_map()->nodes[node].tenure, promotion->log.last, deadline))
		promotion->applied = TIPPY_NODE_BIT(tippy_map()->self);

	promotion->peers = tippy_confer_finish(&conference, deadline + ANSWER_WAIT_MS);
	foreach_node_id (id, promotion->peers)
	{
		TippyProgress progress = tippy_confer_progress(&conference, id);
		bool stuck = progress.log.last == promotion->lasts[id] && progress.log.last < promotion->log.last;

		promotion->lasts[id] = progress.log.last;
		if (!progress.log.whole || progress.log.birth != promotion->log.birth || stuck)
			promotion->peers &= ~TIPPY_NODE_BIT(id);
		else if (progress.applied)
			promotion->applied |= TIPPY_NODE_BIT(id);
	}
	tippy_worker_commit();
}

static void
fetch_from(Promotion *promotion, TippyNodeId peer)
{
	TippyConference conference = {0};
	XLogRecPtr before = promotion->log.last;

	tippy_worker_begin();
	tippy_confer_fetch(&conference, peer, promotion->node, before, promotion->lasts[peer]);
	if (tippy_confer_finish(&conference, tippy_now_ms() + ANSWER_WAIT_MS) != 0)
	{
		promotion->log = tippy_sealed_extend(promotion->node, promotion->epoch, &conference.replies[peer]);
		pfree(conference.replies[peer].data);
	}
	tippy_worker_commit();

	if (!promotion->log.whole)
		tippy_entry_damaged("the copy was given up");
	if (promotion->log.last == before)
		promotion->peers &= ~TIPPY_NODE_BIT(peer);
}

/* Bring all copies to the length of the longest.  Each turn lengthens one, or leaves a peer out. */
static void
level(Promotion *promotion)
{
	bool is_level;

	do
	{
		advance(promotion);
		is_level = true;
		foreach_node_id (id, promotion->peers)
		{
			is_level &= promotion->lasts[id] == promotion->log.last;
			while ((promotion->peers & TIPPY_NODE_BIT(id)) && promotion->lasts[id] > promotion->log.last)
				fetch_from(promotion, id);
		}
	} while (!is_level);
}

/* Ask each judge about all of its parts at once.  Its reply has a verdict for each, in order. */
static TippyNodeSet
ask_judges(List *parts, TippyNodeId *judges, TippyConference *conference)
{
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);
	StringInfoData requests[TIPPY_MAX_NODES];
	TippyNodeSet asked = 0;
	ListCell *cell;

	foreach (cell, parts)
	{
		uint64 id = ((TippyLogPart *) lfirst(cell))->id;
		TippyNodeId judge = judges[foreach_current_index(cell)] = tippy_verdict_judge(id);

		if (!(asked & TIPPY_NODE_BIT(judge)))
			initStringInfo(&requests[judge]);
		asked |= TIPPY_NODE_BIT(judge);
		pq_sendint64(&requests[judge], id);
	}

	foreach_node_id (judge, tippy_confer_reachable(asked))
		tippy_confer_call(conference, judge, "verdict", &requests[judge]);
	if (asked & self)
		tippy_call(self, "verdict", &requests[tippy_map()->self], conference->replies);
	return tippy_confer_finish(conference, tippy_now_ms() + ANSWER_WAIT_MS) | (asked & self);
}

/* Strictly in the log's order, so that a later heir would write the same entries.  Returns whether all are finished. */
static bool
finish_parts(Promotion *promotion, List *parts)
{
	static uint64 complained_of;
	TippyNodeId *judges = palloc(list_length(parts) * sizeof(TippyNodeId));
	TippyConference conference = {0};
	TippyNodeSet answered;

	tippy_worker_begin();
	answered = ask_judges(parts, judges, &conference);
	for (; parts != NIL && (answered & TIPPY_NODE_BIT(*judges)); judges++)
	{
		TippyVerdict verdict = pq_getmsgbyte(&conference.replies[*judges]);

		if (verdict == TIPPY_VERDICT_WAIT)
			break;
		parts = tippy_sealed_finish(promotion->node, promotion->epoch, parts, verdict == TIPPY_VERDICT_COMMIT);
	}
	promotion->log = tippy_sealed_extend(promotion->node, promotion->epoch, NULL);
	tippy_worker_commit();

	if (parts != NIL && ((TippyLogPart *) linitial(parts))->id != complained_of)
	{
		complained_of = ((TippyLogPart *) linitial(parts))->id;
		ereport(LOG,
				(errmsg("the shards of node \"%s\" wait for node \"%s\" to decide a prepared transaction",
						NameStr(tippy_map()->nodes[promotion->node].name), NameStr(tippy_map()->nodes[*judges].name))));
	}
	return parts == NIL && promotion->log.whole;
}

/* Wait until the map shows a write of ours. */
static bool
await_map(const Promotion *promotion, bool with_end)
{
	int64 deadline = tippy_now_ms() + ANSWER_WAIT_MS;
	const TippyNode *node;

	do
		node = &tippy_map()->nodes[promotion->node];
	while ((node->epoch < promotion->epoch || (with_end && node->epoch == promotion->epoch && node->end == 0)) &&
		   tippy_map_wait(deadline));
	ConditionVariableCancelSleep();
	return node->epoch == promotion->epoch && node->phase == TIPPY_LOG_SEALED && (!with_end || node->end != 0);
}

/* A follower that is left out needs a new copy, and till then commits may have nobody to wait for. */
static bool
is_worth_waiting(const Promotion *promotion)
{
	int64 *ready_at = &attempts[promotion->node].ready_at;
	const TippyNode *self = &tippy_map()->nodes[tippy_map()->self];
	TippyNodeSet late = promotion->peers & self->caught_up & ~promotion->applied;

	if (*ready_at == 0)
		*ready_at = tippy_now_ms();
	return late != 0 && tippy_now_ms() - *ready_at <
							((late & self->synchronous) != 0 ? SYNCHRONOUS_PATIENCE_MS : FOLLOWER_PATIENCE_MS);
}

bool
tippy_promote(TippyNodeId node, uint64 epoch)
{
	Promotion promotion = {.node = node, .epoch = epoch};
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);
	List *parts;
	XLogRecPtr own_last;
	XLogRecPtr birth;
	int64 deadline;
	bool heard;

	if (attempts[node].epoch != epoch)
		attempts[node] = (Attempts){.epoch = epoch, .peers = ~(TippyNodeSet) 0};
	promotion.log = tippy_sealed_extend(node, epoch, NULL);
	if (!promotion.log.whole)
		return await_map(&promotion, false) && tippy_record_unfit(node, epoch);
	promotion.peers = tippy_confer_reachable(tippy_map()->nodes[node].caught_up & attempts[node].peers);
	level(&promotion);
	parts = tippy_sealed_parts(node, promotion.log.last);
	if (!await_map(&promotion, false))
		return false;

	/* Apply may be waiting for a schema change that is prepared here, and decided in this very log. */
	if (tippy_map()->nodes[node].end == 0 && (parts != NIL || !(promotion.applied & self)))
	{
		/* The write may land unseen, so no longer log may turn up from here on. */
		attempts[node].peers = promotion.peers;
		if (!tippy_record_end(node, epoch, &promotion.log, promotion.peers | self) || !await_map(&promotion, true))
			return false;
	}

	if (parts != NIL)
	{
		if (!finish_parts(&promotion, parts))
			return false;
		level(&promotion);
	}

	/* The node may go on reading until the last lease from here has ended. */
	if (!(promotion.applied & self) || is_worth_waiting(&promotion) ||
		(tippy_fenced() && tippy_now_ms() < tippy_source_lease_end(node, &heard)))
		return false;
	attempts[node].peers = promotion.peers;
	own_last = tippy_outgoing_await(false, tippy_now_ms() + FOLLOWER_PATIENCE_MS, &birth);
	if (!tippy_record_promotion(node, epoch, &promotion.log, promotion.applied, own_last))
		return false;

	deadline = tippy_now_ms() + ANSWER_WAIT_MS;
	while (tippy_map()->nodes[node].phase == TIPPY_LOG_SEALED && tippy_map_wait(deadline))
		;
	ConditionVariableCancelSleep();
	return true;
}
