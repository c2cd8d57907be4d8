/*
 * spool.c
 *	  Messages as the rows of a tuplestore.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "common/spool.h"

struct TippySpool
{
	Tuplestorestate *store;
	TupleTableSlot *slot;
};

TippySpool *
tippy_spool_create(void)
{
	TippySpool *spool = palloc(sizeof(TippySpool));
	TupleDesc desc = CreateTemplateTupleDesc(1);

	TupleDescInitBuiltinEntry(desc, 1, "message", TEXTOID, -1, 0);
	spool->slot = MakeSingleTupleTableSlot(desc, &TTSOpsMinimalTuple);
	spool->store = tuplestore_begin_heap(false, false, work_mem);
	return spool;
}

void
tippy_spool_put(TippySpool *spool, const StringInfoData *message)
{
	text *bytes = cstring_to_text_with_len(message->data + message->cursor, message->len - message->cursor);
	Datum value = PointerGetDatum(bytes);
	bool isnull = false;

	tuplestore_putvalues(spool->store, spool->slot->tts_tupleDescriptor, &value, &isnull);
	pfree(bytes);
}

bool
tippy_spool_get(TippySpool *spool, StringInfo message)
{
	bool isnull;
	Pointer bytes;

	if (!tuplestore_gettupleslot(spool->store, true, false, spool->slot))
		return false;
	bytes = DatumGetPointer(slot_getattr(spool->slot, 1, &isnull));
	resetStringInfo(message);
	appendBinaryStringInfo(message, VARDATA_ANY(bytes), (int) VARSIZE_ANY_EXHDR(bytes));
	ExecClearTuple(spool->slot);
	return true;
}

void
tippy_spool_free(TippySpool *spool)
{
	ExecDropSingleTupleTableSlot(spool->slot);
	tuplestore_end(spool->store);
	pfree(spool);
}
