/*
 * progress.h
 *	  How far logs and copies have come, for those who read copies.
 */
#ifndef TIPPY_REPL_PROGRESS_H
#define TIPPY_REPL_PROGRESS_H

#include "access/xlogdefs.h"

#include "cluster/cluster.h"

/* A position in this node's log at or after every commit that has returned; invalid if not known yet. */
extern XLogRecPtr tippy_repl_covering_position(void);

/* The position up to which a source's entries show here. */
extern XLogRecPtr tippy_repl_applied_position(TippyNodeId source);

/* Does a node have a whole copy of a source's rows?  Of another node, only the map is asked. */
extern bool tippy_repl_holds_copy(TippyNodeId holder, TippyNodeId source);

#endif /* TIPPY_REPL_PROGRESS_H */
