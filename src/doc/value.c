/*
 * value.c
 *	  Read and build objects and arrays.
 *
 * PostgreSQL's own iterator allocates for each container, and its builder takes
 * every untouched value apart.  So this file reads jsonb's containers, as jsonb.h
 * describes them, and a change opens only the containers on its path.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "doc/value.h"

#define LONGEST_SHOWN 200

/* No item takes fewer than 4 bytes of BSON in a large container. */
#define MOST_ITEMS (DOC_MAX_REQUEST_SIZE / 4)

static inline int
compare_names(DocText a, DocText b)
{
	return a.length != b.length ? a.length - b.length : memcmp(a.data, b.data, a.length);
}

#define ST_SORT sort_fields
#define ST_ELEMENT_TYPE DocField
#define ST_COMPARE(a, b) compare_names((a)->name, (b)->name)
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static inline const char *
data_of(const JsonbContainer *container)
{
	return (const char *) &container->children[JsonContainerSize(container) << JsonContainerIsObject(container)];
}

/* Get the child that starts at *offset, and advance that. */
static inline DocValue
read_child(const JsonbContainer *container, int index, uint32 *offset)
{
	JEntry entry = container->children[index];
	uint32 start = *offset;
	DocForm form;

	JBE_ADVANCE_OFFSET(*offset, entry);
	if (JBE_ISSTRING(entry))
		form = DOC_FORM_STRING;
	else if (JBE_ISNUMERIC(entry) || JBE_ISCONTAINER(entry))
	{
		form = JBE_ISNUMERIC(entry) ? DOC_FORM_NUMERIC : DOC_FORM_PACKED;
		start = INTALIGN(start);
	}
	else
		form = JBE_ISNULL(entry) ? DOC_FORM_NULL : JBE_ISBOOL_TRUE(entry) ? DOC_FORM_TRUE : DOC_FORM_FALSE;
	return (DocValue){form, *offset - start, data_of(container) + start};
}

static DocValue
child_at(const JsonbContainer *container, int index)
{
	uint32 offset = getJsonbOffset(container, index);

	return read_child(container, index, &offset);
}

static inline DocText
name_of(DocValue string)
{
	return (DocText){string.data, (int) string.length};
}

DocValue
doc_of_jsonb(const Jsonb *jsonb)
{
	if (JsonContainerIsScalar(&jsonb->root))
		return child_at(&jsonb->root, 0);
	return (DocValue){DOC_FORM_PACKED, VARSIZE(jsonb) - VARHDRSZ, &jsonb->root};
}

int
doc_count(DocValue container)
{
	if (container.form == DOC_FORM_LIST)
		return ((const DocList *) container.data)->count;
	return container.form == DOC_FORM_PACKED ? (int) JsonContainerSize((const JsonbContainer *) container.data) : 0;
}

DocIterator
doc_iterate(DocValue container)
{
	DocIterator iterator = {.container = container, .count = doc_count(container), .index = -1, .name = DOC_TEXT("")};

	if (container.form == DOC_FORM_PACKED && !doc_is_array(container))
		iterator.value_offset = getJsonbOffset(container.data, iterator.count);
	return iterator;
}

bool
doc_next(DocIterator *iterator)
{
	const JsonbContainer *packed = iterator->container.data;
	int index = ++iterator->index;

	CHECK_FOR_INTERRUPTS();
	if (index >= iterator->count)
		return false;

	if (iterator->container.form == DOC_FORM_LIST)
	{
		const DocField *item = &((const DocList *) iterator->container.data)->items[index];

		iterator->name = item->name;
		iterator->value = item->value;
		return true;
	}
	if (JsonContainerIsObject(packed))
	{
		iterator->name = name_of(read_child(packed, index, &iterator->name_offset));
		index += iterator->count;
	}
	iterator->value = read_child(packed, index, &iterator->value_offset);
	return true;
}

/* Is the field there?  *index is where it is, or would be. */
static bool
find_field(DocValue object, DocText name, int *index)
{
	int high = doc_count(object);

	for (*index = 0; *index < high;)
	{
		int middle = *index + (high - *index) / 2;
		DocText other = object.form == DOC_FORM_LIST ? ((const DocList *) object.data)->items[middle].name :
													   name_of(child_at(object.data, middle));
		int order = compare_names(name, other);

		if (order == 0)
		{
			*index = middle;
			return true;
		}
		if (order < 0)
			high = middle;
		else
			*index = middle + 1;
	}
	return false;
}

