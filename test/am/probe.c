/*
 * probe.c
 *	  Reach the access method's interface from SQL, with no cluster.
 *
 * share_tables() gives the session a placement under which every permanent
 * table is shared, and keys that begin with the byte 0xCC are another node's.
 * The library is also an output plugin that prints the identities of changes.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "replication/logical.h"
#include "replication/output_plugin.h"
#include "storage/shmem.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/snapmgr.h"
#include "utils/uuid.h"

#include "am/internal.h"
#include "common/identity.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(probe_share_tables);
PG_FUNCTION_INFO_V1(probe_announced);
PG_FUNCTION_INFO_V1(probe_copy_put);
PG_FUNCTION_INFO_V1(probe_copy_delete);
PG_FUNCTION_INFO_V1(probe_copy_find);
PG_FUNCTION_INFO_V1(probe_locate_rows);
PG_FUNCTION_INFO_V1(probe_spaces);
PG_FUNCTION_INFO_V1(probe_lose_value);
PG_FUNCTION_INFO_V1(probe_skip_handles);

PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks);

/* A letter for each call of before_write. */
static char announced[256];
static int nannounced;

static bool
is_shared(Relation rel)
{
	return RelationIsPermanent(rel);
}

static bool
is_primary(const TippyKey *key)
{
	return key->bytes[0] != 0xCC;
}

static bool
names_shard(Relation rel, Datum value, TippyKey *key)
{
	memcpy(key->bytes, DatumGetPointer(value), TIPPY_KEY_LEN);
	return true;
}

static TippyRowId
free_identity(uint64 clock)
{
	return (TippyRowId){tippy_key_make(tippy_my_origin, clock), 0};
}

static void
before_write(Relation rel, const TippyRowId *id, TupleTableSlot *old, TupleTableSlot *row)
{
	if (nannounced < lengthof(announced))
		announced[nannounced++] = (char) (old == NULL ? 'i' : row == NULL ? 'd' : 'u');
}

Datum
probe_share_tables(PG_FUNCTION_ARGS)
{
	static const TippyPlacement placement = {.is_shared = is_shared,
											 .home_column = tippy_home_column,
											 .names_shard = names_shard,
											 .free_identity = free_identity,
											 .is_primary = is_primary,
											 .before_write = before_write};

	tippy_placement = &placement;
	PG_RETURN_VOID();
}

Datum
probe_announced(PG_FUNCTION_ARGS)
{
	text *result = cstring_to_text_with_len(announced, nannounced);

	nannounced = 0;
	PG_RETURN_TEXT_P(result);
}

typedef struct Target
{
	Relation rel;
	TippyRowId id;
	TupleTableSlot *slot;
	bool found;
} Target;

static Target
find_target(FunctionCallInfo fcinfo)
{
	Target target = {table_open(PG_GETARG_OID(0), RowExclusiveLock), {.serial = PG_GETARG_INT64(2)}};

	memcpy(target.id.key.bytes, PG_GETARG_UUID_P(1)->data, TIPPY_KEY_LEN);
	target.slot = table_slot_create(target.rel, NULL);
	target.found = tippy_copy_find(target.rel, &target.id, GetActiveSnapshot(), target.slot);
	return target;
}

static void
release_target(Target *target)
{
	ExecDropSingleTupleTableSlot(target->slot);
	table_close(target->rel, NoLock);
}

static void
add_index_entries(Relation rel, TupleTableSlot *row)
{
	EState *estate = CreateExecutorState();
	ListCell *cell;

	GetPerTupleExprContext(estate)->ecxt_scantuple = row;
	foreach (cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);
		IndexInfo *info = BuildIndexInfo(index);
		Datum values[INDEX_MAX_KEYS];
		bool isnull[INDEX_MAX_KEYS];

		if (info->ii_ReadyForInserts)
		{
			FormIndexDatum(info, row, estate, values, isnull);
			index_insert(index, values, isnull, &row->tts_tid, rel, UNIQUE_CHECK_NO, false, info);
		}
		index_close(index, NoLock);
	}
	FreeExecutorState(estate);
}

