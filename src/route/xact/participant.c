/*
 * participant.c
 *	  Keep a transaction on each peer in step with the local one.
 *
 * A participant is a link with an open transaction, whose savepoints mirror
 * ours.  BEGIN, SAVEPOINT and RELEASE ride along with the next request, so
 * they cost no round trip.  Batches are answered in order; an answer that
 * arrives before its owner asks is kept for it.  A request that can stand alone
 * begins no transaction, so that there is none to roll back afterwards.
 *
 * An error that nobody reads still leaves the far transaction aborted, and
 * every commit is preceded by a request in the same batch, which then fails.
 * So no such error can be committed over.
 */
#include "postgres.h"

#include "access/xact.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "peer/link.h"
#include "route/history/ledger.h"
#include "route/xact/participant.h"

#define SERVE_COMMAND "SELECT tippy.serve($1)"

/* How long a cancelled commit may take to tell whether it happened. */
#define CANCELLED_COMMIT_WAIT_MS 5000

/* A batch whose end has not arrived. */
typedef struct Pending
{
	TippyExchange *exchange; /* NULL if nobody wants the answer */
	int level;				 /* our nesting level when it was sent */
	bool cancel_on_abort;
} Pending;

typedef struct Participant
{
	TippyLink *link;
	int first_level;  /* the nesting level that brought it in */
	List *savepoints; /* numbers of the far savepoints, for levels 2 and up */
	List *pending;
	bool begun;
	bool wrote;

	/* The last error, which is the cause if the far transaction turns out aborted. */
	int error_code;
	char error_message[256];
} Participant;

struct TippyExchange
{
	MemoryContext context;
	MemoryContextCallback on_free;
	TippyNodeId node;
	int flags;
	Pending *pending; /* NULL once it is over */
	List *messages;
	StringInfo taken;	/* the message last given out */
	TippyReply failure; /* if "failed" */
	bool failed;
};

uint64 tippy_round_trips;
TippyWatch tippy_participants_watch;
int tippy_sending_level;

static Participant participants[TIPPY_MAX_NODES];
static TippyNodeSet in_use;
static TippyNodeId committed_on = TIPPY_NO_NODE;
static MemoryContext participant_context;
static int last_savepoint;
static bool sent_since_wait;

static int
sending_level(void)
{
	return tippy_sending_level != 0 ? tippy_sending_level : GetCurrentTransactionNestLevel();
}

static const char *
begin_command(void)
{
	if (!IsolationUsesXactSnapshot())
		return "BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE";
	if (!IsolationIsSerializable())
		return "BEGIN ISOLATION LEVEL REPEATABLE READ, READ WRITE";

	/* Within a savepoint, the transaction may only be read-only for the time being. */
	if (!XactReadOnly || IsSubTransaction())
		return "BEGIN ISOLATION LEVEL SERIALIZABLE, READ WRITE";
	return XactDeferrable ? "BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE" :
							"BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY, NOT DEFERRABLE";
}

static Participant *
begin_participant(TippyNodeId node, bool alone)
{
	Participant *participant = &participants[node];

	if (!(in_use & TIPPY_NODE_BIT(node)))
	{
		*participant = (Participant){.link = tippy_link_acquire(node), .first_level = sending_level()};
		in_use |= TIPPY_NODE_BIT(node);
		tippy_watch_arm(tippy_participants_watch);
	}
	if (!participant->begun && !(alone && sending_level() == 1))
	{
		tippy_link_add(participant->link, begin_command(), NULL);
		participant->begun = true;
	}
	return participant;
}

/* Numbers are never reused, lest a skipped RELEASE leave a namesake behind. */
static void
add_savepoint_command(Participant *participant, const char *verb, int number)
{
	char command[64];

	snprintf(command, sizeof(command), "%s s%d", verb, number);
	tippy_link_add(participant->link, command, NULL);
}

