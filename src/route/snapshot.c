/*
 * snapshot.c
 *	  Take a snapshot on each node, and make sure that they fit together.
 *
 * The request for a snapshot travels just ahead of the statement's queries, and
 * its answer carries the ledger's report, so the usual case costs no round trip
 * of its own.  If the reports disagree, a READ COMMITTED statement, which has
 * returned nothing yet, starts over, and asks coordinators to hold back new
 * commits so that it cannot starve.  The pause serves progress only; safety
 * comes from the reports.
 *
 * A request: int32 id, int64 the reader's age, and the int32 ids of all the
 * snapshots that the caller still needs.  A viewpoint: int32 id, int32 command.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/ilist.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "route/call.h"
#include "route/commit.h"
#include "route/snapshot.h"

#define RETAKE_LIMIT_US (20 * USECS_PER_SEC)

struct TippySnapshot
{
	dlist_node link;
	MemoryContextCallback on_free;
	int32 id;
	TippyNodeSet nodes;
	TippyInstant start; /* none of its snapshots is older */
	TippyExchange *exchanges[TIPPY_MAX_NODES];
};

typedef struct NamedSnapshot
{
	int32 id;
	Snapshot snapshot;
} NamedSnapshot;

/* The command that a far write began with, in each node's numbering. */
typedef struct Write
{
	CommandId callers;
	CommandId ours;
} Write;

static dlist_head needed = DLIST_STATIC_INIT(needed);
static int32 last_id;

/* Under REPEATABLE READ: the nodes whose snapshots are confirmed, and their reports. */
static TippyNodeSet confirmed;
static TippyReport *confirmed_reports[TIPPY_MAX_NODES];
static bool imported;

/* On the far node. */
static List *named;
static List *writes_made; /* both of their numbers ascend */

static void
forget_snapshot(void *arg)
{
	dlist_delete(&((TippySnapshot *) arg)->link);
}

static void
send_requests(TippySnapshot *snapshot)
{
	StringInfoData request;
	dlist_iter iter;

	last_id = last_id % PG_INT32_MAX + 1;
	snapshot->id = last_id;

	initStringInfo(&request);
	pq_sendint32(&request, snapshot->id);
	pq_sendint64(&request, tippy_instant_now() - snapshot->start);
	dlist_foreach (iter, &needed)
		pq_sendint32(&request, dlist_container(TippySnapshot, link, iter.cur)->id);

	foreach_node_id (node, snapshot->nodes)
	{
		tippy_snapshot_check_isolation(node);
		snapshot->exchanges[node] = tippy_call_start(node, "snapshot", &request, NULL, 0);
	}
	pfree(request.data);
}

TippySnapshot *
tippy_snapshot_request(TippyNodeSet nodes)
{
	TippySnapshot *snapshot = palloc0(sizeof(TippySnapshot));
	TimestampTz began =
		IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : GetCurrentStatementStartTimestamp();
	TippyInstant now = tippy_instant_now();

	snapshot->nodes = nodes;
	snapshot->start = now - Max(GetCurrentTimestamp() - began, 0);
	snapshot->on_free = (MemoryContextCallback){.func = forget_snapshot, .arg = snapshot};
	dlist_push_tail(&needed, &snapshot->link);
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &snapshot->on_free);
	send_requests(snapshot);
	return snapshot;
}

static void
report_disagreement(void)
{
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("could not serialize access due to a concurrent commit on several nodes"),
					errdetail("The commit might have been seen on some of its nodes only."),
					errhint("The transaction might succeed if retried.")));
}

static TippyReport *
read_report(StringInfo message, MemoryContext context)
{
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyReport *report = tippy_report_read(message);

	MemoryContextSwitchTo(caller);
	pfree(message->data);
	return report;
}

