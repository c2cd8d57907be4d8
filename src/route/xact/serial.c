/*
 * serial.c
 *	  Leave SERIALIZABLE to the one node whose rows a transaction uses.
 *
 * A node detects only the conflicts among its own rows.  If every transaction keeps
 * to one node, there are no others.  Heap tables count as rows of the session's node.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/namespace.h"
#include "executor/executor.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"

#include "am/am.h"
#include "common/watch.h"
#include "repl/shared.h"
#include "route/xact/serial.h"

static const TippyPlacement *next_placement;
static ExecutorStart_hook_type next_start;
static ProcessUtility_hook_type next_utility;

static TippyNodeId home = TIPPY_NO_NODE;
static TippyWatch watch;

void
tippy_serial_use(TippyNodeId node)
{
	if (!IsolationIsSerializable())
		return;
	if (home != TIPPY_NO_NODE && home != node)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("a SERIALIZABLE transaction cannot use the rows of both node \"%s\" and node \"%s\"",
							   NameStr(tippy_map()->nodes[home].name), NameStr(tippy_map()->nodes[node].name)),
						errhint("Name rows of one node by their home column, or use REPEATABLE READ.")));
	tippy_watch_arm(watch);
	home = node;
}

bool
tippy_serial_is_here(void)
{
	return home != TIPPY_NO_NODE && home == tippy_map()->self;
}

static void
before_write(Relation rel, const TippyRowId *id, TupleTableSlot *old, TupleTableSlot *row)
{
	next_placement->before_write(rel, id, old, row);
	tippy_serial_use(tippy_map()->self);
}

/* PostgreSQL watches neither catalogs nor temporary tables for conflicts. */
static void
use_table(Oid table)
{
	if (get_rel_relkind(table) == RELKIND_RELATION && !IsCatalogRelationOid(table) &&
		get_rel_persistence(table) != RELPERSISTENCE_TEMP && !tippy_is_shared_relid(table) &&
		get_rel_namespace(table) != get_namespace_oid("tippy", true))
		tippy_serial_use(tippy_map()->self);
}

static void
start_executor(QueryDesc *query, int eflags)
{
	ListCell *cell;

	if (IsolationIsSerializable() && !(eflags & EXEC_FLAG_EXPLAIN_ONLY) && tippy_in_cluster() && !IsParallelWorker())
		foreach (cell, query->plannedstmt->rtable)
			if (lfirst_node(RangeTblEntry, cell)->rtekind == RTE_RELATION)
				use_table(lfirst_node(RangeTblEntry, cell)->relid);
	(next_start ? next_start : standard_ExecutorStart)(query, eflags);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	CopyStmt *copy = IsA(plan->utilityStmt, CopyStmt) ? (CopyStmt *) plan->utilityStmt : NULL;

	if (copy != NULL && copy->relation != NULL && IsolationIsSerializable() && tippy_in_cluster())
		use_table(RangeVarGetRelid(copy->relation, AccessShareLock, false));
	(next_utility ? next_utility : standard_ProcessUtility)(plan, text, read_only, context, params, environment, dest,
															completion);
}

static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		home = TIPPY_NO_NODE;
}

void
tippy_serial_init(void)
{
	static TippyPlacement placement;

	next_placement = tippy_placement;
	placement = *next_placement;
	placement.before_write = before_write;
	tippy_placement = &placement;

	tippy_watch_events(&watch, on_transaction_event);
	next_start = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
