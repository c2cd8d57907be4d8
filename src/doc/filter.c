/*
 * filter.c
 *	  Compile filters.
 *
 * MongoDB tells an object of operators from a value by its first field.  Here
 * fields have no order, so one operator among them makes it so.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/bitmapset.h"

#include "doc/expression.h"
#include "doc/filter.h"
#include "doc/number.h"

typedef DocFilter *(*OperatorCompiler)(DocFilterKind kind, const DocPath *path, DocValue operand);

typedef struct Operator
{
	const char *name;
	OperatorCompiler compile;
	DocFilterKind kind;
	bool negated;
} Operator;

static DocFilter *compile_operators(const DocPath *path, DocValue operators);

static DocFilter *
new_filter(DocFilterKind kind, const DocPath *path, List *children)
{
	DocFilter *filter = palloc0(sizeof(DocFilter));

	filter->kind = kind;
	filter->path = path;
	filter->children = children;
	return filter;
}

static DocFilter *
combine(DocFilterKind kind, List *children)
{
	if (kind != DOC_NOR && children != NIL && children->length == 1)
		return linitial(children);
	return new_filter(kind, NULL, children);
}

static DocFilter *
negate(DocFilter *filter)
{
	return combine(DOC_NOR, list_make1(filter));
}

static bool
is_logical(DocText name, DocFilterKind *kind)
{
	*kind = doc_text_is(name, "$and") ? DOC_AND : doc_text_is(name, "$or") ? DOC_OR : DOC_NOR;
	return *kind != DOC_NOR || doc_text_is(name, "$nor");
}

/* A DBRef is a value. */
static bool
has_operators(DocValue value)
{
	if (!doc_is_object(value) ||
		(doc_exists(doc_field(value, DOC_TEXT("$ref"))) && doc_exists(doc_field(value, DOC_TEXT("$id")))))
		return false;
	for (DocIterator it = doc_iterate(value); doc_next(&it);)
		if (doc_is_operator(it.name))
			return true;
	return false;
}

bool
doc_tests_value(DocValue condition)
{
	DocFilterKind kind;

	if (!has_operators(condition))
		return false;
	for (DocIterator it = doc_iterate(condition); doc_next(&it);)
		if (doc_is_operator(it.name) && !is_logical(it.name, &kind) && !doc_is_reference_field(it.name) &&
			!doc_text_is(it.name, "$expr") && !doc_text_is(it.name, "$comment"))
			return true;
	return false;
}

static DocFilter *
new_regex(const DocPath *path, const DocTyped *regex)
{
	DocFilter *filter = new_filter(DOC_MATCHES, path, NIL);

	filter->operand = *regex;
	filter->regex = doc_compile_regex(regex->text, regex->options);
	return filter;
}

static DocFilter *
compile_equality(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);

	filter->operand = doc_decode(operand);
	return filter;
}

static DocFilter *
compile_comparison(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = compile_equality(kind, path, operand);

	if (filter->operand.type == DOC_REGEX)
		doc_error(DOC_BAD_VALUE, "\"%s\" cannot be compared with a regular expression", doc_show(path->text));
	return filter;
}

/* A bare value asks for equality, unless it is a regular expression. */
static DocFilter *
compile_value(const DocPath *path, DocValue value)
{
	DocFilter *filter = compile_equality(DOC_EQ, path, value);

	return filter->operand.type == DOC_REGEX ? new_regex(path, &filter->operand) : filter;
}

static DocFilter *
compile_in(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);

	if (!doc_is_array(operand))
		doc_error(DOC_BAD_VALUE, "$in and $nin need an array");
	for (DocIterator it = doc_iterate(operand); doc_next(&it);)
	{
		DocTyped member = doc_decode(it.value);

		if (has_operators(it.value))
			doc_error(DOC_BAD_VALUE, "$in and $nin cannot contain operators");
		if (member.type == DOC_REGEX)
			filter->children = lappend(filter->children, new_regex(path, &member));
	}
	if (doc_count(operand) == 1)
		return compile_value(path, doc_element(operand, 0));
	filter->set = doc_set_of(operand);
	return filter;
}

static DocFilter *
compile_exists(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);

	return doc_is_true(operand) ? filter : negate(filter);
}

