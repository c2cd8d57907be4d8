/*
 * commit.c
 *	  The coordinator's side of a commit.
 *
 * Far transactions that only read are rolled back.  If just one node wrote,
 * it simply commits.  Otherwise the far writers prepare, and wait until their
 * followers have that.  The local commit is the decision: it adds a row to
 * tippy.decisions.  The prepared parts are committed once that is acknowledged.
 * Whatever an abort or a failure leaves prepared falls to resolve.c.
 */
#include "postgres.h"

#include "access/twophase.h"
#include "fmgr.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/watch.h"
#include "repl/decisions.h"
#include "repl/repl.h"
#include "route/history/ledger.h"
#include "route/history/parts.h"
#include "route/xact/call.h"
#include "route/xact/commit.h"
#include "store/store.h"

#define SECOND_PHASE_WAIT_MS 30000

PG_FUNCTION_INFO_V1(tippy_confirm_part);

/* The distributed commit under way, if "prepared" is not empty. */
static TippyNodeSet prepared;
static char gid[GIDSIZE];

/* Runs just before COMMIT, and fails if the far transaction has. */
static void
serve_commit(StringInfo request, StringInfo reply)
{
}

static void
serve_prepare(StringInfo request, StringInfo reply)
{
	tippy_ledger_join(request);
}

/* Runs after PREPARE TRANSACTION, on the same link. */
Datum
tippy_confirm_part(PG_FUNCTION_ARGS)
{
	tippy_repl_wait_prepared();
	PG_RETURN_VOID();
}

static void
prepare(TippyNodeSet writers)
{
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet nodes = writers | TIPPY_NODE_BIT(self);
	TippyExchange *exchanges[TIPPY_MAX_NODES];
	TippyExchange *confirmations[TIPPY_MAX_NODES];
	StringInfoData request;
	TippyCommitId id;
	char *command;

	id = tippy_clock_next() * TIPPY_MAX_NODES + self;
	tippy_commit_make_gid(gid, id, nodes);
	tippy_decision_make(id, writers);

	/* From here on, a participant that asks is told to wait for us. */
	initStringInfo(&request);
	tippy_ledger_begin(id, nodes, &request);

	command = psprintf("PREPARE TRANSACTION '%s'", gid);
	foreach_node_id (node, writers)
	{
		exchanges[node] = tippy_call_start(node, "prepare", &request, command, 0);
		prepared |= TIPPY_NODE_BIT(node);
		confirmations[node] = tippy_participant_finish(node, "SELECT tippy.confirm_part()");
	}
	foreach_node_id (node, writers)
	{
		tippy_call_finish(exchanges[node], NULL);
		tippy_call_finish(confirmations[node], NULL);
	}
	tippy_ledger_decide();
}

static void
before_commit(void)
{
	TippyNodeSet writers = tippy_participants_written();

	if (writers == 0)
		return;
	if (pg_popcount64(writers) > 1 || TransactionIdIsValid(GetTopTransactionIdIfAny()))
		prepare(writers);
	else
		tippy_call_finish(tippy_call_start(pg_rightmost_one_pos64(writers), "commit", NULL, TIPPY_THEN_COMMIT,
										   TIPPY_EXCHANGE_COMMITS),
						  NULL);
}

/* The client is answered only afterwards, so that it finds its own writes. */
static void
second_phase(bool commit)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy second phase", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	char *command =
		psprintf("%s PREPARED '%s'%s", commit ? "COMMIT" : "ROLLBACK", gid, commit ? tippy_ledger_decision() : "");
	TimestampTz deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), commit ? SECOND_PHASE_WAIT_MS : 1000);
	TippyNodeSet nodes = prepared;
	TippyExchange *exchanges[TIPPY_MAX_NODES];

	prepared = 0;
	foreach_node_id (node, nodes)
		exchanges[node] = tippy_participant_finish(node, command);
	foreach_node_id (node, nodes)
		if (!tippy_exchange_succeeds(exchanges[node], deadline) && commit)
			ereport(WARNING, (errcode(ERRCODE_CONNECTION_FAILURE),
							  errmsg("the transaction is committed, but node \"%s\" has not confirmed its part",
									 NameStr(tippy_map()->nodes[node].name)),
							  errdetail("The node will finish its part as soon as it can reach this one.")));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

static void
on_transaction_event(XactEvent event)
{
	if (tippy_participants() == 0)
		return;

	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			before_commit();
			break;
		case XACT_EVENT_PRE_PREPARE:
			if (tippy_participants_written() != 0)
				ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
								errmsg("cannot PREPARE a transaction that has written on another node"),
								errhint("Run it on the node that holds its rows, or use COMMIT.")));
			break;
		case XACT_EVENT_ABORT:
			if (tippy_participant_committed() != TIPPY_NO_NODE)
				ereport(WARNING, (errmsg("the transaction had already committed on node \"%s\"",
										 NameStr(tippy_map()->nodes[tippy_participant_committed()].name))));
			break;
		default:
			break;
	}
}

/* Local locks are gone by now, so nobody here waits for the second phase. */
static void
after_transaction(bool committed)
{
	if (tippy_participants() == 0)
		return;

	if (prepared != 0 && !proc_exit_inprogress && (!committed || tippy_repl_wait_commit()))
		second_phase(committed);
	prepared = 0;
	tippy_participants_release();
}

static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_COMMIT_SUB || event == SUBXACT_EVENT_ABORT_SUB)
		tippy_participants_end_savepoint(event == SUBXACT_EVENT_COMMIT_SUB);
}

void
tippy_coordinator_init(void)
{
	tippy_call_register_internal("commit", serve_commit);
	tippy_call_register_internal("prepare", serve_prepare);
	tippy_watch_events(&tippy_participants_watch, on_transaction_event);
	RegisterSubXactCallback(on_savepoint_event, NULL);
	tippy_watch_release(&tippy_participants_watch, after_transaction);
}
