/*
 * shelf.c
 *	  The relation tippy.sequence_blocks, and each backend's cache of it.
 *
 * Only the leaser writes a record here, and nobody uses a block before that has
 * committed.  So the WAL has every block before any row that relies on it, and a
 * node that starts without etcd, or from a backup, knows where its rows belong.
 *
 * Backends raise the mark themselves, in place, since the leaser may be waiting
 * for etcd.  The token's lock keeps the leaser from copying an outdated one.
 */
#include "postgres.h"

#include "access/generic_xlog.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/indexing.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "common/bookkeeping.h"
#include "common/shared.h"
#include "common/waits.h"
#include "keys/registry.h"
#include "keys/shelf.h"

#define AWAIT_TIMEOUT_MS 20000

/* PostgreSQL's advisory locks use 1 and 2. */
#define LOCK_CLASS 0x7473

/* The columns before the last, which is the record's text. */
typedef struct ShelfRow
{
	TippyToken token;
	int64 epoch; /* of the mark */
	int64 mark;
	int64 version;
} ShelfRow;

#define RECORD_COLUMN 5

typedef struct Leaser
{
	Latch *latch;
	pg_atomic_uint32 asked;
	pg_atomic_uint32 urgent;
} Leaser;

typedef struct Shelves
{
	pg_atomic_uint64 changes; /* in any database */
	ConditionVariable changed;
	Leaser leasers[TIPPY_MAX_DATABASES]; /* in the order of the databases' entries */
} Shelves;

typedef struct Cached
{
	TippyToken token;
	uint64 changes;
	TippyBlocks *blocks; /* one allocation, or NULL */
} Cached;

/* A search for one token's row. */
typedef struct Search
{
	Relation rel;
	SysScanDesc scan;
	HeapTuple tuple; /* NULL if there is none */
	ShelfRow *row;
} Search;

static Shelves *shared;
static HTAB *cache;

static Size
shelves_size(void)
{
	return sizeof(Shelves);
}

static void
start_shelves(void *memory, LWLockPadded *locks)
{
	shared = memory;
	pg_atomic_init_u64(&shared->changes, 1);
	ConditionVariableInit(&shared->changed);
	for (int i = 0; i < TIPPY_MAX_DATABASES; i++)
	{
		pg_atomic_init_u32(&shared->leasers[i].asked, 0);
		pg_atomic_init_u32(&shared->leasers[i].urgent, 0);
	}
}

void
tippy_shelf_init(void)
{
	static const TippySharedArea area = {"tippy shelves", 0, shelves_size, start_shelves};

	tippy_shared_request(&area);
}

/* Like a catalog, the shelf is read as it is now, whatever the isolation level. */
static void
begin_search(Search *search, TippyToken token)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_INT8EQ, Int64GetDatum(token));
	search->rel = table_open(tippy_own_relid("sequence_blocks"), RowExclusiveLock);
	search->scan = systable_beginscan(search->rel, tippy_own_relid("sequence_blocks_index"), true, NULL, 1, &key);
	search->tuple = systable_getnext(search->scan);
	search->row = search->tuple != NULL ? (ShelfRow *) GETSTRUCT(search->tuple) : NULL;
}

static void
end_search(Search *search)
{
	systable_endscan(search->scan);
	table_close(search->rel, RowExclusiveLock);
}

static TippyBlocks *
load(const Search *search)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy blocks", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	bool isnull;
	TippyBlocks *decoded = tippy_blocks_decode(
		TextDatumGetCString(heap_getattr(search->tuple, RECORD_COLUMN, RelationGetDescr(search->rel), &isnull)));
	Size size = decoded->count * sizeof(TippyBlock);
	TippyBlocks *kept = MemoryContextAlloc(TopMemoryContext, sizeof(TippyBlocks) + size);

	*kept = *decoded;
	kept->blocks = memcpy(kept + 1, decoded->blocks, size);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return kept;
}

