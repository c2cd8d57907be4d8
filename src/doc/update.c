/*
 * update.c
 *	  Compile updates, and apply them along their paths.
 *
 * No change's path may begin another's, so the changes are independent.  They are
 * made in the order of their paths, which decides the error if several fail.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "doc/update.h"

/* MongoDB's limit on the nulls that one change may add to an array. */
#define MOST_PADDING 1500000

/* Bounds the memory of a small update that pads many arrays, or changes every element of a large one. */
#define MOST_WORK (8 * 1024 * 1024)

typedef struct ArrayFilter
{
	DocText identifier;
	DocFilter *filter;
	bool used;
} ArrayFilter;

struct DocUpdate
{
	List *changes;
	List *array_filters;
	DocValue query;
	DocFilter *filter; /* the query, if a path has "$" */
	bool has_placeholders;
};

/* The state of one document's update. */
typedef struct Edit
{
	const DocUpdate *update;
	DocValue document;
	bool inserting;
	bool only_asks; /* whether there is a change */
	bool changed;
	int position;
	int64 work;
} Edit;

/* How far a path leads. */
typedef struct Place
{
	int depth;		 /* the parts that were found */
	DocValue last;	 /* what they lead to */
	bool is_element; /* of an array */
	bool in_array;	 /* at any level */
} Place;

static bool
is_positional(const DocPart *part)
{
	return doc_text_is(part->name, "$");
}

/* "$[]" or "$[identifier]" */
static bool
is_selector(const DocPart *part)
{
	return part->name.length >= 3 && memcmp(part->name.data, "$[", 2) == 0 &&
		   part->name.data[part->name.length - 1] == ']';
}

static ArrayFilter *
find_array_filter(const DocUpdate *update, DocText identifier)
{
	ListCell *cell;

	foreach (cell, update->array_filters)
		if (doc_text_equal(((ArrayFilter *) lfirst(cell))->identifier, identifier))
			return lfirst(cell);
	return NULL;
}

/* NULL selects every element. */
static ArrayFilter *
filter_of_selector(const DocUpdate *update, const DocPart *part)
{
	DocText identifier = {part->name.data + 2, part->name.length - 3};
	ArrayFilter *filter = find_array_filter(update, identifier);

	if (filter == NULL && identifier.length > 0)
		doc_error(DOC_BAD_VALUE, "there is no array filter for \"%s\"", doc_show(identifier));
	return filter;
}

/* All of an array filter's paths begin with its identifier. */
static void
find_identifier(const DocFilter *filter, DocText *identifier)
{
	ListCell *cell;

	check_stack_depth();
	if (filter->path == NULL)
		foreach (cell, filter->children)
			find_identifier(lfirst(cell), identifier);
	else if (identifier->data == NULL)
		*identifier = filter->path->parts[0].name;
	else if (!doc_text_equal(*identifier, filter->path->parts[0].name))
		doc_error(DOC_FAILED_TO_PARSE, "an array filter must use just one identifier");
}

static void
add_array_filter(DocUpdate *update, DocValue value)
{
	ArrayFilter *filter = palloc0(sizeof(ArrayFilter));
	DocText *name = &filter->identifier;

	filter->filter = doc_compile_filter(value, false);
	find_identifier(filter->filter, name);
	if (name->data == NULL)
		doc_error(DOC_FAILED_TO_PARSE, "an array filter must use an identifier");
	for (int i = 0; i < Max(name->length, 1); i++)
		if (name->length == 0 || IS_HIGHBIT_SET(name->data[i]) || !(i == 0 ? islower : isalnum)(name->data[i]))
			doc_error(DOC_BAD_VALUE, "identifier \"%s\" must be a lower-case letter, then letters and digits",
					  doc_show(*name));
	if (find_array_filter(update, *name) != NULL)
		doc_error(DOC_FAILED_TO_PARSE, "there are two array filters for \"%s\"", doc_show(*name));
	update->array_filters = lappend(update->array_filters, filter);
}

