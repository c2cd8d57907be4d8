/*
 * upsert.h
 *	  INSERT ... ON CONFLICT against the rows of all nodes.
 */
#ifndef TIPPY_UPSERT_H
#define TIPPY_UPSERT_H

#include "executor/execdesc.h"
#include "lib/ilist.h"

#include "constraint/arbiter.h"

/* A ModifyTable node with ON CONFLICT. */
typedef struct TippyUpsert
{
	dlist_node link;
	MemoryContextCallback on_free;
	ModifyTableState *node;
	List *arbiters; /* for each table that it has met */

	/* What was found for the current row ahead of time, if anything, and in which command. */
	TippyQuestion *peeked;
	CommandId peeked_in;
} TippyUpsert;

extern void tippy_upsert_init(void);

/* Call when the executor has started. */
extern void tippy_upsert_watch(QueryDesc *query);

/* The innermost one that is running, and its arbiters for a table. */
extern TippyUpsert *tippy_upsert_running(void);
extern const TippyArbiters *tippy_upsert_arbiters(TippyUpsert *upsert, Relation rel);

/* The plan node that looks for the conflicts of many rows at once. */
extern void tippy_peek_init(void);

#endif /* TIPPY_UPSERT_H */
