/*
 * ahead.c
 *	  Read ahead of ModifyTable or LockRows, and lock the far rows all at once.
 *
 * The node above still locks each row, and finds that done.  Without this node
 * the results would be the same, at a round trip a row.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "parser/parsetree.h"

#include "common/compat.h"
#include "route/access/wrap.h"
#include "route/rows/ahead.h"
#include "route/rows/far.h"
#include "route/rows/known.h"

#define AHEAD_NAME "Tippy Lock"
#define MOST_LOCKS 20000

/* A lock that each row calls for.  In the plan, these are lists of integers. */
typedef struct Mark
{
	AttrNumber tid_column;
	AttrNumber table_column; /* if the rows come from several tables */
	Oid table;
	LockTupleMode mode;
	uint8 flags;
} Mark;

typedef struct AheadState
{
	CustomScanState base;
	Mark *marks;
	int nmarks;
	Tuplestorestate *rows; /* NULL until a far row is met */
	TupleTableSlot *slot;
	bool exhausted;

	/* The locks of the rows that were read ahead, and how far we are with them. */
	TippyFarLock *locks;
	int capacity;
	int count;
	int tried;
	int passed;
} AheadState;

static void
begin_ahead(CustomScanState *node, EState *estate, int eflags)
{
	AheadState *ahead = (AheadState *) node;
	List *marks = ((CustomScan *) node->ss.ps.plan)->custom_private;
	ListCell *cell;

	tippy_begin_wrapper(node, estate, eflags);
	ahead->marks = palloc(list_length(marks) * sizeof(Mark));
	foreach (cell, marks)
	{
		List *mark = lfirst(cell);

		ahead->marks[ahead->nmarks++] = (Mark){(AttrNumber) linitial_int(mark), (AttrNumber) lsecond_int(mark),
											   lthird_int(mark), lfourth_int(mark), llast_int(mark)};
	}
}

static ItemPointer
far_tid_of(TupleTableSlot *row, const Mark *mark)
{
	bool isnull;
	ItemPointer tid = (ItemPointer) DatumGetPointer(slot_getattr(row, mark->tid_column, &isnull));

	return !isnull && tippy_is_far_tid(tid) ? tid : NULL;
}

static int
count_locks(AheadState *ahead, TupleTableSlot *row)
{
	int count = 0;

	for (int i = 0; i < ahead->nmarks; i++)
		count += far_tid_of(row, &ahead->marks[i]) != NULL;
	return count;
}

static void
keep_row(AheadState *ahead, TupleTableSlot *row)
{
	if (ahead->count + ahead->nmarks > ahead->capacity)
	{
		ahead->capacity = 2 * (ahead->count + ahead->nmarks);
		ahead->locks = repalloc(ahead->locks, ahead->capacity * sizeof(TippyFarLock));
	}
	for (int i = 0; i < ahead->nmarks; i++)
	{
		const Mark *mark = &ahead->marks[i];
		ItemPointer tid = far_tid_of(row, mark);
		Oid table = mark->table;
		bool isnull;

		if (tid && mark->table_column != InvalidAttrNumber)
			table = DatumGetObjectId(slot_getattr(row, mark->table_column, &isnull));
		if (tid)
			ahead->locks[ahead->count++] = (TippyFarLock){table, *tid, mark->mode, mark->flags};
	}
	tuplestore_puttupleslot(ahead->rows, row);
}

static void
read_ahead(AheadState *ahead, TupleTableSlot *row)
{
	if (ahead->rows == NULL)
	{
		ahead->rows = tuplestore_begin_heap(false, false, work_mem);
		ahead->slot = ExecInitExtraTupleSlot(ahead->base.ss.ps.state, row->tts_tupleDescriptor, &TTSOpsMinimalTuple);
		ahead->locks = palloc(0);
	}
	tuplestore_clear(ahead->rows);
	ahead->count = ahead->tried = ahead->passed = 0;

	while (!TupIsNull(row))
	{
		keep_row(ahead, row);
		if (ahead->count >= MOST_LOCKS)
			return;
		row = ExecProcNode(outerPlanState(ahead));
	}
	ahead->exhausted = true;
}

static TupleTableSlot *
exec_ahead(CustomScanState *node)
{
	AheadState *ahead = (AheadState *) node;
	EState *estate = node->ss.ps.state;

	if (ahead->rows == NULL || !tuplestore_gettupleslot(ahead->rows, true, false, ahead->slot))
	{
		TupleTableSlot *row = ahead->exhausted ? NULL : ExecProcNode(outerPlanState(node));

		if (TupIsNull(row) || estate->es_epq_active != NULL || count_locks(ahead, row) == 0)
			return row;
		read_ahead(ahead, row);
		(void) tuplestore_gettupleslot(ahead->rows, true, false, ahead->slot);
	}

	ahead->passed += count_locks(ahead, ahead->slot);
	while (ahead->tried < ahead->passed)
		ahead->tried +=
			tippy_far_lock_ahead(ahead->locks + ahead->tried, ahead->count - ahead->tried, estate->es_output_cid);
	return ahead->slot;
}

