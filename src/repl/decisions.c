/*
 * decisions.c
 *	  The rows of tippy.decisions.
 *
 * The decoder puts each that a coordinator adds into the log, and followers keep
 * a copy.  So a node's decisions pass to its heir along with its shards.  Every
 * node finds out for itself when it can forget one.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "utils/snapmgr.h"

#include "common/bookkeeping.h"
#include "repl/decisions.h"
#include "repl/state.h"

Oid
tippy_decisions_table(void)
{
	return tippy_own_relid("decisions");
}

void
tippy_decision_store(const TippyDecision *decision)
{
	Relation table = table_open(tippy_decisions_table(), RowExclusiveLock);
	Datum values[] = {UInt64GetDatum(decision->id), UInt64GetDatum(decision->writers)};
	bool nulls[] = {false, false};

	simple_heap_insert(table, heap_form_tuple(RelationGetDescr(table), values, nulls));
	table_close(table, NoLock);
}

void
tippy_decision_make(uint64 id, TippyNodeSet writers)
{
	tippy_cluster_wait_open();
	tippy_decision_store(&(TippyDecision){id, writers});
	tippy_commit_note_entry();
}

TippyDecision
tippy_decision_of_row(Relation table, HeapTuple row)
{
	Datum values[2];
	bool nulls[2];

	heap_deform_tuple(row, RelationGetDescr(table), values, nulls);
	return (TippyDecision){DatumGetUInt64(values[0]), DatumGetUInt64(values[1])};
}

List *
tippy_decisions_read(Snapshot snapshot)
{
	Relation table = table_open(tippy_decisions_table(), AccessShareLock);
	Snapshot registered = RegisterSnapshot(snapshot != NULL ? snapshot : GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(table, registered, 0, NULL);
	List *decisions = NIL;
	HeapTuple row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		TippyDecision *decision = palloc(sizeof(TippyDecision));

		*decision = tippy_decision_of_row(table, row);
		decisions = lappend(decisions, decision);
	}
	table_endscan(scan);
	UnregisterSnapshot(registered);
	table_close(table, NoLock);
	return decisions;
}

static int
compare_ids(const void *a, const void *b)
{
	uint64 left = *(const uint64 *) a;
	uint64 right = *(const uint64 *) b;

	return (left > right) - (left < right);
}

/* Removers take turns, so that none finds a row that another is removing. */
void
tippy_decisions_remove(List *decisions, TippyNodeSet coordinators)
{
	LOCKTAG turn = tippy_repl_lock_tag(TIPPY_LOCK_DECISIONS, InvalidOid);
	uint64 *ids = palloc(list_length(decisions) * sizeof(uint64));
	Relation table = table_open(tippy_decisions_table(), RowExclusiveLock);
	Snapshot snapshot;
	TableScanDesc scan;
	HeapTuple row;
	ListCell *cell;

	foreach (cell, decisions)
		ids[foreach_current_index(cell)] = ((TippyDecision *) lfirst(cell))->id;
	qsort(ids, list_length(decisions), sizeof(uint64), compare_ids);

	(void) LockAcquire(&turn, ExclusiveLock, false, false);
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	scan = table_beginscan(table, snapshot, 0, NULL);
	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		uint64 id = tippy_decision_of_row(table, row).id;

		if ((coordinators & TIPPY_NODE_BIT(TippyDecisionCoordinator(id))) ||
			bsearch(&id, ids, list_length(decisions), sizeof(uint64), compare_ids) != NULL)
			simple_heap_delete(table, &row->t_self);
	}
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(table, NoLock);
	pfree(ids);
}
