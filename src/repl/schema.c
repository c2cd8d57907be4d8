/*
 * schema.c
 *	  Replication's part in a schema change.
 *
 * Every node changes its own tables, copies included, so a table's rows in a log
 * must be applied either all before the change or all after it.  Those written
 * earlier are drained behind a fence (drain.c).  Those written later wait at a marker.
 * Those of the changing transaction itself are applied after the change; if
 * they were written for an earlier shape of the table, it is sent whole instead.
 *
 * Markers and resent tables reach the decoder as rows of tippy.log_outbox, which
 * are deleted at once.  Unlike a logical message, which any role may emit, such
 * a row needs a privilege.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_enum.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/catcache.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "am/am.h"
#include "common/compat.h"
#include "repl/handover.h"
#include "repl/repl.h"
#include "repl/state.h"

#define OUTBOX "log_outbox"

/* A table that this transaction has written to.  Each mark goes with its subtransaction. */
typedef struct WrittenTable
{
	Oid relid;
	Oid storage;
	StringInfoData shape;
	SubTransactionId written_in;
	SubTransactionId outdated_in; /* invalid unless it must be resent */
} WrittenTable;

typedef struct SchemaVersion
{
	int64 number;
	TransactionId changed_by;
	ItemPointerData tid;
} SchemaVersion;

/* All of these are the transaction's. */
static List *written;
static Oid last_written;
static bool marked;

static Relation
open_own_table(const char *name, LOCKMODE mode)
{
	return table_openrv(makeRangeVar("tippy", pstrdup(name), -1), mode);
}

bool
tippy_is_outbox(Relation rel)
{
	return strcmp(RelationGetRelationName(rel), OUTBOX) == 0 &&
		   RelationGetNamespace(rel) == get_namespace_oid("tippy", true);
}

/* Have the decoder supersede a table, or pass on the operations in a frame. */
static void
post(Oid superseded, const TippyFrame *frame)
{
	Relation outbox = open_own_table(OUTBOX, RowExclusiveLock);
	text *operations = cstring_to_text_with_len(frame ? TippyFramePayload(frame) : "", frame ? (int) frame->length : 0);
	Datum values[] = {ObjectIdGetDatum(superseded), PointerGetDatum(operations)};
	bool nulls[] = {false, false};
	HeapTuple tuple = heap_form_tuple(RelationGetDescr(outbox), values, nulls);

	/* TOAST needs a snapshot, and a transaction that is committing has none. */
	PushActiveSnapshot(GetTransactionSnapshot());
	simple_heap_insert(outbox, tuple);
	CommandCounterIncrement();
	simple_heap_delete(outbox, &tuple->t_self);
	PopActiveSnapshot();

	heap_freetuple(tuple);
	pfree(operations);
	table_close(outbox, NoLock);
}

static void
post_frame(const TippyFrame *frame)
{
	post(InvalidOid, frame);
}

/* Add what the text of a type's values depends on: enums' labels, and composites' fields. */
static void
describe_type(StringInfo out, Oid type)
{
	Oid element;

	check_stack_depth();
	type = getBaseType(type);
	if (type < FirstNormalObjectId)
		return;

	if (OidIsValid(element = get_element_type(type)))
		describe_type(out, element);
	else if (type_is_enum(type))
	{
		CatCList *labels = SearchSysCacheList1(ENUMTYPOIDNAME, ObjectIdGetDatum(type));

		for (int i = 0; i < labels->n_members; i++)
		{
			Form_pg_enum label = (Form_pg_enum) GETSTRUCT(&labels->members[i]->tuple);

			appendStringInfo(out, "%u=%s,", label->oid, NameStr(label->enumlabel));
		}
		ReleaseSysCacheList(labels);
	}
	else if (type_is_rowtype(type))
	{
		TupleDesc fields = lookup_rowtype_tupdesc(type, -1);

		for (int i = 0; i < fields->natts; i++)
			if (!TupleDescAttr(fields, i)->attisdropped)
			{
				appendStringInfo(out, "%d:", i);
				describe_type(out, TupleDescAttr(fields, i)->atttypid);
			}
		ReleaseTupleDesc(fields);
	}
}

/* All that decides how the table's rows look in the log. */
static void
describe_shape(StringInfo out, Relation rel)
{
	tippy_describe_table(out, rel);
	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
		if (!TupleDescAttr(RelationGetDescr(rel), i)->attisdropped)
			describe_type(out, TupleDescAttr(RelationGetDescr(rel), i)->atttypid);
}

