/*
 * handle.c
 *	  Give out the handles of large columns, and find what they stand for.
 *
 * A handle is what a TOAST pointer has room for: 32 bits, unique within the space.
 *
 * A backend learns which values a handle stands for when it decodes the row.  For
 * a pointer that comes from elsewhere, such as a parallel worker, there is the value
 *
 *		(space, TIPPY_KIND_HANDLE, a zero key with the handle as serial, clock)
 *
 * which holds the row's TippyRowId.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_depend.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "am/internal.h"
#include "common/shared.h"
#include "common/watch.h"

#define KNOWN_HANDLES 4096

#define BLOCK_HANDLES 256
#define BLOCK_COUNT (1 << 24)
#define OPEN_BLOCKS 16

/* What a handle stood for, earlier in this transaction. */
typedef struct KnownHandle
{
	uint64 generation;
	Oid toast;
	uint32 handle;
	TippySpace space;
	TippyVersion large;
} KnownHandle;

/*
 * A run of handles that is this backend's to give out, apart from those that
 * the space uses already.  Runs are dealt from a shared counter, so nobody else
 * gets this one until the counter has gone round.
 */
typedef struct HandleBlock
{
	TippySpace space;
	uint64 number;
	int next;
	bool used[BLOCK_HANDLES];
} HandleBlock;

typedef struct BlockCounter
{
	pg_atomic_uint64 next;
	pg_atomic_uint64 drained; /* what "next" was before the write buffer was last drained */
} BlockCounter;

static BlockCounter *counter;
static HandleBlock open_blocks[OPEN_BLOCKS];
static KnownHandle *known_handles;
static uint64 generation = 1;
static TippyWatch watch;

TippyVersion
tippy_handle_version(uint32 handle, uint64 clock)
{
	return (TippyVersion){.id.serial = handle, .clock = clock};
}

TippyValueKey
tippy_handle_key(TippySpace space, uint32 handle, uint64 clock)
{
	TippyVersion version = tippy_handle_version(handle, clock);

	return tippy_version_key(space, TIPPY_KIND_HANDLE, &version);
}

static uint32
first_handle(const HandleBlock *block)
{
	return (uint32) (block->number % BLOCK_COUNT) * BLOCK_HANDLES;
}

/*
 * Take the block that is "skip" beyond the next one.
 *
 * Its handles that are in use have left the write buffer.  Those that were
 * replayed or copied were drained then.  The others were given out at least half
 * a round of the counter ago, and we drain once in each quarter.
 */
static void
open_block(HandleBlock *block, TippySpace space, uint64 skip)
{
	HandleBlock fresh = {.space = space, .number = pg_atomic_fetch_add_u64(&counter->next, (int64) skip + 1) + skip};
	uint32 first = first_handle(&fresh);
	TippyValueKey from = tippy_handle_key(space, first, 0);
	TippyValueKey to = tippy_handle_key(space, first + BLOCK_HANDLES - 1, PG_UINT64_MAX);
	TippyStoreScan *scan;
	const TippyValue *value;

	if (fresh.number > pg_atomic_read_u64(&counter->drained) + BLOCK_COUNT / 4)
	{
		tippy_store_drain();
		pg_atomic_write_u64(&counter->drained, fresh.number);
	}
	scan = tippy_store_glance_begin(&from, &to);
	while ((value = tippy_store_scan_next(scan)) != NULL)
		fresh.used[value->key.row.serial - first] = true;
	tippy_store_scan_end(scan);
	*block = fresh;
}

uint32
tippy_handle_new(TippySpace space)
{
	HandleBlock *block = &open_blocks[space.storage % OPEN_BLOCKS];

	if (!tippy_same_space(block->space, space) || pg_atomic_read_u64(&counter->next) - block->number > BLOCK_COUNT / 2)
		open_block(block, space, 0);

	/* Leave a crowded stretch in growing strides. */
	for (uint64 skip = 0;; skip = Min(skip * 2 + 1, BLOCK_COUNT / 256))
	{
		while (block->next < BLOCK_HANDLES)
			if (!block->used[block->next++])
				return first_handle(block) + block->next - 1;
		CHECK_FOR_INTERRUPTS();
		open_block(block, space, skip);
	}
}

