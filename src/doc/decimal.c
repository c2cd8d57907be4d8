/*
 * decimal.c
 *	  IEEE 754's decimal128.
 *
 * Unlike a numeric it has a signed zero, keeps a positive exponent, and rounds to
 * 34 digits, half to even.  So numeric does the arithmetic on the coefficients
 * alone, exactly, and this file does the rest.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "doc/number.h"

#define LEAST_EXPONENT (-6176)
#define MOST_EXPONENT 6111

/* The upper half of the bits, in the binary integer encoding. */
#define SIGN_BIT (UINT64CONST(1) << 63)
#define INFINITY_BITS UINT64CONST(0x7800000000000000)
#define NAN_BITS UINT64CONST(0x7c00000000000000)
#define SIGNALING_NAN_BITS UINT64CONST(0x7e00000000000000)
#define OVERSIZE_BITS UINT64CONST(0x6000000000000000)
#define EXPONENT_SHIFT 49
#define EXPONENT_MASK 0x3fff

static const char *const special_names[] = {
	[DOC_INFINITE] = "Infinity", [DOC_NAN] = "NaN", [DOC_SIGNALING_NAN] = "sNaN"};
static const uint64 special_bits[] = {
	[DOC_INFINITE] = INFINITY_BITS, [DOC_NAN] = NAN_BITS, [DOC_SIGNALING_NAN] = SIGNALING_NAN_BITS};

static DocDecimal
special(DocDecimalKind kind, bool negative)
{
	return (DocDecimal){.kind = kind, .negative = negative, .digits = "0"};
}

static bool
is_zero(const DocDecimal *decimal)
{
	return decimal->kind == DOC_FINITE && decimal->digits[0] == '0';
}

static bool
parse_exponent(const char *at, const char *end, int64 *exponent)
{
	bool negative = at < end && *at == '-';

	at += at < end && (*at == '-' || *at == '+');
	if (at == end)
		return false;
	for (*exponent = 0; at < end; at++)
	{
		if (*at < '0' || *at > '9' || *exponent > PG_INT32_MAX)
			return false;
		*exponent = *exponent * 10 + (*at - '0');
	}
	if (negative)
		*exponent = -*exponent;
	return true;
}

/* Only what can be held exactly. */
bool
doc_decimal_parse(DocText text, DocDecimal *decimal)
{
	const char *end = text.data + text.length;
	const char *at = text.data;
	const char *point = NULL;
	int64 exponent = 0;
	bool any = false;
	int count = 0;

	*decimal = special(DOC_FINITE, at < end && *at == '-');
	at += at < end && (*at == '-' || *at == '+');
	for (DocDecimalKind kind = DOC_INFINITE; kind <= DOC_SIGNALING_NAN; kind++)
		if (doc_text_is((DocText){at, (int) (end - at)}, special_names[kind]))
		{
			decimal->kind = kind;
			return true;
		}

	for (; at < end && *at != 'e' && *at != 'E'; at++)
	{
		if (*at == '.' && point == NULL)
			point = at;
		else if (*at < '0' || *at > '9' || count == DOC_DECIMAL_DIGITS)
			return false;
		else if (count > 0 || *at != '0')
			decimal->digits[count++] = *at;
		any |= *at != '.';
	}
	if (!any || (at < end && !parse_exponent(at + 1, end, &exponent)))
		return false;
	exponent -= point != NULL ? at - point - 1 : 0;
	decimal->exponent = (int) exponent;
	return exponent >= LEAST_EXPONENT && exponent <= MOST_EXPONENT;
}

/* The standard's scientific string, which loses nothing. */
char *
doc_decimal_print(const DocDecimal *decimal)
{
	const char *sign = decimal->negative ? "-" : "";
	const char *digits = decimal->digits;
	int count = (int) strlen(digits);
	int whole = count + decimal->exponent;

	if (decimal->kind != DOC_FINITE)
		return psprintf("%s%s", sign, special_names[decimal->kind]);
	if (decimal->exponent == 0)
		return psprintf("%s%s", sign, digits);
	if (decimal->exponent > 0 || whole < -5)
		return psprintf("%s%c%s%sE%+d", sign, digits[0], count > 1 ? "." : "", digits + 1, whole - 1);
	if (whole > 0)
		return psprintf("%s%.*s.%s", sign, whole, digits, digits + whole);
	return psprintf("%s0.%.*s%s", sign, -whole, "00000", digits);
}

