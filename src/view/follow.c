/*
 * follow.c
 *	  Keep one view subscribed to all primaries, and apply what they send.
 *
 * Nothing here needs to survive: after any trouble a subscription starts again
 * from the view's cursor, which was committed together with its rows.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "mb/pg_wchar.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/wire.h"
#include "repl/repl.h"
#include "view/apply.h"
#include "view/attempt.h"
#include "view/capture.h"
#include "view/feed.h"
#include "view/follow.h"
#include "view/moves.h"
#include "view/streams.h"

#define FIRST_RETRY_MS 1000
#define LAST_RETRY_MS 60000
#define HALF_MOVE_PATIENCE_MS 30000

typedef struct Subscription
{
	uint32 number;	/* 0 unless it is subscribed */
	int64 retry_at; /* after a failure that passes; 0 once it has answered */
	TimestampTz behind_since;
	bool has_answered;

	/* What has arrived.  The first "complete" messages make whole batches. */
	TippySpool *messages;
	int64 complete;

	/* Of the last batch that has arrived, and of the last that was applied. */
	uint64 barrier;
	uint64 xmin;
	uint64 applied_barrier;
	uint64 unacknowledged_xmin;
} Subscription;

struct TippyFollower
{
	Oid view;
	TippyViewStatus *shared;
	TippyViewStatus status;
	bool needs_review;

	int64 apply_at; /* after an error that passes; 0 once a step has succeeded */
	int64 retry_at; /* after it has stopped */
	int retry_ms;
	uint64 tried_after; /* the barrier when the present try began */

	TippyNodeId self;
	TippyFeed *own_feed;
	Subscription nodes[TIPPY_MAX_NODES];

	StringInfoData moves[TIPPY_MAX_NODES]; /* as in each node's last batch */
	int64 halved_since;
};

typedef struct Step
{
	TippyFollower *follower;
	const TippyViewRound *round;
	TippyNodeSet nodes;
	bool fits;
} Step;

static List *followers;
static uint32 last_number;

TippyFollower *
tippy_follower_create(TippyViewStatus *status)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	TippyFollower *follower = palloc0(sizeof(TippyFollower));

	follower->view = status->view;
	follower->shared = status;
	follower->status = *status;
	follower->needs_review = true;
	followers = lappend(followers, follower);
	MemoryContextSwitchTo(caller);
	return follower;
}

void
tippy_follower_destroy(TippyFollower *follower)
{
	tippy_follower_reset(follower, PG_UINT64_MAX);
	if (follower->own_feed != NULL)
		tippy_feed_destroy(follower->own_feed);
	for (TippyNodeId node = 0; node < TIPPY_MAX_NODES; node++)
		if (follower->moves[node].data != NULL)
			pfree(follower->moves[node].data);
	followers = list_delete_ptr(followers, follower);
	pfree(follower);
}

void
tippy_follower_reset(TippyFollower *follower, TippyNodeSet nodes)
{
	StringInfoData request;

	initStringInfo(&request);
	foreach_node_id (node, nodes)
	{
		Subscription *subscription = &follower->nodes[node];

		if (subscription->number != 0)
		{
			tippy_feed_begin_message(&request, TIPPY_FEED_UNSUBSCRIBE, subscription->number);
			tippy_streams_send(node, &request);
		}
		if (subscription->messages != NULL)
			tippy_spool_free(subscription->messages);
		follower->moves[node].len = 0;
		*subscription = (Subscription){.behind_since = subscription->behind_since};
	}
}

void
tippy_follower_review(TippyFollower *follower)
{
	int category = ERRCODE_TO_CATEGORY(follower->status.error_code);

	follower->needs_review = true;
	if (category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION ||
		category == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE)
		follower->retry_at = Min(follower->retry_at, tippy_now_ms() + FIRST_RETRY_MS);
}

static void
name_view(void *argument)
{
	TippyFollower *follower = argument;
	char *name = get_rel_name(follower->view);

	if (name != NULL)
		ereport(LOG, (errmsg("view \"%s\" has stopped: %s", name, follower->status.error)));
}