static DocChange *
add_change(DocUpdate *update, const DocModifier *modifier, DocText text)
{
	DocChange *change = palloc0(sizeof(DocChange));
	const DocPath *path = doc_path(text);
	int positionals = 0;

	if (doc_path_has_empty_part(path))
		doc_error(DOC_EMPTY_FIELD_NAME, "path \"%s\" of an update has an empty field name", doc_show(text));
	for (int i = 0; i < path->count; i++)
	{
		const DocPart *part = &path->parts[i];
		ArrayFilter *filter;

		if (!is_positional(part) && !is_selector(part))
			continue;
		positionals += is_positional(part);
		if (i == 0 || positionals > 1 || modifier == NULL)
			doc_error(DOC_BAD_VALUE, "path \"%s\" cannot have \"%s\" there", doc_show(text), doc_show(part->name));
		if (is_selector(part) && (filter = filter_of_selector(update, part)) != NULL)
			filter->used = true;
		update->has_placeholders = true;
	}
	if (positionals > 0 && update->filter == NULL && doc_exists(update->query))
		update->filter = doc_compile_filter(update->query, true);

	change->modifier = modifier;
	change->path = path;
	update->changes = lappend(update->changes, change);
	return change;
}

static void
add_rename(DocUpdate *update, DocText from, DocValue to)
{
	const DocPath *source = add_change(update, NULL, from)->path;
	DocChange *change;

	if (to.form != DOC_FORM_STRING)
		doc_error(DOC_BAD_VALUE, "$rename of field \"%s\" needs a string", doc_show(from));
	change = add_change(update, NULL, doc_decode(to).text);
	change->source = source;
	if (doc_path_starts_with(source, change->path) || doc_path_starts_with(change->path, source))
		doc_error(DOC_BAD_VALUE, "cannot rename field \"%s\" to a place on its own path", doc_show(from));
}

static int
compare_changes(const ListCell *a, const ListCell *b)
{
	CHECK_FOR_INTERRUPTS();
	return doc_compare_paths(((DocChange *) lfirst(a))->path, ((DocChange *) lfirst(b))->path);
}

/* One path begins the other, or they part where only one has a selector. */
static bool
paths_conflict(const DocPath *a, const DocPath *b)
{
	for (int i = 0; i < Min(a->count, b->count); i++)
		if (!doc_text_equal(a->parts[i].name, b->parts[i].name))
			return is_selector(&a->parts[i]) != is_selector(&b->parts[i]);
	return true;
}

static void
sort_changes(List *changes, int conflict_code)
{
	list_sort(changes, compare_changes);
	for (int i = 1; i < list_length(changes); i++)
	{
		const DocPath *first = ((DocChange *) list_nth(changes, i - 1))->path;
		const DocPath *second = ((DocChange *) list_nth(changes, i))->path;

		if (paths_conflict(first, second))
			doc_error(conflict_code, "changes to \"%s\" and \"%s\" conflict", doc_show(first->text),
					  doc_show(second->text));
	}
}

