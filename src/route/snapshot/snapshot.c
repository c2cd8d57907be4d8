/*
 * snapshot.c
 *	  Get from each node that a reader reaches the snapshot that matches its own.
 *
 * The request travels just ahead of the statement's queries, so it costs no round
 * trip of its own.  A node does not wait for a prepared part unless the request shows
 * that the reader may see something of it.  If another node's answer then does, that
 * node is asked again.  Only parts from before the reader's moment count, so this ends.
 *
 * A request: int32 count and the int32 ids of the views that the caller still has,
 * int32 id, int8 flags, and then a cut or int64 primaries whose copies are to show.
 * The reply to a cut: int8 whether the node could make it, and if so a sight.
 * A viewpoint: int32 length of the rest, int32 id, int32 command, and the marks of
 * what the caller may have seen.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "optimizer/plancat.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "common/watch.h"
#include "route/history/ledger.h"
#include "route/snapshot/snapshot.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

#define REQUEST_ANEW 0x01	 /* replace the snapshot, if the node has one for this view */
#define REQUEST_LASTING 0x02 /* it is the transaction's */
#define REQUEST_CUT 0x04	 /* as opposed to the present */

/* If a reply puts the clock forward by more than this, the reader's moment was too early. */
#define CLOCK_STEP_US 1000
#define MOST_RESTARTS 10

struct TippySnapshot
{
	TippyView *view; /* NULL if the far transaction's own snapshot will do */
	TippyNodeSet nodes;
	TippyNodeSet asked; /* in this round */
	TippyExchange *exchanges[TIPPY_MAX_NODES];
	TippySight *sights[TIPPY_MAX_NODES]; /* of the nodes that are not settled, this one too */
	int restarts;

	/* As they were when the round began; a parameter's function may run a query meanwhile. */
	bool amendable;
	TippyNodeSet settled;
	TippyMoment clock_start;
};

typedef struct NamedSnapshot
{
	int32 id;
	Snapshot snapshot;
	TippyNodeSet copies;
} NamedSnapshot;

/* The command that a far write began with, in each node's numbering. */
typedef struct Write
{
	CommandId callers;
	CommandId ours;
} Write;

static get_relation_info_hook_type next_relation_info;

/* On the far node. */
static List *named;
static List *writes_made; /* both of their numbers ascend */
static TippyWatch watch;

static void
report_no_match(TippyNodeId node)
{
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("node \"%s\" cannot show its rows as of this transaction's snapshot",
						   NameStr(tippy_map()->nodes[node].name)),
					errdetail("Since it was taken, a node has restarted, failed over or been out of reach."),
					errhint("The transaction might succeed if retried.")));
}

static void
put_live_views(StringInfo out)
{
	dlist_iter iter;
	int count = 0;

	dlist_foreach (iter, &tippy_views)
		count++;
	pq_sendint32(out, count);
	dlist_foreach (iter, &tippy_views)
		pq_sendint32(out, dlist_container(TippyView, link, iter.cur)->id);
}

/* A settled node is asked only in case a rollback to a savepoint has ended its transaction. */
static void
send_request(TippySnapshot *snapshot, TippyNodeId node)
{
	TippyView *view = snapshot->view;
	bool settled = (view->settled & TIPPY_NODE_BIT(node)) != 0;
	StringInfoData request;

	if (settled && view->snapshot == NULL)
		return;

	initStringInfo(&request);
	put_live_views(&request);
	pq_sendint32(&request, view->id);
	if (view->near != NULL)
	{
		pq_sendint8(&request, 0);
		pq_sendint64(&request, view->near->copies[node]);
	}
	else
	{
		pq_sendint8(&request,
					REQUEST_CUT | (settled ? 0 : REQUEST_ANEW) | (view->snapshot == NULL ? REQUEST_LASTING : 0));
		tippy_cut_put(&request, view->cut);
	}
	snapshot->exchanges[node] = tippy_call_start(node, "snapshot", &request, NULL, 0);
	snapshot->asked |= TIPPY_NODE_BIT(node);
	pfree(request.data);
}

static void
note_sight(TippySnapshot *snapshot, TippyNodeId node, const TippySight *sight)
{
	snapshot->sights[node] = memcpy(palloc(sizeof(TippySight)), sight, sizeof(TippySight));
	tippy_marks_merge(&snapshot->view->cut->marks, sight->marks.lanes, TIPPY_LANES);
}

