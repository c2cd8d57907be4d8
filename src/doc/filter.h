/*
 * filter.h
 *	  Filters, compiled to trees.
 */
#ifndef TIPPY_DOC_FILTER_H
#define TIPPY_DOC_FILTER_H

#include "nodes/pg_list.h"

#include "doc/path.h"

#pragma GCC visibility push(hidden)

typedef enum DocFilterKind
{
	/* These have children and no path. */
	DOC_AND,
	DOC_OR,
	DOC_NOR,

	DOC_EXPR,

	/* These test what a path leads to. */
	DOC_EQ,
	DOC_LT,
	DOC_LTE,
	DOC_GT,
	DOC_GTE,
	DOC_IN, /* its children are the regular expressions in the list */
	DOC_MATCHES,
	DOC_EXISTS,
	DOC_HAS_TYPE,
	DOC_MOD,
	DOC_SIZE,
	DOC_SOME_VALUE,	  /* $elemMatch; its child tests an element itself */
	DOC_SOME_DOCUMENT /* $elemMatch; its child tests an element's fields */
} DocFilterKind;

typedef struct DocRegex DocRegex;

typedef struct DocFilter
{
	DocFilterKind kind;
	const DocPath *path;
	List *children;
	DocTyped operand; /* of a comparison, $size or $regex */
	union
	{
		DocSet set;
		DocRegex *regex;
		struct Bitmapset *types;
		struct DocExpr *expression;
		struct
		{
			int64 divisor;
			int64 remainder;
		};
	};
} DocFilter;

/* filter.c.  The result points into the value.  Only a filter on whole documents may use $expr. */
extern DocFilter *doc_compile_filter(DocValue filter, bool whole);
extern DocFilter *doc_compile_condition(const DocPath *path, DocValue condition);

/* Is it an object of operators on a field, rather than a filter on a document's fields? */
extern bool doc_tests_value(DocValue condition);

/* match.c.  *position, if wanted, is set to that of the array element that matched, if one did. */
extern bool doc_match(const DocFilter *filter, DocValue document, int *position);

/* regex.c.  It lasts as long as the memory context that it was compiled in. */
extern DocRegex *doc_compile_regex(DocText pattern, DocText options);
extern bool doc_regex_matches(DocRegex *regex, DocText subject);
extern DocText doc_regex_prefix(DocText pattern, DocText options);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_FILTER_H */
