/*
 * position.c
 *	  How far a reader has got in this node's queue.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "libpq/pqformat.h"
#include "utils/snapmgr.h"

#include "view/catalog.h"
#include "view/position.h"

uint64
tippy_widen_xid(TransactionId xid)
{
	FullTransactionId now = ReadNextFullTransactionId();

	return U64FromFullTransactionId(now) + (int64) (int32) (xid - XidFromFullTransactionId(now));
}

TippyPosition
tippy_position_decode(StringInfoData bytes)
{
	TippyPosition position = {0};
	int ninputs;

	bytes.cursor = 0;
	if (bytes.len == 0)
		return position;
	position.xmin = pq_getmsgint64(&bytes);
	position.xmax = pq_getmsgint64(&bytes);
	position.tenure = pq_getmsgint64(&bytes);
	ninputs = pq_getmsgbyte(&bytes);
	for (int i = 0; i < Min(ninputs, TIPPY_MAX_INPUTS); i++)
		position.tokens[i] = pq_getmsgint64(&bytes);
	position.running = palloc(bytes.len);
	while (bytes.cursor < bytes.len)
		position.running[position.nrunning++] = pq_getmsgint64(&bytes);
	return position;
}

void
tippy_position_encode(StringInfo out, Snapshot snapshot, uint64 tenure, const uint64 *tokens, int ninputs)
{
	resetStringInfo(out);
	pq_sendint64(out, tippy_widen_xid(snapshot->xmin));
	pq_sendint64(out, tippy_widen_xid(snapshot->xmax));
	pq_sendint64(out, tenure);
	pq_sendint8(out, ninputs);
	for (int i = 0; i < ninputs; i++)
		pq_sendint64(out, tokens[i]);
	for (uint32 i = 0; i < snapshot->xcnt; i++)
		pq_sendint64(out, tippy_widen_xid(snapshot->xip[i]));
}

void
tippy_position_visit(TippyBook *queue, Oid relid, const TippyPosition *position, TippyChangeVisitor visit,
					 void *argument)
{
	for (int i = 0; i <= position->nrunning; i++)
	{
		bool is_rest = i == position->nrunning;
		uint64 first = is_rest ? position->xmax : position->running[i];
		SysScanDesc scan;
		HeapTuple tuple;

		if (!is_rest && XidInMVCCSnapshot((TransactionId) first, queue->snapshot) &&
			first >= tippy_widen_xid(queue->snapshot->xmin))
			continue;
		scan = tippy_queue_scan(queue, relid, first, is_rest ? PG_INT64_MAX : first + 1);
		while ((tuple = tippy_book_next(scan)) != NULL)
			if (!visit((TippyQueued *) GETSTRUCT(tuple), argument))
			{
				systable_endscan_ordered(scan);
				break;
			}
	}
}

static bool
note_time(const TippyQueued *change, void *argument)
{
	TimestampTz *oldest = argument;

	if (*oldest == 0 || change->written_at < *oldest)
		*oldest = change->written_at;
	return false;
}

TimestampTz
tippy_position_oldest_change(Oid view, StringInfo bytes)
{
	TippyPosition position = tippy_position_decode(*bytes);
	TippyBook *queue = tippy_queue_open(AccessShareLock, GetActiveSnapshot());
	TimestampTz oldest = 0;

	for (Oid relid = InvalidOid; OidIsValid(relid = tippy_queue_next_table(queue, relid));)
		if (list_member_oid(tippy_views_over(relid), view))
			tippy_position_visit(queue, relid, &position, note_time, &oldest);
	tippy_book_close(queue);
	return oldest;
}
