/*
 * view.c
 *	  Date each snapshot, so that other nodes can match it when they are first needed.
 *
 * A reader that stays on this node pays for a reading of the clock, which it puts
 * in shared memory.  pulse.c tells the other nodes of the oldest, and they keep
 * their histories that long.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "route/snapshot/export.h"
#include "tcop/utility.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/membership.h"
#include "cluster/settings.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/shared.h"
#include "common/watch.h"
#include "route/access/wrap.h"
#include "route/history/ledger.h"
#include "route/snapshot/view.h"
#include "route/xact/call.h"

/* In a slot, while its owner reads the clock. */
#define ABOUT_TO_READ 1

/* A snapshot is dated a little after it was taken, and may miss a part that ended in between. */
#define DATING_MARGIN_US USECS_PER_SEC

/* One for each backend. */
typedef struct Slot
{
	pg_atomic_uint64 oldest; /* the moment of its oldest view, or 0 */
	Oid database;
} Slot;

/* What a query or command takes over from the one around it. */
typedef struct Scope
{
	TippyView *view;
	TippyNodeSet copies;
	bool writing;
} Scope;

dlist_head tippy_views = DLIST_STATIC_INIT(tippy_views);
bool tippy_snapshot_latest;

static Slot *slots;
static TippyView *lasting;
static Scope scope;
static List *lingering;
static bool committing;

static Snapshot next_snapshot;
static TippyNodeSet next_copies;

static ExecutorStart_hook_type next_start;
static ExecutorRun_hook_type next_run;
static ExecutorFinish_hook_type next_finish;
static ProcessUtility_hook_type next_utility;

static Slot *
slot_of(const PGPROC *proc)
{
	return &slots[proc - ProcGlobal->allProcs];
}

static void
publish_oldest(void)
{
	TippyMoment oldest = 0;
	dlist_iter iter;

	dlist_foreach (iter, &tippy_views)
	{
		TippyMoment moment = dlist_container(TippyView, link, iter.cur)->moment;

		oldest = oldest == 0 ? moment : Min(oldest, moment);
	}
	pg_atomic_write_u64(&slot_of(MyProc)->oldest, oldest);
}

/* A reader also needs what came after the commits that it has to leave out. */
TippyMoment
tippy_view_floor(void)
{
	TippyHistory *history = tippy_history_lock(LW_EXCLUSIVE);
	TippyMoment oldest = tippy_moment_next();
	TippyMoment floor;

	for (Slot *slot = slots; slot < slots + MaxBackends; slot++)
	{
		TippyMoment moment = (TippyMoment) pg_atomic_read_u64(&slot->oldest);

		pg_read_barrier();
		if (moment != 0 && slot->database == MyDatabaseId)
			oldest = Min(oldest, moment);
	}
	floor = oldest = history->floor = Max(history->floor, oldest);

	for (int64 number = tippy_history_since(oldest - DATING_MARGIN_US); number < history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->entered > oldest)
			break;
		if (DsaPointerIsValid(commit->part) && (commit->ended == 0 || commit->ended > oldest - DATING_MARGIN_US))
			floor = Min(floor, tippy_history_part(commit)->begun);
	}
	tippy_history_unlock();
	return floor - 1;
}

static TippyView *
create_view(Snapshot snapshot)
{
	static int32 last_id;
	TippyView *view = MemoryContextAlloc(TopMemoryContext, sizeof(TippyView));

	if (dlist_is_empty(&tippy_views))
	{
		slot_of(MyProc)->database = MyDatabaseId;
		pg_write_barrier();
		(void) pg_atomic_exchange_u64(&slot_of(MyProc)->oldest, ABOUT_TO_READ);
	}
	last_id = last_id % PG_INT32_MAX + 1;
	*view = (TippyView){.id = last_id, .snapshot = snapshot, .moment = tippy_moment_now()};
	dlist_push_head(&tippy_views, &view->link);
	publish_oldest();
	return view;
}

static void
release_view(void *arg)
{
	TippyView *view = arg;

	if (--view->users > 0)
		return;
	dlist_delete(&view->link);
	publish_oldest();
	if (view->context != NULL)
		MemoryContextDelete(view->context);
	pfree(view);
}

/* The slot has to show the earlier moment before the floor moves past it. */
static void
date_view(TippyView *view)
{
	TippyHistory *history = tippy_history_lock(LW_SHARED);

	view->moment = tippy_cut_date(history, tippy_view_snapshot(view), view->moment);
	publish_oldest();

	/* To leave out a part that has been prepared for long may be to leave out a move of rows. */
	for (int64 number = history->first_open; number < history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->ended == 0 && DsaPointerIsValid(commit->part) &&
			tippy_history_part(commit)->doubted < view->moment - DATING_MARGIN_US)
			tippy_spans_distrust_age();
	}
	tippy_history_unlock();
}

