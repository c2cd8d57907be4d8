/*
 * destination.h
 *	  The nodes on which a row belongs.
 */
#ifndef TIPPY_DESTINATION_H
#define TIPPY_DESTINATION_H

#include "executor/tuptable.h"
#include "utils/relcache.h"

#include "cluster/cluster.h"

/* The node that must store a new row, or one whose home column has changed.  May wait or raise. */
extern TippyNodeId tippy_row_destination(Relation rel, TupleTableSlot *row);

/* The one node of all rows with this one's home value, or TIPPY_NO_NODE.  Never waits. */
extern TippyNodeId tippy_row_home(Relation rel, TupleTableSlot *row);

/* The nodes that may have rows with this one's home value; see tippy_home_nodes(). */
extern TippyNodeSet tippy_row_nodes(Relation rel, TupleTableSlot *row);

#endif /* TIPPY_DESTINATION_H */
