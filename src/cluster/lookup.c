/*
 * lookup.c
 *	  From an issued key to its nodes, for transactions that a move may overtake.
 *
 * A transaction may act on an answer until it ends.  So it enters a register with
 * its first question, and a move goes on only when those who asked under an
 * earlier phase have left.
 *
 * A transaction that is older than the end of a move may have a snapshot in which
 * the rows are still with the giver.  Nobody waits for it; it asks all nodes.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/identity.h"
#include "common/shared.h"
#include "common/waits.h"
#include "common/watch.h"

#define POLL_MS 5

/* One for each backend. */
typedef struct User
{
	pg_atomic_uint32 ticket; /* odd while registered */
	Oid database;
	pg_atomic_uint64 roster; /* no answer that it has had is older */

	/* Written by the agent: this transaction was running under that roster. */
	LocalTransactionId old_transaction;
	int64 old_roster;
} User;

static User *users;
static bool registered;
static bool distrust_age;
static bool trust_caller;
static TippyWatch watch;

static Size
area_size(void)
{
	return MaxBackends * sizeof(User);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	users = memory;
	for (int i = 0; i < MaxBackends; i++)
	{
		pg_atomic_init_u32(&users[i].ticket, 0);
		pg_atomic_init_u64(&users[i].roster, 0);
	}
}

static User *
me(void)
{
	return &users[MyProc - ProcGlobal->allProcs];
}

/* The increment is a barrier: whoever misses the ticket has published the records that are read next. */
void
tippy_spans_use(void)
{
	if (likely(registered) || !IsTransactionState())
		return;
	me()->database = MyDatabaseId;
	pg_atomic_write_u64(&me()->roster, tippy_records()->roster);
	pg_atomic_fetch_add_u32(&me()->ticket, 1);
	tippy_watch_arm(watch);
	registered = true;
}

bool
tippy_spans_in_use(void)
{
	return registered;
}

void
tippy_spans_distrust_age(void)
{
	tippy_watch_arm(watch);
	distrust_age = true;
}

/* It stands in for a transaction that may have asked under any earlier phase. */
void
tippy_spans_trust_caller(void)
{
	tippy_spans_use();
	pg_atomic_exchange_u64(&me()->roster, 0);
	tippy_watch_arm(watch);
	trust_caller = true;
}

static void
transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PARALLEL_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		return;
	if (registered)
		pg_atomic_fetch_add_u32(&me()->ticket, 1);
	registered = distrust_age = trust_caller = false;
}

int
tippy_spans_await_users(int64 roster, int64 deadline)
{
	uint32 *tickets = palloc(MaxBackends * sizeof(uint32));

	pg_memory_barrier();
	for (int i = 0; i < MaxBackends; i++)
		tickets[i] = pg_atomic_read_u32(&users[i].ticket);
	pg_read_barrier();

	for (int i = 0; i < MaxBackends; i++)
	{
		if (tickets[i] % 2 == 0 || &users[i] == me() || users[i].database != MyDatabaseId ||
			(int64) pg_atomic_read_u64(&users[i].roster) >= roster)
			continue;
		while (pg_atomic_read_u32(&users[i].ticket) == tickets[i])
		{
			int pid = GetPGProcByNumber(i)->pid;

			if (tippy_now_ms() >= deadline && pid != 0)
				return pid;
			tippy_nap(POLL_MS, TIPPY_WAIT_CLUSTER);
		}
	}
	pfree(tickets);
	return 0;
}

/* A transaction that begins after this does so after the moves that the new records settle. */
void
tippy_spans_before_change(const TippyRecords *old, const TippyRecords *records)
{
	bool settles = false;

	for (int i = 0; i < records->nspans; i++)
		settles |= records->spans[i].since > old->roster;

	for (int i = 0; settles && i < MaxBackends; i++)
	{
		PGPROC *process = GetPGProcByNumber(i);
		VirtualTransactionId running;

		GET_VXID_FROM_PGPROC(running, *process);
		if (process->databaseId != MyDatabaseId || users[i].old_transaction == running.localTransactionId)
			continue;
		users[i].old_roster = old->roster;
		pg_write_barrier();
		users[i].old_transaction = running.localTransactionId;
	}
}