static void
rescan_ahead(CustomScanState *node)
{
	AheadState *ahead = (AheadState *) node;

	if (ahead->rows)
		tuplestore_clear(ahead->rows);
	ahead->exhausted = false;
	if (outerPlanState(node)->chgParam == NULL)
		ExecReScan(outerPlanState(node));
}

static void
end_ahead(CustomScanState *node)
{
	AheadState *ahead = (AheadState *) node;

	if (ahead->rows)
	{
		ExecClearTuple(ahead->slot);
		tuplestore_end(ahead->rows);
		tippy_known_begin_batch();
	}
	ExecEndNode(outerPlanState(node));
}

static const CustomExecMethods exec_methods = {
	.CustomName = AHEAD_NAME,
	.BeginCustomScan = begin_ahead,
	.ExecCustomScan = exec_ahead,
	.EndCustomScan = end_ahead,
	.ReScanCustomScan = rescan_ahead,
};

static Node *
create_state(CustomScan *plan)
{
	return tippy_node_state(sizeof(AheadState), &exec_methods);
}

static const CustomScanMethods plan_methods = {AHEAD_NAME, create_state};

/* The junk columns of a row mark have its number after their names. */
static List *
add_mark(List *marks, Plan *locker, const char *suffix, Oid table, LockTupleMode mode, uint8 flags)
{
	List *columns = outerPlan(locker)->targetlist;
	AttrNumber tid = ExecFindJunkAttributeInTlist(columns, psprintf("ctid%s", suffix));
	AttrNumber tableoid = ExecFindJunkAttributeInTlist(columns, psprintf("tableoid%s", suffix));

	return tid == InvalidAttrNumber ? marks : lappend(marks, list_make5_int(tid, tableoid, (int) table, mode, flags));
}

static void
insert_below(Plan *locker, List *marks)
{
	CustomScan *node;

	if (marks == NIL)
		return;
	node = tippy_wrap_plan(outerPlan(locker), &plan_methods);
	node->custom_private = marks;
	outerPlan(locker) = &node->scan.plan;
}

/* The weakest lock that the node may take; a MERGE takes it on every row that it matches. */
static int
write_lock(ModifyTable *modify)
{
	int mode = -1;
	ListCell *cell;

	if (modify->operation != CMD_MERGE)
		return modify->operation == CMD_DELETE ? LockTupleExclusive :
			   modify->operation == CMD_UPDATE ? LockTupleNoKeyExclusive :
												 -1;
	foreach (cell, linitial(modify->mergeActionLists))
	{
		CmdType action = lfirst_node(MergeAction, cell)->commandType;

		if (action == CMD_DELETE || action == CMD_UPDATE)
			mode = Max(mode, action == CMD_DELETE ? LockTupleExclusive : LockTupleNoKeyExclusive);
	}
	return mode;
}

static void
add_below_lock_rows(PlannedStmt *plan, LockRows *locker)
{
	static const LockTupleMode modes[] = {
		[ROW_MARK_EXCLUSIVE] = LockTupleExclusive,
		[ROW_MARK_NOKEYEXCLUSIVE] = LockTupleNoKeyExclusive,
		[ROW_MARK_SHARE] = LockTupleShare,
		[ROW_MARK_KEYSHARE] = LockTupleKeyShare,
	};
	List *marks = NIL;
	ListCell *cell;

	foreach (cell, locker->rowMarks)
	{
		PlanRowMark *mark = lfirst(cell);

		if (mark->waitPolicy != LockWaitBlock)
			return;
		if (mark->rti == mark->prti && RowMarkRequiresRowShareLock(mark->markType))
			marks = add_mark(marks, &locker->plan, psprintf("%u", mark->rowmarkId),
							 rt_fetch(mark->rti, plan->rtable)->relid, modes[mark->markType],
							 TUPLE_LOCK_FLAG_LOCK_UPDATE_IN_PROGRESS);
	}
	insert_below(&locker->plan, marks);
}

void
tippy_ahead_add(PlannedStmt *plan, bool for_cursor)
{
	ListCell *cell;

	if (IsA(plan->planTree, LockRows) && !for_cursor)
		add_below_lock_rows(plan, (LockRows *) plan->planTree);

	foreach (cell, tippy_modify_plans(plan))
	{
		ModifyTable *modify = lfirst(cell);
		int mode = write_lock(modify);

		if (mode >= 0)
			insert_below(&modify->plan,
						 add_mark(NIL, &modify->plan, "",
								  rt_fetch(linitial_int(modify->resultRelations), plan->rtable)->relid, mode, 0));
	}
}

void
tippy_ahead_init(void)
{
	RegisterCustomScanMethods(&plan_methods);
}
