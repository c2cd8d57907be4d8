/*
 * apply.c
 *	  Compare the rows that have arrived with the view's own copy of its inputs.
 *
 * The view always equals its query over that copy, since both change in one
 * transaction.  All removals come before all additions, so the query meets only
 * combinations of rows that were there before, or are there afterwards.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplesort.h"
#include "utils/typcache.h"

#include "common/compat.h"
#include "common/wire.h"
#include "view/apply.h"
#include "view/attempt.h"
#include "view/catalog.h"
#include "view/feed.h"

/* Rows are joined this many at a time. */
#define CHUNK_ROWS 8192

/*
 * What has arrived for an input.  Of the reports on one row, that with the highest
 * order counts: twice the number of its batch, plus one if the row is present.
 */
typedef struct Reports
{
	const TippyInput *input;
	TippyNodeSet whole; /* the holders of which all rows are reported */
	Tuplesortstate *sorted;
	TupleTableSlot *row;
	TippyWireType *types;
	Tuplestorestate *added;
} Reports;

typedef struct Apply
{
	TippyJoin join;
	Oid view;
	MemoryContext context;
	MemoryContext scratch;
	Reports reports[TIPPY_MAX_INPUTS];
	int64 batches;
} Apply;

/* Signed rows of one input on their way to the join. */
typedef struct Chunk
{
	int input;
	int sign;
	Tuplestorestate *rows;
} Chunk;

static Datum *
tags_of(const Reports *reports, TupleTableSlot *row)
{
	return row->tts_values + reports->input->stored->natts;
}

static void
begin_reports(Apply *apply, Reports *reports)
{
	MemoryContext caller = MemoryContextSwitchTo(apply->context);
	TupleDesc columns = reports->input->tagged;
	int count = reports->input->stored->natts;
	AttrNumber keys[] = {(AttrNumber) (count + 1 + TIPPY_TAG_KEY), (AttrNumber) (count + 1 + TIPPY_TAG_SERIAL),
						 (AttrNumber) (count + 1 + TIPPY_TAG_ORDER)};
	TypeCacheEntry *int8 = lookup_type_cache(INT8OID, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
	Oid operators[] = {lookup_type_cache(UUIDOID, TYPECACHE_LT_OPR)->lt_opr, int8->lt_opr, int8->gt_opr};

	reports->sorted = tuplesort_begin_heap(columns, lengthof(keys), keys, operators, (Oid[3]){InvalidOid},
										   (bool[3]){false}, work_mem, NULL, TUPLESORT_NONE);
	reports->row = MakeSingleTupleTableSlot(columns, &TTSOpsVirtual);
	reports->types = palloc(count * sizeof(TippyWireType));
	for (int i = 0; i < count; i++)
		tippy_wire_type(&reports->types[i], TupleDescAttr(columns, i)->atttypid, TupleDescAttr(columns, i)->atttypmod);
	MemoryContextSwitchTo(caller);
}

/* "values" is NULL for a row that is absent. */
static void
report(Apply *apply, Reports *reports, const TippyRowId *id, int holder, int64 batch, StringInfo values)
{
	TupleTableSlot *row;
	Datum *tags;

	if (reports->sorted == NULL)
		begin_reports(apply, reports);
	row = ExecClearTuple(reports->row);
	memset(row->tts_isnull, false, row->tts_tupleDescriptor->natts * sizeof(bool));
	for (int i = 0; i < reports->input->stored->natts; i++)
		if (values != NULL)
			row->tts_values[i] = tippy_wire_get_value(values, &reports->types[i], &row->tts_isnull[i]);
		else
			row->tts_isnull[i] = true;

	tags = tags_of(reports, row);
	tags[TIPPY_TAG_KEY] = PointerGetDatum(&id->key);
	tags[TIPPY_TAG_SERIAL] = UInt64GetDatum(id->serial);
	tags[TIPPY_TAG_HOLDER] = Int32GetDatum(holder);
	tags[TIPPY_TAG_ORDER] = Int64GetDatum(2 * batch + (values != NULL));
	tuplesort_puttupleslot(reports->sorted, ExecStoreVirtualTuple(row));
}

static void
read_rows(Apply *apply, Reports *reports, StringInfo message)
{
	MemoryContext caller = MemoryContextSwitchTo(apply->scratch);

	while (message->cursor < message->len)
	{
		TippyRowId id;
		int holder;

		CHECK_FOR_INTERRUPTS();
		pq_copymsgbytes(message, (char *) id.key.bytes, TIPPY_KEY_LEN);
		id.serial = pq_getmsgint64(message);
		holder = pq_getmsgbyte(message);
		report(apply, reports, &id, holder, apply->batches, pq_getmsgbyte(message) ? message : NULL);
		MemoryContextReset(apply->scratch);
	}
	MemoryContextSwitchTo(caller);
}

static int
read_input_number(const Apply *apply, StringInfo message)
{
	int number = pq_getmsgbyte(message);

	if (number >= apply->join.definition->ninputs)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("another node sent rows of an unknown table")));
	return number;
}

