/*
 * group.c
 *	  The accumulators of $group, as aggregates.
 *
 * An SQL null is a missing value.  No result is an SQL null.
 */
#include "postgres.h"

#include <math.h>

#include "common/int.h"
#include "fmgr.h"

#include "doc/expression.h"
#include "doc/number.h"

/* The values of $push or $addToSet, in the aggregate's memory. */
typedef struct Gathered
{
	DocList *values;
	DocSet seen;
	Size size;
} Gathered;

PG_FUNCTION_INFO_V1(tippy_doc_sum_step);
PG_FUNCTION_INFO_V1(tippy_doc_sum_final);
PG_FUNCTION_INFO_V1(tippy_doc_avg_final);
PG_FUNCTION_INFO_V1(tippy_doc_min_step);
PG_FUNCTION_INFO_V1(tippy_doc_max_step);
PG_FUNCTION_INFO_V1(tippy_doc_first_step);
PG_FUNCTION_INFO_V1(tippy_doc_last_step);
PG_FUNCTION_INFO_V1(tippy_doc_push_step);
PG_FUNCTION_INFO_V1(tippy_doc_add_to_set_step);
PG_FUNCTION_INFO_V1(tippy_doc_gather_final);

/* Neumaier's summation, which keeps what each addition rounds away. */
static void
add_double(DocSum *sum, double addend)
{
	double total = sum->doubles + addend;

	if (isfinite(total))
		sum->rounding +=
			fabs(sum->doubles) >= fabs(addend) ? sum->doubles - total + addend : addend - total + sum->doubles;
	sum->doubles = total;
}

/* In two halves, each of which is exact as a double. */
static void
move_integers(DocSum *sum)
{
	int64 low = sum->integers % (INT64CONST(1) << 32);

	add_double(sum, (double) (sum->integers - low));
	add_double(sum, (double) low);
	sum->integers = 0;
}

void
doc_sum_add(DocSum *sum, DocValue value)
{
	DocTyped number = doc_decode(value);
	int64 total;

	if (!doc_is_number(&number))
		return;
	sum->count++;
	sum->is_long |= number.type == DOC_LONG;
	sum->is_double |= number.type == DOC_DOUBLE;

	if (number.type == DOC_DECIMAL)
	{
		sum->decimals =
			sum->is_decimal ? doc_decimal_calculate(DOC_ADD, sum->decimals, number.decimal) : number.decimal;
		sum->is_decimal = true;
	}
	else if (number.type == DOC_DOUBLE)
		add_double(sum, number.real);
	else if (!pg_add_s64_overflow(sum->integers, number.integer, &total))
		sum->integers = total;
	else
	{
		move_integers(sum);
		sum->integers = number.integer;
		sum->is_double = true;
	}
}

/* With no more fraction digits than it needs. */
static DocDecimal
add_to_decimal(DocDecimal sum, DocTyped number)
{
	DocDecimal addend = doc_to_decimal(&number, DOC_DECIMAL_DIGITS);

	for (size_t count = strlen(addend.digits); addend.exponent < 0 && addend.digits[count - 1] == '0';
		 addend.exponent++)
		addend.digits[--count] = '\0';
	return doc_decimal_calculate(DOC_ADD, sum, addend);
}

static DocTyped
total_of(DocSum sum)
{
	if (sum.is_decimal)
	{
		DocDecimal others = add_to_decimal((DocDecimal){.digits = "0"}, doc_integer(sum.integers, true));

		others = add_to_decimal(add_to_decimal(others, doc_double(sum.doubles)), doc_double(sum.rounding));
		return (DocTyped){.type = DOC_DECIMAL, .decimal = doc_decimal_calculate(DOC_ADD, sum.decimals, others)};
	}
	if (!sum.is_double)
		return doc_integer(sum.integers, sum.is_long);
	move_integers(&sum);
	return doc_double(sum.doubles + sum.rounding);
}

DocValue
doc_sum_total(const DocSum *sum)
{
	DocTyped total = total_of(*sum);

	return doc_encode(&total);
}

DocValue
doc_sum_average(const DocSum *sum)
{
	DocTyped total = total_of(*sum);
	DocTyped count = sum->is_decimal ? doc_integer(sum->count, true) : doc_double((double) sum->count);
	DocTyped average;

	if (sum->count == 0)
		return DOC_NULL_VALUE;
	(void) doc_calculate(DOC_DIVIDE, &total, &count, &average);
	return doc_encode(&average);
}

bool
doc_is_beyond(DocValue value, DocValue extreme, int direction)
{
	if (doc_is_nothing(value))
		return false;
	return extreme.form == DOC_FORM_NULL ||
		   (direction < 0 ? doc_compare_values(value, extreme) < 0 : doc_compare_values(value, extreme) > 0);
}

