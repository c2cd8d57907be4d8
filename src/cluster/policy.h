/*
 * policy.h
 *	  What the policies ask of commits and of the placement of copies.
 */
#ifndef TIPPY_POLICY_H
#define TIPPY_POLICY_H

#include "utils/relcache.h"

#include "cluster/records.h"

/* Who must hold a commit before it is acknowledged. */
typedef struct TippyDemand
{
	int followers;
	bool abroad; /* one of them is in another region */
} TippyDemand;

/* With a NULL table, that of the cluster's policies.  Cheap. */
extern TippyDemand tippy_demand_of(const TippyRecords *records, Relation rel);

/* Over the cluster and all its tables: the least of the demands that ask for anything, and the most. */
extern TippyDemand tippy_least_demand(const TippyRecords *records);
extern TippyDemand tippy_most_demand(const TippyRecords *records);

/* Record which values tables have of their own, or return true if that is so already.  Needs a transaction. */
extern bool tippy_publish_table_policies(const TippyRecords *records);

/* For records.c. */
extern void tippy_policies_reset(TippyRecords *records);
extern bool tippy_decode_policy(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair);

#endif /* TIPPY_POLICY_H */