bool
tippy_snapshot_confirm(TippySnapshot *snapshot, Snapshot local)
{
	bool lasting = IsolationUsesXactSnapshot();
	TippyNodeId self = tippy_map()->self;
	TippyReport *own_reports[TIPPY_MAX_NODES];
	TippyReport **reports = lasting ? confirmed_reports : own_reports;
	StringInfoData message;
	bool agree;

	foreach_node_id (node, snapshot->nodes)
	{
		tippy_call_finish(snapshot->exchanges[node], &message);
		if (!(confirmed & TIPPY_NODE_BIT(node)))
			reports[node] = read_report(&message, lasting ? TopTransactionContext : CurrentMemoryContext);
	}
	if ((snapshot->nodes & ~confirmed) == 0)
		return true;

	tippy_commit_recover_ledger();
	initStringInfo(&message);
	tippy_report_write(&message, local, tippy_instant_now() - snapshot->start);
	reports[self] = read_report(&message, CurrentMemoryContext);

	agree = tippy_reports_agree(snapshot->nodes | confirmed | TIPPY_NODE_BIT(self), reports, snapshot->start);
	if (lasting && !agree)
		report_disagreement();
	if (lasting)
		confirmed |= snapshot->nodes;
	return agree;
}

/* Nobody waits for the answers.  Nodes that are away coordinate nothing. */
static void
request_pause(TippyNodeSet nodes, int64 microseconds)
{
	StringInfoData request;

	initStringInfo(&request);
	pq_sendint64(&request, microseconds);
	tippy_ledger_pause(microseconds);
	foreach_node_id (node, nodes)
		tippy_exchange_free(tippy_call_start(node, "pause", &request, NULL, 0));
}

Snapshot
tippy_snapshot_retake(TippySnapshot *snapshot, Snapshot local)
{
	TippyInstant first_try = tippy_instant_now();
	TippyNodeSet coordinators = snapshot->nodes;
	int64 last_took = 0;

	for (int tries = 0; tippy_instant_now() - first_try < RETAKE_LIMIT_US; tries++)
	{
		Snapshot fresh;

		/* Commits among these nodes may be coordinated by any other. */
		if (tries == 3)
			foreach_node_id (node, tippy_map()->primaries & ~TIPPY_NODE_BIT(tippy_map()->self))
				if (!tippy_node_is_silent(MyDatabaseId, node))
					coordinators |= TIPPY_NODE_BIT(node);
		if (tries > 0)
			request_pause(coordinators, 2 * last_took + 1000 * (int64) Min(tries, 100));

		snapshot->start = tippy_instant_now();
		PushCopiedSnapshot(GetTransactionSnapshot());
		GetActiveSnapshot()->curcid = local->curcid;
		fresh = RegisterSnapshot(GetActiveSnapshot());
		PopActiveSnapshot();

		send_requests(snapshot);
		if (tippy_snapshot_confirm(snapshot, fresh))
			return fresh;
		UnregisterSnapshot(fresh);
		last_took = tippy_instant_now() - snapshot->start;
	}
	report_disagreement();
	return NULL;
}

bool
tippy_snapshot_is_implied(TippyNodeId node)
{
	return !IsolationUsesXactSnapshot() || (confirmed & TIPPY_NODE_BIT(node)) != 0;
}

void
tippy_viewpoint_put(StringInfo out, const TippyViewpoint *viewpoint)
{
	pq_sendint32(out, viewpoint->snapshot ? viewpoint->snapshot->id : 0);
	pq_sendint32(out, viewpoint->command);
}

StringInfoData
tippy_viewpoint_get(StringInfo in)
{
	StringInfoData viewpoint = {.len = 2 * sizeof(int32)};

	viewpoint.data = unconstify(char *, pq_getmsgbytes(in, viewpoint.len));
	return viewpoint;
}

void
tippy_snapshot_note_import(void)
{
	imported = true;
}

