/*
 * reach.c
 *	  Fetch and lock far rows by TID; owner.c has the other end and the messages.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "libpq/pqformat.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "common/scratch.h"
#include "route/rows/far.h"
#include "route/rows/known.h"
#include "route/rows/owner.h"
#include "route/rows/writes.h"
#include "route/snapshot/snapshot.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

static void
begin_request(StringInfo request, TippyNodeId node, CommandId cid)
{
	tippy_serial_use(node);
	initStringInfo(request);
	tippy_viewpoint_put(request, &(TippyViewpoint){.command = cid});
	tippy_writes_put_claims(request);
}

static void
put_table(StringInfo request, Oid table)
{
	pq_sendint8(request, TIPPY_FAR_OP_TABLE);
	tippy_wire_put_relation(request, table);
}

static void
put_operation(StringInfo request, char operation, Relation rel, const ItemPointerData *far)
{
	ItemPointerData there = tippy_far_tid_there(rel, far);

	pq_sendint8(request, operation);
	tippy_image_put_tid(request, &there);
}

static void
put_lock(StringInfo request, Relation rel, const ItemPointerData *far, LockTupleMode mode, LockWaitPolicy wait_policy,
		 uint8 flags)
{
	put_operation(request, TIPPY_FAR_OP_LOCK, rel, far);
	pq_sendint8(request, mode);
	pq_sendint8(request, wait_policy);
	pq_sendint8(request, flags);
}

static TippyExchange *
send_request(TippyNodeId node, const StringInfoData *request)
{
	return tippy_call_start(node, "reach", request, NULL, TIPPY_EXCHANGE_NOTICES);
}

/*
 * Foreign keys and ON CONFLICT tell this transaction's rows by their xmin.  They
 * alone get ours, since an id on this node makes the commit take two phases.
 */
static TippyKnownRow *
get_row(StringInfo reply, Relation rel, TippyWireType *types, TippyNodeId node)
{
	TippyRowHeader header;
	TippyKnownRow *known;
	HeapTuple row;
	bool own;
	bool visible;

	if (!pq_getmsgbyte(reply))
		return NULL;
	own = pq_getmsgbyte(reply);
	visible = pq_getmsgbyte(reply);
	header = tippy_image_get_header(reply);
	header.tid = tippy_far_tid(node, &header.tid);
	if (own && (rel->trigdesc != NULL || TransactionIdIsValid(GetTopTransactionIdIfAny())))
		header.xmin = GetCurrentTransactionId();

	row = tippy_image_get_row(reply, types, RelationGetDescr(rel), NULL);
	tippy_image_set_header(row, &header);
	known = tippy_known_add(rel, &header.tid, row);
	known->visible = visible;
	return known;
}

static TM_Result
get_lock(StringInfo reply, Relation rel, TippyWireType *types, TippyNodeId node, LockTupleMode mode,
		 TM_FailureData *failure, TippyKnownRow **known)
{
	TM_Result result = pq_getmsgbyte(reply);

	failure->traversed = pq_getmsgbyte(reply);
	failure->ctid = tippy_image_get_tid(reply);
	if (ItemPointerIsValid(&failure->ctid) && !ItemPointerIndicatesMovedPartitions(&failure->ctid))
		failure->ctid = tippy_far_tid(node, &failure->ctid);
	failure->cmax = pq_getmsgint(reply, 4);
	failure->xmax = InvalidTransactionId;

	*known = get_row(reply, rel, types, node);
	if (result == TM_Ok)
		(*known)->lock = Max((*known)->lock, (int) mode);
	return result;
}

void
tippy_far_get_locked(StringInfo reply, Relation rel, TippyNodeId node, LockTupleMode mode)
{
	TippyKnownRow *known;

	tippy_known_trim();
	known = get_row(reply, rel, tippy_image_types(RelationGetDescr(rel)), node);
	known->lock = Max(known->lock, (int) mode);
}

