/*
 * parts.h
 *	  The prepared transactions that are parts of commits on several nodes.
 */
#ifndef TIPPY_HISTORY_PARTS_H
#define TIPPY_HISTORY_PARTS_H

#include "access/xact.h"
#include "nodes/pg_list.h"

#include "route/history/history.h"

/* A part of a distributed commit that is prepared in this database. */
typedef struct TippyPreparedPart
{
	char gid[GIDSIZE];
	TippyCommitId id;
	TippyNodeSet nodes;
	TransactionId xid;
	TimestampTz since;
} TippyPreparedPart;

/* "name" has GIDSIZE bytes. */
extern void tippy_commit_make_gid(char *name, TippyCommitId id, TippyNodeSet nodes);

/* Is this the name of a part?  If so, of which commit? */
extern bool tippy_commit_parse_gid(const char *name, TippyCommitId *id);

/* A list of TippyPreparedPart. */
extern List *tippy_prepared_parts(void);

#endif /* TIPPY_HISTORY_PARTS_H */
