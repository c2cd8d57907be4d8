/*
 * insert.h
 *	  The plan node that sends new rows to the nodes that their keys name.
 */
#ifndef TIPPY_INSERT_H
#define TIPPY_INSERT_H

#include "nodes/plannodes.h"

extern void tippy_insert_init(void);

/*
 * To stand between an INSERT's ModifyTable and the source of its rows.  With
 * "row_by_row", each row is stored before the next is made, which may look for it.
 */
extern Plan *tippy_insert_plan(Plan *source, bool row_by_row);

#endif /* TIPPY_INSERT_H */
