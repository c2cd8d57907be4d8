/*
 * convert.c
 *	  Bring a table of this node's into the cluster, rows and all.
 *
 * A foreign key or a parent cannot link a shared table to one that is not, so
 * all the tables that are so linked to it come along. 
 *
 * Rows stay on this node, unless a column of type tippy.key may say otherwise.
 * Then they are set aside, and stored again once the table is shared, each at its
 * home.  No trigger or constraint sees that, since no row changes.
 */
#include "postgres.h"

#include "access/heaptoast.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/tablecmds.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"

#include "am/am.h"
#include "common/compat.h"
#include "ddl/internal.h"
#include "repl/repl.h"
#include "route/rows/far.h"
#include "route/unique/unique.h"

typedef struct Luggage
{
	Oid relid;
	Tuplestorestate *rows; /* NULL if they stay in the table */
} Luggage;

/* Lock and return a table and all its relatives that are not yet shared, the table first. */
static List *
lock_family(Oid relid)
{
	List *family = list_make1_oid(relid);
	List *tables = NIL;

	for (int i = 0; i < list_length(family); i++)
	{
		ObjectAddress *table = tippy_object(RelationRelationId, list_nth_oid(family, i));

		if (i > 0 && tippy_object_is_shared(table))
			continue;
		tippy_check_owner(table);
		LockRelationOid(table->objectId, AccessExclusiveLock);
		if (!tippy_object_exists(table))
			continue;
		tables = lappend(tables, table);
		family =
			list_concat_unique_oid(family, tippy_sql_oids("SELECT tippy.key_partners($1, '') UNION "
														  "SELECT inhparent FROM pg_inherits WHERE inhrelid = $1 UNION "
														  "SELECT inhrelid FROM pg_inherits WHERE inhparent = $1",
														  table->objectId, NULL));
	}
	return tables;
}

/* Move a table's rows to a temporary file, with their large values. */
static Tuplestorestate *
take_rows(Relation rel)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy row", ALLOCSET_DEFAULT_SIZES);
	Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TableScanDesc scan;

	CheckTableNotInUse(rel, "ALTER TABLE");
	scan = table_beginscan(rel, snapshot, 0, NULL);
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);
		HeapTuple tuple;

		CHECK_FOR_INTERRUPTS();
		slot_getallattrs(row);
		tuple = heap_form_tuple(RelationGetDescr(rel), row->tts_values, row->tts_isnull);
		tuplestore_puttuple(rows,
							HeapTupleHasExternal(tuple) ? toast_flatten_tuple(tuple, RelationGetDescr(rel)) : tuple);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
	MemoryContextDelete(scratch);

	/* The conversion replaces the indexes and the TOAST table. */
	tippy_relation_set_new_file(rel);
	return rows;
}

static Luggage *
pack(Oid relid)
{
	Luggage *luggage = palloc(sizeof(Luggage));
	Relation rel = table_open(relid, NoLock);

	*luggage = (Luggage){relid, tippy_home_column(rel) != InvalidAttrNumber ? take_rows(rel) : NULL};
	table_close(rel, NoLock);
	return luggage;
}

static void
store_rows(Relation rel, Tuplestorestate *rows)
{
	EState *estate = CreateExecutorState();
	ResultRelInfo *target = makeNode(ResultRelInfo);
	TupleTableSlot *stored = MakeSingleTupleTableSlot(RelationGetDescr(rel), &TTSOpsMinimalTuple);
	TupleTableSlot *row = table_slot_create(rel, NULL);
	CommandId command = GetCurrentCommandId(true);

	InitResultRelInfo(target, rel, 0, NULL, 0);
	ExecOpenIndices(target, false);
	while (tuplestore_gettupleslot(rows, true, false, stored))
	{
		MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(estate));

		CHECK_FOR_INTERRUPTS();
		table_tuple_insert(rel, ExecCopySlot(row, stored), command, 0, NULL);
		(void) tippy_insert_index_tuples(target, row, estate, TU_All);
		MemoryContextSwitchTo(caller);
		ResetPerTupleExprContext(estate);
	}
	tippy_far_flush();
	ExecCloseIndices(target);
	ExecDropSingleTupleTableSlot(row);
	ExecDropSingleTupleTableSlot(stored);
	FreeExecutorState(estate);
}

