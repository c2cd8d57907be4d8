/*
 * internal.h
 *	  What the files of the access method share.
 *
 * A row version is a stub in the relation's pages, which heap's code keeps
 * visible or not, and an immutable value in the store, which the stub names.
 * docs/tables.md has the overview.
 */
#ifndef TIPPY_AM_INTERNAL_H
#define TIPPY_AM_INTERNAL_H

#include "access/heapam.h"
#include "access/htup_details.h"
#include "nodes/execnodes.h"
#include "utils/rel.h"

#include "am/am.h"
#include "common/compat.h"
#include "store/store.h"

/* The kinds of value in a space.  The numbers are part of the stored format. */
typedef enum TippyKind
{
	TIPPY_KIND_ROW = 1,	   /* row.c */
	TIPPY_KIND_LARGE = 2,  /* large.c */
	TIPPY_KIND_HANDLE = 3, /* handle.c */
	TIPPY_KIND_LOCATOR = 4 /* locate.c */
} TippyKind;

/* What names one version of a row, or one large column, within a space. */
typedef struct TippyVersion
{
	TippyRowId id;
	uint64 clock;
} TippyVersion;

static inline bool
tippy_same_row(const TippyRowId *a, const TippyRowId *b)
{
	return memcmp(a, b, sizeof(TippyRowId)) == 0;
}

static inline bool
tippy_same_space(TippySpace a, TippySpace b)
{
	return a.database == b.database && a.storage == b.storage;
}

static inline TippyValueKey
tippy_version_key(TippySpace space, TippyKind kind, const TippyVersion *version)
{
	return (TippyValueKey){.space = space, .kind = kind, .row = version->id, .clock = version->clock};
}

static inline bool
tippy_is_shared(Relation rel)
{
	return tippy_placement != NULL && tippy_placement->is_shared(rel);
}

/* heap.c */
extern const TableAmRoutine *tippy_heap;

extern HeapTuple tippy_stub_form(const TippyVersion *version, bool has_large);
extern bool tippy_stub_has_large(Relation rel, ItemPointer tid);
extern bool tippy_is_stub(uint16 infomask2, uint8 hoff, Size length);
extern bool tippy_stub_parse(HeapTupleHeader stub, Size length, TippyVersion *version);
extern void tippy_stub_read(HeapTuple stub, TippyVersion *version);
extern bool tippy_stub_at(Buffer buffer, OffsetNumber offset, HeapTuple stub);
extern void tippy_stub_lend_header(HeapTupleHeader stub, ItemPointer tid, HeapTuple row);
extern TM_Result tippy_stub_update(Relation rel, ItemPointer old_tid, HeapTuple old_row, HeapTuple new_row,
								   HeapTuple stub, CommandId cid, Snapshot crosscheck, bool wait,
								   TM_FailureData *failure, LockTupleMode *lockmode, TU_UpdateIndexes *update_indexes);
extern TM_Result tippy_stub_delete(Relation rel, ItemPointer tid, CommandId cid, Snapshot crosscheck, bool wait,
								   TM_FailureData *failure, bool changing_partition);
extern bool tippy_column_is_indexed(Relation rel, AttrNumber attnum);
extern bool tippy_column_differs(Relation rel, int attnum, HeapTuple old_row, HeapTuple new_row);
extern bool tippy_columns_differ(Relation rel, const Bitmapset *columns, HeapTuple old_row, HeapTuple new_row);
extern int64 *tippy_pending_dead_rows(Relation rel);

/* Called for a version that an index should hold; "root" begins its HOT chain. */
typedef void (*TippyBuildVisitor)(ItemPointer tid, ItemPointer root, bool alive, void *arg);

extern double tippy_stub_build_scan(Relation rel, Relation index, IndexInfo *info, bool allow_sync, bool any_visible,
									bool progress, BlockNumber first, BlockNumber count, TableScanDesc scan,
									TippyBuildVisitor visitor, void *arg);

/* Called, under a pin but no lock, for each stub that a walk finds. */
typedef void (*TippyStubVisitor)(HeapTuple stub, void *arg);

extern void tippy_stub_walk(Relation rel, Snapshot snapshot, BufferAccessStrategy strategy, bool prune,
							TippyStubVisitor visitor, void *arg);

