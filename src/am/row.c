/*
 * row.c
 *	  The value that holds a row version's columns.
 *
 * Its key is (space, TIPPY_KIND_ROW, identity, clock).  In the server's byte
 * order, it is a RowHeader, a StoredRef for each large column, and then the
 * row as a heap tuple without the fixed part of its header.  A large column is
 * a TOAST pointer there; see large.c.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/heaptoast.h"
#include "access/toast_compression.h"
#include "access/toast_internals.h"
#include "utils/memutils.h"

#include "am/internal.h"

#define ROW_FORMAT 1

/*
 * A column that is large before compression stays in the row only if it shrinks
 * to this, since every update writes the whole row to the WAL.
 */
#define COMPRESSED_INLINE_MAX 512

/* Columns with STORAGE MAIN leave a row of this size; decoding needs the margin. */
#define ROW_TARGET_MAIN (MaxHeapTupleSize - sizeof(TippyChange))

/* LZ4 wants room for a result that is 1/255 larger than its input, which palloc() cannot give near 1 GB. */
#define LZ4_INPUT_MAX (MaxAllocSize - MaxAllocSize / 250)

/* Four times what an index entry can hold. */
#define BEYOND_INDEXES ((Size) 32 * 1024)

/* Logical decoding and replication carry a packed column at its full size, so larger ones are compressed. */
#define PACKED_MAX ((Size) 128 * 1024)

#define TWICE_BTREE_ENTRY (2 * BLCKSZ / 3)

typedef struct RowHeader
{
	uint8 format;
	uint8 hoff;
	uint16 natts;
	uint16 infomask;
	uint16 nlarge;
} RowHeader;

typedef struct StoredRef
{
	uint32 clock_high;
	uint32 clock_low;
	uint32 offset; /* of the TOAST pointer in the tuple */
} StoredRef;

/* A row that is being made to fit. */
typedef struct Shrink
{
	Relation rel;
	TupleDesc desc;
	TippyWrite *write;
	Datum *values;
	bool *isnull;
	bool *compressed; /* or found incompressible */
	uint64 *clocks;	  /* of the columns that are now large values; else zero */
	int nlarge;
	bool changed;
} Shrink;

static bool
is_varlena(Shrink *row, int i)
{
	return !row->isnull[i] && TupleDescAttr(row->desc, i)->attlen == -1;
}

static Size
row_size(Shrink *row)
{
	Size header = SizeofHeapTupleHeader;

	if (memchr(row->isnull, true, row->desc->natts) != NULL)
		header += BITMAPLEN(row->desc->natts);
	return MAXALIGN(header) + heap_compute_data_size(row->desc, row->values, row->isnull);
}

/*
 * Compress a column that names no method.  An index compresses a value by
 * default_toast_compression when it is inserted, but takes the stored bytes as
 * they are when it is rebuilt, and what fitted then must fit again.  So LZ4 is
 * preferred only where the result is far too large for any index.
 */
static Datum
compress_by_default(Datum value)
{
#ifdef USE_LZ4
	Size size = toast_raw_datum_size(value);

	if (default_toast_compression != TOAST_LZ4_COMPRESSION && size > BEYOND_INDEXES && size <= LZ4_INPUT_MAX)
	{
		Pointer result = DatumGetPointer(toast_compress_datum(value, TOAST_LZ4_COMPRESSION));

		if (result == NULL || VARSIZE(result) > BEYOND_INDEXES)
			return PointerGetDatum(result);
		pfree(result);
	}
#endif
	return toast_compress_datum(value, InvalidCompressionMethod);
}

static void
compress_column(Shrink *row, int i)
{
	Form_pg_attribute column = TupleDescAttr(row->desc, i);
	Datum result;

	row->compressed[i] = true;
	if (VARATT_IS_COMPRESSED(DatumGetPointer(row->values[i])) || column->attstorage == TYPSTORAGE_EXTERNAL)
		return;
	if (CompressionMethodIsValid(column->attcompression))
		result = toast_compress_datum(row->values[i], column->attcompression);
	else
		result = compress_by_default(row->values[i]);
	if (DatumGetPointer(result) != NULL)
	{
		row->values[i] = result;
		row->changed = true;
	}
}

static void
move_parts_out(Shrink *row, int i, TippyLarge *large)
{
	tippy_large_place(row->rel, &row->write->version.id, large, &row->values[i]);
	row->write->larges = lappend(row->write->larges, large);
	row->write->bytes += large->size + large->values[0].length;
	row->clocks[i] = large->values[0].key.clock;
	row->nlarge++;
	row->changed = true;
}

