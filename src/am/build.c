/*
 * build.c
 *	  Feed index builds, and finish concurrent ones.
 *
 * Heap chooses the versions; we compute their keys from the real rows.  Copies
 * are indexed, so that promotion moves no data, but take no part in uniqueness.
 */
#include "postgres.h"

#include "access/genam.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "utils/snapmgr.h"
#include "utils/tuplesort.h"

#include "am/internal.h"

typedef struct KeyMaker
{
	Relation rel;
	Relation index;
	IndexInfo *info;
	bool shared;
	EState *estate;
	ExprState *predicate;
	TupleTableSlot *slot;

	/* Of the current row. */
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];
	bool is_primary;
} KeyMaker;

typedef struct Build
{
	KeyMaker keys;
	IndexBuildCallback callback;
	void *callback_state;
} Build;

typedef struct Validation
{
	KeyMaker keys;
	ValidateIndexState *state;
	ItemPointerData next; /* the first of the index's TIDs past "block"; invalid at the end */
	BlockNumber block;
	bool indexed[MaxOffsetNumber + 1];
} Validation;

static void
begin_keys(KeyMaker *keys, Relation rel, Relation index, IndexInfo *info)
{
	*keys = (KeyMaker){.rel = rel, .index = index, .info = info, .shared = tippy_is_shared(rel)};
	keys->estate = CreateExecutorState();
	keys->predicate = ExecPrepareQual(info->ii_Predicate, keys->estate);
	keys->slot = table_slot_create(rel, NULL);
	GetPerTupleExprContext(keys->estate)->ecxt_scantuple = keys->slot;
}

/* Returns false for a row that a partial index leaves out.  The scan pins the row's page. */
static bool
make_keys(KeyMaker *keys, ItemPointer tid)
{
	ResetPerTupleExprContext(keys->estate);
	if (!tippy_fetch_version(keys->rel, tid, SnapshotAny, false, keys->slot))
		elog(ERROR, "row of table \"%s\" vanished during an index build", RelationGetRelationName(keys->rel));
	if (!ExecQual(keys->predicate, GetPerTupleExprContext(keys->estate)))
		return false;
	FormIndexDatum(keys->info, keys->slot, keys->estate, keys->values, keys->isnull);
	keys->is_primary = !keys->shared || tippy_placement->is_primary(&tippy_slot_version(keys->slot)->id.key);
	return true;
}

static void
end_keys(KeyMaker *keys)
{
	ExecDropSingleTupleTableSlot(keys->slot);
	FreeExecutorState(keys->estate);

	/* They lived in the executor state. */
	keys->info->ii_ExpressionsState = NIL;
	keys->info->ii_PredicateState = NULL;
}

static void
build_entry(ItemPointer tid, ItemPointer root, bool alive, void *arg)
{
	Build *build = arg;
	KeyMaker *keys = &build->keys;

	if (make_keys(keys, tid))
		build->callback(keys->index, root, keys->values, keys->isnull, alive && keys->is_primary,
						build->callback_state);
}

static double
build_scan(Relation rel, Relation index, IndexInfo *info, bool allow_sync, bool any_visible, bool progress,
		   BlockNumber first, BlockNumber count, IndexBuildCallback callback, void *callback_state, TableScanDesc scan)
{
	Build build = {.callback = callback, .callback_state = callback_state};
	double rows;

	begin_keys(&build.keys, rel, index, info);
	rows = tippy_stub_build_scan(rel, index, info, allow_sync, any_visible, progress, first, count, scan, build_entry,
								 &build);
	end_keys(&build.keys);
	return rows;
}

static void
read_indexed_tid(Validation *validation)
{
	Datum value;
	bool isnull;

	if (!tippy_tuplesort_next_datum(validation->state->tuplesort, &value, &isnull))
		ItemPointerSetInvalid(&validation->next);
	else
		itemptr_decode(&validation->next, DatumGetInt64(value));
}

/* Blocks come in order, but the roots within one do not. */
static bool
is_indexed(Validation *validation, ItemPointer root)
{
	BlockNumber block = ItemPointerGetBlockNumber(root);
	ItemPointer next = &validation->next;

	if (block != validation->block)
	{
		validation->block = block;
		memset(validation->indexed, 0, sizeof(validation->indexed));
		for (; ItemPointerIsValid(next) && ItemPointerGetBlockNumber(next) <= block; read_indexed_tid(validation))
			if (ItemPointerGetBlockNumber(next) == block)
				validation->indexed[ItemPointerGetOffsetNumber(next)] = true;
	}
	return validation->indexed[ItemPointerGetOffsetNumber(root)];
}

static void
validate_entry(ItemPointer tid, ItemPointer root, bool alive, void *arg)
{
	Validation *validation = arg;
	KeyMaker *keys = &validation->keys;

	validation->state->htups++;
	if (is_indexed(validation, root) || !make_keys(keys, tid))
		return;
	index_insert(keys->index, keys->values, keys->isnull, root, keys->rel,
				 keys->info->ii_Unique && keys->is_primary ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO, false, keys->info);
	validation->state->tups_inserted++;
}

/* Add the rows that the snapshot sees and the index, whose TIDs are sorted in "state", lacks. */
static void
validate_scan(Relation rel, Relation index, IndexInfo *info, Snapshot snapshot, ValidateIndexState *state)
{
	Validation validation = {.state = state, .block = InvalidBlockNumber};

	Assert(info->ii_Concurrent);
	begin_keys(&validation.keys, rel, index, info);
	read_indexed_tid(&validation);
	tippy_stub_build_scan(rel, index, info, true, false, true, 0, InvalidBlockNumber,
						  tippy_beginscan_all(rel, snapshot), validate_entry, &validation);
	end_keys(&validation.keys);
}

void
tippy_build_callbacks(TableAmRoutine *routine)
{
	routine->index_build_range_scan = build_scan;
	routine->index_validate_scan = validate_scan;
}
