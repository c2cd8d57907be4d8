/*
 * lost.c
 *	  Read what a deposed node's log holds that its heir's copy did not.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "tcop/utility.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/scope.h"
#include "failover/internal.h"
#include "repl/decisions.h"

/* Past this many rows, a new copy is the better repair. */
#define MAX_DIRTY_ROWS 200000

enum LostColumn
{
	LOST_EPOCH,
	LOST_POSITION,
	LOST_COMMITTED_AT,
	LOST_RELATION,
	LOST_OPERATION,
	LOST_SHARD_KEY,
	LOST_CONTENTS,
	LOST_COLUMNS
};

/* What a number stands for in the current entry. */
typedef struct EntryTable
{
	TippyDirtyTable *dirty;
	Relation rel; /* NULL unless it has the columns that the entry describes */
	TippyColumns columns;
} EntryTable;

typedef struct Search
{
	const TippyNode *self;
	TippyDamage *damage;
	Relation lost; /* NULL if an earlier attempt has filled it */
	int64 recorded;
	List *decisions;
	MemoryContext result_context;
	MemoryContext entry_context;
	MemoryContext row_context;

	TippyEntryReader reader;
	List *tables;
	bool is_lost;  /* the current entry */
	bool in_doubt; /* the entries are parts that were never finished */
} Search;

PG_FUNCTION_INFO_V1(tippy_forget_lost_writes);

static TippyDirtyTable *
dirty_table(Search *search, const char *schema, const char *name)
{
	MemoryContext caller;
	TippyDirtyTable *table;
	ListCell *cell;

	foreach (cell, search->damage->tables)
	{
		table = lfirst(cell);
		if (strcmp(table->schema, schema) == 0 && strcmp(table->name, name) == 0)
			return table;
	}

	caller = MemoryContextSwitchTo(search->result_context);
	table = palloc(sizeof(TippyDirtyTable));
	table->schema = pstrdup(schema);
	table->name = pstrdup(name);
	initStringInfo(&table->ids);
	search->damage->tables = lappend(search->damage->tables, table);
	MemoryContextSwitchTo(caller);
	return table;
}

static EntryTable *
entry_table(Search *search, StringInfo body)
{
	uint32 number = pq_getmsgint(body, 4);
	MemoryContext caller = MemoryContextSwitchTo(search->entry_context);

	while ((uint32) list_length(search->tables) <= number)
		search->tables = lappend(search->tables, palloc0(sizeof(EntryTable)));
	MemoryContextSwitchTo(caller);
	return list_nth(search->tables, (int) number);
}

static void
close_table(EntryTable *table)
{
	if (table->rel != NULL)
		table_close(table->rel, NoLock);
	table->rel = NULL;
}

static void
define_table(Search *search, StringInfo body)
{
	EntryTable *table = entry_table(search, body);
	int start = body->cursor;
	const char *schema = tippy_wire_get_string(body);
	MemoryContext caller = MemoryContextSwitchTo(search->entry_context);
	StringInfoData description;

	close_table(table);
	table->dirty = dirty_table(search, schema, tippy_wire_get_string(body));
	table->rel =
		table_openrv_extended(makeRangeVar(table->dirty->schema, table->dirty->name, -1), AccessShareLock, true);
	if (table->rel != NULL)
	{
		initStringInfo(&description);
		tippy_describe_table(&description, table->rel);
		tippy_columns_init(&table->columns, table->rel);
		if (description.len != body->len - start || memcmp(description.data, body->data + start, description.len) != 0)
			close_table(table);
	}
	MemoryContextSwitchTo(caller);
}

/* The columns that the row was given, each as text.  Reading them can run the owner's code. */
static Datum
read_contents(Search *search, EntryTable *table)
{
	ArrayBuildState *names = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ArrayBuildState *texts = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	int level = tippy_wire_begin_text();
	TippyRoleScope scope;

	tippy_become_owner(&scope, table->rel->rd_rel->relowner);
	for (int i = 0; i < table->columns.count; i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table->rel), table->columns.offsets[i]);
		StringInfoData body;
		Datum value;
		bool isnull;
		bool varlena;
		Oid output;

		if (tippy_entry_read(&search->reader, &body, true) != TIPPY_OP_VALUE)
			continue;
		value = tippy_wire_get_value(&body, &table->columns.types[i], &isnull);
		getTypeOutputInfo(column->atttypid, &output, &varlena);
		accumArrayResult(names, CStringGetTextDatum(NameStr(column->attname)), false, TEXTOID, CurrentMemoryContext);
		accumArrayResult(texts, isnull ? (Datum) 0 : CStringGetTextDatum(OidOutputFunctionCall(output, value)), isnull,
						 TEXTOID, CurrentMemoryContext);
	}
	tippy_scope_end(&scope);
	tippy_wire_end_text(level);
	return DirectFunctionCall2(json_object_two_arg, makeArrayResult(names, CurrentMemoryContext),
							   makeArrayResult(texts, CurrentMemoryContext));
}

