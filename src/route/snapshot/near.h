/*
 * near.h
 *	  Reading copies in this region in place of their primaries.
 */
#ifndef TIPPY_NEAR_H
#define TIPPY_NEAR_H

#include "cluster/cluster.h"
#include "route/history/moment.h"

struct ExplainState;

/* For each node, the other primaries whose rows it shows to one statement.  No two share any. */
typedef struct TippyNear
{
	TippyNodeSet copies[TIPPY_MAX_NODES];
} TippyNear;

/* Call after the access method's placement is set, and before the coordinator's callbacks are. */
extern void tippy_near_init(void);

/* Has a client's session asked for copies, and is it outside any trigger? */
extern bool tippy_near_is_wanted(void);

extern TippyNear *tippy_near_choose(MemoryContext context);

/* After taking a snapshot: raise unless this node still has whole copies of these primaries. */
extern void tippy_near_check(TippyNodeSet copies);

/* The nodes to ask for these primaries' rows.  "near" may be NULL. */
extern TippyNodeSet tippy_near_servers(const TippyNear *near, TippyNodeSet primaries);

/* Name those of the primaries whose copies are read. */
extern void tippy_near_explain(const TippyNear *near, TippyNodeSet primaries, struct ExplainState *es);

/* Have scans return these primaries' rows beside this node's own. */
extern void tippy_near_show(TippyNodeSet copies);

/* For each primary, a moment up to which a node's copy has all its commits; 0 for no copy. */
extern void tippy_near_set_freshness(TippyNodeId holder, const TippyMoment *fresh);
extern void tippy_near_get_freshness(TippyNodeId holder, TippyMoment *fresh);

/* Has there lately been a reader of copies on this node, or another use that was noted? */
extern bool tippy_near_is_in_use(void);
extern void tippy_near_note_use(void);

#endif /* TIPPY_NEAR_H */