DocUpdate *
doc_compile_update(DocValue operators, DocValue filter, DocValue array_filters)
{
	DocUpdate *update = palloc0(sizeof(DocUpdate));
	ListCell *cell;

	if (!doc_is_object(operators))
		doc_error(DOC_FAILED_TO_PARSE, "an update must be an object of operators, not of type %s",
				  doc_type_of(operators));
	if (doc_exists(array_filters) && !doc_is_array(array_filters))
		doc_error(DOC_TYPE_MISMATCH, "array filters must be in an array");
	update->query = filter;
	for (DocIterator it = doc_iterate(array_filters); doc_next(&it);)
		add_array_filter(update, it.value);

	for (DocIterator it = doc_iterate(operators); doc_next(&it);)
	{
		const DocModifier *modifier = doc_text_is(it.name, "$rename") ? NULL : doc_find_modifier(it.name);

		if (!doc_is_object(it.value))
			doc_error(DOC_FAILED_TO_PARSE, "%s needs an object of fields", doc_show(it.name));
		for (DocIterator field = doc_iterate(it.value); doc_next(&field);)
		{
			DocChange *change;

			if (modifier == NULL)
			{
				add_rename(update, doc_unescape(field.name), field.value);
				continue;
			}
			change = add_change(update, modifier, doc_unescape(field.name));
			change->operand = field.value;
			if (modifier->prepare != NULL)
				modifier->prepare(change);
		}
	}
	sort_changes(update->changes, DOC_CONFLICTING_UPDATE_OPERATORS);

	foreach (cell, update->array_filters)
		if (!((ArrayFilter *) lfirst(cell))->used)
			doc_error(DOC_FAILED_TO_PARSE, "the array filter for \"%s\" is not used",
					  doc_show(((ArrayFilter *) lfirst(cell))->identifier));
	return update;
}

static void
spend(Edit *edit, int64 work)
{
	if ((edit->work += work) > MOST_WORK)
		doc_error_as(ERRCODE_PROGRAM_LIMIT_EXCEEDED, DOC_OBJECT_TOO_LARGE,
					 "an update cannot change so many elements of one document");
}

/* Add a change for each element that the placeholders from this part on stand for.  "value" is what leads up to it. */
static List *
resolve(Edit *edit, List *changes, const DocChange *change, DocPath *path, int next, DocValue value)
{
	const DocPart *part = &change->path->parts[next];
	const ArrayFilter *filter;

	if (next == path->count)
	{
		DocChange *resolved = palloc(sizeof(DocChange));

		spend(edit, path->count);
		*resolved = *change;
		resolved->path = doc_copy_path(path);
		return lappend(changes, resolved);
	}
	if (!is_selector(part))
	{
		if (is_positional(part) && edit->position < 0)
			doc_error(DOC_BAD_VALUE, "the filter matched no array element for \"%s\"", doc_show(path->text));
		path->parts[next] = is_positional(part) ? doc_index_part(edit->position) : *part;
		return resolve(edit, changes, change, path, next + 1, doc_child(value, &path->parts[next]));
	}

	if (!doc_is_array(value))
		doc_error(DOC_BAD_VALUE, "\"%s\" in \"%s\" needs an array", doc_show(part->name), doc_show(path->text));
	filter = filter_of_selector(edit->update, part);
	for (DocIterator it = doc_iterate(value); doc_next(&it);)
		if (filter == NULL || doc_match(filter->filter, doc_new_object(filter->identifier, it.value), NULL))
		{
			path->parts[next] = doc_index_part(it.index);
			changes = resolve(edit, changes, change, path, next + 1, it.value);
		}
	return changes;
}

static List *
resolve_placeholders(Edit *edit)
{
	List *changes = NIL;
	ListCell *cell;

	if (edit->update->filter == NULL || edit->inserting ||
		!doc_match(edit->update->filter, edit->document, &edit->position))
		edit->position = -1;
	foreach (cell, edit->update->changes)
	{
		const DocChange *change = lfirst(cell);

		changes = resolve(edit, changes, change, doc_copy_path(change->path), 0, edit->document);
	}
	sort_changes(changes, DOC_CONFLICTING_UPDATE_OPERATORS);
	return changes;
}

static Place
locate(DocValue document, const DocPath *path)
{
	Place place = {.last = document};

	for (; place.depth < path->count; place.depth++)
	{
		DocValue child = doc_child(place.last, &path->parts[place.depth]);

		place.is_element = doc_is_array(place.last);
		place.in_array |= place.is_element;
		if (!doc_exists(child))
			break;
		place.last = child;
	}
	return place;
}

