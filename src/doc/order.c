/*
 * order.c
 *	  MongoDB's order of values, as a comparison and as keys that sort bytewise.
 *
 * Types are ranked, and all numbers share a rank, with NaN lowest.  Objects are
 * compared field by field in jsonb's order, since they have no other.  A key is
 * its value's rank and then the following; no key is a prefix of another.
 *
 *		number		class; if finite and not zero: exponent, pairs of digits, 0, all
 *					inverted if it is negative
 *		text		its bytes, with 255 after each 0, and then 0 0
 *		object		for each field its value's rank, its name as text, the rest of its value's key; 0
 *		array		each element's key; 0
 *		binary		length, subtype, bytes
 *		regex		pattern and options, as text
 *		others		their bits, big-endian and unsigned
 */
#include "postgres.h"

#include <math.h>

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/float.h"

#include "doc/number.h"

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Up to here, every integer is a double. */
#define EXACT_IN_DOUBLE (INT64CONST(1) << 53)

typedef enum NumberClass
{
	CLASS_NAN = 1,
	CLASS_MINUS_INFINITY,
	CLASS_NEGATIVE,
	CLASS_ZERO,
	CLASS_POSITIVE,
	CLASS_INFINITY
} NumberClass;

int
doc_rank(DocType type)
{
	static const uint8 ranks[] = {
		[DOC_MIN_KEY] = 1, [DOC_MISSING] = 2, [DOC_NULL] = 3,	 [DOC_INT] = 4,	   [DOC_LONG] = 4,
		[DOC_DOUBLE] = 4,  [DOC_DECIMAL] = 4, [DOC_STRING] = 5,	 [DOC_OBJECT] = 6, [DOC_ARRAY] = 7,
		[DOC_BINARY] = 8,  [DOC_OID] = 9,	  [DOC_BOOL] = 10,	 [DOC_DATE] = 11,  [DOC_TIMESTAMP] = 12,
		[DOC_REGEX] = 13,  [DOC_CODE] = 14,	  [DOC_MAX_KEY] = 15};

	return ranks[type];
}

/* A double's first 34 digits tell it from every other double and long. */
static void
append_number(StringInfo key, const DocTyped *number)
{
	DocDecimal decimal = doc_to_decimal(number, DOC_DECIMAL_DIGITS);
	int count = (int) strlen(decimal.digits);
	int start;

	if (doc_is_nan(number))
		pq_sendbyte(key, CLASS_NAN);
	else if (decimal.kind == DOC_INFINITE)
		pq_sendbyte(key, decimal.negative ? CLASS_MINUS_INFINITY : CLASS_INFINITY);
	else if (doc_is_zero(number))
		pq_sendbyte(key, CLASS_ZERO);
	else
	{
		pq_sendbyte(key, decimal.negative ? CLASS_NEGATIVE : CLASS_POSITIVE);
		start = key->len;
		pq_sendint16(key, decimal.exponent + count - PG_INT16_MIN);
		while (decimal.digits[count - 1] == '0')
			count--;
		for (int i = 0; i < count; i += 2)
			pq_sendbyte(key, 1 + (decimal.digits[i] - '0') * 10 + (i + 1 < count ? decimal.digits[i + 1] - '0' : 0));
		pq_sendbyte(key, 0);
		for (int i = start; decimal.negative && i < key->len; i++)
			key->data[i] = (char) ~key->data[i];
	}
}

static void
append_text(StringInfo key, DocText text)
{
	const char *end = text.data + text.length;
	const char *at = text.data;

	for (const char *nul; (nul = memchr(at, '\0', end - at)) != NULL; at = nul + 1)
	{
		pq_sendbytes(key, at, (int) (nul + 1 - at));
		pq_sendbyte(key, 255);
	}
	pq_sendbytes(key, at, (int) (end - at));
	pq_sendint16(key, 0);
}

