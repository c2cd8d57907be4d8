/*
 * owner.h
 *	  The calls of far.h, as the node that has the row answers them.
 */
#ifndef TIPPY_OWNER_H
#define TIPPY_OWNER_H

#include "utils/relcache.h"

#include "route/rows/image.h"

/* The first byte of an operation; see owner.c. */
#define TIPPY_FAR_OP_TABLE 'T'
#define TIPPY_FAR_OP_INSERT 'I'
#define TIPPY_FAR_OP_UPDATE 'U'
#define TIPPY_FAR_OP_DELETE 'D'
#define TIPPY_FAR_OP_MOVE_AWAY 'M'
#define TIPPY_FAR_OP_LOCK 'K'
#define TIPPY_FAR_OP_FETCH_ANY 'A'
#define TIPPY_FAR_OP_FETCH_SELF 'S'
#define TIPPY_FAR_OP_FETCH_VISIBLE 'V'
#define TIPPY_FAR_OP_FETCH_LATEST 'L'

extern void tippy_owner_init(void);

/* Answer with a stored row, or with NULL that there is none. */
extern void tippy_owner_put_row(StringInfo reply, Relation rel, TippyWireType *types, TupleTableSlot *row);

#endif /* TIPPY_OWNER_H */
