/*
 * monotonic.h
 *	  Time for deadlines and measurements, which a change of the wall clock leaves alone.
 */
#ifndef TIPPY_MONOTONIC_H
#define TIPPY_MONOTONIC_H

#include "datatype/timestamp.h"
#include "portability/instr_time.h"

static inline int64
tippy_now_us(void)
{
	instr_time now;

	INSTR_TIME_SET_CURRENT(now);
	return (int64) INSTR_TIME_GET_MICROSEC(now);
}

static inline int64
tippy_now_ms(void)
{
	return tippy_now_us() / 1000;
}

/* For PostgreSQL's arithmetic on timestamps.  It is no date, but always long after zero. */
static inline TimestampTz
tippy_steady_now(void)
{
	return tippy_now_us() + USECS_PER_DAY;
}

/* As a timeout: never negative. */
static inline long
tippy_ms_until(int64 deadline)
{
	int64 remaining = deadline - tippy_now_ms();

	return (long) Max(0, remaining);
}

#endif /* TIPPY_MONOTONIC_H */
