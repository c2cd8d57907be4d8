/*
 * join.h
 *	  Registering a database as a node, admitting it, and taking it out again.
 */
#ifndef TIPPY_JOIN_H
#define TIPPY_JOIN_H

#include "cluster/membership.h"

/* These two need a transaction.  Raise if the current database could not register now. */
extern void tippy_join_check(void);

/*
 * Register the current database as a joining node, alive under the lease, and
 * fill in its membership.  Returns false if the records changed meanwhile.  The
 * caller stores the membership; after a crash before that, this starts over.
 */
extern bool tippy_join_register(int64 lease, TippyMembership *membership);

/* The other primaries that do not have the present roster on disk. */
extern TippyNodeSet tippy_join_unaware(const TippyRecords *records);

/* Tell etcd that a node's database is gone.  The last to go removes the cluster's records. */
extern void tippy_join_leave(const char *prefix, const char *token);

#endif /* TIPPY_JOIN_H */
