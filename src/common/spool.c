/*
 * spool.c
 *	  Messages as the rows of a tuplestore.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "common/spool.h"

struct TippySpool
{
	Tuplestorestate *store;
	TupleTableSlot *slot;
};

static TippySpool *
create_spool(bool lasting)
{
	TippySpool *spool = palloc(sizeof(TippySpool));
	TupleDesc desc = CreateTemplateTupleDesc(1);

	TupleDescInitBuiltinEntry(desc, 1, "message", TEXTOID, -1, 0);
	spool->slot = MakeSingleTupleTableSlot(desc, &TTSOpsMinimalTuple);
	spool->store = tuplestore_begin_heap(false, lasting, work_mem);
	return spool;
}

TippySpool *
tippy_spool_create(void)
{
	return create_spool(false);
}

/* A tuplestore goes back to the context and the owner that it finds at its creation. */
TippySpool *
tippy_spool_create_lasting(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	ResourceOwner owner = CurrentResourceOwner;
	TippySpool *spool;

	CurrentResourceOwner = NULL;
	spool = create_spool(true);
	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(caller);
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

int64
tippy_spool_count(TippySpool *spool)
{
	return tuplestore_tuple_count(spool->store);
}

void
tippy_spool_rewind(TippySpool *spool)
{
	tuplestore_rescan(spool->store);
}

void
tippy_spool_free(TippySpool *spool)
{
	TupleDesc desc = spool->slot->tts_tupleDescriptor;

	ExecDropSingleTupleTableSlot(spool->slot);
	FreeTupleDesc(desc);
	tuplestore_end(spool->store);
	pfree(spool);
}
