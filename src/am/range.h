/*
 * range.h
 *	  Walk a shared table's rows in the order of their identities.
 */
#ifndef TIPPY_RANGE_H
#define TIPPY_RANGE_H

#include "am/am.h"
#include "store/store.h"

/*
 * The walk costs in proportion to the range, not to the table.  It finds copies
 * too, and all that a snapshot sees which was taken before it began.
 * End it with tippy_store_scan_end().
 */
extern TippyStoreScan *tippy_range_begin(Relation rel, const TippyRowId *first, const TippyKey *last);
extern bool tippy_range_next(TippyStoreScan *scan, Relation rel, Snapshot snapshot, TupleTableSlot *slot);

#endif /* TIPPY_RANGE_H */
