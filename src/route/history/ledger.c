/*
 * ledger.c
 *	  Stamp commits before they show, and keep them in the order of their causes.
 *
 * Parts of a commit show one node at a time, so news of one can reach a node by way
 * of a third, ahead of its second phase.  A snapshot that saw the effect here and
 * not the cause could be matched on no other node.  So a transaction that has used
 * other nodes commits here only after the prepared parts that it may depend on.
 * Those are decided, or as old as one that is, so the wait is short.  It cannot
 * form a cycle, since a commit waits only for those that began before it.
 *
 * A reply's trailer: int64 moment, marks, int16 length of the trailer.  A request
 * to prepare: int64 id, int16 lane, int64 moment of its beginning, marks.
 */
#include "postgres.h"

#include <inttypes.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/settings.h"
#include "common/compat.h"
#include "common/watch.h"
#include "peer/role.h"
#include "repl/decisions.h"
#include "repl/hold.h"
#include "route/history/ledger.h"
#include "route/history/parts.h"

#define DECISION_FORMAT "/* decided %" PRIx64 " %" PRIx64 " */"

/* A part that has been prepared for this long has lost its coordinator, and holds up no other. */
#define OVERDUE_US (5 * USECS_PER_SEC)

static ProcessUtility_hook_type next_utility;

/* What other nodes have shown this session, ever. */
static TippyMarks heard;
static bool news_to_await;
static bool news_to_enter;

/* The current transaction. */
static TippyMoment answered_at;
static TransactionId entered_xid;
static TippyCommitId coordinated;

static char decision[64];

void
tippy_ledger_heard(TippyMarks *marks)
{
	tippy_marks_merge(marks, heard.lanes, TIPPY_LANES);
}

void
tippy_ledger_seen(TippyMarks *marks)
{
	tippy_ledger_heard(marks);
	if (tippy_history_is_kept())
	{
		tippy_marks_merge(marks, tippy_history_lock(LW_SHARED)->marks.lanes, TIPPY_LANES);
		tippy_history_unlock();
	}
}

void
tippy_ledger_hear(StringInfo marks)
{
	if (tippy_marks_get(marks, &heard))
		news_to_await = news_to_enter = true;
}

void
tippy_ledger_put_trailer(StringInfo reply)
{
	int start = reply->len;
	TippyMarks marks = {0};

	answered_at = tippy_moment_next();
	tippy_ledger_seen(&marks);
	pq_sendint64(reply, tippy_moment_now());
	tippy_marks_put(reply, &marks);
	pq_sendint16(reply, reply->len + sizeof(int16) - start);
}

void
tippy_ledger_take_trailer(StringInfo reply)
{
	StringInfoData trailer = *reply;
	int length;

	trailer.cursor = Max(reply->len - (int) sizeof(int16), 0);
	length = (int) pq_getmsgint(&trailer, 2);
	trailer.cursor = reply->len = Max(reply->len - length, 0);
	tippy_moment_observe(pq_getmsgint64(&trailer));
	tippy_ledger_hear(&trailer);
}

static bool
has_open_cause(const TippyMarks *past)
{
	TippyHistory *history = tippy_history_lock(LW_SHARED);
	TippyMoment now = tippy_moment_now();
	bool found = false;

	for (int64 number = history->first_open; number < history->next && !found; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);
		TippyPart *part = tippy_history_part(commit);

		found = part != NULL && commit->ended == 0 && commit->xid != GetTopTransactionIdIfAny() &&
				part->bound <= past->lanes[part->lane] && now - part->doubted < OVERDUE_US;
	}
	tippy_history_unlock();
	return found;
}

static void
await_causes(const TippyMarks *past)
{
	while (has_open_cause(past))
		tippy_history_await_end();
	ConditionVariableCancelSleep();
}

/* Parts that are prepared from now on get a higher bound. */
void
tippy_ledger_catch_up(void)
{
	if (!news_to_await || !tippy_history_is_kept())
		return;
	tippy_marks_merge(&tippy_history_lock(LW_EXCLUSIVE)->marks, heard.lanes, TIPPY_LANES);
	tippy_history_unlock();
	await_causes(&heard);
	news_to_await = false;
}

static int
lane_of(TippyNodeSet nodes)
{
	const TippyMap *map = tippy_map();

	foreach_node_id (node, nodes)
		if (strcmp(NameStr(map->nodes[node].region), NameStr(map->nodes[map->self].region)) != 0)
			return 2 * map->self + 1;
	return 2 * map->self;
}

/* The coordinator's own part is not in doubt before the decision. */
void
tippy_ledger_begin(TippyCommitId id, TippyNodeSet nodes, StringInfo request)
{
	TransactionId xid = GetTopTransactionId();
	int lane = lane_of(nodes);
	TippyMoment begun;
	TippyPart *part;

	tippy_marks_merge(&heard, tippy_history_lock(LW_EXCLUSIVE)->marks.lanes, TIPPY_LANES);
	part = tippy_history_part(tippy_history_enter(xid, &heard));
	part->id = id;
	part->lane = lane;
	part->begun = begun = tippy_moment_next();
	part->doubted = part->bound = TIPPY_NEVER;
	tippy_history_unlock();
	entered_xid = xid;
	coordinated = id;

	pq_sendint64(request, id);
	pq_sendint16(request, lane);
	pq_sendint64(request, begun);
	tippy_marks_put(request, &heard);
}

