/*
 * unique.c
 *	  Gather the keys of unique and exclusion constraints that a statement
 *	  writes, for probe.c to check.
 *
 * An index that contains the home column needs nothing more than its local
 * check, if the row follows that column: its rivals would be here too.  For any
 * other key the row is inserted first, and the other primaries are probed
 * afterwards.  Of two racing writers, at least one so finds the other.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "common/spool.h"
#include "keys/home.h"
#include "route/access/destination.h"
#include "route/unique/deferred.h"
#include "route/unique/probe.h"
#include "route/unique/rival.h"
#include "route/unique/unique.h"

#define RUN_SIZE (256 * 1024)
#define REQUEST_SIZE (4 * 1024 * 1024)

/* One index, and its keys that are not yet in the spool. */
typedef struct IndexKeys
{
	Oid table;
	Oid index;
	TippyRunKind kind;
	TippyKeyForm *form;
	bool is_primary;
	StringInfoData start; /* of its runs */
	TippyNodeSet nodes;
	StringInfoData values;
} IndexKeys;

typedef struct TippyNewKeys
{
	EState *estate; /* its context holds all this */
	List *tables;	/* those whose indexes are listed */
	List *indexes;
	TippySpool *runs; /* in the form that probe.h describes; NULL if none */
	bool gathered;
	bytea *trusted; /* see tippy_unique_trust() */
} TippyNewKeys;

bool tippy_unique_ignores_rows;

static TippyUniqueScope *innermost;

void
tippy_unique_enter(TippyUniqueScope *scope, TippyUniqueMode mode)
{
	*scope = (TippyUniqueScope){innermost, mode, CurrentMemoryContext, CurrentResourceOwner, NULL};
	if (innermost == NULL || innermost->mode != TIPPY_UNIQUE_COLLECT)
		innermost = scope;
}

void
tippy_unique_leave(TippyUniqueScope *scope)
{
	innermost = scope->outer;
}

static TippyNewKeys *
keys_of_innermost(void)
{
	if (innermost == NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot check a unique key across nodes outside a statement"),
						errhint("Write to the table with INSERT, UPDATE or COPY.")));
	if (innermost->keys == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(innermost->parent);
		EState *estate = CreateExecutorState();

		innermost->keys = MemoryContextAllocZero(estate->es_query_cxt, sizeof(TippyNewKeys));
		innermost->keys->estate = estate;
		MemoryContextSwitchTo(caller);
	}
	return innermost->keys;
}

static void
add_run(TippyUniqueScope *scope, const StringInfoData *run)
{
	if (scope->keys->runs == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(scope->keys->estate->es_query_cxt);
		ResourceOwner owner = CurrentResourceOwner;

		CurrentResourceOwner = scope->owner;
		scope->keys->runs = tippy_spool_create();
		CurrentResourceOwner = owner;
		MemoryContextSwitchTo(caller);
	}
	tippy_spool_put(scope->keys->runs, run);
}

static void
end_run(TippyUniqueScope *scope, IndexKeys *index)
{
	StringInfoData run;

	if (index->values.len == 0)
		return;
	initStringInfo(&run);
	pq_sendbytes(&run, index->start.data, index->start.len);
	pq_sendint64(&run, index->nodes);
	pq_sendbytes(&run, index->values.data, index->values.len);
	add_run(scope, &run);
	pfree(run.data);
	resetStringInfo(&index->values);
	index->nodes = 0;
}

void
tippy_unique_adopt_keys(const StringInfoData *keys)
{
	(void) keys_of_innermost();
	add_run(innermost, keys);
}

/* Must the keys of plain writes be looked for on other nodes, unless their home value rules that out? */
static bool
is_checked(Relation rel, Relation index)
{
	return tippy_index_constrains(index) && (!index->rd_index->indimmediate || !tippy_index_is_random(rel, index));
}

static IndexKeys *
add_index(TippyNewKeys *keys, Relation rel, Relation index, TippyRunKind kind)
{
	MemoryContext caller = MemoryContextSwitchTo(keys->estate->es_query_cxt);
	IndexKeys *entry = palloc(sizeof(IndexKeys));

	*entry =
		(IndexKeys){RelationGetRelid(rel), RelationGetRelid(index), kind, tippy_key_form(rel, index, keys->estate)};
	entry->is_primary = index->rd_index->indisprimary;
	initStringInfo(&entry->start);
	tippy_run_put_start(&entry->start, kind, entry->index);
	initStringInfo(&entry->values);
	keys->indexes = lappend(keys->indexes, entry);
	MemoryContextSwitchTo(caller);
	return entry;
}