/* space.c */
extern TippySpace tippy_space_of_file(const RelFileLocator *file, ProcNumber backend);
extern TippySpace tippy_space_of(Relation rel);
extern bool tippy_space_is_temporary(TippySpace space);
extern bool tippy_space_has_pages(TippySpace space, Oid default_tablespace);
extern void tippy_space_check_new(Relation rel, const RelFileLocator *file);
extern TippyStoreScan *tippy_space_scan(TippySpace space, TippyKind kind, const TippyRowId *id, bool with_data);
extern void tippy_space_copy(TippySpace from, TippySpace to, bool logged);
extern bool tippy_space_try_lock_sweep(Oid database);
extern void tippy_space_unlock_sweep(Oid database);
extern void tippy_space_clone_database(Oid database);

/* flight.c */
extern void tippy_flight_init(void);
extern void tippy_flight_begin(void);
extern void tippy_flight_end(void);
extern uint64 tippy_flight_watermark(void);

/* handle.c */
extern void tippy_handle_init(void);
extern uint32 tippy_handle_new(TippySpace space);
extern TippyVersion tippy_handle_version(uint32 handle, uint64 clock);
extern TippyValueKey tippy_handle_key(TippySpace space, uint32 handle, uint64 clock);
extern void tippy_handle_remember(Oid toast, uint32 handle, TippySpace space, const TippyVersion *large);
extern TippyValueKey tippy_handle_resolve(Oid toast, uint32 handle);
extern void tippy_handle_report_missing(Oid toast, uint32 handle);

/* large.c */
#define TIPPY_LARGE_PART (64 * 1024)

/* A large column on its way to the store: the handle's value, then the parts. */
typedef struct TippyLarge
{
	uint32 handle;
	uint32 size;
	uint32 stored_size; /* less, if parts are packed */
	int count;
	TippyValue values[FLEXIBLE_ARRAY_MEMBER];
} TippyLarge;

extern TippyLarge *tippy_large_cut(Datum value, bool pack);
extern void tippy_large_place(Relation rel, const TippyRowId *id, TippyLarge *large, Datum *value);
extern uint32 tippy_large_part_size(uint32 size, uint32 part);
extern bool tippy_large_unpack(const TippyValue *piece, uint32 size, char *to);
extern void tippy_fetch_toast_slice(Relation toast, Oid handle, int32 size, int32 offset, int32 length,
									struct varlena *result);

/* row.c */

/* A new version, encoded but not yet stored. */
typedef struct TippyWrite
{
	TippyVersion version;
	TippyValue row;
	List *larges; /* TippyLarge; those that it shares with its predecessor are not here */
	uint64 bytes;
	HeapTuple stub;
} TippyWrite;

/* A row's reference to a large column, which has the row's identity. */
typedef struct TippyLargeRef
{
	uint64 clock;
	uint32 handle;
	uint32 size;
} TippyLargeRef;

/* The same, as the row's value holds it. */
typedef struct TippyStoredRef
{
	uint32 clock_high;
	uint32 clock_low;
	uint32 offset; /* of the TOAST pointer in the tuple */
} TippyStoredRef;

/* What tippy_row_decode_in_place() needs before a value: the tuple's headers, less the value's own. */
#define TIPPY_ROW_HEADROOM (HEAPTUPLESIZE + SizeofHeapTupleHeader - 8)

extern void tippy_row_encode(Relation rel, const TippyVersion *version, HeapTuple row, HeapTuple predecessor,
							 TippyWrite *write);
extern bool tippy_row_is_valid(const TippyValue *value);
extern Size tippy_row_length(const TippyValue *value);
extern void tippy_row_unpack(const TippyValue *value, HeapTupleHeader tuple);
extern HeapTuple tippy_row_decode(const TippyValue *value, Oid toast);
extern HeapTuple tippy_row_decode_in_place(const TippyValue *value);
extern int tippy_row_count_large(const TippyValue *value);
extern TippyLargeRef tippy_row_large(const TippyValue *value, int n);

/* fit.c */

/*
 * A column that is large before compression stays in the row only if it shrinks
 * to this, since every update writes the whole row to the WAL.
 */
#define TIPPY_INLINE_MAX 512

extern HeapTuple tippy_fit_row(Relation rel, HeapTuple tuple, HeapTuple predecessor, TippyWrite *write,
							   TippyStoredRef **refs, int *nlarge);

