/*
 * modifier.c
 *	  What each operator of an update does to its field.
 *
 * Where MongoDB depends on the order of an operand's fields, in $bit and $sort,
 * an array of objects with one field each gives that order.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "doc/number.h"
#include "doc/update.h"

typedef struct SortField
{
	const DocPath *path; /* NULL for the element itself */
	int direction;
} SortField;

typedef struct Push
{
	DocValue values;
	int64 position;
	int64 slice;
	List *sort;
} Push;

typedef struct Pull
{
	DocFilter *filter;
	bool tests_fields;
} Pull;

static const char *const bit_operations[] = {"and", "or", "xor"};

static _Noreturn void
wrong_target(int code, const DocChange *change, DocValue current)
{
	doc_error(code, "cannot apply %s to field \"%s\" of type %s", change->modifier->name, doc_show(change->path->text),
			  doc_type_of(current));
}

static _Noreturn void
wrong_operand(int code, const DocChange *change, const char *wanted)
{
	doc_error(code, "%s of field \"%s\" needs %s", change->modifier->name, doc_show(change->path->text), wanted);
}

static void
check_array(int code, const DocChange *change, DocValue current)
{
	if (doc_exists(current) && !doc_is_array(current))
		wrong_target(code, change, current);
}

static DocValue
apply_set(const DocChange *change, DocValue current)
{
	return change->operand;
}

static DocValue
apply_unset(const DocChange *change, DocValue current)
{
	return DOC_MISSING_VALUE;
}

static void
prepare_arithmetic(DocChange *change)
{
	DocTyped *number = change->prepared = palloc(sizeof(DocTyped));

	*number = doc_decode(change->operand);
	if (!doc_is_number(number))
		wrong_operand(DOC_TYPE_MISMATCH, change, "a number");
	if (change->modifier->variant == DOC_DIVIDE)
		doc_check_divisor(number);
}

static DocValue
apply_arithmetic(const DocChange *change, DocValue current)
{
	DocTyped number = doc_exists(current) ? doc_decode(current) : doc_integer(0, false);
	DocTyped result;

	if (!doc_exists(current) && change->modifier->variant == DOC_ADD)
		return change->operand;
	if (!doc_is_number(&number))
		wrong_target(DOC_TYPE_MISMATCH, change, current);
	if (!doc_calculate(change->modifier->variant, &number, change->prepared, &result))
		doc_error_as(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, DOC_BAD_VALUE, "%s of field \"%s\" overflows a 64-bit integer",
					 change->modifier->name, doc_show(change->path->text));

	/* An equal result leaves the sign of a zero and the digits of a decimal as they are. */
	if (doc_exists(current) && result.type == number.type && doc_compare(&result, &number) == 0)
		return current;
	return doc_encode(&result);
}

static DocValue
apply_extreme(const DocChange *change, DocValue current)
{
	int order = doc_compare_values(change->operand, current);

	return !doc_exists(current) || (change->modifier->variant < 0 ? order < 0 : order > 0) ? change->operand : current;
}

/* The operations of one object are done in the order and, or, xor. */
static void
prepare_bit(DocChange *change)
{
	if (!doc_is_array(change->operand) || doc_count(change->operand) < 2)
		change->operand = doc_new_array(change->operand);
	for (DocIterator step = doc_iterate(change->operand); doc_next(&step);)
	{
		int known = 0;

		for (int i = 0; i < lengthof(bit_operations); i++)
		{
			DocTyped bits = doc_decode(doc_field(step.value, doc_text(bit_operations[i])));

			known += doc_is_integer(&bits);
		}
		if (known == 0 || known != doc_count(step.value))
			wrong_operand(DOC_BAD_VALUE, change, "an object of \"and\", \"or\" or \"xor\" with integers");
	}
}

static DocValue
apply_bit(const DocChange *change, DocValue current)
{
	DocTyped number = doc_exists(current) ? doc_decode(current) : doc_integer(0, false);

	if (!doc_is_integer(&number))
		wrong_target(DOC_BAD_VALUE, change, current);
	for (DocIterator step = doc_iterate(change->operand); doc_next(&step);)
		for (int i = 0; i < lengthof(bit_operations); i++)
		{
			DocTyped bits = doc_decode(doc_field(step.value, doc_text(bit_operations[i])));

			if (bits.type != DOC_MISSING)
				number = doc_integer(i == 0 ? number.integer & bits.integer :
									 i == 1 ? number.integer | bits.integer :
											  number.integer ^ bits.integer,
									 number.type == DOC_LONG || bits.type == DOC_LONG);
		}
	return doc_encode(&number);
}

static List *
add_sort_field(List *fields, const DocChange *change, const DocPath *path, DocValue direction)
{
	SortField *field = palloc(sizeof(SortField));
	int64 sign;

	if (!doc_whole_number(direction, &sign) || (sign != 1 && sign != -1) || (path && doc_path_has_empty_part(path)))
		wrong_operand(DOC_BAD_VALUE, change, "a $sort of 1 or -1, or of fields with those directions");
	*field = (SortField){path, (int) sign};
	return lappend(fields, field);
}

