/*
 * gate.c
 *	  Hold a statement's results until the commits that it saw are acknowledged.
 *
 * A plain query sees what its snapshot sees, so it waits before it runs.  One
 * that locks or changes rows follows them to their newest versions, so it waits
 * afterwards, for all that is visible then, and its rows are kept back till then.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xlog.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "repl/repl.h"
#include "repl/state.h"

/* Stands in for a statement's receiver, and passes everything on at the end. */
typedef struct HoldingReceiver
{
	DestReceiver base;
	DestReceiver *next;
	QueryDesc *query;
	int operation;
	TupleDesc descriptor;
	Tuplestorestate *rows;
} HoldingReceiver;

bool (*tippy_repl_runs_elsewhere)(const QueryDesc *query);
void (*tippy_repl_deadlock_hook)(void);

static ExecutorRun_hook_type next_run_hook;
static ExecutorFinish_hook_type next_finish_hook;
static ProcessUtility_hook_type next_utility_hook;

static uint64
shared_table_bit(Oid relid, TippyDemand *demand)
{
	Relation rel = RelationIdGetRelation(relid);
	bool shared = RelationIsValid(rel) && tippy_is_shared_table(rel);

	if (shared)
		tippy_demand_raise(demand, rel);
	if (RelationIsValid(rel))
		RelationClose(rel);
	return shared ? tippy_table_bit(relid) : 0;
}

/* Does the statement only add rows to its target, and so learn nothing of it? */
static bool
is_blind_insert(const PlannedStmt *statement)
{
	const Plan *plan = statement->planTree;

	if (IsA(plan, CustomScan) && outerPlan(plan) != NULL)
		plan = outerPlan(plan);
	return statement->commandType == CMD_INSERT && !statement->hasModifyingCTE && statement->rowMarks == NIL &&
		   IsA(plan, ModifyTable) && ((const ModifyTable *) plan)->onConflictAction == ONCONFLICT_NONE;
}

/* The shared tables that a statement reads.  The executor has locked them all. */
static uint64
tables_read(const QueryDesc *query, TippyDemand *demand)
{
	const PlannedStmt *statement = query->plannedstmt;
	bool blind = is_blind_insert(statement);
	uint64 tables = 0;
	ListCell *cell;

	foreach (cell, statement->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && entry->relkind == RELKIND_RELATION &&
			!(blind && list_member_int(statement->resultRelations, foreach_current_index(cell) + 1)))
			tables |= shared_table_bit(entry->relid, demand);
	}
	if (!blind)
		foreach (cell, query->estate->es_tuple_routing_result_relations)
			tables |= shared_table_bit(RelationGetRelid(((ResultRelInfo *) lfirst(cell))->ri_RelationDesc), demand);
	return tables;
}

static void
pass_gate(const QueryDesc *query, Snapshot snapshot)
{
	TippyDemand demand = {0};
	uint64 tables;

	if (tippy_commits_are_pending() && (tables = tables_read(query, &demand)) != 0)
		tippy_wait_for_commits(snapshot, tables, demand);
}

static void
holder_startup(DestReceiver *self, int operation, TupleDesc descriptor)
{
	HoldingReceiver *holder = (HoldingReceiver *) self;

	holder->operation = operation;
	holder->descriptor = descriptor;
	holder->rows = tuplestore_begin_heap(false, false, work_mem);
}

static bool
holder_receive(TupleTableSlot *slot, DestReceiver *self)
{
	tuplestore_puttupleslot(((HoldingReceiver *) self)->rows, slot);
	return true;
}

static void
holder_shutdown(DestReceiver *self)
{
	HoldingReceiver *holder = (HoldingReceiver *) self;
	TupleTableSlot *slot = MakeSingleTupleTableSlot(holder->descriptor, &TTSOpsMinimalTuple);

	tippy_repl_check_lease(true);
	pass_gate(holder->query, NULL);

	holder->next->rStartup(holder->next, holder->operation, holder->descriptor);
	while (tuplestore_gettupleslot(holder->rows, true, false, slot) && holder->next->receiveSlot(slot, holder->next))
		CHECK_FOR_INTERRUPTS();
	holder->next->rShutdown(holder->next);

	ExecDropSingleTupleTableSlot(slot);
	tuplestore_end(holder->rows);
}

/* Would rows leave the server, or might they, before the run is over? */
static bool
streams_rows(const QueryDesc *query)
{
	if (query->operation != CMD_SELECT && !query->plannedstmt->hasReturning)
		return false;

	switch (query->dest->mydest)
	{
		case DestSPI:
		case DestTuplestore:
		case DestIntoRel:
		case DestSQLFunction:
		case DestTransientRel:
			return false;
		default:
			return true;
	}
}

