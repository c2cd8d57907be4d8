/*
 * delta.c
 *	  Sort signed rows by a hash, so that equal ones meet, within work_mem.
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/tuplesort.h"

#include "view/apply.h"

struct TippyDelta
{
	int ncolumns; /* before the hash and the sign */
	Tuplesortstate *sort;
	bool is_sorted;
	TupleTableSlot *in;
	TupleTableSlot *out;
};

TippyDelta *
tippy_delta_begin(TupleDesc columns)
{
	TippyDelta *delta = palloc0(sizeof(TippyDelta));
	TupleDesc extended = CreateTemplateTupleDesc(columns->natts + 2);
	AttrNumber keys[] = {(AttrNumber) (columns->natts + 1), (AttrNumber) (columns->natts + 2)};

	for (int number = 1; number <= columns->natts; number++)
		TupleDescCopyEntry(extended, (AttrNumber) number, columns, (AttrNumber) number);
	TupleDescInitBuiltinEntry(extended, keys[0], "hash", INT4OID, -1, 0);
	TupleDescInitBuiltinEntry(extended, keys[1], "sign", INT4OID, -1, 0);

	delta->ncolumns = columns->natts;
	delta->sort = tuplesort_begin_heap(extended, lengthof(keys), keys, (Oid[]){Int4LessOperator, Int4LessOperator},
									   (Oid[2]){InvalidOid}, (bool[2]){false}, work_mem, NULL, TUPLESORT_NONE);
	delta->in = MakeSingleTupleTableSlot(extended, &TTSOpsVirtual);
	delta->out = MakeSingleTupleTableSlot(extended, &TTSOpsMinimalTuple);
	return delta;
}

void
tippy_delta_add(TippyDelta *delta, const Datum *values, const bool *isnull, uint32 hash, int sign)
{
	TupleTableSlot *row = ExecClearTuple(delta->in);
	int count = delta->ncolumns;

	memcpy(row->tts_values, values, count * sizeof(Datum));
	memcpy(row->tts_isnull, isnull, count * sizeof(bool));
	row->tts_values[count] = Int32GetDatum((int32) hash);
	row->tts_values[count + 1] = Int32GetDatum(sign);
	row->tts_isnull[count] = row->tts_isnull[count + 1] = false;
	tuplesort_puttupleslot(delta->sort, ExecStoreVirtualTuple(row));
}

TupleTableSlot *
tippy_delta_next(TippyDelta *delta, uint32 *hash, int *sign)
{
	CHECK_FOR_INTERRUPTS();
	if (!delta->is_sorted)
		tuplesort_performsort(delta->sort);
	delta->is_sorted = true;

	if (!tuplesort_gettupleslot(delta->sort, true, false, delta->out, NULL))
	{
		tuplesort_end(delta->sort);
		return NULL;
	}
	slot_getallattrs(delta->out);
	*hash = DatumGetUInt32(delta->out->tts_values[delta->ncolumns]);
	*sign = DatumGetInt32(delta->out->tts_values[delta->ncolumns + 1]);
	return delta->out;
}

bool
tippy_same_image(TupleDesc columns, const Datum *values, const bool *isnull, TupleTableSlot *row)
{
	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);

		if (isnull[i] != row->tts_isnull[i] ||
			(!isnull[i] && !datum_image_eq(values[i], row->tts_values[i], column->attbyval, column->attlen)))
			return false;
	}
	return true;
}
