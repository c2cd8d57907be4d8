/*
 * warden.h
 *	  The worker that looks after transactions that span nodes.
 */
#ifndef TIPPY_WARDEN_H
#define TIPPY_WARDEN_H

#include "cluster/cluster.h"

extern void tippy_warden_init(void);

/*
 * Run a chore in a transaction of its own; an error is logged and ends only the
 * chore.  What it allocates lasts until the worker's next round.
 */
extern void tippy_warden_run(void (*chore)(void *arg), void *arg);

/* The primaries that are worth asking now, this node among them. */
extern TippyNodeSet tippy_warden_reachable(void);

#endif /* TIPPY_WARDEN_H */
