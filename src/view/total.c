/*
 * total.c
 *	  sum and avg.
 *
 * Numbers of every type are added up as numeric, which is exact, so that a value
 * leaves no trace when it is taken out.  What cannot be subtracted is counted in
 * the cell's tally: NaNs, infinities, and the values of each scale.  So are the
 * negative zeros, which numeric lacks.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/numeric.h"
#include "utils/timestamp.h"

#include "view/aggregate.h"

enum
{
	KIND_NAN = -4,
	KIND_INFINITY,
	KIND_MINUS_INFINITY,
	KIND_MINUS_ZERO
};

typedef struct Count
{
	int64 kind; /* one of the above, or a scale */
	int64 count;
} Count;

Oid
tippy_total_type(Oid input_type)
{
	return input_type == INTERVALOID ? INTERVALOID : NUMERICOID;
}

static Datum
parse(PGFunction input, const char *text)
{
	return DirectFunctionCall3(input, CStringGetDatum(text), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

static Datum
to_numeric(Oid type, Datum value)
{
	switch (type)
	{
		case INT2OID:
			return NumericGetDatum(int64_to_numeric(DatumGetInt16(value)));
		case INT4OID:
			return NumericGetDatum(int64_to_numeric(DatumGetInt32(value)));
		case INT8OID:
		case MONEYOID:
			return NumericGetDatum(int64_to_numeric(DatumGetInt64(value)));
		case FLOAT4OID:
			return parse(numeric_in, double_to_shortest_decimal(DatumGetFloat4(value)));
		case FLOAT8OID:
			return parse(numeric_in, double_to_shortest_decimal(DatumGetFloat8(value)));
		case NUMERICOID:
			return NumericGetDatum(DatumGetNumeric(value));
		default:
			elog(ERROR, "cannot add up values of type %u", type);
	}
}

static void
count_kind(TippyCell *cell, int kind, int sign)
{
	Count *counts = (Count *) cell->tally.data;
	int length = cell->tally.len / (int) sizeof(Count);

	for (int i = 0; i < length; i++)
		if (counts[i].kind == kind)
		{
			if ((counts[i].count += sign) == 0)
			{
				counts[i] = counts[length - 1];
				cell->tally.len -= (int) sizeof(Count);
			}
			return;
		}
	appendBinaryStringInfo(&cell->tally, (char *) &(Count){kind, sign}, sizeof(Count));
}

static int64
count_of(const TippyCell *cell, int kind)
{
	for (size_t i = 0; i < cell->tally.len / sizeof(Count); i++)
		if (((Count *) cell->tally.data)[i].kind == kind)
			return ((Count *) cell->tally.data)[i].count;
	return 0;
}

static bool
is_minus_zero(Oid type, Datum value)
{
	float8 number = type == FLOAT4OID ? DatumGetFloat4(value) : type == FLOAT8OID ? DatumGetFloat8(value) : 0;

	return number == 0 && signbit(number);
}

/* These two return false for a value that is only counted.  An interval can be infinite since PostgreSQL 17. */
static bool
tally_interval(TippyCell *cell, Datum value, int sign)
{
	if (DatumGetBool(DirectFunctionCall1(interval_finite, value)))
		return true;
	count_kind(cell, DatumGetIntervalP(value)->month > 0 ? KIND_INFINITY : KIND_MINUS_INFINITY, sign);
	return false;
}

static bool
tally_number(const TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign)
{
	bool is_nan = numeric_is_nan(DatumGetNumeric(value));
	bool is_infinite = numeric_is_inf(DatumGetNumeric(value));

	if (is_nan)
		count_kind(cell, KIND_NAN, sign);
	else if (is_infinite)
		count_kind(cell,
				   DatumGetFloat8(DirectFunctionCall1(numeric_float8, value)) > 0 ? KIND_INFINITY : KIND_MINUS_INFINITY,
				   sign);
	else if (aggregate->input_type == NUMERICOID)
		count_kind(cell, DatumGetInt32(DirectFunctionCall1(numeric_scale, value)), sign);
	return !is_nan && !is_infinite;
}

void
tippy_total_add(const TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign)
{
	bool is_interval = aggregate->input_type == INTERVALOID;
	PGFunction add = is_interval ? interval_pl : numeric_add;
	PGFunction subtract = is_interval ? interval_mi : numeric_sub;

	if (is_minus_zero(aggregate->input_type, value))
		count_kind(cell, KIND_MINUS_ZERO, sign);
	if (!is_interval)
		value = to_numeric(aggregate->input_type, value);
	if (!(is_interval ? tally_interval(cell, value, sign) : tally_number(aggregate, cell, value, sign)))
		return;
	if (!cell->value.isnull)
		value = DirectFunctionCall2(sign > 0 ? add : subtract, cell->value.value, value);
	tippy_cell_set(aggregate, cell, value, cell->count == 0);
}

/* Infinities of both signs are an error. */
static Datum
interval_total(const TippyCell *cell)
{
	Datum total = cell->value.isnull ? parse(interval_in, "0") : cell->value.value;

	if (count_of(cell, KIND_INFINITY) > 0)
		total = DirectFunctionCall2(interval_pl, total, parse(interval_in, "infinity"));
	if (count_of(cell, KIND_MINUS_INFINITY) > 0)
		total = DirectFunctionCall2(interval_pl, total, parse(interval_in, "-infinity"));
	return total;
}

/* The sum as numeric's own aggregate would give it for the values that are left. */
static Datum
numeric_total(const TippyAggregate *aggregate, const TippyCell *cell)
{
	bool above = count_of(cell, KIND_INFINITY) > 0;
	bool below = count_of(cell, KIND_MINUS_INFINITY) > 0;
	int64 scale = 0;

	if (count_of(cell, KIND_NAN) > 0 || (above && below))
		return parse(numeric_in, "NaN");
	if (above || below)
		return parse(numeric_in, above ? "Infinity" : "-Infinity");
	if (aggregate->input_type != NUMERICOID)
		return cell->value.value;

	for (size_t i = 0; i < cell->tally.len / sizeof(Count); i++)
		scale = Max(scale, ((Count *) cell->tally.data)[i].kind);
	return DirectFunctionCall2(numeric_round, cell->value.value, Int32GetDatum((int32) scale));
}

Datum
tippy_total_result(const TippyAggregate *aggregate, const TippyCell *cell)
{
	Oid type = exprType((Node *) aggregate->column->expression);
	bool averages = aggregate->column->reduction == TIPPY_GROUP_AVERAGE;
	Datum count = Float8GetDatum((float8) cell->count);
	Datum total;

	if (type == INTERVALOID)
		return averages ? DirectFunctionCall2(interval_div, interval_total(cell), count) : interval_total(cell);

	/* A sum starts from its first value, and an average from zero. */
	if (!averages && count_of(cell, KIND_MINUS_ZERO) == cell->count)
		return type == FLOAT4OID ? Float4GetDatum(-0.0F) : Float8GetDatum(-0.0);

	total = numeric_total(aggregate, cell);
	switch (type)
	{
		case INT8OID:
		case MONEYOID:
			return DirectFunctionCall1(numeric_int8, total);
		case FLOAT4OID:
			return DirectFunctionCall1(numeric_float4, total);
		case FLOAT8OID:
			total = DirectFunctionCall1(numeric_float8, total);
			return averages ? DirectFunctionCall2(float8div, total, count) : total;
		default:
			return averages ? DirectFunctionCall2(numeric_div, total, NumericGetDatum(int64_to_numeric(cell->count))) :
							  total;
	}
}
