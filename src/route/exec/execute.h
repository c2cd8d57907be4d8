/*
 * execute.h
 *	  Run another node's query on this node's own rows.
 */
#ifndef TIPPY_EXECUTE_H
#define TIPPY_EXECUTE_H

#include "nodes/parsenodes.h"

/* Bytes of rows that come back with the opening of a cursor. */
#define TIPPY_FIRST_BATCH (128 * 1024)

extern void tippy_execute_init(void);

/* Did another node name this table, and so ask for this node's rows alone? */
extern bool tippy_wants_local_rows(const RangeTblEntry *rte);

#endif /* TIPPY_EXECUTE_H */
