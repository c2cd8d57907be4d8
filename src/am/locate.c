/*
 * locate.c
 *	  Find a row by its identity, with no index and no scan.
 *
 * Every version in a shared table, primary or copy, has a locator: the value
 *
 *		(space, TIPPY_KIND_LOCATOR, identity, clock)
 *
 * holds the stub's TID as an ItemPointerData.  A stub never moves within its
 * space, so that is as immutable as the row, and is swept with it.  Until then
 * it may outlive the stub, so what it points to is always checked.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/tuptable.h"
#include "storage/bufmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/internal.h"

#define RECENT_ROWS 8192
#define LOCATORS_PER_RECORD 256

typedef struct Backfill
{
	Relation rel;
	int count;
	ItemPointerData tids[LOCATORS_PER_RECORD];
	TippyValue values[LOCATORS_PER_RECORD];
} Backfill;

/* Where copies were last written, by a hash of their identity; guesses that save a walk through their versions. */
static ItemPointerData *recent_rows;

/* The result points to the TID. */
TippyValue
tippy_locator_make(TippySpace space, const TippyVersion *version, ItemPointer tid)
{
	return (TippyValue){tippy_version_key(space, TIPPY_KIND_LOCATOR, version), (const char *) tid,
						sizeof(ItemPointerData)};
}

static ItemPointer
recent_row(Relation rel, const TippyRowId *id)
{
	uint32 hash = hash_combine(RelationGetRelid(rel), hash_bytes((const unsigned char *) id, sizeof(TippyRowId)));

	if (recent_rows == NULL)
		recent_rows = MemoryContextAllocZero(TopMemoryContext, RECENT_ROWS * sizeof(ItemPointerData));
	return &recent_rows[hash % RECENT_ROWS];
}

void
tippy_locator_remember(Relation rel, const TippyRowId *id, ItemPointer tid)
{
	*recent_row(rel, id) = *tid;
}

static bool
try_place(Relation rel, BlockNumber blocks, ItemPointer tid, const TippyRowId *id, Snapshot snapshot,
		  TupleTableSlot *slot)
{
	return ItemPointerIsValid(tid) && ItemPointerGetBlockNumber(tid) < blocks &&
		   tippy_fetch_version(rel, tid, snapshot, false, slot) && tippy_same_row(&tippy_slot_version(slot)->id, id);
}

bool
tippy_copy_find(Relation rel, const TippyRowId *id, Snapshot snapshot, TupleTableSlot *slot)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);
	TippyStoreScan *scan;
	const TippyValue *value;
	StringInfoData places;
	bool found = false;

	if (try_place(rel, blocks, recent_row(rel, id), id, snapshot, slot))
		return true;

	initStringInfo(&places);
	scan = tippy_space_scan(tippy_space_of(rel), TIPPY_KIND_LOCATOR, id, true);
	while ((value = tippy_store_scan_next(scan)) != NULL)
		if (value->length == sizeof(ItemPointerData))
			appendBinaryStringInfo(&places, value->data, sizeof(ItemPointerData));
	tippy_store_scan_end(scan);

	/* The newest is the likeliest. */
	for (int i = places.len / (int) sizeof(ItemPointerData) - 1; i >= 0 && !found; i--)
		found = try_place(rel, blocks, (ItemPointer) places.data + i, id, snapshot, slot);
	pfree(places.data);
	if (!found)
		ExecClearTuple(slot);
	return found;
}

static void
write_locators(Backfill *backfill)
{
	if (backfill->count == 0)
		return;
	tippy_store_put(backfill->values, backfill->count);
	if (RelationIsPermanent(backfill->rel))
		tippy_store_log(backfill->values, backfill->count, NULL, 0);
	backfill->count = 0;
}

static void
add_locator(HeapTuple stub, void *arg)
{
	Backfill *backfill = arg;
	ItemPointer tid = &backfill->tids[backfill->count];
	TippyVersion version;

	tippy_stub_read(stub, &version);
	*tid = stub->t_self;
	backfill->values[backfill->count] = tippy_locator_make(tippy_space_of(backfill->rel), &version, tid);
	if (++backfill->count == LOCATORS_PER_RECORD)
		write_locators(backfill);
}

void
tippy_locate_rows(Relation rel)
{
	BufferAccessStrategy strategy = GetAccessStrategy(BAS_BULKREAD);
	Backfill *backfill = palloc0(sizeof(Backfill));

	backfill->rel = rel;
	tippy_stub_walk(rel, SnapshotAny, strategy, false, add_locator, backfill);
	write_locators(backfill);
	pfree(backfill);
	FreeAccessStrategy(strategy);
}
