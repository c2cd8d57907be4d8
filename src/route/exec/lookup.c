/*
 * lookup.c
 *	  Look for a unique key among one node's rows and copies.
 *
 * The request, in wire.h's terms: viewpoint, relation table, relation index, and
 * for each of its key columns the type that it is compared with, the type of the
 * value, and the value.  The reply is an int32 node.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "route/exec/lookup.h"
#include "route/xact/call.h"

typedef struct Key
{
	Oid table;
	Oid index;
	int count;
	Oid compared[INDEX_MAX_KEYS];
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
} Key;

static void
make_scan_keys(const Key *key, Relation index, ScanKey scan_keys)
{
	for (int i = 0; i < key->count; i++)
	{
		Oid equality =
			get_opfamily_member(index->rd_opfamily[i], index->rd_opcintype[i], key->compared[i], BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&scan_keys[i], key->nulls[i] ? SK_ISNULL : 0, (AttrNumber) (i + 1),
							   BTEqualStrategyNumber, key->compared[i], index->rd_indcollation[i], get_opcode(equality),
							   key->values[i]);
	}
}

/* Of the versions that a scan with one snapshot returns, take those that another sees. */
static TippyNodeId
search(const Key *key, Relation table, Relation index, Snapshot returned, Snapshot snapshot)
{
	TupleTableSlot *row = table_slot_create(table, NULL);
	IndexScanDesc scan = tippy_index_beginscan(table, index, returned, key->count);
	TippyNodeId self = tippy_map()->self;
	TippyNodeId primary = TIPPY_NO_NODE;
	ScanKeyData scan_keys[INDEX_MAX_KEYS];

	make_scan_keys(key, index, scan_keys);
	index_rescan(scan, scan_keys, key->count, NULL, 0);
	while (primary != self && index_getnext_slot(scan, BackwardScanDirection, row))
	{
		TippyRowId id;
		uint64 clock;

		tippy_slot_identity(row, &id, &clock);
		if (returned == snapshot || table_tuple_satisfies_snapshot(table, row, snapshot))
			primary = tippy_row_primary(&id.key);
	}
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(row);
	return primary;
}

/*
 * A scan that shows copies also returns every recent version of a row that changes
 * often.  So while keys turn out to be this node's, a plain scan is tried first.
 */
static TippyNodeId
find(const Key *key, Snapshot snapshot)
{
	static bool was_here;
	Relation table = table_open(key->table, AccessShareLock);
	Relation index = index_open(key->index, AccessShareLock);
	TippyNodeId primary = TIPPY_NO_NODE;
	SnapshotData not_dead;

	/* A plain scan would take predicate locks. */
	if (was_here && !IsolationIsSerializable() && IsMVCCSnapshot(snapshot))
		primary = search(key, table, index, snapshot, snapshot);
	if (primary != tippy_map()->self)
	{
		InitNonVacuumableSnapshot(not_dead, GlobalVisTestFor(table));
		primary = search(key, table, index, &not_dead, snapshot);
	}
	was_here = primary == tippy_map()->self;
	index_close(index, NoLock);
	table_close(table, NoLock);
	return primary;
}

static void
evaluate_key(TippyFetch *fetch, ExprContext *econtext, Key *key)
{
	const TippyAccess *access = fetch->access;
	ListCell *cell;

	if (fetch->key == NIL)
	{
		MemoryContext caller = MemoryContextSwitchTo(fetch->context);

		foreach (cell, access->key)
			fetch->key = lappend(fetch->key, ExecInitExprWithParams(lfirst(cell), econtext->ecxt_param_list_info));
		MemoryContextSwitchTo(caller);
	}

	*key = (Key){.table = access->table, .index = access->key_index};
	foreach (cell, fetch->key)
	{
		key->compared[key->count] = list_nth_oid(access->key_types, key->count);
		key->values[key->count] = ExecEvalExpr(lfirst(cell), econtext, &key->nulls[key->count]);
		key->count++;
	}
}

TippyNodeId
tippy_lookup_here(TippyFetch *fetch, ExprContext *econtext)
{
	MemoryContext caller = MemoryContextSwitchTo(econtext->ecxt_per_tuple_memory);
	TippyNodeId primary;
	Key key;

	evaluate_key(fetch, econtext, &key);
	primary = find(&key, fetch->query_desc->snapshot);
	MemoryContextSwitchTo(caller);
	return primary;
}

TippyExchange *
tippy_lookup_start(TippyFetch *fetch, ExprContext *econtext, TippyNodeId node)
{
	StringInfoData request;
	Key key;

	evaluate_key(fetch, econtext, &key);
	initStringInfo(&request);
	tippy_viewpoint_put(&request, &fetch->viewpoint);
	tippy_wire_put_relation(&request, key.table);
	tippy_wire_put_relation(&request, key.index);
	for (int i = 0; i < key.count; i++)
	{
		TippyWireType wire;

		tippy_wire_type(&wire, exprType(list_nth(fetch->access->key, i)), -1);
		tippy_wire_put_type(&request, key.compared[i]);
		tippy_wire_put_type(&request, wire.type);
		tippy_wire_put_value(&request, &wire, key.values[i], key.nulls[i]);
	}
	return tippy_call_start(node, "lookup", &request, NULL, 0);
}

TippyNodeId
tippy_lookup_finish(TippyExchange *exchange)
{
	StringInfoData reply;

	tippy_call_finish(exchange, &reply);
	return (TippyNodeId) pq_getmsgint(&reply, 4);
}

static void
serve_lookup(StringInfo request, StringInfo reply)
{
	StringInfoData viewpoint = tippy_viewpoint_get(request);
	Key key = {0};

	tippy_cluster_wait_open();
	key.table = tippy_wire_get_relation(request, AccessShareLock);
	key.index = tippy_wire_get_relation(request, AccessShareLock);
	for (; request->cursor < request->len && key.count < INDEX_MAX_KEYS; key.count++)
	{
		TippyWireType wire;

		key.compared[key.count] = tippy_wire_get_type(request);
		tippy_wire_type(&wire, tippy_wire_get_type(request), -1);
		key.values[key.count] = tippy_wire_get_value(request, &wire, &key.nulls[key.count]);
	}

	tippy_viewpoint_push(&viewpoint, false);
	pq_sendint32(reply, find(&key, GetActiveSnapshot()));
	PopActiveSnapshot();
}

void
tippy_lookup_init(void)
{
	tippy_call_register("lookup", serve_lookup);
}
