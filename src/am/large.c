/*
 * large.c
 *	  Columns that are stored apart from their rows.
 *
 * To the rest of PostgreSQL a large column is an ordinary TOAST pointer, so it
 * is read only when needed, and in slices where it can be.  The pointer names
 * the table's TOAST relation, which stays empty but has our access method and
 * so leads here, and a 32-bit handle that is unique within the space.
 *
 * The bytes, as heap would cut them into chunks, are the values
 *
 *		(space, TIPPY_KIND_LARGE, the row's identity, clock, 0...)
 *
 * of TIPPY_LARGE_PART bytes each, under a clock of their own.  A value that is
 * shorter than its part of the column is packed: it is that part as an LZ4 block.
 * PostgreSQL does not see packing, and takes such a column for uncompressed.
 *
 * A backend learns which values a handle stands for when it decodes the row.  For
 * a pointer that comes from elsewhere, such as a parallel worker, there is the value
 *
 *		(space, TIPPY_KIND_HANDLE, a zero key with the handle as serial, clock)
 *
 * which holds the row's TippyRowId.
 */
#include "postgres.h"

#include <lz4.h>

#include "access/detoast.h"
#include "access/genam.h"
#include "access/table.h"
#include "access/toast_compression.h"
#include "access/toast_internals.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_depend.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "am/internal.h"
#include "common/allocator.h"
#include "common/shared.h"
#include "common/watch.h"

#define KNOWN_HANDLES 4096
#define PARTS_PER_FETCH 16

/*
 * Of so many parts that a backend unpacks, the cache gets one as it is then, under
 * a kind of its own.  So popular ones soon need no unpacking, and a scan adds little.
 */
#define KEEP_UNPACKED 7
#define KIND_UNPACKED (TIPPY_KIND_LARGE | 0x80)

#define BLOCK_HANDLES 256
#define BLOCK_COUNT (1 << 24)
#define OPEN_BLOCKS 16

/* What a handle stood for, earlier in this transaction. */
typedef struct KnownHandle
{
	uint64 generation;
	Oid toast;
	uint32 handle;
	TippySpace space;
	TippyVersion large;
} KnownHandle;

/*
 * A run of handles that is this backend's to give out, apart from those that
 * the space uses already.  Runs are dealt from a shared counter, so nobody else
 * gets this one until the counter has gone round.
 */
typedef struct HandleBlock
{
	TippySpace space;
	uint64 number;
	int next;
	bool used[BLOCK_HANDLES];
} HandleBlock;

typedef struct BlockCounter
{
	pg_atomic_uint64 next;
	pg_atomic_uint64 drained; /* what "next" was before the write buffer was last drained */
} BlockCounter;

static BlockCounter *counter;
static HandleBlock open_blocks[OPEN_BLOCKS];
static KnownHandle *known_handles;
static uint64 generation = 1;
static TippyWatch watch;

TippyVersion
tippy_large_handle_version(uint32 handle, uint64 clock)
{
	return (TippyVersion){.id.serial = handle, .clock = clock};
}

static TippyValueKey
handle_key(TippySpace space, uint32 handle, uint64 clock)
{
	TippyVersion version = tippy_large_handle_version(handle, clock);

	return tippy_version_key(space, TIPPY_KIND_HANDLE, &version);
}

static uint32
first_handle(const HandleBlock *block)
{
	return (uint32) (block->number % BLOCK_COUNT) * BLOCK_HANDLES;
}

/*
 * Take the block that is "skip" beyond the next one.
 *
 * Its handles that are in use have left the write buffer.  Those that were
 * replayed or copied were drained then.  The others were given out at least half
 * a round of the counter ago, and we drain once in each quarter.
 */
static void
open_block(HandleBlock *block, TippySpace space, uint64 skip)
{
	HandleBlock fresh = {.space = space, .number = pg_atomic_fetch_add_u64(&counter->next, (int64) skip + 1) + skip};
	uint32 first = first_handle(&fresh);
	TippyValueKey from = handle_key(space, first, 0);
	TippyValueKey to = handle_key(space, first + BLOCK_HANDLES - 1, PG_UINT64_MAX);
	TippyStoreScan *scan;
	const TippyValue *value;

	if (fresh.number > pg_atomic_read_u64(&counter->drained) + BLOCK_COUNT / 4)
	{
		tippy_store_drain();
		pg_atomic_write_u64(&counter->drained, fresh.number);
	}
	scan = tippy_store_glance_begin(&from, &to);
	while ((value = tippy_store_scan_next(scan)) != NULL)
		fresh.used[value->key.row.serial - first] = true;
	tippy_store_scan_end(scan);
	*block = fresh;
}

static uint32
new_handle(TippySpace space)
{
	HandleBlock *block = &open_blocks[space.storage % OPEN_BLOCKS];

	if (!tippy_same_space(block->space, space) || pg_atomic_read_u64(&counter->next) - block->number > BLOCK_COUNT / 2)
		open_block(block, space, 0);

	/* Leave a crowded stretch in growing strides. */
	for (uint64 skip = 0;; skip = Min(skip * 2 + 1, BLOCK_COUNT / 256))
	{
		while (block->next < BLOCK_HANDLES)
			if (!block->used[block->next++])
				return first_handle(block) + block->next - 1;
		CHECK_FOR_INTERRUPTS();
		open_block(block, space, skip);
	}
}