static TippyKnownRow *
ask_for_row(Relation rel, const ItemPointerData *far, char operation, CommandId cid)
{
	TippyNodeId node = tippy_far_node(far);
	StringInfoData request;
	StringInfoData reply;

	begin_request(&request, node, cid);
	put_table(&request, RelationGetRelid(rel));
	put_operation(&request, operation, rel, far);
	tippy_call_finish(send_request(node, &request), &reply);
	tippy_known_trim();
	return get_row(&reply, rel, tippy_image_types(RelationGetDescr(rel)), node);
}

static TippyKnownRow *
find_current(Relation rel, const ItemPointerData *far)
{
	TippyKnownRow *known = tippy_known_find(rel, far);

	return known && tippy_known_is_current(known) ? known : NULL;
}

/* A row that we wrote is changed later under the TID that scans give it. */
static bool
is_superseded(Relation rel, TippyKnownRow *known)
{
	if (tippy_is_provisional_tid(&known->key.tid) && !known->queued)
	{
		ItemPointerData real = tippy_far_tid(tippy_far_node(&known->key.tid), &known->header.tid);

		known = find_current(rel, &real);
	}
	return known && known->superseded_by != InvalidCommandId;
}

/*
 * An entry, if it can answer for this snapshot.  Unless we have written a row or
 * keep others from doing so, its TID may have passed to another.
 */
static TippyKnownRow *
find_answer(Relation rel, const ItemPointerData *far, Snapshot snapshot)
{
	bool provisional = tippy_is_provisional_tid(far);
	TippyKnownRow *known =
		provisional && snapshot->snapshot_type == SNAPSHOT_ANY ? tippy_known_find(rel, far) : find_current(rel, far);

	if (known == NULL || (!provisional && known->lock < LockTupleShare && known->superseded_by == InvalidCommandId))
		return NULL;
	return known;
}

bool
tippy_far_fetch(Relation rel, const ItemPointerData *far, Snapshot snapshot, TupleTableSlot *slot)
{
	MemoryContext caller = tippy_enter_scratch();
	char operation = snapshot->snapshot_type == SNAPSHOT_ANY ? TIPPY_FAR_OP_FETCH_ANY :
					 IsMVCCSnapshot(snapshot)				 ? TIPPY_FAR_OP_FETCH_VISIBLE :
															   TIPPY_FAR_OP_FETCH_SELF;
	TippyKnownRow *known = find_answer(rel, far, snapshot);
	HeapTuple row = known ? tippy_known_tuple(known) : NULL;

	if (row == NULL)
	{
		known = ask_for_row(rel, far, operation, IsMVCCSnapshot(snapshot) ? snapshot->curcid : InvalidCommandId);
		row = known ? tippy_known_tuple(known) : NULL;
	}
	else if ((operation != TIPPY_FAR_OP_FETCH_ANY && is_superseded(rel, known)) ||
			 (operation == TIPPY_FAR_OP_FETCH_VISIBLE && !known->visible && !tippy_is_provisional_tid(far)))
		row = NULL;

	if (slot && row)
		tippy_image_store(row, RelationGetRelid(rel), slot);
	else if (slot)
		ExecClearTuple(slot);
	tippy_leave_scratch(caller);
	return row != NULL;
}

bool
tippy_far_fetch_latest(Relation rel, const ItemPointerData *far, CommandId cid, TupleTableSlot *slot)
{
	MemoryContext caller = tippy_enter_scratch();
	TippyKnownRow *known = ask_for_row(rel, far, TIPPY_FAR_OP_FETCH_LATEST, cid);

	if (known)
		tippy_image_store(tippy_known_tuple(known), RelationGetRelid(rel), slot);
	tippy_leave_scratch(caller);
	return known != NULL;
}

static bool
knows_outcome(TippyKnownRow *known, LockTupleMode mode, CommandId cid)
{
	if (known == NULL)
		return false;
	return known->superseded_by != InvalidCommandId ? known->superseded_by >= cid :
													  tippy_known_lock(known) >= (int) mode;
}

