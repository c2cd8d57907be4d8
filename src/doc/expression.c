/*
 * expression.c
 *	  The expressions of aggregation.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "doc/expression.h"
#include "doc/number.h"

#define ANY_NUMBER (-1)

/* The results of a comparison that an operator accepts. */
#define LESS 1
#define EQUAL 2
#define GREATER 4

typedef DocValue (*Evaluator)(const DocExpr *expression, DocValue document);

typedef struct Function
{
	const char *name;
	Evaluator evaluate;
	int arguments;
	int variant;
} Function;

struct DocExpr
{
	Evaluator evaluate;
	const Function *function;
	DocValue source;	 /* a constant, or the object or array whose items are the arguments */
	const DocPath *path; /* NULL for the whole document */
	int count;
	DocExpr *arguments[FLEXIBLE_ARRAY_MEMBER];
};

DocValue
doc_evaluate(const DocExpr *expression, DocValue document)
{
	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	return expression->evaluate(expression, document);
}

static DocValue
argument(const DocExpr *expression, int index, DocValue document)
{
	return doc_evaluate(expression->arguments[index], document);
}

static _Noreturn void
wrong_type(int code, const DocExpr *expression, DocValue value)
{
	doc_error(code, "%s cannot take a value of type %s", expression->function->name, doc_type_of(value));
}

static DocValue
evaluate_constant(const DocExpr *expression, DocValue document)
{
	return expression->source;
}

/* An array on the way gives an array of what its objects have. */
static DocValue
follow(DocValue value, const DocPath *path, int next)
{
	DocList *found;

	while (next < path->count && !doc_is_array(value))
		value = doc_field(value, path->parts[next++].name);
	if (next == path->count)
		return value;

	found = doc_new_list(true, doc_count(value));
	for (DocIterator it = doc_iterate(value); doc_next(&it);)
	{
		DocValue item = doc_is_array(it.value) ? DOC_MISSING_VALUE : follow(it.value, path, next);

		if (doc_exists(item))
			doc_push(found, item);
	}
	return doc_of_list(found);
}

static DocValue
evaluate_path(const DocExpr *expression, DocValue document)
{
	return expression->path != NULL ? follow(document, expression->path, 0) : document;
}

static DocValue
evaluate_container(const DocExpr *expression, DocValue document)
{
	DocList *list = doc_new_list(doc_is_array(expression->source), expression->count);

	for (DocIterator it = doc_iterate(expression->source); doc_next(&it);)
	{
		DocValue value = argument(expression, it.index, document);

		if (doc_exists(value) || list->is_array)
			doc_append(list, it.name, doc_exists(value) ? value : DOC_NULL_VALUE);
	}
	return doc_of_list(list);
}

/* Unlike in an update, a long that overflows becomes a double. */
static DocTyped
calculate(DocArithmetic operation, DocTyped a, const DocTyped *b)
{
	DocTyped result;

	if ((operation == DOC_DIVIDE && doc_is_integer(&a) && doc_is_integer(b)) ||
		!doc_calculate(operation, &a, b, &result))
	{
		a = doc_double(doc_to_double(&a));
		(void) doc_calculate(operation, &a, b, &result);
	}
	return result;
}