/* The bytes of the column that a part holds, before any packing. */
uint32
tippy_large_part_size(uint32 size, uint32 part)
{
	return Min(size - part * TIPPY_LARGE_PART, TIPPY_LARGE_PART);
}

/* LZ4's streams look for longer matches than its plain call does in so few bytes, and those unpack faster. */
static void
pack_part(TippyValue *piece)
{
	char *packed = palloc(piece->length);
	LZ4_stream_t stream;
	int length = LZ4_compress_fast_continue(LZ4_initStream(&stream, sizeof(stream)), piece->data, packed,
											(int) piece->length, (int) piece->length - 1, 1);

	if (length > 0)
	{
		piece->data = packed;
		piece->length = length;
	}
}

/* Copy or unpack a part of a column of "size" bytes.  Returns false if the value cannot be that. */
bool
tippy_large_unpack(const TippyValue *piece, uint32 size, char *to)
{
	int length = (int) tippy_large_part_size(size, piece->key.part);

	if (piece->data == NULL || piece->length > length)
		return false;
	if (piece->length < length)
		return LZ4_decompress_safe(piece->data, to, (int) piece->length, length) == length;
	memcpy(to, piece->data, length);
	return true;
}

/* Cut a column into values, which may point into it, and have no keys yet. */
TippyLarge *
tippy_large_cut(Datum value, bool pack)
{
	const char *data = VARDATA_ANY(DatumGetPointer(value));
	uint32 size = VARSIZE_ANY_EXHDR(DatumGetPointer(value));
	uint32 parts = (size + TIPPY_LARGE_PART - 1) / TIPPY_LARGE_PART;
	TippyLarge *large = palloc(offsetof(TippyLarge, values) + (parts + 1) * sizeof(TippyValue));

	tippy_keep_freed_memory();
	*large = (TippyLarge){.size = size, .count = (int) parts + 1};
	for (uint32 part = 0; part < parts; part++)
	{
		TippyValue *piece = &large->values[part + 1];

		*piece = (TippyValue){.data = data + part * TIPPY_LARGE_PART, .length = tippy_large_part_size(size, part)};
		if (pack)
			pack_part(piece);
		large->stored_size += piece->length;
	}
	return large;
}

/* Give the values their keys, and replace the column that they were cut from with its TOAST pointer. */
void
tippy_large_place(Relation rel, const TippyRowId *id, TippyLarge *large, Datum *value)
{
	Pointer column = DatumGetPointer(*value);
	uint32 size = large->size;
	TippySpace space = tippy_space_of(rel);
	TippyVersion version = {*id, tippy_clock_next()};
	struct varatt_external pointer;
	struct varlena *result = palloc(TOAST_POINTER_SIZE);

	large->handle = new_handle(space);
	for (int i = 1; i < large->count; i++)
	{
		large->values[i].key = tippy_version_key(space, TIPPY_KIND_LARGE, &version);
		large->values[i].key.part = i - 1;
	}
	large->values[0] = (TippyValue){handle_key(space, large->handle, version.clock),
									(const char *) &large->values[1].key.row, sizeof(TippyRowId)};

	pointer.va_rawsize = (int32) toast_raw_datum_size(*value);
	pointer.va_extinfo = size;
	if (VARATT_IS_COMPRESSED(column))
		VARATT_EXTERNAL_SET_SIZE_AND_COMPRESS_METHOD(pointer, size, VARDATA_COMPRESSED_GET_COMPRESS_METHOD(column));
	pointer.va_valueid = large->handle;
	pointer.va_toastrelid = rel->rd_rel->reltoastrelid;
	SET_VARTAG_EXTERNAL(result, VARTAG_ONDISK);
	memcpy(VARDATA_EXTERNAL(result), &pointer, sizeof(pointer));
	*value = PointerGetDatum(result);
}

static KnownHandle *
known_handle(uint32 handle)
{
	if (known_handles == NULL)
		known_handles = MemoryContextAllocZero(TopMemoryContext, KNOWN_HANDLES * sizeof(KnownHandle));
	return &known_handles[handle % KNOWN_HANDLES];
}

void
tippy_large_remember(Oid toast, uint32 handle, TippySpace space, const TippyVersion *large)
{
	tippy_watch_arm(watch);
	*known_handle(handle) = (KnownHandle){generation, toast, handle, space, *large};
}

/* The table that a TOAST relation belongs to, or InvalidOid. */
static Oid
owner_of(Oid toast)
{
	Relation depend = table_open(DependRelationId, AccessShareLock);
	Oid owner = InvalidOid;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(RelationRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(toast));
	scan = systable_beginscan(depend, DependDependerIndexId, true, NULL, lengthof(keys), keys);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT(tuple);

		if (dependency->refclassid == RelationRelationId && dependency->deptype == DEPENDENCY_INTERNAL)
			owner = dependency->refobjid;
	}
	systable_endscan(scan);
	table_close(depend, AccessShareLock);
	return owner;
}