const TippyBlocks *
tippy_shelf_get(TippyToken token)
{
	uint64 changes = pg_atomic_read_u64(&shared->changes);
	Cached *cached;
	Search search;
	bool found;

	if (cache == NULL)
		cache = hash_create("tippy shelf", 16, &(HASHCTL){.keysize = sizeof(TippyToken), .entrysize = sizeof(Cached)},
							HASH_ELEM | HASH_BLOBS);
	cached = hash_search(cache, &token, HASH_ENTER, &found);
	if (!found)
		*cached = (Cached){token};
	if (likely(cached->changes == changes))
		return cached->blocks;

	begin_search(&search, token);
	if (search.row == NULL || cached->blocks == NULL || cached->blocks->version != search.row->version)
	{
		TippyBlocks *blocks = search.row != NULL ? load(&search) : NULL;

		if (cached->blocks != NULL)
			pfree(cached->blocks);
		cached->blocks = blocks;
	}
	end_search(&search);
	cached->changes = changes;
	return cached->blocks;
}

static Leaser *
my_leaser(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL ? &shared->leasers[database - tippy_cluster_shared->databases] : NULL;
}

void
tippy_shelf_ask(bool urgent)
{
	Leaser *leaser = my_leaser();
	Latch *latch = leaser != NULL ? leaser->latch : NULL;

	if (leaser != NULL)
		pg_atomic_write_u32(urgent ? &leaser->urgent : &leaser->asked, 1);
	if (latch != NULL)
		SetLatch(latch);
}

void
tippy_shelf_attend(void)
{
	Leaser *leaser = my_leaser();

	if (leaser != NULL)
		leaser->latch = MyLatch;
}

bool
tippy_shelf_take_request(bool urgent)
{
	Leaser *leaser = my_leaser();

	return leaser != NULL && pg_atomic_exchange_u32(urgent ? &leaser->urgent : &leaser->asked, 0) != 0;
}

void
tippy_shelf_announce(void)
{
	pg_atomic_fetch_add_u64(&shared->changes, 1);
	ConditionVariableBroadcast(&shared->changed);
}

const TippyBlocks *
tippy_shelf_await(TippyToken token, int64 version)
{
	int64 deadline = tippy_now_ms() + AWAIT_TIMEOUT_MS;
	const TippyBlocks *blocks;

	for (bool asked = false;; asked = true)
	{
		uint64 changes = pg_atomic_read_u64(&shared->changes);

		if ((blocks = tippy_shelf_get(token)) != NULL && blocks->version >= version)
			break;
		if (!asked)
			tippy_shelf_ask(true);

		while (pg_atomic_read_u64(&shared->changes) == changes)
			if (ConditionVariableTimedSleep(&shared->changed, tippy_ms_until(deadline),
											tippy_wait_event(TIPPY_WAIT_SEQUENCE_BLOCK)))
				ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
								errmsg("could not get the blocks of a shared sequence from etcd"),
								errhint("Check that this node reaches etcd; the server's log may say more.")));
		ConditionVariableCancelSleep();
	}

	/* We may have seen the leaser's commit before it could tell the others. */
	if (version > 0)
		tippy_shelf_announce();
	return blocks;
}

const TippyBlocks *
tippy_shelf_change(TippyToken token, TippyBlocksEdit edit, void *arg)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy lease", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	volatile int64 version = 0;

	PG_TRY();
	{
		version = tippy_lease_change(token, edit, arg)->version;
	}
	PG_CATCH();
	{
		ErrorData *error;

		MemoryContextSwitchTo(caller);
		error = CopyErrorData();

		/* A client would take this class of errors for the loss of its own connection. */
		if (error->sqlerrcode != ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION)
			PG_RE_THROW();
		FlushErrorState();
		error->sqlerrcode = ERRCODE_T_R_SERIALIZATION_FAILURE;
		error->message = pstrdup("could not reach etcd for more values of a shared sequence");
		ReThrowError(error);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return tippy_shelf_await(token, version);
}

static LOCKTAG
lock_of(TippyToken token)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) ((uint64) token >> 32), (uint32) token, LOCK_CLASS);
	return tag;
}

