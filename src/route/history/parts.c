/*
 * parts.c
 *	  Name the parts of a commit, and find those that are prepared.
 */
#include "postgres.h"

#include <inttypes.h>

#include "access/htup_details.h"
#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "repl/decisions.h"
#include "route/history/parts.h"

/* A prepared part's name: the commit, and the nodes that have a part in it. */
#define GID_FORMAT TIPPY_GID_PREFIX "%" PRIx64 ":%" PRIx64

void
tippy_commit_make_gid(char *name, TippyCommitId id, TippyNodeSet nodes)
{
	snprintf(name, GIDSIZE, GID_FORMAT, id, nodes);
}

bool
tippy_commit_parse_gid(const char *name, TippyCommitId *id)
{
	TippyNodeSet nodes;

	return sscanf(name, GID_FORMAT, id, &nodes) == 2; /* NOLINT(cert-err34-c) */
}

List *
tippy_prepared_parts(void)
{
	static SPIPlanPtr plan;
	MemoryContext caller = CurrentMemoryContext;
	List *parts = NIL;

	SPI_connect();
	if (plan == NULL)
	{
		SPIPlanPtr made = SPI_prepare("SELECT gid, transaction, prepared FROM pg_catalog.pg_prepared_xacts"
									  " WHERE database OPERATOR(pg_catalog.=) pg_catalog.current_database()",
									  0, NULL);

		SPI_keepplan(made);
		plan = made;
	}
	if (SPI_execute_plan(plan, NULL, NULL, true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not list prepared transactions");

	MemoryContextSwitchTo(caller);
	for (uint64 i = 0; i < SPI_processed; i++)
	{
		TippyPreparedPart *part = palloc(sizeof(TippyPreparedPart));
		Datum values[3];
		bool nulls[3];

		heap_deform_tuple(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, values, nulls);
		text_to_cstring_buffer(DatumGetTextPP(values[0]), part->gid, sizeof(part->gid));
		part->xid = DatumGetTransactionId(values[1]);
		part->since = DatumGetTimestampTz(values[2]);
		if (sscanf(part->gid, GID_FORMAT, &part->id, &part->nodes) == 2) /* NOLINT(cert-err34-c) */
			parts = lappend(parts, part);
	}
	SPI_finish();
	return parts;
}
