/*
 * scan.c
 *	  Read rows: scans of every kind, and fetches by TID.
 *
 * Each callback lets heap's find a stub, and passes over it if it is a copy.
 * The scan descriptors are heap's own.  SnapshotAny sees copies, as it sees all
 * else: it serves rewrites, and callers that have a row's TID in hand.
 */
#include "postgres.h"

#include "executor/tuptable.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "utils/snapmgr.h"

#include "am/internal.h"

/* Our bits in rs_flags, far above PostgreSQL's ScanOptions. */
#define SCAN_HIDES_COPIES (1U << 30)
#define SCAN_FEEDS_REWRITE (1U << 29)

/* Evaluate a call to heap that may prune; see tippy_pending_dead_rows(). */
#define KEEPING_DEAD_COUNT(rel, statement) \
	do \
	{ \
		int64 *dead_rows_ = tippy_pending_dead_rows(rel); \
		int64 before_ = *dead_rows_; \
\
		statement; \
		*dead_rows_ = before_; \
	} while (0)

typedef struct IndexFetch
{
	IndexFetchTableData base;
	IndexFetchTableData *heap;
	bool shared;
} IndexFetch;

/* The running ANALYZE; they do not nest. */
static struct
{
	double dead_per_block; /* according to the statistics */
	double dead_expected;
	double dead_found;
} analysis;

static bool
sees_copies(Snapshot snapshot)
{
	return snapshot == NULL || snapshot->snapshot_type == SNAPSHOT_ANY ||
		   snapshot->snapshot_type == SNAPSHOT_NON_VACUUMABLE;
}

static bool
take_stub(TableScanDesc scan, TupleTableSlot *slot, bool found)
{
	if (!found)
		ExecClearTuple(slot);
	return tippy_slot_accept(slot, scan->rs_rd, found, (scan->rs_flags & SCAN_HIDES_COPIES) != 0);
}

/*
 * ANALYZE overwrites the count of dead rows with what it finds in the pages.
 * That leaves out the values whose stubs were pruned, so we tell it of those.
 */
static void
begin_analysis(Relation rel)
{
	PgStat_StatTabEntry *statistics = pgstat_fetch_stat_tabentry(RelationGetRelid(rel));
	int64 dead = *tippy_pending_dead_rows(rel) + (statistics != NULL ? tippy_stat_dead_tuples(statistics) : 0);

	analysis.dead_per_block = (double) dead / Max(RelationGetNumberOfBlocks(rel), 1);
	analysis.dead_expected = 0;
	analysis.dead_found = 0;
}

static TableScanDesc
scan_begin(Relation rel, Snapshot snapshot, int nkeys, ScanKey keys, ParallelTableScanDesc parallel, uint32 flags)
{
	TippyRewrite *rewrite = (flags & SO_TYPE_SEQSCAN) ? tippy_rewrite_awaiting(rel) : NULL;
	TableScanDesc scan;

	if (nkeys > 0)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("tippy tables do not support scan keys"),
						errhint("Test the rows that the scan returns instead.")));
	if (flags & SO_TYPE_ANALYZE)
		begin_analysis(rel);
	if (rewrite != NULL)
		flags |= SCAN_FEEDS_REWRITE;
	if (!sees_copies(snapshot) && !(rewrite != NULL && rewrite->keeps_copies) && tippy_is_shared(rel))
		flags |= SCAN_HIDES_COPIES;

	scan = tippy_heap->scan_begin(rel, snapshot, 0, NULL, parallel, flags | TIPPY_SO_NEED_TUPLES);
	if (rewrite != NULL)
		rewrite->scan = scan;
	return scan;
}

TableScanDesc
tippy_beginscan_all(Relation rel, Snapshot snapshot)
{
	return tippy_heap->scan_begin(rel, snapshot, 0, NULL, NULL, SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_PAGEMODE);
}

static void
scan_end(TableScanDesc scan)
{
	if (scan->rs_flags & SCAN_FEEDS_REWRITE)
		tippy_rewrite_of_scan(scan)->scan = NULL;
	tippy_heap->scan_end(scan);
}