/* It tries again later with all that has changed by then, so it goes on once the cause is gone. */
static void
stop(TippyFollower *follower, int code, const char *message)
{
	TippyViewStatus *status = &follower->status;
	int length = pg_mbcliplen(message, (int) strlen(message), sizeof(status->error) - 1);
	bool is_news = status->error_code == 0 || strncmp(status->error, message, length) != 0;

	status->error_code = code;
	status->failed_after = follower->tried_after;
	strlcpy(status->error, message, length + 1);
	if (is_news)
		(void) tippy_view_attempt(name_view, follower);

	follower->retry_ms = Min(Max(2 * follower->retry_ms, FIRST_RETRY_MS), LAST_RETRY_MS);
	follower->retry_at = tippy_now_ms() + follower->retry_ms;
	tippy_follower_reset(follower, PG_UINT64_MAX);
}

static void
keep_moves(StringInfo moves, StringInfo message)
{
	int length = (int) pq_getmsgint(message, 4);

	if (moves->data != NULL)
		pfree(moves->data);
	*moves = (StringInfoData){.data = MemoryContextAlloc(TopMemoryContext, length), .len = length};
	pq_copymsgbytes(message, moves->data, length);
}

/* All of it, however much has been read. */
static void
keep_message(Subscription *subscription, StringInfoData message)
{
	if (subscription->messages == NULL)
		subscription->messages = tippy_spool_create_lasting();
	message.cursor = 0;
	tippy_spool_put(subscription->messages, &message);
}

static void
take_message(TippyFollower *follower, TippyNodeId node, TippyFeedKind kind, StringInfo message)
{
	Subscription *subscription = &follower->nodes[node];

	if (kind == TIPPY_FEED_FAILURE)
	{
		int code = (int) pq_getmsgint(message, 4);

		if (!tippy_view_error_passes(code))
			stop(follower, code, tippy_wire_get_string(message));
		tippy_follower_reset(follower, TIPPY_NODE_BIT(node));
		subscription->retry_at = tippy_now_ms() + TIPPY_FEED_RETRY_MS;
		return;
	}

	keep_message(subscription, *message);
	if (kind == TIPPY_FEED_COMMIT)
	{
		subscription->complete = tippy_spool_count(subscription->messages);
		subscription->barrier = pq_getmsgint64(message);
		keep_moves(&follower->moves[node], message);
		subscription->xmin = pq_getmsgint64(message);
		subscription->has_answered = true;
		subscription->retry_at = 0;
	}
	else if (subscription->behind_since == 0)
		subscription->behind_since = GetCurrentTimestamp();
}

void
tippy_follower_deliver(TippyNodeId node, StringInfo message)
{
	TippyFeedKind kind;
	uint32 number;
	ListCell *cell;

	message->cursor = 0;
	kind = pq_getmsgbyte(message);
	number = pq_getmsgint(message, 4);
	foreach (cell, followers)
	{
		TippyFollower *follower = lfirst(cell);
		TippyNodeId from = node != TIPPY_NO_NODE ? node : follower->self;

		if (follower->nodes[from].number == number)
			take_message(follower, from, kind, message);
	}
}

static void
deliver_own(StringInfo message)
{
	tippy_follower_deliver(TIPPY_NO_NODE, message);
}

static void
subscribe_to(TippyFollower *follower, const TippyViewRound *round, TippyNodeId node, StringInfo position)
{
	StringInfoData request;
	uint32 number = ++last_number != 0 ? last_number : ++last_number;

	initStringInfo(&request);
	if (node != round->self)
	{
		tippy_feed_begin_message(&request, TIPPY_FEED_SUBSCRIBE, number);
		pq_sendint64(&request, round->tenures[node]);
		pq_sendint64(&request, tippy_repl_schema_version());
		tippy_wire_put_relation(&request, follower->view);
	}
	if (position != NULL)
		pq_sendbytes(&request, position->data, position->len);

	if (node != round->self)
		tippy_streams_send(node, &request);
	else
	{
		if (follower->own_feed != NULL)
			tippy_feed_destroy(follower->own_feed);
		follower->own_feed =
			tippy_feed_create(follower->view, number, round->tenures[node], request.data, request.len, deliver_own);
		follower->self = node;
	}
	follower->nodes[node].number = number;
}