static WrittenTable *
remember_table(Relation rel)
{
	MemoryContext caller;
	WrittenTable *table;
	ListCell *cell;

	foreach (cell, written)
		if (((WrittenTable *) lfirst(cell))->relid == RelationGetRelid(rel))
			return lfirst(cell);

	caller = MemoryContextSwitchTo(TopTransactionContext);
	table = palloc0(sizeof(WrittenTable));
	table->relid = RelationGetRelid(rel);
	table->storage = rel->rd_rel->relfilenode;
	table->written_in = GetCurrentSubTransactionId();
	initStringInfo(&table->shape);
	describe_shape(&table->shape, rel);
	tippy_watch_arm(tippy_commit_watch);
	written = lappend(written, table);
	MemoryContextSwitchTo(caller);
	return table;
}

void
tippy_schema_note_write(Relation rel)
{
	if (RelationGetRelid(rel) != last_written)
		last_written = remember_table(rel)->relid;
}

static void
outdate(WrittenTable *table)
{
	if (table->outdated_in == InvalidSubTransactionId)
		table->outdated_in = GetCurrentSubTransactionId();
}

void
tippy_repl_resend_table(Oid relid)
{
	Relation rel = table_open(relid, AccessShareLock);

	outdate(remember_table(rel));
	table_close(rel, NoLock);
}

/* Find the tables that have been dropped, renamed, altered or rewritten since they were written to. */
static void
find_outdated_tables(void)
{
	StringInfoData shape;
	ListCell *cell;

	initStringInfo(&shape);
	foreach (cell, written)
	{
		WrittenTable *table = lfirst(cell);
		Relation rel = try_relation_open(table->relid, AccessShareLock);

		resetStringInfo(&shape);
		if (rel != NULL)
			describe_shape(&shape, rel);
		if (rel == NULL || rel->rd_rel->relfilenode != table->storage || shape.len != table->shape.len ||
			memcmp(shape.data, table->shape.data, shape.len) != 0)
			outdate(table);
		if (rel != NULL)
			relation_close(rel, NoLock);
	}
	pfree(shape.data);
}

static void
resend(Oid relid)
{
	Relation rel = try_relation_open(relid, AccessShareLock);

	post(relid, NULL);
	if (rel == NULL)
		return;

	if (tippy_is_shared_table(rel))
	{
		Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
		TippyEntryWriter writer;

		PushActiveSnapshot(snapshot);
		tippy_entry_init(&writer, post_frame);
		tippy_entry_put_rows(&writer, rel, snapshot, true);
		tippy_entry_end(&writer);
		PopActiveSnapshot();
		UnregisterSnapshot(snapshot);
	}
	relation_close(rel, NoLock);
}

/* Lock the newest version of a row, so that no change of it comes before ours in the log.  False if it is gone. */
static bool
lock_row(Relation rel, const TippyRowId *id, TupleTableSlot *slot)
{
	for (;;)
	{
		Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
		bool found = tippy_copy_find(rel, id, snapshot, slot);
		ItemPointerData tid = slot->tts_tid;
		TM_FailureData failure;
		bool settled = !found || table_tuple_lock(rel, &tid, snapshot, slot, GetCurrentCommandId(true), LockTupleShare,
												  LockWaitBlock, 0, &failure) == TM_Ok;

		UnregisterSnapshot(snapshot);
		if (settled)
			return found;
		CHECK_FOR_INTERRUPTS();
	}
}

void
tippy_repl_resend_rows(Relation rel, const TippyRowId *ids, int count)
{
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TippyEntryWriter writer;
	TippyColumns columns;

	tippy_cluster_wait_open();
	tippy_commit_note_entry();
	tippy_columns_init(&columns, rel);
	tippy_entry_init(&writer, post_frame);
	tippy_entry_put_table(&writer, TIPPY_BULK_TABLE, rel);
	for (const TippyRowId *id = ids; id < ids + count; id++)
	{
		TippyRowId found;
		uint64 clock;

		if (tippy_row_primary(&id->key) != tippy_map()->self)
			continue;
		tippy_entry_put_erase(&writer, TIPPY_BULK_TABLE, id);
		if (!lock_row(rel, id, slot))
			continue;
		tippy_slot_identity(slot, &found, &clock);
		slot_getallattrs(slot);
		tippy_entry_put_row(&writer, TIPPY_BULK_TABLE, &columns, NULL, id, clock, slot->tts_values, slot->tts_isnull);
	}
	tippy_entry_end(&writer);
	ExecDropSingleTupleTableSlot(slot);
}

