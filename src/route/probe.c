/*
 * probe.c
 *	  The far half of a unique check.
 *
 * A request is int8 (the statement has ON CONFLICT), then runs, each after its
 * int32 length.  A run, in wire.h's terms:
 *
 *		int8 the node that holds the new rows, relation table, relation index,
 *		and the values of one key after another
 *
 * A probe sees uncommitted rows and waits for their fate, as a local check
 * does.  Two writers of one key may so wait for each other.  The deadlock
 * detector then picks one of the probes, which concedes the key.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/index.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "repl/repl.h"
#include "route/call.h"
#include "route/deadlock.h"
#include "route/probe.h"

typedef struct Probe
{
	Relation table;
	Relation index;
	TupleTableSlot *slot;
	bool on_conflict;
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
} Probe;

TippyWireType *
tippy_probe_key_types(Relation rel, IndexInfo *info)
{
	TippyWireType *types = palloc(info->ii_NumIndexKeyAttrs * sizeof(TippyWireType));
	int expressions = 0;

	for (int i = 0; i < info->ii_NumIndexKeyAttrs; i++)
	{
		AttrNumber column = info->ii_IndexAttrNumbers[i];

		tippy_wire_type(&types[i],
						column != InvalidAttrNumber ? TupleDescAttr(RelationGetDescr(rel), column - 1)->atttypid :
													  exprType(list_nth(info->ii_Expressions, expressions++)),
						-1);
	}
	return types;
}

static void
report_duplicate(Probe *probe)
{
	const char *name = RelationGetRelationName(probe->index);
	char *key = BuildIndexValueDescription(probe->index, probe->values, probe->nulls);

	if (probe->on_conflict)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("ON CONFLICT cannot handle a conflict with a row on another node"),
						key ? errdetail("Key %s of \"%s\" already exists.", key, name) : 0,
						errhint("Put the table's first tippy.key column in the constraint, or UPDATE the row.")));
	ereport(ERROR,
			(errcode(ERRCODE_UNIQUE_VIOLATION), errmsg("duplicate key value violates unique constraint \"%s\"", name),
			 key ? errdetail("Key %s already exists.", key) : 0, errtableconstraint(probe->table, name)));
}

static void
wait_for_rival(Probe *probe, TransactionId rival)
{
	MemoryContext context = CurrentMemoryContext;

	tippy_deadlock_volunteer(true);
	PG_TRY();
	{
		XactLockTableWait(rival, NULL, NULL, XLTW_None);
	}
	PG_CATCH();
	{
		tippy_deadlock_volunteer(false);
		if (geterrcode() != ERRCODE_T_R_DEADLOCK_DETECTED)
			PG_RE_THROW();

		/* Another error follows at once, so nothing goes on without an abort. */
		MemoryContextSwitchTo(context);
		FlushErrorState();
		report_duplicate(probe);
	}
	PG_END_TRY();
	tippy_deadlock_volunteer(false);
}

static void
probe_key(Probe *probe)
{
	Relation index = probe->index;
	int count = IndexRelationGetNumberOfKeyAttributes(index);
	ScanKeyData keys[INDEX_MAX_KEYS];

	for (int i = 0; i < count; i++)
	{
		Oid type = index->rd_opcintype[i];
		Oid equality = get_opfamily_member(index->rd_opfamily[i], type, type, BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&keys[i], probe->nulls[i] ? SK_ISNULL | SK_SEARCHNULL : 0, (AttrNumber) (i + 1),
							   BTEqualStrategyNumber, InvalidOid, index->rd_indcollation[i], get_opcode(equality),
							   probe->values[i]);
	}

	for (;;)
	{
		SnapshotData dirty;
		IndexScanDesc scan;
		bool found;

		InitDirtySnapshot(dirty);
		scan = tippy_index_beginscan(probe->table, index, &dirty, count);
		index_rescan(scan, keys, count, NULL, 0);
		found = index_getnext_slot(scan, ForwardScanDirection, probe->slot);
		ExecClearTuple(probe->slot);
		index_endscan(scan);

		if (!found)
			return;
		if (!TransactionIdIsValid(dirty.xmin) && !TransactionIdIsValid(dirty.xmax))
			break;
		wait_for_rival(probe, TransactionIdIsValid(dirty.xmin) ? dirty.xmin : dirty.xmax);
	}
	tippy_repl_wait_visible();
	report_duplicate(probe);
}

static void
probe_run(StringInfo run, bool on_conflict)
{
	MemoryContext key_context = AllocSetContextCreate(CurrentMemoryContext, "tippy probe", ALLOCSET_DEFAULT_SIZES);
	Probe probe = {.on_conflict = on_conflict};
	TippyWireType *types;
	MemoryContext caller;

	probe.table = table_open(tippy_wire_get_relation(run, AccessShareLock), NoLock);
	probe.index = index_open(tippy_wire_get_relation(run, AccessShareLock), NoLock);
	probe.slot = table_slot_create(probe.table, NULL);
	types = tippy_probe_key_types(probe.table, BuildIndexInfo(probe.index));

	caller = MemoryContextSwitchTo(key_context);
	while (run->cursor < run->len)
	{
		CHECK_FOR_INTERRUPTS();
		for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(probe.index); i++)
			probe.values[i] = tippy_wire_get_value(run, &types[i], &probe.nulls[i]);
		probe_key(&probe);
		MemoryContextReset(key_context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(key_context);

	ExecDropSingleTupleTableSlot(probe.slot);
	index_close(probe.index, NoLock);
	table_close(probe.table, NoLock);
}

static void
serve_probe(StringInfo request, StringInfo reply)
{
	bool on_conflict = pq_getmsgbyte(request);

	tippy_cluster_wait_open();
	while (request->cursor < request->len)
	{
		StringInfoData run = {.len = (int) pq_getmsgint(request, 4)};

		run.data = unconstify(char *, pq_getmsgbytes(request, run.len));
		if (pq_getmsgbyte(&run) != tippy_map()->self)
			probe_run(&run, on_conflict);
	}

	/* A key may be free only through a deletion that is not yet acknowledged. */
	tippy_repl_wait_visible();
}

void
tippy_probe_init(void)
{
	tippy_call_register("probe", serve_probe);
}
