/*
 * functions.c
 *	  The SQL functions on documents, but for keys and aggregates.
 */
#include "postgres.h"

#include "funcapi.h"
#include "libpq/pqformat.h"
#include "mb/pg_wchar.h"
#include "utils/datum.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "doc/call.h"
#include "doc/expression.h"
#include "doc/number.h"
#include "doc/update.h"

#define LARGEST_REMEMBERED (256 * 1024)

PG_FUNCTION_INFO_V1(tippy_doc_from_bson);
PG_FUNCTION_INFO_V1(tippy_doc_to_bson);
PG_FUNCTION_INFO_V1(tippy_doc_match);
PG_FUNCTION_INFO_V1(tippy_doc_update);
PG_FUNCTION_INFO_V1(tippy_doc_changes);
PG_FUNCTION_INFO_V1(tippy_doc_check_update);
PG_FUNCTION_INFO_V1(tippy_doc_replace);
PG_FUNCTION_INFO_V1(tippy_doc_same);
PG_FUNCTION_INFO_V1(tippy_doc_upsert);
PG_FUNCTION_INFO_V1(tippy_doc_upsert_replacement);
PG_FUNCTION_INFO_V1(tippy_doc_project);
PG_FUNCTION_INFO_V1(tippy_doc_reshape);
PG_FUNCTION_INFO_V1(tippy_doc_add_fields);
PG_FUNCTION_INFO_V1(tippy_doc_eval);
PG_FUNCTION_INFO_V1(tippy_doc_values);
PG_FUNCTION_INFO_V1(tippy_doc_unwind);

static void *
compile_filter(const DocValue *requests)
{
	return doc_compile_filter(requests[0], true);
}

static void *
compile_update(const DocValue *requests)
{
	return doc_compile_update(requests[0], requests[1], requests[2]);
}

static void *
compile_projection(const DocValue *requests)
{
	return doc_compile_projection(requests[0], DOC_PROJECT_FIND);
}

static void *
compile_reshape(const DocValue *requests)
{
	return doc_compile_projection(requests[0], DOC_PROJECT_STAGE);
}

static void *
compile_add_fields(const DocValue *requests)
{
	return doc_compile_projection(requests[0], DOC_PROJECT_ADD_FIELDS);
}

static void *
compile_expression(const DocValue *requests)
{
	return doc_compile_expression(requests[0]);
}

DocCompiler
doc_compiler_of(const char *function)
{
	static const struct
	{
		const char *function;
		DocCompiler compile;
	} compilers[] = {
		{"doc_match", compile_filter},		 {"doc_update", compile_update},   {"doc_changes", compile_update},
		{"doc_project", compile_projection}, {"doc_reshape", compile_reshape}, {"doc_add_fields", compile_add_fields},
		{"doc_eval", compile_expression},
	};

	for (int i = 0; i < lengthof(compilers); i++)
		if (strcmp(function, compilers[i].function) == 0)
			return compilers[i].compile;
	return NULL;
}

static void
check_encoding(void)
{
	if (GetDatabaseEncoding() != PG_UTF8)
		doc_error_as(ERRCODE_FEATURE_NOT_SUPPORTED, DOC_COMMAND_NOT_SUPPORTED,
					 "BSON needs a database whose encoding is UTF8, not %s", GetDatabaseEncodingName());
}

/* A prepared statement converts a parameter wherever it names it, and for each row.  So the last one is kept. */
Datum
tippy_doc_from_bson(PG_FUNCTION_ARGS)
{
	static StringInfo last; /* the jsonb, and then the BSON; or empty */
	DocText bson = doc_bytes_of(PG_GETARG_DATUM(0));
	Jsonb *jsonb;

	check_encoding();
	if (last == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		last = makeStringInfo();
		MemoryContextSwitchTo(caller);
	}
	if (last->len > 0 &&
		doc_text_equal(bson, (DocText){last->data + VARSIZE(last->data), last->len - (int) VARSIZE(last->data)}))
		return datumCopy(PointerGetDatum(last->data), false, -1);

	jsonb = doc_pack(doc_read_bson(bson));
	if (VARSIZE(jsonb) + bson.length <= LARGEST_REMEMBERED)
	{
		resetStringInfo(last);
		enlargeStringInfo(last, (int) VARSIZE(jsonb) + bson.length);
		appendBinaryStringInfo(last, (char *) jsonb, (int) VARSIZE(jsonb));
		appendBinaryStringInfo(last, bson.data, bson.length);
	}
	PG_RETURN_JSONB_P(jsonb);
}

