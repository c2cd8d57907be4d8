/*
 * state.h
 *	  The two relations in which a node keeps what its views need.
 *
 * tippy.view_queue names the rows that have changed.  tippy.view_state holds all
 * else, as entries that are found by a hash or by an identity.
 */
#ifndef TIPPY_VIEW_STATE_H
#define TIPPY_VIEW_STATE_H

#include "access/genam.h"
#include "datatype/timestamp.h"
#include "executor/tuptable.h"
#include "lib/stringinfo.h"

#include "common/key.h"

/* One of the two, open. */
typedef struct TippyBook
{
	Relation rel;
	int nindexes;
	Relation indexes[2];
	Snapshot snapshot;
} TippyBook;

/* A row of the queue: a transaction has written or removed this version of this row. */
typedef struct TippyQueued
{
	uint64 xid;
	TimestampTz written_at;
	TippyRowId id;
	Oid relid;
	ItemPointerData tid;
} TippyQueued;

extern TippyBook *tippy_queue_open(LOCKMODE mode, Snapshot snapshot);
extern void tippy_queue_insert(TippyBook *queue, const TippyQueued *change);

/* A table's changes with first <= xid < end, in that order; or those of all later tables. */
extern SysScanDesc tippy_queue_scan(TippyBook *queue, Oid relid, uint64 first, uint64 end);
extern Oid tippy_queue_next_table(TippyBook *queue, Oid after);

/*
 * The parts of a view's state, and what their entries hold:
 *
 *	part		hash			rank		id					data
 *	an input	partner, key	holder		the row's			its columns
 *	GROUPS		of the key					a number			key and aggregates
 *	VALUES + n	group's number	see extreme.c					a value of group column n, and its count
 *	BUILT		0												the definition's fingerprint
 *	CURSOR		a primary										how far its changes are in the view
 *	READER		a node											the oldest xid of ours that it may need
 *
 * The owner of TRIMMED is a table.  It holds the highest xid that has left the queue.
 * MOVED has no owner, and holds the last TippyMoveBatch of each pair of nodes.
 * Columns are stored as minimal tuples.
 */
typedef enum TippyStatePart
{
	TIPPY_PART_MOVED = -5,
	TIPPY_PART_TRIMMED,
	TIPPY_PART_READER,
	TIPPY_PART_BUILT,
	TIPPY_PART_CURSOR,
	TIPPY_PART_INPUTS,
	TIPPY_PART_GROUPS = 100,
	TIPPY_PART_VALUES
} TippyStatePart;

/* The fixed columns of a row of the state. */
typedef struct TippyEntry
{
	Oid owner;
	int32 part;
	int64 hash;
	int64 rank;
	TippyRowId id;
} TippyEntry;

extern TippyBook *tippy_state_open(LOCKMODE mode, Snapshot snapshot);

/* Insert an entry, or replace the one at "old". */
extern void tippy_state_put(TippyBook *state, ItemPointer old, const TippyEntry *entry, const void *data, Size size);
extern void tippy_state_put_row(TippyBook *state, ItemPointer old, const TippyEntry *entry, TupleTableSlot *row);

/* Scans, in order of hash and rank, for systable_getnext_ordered(). */
extern SysScanDesc tippy_state_scan_part(TippyBook *state, Oid owner, int part);
extern SysScanDesc tippy_state_scan_hash(TippyBook *state, Oid owner, int part, int64 hash);
extern SysScanDesc tippy_state_scan_id(TippyBook *state, Oid owner, int part, const TippyRowId *id);
extern Oid tippy_state_next_owner(TippyBook *state, Oid after);

/* An entry's data, as an aligned copy, or in a slot for minimal tuples that points to such a copy. */
extern StringInfo tippy_state_data(TippyBook *state, HeapTuple tuple);
extern TupleTableSlot *tippy_state_row(TippyBook *state, HeapTuple tuple, TupleTableSlot *slot);

/* Delete up to "most" of an owner's entries, from a part on.  Returns true if none is left. */
extern bool tippy_state_clear(TippyBook *state, Oid owner, int first_part, int64 most);

/* A mark is the only entry with its hash.  Reading gives NULL if it is missing; setting NULL removes it. */
extern StringInfo tippy_mark_read(TippyBook *state, Oid owner, TippyStatePart part, int64 hash);
extern void tippy_mark_set(TippyBook *state, Oid owner, TippyStatePart part, int64 hash, const void *data, Size size);

/* For marks that hold a number; 0 if it is missing. */
extern uint64 tippy_mark_number(TippyBook *state, Oid owner, TippyStatePart part, int64 hash);

/* The next row of a scan, or NULL once that has ended the scan. */
extern HeapTuple tippy_book_next(SysScanDesc scan);
extern void tippy_book_close(TippyBook *book);

#define tippy_entry_of(tuple) ((const TippyEntry *) GETSTRUCT(tuple))

#endif /* TIPPY_VIEW_STATE_H */