static void
append_content(StringInfo key, const DocTyped *typed)
{
	check_stack_depth();
	switch (typed->type)
	{
		case DOC_MISSING:
		case DOC_NULL:
		case DOC_MIN_KEY:
		case DOC_MAX_KEY:
			break;
		case DOC_INT:
		case DOC_LONG:
		case DOC_DOUBLE:
		case DOC_DECIMAL:
			append_number(key, typed);
			break;
		case DOC_STRING:
		case DOC_CODE:
			append_text(key, typed->text);
			break;
		case DOC_REGEX:
			append_text(key, typed->text);
			append_text(key, typed->options);
			break;
		case DOC_BINARY:
			pq_sendint32(key, typed->text.length);
			pq_sendbyte(key, typed->subtype);
			pq_sendbytes(key, typed->text.data, typed->text.length);
			break;
		case DOC_OID:
			pq_sendbytes(key, typed->text.data, typed->text.length);
			break;
		case DOC_BOOL:
			pq_sendbyte(key, typed->integer);
			break;
		case DOC_DATE:
			pq_sendint64(key, typed->integer ^ PG_INT64_MIN);
			break;
		case DOC_TIMESTAMP:
			pq_sendint64(key, typed->integer);
			break;
		case DOC_OBJECT:
		case DOC_ARRAY:
			for (DocIterator it = doc_iterate(typed->value); doc_next(&it);)
			{
				DocTyped item = doc_decode(it.value);

				pq_sendbyte(key, doc_rank(item.type));
				if (typed->type == DOC_OBJECT)
					append_text(key, doc_unescape(it.name));
				append_content(key, &item);
			}
			pq_sendbyte(key, 0);
			break;
	}
}

void
doc_append_key(StringInfo key, const DocTyped *typed)
{
	pq_sendbyte(key, doc_rank(typed->type));
	append_content(key, typed);
}

static int
compare_text(DocText a, DocText b)
{
	int order = memcmp(a.data, b.data, Min(a.length, b.length));

	return order != 0 ? order : COMPARE(a.length, b.length);
}

static int
compare_keys(const DocTyped *a, const DocTyped *b)
{
	StringInfoData keys;
	int split;
	int order;

	initStringInfo(&keys);
	append_content(&keys, a);
	split = keys.len;
	append_content(&keys, b);
	order = compare_text((DocText){keys.data, split}, (DocText){keys.data + split, keys.len - split});
	pfree(keys.data);
	return order;
}

static bool
is_exact_double(const DocTyped *typed)
{
	if (doc_is_integer(typed))
		return typed->integer >= -EXACT_IN_DOUBLE && typed->integer <= EXACT_IN_DOUBLE;
	return typed->type == DOC_DOUBLE && !isnan(typed->real);
}

static int
compare_containers(DocValue a, DocValue b)
{
	DocIterator left = doc_iterate(a);
	DocIterator right = doc_iterate(b);

	check_stack_depth();
	while (doc_next(&left) && doc_next(&right))
	{
		DocTyped first = doc_decode(left.value);
		DocTyped second = doc_decode(right.value);
		int order = doc_rank(first.type) - doc_rank(second.type);

		if (order == 0)
			order = compare_text(doc_unescape(left.name), doc_unescape(right.name));
		if (order == 0)
			order = doc_compare(&first, &second);
		if (order != 0)
			return order;
	}
	return COMPARE(left.count, right.count);
}

/* The order is that of the keys; the common cases do without them. */
int
doc_compare(const DocTyped *a, const DocTyped *b)
{
	int order = doc_rank(a->type) - doc_rank(b->type);

	if (order != 0)
		return order;
	if ((doc_is_integer(a) && doc_is_integer(b)) || a->type == DOC_DATE || a->type == DOC_BOOL)
		return COMPARE(a->integer, b->integer);
	if (a->type == DOC_STRING || a->type == DOC_OID)
		return compare_text(a->text, b->text);
	if (is_exact_double(a) && is_exact_double(b))
		return float8_cmp_internal(doc_to_double(a), doc_to_double(b));
	if (a->type == DOC_OBJECT || a->type == DOC_ARRAY)
		return compare_containers(a->value, b->value);
	return compare_keys(a, b);
}

int
doc_compare_values(DocValue a, DocValue b)
{
	DocTyped first = doc_decode(a);
	DocTyped second = doc_decode(b);

	return doc_compare(&first, &second);
}

/* Spelled alike, so the same in type too. */
bool
doc_identical(DocValue a, DocValue b)
{
	DocIterator left;
	DocIterator right;

	if (!doc_is_container(a) || !doc_is_container(b))
		return a.form == b.form &&
			   (a.form < DOC_FORM_STRING || (a.length == b.length && memcmp(a.data, b.data, a.length) == 0));
	if (doc_is_array(a) != doc_is_array(b) || doc_count(a) != doc_count(b))
		return false;

	check_stack_depth();
	for (left = doc_iterate(a), right = doc_iterate(b); doc_next(&left) && doc_next(&right);)
		if (!doc_text_equal(left.name, right.name) || !doc_identical(left.value, right.value))
			return false;
	return true;
}
