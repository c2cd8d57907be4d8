/*
 * row.c
 *	  The value that holds a row version's columns.
 *
 * Its key is (space, TIPPY_KIND_ROW, identity, clock).  In the server's byte
 * order, it is a RowHeader, a TippyStoredRef for each large column, and then
 * the row as a heap tuple without the fixed part of its header.  A large column
 * is a TOAST pointer there; see large.c.
 */
#include "postgres.h"

#include "access/detoast.h"

#include "am/internal.h"

#define ROW_FORMAT 1

typedef struct RowHeader
{
	uint8 format;
	uint8 hoff;
	uint16 natts;
	uint16 infomask;
	uint16 nlarge;
} RowHeader;

/*
 * Prepare a new version of a row, whose clock the caller took in its present
 * flight.  The predecessor, if given, is a stored version with the same
 * identity.  The result is in the current context and may point into the row.
 */
void
tippy_row_encode(Relation rel, const TippyVersion *version, HeapTuple row, HeapTuple predecessor, TippyWrite *write)
{
	TippyStoredRef *refs = NULL;
	int nlarge = 0;
	RowHeader header;
	Size refs_size;
	Size tuple_size;
	char *data;

	*write = (TippyWrite){.version = *version};
	if (row->t_len > TIPPY_INLINE_MAX || HeapTupleHasExternal(row))
		row = tippy_fit_row(rel, row, predecessor, write, &refs, &nlarge);

	/* Heap's limit, so that any table can go back to heap, and logical decoding can carry its rows. */
	if (row->t_len > MaxHeapTupleSize)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("row is too big: size %zu, maximum size %zu", (Size) MAXALIGN(row->t_len), MaxHeapTupleSize)));

	header = (RowHeader){ROW_FORMAT, row->t_data->t_hoff, HeapTupleHeaderGetNatts(row->t_data),
						 row->t_data->t_infomask & ~HEAP_XACT_MASK, nlarge};
	refs_size = nlarge * sizeof(TippyStoredRef);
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

static TippyStoredRef
read_ref(const TippyValue *value, int n)
{
	TippyStoredRef ref;

	memcpy(&ref, value->data + sizeof(RowHeader) + n * sizeof(TippyStoredRef), sizeof(ref));
	return ref;
}

static Size
prefix_size(const TippyValue *value)
{
	return sizeof(RowHeader) + read_header(value).nlarge * sizeof(TippyStoredRef);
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
		tippy_handle_remember(toast, ref.handle, value->key.space, &(TippyVersion){value->key.row, ref.clock});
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
	TippyStoredRef ref = read_ref(value, n);
	const char *place = value->data + prefix_size(value) + (ref.offset - SizeofHeapTupleHeader);
	struct varatt_external pointer;

	memcpy(&pointer, place + VARHDRSZ_EXTERNAL, sizeof(pointer));
	return (TippyLargeRef){(uint64) ref.clock_high << 32 | ref.clock_low, pointer.va_valueid,
						   VARATT_EXTERNAL_GET_EXTSIZE(pointer)};
}
