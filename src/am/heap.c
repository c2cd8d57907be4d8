/*
 * heap.c
 *	  Stubs, and all that tippy assumes about how heap treats them.
 *
 * A stub is a heap tuple of no attributes with a payload where their data
 * would be.  Heap moves it around whole, and whatever deforms it by mistake
 * reads NULLs.  In the server's byte order:
 *
 *		bytes 0-22	heap's tuple header
 *		byte 23		in the header's padding, the version of this format, plus
 *					128 if the row has large columns
 *		bytes 24-39	the shard key
 *		bytes 40-47	the clock
 *		bytes 48-55	the serial, only if it is not zero
 *
 * Heap looks at a tuple's columns in three places: to choose the kind of an
 * update, to log a replica identity, and to build an index.  Here it is given
 * the answers instead.  The other files use only heap's exported functions and
 * callbacks, in the way that they are meant to be used.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/smgr.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "am/internal.h"
#include "common/progress.h"

#define STUB_FORMAT 1
#define STUB_HAS_LARGE 0x80
#define STUB_HEADER MAXALIGN(SizeofHeapTupleHeader)
#define STUB_SHORT (STUB_HEADER + sizeof(TippyKey) + sizeof(uint64))
#define STUB_LONG (STUB_SHORT + sizeof(uint64))

#define ATTRIBUTE_BIT(attnum) ((attnum) - (FirstLowInvalidHeapAttributeNumber))

typedef struct StubPayload
{
	TippyKey key;
	uint64 clock;
	uint64 serial;
} StubPayload;

typedef struct BuildScan
{
	Relation rel;
	const TableAmRoutine *routine;
	TippyBuildVisitor visitor;
	void *arg;
} BuildScan;

const TableAmRoutine *tippy_heap;

HeapTuple
tippy_stub_form(const TippyVersion *version, bool has_large)
{
	StubPayload payload = {version->id.key, version->clock, version->id.serial};
	HeapTuple stub = palloc0(HEAPTUPLESIZE + STUB_LONG);

	stub->t_len = payload.serial != 0 ? STUB_LONG : STUB_SHORT;
	stub->t_data = (HeapTupleHeader) ((char *) stub + HEAPTUPLESIZE);
	stub->t_data->t_hoff = STUB_HEADER;
	stub->t_data->t_bits[0] = STUB_FORMAT | (has_large ? STUB_HAS_LARGE : 0);
	ItemPointerSetInvalid(&stub->t_self);
	ItemPointerSetInvalid(&stub->t_data->t_ctid);
	memcpy((char *) stub->t_data + STUB_HEADER, &payload, sizeof(payload));
	return stub;
}

/* Tell a stub from any tuple of a heap table: without attributes, that has no data. */
bool
tippy_is_stub(uint16 infomask2, uint8 hoff, Size length)
{
	return (infomask2 & HEAP_NATTS_MASK) == 0 && length > hoff;
}

bool
tippy_stub_parse(HeapTupleHeader stub, Size length, TippyVersion *version)
{
	const StubPayload *payload = (const StubPayload *) ((char *) stub + STUB_HEADER);

	if ((length != STUB_SHORT && length != STUB_LONG) || HeapTupleHeaderGetNatts(stub) != 0 ||
		(stub->t_bits[0] & ~STUB_HAS_LARGE) != STUB_FORMAT)
		return false;
	version->id.key = payload->key;
	version->id.serial = length == STUB_LONG ? payload->serial : 0;
	version->clock = payload->clock;
	return true;
}

void
tippy_stub_read(HeapTuple stub, TippyVersion *version)
{
	if (!tippy_stub_parse(stub->t_data, stub->t_len, version))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("invalid stub at (%u,%u) in table \"%s\"", ItemPointerGetBlockNumber(&stub->t_self),
							   ItemPointerGetOffsetNumber(&stub->t_self), get_rel_name(stub->t_tableOid)),
						errdetail("The page is damaged, or a later version of tippy wrote it.")));
}

