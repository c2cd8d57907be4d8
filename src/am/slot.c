/*
 * slot.c
 *	  The slot that holds a stub, and fetches its row when a column is read.
 *
 * count(*), unique checks and the rows that ANALYZE passes over so never touch
 * the store.  The slot pins the stub's page, which keeps the stub from being
 * pruned and therefore its value from being swept.
 *
 * The slot begins with a heap tuple slot, whose callbacks do all the work once
 * the row is there, and embeds the buffer slot that heap's callbacks fill.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/tuptable.h"
#include "storage/bufmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "am/internal.h"

/*
 * A slot fetches all of a page's rows at once when it has had to look up this
 * many of them: at once after a batch that paid off, late after one that did not.
 */
#define BATCH_EAGER 1
#define BATCH_FIRST 4
#define BATCH_WARY 16

typedef struct Batch
{
	MemoryContext context;
	BlockNumber block; /* of the last row fetched */
	int rows;		   /* fetched from that block */
	int requests;	   /* those of them that had to be looked up */
	bool dense;		   /* many rows of the block before were fetched */
	int threshold;
	int count;
	OffsetNumber last;
	TippyValue *values;
	int16 *positions; /* in "values", by offset number; -1 for none */
} Batch;

typedef struct TippySlot
{
	HeapTupleTableSlot row;
	BufferHeapTupleTableSlot stub;

	HeapTupleHeader pinned; /* the stub in its page, or NULL */
	bool has_header;		/* are there system columns? */
	bool has_version;
	bool hide_copies;
	TippyVersion version;
	TippySpace space;
	Oid toast;
	Batch batch;
	TippyReading reading;
	StringInfoData room; /* for the row, unless it has large columns */
} TippySlot;

static TippySlot *
as_tippy_slot(TupleTableSlot *slot)
{
	if (unlikely(slot->tts_ops != &TippySlotOps))
		elog(ERROR, "slot was not made for a tippy table");
	return (TippySlot *) slot;
}

/* Judging by hint bits alone, is this a version that new snapshots do not see? */
static bool
looks_dead(HeapTupleHeader stub)
{
	return HeapTupleHeaderXminInvalid(stub) ||
		   ((stub->t_infomask & HEAP_XMAX_COMMITTED) && !HEAP_XMAX_IS_LOCKED_ONLY(stub->t_infomask));
}

/* Field by field: this is called for every row, and a structure's copy would wait for its stores. */
static inline void
set_key(TippyValueKey *key, const TippySlot *slot, const TippyVersion *version)
{
	key->space.database = slot->space.database;
	key->space.storage = slot->space.storage;
	key->kind = TIPPY_KIND_ROW;
	key->row.key = version->id.key;
	key->row.serial = version->id.serial;
	key->clock = version->clock;
	key->part = 0;
}

/* Fetch the rows of the pinned page that the reader is likely to want. */
static void
fetch_batch(TippySlot *slot)
{
	Batch *batch = &slot->batch;
	Buffer buffer = slot->stub.buffer;
	bool reads_the_past = looks_dead(slot->pinned);
	MemoryContext caller;
	int count = 0;

	batch->count = 0;
	if (batch->context == NULL)
		batch->context =
			AllocSetContextCreate(slot->row.base.tts_mcxt, "tippy page", 120 * 1024, 64 * 1024, 1024 * 1024);
	MemoryContextReset(batch->context);
	caller = MemoryContextSwitchTo(batch->context);
	batch->values = palloc(MaxHeapTuplesPerPage * sizeof(TippyValue));
	batch->positions = palloc((MaxHeapTuplesPerPage + 1) * sizeof(int16));

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	batch->last = Min(PageGetMaxOffsetNumber(BufferGetPage(buffer)), MaxHeapTuplesPerPage);
	for (int offset = FirstOffsetNumber; offset <= batch->last; offset++)
	{
		HeapTupleData stub;
		TippyVersion version;

		batch->positions[offset] = -1;
		if (!tippy_stub_at(buffer, offset, &stub) || !tippy_stub_parse(stub.t_data, stub.t_len, &version) ||
			(looks_dead(stub.t_data) && !reads_the_past) ||
			(slot->hide_copies && !tippy_placement->is_primary(&version.id.key)))
			continue;
		batch->positions[offset] = (int16) count;
		set_key(&batch->values[count++].key, slot, &version);
	}
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);

	tippy_store_get_many(batch->values, count, &slot->reading);
	batch->count = count;
	MemoryContextSwitchTo(caller);
}

