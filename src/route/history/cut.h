/*
 * cut.h
 *	  Which commits a reader sees, in terms that mean the same on every node.
 */
#ifndef TIPPY_CUT_H
#define TIPPY_CUT_H

#include "nodes/pg_list.h"
#include "utils/snapshot.h"

#include "route/history/history.h"

/* A commit that the reader does not see, though it may have been decided in time. */
typedef struct TippyDoubt
{
	TippyCommitId id;
	int lane;
	TippyMoment bound;
} TippyDoubt;

/* All that was decided by "moment", less the doubts and what may depend on them. */
typedef struct TippyCut
{
	TippyMoment moment;
	List *doubts;
	TippyMarks marks; /* no lower than those of the commits that the reader sees */
	bool patient;	  /* wait for what is in doubt, so that the cut always gives the same snapshots */
} TippyCut;

/* What one node's snapshot adds to a cut. */
typedef struct TippySight
{
	List *doubts;
	TippyMarks marks;
} TippySight;

/* Move a moment that was read some time after a snapshot was taken back to when the snapshot still held. */
extern TippyMoment tippy_cut_date(const TippyHistory *locked, Snapshot snapshot, TippyMoment moment);

/* Describe a snapshot that was taken here at the cut's moment.  Returns false if no other node can match it. */
extern bool tippy_cut_survey(const TippyCut *cut, Snapshot snapshot, TippySight *sight);

/*
 * Make this node's snapshot for a cut, in the current memory context, waiting for
 * the parts that it must see.  Returns NULL if the history no longer tells.  The
 * caller registers the snapshot before it pops or unregisters any other.
 */
extern Snapshot tippy_cut_snapshot(const TippyCut *cut, TippySight *sight);

/* Has the sight left out a commit of which the reader may see a part, or an effect? */
extern bool tippy_cut_contradicts(const TippyCut *cut, const TippySight *sight);

/* Make a snapshot that is in use see what another does.  Its xmin may only be lowered to a registered one's. */
extern void tippy_snapshot_overwrite(Snapshot snapshot, const SnapshotData *model);

extern void tippy_cut_put(StringInfo out, const TippyCut *cut);
extern void tippy_cut_get(StringInfo in, TippyCut *cut);
extern void tippy_sight_put(StringInfo out, const TippySight *sight);
extern void tippy_sight_get(StringInfo in, TippySight *sight);

#endif /* TIPPY_CUT_H */
