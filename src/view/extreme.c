/*
 * extreme.c
 *	  min and max.
 *
 * Each distinct value of a group is stored with its count.  Its "rank" is an
 * integer that never puts a value after a less extreme one, so when the extreme is
 * removed, its successor is among the values of the lowest rank.  All values of a
 * type that this file does not know have the same rank.
 *
 * A key that has several spellings is kept in the same way, in the order of their
 * bytes.  So a group shows one that a row still has, and the same on every node.
 *
 * entry: id = the group's number and a hash of the value; data = count:int64 value
 */
#include "postgres.h"

#include <math.h>

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "common/compat.h"
#include "view/aggregate.h"
#include "view/apply.h"

#define MOST_PENDING 4096

typedef struct Pending
{
	int64 rank;
	int size;
	int64 count; /* from here on, an entry's data */
	char value[FLEXIBLE_ARRAY_MEMBER];
} Pending;

static int64
rank_of_float(float8 value)
{
	int64 bits;

	if (isnan(value))
		return PG_INT64_MAX;
	memcpy(&bits, &value, sizeof(bits));
	return bits >= 0 ? bits : -(bits & PG_INT64_MAX);
}

static int64
rank_of_bytes(const text *value)
{
	uint64 prefix = 0;

	memcpy(&prefix, VARDATA_ANY(value), Min(VARSIZE_ANY_EXHDR(value), sizeof(prefix)));
	return (int64) (pg_ntoh64(prefix) >> 1);
}

static int64
ascending_rank(const TippyAggregate *aggregate, Datum value)
{
	switch (aggregate->input_type)
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
		case DATEOID:
			return DatumGetInt32(value);
		case INT8OID:
		case MONEYOID:
		case TIMEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return DatumGetInt64(value);
		case FLOAT4OID:
			return rank_of_float(DatumGetFloat4(value));
		case FLOAT8OID:
			return rank_of_float(DatumGetFloat8(value));
		case NUMERICOID:
			return rank_of_float(DatumGetFloat8(DirectFunctionCall1(numeric_float8_no_overflow, value)));
		case TEXTOID:
			return aggregate->column->collation == C_COLLATION_OID ? rank_of_bytes(DatumGetTextPP(value)) : 0;
		default:
			return 0;
	}
}

void
tippy_extreme_prepare(TippyAggregate *aggregate)
{
	aggregate->order.ssup_cxt = CurrentMemoryContext;
	aggregate->order.ssup_collation = aggregate->column->collation;
	PrepareSortSupportFromOrderingOp(aggregate->column->opno, &aggregate->order);
}

static int
compare_bytes(Form_pg_attribute type, Datum a, Datum b)
{
	if (type->attbyval)
		return (a > b) - (a < b);
	if (type->attlen > 0)
		return memcmp(DatumGetPointer(a), DatumGetPointer(b), type->attlen);
	return DatumGetInt32(DirectFunctionCall2(byteacmp, a, b));
}

static int
compare_values(TippyAggregate *aggregate, Datum a, Datum b)
{
	if (aggregate->has_spellings)
		return compare_bytes(aggregate->value, a, b);
	return ApplySortComparator(a, false, b, false, &aggregate->order);
}

static void
consider(TippyAggregate *aggregate, TippyCell *cell, Datum value)
{
	if (cell->value.isnull || compare_values(aggregate, value, cell->value.value) < 0)
		tippy_cell_set(aggregate, cell, value, false);
}

static int
compare_pending(const ListCell *a, const ListCell *b)
{
	const Pending *left = lfirst(a);
	const Pending *right = lfirst(b);

	return left->size != right->size ? left->size - right->size : memcmp(left->value, right->value, left->size);
}

