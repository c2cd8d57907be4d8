/*
 * demand.h
 *	  What a commit waits for beyond, or in place of, the synchronous followers.
 */
#ifndef TIPPY_DEMAND_H
#define TIPPY_DEMAND_H

#include "access/xlogdefs.h"

#include "cluster/policy.h"

/* Have the current transaction's commit, or its PREPARE, wait for every follower that is up and whole. */
extern void tippy_demand_all_followers(void);

/* The rest is for this directory.  Raise a demand to that of a table, or with NULL of the cluster. */
extern void tippy_demand_raise(TippyDemand *demand, Relation rel);
extern TippyDemand tippy_usual_demand(void);

/* Before a commit: warn if the demand is capped, and raise if it is out of reach. */
extern void tippy_demand_check(TippyDemand demand);

/* Do enough followers hold the log up to a position?  Never raises. */
extern bool tippy_demand_is_met(TippyDemand demand, XLogRecPtr position);

/* The followers that may be needed for it, if the synchronous ones are not enough. */
extern TippyNodeSet tippy_demand_relies_on(TippyDemand demand);

/* Of the current transaction; commit.c resets it. */
extern TippyDemand tippy_own_demand;

#endif /* TIPPY_DEMAND_H */
