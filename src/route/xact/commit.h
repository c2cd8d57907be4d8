/*
 * commit.h
 *	  Commit a transaction on all the nodes where it wrote.
 */
#ifndef TIPPY_COMMIT_H
#define TIPPY_COMMIT_H

#include "access/xact.h"
#include "nodes/pg_list.h"

#include "route/snapshot/ledger.h"

/* A part of a distributed commit that is prepared in this database. */
typedef struct TippyPreparedPart
{
	char gid[GIDSIZE];
	TippyCommitId id;
	TippyNodeSet nodes;
	TransactionId xid;
	TimestampTz since;
} TippyPreparedPart;

extern void tippy_coordinator_init(void);

/* Is this the name of a part?  If so, of which commit? */
extern bool tippy_commit_parse_gid(const char *name, TippyCommitId *id);

/* A list of TippyPreparedPart. */
extern List *tippy_prepared_parts(void);

/* Commit a far transaction together with the request; see tippy_call_start(). */
#define TIPPY_THEN_COMMIT "COMMIT"

#endif /* TIPPY_COMMIT_H */
