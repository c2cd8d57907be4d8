/*
 * cut.c
 *	  Make the snapshot that this node would have given at an earlier moment.
 *
 * That is the present snapshot, with the commits outside the cut listed as still
 * running.  A commit on several nodes is judged by facts that its parts share, so
 * all nodes judge it alike.  A commit on this node alone is inside if it entered in
 * time, and read nothing after anything that is outside could have shown.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "route/history/cut.h"

/* Commits that ended this long before a cut are not looked at; their marks are estimated. */
#define LOOK_BACK_US (5 * USECS_PER_SEC)

#define PART_TIMEOUT_MS 10000

/* One pass over the history, which is locked. */
typedef struct Pass
{
	const TippyCut *cut;
	Snapshot snapshot;
	TippySight *sight;
	TippyHistory *history;
	int64 first;
	TippyMoment earliest;			 /* of the moment and the bounds */
	TippyMoment bounds[TIPPY_LANES]; /* the least among the cut's doubts */
	TippyMoment limit;				 /* when the first part that is outside could have shown */
} Pass;

typedef enum Verdict
{
	CUT_READY,
	CUT_WAIT,
	CUT_LOST
} Verdict;

static void
begin_pass(Pass *pass, const TippyCut *cut, Snapshot snapshot, TippySight *sight)
{
	TippyMoment unseen;
	TippyMoment unknown;
	ListCell *cell;

	*pass = (Pass){.cut = cut, .snapshot = snapshot, .sight = sight, .earliest = cut->moment, .limit = TIPPY_NEVER};
	for (int lane = 0; lane < TIPPY_LANES; lane++)
		pass->bounds[lane] = TIPPY_NEVER;
	foreach (cell, cut->doubts)
	{
		TippyDoubt *doubt = lfirst(cell);

		pass->bounds[doubt->lane] = Min(pass->bounds[doubt->lane], doubt->bound);
		pass->earliest = Min(pass->earliest, doubt->bound);
	}

	tippy_history_follow_tenure();

	/* What enters from now on is later than the cut. */
	tippy_moment_observe(cut->moment);
	pass->history = tippy_history_lock(LW_SHARED);
	pass->first = tippy_history_since(pass->earliest - LOOK_BACK_US);

	/* No mark is later than the end of its commit. */
	unseen = Max(pass->history->forgotten, pass->earliest - LOOK_BACK_US);
	unknown = Max(pass->history->broken, tippy_moment_of_start());
	*sight = (TippySight){0};
	foreach_node_id (node, tippy_map()->members)
		for (int lane = 2 * node; lane < 2 * node + 2; lane++)
			sight->marks.lanes[lane] = Max(Min(pass->history->marks.lanes[lane], unseen), unknown);
}

static bool
shows(const Pass *pass, const TippyCommit *commit)
{
	return !XidInMVCCSnapshot(commit->xid, pass->snapshot);
}

static bool
is_alone(const TippyPart *part)
{
	return part == NULL || part->id == 0;
}

static bool
is_excluded(const Pass *pass, const TippyPart *part)
{
	ListCell *cell;

	if (part == NULL || pass->cut->doubts == NIL)
		return false;
	for (int lane = 0; lane < part->width; lane++)
		if (part->past[lane] >= pass->bounds[lane])
			return true;
	foreach (cell, pass->cut->doubts)
		if (((TippyDoubt *) lfirst(cell))->id == part->id)
			return true;
	return false;
}

/* Might a part that does not show here have been decided by the cut's moment? */
static bool
is_in_doubt(const Pass *pass, const TippyCommit *commit, const TippyPart *part)
{
	if (part->doubted > pass->cut->moment || shows(pass, commit))
		return false;
	if (part->learned == 0)
		return commit->ended == 0;
	return part->vague || part->decided <= pass->cut->moment;
}

static void
note_seen(Pass *pass, const TippyPart *part)
{
	TippyMarks *marks = &pass->sight->marks;

	tippy_marks_merge(marks, part->past, part->width);
	marks->lanes[part->lane] = Max(marks->lanes[part->lane], part->mark);
}

static void
note_doubt(Pass *pass, const TippyPart *part)
{
	TippyDoubt *doubt = palloc(sizeof(TippyDoubt));

	*doubt = (TippyDoubt){part->id, part->lane, part->bound};
	pass->sight->doubts = lappend(pass->sight->doubts, doubt);
}

TippyMoment
tippy_cut_date(const TippyHistory *locked, Snapshot snapshot, TippyMoment moment)
{
	TippyMoment began = moment - Max(GetCurrentTimestamp() - GetCurrentStatementStartTimestamp(), 0);

	for (int64 number = tippy_history_since(began); number < locked->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->ended != 0 && commit->ended < moment && commit->ended >= locked->floor &&
			XidInMVCCSnapshot(commit->xid, snapshot))
			moment = commit->ended;
	}
	return moment;
}