static void
record_row(Search *search, EntryTable *table, TippyOperation kind, const TippyRowId *id)
{
	Datum values[LOST_COLUMNS] = {
		[LOST_EPOCH] = UInt64GetDatum(search->self->epoch),
		[LOST_POSITION] = LSNGetDatum(search->reader.frame.position),
		[LOST_COMMITTED_AT] = TimestampTzGetDatum(search->reader.frame.commit_time),
		[LOST_RELATION] = CStringGetTextDatum(quote_qualified_identifier(table->dirty->schema, table->dirty->name)),
		[LOST_OPERATION] = CStringGetTextDatum(kind == TIPPY_OP_INSERT ? "insert" :
											   kind == TIPPY_OP_UPDATE ? "update" :
																		 "delete"),
		[LOST_SHARD_KEY] = PointerGetDatum(&id->key),
	};
	bool nulls[LOST_COLUMNS] = {
		[LOST_COMMITTED_AT] = search->in_doubt, [LOST_CONTENTS] = kind == TIPPY_OP_DELETE || table->rel == NULL};

	if (!nulls[LOST_CONTENTS])
		values[LOST_CONTENTS] = read_contents(search, table);
	simple_heap_insert(search->lost, heap_form_tuple(RelationGetDescr(search->lost), values, nulls));
	search->recorded++;
}

static void
note_dirty(Search *search, EntryTable *table, const TippyRowId *id)
{
	if (++search->damage->rows > MAX_DIRTY_ROWS)
		search->damage->boundless = true;
	else
		tippy_put_row_id(&table->dirty->ids, id);
}

static void
read_row(Search *search, TippyOperation kind, StringInfo body)
{
	EntryTable *table = entry_table(search, body);
	TippyRowId id = tippy_get_row_id(body);

	if (table->dirty == NULL)
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("the log uses a table before it describes it")));
	note_dirty(search, table, &id);
	if (kind == TIPPY_OP_UPDATE)
	{
		TippyRowId new_id = tippy_get_row_id(body);

		if (memcmp(&new_id, &id, sizeof(id)) != 0)
			note_dirty(search, table, &new_id);
	}
	if (search->is_lost && search->lost != NULL && kind != TIPPY_OP_ERASE)
		record_row(search, table, kind, &id);
}

static void
note_decision(Search *search, StringInfo body)
{
	MemoryContext caller = MemoryContextSwitchTo(search->result_context);
	TippyDecision *decision = palloc0(sizeof(TippyDecision));

	decision->id = pq_getmsgint64(body);
	search->decisions = lappend(search->decisions, decision);
	MemoryContextSwitchTo(caller);
}

/* Read the entry whose first frame is current.  A part was never committed here, but its heir may have done so. */
static void
read_entry(Search *search)
{
	bool committed = !(search->reader.frame.flags & TIPPY_FRAME_PART);
	MemoryContext caller = MemoryContextSwitchTo(search->row_context);
	ListCell *cell;

	search->is_lost = committed || search->in_doubt;
	while (tippy_entry_has_more(&search->reader))
	{
		StringInfoData body;
		TippyOperation kind = tippy_entry_read(&search->reader, &body, false);

		CHECK_FOR_INTERRUPTS();
		if (kind == TIPPY_OP_TABLE)
			define_table(search, &body);
		else if (kind == TIPPY_OP_INSERT || kind == TIPPY_OP_UPDATE || kind == TIPPY_OP_DELETE ||
				 kind == TIPPY_OP_ERASE)
			read_row(search, kind, &body);
		else if (kind == TIPPY_OP_FINISH)
			search->is_lost = (XLogRecPtr) pq_getmsgint64(&body) > search->self->end || search->self->forced;
		else if (kind == TIPPY_OP_DECISION)
			note_decision(search, &body);
		else if (kind == TIPPY_OP_MARKER && committed && search->is_lost)
			search->damage->schema = true;
		else if (kind == TIPPY_OP_CLEAR)
			search->damage->boundless = true;
		MemoryContextReset(search->row_context);
	}

	foreach (cell, search->tables)
		close_table(lfirst(cell));
	search->tables = NIL;
	MemoryContextSwitchTo(caller);
	MemoryContextReset(search->entry_context);
}

