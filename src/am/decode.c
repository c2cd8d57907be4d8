/*
 * decode.c
 *	  Let logical decoding deliver rows in place of stubs.
 *
 * Heap's records of stubs are dropped, and ours are queued as the changes that
 * heap would have made for the real rows, TOAST chunks included.  Everything
 * else is then PostgreSQL's: spilling, streaming, subtransactions, and the end
 * of a speculative insert, for which heap's records are let through.
 *
 * A TippyChange trails one tuple of each change, past the last column, where it
 * is spilled and restored with it.  The tuple's t_self, which means nothing in
 * decoding, holds its offset, since putting TOAST chunks together shortens t_len.
 */
#include "postgres.h"

#include "access/heapam_xlog.h"
#include "access/xlog_internal.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "replication/snapbuild.h"

#include "am/log.h"

#define TRAILER_MARK 0x7177

static void (*next_heap_decode)(LogicalDecodingContext *context, XLogRecordBuffer *buffer);
static void (*next_heap2_decode)(LogicalDecodingContext *context, XLogRecordBuffer *buffer);

static bool
logged_tuple_is_stub(const char *data, Size length)
{
	xl_heap_header header;

	memcpy(&header, data, SizeOfHeapHeader);
	return tippy_is_stub(header.t_infomask2, header.t_hoff, length - SizeOfHeapHeader + SizeofHeapTupleHeader);
}

/* Single inserts of stubs are flagged as not to be decoded, and need no test. */
static bool
heap_record_is_stub(XLogReaderState *record)
{
	const char *data = XLogRecGetData(record);
	Size length;

	switch (XLogRecGetInfo(record) & XLOG_HEAP_OPMASK)
	{
		case XLOG_HEAP_UPDATE:
		case XLOG_HEAP_HOT_UPDATE:
			if (!(((const xl_heap_update *) data)->flags & XLH_UPDATE_CONTAINS_NEW_TUPLE))
				return false;
			data = XLogRecGetBlockData(record, 0, &length);
			return logged_tuple_is_stub(data, length);
		case XLOG_HEAP_DELETE:
			return (((const xl_heap_delete *) data)->flags & XLH_DELETE_CONTAINS_OLD) &&
				   logged_tuple_is_stub(data + SizeOfHeapDelete, XLogRecGetDataLen(record) - SizeOfHeapDelete);
		default:
			return false;
	}
}

static bool
heap2_record_is_stub(XLogReaderState *record)
{
	const xl_multi_insert_tuple *first;

	if ((XLogRecGetInfo(record) & XLOG_HEAP_OPMASK) != XLOG_HEAP2_MULTI_INSERT ||
		!(((xl_heap_multi_insert *) XLogRecGetData(record))->flags & XLH_INSERT_CONTAINS_NEW_TUPLE))
		return false;
	first = (const xl_multi_insert_tuple *) XLogRecGetBlockData(record, 0, NULL);
	return tippy_is_stub(first->t_infomask2, first->t_hoff, first->datalen + SizeofHeapTupleHeader);
}

static void
decode_heap(LogicalDecodingContext *context, XLogRecordBuffer *buffer)
{
	if (heap_record_is_stub(buffer->record))
		ReorderBufferProcessXid(context->reorder, XLogRecGetXid(buffer->record), buffer->origptr);
	else
		next_heap_decode(context, buffer);
}

static void
decode_heap2(LogicalDecodingContext *context, XLogRecordBuffer *buffer)
{
	if (heap2_record_is_stub(buffer->record))
		ReorderBufferProcessXid(context->reorder, XLogRecGetXid(buffer->record), buffer->origptr);
	else
		next_heap2_decode(context, buffer);
}