/* A snapshot that may still change keeps its doubts to itself, for they would hold the others back. */
static void
survey_here(TippySnapshot *snapshot)
{
	TippyView *view = snapshot->view;
	TippyCut *cut = tippy_view_cut(view);
	TippyNodeId self = tippy_map()->self;
	TippySight sight;

	if (!view->amendable)
	{
		if (!tippy_view_settle_here(view))
			report_no_match(self);
	}
	else if (snapshot->sights[self] == NULL)
	{
		(void) tippy_cut_survey(cut, tippy_view_snapshot(view), &sight);
		note_sight(snapshot, self, &sight);
	}
	tippy_ledger_heard(&cut->marks);
}

static bool
is_unsettled(const TippySnapshot *snapshot, TippyNodeId node)
{
	return !(snapshot->view->settled & TIPPY_NODE_BIT(node)) &&
		   (snapshot->sights[node] == NULL || tippy_cut_contradicts(snapshot->view->cut, snapshot->sights[node]));
}

static void
begin_round(TippySnapshot *snapshot, bool first)
{
	TippyView *view = snapshot->view;

	if (view->near == NULL)
		survey_here(snapshot);
	snapshot->amendable = view->amendable;
	snapshot->settled = view->settled;
	snapshot->clock_start = tippy_moment_of_start();
	snapshot->asked = 0;
	foreach_node_id (node, snapshot->nodes)
		if (first || is_unsettled(snapshot, node))
			send_request(snapshot, node);
}

TippySnapshot *
tippy_snapshot_request(TippyNodeSet nodes)
{
	TippySnapshot *snapshot = palloc0(sizeof(TippySnapshot));
	TippyView *view = tippy_view_current();

	if (view == NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot read other nodes from this process"),
						errdetail("It is a parallel worker, or is working for another node."),
						errhint("Mark functions that read tippy tables PARALLEL RESTRICTED, and keep them out of "
								"constraints and indexes.")));
	if (view->uncovered)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("the imported snapshot does not cover the rows of other nodes"),
						errhint("Export and import it under REPEATABLE READ.")));
	if (IsolationIsSerializable() && view->snapshot == NULL)
		return snapshot;

	snapshot->view = view;
	snapshot->nodes = nodes;
	begin_round(snapshot, true);
	return snapshot;
}

/* Returns a node that could not make the cut, if there is one. */
static TippyNodeId
collect_replies(TippySnapshot *snapshot)
{
	TippyNodeId failed = TIPPY_NO_NODE;

	foreach_node_id (node, snapshot->asked)
	{
		StringInfoData reply;
		TippySight sight;

		tippy_call_finish(snapshot->exchanges[node], &reply);
		if (reply.len == 0)
			continue;
		if (pq_getmsgbyte(&reply) == 0)
			failed = node;
		else
		{
			tippy_sight_get(&reply, &sight);
			note_sight(snapshot, node, &sight);
		}
	}
	return failed;
}

static bool
amend_here(TippySnapshot *snapshot)
{
	TippySight sight;
	Snapshot model = tippy_cut_snapshot(snapshot->view->cut, &sight);

	if (model == NULL)
		return false;
	tippy_view_amend(snapshot->view, model);
	note_sight(snapshot, tippy_map()->self, &sight);
	return true;
}

/* A reader that has read nothing yet may as well begin now. */
static void
restart(TippySnapshot *snapshot, TippyNodeId culprit)
{
	memset(snapshot->sights, 0, sizeof(snapshot->sights));
	do
	{
		if (!snapshot->view->amendable || ++snapshot->restarts > MOST_RESTARTS)
			report_no_match(culprit);
		snapshot->view->cut->moment = tippy_moment_next();
	} while (!amend_here(snapshot));
}

