/*
 * flight.c
 *	  Know which values may still be waiting for their stubs.
 *
 * A value is put before its stub is written, and looks like garbage meanwhile.
 * So a writer announces a flight, takes its clocks, and ends the flight when
 * the stubs are in place.  Sweeps leave alone all that is not below the
 * watermark.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"

#include "am/internal.h"
#include "common/shared.h"
#include "common/watch.h"

/* One for each backend: a clock below all of its flight's, or zero. */
typedef union Flight
{
	pg_atomic_uint64 since;
	char padding[PG_CACHE_LINE_SIZE];
} Flight;

static Flight *flights;

/* Flights nest when a rewrite runs a user's function.  The outermost counts. */
static int depth;
static SubTransactionId owner;
static TippyWatch watch;

static void
announce(uint64 since)
{
	pg_atomic_exchange_u64(&flights[MyProc - ProcGlobal->allProcs].since, since);
}

void
tippy_flight_begin(void)
{
	if (depth == 0)
	{
		tippy_watch_arm(watch);
		announce(tippy_clock_next());
		owner = GetCurrentSubTransactionId();
	}
	depth++;
}

void
tippy_flight_end(void)
{
	Assert(depth > 0);
	if (--depth == 0)
		announce(0);
}

/*
 * Every value with a lower clock has its stub in a page by now, or never will.
 * A flight that is announced too late to be seen here takes its clocks later
 * than we took ours.
 */
uint64
tippy_flight_watermark(void)
{
	uint64 watermark = tippy_clock_next();

	pg_memory_barrier();
	for (int i = 0; i < MaxBackends; i++)
	{
		uint64 since = pg_atomic_read_u64(&flights[i].since);

		if (since != 0)
			watermark = Min(watermark, since);
	}
	pg_memory_barrier();
	return watermark;
}

static void
abandon_flight(void)
{
	if (depth > 0)
		announce(0);
	depth = 0;
}

static void
end_with_transaction(XactEvent event)
{
	abandon_flight();
}

static void
end_with_subtransaction(SubXactEvent event, SubTransactionId subid, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB && subid == owner)
		abandon_flight();
}

static Size
flights_size(void)
{
	return MaxBackends * sizeof(Flight);
}

static void
start_flights(void *memory, LWLockPadded *locks)
{
	flights = memory;
	for (int i = 0; i < MaxBackends; i++)
		pg_atomic_init_u64(&flights[i].since, 0);
}

void
tippy_flight_init(void)
{
	static const TippySharedArea area = {"tippy flights", 0, flights_size, start_flights};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, end_with_transaction);
	RegisterSubXactCallback(end_with_subtransaction, NULL);
}