/* It may wrap a whole document, as a request does. */
Datum
tippy_doc_to_bson(PG_FUNCTION_ARGS)
{
	Jsonb *jsonb = PG_GETARG_JSONB_P(0);
	StringInfoData bson;

	check_encoding();
	doc_check_depth(jsonb, DOC_MAX_REQUEST_DEPTH);
	doc_check_object(doc_of_jsonb(jsonb));
	pq_begintypsend(&bson);
	doc_write_bson(&bson, doc_of_jsonb(jsonb), DOC_MAX_REQUEST_SIZE);
	PG_RETURN_BYTEA_P(pq_endtypsend(&bson));
}

/* What is not an object has no fields. */
Datum
tippy_doc_match(PG_FUNCTION_ARGS)
{
	DocFilter *filter = doc_compiled(fcinfo, 1, compile_filter);

	PG_RETURN_BOOL(doc_match(filter, doc_value_argument(fcinfo, 0), NULL));
}

Datum
tippy_doc_update(PG_FUNCTION_ARGS)
{
	DocUpdate *update = doc_compiled(fcinfo, 1, compile_update);

	return doc_result(doc_update(update, doc_document_argument(fcinfo, 0)));
}

Datum
tippy_doc_changes(PG_FUNCTION_ARGS)
{
	DocUpdate *update = doc_compiled(fcinfo, 1, compile_update);

	PG_RETURN_BOOL(doc_changes(update, doc_document_argument(fcinfo, 0)));
}

Datum
tippy_doc_check_update(PG_FUNCTION_ARGS)
{
	(void) doc_compile_update(doc_request(PG_GETARG_DATUM(0)), DOC_MISSING_VALUE, doc_request(PG_GETARG_DATUM(1)));
	PG_RETURN_BOOL(true);
}

Datum
tippy_doc_replace(PG_FUNCTION_ARGS)
{
	return doc_result(doc_replace(doc_document_argument(fcinfo, 0), doc_document_argument(fcinfo, 1)));
}

Datum
tippy_doc_same(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(doc_identical(doc_of_jsonb(PG_GETARG_JSONB_P(0)), doc_of_jsonb(PG_GETARG_JSONB_P(1))));
}

Datum
tippy_doc_upsert(PG_FUNCTION_ARGS)
{
	DocFilter *filter = doc_compile_filter(doc_request(PG_GETARG_DATUM(0)), true);
	DocUpdate *update =
		doc_compile_update(doc_request(PG_GETARG_DATUM(1)), DOC_MISSING_VALUE, doc_request(PG_GETARG_DATUM(3)));

	return doc_result(doc_upsert(update, filter, doc_document_argument(fcinfo, 2)));
}

Datum
tippy_doc_upsert_replacement(PG_FUNCTION_ARGS)
{
	DocFilter *filter = doc_compile_filter(doc_request(PG_GETARG_DATUM(0)), true);

	return doc_result(
		doc_upsert_replacement(doc_document_argument(fcinfo, 1), filter, doc_document_argument(fcinfo, 2)));
}

static Datum
project(FunctionCallInfo fcinfo, DocCompiler compile)
{
	DocProjection *projection = doc_compiled(fcinfo, 1, compile);

	return doc_result(doc_project(projection, doc_document_argument(fcinfo, 0)));
}

Datum
tippy_doc_project(PG_FUNCTION_ARGS)
{
	return project(fcinfo, compile_projection);
}