static void
run_next(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	(next_run_hook ? next_run_hook : standard_ExecutorRun)(query, TIPPY_RUN_ARGUMENTS);
}

static void
run_holding_rows(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	HoldingReceiver holder = {
		.base = {holder_receive, holder_startup, holder_shutdown, NULL, DestNone},
		.next = query->dest,
		.query = query,
	};

	query->dest = &holder.base;
	PG_TRY();
	{
		run_next(query, TIPPY_RUN_ARGUMENTS);
	}
	PG_FINALLY();
	{
		query->dest = holder.next;
	}
	PG_END_TRY();
}

/* Parallel workers go by the newest map, not by their leader's. */
static void
check_workers_agreed(const PlannedStmt *statement)
{
	if (statement->parallelModeNeeded && tippy_map_is_outdated())
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not finish a parallel query, because shards changed hands meanwhile")));
}

static void
run_gated(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	const PlannedStmt *statement = query->plannedstmt;
	Snapshot snapshot = query->estate->es_snapshot;

	/*
	 * A parallel worker's leader has waited.  The check of a foreign key
	 * returns no rows, so it need not if its transaction comes later in this
	 * node's log than all that it saw.
	 */
	if (!tippy_in_cluster() || IsParallelWorker() || (InNoForceRLSOperation() && tippy_commit_has_entry()) ||
		RecoveryInProgress() || (tippy_repl_runs_elsewhere != NULL && tippy_repl_runs_elsewhere(query)))
		run_next(query, TIPPY_RUN_ARGUMENTS);
	else if (IsMVCCSnapshot(snapshot) &&
			 (is_blind_insert(statement) ||
			  (statement->commandType == CMD_SELECT && !statement->hasModifyingCTE && statement->rowMarks == NIL)))
	{
		tippy_repl_check_lease(!is_blind_insert(statement) || tables_read(query, &(TippyDemand){0}) != 0);
		pass_gate(query, snapshot);
		run_next(query, TIPPY_RUN_ARGUMENTS);
		check_workers_agreed(statement);
	}
	else if (streams_rows(query) && tables_read(query, &(TippyDemand){0}) != 0)
		run_holding_rows(query, TIPPY_RUN_ARGUMENTS);
	else
	{
		run_next(query, TIPPY_RUN_ARGUMENTS);
		tippy_repl_check_lease(true);
		pass_gate(query, NULL);
	}
}

/*
 * Pass on the error that has been caught.  A conflict tells of a row, and a
 * client that repeats an insert takes it for success.  So that error is held
 * back too.  It is raised with no buffer locked.
 */
static void
rethrow_gated(MemoryContext caller)
{
	ErrorData *error;

	MemoryContextSwitchTo(caller);
	if (geterrcode() == ERRCODE_T_R_DEADLOCK_DETECTED && tippy_repl_deadlock_hook != NULL)
		tippy_repl_deadlock_hook();
	if (geterrcode() != ERRCODE_UNIQUE_VIOLATION && geterrcode() != ERRCODE_EXCLUSION_VIOLATION)
		PG_RE_THROW();
	error = CopyErrorData();
	FlushErrorState();
	if (tippy_permit_is_held())
	{
		tippy_repl_check_lease(true);
		tippy_repl_wait_visible();
	}
	ReThrowError(error);
}

static void
executor_run(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		run_gated(query, TIPPY_RUN_ARGUMENTS);
	}
	PG_CATCH();
	{
		rethrow_gated(caller);
	}
	PG_END_TRY();
}

/* This runs what is left of a WITH, and checks deferrable constraints. */
static void
executor_finish(QueryDesc *query)
{
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		(next_finish_hook ? next_finish_hook : standard_ExecutorFinish)(query);
	}
	PG_CATCH();
	{
		rethrow_gated(caller);
	}
	PG_END_TRY();
}

/* For COPY and SET CONSTRAINTS. */
static void
process_utility(PlannedStmt *statement, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	ProcessUtility_hook_type process = next_utility_hook ? next_utility_hook : standard_ProcessUtility;
	MemoryContext caller = CurrentMemoryContext;

	if (!IsA(statement->utilityStmt, CopyStmt) && !IsA(statement->utilityStmt, ConstraintsSetStmt))
	{
		process(statement, text, read_only, context, params, environment, dest, completion);
		return;
	}

	PG_TRY();
	{
		process(statement, text, read_only, context, params, environment, dest, completion);
	}
	PG_CATCH();
	{
		rethrow_gated(caller);
	}
	PG_END_TRY();
}

void
tippy_gate_init(void)
{
	next_run_hook = ExecutorRun_hook;
	ExecutorRun_hook = executor_run;
	next_finish_hook = ExecutorFinish_hook;
	ExecutorFinish_hook = executor_finish;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