/* A coefficient of more than 34 digits counts as zero. */
DocDecimal
doc_decimal_of_bits(uint64 low, uint64 high)
{
	uint32 limbs[] = {(high & ((UINT64CONST(1) << EXPONENT_SHIFT) - 1)) >> 32, (uint32) high, low >> 32, (uint32) low};
	DocDecimal decimal = special(DOC_FINITE, (high & SIGN_BIT) != 0);
	bool oversize = (high & OVERSIZE_BITS) == OVERSIZE_BITS;
	char digits[DOC_DECIMAL_DIGITS + 2] = {0};
	size_t zeros;

	for (DocDecimalKind kind = DOC_SIGNALING_NAN; kind >= DOC_INFINITE; kind--)
		if ((high & special_bits[kind]) == special_bits[kind])
			return special(kind, decimal.negative);

	decimal.exponent =
		(int) ((high >> (oversize ? EXPONENT_SHIFT - 2 : EXPONENT_SHIFT)) & EXPONENT_MASK) + LEAST_EXPONENT;
	for (int place = DOC_DECIMAL_DIGITS; place >= 0; place--)
	{
		uint64 rest = 0;

		for (int i = 0; i < lengthof(limbs); i++)
		{
			rest = rest << 32 | limbs[i];
			limbs[i] = (uint32) (rest / 10);
			rest %= 10;
		}
		digits[place] = (char) ('0' + rest);
	}
	zeros = strspn(digits, "0");
	if (!oversize && zeros > 0 && zeros <= DOC_DECIMAL_DIGITS)
		strlcpy(decimal.digits, digits + zeros, sizeof(decimal.digits));
	return decimal;
}

void
doc_decimal_to_bits(const DocDecimal *decimal, uint64 *low, uint64 *high)
{
	uint32 limbs[4] = {0};

	for (const char *digit = decimal->digits; *digit != '\0'; digit++)
	{
		uint64 carry = *digit - '0';

		for (int i = 0; i < lengthof(limbs); i++)
		{
			carry += (uint64) limbs[i] * 10;
			limbs[i] = (uint32) carry;
			carry >>= 32;
		}
	}
	*low = (uint64) limbs[1] << 32 | limbs[0];
	*high = (uint64) limbs[3] << 32 | limbs[2] | (decimal->negative ? SIGN_BIT : 0);
	*high |= decimal->kind != DOC_FINITE ? special_bits[decimal->kind] :
										   (uint64) (decimal->exponent - LEAST_EXPONENT) << EXPONENT_SHIFT;
}

