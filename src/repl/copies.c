/*
 * copies.c
 *	  Write copies and their index entries.
 *
 * The primary has run the triggers and checked the constraints, so none of that
 * happens here, and nothing that another row holds can make a change fail.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/compat.h"
#include "repl/copies.h"
#include "repl/state.h"

#define TOUCHED_BITS 65536
#define RUN_ROWS 256
#define RUN_BYTES (128 * 1024)

/* Inserts into the table in use that have yet to be written. */
typedef struct Run
{
	int count;
	Size bytes;
	uint64 clock; /* the highest */
	TippyRowId ids[RUN_ROWS];
	TupleTableSlot *rows[RUN_ROWS];
} Run;

static TippyNodeId source_id;
static Oid own_user;
static List *open_tables;
static TippyCopies *in_use;
static int settings_level;
static Run run;

/*
 * A filter of the rows changed by the current command.  A new command for each
 * change would cost a combo command id for each, and those are kept in memory.
 */
static uint8 touched[TOUCHED_BITS / BITS_PER_BYTE];

static void write_run(void);

void
tippy_copies_init(TippyNodeId source)
{
	source_id = source;
	own_user = GetUserId();
}

/*
 * The fence keeps out all that a guest's weaker lock does not: nobody else can
 * build an index, and the fence's holder waits for its guests before it goes on.
 */
static bool
try_lock_as_guest(Oid relid)
{
	LOCKTAG guests = tippy_repl_lock_tag(TIPPY_LOCK_GUEST, relid);
	LOCKTAG admission = tippy_repl_lock_tag(TIPPY_LOCK_ADMITTED, relid);

	if (LockAcquire(&guests, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	if (LockAcquire(&admission, ShareLock, false, true) != LOCKACQUIRE_NOT_AVAIL)
		LockRelease(&admission, ShareLock, false);
	else if (ConditionalLockRelationOid(relid, RowShareLock))
		return true;

	LockRelease(&guests, ShareLock, false);
	return false;
}

bool
tippy_copies_try_lock(Oid relid, bool as_guest)
{
	LOCKTAG guests = tippy_repl_lock_tag(TIPPY_LOCK_GUEST, relid);

	return tippy_lock_held_by_me(&guests, ShareLock) || ConditionalLockRelationOid(relid, RowExclusiveLock) ||
		   (as_guest && try_lock_as_guest(relid));
}

/* Make the earlier changes, and any rewrite that we have waited for, visible. */
static void
next_command(void)
{
	CommandCounterIncrement();
	if (ActiveSnapshotSet())
		PopActiveSnapshot();
	PushActiveSnapshot(GetTransactionSnapshot());
	memset(touched, 0, sizeof(touched));
}

/* The caller has locked the table. */
TippyCopies *
tippy_copies_open(Oid relid)
{
	MemoryContext caller;
	TippyCopies *table;
	ListCell *cell;

	foreach (cell, open_tables)
		if (RelationGetRelid(((TippyCopies *) lfirst(cell))->rel) == relid)
			return lfirst(cell);

	next_command();
	caller = MemoryContextSwitchTo(TopTransactionContext);
	table = palloc0(sizeof(TippyCopies));
	table->rel = table_open(relid, NoLock);
	initStringInfo(&table->description);
	tippy_describe_table(&table->description, table->rel);
	tippy_columns_init(&table->columns, table->rel);
	table->row = table_slot_create(table->rel, NULL);
	table->old = table_slot_create(table->rel, NULL);
	table->executor = CreateExecutorState();
	table->indexes = makeNode(ResultRelInfo);
	InitResultRelInfo(table->indexes, table->rel, 0, NULL, 0);
	tippy_copies_use(table);
	ExecOpenIndices(table->indexes, false);
	open_tables = lappend(open_tables, table);
	MemoryContextSwitchTo(caller);
	return table;
}

TippyCopies *
tippy_copies_described(const StringInfoData *description)
{
	ListCell *cell;

	foreach (cell, open_tables)
	{
		TippyCopies *table = lfirst(cell);

		if (table->description.len == description->len &&
			memcmp(table->description.data, description->data, description->len) == 0)
			return table;
	}
	return NULL;
}

/* Settings that one owner's code has changed do not reach the next. */
static void
stop_using(void)
{
	if (in_use == NULL)
		return;
	write_run();
	AtEOXact_GUC(false, settings_level);
	SetUserIdAndSecContext(own_user, 0);
	in_use = NULL;
}

void
tippy_copies_use(TippyCopies *table)
{
	if (in_use == table)
		return;
	stop_using();
	SetUserIdAndSecContext(table->rel->rd_rel->relowner, SECURITY_RESTRICTED_OPERATION);
	settings_level = NewGUCNestLevel();
	in_use = table;
}

void
tippy_copies_close(void)
{
	ListCell *cell;

	stop_using();
	foreach (cell, open_tables)
	{
		TippyCopies *table = lfirst(cell);
		ListCell *spare;

		foreach (spare, table->spare_rows)
			ExecDropSingleTupleTableSlot(lfirst(spare));
		ExecDropSingleTupleTableSlot(table->row);
		ExecDropSingleTupleTableSlot(table->old);
		ExecCloseIndices(table->indexes);
		FreeExecutorState(table->executor);
		table_close(table->rel, NoLock);
	}
	if (ActiveSnapshotSet())
		PopActiveSnapshot();
	tippy_copies_forget();
}

void
tippy_copies_forget(void)
{
	open_tables = NIL;
	run.count = 0;
	in_use = NULL;
}

/* Note that a row is about to be changed, and return whether it may have been by this command. */
static bool
touch(TippyCopies *table, const TippyRowId *id)
{
	uint32 bit = hash_bytes((const unsigned char *) id, sizeof(*id)) % TOUCHED_BITS;
	uint8 mask = 1 << (bit % BITS_PER_BYTE);
	bool before = touched[bit / BITS_PER_BYTE] & mask;

	if (tippy_row_primary(&id->key) != source_id)
		ereport(ERROR, (errcode(ERRCODE_DATA_EXCEPTION),
						errmsg("the log changes a row of table \"%s\" that belongs to another node",
							   RelationGetRelationName(table->rel))));
	touched[bit / BITS_PER_BYTE] |= mask;
	return before;
}

static void
index_row(TippyCopies *table, TupleTableSlot *row)
{
	ExprContext *expressions = GetPerTupleExprContext(table->executor);

	expressions->ecxt_scantuple = row;
	for (int i = 0; i < table->indexes->ri_NumIndices; i++)
	{
		IndexInfo *index = table->indexes->ri_IndexRelationInfo[i];
		Datum values[INDEX_MAX_KEYS];
		bool nulls[INDEX_MAX_KEYS];

		if (!index->ii_ReadyForInserts)
			continue;
		if (index->ii_Predicate != NIL && index->ii_PredicateState == NULL)
			index->ii_PredicateState = ExecPrepareQual(index->ii_Predicate, table->executor);
		if (!ExecQual(index->ii_PredicateState, expressions))
			continue;

		FormIndexDatum(index, row, table->executor, values, nulls);
		(void) index_insert(table->indexes->ri_IndexRelationDescs[i], values, nulls, &row->tts_tid, table->rel,
							UNIQUE_CHECK_NO, false, index);
	}
	ResetPerTupleExprContext(table->executor);
}

static void
write_run(void)
{
	MemoryContext caller;

	if (run.count == 0)
		return;
	for (int i = 0; i < run.count; i++)
		(void) touch(in_use, &run.ids[i]);
	tippy_copy_insert_many(in_use->rel, run.ids, run.clock, run.rows, run.count);

	for (int i = 0; i < run.count; i++)
	{
		index_row(in_use, run.rows[i]);
		caller = MemoryContextSwitchTo(TopTransactionContext);
		in_use->spare_rows = lappend(in_use->spare_rows, ExecClearTuple(run.rows[i]));
		MemoryContextSwitchTo(caller);
	}
	run.count = 0;
}

bool
tippy_copies_find(TippyCopies *table, const TippyRowId *id, bool missing_ok)
{
	bool found;

	write_run();
	if (touch(table, id))
	{
		next_command();
		(void) touch(table, id);
	}
	found = tippy_copy_find(table->rel, id, GetActiveSnapshot(), table->old);
	if (!found && !missing_ok)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED), errmsg("the copy of table \"%s\" lacks a row that the log changes",
														 RelationGetRelationName(table->rel))));
	return found;
}

