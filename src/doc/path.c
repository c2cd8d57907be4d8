/*
 * path.c
 *	  Dotted paths, and the values that they lead to.
 *
 * For a filter, a path that meets an array goes on into each of its objects, and
 * also into the element that its next part numbers.  An array at the end stands
 * for its elements and for itself.  A path that breaks off in an object or at a
 * scalar field leads to a missing value; one that breaks off in an array leads
 * nowhere, so it does not equal null.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "doc/path.h"

/* Positions beyond any array's end count as this one. */
#define LAST_INDEX (PG_INT32_MAX / 16)

static int
index_of(DocText name)
{
	int index = 0;

	if (name.length == 0 || (name.length > 1 && name.data[0] == '0'))
		return -1;
	for (int i = 0; i < name.length; i++)
	{
		if (name.data[i] < '0' || name.data[i] > '9')
			return -1;
		index = Min(index * 10 + (name.data[i] - '0'), LAST_INDEX);
	}
	return index;
}

/* The result points into the text. */
DocPath *
doc_path(DocText text)
{
	const char *end = text.data + text.length;
	const char *at = text.data;
	DocPath *path;
	int count = 1;

	for (int i = 0; i < text.length; i++)
		if (text.data[i] == '.' && ++count > DOC_MAX_DEPTH)
			doc_too_deep();

	path = palloc(offsetof(DocPath, parts) + count * sizeof(DocPart));
	path->text = text;
	path->count = count;
	for (int i = 0; i < count; i++)
	{
		const char *dot = memchr(at, '.', end - at);
		DocText name = {at, (int) ((dot != NULL ? dot : end) - at)};

		path->parts[i] = (DocPart){doc_escape(name), index_of(name)};
		at += name.length + (dot != NULL);
	}
	return path;
}

DocPath *
doc_copy_path(const DocPath *path)
{
	Size size = offsetof(DocPath, parts) + path->count * sizeof(DocPart);

	return memcpy(palloc(size), path, size);
}

bool
doc_path_has_empty_part(const DocPath *path)
{
	for (int i = 0; i < path->count; i++)
		if (path->parts[i].name.length == 0)
			return true;
	return false;
}

DocPart
doc_index_part(int index)
{
	return (DocPart){doc_text(psprintf("%d", index)), index};
}

bool
doc_path_starts_with(const DocPath *path, const DocPath *prefix)
{
	if (prefix->count > path->count)
		return false;
	for (int i = 0; i < prefix->count; i++)
		if (!doc_text_equal(path->parts[i].name, prefix->parts[i].name))
			return false;
	return true;
}

/* Part by part: positions in their order, and then names in theirs.  A path is next to those that it begins. */
int
doc_compare_paths(const DocPath *a, const DocPath *b)
{
	for (int i = 0; i < Min(a->count, b->count); i++)
	{
		const DocPart *left = &a->parts[i];
		const DocPart *right = &b->parts[i];
		int order;

		if (left->index != right->index)
			return (uint32) left->index < (uint32) right->index ? -1 : 1;
		if ((order = memcmp(left->name.data, right->name.data, Min(left->name.length, right->name.length))) != 0)
			return order;
		if (left->name.length != right->name.length)
			return left->name.length - right->name.length;
	}
	return a->count - b->count;
}

DocValue
doc_child(DocValue container, const DocPart *part)
{
	if (doc_is_array(container))
		return doc_element(container, part->index);

	/* The one field of a scalar's spelling is a tag, which no part can name. */
	return doc_field(container, part->name);
}

DocValue
doc_follow(DocValue value, const DocPath *path)
{
	for (int i = 0; i < path->count; i++)
		value = doc_child(value, &path->parts[i]);
	return value;
}

/* Here a number names only a position in an array, and whatever lacks the field has it missing. */
static void
reach(DocList *found, DocValue value, const DocPath *path, int next)
{
	while (next < path->count && (!doc_is_array(value) || path->parts[next].index >= 0))
		value = doc_child(value, &path->parts[next++]);

	if (next == path->count)
		doc_push(found, value);
	else if (doc_count(value) == 0)
		doc_push(found, DOC_MISSING_VALUE);
	else
		for (DocIterator it = doc_iterate(value); doc_next(&it);)
			reach(found, doc_is_array(it.value) ? DOC_MISSING_VALUE : it.value, path, next);
}

DocValue
doc_reach(DocValue document, const DocPath *path)
{
	DocList *found = doc_new_list(true, 1);

	reach(found, document, path, 0);
	return doc_of_list(found);
}

static bool walk_array(DocWalk *walk, DocValue array, int next);

static bool
walk_fields(DocWalk *walk, DocValue value, int next)
{
	do
		value = doc_child(value, &walk->path->parts[next++]);
	while (next < walk->path->count && !doc_is_array(value));

	if (!doc_is_array(value) || (next == walk->path->count && walk->whole_arrays))
		return walk->visit(walk, value, false);
	return walk_array(walk, value, next);
}

/* An element that the path numbers is not expanded. */
static bool
walk_numbered(DocWalk *walk, DocValue element, int next)
{
	if (next == walk->path->count)
		return walk->visit(walk, element, false);
	if (doc_is_array(element))
		return walk_array(walk, element, next);
	return doc_is_object(element) && walk_fields(walk, element, next);
}

static bool
walk_array(DocWalk *walk, DocValue array, int next)
{
	bool at_end = next == walk->path->count;

	check_stack_depth();
	for (DocIterator it = doc_iterate(array); doc_next(&it);)
	{
		if (at_end ? walk->visit(walk, it.value, false) : doc_is_object(it.value) && walk_fields(walk, it.value, next))
		{
			walk->position = it.index;
			return true;
		}
		if (!at_end && it.index == walk->path->parts[next].index && walk_numbered(walk, it.value, next + 1))
			return true;
	}
	return at_end && walk->visit(walk, array, true);
}

bool
doc_walk(DocWalk *walk, DocValue document)
{
	return walk_fields(walk, document, 0);
}