/* Like a rewrite, this runs the indexes' expressions as their owner. */
static void
return_rows(Relation rel, Tuplestorestate *rows)
{
	TippyUniqueScope unique;
	TippyRoleScope scope;
	StringInfoData keys;

	tippy_become_owner(&scope, rel->rd_rel->relowner);
	PushActiveSnapshot(GetLatestSnapshot());
	tippy_unique_enter(&unique, TIPPY_UNIQUE_CHECK);
	PG_TRY();
	{
		store_rows(rel, rows);
	}
	PG_FINALLY();
	{
		tippy_unique_leave(&unique);
	}
	PG_END_TRY();

	/* These are all the table's rows, and its indexes have had them together. */
	initStringInfo(&keys);
	while (tippy_unique_take_keys(&unique, &keys))
		CHECK_FOR_INTERRUPTS();

	PopActiveSnapshot();
	tippy_scope_end(&scope);
	tuplestore_end(rows);
}

static void
unpack(const Luggage *luggage)
{
	Relation rel = table_open(luggage->relid, NoLock);

	if (luggage->rows != NULL)
		return_rows(rel, luggage->rows);
	else
	{
		tippy_locate_rows(rel);
		tippy_repl_resend_table(luggage->relid);
	}
	table_close(rel, NoLock);
	CommandCounterIncrement();
}

/* Run those of a statement's commands that set the access method, or else the others. */
static void
run_part(const TippyUtility *utility, bool method)
{
	TippyUtility part = *utility;
	TippyEffects effects = {0};
	AlterTableStmt *statement;
	ListCell *cell;

	part.statement = copyObject(utility->statement);
	statement = castNode(AlterTableStmt, part.statement->utilityStmt);
	foreach (cell, statement->cmds)
		if ((lfirst_node(AlterTableCmd, cell)->subtype == AT_SetAccessMethod) != method)
			statement->cmds = foreach_delete_current(statement->cmds, cell);
	if (statement->cmds != NIL)
		tippy_run_watched(&part, method ? TIPPY_WATCH_COLLECT : TIPPY_WATCH_REFUSE, &effects);
}

static bool
holds_rows(Oid relid)
{
	char kind = get_rel_relkind(relid);

	if (get_rel_persistence(relid) == RELPERSISTENCE_UNLOGGED)
		tippy_check_table(relid);
	if (kind == RELKIND_FOREIGN_TABLE || get_rel_persistence(relid) == RELPERSISTENCE_TEMP)
		tippy_refuse_mixed_family();
	return kind == RELKIND_RELATION;
}

void
tippy_convert(const TippyUtility *utility, const TippyDdl *ddl)
{
	AlterTableStmt *statement = castNode(AlterTableStmt, utility->statement->utilityStmt);
	Oid first = RangeVarGetRelid(statement->relation, AccessExclusiveLock, false);
	List *luggage = NIL;
	List *tables;
	ListCell *cell;

	run_part(utility, false);
	tables = lock_family(first);
	foreach (cell, tables)
		if (holds_rows(((ObjectAddress *) lfirst(cell))->objectId))
			luggage = lappend(luggage, pack(((ObjectAddress *) lfirst(cell))->objectId));

	foreach (cell, luggage)
	{
		Oid relid = ((Luggage *) lfirst(cell))->relid;

		if (relid == first)
			continue;
		ereport(NOTICE,
				(errmsg("table %s becomes a tippy table too", tippy_qualified_name(relid)),
				 errdetail("Foreign keys, partitioning or inheritance link it to %s.", tippy_qualified_name(first))));
		tippy_sql_run(psprintf("ALTER TABLE %s SET ACCESS METHOD tippy", tippy_qualified_name(relid)));
	}
	run_part(utility, true);

	tippy_share(tables, ddl);
	foreach (cell, tables)
		tippy_note_fenced(((ObjectAddress *) lfirst(cell))->objectId, AccessExclusiveLock);
	foreach (cell, luggage)
		unpack(lfirst(cell));
}
