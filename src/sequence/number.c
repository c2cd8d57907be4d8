/*
 * number.c
 *	  Add a serial or identity column to a shared table that has rows.
 *
 * Every node rewrites the table, and numbers what it holds from the new
 * sequence before that is shared.  So the nodes first count their rows, and each
 * begins where the one before it will end.  Copies are numbered too, and then
 * replaced by their primaries, which leaves gaps.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "common/int.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/watch.h"
#include "common/wire.h"
#include "route/xact/call.h"
#include "sequence/internal.h"

static const char *const serial_types[] = {"smallserial", "serial2", "serial", "serial4", "bigserial", "serial8"};

/* The next ALTER TABLE's, or the running one's. */
static int64 rows_before;
static int64 rows_in_all;
static SubTransactionId ordered_in;
static List *created;
static TippyWatch watch;

static bool
is_serial(const ColumnDef *column)
{
	ListCell *cell;

	for (size_t i = 0; list_length(column->typeName->names) == 1 && i < lengthof(serial_types); i++)
		if (strcmp(strVal(linitial(column->typeName->names)), serial_types[i]) == 0)
			return true;
	foreach (cell, column->constraints)
		if (lfirst_node(Constraint, cell)->contype == CONSTR_IDENTITY)
			return true;
	return false;
}

static bool
default_draws(const ColumnDef *column)
{
	ListCell *cell;

	foreach (cell, column->constraints)
		if (lfirst_node(Constraint, cell)->contype == CONSTR_DEFAULT &&
			tippy_raw_calls(lfirst_node(Constraint, cell)->raw_expr, false))
			return true;
	return false;
}

static bool
adds_column(const AlterTableStmt *command, bool (*test)(const ColumnDef *))
{
	ListCell *cell;

	foreach (cell, command->cmds)
		if (lfirst_node(AlterTableCmd, cell)->subtype == AT_AddColumn &&
			test(castNode(ColumnDef, lfirst_node(AlterTableCmd, cell)->def)))
			return true;
	return false;
}

/*
 * request := relation
 * reply   := rows:int64, copies included
 */
static void
serve_count(StringInfo request, StringInfo reply)
{
	List *tables = tippy_shared_members(tippy_wire_get_relation(request, AccessExclusiveLock));
	int64 rows = 0;
	ListCell *cell;

	foreach (cell, tables)
	{
		Relation rel = table_open(lfirst_oid(cell), AccessExclusiveLock);
		Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
		TupleTableSlot *slot = table_slot_create(rel, NULL);
		TableScanDesc scan = tippy_beginscan_all(rel, snapshot);

		for (; table_scan_getnextslot(scan, ForwardScanDirection, slot); rows++)
			CHECK_FOR_INTERRUPTS();
		table_endscan(scan);
		ExecDropSingleTupleTableSlot(slot);
		UnregisterSnapshot(snapshot);
		table_close(rel, NoLock);
	}
	pq_sendint64(reply, rows);
}

/* request := (node:int8 rows:int64)... */
static void
serve_order(StringInfo request, StringInfo reply)
{
	tippy_watch_arm(watch);
	ordered_in = GetCurrentSubTransactionId();
	for (rows_in_all = 0; request->cursor < request->len; rows_in_all += pq_getmsgint64(request))
		if (pq_getmsgbyte(request) == tippy_map()->self)
			rows_before = rows_in_all;
}

static void
divide(Oid relid, bool numbers_by_default)
{
	TippyNodeSet nodes = tippy_map()->primaries;
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);
	TippyNodeSet groups[] = {self, nodes & ~self};
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	int64 total = 0;

	initStringInfo(&request);
	tippy_wire_put_relation(&request, relid);
	tippy_call(nodes, "sequence.count", &request, replies);

	resetStringInfo(&request);
	for (size_t i = 0; i < lengthof(groups); i++)
	{
		foreach_node_id (node, groups[i])
		{
			int64 rows = pq_getmsgint64(&replies[node]);

			pq_sendint8(&request, node);
			pq_sendint64(&request, rows);
			total += rows;
		}
	}

	if (total > 0 && numbers_by_default)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot add a column whose default uses a sequence to a shared table that has rows"),
				 errhint("Add a serial or identity column; or add the column, set its default, and UPDATE it.")));
	if (total > 0)
		tippy_call(nodes, "sequence.order", &request, NULL);
}

bool
tippy_numbering_begin(const AlterTableStmt *command)
{
	bool by_default = adds_column(command, default_draws);
	Oid relid;

	if (!by_default && !adds_column(command, is_serial))
		return false;

	/* A change of a shared table has checked its privileges and taken its locks by now. */
	relid = RangeVarGetRelid(command->relation, NoLock, true);
	if (OidIsValid(relid) && !tippy_serving_peer() && tippy_shared_members(relid) != NIL)
		divide(relid, by_default);
	return rows_in_all > 0;
}

/* Leave a sequence as it would be after so many values. */
static void
skip(Oid sequence, int64 values)
{
	FormData_pg_sequence form = tippy_sequence_form(sequence);
	int64 value;

	if (values == 0)
		return;
	if (pg_mul_s64_overflow(values - 1, form.seqincrement, &value) ||
		pg_add_s64_overflow(form.seqstart, value, &value) || value < form.seqmin || value > form.seqmax)
		tippy_native_seal(sequence);
	else
		tippy_native_set(sequence, (TippyPosition){value, true});
}

void
tippy_numbering_add(const CreateSeqStmt *command)
{
	MemoryContext caller;
	Oid sequence;

	if (rows_in_all == 0)
		return;
	CommandCounterIncrement();
	sequence = RangeVarGetRelid(command->sequence, NoLock, false);
	skip(sequence, rows_before);

	caller = MemoryContextSwitchTo(TopTransactionContext);
	tippy_watch_arm(watch);
	created = lappend_oid(created, sequence);
	MemoryContextSwitchTo(caller);
}

static void
forget(void)
{
	rows_before = rows_in_all = 0;
	created = NIL;
}

void
tippy_numbering_end(void)
{
	ListCell *cell;

	CommandCounterIncrement();
	foreach (cell, created)
		skip(lfirst_oid(cell), rows_in_all);
	forget();
}

static void
at_transaction_end(XactEvent event)
{
	forget();
}

static void
at_savepoint(SubXactEvent event, SubTransactionId subtransaction, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB && subtransaction <= ordered_in)
		forget();
}

void
tippy_numbering_init(void)
{
	tippy_call_register("sequence.count", serve_count);
	tippy_call_register_internal("sequence.order", serve_order);
	tippy_watch_events(&watch, at_transaction_end);
	RegisterSubXactCallback(at_savepoint, NULL);
}
