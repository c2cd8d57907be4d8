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
 *
 * A walk through a row's locators is a trip to the storage worker.  So each process
 * keeps hints of where it has written rows, and of the neighbours of those that it
 * had to look up, since a statement tends to change whole pages.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/tuptable.h"
#include "storage/bufmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/internal.h"

#define BUCKETS (128 * 1024)
#define HINTS_PER_BUCKET 8
#define LOCATORS_PER_RECORD 256

typedef struct Backfill
{
	Relation rel;
	int count;
	ItemPointerData tids[LOCATORS_PER_RECORD];
	TippyValue values[LOCATORS_PER_RECORD];
} Backfill;

/* Where a row may be.  A hash of its identity gives the hint's bucket and its tag. */
typedef struct Hint
{
	uint16 tag;
	ItemPointerData tid;
} Hint;

static Hint *hints;

/* The result points to the TID. */
TippyValue
tippy_locator_make(TippySpace space, const TippyVersion *version, ItemPointer tid)
{
	return (TippyValue){tippy_version_key(space, TIPPY_KIND_LOCATOR, version), (const char *) tid,
						sizeof(ItemPointerData)};
}

/* The hint that has the row's tag, or else the one to replace with it. */
static Hint *
hint_for(Relation rel, const TippyRowId *id, uint16 *tag)
{
	uint64 hash = hash_bytes_extended((const unsigned char *) id, sizeof(TippyRowId), RelationGetRelid(rel));
	Hint *bucket;

	/* Unlike palloc0(), this takes memory only as it is used. */
	if (unlikely(hints == NULL) && (hints = calloc(BUCKETS, HINTS_PER_BUCKET * sizeof(Hint))) == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	bucket = &hints[hash % BUCKETS * HINTS_PER_BUCKET];
	*tag = (uint16) (hash >> 32);

	for (Hint *hint = bucket; hint < bucket + HINTS_PER_BUCKET; hint++)
		if (hint->tag == *tag || !ItemPointerIsValid(&hint->tid))
			return hint;
	return &bucket[(hash >> 48) % HINTS_PER_BUCKET];
}

void
tippy_locator_remember(Relation rel, const TippyRowId *id, ItemPointer tid)
{
	uint16 tag;
	Hint *hint = hint_for(rel, id, &tag);

	*hint = (Hint){tag, *tid};
}

/* Remember the versions on a page that nothing is known to have replaced. */
static void
remember_page(Relation rel, BlockNumber block)
{
	Buffer buffer = ReadBuffer(rel, block);

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	for (OffsetNumber offset = PageGetMaxOffsetNumber(BufferGetPage(buffer)); offset >= FirstOffsetNumber; offset--)
	{
		HeapTupleData stub;
		TippyVersion version;

		if (tippy_stub_at(buffer, offset, &stub) && ItemPointerEquals(&stub.t_self, &stub.t_data->t_ctid) &&
			!HeapTupleHeaderXminInvalid(stub.t_data) && tippy_stub_parse(stub.t_data, stub.t_len, &version))
			tippy_locator_remember(rel, &version.id, &stub.t_self);
	}
	UnlockReleaseBuffer(buffer);
}

/* The table reaches as far as the row that the slot still holds, and asking for the table's size is a system call. */
static bool
has_block(Relation rel, BlockNumber block, TupleTableSlot *slot)
{
	return (!TTS_EMPTY(slot) && ItemPointerIsValid(&slot->tts_tid) &&
			ItemPointerGetBlockNumber(&slot->tts_tid) >= block) ||
		   block < RelationGetNumberOfBlocks(rel);
}

static bool
try_place(Relation rel, ItemPointer tid, const TippyRowId *id, Snapshot snapshot, TupleTableSlot *slot)
{
	return ItemPointerIsValid(tid) && has_block(rel, ItemPointerGetBlockNumber(tid), slot) &&
		   tippy_fetch_version(rel, tid, snapshot, false, slot) && tippy_same_row(&tippy_slot_version(slot)->id, id);
}

bool
tippy_copy_find(Relation rel, const TippyRowId *id, Snapshot snapshot, TupleTableSlot *slot)
{
	uint16 tag;
	Hint *hint = hint_for(rel, id, &tag);
	TippyStoreScan *scan;
	const TippyValue *value;
	StringInfoData places;
	bool found = false;

	if (hint->tag == tag && try_place(rel, &hint->tid, id, snapshot, slot))
		return true;

	initStringInfo(&places);
	scan = tippy_space_scan(tippy_space_of(rel), TIPPY_KIND_LOCATOR, id, true);
	while ((value = tippy_store_scan_next(scan)) != NULL)
		if (value->length == sizeof(ItemPointerData))
			appendBinaryStringInfo(&places, value->data, sizeof(ItemPointerData));
	tippy_store_scan_end(scan);

	/* The newest is the likeliest. */
	for (int i = places.len / (int) sizeof(ItemPointerData) - 1; i >= 0 && !found; i--)
		found = try_place(rel, (ItemPointer) places.data + i, id, snapshot, slot);
	pfree(places.data);
	if (found)
		remember_page(rel, ItemPointerGetBlockNumber(&slot->tts_tid));
	else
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