DocValue
doc_field(DocValue container, DocText name)
{
	int index;

	if (doc_is_array(container) || !find_field(container, name, &index))
		return DOC_MISSING_VALUE;
	if (container.form == DOC_FORM_LIST)
		return ((const DocList *) container.data)->items[index].value;
	return child_at(container.data, index + doc_count(container));
}

DocValue
doc_element(DocValue array, int64 index)
{
	if (index < 0 || index >= doc_count(array))
		return DOC_MISSING_VALUE;
	if (array.form == DOC_FORM_LIST)
		return ((const DocList *) array.data)->items[index].value;
	return child_at(array.data, (int) index);
}

DocList *
doc_new_list(bool is_array, int room)
{
	DocList *list = palloc(sizeof(DocList));

	*list = (DocList){.is_array = is_array, .room = Max(room, 1)};
	list->items = palloc(list->room * sizeof(DocField));
	return list;
}

DocValue
doc_new_object(DocText name, DocValue value)
{
	DocList *object = doc_new_list(false, 1);

	doc_append(object, name, value);
	return doc_of_list(object);
}

DocValue
doc_new_array(DocValue element)
{
	DocList *array = doc_new_list(true, 1);

	doc_push(array, element);
	return doc_of_list(array);
}

/* The caller keeps an object's fields in order, or sorts them afterwards. */
void
doc_append(DocList *list, DocText name, DocValue value)
{
	if (list->count == list->room)
	{
		if (list->count >= MOST_ITEMS)
			doc_too_large();
		list->room *= 2;
		list->items = repalloc(list->items, list->room * sizeof(DocField));
	}
	list->items[list->count++] = (DocField){name, value};
}

void
doc_push(DocList *array, DocValue value)
{
	doc_append(array, DOC_TEXT(""), value);
}

void
doc_sort_fields(DocList *object)
{
	int ordered = 1;

	while (ordered < object->count && compare_names(object->items[ordered - 1].name, object->items[ordered].name) < 0)
		ordered++;
	if (ordered >= object->count)
		return;

	sort_fields(object->items, object->count);
	for (int i = 1; i < object->count; i++)
		if (doc_text_equal(object->items[i - 1].name, object->items[i].name))
			doc_error(DOC_BAD_VALUE, "a document has two fields named \"%s\"", doc_show(object->items[i].name));
}

DocList *
doc_copy(DocValue container)
{
	DocList *list = doc_new_list(doc_is_array(container), doc_count(container) + 1);
	const JsonbContainer *packed = container.data;
	uint32 offset = 0;
	int child = 0;

	list->count = doc_count(container);
	if (container.form == DOC_FORM_LIST)
		memcpy(list->items, ((const DocList *) container.data)->items, list->count * sizeof(DocField));
	else if (container.form == DOC_FORM_PACKED)
	{
		for (int i = 0; i < list->count; i++)
			list->items[i].name = list->is_array ? DOC_TEXT("") : name_of(read_child(packed, child++, &offset));
		for (int i = 0; i < list->count; i++)
			list->items[i].value = read_child(packed, child++, &offset);
	}
	return list;
}

DocValue
doc_slice(DocValue array, int64 skip, int64 limit)
{
	DocList *list = doc_copy(array);

	skip = skip < 0 ? Max(list->count + skip, 0) : Min(skip, list->count);
	list->count = (int) Min(list->count - skip, Max(limit, 0));
	memmove(list->items, list->items + skip, list->count * sizeof(DocField));
	return doc_of_list(list);
}

DocValue *
doc_place(DocList *object, DocText name)
{
	int index;

	if (!find_field(doc_of_list(object), name, &index))
	{
		doc_append(object, name, DOC_MISSING_VALUE);
		memmove(&object->items[index + 1], &object->items[index], (object->count - 1 - index) * sizeof(DocField));
		object->items[index] = (DocField){name, DOC_MISSING_VALUE};
	}
	return &object->items[index].value;
}

void
doc_put(DocList *object, DocText name, DocValue value)
{
	int index;

	if (doc_exists(value))
		*doc_place(object, name) = value;
	else if (find_field(doc_of_list(object), name, &index))
		memmove(&object->items[index], &object->items[index + 1], (--object->count - index) * sizeof(DocField));
}

char *
doc_show(DocText text)
{
	int length = pg_mbcliplen(text.data, text.length, LONGEST_SHOWN);

	return psprintf("%.*s%s", length, text.data, length < text.length ? "..." : "");
}
