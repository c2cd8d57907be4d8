/*
 * call.c
 *	  The arguments and results of the SQL functions.
 */
#include "postgres.h"

#include "nodes/primnodes.h"
#include "utils/datum.h"
#include "utils/memutils.h"

#include "doc/call.h"

/* Kept in fn_extra. */
typedef struct Compiled
{
	MemoryContext context; /* holds the rest */
	void *result;		   /* NULL if there is none */
	Datum requests[DOC_MOST_REQUESTS];
} Compiled;

static DocValue
checked(Datum datum, int size, int depth)
{
	Jsonb *jsonb = DatumGetJsonbP(datum);

	doc_check_limits(jsonb, size, depth);
	return doc_of_jsonb(jsonb);
}

DocValue
doc_value_argument(FunctionCallInfo fcinfo, int number)
{
	return checked(PG_GETARG_DATUM(number), DOC_MAX_SIZE, DOC_MAX_DEPTH);
}

DocValue
doc_document_argument(FunctionCallInfo fcinfo, int number)
{
	DocValue document = doc_value_argument(fcinfo, number);

	doc_check_object(document);
	return document;
}

DocValue
doc_request(Datum jsonb)
{
	return checked(jsonb, DOC_MAX_REQUEST_SIZE, DOC_MAX_REQUEST_DEPTH);
}

Datum
doc_result(DocValue value)
{
	Jsonb *jsonb = doc_pack(value);

	doc_check_limits(jsonb, DOC_MAX_SIZE, DOC_MAX_DEPTH);
	PG_RETURN_JSONB_P(jsonb);
}

DocText
doc_bytes_of(Datum varlena)
{
	bytea *bytes = DatumGetByteaPP(varlena);

	return (DocText){VARDATA_ANY(bytes), (int) VARSIZE_ANY_EXHDR(bytes)};
}

/* A parameter may change between calls, as in PL/pgSQL. */
static bool
is_unchanged(FunctionCallInfo fcinfo, int number, Datum last)
{
	Node *call = fcinfo->flinfo->fn_expr;

	if (call != NULL && IsA(call, FuncExpr) && IsA(list_nth(((FuncExpr *) call)->args, number), Const))
		return true;
	return datum_image_eq(PG_GETARG_DATUM(number), last, false, -1);
}

void *
doc_compiled(FunctionCallInfo fcinfo, int first, DocCompiler compile)
{
	Compiled *compiled = fcinfo->flinfo->fn_extra;
	DocValue requests[DOC_MOST_REQUESTS] = {0};
	int count = PG_NARGS() - first;
	MemoryContext caller;

	if (compiled == NULL)
	{
		compiled = fcinfo->flinfo->fn_extra = MemoryContextAllocZero(fcinfo->flinfo->fn_mcxt, sizeof(Compiled));
		compiled->context = AllocSetContextCreate(fcinfo->flinfo->fn_mcxt, "tippy request", ALLOCSET_DEFAULT_SIZES);
	}
	for (int i = 0; i < count && compiled->result != NULL; i++)
		if (!is_unchanged(fcinfo, first + i, compiled->requests[i]))
			compiled->result = NULL;
	if (compiled->result != NULL)
		return compiled->result;

	MemoryContextReset(compiled->context);
	caller = MemoryContextSwitchTo(compiled->context);
	for (int i = 0; i < count; i++)
	{
		compiled->requests[i] = PointerGetDatum(PG_GETARG_JSONB_P_COPY(first + i));
		requests[i] = doc_request(compiled->requests[i]);
	}
	compiled->result = compile(requests);
	MemoryContextSwitchTo(caller);
	return compiled->result;
}