void
tippy_shelf_lock(TippyToken token)
{
	LOCKTAG tag = lock_of(token);
	Cached *cached;

	(void) LockAcquire(&tag, ExclusiveLock, false, false);

	/* The leaser announces a change only after it has let go of the lock. */
	if (cache != NULL && (cached = hash_search(cache, &token, HASH_FIND, NULL)) != NULL)
		cached->changes = 0;
}

void
tippy_shelf_unlock(TippyToken token)
{
	LOCKTAG tag = lock_of(token);

	LockRelease(&tag, ExclusiveLock, false);
}

int64
tippy_shelf_mark(const TippyBlocks *blocks)
{
	int64 mark = tippy_blocks_start(blocks, tippy_holder(tippy_map()->self));
	Search search;

	begin_search(&search, blocks->token);
	if (search.row != NULL && search.row->epoch == blocks->epoch)
		mark = search.row->mark;
	end_search(&search);
	return mark;
}

XLogRecPtr
tippy_overwrite(Relation rel, ItemPointer tid, const void *data, Size size)
{
	Buffer buffer = ReadBuffer(rel, ItemPointerGetBlockNumber(tid));
	GenericXLogState *record;
	HeapTupleHeader tuple;
	XLogRecPtr end;
	Page page;

	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	record = GenericXLogStart(rel);
	page = GenericXLogRegisterBuffer(record, buffer, 0);
	tuple = (HeapTupleHeader) PageGetItem(page, PageGetItemId(page, ItemPointerGetOffsetNumber(tid)));
	memcpy((char *) tuple + tuple->t_hoff, data, size);
	end = GenericXLogFinish(record);
	UnlockReleaseBuffer(buffer);
	return end;
}

void
tippy_shelf_raise_mark(const TippyBlocks *blocks, int64 mark)
{
	Search search;
	ShelfRow row;

	begin_search(&search, blocks->token);
	if (search.row == NULL)
		elog(ERROR, "the blocks of a shared sequence are gone");
	row = (ShelfRow){blocks->token, blocks->epoch, mark, search.row->version};
	XLogFlush(tippy_overwrite(search.rel, &search.tuple->t_self, &row, sizeof(row)));
	end_search(&search);
}

List *
tippy_shelf_tokens(void)
{
	Relation rel = table_open(tippy_own_relid("sequence_blocks"), AccessShareLock);
	SysScanDesc scan = systable_beginscan(rel, InvalidOid, false, NULL, 0, NULL);
	List *tokens = NIL;
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)) != NULL)
		tokens = lappend(tokens, memcpy(palloc(sizeof(TippyToken)), GETSTRUCT(tuple), sizeof(TippyToken)));
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return tokens;
}

void
tippy_shelf_put(const TippyBlocks *blocks)
{
	Datum values[] = {Int64GetDatum(blocks->token), Int64GetDatum(0), Int64GetDatum(0), Int64GetDatum(blocks->version),
					  CStringGetTextDatum(tippy_blocks_encode(blocks))};
	bool nulls[lengthof(values)] = {0};
	Search search;

	/* Both until the commit. */
	LockRelationOid(tippy_own_relid("sequence_blocks"), RowExclusiveLock);
	tippy_shelf_lock(blocks->token);
	ForceSyncCommit();

	begin_search(&search, blocks->token);
	if (search.row == NULL)
		CatalogTupleInsert(search.rel, heap_form_tuple(RelationGetDescr(search.rel), values, nulls));
	else
	{
		values[1] = Int64GetDatum(search.row->epoch);
		values[2] = Int64GetDatum(search.row->mark);
		CatalogTupleUpdate(search.rel, &search.tuple->t_self,
						   heap_form_tuple(RelationGetDescr(search.rel), values, nulls));
	}
	end_search(&search);
}

void
tippy_shelf_remove(TippyToken token)
{
	Search search;

	LockRelationOid(tippy_own_relid("sequence_blocks"), RowExclusiveLock);
	begin_search(&search, token);
	if (search.row != NULL)
		CatalogTupleDelete(search.rel, &search.tuple->t_self);
	end_search(&search);
}
