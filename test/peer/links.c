/*
 * links.c
 *	  The functions of link.h, callable from SQL.  A link is passed as its address.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "fmgr.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "cluster/monotonic.h"
#include "peer/link.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(link_acquire);
PG_FUNCTION_INFO_V1(link_add);
PG_FUNCTION_INFO_V1(link_send);
PG_FUNCTION_INFO_V1(link_next);
PG_FUNCTION_INFO_V1(link_cancel);
PG_FUNCTION_INFO_V1(link_release);
PG_FUNCTION_INFO_V1(link_calls);

#define LINK_ARGUMENT() ((TippyLink *) PG_GETARG_POINTER(0))

Datum
link_acquire(PG_FUNCTION_ARGS)
{
	PG_RETURN_POINTER(tippy_link_acquire(PG_GETARG_INT32(0)));
}

Datum
link_add(PG_FUNCTION_ARGS)
{
	bytea *value = PG_ARGISNULL(2) ? NULL : PG_GETARG_BYTEA_PP(2);
	StringInfoData argument = {0};

	if (value)
		argument = (StringInfoData){.data = VARDATA_ANY(value), .len = (int) VARSIZE_ANY_EXHDR(value)};
	tippy_link_add(LINK_ARGUMENT(), text_to_cstring(PG_GETARG_TEXT_PP(1)), value ? &argument : NULL);
	PG_RETURN_VOID();
}

Datum
link_send(PG_FUNCTION_ARGS)
{
	tippy_link_send(LINK_ARGUMENT());
	PG_RETURN_VOID();
}

/*
 * link_next(link, timeout_ms, report_as_node) returns (kind, data, unsent), or
 * null at the timeout.  The data of a notice or an error is its SQLSTATE.
 */
Datum
link_next(PG_FUNCTION_ARGS)
{
	static const char *const kinds[] = {"row", "notice", "error", "end", "broken"};
	TimestampTz deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), PG_GETARG_INT32(1));
	TippyReply reply;
	TupleDesc descriptor;
	Datum values[3];
	bool nulls[3] = {false};

	while (!tippy_link_poll(LINK_ARGUMENT(), &reply))
		if (!tippy_link_wait(deadline))
			PG_RETURN_NULL();

	if (reply.error && !PG_ARGISNULL(2))
		tippy_link_report(reply.error->elevel, PG_GETARG_INT32(2), &reply);

	values[0] = CStringGetTextDatum(kinds[reply.kind]);
	if (reply.error)
		values[1] = CStringGetTextDatum(unpack_sql_state(reply.error->sqlerrcode));
	else
		values[1] = PointerGetDatum(cstring_to_text_with_len(reply.data.data ? reply.data.data : "", reply.data.len));
	values[2] = BoolGetDatum(reply.unsent);
	get_call_result_type(fcinfo, NULL, &descriptor);
	return HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(descriptor), values, nulls));
}

Datum
link_cancel(PG_FUNCTION_ARGS)
{
	tippy_link_cancel(LINK_ARGUMENT());
	PG_RETURN_VOID();
}

Datum
link_release(PG_FUNCTION_ARGS)
{
	tippy_link_release(LINK_ARGUMENT());
	PG_RETURN_VOID();
}

Datum
link_calls(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) tippy_link_calls());
}
