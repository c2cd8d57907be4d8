/*
 * resolve.h
 *	  Finish the distributed commits that a failure left prepared.
 */
#ifndef TIPPY_RESOLVE_H
#define TIPPY_RESOLVE_H

#include "cluster/cluster.h"

/* The procedure "verdict" takes any number of commits' ids, and gives one of these for each, as a byte. */
typedef enum TippyVerdict
{
	TIPPY_VERDICT_WAIT,
	TIPPY_VERDICT_COMMIT,
	TIPPY_VERDICT_ABORT
} TippyVerdict;

extern void tippy_resolve_init(void);

/* The node to ask: the commit's coordinator, or whoever has its log now. */
extern TippyNodeId tippy_verdict_judge(uint64 id);

/* COMMIT PREPARED or ROLLBACK PREPARED, in a worker's transaction. */
extern void tippy_finish_prepared(char *gid, bool commit);

/* Each runs transactions of its own, and passes over nodes that are away. */
extern void tippy_resolve_prepared(void);
extern void tippy_resolve_forget_decisions(void);

#endif /* TIPPY_RESOLVE_H */