static Pending *
send_batch(Participant *participant)
{
	MemoryContext caller = MemoryContextSwitchTo(participant_context);
	Pending *pending = palloc0(sizeof(Pending));

	pending->level = sending_level();
	participant->pending = lappend(participant->pending, pending);
	MemoryContextSwitchTo(caller);
	tippy_link_send(participant->link);
	return pending;
}

static void
forget_exchange(void *arg)
{
	TippyExchange *exchange = arg;

	if (exchange->pending)
		exchange->pending->exchange = NULL;
}

static TippyExchange *
send_exchange(TippyNodeId node, int flags)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy exchange", ALLOCSET_SMALL_SIZES);
	TippyExchange *exchange = MemoryContextAllocZero(context, sizeof(TippyExchange));

	exchange->context = context;
	exchange->node = node;
	exchange->flags = flags;
	exchange->on_free = (MemoryContextCallback){.func = forget_exchange, .arg = exchange};
	MemoryContextRegisterResetCallback(context, &exchange->on_free);

	exchange->pending = send_batch(&participants[node]);
	exchange->pending->exchange = exchange;
	exchange->pending->cancel_on_abort = !(flags & TIPPY_EXCHANGE_READ_AHEAD);
	sent_since_wait = true;
	return exchange;
}

TippyExchange *
tippy_exchange_send(TippyNodeId node, const StringInfoData *request, const char *then, int flags)
{
	Participant *participant;

	if (participant_context == NULL)
		participant_context = AllocSetContextCreate(TopMemoryContext, "tippy participants", ALLOCSET_SMALL_SIZES);

	participant = begin_participant(node, (flags & TIPPY_EXCHANGE_ALONE) != 0);
	while (list_length(participant->savepoints) < sending_level() - 1)
	{
		MemoryContext caller = MemoryContextSwitchTo(participant_context);

		participant->savepoints = lappend_int(participant->savepoints, ++last_savepoint);
		MemoryContextSwitchTo(caller);
		add_savepoint_command(participant, "SAVEPOINT", last_savepoint);
	}
	if (request)
		tippy_link_add(participant->link, SERVE_COMMAND, request);
	if (then)
		tippy_link_add(participant->link, then, NULL);
	return send_exchange(node, flags);
}

TippyExchange *
tippy_participant_finish(TippyNodeId node, const char *command)
{
	tippy_link_add(participants[node].link, command, NULL);
	return send_exchange(node, 0);
}

static void
end_first_pending(Participant *participant)
{
	Pending *pending = linitial(participant->pending);

	if (pending->exchange)
		pending->exchange->pending = NULL;
	participant->pending = list_delete_first(participant->pending);
	pfree(pending);
}

/* Give the exchange a reply that was allocated in its context. */
static void
deliver(TippyExchange *exchange, TippyReply *reply)
{
	switch (reply->kind)
	{
		case TIPPY_REPLY_ROW:
			exchange->messages =
				lappend(exchange->messages, memcpy(palloc(sizeof(StringInfoData)), &reply->data, sizeof(reply->data)));
			break;
		case TIPPY_REPLY_NOTICE:
			if (exchange->flags & TIPPY_EXCHANGE_NOTICES)
				tippy_link_report(Min(reply->error->elevel, WARNING), exchange->node, reply);
			break;
		case TIPPY_REPLY_ERROR:
		case TIPPY_REPLY_BROKEN:
			/* A lost link outranks the farewell that may come before it. */
			exchange->failure = *reply;
			exchange->failed = true;
			break;
		case TIPPY_REPLY_END:
			break;
	}
}

static void
trace_error(Participant *participant, ErrorData *error)
{
	if (error->sqlerrcode != ERRCODE_IN_FAILED_SQL_TRANSACTION)
	{
		int length = pg_mbcliplen(error->message, (int) strlen(error->message), sizeof(participant->error_message) - 1);

		participant->error_code = error->sqlerrcode;
		strlcpy(participant->error_message, error->message, length + 1);
	}
	else if (participant->error_code != 0)
	{
		error->sqlerrcode = participant->error_code;
		error->message = pstrdup(participant->error_message);
		error->detail = pstrdup("This happened while rows were read ahead for an earlier statement.");
	}
}