static Bitmapset *
add_type(Bitmapset *types, DocValue value)
{
	DocTyped typed = doc_decode(value);
	int64 code;

	if (typed.type == DOC_STRING)
	{
		if (doc_text_is(typed.text, "number"))
			return bms_add_member(bms_add_member(bms_add_member(bms_add_member(types, DOC_INT), DOC_LONG), DOC_DOUBLE),
								  DOC_DECIMAL);
		for (int type = DOC_MISSING + 1; type <= DOC_MIN_KEY; type++)
			if (doc_type_name(type) != NULL && doc_text_is(typed.text, doc_type_name(type)))
				return bms_add_member(types, type);
		doc_error(DOC_BAD_VALUE, "there is no type \"%s\"", doc_show(typed.text));
	}

	if (!doc_is_number(&typed))
		doc_error(DOC_TYPE_MISMATCH, "$type needs the name or the number of a type");
	if (!doc_whole_number(value, &code) ||
		(code != -1 && (code <= DOC_MISSING || code > DOC_MAX_KEY || doc_type_name((int) code) == NULL)))
		doc_error(DOC_BAD_VALUE, "there is no type with the number given to $type");
	return bms_add_member(types, code == -1 ? DOC_MIN_KEY : (int) code);
}

static DocFilter *
compile_type(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);

	if (!doc_is_array(operand))
		filter->types = add_type(NULL, operand);
	else
		for (DocIterator it = doc_iterate(operand); doc_next(&it);)
			filter->types = add_type(filter->types, it.value);
	if (filter->types == NULL)
		doc_error(DOC_FAILED_TO_PARSE, "$type needs at least one type");
	return filter;
}

static DocFilter *
compile_size(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);
	int64 size;

	if (!doc_whole_number(operand, &size) || size < 0 || size > PG_INT32_MAX)
		doc_error(DOC_BAD_VALUE, "$size needs a whole number that is not negative");
	filter->operand = doc_integer(size, false);
	return filter;
}

static DocFilter *
compile_mod(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocFilter *filter = new_filter(kind, path, NIL);

	if (!doc_is_array(operand) || doc_count(operand) != 2 || !doc_truncate(doc_element(operand, 0), &filter->divisor) ||
		!doc_truncate(doc_element(operand, 1), &filter->remainder) || filter->divisor == 0)
		doc_error(DOC_BAD_VALUE, "$mod needs an array of a divisor, which is not zero, and a remainder");
	return filter;
}

static DocFilter *
compile_elem_match(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	if (!doc_is_object(operand))
		doc_error(DOC_BAD_VALUE, "$elemMatch needs an object");
	if (doc_tests_value(operand))
		return new_filter(DOC_SOME_VALUE, path, list_make1(compile_operators(path, operand)));
	return new_filter(DOC_SOME_DOCUMENT, path, list_make1(doc_compile_filter(operand, false)));
}

static DocFilter *
compile_all(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	List *children = NIL;
	bool searches;

	if (!doc_is_array(operand))
		doc_error(DOC_BAD_VALUE, "$all needs an array");
	searches = doc_exists(doc_field(doc_element(operand, 0), DOC_TEXT("$elemMatch")));
	for (DocIterator it = doc_iterate(operand); doc_next(&it);)
	{
		if (searches ? doc_count(it.value) != 1 : doc_tests_value(it.value))
			doc_error(DOC_BAD_VALUE, "$all needs either values, or $elemMatch alone in each element");
		children =
			lappend(children, searches ? compile_elem_match(kind, path, doc_field(it.value, DOC_TEXT("$elemMatch"))) :
										 compile_value(path, it.value));
	}
	return combine(children != NIL ? DOC_AND : DOC_OR, children);
}

static DocFilter *
compile_not(DocFilterKind kind, const DocPath *path, DocValue operand)
{
	DocTyped typed = doc_decode(operand);

	if (typed.type == DOC_REGEX)
		return new_regex(path, &typed);
	if (typed.type != DOC_OBJECT || doc_count(operand) == 0)
		doc_error(DOC_BAD_VALUE, "$not needs a regular expression, or an object of operators");
	return compile_operators(path, operand);
}

static DocFilter *
compile_regex(const DocPath *path, DocValue operators)
{
	DocTyped regex = doc_decode(doc_field(operators, DOC_TEXT("$regex")));
	DocTyped options = doc_decode(doc_field(operators, DOC_TEXT("$options")));

	if (regex.type == DOC_STRING)
		regex.options = DOC_TEXT("");
	else if (regex.type != DOC_REGEX)
		doc_error(DOC_BAD_VALUE, "$regex needs a string or a regular expression");
	regex.type = DOC_REGEX;

	if (options.type != DOC_MISSING)
	{
		if (options.type != DOC_STRING)
			doc_error(DOC_BAD_VALUE, "$options needs a string");
		if (regex.options.length > 0)
			doc_error(51075, "both $regex and $options have options");
		regex.options = options.text;
	}
	return new_regex(path, &regex);
}

