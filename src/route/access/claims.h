/*
 * claims.h
 *	  The privileges that a statement needs, for other nodes to check too.
 *
 * Work that cannot be put as the caller's own SQL, such as finding the rows
 * that an UPDATE is to change, is vouched for: the coordinator has checked the
 * privileges column by column, and applies row security.  But roles and their
 * memberships are each node's own, so the far node checks the tables again.
 */
#ifndef TIPPY_CLAIMS_H
#define TIPPY_CLAIMS_H

#include "lib/stringinfo.h"
#include "nodes/plannodes.h"

/* Each writes a whole list of claims.  Without a plan, it is empty. */
extern void tippy_claims_put(StringInfo out, const PlannedStmt *plan);
extern void tippy_claims_put_insert(StringInfo out, Oid table);

/* Read a list, and raise unless this node grants it all. */
extern void tippy_claims_check(StringInfo in);

#endif /* TIPPY_CLAIMS_H */
