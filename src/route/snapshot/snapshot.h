/*
 * snapshot.h
 *	  One statement's snapshots on the other nodes that it reads.
 */
#ifndef TIPPY_SNAPSHOT_H
#define TIPPY_SNAPSHOT_H

#include "lib/stringinfo.h"
#include "utils/snapshot.h"

#include "route/snapshot/view.h"

/* Lasts as long as the memory context in which it was requested. */
typedef struct TippySnapshot TippySnapshot;

extern void tippy_snapshot_init(void);

/* Ask for the starting query's snapshots without waiting; calls sent afterwards may name them. */
extern TippySnapshot *tippy_snapshot_request(TippyNodeSet nodes);

/*
 * Wait for the snapshots.  Do they match the local one, which may have been changed
 * in place?  If not, drop what was read with them and call "retake", which asks
 * until they do.  Both raise if a node can no longer give a match.
 */
extern bool tippy_snapshot_confirm(TippySnapshot *snapshot);
extern void tippy_snapshot_retake(TippySnapshot *snapshot);

/* Can one call alone read this node, with nothing to confirm? */
extern bool tippy_snapshot_is_implied(TippyNodeId node);

/* What a far query may see: a snapshot, and of its own transaction what came before a command. */
typedef struct TippyViewpoint
{
	TippySnapshot *snapshot; /* NULL has the far node take one itself */
	CommandId command;
} TippyViewpoint;

extern void tippy_viewpoint_put(StringInfo out, const TippyViewpoint *viewpoint);

/* On the far node: read a viewpoint, and later make it the active snapshot. */
extern StringInfoData tippy_viewpoint_get(StringInfo in);
extern void tippy_viewpoint_push(StringInfo viewpoint, bool writes);

#endif /* TIPPY_SNAPSHOT_H */