/* A date counts as its milliseconds: one may be added to numbers, and numbers or another taken from it. */
static DocValue
evaluate_arithmetic(const DocExpr *expression, DocValue document)
{
	DocArithmetic operation = expression->function->variant;
	DocTyped result = doc_integer(operation == DOC_MULTIPLY, false);
	bool is_pair = expression->function->arguments == 2;
	DocValue second = is_pair ? argument(expression, 1, document) : DOC_MISSING_VALUE;
	bool is_date = false;

	for (int i = 0; i < expression->count; i++)
	{
		DocTyped next = doc_decode(is_pair && i == 1 ? second : argument(expression, i, document));

		if (doc_is_nothing(next.value) || (is_pair && doc_is_nothing(second)))
			return DOC_NULL_VALUE;
		if (next.type == DOC_DATE &&
			(operation == DOC_ADD ? !is_date : operation == DOC_SUBTRACT && (i == 0 || is_date)))
		{
			is_date = !is_date;
			next.type = DOC_LONG;
		}
		if (!doc_is_number(&next))
			wrong_type(DOC_TYPE_MISMATCH, expression, next.value);
		result = i == 0 ? next : calculate(operation, result, &next);
	}

	if (is_date && !doc_is_integer(&result))
	{
		double milliseconds = round(doc_to_double(&result));

		if (!FLOAT8_FITS_IN_INT64(milliseconds))
			doc_error_as(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE, DOC_OVERFLOW, "a date is out of range");
		result.integer = (int64) milliseconds;
	}
	if (is_date)
		result.type = DOC_DATE;
	return doc_encode(&result);
}

static DocValue
evaluate_mod(const DocExpr *expression, DocValue document)
{
	DocTyped a = doc_decode(argument(expression, 0, document));
	DocTyped b = doc_decode(argument(expression, 1, document));
	DocTyped result;

	if (doc_is_nothing(a.value) || doc_is_nothing(b.value))
		return DOC_NULL_VALUE;
	if (!doc_is_number(&a) || a.type == DOC_DECIMAL)
		wrong_type(16611, expression, a.value);
	if (!doc_is_number(&b) || b.type == DOC_DECIMAL)
		wrong_type(16611, expression, b.value);
	if (doc_is_zero(&b))
		doc_error_as(ERRCODE_DIVISION_BY_ZERO, 16610, "division by zero");

	if (doc_is_integer(&a) && doc_is_integer(&b))
		result = doc_integer(b.integer == -1 ? 0 : a.integer % b.integer, a.type == DOC_LONG || b.type == DOC_LONG);
	else
		result = doc_double(fmod(doc_to_double(&a), doc_to_double(&b)));
	return doc_encode(&result);
}

static DocValue
evaluate_abs(const DocExpr *expression, DocValue document)
{
	DocTyped number = doc_decode(argument(expression, 0, document));

	if (doc_is_nothing(number.value))
		return DOC_NULL_VALUE;
	if (number.type == DOC_DECIMAL)
		number.decimal.negative = false;
	else if (number.type == DOC_DOUBLE)
		number.real = fabs(number.real);
	else if (!doc_is_integer(&number))
		wrong_type(28765, expression, number.value);
	else if (number.integer == PG_INT64_MIN)
		doc_error_as(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, 28680, "$abs overflows a 64-bit integer");
	else
		number = doc_integer(number.integer < 0 ? -number.integer : number.integer, number.type == DOC_LONG);
	return doc_encode(&number);
}

static DocValue
evaluate_concat(const DocExpr *expression, DocValue document)
{
	StringInfoData joined;

	initStringInfo(&joined);
	for (int i = 0; i < expression->count; i++)
	{
		DocTyped next = doc_decode(argument(expression, i, document));

		if (doc_is_nothing(next.value))
			return DOC_NULL_VALUE;
		if (next.type != DOC_STRING)
			wrong_type(16702, expression, next.value);
		if (joined.len + next.text.length > DOC_MAX_SIZE)
			doc_too_large();
		appendBinaryStringInfo(&joined, next.text.data, next.text.length);
	}
	return doc_of_text((DocText){joined.data, joined.len});
}

/* As in MongoDB, only ASCII letters change. */
static DocValue
evaluate_case(const DocExpr *expression, DocValue document)
{
	DocTyped string = doc_decode(argument(expression, 0, document));
	char *changed;

	if (doc_is_nothing(string.value))
		return doc_of_text(DOC_TEXT(""));
	if (doc_is_integer(&string))
		return doc_of_text(doc_text(psprintf(INT64_FORMAT, string.integer)));
	if (string.type != DOC_STRING)
		wrong_type(16007, expression, string.value);

	changed = palloc(string.text.length);
	for (int i = 0; i < string.text.length; i++)
		changed[i] = (char) (expression->function->variant ? pg_ascii_toupper(string.text.data[i]) :
															 pg_ascii_tolower(string.text.data[i]));
	return doc_of_text((DocText){changed, string.text.length});
}