/* If the view turns out to need a build, this only notes that. */
static void
subscribe(void *argument)
{
	Step *step = argument;
	TippyFollower *follower = step->follower;
	bool was_building = follower->status.building;
	TippyBook *state;

	tippy_view_lock(follower->view, RowExclusiveLock);
	PushActiveSnapshot(GetTransactionSnapshot());
	if (pg_popcount64(step->round->members) > 1)
		tippy_view_check_shared(follower->view);
	state = tippy_state_open(AccessShareLock, GetActiveSnapshot());
	follower->status.building = !tippy_view_is_built(state, tippy_view_definition(follower->view));
	if (follower->status.building != was_building)
	{
		tippy_follower_reset(follower, PG_UINT64_MAX);
		step->nodes = step->round->reachable;
	}

	foreach_node_id (node, step->nodes)
		subscribe_to(follower, step->round, node,
					 follower->status.building ? NULL :
												 tippy_mark_read(state, follower->view, TIPPY_PART_CURSOR, node));
	tippy_book_close(state);
	PopActiveSnapshot();
	follower->needs_review = false;
}

static void
apply(void *argument)
{
	Step *step = argument;
	List *arrivals = NIL;

	foreach_node_id (node, step->nodes)
	{
		TippyArrival *arrival = palloc(sizeof(TippyArrival));

		*arrival = (TippyArrival){node, step->follower->nodes[node].messages, step->follower->nodes[node].complete};
		arrivals = lappend(arrivals, arrival);
	}
	step->fits =
		tippy_view_apply(step->follower->view, step->follower->status.building, arrivals, step->round->members);
}

/* What has not been read is the beginning of a batch that has yet to end, and is kept. */
static void
forget_applied(Subscription *subscription)
{
	TippySpool *old = subscription->messages;
	StringInfoData message;

	subscription->messages = NULL;
	initStringInfo(&message);
	while (tippy_spool_get(old, &message))
		keep_message(subscription, message);
	tippy_spool_free(old);

	subscription->complete = 0;
	subscription->applied_barrier = subscription->barrier;
	subscription->unacknowledged_xmin = subscription->xmin;
	subscription->behind_since = subscription->messages != NULL ? GetCurrentTimestamp() : 0;
}

/* Returns false after an error, which it has dealt with. */
static bool
try_step(void (*work)(void *argument), Step *step)
{
	ErrorData *error = tippy_view_attempt(work, step);

	step->follower->apply_at = 0;
	if (error == NULL)
		return true;

	/* One that has a context comes from a function, which may raise any code. */
	if (tippy_view_error_passes(error->sqlerrcode) && error->context == NULL)
		step->follower->apply_at = tippy_now_ms() + TIPPY_FEED_RETRY_MS;
	else
		stop(step->follower, error->sqlerrcode, error->message);
	return false;
}

static void
publish(TippyFollower *follower, const TippyViewRound *round)
{
	TippyViewStatus *status = &follower->status;
	uint64 reached = round->primaries != 0 ? PG_UINT64_MAX : 0;

	status->unheard = round->primaries == 0;
	status->held_up = follower->apply_at != 0;
	status->behind_since = 0;
	foreach_node_id (node, round->primaries)
	{
		const Subscription *subscription = &follower->nodes[node];

		reached = Min(reached, subscription->applied_barrier);
		status->held_up |= subscription->retry_at != 0;
		status->unheard |= !subscription->has_answered && !(round->reachable & TIPPY_NODE_BIT(node));
		if (subscription->behind_since != 0 &&
			(status->behind_since == 0 || subscription->behind_since < status->behind_since))
			status->behind_since = subscription->behind_since;
	}
	status->reached = Max(status->reached, reached);
	tippy_views_report(follower->shared, status);
}

/* A record can outlive its partner, as when a new node gets the number of one that has left. */
static bool
awaits_half_of_move(TippyFollower *follower, const TippyViewRound *round)
{
	if (!tippy_moves_are_halved(follower->moves, round))
		follower->halved_since = 0;
	else if (follower->halved_since == 0)
		follower->halved_since = tippy_now_ms();
	return follower->halved_since != 0 && tippy_now_ms() < follower->halved_since + HALF_MOVE_PATIENCE_MS;
}