bool
tippy_snapshot_confirm(TippySnapshot *snapshot)
{
	TippyView *view = snapshot->view;
	TippyNodeId self = tippy_map()->self;
	TippyNodeId failed;

	if (view == NULL)
		return true;
	failed = collect_replies(snapshot);
	if (view->near != NULL)
		return true;

	if (view->amendable != snapshot->amendable || view->settled != snapshot->settled)
	{
		memset(snapshot->sights, 0, sizeof(snapshot->sights));
		return false;
	}
	if (failed != TIPPY_NO_NODE)
	{
		restart(snapshot, failed);
		return false;
	}
	if (view->amendable && (tippy_moment_of_start() - snapshot->clock_start > CLOCK_STEP_US ||
							(is_unsettled(snapshot, self) && !amend_here(snapshot))))
	{
		restart(snapshot, self);
		return false;
	}

	foreach_node_id (node, snapshot->nodes)
		if (is_unsettled(snapshot, node))
			return false;
	foreach_node_id (node, (snapshot->nodes | TIPPY_NODE_BIT(self)) & ~view->settled)
		tippy_view_settle(view, node, snapshot->sights[node]);
	view->amendable = false;
	return true;
}

void
tippy_snapshot_retake(TippySnapshot *snapshot)
{
	do
		begin_round(snapshot, false);
	while (!tippy_snapshot_confirm(snapshot));
}

bool
tippy_snapshot_is_implied(TippyNodeId node)
{
	TippyView *view = tippy_view_current();

	if (view == NULL || view->uncovered)
		return false;
	if (view->snapshot == NULL)
		return IsolationIsSerializable() || (view->settled & TIPPY_NODE_BIT(node)) != 0;
	if (view->near != NULL)
		return view->amendable && view->near->copies[node] == 0;
	return view->amendable && view->users == 1 && !tippy_snapshot_latest;
}

void
tippy_viewpoint_put(StringInfo out, const TippyViewpoint *viewpoint)
{
	TippyView *view = viewpoint->snapshot ? viewpoint->snapshot->view : NULL;
	TippyMarks seen = {0};
	StringInfoData rest;

	tippy_ledger_seen(&seen);
	initStringInfo(&rest);
	pq_sendint32(&rest, view != NULL && view->snapshot != NULL ? view->id : 0);
	pq_sendint32(&rest, viewpoint->command);
	tippy_marks_put(&rest, &seen);
	pq_sendint32(out, rest.len);
	pq_sendbytes(out, rest.data, rest.len);
	pfree(rest.data);
}

StringInfoData
tippy_viewpoint_get(StringInfo in)
{
	StringInfoData viewpoint = {.len = (int) pq_getmsgint(in, 4)};

	viewpoint.data = unconstify(char *, pq_getmsgbytes(in, viewpoint.len));
	return viewpoint;
}

static NamedSnapshot *
find_named(int32 id)
{
	ListCell *cell;

	foreach (cell, named)
		if (((NamedSnapshot *) lfirst(cell))->id == id)
			return lfirst(cell);
	return NULL;
}

static void
release_snapshots(List *kept_ids)
{
	ListCell *cell;

	foreach (cell, named)
	{
		NamedSnapshot *entry = lfirst(cell);

		if (list_member_int(kept_ids, entry->id))
			continue;
		UnregisterSnapshotFromOwner(entry->snapshot, TopTransactionResourceOwner);
		named = foreach_delete_current(named, cell);
		pfree(entry);
	}
}

static void
name_snapshot(int32 id, Snapshot snapshot, TippyNodeSet copies)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	NamedSnapshot *entry = palloc(sizeof(NamedSnapshot));

	*entry = (NamedSnapshot){id, RegisterSnapshotOnOwner(snapshot, TopTransactionResourceOwner), copies};
	tippy_watch_arm(watch);
	named = lappend(named, entry);
	MemoryContextSwitchTo(caller);
}

static void
serve_cut(int32 id, bool lasting, StringInfo request, StringInfo reply)
{
	TippySight sight;
	Snapshot snapshot;
	TippyCut cut;

	tippy_ledger_recover();
	tippy_cut_get(request, &cut);
	snapshot = tippy_cut_snapshot(&cut, &sight);
	pq_sendint8(reply, snapshot != NULL);

	/* The queries that follow the request must not fail; their rows will be dropped. */
	name_snapshot(id, snapshot != NULL ? snapshot : GetLatestSnapshot(), 0);
	if (snapshot == NULL)
		return;
	if (lasting)
		tippy_snapshot_overwrite(GetTransactionSnapshot(), snapshot);
	tippy_sight_put(reply, &sight);
}