static DocValue
evaluate_size(const DocExpr *expression, DocValue document)
{
	DocValue array = argument(expression, 0, document);

	if (!doc_is_array(array))
		wrong_type(17124, expression, array);
	return doc_of_integer(doc_count(array));
}

static DocValue
evaluate_element(const DocExpr *expression, DocValue document)
{
	DocValue array = argument(expression, 0, document);
	DocValue position = argument(expression, 1, document);
	int64 index;

	if (doc_is_nothing(array) || doc_is_nothing(position))
		return DOC_NULL_VALUE;
	if (!doc_is_array(array))
		wrong_type(28689, expression, array);
	if (!doc_whole_number(position, &index))
		doc_error(28691, "$arrayElemAt needs a whole number");
	return doc_element(array, index < 0 ? index + doc_count(array) : index);
}

static DocValue
evaluate_in(const DocExpr *expression, DocValue document)
{
	DocValue wanted = argument(expression, 0, document);
	DocValue array = argument(expression, 1, document);

	if (!doc_is_array(array))
		wrong_type(40081, expression, array);
	for (DocIterator it = doc_iterate(array); doc_next(&it);)
		if (doc_compare_values(wanted, it.value) == 0)
			return doc_of_bool(true);
	return doc_of_bool(false);
}

static DocValue
evaluate_cond(const DocExpr *expression, DocValue document)
{
	return argument(expression, doc_is_true(argument(expression, 0, document)) ? 1 : 2, document);
}

static DocValue
evaluate_if_null(const DocExpr *expression, DocValue document)
{
	DocValue value = DOC_MISSING_VALUE;

	for (int i = 0; i < expression->count && doc_is_nothing(value); i++)
		value = argument(expression, i, document);
	return value;
}

static DocValue
evaluate_comparison(const DocExpr *expression, DocValue document)
{
	int order = doc_compare_values(argument(expression, 0, document), argument(expression, 1, document));

	if (expression->function->variant == 0)
		return doc_of_integer((order > 0) - (order < 0));
	return doc_of_bool(expression->function->variant & (order < 0 ? LESS : order > 0 ? GREATER : EQUAL));
}

/* The variant is the truth that decides the result. */
static DocValue
evaluate_logical(const DocExpr *expression, DocValue document)
{
	bool decisive = expression->function->variant;

	for (int i = 0; i < expression->count; i++)
		if (doc_is_true(argument(expression, i, document)) == decisive)
			return doc_of_bool(decisive);
	return doc_of_bool(!decisive);
}

static DocValue
evaluate_not(const DocExpr *expression, DocValue document)
{
	return doc_of_bool(!doc_is_true(argument(expression, 0, document)));
}

/* An array of the arguments, or the only one if that is an array. */
static DocValue
operands(const DocExpr *expression, DocValue document)
{
	DocList *values = doc_new_list(true, expression->count);

	for (int i = 0; i < expression->count; i++)
		doc_push(values, argument(expression, i, document));
	return values->count == 1 && doc_is_array(values->items[0].value) ? values->items[0].value : doc_of_list(values);
}

static DocValue
evaluate_sum(const DocExpr *expression, DocValue document)
{
	DocSum sum = {0};

	for (DocIterator it = doc_iterate(operands(expression, document)); doc_next(&it);)
		doc_sum_add(&sum, it.value);
	return expression->function->variant ? doc_sum_average(&sum) : doc_sum_total(&sum);
}