/* Point "stub" at an item of a locked page.  It stays there while the page is pinned. */
bool
tippy_stub_at(Buffer buffer, OffsetNumber offset, HeapTuple stub)
{
	Page page = BufferGetPage(buffer);
	ItemId item;

	if (offset < FirstOffsetNumber || offset > PageGetMaxOffsetNumber(page))
		return false;
	item = PageGetItemId(page, offset);
	if (!ItemIdIsNormal(item))
		return false;
	stub->t_data = (HeapTupleHeader) PageGetItem(page, item);
	stub->t_len = ItemIdGetLength(item);
	ItemPointerSet(&stub->t_self, BufferGetBlockNumber(buffer), offset);
	return true;
}

/* Does a row have large columns?  Its stub knows, so most deletes need not fetch the row. */
bool
tippy_stub_has_large(Relation rel, ItemPointer tid)
{
	HeapTupleData stub = {.t_self = *tid};
	Buffer buffer;
	bool result;

	if (!OidIsValid(rel->rd_rel->reltoastrelid) || !heap_fetch(rel, SnapshotAny, &stub, &buffer, false))
		return false;
	result = (stub.t_data->t_bits[0] & STUB_HAS_LARGE) != 0;
	ReleaseBuffer(buffer);
	return result;
}

/* Give a real row the place and the transaction fields of its stub. */
void
tippy_stub_lend_header(HeapTupleHeader stub, ItemPointer tid, HeapTuple row)
{
	HeapTupleHeader header = row->t_data;

	row->t_self = *tid;
	header->t_choice.t_heap = stub->t_choice.t_heap;
	header->t_ctid = stub->t_ctid;
	header->t_infomask = (header->t_infomask & ~HEAP_XACT_MASK) | (stub->t_infomask & HEAP_XACT_MASK);
	header->t_infomask2 = (header->t_infomask2 & ~HEAP2_XACT_MASK) | (stub->t_infomask2 & HEAP2_XACT_MASK);
}

/*
 * Copy a relation's descriptor, to show heap an altered one.  The copy is good
 * only until invalidations are next accepted, which heap_update() and
 * heap_delete() never do, even when they wait.  What they would open on first
 * use is opened beforehand, so that it belongs to the original.
 */
static void
borrow_relation(Relation rel, RelationData *copy)
{
	(void) RelationGetSmgr(rel);
	(void) pgstat_should_count_relation(rel);
	*copy = *rel;
}

/*
 * Make a set of attributes that heap will find changed in a stub if, and only
 * if, any of the given kind differs between the real rows.  Heap takes the
 * whole row, attribute 0, as always changed, and tableoid as never.
 */
static Bitmapset *
stand_in_attributes(Relation rel, IndexAttrBitmapKind kind, HeapTuple old_row, HeapTuple new_row)
{
	bool changed = tippy_columns_differ(rel, RelationGetIndexAttrBitmap(rel, kind), old_row, new_row);

	return bms_make_singleton(ATTRIBUTE_BIT(changed ? 0 : TableOidAttributeNumber));
}

bool
tippy_column_is_indexed(Relation rel, AttrNumber attnum)
{
#if PG_VERSION_NUM >= 160000
	return bms_is_member(ATTRIBUTE_BIT(attnum), RelationGetIndexAttrBitmap(rel, INDEX_ATTR_BITMAP_HOT_BLOCKING)) ||
		   bms_is_member(ATTRIBUTE_BIT(attnum), RelationGetIndexAttrBitmap(rel, INDEX_ATTR_BITMAP_SUMMARIZED));
#else
	return bms_is_member(ATTRIBUTE_BIT(attnum), RelationGetIndexAttrBitmap(rel, INDEX_ATTR_BITMAP_ALL));
#endif
}

/* Compare as heap does, byte by byte. */
bool
tippy_column_differs(Relation rel, int attnum, HeapTuple old_row, HeapTuple new_row)
{
	TupleDesc desc = RelationGetDescr(rel);
	Form_pg_attribute column = TupleDescAttr(desc, attnum - 1);
	bool old_null;
	bool new_null;
	Datum old_value = heap_getattr(old_row, attnum, desc, &old_null);
	Datum new_value = heap_getattr(new_row, attnum, desc, &new_null);

	return old_null != new_null || (!old_null && !datumIsEqual(old_value, new_value, column->attbyval, column->attlen));
}

