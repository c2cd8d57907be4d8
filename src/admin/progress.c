/*
 * progress.c
 *	  The function behind tippy.progress.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "common/progress.h"

PG_FUNCTION_INFO_V1(tippy_list_progress);

Datum
tippy_list_progress(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	TippyProgress progress;

	InitMaterializedSRF(fcinfo, 0);
	for (int backend = 0; backend < MaxBackends; backend++)
	{
		if (tippy_progress_read(backend, &progress) && progress.database == MyDatabaseId)
		{
			bool unknown = progress.total == TIPPY_PROGRESS_UNKNOWN;
			Datum values[] = {Int32GetDatum(progress.pid), ObjectIdGetDatum(progress.relid),
							  CStringGetTextDatum(NameStr(progress.step)), Int64GetDatum(progress.done),
							  Int64GetDatum(progress.total)};
			bool nulls[] = {false, !OidIsValid(progress.relid), false, unknown, unknown};

			tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
		}
	}
	return (Datum) 0;
}
