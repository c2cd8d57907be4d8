/*
 * expression.h
 *	  The expressions, projections and sums of aggregation.
 */
#ifndef TIPPY_DOC_EXPRESSION_H
#define TIPPY_DOC_EXPRESSION_H

#include "doc/path.h"

#pragma GCC visibility push(hidden)

typedef struct DocExpr DocExpr;
typedef struct DocProjection DocProjection;

typedef enum DocProjectionKind
{
	DOC_PROJECT_FIND,
	DOC_PROJECT_STAGE,
	DOC_PROJECT_ADD_FIELDS
} DocProjectionKind;

/* Starts as zeros. */
typedef struct DocSum
{
	int64 count;
	bool is_long;
	bool is_double;
	bool is_decimal;
	int64 integers;
	double doubles;
	double rounding; /* what "doubles" has lost */
	DocDecimal decimals;
} DocSum;

/* expression.c.  What is compiled points into its source. */
extern DocExpr *doc_compile_expression(DocValue expression);
extern DocValue doc_evaluate(const DocExpr *expression, DocValue document);

/* A path without empty or dollar-prefixed names. */
extern DocPath *doc_field_path(DocText text);

/* project.c */
extern DocProjection *doc_compile_projection(DocValue specification, DocProjectionKind kind);
extern DocValue doc_project(const DocProjection *projection, DocValue document);

/* group.c.  A sum passes over what is not a number. */
extern void doc_sum_add(DocSum *sum, DocValue value);
extern DocValue doc_sum_total(const DocSum *sum);
extern DocValue doc_sum_average(const DocSum *sum);

/* Should a running minimum (-1) or maximum (1) become this value?  Null never counts. */
extern bool doc_is_beyond(DocValue value, DocValue extreme, int direction);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_EXPRESSION_H */
