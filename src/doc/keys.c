/*
 * keys.c
 *	  The keys by which documents are indexed, sorted and grouped.
 *
 * A field's index keys are those of the values that a filter on it tests, with
 * null for what is missing.  An array at the path's end is left out, unless it is
 * empty.  plan.c relies on this, and stored indexes on order.c's format.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "lib/qunique.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "doc/call.h"
#include "doc/keys.h"
#include "doc/update.h"
#include "route/unique/unique.h"

typedef struct Keys
{
	int count;
	int room;
	Datum *keys;
} Keys;

PG_FUNCTION_INFO_V1(tippy_doc_id);
PG_FUNCTION_INFO_V1(tippy_doc_fresh);
PG_FUNCTION_INFO_V1(tippy_doc_key);
PG_FUNCTION_INFO_V1(tippy_doc_keys);
PG_FUNCTION_INFO_V1(tippy_doc_unique_keys);
PG_FUNCTION_INFO_V1(tippy_doc_value_key);
PG_FUNCTION_INFO_V1(tippy_doc_sort_key);

bytea *
doc_bytea(DocText bytes)
{
	return cstring_to_text_with_len(bytes.data, bytes.length);
}

int
doc_compare_keys(Datum a, Datum b)
{
	return DatumGetInt32(DirectFunctionCall2(byteacmp, a, b));
}

static bytea *
whole_key(const DocTyped *typed)
{
	StringInfoData key;

	pq_begintypsend(&key);
	doc_append_key(&key, typed);
	return pq_endtypsend(&key);
}

/* Frees the key, whose buffer is mostly far too large to keep. */
static bytea *
shorten(bytea *key)
{
	DocText bytes = doc_bytes_of(PointerGetDatum(key));
	Datum result = PointerGetDatum(doc_bytea((DocText){bytes.data, Min(bytes.length, DOC_KEY_PREFIX)}));

	if (bytes.length > DOC_KEY_PREFIX)
		result = DirectFunctionCall2(byteacat, result, DirectFunctionCall1(sha256_bytea, PointerGetDatum(key)));
	pfree(key);
	return DatumGetByteaP(result);
}

bytea *
doc_index_key(const DocTyped *typed)
{
	return shorten(whole_key(typed));
}

static void
add_key(Keys *keys, DocValue value)
{
	DocTyped typed = doc_decode(doc_exists(value) ? value : DOC_NULL_VALUE);

	/* One place is kept free. */
	if (keys->count + 1 == keys->room)
	{
		keys->room *= 2;
		keys->keys = repalloc(keys->keys, keys->room * sizeof(Datum));
	}
	keys->keys[keys->count++] = PointerGetDatum(doc_index_key(&typed));
}

static bool
visit(DocWalk *walk, DocValue value, bool expanded)
{
	if (!expanded || doc_count(value) == 0)
		add_key(walk->arg, value);
	return false;
}

static int
compare_keys(const void *a, const void *b)
{
	CHECK_FOR_INTERRUPTS();
	return doc_compare_keys(*(const Datum *) a, *(const Datum *) b);
}

/* Distinct, and at least one. */
static Keys
keys_of(DocValue document, Datum path)
{
	Keys keys = {.room = 4, .keys = palloc(4 * sizeof(Datum))};
	DocWalk walk = {.path = doc_path(doc_bytes_of(path)), .visit = visit, .arg = &keys};

	(void) doc_walk(&walk, document);
	if (keys.count == 0)
		add_key(&keys, DOC_NULL_VALUE);
	qsort(keys.keys, keys.count, sizeof(Datum), compare_keys);
	keys.count = (int) qunique(keys.keys, keys.count, sizeof(Datum), compare_keys);
	return keys;
}

static Datum
array_of(const Keys *keys)
{
	PG_RETURN_ARRAYTYPE_P(construct_array(keys->keys, keys->count, BYTEAOID, -1, false, TYPALIGN_INT));
}

Datum
tippy_doc_id(PG_FUNCTION_ARGS)
{
	DocTyped id = doc_decode(doc_field(doc_document_argument(fcinfo, 0), DOC_ID));

	doc_check_id(id.value);
	PG_RETURN_BYTEA_P(doc_index_key(&id));
}

