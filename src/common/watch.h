/*
 * watch.h
 *	  Transaction callbacks that cost nothing to a transaction that does not need them.
 *
 * A module registers its callbacks under a watch while the library is preloaded,
 * and arms the watch wherever it takes on state that they have to see to.  Each
 * is then called as PostgreSQL would call it, the last registered first, up to and
 * including the end of the transaction, or of the next if that has passed.
 */
#ifndef TIPPY_COMMON_WATCH_H
#define TIPPY_COMMON_WATCH_H

#include "access/xact.h"

/* A set of callbacks, which may be of several modules.  It starts as zero. */
typedef uint64 TippyWatch;

typedef void (*TippyEventCallback)(XactEvent event);

/* Called once a whole transaction has let go of its locks.  A prepared one counts as committed. */
typedef void (*TippyReleaseCallback)(bool committed);

extern void tippy_watch_init(void);

/* Without a watch, the callback is called in every transaction. */
extern void tippy_watch_events(TippyWatch *watch, TippyEventCallback callback);
extern void tippy_watch_release(TippyWatch *watch, TippyReleaseCallback callback);

/* This cannot fail. */
extern void tippy_watch_arm(TippyWatch watch);

#endif /* TIPPY_COMMON_WATCH_H */