bool
tippy_cut_survey(const TippyCut *cut, Snapshot snapshot, TippySight *sight)
{
	TippyMarks causes = {0};
	ListCell *cell;
	Pass pass;

	begin_pass(&pass, cut, snapshot, sight);
	for (int64 number = pass.first; number < pass.history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);
		TippyPart *part = tippy_history_part(commit);

		if (part != NULL && is_in_doubt(&pass, commit, part))
			note_doubt(&pass, part);
		else if (part != NULL && (part->learned != 0 || is_alone(part)) && shows(&pass, commit))
		{
			note_seen(&pass, part);
			tippy_marks_merge(&causes, part->past, part->width);
		}
	}
	tippy_history_unlock();

	/* Only a commit that gave up waiting for an overdue part shows ahead of its cause. */
	foreach (cell, sight->doubts)
		if (((TippyDoubt *) lfirst(cell))->bound <= causes.lanes[((TippyDoubt *) lfirst(cell))->lane])
			return false;
	return true;
}

/* Place the parts that are known to commit, and the news that other commits followed. */
static Verdict
judge_decided(Pass *pass)
{
	if (pass->earliest <= Max(Max(pass->history->forgotten, pass->history->broken), tippy_moment_of_start()))
		return CUT_LOST;

	for (int64 number = pass->first; number < pass->history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);
		TippyPart *part = tippy_history_part(commit);

		/* A part that was recovered after a restart is older than its entry. */
		if (part == NULL || (is_alone(part) && commit->entered > pass->cut->moment))
			continue;
		if (is_alone(part) && is_excluded(pass, part))
			pass->limit = Min(pass->limit, commit->entered);
		else if (is_alone(part))
			note_seen(pass, part);

		if (part->learned == 0 || part->doubted > pass->cut->moment)
			continue;
		if (is_excluded(pass, part))
			pass->limit = Min(pass->limit, part->learned);
		else if (part->decided <= pass->cut->moment && shows(pass, commit))
			note_seen(pass, part);
		else if (part->decided <= pass->cut->moment)
			return CUT_WAIT;
		else if (part->vague)
			return CUT_LOST;
	}
	return CUT_READY;
}

/* Leave out the other parts, unless the reader may have seen something of them. */
static Verdict
judge_undecided(Pass *pass)
{
	for (int64 number = pass->first; number < pass->history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);
		TippyPart *part = tippy_history_part(commit);

		if (is_alone(part))
		{
			if (pass->cut->patient && commit->entered <= pass->cut->moment && !shows(pass, commit) &&
				(commit->ended == 0 || TransactionIdDidCommit(commit->xid)))
				return CUT_WAIT;
		}
		else if (is_in_doubt(pass, commit, part) && !is_excluded(pass, part))
		{
			if (pass->cut->patient ||
				part->bound <= Max(pass->cut->marks.lanes[part->lane], pass->sight->marks.lanes[part->lane]))
				return CUT_WAIT;
			note_doubt(pass, part);
		}
	}
	return CUT_READY;
}

static bool
is_inside(const Pass *pass, const TippyCommit *commit)
{
	TippyPart *part = tippy_history_part(commit);

	if (is_alone(part))
		return commit->entered <= pass->cut->moment && commit->looked < pass->limit && !is_excluded(pass, part);
	return part->learned == 0 || (part->decided <= pass->cut->moment && !is_excluded(pass, part));
}

/*
 * The list of running transactions gets no subtransactions, so it is marked as
 * overflowed.  It stays short because all from a lowered xmax on count as running.
 */
static Snapshot
hide_outsiders(const Pass *pass)
{
	Snapshot now = pass->snapshot;
	Snapshot then = memcpy(palloc(sizeof(SnapshotData)), now, sizeof(SnapshotData));
	int64 last_inside = pass->first;
	int hidden = 0;

	for (int64 number = pass->first; number < pass->history->next; number++)
		if (shows(pass, tippy_history_commit(number)))
		{
			if (is_inside(pass, tippy_history_commit(number)))
				last_inside = number;
			else
				hidden++;
		}

	then->xip = palloc((now->xcnt + hidden) * sizeof(TransactionId));
	then->xcnt = 0;
	if (hidden > 0)
	{
		then->xmax = TransactionIdOlder(now->xmax, tippy_history_commit(last_inside)->next_xid);
		then->xmin = TransactionIdOlder(now->xmin, then->xmax);
	}
	then->suboverflowed |= hidden > 0 || now->subxcnt > 0;
	then->subxcnt = 0;
	then->snapXactCompletionCount = 0;

	for (uint32 i = 0; i < now->xcnt; i++)
		if (TransactionIdPrecedes(now->xip[i], then->xmax))
			then->xip[then->xcnt++] = now->xip[i];
	for (int64 number = pass->first; hidden > 0 && number < pass->history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (TransactionIdPrecedes(commit->xid, then->xmax) && shows(pass, commit) && !is_inside(pass, commit))
		{
			then->xip[then->xcnt++] = commit->xid;
			then->xmin = TransactionIdOlder(then->xmin, commit->xid);
		}
	}
	return then;
}

