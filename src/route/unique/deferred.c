/*
 * deferred.c
 *	  Keep the keys that may have a rival until their constraint is due.
 *
 * As on one server, a key that meets no rival when it is written is done with:
 * any later writer will meet it.  The others are checked again after their
 * statement's triggers, at SET CONSTRAINTS, or at the commit.  PostgreSQL keeps
 * the effect of SET CONSTRAINTS to itself, so this file follows it too.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_constraint.h"
#include "executor/executor.h"
#include "port/pg_bitutils.h"
#include "tcop/utility.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/watch.h"
#include "route/unique/deferred.h"

typedef struct Suspects
{
	TippyKeyRun run;
	int depth; /* that of the statement that wrote them */
	SubTransactionId made_in;
	SubTransactionId checked_in;
} Suspects;

/* What one SET CONSTRAINTS said of one constraint, or with InvalidOid of all. */
typedef struct Setting
{
	Oid constraint;
	bool deferred;
	SubTransactionId made_in;
} Setting;

static ExecutorFinish_hook_type next_finish;
static ProcessUtility_hook_type next_utility;

/* Both last as long as the transaction. */
static List *suspects;
static List *settings;
static TippyWatch watch;

/* How many statements are firing their AFTER triggers. */
static int depth;

void
tippy_deferred_add(TippyKeyRun *run)
{
	MemoryContext caller;
	Suspects *entry;

	tippy_probe_sift(run);
	if (run->keys.len > 0)
	{
		caller = MemoryContextSwitchTo(TopTransactionContext);
		entry = palloc(sizeof(Suspects));
		*entry = (Suspects){*run, depth, GetCurrentSubTransactionId(), InvalidSubTransactionId};
		entry->run.keys.data = memcpy(palloc(run->keys.len), run->keys.data, run->keys.len);
		tippy_watch_arm(watch);
		suspects = lappend(suspects, entry);
		MemoryContextSwitchTo(caller);
	}
	pfree(run->keys.data);
}

static FormData_pg_constraint
read_constraint(Oid constraint)
{
	HeapTuple tuple = SearchSysCache1(CONSTROID, ObjectIdGetDatum(constraint));
	FormData_pg_constraint form;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for constraint %u", constraint);
	form = *(Form_pg_constraint) GETSTRUCT(tuple);
	ReleaseSysCache(tuple);
	return form;
}

/* What is said of a partitioned table's constraint holds for its partitions'. */
static bool
is_deferred(Oid constraint)
{
	for (int i = list_length(settings) - 1; i >= 0; i--)
	{
		const Setting *setting = list_nth(settings, i);
		Oid ancestor = constraint;

		while (OidIsValid(ancestor) && ancestor != setting->constraint)
			ancestor = read_constraint(ancestor).conparentid;
		if (ancestor == setting->constraint)
			return setting->deferred;
	}
	return read_constraint(constraint).condeferred;
}

/* An index that is gone, or was replaced by a rewrite, has nothing left to check. */
static void
check_suspects(int from_depth, bool deferred_too)
{
	for (int i = 0; i < list_length(suspects); i++)
	{
		Suspects *entry = list_nth(suspects, i);
		TippyKeyRun run = entry->run;
		Oid constraint;

		if (entry->checked_in != InvalidSubTransactionId || entry->depth < from_depth)
			continue;
		constraint = get_index_constraint(entry->run.index);
		if (!OidIsValid(constraint) || (!deferred_too && is_deferred(constraint)))
			continue;

		/* Nodes may have come or gone since. */
		if (pg_popcount64(run.nodes) > 1)
			run.nodes = tippy_map()->primaries;
		entry->checked_in = GetCurrentSubTransactionId();
		PushActiveSnapshot(GetTransactionSnapshot());
		tippy_probe_again(run);
		PopActiveSnapshot();
	}
}

static void
add_setting(Oid constraint, bool deferred)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	Setting *setting = palloc(sizeof(Setting));

	*setting = (Setting){constraint, deferred, GetCurrentSubTransactionId()};
	tippy_watch_arm(watch);
	settings = lappend(settings, setting);
	MemoryContextSwitchTo(caller);
}

/* A name means all its constraints in the first schema that has any. */
static void
set_named(const RangeVar *name, bool deferred)
{
	List *schemas =
		name->schemaname ? list_make1_oid(LookupExplicitNamespace(name->schemaname, false)) : fetch_search_path(true);
	Relation catalog = table_open(ConstraintRelationId, AccessShareLock);
	int before = list_length(settings);

	for (int i = 0; i < list_length(schemas) && list_length(settings) == before; i++)
	{
		ScanKeyData keys[2];
		SysScanDesc scan;
		HeapTuple tuple;

		ScanKeyInit(&keys[0], Anum_pg_constraint_conname, BTEqualStrategyNumber, F_NAMEEQ,
					CStringGetDatum(name->relname));
		ScanKeyInit(&keys[1], Anum_pg_constraint_connamespace, BTEqualStrategyNumber, F_OIDEQ,
					ObjectIdGetDatum(list_nth_oid(schemas, i)));
		scan = systable_beginscan(catalog, ConstraintNameNspIndexId, true, NULL, lengthof(keys), keys);
		while ((tuple = systable_getnext(scan)) != NULL)
			add_setting(((Form_pg_constraint) GETSTRUCT(tuple))->oid, deferred);
		systable_endscan(scan);
	}
	table_close(catalog, AccessShareLock);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	ConstraintsSetStmt *set =
		IsA(plan->utilityStmt, ConstraintsSetStmt) ? (ConstraintsSetStmt *) plan->utilityStmt : NULL;
	bool copies = IsA(plan->utilityStmt, CopyStmt);
	ListCell *cell;

	(next_utility ? next_utility : standard_ProcessUtility)(plan, text, read_only, context, params, environment, dest,
															completion);
	if (copies)
		check_suspects(depth, false);
	if (set == NULL || !tippy_in_cluster())
		return;

	if (set->constraints == NIL)
		add_setting(InvalidOid, set->deferred);
	foreach (cell, set->constraints)
		set_named(lfirst(cell), set->deferred);
	if (!set->deferred)
		check_suspects(depth, false);
}

/* The actions of foreign keys skip their triggers, and leave their keys to the outer statement. */
static void
finish_executor(QueryDesc *query)
{
	depth++;
	PG_TRY();
	{
		(next_finish ? next_finish : standard_ExecutorFinish)(query);
	}
	PG_FINALLY();
	{
		depth--;
	}
	PG_END_TRY();
	if (!(query->estate->es_top_eflags & EXEC_FLAG_SKIP_TRIGGERS))
		check_suspects(depth, false);
}

static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		check_suspects(0, true);
	suspects = NIL;
	settings = NIL;
}

/* Savepoints are numbered in order, so all from this one on are rolled back. */
static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	ListCell *cell;

	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	while (settings != NIL && ((Setting *) llast(settings))->made_in >= id)
		settings = list_delete_last(settings);
	while (suspects != NIL && ((Suspects *) llast(suspects))->made_in >= id)
		suspects = list_delete_last(suspects);
	foreach (cell, suspects)
		if (((Suspects *) lfirst(cell))->checked_in >= id)
			((Suspects *) lfirst(cell))->checked_in = InvalidSubTransactionId;
}

void
tippy_deferred_init(void)
{
	next_finish = ExecutorFinish_hook;
	ExecutorFinish_hook = finish_executor;
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;

	/* The callback that is registered last runs first: this one before the commit's. */
	tippy_watch_events(&watch, on_transaction_event);
	RegisterSubXactCallback(on_savepoint_event, NULL);
}
