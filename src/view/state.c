/*
 * state.c
 *	  Read and write the queue and the state, with heap's functions.
 *
 * Their columns are in the order of TippyQueued and TippyEntry, and never null.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "common/bookkeeping.h"
#include "common/compat.h"
#include "view/state.h"

enum
{
	QUEUE_XID = 1,
	QUEUE_RELID = 5,
	QUEUE_COLUMNS = 6
};

enum
{
	STATE_OWNER = 1,
	STATE_PART,
	STATE_HASH,
	STATE_RANK,
	STATE_KEY,
	STATE_SERIAL,
	STATE_DATA,
	STATE_COLUMNS = STATE_DATA
};

enum
{
	BY_HASH,
	BY_ID
};

static Oid
find_relation(const char *name)
{
	Oid relid = tippy_own_relid(name);

	if (!OidIsValid(relid))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("relation \"tippy.%s\" does not exist", name)));
	return relid;
}

static TippyBook *
open_book(const char *const *names, int nindexes, LOCKMODE mode, Snapshot snapshot)
{
	TippyBook *book = palloc(sizeof(TippyBook));

	book->rel = table_open(find_relation(names[0]), mode);
	book->nindexes = nindexes;
	for (int i = 0; i < nindexes; i++)
		book->indexes[i] = index_open(find_relation(names[i + 1]), mode);
	book->snapshot = snapshot;
	return book;
}

void
tippy_book_close(TippyBook *book)
{
	for (int i = 0; i < book->nindexes; i++)
		index_close(book->indexes[i], NoLock);
	table_close(book->rel, NoLock);
	pfree(book);
}

HeapTuple
tippy_book_next(SysScanDesc scan)
{
	HeapTuple tuple = systable_getnext_ordered(scan, ForwardScanDirection);

	CHECK_FOR_INTERRUPTS();
	if (!HeapTupleIsValid(tuple))
		systable_endscan_ordered(scan);
	return tuple;
}

static void
write_row(TippyBook *book, ItemPointer old, Datum *values)
{
	bool isnull[INDEX_MAX_KEYS] = {0};
	HeapTuple tuple = heap_form_tuple(RelationGetDescr(book->rel), values, isnull);

	if (old != NULL)
		tippy_simple_heap_update(book->rel, old, tuple);
	else
		heap_insert(book->rel, tuple, GetCurrentCommandId(true), HEAP_INSERT_NO_LOGICAL, NULL);

	for (int i = 0; i < book->nindexes && !HeapTupleIsHeapOnly(tuple); i++)
	{
		Form_pg_index index = book->indexes[i]->rd_index;
		Datum keys[INDEX_MAX_KEYS];

		for (int key = 0; key < index->indnatts; key++)
			keys[key] = values[index->indkey.values[key] - 1];
		(void) index_insert(book->indexes[i], keys, isnull, &tuple->t_self, book->rel, UNIQUE_CHECK_NO, false, NULL);
	}
	heap_freetuple(tuple);
}

/* The lowest value above "after" of the column that leads the first index, or InvalidOid. */
static Oid
next_oid(TippyBook *book, AttrNumber column, Oid after)
{
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool isnull;
	Oid next;

	ScanKeyInit(&key, column, BTGreaterStrategyNumber, F_OIDGT, ObjectIdGetDatum(after));
	scan = systable_beginscan_ordered(book->rel, book->indexes[0], book->snapshot, 1, &key);
	if ((tuple = tippy_book_next(scan)) == NULL)
		return InvalidOid;
	next = DatumGetObjectId(heap_getattr(tuple, column, RelationGetDescr(book->rel), &isnull));
	systable_endscan_ordered(scan);
	return next;
}

TippyBook *
tippy_queue_open(LOCKMODE mode, Snapshot snapshot)
{
	static const char *const names[] = {"view_queue", "view_queue_by_xid"};

	return open_book(names, 1, mode, snapshot);
}

void
tippy_queue_insert(TippyBook *queue, const TippyQueued *change)
{
	Datum values[QUEUE_COLUMNS] = {UInt64GetDatum(change->xid),		 Int64GetDatum(change->written_at),
								   PointerGetDatum(&change->id.key), UInt64GetDatum(change->id.serial),
								   ObjectIdGetDatum(change->relid),	 PointerGetDatum(&change->tid)};

	write_row(queue, NULL, values);
}

SysScanDesc
tippy_queue_scan(TippyBook *queue, Oid relid, uint64 first, uint64 end)
{
	ScanKeyData keys[3];

	ScanKeyInit(&keys[0], QUEUE_RELID, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(relid));
	ScanKeyInit(&keys[1], QUEUE_XID, BTGreaterEqualStrategyNumber, F_INT8GE, UInt64GetDatum(first));
	ScanKeyInit(&keys[2], QUEUE_XID, BTLessStrategyNumber, F_INT8LT, UInt64GetDatum(end));
	return systable_beginscan_ordered(queue->rel, queue->indexes[0], queue->snapshot, lengthof(keys), keys);
}

Oid
tippy_queue_next_table(TippyBook *queue, Oid after)
{
	return next_oid(queue, QUEUE_RELID, after);
}

TippyBook *
tippy_state_open(LOCKMODE mode, Snapshot snapshot)
{
	static const char *const names[] = {"view_state", "view_state_by_hash", "view_state_by_id"};

	return open_book(names, 2, mode, snapshot);
}