Datum
probe_copy_put(PG_FUNCTION_ARGS)
{
	Target target = find_target(fcinfo);
	TupleTableSlot *row = MakeSingleTupleTableSlot(RelationGetDescr(target.rel), &TTSOpsVirtual);
	bool update_indexes = true;

	ExecStoreHeapTupleDatum(PointerGetDatum(PG_GETARG_HEAPTUPLEHEADER(3)), row);
	if (target.found)
		tippy_copy_update(target.rel, target.slot, &target.id, 1, row, &update_indexes);
	else
		tippy_copy_insert(target.rel, &target.id, 1, row);
	if (update_indexes)
		add_index_entries(target.rel, row);
	ExecDropSingleTupleTableSlot(row);
	release_target(&target);
	PG_RETURN_VOID();
}

Datum
probe_copy_delete(PG_FUNCTION_ARGS)
{
	Target target = find_target(fcinfo);

	if (target.found)
		tippy_copy_delete(target.rel, target.slot);
	release_target(&target);
	PG_RETURN_BOOL(target.found);
}

Datum
probe_copy_find(PG_FUNCTION_ARGS)
{
	Target target = find_target(fcinfo);
	ItemPointer tid = palloc(sizeof(ItemPointerData));

	*tid = target.slot->tts_tid;
	release_target(&target);
	fcinfo->isnull = !target.found;
	PG_RETURN_POINTER(tid);
}

Datum
probe_locate_rows(PG_FUNCTION_ARGS)
{
	Relation rel = table_open(PG_GETARG_OID(0), AccessShareLock);

	tippy_locate_rows(rel);
	table_close(rel, AccessShareLock);
	PG_RETURN_VOID();
}

/* How many of a database's spaces hold a value? */
Datum
probe_spaces(PG_FUNCTION_ARGS)
{
	int count;
	TippySpace *spaces = tippy_store_spaces(&count);
	int result = 0;

	for (int i = 0; i < count; i++)
		result += spaces[i].database == PG_GETARG_OID(0);
	PG_RETURN_INT32(result);
}

/* Delete a table's first value of some kind from under it. */
Datum
probe_lose_value(PG_FUNCTION_ARGS)
{
	Relation rel = table_open(PG_GETARG_OID(0), AccessShareLock);
	TippyStoreScan *scan = tippy_space_scan(tippy_space_of(rel), PG_GETARG_INT32(1), NULL, false);
	const TippyValue *value = tippy_store_scan_next(scan);

	if (value != NULL)
		tippy_store_delete(&value->key, 1, true);
	tippy_store_scan_end(scan);
	table_close(rel, AccessShareLock);
	PG_RETURN_VOID();
}

/* Advance the counter of blocks of handles, which is the first of two words. */
Datum
probe_skip_handles(PG_FUNCTION_ARGS)
{
	bool found;

	pg_atomic_fetch_add_u64(ShmemInitStruct("tippy handles", 2 * sizeof(pg_atomic_uint64), &found), PG_GETARG_INT64(0));
	PG_RETURN_VOID();
}

static void
ignore_begin(LogicalDecodingContext *context, ReorderBufferTXN *txn)
{
}

static void
ignore_commit(LogicalDecodingContext *context, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
}

static void
start_decoding(LogicalDecodingContext *context, OutputPluginOptions *options, bool is_init)
{
	options->output_type = OUTPUT_PLUGIN_TEXTUAL_OUTPUT;
}

static void
print_identity(StringInfo out, const TippyRowId *id)
{
	appendStringInfo(out, " %s/" UINT64_FORMAT,
					 DatumGetCString(DirectFunctionCall1(uuid_out, PointerGetDatum(&id->key))), id->serial);
}

static void
print_change(LogicalDecodingContext *context, ReorderBufferTXN *txn, Relation rel, ReorderBufferChange *change)
{
	TippyChange identity;

	tippy_decode_identity(change, &identity);
	OutputPluginPrepareWrite(context, true);
	appendStringInfo(context->out, UINT64_FORMAT, identity.clock);
	if (change->action != REORDER_BUFFER_CHANGE_INSERT)
		print_identity(context->out, &identity.old_id);
	appendStringInfoString(context->out, " ->");
	if (change->action != REORDER_BUFFER_CHANGE_DELETE)
		print_identity(context->out, &identity.new_id);
	OutputPluginWrite(context, true);
}

void
_PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
	callbacks->startup_cb = start_decoding;
	callbacks->begin_cb = ignore_begin;
	callbacks->change_cb = print_change;
	callbacks->commit_cb = ignore_commit;
}
