/*
 * debt.c
 *	  Tell autovacuum of dead large columns.
 *
 * Autovacuum counts rows, and one dead row can leave a gigabyte behind.  Heap
 * counts the chunks in its TOAST relation; we add as many to the table's dead
 * rows.  A column that is replaced or deleted counts at once, since an abort
 * makes that only an overestimate.  A new one counts if its transaction aborts.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/heaptoast.h"
#include "access/xact.h"
#include "utils/memutils.h"

#include "am/internal.h"
#include "common/watch.h"

/* The chunks that a subtransaction has written to a table.  The counter lasts as long as they can abort. */
typedef struct Stake
{
	int64 *dead_rows;
	SubTransactionId subid;
	int64 chunks;
} Stake;

/* Oldest first, so a subtransaction's own and its children's are at the end. */
static List *stakes;
static TippyWatch watch;

/* Count the large columns of "old_row" that "new_row", which is NULL for a delete, does not share. */
void
tippy_debt_replaced(Relation rel, HeapTuple old_row, HeapTuple new_row)
{
	TupleDesc desc = RelationGetDescr(rel);

	if (!HeapTupleHasExternal(old_row))
		return;
	for (int attnum = 1; attnum <= desc->natts; attnum++)
	{
		bool isnull = true;
		Datum value = 0;

		if (TupleDescAttr(desc, attnum - 1)->attlen == -1)
			value = heap_getattr(old_row, attnum, desc, &isnull);
		if (!isnull && VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(value)) &&
			(new_row == NULL || tippy_column_differs(rel, attnum, old_row, new_row)))
			*tippy_pending_dead_rows(rel) += (int64) (toast_datum_size(value) / TOAST_MAX_CHUNK_SIZE);
	}
}

/* Count a write's new large columns: now if heap refused its stub, else in case of an abort. */
void
tippy_debt_written(Relation rel, const TippyWrite *write, bool placed)
{
	int64 chunks = (int64) ((write->bytes - write->row.length) / TOAST_MAX_CHUNK_SIZE);
	Stake stake = {tippy_pending_dead_rows(rel), GetCurrentSubTransactionId(), chunks};
	Stake *last = stakes != NIL ? llast(stakes) : NULL;

	if (!placed)
		*stake.dead_rows += 1 + chunks;
	else if (last != NULL && last->dead_rows == stake.dead_rows && last->subid == stake.subid)
		last->chunks += chunks;
	else if (chunks > 0)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

		tippy_watch_arm(watch);
		stakes = lappend(stakes, memcpy(palloc(sizeof(stake)), &stake, sizeof(stake)));
		MemoryContextSwitchTo(caller);
	}
}

static void
lose_stakes(SubTransactionId from)
{
	while (stakes != NIL && ((Stake *) llast(stakes))->subid >= from)
	{
		Stake *stake = llast(stakes);

		*stake->dead_rows += stake->chunks;
		stakes = list_delete_last(stakes);
		pfree(stake);
	}
}

static void
end_transaction(XactEvent event)
{
	if (event == XACT_EVENT_ABORT)
		lose_stakes(TopSubTransactionId);
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_PREPARE)
		stakes = NIL;
}

static void
end_subtransaction(SubXactEvent event, SubTransactionId subid, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		lose_stakes(subid);
}

void
tippy_debt_init(void)
{
	tippy_watch_events(&watch, end_transaction);
	RegisterSubXactCallback(end_subtransaction, NULL);
}