/* Give a change a tuple, for the caller to fill, with the identity behind it if there is one. */
static HeapTupleHeader
add_tuple(ReorderBuffer *reorder, TippyDecodedTuple *place, Size length, const TippyChange *identity)
{
	Size total = length + (identity != NULL ? sizeof(TippyChange) : 0);
	HeapTuple tuple;

	*place = ReorderBufferAllocTupleBuf(reorder, total - SizeofHeapTupleHeader);
	tuple = tippy_decoded_tuple(*place);
	tuple->t_len = total;
	tuple->t_tableOid = InvalidOid;
	ItemPointerSetInvalid(&tuple->t_self);
	if (identity != NULL)
	{
		ItemPointerSet(&tuple->t_self, length, TRAILER_MARK);
		memcpy((char *) tuple->t_data + length, identity, sizeof(TippyChange));
	}
	return tuple->t_data;
}

static void
init_header(HeapTupleHeader header, int natts)
{
	memset(header, 0, MAXALIGN(SizeofHeapTupleHeader));
	header->t_hoff = MAXALIGN(SizeofHeapTupleHeader);
	HeapTupleHeaderSetNatts(header, natts);
}

static ReorderBufferChange *
new_change(LogicalDecodingContext *context, XLogRecordBuffer *buffer, const TippyNote *note)
{
	static const int actions[] = {
		[TIPPY_ACTION_INSERT] = REORDER_BUFFER_CHANGE_INSERT,
		[TIPPY_ACTION_SPECULATE] = REORDER_BUFFER_CHANGE_INTERNAL_SPEC_INSERT,
		[TIPPY_ACTION_UPDATE] = REORDER_BUFFER_CHANGE_UPDATE,
		[TIPPY_ACTION_DELETE] = REORDER_BUFFER_CHANGE_DELETE,
		[TIPPY_ACTION_LARGE] = REORDER_BUFFER_CHANGE_INSERT,
	};
	ReorderBufferChange *change = ReorderBufferAllocChange(context->reorder);

	change->action = actions[note->action];
	change->origin_id = XLogRecGetOrigin(buffer->record);
	tippy_change_file(change) = note->file;
	change->data.tp.clear_toast_afterwards = true;
	return change;
}

static void
queue(LogicalDecodingContext *context, XLogRecordBuffer *buffer, ReorderBufferChange *change, bool is_chunk)
{
	ReorderBufferQueueChange(context->reorder, XLogRecGetXid(buffer->record), buffer->origptr, change, is_chunk);
}

static void
report_unreadable(XLogRecordBuffer *buffer)
{
	ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("cannot decode tippy's WAL record at %X/%X", LSN_FORMAT_ARGS(buffer->origptr)),
					errdetail("A later version of tippy may have written it.")));
}

/* Queue a part of a large column as the row (chunk_id, chunk_seq, chunk_data) of the TOAST relation. */
static void
queue_chunk(LogicalDecodingContext *context, XLogRecordBuffer *buffer, const TippyNote *note, const TippyValue *part)
{
	ReorderBufferChange *change = new_change(context, buffer, note);
	uint32 numbers[2] = {note->handle, part->key.part};
	Size chunk_offset = MAXALIGN(SizeofHeapTupleHeader) + sizeof(numbers);
	uint32 length = tippy_large_part_size(note->size, part->key.part);
	HeapTupleHeader header =
		add_tuple(context->reorder, &change->data.tp.newtuple, chunk_offset + VARHDRSZ + length, NULL);
	char *chunk = (char *) header + chunk_offset;

	init_header(header, 3);
	header->t_infomask = HEAP_HASVARWIDTH;
	memcpy((char *) header + header->t_hoff, numbers, sizeof(numbers));
	SET_VARSIZE(chunk, VARHDRSZ + length);
	if (!tippy_large_unpack(part, note->size, VARDATA(chunk)))
		report_unreadable(buffer);
	queue(context, buffer, change, true);
}