static const Operator operator_table[] = {
	{"$eq", compile_equality, DOC_EQ},
	{"$ne", compile_comparison, DOC_EQ, true},
	{"$lt", compile_comparison, DOC_LT},
	{"$lte", compile_comparison, DOC_LTE},
	{"$gt", compile_comparison, DOC_GT},
	{"$gte", compile_comparison, DOC_GTE},
	{"$in", compile_in, DOC_IN},
	{"$nin", compile_in, DOC_IN, true},
	{"$exists", compile_exists, DOC_EXISTS},
	{"$type", compile_type, DOC_HAS_TYPE},
	{"$size", compile_size, DOC_SIZE},
	{"$mod", compile_mod, DOC_MOD},
	{"$all", compile_all},
	{"$elemMatch", compile_elem_match},
	{"$not", compile_not, .negated = true},
};

static DocFilter *
compile_operator(const DocPath *path, DocText name, DocValue operand)
{
	for (int i = 0; i < lengthof(operator_table); i++)
	{
		const Operator *entry = &operator_table[i];

		if (doc_text_is(name, entry->name))
		{
			DocFilter *filter = entry->compile(entry->kind, path, operand);

			return entry->negated ? negate(filter) : filter;
		}
	}
	doc_error(DOC_BAD_VALUE, "unknown operator \"%s\"", doc_show(doc_unescape(name)));
}

static DocFilter *
compile_operators(const DocPath *path, DocValue operators)
{
	List *children = NIL;

	check_stack_depth();
	for (DocIterator it = doc_iterate(operators); doc_next(&it);)
	{
		if (doc_text_is(it.name, "$regex"))
			children = lappend(children, compile_regex(path, operators));
		else if (!doc_text_is(it.name, "$options"))
			children = lappend(children, compile_operator(path, it.name, it.value));
		else if (!doc_exists(doc_field(operators, DOC_TEXT("$regex"))))
			doc_error(DOC_BAD_VALUE, "$options needs a $regex");
	}
	return combine(DOC_AND, children);
}

DocFilter *
doc_compile_condition(const DocPath *path, DocValue condition)
{
	return has_operators(condition) ? compile_operators(path, condition) : compile_value(path, condition);
}

static DocFilter *
compile_logical(DocFilterKind kind, DocValue operand, bool whole)
{
	List *children = NIL;

	if (!doc_is_array(operand) || doc_count(operand) == 0)
		doc_error(DOC_BAD_VALUE, "$and, $or and $nor need an array that is not empty");
	for (DocIterator it = doc_iterate(operand); doc_next(&it);)
		children = lappend(children, doc_compile_filter(it.value, whole));
	return combine(kind, children);
}

static DocFilter *
compile_expr(DocValue operand, bool whole)
{
	DocFilter *filter = new_filter(DOC_EXPR, NULL, NIL);

	if (!whole)
		doc_error(DOC_BAD_VALUE, "$expr applies only to a whole document");
	filter->expression = doc_compile_expression(operand);
	return filter;
}

DocFilter *
doc_compile_filter(DocValue filter, bool whole)
{
	List *children = NIL;
	DocFilterKind kind;

	check_stack_depth();
	if (!doc_is_object(filter))
		doc_error(DOC_BAD_VALUE, "a filter must be an object, not of type %s", doc_type_of(filter));

	for (DocIterator it = doc_iterate(filter); doc_next(&it);)
	{
		if (!doc_is_operator(it.name) || doc_is_reference_field(it.name))
			children = lappend(children, doc_compile_condition(doc_path(it.name), it.value));
		else if (is_logical(it.name, &kind))
			children = lappend(children, compile_logical(kind, it.value, whole));
		else if (doc_text_is(it.name, "$expr"))
			children = lappend(children, compile_expr(it.value, whole));
		else if (!doc_text_is(it.name, "$comment"))
			doc_error(DOC_BAD_VALUE, "unknown top-level operator \"%s\"", doc_show(doc_unescape(it.name)));
	}
	return combine(DOC_AND, children);
}