static void
report_missing(Oid toast, uint32 handle)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("large value %u of table \"%s\" is missing from LevelDB", handle, get_rel_name(owner_of(toast))),
			 errhint("tippy.verify() lists the damage.  Restore the server from a backup.")));
}

static void
look_up_handle(Oid toast, uint32 handle)
{
	Relation rel = table_open(owner_of(toast), AccessShareLock);
	TippySpace space = tippy_space_of(rel);
	TippyValueKey from = handle_key(space, handle, 0);
	TippyValueKey to = handle_key(space, handle, PG_UINT64_MAX);
	TippyStoreScan *scan = tippy_store_scan_begin(&from, &to, true);
	const TippyValue *value = tippy_store_scan_next(scan);
	TippyVersion large = {0};

	if (value == NULL || value->length != sizeof(TippyRowId))
		report_missing(toast, handle);
	else
	{
		memcpy(&large.id, value->data, sizeof(TippyRowId));
		large.clock = value->key.clock;
	}
	tippy_store_scan_end(scan);
	table_close(rel, AccessShareLock);
	tippy_large_remember(toast, handle, space, &large);
}

/* The key of the first part of the column that a TOAST pointer stands for. */
TippyValueKey
tippy_large_resolve(Oid toast, uint32 handle)
{
	KnownHandle *known = known_handle(handle);

	if (known->generation != generation || known->toast != toast || known->handle != handle)
		look_up_handle(toast, handle);
	return tippy_version_key(known->space, TIPPY_KIND_LARGE, &known->large);
}

/* Some bytes of a column, and where they are to go. */
typedef struct Slice
{
	uint32 size; /* of the column */
	uint32 start;
	uint32 end;
	char *to;
} Slice;

static bool
holds_whole(const Slice *slice, uint32 part)
{
	uint32 start = part * TIPPY_LARGE_PART;

	return start >= slice->start && start + tippy_large_part_size(slice->size, part) <= slice->end;
}

static bool
recall_part(const Slice *slice, TippyValueKey key)
{
	uint32 start = key.part * TIPPY_LARGE_PART;
	uint32 length = tippy_large_part_size(slice->size, key.part);

	key.kind = KIND_UNPACKED;
	return holds_whole(slice, key.part) &&
		   tippy_store_recall(&key, slice->to + (start - slice->start), length) == length;
}

static bool
deliver_part(const Slice *slice, const TippyValue *piece)
{
	static uint32 unpackings;
	uint32 start = piece->key.part * TIPPY_LARGE_PART;
	uint32 length = tippy_large_part_size(slice->size, piece->key.part);
	uint32 from = Max(start, slice->start);
	bool whole = holds_whole(slice, piece->key.part);
	char *to = whole ? slice->to + (start - slice->start) : palloc(length);

	if (!tippy_large_unpack(piece, slice->size, to))
		return false;
	if (!whole)
		memcpy(slice->to + (from - slice->start), to + (from - start), Min(start + length, slice->end) - from);
	else if (piece->length < length && ++unpackings % KEEP_UNPACKED == 0)
	{
		TippyValue unpacked = {piece->key, to, length};

		unpacked.key.kind = KIND_UNPACKED;
		tippy_store_remember(&unpacked);
	}
	return true;
}

void
tippy_fetch_toast_slice(Relation toast, Oid handle, int32 size, int32 offset, int32 length, struct varlena *result)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy large value", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyValueKey key = tippy_large_resolve(RelationGetRelid(toast), handle);
	Slice slice = {size, offset, offset + length, VARDATA(result)};
	uint32 last_part = (offset + length - 1) / TIPPY_LARGE_PART;

	tippy_keep_freed_memory();
	for (key.part = offset / TIPPY_LARGE_PART; key.part <= last_part;)
	{
		TippyValue parts[PARTS_PER_FETCH];
		int count = 0;

		CHECK_FOR_INTERRUPTS();
		for (; count < PARTS_PER_FETCH && key.part <= last_part; key.part++)
			if (!recall_part(&slice, key))
				parts[count++].key = key;
		tippy_store_get_many(parts, count, NULL);

		for (int i = 0; i < count; i++)
			if (!deliver_part(&slice, &parts[i]))
				report_missing(RelationGetRelid(toast), handle);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Once no snapshot of ours protects a value, its handle may be swept and given to another. */
static void
forget_at_end(XactEvent event)
{
	generation++;
}

static void
forget_at_subabort(SubXactEvent event, SubTransactionId subid, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		generation++;
}

static Size
counter_size(void)
{
	return sizeof(BlockCounter);
}

static void
start_counter(void *memory, LWLockPadded *locks)
{
	uint32 first = pg_prng_uint32(&pg_global_prng_state);

	counter = memory;
	pg_atomic_init_u64(&counter->next, first);
	pg_atomic_init_u64(&counter->drained, first);
}

void
tippy_large_init(void)
{
	static const TippySharedArea area = {"tippy handles", 0, counter_size, start_counter};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, forget_at_end);
	RegisterSubXactCallback(forget_at_subabort, NULL);
}