static void
begin_lasting_view(void)
{
	lasting = create_view(NULL);
	lasting->users = 1;
	date_view(lasting);
}

TippyView *
tippy_view_current(void)
{
	return scope.view;
}

Snapshot
tippy_view_snapshot(const TippyView *view)
{
	return view->snapshot != NULL ? view->snapshot : GetTransactionSnapshot();
}

static MemoryContext
context_of(TippyView *view)
{
	if (view->context == NULL)
		view->context = AllocSetContextCreate(TopMemoryContext, "tippy view", ALLOCSET_DEFAULT_SIZES);
	return view->context;
}

TippyCut *
tippy_view_cut(TippyView *view)
{
	if (view->cut == NULL)
	{
		tippy_ledger_recover();
		if (view != lasting)
			date_view(view);
		view->cut = MemoryContextAllocZero(context_of(view), sizeof(TippyCut));
		view->cut->moment = view->moment;
	}
	return view->cut;
}

void
tippy_view_settle(TippyView *view, TippyNodeId node, const TippySight *sight)
{
	MemoryContext caller = MemoryContextSwitchTo(view->context);
	ListCell *cell;

	foreach (cell, sight->doubts)
		view->cut->doubts =
			lappend(view->cut->doubts, memcpy(palloc(sizeof(TippyDoubt)), lfirst(cell), sizeof(TippyDoubt)));
	MemoryContextSwitchTo(caller);
	tippy_marks_merge(&view->cut->marks, sight->marks.lanes, TIPPY_LANES);
	view->settled |= TIPPY_NODE_BIT(node);
}

bool
tippy_view_settle_here(TippyView *view)
{
	TippyNodeId self = tippy_map()->self;
	TippySight sight;

	if (view->settled & TIPPY_NODE_BIT(self))
		return true;
	if (!tippy_cut_survey(tippy_view_cut(view), tippy_view_snapshot(view), &sight))
		return false;
	tippy_view_settle(view, self, &sight);
	return true;
}

/* The starting query's snapshot is a copy of the transaction's, and is the active one. */
void
tippy_view_amend(TippyView *view, const SnapshotData *model)
{
	Assert(view->amendable);
	tippy_snapshot_overwrite(tippy_view_snapshot(view), model);
	if (view == lasting)
		tippy_snapshot_overwrite(GetActiveSnapshot(), model);
}

void
tippy_view_show_next(Snapshot snapshot, TippyNodeSet copies)
{
	next_snapshot = snapshot;
	next_copies = copies;
}

static TippyView *
find_view(Snapshot snapshot)
{
	dlist_iter iter;

	dlist_foreach (iter, &tippy_views)
		if (dlist_container(TippyView, link, iter.cur)->snapshot == snapshot)
			return dlist_container(TippyView, link, iter.cur);
	return lasting;
}

static bool
keeps_views(void)
{
	return tippy_history_is_kept() && !IsParallelWorker() && !RecoveryInProgress();
}

static bool
only_reads(const PlannedStmt *plan)
{
	return plan->commandType == CMD_SELECT && !plan->hasModifyingCTE && plan->rowMarks == NIL;
}

/*
 * A STABLE function that PL/pgSQL calls in an expression has a snapshot, but no query
 * around its own.  So a view outlasts such a query, for as long as its snapshot is in use.
 */
static void
linger(TippyView *view, const QueryDesc *query)
{
	MemoryContext caller;

	if (committing || IsolationUsesXactSnapshot() || !only_reads(query->plannedstmt) ||
		!query->plannedstmt->canSetTag || tippy_snapshot_latest ||
		(query->dest->mydest != DestSPI && query->dest->mydest != DestSQLFunction))
		return;
	caller = MemoryContextSwitchTo(TopTransactionContext);
	lingering = lappend(lingering, view);
	MemoryContextSwitchTo(caller);
	view->users++;
	(void) RegisterSnapshotOnOwner(view->snapshot, TopTransactionResourceOwner);
}

static void
stop_lingering(bool all)
{
	ListCell *cell;

	foreach (cell, lingering)
	{
		TippyView *view = lfirst(cell);

		if (!all && view->snapshot->active_count > 0)
			continue;
		lingering = foreach_delete_current(lingering, cell);
		UnregisterSnapshotFromOwner(view->snapshot, TopTransactionResourceOwner);
		release_view(view);
	}
}

