/*
 * convert.c
 *	  Bring a table of this node's into the cluster, rows and all.
 *
 * A foreign key or a parent cannot link a shared table to one that is not, so
 * all the tables that are so linked to it come along.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "am/am.h"
#include "ddl/internal.h"
#include "repl/repl.h"

/* Lock and return a table and all its relatives that are not yet shared, the table first. */
static List *
lock_family(Oid relid)
{
	List *family = list_make1_oid(relid);
	List *tables = NIL;

	for (int i = 0; i < list_length(family); i++)
	{
		ObjectAddress *table = tippy_object(RelationRelationId, list_nth_oid(family, i));

		if (i > 0 && tippy_object_is_shared(table))
			continue;
		tippy_check_owner(table);
		LockRelationOid(table->objectId, AccessExclusiveLock);
		if (!tippy_object_exists(table))
			continue;
		tables = lappend(tables, table);
		family =
			list_concat_unique_oid(family, tippy_sql_oids("SELECT tippy.key_partners($1, '') UNION "
														  "SELECT inhparent FROM pg_inherits WHERE inhrelid = $1 UNION "
														  "SELECT inhrelid FROM pg_inherits WHERE inhparent = $1",
														  table->objectId, NULL));
	}
	return tables;
}

static void
convert_relative(Oid relid, Oid first)
{
	const char *name = tippy_qualified_name(relid);

	if (get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE)
		return;
	if (get_rel_relkind(relid) != RELKIND_RELATION || get_rel_persistence(relid) != RELPERSISTENCE_PERMANENT)
		tippy_refuse_mixed_family();
	ereport(NOTICE,
			(errmsg("table %s becomes a tippy table too", name),
			 errdetail("Foreign keys, partitioning or inheritance link it to %s.", tippy_qualified_name(first))));
	tippy_sql_run(psprintf("ALTER TABLE %s SET ACCESS METHOD tippy", name));
}

/* The rows stay where they are, and the followers are sent them whole. */
static void
settle_rows(Oid relid)
{
	Relation rel = table_open(relid, NoLock);

	if (tippy_home_column(rel) != InvalidAttrNumber && RelationGetNumberOfBlocks(rel) > 0)
		tippy_refuse("SET ACCESS METHOD for a table that has rows and a column of type tippy.key",
					 "Create a new table, and copy the rows to their homes with INSERT ... SELECT.");
	tippy_locate_rows(rel);
	table_close(rel, NoLock);
	tippy_repl_resend_table(relid);
}

void
tippy_convert(const TippyUtility *utility, const TippyDdl *ddl)
{
	AlterTableStmt *statement = castNode(AlterTableStmt, utility->statement->utilityStmt);
	Oid relid = RangeVarGetRelid(statement->relation, AccessExclusiveLock, false);
	TippyEffects effects = {0};
	List *tables;
	ListCell *cell;

	tippy_run_watched(utility, TIPPY_WATCH_COLLECT, &effects);
	tables = lock_family(relid);
	for_each_from (cell, tables, 1)
		convert_relative(((ObjectAddress *) lfirst(cell))->objectId, relid);

	tippy_share(tables, ddl);
	foreach (cell, tables)
	{
		Oid table = ((ObjectAddress *) lfirst(cell))->objectId;

		tippy_note_fenced(table, AccessExclusiveLock);
		if (get_rel_relkind(table) == RELKIND_RELATION)
			settle_rows(table);
	}
}
