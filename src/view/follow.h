/*
 * follow.h
 *	  How the worker keeps one view subscribed to all primaries, and applies what they send.
 */
#ifndef TIPPY_VIEW_FOLLOW_H
#define TIPPY_VIEW_FOLLOW_H

#include "lib/stringinfo.h"

#include "cluster/cluster.h"
#include "view/shared.h"

/* What the worker knows for one round.  A single server is node 0 of a cluster of one. */
typedef struct TippyViewRound
{
	TippyNodeId self;
	TippyNodeSet members;
	TippyNodeSet primaries;
	TippyNodeSet reachable; /* the primaries that can be subscribed to now */
	uint64 tenures[TIPPY_MAX_NODES];

	uint64 barrier;
	bool woken;		/* something may have committed here */
	int64 deadline; /* of the next round; anyone may bring it forward */
} TippyViewRound;

typedef struct TippyFollower TippyFollower;

/* The follower reports in "status", whose view it follows. */
extern TippyFollower *tippy_follower_create(TippyViewStatus *status);
extern void tippy_follower_destroy(TippyFollower *follower);

/* Give a feed's message to the follower that is subscribed to it, if one is.  TIPPY_NO_NODE is this node. */
extern void tippy_follower_deliver(TippyNodeId node, StringInfo message);

/* Forget the subscriptions to some nodes, and what has come of them. */
extern void tippy_follower_reset(TippyFollower *follower, TippyNodeSet nodes);

/* Have the next step look at the view's definition and its nodes, and soon try it again if it lacked a right or an object. */
extern void tippy_follower_review(TippyFollower *follower);

/* Subscribe, take this node's changes, and apply what has arrived.  Returns true if it has applied something. */
extern bool tippy_follower_step(TippyFollower *follower, TippyViewRound *round);

/* Tell the primaries what has been applied, which the caller has made durable. */
extern void tippy_follower_acknowledge(TippyFollower *follower, const TippyViewRound *round);

#endif /* TIPPY_VIEW_FOLLOW_H */
