/*
 * parents.h
 *	  Answer PostgreSQL's checks of foreign keys from batches.
 */
#ifndef TIPPY_PARENTS_H
#define TIPPY_PARENTS_H

#include "executor/execdesc.h"

extern void tippy_parents_init(void);

/* Note a new row, whose foreign keys will be checked. */
extern void tippy_parents_note_child(Relation rel, TupleTableSlot *row);

/* Is this the query that checks a noted row, and is its parent there and locked? */
extern bool tippy_parents_vouch(const QueryDesc *query);

/* Call after a command that may have changed tables' definitions or emptied them. */
extern void tippy_parents_forget(void);

#endif /* TIPPY_PARENTS_H */
