/*
 * large.c
 *	  Columns that are stored apart from their rows.
 *
 * To the rest of PostgreSQL a large column is an ordinary TOAST pointer, so it
 * is read only when needed, and in slices where it can be.  The pointer names
 * the table's TOAST relation, which stays empty but has our access method and
 * so leads here, and a handle; see handle.c.
 *
 * The bytes, as heap would cut them into chunks, are the values
 *
 *		(space, TIPPY_KIND_LARGE, the row's identity, clock, 0...)
 *
 * of TIPPY_LARGE_PART bytes each, under a clock of their own.  A value that is
 * shorter than its part of the column is packed: it is that part as an LZ4 block.
 * PostgreSQL does not see packing, and takes such a column for uncompressed.
 */
#include "postgres.h"

#include <lz4.h>

#include "access/detoast.h"
#include "access/toast_compression.h"
#include "access/toast_internals.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "am/internal.h"
#include "common/allocator.h"

#define PARTS_PER_FETCH 16

/*
 * Of so many parts that a backend unpacks, the cache gets one as it is then, under
 * a kind of its own.  So popular ones soon need no unpacking, and a scan adds little.
 */
#define KEEP_UNPACKED 7
#define KIND_UNPACKED (TIPPY_KIND_LARGE | 0x80)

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

	large->handle = tippy_handle_new(space);
	for (int i = 1; i < large->count; i++)
	{
		large->values[i].key = tippy_version_key(space, TIPPY_KIND_LARGE, &version);
		large->values[i].key.part = i - 1;
	}
	large->values[0] = (TippyValue){tippy_handle_key(space, large->handle, version.clock),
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
	TippyValueKey key = tippy_handle_resolve(RelationGetRelid(toast), handle);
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
				tippy_handle_report_missing(RelationGetRelid(toast), handle);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