static DocValue
evaluate_extreme(const DocExpr *expression, DocValue document)
{
	DocValue extreme = DOC_NULL_VALUE;

	for (DocIterator it = doc_iterate(operands(expression, document)); doc_next(&it);)
		if (doc_is_beyond(it.value, extreme, expression->function->variant))
			extreme = it.value;
	return extreme;
}

static DocValue
evaluate_type(const DocExpr *expression, DocValue document)
{
	return doc_of_text(doc_text(doc_type_of(argument(expression, 0, document))));
}

static DocValue
evaluate_date_part(const DocExpr *expression, DocValue document)
{
	DocTyped date = doc_decode(argument(expression, 0, document));
	int parts[3];

	if (doc_is_nothing(date.value))
		return DOC_NULL_VALUE;
	if (date.type != DOC_DATE)
		wrong_type(16006, expression, date.value);
	doc_split_date(date.integer, &parts[0], &parts[1], &parts[2]);
	return doc_of_integer(parts[expression->function->variant]);
}

static const Function functions[] = {
	{"$add", evaluate_arithmetic, ANY_NUMBER, DOC_ADD},
	{"$subtract", evaluate_arithmetic, 2, DOC_SUBTRACT},
	{"$multiply", evaluate_arithmetic, ANY_NUMBER, DOC_MULTIPLY},
	{"$divide", evaluate_arithmetic, 2, DOC_DIVIDE},
	{"$mod", evaluate_mod, 2},
	{"$abs", evaluate_abs, 1},
	{"$concat", evaluate_concat, ANY_NUMBER},
	{"$toLower", evaluate_case, 1, false},
	{"$toUpper", evaluate_case, 1, true},
	{"$size", evaluate_size, 1},
	{"$arrayElemAt", evaluate_element, 2},
	{"$in", evaluate_in, 2},
	{"$cond", evaluate_cond, 3},
	{"$ifNull", evaluate_if_null, ANY_NUMBER},
	{"$eq", evaluate_comparison, 2, EQUAL},
	{"$ne", evaluate_comparison, 2, LESS | GREATER},
	{"$lt", evaluate_comparison, 2, LESS},
	{"$lte", evaluate_comparison, 2, LESS | EQUAL},
	{"$gt", evaluate_comparison, 2, GREATER},
	{"$gte", evaluate_comparison, 2, GREATER | EQUAL},
	{"$cmp", evaluate_comparison, 2},
	{"$and", evaluate_logical, ANY_NUMBER, false},
	{"$or", evaluate_logical, ANY_NUMBER, true},
	{"$not", evaluate_not, 1},
	{"$sum", evaluate_sum, ANY_NUMBER, false},
	{"$avg", evaluate_sum, ANY_NUMBER, true},
	{"$min", evaluate_extreme, ANY_NUMBER, -1},
	{"$max", evaluate_extreme, ANY_NUMBER, 1},
	{"$type", evaluate_type, 1},
	{"$year", evaluate_date_part, 1, 0},
	{"$month", evaluate_date_part, 1, 1},
	{"$dayOfMonth", evaluate_date_part, 1, 2},
};

static DocExpr *
new_expression(Evaluator evaluate, DocValue source, int count)
{
	DocExpr *expression = palloc0(offsetof(DocExpr, arguments) + count * sizeof(DocExpr *));

	expression->evaluate = evaluate;
	expression->source = source;
	expression->count = count;
	return expression;
}

static DocExpr *
compile_items(Evaluator evaluate, DocValue container)
{
	DocExpr *expression = new_expression(evaluate, container, doc_count(container));

	for (DocIterator it = doc_iterate(container); doc_next(&it);)
		expression->arguments[it.index] = doc_compile_expression(it.value);
	return expression;
}

