/*
 * clock.c
 *	  The node's clock, which never repeats a reading.
 *
 * Two things keep it so, and either is enough.
 *
 * The WAL: no reading is handed out until a ceiling above it has been logged,
 * and after recovery the clock starts at the last ceiling.  The record is not
 * flushed.  Whatever makes a reading durable flushes later WAL, and so the
 * ceiling too, or else is a point of the store, which saves the ceiling itself.
 *
 * The wall clock: a restored backup or a promoted standby may have missed the
 * last ceilings, but starts at a later time.  That helps only if readings do not
 * run ahead of time.  So ceilings are low, and after a crash we wait for the
 * last one to pass rather than jump to it.
 */
#include "postgres.h"

#include <sys/time.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "port/atomics.h"

#include "common/shared.h"
#include "common/watch.h"
#include "store/internal.h"

#define RESERVATION_US 250000

typedef struct Clock
{
	pg_atomic_uint64 last;	  /* the highest reading */
	pg_atomic_uint64 usable;  /* a ceiling that is in the WAL; zero until this worker's first */
	pg_atomic_uint64 ceiling; /* the same, but raised before the record is written */
	pg_atomic_uint64 record_end;
} Clock;

static Clock *shared;
static LWLock *reservation_lock;
static bool flush_at_commit;
static TippyWatch watch;

static Size
clock_size(void)
{
	return sizeof(Clock);
}

static void
start_clock(void *memory, LWLockPadded *locks)
{
	shared = memory;
	reservation_lock = &locks->lock;
	pg_atomic_init_u64(&shared->last, 0);
	pg_atomic_init_u64(&shared->usable, 0);
	pg_atomic_init_u64(&shared->ceiling, 0);
	pg_atomic_init_u64(&shared->record_end, InvalidXLogRecPtr);
}

/* A transaction that wrote has flushed past the ceiling already. */
static void
at_transaction_end(XactEvent event)
{
	if (event == XACT_EVENT_COMMIT && flush_at_commit && synchronous_commit != SYNCHRONOUS_COMMIT_OFF)
		XLogFlush(pg_atomic_read_u64(&shared->record_end));
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		flush_at_commit = false;
}

void
tippy_clock_init(void)
{
	static const TippySharedArea area = {"tippy clock", 1, clock_size, start_clock};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, at_transaction_end);
}

/* For readings that a client may keep although the transaction writes nothing. */
void
tippy_clock_flush_at_commit(void)
{
	tippy_watch_arm(watch);
	flush_at_commit = true;
}

static uint64
wall_clock(void)
{
	struct timeval now;

	gettimeofday(&now, NULL);
	return (uint64) now.tv_sec * 1000000 + now.tv_usec;
}

static void
raise_to(pg_atomic_uint64 *variable, uint64 least)
{
	uint64 value = pg_atomic_read_u64(variable);

	while (value < least && !pg_atomic_compare_exchange_u64(variable, &value, least))
		;
}

/* Like a value, a ceiling may be logged only while the worker holds back checkpoints. */
static void
lock_while_open(void)
{
	TippyWait wait = {0};

	tippy_worker_need();
	for (;;)
	{
		LWLockAcquire(reservation_lock, LW_EXCLUSIVE);
		if (tippy_queue_is_open())
			return;
		LWLockRelease(reservation_lock);
		tippy_wait_nap(&wait, 1);
	}
}

static void
reserve(uint64 reading)
{
	TippyClockRecord record = {reading + RESERVATION_US, tippy_shard_open_bytes()};
	uint64 now = wall_clock();

	if (RecoveryInProgress())
		ereport(ERROR, (errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION), errmsg("cannot issue tippy keys during recovery")));
	if (record.ceiling > TIPPY_COUNTER_MAX)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED), errmsg("the tippy clock has reached its end")));

	if (pg_atomic_read_u64(&shared->usable) == 0 && reading > now && reading - now <= RESERVATION_US)
		pg_usleep((long) (reading - now));

	lock_while_open();
	if (reading > pg_atomic_read_u64(&shared->usable))
	{
		XLogRecPtr end;

		raise_to(&shared->ceiling, record.ceiling);
		end = tippy_wal_insert(TIPPY_RECORD_CLOCK, &record, sizeof(record));
		pg_atomic_write_u64(&shared->record_end, end);
		raise_to(&shared->usable, record.ceiling);

		/* If no commit follows, the WAL writer flushes it. */
		XLogSetAsyncXactLSN(end);
	}
	LWLockRelease(reservation_lock);

	if (!IsUnderPostmaster)
		tippy_store_flush();
}

uint64
tippy_clock_next(void)
{
	uint64 now = wall_clock();
	uint64 last = pg_atomic_read_u64(&shared->last);
	uint64 reading;

	do
		reading = Max(last + 1, now);
	while (!pg_atomic_compare_exchange_u64(&shared->last, &last, reading));

	if (unlikely(reading > pg_atomic_read_u64(&shared->usable)))
		reserve(reading);
	return reading;
}

void
tippy_clock_advance(uint64 past)
{
	/* Leave the clock usable whatever a peer sends. */
	if (past > TIPPY_COUNTER_MAX / 2)
		ereport(ERROR, (errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
						errmsg("clock reading " UINT64_FORMAT " is out of range", past)));
	raise_to(&shared->last, past);
}

uint64
tippy_clock_ceiling(void)
{
	return pg_atomic_read_u64(&shared->ceiling);
}

/* Take over a ceiling from a point or from the WAL. */
void
tippy_clock_restore(uint64 ceiling)
{
	raise_to(&shared->ceiling, ceiling);
	raise_to(&shared->last, ceiling);
}

/* The queue has closed.  Give back the rest of the reservation, so that a clean start need not wait. */
void
tippy_clock_close(void)
{
	LWLockAcquire(reservation_lock, LW_EXCLUSIVE);
	pg_atomic_exchange_u64(&shared->usable, 0);
	pg_atomic_write_u64(&shared->ceiling, pg_atomic_read_u64(&shared->last));
	LWLockRelease(reservation_lock);
}