void
tippy_snapshot_check_isolation(TippyNodeId node)
{
	if (IsolationIsSerializable())
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("a SERIALIZABLE transaction cannot use the rows of node \"%s\"",
							   NameStr(tippy_map()->nodes[node].name)),
						errhint("Use REPEATABLE READ, or run the transaction on the node that holds its rows.")));
	if (imported)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("an imported snapshot does not cover the rows of node \"%s\"",
							   NameStr(tippy_map()->nodes[node].name)),
						errhint("Use one session; run pg_dump without --jobs.")));
}

/* Keep the named snapshots whose ids are in the rest of the request. */
static void
release_snapshots(StringInfo keep)
{
	List *ids = NIL;
	ListCell *cell;

	while (keep && keep->cursor < keep->len)
		ids = lappend_int(ids, (int) pq_getmsgint(keep, 4));

	foreach (cell, named)
	{
		NamedSnapshot *entry = lfirst(cell);

		if (list_member_int(ids, entry->id))
			continue;
		UnregisterSnapshotFromOwner(entry->snapshot, TopTransactionResourceOwner);
		named = foreach_delete_current(named, cell);
		pfree(entry);
	}
}

static void
serve_snapshot(StringInfo request, StringInfo reply)
{
	NamedSnapshot *entry = MemoryContextAlloc(TopTransactionContext, sizeof(NamedSnapshot));
	MemoryContext caller;
	int64 age;

	entry->id = (int32) pq_getmsgint(request, 4);
	age = pq_getmsgint64(request);
	release_snapshots(request);
	tippy_cluster_wait_open();
	tippy_commit_recover_ledger();

	/* A copy, for the transaction's own moves on with its commands. */
	PushCopiedSnapshot(GetTransactionSnapshot());
	entry->snapshot = RegisterSnapshotOnOwner(GetActiveSnapshot(), TopTransactionResourceOwner);
	PopActiveSnapshot();

	caller = MemoryContextSwitchTo(TopTransactionContext);
	named = lappend(named, entry);
	MemoryContextSwitchTo(caller);

	tippy_report_write(reply, entry->snapshot, age);
}

static void
serve_pause(StringInfo request, StringInfo reply)
{
	tippy_ledger_pause(pq_getmsgint64(request));
}

static Snapshot
snapshot_named(int32 id)
{
	ListCell *cell;

	if (id == 0)
		return GetTransactionSnapshot();
	foreach (cell, named)
		if (((NamedSnapshot *) lfirst(cell))->id == id)
			return ((NamedSnapshot *) lfirst(cell))->snapshot;

	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the statement has no snapshot on this node"),
					errhint("The transaction might succeed if retried.")));
}

/*
 * A cursor, or a query in a STABLE function, must not see what its transaction
 * wrote from its own command on, even if that has been written here already.
 */
void
tippy_viewpoint_push(StringInfo viewpoint, bool writes)
{
	Snapshot snapshot = snapshot_named((int32) pq_getmsgint(viewpoint, 4));
	CommandId command = pq_getmsgint(viewpoint, 4);
	int first_unseen = list_length(writes_made);

	while (first_unseen > 0 && ((Write *) list_nth(writes_made, first_unseen - 1))->callers >= command)
		first_unseen--;

	PushCopiedSnapshot(snapshot);
	if (first_unseen < list_length(writes_made))
		GetActiveSnapshot()->curcid = Min(snapshot->curcid, ((Write *) list_nth(writes_made, first_unseen))->ours);
	else if (writes)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
		Write *write = palloc(sizeof(Write));

		*write = (Write){.callers = command, .ours = GetCurrentCommandId(false)};
		writes_made = lappend(writes_made, write);
		MemoryContextSwitchTo(caller);
	}
}

static void
on_transaction_event(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		release_snapshots(NULL);
	else
	{
		named = NIL;
		writes_made = NIL;
		confirmed = 0;
		imported = false;
	}
}

void
tippy_snapshot_init(void)
{
	tippy_call_register_internal("snapshot", serve_snapshot);
	tippy_call_register_internal("pause", serve_pause);
	RegisterXactCallback(on_transaction_event, NULL);
}
