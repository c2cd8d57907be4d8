/*
 * modify.c
 *	  Insert, update and delete rows, primary ones and copies.
 *
 * A write puts its values, then lets heap place the stub, then logs the values.
 * They are put first because a dirty snapshot can see the stub at once.  They
 * are logged last because only a write that heap accepted may be decoded; a
 * crash in between leaves a stub of an aborted transaction, which nobody reads.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/catalog.h"
#include "executor/tuptable.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/uuid.h"

#include "am/internal.h"
#include "common/identity.h"
#include "common/scratch.h"
#include "store/shard.h"

static AttrNumber
home_column(Relation rel, bool shared)
{
	return shared ? tippy_placement->home_column(rel) : tippy_home_column(rel);
}

static bool
home_names_shard(Relation rel, bool shared, HeapTuple row, TippyKey *key)
{
	AttrNumber column = home_column(rel, shared);
	bool isnull = true;
	Datum value = 0;

	if (column != InvalidAttrNumber)
		value = heap_getattr(row, column, RelationGetDescr(rel), &isnull);
	if (isnull)
		return false;
	if (shared)
		return tippy_placement->names_shard(rel, value, key);
	memcpy(key->bytes, DatumGetUUIDP(value)->data, TIPPY_KEY_LEN);
	return tippy_origin_is_local(tippy_key_origin(key));
}

/* A new identity shares its reading with the version's clock, which makes the store's key short. */
static TippyRowId
new_identity(Relation rel, bool shared, HeapTuple row, uint64 clock)
{
	TippyKey key;

	if (home_names_shard(rel, shared, row, &key))
		return (TippyRowId){key, clock};
	return shared ? tippy_placement->free_identity(clock) : (TippyRowId){tippy_key_make(tippy_my_origin, clock), 0};
}

static bool
home_changed(Relation rel, bool shared, HeapTuple old_row, HeapTuple new_row)
{
	AttrNumber column = home_column(rel, shared);

	return column != InvalidAttrNumber && tippy_column_differs(rel, column, old_row, new_row);
}

/*
 * A row keeps its identity through ALTER TABLE.  Where that has given it a home
 * it goes there, unless the table is shared: each node rewrites its own copy,
 * and they would not agree.
 */
static TippyRowId
rewritten_identity(Relation rel, bool shared, HeapTuple row, const TippyRowId *old_id, uint64 clock)
{
	TippyKey key;

	if (!shared && home_names_shard(rel, false, row, &key) && memcmp(&key, &old_id->key, sizeof(key)) != 0)
		return (TippyRowId){key, clock};
	return *old_id;
}

/* Nobody routes the rows that fill a new table.  One that belongs elsewhere would pass for a copy, and vanish. */
static void
check_stays_here(Relation rel, const TippyRowId *id)
{
	if (!tippy_placement->is_primary(&id->key))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot rewrite \"%s\" with a row whose home is on another node",
							   get_rel_name(rel->rd_rel->relrewrite)),
						errhint("Create a new tippy table, and insert the rows into it.")));
}

static void
insert_stubs(Relation rel, TippyWrite *writes, int count, CommandId cid, int options, BulkInsertState bulk)
{
	TupleDesc no_columns = CreateTemplateTupleDesc(0);
	TupleTableSlot **slots = palloc(count * sizeof(TupleTableSlot *));

	/* A slot that owns its tuple lets heap write the header and the TID in place. */
	for (int i = 0; i < count; i++)
		slots[i] = ExecStoreHeapTuple(writes[i].stub, MakeTupleTableSlot(no_columns, &TTSOpsHeapTuple), true);
	heap_multi_insert(rel, slots, count, cid, options & ~HEAP_INSERT_NO_LOGICAL, bulk);
}

