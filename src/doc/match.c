/*
 * match.c
 *	  Apply a compiled filter.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/bitmapset.h"

#include "doc/expression.h"
#include "doc/filter.h"
#include "doc/number.h"

static bool match_value(const DocFilter *filter, DocValue value, int *position);

/* Only values of one rank compare, but for MinKey and MaxKey.  A missing value equals null, and NaN only NaN. */
static bool
match_comparison(DocFilterKind kind, const DocTyped *value, const DocTyped *operand)
{
	bool accepts_equal = kind == DOC_EQ || kind == DOC_LTE || kind == DOC_GTE;
	int order;

	if (doc_rank(value->type) != doc_rank(operand->type))
	{
		if (operand->type != DOC_MIN_KEY && operand->type != DOC_MAX_KEY)
			return accepts_equal && value->type == DOC_MISSING && operand->type == DOC_NULL;
	}
	else if (doc_is_nan(value) || doc_is_nan(operand))
		return accepts_equal && doc_is_nan(value) && doc_is_nan(operand);

	order = doc_compare(value, operand);
	if (order == 0)
		return accepts_equal;
	return order < 0 ? kind == DOC_LT || kind == DOC_LTE : kind == DOC_GT || kind == DOC_GTE;
}

static bool
match_element(const DocFilter *filter, DocValue array, int *position)
{
	const DocFilter *child = linitial(filter->children);

	for (DocIterator it = doc_iterate(array); doc_next(&it);)
	{
		if (filter->kind == DOC_SOME_VALUE ?
				match_value(child, it.value, NULL) :
				(doc_is_array(it.value) || doc_is_object(it.value)) && doc_match(child, it.value, NULL))
		{
			if (position != NULL)
				*position = it.index;
			return true;
		}
	}
	return false;
}

/* Only a conjunction tells where it matched. */
static bool
match_children(const DocFilter *filter, bool (*match)(const DocFilter *, DocValue, int *), DocValue value,
			   int *position)
{
	bool needs_all = filter->kind == DOC_AND;
	ListCell *cell;

	check_stack_depth();
	foreach (cell, filter->children)
	{
		CHECK_FOR_INTERRUPTS();
		if (match(lfirst(cell), value, needs_all ? position : NULL) != needs_all)
			return !needs_all && filter->kind != DOC_NOR;
	}
	return needs_all || filter->kind == DOC_NOR;
}

/* Test one value, leaving the filter's path aside. */
static bool
match_value(const DocFilter *filter, DocValue value, int *position)
{
	DocTyped typed = doc_decode(value);
	int64 integer;

	switch (filter->kind)
	{
		case DOC_AND:
		case DOC_OR:
		case DOC_NOR:
			return match_children(filter, match_value, value, NULL);
		case DOC_EQ:
		case DOC_LT:
		case DOC_LTE:
		case DOC_GT:
		case DOC_GTE:
			return match_comparison(filter->kind, &typed, &filter->operand);
		case DOC_IN:
			if (typed.type == DOC_MISSING)
				typed.type = DOC_NULL;
			return doc_set_find(&filter->set, &typed) >= 0 || match_children(filter, match_value, value, NULL);
		case DOC_MATCHES:
			if (typed.type == DOC_STRING)
				return doc_regex_matches(filter->regex, typed.text);
			return doc_compare(&typed, &filter->operand) == 0;
		case DOC_EXISTS:
			return doc_exists(value);
		case DOC_HAS_TYPE:
			return bms_is_member(typed.type, filter->types);
		case DOC_MOD:
			return doc_truncate(value, &integer) &&
				   (filter->divisor == -1 ? 0 : integer % filter->divisor) == filter->remainder;
		case DOC_SIZE:
			return typed.type == DOC_ARRAY && doc_count(value) == filter->operand.integer;
		case DOC_SOME_VALUE:
		case DOC_SOME_DOCUMENT:
			check_stack_depth();
			return typed.type == DOC_ARRAY && match_element(filter, value, position);
		case DOC_EXPR:
			break;
	}
	elog(ERROR, "a filter of kind %d cannot test a value", filter->kind);
}

static bool
visit(DocWalk *walk, DocValue value, bool expanded)
{
	return match_value(walk->arg, value, &walk->position);
}

bool
doc_match(const DocFilter *filter, DocValue document, int *position)
{
	DocWalk walk = {filter->path, filter->kind >= DOC_SIZE, visit, unconstify(DocFilter *, filter), -1};

	if (filter->kind == DOC_EXPR)
		return doc_is_true(doc_evaluate(filter->expression, document));
	if (filter->path == NULL)
		return match_children(filter, doc_match, document, position);

	if (!doc_walk(&walk, document))
		return false;
	if (position != NULL && walk.position >= 0)
		*position = walk.position;
	return true;
}
