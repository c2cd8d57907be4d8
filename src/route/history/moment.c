/*
 * moment.c
 *	  A clock that runs at the rate of real time and follows the fastest node's.
 *
 * It is set from the wall clock once, and afterwards only put forward, when a
 * message shows a later reading.  So no message arrives before it was sent, a
 * step of the wall clock does nothing, and two nodes that are in touch differ by
 * less than the time that a message takes between them.
 */
#include "postgres.h"

#include "port/atomics.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/shared.h"
#include "route/history/moment.h"

typedef struct Clock
{
	int64 started_us;		/* on the monotonic clock */
	pg_atomic_uint64 start; /* the same, as a moment */
	pg_atomic_uint64 last;	/* the highest that was issued or heard of */
} Clock;

static Clock *shared;

static Size
clock_size(void)
{
	return sizeof(Clock);
}

static void
start_clock(void *memory, LWLockPadded *locks)
{
	shared = memory;
	shared->started_us = tippy_now_us();
	pg_atomic_init_u64(&shared->start, Max(GetCurrentTimestamp(), USECS_PER_DAY));
	pg_atomic_init_u64(&shared->last, 0);
}

void
tippy_moment_init(void)
{
	static const TippySharedArea area = {"tippy moment", 0, clock_size, start_clock};

	tippy_shared_request(&area);
}

TippyMoment
tippy_moment_of_start(void)
{
	return (TippyMoment) pg_atomic_read_u64(&shared->start);
}

TippyMoment
tippy_moment_now(void)
{
	TippyMoment running = tippy_moment_of_start() + tippy_now_us() - shared->started_us;
	TippyMoment last = (TippyMoment) pg_atomic_read_u64(&shared->last);

	return Max(running, last);
}

TippyMoment
tippy_moment_next(void)
{
	uint64 now = tippy_moment_now();
	uint64 last = pg_atomic_read_u64(&shared->last);

	while (!pg_atomic_compare_exchange_u64(&shared->last, &last, Max(now, last) + 1))
		;
	return (TippyMoment) Max(now, last) + 1;
}

static void
put_forward(pg_atomic_uint64 *hand, TippyMoment to)
{
	uint64 shown = pg_atomic_read_u64(hand);

	do
	{
		if ((TippyMoment) shown >= to)
			return;
	} while (!pg_atomic_compare_exchange_u64(hand, &shown, to));
}

void
tippy_moment_observe(TippyMoment heard)
{
	put_forward(&shared->start, heard - (tippy_now_us() - shared->started_us));
	put_forward(&shared->last, heard);
}