static TippyView *
view_for(QueryDesc *query, TippyNodeSet copies)
{
	TippyView *view = tippy_snapshot_latest || copies != 0 ? NULL : find_view(query->snapshot);

	if (view != NULL)
		view->amendable = false;
	else if (tippy_serving_peer() && copies == 0)
		return NULL;
	else if (IsolationUsesXactSnapshot() && !tippy_snapshot_latest && copies == 0)
	{
		begin_lasting_view();
		view = lasting;
		view->amendable = ActiveSnapshotSet() && query->snapshot == GetActiveSnapshot();
	}
	else
	{
		view = create_view(query->snapshot);
		view->amendable = !IsInParallelMode();
		if (copies == 0)
			linger(view, query);
	}
	view->users++;
	return view;
}

static void
choose_copies(TippyView *view, const QueryDesc *query, TippyNodeSet copies)
{
	if (copies != 0)
	{
		view->near = MemoryContextAllocZero(context_of(view), sizeof(TippyNear));
		view->near->copies[tippy_map()->self] = copies;
	}
	else if (view->amendable && view != lasting && !tippy_snapshot_latest && !scope.writing &&
			 only_reads(query->plannedstmt) && tippy_near_is_wanted())
	{
		/* This pins the map, which says whose rows each copy holds. */
		if (tippy_top_of(query->plannedstmt) != NULL)
			tippy_cluster_wait_open();

		/* The snapshot has to be as new as the news of the copies. */
		view->near = tippy_near_choose(context_of(view));
		tippy_view_amend(view, GetLatestSnapshot());
		tippy_near_check(view->near->copies[tippy_map()->self]);
	}
}

/* A lock that was got on another node may have been freed by a commit that does not show here yet. */
static void
await_heard_parts(TippyView *view)
{
	TippyCut *cut = tippy_view_cut(view);
	TippySight sight;
	Snapshot model;

	tippy_ledger_heard(&cut->marks);
	while ((model = tippy_cut_snapshot(cut, &sight)) == NULL)
	{
		CHECK_FOR_INTERRUPTS();
		cut->moment = tippy_moment_next();
	}
	tippy_view_amend(view, model);
}

static void
start_executor(QueryDesc *query, int eflags)
{
	TippyNodeSet copies = query->snapshot == next_snapshot ? next_copies : 0;
	Scope outer = scope;
	MemoryContextCallback *on_free;
	TippyView *view;

	next_snapshot = NULL;
	stop_lingering(false);

	/* Just after a start, this may be the first to ask for the database's entry, which a view needs. */
	if (unlikely(tippy_top_of(query->plannedstmt) != NULL && !tippy_history_is_kept()))
		tippy_cluster_wait_registered();
	if (query->snapshot == NULL || !IsMVCCSnapshot(query->snapshot) || !keeps_views() ||
		(view = view_for(query, copies)) == NULL)
	{
		(next_start ? next_start : standard_ExecutorStart)(query, eflags);
		return;
	}

	PG_TRY();
	{
		choose_copies(view, query, copies);
		if (tippy_snapshot_latest && view->amendable && tippy_participants() != 0)
			await_heard_parts(view);
		scope.view = view;
		(next_start ? next_start : standard_ExecutorStart)(query, eflags);
		on_free = MemoryContextAlloc(query->estate->es_query_cxt, sizeof(MemoryContextCallback));
	}
	PG_CATCH();
	{
		scope = outer;
		view->amendable = false;
		release_view(view);
		PG_RE_THROW();
	}
	PG_END_TRY();

	scope = outer;
	view->amendable = false;
	*on_free = (MemoryContextCallback){.func = release_view, .arg = view};
	MemoryContextRegisterResetCallback(query->estate->es_query_cxt, on_free);
}

static void
enter_scope(Scope inner)
{
	scope = inner;
	tippy_near_show(scope.copies);
	stop_lingering(false);
}

static Scope
scope_of(const QueryDesc *query)
{
	Scope inner = {.view = find_view(query->snapshot), .writing = scope.writing || !only_reads(query->plannedstmt)};

	if (inner.view != NULL && inner.view->near != NULL &&
		(tippy_serving_peer() || tippy_top_of(query->plannedstmt) != NULL))
		inner.copies = inner.view->near->copies[tippy_map()->self];
	return inner;
}

/* From now on the cut must not change, so that all who share it get the same snapshots. */
static void
export_view(void)
{
	if (tippy_export_exists() || lasting->uncovered || !tippy_cluster_is_open() || !tippy_view_settle_here(lasting))
		return;
	lasting->cut->patient = true;
	tippy_export_begin(lasting->cut);
}

