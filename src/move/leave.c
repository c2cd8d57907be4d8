/*
 * leave.c
 *	  Find a drained node empty, and remove it.
 *
 *		from		to			once
 *		draining	empty		it has no span, and a scan of every table finds no row of its
 *		empty		closed		its removal is asked for, and no other log needs it
 *		closed		forgotten	no part of a commit can still need its verdict
 *
 * A node that is down cannot take part in a move, so it is closed at the start.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/watch.h"
#include "move/internal.h"
#include "repl/entry.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"

static void
check_table(const TippyRecords *records, Relation rel, TippyNodeId node)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *row = table_slot_create(rel, NULL);
	TableScanDesc scan = tippy_beginscan_all(rel, snapshot);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		TippyRowId id;
		uint64 clock;

		CHECK_FOR_INTERRUPTS();
		tippy_slot_identity(row, &id, &clock);
		if (tippy_row_holder(records, &id.key) == node)
			ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
							errmsg("node \"%s\" has a row of table \"%s\" outside its shards",
								   NameStr(records->map.nodes[node].name), RelationGetRelationName(rel)),
							errhint("Run tippy.verify() there, and copy the table into a new one.")));
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	UnregisterSnapshot(snapshot);
}

static void
add_duty(TippyRecords *records, TippyNodeId node, TippyDuty duty, const char *news)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);

	records->duties[duty] |= TIPPY_NODE_BIT(node);
	tippy_records_put_duties(txn, records);
	tippy_mover_write(txn);
	if (tippy_has_duty(tippy_records(), node, duty))
		ereport(LOG, (errmsg("node \"%s\" %s", NameStr(records->map.nodes[node].name), news)));
}

/* Moves find rows by their locators.  The node may now be thrown away, so look once without them. */
bool
tippy_confirm_empty(TippyRecords *records, TippyNodeId node)
{
	ListCell *cell;

	tippy_mover_begin();
	foreach (cell, tippy_shared_tables())
	{
		Relation rel = try_relation_open(lfirst_oid(cell), AccessShareLock);

		if (rel == NULL)
			continue;
		if (tippy_is_shared_table(rel))
			check_table(records, rel, node);
		relation_close(rel, AccessShareLock);
	}
	tippy_mover_commit();

	if (!tippy_still_hosts(records, node))
		return false;
	add_duty(records, node, TIPPY_DUTY_EMPTY, "is drained");
	return true;
}

/* Does another node rely on this one?  Then say which. */
static bool
is_relied_on(const TippyRecords *records, TippyNodeId node)
{
	foreach_node_id (id, records->map.admitted & ~TIPPY_NODE_BIT(node))
	{
		const TippyNode *other = &records->map.nodes[id];

		if (other->host == node || ((records->map.primaries & TIPPY_NODE_BIT(id)) &&
									((other->followers & TIPPY_NODE_BIT(node)) || other->phase != TIPPY_LOG_SERVING)))
		{
			tippy_progress_wait(
				psprintf("the shards of node \"%s\" to have their copies elsewhere", NameStr(other->name)));
			return true;
		}
	}
	return false;
}

static void
forget(TippyRecords *records, TippyNodeId node)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);
	TippyNodeSet gone = TIPPY_NODE_BIT(node);

	/* Every log is written, so that none can have come to name the node meanwhile. */
	foreach_node_id (id, records->map.admitted & ~gone)
	{
		TippyNode *other = &records->map.nodes[id];

		other->followers &= ~gone;
		other->synchronous &= ~gone;
		other->caught_up &= ~gone;
		tippy_records_put_log(txn, records, id);
	}
	tippy_records_forget_node(txn, records, node);
	tippy_etcd_delete(txn, psprintf(TIPPY_PROGRESS_PREFIX "%s", NameStr(records->map.nodes[node].name)));
	tippy_mover_write(txn);
	if (!(tippy_map()->members & gone))
		ereport(LOG, (errmsg("node \"%s\" is removed", NameStr(records->map.nodes[node].name))));
}

/* For a node that is empty.  Returns true if it has changed the records. */
bool
tippy_advance_removal(TippyRecords *records, TippyNodeId node)
{
	if (is_relied_on(records, node))
		return false;
	if (!tippy_has_duty(records, node, TIPPY_DUTY_CLOSED))
		add_duty(records, node, TIPPY_DUTY_CLOSED, "is closed for its removal");
	else if (tippy_await_transactions(records->map.primaries, records->roster, true))
		forget(records, node);
	else
		return false;
	return true;
}

/* A removal waits for the parts that are prepared, and for those that are about to be.  None may come later. */
static void
transaction_event(XactEvent event)
{
	TippyNodeId caller;

	if (event != XACT_EVENT_PRE_PREPARE || !tippy_serving_peer())
		return;
	tippy_spans_use();
	caller = tippy_session_node();
	if (!(tippy_map()->members & TIPPY_NODE_BIT(caller)) || tippy_has_duty(tippy_records(), caller, TIPPY_DUTY_CLOSED))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the calling node is being removed"),
						errhint("Try the transaction again on another node.")));
}

void
tippy_leave_init(void)
{
	tippy_watch_events(&tippy_serving_watch, transaction_event);
}
