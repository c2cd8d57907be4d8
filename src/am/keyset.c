/*
 * keyset.c
 *	  Collect keys in bounded memory, to merge them with a walk through the store.
 *
 * The entries are sorted as bytea, with the fields of the key big-endian, which
 * is the store's order.
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "postmaster/autovacuum.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

#include "am/internal.h"

/* A sweep or a check has this many sets at once. */
#define SETS_AT_ONCE 3

/* An entry up to its last field, as a bytea. */
#define ENTRY_SIZE (offsetof(TippyKeyEntry, tid) + sizeof(ItemPointerData))

typedef union SortItem
{
	int32 alignment;
	char bytes[VARHDRSZ + ENTRY_SIZE];
} SortItem;

struct TippyKeySet
{
	Tuplesortstate *sort;
	int64 count;
	bool sorted;
	bool exhausted;
	TippyKeyEntry current;
};

/* Between the server's byte order and big-endian, in either direction. */
static TippyKeyEntry
swap_bytes(TippyKeyEntry entry)
{
	entry.version.id.serial = pg_hton64(entry.version.id.serial);
	entry.version.clock = pg_hton64(entry.version.clock);
	entry.part = pg_hton32(entry.part);
	return entry;
}

TippyKeySet *
tippy_keyset_create(void)
{
	TippyKeySet *set = palloc0(sizeof(TippyKeySet));
	int memory = AmAutoVacuumWorkerProcess() && autovacuum_work_mem != -1 ? autovacuum_work_mem : maintenance_work_mem;

	set->sort = tuplesort_begin_datum(BYTEAOID, ByteaLessOperator, InvalidOid, false, memory / SETS_AT_ONCE, NULL,
									  TUPLESORT_RANDOMACCESS);
	return set;
}

void
tippy_keyset_add(TippyKeySet *set, const TippyKeyEntry *entry)
{
	TippyKeyEntry swapped = swap_bytes(*entry);
	SortItem item;

	SET_VARSIZE(&item, sizeof(item.bytes));
	memcpy(item.bytes + VARHDRSZ, &swapped, ENTRY_SIZE);
	tuplesort_putdatum(set->sort, PointerGetDatum(&item), false);
	set->count++;
}

int64
tippy_keyset_count(const TippyKeySet *set)
{
	return set->count;
}

/* Go to the first entry.  No more can be added. */
void
tippy_keyset_rewind(TippyKeySet *set)
{
	if (set->sorted)
		tuplesort_rescan(set->sort);
	else
		tuplesort_performsort(set->sort);
	set->sorted = true;
	tippy_keyset_advance(set);
}

/* The current entry, or NULL past the last. */
const TippyKeyEntry *
tippy_keyset_peek(TippyKeySet *set)
{
	return set->exhausted ? NULL : &set->current;
}

void
tippy_keyset_advance(TippyKeySet *set)
{
	Datum item;
	bool isnull;

	CHECK_FOR_INTERRUPTS();
	set->exhausted = !tippy_tuplesort_next_datum(set->sort, &item, &isnull);
	if (set->exhausted)
		return;
	memcpy(&set->current, VARDATA(DatumGetPointer(item)), ENTRY_SIZE);
	set->current = swap_bytes(set->current);
	pfree(DatumGetPointer(item));
}

/* Order an entry against a key of the store, leaving out the space and the kind. */
int
tippy_keyset_compare(const TippyKeyEntry *entry, const TippyValueKey *key)
{
	TippyKeyEntry left = swap_bytes(*entry);
	TippyKeyEntry right = swap_bytes((TippyKeyEntry){.version = {key->row, key->clock}, .part = key->part});

	return memcmp(&left, &right, offsetof(TippyKeyEntry, length));
}

void
tippy_keyset_free(TippyKeySet *set)
{
	tuplesort_end(set->sort);
	pfree(set);
}
