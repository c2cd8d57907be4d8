/*
 * route.c
 *	  The executor's and the utility hooks, through which routing takes part.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "tcop/utility.h"

#include "common/compat.h"
#include "repl/repl.h"
#include "route/exec/execute.h"
#include "route/exec/insert.h"
#include "route/exec/lookup.h"
#include "route/exec/prefetch.h"
#include "route/exec/scan.h"
#include "route/exec/statement.h"
#include "route/exec/top.h"
#include "route/history/ledger.h"
#include "route/placement.h"
#include "route/plan/copy.h"
#include "route/plan/paths.h"
#include "route/plan/planner.h"
#include "route/route.h"
#include "route/rows/ahead.h"
#include "route/rows/divert.h"
#include "route/rows/known.h"
#include "route/rows/owner.h"
#include "route/rows/writes.h"
#include "route/snapshot/pulse.h"
#include "route/unique/probe.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"
#include "route/xact/commit.h"
#include "route/xact/deadlock.h"
#include "route/xact/resolve.h"
#include "route/xact/serial.h"
#include "route/xact/warden.h"

static ExecutorStart_hook_type next_start;
static ExecutorRun_hook_type next_run;
static ExecutorFinish_hook_type next_finish;
static ProcessUtility_hook_type next_utility;

/* One stage of a statement's execution. */
typedef struct Stage
{
	TippyUniqueScope unique;
	TippyWriteScope writes;
} Stage;

static void
enter_stage(Stage *stage, QueryDesc *query)
{
	tippy_unique_enter(&stage->unique, TIPPY_UNIQUE_CHECK);
	tippy_writes_enter(&stage->writes, query->plannedstmt, InvalidOid);
}

static void
leave_stage(Stage *stage)
{
	tippy_writes_leave(&stage->writes);
	tippy_unique_leave(&stage->unique);
}

static void
complete_stage(Stage *stage)
{
	tippy_writes_complete(&stage->writes);
	tippy_unique_check(&stage->unique);
}

static bool
runs_elsewhere(const QueryDesc *query)
{
	TippyStatement *statement = tippy_statement_of(query->estate);

	return statement != NULL && !statement->runs_here;
}

static void
start_executor(QueryDesc *query, int eflags)
{
	TippyStatement *statement = tippy_statement_begin(query, eflags);

	(next_start ? next_start : standard_ExecutorStart)(query, eflags);
	if (statement)
		tippy_statement_started(statement, eflags);
}

static void
run_executor(QueryDesc *query, TIPPY_RUN_PARAMETERS)
{
	ExecutorRun_hook_type run = next_run ? next_run : standard_ExecutorRun;
	Stage stage;

	if (!tippy_in_cluster())
	{
		run(query, TIPPY_RUN_ARGUMENTS);
		return;
	}

	enter_stage(&stage, query);
	PG_TRY();
	{
		run(query, TIPPY_RUN_ARGUMENTS);
	}
	PG_FINALLY();
	{
		leave_stage(&stage);
	}
	PG_END_TRY();
	complete_stage(&stage);
}

/* This is where a WITH query that nobody has read does its writing. */
static void
finish_executor(QueryDesc *query)
{
	ExecutorFinish_hook_type finish = next_finish ? next_finish : standard_ExecutorFinish;
	Stage stage;

	if (!query->plannedstmt->hasModifyingCTE || !tippy_in_cluster())
	{
		finish(query);
		return;
	}

	enter_stage(&stage, query);
	PG_TRY();
	{
		finish(query);
	}
	PG_FINALLY();
	{
		leave_stage(&stage);
	}
	PG_END_TRY();
	complete_stage(&stage);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	ProcessUtility_hook_type process = next_utility ? next_utility : standard_ProcessUtility;
	Node *command = plan->utilityStmt;
	Stage stage = {0};
	Oid table;

	/* It may give a table new TIDs. */
	if (IsA(command, TruncateStmt) || IsA(command, AlterTableStmt))
		tippy_known_doubt();

	if (!IsA(command, CopyStmt) || ((CopyStmt *) command)->relation == NULL || !tippy_in_cluster())
	{
		process(plan, text, read_only, context, params, environment, dest, completion);
		return;
	}

	plan = tippy_copy_route(plan, &table);
	tippy_unique_enter(&stage.unique, TIPPY_UNIQUE_CHECK);
	tippy_writes_enter(&stage.writes, NULL, table);
	PG_TRY();
	{
		process(plan, text, read_only, context, params, environment, dest, completion);
	}
	PG_FINALLY();
	{
		leave_stage(&stage);
	}
	PG_END_TRY();
	complete_stage(&stage);
}

void
tippy_route_init(void)
{
	tippy_call_init();
	tippy_placement_init();
	tippy_near_init();
	tippy_serial_init();
	tippy_ledger_init();
	tippy_coordinator_init();
	tippy_resolve_init();
	tippy_deadlock_init();
	tippy_warden_init();
	tippy_pulse_init();
	tippy_snapshot_init();
	tippy_execute_init();
	tippy_probe_init();
	tippy_known_init();
	tippy_writes_init();
	tippy_owner_init();
	tippy_divert_init();
	tippy_planner_init();
	tippy_paths_init();
	tippy_aggregate_init();
	tippy_scan_init();
	tippy_insert_init();
	tippy_ahead_init();
	tippy_prefetch_init();
	tippy_lookup_init();
	tippy_top_init();

	tippy_repl_runs_elsewhere = runs_elsewhere;
	next_start = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_run = ExecutorRun_hook;
	ExecutorRun_hook = run_executor;
	next_finish = ExecutorFinish_hook;
	ExecutorFinish_hook = finish_executor;
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;

	/* Last, for a statement needs its view when it begins. */
	tippy_view_init();
}
