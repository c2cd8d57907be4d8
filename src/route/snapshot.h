/*
 * snapshot.h
 *	  One statement's snapshots on the other nodes that it reads.
 */
#ifndef TIPPY_SNAPSHOT_H
#define TIPPY_SNAPSHOT_H

#include "lib/stringinfo.h"
#include "utils/snapshot.h"

#include "cluster/cluster.h"

/* Lasts as long as the memory context in which it was requested. */
typedef struct TippySnapshot TippySnapshot;

extern void tippy_snapshot_init(void);

/* Ask for snapshots without waiting; calls sent afterwards may name them. */
extern TippySnapshot *tippy_snapshot_request(TippyNodeSet nodes);

/*
 * Wait for the snapshots.  Is it certain that they and the local one see no
 * half of a commit?  Raises if not, when the transaction has but one snapshot.
 */
extern bool tippy_snapshot_confirm(TippySnapshot *snapshot, Snapshot local);

/* Take snapshots until they are confirmed.  Returns the local one, registered. */
extern Snapshot tippy_snapshot_retake(TippySnapshot *snapshot, Snapshot local);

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

/* Note that the transaction has taken its snapshot from another. */
extern void tippy_snapshot_note_import(void);

/* Raise unless the transaction's isolation can be had on that node. */
extern void tippy_snapshot_check_isolation(TippyNodeId node);

#endif /* TIPPY_SNAPSHOT_H */
