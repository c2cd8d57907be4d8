/*
 * project.c
 *	  The projection of find, and the stages $project and $addFields.
 *
 * A specification becomes a tree of field names.  A first pass keeps or drops
 * what it names, and a second sets the fields that it computes.  Both go into
 * every element of the arrays on their way.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "doc/expression.h"
#include "doc/filter.h"
#include "doc/number.h"

typedef enum Action
{
	NEST,
	INCLUDE,
	EXCLUDE,
	SLICE,
	ELEM_MATCH,
	COMPUTE
} Action;

typedef struct Branch
{
	DocText name;
	Action action;
	List *children;
	bool computes; /* it or one below */
	DocExpr *expression;
	DocFilter *filter;
	int64 skip;
	int64 limit;
} Branch;

struct DocProjection
{
	DocProjectionKind kind;
	Branch root;

	/* What it does to fields other than _id. */
	bool includes;
	bool excludes;
	bool searches;
	bool slices;
};

static void add_fields(DocProjection *projection, Branch *parent, DocValue fields, int depth);

static Branch *
find_child(const Branch *parent, DocText name)
{
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	foreach (cell, parent->children)
		if (doc_text_equal(((Branch *) lfirst(cell))->name, name))
			return lfirst(cell);
	return NULL;
}

static Branch *
add_child(Branch *parent, DocText name, Action action)
{
	Branch *child = find_child(parent, name);

	if (child != NULL && (child->action != NEST || action != NEST))
		doc_error(child->action != NEST && action == NEST ? 31249 : 31250, "paths collide at field \"%s\"",
				  doc_show(name));
	if (child == NULL)
	{
		child = palloc(sizeof(Branch));
		*child = (Branch){.name = name, .action = action};
		parent->children = lappend(parent->children, child);
	}
	return child;
}

static Action
action_of(const DocProjection *projection, DocValue value)
{
	DocTyped typed = doc_decode(value);

	if (projection->kind != DOC_PROJECT_ADD_FIELDS && (doc_is_number(&typed) || typed.type == DOC_BOOL))
		return doc_is_true(value) ? INCLUDE : EXCLUDE;
	if (typed.type != DOC_OBJECT)
		return COMPUTE;

	if (doc_count(value) == 0 && projection->kind != DOC_PROJECT_ADD_FIELDS)
		doc_error(51270, "a projection cannot have an empty object");
	if (projection->kind == DOC_PROJECT_FIND && doc_count(value) == 1)
	{
		if (doc_exists(doc_field(value, DOC_TEXT("$slice"))))
			return SLICE;
		if (doc_exists(doc_field(value, DOC_TEXT("$elemMatch"))))
			return ELEM_MATCH;
	}
	for (DocIterator it = doc_iterate(value); doc_next(&it);)
		if (doc_is_operator(it.name))
			return COMPUTE;
	return doc_count(value) > 0 ? NEST : COMPUTE;
}

static void
prepare_slice(Branch *branch, DocValue operand)
{
	if (doc_truncate(operand, &branch->limit))
	{
		branch->skip = Min(branch->limit, 0);
		if (branch->limit < 0)
			branch->limit = PG_INT32_MAX;
	}
	else if (!doc_is_array(operand) || doc_count(operand) != 2 ||
			 !doc_truncate(doc_element(operand, 0), &branch->skip) ||
			 !doc_truncate(doc_element(operand, 1), &branch->limit) || branch->limit <= 0)
		doc_error(28667, "$slice needs a number, or an array of a number to skip and a positive limit");
}

static void
note_mode(DocProjection *projection, const Branch *branch, DocValue value)
{
	if (branch->action == EXCLUDE && projection->includes)
		doc_error(31254, "cannot exclude field \"%s\" in a projection that includes others", doc_show(branch->name));
	if (branch->action != EXCLUDE && projection->excludes)
		doc_error(branch->action == INCLUDE ? 31253 :
				  doc_is_object(value)		? 31252 :
											  31310,
				  "cannot include field \"%s\" in a projection that excludes others", doc_show(branch->name));
	projection->excludes = branch->action == EXCLUDE;
	projection->includes = !projection->excludes;
}

