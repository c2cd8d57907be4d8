/*
 * gin.c
 *	  The operator "keys <@> bounds", and its GIN operator class.
 *
 * The bounds are pairs of a least and a greatest key.  The operator is true if any
 * key lies within any pair.
 */
#include "postgres.h"

#include "access/gin.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/selfuncs.h"

#include "doc/keys.h"

/* A field is indexed because it tells documents apart, and ANALYZE cannot say more about these arrays. */
#define ROWS_WITHIN 10.0
#define MOST_WITHIN 0.001

PG_FUNCTION_INFO_V1(tippy_doc_keys_within);
PG_FUNCTION_INFO_V1(tippy_doc_keys_selectivity);
PG_FUNCTION_INFO_V1(tippy_doc_gin_extract_query);
PG_FUNCTION_INFO_V1(tippy_doc_gin_compare_partial);
PG_FUNCTION_INFO_V1(tippy_doc_gin_consistent);

static Datum *
elements_of(Datum array, int *count)
{
	Datum *elements;

	deconstruct_array(DatumGetArrayTypeP(array), BYTEAOID, -1, false, TYPALIGN_INT, &elements, NULL, count);
	return elements;
}

static Datum *
bounds_of(Datum array, int *pairs)
{
	Datum *bounds = elements_of(array, pairs);

	if (*pairs % 2 != 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("bounds must come in pairs")));
	*pairs /= 2;
	return bounds;
}

Datum
tippy_doc_keys_within(PG_FUNCTION_ARGS)
{
	int count;
	int pairs;
	Datum *keys = elements_of(PG_GETARG_DATUM(0), &count);
	Datum *bounds = bounds_of(PG_GETARG_DATUM(1), &pairs);

	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		for (int pair = 0; pair < pairs; pair++)
			if (doc_compare_keys(keys[i], bounds[2 * pair]) >= 0 &&
				doc_compare_keys(keys[i], bounds[2 * pair + 1]) <= 0)
				PG_RETURN_BOOL(true);
	}
	PG_RETURN_BOOL(false);
}

Datum
tippy_doc_keys_selectivity(PG_FUNCTION_ARGS)
{
	List *arguments = (List *) PG_GETARG_POINTER(2);
	VariableStatData keys;
	double rows;

	examine_variable((PlannerInfo *) PG_GETARG_POINTER(0), linitial(arguments), PG_GETARG_INT32(3), &keys);
	rows = keys.rel != NULL ? keys.rel->tuples : 0;
	ReleaseVariableStats(keys);
	PG_RETURN_FLOAT8(Min(MOST_WITHIN, ROWS_WITHIN / Max(rows, 1)));
}

/* An entry for each pair: a scan from its least key, whose extra data is its greatest. */
Datum
tippy_doc_gin_extract_query(PG_FUNCTION_ARGS)
{
	int *pairs = (int *) PG_GETARG_POINTER(1);
	Datum *bounds = bounds_of(PG_GETARG_DATUM(0), pairs);
	Datum *entries = palloc(*pairs * sizeof(Datum));
	bool *scans = *(bool **) PG_GETARG_POINTER(3) = palloc(*pairs * sizeof(bool));
	Pointer *greatest = *(Pointer **) PG_GETARG_POINTER(4) = palloc(*pairs * sizeof(Pointer));

	for (int pair = 0; pair < *pairs; pair++)
	{
		entries[pair] = bounds[2 * pair];
		greatest[pair] = DatumGetPointer(bounds[2 * pair + 1]);
		scans[pair] = doc_compare_keys(bounds[2 * pair], bounds[2 * pair + 1]) != 0;
	}
	PG_RETURN_POINTER(entries);
}

Datum
tippy_doc_gin_compare_partial(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT32(doc_compare_keys(PG_GETARG_DATUM(1), PG_GETARG_DATUM(3)) > 0);
}

Datum
tippy_doc_gin_consistent(PG_FUNCTION_ARGS)
{
	GinTernaryValue *found = (GinTernaryValue *) PG_GETARG_POINTER(0);
	int count = PG_GETARG_INT32(3);

	if (memchr(found, GIN_TRUE, count) != NULL)
		PG_RETURN_GIN_TERNARY_VALUE(GIN_TRUE);
	PG_RETURN_GIN_TERNARY_VALUE(memchr(found, GIN_MAYBE, count) != NULL ? GIN_MAYBE : GIN_FALSE);
}
