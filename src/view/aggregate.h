/*
 * aggregate.h
 *	  Aggregates from which a value can be taken out again.
 */
#ifndef TIPPY_VIEW_AGGREGATE_H
#define TIPPY_VIEW_AGGREGATE_H

#include "utils/sortsupport.h"

#include "view/definition.h"
#include "view/state.h"

/* What is the same for one group column in all groups. */
typedef struct TippyAggregate
{
	const TippyGroupColumn *column;
	Oid view;
	int number;
	TippyBook *state;
	Oid input_type;			 /* without domains */
	Form_pg_attribute value; /* of what a cell holds */
	FmgrInfo *hash;			 /* for a key */
	FmgrInfo *equality;
	bool has_spellings;	   /* a key whose equal values can look different, as 1.0 and 1.00 do */
	SortSupportData order; /* for an extreme */
} TippyAggregate;

/* One column of one group.  The first three fields are stored. */
typedef struct TippyCell
{
	int64 count; /* of the values that are not null */
	NullableDatum value;
	StringInfoData tally;

	MemoryContext context; /* holds all of it */
	int64 group;
	List *pending;
	bool is_stale;
} TippyCell;

/* Give a cell a copy of a value, or null. */
extern void tippy_cell_set(const TippyAggregate *aggregate, TippyCell *cell, Datum value, bool isnull);

/* total.c: sum and avg.  The result is that of a cell with a count above zero. */
extern Oid tippy_total_type(Oid input_type);
extern void tippy_total_add(const TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign);
extern Datum tippy_total_result(const TippyAggregate *aggregate, const TippyCell *cell);

/* extreme.c: min, max and the spelling of a key.  The cell's value is right once it is finished. */
extern void tippy_extreme_prepare(TippyAggregate *aggregate);
extern void tippy_extreme_add(TippyAggregate *aggregate, TippyCell *cell, Datum value, int sign);
extern void tippy_extreme_finish(TippyAggregate *aggregate, TippyCell *cell);

#endif /* TIPPY_VIEW_AGGREGATE_H */