static KnownHandle *
known_handle(uint32 handle)
{
	if (known_handles == NULL)
		known_handles = MemoryContextAllocZero(TopMemoryContext, KNOWN_HANDLES * sizeof(KnownHandle));
	return &known_handles[handle % KNOWN_HANDLES];
}

void
tippy_handle_remember(Oid toast, uint32 handle, TippySpace space, const TippyVersion *large)
{
	tippy_watch_arm(watch);
	*known_handle(handle) = (KnownHandle){generation, toast, handle, space, *large};
}

/* The table that a TOAST relation belongs to, or InvalidOid. */
static Oid
owner_of(Oid toast)
{
	Relation depend = table_open(DependRelationId, AccessShareLock);
	Oid owner = InvalidOid;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(RelationRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(toast));
	scan = systable_beginscan(depend, DependDependerIndexId, true, NULL, lengthof(keys), keys);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT(tuple);

		if (dependency->refclassid == RelationRelationId && dependency->deptype == DEPENDENCY_INTERNAL)
			owner = dependency->refobjid;
	}
	systable_endscan(scan);
	table_close(depend, AccessShareLock);
	return owner;
}

void
tippy_handle_report_missing(Oid toast, uint32 handle)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("large value %u of table \"%s\" is missing from LevelDB", handle, get_rel_name(owner_of(toast))),
			 errhint("tippy.verify() lists the damage.  Restore the server from a backup.")));
}

static void
look_up_handle(Oid toast, uint32 handle)
{
	Relation rel = table_open(owner_of(toast), AccessShareLock);
	TippySpace space = tippy_space_of(rel);
	TippyValueKey from = tippy_handle_key(space, handle, 0);
	TippyValueKey to = tippy_handle_key(space, handle, PG_UINT64_MAX);
	TippyStoreScan *scan = tippy_store_scan_begin(&from, &to, true);
	const TippyValue *value = tippy_store_scan_next(scan);
	TippyVersion large = {0};

	if (value == NULL || value->length != sizeof(TippyRowId))
		tippy_handle_report_missing(toast, handle);
	else
	{
		memcpy(&large.id, value->data, sizeof(TippyRowId));
		large.clock = value->key.clock;
	}
	tippy_store_scan_end(scan);
	table_close(rel, AccessShareLock);
	tippy_handle_remember(toast, handle, space, &large);
}

/* The key of the first part of the column that a TOAST pointer stands for. */
TippyValueKey
tippy_handle_resolve(Oid toast, uint32 handle)
{
	KnownHandle *known = known_handle(handle);

	if (known->generation != generation || known->toast != toast || known->handle != handle)
		look_up_handle(toast, handle);
	return tippy_version_key(known->space, TIPPY_KIND_LARGE, &known->large);
}

/* Once no snapshot of ours protects a value, its handle may be swept and given to another. */
static void
forget_at_end(XactEvent event)
{
	generation++;
}

static void
forget_at_subabort(SubXactEvent event, SubTransactionId subid, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		generation++;
}

static Size
counter_size(void)
{
	return sizeof(BlockCounter);
}

static void
start_counter(void *memory, LWLockPadded *locks)
{
	uint32 first = pg_prng_uint32(&pg_global_prng_state);

	counter = memory;
	pg_atomic_init_u64(&counter->next, first);
	pg_atomic_init_u64(&counter->drained, first);
}

void
tippy_handle_init(void)
{
	static const TippySharedArea area = {"tippy handles", 0, counter_size, start_counter};

	tippy_shared_request(&area);
	tippy_watch_events(&watch, forget_at_end);
	RegisterSubXactCallback(forget_at_subabort, NULL);
}
