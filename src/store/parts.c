/*
 * parts.c
 *	  Cut a table's index and bloom filters into parts.
 *
 * Together they are half a percent of the table's rows, too much for each backend
 * to keep, or to copy from a shared cache for one key.  So they are rearranged
 * as a root and leaves of about 1 kB, each leaf with the filters of its blocks.
 */
#include <stdlib.h>

#include "store/parts.h"
#include "store/tables.h"

#define FOOTER_SIZE 48
#define FILTER_PREFIX "filter."
#define LEAST_LINKS 24
#define LEAVES_WANTED 256
#define FILTER_MAX 8192
#define LEAF_FILTERS_MAX 16384

enum
{
	STORED,
	INDEX,
	FILTERS,
	ROOT,
	LEAF,
	PART
};

/* A link whose part is not yet complete. */
typedef struct Draft
{
	TippyBound bound;
	TippyBlockPlace place;
	const char *filter;
	size_t filter_size;
} Draft;

typedef struct Cutter
{
	const TippyDirectSource *source;
	const TippyTable *table;
	TippyBytes *scratch; /* ROOT and LEAF hold drafts */
	uint32_t wanted;
	TippyIndexPart *result;
	bool found;
	size_t filter_bytes; /* of the leaf */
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
place_in_entry(const Cutter *cutter, const TippyTableBlock *block, TippyBlockPlace *place)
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
	TippyTableBlock block;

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

static bool
add_draft(TippyBytes *drafts, const Draft *draft)
{
	if (!tippy_bytes_resize(drafts, drafts->size + sizeof(Draft)))
		return false;
	memcpy(drafts->data + drafts->size - sizeof(Draft), draft, sizeof(Draft));
	return true;
}

/* Returns the size, or zero if that is too large. */
static size_t
assemble(const Draft *drafts, size_t count, TippyIndexPart *part)
{
	size_t size = sizeof(TippyIndexPart) + count * sizeof(TippyIndexLink);
	TippyBound *prefix = &part->prefix;

	*part = (TippyIndexPart){drafts[0].bound, count};
	for (size_t i = 1; i < count; i++)
		while (prefix->length > drafts[i].bound.length ||
			   memcmp(prefix->bytes, drafts[i].bound.bytes, prefix->length) != 0)
			prefix->length--;

	for (size_t i = 0; i < count; i++)
	{
		const Draft *draft = &drafts[i];
		size_t bound_size = draft->bound.length - prefix->length;

		if (size + bound_size + draft->filter_size >= TIPPY_INDEX_PART_MAX)
			return 0;
		part->links[i] = (TippyIndexLink){draft->place.offset, draft->place.size, size, bound_size, draft->filter_size};
		memcpy((char *) part + size, draft->bound.bytes + prefix->length, bound_size);
		if (draft->filter_size > 0)
			memcpy((char *) part + size + bound_size, draft->filter, draft->filter_size);
		size += bound_size + draft->filter_size;
	}
	return size;
}

/* A leaf that the cache has let go is little used, and so perhaps are the others; they stay out. */
static void
deliver(Cutter *cutter, uint32_t number, const TippyBytes *drafts)
{
	TippyIndexPart *part = number == cutter->wanted ? cutter->result : (TippyIndexPart *) cutter->scratch[PART].data;
	size_t size;

	if (number != cutter->wanted && cutter->wanted != TIPPY_ROOT_PART)
		return;
	size = assemble((const Draft *) drafts->data, drafts->size / sizeof(Draft), part);
	if (size == 0)
		return;
	cutter->source->remember(cutter->source->self, cutter->table, number, (const char *) part, size);
	cutter->found |= number == cutter->wanted;
}

/* Add the index's current entry to the leaf, and finish that if it is time. */
static bool
add_link(Cutter *cutter, const TippyTableBlock *index)
{
	TippyBytes *root = &cutter->scratch[ROOT];
	TippyBytes *leaf = &cutter->scratch[LEAF];
	Draft draft = {.bound.length = index->key_length - TIPPY_KEY_TRAILER};
	bool is_last = index->next == index->end;

	/* The index's last bound may reach into the next table. */
	memcpy(draft.bound.bytes, index->key, draft.bound.length);
	if (is_last)
		draft.bound = cutter->table->last;
	if (!place_in_entry(cutter, index, &draft.place))
		return false;
	draft.filter = find_filter(&cutter->scratch[FILTERS], draft.place.offset, &draft.filter_size);
	if (draft.filter == NULL)
		draft.filter_size = 0;
	cutter->filter_bytes += draft.filter_size;
	if (!add_draft(leaf, &draft))
		return false;

	/* Every entry of an index is a restart point. */
	if (!is_last && leaf->size / sizeof(Draft) < LEAST_LINKS + index->restarts / LEAVES_WANTED &&
		cutter->filter_bytes < LEAF_FILTERS_MAX)
		return true;
	if (!add_draft(root, &(Draft){draft.bound}))
		return false;
	deliver(cutter, root->size / sizeof(Draft), leaf);
	leaf->size = cutter->filter_bytes = 0;
	return true;
}

static bool
cut(Cutter *cutter)
{
	TippyBytes *scratch = cutter->scratch;
	TippyTableBlock index;

	scratch[ROOT].size = scratch[LEAF].size = 0;
	if (cutter->table->size > UINT32_MAX || !read_index_and_filters(cutter) ||
		!tippy_block_open(&index, &scratch[INDEX]) || !tippy_bytes_resize(&scratch[PART], TIPPY_INDEX_PART_MAX))
		return false;
	while (!cutter->found && tippy_block_next(&index))
		if (!add_link(cutter, &index))
			return false;
	if (scratch[ROOT].size > 0)
		deliver(cutter, TIPPY_ROOT_PART, &scratch[ROOT]);
	return cutter->found;
}

bool
tippy_index_part(const TippyDirectSource *source, const TippyTable *table, uint32_t number, TippyBytes *scratch,
				 TippyIndexPart *to)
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

static const char *
bytes_of(const TippyIndexPart *part, const TippyIndexLink *link)
{
	return (const char *) part + link->bytes;
}

const TippyIndexLink *
tippy_index_find(const TippyIndexPart *part, const TippyEntry *entry)
{
	size_t skip = part->prefix.length;
	int order =
		tippy_compare_keys(part->prefix.bytes, skip, entry->key, skip < entry->key_length ? skip : entry->key_length);
	size_t low = order < 0 ? part->count : 0;
	size_t high = order == 0 ? part->count : low;

	while (low < high)
	{
		size_t middle = (low + high) / 2;
		const TippyIndexLink *link = &part->links[middle];

		if (tippy_compare_keys(bytes_of(part, link), link->bound_size, entry->key + skip, entry->key_length - skip) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low < part->count ? &part->links[low] : NULL;
}

TippyBound
tippy_index_bound(const TippyIndexPart *part, const TippyIndexLink *link)
{
	TippyBound bound = part->prefix;

	memcpy(bound.bytes + bound.length, bytes_of(part, link), link->bound_size);
	bound.length += link->bound_size;
	return bound;
}

bool
tippy_index_may_hold(const TippyIndexPart *part, const TippyIndexLink *link, const TippyEntry *entry)
{
	const char *filter = bytes_of(part, link) + link->bound_size;

	return link->filter_size == 0 || tippy_filter_may_match(filter, link->filter_size, entry->key, entry->key_length);
}
