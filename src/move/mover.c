/*
 * mover.c
 *	  The worker that moves this node's shards, and reports how far it is.
 *
 * It works in rounds, as the agent does.  A round takes one step, from whatever
 * the records say, so after an error or a crash there is only another round.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "port/pg_bitutils.h"
#include "postmaster/bgworker.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/policy.h"
#include "common/identity.h"
#include "common/shared.h"
#include "common/waits.h"
#include "common/worker.h"
#include "move/internal.h"
#include "store/store.h"

#define NAP_MS 1000
#define FIRST_RETRY_MS 20
#define REPORT_INTERVAL_MS 1000

/* How backends tell a database's mover that a shard has closed. */
typedef struct Mailbox
{
	Latch *latch;
	pg_atomic_uint32 closed;
} Mailbox;

typedef struct Progress
{
	int64 bytes;
	int64 rows_moved;
	int64 bytes_moved;
	char waiting_for[256];
} Progress;

PGDLLEXPORT void tippy_mover_main(Datum argument);

static Mailbox *mailboxes;
static MemoryContext round_context;
static bool constraints_changed = true;

static Progress progress;
static Progress reported = {.bytes = -1}; /* an earlier run may have left a report */
static int64 next_report;
static bool waited; /* in this round */

static Size
area_size(void)
{
	return TIPPY_MAX_DATABASES * sizeof(Mailbox);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	mailboxes = memory;
	for (int i = 0; i < TIPPY_MAX_DATABASES; i++)
		pg_atomic_init_u32(&mailboxes[i].closed, 0);
}

static Mailbox *
my_mailbox(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL ? &mailboxes[database - tippy_cluster_shared->databases] : NULL;
}

static void
shard_closed(void)
{
	Mailbox *mailbox = my_mailbox();

	if (mailbox == NULL)
		return;
	pg_atomic_write_u32(&mailbox->closed, 1);
	if (mailbox->latch != NULL)
		SetLatch(mailbox->latch);
}

void
tippy_mover_begin(void)
{
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	tippy_cluster_wait_open();
	PushActiveSnapshot(GetTransactionSnapshot());
}

void
tippy_mover_commit(void)
{
	PopActiveSnapshot();
	CommitTransactionCommand();
	MemoryContextSwitchTo(round_context);
	pgstat_report_stat(false);
}

/* Whether it took effect shows in the records. */
void
tippy_mover_write(TippyEtcdTxn *txn)
{
	tippy_etcd_commit(txn);
	tippy_map_sync();
}

static void
report_progress(bool at_once)
{
	char *key = psprintf(TIPPY_PROGRESS_PREFIX "%s", tippy_node);
	TippyEtcdTxn *txn;

	if (memcmp(&progress, &reported, sizeof(progress)) == 0 || (!at_once && tippy_now_ms() < next_report))
		return;
	next_report = tippy_now_ms() + REPORT_INTERVAL_MS;

	txn = tippy_records_begin(tippy_records());
	if (progress.bytes == 0 && progress.rows_moved == 0 && progress.waiting_for[0] == '\0')
		tippy_etcd_delete(txn, key);
	else
		tippy_etcd_put(txn, key,
					   tippy_json(json_pack("{sI sI sI ss}", "bytes", (json_int_t) progress.bytes, "rows_moved",
											(json_int_t) progress.rows_moved, "bytes_moved",
											(json_int_t) progress.bytes_moved, "waiting_for", progress.waiting_for)),
					   0);
	if (tippy_etcd_commit(txn))
		reported = progress;
}

/* JSON takes UTF-8 only, which the database's encoding need not be. */
static void
set_waiting(const char *what)
{
	memset(progress.waiting_for, 0, sizeof(progress.waiting_for));
	for (size_t i = 0; what[i] != '\0' && i < sizeof(progress.waiting_for) - 1; i++)
		progress.waiting_for[i] = IS_HIGHBIT_SET(what[i]) ? '?' : what[i];
}

void
tippy_progress_wait(const char *what)
{
	set_waiting(what);
	waited = true;
}

void
tippy_progress_expect(uint64 bytes)
{
	if (progress.bytes == 0)
		progress.bytes = (int64) bytes;
}

void
tippy_progress_add(uint64 rows, uint64 bytes)
{
	progress.rows_moved += (int64) rows;
	progress.bytes_moved += (int64) bytes;
	set_waiting("");
	report_progress(false);
}

static void
note_constraint_change(Datum argument, int cache, uint32 hash)
{
	constraints_changed = true;
}

/* The schema is the same everywhere, so one node speaks for all. */
static void
publish_table_policies(const TippyRecords *records)
{
	static uint64 published[TIPPY_POLICY_COUNT];

	if (records->map.leader != records->map.self)
	{
		constraints_changed = true;
		return;
	}

	StartTransactionCommand();
	if (constraints_changed || memcmp(published, records->table_policies, sizeof(published)) != 0)
	{
		constraints_changed = false;
		memset(published, 0xFF, sizeof(published));
		if (tippy_publish_table_policies(records))
			memcpy(published, records->table_policies, sizeof(published));
	}
	CommitTransactionCommand();
	MemoryContextSwitchTo(round_context);
}

/* The shards that other origins' new rows go to close with this node's own. */
static void
close_guest_shards(const TippyRecords *records)
{
	for (TippySpan span = {0}; tippy_span_next(records, &span);)
		if (span.end == TIPPY_COUNTER_END && span.origin != tippy_my_origin &&
			records->map.nodes[span.holder].host == records->map.self &&
			tippy_span_issuer(records, &span) != TIPPY_NO_NODE)
			tippy_shard_cut(span.origin, tippy_clock_next());
}

