/*
 * join.c
 *	  Find what changed rows of one input yield, and keep the copy of the inputs.
 *
 * A row is stored once for each input that it is joined with, under a hash of what
 * it is joined by.  So the rows that can match are gathered by index look-ups, from
 * neighbour to neighbour, whatever indexes the tables have.  The query itself then
 * runs over those alone, and so sorts out the hashes that merely collide.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "lib/qunique.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "view/apply.h"

/* The stored hashes of some rows of one input. */
typedef struct Hashes
{
	const TippyInput *input;
	int number;
	uint64 *values;
	Size count;
	Size room;
} Hashes;

typedef struct Signed
{
	TippyJoin *join;
	int sign;
} Signed;

typedef struct Storing
{
	TippyJoin *join;
	int number;
	TupleTableSlot *row;
	TippyEntry last[TIPPY_MAX_INPUTS];
} Storing;

TippyRowId
tippy_tagged_identity(const Datum *tags)
{
	return (TippyRowId){*(TippyKey *) DatumGetPointer(tags[TIPPY_TAG_KEY]), DatumGetUInt64(tags[TIPPY_TAG_SERIAL])};
}

static uint64
stored_hash(int partner, uint32 hash)
{
	return (uint64) partner << 32 | hash;
}

/*
 * Combine the hashes that follow a row of an input's filter, by partner.  Returns
 * the set of partners, or 0 if a key is null, since then the row joins nothing.
 */
static uint32
combine_hashes(const TippyInput *input, TupleTableSlot *row, uint32 *hashes)
{
	uint32 partners = 0;
	ListCell *cell;

	memset(hashes, 0, TIPPY_MAX_INPUTS * sizeof(uint32));
	foreach (cell, input->partners)
	{
		int column = input->tagged->natts + foreach_current_index(cell);
		int partner = lfirst_int(cell);

		if (row->tts_isnull[column])
			return 0;
		hashes[partner] = hash_combine(hashes[partner], DatumGetUInt32(row->tts_values[column]));
		partners |= 1U << partner;
	}
	return partners;
}

static void
collect_hashes(TupleTableSlot *row, void *argument)
{
	Hashes *found = argument;
	uint32 hashes[TIPPY_MAX_INPUTS];
	uint32 partners = combine_hashes(found->input, row, hashes);

	for (int partner = 0; partner < TIPPY_MAX_INPUTS; partner++)
		if (partners & (1U << partner))
		{
			if (found->count == found->room)
				found->values = repalloc_huge(found->values, (found->room *= 2) * sizeof(uint64));
			found->values[found->count++] = stored_hash(partner, hashes[partner]);
		}
}

static int
compare_hashes(const void *a, const void *b)
{
	return (*(const uint64 *) a > *(const uint64 *) b) - (*(const uint64 *) a < *(const uint64 *) b);
}

static void
run_filter(TippyDefinition *definition, int number, Tuplestorestate *rows, TippyRowSink sink, void *argument)
{
	Tuplestorestate *inputs[TIPPY_MAX_INPUTS] = {0};

	inputs[number] = rows;
	tippy_stage_run(definition, &definition->inputs[number].filter, inputs, sink, argument);
}

/* The stored rows of an input that one of these hashes leads to, each once. */
static Tuplestorestate *
gather(TippyJoin *join, int number, const Hashes *from)
{
	const TippyInput *input = &join->definition->inputs[number];
	Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
	TupleTableSlot *row = MakeSingleTupleTableSlot(input->stored, &TTSOpsMinimalTuple);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy view match", ALLOCSET_DEFAULT_SIZES);
	HASHCTL options = {.keysize = sizeof(TippyRowId), .entrysize = sizeof(TippyRowId), .hcxt = CurrentMemoryContext};
	HTAB *seen =
		input->expands ? hash_create("tippy view matches", 64, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT) : NULL;

	for (Size i = 0; i < from->count; i++)
	{
		SysScanDesc scan;
		HeapTuple tuple;

		if (from->values[i] >> 32 != (uint64) number)
			continue;
		scan = tippy_state_scan_hash(join->state, join->definition->view, TIPPY_PART_INPUTS + number,
									 (int64) stored_hash(from->number, (uint32) from->values[i]));
		while ((tuple = tippy_book_next(scan)) != NULL)
		{
			MemoryContext caller = MemoryContextSwitchTo(scratch);
			bool again = false;

			if (seen != NULL)
				(void) hash_search(seen, &tippy_entry_of(tuple)->id, HASH_ENTER, &again);
			if (!again)
				tuplestore_puttupleslot(rows, tippy_state_row(join->state, tuple, row));
			MemoryContextSwitchTo(caller);
			MemoryContextReset(scratch);
		}
	}
	return rows;
}

