/*
 * ranges.h
 *	  Sets of integer ids, kept as a few ranges.
 */
#ifndef TIPPY_RANGES_H
#define TIPPY_RANGES_H

#define TIPPY_MAX_RANGES 64

typedef struct TippyRange
{
	int64 first;
	int64 last;
} TippyRange;

/* Values in order, with some slack; there is room for one range too many. */
typedef struct TippyRanges
{
	int count;
	TippyRange ranges[TIPPY_MAX_RANGES + 1];
} TippyRanges;

/* Adding joins the nearest ranges when there are too many. */
extern bool tippy_ranges_contain(const TippyRanges *ranges, int64 value);
extern void tippy_ranges_add(TippyRanges *ranges, TippyRange range);

/* The value of a smallint, integer or bigint. */
extern int64 tippy_integer_of(Datum value, Oid type);

#endif /* TIPPY_RANGES_H */
