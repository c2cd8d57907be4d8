/*
 * number.c
 *	  Conversions and arithmetic of numbers.
 *
 * A JSON number with no fraction digits is an int, or a long if it needs to be.
 * Any other is the nearest double, but see read_real().
 *
 * Converting integers through numeric's own functions is most of the cost
 * of converting a document of them, so they are read and written here.  The stored
 * form, which pg_upgrade fixes, is a varlena of a 16-bit header and then digits in
 * base 10,000, most significant first, without zeros at either end.
 */
#include "postgres.h"

#include <math.h>

#include "common/int.h"
#include "common/shortest_dec.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "doc/number.h"

/* From here on, a whole number cannot be taken for a long. */
#define BEYOND_LONG 1e19

#define NUMERIC_BASE 10000
#define LONG_DIGITS 5

/* A short header, of a number without fraction digits, whose first digit is not below the point. */
#define HEADER_WHOLE 0x8000
#define HEADER_NEGATIVE 0x2000
#define HEADER_WEIGHT 0x003f

typedef struct WholeNumeric
{
	int32 vl_len_;
	uint16 header;
	int16 digits[LONG_DIGITS];
} WholeNumeric;

static DocValue
value_of_numeric(Numeric numeric)
{
	return (DocValue){DOC_FORM_NUMERIC, VARSIZE(numeric), numeric};
}

/* Only one that is sure to fit. */
static bool
read_whole(const WholeNumeric *numeric, int64 *integer)
{
	int weight;
	int count;

	if (!VARATT_IS_4B_U(numeric) || (numeric->header & ~(HEADER_NEGATIVE | HEADER_WEIGHT)) != HEADER_WHOLE ||
		(weight = numeric->header & HEADER_WEIGHT) >= LONG_DIGITS - 1)
		return false;
	count = (int) ((VARSIZE(numeric) - offsetof(WholeNumeric, digits)) / sizeof(int16));
	*integer = 0;
	for (int i = 0; i <= weight; i++)
		*integer = *integer * NUMERIC_BASE + (i < count ? numeric->digits[i] : 0);
	if (numeric->header & HEADER_NEGATIVE)
		*integer = -*integer;
	return true;
}

/* A whole number that no double is written as keeps its digits, if a decimal has room for them. */
static DocTyped
read_real(DocValue numeric, const char *text)
{
	DocTyped real = doc_double(strtod(text, NULL));
	DocTyped decimal = {.type = DOC_DECIMAL};

	if (strchr(text, '.') == NULL && doc_decimal_parse(doc_text(text), &decimal.decimal) &&
		!doc_identical(numeric, doc_numeric_of_double(real.real)))
		return decimal;
	return real;
}

DocTyped
doc_read_numeric(DocValue numeric)
{
	DocTyped typed;
	int64 integer;
	char *text;
	char *end;

	if (read_whole(numeric.data, &integer))
		return doc_integer(integer, false);

	text = DatumGetCString(DirectFunctionCall1(numeric_out, PointerGetDatum(numeric.data)));
	errno = 0;
	typed = doc_integer(strtoi64(text, &end, 10), false);
	if (errno != 0 || *end != '\0')
		typed = read_real(numeric, text);
	pfree(text);
	return typed;
}

DocValue
doc_of_integer(int64 integer)
{
	WholeNumeric *numeric = palloc(sizeof(WholeNumeric));
	int16 reversed[LONG_DIGITS];
	int count = 0;
	int zeros = 0;

	for (uint64 rest = integer < 0 ? -(uint64) integer : integer; rest > 0; rest /= NUMERIC_BASE)
		reversed[count++] = (int16) (rest % NUMERIC_BASE);
	while (zeros < count && reversed[zeros] == 0)
		zeros++;
	for (int i = 0; i < count - zeros; i++)
		numeric->digits[i] = reversed[count - 1 - i];
	numeric->header = HEADER_WHOLE | (integer < 0 ? HEADER_NEGATIVE : 0) | Max(count - 1, 0);
	SET_VARSIZE(numeric, offsetof(WholeNumeric, digits) + (count - zeros) * sizeof(int16));
	return value_of_numeric((Numeric) numeric);
}

DocValue
doc_numeric_of_double(double finite)
{
	char text[DOUBLE_SHORTEST_DECIMAL_LEN];

	if (finite == trunc(finite) && fabs(finite) < BEYOND_LONG)
		snprintf(text, sizeof(text), "%.1f", finite);
	else
		(void) double_to_shortest_decimal_buf(finite, text);
	return value_of_numeric(DatumGetNumeric(
		DirectFunctionCall3(numeric_in, CStringGetDatum(text), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1))));
}

bool
doc_is_nan(const DocTyped *typed)
{
	if (typed->type == DOC_DECIMAL)
		return typed->decimal.kind == DOC_NAN || typed->decimal.kind == DOC_SIGNALING_NAN;
	return typed->type == DOC_DOUBLE && isnan(typed->real);
}