/* The bound is above all marks here, so that nothing that shows here seems to depend on this part. */
void
tippy_ledger_join(StringInfo request)
{
	TransactionId xid = GetTopTransactionId();
	TippyCommitId id = pq_getmsgint64(request);
	int lane = (int) pq_getmsgint(request, 2) % TIPPY_LANES;
	TippyMoment begun = pq_getmsgint64(request);
	TippyMarks past = {0};
	TippyHistory *history;
	TippyPart *part;

	(void) tippy_marks_get(request, &past);
	tippy_moment_observe(begun);

	history = tippy_history_lock(LW_EXCLUSIVE);
	part = tippy_history_part(tippy_history_enter(xid, &past));
	part->id = id;
	part->lane = lane;
	part->begun = begun;
	part->doubted = tippy_moment_next();
	part->bound = Max(begun, history->marks.lanes[lane] + 1);
	tippy_history_unlock();
	entered_xid = xid;

	await_causes(&past);
}

static void
learn(TippyHistory *history, TippyPart *part, TippyMoment decided, TippyMoment mark)
{
	part->decided = decided;
	part->mark = mark;
	part->learned = tippy_moment_next();
	history->marks.lanes[part->lane] = Max(history->marks.lanes[part->lane], mark);
}

/* The participants' answers have brought their clocks and marks, so these exceed theirs. */
void
tippy_ledger_decide(void)
{
	TippyMarks past = {0};
	TippyHistory *history;
	TippyPart *part;

	(void) tippy_history_lock(LW_SHARED);
	part = tippy_history_part(tippy_history_find_open(coordinated));
	tippy_marks_merge(&past, part->past, part->width);
	tippy_history_unlock();
	await_causes(&past);
	tippy_repl_obey_hold();

	history = tippy_history_lock(LW_EXCLUSIVE);
	part->bound = Max(part->begun, Max(heard.lanes[part->lane], history->marks.lanes[part->lane]) + 1);
	part->doubted = tippy_moment_next();
	learn(history, part, part->doubted, part->bound);
	snprintf(decision, sizeof(decision), " " DECISION_FORMAT, (uint64) part->decided, (uint64) part->mark);
	tippy_history_unlock();
}

const char *
tippy_ledger_decision(void)
{
	return decision;
}

/* Nothing is known of it but its name, so every reader has to reckon with it. */
static void
recover_part(TippyCommitId id, TransactionId xid)
{
	TippyHistory *history = tippy_history_lock(LW_EXCLUSIVE);
	bool known = false;

	for (int64 number = history->next - 1; number >= history->first && !known; number--)
		known = tippy_history_commit(number)->xid == xid;
	if (!known)
	{
		TippyPart *part = tippy_history_part(tippy_history_enter(xid, &(TippyMarks){0}));

		part->id = id;
		part->lane = 2 * TippyDecisionCoordinator(id) + 1;
	}
	tippy_history_unlock();
}

void
tippy_ledger_recover(void)
{
	bool recovered = tippy_history_lock(LW_SHARED)->recovered;
	ListCell *cell;

	tippy_history_unlock();
	if (recovered)
		return;
	foreach (cell, tippy_prepared_parts())
		recover_part(((TippyPreparedPart *) lfirst(cell))->id, ((TippyPreparedPart *) lfirst(cell))->xid);
	tippy_history_lock(LW_EXCLUSIVE)->recovered = true;
	tippy_history_unlock();
}

bool
tippy_ledger_in_progress(TippyCommitId id)
{
	bool in_progress;

	tippy_history_notice_ends();
	(void) tippy_history_lock(LW_SHARED);
	in_progress = tippy_history_find_open(id) != NULL;
	tippy_history_unlock();
	return in_progress;
}

static void
enter_commit(TransactionId xid)
{
	TippyCommit *commit;

	(void) tippy_history_lock(LW_EXCLUSIVE);
	commit = tippy_history_enter(xid, news_to_enter && !news_to_await ? &heard : NULL);

	/* The session's later commits come after this one, so once is enough. */
	if (DsaPointerIsValid(commit->part))
	{
		TippyPart *part = tippy_history_part(commit);

		part->begun = part->doubted = part->bound = TIPPY_NEVER;
		news_to_enter = false;
	}

	/* Work for a peer reads nothing after its last answer, which its session knows of. */
	if (answered_at != 0)
		commit->looked = answered_at;
	tippy_history_unlock();
}