static bool
scan_next(TableScanDesc scan, ScanDirection direction, TupleTableSlot *slot)
{
	bool found;

	do
		KEEPING_DEAD_COUNT(scan->rs_rd, found = heap_getnextslot(scan, direction, tippy_slot_receive(slot)));
	while (!take_stub(scan, slot, found) && found);

	if (found && (scan->rs_flags & SCAN_FEEDS_REWRITE))
		tippy_rewrite_of_scan(scan)->current = tippy_slot_version(slot)->id;
	return found;
}

static bool
scan_next_in_range(TableScanDesc scan, ScanDirection direction, TupleTableSlot *slot)
{
	bool found;

	do
		KEEPING_DEAD_COUNT(scan->rs_rd, found = heap_getnextslot_tidrange(scan, direction, tippy_slot_receive(slot)));
	while (!take_stub(scan, slot, found) && found);
	return found;
}

#if PG_VERSION_NUM >= 180000
static bool
bitmap_next(TableScanDesc scan, TupleTableSlot *slot, bool *recheck, uint64 *lossy_pages, uint64 *exact_pages)
{
	bool found;

	do
	{
		TupleTableSlot *stub = tippy_slot_receive(slot);

		KEEPING_DEAD_COUNT(scan->rs_rd,
						   found = tippy_heap->scan_bitmap_next_tuple(scan, stub, recheck, lossy_pages, exact_pages));
	} while (!take_stub(scan, slot, found) && found);
	return found;
}
#else
static bool
bitmap_next_block(TableScanDesc scan, struct TBMIterateResult *block)
{
	bool found;

	KEEPING_DEAD_COUNT(scan->rs_rd, found = tippy_heap->scan_bitmap_next_block(scan, block));
	return found;
}

static bool
bitmap_next(TableScanDesc scan, struct TBMIterateResult *block, TupleTableSlot *slot)
{
	bool found;

	do
		found = tippy_heap->scan_bitmap_next_tuple(scan, block, tippy_slot_receive(slot));
	while (!take_stub(scan, slot, found) && found);
	return found;
}
#endif

static bool
sample_next_block(TableScanDesc scan, struct SampleScanState *state)
{
	bool found;

	KEEPING_DEAD_COUNT(scan->rs_rd, found = tippy_heap->scan_sample_next_block(scan, state));
	return found;
}

static bool
sample_next(TableScanDesc scan, struct SampleScanState *state, TupleTableSlot *slot)
{
	bool found;

	do
		found = tippy_heap->scan_sample_next_tuple(scan, state, tippy_slot_receive(slot));
	while (!take_stub(scan, slot, found) && found);
	return found;
}

/*
 * Heap keeps the page locked from its first row to its last.  We unlock it
 * between rows, since reading one may wait for the store.  Copies are sampled:
 * the statistics describe all that this node holds.
 */
static bool
analyze_next(TableScanDesc scan, TransactionId oldest_xmin, double *live, double *dead, TupleTableSlot *slot)
{
	Buffer buffer = ((HeapScanDesc) scan)->rs_cbuf;
	bool found;

	if (((HeapScanDesc) scan)->rs_cindex > FirstOffsetNumber)
		LockBuffer(buffer, BUFFER_LOCK_SHARE);
	found =
		tippy_heap->scan_analyze_next_tuple(scan, oldest_xmin, live, &analysis.dead_found, tippy_slot_receive(slot));
	if (found)
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
	else
	{
		analysis.dead_expected += analysis.dead_per_block;
		*dead = Max(analysis.dead_found, analysis.dead_expected);
	}
	return tippy_slot_accept(slot, scan->rs_rd, found, false);
}

static IndexFetchTableData *
index_fetch_begin(Relation rel)
{
	IndexFetch *fetch = palloc(sizeof(IndexFetch));

	*fetch = (IndexFetch){{rel}, tippy_heap->index_fetch_begin(rel), tippy_is_shared(rel)};
	return &fetch->base;
}