static void
leave_block(Batch *batch, BlockNumber next)
{
	if (batch->count > 0)
		batch->threshold = batch->requests * 4 >= batch->count ? BATCH_EAGER : BATCH_WARY;
	batch->dense = batch->rows >= BATCH_WARY;
	batch->block = next;
	batch->rows = 0;
	batch->requests = 0;
	batch->count = 0;
}

/* Append the slot's value to its room, if the batch has it. */
static bool
take_from_batch(TippySlot *slot)
{
	Batch *batch = &slot->batch;
	OffsetNumber offset = ItemPointerGetOffsetNumber(&slot->row.base.tts_tid);
	const TippyValue *value;

	if (batch->count == 0 || offset > batch->last || batch->positions[offset] < 0)
		return false;

	/* The page may have changed since, or the slot may have moved to another table. */
	value = &batch->values[batch->positions[offset]];
	if (value->data == NULL || value->key.clock != slot->version.clock ||
		!tippy_same_space(value->key.space, slot->space))
		return false;
	appendBinaryStringInfo(&slot->room, value->data, (int) value->length);
	return true;
}

/* Append the slot's value to its room, by the cheapest way that has it. */
static bool
fetch_value(TippySlot *slot, const TippyValueKey *key)
{
	Batch *batch = &slot->batch;
	BlockNumber block = ItemPointerGetBlockNumber(&slot->row.base.tts_tid);

	if (block != batch->block)
		leave_block(batch, block);
	batch->rows++;
	if (batch->count == 0 && (tippy_store_get_next(key, &slot->room, &slot->reading) ||
							  (batch->dense && tippy_store_get_passing(key, &slot->room, &slot->reading))))
		return true;
	if (++batch->requests == batch->threshold)
		fetch_batch(slot);
	return take_from_batch(slot) || tippy_store_get(key, &slot->room, &slot->reading);
}

static void
report_missing(TupleTableSlot *base)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("row (%u,%u) of table \"%s\" is missing from LevelDB", ItemPointerGetBlockNumber(&base->tts_tid),
					ItemPointerGetOffsetNumber(&base->tts_tid), get_rel_name(base->tts_tableOid)),
			 errhint("If this database was copied from a template while tippy was not in "
					 "shared_preload_libraries, copy it again.  Otherwise, tippy.verify() lists the damage; "
					 "restore the server from a backup.")));
}

/* Fetch the row, unless it is there already or the slot holds no stub. */
static void
load_row(TippySlot *slot)
{
	TupleTableSlot *base = &slot->row.base;
	MemoryContext caller;
	TippyValue value;

	if (slot->row.tuple != NULL || slot->pinned == NULL)
		return;
	if (unlikely(slot->room.data == NULL))
	{
		caller = MemoryContextSwitchTo(base->tts_mcxt);
		initStringInfo(&slot->room);
		MemoryContextSwitchTo(caller);
	}
	slot->room.len = TIPPY_ROW_HEADROOM;
	set_key(&value.key, slot, &slot->version);
	if (!fetch_value(slot, &value.key))
		report_missing(base);
	value.data = slot->room.data + TIPPY_ROW_HEADROOM;
	value.length = slot->room.len - TIPPY_ROW_HEADROOM;

	slot->row.tuple = tippy_row_decode_in_place(&value);
	if (slot->row.tuple == NULL)
	{
		caller = MemoryContextSwitchTo(base->tts_mcxt);
		slot->row.tuple = tippy_row_decode(&value, slot->toast);
		base->tts_flags |= TTS_FLAG_SHOULDFREE;
		MemoryContextSwitchTo(caller);
	}
	slot->row.tuple->t_tableOid = base->tts_tableOid;
}

/* The same, for a caller who may look at the header, which changes as the row is locked or updated. */
static void
load_tuple(TippySlot *slot)
{
	load_row(slot);
	if (slot->pinned != NULL)
		tippy_stub_lend_header(slot->pinned, &slot->row.base.tts_tid, slot->row.tuple);
}