Datum
tippy_doc_reshape(PG_FUNCTION_ARGS)
{
	return project(fcinfo, compile_reshape);
}

Datum
tippy_doc_add_fields(PG_FUNCTION_ARGS)
{
	return project(fcinfo, compile_add_fields);
}

Datum
tippy_doc_eval(PG_FUNCTION_ARGS)
{
	DocExpr *expression = doc_compiled(fcinfo, 1, compile_expression);
	DocValue value = doc_evaluate(expression, doc_document_argument(fcinfo, 0));

	if (!doc_exists(value))
		PG_RETURN_NULL();
	return doc_result(value);
}

static void
return_next(FunctionCallInfo fcinfo, DocValue value)
{
	ReturnSetInfo *set = (ReturnSetInfo *) fcinfo->resultinfo;
	Datum jsonb = doc_result(value);
	bool isnull = false;

	tuplestore_putvalues(set->setResult, set->setDesc, &jsonb, &isnull);
	pfree(DatumGetPointer(jsonb));
}

/* For distinct. */
Datum
tippy_doc_values(PG_FUNCTION_ARGS)
{
	DocValue values = doc_reach(doc_value_argument(fcinfo, 0), doc_path(doc_bytes_of(PG_GETARG_DATUM(1))));

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	for (DocIterator it = doc_iterate(values); doc_next(&it);)
	{
		if (doc_is_array(it.value))
			for (DocIterator element = doc_iterate(it.value); doc_next(&element);)
				return_next(fcinfo, element.value);
		else if (doc_exists(it.value))
			return_next(fcinfo, it.value);
	}
	return (Datum) 0;
}

/* A copy with a field set or removed.  What is in the way of its path gives way to objects. */
static DocValue
with_field(DocValue object, const DocPath *path, int next, DocValue value)
{
	DocText name = path->parts[next].name;
	DocList *copy = doc_copy(doc_is_object(object) ? object : DOC_MISSING_VALUE);

	doc_put(copy, name, next + 1 < path->count ? with_field(doc_field(object, name), path, next + 1, value) : value);
	return doc_of_list(copy);
}

static void
return_numbered(FunctionCallInfo fcinfo, DocValue document, const DocPath *index_path, DocTyped index)
{
	return_next(fcinfo, index_path != NULL ? with_field(document, index_path, 0, doc_encode(&index)) : document);
}

Datum
tippy_doc_unwind(PG_FUNCTION_ARGS)
{
	DocValue document = doc_document_argument(fcinfo, 0);
	const DocPath *path = doc_field_path(doc_bytes_of(PG_GETARG_DATUM(1)));
	bool preserve = PG_GETARG_BOOL(2);
	DocText index_field = doc_bytes_of(PG_GETARG_DATUM(3));
	const DocPath *index_path = index_field.length > 0 ? doc_field_path(index_field) : NULL;
	DocTyped no_index = {.type = DOC_NULL};
	DocValue value = document;

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	for (int i = 0; i < path->count; i++)
		value = doc_field(value, path->parts[i].name);

	if (!doc_is_array(value))
	{
		if (preserve || !doc_is_nothing(value))
			return_numbered(fcinfo, document, index_path, no_index);
	}
	else if (doc_count(value) > 0)
	{
		MemoryContext row = AllocSetContextCreate(CurrentMemoryContext, "tippy unwind", ALLOCSET_DEFAULT_SIZES);
		MemoryContext caller = MemoryContextSwitchTo(row);

		for (DocIterator it = doc_iterate(value); doc_next(&it); MemoryContextReset(row))
			return_numbered(fcinfo, with_field(document, path, 0, it.value), index_path, doc_integer(it.index, true));
		MemoryContextSwitchTo(caller);
		MemoryContextDelete(row);
	}
	else if (preserve)
		return_numbered(fcinfo, with_field(document, path, 0, DOC_MISSING_VALUE), index_path, no_index);
	return (Datum) 0;
}