static DocValue
arguments_of_cond(DocValue operand)
{
	static const char *const names[] = {"if", "then", "else"};
	DocList *arguments = doc_new_list(true, lengthof(names));

	for (int i = 0; i < lengthof(names); i++)
	{
		doc_push(arguments, doc_field(operand, doc_text(names[i])));
		if (!doc_exists(arguments->items[i].value))
			doc_error(17080 + i, "$cond needs \"%s\"", names[i]);
	}
	if (doc_count(operand) != lengthof(names))
		doc_error(17083, "$cond takes only \"if\", \"then\" and \"else\"");
	return doc_of_list(arguments);
}

static DocExpr *
compile_call(DocText name, DocValue operand)
{
	const Function *function = functions;
	DocExpr *call;

	if (doc_text_is(name, "$literal"))
		return new_expression(evaluate_constant, operand, 0);
	while (!doc_text_is(name, function->name))
		if (++function == functions + lengthof(functions))
			doc_error(DOC_INVALID_PIPELINE_OPERATOR, "unknown expression operator \"%s\"",
					  doc_show(doc_unescape(name)));

	if (function->evaluate == evaluate_cond && doc_is_object(operand))
		operand = arguments_of_cond(operand);
	call = compile_items(function->evaluate, doc_is_array(operand) ? operand : doc_new_array(operand));
	call->function = function;
	if (function->arguments != ANY_NUMBER && call->count != function->arguments)
		doc_error(16020, "%s takes %d arguments, not %d", function->name, function->arguments, call->count);
	if (function->evaluate == evaluate_if_null && call->count < 2)
		doc_error(1257300, "$ifNull takes at least 2 arguments");
	return call;
}

DocPath *
doc_field_path(DocText text)
{
	DocPath *path = doc_path(text);

	if (memchr(text.data, '\0', text.length) != NULL)
		doc_error(16411, "a path cannot contain a NUL character");
	if (doc_path_has_empty_part(path))
		doc_error(15998, "path \"%s\" has an empty field name", doc_show(text));
	for (int i = 0; i < path->count; i++)
		if (doc_is_operator(path->parts[i].name) && !doc_is_reference_field(path->parts[i].name))
			doc_error(16410, "the names in path \"%s\" cannot begin with a dollar sign", doc_show(text));
	return path;
}

/* "$path", "$$ROOT", "$$ROOT.path" or "$$REMOVE" */
static DocExpr *
compile_reference(DocText text)
{
	DocExpr *expression = new_expression(evaluate_path, DOC_MISSING_VALUE, 0);
	DocText head = {text.data, 0};

	if (text.length > 1 && text.data[1] == '$')
	{
		const char *dot = memchr(text.data, '.', text.length);

		head.length = dot != NULL ? (int) (dot - text.data) : text.length;
		if (doc_text_is(text, "$$REMOVE"))
			expression->evaluate = evaluate_constant;
		else if (!doc_text_is(head, "$$ROOT") && !doc_text_is(head, "$$CURRENT"))
			doc_error(17276, "unknown variable \"%s\"", doc_show(head));
	}
	if (head.length < text.length)
		expression->path = doc_field_path((DocText){text.data + head.length + 1, text.length - head.length - 1});
	return expression;
}

DocExpr *
doc_compile_expression(DocValue source)
{
	DocTyped typed = doc_decode(source);

	check_stack_depth();
	if (typed.type == DOC_STRING && doc_is_operator(typed.text))
		return compile_reference(typed.text);
	if (typed.type != DOC_OBJECT && typed.type != DOC_ARRAY)
		return new_expression(evaluate_constant, source, 0);

	for (DocIterator it = doc_iterate(source); typed.type == DOC_OBJECT && doc_next(&it);)
	{
		if (doc_is_operator(it.name) && it.count > 1)
			doc_error(15983, "operator \"%s\" must be its object's only field", doc_show(it.name));
		if (doc_is_operator(it.name))
			return compile_call(it.name, it.value);
		if (doc_field_path(it.name)->count > 1)
			doc_error(16412, "field name \"%s\" of an expression cannot contain a dot", doc_show(it.name));
	}
	return compile_items(evaluate_container, source);
}