static MemoryContext
aggregate_context(FunctionCallInfo fcinfo)
{
	MemoryContext context;

	if (!AggCheckCallContext(fcinfo, &context))
		elog(ERROR, "an aggregate's function was called outside one");
	return context;
}

Datum
tippy_doc_sum_step(PG_FUNCTION_ARGS)
{
	DocSum *sum = PG_ARGISNULL(0) ? MemoryContextAllocZero(aggregate_context(fcinfo), sizeof(DocSum)) :
									(void *) PG_GETARG_POINTER(0);

	if (!PG_ARGISNULL(1))
		doc_sum_add(sum, doc_of_jsonb(PG_GETARG_JSONB_P(1)));
	PG_RETURN_POINTER(sum);
}

Datum
tippy_doc_sum_final(PG_FUNCTION_ARGS)
{
	PG_RETURN_JSONB_P(doc_pack(doc_sum_total(PG_ARGISNULL(0) ? &(DocSum){0} : (DocSum *) PG_GETARG_POINTER(0))));
}

Datum
tippy_doc_avg_final(PG_FUNCTION_ARGS)
{
	PG_RETURN_JSONB_P(doc_pack(doc_sum_average(PG_ARGISNULL(0) ? &(DocSum){0} : (DocSum *) PG_GETARG_POINTER(0))));
}

static Datum
extreme_step(FunctionCallInfo fcinfo, int direction)
{
	bool beyond = doc_is_beyond(doc_of_jsonb(PG_GETARG_JSONB_P(1)), doc_of_jsonb(PG_GETARG_JSONB_P(0)), direction);

	return PG_GETARG_DATUM(beyond ? 1 : 0);
}

Datum
tippy_doc_min_step(PG_FUNCTION_ARGS)
{
	return extreme_step(fcinfo, -1);
}

Datum
tippy_doc_max_step(PG_FUNCTION_ARGS)
{
	return extreme_step(fcinfo, 1);
}

Datum
tippy_doc_last_step(PG_FUNCTION_ARGS)
{
	return PG_ARGISNULL(1) ? PointerGetDatum(doc_pack(DOC_NULL_VALUE)) : PG_GETARG_DATUM(1);
}

Datum
tippy_doc_first_step(PG_FUNCTION_ARGS)
{
	return PG_ARGISNULL(0) ? tippy_doc_last_step(fcinfo) : PG_GETARG_DATUM(0);
}

static bool
was_seen(Gathered *gathered, DocValue value)
{
	DocTyped typed = doc_decode(value);

	return doc_set_find(&gathered->seen, &typed) >= 0;
}

static Datum
gather_step(FunctionCallInfo fcinfo, bool distinct)
{
	Gathered *gathered = PG_ARGISNULL(0) ? NULL : (Gathered *) PG_GETARG_POINTER(0);
	MemoryContext caller;
	Jsonb *copy;

	if (gathered == NULL)
	{
		caller = MemoryContextSwitchTo(aggregate_context(fcinfo));
		gathered = palloc(sizeof(Gathered));
		*gathered = (Gathered){doc_new_list(true, 1), doc_set_of(DOC_MISSING_VALUE)};
		MemoryContextSwitchTo(caller);
	}
	if (PG_ARGISNULL(1) || (distinct && was_seen(gathered, doc_of_jsonb(PG_GETARG_JSONB_P(1)))))
		PG_RETURN_POINTER(gathered);

	caller = MemoryContextSwitchTo(aggregate_context(fcinfo));
	copy = PG_GETARG_JSONB_P_COPY(1);
	doc_push(gathered->values, doc_of_jsonb(copy));
	if (distinct)
	{
		DocTyped typed = doc_decode(doc_of_jsonb(copy));

		doc_set_add(&gathered->seen, &typed);
	}
	MemoryContextSwitchTo(caller);

	if ((gathered->size += VARSIZE(copy)) > DOC_MAX_PACKED_SIZE)
		doc_too_large();
	PG_RETURN_POINTER(gathered);
}

Datum
tippy_doc_push_step(PG_FUNCTION_ARGS)
{
	return gather_step(fcinfo, false);
}

Datum
tippy_doc_add_to_set_step(PG_FUNCTION_ARGS)
{
	return gather_step(fcinfo, true);
}

Datum
tippy_doc_gather_final(PG_FUNCTION_ARGS)
{
	PG_RETURN_JSONB_P(
		doc_pack(doc_of_list(PG_ARGISNULL(0) ? doc_new_list(true, 0) : ((Gathered *) PG_GETARG_POINTER(0))->values)));
}