void
tippy_state_put(TippyBook *state, ItemPointer old, const TippyEntry *entry, const void *data, Size size)
{
	bytea *bytes = palloc(VARHDRSZ + size);
	Datum values[STATE_COLUMNS] = {ObjectIdGetDatum(entry->owner),	Int32GetDatum(entry->part),
								   Int64GetDatum(entry->hash),		Int64GetDatum(entry->rank),
								   PointerGetDatum(&entry->id.key), UInt64GetDatum(entry->id.serial),
								   PointerGetDatum(bytes)};

	SET_VARSIZE(bytes, VARHDRSZ + size);
	memcpy(VARDATA(bytes), data, size);
	write_row(state, old, values);
	pfree(bytes);
}

void
tippy_state_put_row(TippyBook *state, ItemPointer old, const TippyEntry *entry, TupleTableSlot *row)
{
	MinimalTuple tuple = ExecCopySlotMinimalTuple(row);

	tippy_state_put(state, old, entry, tuple, tuple->t_len);
	heap_free_minimal_tuple(tuple);
}

/* The caller has filled the keys after the first two. */
static SysScanDesc
scan_state(TippyBook *state, int index, Oid owner, int part, ScanKey keys, int nkeys)
{
	ScanKeyInit(&keys[0], STATE_OWNER, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(owner));
	ScanKeyInit(&keys[1], STATE_PART, BTEqualStrategyNumber, F_INT4EQ, Int32GetDatum(part));
	return systable_beginscan_ordered(state->rel, state->indexes[index], state->snapshot, nkeys, keys);
}

SysScanDesc
tippy_state_scan_part(TippyBook *state, Oid owner, int part)
{
	ScanKeyData keys[2];

	return scan_state(state, BY_HASH, owner, part, keys, lengthof(keys));
}

SysScanDesc
tippy_state_scan_hash(TippyBook *state, Oid owner, int part, int64 hash)
{
	ScanKeyData keys[3];

	ScanKeyInit(&keys[2], STATE_HASH, BTEqualStrategyNumber, F_INT8EQ, Int64GetDatum(hash));
	return scan_state(state, BY_HASH, owner, part, keys, lengthof(keys));
}

SysScanDesc
tippy_state_scan_id(TippyBook *state, Oid owner, int part, const TippyRowId *id)
{
	ScanKeyData keys[4];

	ScanKeyInit(&keys[2], STATE_KEY, BTEqualStrategyNumber, F_UUID_EQ, PointerGetDatum(&id->key));
	ScanKeyInit(&keys[3], STATE_SERIAL, BTEqualStrategyNumber, F_INT8EQ, UInt64GetDatum(id->serial));
	return scan_state(state, BY_ID, owner, part, keys, lengthof(keys));
}

Oid
tippy_state_next_owner(TippyBook *state, Oid after)
{
	return next_oid(state, STATE_OWNER, after);
}

StringInfo
tippy_state_data(TippyBook *state, HeapTuple tuple)
{
	StringInfo data = palloc0(sizeof(StringInfoData));
	bool isnull;
	bytea *bytes = DatumGetByteaPP(heap_getattr(tuple, STATE_DATA, RelationGetDescr(state->rel), &isnull));

	data->len = (int) VARSIZE_ANY_EXHDR(bytes);
	data->data = memcpy(palloc(data->len), VARDATA_ANY(bytes), data->len);
	return data;
}

TupleTableSlot *
tippy_state_row(TippyBook *state, HeapTuple tuple, TupleTableSlot *slot)
{
	slot_getallattrs(ExecStoreMinimalTuple((MinimalTuple) tippy_state_data(state, tuple)->data, slot, false));
	return slot;
}

bool
tippy_state_clear(TippyBook *state, Oid owner, int first_part, int64 most)
{
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], STATE_OWNER, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(owner));
	ScanKeyInit(&keys[1], STATE_PART, BTGreaterEqualStrategyNumber, F_INT4GE, Int32GetDatum(first_part));
	scan = systable_beginscan_ordered(state->rel, state->indexes[BY_HASH], state->snapshot, lengthof(keys), keys);
	for (; most > 0; most--)
	{
		if ((tuple = tippy_book_next(scan)) == NULL)
			return true;
		simple_heap_delete(state->rel, &tuple->t_self);
	}
	systable_endscan_ordered(scan);
	return false;
}

StringInfo
tippy_mark_read(TippyBook *state, Oid owner, TippyStatePart part, int64 hash)
{
	SysScanDesc scan = tippy_state_scan_hash(state, owner, part, hash);
	HeapTuple tuple = tippy_book_next(scan);
	StringInfo data;

	if (tuple == NULL)
		return NULL;
	data = tippy_state_data(state, tuple);
	systable_endscan_ordered(scan);
	return data;
}

uint64
tippy_mark_number(TippyBook *state, Oid owner, TippyStatePart part, int64 hash)
{
	StringInfo data = tippy_mark_read(state, owner, part, hash);

	return data != NULL ? *(uint64 *) data->data : 0;
}

/* Two processes that both made a mark have left it twice. */
void
tippy_mark_set(TippyBook *state, Oid owner, TippyStatePart part, int64 hash, const void *data, Size size)
{
	SysScanDesc scan;
	HeapTuple tuple;
	ItemPointerData old;
	bool found = false;

	CommandCounterIncrement();
	scan = tippy_state_scan_hash(state, owner, part, hash);
	while ((tuple = tippy_book_next(scan)) != NULL)
		if (found || data == NULL)
			simple_heap_delete(state->rel, &tuple->t_self);
		else
		{
			old = tuple->t_self;
			found = true;
		}
	if (data != NULL)
		tippy_state_put(state, found ? &old : NULL, &(TippyEntry){owner, part, hash}, data, size);
}