static void
unpin(TippySlot *slot)
{
	slot->pinned = NULL;
	if (!TTS_EMPTY(&slot->stub.base.base))
		ExecClearTuple(&slot->stub.base.base);
}

static void
forget_row(TippySlot *slot)
{
	TTSOpsHeapTuple.clear(&slot->row.base);
	slot->pinned = NULL;
	slot->has_header = false;
	slot->has_version = false;
}

static void
slot_init(TupleTableSlot *base)
{
	TippySlot *slot = (TippySlot *) base;
	TupleTableSlot stub = {.type = T_TupleTableSlot,
						   .tts_flags = TTS_FLAG_EMPTY,
						   .tts_ops = &TTSOpsBufferHeapTuple,
						   .tts_mcxt = base->tts_mcxt};

	memcpy(&slot->stub, &stub, sizeof(stub));
	slot->batch.block = InvalidBlockNumber;
	slot->batch.threshold = BATCH_FIRST;
}

/* A query keeps a slot for each partition until it ends, so an idle slot must not keep its batch. */
static void
drop_batch(Batch *batch)
{
	if (batch->context == NULL)
		return;
	leave_block(batch, InvalidBlockNumber);
	MemoryContextDelete(batch->context);
	batch->context = NULL;
}

static void
slot_release(TupleTableSlot *base)
{
	TippySlot *slot = (TippySlot *) base;

	drop_batch(&slot->batch);
	if (slot->room.data != NULL)
		pfree(slot->room.data);
	slot->room.data = NULL;
}

static void
slot_clear(TupleTableSlot *base)
{
	forget_row((TippySlot *) base);
	unpin((TippySlot *) base);
	drop_batch(&((TippySlot *) base)->batch);
}

static void
slot_deform(TupleTableSlot *base, int natts)
{
	load_row((TippySlot *) base);
	TTSOpsHeapTuple.getsomeattrs(base, natts);
}

static Datum
slot_system_column(TupleTableSlot *base, int attnum, bool *isnull)
{
	TippySlot *slot = (TippySlot *) base;

	if (slot->pinned != NULL)
	{
		HeapTupleData stub = {.t_data = slot->pinned};

		return heap_getsysattr(&stub, attnum, base->tts_tupleDescriptor, isnull);
	}
	if (!slot->has_header)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot retrieve a system column in this context")));
	return heap_getsysattr(slot->row.tuple, attnum, base->tts_tupleDescriptor, isnull);
}

#if PG_VERSION_NUM >= 170000
static bool
slot_is_own_row(TupleTableSlot *base)
{
	bool isnull;
	Datum xmin = slot_system_column(base, MinTransactionIdAttributeNumber, &isnull);

	return TransactionIdIsCurrentTransactionId(DatumGetTransactionId(xmin));
}
#endif

static void
slot_materialize(TupleTableSlot *base)
{
	load_tuple((TippySlot *) base);
	unpin((TippySlot *) base);
	TTSOpsHeapTuple.materialize(base);
}

static void
slot_copy_from(TupleTableSlot *base, TupleTableSlot *source)
{
	TippySlot *slot = (TippySlot *) base;
	MemoryContext caller = MemoryContextSwitchTo(base->tts_mcxt);
	HeapTuple tuple = ExecCopySlotHeapTuple(source);

	MemoryContextSwitchTo(caller);
	slot_clear(base);
	slot->row.tuple = tuple;
	base->tts_flags = (base->tts_flags & ~TTS_FLAG_EMPTY) | TTS_FLAG_SHOULDFREE;
	slot->has_header = ItemPointerIsValid(&tuple->t_self);
	if (source->tts_ops == &TippySlotOps)
	{
		base->tts_tid = source->tts_tid;
		slot->has_version = ((TippySlot *) source)->has_version;
		slot->version = ((TippySlot *) source)->version;
	}
}

static HeapTuple
slot_get_heap_tuple(TupleTableSlot *base)
{
	load_tuple((TippySlot *) base);
	return TTSOpsHeapTuple.get_heap_tuple(base);
}

