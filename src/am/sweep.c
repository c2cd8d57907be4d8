/*
 * sweep.c
 *	  Remove the values of a table that no stub refers to any more.
 *
 * Pruning removes stubs without telling us, so we mark and sweep: take the
 * watermark, collect the stubs, and delete each older row that has none.
 *
 * A large column stays while any remaining row refers to it.  That includes
 * rows above the watermark, whose stubs we may have missed.  A row that is put
 * too late even for our walk through the store shares only columns of its
 * predecessor, which was still alive then, and so is one that we keep.  Another
 * sweep could take that predecessor from under our walk, which is why the
 * caller must hold ShareUpdateExclusiveLock.
 */
#include "postgres.h"

#include "access/heaptoast.h"
#include "commands/vacuum.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/internal.h"
#include "common/progress.h"

/* Each call flushes the WAL. */
#define DELETES_PER_CALL 16384

typedef struct Sweep
{
	Oid relid;
	TippySpace space;
	bool logged;
	uint64 watermark;
	uint64 began; /* the clock, from which the watermark may lag */
	uint64 removed;
	int64 spared; /* dead rows between the two, in autovacuum's units */

	/* What the remaining rows refer to; NULL if the space has no large columns. */
	TippyKeySet *larges;
	TippyKeySet *handles;

	int ndoomed;
	TippyValueKey doomed[DELETES_PER_CALL];
} Sweep;

static void
mark_stub(HeapTuple stub, void *arg)
{
	TippyKeyEntry entry = {0};

	tippy_stub_read(stub, &entry.version);
	tippy_keyset_add(arg, &entry);
}

static void
mark_large_columns(Sweep *sweep, const TippyValue *row, bool spared)
{
	for (int i = tippy_row_count_large(row) - 1; i >= 0; i--)
	{
		TippyLargeRef ref = tippy_row_large(row, i);

		if (spared)
			sweep->spared += (int64) (ref.size / TOAST_MAX_CHUNK_SIZE);
		tippy_keyset_add(sweep->larges, &(TippyKeyEntry){.version = {row->key.row, ref.clock}});
		tippy_keyset_add(sweep->handles, &(TippyKeyEntry){.version = tippy_handle_version(ref.handle, ref.clock)});
	}
}

/* Keys must be asked for in order.  All parts of a value go by the first. */
static bool
is_marked(TippyKeySet *marks, TippyValueKey key)
{
	const TippyKeyEntry *mark;

	key.part = 0;
	while ((mark = tippy_keyset_peek(marks)) != NULL && tippy_keyset_compare(mark, &key) < 0)
	{
		tippy_keyset_advance(marks);
		tippy_progress_advance();
	}
	return mark != NULL && tippy_keyset_compare(mark, &key) == 0;
}

static void
delete_doomed(Sweep *sweep)
{
	if (sweep->ndoomed > 0)
		tippy_store_delete(sweep->doomed, sweep->ndoomed, sweep->logged);
	sweep->removed += sweep->ndoomed;
	sweep->ndoomed = 0;
}

static void
sweep_kind(Sweep *sweep, TippyKind kind, TippyKeySet *marks)
{
	bool follow = kind == TIPPY_KIND_ROW && sweep->larges != NULL;
	TippyStoreScan *scan;
	const TippyValue *value;

	tippy_progress_begin(sweep->relid, "sweeping values", tippy_keyset_count(marks));
	tippy_keyset_rewind(marks);
	scan = tippy_space_scan(sweep->space, kind, NULL, follow);
	while ((value = tippy_store_scan_next(scan)) != NULL)
	{
		tippy_vacuum_delay_point();
		if (value->key.clock >= sweep->watermark || is_marked(marks, value->key))
		{
			bool spared = kind == TIPPY_KIND_ROW && value->key.clock < sweep->began && !is_marked(marks, value->key);

			sweep->spared += spared;
			if (follow)
				mark_large_columns(sweep, value, spared);
			continue;
		}
		sweep->doomed[sweep->ndoomed++] = value->key;
		if (sweep->ndoomed == DELETES_PER_CALL)
			delete_doomed(sweep);
	}
	tippy_store_scan_end(scan);
	delete_doomed(sweep);
	tippy_progress_end();
}

static bool
has_kind(TippySpace space, TippyKind kind)
{
	TippyStoreScan *scan = tippy_space_scan(space, kind, NULL, false);
	bool found = tippy_store_scan_next(scan) != NULL;

	tippy_store_scan_end(scan);
	return found;
}

/* Returns the number of values removed.  With "prune", dead stubs are removed first. */
uint64
tippy_sweep(Relation rel, BufferAccessStrategy strategy, bool prune)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy sweep", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Sweep *sweep = palloc0(sizeof(Sweep));
	TippyKeySet *stubs = tippy_keyset_create();
	uint64 removed;

	sweep->relid = RelationGetRelid(rel);
	sweep->space = tippy_space_of(rel);
	sweep->logged = RelationIsPermanent(rel);
	sweep->watermark = tippy_flight_watermark();
	sweep->began = tippy_clock_next();
	if (OidIsValid(rel->rd_rel->reltoastrelid) &&
		(has_kind(sweep->space, TIPPY_KIND_LARGE) || has_kind(sweep->space, TIPPY_KIND_HANDLE)))
	{
		sweep->larges = tippy_keyset_create();
		sweep->handles = tippy_keyset_create();
	}

	tippy_stub_walk(rel, SnapshotAny, strategy, prune, mark_stub, stubs);
	sweep_kind(sweep, TIPPY_KIND_ROW, stubs);
	sweep_kind(sweep, TIPPY_KIND_LOCATOR, stubs);
	tippy_keyset_free(stubs);
	if (sweep->larges != NULL)
	{
		sweep_kind(sweep, TIPPY_KIND_LARGE, sweep->larges);
		sweep_kind(sweep, TIPPY_KIND_HANDLE, sweep->handles);
		tippy_keyset_free(sweep->larges);
		tippy_keyset_free(sweep->handles);
	}

	/* Autovacuum must come back for what a slow writer, perhaps of another table, made us leave. */
	*tippy_pending_dead_rows(rel) += sweep->spared;
	removed = sweep->removed;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return removed;
}