static List *
prepare_sort(const DocChange *change, DocValue sort)
{
	List *fields = NIL;

	if (doc_is_object(sort))
		sort = doc_new_array(sort);
	else if (!doc_is_array(sort) || doc_count(sort) < 2)
		return add_sort_field(NIL, change, NULL, sort);

	for (DocIterator it = doc_iterate(sort); doc_next(&it);)
	{
		DocIterator field = doc_iterate(it.value);

		if (!doc_is_object(it.value) || field.count != 1 || !doc_next(&field))
			wrong_operand(DOC_BAD_VALUE, change, "a $sort of one field, or an array of such to give their order");
		fields = add_sort_field(fields, change, doc_path(field.name), field.value);
	}
	return fields;
}

static void
prepare_push(DocChange *change)
{
	Push *push = change->prepared = palloc(sizeof(Push));

	*push = (Push){doc_field(change->operand, DOC_TEXT("$each")), PG_INT64_MAX, PG_INT64_MAX, NIL};
	if (!doc_exists(push->values))
	{
		push->values = doc_new_array(change->operand);
		return;
	}
	if (!doc_is_array(push->values))
		wrong_operand(DOC_BAD_VALUE, change, "an array for $each");

	for (DocIterator it = doc_iterate(change->operand); doc_next(&it);)
	{
		if (doc_text_is(it.name, "$sort"))
			push->sort = prepare_sort(change, it.value);
		else if (doc_text_is(it.name, "$slice") || doc_text_is(it.name, "$position"))
		{
			if (!doc_whole_number(it.value, doc_text_is(it.name, "$slice") ? &push->slice : &push->position))
				wrong_operand(DOC_BAD_VALUE, change, "whole numbers for $slice and $position");
		}
		else if (!doc_text_is(it.name, "$each"))
			doc_error(DOC_BAD_VALUE, "unknown clause \"%s\" in $push", doc_show(it.name));
	}
}

static DocValue
sort_value(const SortField *field, DocValue element)
{
	if (field->path != NULL)
		element = doc_is_object(element) ? doc_follow(element, field->path) : DOC_NULL_VALUE;
	return doc_exists(element) ? element : DOC_NULL_VALUE;
}

static int
compare_elements(const void *a, const void *b, void *fields)
{
	const DocField *first = *(const DocField *const *) a;
	const DocField *second = *(const DocField *const *) b;
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	foreach (cell, (List *) fields)
	{
		const SortField *field = lfirst(cell);
		int order = doc_compare_values(sort_value(field, first->value), sort_value(field, second->value));

		if (order != 0)
			return order < 0 ? -field->direction : field->direction;
	}
	return (first > second) - (first < second);
}

/* Equal elements keep their order. */
static DocList *
sorted(DocList *array, List *fields)
{
	DocField **order = palloc(array->count * sizeof(DocField *));
	DocList *result = doc_new_list(true, array->count);

	for (int i = 0; i < array->count; i++)
		order[i] = &array->items[i];
	qsort_arg(order, array->count, sizeof(DocField *), compare_elements, fields);
	for (int i = 0; i < array->count; i++)
		doc_push(result, order[i]->value);
	return result;
}

static DocValue
apply_push(const DocChange *change, DocValue current)
{
	const Push *push = change->prepared;
	int count = doc_count(current);
	int64 position = push->position < 0 ? Max(count + push->position, 0) : Min(push->position, count);
	DocList *array = doc_new_list(true, count + doc_count(push->values));
	DocIterator old = doc_iterate(current);

	check_array(DOC_BAD_VALUE, change, current);
	while (array->count < position && doc_next(&old))
		doc_push(array, old.value);
	for (DocIterator it = doc_iterate(push->values); doc_next(&it);)
		doc_push(array, it.value);
	while (doc_next(&old))
		doc_push(array, old.value);

	if (push->sort != NIL)
		array = sorted(array, push->sort);
	return doc_slice(doc_of_list(array), Min(push->slice, 0), push->slice < 0 ? array->count : push->slice);
}

static void
prepare_add_to_set(DocChange *change)
{
	DocValue each = doc_field(change->operand, DOC_TEXT("$each"));

	if (doc_exists(each) && !doc_is_array(each))
		wrong_operand(DOC_TYPE_MISMATCH, change, "an array for $each");
	if (doc_exists(each) && doc_count(change->operand) > 1)
		wrong_operand(DOC_BAD_VALUE, change, "$each alone");
	change->operand = doc_exists(each) ? each : doc_new_array(change->operand);
}