/* Removals are for the first node that stays. */
TippyNodeId
tippy_remover(const TippyRecords *records)
{
	TippyNodeSet staying = tippy_fit_nodes(records);

	return staying != 0 ? pg_rightmost_one_pos64(staying) : TIPPY_NO_NODE;
}

/* Returns true if it has got somewhere, and should go on at once. */
static bool
take_step(TippyRecords *records)
{
	static int64 roster_seen;
	static TippyNodeSet fit_seen;
	static bool reconsider;
	const TippyNodeSet *duties = records->duties;
	TippyNodeId self = records->map.self;
	TippyNodeSet hosted = tippy_hosted_by(&records->map, self);
	Mailbox *mailbox = my_mailbox();

	if (mailbox != NULL && pg_atomic_exchange_u32(&mailbox->closed, 0) != 0)
	{
		close_guest_shards(records);
		reconsider = true;
	}
	reconsider |= records->roster != roster_seen || tippy_fit_nodes(records) != fit_seen;
	fit_seen = tippy_fit_nodes(records);
	roster_seen = records->roster;

	for (TippySpan span = {0}; tippy_span_next(records, &span);)
		if (span.phase != TIPPY_SPAN_SETTLED && (hosted & TIPPY_NODE_BIT(span.giver)))
			return tippy_advance_move(records, span);
	progress.bytes = progress.rows_moved = progress.bytes_moved = 0;

	foreach_node_id (id, hosted & duties[TIPPY_DUTY_DRAIN] & ~duties[TIPPY_DUTY_EMPTY])
		if (tippy_plan_drain(records, id))
			return true;
	foreach_node_id (id, tippy_remover(records) == self ? duties[TIPPY_DUTY_REMOVE] & duties[TIPPY_DUTY_EMPTY] : 0)
		if (tippy_advance_removal(records, id))
			return true;
	if ((duties[TIPPY_DUTY_REBALANCE] & tippy_nodes_in_region(&records->map, tippy_region)) &&
		tippy_plan_rebalance(records))
		return true;

	if (reconsider)
	{
		bool again;
		bool changed = tippy_plan_redirect(records, &again);

		reconsider = again;
		return changed;
	}
	return false;
}

static bool
run_round(void)
{
	TippyRecords *records;
	const TippyMap *map = tippy_map();
	bool go_on;

	if (!tippy_cluster_is_open() || !(map->primaries & TIPPY_NODE_BIT(map->self)) ||
		map->nodes[map->self].phase != TIPPY_LOG_SERVING || map->leader == TIPPY_NO_NODE)
		return false;
	records = palloc(sizeof(*records));
	*records = *tippy_records();

	publish_table_policies(records);
	report_progress(false);
	waited = false;
	go_on = take_step(records);
	if (!waited)
		set_waiting("");
	report_progress(!go_on);
	return go_on;
}

static void
note_error(void)
{
	ErrorData *error;
	char *text;

	MemoryContextSwitchTo(round_context);
	error = CopyErrorData();
	FlushErrorState();
	HOLD_INTERRUPTS();
	AbortOutOfAnyTransaction();
	LWLockReleaseAll();
	ConditionVariableCancelSleep();
	RESUME_INTERRUPTS();
	MemoryContextSwitchTo(round_context);

	text = pstrdup(progress.waiting_for);
	set_waiting(error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ? "a lock on a table or a row" :
																  psprintf("another try, after: %s", error->message));
	if (strcmp(text, progress.waiting_for) != 0)
	{
		error->elevel = LOG;
		ThrowErrorData(error);
	}
}

void
tippy_mover_main(Datum argument)
{
	static long retry_ms = FIRST_RETRY_MS;
	static long nap_ms;

	tippy_worker_connect(DatumGetObjectId(argument), BGWORKER_BYPASS_ALLOWCONN);
	tippy_worker_set("lock_timeout", "10s");
	tippy_worker_set("synchronous_commit", "local");
	CacheRegisterSyscacheCallback(CONSTROID, note_constraint_change, 0);
	round_context = AllocSetContextCreate(TopMemoryContext, "tippy mover", ALLOCSET_DEFAULT_SIZES);
	if (my_mailbox() != NULL)
		my_mailbox()->latch = MyLatch;

	for (;;)
	{
		MemoryContextSwitchTo(round_context);
		MemoryContextReset(round_context);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		tippy_worker_reload();

		PG_TRY();
		{
			nap_ms = run_round() ? 0 : NAP_MS;
			retry_ms = FIRST_RETRY_MS;
		}
		PG_CATCH();
		{
			note_error();
			nap_ms = retry_ms;
			retry_ms = Min(2 * retry_ms, NAP_MS);
		}
		PG_END_TRY();

		/* An idle worker must not hold back the queue of invalidations. */
		AcceptInvalidationMessages();
		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, nap_ms,
						 tippy_wait_event(TIPPY_WAIT_IDLE));
	}
}

void
tippy_move_init(void)
{
	static const TippySharedArea area = {"tippy movers", 0, area_size, area_start};

	tippy_shared_request(&area);
	tippy_shard_closed_hook = shard_closed;
	tippy_cluster_register_worker("tippy mover", "tippy_mover_main");
	tippy_weights_init();
	tippy_phases_init();
	tippy_rows_init();
	tippy_leave_init();
	tippy_move_commands_init();
}