static void
index_fetch_reset(IndexFetchTableData *fetch)
{
	tippy_heap->index_fetch_reset(((IndexFetch *) fetch)->heap);
}

static void
index_fetch_end(IndexFetchTableData *fetch)
{
	tippy_heap->index_fetch_end(((IndexFetch *) fetch)->heap);
	pfree(fetch);
}

/* Heap has seen a live version if it found a copy, so it has not set "all_dead". */
static bool
index_fetch(IndexFetchTableData *base, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot, bool *call_again,
			bool *all_dead)
{
	IndexFetch *fetch = (IndexFetch *) base;

	do
	{
		TupleTableSlot *stub = tippy_slot_receive(slot);
		bool found;

		KEEPING_DEAD_COUNT(
			base->rel, found = tippy_heap->index_fetch_tuple(fetch->heap, tid, snapshot, stub, call_again, all_dead));
		if (tippy_slot_accept(slot, base->rel, found, fetch->shared && !sees_copies(snapshot)))
			return true;
	} while (*call_again);
	return false;
}

bool
tippy_fetch_version(Relation rel, ItemPointer tid, Snapshot snapshot, bool hide_copies, TupleTableSlot *slot)
{
	/* The TID may be the slot's own. */
	ItemPointerData wanted = *tid;
	bool found = tippy_heap->tuple_fetch_row_version(rel, &wanted, snapshot, tippy_slot_receive(slot));

	return tippy_slot_accept(slot, rel, found, hide_copies);
}

static bool
fetch_version(Relation rel, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot)
{
	return tippy_fetch_version(rel, tid, snapshot, !sees_copies(snapshot) && tippy_is_shared(rel), slot);
}

static bool
satisfies_snapshot(Relation rel, TupleTableSlot *slot, Snapshot snapshot)
{
	TupleTableSlot *stub = tippy_slot_stub(slot);
	HeapTupleData tuple = {.t_self = slot->tts_tid};
	Buffer buffer;

	if (stub != NULL)
		return tippy_heap->tuple_satisfies_snapshot(rel, stub, snapshot);
	if (!heap_fetch(rel, snapshot, &tuple, &buffer, false))
		return false;
	ReleaseBuffer(buffer);
	return true;
}

static TM_Result
lock_version(Relation rel, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot, CommandId cid, LockTupleMode mode,
			 LockWaitPolicy wait_policy, uint8 flags, TM_FailureData *failure)
{
	ItemPointerData wanted = *tid;
	TupleTableSlot *stub = ExecClearTuple(tippy_slot_receive(slot));
	TM_Result result = tippy_heap->tuple_lock(rel, &wanted, snapshot, stub, cid, mode, wait_policy, flags, failure);

	tippy_slot_accept(slot, rel, !TTS_EMPTY(stub), false);
	*tid = wanted;
	return result;
}

void
tippy_scan_callbacks(TableAmRoutine *routine)
{
	routine->scan_begin = scan_begin;
	routine->scan_end = scan_end;
	routine->scan_getnextslot = scan_next;
	routine->scan_getnextslot_tidrange = scan_next_in_range;
#if PG_VERSION_NUM < 180000
	routine->scan_bitmap_next_block = bitmap_next_block;
#endif
	routine->scan_bitmap_next_tuple = bitmap_next;
	routine->scan_sample_next_block = sample_next_block;
	routine->scan_sample_next_tuple = sample_next;
	routine->scan_analyze_next_tuple = analyze_next;
	routine->index_fetch_begin = index_fetch_begin;
	routine->index_fetch_reset = index_fetch_reset;
	routine->index_fetch_end = index_fetch_end;
	routine->index_fetch_tuple = index_fetch;
	routine->tuple_fetch_row_version = fetch_version;
	routine->tuple_satisfies_snapshot = satisfies_snapshot;
	routine->tuple_lock = lock_version;
}
