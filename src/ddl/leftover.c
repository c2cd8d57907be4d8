/*
 * leftover.c
 *	  Get rid of the invalid indexes that a failed concurrent statement leaves.
 *
 * Only some nodes may have such an index, and its keys were never compared
 * across nodes.  PostgreSQL makes an index valid whenever it rebuilds it, so a
 * leftover must be gone before anything does.
 */
#include "postgres.h"

#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "common/wire.h"
#include "ddl/internal.h"
#include "route/xact/call.h"

/* Those of all shared tables. */
static List *
all_leftovers(void)
{
	List *leftovers = NIL;
	ListCell *cell;

	foreach (cell, tippy_sql_oids("SELECT indexrelid FROM pg_index WHERE NOT indisvalid", InvalidOid, NULL))
		if (tippy_is_leftover(lfirst_oid(cell)) && tippy_relation_is_shared(IndexGetRelation(lfirst_oid(cell), true)))
			leftovers = lappend_oid(leftovers, lfirst_oid(cell));
	return leftovers;
}

static bool
locks_exclusively(const TippyDdl *ddl, Oid relid)
{
	ListCell *cell;

	foreach (cell, ddl->locks)
		if (((const TippyTableLock *) lfirst(cell))->relid == relid)
			return ((const TippyTableLock *) lfirst(cell))->mode == AccessExclusiveLock;
	return false;
}

/* Drop this node's leftovers on the tables that a statement may rewrite. */
void
tippy_sweep_leftovers(const TippyDdl *ddl)
{
	ListCell *cell;

	if (ddl->lockmode != AccessExclusiveLock)
		return;
	foreach (cell, all_leftovers())
	{
		Oid index = lfirst_oid(cell);

		if (!locks_exclusively(ddl, IndexGetRelation(index, true)))
			continue;
		ereport(NOTICE, (errmsg("dropping invalid index %s", tippy_qualified_name(index))));
		tippy_drop_unwatched(list_make1(tippy_object(RelationRelationId, index)));
	}
}

/* request := header (table:relation index:string)... */
static void
serve_discard(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);

	while (request->cursor < request->len)
	{
		Oid table = tippy_wire_get_relation(request, NoLock);
		Oid index = get_relname_relid(tippy_wire_get_string(request), get_rel_namespace(table));

		if (tippy_is_leftover(index) && IndexGetRelation(index, true) == table)
			tippy_drop_unwatched(list_make1(tippy_object(RelationRelationId, index)));
	}
	AtEOXact_GUC(true, level);
}

/* Drop the peers' namesakes of the leftovers that a DROP INDEX names. */
void
tippy_discard_leftovers(const TippyDdl *ddl)
{
	StringInfoData request;
	ListCell *cell;

	if (ddl->leftovers == NIL)
		return;
	tippy_ddl_start_request(&request, ddl);
	foreach (cell, ddl->leftovers)
	{
		tippy_wire_put_relation(&request, IndexGetRelation(lfirst_oid(cell), false));
		tippy_wire_put_string(&request, get_rel_name(lfirst_oid(cell)));
	}
	tippy_call(ddl->peers, "ddl.discard", &request, NULL);
}

/* Raise if rebuilding an index or a table would reach a leftover.  NULL stands for all tables. */
void
tippy_refuse_rebuild(const RangeVar *name)
{
	Oid relid = name != NULL ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;
	List *reached = OidIsValid(relid) ? find_all_inheritors(relid, NoLock, NULL) : NIL;
	ListCell *cell;

	foreach (cell, all_leftovers())
	{
		Oid index = lfirst_oid(cell);

		if (name == NULL || index == relid || list_member_oid(reached, IndexGetRelation(index, true)))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("cannot rebuild invalid index %s on one node of a cluster", tippy_qualified_name(index)),
					 errhint("Wait for the statement that is building it, or drop it and create it again.")));
	}
}

void
tippy_leftover_init(void)
{
	tippy_call_register("ddl.discard", serve_discard);
}