Datum
tippy_doc_fresh(PG_FUNCTION_ARGS)
{
	Jsonb *document = PG_GETARG_JSONB_P(0);
	DocTyped id = doc_decode(doc_field(doc_of_jsonb(document), DOC_ID));

	if (id.type != DOC_OID)
		doc_error(DOC_INVALID_ID_FIELD, "a fresh \"_id\" must be an ObjectId");
	tippy_unique_trust(doc_index_key(&id));
	PG_RETURN_JSONB_P(document);
}

Datum
tippy_doc_key(PG_FUNCTION_ARGS)
{
	Keys keys = keys_of(doc_value_argument(fcinfo, 0), PG_GETARG_DATUM(1));

	if (keys.count > 1)
		doc_error_as(ERRCODE_FEATURE_NOT_SUPPORTED, DOC_CANNOT_INDEX_PARALLEL_ARRAYS,
					 "field \"%s\" has several values, and its unique index takes only one",
					 doc_show(doc_bytes_of(PG_GETARG_DATUM(1))));
	return keys.keys[0];
}

Datum
tippy_doc_keys(PG_FUNCTION_ARGS)
{
	Keys keys = keys_of(doc_value_argument(fcinfo, 0), PG_GETARG_DATUM(1));

	if (keys.count > 1)
		keys.keys[keys.count++] = PointerGetDatum(doc_bytea(DOC_SEVERAL_KEYS));
	return array_of(&keys);
}

/* Each combination of the fields' keys.  Only one field may have several. */
Datum
tippy_doc_unique_keys(PG_FUNCTION_ARGS)
{
	DocValue document = doc_value_argument(fcinfo, 0);
	Keys result = {.count = 1};
	Keys *fields;
	Datum *paths;
	int count;

	deconstruct_array(PG_GETARG_ARRAYTYPE_P(1), TEXTOID, -1, false, TYPALIGN_INT, &paths, NULL, &count);
	fields = palloc(count * sizeof(Keys));
	for (int i = 0; i < count; i++)
	{
		fields[i] = keys_of(document, paths[i]);
		if (fields[i].count > 1 && result.count > 1)
			doc_error(DOC_CANNOT_INDEX_PARALLEL_ARRAYS, "only one field of a unique index may have several values");
		result.count *= fields[i].count;
	}

	result.keys = palloc(result.count * sizeof(Datum));
	for (int combination = 0; combination < result.count; combination++)
	{
		StringInfoData key;

		pq_begintypsend(&key);
		for (int i = 0; i < count; i++)
		{
			DocText part = doc_bytes_of(fields[i].keys[combination % fields[i].count]);

			pq_sendbytes(&key, part.data, part.length);
		}
		result.keys[combination] = PointerGetDatum(shorten(pq_endtypsend(&key)));
	}
	return array_of(&result);
}

Datum
tippy_doc_value_key(PG_FUNCTION_ARGS)
{
	DocTyped typed = doc_decode(doc_value_argument(fcinfo, 0));

	PG_RETURN_BYTEA_P(whole_key(&typed));
}

static void
keep_first(DocTyped *first, bool *found, DocValue value, bool descending)
{
	DocTyped typed = doc_decode(value);

	if (!*found || (descending ? doc_compare(&typed, first) > 0 : doc_compare(&typed, first) < 0))
		*first = typed;
	*found = true;
}

/* A document sorts by the first of its values in that direction.  An empty array is below null. */
Datum
tippy_doc_sort_key(PG_FUNCTION_ARGS)
{
	DocValue values = doc_reach(doc_value_argument(fcinfo, 0), doc_path(doc_bytes_of(PG_GETARG_DATUM(1))));
	bool descending = PG_GETARG_BOOL(2);
	DocTyped first = {.type = DOC_NULL};
	bool found = false;

	for (DocIterator it = doc_iterate(values); doc_next(&it);)
	{
		if (!doc_is_array(it.value))
			keep_first(&first, &found, doc_exists(it.value) ? it.value : DOC_NULL_VALUE, descending);
		else if (doc_count(it.value) == 0)
			keep_first(&first, &found, DOC_MISSING_VALUE, descending);
		else
			for (DocIterator element = doc_iterate(it.value); doc_next(&element);)
				keep_first(&first, &found, element.value, descending);
	}
	PG_RETURN_BYTEA_P(whole_key(&first));
}