/* Usually there are few values to add, so those are what is sorted. */
static DocValue
apply_add_to_set(const DocChange *change, DocValue current)
{
	DocSet candidates = doc_set_of(change->operand);
	bool *present = palloc0(candidates.count);
	DocList *array = doc_new_list(true, doc_count(current) + candidates.count);
	DocValue sources[] = {current, change->operand};

	check_array(DOC_BAD_VALUE, change, current);
	for (int source = 0; source < lengthof(sources); source++)
		for (DocIterator it = doc_iterate(sources[source]); doc_next(&it);)
		{
			DocTyped element = doc_decode(it.value);
			int member = doc_set_find(&candidates, &element);

			if (source == 0 || !present[member])
				doc_push(array, it.value);
			if (member >= 0)
				present[member] = true;
		}
	return doc_of_list(array);
}

static void
prepare_pop(DocChange *change)
{
	int64 *end = change->prepared = palloc(sizeof(int64));

	if (!doc_whole_number(change->operand, end) || (*end != 1 && *end != -1))
		wrong_operand(DOC_FAILED_TO_PARSE, change, "1 or -1");
}

static DocValue
apply_pop(const DocChange *change, DocValue current)
{
	check_array(DOC_TYPE_MISMATCH, change, current);
	return doc_slice(current, *(int64 *) change->prepared < 0, doc_count(current) - 1);
}

/* A condition sees an element as the only field of a document, so it also searches a nested array. */
static void
prepare_pull(DocChange *change)
{
	DocType type = doc_decode(change->operand).type;
	Pull *pull = change->prepared = palloc0(sizeof(Pull));

	pull->tests_fields = type == DOC_OBJECT && !doc_tests_value(change->operand);
	if (pull->tests_fields)
		pull->filter = doc_compile_filter(change->operand, false);
	else if (type == DOC_OBJECT || type == DOC_REGEX)
		pull->filter = doc_compile_condition(doc_path(DOC_TEXT("")), change->operand);
}

static bool
is_pulled(const DocChange *change, DocValue element)
{
	const Pull *pull = change->prepared;
	DocList wrapper = {.count = 1, .items = &(DocField){DOC_TEXT(""), element}};

	if (pull->filter == NULL)
		return doc_compare_values(element, change->operand) == 0;
	if (pull->tests_fields)
		return doc_is_object(element) && doc_match(pull->filter, element, NULL);
	return doc_match(pull->filter, doc_of_list(&wrapper), NULL);
}

static void
prepare_pull_all(DocChange *change)
{
	if (!doc_is_array(change->operand))
		wrong_operand(DOC_BAD_VALUE, change, "an array");
	change->prepared = palloc(sizeof(DocSet));
	*(DocSet *) change->prepared = doc_set_of(change->operand);
}

static bool
is_listed(const DocChange *change, DocValue element)
{
	DocTyped typed = doc_decode(element);

	return doc_set_find(change->prepared, &typed) >= 0;
}

static DocValue
apply_pull(const DocChange *change, DocValue current)
{
	bool has_list = change->modifier->prepare == prepare_pull_all;
	DocList *array = doc_new_list(true, doc_count(current));

	check_array(DOC_BAD_VALUE, change, current);
	for (DocIterator it = doc_iterate(current); doc_next(&it);)
		if (!(has_list ? is_listed(change, it.value) : is_pulled(change, it.value)))
			doc_push(array, it.value);
	return doc_of_list(array);
}

static const DocModifier modifiers[] = {
	{"$set", DOC_CREATES, 0, NULL, apply_set},
	{"$setOnInsert", DOC_CREATES_ON_INSERT, 0, NULL, apply_set},
	{"$unset", DOC_IGNORES, 0, NULL, apply_unset},
	{"$inc", DOC_CREATES, DOC_ADD, prepare_arithmetic, apply_arithmetic},
	{"$mul", DOC_CREATES, DOC_MULTIPLY, prepare_arithmetic, apply_arithmetic},
	{"$div", DOC_CREATES, DOC_DIVIDE, prepare_arithmetic, apply_arithmetic},
	{"$min", DOC_CREATES, -1, NULL, apply_extreme},
	{"$max", DOC_CREATES, 1, NULL, apply_extreme},
	{"$bit", DOC_CREATES, 0, prepare_bit, apply_bit},
	{"$push", DOC_CREATES, 0, prepare_push, apply_push},
	{"$addToSet", DOC_CREATES, 0, prepare_add_to_set, apply_add_to_set},
	{"$pop", DOC_CHECKS_PATH, 0, prepare_pop, apply_pop},
	{"$pull", DOC_CHECKS_PATH, 0, prepare_pull, apply_pull},
	{"$pullAll", DOC_CHECKS_PATH, 0, prepare_pull_all, apply_pull},
};

const DocModifier *
doc_find_modifier(DocText name)
{
	for (int i = 0; i < lengthof(modifiers); i++)
		if (doc_text_is(name, modifiers[i].name))
			return &modifiers[i];
	doc_error(DOC_FAILED_TO_PARSE, "unknown update operator \"%s\"", doc_show(doc_unescape(name)));
}