/* debt.c */
extern void tippy_debt_init(void);
extern void tippy_debt_replaced(Relation rel, HeapTuple old_row, HeapTuple new_row);
extern void tippy_debt_written(Relation rel, const TippyWrite *write, bool placed);

/* slot.c */
extern const TupleTableSlotOps TippySlotOps;

extern TupleTableSlot *tippy_slot_receive(TupleTableSlot *slot);
extern bool tippy_slot_accept(TupleTableSlot *slot, Relation rel, bool found, bool hide_copies);
extern TupleTableSlot *tippy_slot_stub(TupleTableSlot *slot);
extern const TippyVersion *tippy_slot_version(TupleTableSlot *slot);
extern void tippy_slot_written(TupleTableSlot *slot, Relation rel, HeapTuple row, const TippyWrite *write);

/* scan.c */
extern void tippy_scan_callbacks(TableAmRoutine *routine);
extern bool tippy_fetch_version(Relation rel, ItemPointer tid, Snapshot snapshot, bool hide_copies,
								TupleTableSlot *slot);

/* modify.c */
extern void tippy_modify_callbacks(TableAmRoutine *routine);

/* log.c */
typedef enum TippyAction
{
	TIPPY_ACTION_NONE, /* not for logical decoding */
	TIPPY_ACTION_INSERT,
	TIPPY_ACTION_SPECULATE,
	TIPPY_ACTION_UPDATE,
	TIPPY_ACTION_DELETE,
	TIPPY_ACTION_LARGE
} TippyAction;

extern void tippy_put_writes(const TippyWrite *writes, int count);
extern void tippy_log_inserts(Relation rel, TippyAction action, const TippyWrite *writes, int count, bool locate);
extern void tippy_log_update(Relation rel, TupleTableSlot *old, HeapTuple row, const TippyWrite *write, bool locate);
extern void tippy_log_delete(Relation rel, TupleTableSlot *old);

/* decode.c */
extern void tippy_decode_init(void);

/* locate.c */
extern TippyValue tippy_locator_make(TippySpace space, const TippyVersion *version, ItemPointer tid);
extern void tippy_locator_remember(Relation rel, const TippyRowId *id, ItemPointer tid);

/* build.c */
extern void tippy_build_callbacks(TableAmRoutine *routine);

/* tablespace.c */
extern void tippy_copy_to_file(Relation rel, const RelFileLocator *file);

/* rewrite.c */

/* An ALTER TABLE that reads a tippy table to fill another with the same rows. */
typedef struct TippyRewrite
{
	Oid target;
	TippySpace source;
	bool keeps_copies;
	TableScanDesc scan;
	TippyRowId current; /* of the row that the scan returned last */
} TippyRewrite;

extern void tippy_rewrite_init(TableAmRoutine *routine);
extern void tippy_rewrite_note_table(Oid relid);
extern TippyRewrite *tippy_rewrite_awaiting(Relation source);
extern TippyRewrite *tippy_rewrite_of_scan(TableScanDesc scan);
extern TippyRewrite *tippy_rewrite_filling(Relation target);

/* plans.c */
extern void tippy_plans_init(TableAmRoutine *routine);

/* keyset.c */
typedef struct TippyKeySet TippyKeySet;

typedef struct TippyKeyEntry
{
	TippyVersion version;
	uint32 part;
	uint32 length;
	ItemPointerData tid;
} TippyKeyEntry;

extern TippyKeySet *tippy_keyset_create(void);
extern void tippy_keyset_add(TippyKeySet *set, const TippyKeyEntry *entry);
extern int64 tippy_keyset_count(const TippyKeySet *set);
extern void tippy_keyset_rewind(TippyKeySet *set);
extern const TippyKeyEntry *tippy_keyset_peek(TippyKeySet *set);
extern void tippy_keyset_advance(TippyKeySet *set);
extern int tippy_keyset_compare(const TippyKeyEntry *entry, const TippyValueKey *key);
extern void tippy_keyset_free(TippyKeySet *set);

/* sweep.c */
extern uint64 tippy_sweep(Relation rel, BufferAccessStrategy strategy, bool prune);

/* verify.c */
extern void tippy_verify_table(Relation rel, ReturnSetInfo *result);

/* janitor.c */
extern void tippy_janitor_init(void);
extern void tippy_janitor_sweep(void);
extern void tippy_janitor_sweep_uncataloged(void);

#endif /* TIPPY_AM_INTERNAL_H */
