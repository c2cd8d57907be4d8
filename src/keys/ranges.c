/*
 * ranges.c
 *	  Sets of integer ids, kept as a few ranges.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"

#include "keys/ranges.h"

bool
tippy_ranges_contain(const TippyRanges *ranges, int64 value)
{
	for (int i = ranges->count - 1; i >= 0 && value <= ranges->ranges[i].last; i--)
		if (value >= ranges->ranges[i].first)
			return true;
	return false;
}

static void
join_with_next(TippyRanges *ranges, int index)
{
	TippyRange *range = &ranges->ranges[index];

	range->last = Max(range->last, range[1].last);
	ranges->count--;
	memmove(range + 1, range + 2, (ranges->count - index - 1) * sizeof(TippyRange));
}

/* How far the next range begins after this one's end; 0 if they overlap. */
static uint64
distance_to_next(const TippyRange *range)
{
	return range[1].first > range->last ? (uint64) range[1].first - (uint64) range->last : 0;
}

void
tippy_ranges_add(TippyRanges *ranges, TippyRange range)
{
	int place = ranges->count++;

	for (; place > 0 && ranges->ranges[place - 1].first > range.first; place--)
		ranges->ranges[place] = ranges->ranges[place - 1];
	ranges->ranges[place] = range;

	while (ranges->count > 1)
	{
		int nearest = 0;

		for (int i = 1; i < ranges->count - 1; i++)
			if (distance_to_next(&ranges->ranges[i]) < distance_to_next(&ranges->ranges[nearest]))
				nearest = i;
		if (ranges->count <= TIPPY_MAX_RANGES && distance_to_next(&ranges->ranges[nearest]) > 1)
			break;
		join_with_next(ranges, nearest);
	}
}

int64
tippy_integer_of(Datum value, Oid type)
{
	switch (type < FirstNormalObjectId ? type : getBaseType(type))
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
			return DatumGetInt32(value);
		case INT8OID:
			return DatumGetInt64(value);
		default:
			elog(ERROR, "type %u cannot be that of a home column", type);
	}
}