static void
move_column_out(Shrink *row, int i)
{
	move_parts_out(row, i, tippy_large_cut(row->values[i], false));
}

/*
 * An index compresses a packed column anew each time, by the method that is then
 * in force, and might refuse what it once took.  So a column is not packed if a
 * B-tree might ever hold it, or one of the table's indexes of any kind.
 */
static bool
is_beyond_indexes(Shrink *row, int i, Size packed_size)
{
	return packed_size > TWICE_BTREE_ENTRY && (packed_size > 2 * BLCKSZ || !tippy_column_is_indexed(row->rel, i + 1));
}

/*
 * Compress a column that is too large for the row, and move it out unless little
 * is left.  Where that would take pglz, which is ten times slower, it is packed
 * instead if it can be.
 */
static void
settle_wide_column(Shrink *row, int i)
{
	Form_pg_attribute column = TupleDescAttr(row->desc, i);
	Pointer value = DatumGetPointer(row->values[i]);

	if (!VARATT_IS_COMPRESSED(value) && column->attstorage == TYPSTORAGE_EXTENDED &&
		!CompressionMethodIsValid(column->attcompression) && default_toast_compression == TOAST_PGLZ_COMPRESSION &&
		VARSIZE_ANY(value) > TWICE_BTREE_ENTRY && VARSIZE_ANY(value) <= PACKED_MAX)
	{
		TippyLarge *large = tippy_large_cut(row->values[i], true);

		if (is_beyond_indexes(row, i, large->stored_size))
		{
			move_parts_out(row, i, large);
			return;
		}
	}
	compress_column(row, i);
	if (VARSIZE_ANY(DatumGetPointer(row->values[i])) > COMPRESSED_INLINE_MAX)
		move_column_out(row, i);
}

/* Share the large columns that the predecessor has too, and fetch all others. */
static void
settle_pointers(Shrink *row, HeapTuple predecessor)
{
	for (int i = 0; i < row->desc->natts; i++)
	{
		struct varlena *value = (struct varlena *) DatumGetPointer(row->values[i]);
		bool old_null = true;
		Pointer old = NULL;

		if (!is_varlena(row, i) || !VARATT_IS_EXTERNAL(value))
			continue;
		if (predecessor != NULL && VARATT_IS_EXTERNAL_ONDISK(value))
			old = DatumGetPointer(heap_getattr(predecessor, i + 1, row->desc, &old_null));

		if (!old_null && VARATT_IS_EXTERNAL_ONDISK(old) && memcmp(old, value, TOAST_POINTER_SIZE) == 0)
		{
			struct varatt_external pointer;

			VARATT_EXTERNAL_GET_POINTER(pointer, value);
			row->clocks[i] = tippy_large_resolve(pointer.va_toastrelid, pointer.va_valueid).clock;
			row->nlarge++;
			continue;
		}
		if (TupleDescAttr(row->desc, i)->attstorage == TYPSTORAGE_PLAIN)
			value = detoast_attr(value);
		else
			value = detoast_external_attr(value);
		row->values[i] = PointerGetDatum(value);
		row->changed = true;
	}
}

/* Is this a column still in the row, of STORAGE MAIN or else EXTENDED or EXTERNAL? */
static bool
is_candidate(Shrink *row, int i, bool main)
{
	char storage = TupleDescAttr(row->desc, i)->attstorage;

	return is_varlena(row, i) && row->clocks[i] == 0 && storage != TYPSTORAGE_PLAIN &&
		   (storage == TYPSTORAGE_MAIN) == main;
}

/* Compress or move out the widest candidates until the row is no larger than the target. */
static void
shrink_to(Shrink *row, Size target, bool main, bool compress)
{
	while (row_size(row) > target)
	{
		Size widest_size = MAXALIGN(TOAST_POINTER_SIZE);
		int widest = -1;

		for (int i = 0; i < row->desc->natts; i++)
			if (is_candidate(row, i, main) && !(compress && row->compressed[i]) &&
				VARSIZE_ANY(DatumGetPointer(row->values[i])) > widest_size)
			{
				widest = i;
				widest_size = VARSIZE_ANY(DatumGetPointer(row->values[i]));
			}
		if (widest < 0)
			return;
		if (compress)
			compress_column(row, widest);
		else
			move_column_out(row, widest);
	}
}