static bool
lacks_partner(const TippyInput *input, Tuplestorestate **rows)
{
	ListCell *cell;

	foreach (cell, input->partners)
		if (rows[lfirst_int(cell)] == NULL)
			return true;
	return false;
}

/* Fill in the rows of all inputs that can be reached from this one.  Returns false if one has none. */
static bool
gather_partners(TippyJoin *join, int number, Tuplestorestate **rows)
{
	const TippyInput *input = &join->definition->inputs[number];
	Hashes hashes = {input, number, .room = 64};
	List *reached = NIL;
	ListCell *cell;

	if (!lacks_partner(input, rows))
		return true;
	hashes.values = palloc(hashes.room * sizeof(uint64));
	run_filter(join->definition, number, rows[number], collect_hashes, &hashes);
	qsort(hashes.values, hashes.count, sizeof(uint64), compare_hashes);
	hashes.count = qunique(hashes.values, hashes.count, sizeof(uint64), compare_hashes);

	foreach (cell, input->partners)
		if (rows[lfirst_int(cell)] == NULL)
		{
			rows[lfirst_int(cell)] = gather(join, lfirst_int(cell), &hashes);
			if (tuplestore_tuple_count(rows[lfirst_int(cell)]) == 0)
				return false;
			reached = lappend_int(reached, lfirst_int(cell));
		}
	foreach (cell, reached)
		if (!gather_partners(join, lfirst_int(cell), rows))
			return false;
	return true;
}

static void
pass_on(TupleTableSlot *row, void *argument)
{
	Signed *target = argument;

	if (target->join->reducer != NULL)
		tippy_reduce_add(target->join->reducer, row, target->sign);
	else
		tippy_result_add(target->join->result, row->tts_values, row->tts_isnull, target->sign);
}

/* An entry that is stored twice is only wasted. */
static void
store_row(TupleTableSlot *row, void *argument)
{
	Storing *storing = argument;
	const TippyInput *input = &storing->join->definition->inputs[storing->number];
	int count = input->stored->natts;
	const Datum *tags = row->tts_values + count;
	TippyEntry entry = {storing->join->definition->view, TIPPY_PART_INPUTS + storing->number, 0,
						DatumGetInt32(tags[TIPPY_TAG_HOLDER]), tippy_tagged_identity(tags)};
	uint32 hashes[TIPPY_MAX_INPUTS];
	uint32 partners = combine_hashes(input, row, hashes);

	/* The only input is its own partner. */
	if (input->partners == NIL)
		partners = 1;

	ExecClearTuple(storing->row);
	memcpy(storing->row->tts_values, row->tts_values, count * sizeof(Datum));
	memcpy(storing->row->tts_isnull, row->tts_isnull, count * sizeof(bool));
	ExecStoreVirtualTuple(storing->row);
	for (int partner = 0; partner < TIPPY_MAX_INPUTS; partner++)
	{
		entry.hash = (int64) stored_hash(partner, hashes[partner]);
		if ((partners & (1U << partner)) && memcmp(&entry, &storing->last[partner], sizeof(entry)) != 0)
		{
			tippy_state_put_row(storing->join->state, NULL, &entry, storing->row);
			storing->last[partner] = entry;
		}
	}
}

void
tippy_join_rows(TippyJoin *join, int input, Tuplestorestate *rows, int sign)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy view join", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyDefinition *definition = join->definition;
	Tuplestorestate *inputs[TIPPY_MAX_INPUTS] = {0};

	inputs[input] = rows;
	if (gather_partners(join, input, inputs))
		tippy_stage_run(definition, &definition->main, inputs, pass_on, &(Signed){join, sign});
	for (int i = 0; i < definition->ninputs; i++)
		if (i != input && inputs[i] != NULL)
			tuplestore_end(inputs[i]);

	if (sign > 0)
	{
		Storing storing = {join, input, MakeSingleTupleTableSlot(definition->inputs[input].stored, &TTSOpsVirtual)};

		run_filter(definition, input, rows, store_row, &storing);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
