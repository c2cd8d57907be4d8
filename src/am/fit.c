/*
 * fit.c
 *	  Make a row small enough: choose the columns to compress, and those to store apart.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/heaptoast.h"
#include "access/toast_compression.h"
#include "access/toast_internals.h"
#include "utils/memutils.h"

#include "am/internal.h"

/* Columns with STORAGE MAIN leave a row of this size; decoding needs the margin. */
#define ROW_TARGET_MAIN (MaxHeapTupleSize - sizeof(TippyChange))

/* LZ4 wants room for a result that is 1/255 larger than its input, which palloc() cannot give near 1 GB. */
#define LZ4_INPUT_MAX (MaxAllocSize - MaxAllocSize / 250)

/* Four times what an index entry can hold. */
#define BEYOND_INDEXES ((Size) 32 * 1024)

/* Logical decoding and replication carry a packed column at its full size, so larger ones are compressed. */
#define PACKED_MAX ((Size) 128 * 1024)

#define TWICE_BTREE_ENTRY (2 * BLCKSZ / 3)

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
	if (VARSIZE_ANY(DatumGetPointer(row->values[i])) > TIPPY_INLINE_MAX)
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
			row->clocks[i] = tippy_handle_resolve(pointer.va_toastrelid, pointer.va_valueid).clock;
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
HeapTuple
tippy_fit_row(Relation rel, HeapTuple tuple, HeapTuple predecessor, TippyWrite *write, TippyStoredRef **refs,
			  int *nlarge)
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

	*refs = palloc(row.nlarge * sizeof(TippyStoredRef));
	for (int i = 0; i < desc->natts; i++)
		if (row.clocks[i] != 0)
			(*refs)[(*nlarge)++] = (TippyStoredRef){(uint32) (row.clocks[i] >> 32), (uint32) row.clocks[i],
													DatumGetPointer(row.values[i]) - (char *) tuple->t_data};
	return tuple;
}