/* The same for any of a set, which is offset as the relcache's are. */
bool
tippy_columns_differ(Relation rel, const Bitmapset *columns, HeapTuple old_row, HeapTuple new_row)
{
	int bit = -1;

	while ((bit = bms_next_member(columns, bit)) >= 0)
	{
		int attnum = bit + FirstLowInvalidHeapAttributeNumber;

		if (attnum <= 0 || tippy_column_differs(rel, attnum, old_row, new_row))
			return true;
	}
	return false;
}

/* Replace a stub, with the lock mode and the HOT decision that the real rows call for. */
TM_Result
tippy_stub_update(Relation rel, ItemPointer old_tid, HeapTuple old_row, HeapTuple new_row, HeapTuple stub,
				  CommandId cid, Snapshot crosscheck, bool wait, TM_FailureData *failure, LockTupleMode *lockmode,
				  TU_UpdateIndexes *update_indexes)
{
	Bitmapset *keys = stand_in_attributes(rel, INDEX_ATTR_BITMAP_KEY, old_row, new_row);
	RelationData copy;
	TM_Result result;

#if PG_VERSION_NUM >= 160000
	Bitmapset *indexed = stand_in_attributes(rel, INDEX_ATTR_BITMAP_HOT_BLOCKING, old_row, new_row);
	Bitmapset *summarized = stand_in_attributes(rel, INDEX_ATTR_BITMAP_SUMMARIZED, old_row, new_row);

	borrow_relation(rel, &copy);
	copy.rd_attrsvalid = true;
	copy.rd_hotblockingattr = indexed;
	copy.rd_summarizedattr = summarized;
	copy.rd_keyattr = keys;
	copy.rd_idattr = NULL;
	result = heap_update(&copy, old_tid, stub, cid, crosscheck, wait, failure, lockmode, update_indexes);
#else
	Bitmapset *indexed = stand_in_attributes(rel, INDEX_ATTR_BITMAP_ALL, old_row, new_row);

	borrow_relation(rel, &copy);
	copy.rd_indexattr = indexed;
	copy.rd_keyattr = keys;
	copy.rd_idattr = NULL;
	result = heap_update(&copy, old_tid, stub, cid, crosscheck, wait, failure, lockmode);
	*update_indexes = result == TM_Ok && !HeapTupleIsHeapOnly(stub);
#endif
	return result;
}

/*
 * Delete a stub.  Under REPLICA IDENTITY FULL heap logs the old tuple without
 * deforming it, and that lets logical decoding recognize the record as ours.
 */
TM_Result
tippy_stub_delete(Relation rel, ItemPointer tid, CommandId cid, Snapshot crosscheck, bool wait, TM_FailureData *failure,
				  bool changing_partition)
{
	FormData_pg_class class;
	RelationData copy;

	borrow_relation(rel, &copy);
	memcpy(&class, rel->rd_rel, CLASS_TUPLE_SIZE);
	class.relreplident = REPLICA_IDENTITY_FULL;
	copy.rd_rel = &class;
	return heap_delete(&copy, tid, cid, crosscheck, wait, failure, changing_partition);
}

static void
visit_for_build(Relation index, ItemPointer root, Datum *values, bool *isnull, bool alive, void *arg)
{
	BuildScan *build = arg;

	build->rel->rd_tableam = build->routine;
	build->visitor((ItemPointer) DatumGetPointer(values[0]), root, alive, build->arg);
	build->rel->rd_tableam = tippy_heap;
}

/*
 * Let heap decide which versions belong in an index, by building one on ctid.
 *
 * Heap's scan refuses the tables of other access methods, so the relation
 * passes for heap while that runs, though not in the visitor, which may run a
 * user's code.  A copy of the descriptor would not survive the invalidations
 * that such code can bring.
 */