/* Apply the columns' STORAGE and the table's toast_tuple_target, with the meanings they have on heap. */
static void
shrink(Shrink *row)
{
	bool can_move = OidIsValid(row->rel->rd_rel->reltoastrelid);
	Size target = RelationGetToastTupleTarget(row->rel, TOAST_TUPLE_TARGET);

	if (row_size(row) <= TOAST_TUPLE_THRESHOLD)
		target = Max(target, TOAST_TUPLE_THRESHOLD);

	for (int i = 0; can_move && i < row->desc->natts; i++)
		if (is_candidate(row, i, false) && toast_raw_datum_size(row->values[i]) > target)
			settle_wide_column(row, i);
	shrink_to(row, target, false, true);
	if (can_move)
		shrink_to(row, target, false, false);
	shrink_to(row, target, true, true);
	if (can_move)
		shrink_to(row, ROW_TARGET_MAIN, true, false);
}

/* Return the row as it is to be stored, and a reference to each of its large columns. */
static HeapTuple
fit_row(Relation rel, HeapTuple tuple, HeapTuple predecessor, TippyWrite *write, StoredRef **refs, int *nlarge)
{
	TupleDesc desc = RelationGetDescr(rel);
	Shrink row = {.rel = rel, .desc = desc, .write = write};

	row.values = palloc(desc->natts * sizeof(Datum));
	row.isnull = palloc(desc->natts * sizeof(bool));
	row.compressed = palloc0(desc->natts * sizeof(bool));
	row.clocks = palloc0(desc->natts * sizeof(uint64));
	heap_deform_tuple(tuple, desc, row.values, row.isnull);
	settle_pointers(&row, predecessor);
	shrink(&row);
	if (row.changed)
	{
		tuple = heap_form_tuple(desc, row.values, row.isnull);
		heap_deform_tuple(tuple, desc, row.values, row.isnull);
	}

	*refs = palloc(row.nlarge * sizeof(StoredRef));
	for (int i = 0; i < desc->natts; i++)
		if (row.clocks[i] != 0)
			(*refs)[(*nlarge)++] = (StoredRef){(uint32) (row.clocks[i] >> 32), (uint32) row.clocks[i],
											   DatumGetPointer(row.values[i]) - (char *) tuple->t_data};
	return tuple;
}

/*
 * Prepare a new version of a row, whose clock the caller took in its present
 * flight.  The predecessor, if given, is a stored version with the same
 * identity.  The result is in the current context and may point into the row.
 */
void
tippy_row_encode(Relation rel, const TippyVersion *version, HeapTuple row, HeapTuple predecessor, TippyWrite *write)
{
	StoredRef *refs = NULL;
	int nlarge = 0;
	RowHeader header;
	Size refs_size;
	Size tuple_size;
	char *data;

	*write = (TippyWrite){.version = *version};
	if (row->t_len > COMPRESSED_INLINE_MAX || HeapTupleHasExternal(row))
		row = fit_row(rel, row, predecessor, write, &refs, &nlarge);

	/* Heap's limit, so that any table can go back to heap, and logical decoding can carry its rows. */
	if (row->t_len > MaxHeapTupleSize)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("row is too big: size %zu, maximum size %zu", (Size) MAXALIGN(row->t_len), MaxHeapTupleSize)));

	header = (RowHeader){ROW_FORMAT, row->t_data->t_hoff, HeapTupleHeaderGetNatts(row->t_data),
						 row->t_data->t_infomask & ~HEAP_XACT_MASK, nlarge};
	refs_size = nlarge * sizeof(StoredRef);
	tuple_size = row->t_len - SizeofHeapTupleHeader;
	data = palloc(sizeof(header) + refs_size + tuple_size);
	memcpy(data, &header, sizeof(header));
	if (nlarge > 0)
		memcpy(data + sizeof(header), refs, refs_size);
	memcpy(data + sizeof(header) + refs_size, (char *) row->t_data + SizeofHeapTupleHeader, tuple_size);

	write->row.key = tippy_version_key(tippy_space_of(rel), TIPPY_KIND_ROW, &write->version);
	write->row.data = data;
	write->row.length = sizeof(header) + refs_size + tuple_size;
	write->bytes += write->row.length;
	write->stub = tippy_stub_form(&write->version, nlarge > 0);
}

/* Values need not be aligned. */
static RowHeader
read_header(const TippyValue *value)
{
	RowHeader header;

	memcpy(&header, value->data, sizeof(header));
	return header;
}

static StoredRef
read_ref(const TippyValue *value, int n)
{
	StoredRef ref;

	memcpy(&ref, value->data + sizeof(RowHeader) + n * sizeof(StoredRef), sizeof(ref));
	return ref;
}

static Size
prefix_size(const TippyValue *value)
{
	return sizeof(RowHeader) + read_header(value).nlarge * sizeof(StoredRef);
}

/* The length of the row as a heap tuple. */
static Size
tuple_length(const TippyValue *value)
{
	return SizeofHeapTupleHeader + value->length - prefix_size(value);
}

