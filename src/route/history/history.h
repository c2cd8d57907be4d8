/*
 * history.h
 *	  This database's recent commits.  docs/transactions.md explains their use.
 */
#ifndef TIPPY_HISTORY_H
#define TIPPY_HISTORY_H

#include "lib/stringinfo.h"
#include "storage/condition_variable.h"
#include "storage/proc.h"
#include "utils/dsa.h"

#include "cluster/cluster.h"
#include "route/history/moment.h"

/* A reading of the coordinator's clock, and the coordinator. */
typedef uint64 TippyCommitId;

/*
 * A coordinator has one lane for its commits within its region and one for the
 * rest, so that those of a lane take about equally long.  Each commit gets a mark,
 * and whatever may depend on it has at least that mark in its lane.
 */
#define TIPPY_LANES (2 * TIPPY_MAX_NODES)

typedef struct TippyMarks
{
	TippyMoment lanes[TIPPY_LANES];
} TippyMarks;

/*
 * This node's part of a commit on several nodes.  A commit on this node alone
 * has one with id 0, of which only "past" counts, if it follows news from others.
 */
typedef struct TippyPart
{
	TippyCommitId id;
	int lane;
	TippyMoment begun;	 /* when the coordinator began the commit */
	TippyMoment doubted; /* from when it may be decided without showing here */
	TippyMoment bound;	 /* the least that its mark can be */

	/* Zero until it is known to commit. */
	TippyMoment learned; /* when this node heard so, which is before it shows */
	TippyMoment decided; /* on the coordinator; unless "vague", when that is only an upper bound */
	TippyMoment mark;
	bool vague;

	/* The marks of what it may depend on; lanes that are left out are zero. */
	int width;
	TippyMoment past[FLEXIBLE_ARRAY_MEMBER];
} TippyPart;

typedef struct TippyCommit
{
	TransactionId xid;
	TransactionId next_xid; /* above those of its subtransactions */
	TippyMoment entered;	/* before it showed */
	TippyMoment looked;		/* when it last read anything, or later */
	TippyMoment ended;		/* after it showed or aborted; zero until then */
	int64 first_open;		/* all that have a lower number had ended when it entered */
	dsa_pointer part;		/* or invalid */
} TippyCommit;

typedef struct TippyHistory
{
	Oid database;
	bool recovered; /* it has the parts that were prepared before the server started */
	ConditionVariable ends;

	/* Commits are numbered as they enter, and kept in a ring. */
	dsa_pointer ring;
	int64 capacity;
	int64 first;
	int64 first_open;
	int64 next;

	TippyMarks marks;	   /* of all that has entered, and all that that may depend on */
	TippyMoment forgotten; /* what is no longer kept had ended by then */
	TippyMoment broken;	   /* until then, rows came here that no commit accounts for */
	uint64 tenure;		   /* this node's, when that was last looked into */
	TippyMoment floor;	   /* peers were told that no reader here needs anything earlier */
	PGPROC *keeper;		   /* whose xmin keeps the rows that these commits replaced */
} TippyHistory;

extern void tippy_history_init(void);

/* Is this database known to be a member?  Only then does it have a history. */
extern bool tippy_history_is_kept(void);

/* All below need the lock, unless they say otherwise. */
extern TippyHistory *tippy_history_lock(LWLockMode mode);
extern void tippy_history_unlock(void);

/* The shared memory in which the history lives, for what else has no fixed size. */
extern dsa_area *tippy_history_area(void);

extern TippyCommit *tippy_history_commit(int64 number);
extern TippyPart *tippy_history_part(const TippyCommit *commit);

/* A number below which all had ended by that moment. */
extern int64 tippy_history_since(TippyMoment moment);

/* Add a commit; if "past" is given, with a part whose other fields are zero.  Needs the exclusive lock. */
extern TippyCommit *tippy_history_enter(TransactionId xid, const TippyMarks *past);

/* The part with this id, if it has not ended. */
extern TippyCommit *tippy_history_find_open(TippyCommitId id);

/* Begin anew if this node has taken over shards.  Takes the lock itself. */
extern void tippy_history_follow_tenure(void);

/* Stamp the commits that have ended unnoticed.  Takes the lock itself. */
extern void tippy_history_notice_ends(void);

/* Sleep until some commit ends, or a short while.  Call without the lock. */
extern void tippy_history_await_end(void);

/* Become the keeper, and later let go of what had ended by a moment.  These take the lock themselves. */
extern void tippy_history_keep(void);
extern void tippy_history_trim(TippyMoment floor);

extern void tippy_marks_merge(TippyMarks *into, const TippyMoment *lanes, int width);
extern void tippy_marks_put(StringInfo out, const TippyMarks *marks);

/* Raise "marks" to those in a message.  Returns whether any rose. */
extern bool tippy_marks_get(StringInfo in, TippyMarks *marks);

#endif /* TIPPY_HISTORY_H */