static bool
predates(const TippySpan *span)
{
	if (span->since == 0 || (!distrust_age && me()->old_transaction != tippy_my_lxid))
		return false;
	pg_read_barrier();
	return distrust_age || me()->old_roster < span->since;
}

static TippySpan
span_of(const TippyKey *key)
{
	tippy_spans_use();
	return tippy_span_at(tippy_records(), tippy_key_origin(key), tippy_key_counter(key));
}

static bool
names_shard(const TippyKey *key, const TippySpan *span)
{
	return span->holder != TIPPY_NO_NODE &&
		   tippy_key_counter(key) >= tippy_records_find_origin(tippy_records(), span->origin)->floor;
}

static TippyNodeId
host_of(TippyNodeId holder)
{
	return tippy_map()->nodes[holder].host;
}

static TippyNodeId
receiver(const TippySpan *span)
{
	return span->phase == TIPPY_SPAN_ANNOUNCED ? span->giver : span->holder;
}

bool
tippy_key_names_shard(const TippyKey *key)
{
	TippySpan span = span_of(key);

	return names_shard(key, &span);
}

TippyNodeSet
tippy_key_nodes(const TippyKey *key)
{
	TippySpan span = span_of(key);

	if (!names_shard(key, &span) || predates(&span))
		return tippy_map()->primaries;
	return TIPPY_NODE_BIT(host_of(span.holder)) | TIPPY_NODE_BIT(host_of(tippy_span_owner(&span)));
}

TippyNodeId
tippy_key_primary(const TippyKey *key)
{
	TippySpan span = span_of(key);

	if (!names_shard(key, &span))
		return TIPPY_NO_NODE;

	/* The caller has not heard of the move yet, or has heard of its end. */
	if (trust_caller && host_of(receiver(&span)) == tippy_map()->self)
		return tippy_map()->self;
	return span.phase == TIPPY_SPAN_SETTLED && !predates(&span) ? host_of(span.holder) : TIPPY_NO_NODE;
}

TippyNodeId
tippy_key_destination(const TippyKey *key)
{
	TippySpan span = span_of(key);

	return span.holder != TIPPY_NO_NODE ? host_of(receiver(&span)) : TIPPY_NO_NODE;
}

/* The node that chose the row's destination may be a phase ahead of this one, or behind. */
bool
tippy_key_place(TippyKey *key)
{
	TippySpan span = span_of(key);
	TippyNodeId self = tippy_map()->self;
	TippyNodeId holder = receiver(&span);

	if (holder == TIPPY_NO_NODE)
		return false;
	if (host_of(holder) != self && span.phase == TIPPY_SPAN_ANNOUNCED && host_of(span.holder) == self)
		holder = span.holder;
	else if (host_of(holder) != self && span.phase == TIPPY_SPAN_TURNING && host_of(span.giver) == self)
		holder = span.giver;

	*key = tippy_key_make(tippy_stored_origin(tippy_records(), span.origin, holder), tippy_key_counter(key));
	return host_of(holder) == self;
}

static bool
try_place(TippyKey *key, TippyOrigin origin, uint64 counter)
{
	*key = tippy_key_make(origin, counter);
	return tippy_key_place(key);
}

bool
tippy_key_place_free(TippyKey *key, uint64 counter, TippyNodeId writer)
{
	const TippyRecords *records;
	TippySpan latest = {0};

	tippy_spans_use();
	records = tippy_records();
	if ((records->nspans > 0 && writer != records->map.self &&
		 try_place(key, tippy_member_origin(&records->map, writer), counter)) ||
		try_place(key, tippy_my_origin, counter))
		return true;

	/* The row joins the newest shard that is here. */
	for (TippySpan span = {0}; tippy_span_next(tippy_records(), &span);)
		if (Min(span.end, counter) > Min(latest.end, counter) && try_place(key, span.origin, span.first))
			latest = span;
	return latest.end != 0 && try_place(key, latest.origin, Max(latest.first, Min(latest.end - 1, counter)));
}

bool
tippy_rows_are_moving(void)
{
	const TippyRecords *records = tippy_records();

	for (int i = 0; i < records->nspans; i++)
		if (records->spans[i].phase != TIPPY_SPAN_SETTLED)
			return true;
	return false;
}

void
tippy_spans_init(void)
{
	static const TippySharedArea area = {"tippy span users", 0, area_size, area_start};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, transaction_event);
}
