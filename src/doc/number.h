/*
 * number.h
 *	  MongoDB's four kinds of number.
 */
#ifndef TIPPY_DOC_NUMBER_H
#define TIPPY_DOC_NUMBER_H

#include "doc/value.h"

#pragma GCC visibility push(hidden)

/* The digits that MongoDB keeps of a double that meets a decimal in arithmetic. */
#define DOC_DOUBLE_DIGITS 15

typedef enum DocArithmetic
{
	DOC_ADD,
	DOC_SUBTRACT,
	DOC_MULTIPLY,
	DOC_DIVIDE
} DocArithmetic;

static inline bool
doc_is_integer(const DocTyped *typed)
{
	return typed->type == DOC_INT || typed->type == DOC_LONG;
}

static inline bool
doc_is_number(const DocTyped *typed)
{
	return doc_is_integer(typed) || typed->type == DOC_DOUBLE || typed->type == DOC_DECIMAL;
}

/* An int if it fits and need not be long. */
static inline DocTyped
doc_integer(int64 integer, bool is_long)
{
	return (DocTyped){.type = is_long || integer != (int32) integer ? DOC_LONG : DOC_INT, .integer = integer};
}

static inline DocTyped
doc_double(double real)
{
	return (DocTyped){.type = DOC_DOUBLE, .real = real};
}

/* number.c */
extern DocTyped doc_read_numeric(DocValue numeric);
extern DocValue doc_of_integer(int64 integer);
extern DocValue doc_numeric_of_double(double finite);
extern bool doc_is_nan(const DocTyped *typed);
extern bool doc_is_zero(const DocTyped *number);
extern double doc_to_double(const DocTyped *number);
extern DocDecimal doc_to_decimal(const DocTyped *number, int double_digits);

/* Is it a number whose whole part is an int64?  For the second, it must have no fraction either. */
extern bool doc_truncate(DocValue value, int64 *integer);
extern bool doc_whole_number(DocValue value, int64 *integer);

extern void doc_check_divisor(const DocTyped *number);

/*
 * The result has the wider of the types, or is a long if an int overflows, or a
 * double if a quotient of integers is not whole.  False if a long overflows.
 */
extern bool doc_calculate(DocArithmetic operation, const DocTyped *a, const DocTyped *b, DocTyped *result);

/* decimal.c */
extern bool doc_decimal_parse(DocText text, DocDecimal *decimal);
extern char *doc_decimal_print(const DocDecimal *decimal);
extern DocDecimal doc_decimal_of_bits(uint64 low, uint64 high);
extern void doc_decimal_to_bits(const DocDecimal *decimal, uint64 *low, uint64 *high);
extern DocDecimal doc_decimal_calculate(DocArithmetic operation, DocDecimal a, DocDecimal b);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_NUMBER_H */