/* Queue an insert or an update of "row", or a delete if that is NULL. */
static void
queue_row(LogicalDecodingContext *context, XLogRecordBuffer *buffer, const TippyNote *note, const TippyValue *row,
		  const char *old, Size old_length)
{
	ReorderBuffer *reorder = context->reorder;
	ReorderBufferChange *change = new_change(context, buffer, note);
	TippyChange identity = {.old_id = note->old.id, .clock = note->old.clock};

	if (row != NULL)
	{
		identity.new_id = row->key.row;
		identity.clock = row->key.clock;
		tippy_row_unpack(row, add_tuple(reorder, &change->data.tp.newtuple, tippy_row_length(row), &identity));
	}
	if (old_length > 0)
		memcpy(add_tuple(reorder, &change->data.tp.oldtuple, old_length, row == NULL ? &identity : NULL), old,
			   old_length);

	/* Plugins pass over a delete that has no old tuple, so they never look at this one. */
	if (row == NULL && old_length == 0)
		init_header(add_tuple(reorder, &change->data.tp.newtuple, MAXALIGN(SizeofHeapTupleHeader), &identity), 0);
	queue(context, buffer, change, false);
}

static bool
is_wanted(LogicalDecodingContext *context, XLogRecordBuffer *buffer, const TippyNote *note)
{
	return SnapBuildCurrentState(context->snapshot_builder) >= SNAPBUILD_FULL_SNAPSHOT &&
		   SnapBuildProcessChange(context->snapshot_builder, XLogRecGetXid(buffer->record), buffer->origptr) &&
		   !context->fast_forward && tippy_file_database(note->file) == context->slot->data.database &&
		   !(context->callbacks.filter_by_origin_cb != NULL &&
			 filter_by_origin_cb_wrapper(context, XLogRecGetOrigin(buffer->record)));
}

static void
decode_values(LogicalDecodingContext *context, XLogRecordBuffer *buffer, const TippyValue *values, int count,
			  const char *note_data, uint32 note_length)
{
	TippyNote note = {0};

	if (note_length == 0)
		return;
	if (note_length >= sizeof(note))
		memcpy(&note, note_data, sizeof(note));
	if (note.format != TIPPY_NOTE_FORMAT || note.action == TIPPY_ACTION_NONE || note.action > TIPPY_ACTION_LARGE)
		report_unreadable(buffer);
	if (!is_wanted(context, buffer, &note))
		return;

	if (note.action == TIPPY_ACTION_DELETE)
		queue_row(context, buffer, &note, NULL, note_data + sizeof(note), note_length - sizeof(note));
	for (int i = 0; i < count; i++)
		if (values[i].key.kind == TIPPY_KIND_LARGE)
			queue_chunk(context, buffer, &note, &values[i]);
		else if (values[i].key.kind == TIPPY_KIND_ROW)
			queue_row(context, buffer, &note, &values[i], note_data + sizeof(note), note_length - sizeof(note));
}

void
tippy_decode_identity(ReorderBufferChange *change, TippyChange *identity)
{
	TippyDecodedTuple carrier = change->data.tp.newtuple != NULL ? change->data.tp.newtuple : change->data.tp.oldtuple;
	HeapTuple tuple = carrier != NULL ? tippy_decoded_tuple(carrier) : NULL;

	if (tuple == NULL || ItemPointerGetOffsetNumberNoCheck(&tuple->t_self) != TRAILER_MARK)
		elog(ERROR, "decoded change is not of a tippy table");
	memcpy(identity, (char *) tuple->t_data + ItemPointerGetBlockNumber(&tuple->t_self), sizeof(TippyChange));
}

void
tippy_decode_init(void)
{
	tippy_store_decode_hook = decode_values;
	next_heap_decode = RmgrTable[RM_HEAP_ID].rm_decode;
	RmgrTable[RM_HEAP_ID].rm_decode = decode_heap;
	next_heap2_decode = RmgrTable[RM_HEAP2_ID].rm_decode;
	RmgrTable[RM_HEAP2_ID].rm_decode = decode_heap2;
}