static void
check_viable(const DocPath *path, const Place *place)
{
	if (place->depth == 0 || place->depth == path->count ||
		(doc_is_array(place->last) ? path->parts[place->depth].index >= 0 : doc_is_object(place->last)))
		return;
	doc_error(DOC_PATH_NOT_VIABLE, "field \"%s\" of \"%s\" cannot be in a value of type %s",
			  doc_show(doc_unescape(path->parts[place->depth].name)), doc_show(path->text), doc_type_of(place->last));
}

/* Any list in the document is the edit's own: operands come from jsonb, and nothing is changed below a new value. */
static DocList *
open_container(DocValue *value)
{
	if (value->form != DOC_FORM_LIST)
		*value = doc_of_list(doc_copy(*value));
	return unconstify(DocList *, (const DocList *) value->data);
}

static DocValue *
make_place(Edit *edit, DocList *list, const DocPart *part)
{
	if (!list->is_array)
		return doc_place(list, part->name);

	if (part->index - list->count > MOST_PADDING)
		doc_error_as(ERRCODE_PROGRAM_LIMIT_EXCEEDED, DOC_CANNOT_BACKFILL_ARRAY,
					 "cannot pad an array with more than %d elements", MOST_PADDING);
	spend(edit, Max(part->index - list->count, 0));
	while (list->count <= part->index)
		doc_push(list, list->count < part->index ? DOC_NULL_VALUE : DOC_MISSING_VALUE);
	return &list->items[part->index].value;
}

/* The path is viable.  A missing value removes a field. */
static void
store(Edit *edit, const DocPath *path, DocValue value)
{
	const DocPart *last = &path->parts[path->count - 1];
	DocList *list;

	edit->changed = true;
	if (edit->only_asks)
		return;
	if (doc_exists(value) && !edit->inserting && doc_is_operator(path->parts[0].name))
		doc_error(DOC_DOLLAR_PREFIXED_FIELD_NAME, "an update cannot set the top-level field of \"%s\"",
				  doc_show(path->text));

	list = open_container(&edit->document);
	for (const DocPart *part = path->parts; part < last; part++)
		list = open_container(make_place(edit, list, part));
	if (list->is_array)
		*make_place(edit, list, last) = value;
	else
		doc_put(list, last->name, value);
}

static void
apply_rename(Edit *edit, const DocChange *change)
{
	Place from = locate(edit->document, change->source);
	Place to = locate(edit->document, change->path);

	check_viable(change->source, &from);
	if (from.depth < change->source->count)
		return;
	if (from.in_array || to.in_array)
		doc_error(DOC_BAD_VALUE, "cannot rename field \"%s\" into or out of an array", doc_show(change->source->text));
	check_viable(change->path, &to);
	store(edit, change->path, from.last);
	store(edit, change->source, DOC_MISSING_VALUE);
}

static void
apply_change(Edit *edit, const DocChange *change)
{
	DocAbsence absence = change->modifier->absence;
	Place place = locate(edit->document, change->path);
	DocValue current = place.depth == change->path->count ? place.last : DOC_MISSING_VALUE;
	DocValue next;

	if (absence == DOC_CREATES_ON_INSERT && !edit->inserting)
		return;
	if (absence != DOC_IGNORES)
		check_viable(change->path, &place);
	if (!doc_exists(current) && (absence == DOC_IGNORES || absence == DOC_CHECKS_PATH))
		return;

	next = change->modifier->apply(change, current);
	if (!doc_exists(next) && place.is_element)
		next = DOC_NULL_VALUE;
	if (!doc_identical(next, current))
		store(edit, change->path, next);
}

static void
check_same_id(DocValue old_id, DocValue document, bool same_type)
{
	DocValue id = doc_field(document, DOC_ID);

	if (doc_exists(old_id) &&
		(doc_compare_values(old_id, id) != 0 || (same_type && doc_decode(old_id).type != doc_decode(id).type)))
		doc_error(DOC_IMMUTABLE_FIELD, "cannot change the field \"_id\"");
}

