/*
 * parts.c
 *	  Cut a table's index and bloom filters into parts.
 *
 * Together they are a hundredth of the table's rows, too much for each backend
 * to keep, or to copy from a shared cache for one key.  So they are rearranged
 * as a root and leaves of about 2 kB, each leaf with the filters of its blocks.
 */
#include <stdlib.h>

#include "store/parts.h"
#include "store/tables.h"

#define FOOTER_SIZE 48
#define FILTER_PREFIX "filter."
#define LEAST_LEAF ((size_t) 2048)
#define LEAVES_WANTED 256
#define FILTER_MAX 8192
#define LEAF_MAX (TIPPY_INDEX_PART_MAX - FILTER_MAX - 2 * sizeof(TippyLink))
#define ROOT_LINKS_MAX ((TIPPY_INDEX_PART_MAX - sizeof(TippyPart)) / sizeof(TippyLink))

enum
{
	STORED,
	INDEX,
	FILTERS,
	ROOT,
	LEAF
};

typedef struct Cutter
{
	const TippyDirectSource *source;
	const TippyTable *table;
	TippyBytes *scratch;
	uint32_t wanted;
	TippyPart *result;
	bool found;

	TippyPart *root;
	TippyPart *leaf;
	char *leaf_filters;
	size_t filter_bytes;
} Cutter;

static bool
read_block(Cutter *cutter, TippyBlockPlace place, TippyBytes *contents)
{
	const TippyDirectSource *source = cutter->source;
	TippyBytes *stored = &cutter->scratch[STORED];

	return tippy_bytes_resize(stored, place.size + TIPPY_BLOCK_TRAILER) &&
		   source->read(source->self, cutter->table, place.offset, stored->size, stored->data) &&
		   tippy_block_unpack(source, stored->data, place.size, contents);
}

static bool
place_in_entry(const Cutter *cutter, const TippyBlock *block, TippyBlockPlace *place)
{
	const char *at = block->value;

	return tippy_block_place(&at, at + block->value_length, cutter->table, place);
}

/* The footer has no checksum, but a wrong place leads to no block that has one. */
static bool
read_index_and_filters(Cutter *cutter)
{
	const TippyTable *table = cutter->table;
	TippyBytes *scratch = cutter->scratch;
	char footer[FOOTER_SIZE];
	const char *at = footer;
	TippyBlockPlace names;
	TippyBlockPlace index;
	TippyBlockPlace filters;
	TippyBlock block;

	return table->size >= FOOTER_SIZE &&
		   cutter->source->read(cutter->source->self, table, table->size - FOOTER_SIZE, FOOTER_SIZE, footer) &&
		   tippy_block_place(&at, footer + FOOTER_SIZE, table, &names) &&
		   tippy_block_place(&at, footer + FOOTER_SIZE, table, &index) && read_block(cutter, names, &scratch[INDEX]) &&
		   tippy_block_open(&block, &scratch[INDEX]) && tippy_block_next(&block) &&
		   memcmp(block.key, FILTER_PREFIX, strlen(FILTER_PREFIX)) == 0 && place_in_entry(cutter, &block, &filters) &&
		   read_block(cutter, filters, &scratch[FILTERS]) && read_block(cutter, index, &scratch[INDEX]);
}

/* The filters, their offsets, the offset of those, and how many bits of a block's offset share a filter. */
static const char *
find_filter(const TippyBytes *filters, uint64_t block_offset, size_t *size)
{
	size_t offsets;
	size_t slot;
	size_t start;
	size_t end;

	if (filters->size < 5 || (uint8_t) filters->data[filters->size - 1] >= 64)
		return NULL;
	offsets = tippy_fixed32(filters->data + filters->size - 5);
	slot = offsets + (block_offset >> filters->data[filters->size - 1]) * sizeof(uint32_t);
	if (slot + 2 * sizeof(uint32_t) >= filters->size)
		return NULL;
	start = tippy_fixed32(filters->data + slot);
	end = tippy_fixed32(filters->data + slot + sizeof(uint32_t));
	*size = end - start;
	return start < end && end <= offsets && *size <= FILTER_MAX ? filters->data + start : NULL;
}

static size_t
links_size(const TippyPart *part)
{
	return sizeof(TippyPart) + part->count * sizeof(TippyLink);
}