static void
add_field(DocProjection *projection, Branch *branch, DocText name, DocValue value, int depth)
{
	const DocPath *path = doc_field_path(name);
	Action action = action_of(projection, value);

	if ((depth += path->count) > DOC_MAX_DEPTH)
		doc_too_deep();
	for (int i = 0; i < path->count; i++)
		branch = add_child(branch, path->parts[i].name, i == path->count - 1 ? action : NEST);

	if (action == NEST)
		add_fields(projection, branch, value, depth);
	else if (action == SLICE)
	{
		prepare_slice(branch, doc_field(value, DOC_TEXT("$slice")));
		projection->slices = true;
	}
	else if (action == ELEM_MATCH)
	{
		if (depth > 1)
			doc_error(31275, "$elemMatch can project only a top-level field");
		branch->filter = doc_compile_condition(path, value);
		projection->searches = true;
	}
	else if (action == COMPUTE || depth > 1 || !doc_text_equal(name, DOC_ID))
		note_mode(projection, branch, value);

	if (action == COMPUTE)
		branch->expression = doc_compile_expression(value);
}

static void
add_fields(DocProjection *projection, Branch *parent, DocValue fields, int depth)
{
	for (DocIterator it = doc_iterate(fields); doc_next(&it);)
		add_field(projection, parent, it.name, it.value, depth);
}

static bool
mark_computing(Branch *branch)
{
	ListCell *cell;

	branch->computes = branch->action == COMPUTE || branch->action == ELEM_MATCH;
	foreach (cell, branch->children)
		branch->computes |= mark_computing(lfirst(cell));
	return branch->computes;
}

DocProjection *
doc_compile_projection(DocValue specification, DocProjectionKind kind)
{
	DocProjection *projection = palloc0(sizeof(DocProjection));
	const Branch *id;

	if (!doc_is_object(specification))
		doc_error(DOC_TYPE_MISMATCH, "a projection must be an object, not of type %s", doc_type_of(specification));
	if (kind == DOC_PROJECT_STAGE && doc_count(specification) == 0)
		doc_error(51272, "$project needs at least one field");
	projection->kind = kind;
	add_fields(projection, &projection->root, specification, 0);
	(void) mark_computing(&projection->root);

	/* If nothing else decides, $slice keeps the other fields, and $elemMatch does not. */
	id = find_child(&projection->root, DOC_ID);
	if (!projection->excludes &&
		((projection->searches && !projection->slices) || (id != NULL && id->action == INCLUDE)))
		projection->includes = true;
	if (projection->includes && id == NULL)
		(void) add_child(&projection->root, DOC_ID, INCLUDE);
	return projection;
}

/* "Narrow" keeps only what is named. */
static DocValue
select_fields(const Branch *branch, DocValue value, bool narrow)
{
	DocList *result;
	ListCell *cell;

	check_stack_depth();
	if (doc_is_array(value))
	{
		result = doc_new_list(true, doc_count(value));
		for (DocIterator it = doc_iterate(value); doc_next(&it);)
			if (doc_exists(it.value = select_fields(branch, it.value, narrow)) || branch->computes)
				doc_push(result, it.value);
		return doc_of_list(result);
	}
	if (!doc_is_object(value))
		return narrow ? DOC_MISSING_VALUE : value;

	result = narrow ? doc_new_list(false, list_length(branch->children)) : doc_copy(value);
	foreach (cell, branch->children)
	{
		const Branch *child = lfirst(cell);
		DocValue field = doc_field(value, child->name);

		if (child->action == NEST)
			field = select_fields(child, field, narrow);
		else if (child->action == SLICE && doc_is_array(field))
			field = doc_slice(field, child->skip, child->limit);
		else if (child->action == EXCLUDE)
			field = DOC_MISSING_VALUE;
		doc_put(result, child->name, field);
	}
	return doc_of_list(result);
}

/* What is not an object gives way to one. */
static DocValue
compute_fields(const Branch *branch, DocValue value, DocValue document)
{
	DocList *result;
	int position = -1;
	ListCell *cell;

	check_stack_depth();
	if (branch->action == COMPUTE)
		return doc_evaluate(branch->expression, document);
	if (branch->action == ELEM_MATCH)
		return doc_match(branch->filter, document, &position) ? doc_slice(value, position, 1) : DOC_MISSING_VALUE;

	result = doc_copy(doc_is_array(value) || doc_is_object(value) ? value : DOC_MISSING_VALUE);
	if (result->is_array)
		for (int i = 0; i < result->count; i++)
			result->items[i].value = compute_fields(branch, result->items[i].value, document);
	else
		foreach (cell, branch->children)
		{
			const Branch *child = lfirst(cell);

			if (child->computes)
				doc_put(result, child->name,
						compute_fields(child, doc_field(doc_of_list(result), child->name), document));
		}
	return doc_of_list(result);
}

DocValue
doc_project(const DocProjection *projection, DocValue document)
{
	DocValue result = document;

	if (projection->kind != DOC_PROJECT_ADD_FIELDS)
		result = select_fields(&projection->root, document, projection->includes);
	return projection->root.computes ? compute_fields(&projection->root, result, document) : result;
}