/* Resend the tables that need it, and return the set of them. */
uint64
tippy_schema_before_commit(void)
{
	uint64 tables = 0;
	ListCell *cell;

	foreach (cell, written)
	{
		WrittenTable *table = lfirst(cell);

		if (table->outdated_in != InvalidSubTransactionId)
		{
			resend(table->relid);
			tables |= tippy_table_bit(table->relid);
		}
	}

	/* Nothing else would wake the decoder for a marker. */
	return marked ? tables | tippy_table_bit(InvalidOid) : tables;
}

/* Subtransactions are numbered in order, so the later ones are the aborted one's children. */
void
tippy_schema_end_subtransaction(SubTransactionId aborted)
{
	ListCell *cell;

	foreach (cell, written)
	{
		WrittenTable *table = lfirst(cell);

		if (table->written_in >= aborted)
		{
			written = foreach_delete_current(written, cell);
			pfree(table->shape.data);
			pfree(table);
		}
		else if (table->outdated_in >= aborted)
			table->outdated_in = InvalidSubTransactionId;
	}
	last_written = InvalidOid;
}

void
tippy_schema_end_transaction(void)
{
	written = NIL;
	last_written = InvalidOid;
	marked = false;
}

static SchemaVersion
read_version(Relation rel, Snapshot snapshot)
{
	TableScanDesc scan = table_beginscan(rel, snapshot = RegisterSnapshot(snapshot), 0, NULL);
	HeapTuple tuple = heap_getnext(scan, ForwardScanDirection);
	SchemaVersion version;
	bool isnull;

	if (tuple == NULL)
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("tippy.schema_version has lost its row")));
	version.number = DatumGetInt64(heap_getattr(tuple, 1, RelationGetDescr(rel), &isnull));
	version.changed_by = DatumGetTransactionId(heap_getattr(tuple, 2, RelationGetDescr(rel), &isnull));
	version.tid = tuple->t_self;

	/* An id that old may have wrapped around. */
	if (HeapTupleHeaderXminFrozen(tuple->t_data))
		version.changed_by = InvalidTransactionId;

	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	return version;
}

static SchemaVersion
version_at(Snapshot snapshot)
{
	Relation rel = open_own_table("schema_version", AccessShareLock);
	SchemaVersion version = read_version(rel, snapshot ? snapshot : GetLatestSnapshot());

	table_close(rel, AccessShareLock);
	return version;
}

int64
tippy_schema_version_at(Snapshot snapshot)
{
	return version_at(snapshot).number;
}

int64
tippy_repl_schema_version(void)
{
	return version_at(NULL).number;
}

/* If this returns true, the caller's catalog caches show that version or a later one. */
bool
tippy_schema_has_reached(int64 number)
{
	SchemaVersion version = version_at(NULL);

	if (version.number < number)
		return false;

	/* A commit is visible before it has sent its invalidations, but holds its lock till then. */
	if (version.number == number && TransactionIdIsNormal(version.changed_by) &&
		!TransactionIdIsCurrentTransactionId(version.changed_by) && !tippy_xact_lock_is_free(version.changed_by))
		return false;

	AcceptInvalidationMessages();
	InvalidateCatalogSnapshot();
	return true;
}

/* Set the version, or, given NULL, make it this transaction's own.  Returns it. */
static int64
write_version(const int64 *number)
{
	Relation rel = open_own_table("schema_version", ExclusiveLock);
	SchemaVersion version = read_version(rel, GetLatestSnapshot());
	TransactionId xid = GetTopTransactionId();

	if (number != NULL || !marked || version.changed_by != xid)
	{
		Datum values[2];
		bool nulls[] = {false, false};

		version.number = number != NULL ? *number : version.number + 1;
		values[0] = Int64GetDatum(version.number);
		values[1] = TransactionIdGetDatum(xid);
		tippy_simple_heap_update(rel, &version.tid, heap_form_tuple(RelationGetDescr(rel), values, nulls));
		CommandCounterIncrement();
	}
	table_close(rel, NoLock);
	return version.number;
}

void
tippy_repl_set_schema_version(int64 version)
{
	(void) write_version(&version);
}

void
tippy_repl_mark_schema_change(void)
{
	TippyEntryWriter writer;
	int64 version;

	CommandCounterIncrement();
	find_outdated_tables();
	version = write_version(NULL);
	tippy_watch_arm(tippy_commit_watch);
	marked = true;

	tippy_entry_init(&writer, post_frame);
	tippy_entry_put_marker(&writer, version, tippy_drained_followers());
	tippy_entry_end(&writer);
	pfree(writer.buffer);
	MemoryContextDelete(writer.row_context);
}
