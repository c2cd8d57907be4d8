/*
 * index.h
 *	  Keep far rows out of this node's indexes.
 */
#ifndef TIPPY_INDEX_H
#define TIPPY_INDEX_H

#include "utils/relcache.h"

/* Call after giving a row a far TID, while the executor has the table's indexes open. */
extern void tippy_index_skip_far(Relation rel);

#endif /* TIPPY_INDEX_H */