TM_Result
tippy_far_lock(Relation rel, ItemPointer far, TupleTableSlot *slot, CommandId cid, LockTupleMode mode,
			   LockWaitPolicy wait_policy, uint8 flags, TM_FailureData *failure)
{
	MemoryContext caller = tippy_enter_scratch();
	TippyKnownRow *known = tippy_is_provisional_tid(far) ? NULL : find_current(rel, far);
	TippyNodeId node = tippy_far_node(far);
	TM_Result result;

	if (knows_outcome(known, mode, cid))
	{
		*failure = (TM_FailureData){.ctid = *far, .cmax = known->superseded_by};
		result = known->superseded_by != InvalidCommandId ? TM_SelfModified : TM_Ok;
	}
	else
	{
		StringInfoData request;
		StringInfoData reply;

		begin_request(&request, node, cid);
		put_table(&request, RelationGetRelid(rel));
		put_lock(&request, rel, far, mode, wait_policy, flags);
		tippy_call_finish(send_request(node, &request), &reply);
		tippy_known_trim();
		result = get_lock(&reply, rel, tippy_image_types(RelationGetDescr(rel)), node, mode, failure, &known);
	}

	/* MERGE looks at who did it. */
	if (result == TM_SelfModified)
		failure->xmax = GetCurrentTransactionId();
	if (known)
		*far = known->key.tid;
	if (known && slot)
		tippy_image_store(tippy_known_tuple(known), RelationGetRelid(rel), slot);
	tippy_leave_scratch(caller);
	return result;
}

/* The table of the lock at hand, kept open while the next is for the same. */
typedef struct OpenTable
{
	Relation rel;
	TippyWireType *types;
} OpenTable;

static void
switch_table(OpenTable *table, Oid relid)
{
	if (table->rel && RelationGetRelid(table->rel) == relid)
		return;
	if (table->rel)
		table_close(table->rel, NoLock);
	table->rel = OidIsValid(relid) ? table_open(relid, NoLock) : NULL;
	table->types = table->rel ? tippy_image_types(RelationGetDescr(table->rel)) : NULL;
}

int
tippy_far_lock_ahead(const TippyFarLock *locks, int count, CommandId cid)
{
	MemoryContext caller = tippy_enter_scratch();
	StringInfoData *messages = palloc(TIPPY_MAX_NODES * sizeof(StringInfoData));
	TippyExchange *exchanges[TIPPY_MAX_NODES];
	Oid last_tables[TIPPY_MAX_NODES] = {0};
	bool *asked = palloc(count * sizeof(bool));
	TippyNodeSet nodes = 0;
	OpenTable table = {0};
	int tried = count;

	tippy_known_begin_batch();
	for (int i = 0; i < count; i++)
	{
		TippyNodeId node = tippy_far_node(&locks[i].tid);
		TippyKnownRow *known;

		switch_table(&table, locks[i].table);
		known = find_current(table.rel, &locks[i].tid);
		asked[i] = !knows_outcome(known, locks[i].mode, cid);
		if (!asked[i])
		{
			tippy_known_keep(known);
			continue;
		}
		if (!(nodes & TIPPY_NODE_BIT(node)))
			begin_request(&messages[node], node, cid);
		nodes |= TIPPY_NODE_BIT(node);
		if (last_tables[node] != locks[i].table)
			put_table(&messages[node], last_tables[node] = locks[i].table);
		put_lock(&messages[node], table.rel, &locks[i].tid, locks[i].mode, LockWaitBlock, locks[i].flags);
	}

	foreach_node_id (node, nodes)
		exchanges[node] = send_request(node, &messages[node]);
	foreach_node_id (node, nodes)
		tippy_call_finish(exchanges[node], &messages[node]);
	tippy_known_trim();

	for (int i = 0; i < count; i++)
	{
		TippyNodeId node = tippy_far_node(&locks[i].tid);
		TM_FailureData failure;
		TippyKnownRow *known;

		if (!asked[i])
			continue;
		if (messages[node].cursor == messages[node].len)
		{
			tried = Min(tried, i);
			continue;
		}
		switch_table(&table, locks[i].table);
		if (get_lock(&messages[node], table.rel, table.types, node, locks[i].mode, &failure, &known) == TM_Ok)
			tippy_known_keep(known);
	}
	switch_table(&table, InvalidOid);
	tippy_leave_scratch(caller);
	return tried;
}