static void
run_executor(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	Scope outer = scope;

	enter_scope(scope_of(query));
	PG_TRY();
	{
		(next_run ? next_run : standard_ExecutorRun)(query, TIPPY_RUN_ARGUMENTS);
		if (outer.view == NULL && lasting != NULL && XactHasExportedSnapshots())
			export_view();

		/* The next statement must not see less of a commit than this one has. */
		if (!IsolationUsesXactSnapshot())
			tippy_ledger_catch_up();
	}
	PG_FINALLY();
	{
		enter_scope(outer);
	}
	PG_END_TRY();
}

static void
finish_executor(QueryDesc *query)
{
	Scope outer = scope;

	enter_scope(scope_of(query));
	PG_TRY();
	{
		(next_finish ? next_finish : standard_ExecutorFinish)(query);
	}
	PG_FINALLY();
	{
		enter_scope(outer);
	}
	PG_END_TRY();
}

/* PostgreSQL has checked the name.  If the file is still there afterwards, the cut was that transaction's. */
static void
import_view(const char *name)
{
	PGPROC *exporter = tippy_exporter_of(name);
	MemoryContext caller;

	lasting = create_view(NULL);
	lasting->users = 1;
	lasting->uncovered = true;
	tippy_spans_distrust_age();
	if (exporter == NULL)
		return;

	caller = MemoryContextSwitchTo(context_of(lasting));
	(void) tippy_history_lock(LW_SHARED);
	lasting->cut = tippy_export_read(exporter);
	if (lasting->cut != NULL)
	{
		lasting->moment = lasting->cut->moment;
		publish_oldest();
	}
	tippy_history_unlock();
	MemoryContextSwitchTo(caller);

	lasting->settled = TIPPY_NODE_BIT(tippy_map()->self);
	lasting->uncovered = lasting->cut == NULL || IsolationIsSerializable() || tippy_exporter_of(name) != exporter;
}

/* Does the command do no more than run queries, which are judged by themselves? */
static bool
only_runs_queries(const Node *command)
{
	return IsA(command, CallStmt) || IsA(command, DoStmt) || IsA(command, ExplainStmt) || IsA(command, ExecuteStmt) ||
		   IsA(command, DeclareCursorStmt) || IsA(command, FetchStmt) ||
		   (IsA(command, CopyStmt) && !((const CopyStmt *) command)->is_from);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	Node *command = plan->utilityStmt;
	VariableSetStmt *set = IsA(command, VariableSetStmt) ? (VariableSetStmt *) command : NULL;
	Scope outer = scope;

	if (lasting == NULL && FirstSnapshotSet && IsolationUsesXactSnapshot() && IsTransactionState() && keeps_views())
		begin_lasting_view();

	enter_scope((Scope){.writing = scope.writing || !only_runs_queries(command)});
	PG_TRY();
	{
		(next_utility ? next_utility : standard_ProcessUtility)(plan, text, read_only, context, params, environment,
																dest, completion);
	}
	PG_FINALLY();
	{
		enter_scope(outer);
	}
	PG_END_TRY();

	if (set != NULL && set->kind == VAR_SET_MULTI && strcmp(set->name, "TRANSACTION SNAPSHOT") == 0 && keeps_views())
		import_view(strVal(&linitial_node(A_Const, set->args)->val));
}

static void
on_transaction_event(XactEvent event)
{
	committing = event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE;
	if (committing)
		stop_lingering(true);

	/* After an abort, their snapshots go with the resource owner. */
	for (; lingering != NIL; lingering = list_delete_last(lingering))
		release_view(llast(lingering));
	if (lasting == NULL || committing)
		return;

	tippy_export_end();
	release_view(lasting);
	lasting = NULL;
}

static Size
slots_size(void)
{
	return MaxBackends * sizeof(Slot);
}

static void
start_slots(void *memory, LWLockPadded *locks)
{
	slots = memory;
	for (int i = 0; i < MaxBackends; i++)
		pg_atomic_init_u64(&slots[i].oldest, 0);
}

void
tippy_view_init(void)
{
	static const TippySharedArea area = {"tippy views", 0, slots_size, start_slots};

	tippy_shared_request(&area);
	tippy_export_init();
	if (tippy_has_etcd())
		tippy_watch_events(NULL, on_transaction_event);
	next_start = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_run = ExecutorRun_hook;
	ExecutorRun_hook = run_executor;
	next_finish = ExecutorFinish_hook;
	ExecutorFinish_hook = finish_executor;
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