/* The first pass finds where each input was last sent whole, for what came before that is void. */
static void
read_arrival(Apply *apply, const TippyArrival *arrival)
{
	int64 start[TIPPY_MAX_INPUTS] = {0};
	StringInfoData message;

	initStringInfo(&message);
	for (int pass = 0; pass < 2; pass++)
	{
		tippy_spool_rewind(arrival->messages);
		for (int64 i = 0; i < arrival->count && tippy_spool_get(arrival->messages, &message); i++)
		{
			TippyFeedKind kind = pq_getmsgbyte(&message);
			int input;

			(void) pq_getmsgint(&message, 4);
			if (pass == 0 && kind == TIPPY_FEED_WHOLE)
			{
				input = read_input_number(apply, &message);
				start[input] = i;
				apply->reports[input].whole |= pq_getmsgint64(&message);
			}
			else if (pass == 1 && kind == TIPPY_FEED_ROWS && start[input = read_input_number(apply, &message)] <= i)
				read_rows(apply, &apply->reports[input], &message);
			else if (pass == 1 && kind == TIPPY_FEED_COMMIT)
			{
				apply->batches++;
				(void) pq_getmsgint64(&message);
				(void) pq_getmsgbytes(&message, (int) pq_getmsgint(&message, 4));
				if (i == arrival->count - 1)
					tippy_mark_set(apply->join.state, apply->view, TIPPY_PART_CURSOR, arrival->node,
								   message.data + message.cursor, message.len - message.cursor);
			}
		}
	}
}

/* A node may have left before it had told us that its last rows were gone. */
static void
forget_departed(Apply *apply, TippyNodeSet members)
{
	SysScanDesc scan = tippy_state_scan_part(apply->join.state, apply->view, TIPPY_PART_CURSOR);
	TippyNodeSet departed = 0;
	HeapTuple tuple;

	while ((tuple = tippy_book_next(scan)) != NULL)
		departed |= TIPPY_NODE_BIT(tippy_entry_of(tuple)->hash) & ~members;
	foreach_node_id (node, departed)
		tippy_mark_set(apply->join.state, apply->view, TIPPY_PART_CURSOR, node, NULL, 0);
	for (int i = 0; i < apply->join.definition->ninputs; i++)
		apply->reports[i].whole |= departed;
}

/* Report as absent, more weakly than any batch does, the stored rows of the holders that were sent whole. */
static void
doubt_stored_rows(Apply *apply, int number)
{
	Reports *reports = &apply->reports[number];
	SysScanDesc scan = tippy_state_scan_part(apply->join.state, apply->view, TIPPY_PART_INPUTS + number);
	HeapTuple tuple;

	while ((tuple = tippy_book_next(scan)) != NULL)
	{
		const TippyEntry *entry = tippy_entry_of(tuple);

		if (reports->whole & TIPPY_NODE_BIT(entry->rank))
			report(apply, reports, &entry->id, (int) entry->rank, 0, NULL);
	}
}

static void
flush_chunk(Apply *apply, Chunk *chunk)
{
	if (tuplestore_tuple_count(chunk->rows) > 0)
		tippy_join_rows(&apply->join, chunk->input, chunk->rows, chunk->sign);
	tuplestore_end(chunk->rows);
}

static void
add_to_chunk(Apply *apply, Chunk *chunk, TupleTableSlot *row)
{
	tuplestore_puttupleslot(chunk->rows, row);
	if (tuplestore_tuple_count(chunk->rows) == CHUNK_ROWS)
	{
		MemoryContext caller = MemoryContextSwitchTo(apply->context);

		flush_chunk(apply, chunk);
		chunk->rows = tuplestore_begin_heap(false, false, work_mem);
		MemoryContextSwitchTo(caller);
	}
}

static bool
is_present(const Reports *reports, TupleTableSlot *row)
{
	return DatumGetInt64(tags_of(reports, row)[TIPPY_TAG_ORDER]) % 2 == 1;
}

/* Unless the row is stored as it was reported, remove what is stored and keep the report for later. */
static void
compare_row(Apply *apply, Chunk *removed, const TippyRowId *id, TupleTableSlot *row, TupleTableSlot *stored)
{
	Reports *reports = &apply->reports[removed->input];
	TippyBook *state = apply->join.state;
	SysScanDesc scan = tippy_state_scan_id(state, apply->view, TIPPY_PART_INPUTS + removed->input, id);
	HeapTuple tuple = tippy_book_next(scan);

	if (tuple != NULL)
	{
		(void) tippy_state_row(state, tuple, stored);
		if (is_present(reports, row) &&
			tippy_entry_of(tuple)->rank == DatumGetInt32(tags_of(reports, row)[TIPPY_TAG_HOLDER]) &&
			tippy_same_image(reports->input->stored, stored->tts_values, stored->tts_isnull, row))
		{
			systable_endscan_ordered(scan);
			return;
		}
		do
			simple_heap_delete(state->rel, &tuple->t_self);
		while ((tuple = tippy_book_next(scan)) != NULL);
		add_to_chunk(apply, removed, stored);
	}
	if (is_present(reports, row))
		tuplestore_puttupleslot(reports->added, row);
}

