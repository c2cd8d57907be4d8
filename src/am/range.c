/*
 * range.c
 *	  Walk a range of identities by their locators; see locate.c.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/bufmgr.h"

#include "am/internal.h"
#include "am/range.h"

TippyStoreScan *
tippy_range_begin(Relation rel, const TippyRowId *first, const TippyKey *last)
{
	TippyValueKey from = {.space = tippy_space_of(rel), .kind = TIPPY_KIND_LOCATOR, .row = *first};
	TippyValueKey to = {from.space, from.kind, {*last, PG_UINT64_MAX}, PG_UINT64_MAX, PG_UINT32_MAX};

	return tippy_store_scan_begin(&from, &to, true);
}

bool
tippy_range_next(TippyStoreScan *scan, Relation rel, Snapshot snapshot, TupleTableSlot *slot)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);
	const TippyValue *locator;

	while ((locator = tippy_store_scan_next(scan)) != NULL)
	{
		ItemPointerData tid;

		CHECK_FOR_INTERRUPTS();
		if (locator->length != sizeof(tid))
			continue;
		memcpy(&tid, locator->data, sizeof(tid));
		if (ItemPointerGetBlockNumber(&tid) < blocks && tippy_fetch_version(rel, &tid, snapshot, false, slot) &&
			tippy_same_row(&tippy_slot_version(slot)->id, &locator->key.row) &&
			tippy_slot_version(slot)->clock == locator->key.clock)
			return true;
	}
	ExecClearTuple(slot);
	return false;
}
