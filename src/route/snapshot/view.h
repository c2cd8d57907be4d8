/*
 * view.h
 *	  What each of this backend's snapshots stands for in the cluster.
 */
#ifndef TIPPY_VIEW_H
#define TIPPY_VIEW_H

#include "lib/ilist.h"

#include "route/history/cut.h"
#include "route/snapshot/near.h"

/*
 * Queries that share a snapshot share a view: all those of a REPEATABLE READ
 * transaction, or a statement and its STABLE functions.
 */
typedef struct TippyView
{
	dlist_node link;
	int32 id;
	int users;
	Snapshot snapshot; /* NULL for the transaction's */
	TippyMoment moment;
	bool amendable; /* nothing has been read yet, so the local snapshot may still change */
	bool uncovered; /* it was imported from a transaction that had no view */

	/* Made when first needed. */
	MemoryContext context;
	TippyCut *cut;
	TippyNodeSet settled; /* the nodes whose snapshots are final */

	TippyNear *near; /* if it reads copies */
} TippyView;

extern dlist_head tippy_views;

/* While set, a query that starts gets a new view of the primaries, at any isolation level. */
extern bool tippy_snapshot_latest;

extern void tippy_view_init(void);

/* The view of the innermost query that is starting or running, or NULL. */
extern TippyView *tippy_view_current(void);

extern TippyCut *tippy_view_cut(TippyView *view);
extern Snapshot tippy_view_snapshot(const TippyView *view);

/* Make a node's snapshot final: later ones leave out what it does, and see what it does. */
extern void tippy_view_settle(TippyView *view, TippyNodeId node, const TippySight *sight);

/* The same for the local snapshot, as it is.  Returns false if no other node could match it. */
extern bool tippy_view_settle_here(TippyView *view);

/* Replace an amendable view's local snapshot. */
extern void tippy_view_amend(TippyView *view, const SnapshotData *model);

/* Have the next query that starts with this snapshot see the rows of these primaries too. */
extern void tippy_view_show_next(Snapshot snapshot, TippyNodeSet copies);

/* The earliest moment that a reader on this node may yet ask another for. */
extern TippyMoment tippy_view_floor(void);

#endif /* TIPPY_VIEW_H */
