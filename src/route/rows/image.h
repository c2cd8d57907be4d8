/*
 * image.h
 *	  Whole rows, their TIDs and their headers, on their way between nodes.
 */
#ifndef TIPPY_IMAGE_H
#define TIPPY_IMAGE_H

#include "executor/tuptable.h"

#include "common/wire.h"

/* How each column travels, by attribute number less one. */
extern TippyWireType *tippy_image_types(TupleDesc desc);

/* Columns that are as in "old", which may be NULL, are left out. */
extern void tippy_image_put_row(StringInfo out, TippyWireType *types, TupleTableSlot *row, HeapTuple old);
extern HeapTuple tippy_image_get_row(StringInfo in, TippyWireType *types, TupleDesc desc, TupleTableSlot *old);

extern void tippy_image_put_tid(StringInfo out, const ItemPointerData *tid);
extern ItemPointerData tippy_image_get_tid(StringInfo in);

/* A stored row's system columns. */
typedef struct TippyRowHeader
{
	ItemPointerData tid;
	TransactionId xmin;
	TransactionId xmax;
	CommandId command;
} TippyRowHeader;

extern void tippy_image_put_header(StringInfo out, TupleTableSlot *row);
extern TippyRowHeader tippy_image_get_header(StringInfo in);
extern void tippy_image_set_header(HeapTuple row, const TippyRowHeader *header);

/* Copy a row, with its header, into a slot of any kind. */
extern void tippy_image_store(HeapTuple row, Oid table, TupleTableSlot *slot);

#endif /* TIPPY_IMAGE_H */
