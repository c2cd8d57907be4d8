/*
 * stats.c
 *	  The counters that tippy.stats adds to those of the store.
 */
#include "postgres.h"

#include "fmgr.h"

#include "peer/link.h"

PG_FUNCTION_INFO_V1(tippy_remote_calls);

Datum
tippy_remote_calls(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64((int64) tippy_link_calls());
}