static void
store_count(TippyAggregate *aggregate, const TippyCell *cell, Pending *change)
{
	TippyEntry entry = {aggregate->view, TIPPY_PART_VALUES + aggregate->number, cell->group, change->rank};
	Size size = sizeof(int64) + change->size;
	ItemPointerData old;
	SysScanDesc scan;
	HeapTuple tuple;

	entry.id.key = tippy_key_make(cell->group, 0);
	entry.id.serial = hash_bytes_extended((unsigned char *) change->value, change->size, 0);
	scan = tippy_state_scan_id(aggregate->state, entry.owner, entry.part, &entry.id);
	while ((tuple = tippy_book_next(scan)) != NULL)
	{
		StringInfo data = tippy_state_data(aggregate->state, tuple);

		if ((Size) data->len == size && memcmp(data->data + sizeof(int64), change->value, change->size) == 0)
		{
			change->count += *(int64 *) data->data;
			old = tuple->t_self;
			systable_endscan_ordered(scan);
			break;
		}
	}

	if (change->count < 0)
		tippy_view_diverged(aggregate->view);
	if (change->count > 0)
		tippy_state_put(aggregate->state, tuple != NULL ? &old : NULL, &entry, &change->count, size);
	else if (tuple != NULL)
		simple_heap_delete(aggregate->state->rel, &old);
}

/* Each distinct value is written once.  "again" says that this transaction may write it another time. */
static void
store_pending(TippyAggregate *aggregate, TippyCell *cell, bool again)
{
	ListCell *item;

	list_sort(cell->pending, compare_pending);
	foreach (item, cell->pending)
	{
		Pending *change = lfirst(item);
		ListCell *following = lnext(cell->pending, item);

		if (following != NULL && compare_pending(item, following) == 0)
			((Pending *) lfirst(following))->count += change->count;
		else if (change->count != 0)
			store_count(aggregate, cell, change);
	}
	list_free_deep(cell->pending);
	cell->pending = NIL;
	if (again)
		CommandCounterIncrement();
}

void
tippy_extreme_add(TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign)
{
	Form_pg_attribute type = aggregate->value;
	int64 rank = ascending_rank(aggregate, value);
	MemoryContext caller;
	Pending *change;
	char *end;
	Size size;

	if (type->attlen == -1)
		value = PointerGetDatum(PG_DETOAST_DATUM(value));
	if (sign > 0)
		consider(aggregate, cell, value);
	else if (!cell->value.isnull && compare_values(aggregate, value, cell->value.value) == 0)
		cell->is_stale = true;

	caller = MemoryContextSwitchTo(cell->context);
	size = datumEstimateSpace(value, false, type->attbyval, type->attlen);
	change = palloc(offsetof(Pending, value) + size);
	*change = (Pending){aggregate->order.ssup_reverse ? ~rank : rank, (int) size, sign};
	end = change->value;
	datumSerialize(value, false, type->attbyval, type->attlen, &end);
	cell->pending = lappend(cell->pending, change);
	MemoryContextSwitchTo(caller);

	if (list_length(cell->pending) == MOST_PENDING)
		store_pending(aggregate, cell, true);
}

void
tippy_extreme_finish(TippyAggregate *aggregate, TippyCell *cell)
{
	MemoryContext scratch;
	SysScanDesc scan;
	HeapTuple tuple;
	int64 lowest = PG_INT64_MAX;

	store_pending(aggregate, cell, false);
	if (!cell->is_stale)
		return;

	tippy_cell_set(aggregate, cell, 0, true);
	scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy view extreme", ALLOCSET_SMALL_SIZES);
	scan = tippy_state_scan_hash(aggregate->state, aggregate->view, TIPPY_PART_VALUES + aggregate->number, cell->group);
	while ((tuple = tippy_book_next(scan)) != NULL && tippy_entry_of(tuple)->rank <= lowest)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);
		char *value = tippy_state_data(aggregate->state, tuple)->data + sizeof(int64);
		bool isnull;

		lowest = tippy_entry_of(tuple)->rank;
		consider(aggregate, cell, datumRestore(&value, &isnull));
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	if (tuple != NULL)
		systable_endscan_ordered(scan);
}
