/*
 * insert.h
 *	  The plan node that sends new rows to the nodes that their keys name.
 */
#ifndef TIPPY_INSERT_H
#define TIPPY_INSERT_H

#include "nodes/plannodes.h"

extern void tippy_insert_init(void);

/* To stand between an INSERT's ModifyTable and the source of its rows. */
extern Plan *tippy_insert_plan(Plan *source);

#endif /* TIPPY_INSERT_H */
