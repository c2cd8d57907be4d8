/*
 * pack.c
 *	  Write values as jsonb, and hold documents to their limits.
 *
 * The bytes are those that PostgreSQL would write.  A container that was never
 * opened is copied whole.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "doc/value.h"

/* Nothing takes four times as much room in BSON as in jsonb. */
#define MOST_GROWTH 4

/* An empty container's header, and its entry in the one above. */
#define LEAST_LEVEL_SIZE (2 * sizeof(JEntry))

void
doc_too_large(void)
{
	doc_error_as(ERRCODE_PROGRAM_LIMIT_EXCEEDED, DOC_OBJECT_TOO_LARGE, "a document cannot be larger than %d MB",
				 DOC_MAX_SIZE / (1024 * 1024));
}

void
doc_too_deep(void)
{
	doc_error_as(ERRCODE_PROGRAM_LIMIT_EXCEEDED, DOC_OVERFLOW, "a document cannot be nested more than %d levels deep",
				 DOC_MAX_DEPTH);
}

static inline char *
extend(StringInfo out, Size length)
{
	if (unlikely(out->len + length >= (Size) out->maxlen))
	{
		if (out->len + length > DOC_MAX_PACKED_SIZE)
			doc_too_large();
		enlargeStringInfo(out, (int) length);
	}
	out->len += (int) length;
	return out->data + out->len - length;
}

static inline void
align(StringInfo out)
{
	while (out->len != INTALIGN(out->len))
		*extend(out, 1) = '\0';
}

static void write_list(StringInfo out, const DocList *list, uint32 flags);

/* Returns the type bits of the value's entry. */
static inline JEntry
write_value(StringInfo out, DocValue value)
{
	switch (value.form)
	{
		case DOC_FORM_MISSING:
		case DOC_FORM_NULL:
			return JENTRY_ISNULL;
		case DOC_FORM_FALSE:
			return JENTRY_ISBOOL_FALSE;
		case DOC_FORM_TRUE:
			return JENTRY_ISBOOL_TRUE;
		case DOC_FORM_STRING:
			memcpy(extend(out, value.length), value.data, value.length);
			return JENTRY_ISSTRING;
		case DOC_FORM_NUMERIC:
		case DOC_FORM_PACKED:
			align(out);
			memcpy(extend(out, value.length), value.data, value.length);
			return value.form == DOC_FORM_NUMERIC ? JENTRY_ISNUMERIC : JENTRY_ISCONTAINER;
		case DOC_FORM_LIST:
			align(out);
			write_list(out, value.data, 0);
			return JENTRY_ISCONTAINER;
	}
	pg_unreachable();
}

/* A header, an entry for each name and then for each value, and their data in that order. */
static void
write_list(StringInfo out, const DocList *list, uint32 flags)
{
	int names = list->is_array ? 0 : list->count;
	int header = out->len;
	int data;

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	*(uint32 *) extend(out, (1 + names + list->count) * sizeof(JEntry)) =
		list->count | (list->is_array ? JB_FARRAY : JB_FOBJECT) | flags;
	data = out->len;

	for (int i = 0; i < names + list->count; i++)
	{
		int start = out->len;
		JEntry entry = JENTRY_ISSTRING;

		if (i < names)
			memcpy(extend(out, list->items[i].name.length), list->items[i].name.data, list->items[i].name.length);
		else
			entry = write_value(out, list->items[i - names].value);
		entry |= i % JB_OFFSET_STRIDE == 0 ? (out->len - data) | JENTRY_HAS_OFF : (uint32) (out->len - start);
		((JsonbContainer *) (out->data + header))->children[i] = entry;
	}
}

Jsonb *
doc_pack(DocValue value)
{
	StringInfoData out;

	initStringInfo(&out);
	(void) extend(&out, VARHDRSZ);
	if (doc_is_container(value))
		(void) write_value(&out, value);
	else
		write_list(&out, &(DocList){.is_array = true, .count = 1, .items = &(DocField){.value = value}}, JB_FSCALAR);
	SET_VARSIZE(out.data, out.len);
	return (Jsonb *) out.data;
}

static bool
has_containers(const JsonbContainer *container)
{
	uint32 count = JsonContainerSize(container);
	const JEntry *values = container->children + (JsonContainerIsObject(container) ? count : 0);

	for (uint32 i = 0; i < count; i++)
		if (JBE_ISCONTAINER(values[i]))
			return true;
	return false;
}

static void
check_depth(DocValue value, int levels)
{
	if (value.form != DOC_FORM_PACKED || value.length + sizeof(JEntry) <= levels * LEAST_LEVEL_SIZE)
		return;

	/* The containers that spell a scalar are not levels. */
	if (levels == 0)
	{
		if (doc_is_array(value) || doc_is_object(value))
			doc_too_deep();
	}
	else if (has_containers(value.data) && (levels > 1 || doc_is_array(value) || doc_is_object(value)))
		for (DocIterator it = doc_iterate(value); doc_next(&it);)
			check_depth(it.value, levels - 1);
}

void
doc_check_depth(const Jsonb *jsonb, int depth)
{
	check_depth(doc_of_jsonb(jsonb), depth);
}

void
doc_check_limits(const Jsonb *jsonb, int size, int depth)
{
	DocValue value = doc_of_jsonb(jsonb);

	check_depth(value, depth);
	if (VARSIZE(jsonb) > (Size) size / MOST_GROWTH)
	{
		StringInfoData bson;

		initStringInfo(&bson);
		doc_write_bson(&bson, doc_is_container(value) ? value : doc_new_object(DOC_TEXT(""), value), size);
		pfree(bson.data);
	}
}