/* Insert primary rows, or copies with the given identities.  A token makes it speculative. */
static void
insert_rows(Relation rel, TupleTableSlot **slots, int count, const TippyRowId *copy_id, CommandId cid, int options,
			BulkInsertState bulk, const uint32 *token)
{
	MemoryContext caller = tippy_enter_scratch();
	HeapTuple *rows = palloc(count * sizeof(HeapTuple));
	TippyWrite *writes = palloc(count * sizeof(TippyWrite));
	TippyAction action = token != NULL ? TIPPY_ACTION_SPECULATE : TIPPY_ACTION_INSERT;
	bool shared = tippy_is_shared(rel);
	bool rewriting = OidIsValid(rel->rd_rel->relrewrite);
	TippyRewrite *rewrite = rewriting ? tippy_rewrite_filling(rel) : NULL;
	uint64 bytes = 0;

	tippy_flight_begin();
	for (int i = 0; i < count; i++)
	{
		TippyVersion version = {.clock = tippy_clock_next()};

		rows[i] = ExecFetchSlotHeapTuple(slots[i], true, NULL);
		if (copy_id != NULL)
			version.id = copy_id[i];
		else if (rewrite != NULL)
			version.id = rewritten_identity(rel, shared, rows[i], &rewrite->current, version.clock);
		else
			version.id = new_identity(rel, shared, rows[i], version.clock);
		if (shared && copy_id == NULL && !rewriting)
			tippy_placement->before_write(rel, &version.id, NULL, slots[i]);
		else if (shared && copy_id == NULL && rewrite == NULL)
			check_stays_here(rel, &version.id);
		tippy_row_encode(rel, &version, rows[i], NULL, &writes[i]);
	}

	tippy_put_writes(writes, count);
	if (count > 1)
		insert_stubs(rel, writes, count, cid, options, bulk);
	else
	{
		if (token != NULL)
			HeapTupleHeaderSetSpeculativeToken(writes->stub->t_data, *token);
		heap_insert(rel, writes->stub, cid,
					options | HEAP_INSERT_NO_LOGICAL | (token != NULL ? HEAP_INSERT_SPECULATIVE : 0), bulk);
	}
	tippy_log_inserts(rel, (options & TABLE_INSERT_NO_LOGICAL) ? TIPPY_ACTION_NONE : action, writes, count,
					  shared || copy_id != NULL);
	tippy_flight_end();

	for (int i = 0; i < count; i++)
	{
		tippy_slot_written(slots[i], rel, rows[i], &writes[i]);
		tippy_debt_written(rel, &writes[i], true);
		bytes += writes[i].bytes;
	}
	if (copy_id == NULL && rewrite == NULL && !RelationUsesLocalBuffers(rel))
		tippy_shard_count_bytes(bytes);
	tippy_leave_scratch(caller);
}

static void
insert_row(Relation rel, TupleTableSlot *slot, CommandId cid, int options, BulkInsertState bulk)
{
	insert_rows(rel, &slot, 1, NULL, cid, options, bulk, NULL);
}

static void
insert_many(Relation rel, TupleTableSlot **slots, int count, CommandId cid, int options, BulkInsertState bulk)
{
	if (count > 0)
		insert_rows(rel, slots, count, NULL, cid, options, bulk, NULL);
}

static void
insert_speculative(Relation rel, TupleTableSlot *slot, CommandId cid, int options, BulkInsertState bulk, uint32 token)
{
	insert_rows(rel, &slot, 1, NULL, cid, options, bulk, &token);
}

static void
complete_speculative(Relation rel, TupleTableSlot *slot, uint32 token, bool succeeded)
{
	if (succeeded)
		heap_finish_speculative(rel, &slot->tts_tid);
	else
		heap_abort_speculative(rel, &slot->tts_tid);
}

/* The caller's snapshot, or its lock on the row, keeps the version there. */
static TupleTableSlot *
fetch_old(Relation rel, ItemPointer tid)
{
	TupleTableSlot *old = MakeSingleTupleTableSlot(RelationGetDescr(rel), &TippySlotOps);

	if (!tippy_fetch_version(rel, tid, SnapshotAny, false, old))
		elog(ERROR, "row (%u,%u) of table \"%s\" is gone", ItemPointerGetBlockNumber(tid),
			 ItemPointerGetOffsetNumber(tid), RelationGetRelationName(rel));
	return old;
}

/* Update a primary row, or a copy to the given identity. */
static TM_Result
replace_row(Relation rel, ItemPointer tid, TupleTableSlot *slot, const TippyRowId *copy_id, CommandId cid,
			Snapshot crosscheck, bool wait, TM_FailureData *failure, LockTupleMode *lockmode,
			TU_UpdateIndexes *update_indexes)
{
	MemoryContext caller = tippy_enter_scratch();
	bool shared = tippy_is_shared(rel);
	TupleTableSlot *old = fetch_old(rel, tid);
	HeapTuple old_row = ExecFetchSlotHeapTuple(old, true, NULL);
	HeapTuple row = ExecFetchSlotHeapTuple(slot, true, NULL);
	const TippyRowId *old_id = &tippy_slot_version(old)->id;
	TippyVersion version = {.id = copy_id != NULL ? *copy_id : *old_id};
	TippyWrite write;
	TM_Result result;

	tippy_flight_begin();
	version.clock = tippy_clock_next();
	if (copy_id == NULL && home_changed(rel, shared, old_row, row))
		version.id = new_identity(rel, shared, row, version.clock);
	if (copy_id == NULL && shared)
		tippy_placement->before_write(rel, &version.id, old, slot);

	tippy_row_encode(rel, &version, row, tippy_same_row(&version.id, old_id) ? old_row : NULL, &write);
	tippy_put_writes(&write, 1);
	result = tippy_stub_update(rel, &old->tts_tid, old_row, row, write.stub, cid, crosscheck, wait, failure, lockmode,
							   update_indexes);
	if (result == TM_Ok)
	{
		tippy_log_update(rel, old, row, &write, shared || copy_id != NULL);
		tippy_slot_written(slot, rel, row, &write);
		tippy_debt_replaced(rel, old_row, tippy_same_row(&version.id, old_id) ? row : NULL);
	}
	tippy_debt_written(rel, &write, result == TM_Ok);
	tippy_flight_end();

	ExecDropSingleTupleTableSlot(old);
	tippy_leave_scratch(caller);
	return result;
}