static inline bool
is_valid(const TippyValue *value)
{
	RowHeader header;

	if (value->length < sizeof(header))
		return false;
	header = read_header(value);
	if (header.format != ROW_FORMAT || value->length < prefix_size(value) || header.hoff < SizeofHeapTupleHeader ||
		header.hoff > tuple_length(value))
		return false;
	for (int i = 0; i < header.nlarge; i++)
	{
		Size offset = read_ref(value, i).offset;

		if (offset < header.hoff || offset + TOAST_POINTER_SIZE > tuple_length(value))
			return false;
	}
	return true;
}

bool
tippy_row_is_valid(const TippyValue *value)
{
	return is_valid(value);
}

static void
check_valid(const TippyValue *value)
{
	if (!tippy_row_is_valid(value))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("invalid row in LevelDB"),
						errdetail("The row with clock " UINT64_FORMAT " in file %u of database %u is damaged, or a "
								  "later version of tippy wrote it.",
								  value->key.clock, (Oid) value->key.space.storage, value->key.space.database)));
}

/* The room that tippy_row_unpack() needs. */
Size
tippy_row_length(const TippyValue *value)
{
	check_valid(value);
	return tuple_length(value);
}

static inline void
restore_header(const RowHeader *header, HeapTupleHeader tuple)
{
	memset(tuple, 0, SizeofHeapTupleHeader);
	tuple->t_hoff = header->hoff;
	tuple->t_infomask = header->infomask;
	tuple->t_infomask2 = header->natts;
}

void
tippy_row_unpack(const TippyValue *value, HeapTupleHeader tuple)
{
	RowHeader header = read_header(value);
	Size prefix = prefix_size(value);

	restore_header(&header, tuple);
	memcpy((char *) tuple + SizeofHeapTupleHeader, value->data + prefix, value->length - prefix);
}

/* Make a tuple whose large columns can be detoasted.  "toast" is the table's TOAST relation. */
HeapTuple
tippy_row_decode(const TippyValue *value, Oid toast)
{
	Size length = tippy_row_length(value);
	HeapTuple row = palloc(HEAPTUPLESIZE + length);
	int nlarge = read_header(value).nlarge;

	*row = (HeapTupleData){.t_len = length, .t_data = (HeapTupleHeader) ((char *) row + HEAPTUPLESIZE)};
	tippy_row_unpack(value, row->t_data);

	/* The OID that was stored may be that of a transient table in a rewrite. */
	for (int i = 0; i < nlarge; i++)
	{
		char *pointer = (char *) row->t_data + read_ref(value, i).offset;
		TippyLargeRef ref = tippy_row_large(value, i);

		memcpy(VARDATA_EXTERNAL(pointer) + offsetof(struct varatt_external, va_toastrelid), &toast, sizeof(Oid));
		tippy_large_remember(toast, ref.handle, value->key.space, &(TippyVersion){value->key.row, ref.clock});
	}
	return row;
}

StaticAssertDecl(TIPPY_ROW_HEADROOM + sizeof(RowHeader) == HEAPTUPLESIZE + SizeofHeapTupleHeader,
				 "a value's columns must land behind the tuple's header");

/*
 * Turn a value into a tuple where it lies, TIPPY_ROW_HEADROOM bytes into aligned
 * memory of the caller's.  Returns NULL, and changes nothing, if it is not that simple.
 */
HeapTuple
tippy_row_decode_in_place(const TippyValue *value)
{
	HeapTuple row = (HeapTuple) (value->data - TIPPY_ROW_HEADROOM);
	Size length = SizeofHeapTupleHeader + value->length - sizeof(RowHeader);
	RowHeader header;

	if (!is_valid(value) || (header = read_header(value)).nlarge > 0)
		return NULL;
	*row = (HeapTupleData){.t_len = length, .t_data = (HeapTupleHeader) ((char *) row + HEAPTUPLESIZE)};
	restore_header(&header, row->t_data);
	return row;
}

int
tippy_row_count_large(const TippyValue *value)
{
	check_valid(value);
	return read_header(value).nlarge;
}

TippyLargeRef
tippy_row_large(const TippyValue *value, int n)
{
	StoredRef ref = read_ref(value, n);
	const char *place = value->data + prefix_size(value) + (ref.offset - SizeofHeapTupleHeader);
	struct varatt_external pointer;

	memcpy(&pointer, place + VARHDRSZ_EXTERNAL, sizeof(pointer));
	return (TippyLargeRef){(uint64) ref.clock_high << 32 | ref.clock_low, pointer.va_valueid,
						   VARATT_EXTERNAL_GET_EXTSIZE(pointer)};
}