/* Take one reply from the node's link, if there is one. */
static bool
receive(TippyNodeId node)
{
	Participant *participant = &participants[node];
	TippyExchange *exchange = ((Pending *) linitial(participant->pending))->exchange;
	MemoryContext context =
		exchange ? exchange->context : AllocSetContextCreate(CurrentMemoryContext, "tippy reply", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyReply reply;
	bool received = tippy_link_poll(participant->link, &reply);

	if (received)
	{
		if (reply.kind == TIPPY_REPLY_ROW && reply.data.len > 0 && reply.data.data[0] == TIPPY_MESSAGE_WROTE)
			participant->wrote = true;
		if (reply.kind == TIPPY_REPLY_ROW && reply.data.len > 0 && reply.data.data[0] != TIPPY_MESSAGE_PART)
			tippy_ledger_take_trailer(&reply.data);
		if (reply.kind == TIPPY_REPLY_ERROR)
			trace_error(participant, reply.error);
		if (exchange)
			deliver(exchange, &reply);
		if (reply.kind == TIPPY_REPLY_END || reply.kind == TIPPY_REPLY_BROKEN)
			end_first_pending(participant);
	}
	MemoryContextSwitchTo(caller);
	if (!exchange)
		MemoryContextDelete(context);
	return received;
}

static void
count_round_trip(void)
{
	if (sent_since_wait)
		tippy_round_trips++;
	sent_since_wait = false;
}

static void
report_unknown_outcome(TippyNodeId node)
{
	ereport(ERROR, (errcode(ERRCODE_TRANSACTION_RESOLUTION_UNKNOWN),
					errmsg("could not learn whether node \"%s\" committed the transaction",
						   NameStr(tippy_map()->nodes[node].name)),
					errhint("Check whether the change is there before you repeat it.")));
}

/*
 * Wait for an exchange that commits.  To obey a cancel at once would tell the
 * client that nothing happened, so pass the cancel on and report the outcome.
 * After a success, cancels stay held until the local transaction has ended.
 */
static void
await_commit(TippyExchange *exchange)
{
	TimestampTz deadline = 0;

	HOLD_CANCEL_INTERRUPTS();
	while (exchange->pending)
	{
		if (receive(exchange->node))
			continue;
		if (QueryCancelPending && deadline == 0)
		{
			tippy_link_cancel(participants[exchange->node].link);
			deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), CANCELLED_COMMIT_WAIT_MS);
		}
		if (!tippy_link_wait(deadline))
		{
			QueryCancelPending = false;
			report_unknown_outcome(exchange->node);
		}
	}

	if (!exchange->failed)
	{
		committed_on = exchange->node;
		participants[exchange->node].wrote = false;
		return;
	}
	if (exchange->failure.kind == TIPPY_REPLY_BROKEN && !exchange->failure.unsent)
	{
		QueryCancelPending = false;
		report_unknown_outcome(exchange->node);
	}
	RESUME_CANCEL_INTERRUPTS();
	CHECK_FOR_INTERRUPTS();
}

bool
tippy_exchange_next(TippyExchange *exchange, StringInfo message)
{
	if (exchange->taken)
	{
		pfree(exchange->taken->data);
		pfree(exchange->taken);
		exchange->taken = NULL;
	}

	if (exchange->pending && exchange->messages == NIL)
	{
		count_round_trip();
		exchange->pending->cancel_on_abort = true;
		if (exchange->flags & TIPPY_EXCHANGE_COMMITS)
			await_commit(exchange);
	}
	while (exchange->pending && exchange->messages == NIL)
		if (!receive(exchange->node))
			(void) tippy_link_wait(0);

	if (exchange->failed && !exchange->pending)
		tippy_link_report(ERROR, exchange->node, &exchange->failure);
	if (exchange->messages == NIL)
		return false;

	exchange->taken = linitial(exchange->messages);
	exchange->messages = list_delete_first(exchange->messages);
	*message = *exchange->taken;
	message->cursor = 1;
	return true;
}