static Datum
numeric_of(const char *text)
{
	return DirectFunctionCall3(numeric_in, CStringGetDatum(text), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

static Datum
coefficient(const DocDecimal *decimal, int zeros, bool negative)
{
	return numeric_of(psprintf("%s%se%d", negative ? "-" : "", decimal->digits, zeros));
}

static char *
digits_of(Datum numeric)
{
	return DatumGetCString(DirectFunctionCall1(numeric_out, numeric));
}

/* Drop the last digits, rounding half to even.  "Inexact" says that the true value is a little larger. */
static char *
drop_digits(const char *digits, int dropped, bool inexact)
{
	int kept = (int) strlen(digits) - dropped;
	char *result;
	bool up;

	if (kept < 0)
		return "0";
	result = kept > 0 ? pnstrdup(digits, kept) : "0";
	inexact |= (int) strspn(digits + kept + 1, "0") < dropped - 1;
	up = digits[kept] > '5' || (digits[kept] == '5' && (inexact || (kept > 0 && (digits[kept - 1] - '0') % 2 == 1)));
	return up ? digits_of(DirectFunctionCall2(numeric_add, numeric_of(result), numeric_of("1"))) : result;
}

/* The decimal that is nearest to a coefficient of any length. */
static DocDecimal
nearest(bool negative, const char *digits, int exponent, bool inexact)
{
	int dropped = Max((int) strlen(digits) - DOC_DECIMAL_DIGITS, LEAST_EXPONENT - exponent);
	DocDecimal decimal = {.negative = negative, .exponent = Min(exponent, MOST_EXPONENT)};
	int count;

	/* Rounding up may add a digit, which is then a zero to drop. */
	if (dropped > 0)
		return nearest(negative, drop_digits(digits, dropped, inexact), exponent + dropped, false);

	count = (int) strlcpy(decimal.digits, digits, sizeof(decimal.digits));
	for (; exponent > MOST_EXPONENT && digits[0] != '0'; exponent--)
	{
		if (count == DOC_DECIMAL_DIGITS)
			return special(DOC_INFINITE, negative);
		decimal.digits[count++] = '0';
	}
	return decimal;
}

static DocDecimal
add(DocDecimal a, DocDecimal b)
{
	int exponent = Min(a.exponent, b.exponent);
	char *sum;

	if (a.kind == DOC_INFINITE && b.kind == DOC_INFINITE && a.negative != b.negative)
		return special(DOC_NAN, false);
	if (a.kind == DOC_INFINITE || b.kind == DOC_INFINITE)
		return a.kind == DOC_INFINITE ? a : b;

	sum = digits_of(DirectFunctionCall2(numeric_add, coefficient(&a, a.exponent - exponent, a.negative),
										coefficient(&b, b.exponent - exponent, b.negative)));
	return nearest(sum[0] == '-' || (a.negative && b.negative), sum + (sum[0] == '-'), exponent, false);
}

static DocDecimal
multiply(DocDecimal a, DocDecimal b)
{
	if (a.kind == DOC_INFINITE || b.kind == DOC_INFINITE)
		return is_zero(&a) || is_zero(&b) ? special(DOC_NAN, false) : special(DOC_INFINITE, a.negative != b.negative);
	return nearest(a.negative != b.negative,
				   digits_of(DirectFunctionCall2(numeric_mul, coefficient(&a, 0, false), coefficient(&b, 0, false))),
				   a.exponent + b.exponent, false);
}

/* The divisor is not zero. */
static DocDecimal
divide(DocDecimal a, DocDecimal b)
{
	bool negative = a.negative != b.negative;
	int zeros = is_zero(&a) ? 0 : 2 * DOC_DECIMAL_DIGITS + 1;
	Datum dividend = coefficient(&a, zeros, false);
	Datum divisor = coefficient(&b, 0, false);
	char *quotient;
	bool inexact;

	if (a.kind == DOC_INFINITE)
		return b.kind == DOC_INFINITE ? special(DOC_NAN, false) : special(DOC_INFINITE, negative);
	if (b.kind == DOC_INFINITE)
		return nearest(negative, "0", LEAST_EXPONENT, false);

	quotient = digits_of(DirectFunctionCall2(numeric_div_trunc, dividend, divisor));
	inexact = digits_of(DirectFunctionCall2(numeric_mod, dividend, divisor))[0] != '0';
	for (size_t count = strlen(quotient); !inexact && zeros > 0 && quotient[count - 1] == '0'; zeros--)
		quotient[--count] = '\0';
	return nearest(negative, quotient, a.exponent - b.exponent - zeros, inexact);
}

DocDecimal
doc_decimal_calculate(DocArithmetic operation, DocDecimal a, DocDecimal b)
{
	if (a.kind >= DOC_NAN || b.kind >= DOC_NAN)
		return special(DOC_NAN, a.kind >= DOC_NAN ? a.negative : b.negative);

	switch (operation)
	{
		case DOC_ADD:
			return add(a, b);
		case DOC_SUBTRACT:
			b.negative = !b.negative;
			return add(a, b);
		case DOC_MULTIPLY:
			return multiply(a, b);
		case DOC_DIVIDE:
			return divide(a, b);
	}
	pg_unreachable();
}