/* A view that is being built, or has stopped, needs to hear from all before it is known to be sound. */
static bool
apply_if_ready(TippyFollower *follower, const TippyViewRound *round)
{
	Step step = {follower, round};

	foreach_node_id (node, round->primaries)
		if (follower->nodes[node].complete > 0)
			step.nodes |= TIPPY_NODE_BIT(node);
	if (step.nodes == 0 ||
		((follower->status.building || follower->status.error_code != 0) && step.nodes != round->primaries))
		return false;

	if (awaits_half_of_move(follower, round))
		return false;

	publish(follower, round);
	if (!try_step(apply, &step))
		return false;
	if (!step.fits)
	{
		tippy_follower_reset(follower, PG_UINT64_MAX);
		return false;
	}

	foreach_node_id (node, step.nodes)
		forget_applied(&follower->nodes[node]);
	follower->status.building = false;
	follower->status.error_code = 0;
	follower->retry_ms = 0;
	return true;
}

/* Returns the nodes that could be subscribed to now, and brings the deadline forward for the others. */
static TippyNodeSet
unsubscribed(const TippyFollower *follower, TippyViewRound *round)
{
	TippyNodeSet nodes = 0;

	foreach_node_id (node, round->reachable)
	{
		const Subscription *subscription = &follower->nodes[node];

		if (subscription->number == 0 && subscription->retry_at <= tippy_now_ms())
			nodes |= TIPPY_NODE_BIT(node);
		else if (subscription->number == 0)
			round->deadline = Min(round->deadline, subscription->retry_at);
	}
	return nodes;
}

static bool
has_own_feed(const TippyFollower *follower)
{
	return follower->own_feed != NULL && follower->own_feed->number == follower->nodes[follower->self].number;
}

/* When it may do anything again.  A waiter does not have to sit out the pause of a view that has stopped. */
static int64
paused_until(const TippyFollower *follower, const TippyViewRound *round)
{
	return Max(follower->apply_at, round->barrier == follower->status.failed_after ? follower->retry_at : 0);
}

bool
tippy_follower_step(TippyFollower *follower, TippyViewRound *round)
{
	Step step = {follower, round};
	bool applied = false;

	if (round->woken && has_own_feed(follower))
		follower->own_feed->due_at = 1;

	if (paused_until(follower, round) <= tippy_now_ms())
	{
		step.nodes = unsubscribed(follower, round);
		if (step.nodes == round->reachable)
			follower->tried_after = round->barrier;
		if ((step.nodes == 0 && !follower->needs_review) || try_step(subscribe, &step))
		{
			if (has_own_feed(follower) && tippy_feed_is_due(follower->own_feed, false, round->barrier))
				(void) tippy_feed_run(follower->own_feed, round->barrier);
			applied = apply_if_ready(follower, round);
		}
	}
	publish(follower, round);

	if (paused_until(follower, round) > tippy_now_ms())
		round->deadline = Min(round->deadline, paused_until(follower, round));
	else if (unsubscribed(follower, round) != 0)
		round->deadline = 0;
	else if (has_own_feed(follower) && follower->own_feed->due_at != 0)
		round->deadline = Min(round->deadline, follower->own_feed->due_at);
	return applied;
}

static void
note_own_reader(void *argument)
{
	TippyFollower *follower = argument;

	tippy_capture_note_reader(follower->view, follower->self, follower->nodes[follower->self].unacknowledged_xmin);
}

void
tippy_follower_acknowledge(TippyFollower *follower, const TippyViewRound *round)
{
	StringInfoData request;

	initStringInfo(&request);
	foreach_node_id (node, round->primaries)
	{
		Subscription *subscription = &follower->nodes[node];

		if (subscription->unacknowledged_xmin == 0)
			continue;
		if (node == round->self)
			(void) tippy_view_attempt(note_own_reader, follower);
		else
		{
			tippy_feed_begin_message(&request, TIPPY_FEED_DURABLE, subscription->number);
			pq_sendint8(&request, round->self);
			pq_sendint64(&request, subscription->unacknowledged_xmin);
			tippy_streams_send(node, &request);
		}
		subscription->unacknowledged_xmin = 0;
	}
}