/* Take over the protection of old row versions from the keeper. */
static bool
lower_xmin(const Pass *pass, TransactionId xmin)
{
	return TransactionIdPrecedesOrEquals(MyProc->xmin, xmin) ||
		   (pass->history->keeper != NULL && ProcArrayInstallRestoredXmin(xmin, pass->history->keeper));
}

Snapshot
tippy_cut_snapshot(const TippyCut *cut, TippySight *sight)
{
	int64 deadline = tippy_now_ms() + PART_TIMEOUT_MS;
	Snapshot snapshot = NULL;

	for (;;)
	{
		Verdict verdict;
		Pass pass;

		begin_pass(&pass, cut, GetLatestSnapshot(), sight);
		verdict = judge_decided(&pass);
		if (verdict == CUT_READY)
			verdict = judge_undecided(&pass);
		if (verdict == CUT_READY)
			snapshot = hide_outsiders(&pass);
		if (snapshot != NULL && !lower_xmin(&pass, snapshot->xmin))
			snapshot = NULL;
		tippy_history_unlock();
		if (verdict != CUT_WAIT)
			break;

		if (tippy_now_ms() > deadline)
			ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
							errmsg("could not learn the outcome of a commit on several nodes"),
							errdetail("A part of it is still prepared on node \"%s\", and others may be visible.",
									  NameStr(tippy_map()->nodes[tippy_map()->self].name)),
							errhint("See pg_prepared_xacts and tippy.nodes.")));
		list_free_deep(sight->doubts);
		tippy_history_await_end();
	}
	ConditionVariableCancelSleep();
	return snapshot;
}

bool
tippy_cut_contradicts(const TippyCut *cut, const TippySight *sight)
{
	ListCell *cell;

	foreach (cell, sight->doubts)
	{
		TippyDoubt *doubt = lfirst(cell);

		if (doubt->bound <= cut->marks.lanes[doubt->lane])
			return true;
	}
	return false;
}

/* A copied snapshot is freed in one piece, so its arrays may be left for others. */
void
tippy_snapshot_overwrite(Snapshot snapshot, const SnapshotData *model)
{
	Size size = model->xcnt * sizeof(TransactionId);

	Assert(snapshot->copied);
	if (model->xcnt > snapshot->xcnt)
		snapshot->xip = MemoryContextAlloc(TopTransactionContext, size);
	if (size > 0)
		memcpy(snapshot->xip, model->xip, size);
	snapshot->xcnt = model->xcnt;
	snapshot->xmin = TransactionIdOlder(snapshot->xmin, model->xmin);
	snapshot->xmax = model->xmax;
	snapshot->suboverflowed = model->suboverflowed || model->subxcnt > 0;
	snapshot->subxcnt = 0;
}

/* An int32 count, and for each an int64 id, an int16 lane and an int64 bound. */
static void
put_doubts(StringInfo out, List *doubts)
{
	ListCell *cell;

	pq_sendint32(out, list_length(doubts));
	foreach (cell, doubts)
	{
		TippyDoubt *doubt = lfirst(cell);

		pq_sendint64(out, doubt->id);
		pq_sendint16(out, doubt->lane);
		pq_sendint64(out, doubt->bound);
	}
}

static List *
get_doubts(StringInfo in)
{
	List *doubts = NIL;

	for (uint32 left = pq_getmsgint(in, 4); left > 0; left--)
	{
		TippyDoubt *doubt = palloc(sizeof(TippyDoubt));

		doubt->id = pq_getmsgint64(in);
		doubt->lane = (int) pq_getmsgint(in, 2) % TIPPY_LANES;
		doubt->bound = pq_getmsgint64(in);
		doubts = lappend(doubts, doubt);
	}
	return doubts;
}

/* An int64 moment, an int8 for "patient", doubts and marks. */
void
tippy_cut_put(StringInfo out, const TippyCut *cut)
{
	pq_sendint64(out, cut->moment);
	pq_sendint8(out, cut->patient);
	put_doubts(out, cut->doubts);
	tippy_marks_put(out, &cut->marks);
}

void
tippy_cut_get(StringInfo in, TippyCut *cut)
{
	*cut = (TippyCut){.moment = pq_getmsgint64(in)};
	cut->patient = pq_getmsgbyte(in) != 0;
	cut->doubts = get_doubts(in);
	(void) tippy_marks_get(in, &cut->marks);
}

/* Doubts and marks. */
void
tippy_sight_put(StringInfo out, const TippySight *sight)
{
	put_doubts(out, sight->doubts);
	tippy_marks_put(out, &sight->marks);
}

void
tippy_sight_get(StringInfo in, TippySight *sight)
{
	*sight = (TippySight){.doubts = get_doubts(in)};
	(void) tippy_marks_get(in, &sight->marks);
}
