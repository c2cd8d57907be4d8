/*
 * spool.c
 *	  Messages of a feed that wait their turn.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "common/compat.h"
#include "view/spool.h"

static TupleTableSlot *slot;

static Tuplestorestate *
make_spool(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	ResourceOwner owner = CurrentResourceOwner;
	Tuplestorestate *spool;

	if (slot == NULL)
	{
		TupleDesc columns = CreateTemplateTupleDesc(1);

		TupleDescInitBuiltinEntry(columns, 1, "message", TEXTOID, -1, 0);
		slot = MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);
	}

	/* A tuplestore goes back to the owner that it finds here. */
	CurrentResourceOwner = NULL;
	spool = tuplestore_begin_heap(false, true, work_mem);
	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(caller);
	return spool;
}

void
tippy_spool_add(Tuplestorestate **spool, const StringInfoData *message)
{
	Datum bytes = PointerGetDatum(cstring_to_text_with_len(message->data, message->len));
	bool isnull = false;

	if (*spool == NULL)
		*spool = make_spool();
	tuplestore_putvalues(*spool, slot->tts_tupleDescriptor, &bytes, &isnull);
	pfree(DatumGetPointer(bytes));
}

StringInfoData
tippy_spool_next(Tuplestorestate *spool)
{
	/* The slot frees its copy at the next call. */
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	bool isnull;
	text *bytes;

	if (!tuplestore_gettupleslot(spool, true, true, slot))
		elog(ERROR, "a message for a view is missing");
	MemoryContextSwitchTo(caller);
	bytes = (text *) DatumGetPointer(slot_getattr(slot, 1, &isnull));
	return (StringInfoData){.data = VARDATA_ANY(bytes), .len = (int) VARSIZE_ANY_EXHDR(bytes)};
}