/* A leaf that the cache has let go is little used, and so perhaps are the others; they stay out. */
static void
deliver(Cutter *cutter, uint32_t number, const TippyPart *part, size_t size)
{
	if (number == cutter->wanted || cutter->wanted == TIPPY_ROOT_PART)
		cutter->source->remember(cutter->source->self, cutter->table, number, (const char *) part, size);
	if (number == cutter->wanted)
	{
		memcpy(cutter->result, part, size);
		cutter->found = true;
	}
}

static bool
finish_leaf(Cutter *cutter)
{
	TippyPart *leaf = cutter->leaf;

	if (cutter->root->count == ROOT_LINKS_MAX)
		return false;
	cutter->root->links[cutter->root->count++] = (TippyLink){.last = leaf->links[leaf->count - 1].last};
	memcpy(&leaf->links[leaf->count], cutter->leaf_filters, cutter->filter_bytes);
	deliver(cutter, cutter->root->count, leaf, links_size(leaf) + cutter->filter_bytes);
	leaf->count = 0;
	cutter->filter_bytes = 0;
	return true;
}

static bool
add_link(Cutter *cutter, const TippyBlock *index)
{
	TippyLink link = {.last.length = index->key_length - TIPPY_KEY_TRAILER, .filter = cutter->filter_bytes};
	TippyBlockPlace place;
	const char *filter;
	size_t filter_size;

	if (!place_in_entry(cutter, index, &place))
		return false;
	memcpy(link.last.bytes, index->key, link.last.length);
	link.offset = place.offset;
	link.size = place.size;
	filter = find_filter(&cutter->scratch[FILTERS], place.offset, &filter_size);
	if (filter != NULL)
	{
		memcpy(cutter->leaf_filters + link.filter, filter, filter_size);
		link.filter_size = filter_size;
		cutter->filter_bytes += filter_size;
	}
	cutter->leaf->links[cutter->leaf->count++] = link;
	return true;
}

static bool
cut(Cutter *cutter)
{
	TippyBytes *scratch = cutter->scratch;
	TippyBlock index;
	size_t target;

	if (!read_index_and_filters(cutter) || !tippy_block_open(&index, &scratch[INDEX]) ||
		!tippy_bytes_resize(&scratch[ROOT], TIPPY_INDEX_PART_MAX) ||
		!tippy_bytes_resize(&scratch[LEAF], 2 * TIPPY_INDEX_PART_MAX))
		return false;
	cutter->root = (TippyPart *) scratch[ROOT].data;
	cutter->leaf = (TippyPart *) scratch[LEAF].data;
	cutter->leaf_filters = scratch[LEAF].data + TIPPY_INDEX_PART_MAX;
	cutter->root->count = cutter->leaf->count = 0;

	/* Every entry of an index is a restart point. */
	target = LEAST_LEAF + (index.restarts * sizeof(TippyLink) + scratch[FILTERS].size) / LEAVES_WANTED;
	target = target < LEAF_MAX ? target : LEAF_MAX;
	while (tippy_block_next(&index))
		if (!add_link(cutter, &index) ||
			(links_size(cutter->leaf) + cutter->filter_bytes >= target && !finish_leaf(cutter)))
			return false;
	if (cutter->leaf->count > 0 && !finish_leaf(cutter))
		return false;
	deliver(cutter, TIPPY_ROOT_PART, cutter->root, links_size(cutter->root));
	return cutter->found;
}

bool
tippy_part_get(const TippyDirectSource *source, const TippyTable *table, uint32_t number, TippyBytes *scratch,
			   TippyPart *to)
{
	bool found;

	if (source->recall(source->self, table, number, (char *) to) > 0)
		return true;

	found = cut(&(Cutter){source, table, scratch, number, to});
	for (int i = 0; i < TIPPY_PART_SCRATCH; i++)
	{
		free(scratch[i].data);
		scratch[i] = (TippyBytes){0};
	}
	return found;
}

bool
tippy_part_may_hold(const TippyPart *part, const TippyLink *link, const TippyEntry *entry)
{
	const char *filter = (const char *) &part->links[part->count] + link->filter;

	return link->filter_size == 0 || tippy_filter_may_match(filter, link->filter_size, entry->key, entry->key_length);
}