static void
apply_changes(Edit *edit)
{
	DocValue old_id = doc_field(edit->document, DOC_ID);
	ListCell *cell;

	/* The edit would change a list in place. */
	if (old_id.form == DOC_FORM_LIST)
		old_id = doc_of_jsonb(doc_pack(old_id));

	foreach (cell, edit->update->has_placeholders ? resolve_placeholders(edit) : edit->update->changes)
	{
		const DocChange *change = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (edit->only_asks && edit->changed)
			return;
		if (change->modifier != NULL)
			apply_change(edit, change);
		else if (change->source != NULL)
			apply_rename(edit, change);
	}
	check_same_id(old_id, edit->document, true);
}

DocValue
doc_update(const DocUpdate *update, DocValue document)
{
	Edit edit = {.update = update, .document = document, .position = -1};

	apply_changes(&edit);
	return edit.document;
}

bool
doc_changes(const DocUpdate *update, DocValue document)
{
	Edit edit = {.update = update, .document = document, .only_asks = true, .position = -1};

	apply_changes(&edit);
	return edit.changed;
}

void
doc_check_id(DocValue id)
{
	DocType type = doc_decode(id).type;

	if (type == DOC_MISSING)
		doc_error(DOC_INVALID_ID_FIELD, "a document needs an \"_id\"");
	if (type == DOC_ARRAY || type == DOC_REGEX)
		doc_error(DOC_INVALID_ID_FIELD, "\"_id\" cannot be of type %s", doc_type_name(type));
}

static DocValue
with_id(DocValue document, DocValue donor)
{
	DocList *copy;

	if (doc_exists(doc_field(document, DOC_ID)))
		return document;
	copy = doc_copy(document);
	doc_put(copy, DOC_ID, doc_field(donor, DOC_ID));
	return doc_of_list(copy);
}

DocValue
doc_replace(DocValue document, DocValue replacement)
{
	replacement = with_id(replacement, document);
	check_same_id(doc_field(document, DOC_ID), replacement, false);
	return replacement;
}

/* The fields to which a filter allows one value. */
static List *
add_equalities(List *changes, const DocFilter *filter, bool only_id)
{
	ListCell *cell;

	check_stack_depth();
	if (filter->kind == DOC_AND)
		foreach (cell, filter->children)
			changes = add_equalities(changes, lfirst(cell), only_id);
	else if (filter->kind == DOC_EQ && (!only_id || doc_text_equal(filter->path->parts[0].name, DOC_ID)))
	{
		DocChange *change = palloc0(sizeof(DocChange));

		change->path = filter->path;
		change->operand = filter->operand.value;
		changes = lappend(changes, change);
	}
	return changes;
}

static void
start_insertion(Edit *edit, const DocFilter *filter, bool only_id)
{
	List *changes = add_equalities(NIL, filter, only_id);
	ListCell *cell;

	sort_changes(changes, DOC_NOT_SINGLE_VALUE_FIELD);
	edit->document = doc_of_list(doc_new_list(false, list_length(changes)));
	foreach (cell, changes)
		store(edit, ((DocChange *) lfirst(cell))->path, ((DocChange *) lfirst(cell))->operand);
}

static DocValue
finish_insertion(DocValue document, DocValue fallback)
{
	document = with_id(document, fallback);
	doc_check_id(doc_field(document, DOC_ID));
	return document;
}

DocValue
doc_upsert(const DocUpdate *update, const DocFilter *filter, DocValue fallback)
{
	Edit edit = {.update = update, .inserting = true};

	start_insertion(&edit, filter, false);
	apply_changes(&edit);
	return finish_insertion(edit.document, fallback);
}

DocValue
doc_upsert_replacement(DocValue replacement, const DocFilter *filter, DocValue fallback)
{
	Edit edit = {.inserting = true};

	start_insertion(&edit, filter, true);
	return finish_insertion(doc_replace(edit.document, replacement), fallback);
}