StringInfo
tippy_exchange_keep(TippyExchange *exchange, const StringInfoData *message)
{
	StringInfo kept = exchange->taken;

	Assert(kept->data == message->data);
	kept->cursor = message->cursor;
	exchange->taken = NULL;
	return kept;
}

bool
tippy_exchange_succeeds(TippyExchange *exchange, TimestampTz deadline)
{
	count_round_trip();
	while (exchange->pending)
		if (!receive(exchange->node) && (ProcDiePending || QueryCancelPending || !tippy_link_wait(deadline)))
			return false;
	return !exchange->failed;
}

void
tippy_exchange_free(TippyExchange *exchange)
{
	MemoryContextDelete(exchange->context);
}

void
tippy_participant_keep(TippyNodeId node, int level)
{
	participants[node].first_level = Min(participants[node].first_level, level);
}

TippyNodeSet
tippy_participants(void)
{
	return in_use;
}

TippyNodeSet
tippy_participants_written(void)
{
	TippyNodeSet written = 0;

	foreach_node_id (node, in_use)
		if (participants[node].wrote)
			written |= TIPPY_NODE_BIT(node);
	return written;
}

TippyNodeId
tippy_participant_committed(void)
{
	return committed_on;
}

static void
release_participant(TippyNodeId node)
{
	Participant *participant = &participants[node];

	while (participant->pending != NIL)
	{
		TippyExchange *exchange = ((Pending *) linitial(participant->pending))->exchange;

		/* Its owner must not take the silence for an empty answer. */
		if (exchange)
		{
			static ErrorData gone = {.elevel = ERROR,
									 .sqlerrcode = ERRCODE_INVALID_CURSOR_STATE,
									 .message = "the far part of this statement was rolled back"};

			exchange->failed = true;
			exchange->failure = (TippyReply){.kind = TIPPY_REPLY_ERROR, .error = &gone};
		}
		end_first_pending(participant);
	}
	list_free(participant->savepoints);
	tippy_link_release(participant->link);
	in_use &= ~TIPPY_NODE_BIT(node);
}

static void
roll_back_savepoint(Participant *participant, int level)
{
	ListCell *cell;

	foreach (cell, participant->pending)
	{
		Pending *pending = lfirst(cell);

		if (pending->level >= level && pending->cancel_on_abort)
		{
			tippy_link_cancel(participant->link);
			break;
		}
	}

	/* Sent at once, for others may be waiting for the locks. */
	add_savepoint_command(participant, "ROLLBACK TO", llast_int(participant->savepoints));
	add_savepoint_command(participant, "RELEASE", llast_int(participant->savepoints));
	(void) send_batch(participant);
}

void
tippy_participants_end_savepoint(bool commit)
{
	int level = GetCurrentTransactionNestLevel();

	foreach_node_id (node, in_use)
	{
		Participant *participant = &participants[node];
		ListCell *cell;

		if (list_length(participant->savepoints) < level - 1)
			continue;

		/* With nothing to go back to, start afresh; the link may be lost. */
		if (!commit && participant->first_level >= level && !IsolationUsesXactSnapshot())
		{
			release_participant(node);
			continue;
		}

		if (commit)
			add_savepoint_command(participant, "RELEASE", llast_int(participant->savepoints));
		else
			roll_back_savepoint(participant, level);
		participant->savepoints = list_delete_last(participant->savepoints);
		participant->first_level = Min(participant->first_level, level - 1);
		foreach (cell, participant->pending)
		{
			Pending *pending = lfirst(cell);

			pending->level = Min(pending->level, level - 1);
		}
	}
}

void
tippy_participants_release(void)
{
	foreach_node_id (node, in_use)
		release_participant(node);

	/* See await_commit().  An error has let go of the hold already. */
	if (committed_on != TIPPY_NO_NODE && QueryCancelHoldoffCount > 0)
	{
		QueryCancelPending = false;
		RESUME_CANCEL_INTERRUPTS();
	}
	committed_on = TIPPY_NO_NODE;
	last_savepoint = 0;
}
