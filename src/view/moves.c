/*
 * moves.c
 *	  Keep a view from showing half of a batch of moved rows.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "view/capture.h"
#include "view/moves.h"

/* Also in a database without views, so that both sides agree when it gets one. */
void
tippy_moves_note(const TippyMoveBatch *batch)
{
	TippyBook *state = tippy_state_open(RowExclusiveLock, SnapshotSelf);

	tippy_mark_set(state, InvalidOid, TIPPY_PART_MOVED, batch->giver * (int64) TIPPY_MAX_NODES + batch->taker, batch,
				   sizeof(*batch));
	tippy_book_close(state);
	tippy_capture_wake_at_commit();
}

void
tippy_moves_report(TippyBook *state, StringInfo out)
{
	SysScanDesc scan = tippy_state_scan_part(state, InvalidOid, TIPPY_PART_MOVED);
	HeapTuple tuple;

	while ((tuple = tippy_book_next(scan)) != NULL)
		appendBinaryStringInfo(out, tippy_state_data(state, tuple)->data, sizeof(TippyMoveBatch));
}

static bool
has_batch(const StringInfoData *report, const TippyMoveBatch *batch)
{
	for (size_t i = 0; i < report->len / sizeof(*batch); i++)
		if (memcmp((TippyMoveBatch *) report->data + i, batch, sizeof(*batch)) == 0)
			return true;
	return false;
}

/* A record does not fail over, so it is void once either node's tenure has changed. */
static bool
still_counts(const TippyViewRound *round, TippyNodeId node, uint64 tenure)
{
	return (round->reachable & TIPPY_NODE_BIT(node)) && round->tenures[node] == tenure;
}

bool
tippy_moves_are_halved(const StringInfoData *reports, const TippyViewRound *round)
{
	foreach_node_id (node, round->primaries)
		for (size_t i = 0; i < reports[node].len / sizeof(TippyMoveBatch); i++)
		{
			const TippyMoveBatch *batch = (TippyMoveBatch *) reports[node].data + i;

			if (still_counts(round, batch->giver, batch->giver_tenure) &&
				still_counts(round, batch->taker, batch->taker_tenure) &&
				!has_batch(&reports[node == batch->giver ? batch->taker : batch->giver], batch))
				return true;
		}
	return false;
}
