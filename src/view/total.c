/*
 * total.c
 *	  sum and avg.
 *
 * Numbers of every type are added up as numeric, which is exact, so that a value
 * leaves no trace when it is taken out.  What cannot be subtracted is counted in
 * the cell's tally: NaNs, infinities, and the values of each scale.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "view/aggregate.h"

enum
{
	KIND_NAN = -3,
	KIND_INFINITY,
	KIND_MINUS_INFINITY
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
parse_number(const char *digits)
{
	return DirectFunctionCall3(numeric_in, CStringGetDatum(digits), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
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
			return parse_number(double_to_shortest_decimal(DatumGetFloat4(value)));
		case FLOAT8OID:
			return parse_number(double_to_shortest_decimal(DatumGetFloat8(value)));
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

static bool
has_kind(const TippyCell *cell, int kind)
{
	for (size_t i = 0; i < cell->tally.len / sizeof(Count); i++)
		if (((Count *) cell->tally.data)[i].kind == kind)
			return true;
	return false;
}

void
tippy_total_add(const TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign)
{
	PGFunction add = sign > 0 ? interval_pl : interval_mi;

	if (aggregate->input_type != INTERVALOID)
	{
		Numeric number = DatumGetNumeric(value = to_numeric(aggregate->input_type, value));

		if (numeric_is_nan(number) || numeric_is_inf(number))
		{
			count_kind(cell,
					   numeric_is_nan(number)										  ? KIND_NAN :
					   DatumGetFloat8(DirectFunctionCall1(numeric_float8, value)) > 0 ? KIND_INFINITY :
																						KIND_MINUS_INFINITY,
					   sign);
			return;
		}
		if (aggregate->input_type == NUMERICOID)
			count_kind(cell, DatumGetInt32(DirectFunctionCall1(numeric_scale, value)), sign);
		add = sign > 0 ? numeric_add : numeric_sub;
	}
	tippy_cell_set(aggregate, cell, cell->value.isnull ? value : DirectFunctionCall2(add, cell->value.value, value),
				   cell->count == 0);
}

/* The sum as numeric's own aggregate would give it for the values that are left. */
static Datum
numeric_total(const TippyAggregate *aggregate, const TippyCell *cell)
{
	int64 scale = 0;

	if (has_kind(cell, KIND_NAN) || (has_kind(cell, KIND_INFINITY) && has_kind(cell, KIND_MINUS_INFINITY)))
		return parse_number("NaN");
	if (has_kind(cell, KIND_INFINITY) || has_kind(cell, KIND_MINUS_INFINITY))
		return parse_number(has_kind(cell, KIND_INFINITY) ? "Infinity" : "-Infinity");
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
		return averages ? DirectFunctionCall2(interval_div, cell->value.value, count) : cell->value.value;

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