static void
serve_snapshot(StringInfo request, StringInfo reply)
{
	List *kept_ids = NIL;
	int32 id;
	int flags;

	for (uint32 left = pq_getmsgint(request, 4); left > 0; left--)
		kept_ids = lappend_int(kept_ids, (int) pq_getmsgint(request, 4));
	id = (int32) pq_getmsgint(request, 4);
	flags = pq_getmsgbyte(request);
	release_snapshots(flags & REQUEST_ANEW ? list_delete_int(kept_ids, id) : kept_ids);
	if (find_named(id) != NULL)
		return;

	tippy_cluster_wait_open();
	if (flags & REQUEST_CUT)
		serve_cut(id, (flags & REQUEST_LASTING) != 0, request, reply);
	else
	{
		TippyNodeSet copies = pq_getmsgint64(request);

		name_snapshot(id, GetLatestSnapshot(), copies);
		tippy_near_check(copies);
	}
}

/*
 * A cursor, or a query in a STABLE function, must not see what its transaction
 * wrote from its own command on, even if that has been written here already.
 */
void
tippy_viewpoint_push(StringInfo viewpoint, bool writes)
{
	int32 id = (int32) pq_getmsgint(viewpoint, 4);
	CommandId command = pq_getmsgint(viewpoint, 4);
	NamedSnapshot *entry = find_named(id);
	int first_unseen = list_length(writes_made);

	if (id != 0 && entry == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the statement has no snapshot on this node"),
				 errhint("The transaction might succeed if retried.")));
	while (first_unseen > 0 && ((Write *) list_nth(writes_made, first_unseen - 1))->callers >= command)
		first_unseen--;

	tippy_ledger_hear(viewpoint);
	if (id == 0 && !IsolationUsesXactSnapshot())
		tippy_ledger_catch_up();

	tippy_serial_use(tippy_map()->self);
	PushCopiedSnapshot(entry != NULL ? entry->snapshot : GetTransactionSnapshot());
	tippy_view_show_next(GetActiveSnapshot(), entry != NULL ? entry->copies : 0);
	GetActiveSnapshot()->curcid = GetCurrentCommandId(false);
	if (first_unseen < list_length(writes_made))
		GetActiveSnapshot()->curcid = ((Write *) list_nth(writes_made, first_unseen))->ours;
	else if (writes)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
		Write *write = palloc(sizeof(Write));

		*write = (Write){.callers = command, .ours = GetCurrentCommandId(false)};
		tippy_watch_arm(watch);
		writes_made = lappend(writes_made, write);
		MemoryContextSwitchTo(caller);
	}
}

static bool
is_too_new(Oid index)
{
	HeapTuple row = SearchSysCache1(INDEXRELID, ObjectIdGetDatum(index));
	TransactionId xmin = HeapTupleHeaderGetXmin(row->t_data);
	ListCell *cell;

	ReleaseSysCache(row);
	foreach (cell, named)
		if (XidInMVCCSnapshot(xmin, ((NamedSnapshot *) lfirst(cell))->snapshot))
			return !TransactionIdIsCurrentTransactionId(xmin);
	return false;
}

/* A concurrent build leaves out old versions, and could not wait for a snapshot that was made afterwards. */
static void
avoid_new_indexes(PlannerInfo *root, Oid relid, bool inherited, RelOptInfo *rel)
{
	ListCell *cell;

	if (next_relation_info)
		next_relation_info(root, relid, inherited, rel);
	foreach (cell, rel->indexlist)
		if (named != NIL && !lfirst_node(IndexOptInfo, cell)->hypothetical &&
			is_too_new(lfirst_node(IndexOptInfo, cell)->indexoid))
		{
			rel->indexlist = foreach_delete_current(rel->indexlist, cell);
			root->glob->transientPlan = true;
		}
}

static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		release_snapshots(NIL);
	else
	{
		named = NIL;
		writes_made = NIL;
	}
}

void
tippy_snapshot_init(void)
{
	tippy_call_register_internal("snapshot", serve_snapshot);
	tippy_watch_events(&watch, on_transaction_event);
	next_relation_info = get_relation_info_hook;
	get_relation_info_hook = avoid_new_indexes;
}
