/*
 * parts.h
 *	  A table's index and bloom filters, cut into parts that suit a cache.
 */
#ifndef TIPPY_PARTS_H
#define TIPPY_PARTS_H

#include "store/block.h"

#define TIPPY_ROOT_PART 0

/* The buffers that tippy_index_part() needs.  They are the caller's to free if a callback does not return. */
#define TIPPY_PART_SCRATCH 6

/* In the root, a link to the part of the next higher number; in those, to a data block. */
typedef struct TippyIndexLink
{
	uint32_t offset;
	uint32_t size;
	uint16_t bytes; /* where the rest of its bound is in the part, and then its filter */
	uint16_t bound_size;
	uint16_t filter_size;
} TippyIndexLink;

/* No key behind a link is above its bound.  The bounds ascend. */
typedef struct TippyIndexPart
{
	TippyBound prefix; /* of all bounds */
	uint32_t count;
	TippyIndexLink links[];
} TippyIndexPart;

/* Get a part from the cache, or else from the table.  "to" has TIPPY_INDEX_PART_MAX bytes. */
extern bool tippy_index_part(const TippyDirectSource *source, const TippyTable *table, uint32_t number,
							 TippyBytes *scratch, TippyIndexPart *to);

/* The first link whose bound is not below the key, or NULL. */
extern const TippyIndexLink *tippy_index_find(const TippyIndexPart *part, const TippyEntry *entry);

extern TippyBound tippy_index_bound(const TippyIndexPart *part, const TippyIndexLink *link);
extern bool tippy_index_may_hold(const TippyIndexPart *part, const TippyIndexLink *link, const TippyEntry *entry);

#endif /* TIPPY_PARTS_H */