double
tippy_stub_build_scan(Relation rel, Relation index, IndexInfo *info, bool allow_sync, bool any_visible, bool progress,
					  BlockNumber first, BlockNumber count, TableScanDesc scan, TippyBuildVisitor visitor, void *arg)
{
	BuildScan build = {rel, rel->rd_tableam, visitor, arg};
	IndexInfo on_ctid = *info;
	volatile double rows = 0;

	on_ctid.ii_NumIndexAttrs = 1;
	on_ctid.ii_NumIndexKeyAttrs = 1;
	on_ctid.ii_IndexAttrNumbers[0] = SelfItemPointerAttributeNumber;
	on_ctid.ii_Expressions = NIL;
	on_ctid.ii_ExpressionsState = NIL;
	on_ctid.ii_Predicate = NIL;
	on_ctid.ii_PredicateState = NULL;

	rel->rd_tableam = tippy_heap;
	PG_TRY();
	{
		rows = tippy_heap->index_build_range_scan(rel, index, &on_ctid, allow_sync, any_visible, progress, first, count,
												  visit_for_build, &build, scan);
	}
	PG_FINALLY();
	{
		rel->rd_tableam = build.routine;
	}
	PG_END_TRY();

	info->ii_BrokenHotChain = on_ctid.ii_BrokenHotChain;
	return rows;
}

/*
 * This backend's unreported change to the table's count of dead rows.
 *
 * Heap lowers it when a reader prunes a page, since that frees the space.  A
 * value outlives its stub until VACUUM, so readers put the count back, or
 * autovacuum would never come to a table whose updates are all HOT.
 */
int64 *
tippy_pending_dead_rows(Relation rel)
{
	static int64 uncounted;

	if (!pgstat_should_count_relation(rel))
		return &uncounted;
#if PG_VERSION_NUM >= 160000
	return &rel->pgstat_info->counts.delta_dead_tuples;
#else
	return &rel->pgstat_info->t_counts.t_delta_dead_tuples;
#endif
}

/* Remove a pinned page's dead stubs, however much room it has, unless it is in use. */
static void
prune_page(Relation rel, Buffer buffer)
{
	GlobalVisState *horizon = GlobalVisTestFor(rel);

	if (!ConditionalLockBufferForCleanup(buffer))
		return;
	if (!PageIsNew(BufferGetPage(buffer)))
	{
#if PG_VERSION_NUM >= 170000
		PruneFreezeResult result;
		OffsetNumber offset;

		heap_page_prune_and_freeze(rel, buffer, horizon, 0, NULL, &result, PRUNE_ON_ACCESS, &offset, NULL, NULL);
#else
		int newly_dead;

		heap_page_prune(rel, buffer, InvalidTransactionId, horizon, InvalidTransactionId, 0, &newly_dead, NULL);
#endif
	}
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
}

/*
 * Visit the stubs that a snapshot sees, copies too, without counting as a scan.
 * A stub never moves, so none is missed that was there when the walk began.
 */
void
tippy_stub_walk(Relation rel, Snapshot snapshot, BufferAccessStrategy strategy, bool prune, TippyStubVisitor visitor,
				void *arg)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);

	tippy_progress_begin(RelationGetRelid(rel), "reading stubs", blocks);
	for (BlockNumber block = 0; block < blocks; block++)
	{
		HeapTupleData stubs[MaxHeapTuplesPerPage];
		int count = 0;
		Buffer buffer;
		int last;

		tippy_vacuum_delay_point();
		buffer = ReadBufferExtended(rel, MAIN_FORKNUM, block, RBM_NORMAL, strategy);
		if (prune)
			prune_page(rel, buffer);

		LockBuffer(buffer, BUFFER_LOCK_SHARE);
		last = Min(PageGetMaxOffsetNumber(BufferGetPage(buffer)), MaxHeapTuplesPerPage);
		for (int offset = FirstOffsetNumber; offset <= last; offset++)
		{
			stubs[count].t_tableOid = RelationGetRelid(rel);
			if (tippy_stub_at(buffer, offset, &stubs[count]) &&
				HeapTupleSatisfiesVisibility(&stubs[count], snapshot, buffer))
				count++;
		}
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);

		for (int i = 0; i < count; i++)
			visitor(&stubs[i], arg);
		ReleaseBuffer(buffer);
		tippy_progress_advance();
	}
	tippy_progress_end();
}
