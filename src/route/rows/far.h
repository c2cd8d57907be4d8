/*
 * far.h
 *	  Rows of other nodes, as this node's executor handles them.
 *
 * A far TID is a row's own TID with its node folded into the offset number, so
 * it is the same in every scan.  A row that is written gets a provisional one,
 * since the write is sent later.  divert.c passes the executor's calls for
 * either kind to the functions below, which do what tableam.h's do.
 */
#ifndef TIPPY_FAR_H
#define TIPPY_FAR_H

#include "access/htup_details.h"
#include "access/tableam.h"

#include "cluster/cluster.h"

#define TIPPY_FAR_STRIDE 1000
#define TIPPY_FAR_PROVISIONAL ((TIPPY_MAX_NODES + 1) * TIPPY_FAR_STRIDE)

StaticAssertDecl(MaxHeapTuplesPerPage < TIPPY_FAR_STRIDE, "far TIDs need pages of at most 16 kB");

static inline bool
tippy_is_far_tid(const ItemPointerData *tid)
{
	return tid->ip_posid > TIPPY_FAR_STRIDE && tid->ip_posid < TIPPY_FAR_PROVISIONAL + TIPPY_MAX_NODES;
}

static inline bool
tippy_is_provisional_tid(const ItemPointerData *far)
{
	return far->ip_posid >= TIPPY_FAR_PROVISIONAL;
}

static inline TippyNodeId
tippy_far_node(const ItemPointerData *far)
{
	return tippy_is_provisional_tid(far) ? far->ip_posid - TIPPY_FAR_PROVISIONAL : far->ip_posid / TIPPY_FAR_STRIDE - 1;
}

static inline ItemPointerData
tippy_far_tid(TippyNodeId node, const ItemPointerData *there)
{
	return (ItemPointerData){there->ip_blkid, (OffsetNumber) (there->ip_posid + (node + 1) * TIPPY_FAR_STRIDE)};
}

/* The row's TID on its node.  For a provisional TID, this sends the queued writes. */
extern ItemPointerData tippy_far_tid_there(Relation rel, const ItemPointerData *far);

/*
 * Each costs a round trip unless the answer is known.  "fetch" takes SnapshotAny
 * and SnapshotSelf; any other stands for the far transaction's own snapshot.  A
 * row that this transaction wrote shows this node's transaction id as its xmin.
 * The slot may be NULL.
 */
extern bool tippy_far_fetch(Relation rel, const ItemPointerData *far, Snapshot snapshot, TupleTableSlot *slot);
extern TM_Result tippy_far_lock(Relation rel, ItemPointer far, TupleTableSlot *slot, CommandId cid, LockTupleMode mode,
								LockWaitPolicy wait_policy, uint8 flags, TM_FailureData *failure);

/* Follow a row's updates to the version that this command sees. */
extern bool tippy_far_fetch_latest(Relation rel, const ItemPointerData *far, CommandId cid, TupleTableSlot *slot);

typedef struct TippyFarLock
{
	Oid table;
	ItemPointerData tid;
	LockTupleMode mode;
	uint8 flags;
} TippyFarLock;

/*
 * Lock and fetch rows in one round trip, so that the calls above know the answer.
 * Failures are left for those to meet.  Returns how many of the first rows were
 * tried: at least one, and all unless they are large.
 */
extern int tippy_far_lock_ahead(const TippyFarLock *locks, int count, CommandId cid);

/* Take from a reply what tippy_owner_put_row() wrote there of a row that was locked in this mode. */
extern void tippy_far_get_locked(StringInfo reply, Relation rel, TippyNodeId node, LockTupleMode mode);

/*
 * Queue a write.  The caller has locked the old row, and "row" gets a provisional
 * TID.  The far node indexes the row and checks its own indexes, but fires no
 * trigger.  Writes are sent before any other call, and when their statement ends.
 */
extern void tippy_far_insert(Relation rel, TippyNodeId node, TupleTableSlot *row, CommandId cid);
extern void tippy_far_update(Relation rel, const ItemPointerData *old, TupleTableSlot *row, CommandId cid);
extern void tippy_far_delete(Relation rel, const ItemPointerData *old, CommandId cid, bool moves);

/* Send the queued writes, and wait for them. */
extern void tippy_far_flush(void);

#endif /* TIPPY_FAR_H */
