/*
 * restore.h
 *	  Put a stored copy of a cluster's records back into etcd.
 */
#ifndef TIPPY_RESTORE_H
#define TIPPY_RESTORE_H

#include "cluster/records.h"

/* What etcd holds now.  Without a charter, the rest may be half written, and is left out. */
extern TippyRecords *tippy_restore_read(const char *prefix);

/* Raise if those are another cluster's. */
extern void tippy_restore_check_cluster(const TippyRecords *present, const TippyRecords *stored);

/* Replace them by the pairs that "stored" was decoded from, in a new era. */
extern void tippy_restore_replace(const TippyRecords *present, TippyRecords *stored, List *pairs);

/* Wait until this node's agent has taken up records that are newer than that, or warn. */
extern void tippy_restore_await(int64 changed_before);

#endif /* TIPPY_RESTORE_H */