static void
list_indexes(TippyNewKeys *keys, Relation rel)
{
	MemoryContext caller = MemoryContextSwitchTo(keys->estate->es_query_cxt);
	ListCell *cell;

	foreach (cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		if (is_checked(rel, index) && index->rd_index->indisvalid)
			add_index(keys, rel, index, index->rd_index->indimmediate ? TIPPY_RUN_IMMEDIATE : TIPPY_RUN_DEFERRABLE);
		else if (is_checked(rel, index) && index->rd_index->indisready && index->rd_index->indimmediate)
			add_index(keys, rel, index, TIPPY_RUN_UNFINISHED);
		index_close(index, NoLock);
	}
	keys->tables = lappend_oid(keys->tables, RelationGetRelid(rel));
	MemoryContextSwitchTo(caller);
}

static void
forget_trusted(TippyNewKeys *keys)
{
	if (keys->trusted != NULL)
		pfree(keys->trusted);
	keys->trusted = NULL;
}

void
tippy_unique_trust(const bytea *key)
{
	if (innermost == NULL)
		return;
	forget_trusted(keys_of_innermost());
	innermost->keys->trusted =
		memcpy(MemoryContextAlloc(innermost->keys->estate->es_query_cxt, VARSIZE(key)), key, VARSIZE(key));
}

/* The form holds the row's key. */
static bool
is_trusted(const IndexKeys *index)
{
	return innermost->keys->trusted != NULL && index->is_primary && index->form->info->ii_NumIndexKeyAttrs == 1 &&
		   index->form->types[0].type == BYTEAOID &&
		   datum_image_eq(index->form->values[0], PointerGetDatum(innermost->keys->trusted), false, -1);
}

static void
note_key(IndexKeys *index, TupleTableSlot *old, TupleTableSlot *row, TippyNodeSet homes, TippyNodeId node)
{
	TippyNodeSet nodes = index->form->has_home ? homes | TIPPY_NODE_BIT(node) : tippy_map()->primaries;
	StringInfoData key;
	StringInfoData old_key;

	if (index->kind != TIPPY_RUN_DEFERRABLE)
		nodes &= ~TIPPY_NODE_BIT(node);
	if (nodes == 0 || !tippy_key_of_row(index->form, row, &key) || (old == NULL && is_trusted(index)))
		return;
	if (old && tippy_key_of_row(index->form, old, &old_key) && old_key.len == key.len &&
		memcmp(old_key.data, key.data, key.len) == 0)
		return;

	index->nodes |= nodes;
	pq_sendint8(&index->values, node);
	pq_sendbytes(&index->values, key.data, key.len);
	if (index->values.len >= RUN_SIZE)
		end_run(innermost, index);
}

static bool
is_unchanged(TupleTableSlot *old, TupleTableSlot *row, AttrNumber column)
{
	Form_pg_attribute attribute = TupleDescAttr(row->tts_tupleDescriptor, column - 1);
	bool was_null;
	bool is_null;
	Datum before = slot_getattr(old, column, &was_null);
	Datum after = slot_getattr(row, column, &is_null);

	return was_null == is_null && (is_null || datumIsEqual(before, after, attribute->attbyval, attribute->attlen));
}

/* Does an update surely leave every key alone?  Most do, and this is far cheaper than forming the keys. */
static bool
keeps_keys(Relation rel, TupleTableSlot *old, TupleTableSlot *row)
{
	List *indexes = RelationGetIndexList(rel);
	bool keeps = true;
	ListCell *cell;

	foreach (cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);
		int count = tippy_index_constrains(index) ? IndexRelationGetNumberOfKeyAttributes(index) : 0;

		keeps &= count == 0 || RelationGetIndexPredicate(index) == NIL;
		for (int i = 0; i < count && keeps; i++)
			keeps = index->rd_index->indkey.values[i] > 0 && is_unchanged(old, row, index->rd_index->indkey.values[i]);
		index_close(index, NoLock);
	}
	list_free(indexes);
	return keeps;
}

