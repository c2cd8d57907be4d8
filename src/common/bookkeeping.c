/*
 * bookkeeping.c
 *	  Find tippy's own relations, and keep them from being refreshed.
 *
 * What tippy must remember in a database, such as its membership, it keeps in
 * materialized views, and changes them with heap's functions.  Were they tables,
 * a publication FOR ALL TABLES would include them: a subscriber without tippy
 * could not follow it, and one with tippy would take on this node's identity.
 * Their defining queries call tippy.starts_with_row(), so REFRESH cannot empty them.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "commands/extension.h"
#include "fmgr.h"
#include "utils/lsyscache.h"

#include "common/bookkeeping.h"

PG_FUNCTION_INFO_V1(tippy_starts_with_row);

Oid
tippy_own_relid(const char *name)
{
	Oid schema = get_namespace_oid("tippy", true);

	return OidIsValid(schema) ? get_relname_relid(name, schema) : InvalidOid;
}

Datum
tippy_starts_with_row(PG_FUNCTION_ARGS)
{
	if (!creating_extension)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot refresh a materialized view that tippy maintains by itself"),
						errhint("Leave out the materialized views of schema \"tippy\".")));
	PG_RETURN_BOOL(PG_GETARG_BOOL(0));
}