static Relation
open_lost_log(void)
{
	return table_openrv(makeRangeVar("tippy", "lost_log", -1), RowExclusiveLock);
}

static bool
is_recorded(Relation lost, uint64 epoch, bool in_doubt)
{
	TableScanDesc scan = table_beginscan(lost, GetActiveSnapshot(), 0, NULL);
	bool found = false;
	HeapTuple row;
	bool isnull;

	while (!found && (row = heap_getnext(scan, ForwardScanDirection)) != NULL)
		found = DatumGetUInt64(heap_getattr(row, LOST_EPOCH + 1, RelationGetDescr(lost), &isnull)) == epoch &&
				heap_attisnull(row, LOST_COMMITTED_AT + 1, NULL) == in_doubt;
	table_endscan(scan);
	return found;
}

static Search
begin_search(const TippyNode *self, bool in_doubt)
{
	Search search = {.self = self, .damage = palloc0(sizeof(TippyDamage)), .in_doubt = in_doubt};

	search.result_context = CurrentMemoryContext;
	search.entry_context = AllocSetContextCreate(CurrentMemoryContext, "tippy lost entry", ALLOCSET_DEFAULT_SIZES);
	search.row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy lost row", ALLOCSET_DEFAULT_SIZES);
	search.lost = open_lost_log();
	if (is_recorded(search.lost, self->epoch, in_doubt))
	{
		table_close(search.lost, NoLock);
		search.lost = NULL;
	}
	return search;
}

static void
end_search(Search *search)
{
	if (search->lost != NULL)
		table_close(search->lost, NoLock);
	if (search->recorded > 0)
		ereport(WARNING, (errmsg(search->in_doubt ?
									 "this node had prepared " INT64_FORMAT " changes of rows that its heir lacks" :
									 "this node had committed " INT64_FORMAT " changes of rows that its heir lacks",
								 search->recorded),
						  errhint("They are undone, and listed in tippy.lost_writes on this node.")));
}

static void
read_parts(Search *search, XLogRecPtr after, XLogRecPtr through)
{
	ListCell *cell;

	foreach (cell, tippy_parts_scan(TIPPY_OUTGOING, after, through))
	{
		tippy_part_open(&search->reader, TIPPY_OUTGOING, lfirst(cell));
		read_entry(search);
		tippy_log_end_read(&search->reader.log);
	}
}

void
tippy_lost_record_parts(const TippyNode *self, XLogRecPtr last)
{
	Search search = begin_search(self, true);

	if (tippy_log_has_entry(TIPPY_OUTGOING, self->end, last, true))
		read_parts(&search, Max(tippy_log_first(TIPPY_OUTGOING), self->end), last);
	end_search(&search);
}

TippyDamage *
tippy_lost_record(const TippyNode *self, XLogRecPtr last)
{
	XLogRecPtr first = tippy_log_first(TIPPY_OUTGOING);
	Search search = begin_search(self, false);

	read_parts(&search, first, Min(self->end, last));

	/* In a log with another history, no entry need come right after the end. */
	if (tippy_log_has_entry(TIPPY_OUTGOING, self->end, last, true))
	{
		tippy_log_begin_read(&search.reader.log, TIPPY_OUTGOING, Max(first, self->end));
		while (search.reader.log.position < last)
		{
			tippy_entry_next(&search.reader);
			read_entry(&search);
		}
		tippy_log_end_read(&search.reader.log);
	}

	tippy_decisions_remove(search.decisions, 0);
	end_search(&search);
	return search.damage;
}

Datum
tippy_forget_lost_writes(PG_FUNCTION_ARGS)
{
	Relation lost;
	TableScanDesc scan;
	HeapTuple row;
	int64 count = 0;

	PreventCommandIfReadOnly("tippy.forget_lost_writes()");
	lost = open_lost_log();
	scan = table_beginscan(lost, GetActiveSnapshot(), 0, NULL);
	for (; (row = heap_getnext(scan, ForwardScanDirection)) != NULL; count++)
		simple_heap_delete(lost, &row->t_self);
	table_endscan(scan);
	table_close(lost, NoLock);
	PG_RETURN_INT64(count);
}