static TM_Result
update_row(Relation rel, ItemPointer tid, TupleTableSlot *slot, CommandId cid, Snapshot snapshot, Snapshot crosscheck,
		   bool wait, TM_FailureData *failure, LockTupleMode *lockmode, TU_UpdateIndexes *update_indexes)
{
	return replace_row(rel, tid, slot, NULL, cid, crosscheck, wait, failure, lockmode, update_indexes);
}

static TM_Result
remove_row(Relation rel, ItemPointer tid, bool announce, CommandId cid, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure, bool changing_partition)
{
	bool has_large = tippy_stub_has_large(rel, tid);
	MemoryContext caller;
	TupleTableSlot *old;
	TM_Result result;

	if (!announce && !has_large && !RelationIsLogicallyLogged(rel))
		return tippy_stub_delete(rel, tid, cid, crosscheck, wait, failure, changing_partition);

	caller = tippy_enter_scratch();
	old = fetch_old(rel, tid);
	if (announce)
		tippy_placement->before_write(rel, &tippy_slot_version(old)->id, old, NULL);
	result = tippy_stub_delete(rel, tid, cid, crosscheck, wait, failure, changing_partition);
	if (result == TM_Ok)
		tippy_log_delete(rel, old);
	if (result == TM_Ok && has_large)
		tippy_debt_replaced(rel, ExecFetchSlotHeapTuple(old, false, NULL), NULL);
	ExecDropSingleTupleTableSlot(old);
	tippy_leave_scratch(caller);
	return result;
}

static TM_Result
delete_row(Relation rel, ItemPointer tid, CommandId cid, Snapshot snapshot, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure, bool changing_partition)
{
	return remove_row(rel, tid, tippy_is_shared(rel), cid, crosscheck, wait, failure, changing_partition);
}

static void
check_copy_written(Relation rel, TM_Result result)
{
	if (result == TM_SelfModified)
		elog(ERROR, "copy in table \"%s\" was already changed by this command", RelationGetRelationName(rel));
	if (result != TM_Ok)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("copy in table \"%s\" was changed concurrently", RelationGetRelationName(rel))));
}

void
tippy_copy_insert_many(Relation rel, const TippyRowId *ids, uint64 clock, TupleTableSlot **rows, int count)
{
	tippy_clock_advance(clock);
	insert_rows(rel, rows, count, ids, GetCurrentCommandId(true), 0, NULL, NULL);
	for (int i = 0; i < count; i++)
		tippy_locator_remember(rel, &ids[i], &rows[i]->tts_tid);
}

void
tippy_copy_insert(Relation rel, const TippyRowId *id, uint64 clock, TupleTableSlot *row)
{
	tippy_copy_insert_many(rel, id, clock, &row, 1);
}

void
tippy_copy_update(Relation rel, TupleTableSlot *old, const TippyRowId *id, uint64 clock, TupleTableSlot *row,
				  bool *update_indexes)
{
	TU_UpdateIndexes indexes;
	TM_FailureData failure;
	LockTupleMode lockmode;

	tippy_clock_advance(clock);
	check_copy_written(rel, replace_row(rel, &old->tts_tid, row, id, GetCurrentCommandId(true), InvalidSnapshot, true,
										&failure, &lockmode, &indexes));
	*update_indexes = indexes != TU_None;
	tippy_locator_remember(rel, id, &row->tts_tid);
}

void
tippy_copy_delete(Relation rel, TupleTableSlot *old)
{
	TM_FailureData failure;

	check_copy_written(
		rel, remove_row(rel, &old->tts_tid, false, GetCurrentCommandId(true), InvalidSnapshot, true, &failure, false));
}

void
tippy_modify_callbacks(TableAmRoutine *routine)
{
	routine->tuple_insert = insert_row;
	routine->multi_insert = insert_many;
	routine->tuple_insert_speculative = insert_speculative;
	routine->tuple_complete_speculative = complete_speculative;
	routine->tuple_update = update_row;
	routine->tuple_delete = delete_row;
}
