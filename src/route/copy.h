/*
 * copy.h
 *	  COPY to and from shared tables.
 */
#ifndef TIPPY_COPY_H
#define TIPPY_COPY_H

#include "nodes/plannodes.h"
#include "utils/tuplestore.h"

/* The rows of a COPY FROM that belong on other nodes. */
typedef struct TippyCopy
{
	struct TippyCopy *outer;
	char *insert; /* the statement that will store them */
	TupleDesc desc;
	Tuplestorestate *rows; /* NULL if there can be none */
} TippyCopy;

/* Returns the plan to run in place of that of a COPY that names a table. */
extern PlannedStmt *tippy_copy_enter(TippyCopy *copy, PlannedStmt *plan);

/* Leave on errors too.  After a success, send the rows; returns how many were stored. */
extern void tippy_copy_leave(TippyCopy *copy);
extern uint64 tippy_copy_send(TippyCopy *copy);

#endif /* TIPPY_COPY_H */