static HeapTuple
slot_copy_heap_tuple(TupleTableSlot *base)
{
	return heap_copytuple(slot_get_heap_tuple(base));
}

#if PG_VERSION_NUM >= 180000
static MinimalTuple
slot_copy_minimal_tuple(TupleTableSlot *base, Size extra)
{
	return minimal_tuple_from_heap_tuple(slot_get_heap_tuple(base), extra);
}
#else
static MinimalTuple
slot_copy_minimal_tuple(TupleTableSlot *base)
{
	return minimal_tuple_from_heap_tuple(slot_get_heap_tuple(base));
}
#endif

const TupleTableSlotOps TippySlotOps = {
	.base_slot_size = sizeof(TippySlot),
	.init = slot_init,
	.release = slot_release,
	.clear = slot_clear,
	.getsomeattrs = slot_deform,
	.getsysattr = slot_system_column,
#if PG_VERSION_NUM >= 170000
	.is_current_xact_tuple = slot_is_own_row,
#endif
	.materialize = slot_materialize,
	.copyslot = slot_copy_from,
	.get_heap_tuple = slot_get_heap_tuple,
	.copy_heap_tuple = slot_copy_heap_tuple,
	.copy_minimal_tuple = slot_copy_minimal_tuple,
};

/* Empty a slot, and return the one in which heap is to put the next stub. */
TupleTableSlot *
tippy_slot_receive(TupleTableSlot *base)
{
	TippySlot *slot = as_tippy_slot(base);

	forget_row(slot);
	slot->stub.base.base.tts_tupleDescriptor = base->tts_tupleDescriptor;
	return &slot->stub.base.base;
}

/*
 * Take the stub that heap has put there, if it found one.  Returns false, with
 * the slot empty, if it did not or if the stub is a copy that must be hidden.
 */
bool
tippy_slot_accept(TupleTableSlot *base, Relation rel, bool found, bool hide_copies)
{
	TippySlot *slot = (TippySlot *) base;
	HeapTuple stub = slot->stub.base.tuple;

	if (found)
	{
		stub->t_tableOid = RelationGetRelid(rel);
		tippy_stub_read(stub, &slot->version);
	}
	if (!found || (hide_copies && !tippy_placement->is_primary(&slot->version.id.key)))
	{
		unpin(slot);
		return false;
	}

	base->tts_flags &= ~TTS_FLAG_EMPTY;
	base->tts_tid = stub->t_self;
	base->tts_tableOid = RelationGetRelid(rel);
	slot->pinned = stub->t_data;
	slot->has_header = true;
	slot->has_version = true;
	slot->hide_copies = hide_copies;
	slot->space = tippy_space_of(rel);
	slot->toast = rel->rd_rel->reltoastrelid;
	return true;
}

/* The buffer slot with the stub, or NULL if the slot has let go of its page. */
TupleTableSlot *
tippy_slot_stub(TupleTableSlot *base)
{
	TippySlot *slot = as_tippy_slot(base);

	return slot->pinned != NULL ? &slot->stub.base.base : NULL;
}

const TippyVersion *
tippy_slot_version(TupleTableSlot *base)
{
	TippySlot *slot = as_tippy_slot(base);

	if (!slot->has_version)
		elog(ERROR, "slot does not hold a stored row");
	return &slot->version;
}

void
tippy_slot_identity(TupleTableSlot *slot, TippyRowId *id, uint64 *clock)
{
	const TippyVersion *version = tippy_slot_version(slot);

	*id = version->id;
	*clock = version->clock;
}

/* Tell a materialized slot of any type, whose tuple is "row", where that went. */
void
tippy_slot_written(TupleTableSlot *base, Relation rel, HeapTuple row, const TippyWrite *write)
{
	tippy_stub_lend_header(write->stub->t_data, &write->stub->t_self, row);
	row->t_data->t_ctid = row->t_self;
	row->t_tableOid = RelationGetRelid(rel);
	base->tts_tid = row->t_self;
	base->tts_tableOid = row->t_tableOid;
	if (base->tts_ops == &TippySlotOps)
	{
		TippySlot *slot = (TippySlot *) base;

		slot->has_header = true;
		slot->has_version = true;
		slot->version = write->version;
	}
}
