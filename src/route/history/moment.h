/*
 * moment.h
 *	  The cluster's time.
 */
#ifndef TIPPY_MOMENT_H
#define TIPPY_MOMENT_H

/* Microseconds.  A moment that is read after hearing of another is not before it. */
typedef int64 TippyMoment;

#define TIPPY_NEVER PG_INT64_MAX

extern void tippy_moment_init(void);

extern TippyMoment tippy_moment_now(void);

/* A moment after all that this server has read or heard of. */
extern TippyMoment tippy_moment_next(void);

extern void tippy_moment_observe(TippyMoment heard);

/* When this server started, by the clock as it is set now; it grows when the clock is put forward. */
extern TippyMoment tippy_moment_of_start(void);

#endif /* TIPPY_MOMENT_H */
