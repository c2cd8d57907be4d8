/*
 * limits.c
 *	  What a shared table may not have.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "utils/snapmgr.h"

#include "ddl/internal.h"

void
tippy_refuse(const char *feature, const char *cure)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("tippy tables in a cluster do not support %s", feature), errhint("%s", cure)));
}

void
tippy_refuse_mixed_family(void)
{
	tippy_refuse("parents, children or partitions that are on one node only",
				 "Create all of them USING tippy, or convert them with ALTER TABLE ... SET ACCESS METHOD tippy.");
}

/* Replication reads the WAL.  Logging more than was asked for breaks no promise. */
void
tippy_stay_logged(void)
{
	ereport(NOTICE, (errmsg("ignoring UNLOGGED, since a shared table is always logged")));
}

void
tippy_check_table(Oid relid)
{
	List *obstacles = tippy_sql_rows("SELECT feature, cure FROM tippy.obstacles($1)", relid, NULL);
	List *first;

	if (obstacles == NIL)
		return;
	first = linitial(obstacles);
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("tippy tables in a cluster do not support %s", (char *) linitial(first)),
					errdetail("Table %s cannot be shared.", tippy_qualified_name(relid)),
					errhint("%s", (char *) lsecond(first))));
}

/* Does this node hold a primary row?  The caller has fenced the writers. */
bool
tippy_table_has_rows(Relation rel)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, snapshot, 0, NULL);
	bool found = table_scan_getnextslot(scan, ForwardScanDirection, slot);

	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(snapshot);
	return found;
}
