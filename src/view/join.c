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

#include "common/scratch.h"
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

/* A search for the stored rows of one input that some hashes of a neighbour lead to. */
typedef struct Search
{
	const Hashes *from;
	int target;
	Tuplestorestate *rows; /* found so far, each once */
	TupleTableSlot *row;
	HTAB *seen;		  /* their identities, if a row can have several hashes */
	SysScanDesc scan; /* of one hash, or NULL */
	Size next;
} Search;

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

/* The distinct hashes by which some rows of an input find their partners, in order. */
static Hashes *
hashes_of(TippyDefinition *definition, int number, Tuplestorestate *rows)
{
	Hashes *hashes = palloc(sizeof(Hashes));

	*hashes = (Hashes){&definition->inputs[number], number, .room = 64};
	hashes->values = palloc(hashes->room * sizeof(uint64));
	run_filter(definition, number, rows, collect_hashes, hashes);
	qsort(hashes->values, hashes->count, sizeof(uint64), compare_hashes);
	hashes->count = qunique(hashes->values, hashes->count, sizeof(uint64), compare_hashes);
	return hashes;
}

/* Add a search for each neighbour of an input that has no rows yet. */
static List *
begin_searches(TippyDefinition *definition, int number, Tuplestorestate **rows, List *searches)
{
	HASHCTL options = {.keysize = sizeof(TippyRowId), .entrysize = sizeof(TippyRowId), .hcxt = CurrentMemoryContext};
	Hashes *hashes = NULL;

	for (int target = 0; target < definition->ninputs; target++)
	{
		const TippyInput *input = &definition->inputs[target];
		Search *search;

		if (rows[target] != NULL || !list_member_int(input->partners, number))
			continue;
		if (hashes == NULL)
			hashes = hashes_of(definition, number, rows[number]);
		search = palloc(sizeof(Search));
		*search = (Search){hashes, target, tuplestore_begin_heap(false, false, work_mem),
						   MakeSingleTupleTableSlot(input->stored, &TTSOpsMinimalTuple)};
		if (input->expands)
			search->seen = hash_create("tippy view matches", 64, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
		searches = lappend(searches, search);
	}
	return searches;
}

/* Read one more stored row.  Returns false if there is none. */
static bool
advance_search(TippyJoin *join, Search *search, MemoryContext scratch)
{
	const Hashes *from = search->from;
	MemoryContext caller;
	HeapTuple tuple;
	bool again = false;

	while (search->scan == NULL || (tuple = tippy_book_next(search->scan)) == NULL)
	{
		search->scan = NULL;
		while (search->next < from->count && from->values[search->next] >> 32 != (uint64) search->target)
			search->next++;
		if (search->next == from->count)
			return false;
		search->scan = tippy_state_scan_hash(join->state, join->definition->view, TIPPY_PART_INPUTS + search->target,
											 (int64) stored_hash(from->number, (uint32) from->values[search->next++]));
	}

	caller = MemoryContextSwitchTo(scratch);
	if (search->seen != NULL)
		(void) hash_search(search->seen, &tippy_entry_of(tuple)->id, HASH_ENTER, &again);
	if (!again)
		tuplestore_puttupleslot(search->rows, tippy_state_row(join->state, tuple, search->row));
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scratch);
	return true;
}

/*
 * Fill in the rows of all other inputs.  Returns false if one has none.
 *
 * Where joins form a cycle, an input can be reached in several ways, each of which
 * finds all its rows that matter.  One may find far more, as by a tenant that every
 * table shares.  So the searches take turns, and the first to end counts.
 */
static bool
gather_partners(TippyJoin *join, int number, Tuplestorestate **rows)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy view match", ALLOCSET_DEFAULT_SIZES);
	List *searches = begin_searches(join->definition, number, rows, NIL);
	bool found = true;

	while (searches != NIL)
	{
		int turn = 0;
		Search *first;
		ListCell *cell;

		while (advance_search(join, list_nth(searches, turn), scratch))
			turn = (turn + 1) % list_length(searches);
		first = list_nth(searches, turn);
		searches = list_delete_nth_cell(searches, turn);
		rows[first->target] = first->rows;
		found = tuplestore_tuple_count(first->rows) > 0;

		foreach (cell, searches)
		{
			Search *other = lfirst(cell);

			if (found && other->target != first->target)
				continue;
			if (other->scan != NULL)
				systable_endscan_ordered(other->scan);
			tuplestore_end(other->rows);
			searches = foreach_delete_current(searches, cell);
		}
		if (found)
			searches = begin_searches(join->definition, first->target, rows, searches);
	}
	return found;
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
	MemoryContext caller = tippy_enter_scratch();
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
	tippy_leave_scratch(caller);
}
