/*
 * am.h
 *	  What the table access method offers to the layers above it.
 */
#ifndef TIPPY_AM_H
#define TIPPY_AM_H

#include "access/tableam.h"
#include "replication/reorderbuffer.h"

#include "common/key.h"

extern void tippy_am_init(void);

/* For the layers above to wrap its callbacks, while the library is preloaded. */
extern TableAmRoutine *tippy_am_routine(void);

extern bool tippy_is_tippy_table(Relation rel);

/* The first column of type tippy.key, or InvalidAttrNumber.  Cached. */
extern AttrNumber tippy_home_column(Relation rel);

/*
 * How a cluster divides a table's rows.  Without it, or for a table that is
 * not shared, every row is primary and only local origins name a shard.
 *
 * A shared table's rows that are not primary are copies.  Scans, fetches and
 * unique checks do not see copies, except with SnapshotAny.  Index builds,
 * ANALYZE, VACUUM and rewrites keep them, ALTER TABLE's included.
 */
typedef struct TippyPlacement
{
	bool (*is_shared)(Relation rel);

	/* The column whose value may decide where a row lives, or InvalidAttrNumber. */
	AttrNumber (*home_column)(Relation rel);

	/* Does this value of it, not null, decide?  Then get the row's shard key.  May wait or raise. */
	bool (*names_shard)(Relation rel, Datum value, TippyKey *key);

	/* The identity of a new row that no value places, given a fresh reading of the clock.  May raise. */
	TippyRowId (*free_identity)(uint64 clock);

	/* Called for each row of a scan: cheap, and it neither waits nor raises. */
	bool (*is_primary)(const TippyKey *key);

	/*
	 * Called before a primary row of a shared table is inserted (old is NULL),
	 * updated or deleted (row is NULL), with the identity that it will have.
	 * May wait or raise.  Not called for copies or while a table is rewritten.
	 * The current memory context lasts only as long as the write.
	 */
	void (*before_write)(Relation rel, const TippyRowId *id, TupleTableSlot *old, TupleTableSlot *row);
} TippyPlacement;

extern const TippyPlacement *tippy_placement;

/* The identity and clock of the row in a slot that the access method filled. */
extern void tippy_slot_identity(TupleTableSlot *slot, TippyRowId *id, uint64 *clock);

/* A forward scan that returns copies too.  End it with table_endscan(). */
extern TableScanDesc tippy_beginscan_all(Relation rel, Snapshot snapshot);

/*
 * Maintain copies.  A version's clock is local, so that a retried write makes
 * a new value; it is kept above the primary's, which the caller passes.  The
 * caller adds index entries, for an update only if told to.  "find" needs no
 * index and does not scan the table.
 */
extern bool tippy_copy_find(Relation rel, const TippyRowId *id, Snapshot snapshot, TupleTableSlot *slot);
extern void tippy_copy_insert(Relation rel, const TippyRowId *id, uint64 clock, TupleTableSlot *row);
extern void tippy_copy_insert_many(Relation rel, const TippyRowId *ids, uint64 clock, TupleTableSlot **rows, int count);
extern void tippy_copy_update(Relation rel, TupleTableSlot *old, const TippyRowId *id, uint64 clock,
							  TupleTableSlot *row, bool *update_indexes);
extern void tippy_copy_delete(Relation rel, TupleTableSlot *old);

/*
 * "find" finds all rows, primary ones too, that were written while their table
 * was shared.  This adds those from before; it is safe to repeat.
 */
extern void tippy_locate_rows(Relation rel);

/*
 * The identities behind an insert, update or delete that logical decoding
 * delivered for a tippy table, whatever its replica identity.  The change's
 * new tuple holds the real row; as on heap, a large value that an update left
 * alone is VARATT_IS_EXTERNAL_ONDISK.
 */
typedef struct TippyChange
{
	TippyRowId old_id; /* update and delete */
	TippyRowId new_id; /* insert and update */
	uint64 clock;
} TippyChange;

extern void tippy_decode_identity(ReorderBufferChange *change, TippyChange *identity);

#endif /* TIPPY_AM_H */