bool
doc_is_zero(const DocTyped *number)
{
	if (number->type == DOC_DECIMAL)
		return number->decimal.kind == DOC_FINITE && number->decimal.digits[0] == '0';
	return number->type == DOC_DOUBLE ? number->real == 0 : number->integer == 0;
}

double
doc_to_double(const DocTyped *number)
{
	if (number->type == DOC_DECIMAL)
		return doc_is_nan(number) ? NAN : strtod(doc_decimal_print(&number->decimal), NULL);
	return number->type == DOC_DOUBLE ? number->real : (double) number->integer;
}

DocDecimal
doc_to_decimal(const DocTyped *number, int double_digits)
{
	char text[2 * DOC_DECIMAL_DIGITS];
	DocDecimal decimal;

	if (number->type == DOC_DECIMAL)
		return number->decimal;
	if (number->type != DOC_DOUBLE)
		(void) pg_lltoa(number->integer, text);
	else if (number->real == 0 || !isfinite(number->real))
		(void) double_to_shortest_decimal_buf(number->real, text);
	else
		snprintf(text, sizeof(text), "%.*e", double_digits - 1, number->real);

	if (!doc_decimal_parse(doc_text(text), &decimal))
		elog(ERROR, "%s is not a decimal", text);
	return decimal;
}

static bool
truncate_decimal(const DocDecimal *decimal, int64 *integer)
{
	int count = (int) strlen(decimal->digits);

	*integer = 0;
	for (int i = 0; i < count + decimal->exponent; i++)
	{
		int digit = i < count ? decimal->digits[i] - '0' : 0;

		if (pg_mul_s64_overflow(*integer, 10, integer) ||
			pg_add_s64_overflow(*integer, decimal->negative ? -digit : digit, integer))
			return false;
	}
	return decimal->kind == DOC_FINITE;
}

bool
doc_truncate(DocValue value, int64 *integer)
{
	DocTyped typed = doc_decode(value);

	if (typed.type == DOC_DECIMAL)
		return truncate_decimal(&typed.decimal, integer);
	if (typed.type == DOC_DOUBLE ? !FLOAT8_FITS_IN_INT64(typed.real) : !doc_is_integer(&typed))
		return false;
	*integer = typed.type == DOC_DOUBLE ? (int64) typed.real : typed.integer;
	return true;
}

bool
doc_whole_number(DocValue value, int64 *integer)
{
	return doc_truncate(value, integer) && doc_compare_values(value, doc_of_integer(*integer)) == 0;
}

static double
calculate_doubles(DocArithmetic operation, double a, double b)
{
	switch (operation)
	{
		case DOC_ADD:
			return a + b;
		case DOC_SUBTRACT:
			return a - b;
		case DOC_MULTIPLY:
			return a * b;
		case DOC_DIVIDE:
			return a / b;
	}
	pg_unreachable();
}

static bool
integers_overflow(DocArithmetic operation, int64 a, int64 b, int64 *result)
{
	switch (operation)
	{
		case DOC_ADD:
			return pg_add_s64_overflow(a, b, result);
		case DOC_SUBTRACT:
			return pg_sub_s64_overflow(a, b, result);
		case DOC_MULTIPLY:
			return pg_mul_s64_overflow(a, b, result);
		case DOC_DIVIDE:
			if (b == -1)
				return pg_sub_s64_overflow(0, a, result);
			*result = a / b;
			return false;
	}
	pg_unreachable();
}

void
doc_check_divisor(const DocTyped *number)
{
	if (doc_is_zero(number))
		doc_error_as(ERRCODE_DIVISION_BY_ZERO, DOC_BAD_VALUE, "division by zero");
}

bool
doc_calculate(DocArithmetic operation, const DocTyped *a, const DocTyped *b, DocTyped *result)
{
	int64 integer;

	if (operation == DOC_DIVIDE)
		doc_check_divisor(b);

	if (a->type == DOC_DECIMAL || b->type == DOC_DECIMAL)
		*result = (DocTyped){.type = DOC_DECIMAL,
							 .decimal = doc_decimal_calculate(operation, doc_to_decimal(a, DOC_DOUBLE_DIGITS),
															  doc_to_decimal(b, DOC_DOUBLE_DIGITS))};
	else if (a->type == DOC_DOUBLE || b->type == DOC_DOUBLE ||
			 (operation == DOC_DIVIDE && b->integer != -1 && a->integer % b->integer != 0))
		*result = doc_double(calculate_doubles(operation, doc_to_double(a), doc_to_double(b)));
	else if (integers_overflow(operation, a->integer, b->integer, &integer))
		return false;
	else
		*result = doc_integer(integer, a->type == DOC_LONG || b->type == DOC_LONG);
	return true;
}
