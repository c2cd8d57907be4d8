/*
 * parts.h
 *	  A table's index and bloom filters, cut into parts that suit a cache.
 */
#ifndef TIPPY_PARTS_H
#define TIPPY_PARTS_H

#include "store/block.h"

#define TIPPY_ROOT_PART 0

/* In the root, a link to the part of the next higher number; in those, to a data block. */
typedef struct TippyLink
{
	TippyBound last; /* no key behind the link is higher */
	uint64_t offset;
	uint32_t size;
	uint16_t filter; /* its offset after the links */
	uint16_t filter_size;
} TippyLink;

typedef struct TippyPart
{
	uint64_t count;
	TippyLink links[];
} TippyPart;

/* Get a part from the cache, or else from the table.  "to" has TIPPY_INDEX_PART_MAX bytes. */
extern bool tippy_part_get(const TippyDirectSource *source, const TippyTable *table, uint32_t number,
						   TippyBytes *scratch, TippyPart *to);

/* The number of buffers in "scratch", which the caller frees if a callback does not return. */
#define TIPPY_PART_SCRATCH 5

extern bool tippy_part_may_hold(const TippyPart *part, const TippyLink *link, const TippyEntry *entry);

#endif /* TIPPY_PARTS_H */
