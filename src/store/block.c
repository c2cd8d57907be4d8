/*
 * block.c
 *	  Check, decompress and search the blocks of LevelDB's tables.
 *
 * LevelDB's own reader of single tables cannot use their bloom filters, share
 * their indexes between processes, or read ahead.  Unpacked, a block is:
 *
 *		entries			varints for the bytes shared with the key before, the
 *						other bytes and the value's bytes; then those two
 *		uint32 each		offsets of the restart points, entries that share nothing
 *		uint32			their number
 */
#include <stdlib.h>

#include <snappy-c.h>

#include "store/block.h"

#define STORED_PLAIN 0
#define STORED_SNAPPY 1
#define TYPE_VALUE 1
#define CRC_MASK_DELTA 0xa282ead8U
#define BLOCK_MAX ((size_t) 64 * 1024 * 1024)

bool
tippy_bytes_resize(TippyBytes *bytes, size_t size)
{
	if (size > bytes->capacity)
	{
		size_t capacity = size + size / 2;
		char *data = realloc(bytes->data, capacity);

		if (data == NULL)
			return false;
		bytes->data = data;
		bytes->capacity = capacity;
	}
	bytes->size = size;
	return true;
}

static inline bool
read_varint(const char **from, const char *end, uint64_t *value)
{
	*value = 0;
	for (int shift = 0; shift < 64 && *from < end; shift += 7)
	{
		uint8_t byte = (uint8_t) * (*from)++;

		*value |= (uint64_t) (byte & 0x7F) << shift;
		if (byte < 0x80)
			return true;
	}
	return false;
}

bool
tippy_block_place(const char **from, const char *end, const TippyTable *table, TippyBlockPlace *place)
{
	return read_varint(from, end, &place->offset) && read_varint(from, end, &place->size) && place->size <= BLOCK_MAX &&
		   place->offset <= table->size && place->size + TIPPY_BLOCK_TRAILER <= table->size - place->offset;
}

bool
tippy_block_unpack(const TippyDirectSource *source, const char *stored, size_t size, TippyBytes *contents)
{
	uint32_t crc = source->crc(0, stored, size + 1);
	size_t length;

	if ((crc >> 15 | crc << 17) + CRC_MASK_DELTA != tippy_fixed32(stored + size + 1))
		return false;
	if (stored[size] == STORED_SNAPPY)
		return snappy_uncompressed_length(stored, size, &length) == SNAPPY_OK && length <= BLOCK_MAX &&
			   tippy_bytes_resize(contents, length) &&
			   snappy_uncompress(stored, size, contents->data, &length) == SNAPPY_OK;
	if (stored[size] != STORED_PLAIN || size == 0 || !tippy_bytes_resize(contents, size))
		return false;
	memcpy(contents->data, stored, size);
	return true;
}

bool
tippy_block_open(TippyTableBlock *block, const TippyBytes *contents)
{
	size_t words = contents->size / sizeof(uint32_t);

	if (words < 2)
		return false;
	block->restarts = tippy_fixed32(contents->data + contents->size - sizeof(uint32_t));
	if (block->restarts == 0 || block->restarts >= words)
		return false;
	block->start = block->next = contents->data;
	block->end = contents->data + contents->size - (block->restarts + 1) * sizeof(uint32_t);
	block->key_length = 0;
	return true;
}

static inline bool
step(TippyTableBlock *block)
{
	const char *at = block->next;
	uint64_t shared;
	uint64_t own;
	uint64_t length;

	if (!read_varint(&at, block->end, &shared) || !read_varint(&at, block->end, &own) ||
		!read_varint(&at, block->end, &length) || shared > block->key_length || own > sizeof(block->key) - shared ||
		shared + own < TIPPY_KEY_TRAILER || length > BLOCK_MAX || own + length > (size_t) (block->end - at))
		return false;
	memcpy(block->key + shared, at, own);
	block->key_length = shared + own;
	block->value = at + own;
	block->value_length = length;
	block->next = block->value + length;
	return true;
}

bool
tippy_block_next(TippyTableBlock *block)
{
	return step(block);
}

static inline int
compare_current(const TippyTableBlock *block, const TippyEntry *entry)
{
	return tippy_compare_keys(block->key, block->key_length - TIPPY_KEY_TRAILER, entry->key, entry->key_length);
}

static bool
restart(TippyTableBlock *block, uint32_t number)
{
	uint32_t offset = tippy_fixed32(block->end + number * sizeof(uint32_t));

	if (offset > (size_t) (block->end - block->start))
		return false;
	block->next = block->start + offset;
	block->key_length = 0;
	return step(block);
}

/* Go to the last restart point before a key, or else to the first. */
static bool
approach(TippyTableBlock *block, const TippyEntry *entry)
{
	uint32_t low = 0;
	uint32_t high = block->restarts - 1;

	while (low < high)
	{
		uint32_t middle = (low + high + 1) / 2;

		if (!restart(block, middle))
			return false;
		if (compare_current(block, entry) < 0)
			low = middle;
		else
			high = middle - 1;
	}
	return restart(block, low);
}

/* The current entry has the key, but may be its deletion. */
static inline bool
take_value(const TippyTableBlock *block, TippyEntry *entry)
{
	if (block->key[entry->key_length] != TYPE_VALUE)
		return false;
	entry->data = block->value;
	entry->length = block->value_length;
	return true;
}

bool
tippy_block_next_is(TippyTableBlock *block, TippyEntry *entry)
{
	return step(block) && compare_current(block, entry) == 0 && take_value(block, entry);
}

bool
tippy_block_find(TippyTableBlock *block, TippyEntry *entry)
{
	int order;

	if (!approach(block, entry))
		return false;
	while ((order = compare_current(block, entry)) < 0)
		if (!step(block))
			return false;
	return order == 0 && take_value(block, entry);
}
