/*
 * stats.c
 *	  Counters of the traffic to other nodes.
 */
#include "postgres.h"

#include "fmgr.h"

#include "peer/link.h"
#include "route/xact/participant.h"

PG_FUNCTION_INFO_V1(tippy_remote_calls);
PG_FUNCTION_INFO_V1(tippy_session_round_trips);

Datum
tippy_remote_calls(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) tippy_link_calls());
}

Datum
tippy_session_round_trips(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) tippy_round_trips);
}