static void
remove_old_rows(Apply *apply, int number)
{
	Reports *reports = &apply->reports[number];
	TupleTableSlot *row = MakeSingleTupleTableSlot(reports->input->tagged, &TTSOpsMinimalTuple);
	TupleTableSlot *stored = MakeSingleTupleTableSlot(reports->input->stored, &TTSOpsMinimalTuple);
	Chunk removed = {number, -1, tuplestore_begin_heap(false, false, work_mem)};
	TippyRowId last = {0};

	reports->added = tuplestore_begin_heap(false, false, work_mem);
	tuplesort_performsort(reports->sorted);
	while (tuplesort_gettupleslot(reports->sorted, true, false, row, NULL))
	{
		MemoryContext caller = MemoryContextSwitchTo(apply->scratch);
		TippyRowId id;

		slot_getallattrs(row);
		id = tippy_tagged_identity(tags_of(reports, row));
		if (memcmp(&id, &last, sizeof(id)) != 0)
			compare_row(apply, &removed, &id, row, stored);
		last = id;
		MemoryContextSwitchTo(caller);
		MemoryContextReset(apply->scratch);
	}
	tuplesort_end(reports->sorted);
	flush_chunk(apply, &removed);
}

static void
add_new_rows(Apply *apply, int number)
{
	Reports *reports = &apply->reports[number];
	TupleTableSlot *row = MakeSingleTupleTableSlot(reports->input->tagged, &TTSOpsMinimalTuple);
	Chunk added = {number, +1, tuplestore_begin_heap(false, false, work_mem)};

	while (tuplestore_gettupleslot(reports->added, true, false, row))
		add_to_chunk(apply, &added, row);
	flush_chunk(apply, &added);
	tuplestore_end(reports->added);
}

static void
change_view(Apply *apply, Relation view, bool build)
{
	TippyJoin *join = &apply->join;
	TippyDefinition *definition = join->definition;

	join->result = tippy_result_begin(view);
	if (build)
		tippy_result_remove_all(join->result);
	if (definition->grouped)
		join->reducer = tippy_reduce_begin(definition, join->state, join->result);

	for (int i = 0; i < definition->ninputs; i++)
		if (apply->reports[i].sorted != NULL)
			remove_old_rows(apply, i);
	if (!definition->grouped)
		tippy_result_end_removals(join->result);
	for (int i = 0; i < definition->ninputs; i++)
		if (apply->reports[i].added != NULL)
			add_new_rows(apply, i);

	if (definition->grouped)
		tippy_reduce_end(join->reducer);
	tippy_result_end(join->result);
}

bool
tippy_view_is_built(TippyBook *state, const TippyDefinition *definition)
{
	StringInfo mark = tippy_mark_read(state, definition->view, TIPPY_PART_BUILT, 0);

	return mark != NULL && *(uint64 *) mark->data == definition->fingerprint;
}

static void
apply_arrivals(Apply *apply, Relation view, bool build, List *arrivals, TippyNodeSet members)
{
	TippyDefinition *definition = apply->join.definition;
	bool changes = build;
	ListCell *cell;

	if (build)
	{
		(void) tippy_state_clear(apply->join.state, apply->view, TIPPY_PART_CURSOR, PG_INT64_MAX);
		tippy_mark_set(apply->join.state, apply->view, TIPPY_PART_BUILT, 0, &definition->fingerprint, sizeof(uint64));
	}
	for (int i = 0; i < definition->ninputs; i++)
		apply->reports[i].input = &definition->inputs[i];
	foreach (cell, arrivals)
		read_arrival(apply, lfirst(cell));
	forget_departed(apply, members);

	for (int i = 0; i < definition->ninputs; i++)
	{
		if (apply->reports[i].whole != 0)
			doubt_stored_rows(apply, i);
		changes |= apply->reports[i].sorted != NULL;
	}
	if (changes)
		change_view(apply, view, build);
}

bool
tippy_view_apply(Oid view, bool build, List *arrivals, TippyNodeSet members)
{
	Apply apply = {.view = view, .context = CurrentMemoryContext, .batches = 1};
	TippyRoleScope scope;
	Relation rel;
	bool fits;

	tippy_view_lock(view, RowExclusiveLock);
	rel = table_open(view, NoLock);
	PushActiveSnapshot(GetTransactionSnapshot());
	apply.scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy view apply", ALLOCSET_DEFAULT_SIZES);
	apply.join.definition = tippy_view_definition(view);
	tippy_view_check_rights(apply.join.definition, rel->rd_rel->relowner);

	/* This process alone writes a view's state, and must see what it has written. */
	apply.join.state = tippy_state_open(RowExclusiveLock, SnapshotSelf);
	fits = build || tippy_view_is_built(apply.join.state, apply.join.definition);
	if (fits)
	{
		tippy_view_become_owner(&scope, view);
		apply_arrivals(&apply, rel, build, arrivals, members);
		tippy_scope_end(&scope);
	}

	tippy_book_close(apply.join.state);
	PopActiveSnapshot();
	table_close(rel, NoLock);
	return fits;
}
