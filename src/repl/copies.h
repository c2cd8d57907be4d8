/*
 * copies.h
 *	  Change this node's copies of one source's rows.  For the apply worker.
 */
#ifndef TIPPY_REPL_COPIES_H
#define TIPPY_REPL_COPIES_H

#include "executor/tuptable.h"
#include "nodes/execnodes.h"

#include "repl/entry.h"

/* An open table.  It lasts until tippy_copies_close(). */
typedef struct TippyCopies
{
	Relation rel;
	StringInfoData description;
	TippyColumns columns;
	TupleTableSlot *row; /* for the caller to fill */
	TupleTableSlot *old;
	List *spare_rows;
	EState *executor;
	ResultRelInfo *indexes;
} TippyCopies;

extern void tippy_copies_init(TippyNodeId source);

/* Take the lock that writing needs, if it is free.  A guest may pass a schema change's fence. */
extern bool tippy_copies_try_lock(Oid relid, bool as_guest);

extern TippyCopies *tippy_copies_open(Oid relid);

/* The open table that has this name and these columns, or NULL. */
extern TippyCopies *tippy_copies_described(const StringInfoData *description);

/* Call before the transaction commits; "forget" is for after an abort. */
extern void tippy_copies_close(void);
extern void tippy_copies_forget(void);

/* Act as the table's owner, for its index expressions and its types' checks are the owner's code. */
extern void tippy_copies_use(TippyCopies *table);

/* Put the row that an update or a delete is about in table->old.  Returns false if it may be missing, and is. */
extern bool tippy_copies_find(TippyCopies *table, const TippyRowId *id, bool missing_ok);
extern void tippy_copies_update(TippyCopies *table, const TippyRowId *id, uint64 clock);
extern void tippy_copies_delete(TippyCopies *table);

/* Of the table in use.  This takes table->row and leaves another; a run of inserts is written together. */
extern void tippy_copies_insert(TippyCopies *table, const TippyRowId *id, uint64 clock);

/* Delete up to "limit" of the source's rows.  Returns true if none are left. */
extern bool tippy_copies_clear(TippyCopies *table, uint64 limit);

#endif /* TIPPY_REPL_COPIES_H */