static void
end_commit(TransactionId xid)
{
	TippyHistory *history = tippy_history_lock(LW_EXCLUSIVE);

	for (int64 number = history->next - 1; number >= history->first_open; number--)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->xid == xid && commit->ended == 0)
		{
			commit->ended = tippy_moment_next();
			break;
		}
	}
	tippy_history_unlock();
	ConditionVariableBroadcast(&history->ends);
}

static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT && !TransactionIdIsValid(entered_xid) && tippy_history_is_kept())
	{
		tippy_ledger_catch_up();
		if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		{
			enter_commit(GetTopTransactionIdIfAny());
			entered_xid = GetTopTransactionIdIfAny();
		}
	}
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
	{
		if (TransactionIdIsValid(entered_xid) && event != XACT_EVENT_PREPARE)
			end_commit(entered_xid);
		entered_xid = InvalidTransactionId;
		answered_at = 0;
	}
}

static TransactionId
prepared_xid(const char *gid)
{
	Oid type = TEXTOID;
	Datum value = CStringGetTextDatum(gid);
	TransactionId xid = InvalidTransactionId;
	bool isnull;

	PushActiveSnapshot(GetTransactionSnapshot());
	SPI_connect();
	if (SPI_execute_with_args(
			"SELECT transaction FROM pg_catalog.pg_prepared_xact() WHERE gid OPERATOR(pg_catalog.=) $1", 1, &type,
			&value, NULL, true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not list prepared transactions");
	if (SPI_processed > 0)
		xid = DatumGetTransactionId(SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1, &isnull));
	SPI_finish();
	PopActiveSnapshot();
	return xid;
}

/* Without the coordinator's comment, all that is known is that it has decided by now. */
static TransactionId
before_finishing_part(TippyCommitId id, bool commits, const char *command)
{
	const char *comment = strstr(command, "/*");
	uint64 decided;
	uint64 mark;
	bool told = comment != NULL && sscanf(comment, DECISION_FORMAT, &decided, &mark) == 2; /* NOLINT(cert-err34-c) */
	TippyHistory *history;
	TippyCommit *commit;
	TransactionId xid = InvalidTransactionId;

	if (told)
		tippy_moment_observe((TippyMoment) decided);
	else
		decided = mark = tippy_moment_next();

	history = tippy_history_lock(LW_EXCLUSIVE);
	commit = tippy_history_find_open(id);
	if (commit != NULL)
		xid = commit->xid;
	if (commit != NULL && commits && tippy_history_part(commit)->learned == 0)
	{
		learn(history, tippy_history_part(commit), (TippyMoment) decided, (TippyMoment) mark);
		tippy_history_part(commit)->vague = !told;
	}
	tippy_history_unlock();
	return xid;
}

/* Stamp what a COMMIT PREPARED or ROLLBACK PREPARED is about to end, and return its xid. */
static TransactionId
before_finishing(const TransactionStmt *finish, const char *command)
{
	bool commits = finish->kind == TRANS_STMT_COMMIT_PREPARED;
	TransactionId xid = InvalidTransactionId;
	TippyCommitId id;

	/* Parts belong to the peers' role, and another's attempt must not be taken for a decision. */
	if (tippy_commit_parse_gid(finish->gid, &id))
	{
		if (!tippy_role_is_peer())
			return xid;
		xid = before_finishing_part(id, commits, command);
		if (!TransactionIdIsValid(xid) && TransactionIdIsValid(xid = prepared_xid(finish->gid)))
		{
			recover_part(id, xid);
			xid = before_finishing_part(id, commits, command);
		}
	}
	else if (commits && TransactionIdIsValid(xid = prepared_xid(finish->gid)))
	{
		enter_commit(xid);

		/* If the command fails, the entry ends with this transaction, and hides nothing that shows. */
		entered_xid = xid;
	}
	return xid;
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	TransactionStmt *finish = IsA(plan->utilityStmt, TransactionStmt) ? (TransactionStmt *) plan->utilityStmt : NULL;
	TransactionId xid = InvalidTransactionId;

	if (finish != NULL && finish->kind == TRANS_STMT_PREPARE &&
		strncmp(finish->gid, TIPPY_GID_PREFIX, strlen(TIPPY_GID_PREFIX)) == 0 && !IsAbortedTransactionBlockState() &&
		!tippy_role_is_peer())
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("transaction identifiers that begin with \"tippy:\" are reserved for other nodes")));
	if (finish != NULL &&
		(finish->kind == TRANS_STMT_COMMIT_PREPARED || finish->kind == TRANS_STMT_ROLLBACK_PREPARED) &&
		!IsTransactionBlock() && !RecoveryInProgress() && tippy_history_is_kept())
		xid = before_finishing(finish, text);

	(next_utility ? next_utility : standard_ProcessUtility)(plan, text, read_only, context, params, environment, dest,
															completion);
	if (TransactionIdIsValid(xid))
		end_commit(xid);
}

void
tippy_ledger_init(void)
{
	tippy_moment_init();
	tippy_history_init();
	if (tippy_has_etcd())
		tippy_watch_events(NULL, on_transaction_event);
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