void
tippy_copies_insert(TippyCopies *table, const TippyRowId *id, uint64 clock)
{
	Assert(table == in_use);
	if (run.count == 0)
		run.clock = run.bytes = 0;
	run.bytes += ExecFetchSlotHeapTuple(table->row, true, NULL)->t_len;
	run.clock = Max(run.clock, clock);
	run.ids[run.count] = *id;
	run.rows[run.count++] = table->row;
	if (run.count == RUN_ROWS || run.bytes >= RUN_BYTES)
		write_run();

	if (table->spare_rows != NIL)
	{
		table->row = llast(table->spare_rows);
		table->spare_rows = list_delete_last(table->spare_rows);
	}
	else
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

		table->row = table_slot_create(table->rel, NULL);
		MemoryContextSwitchTo(caller);
	}
}

void
tippy_copies_update(TippyCopies *table, const TippyRowId *id, uint64 clock)
{
	bool update_indexes;

	(void) touch(table, id);
	tippy_copy_update(table->rel, table->old, id, clock, table->row, &update_indexes);
	if (update_indexes)
		index_row(table, table->row);
}

void
tippy_copies_delete(TippyCopies *table)
{
	tippy_copy_delete(table->rel, table->old);
}

bool
tippy_copies_clear(TippyCopies *table, uint64 limit)
{
	TableScanDesc scan;
	uint64 deleted = 0;

	write_run();
	next_command();
	scan = tippy_beginscan_all(table->rel, GetActiveSnapshot());
	while (deleted < limit && table_scan_getnextslot(scan, ForwardScanDirection, table->old))
	{
		TippyRowId id;
		uint64 clock;

		CHECK_FOR_INTERRUPTS();
		tippy_slot_identity(table->old, &id, &clock);
		if (tippy_row_primary(&id.key) == source_id)
		{
			tippy_copy_delete(table->rel, table->old);
			deleted++;
		}
	}
	ExecClearTuple(table->old);
	table_endscan(scan);
	next_command();
	return deleted < limit;
}