static void
note_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed, TippyNodeId node, const List *except)
{
	TippyNewKeys *keys;
	MemoryContext caller;
	ListCell *cell;

	if (!rel->rd_rel->relhasindex)
		return;
	if ((innermost == NULL || innermost->keys == NULL) &&
		((old != NULL && keeps_keys(rel, old, row)) || (homed && !tippy_unique_crosses_nodes(rel, NULL))))
		return;

	keys = keys_of_innermost();
	if (!list_member_oid(keys->tables, RelationGetRelid(rel)))
		list_indexes(keys, rel);

	ResetPerTupleExprContext(keys->estate);
	caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(keys->estate));
	foreach (cell, keys->indexes)
	{
		IndexKeys *index = lfirst(cell);

		if (index->table == RelationGetRelid(rel) && !list_member_oid(except, index->index))
			note_key(index, old, row, homed ? 0 : tippy_row_nodes(rel, row), node);
	}
	forget_trusted(keys);
	MemoryContextSwitchTo(caller);
}

void
tippy_unique_note_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed)
{
	if (!tippy_unique_ignores_rows)
		note_row(rel, old, row, homed, tippy_map()->self, NIL);
}

void
tippy_unique_note_far_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed, TippyNodeId node)
{
	note_row(rel, old, row, homed, node, NIL);
}

void
tippy_unique_note_upsert(Relation rel, TupleTableSlot *row, bool homed, TippyNodeId node, const List *arbiters)
{
	note_row(rel, NULL, row, homed, node, arbiters);
}

void
tippy_unique_note_table(Relation rel, Relation index)
{
	TippyNewKeys *keys = keys_of_innermost();
	IndexKeys *entry = add_index(keys, rel, index, TIPPY_RUN_EXISTING);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, snapshot, 0, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(keys->estate));

		CHECK_FOR_INTERRUPTS();
		note_key(entry, NULL, row, tippy_map()->primaries, tippy_map()->self);
		MemoryContextSwitchTo(caller);
		ResetPerTupleExprContext(keys->estate);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
}

static bool
uses_any(Relation index, const Bitmapset *columns)
{
	if (columns == NULL || RelationGetIndexPredicate(index) != NIL)
		return true;
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		AttrNumber column = index->rd_index->indkey.values[i];

		if (column == InvalidAttrNumber || bms_is_member(column - FirstLowInvalidHeapAttributeNumber, columns))
			return true;
	}
	return false;
}

bool
tippy_unique_crosses_nodes(Relation rel, const Bitmapset *columns)
{
	List *indexes = RelationGetIndexList(rel);
	bool crosses = false;
	ListCell *cell;

	foreach (cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		crosses |= is_checked(rel, index) && uses_any(index, columns) &&
				   (!index->rd_index->indimmediate || !tippy_index_has_home(rel, index));
		index_close(index, NoLock);
	}
	list_free(indexes);
	return crosses;
}

bool
tippy_unique_arbiters_stay_home(Relation rel, const List *arbiters)
{
	List *indexes = RelationGetIndexList(rel);
	bool stay = true;
	ListCell *cell;

	foreach (cell, arbiters != NIL ? arbiters : indexes)
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		stay &= !tippy_index_constrains(index) || tippy_index_has_home(rel, index);
		index_close(index, NoLock);
	}
	list_free(indexes);
	return stay;
}

bool
tippy_unique_take_keys(TippyUniqueScope *scope, StringInfo run)
{
	TippyNewKeys *keys = scope->keys;
	ListCell *cell;

	if (keys == NULL)
		return false;
	if (!keys->gathered)
		foreach (cell, keys->indexes)
			end_run(scope, lfirst(cell));
	keys->gathered = true;

	if (keys->runs && tippy_spool_get(keys->runs, run))
		return true;

	if (keys->runs)
		tippy_spool_free(keys->runs);
	FreeExecutorState(keys->estate);
	scope->keys = NULL;
	return false;
}

void
tippy_unique_check(TippyUniqueScope *scope)
{
	StringInfoData message;
	StringInfoData request;

	if (scope->keys == NULL)
		return;

	initStringInfo(&message);
	initStringInfo(&request);
	while (scope->keys != NULL)
	{
		TippyNodeSet nodes = 0;

		resetStringInfo(&request);
		while (request.len < REQUEST_SIZE && tippy_unique_take_keys(scope, &message))
		{
			TippyKeyRun run = tippy_run_read(&message);

			if (run.kind == TIPPY_RUN_DEFERRABLE)
				tippy_deferred_add(&run);
			else
			{
				nodes |= run.nodes;
				tippy_probe_add(&request, &message);
			}
		}
		tippy_probe(nodes, &request);
	}
	pfree(message.data);
	pfree(request.data);
}
