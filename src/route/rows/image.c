/*
 * image.c
 *	  Encode rows for the calls of far.h.
 *
 *		row		for each column that is not dropped: int8 0 if it is as in the
 *				old row, or 1 and its value as in wire.h
 *		tid		int32 block, int16 offset
 *		header	tid, int32 xmin, int32 xmax, int32 command
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "libpq/pqformat.h"
#include "utils/datum.h"

#include "common/compat.h"
#include "route/rows/image.h"

TippyWireType *
tippy_image_types(TupleDesc desc)
{
	TippyWireType *types = palloc0(desc->natts * sizeof(TippyWireType));

	for (int i = 0; i < desc->natts; i++)
		if (!TupleDescAttr(desc, i)->attisdropped)
			tippy_wire_type(&types[i], TupleDescAttr(desc, i)->atttypid, -1);
	return types;
}

static bool
is_unchanged(TupleTableSlot *row, HeapTuple old, Form_pg_attribute column)
{
	bool was_null;
	Datum was = heap_getattr(old, column->attnum, row->tts_tupleDescriptor, &was_null);

	return !was_null && !row->tts_isnull[column->attnum - 1] &&
		   datumIsEqual(was, row->tts_values[column->attnum - 1], column->attbyval, column->attlen);
}

void
tippy_image_put_row(StringInfo out, TippyWireType *types, TupleTableSlot *row, HeapTuple old)
{
	slot_getallattrs(row);
	for (int i = 0; i < row->tts_tupleDescriptor->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(row->tts_tupleDescriptor, i);
		bool sent;

		if (column->attisdropped)
			continue;
		sent = old == NULL || !is_unchanged(row, old, column);
		pq_sendint8(out, sent);
		if (sent)
			tippy_wire_put_value(out, &types[i], row->tts_values[i], row->tts_isnull[i]);
	}
}

HeapTuple
tippy_image_get_row(StringInfo in, TippyWireType *types, TupleDesc desc, TupleTableSlot *old)
{
	Datum *values = palloc0(desc->natts * sizeof(Datum));
	bool *nulls = palloc(desc->natts * sizeof(bool));

	for (int i = 0; i < desc->natts; i++)
	{
		if (TupleDescAttr(desc, i)->attisdropped)
			nulls[i] = true;
		else if (pq_getmsgbyte(in))
			values[i] = tippy_wire_get_value(in, &types[i], &nulls[i]);
		else if (old != NULL)
			values[i] = slot_getattr(old, i + 1, &nulls[i]);
		else
			ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("another node sent an incomplete row")));
	}
	return heap_form_tuple(desc, values, nulls);
}

void
tippy_image_put_tid(StringInfo out, const ItemPointerData *tid)
{
	pq_sendint32(out, ItemPointerGetBlockNumberNoCheck(tid));
	pq_sendint16(out, ItemPointerGetOffsetNumberNoCheck(tid));
}

ItemPointerData
tippy_image_get_tid(StringInfo in)
{
	BlockNumber block = pq_getmsgint(in, 4);
	ItemPointerData tid;

	ItemPointerSet(&tid, block, (OffsetNumber) pq_getmsgint(in, 2));
	return tid;
}

void
tippy_image_put_header(StringInfo out, TupleTableSlot *row)
{
	bool isnull;

	tippy_image_put_tid(out, &row->tts_tid);
	pq_sendint32(out, DatumGetTransactionId(slot_getsysattr(row, MinTransactionIdAttributeNumber, &isnull)));
	pq_sendint32(out, DatumGetTransactionId(slot_getsysattr(row, MaxTransactionIdAttributeNumber, &isnull)));
	pq_sendint32(out, DatumGetCommandId(slot_getsysattr(row, MinCommandIdAttributeNumber, &isnull)));
}

TippyRowHeader
tippy_image_get_header(StringInfo in)
{
	TippyRowHeader header;

	header.tid = tippy_image_get_tid(in);
	header.xmin = pq_getmsgint(in, 4);
	header.xmax = pq_getmsgint(in, 4);
	header.command = pq_getmsgint(in, 4);
	return header;
}

void
tippy_image_set_header(HeapTuple row, const TippyRowHeader *header)
{
	row->t_self = row->t_data->t_ctid = header->tid;
	row->t_data->t_infomask &= ~HEAP_XACT_MASK;
	HeapTupleHeaderSetXmin(row->t_data, header->xmin);
	HeapTupleHeaderSetXmax(row->t_data, header->xmax);
	HeapTupleHeaderSetCmin(row->t_data, header->command);
}

/* ExecForceStoreHeapTuple() would drop the header. */
void
tippy_image_store(HeapTuple row, Oid table, TupleTableSlot *slot)
{
	TupleTableSlot *source = MakeSingleTupleTableSlot(slot->tts_tupleDescriptor, &TTSOpsHeapTuple);

	row->t_tableOid = table;
	ExecCopySlot(slot, ExecStoreHeapTuple(row, source, false));
	ExecDropSingleTupleTableSlot(source);
	slot->tts_tid = row->t_self;
	slot->tts_tableOid = table;
}
