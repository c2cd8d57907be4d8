/*
 * block.h
 *	  The blocks of LevelDB's tables, as its doc/table_format.md describes them.
 *
 * Nothing here knows PostgreSQL, or trusts the bytes that it is given.  A
 * function that returns false has met damage or a lack of memory.
 */
#ifndef TIPPY_BLOCK_H
#define TIPPY_BLOCK_H

#include "store/direct.h"

/* After each block: its kind of compression, and a checksum. */
#define TIPPY_BLOCK_TRAILER 5

/* After each key of data and index blocks: a type, then a sequence number. */
#define TIPPY_KEY_TRAILER 8

/* Memory from malloc() that is used again and again.  Starts out zeroed. */
typedef struct TippyBytes
{
	char *data;
	size_t size;
	size_t capacity;
} TippyBytes;

/* Where a block is in its table.  The size leaves out the trailer. */
typedef struct TippyBlockPlace
{
	uint64_t offset;
	uint64_t size;
} TippyBlockPlace;

/* A walk through an unpacked block. */
typedef struct TippyTableBlock
{
	const char *start;
	const char *end; /* of the entries; their restart points follow */
	uint32_t restarts;
	const char *next;

	/* The current entry.  Before the first, the key is empty. */
	const char *value;
	uint32_t value_length;
	uint32_t key_length;
	char key[TIPPY_ENGINE_KEY_MAX + TIPPY_KEY_TRAILER];
} TippyTableBlock;

static inline uint32_t
tippy_fixed32(const char *from)
{
	const uint8_t *bytes = (const uint8_t *) from;

	return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t) bytes[3] << 24;
}

static inline int
tippy_compare_keys(const char *a, size_t a_length, const char *b, size_t b_length)
{
	int order = memcmp(a, b, a_length < b_length ? a_length : b_length);

	return order != 0 ? order : (a_length > b_length) - (a_length < b_length);
}

static inline int
tippy_compare_bound(const TippyBound *bound, const TippyEntry *entry)
{
	return tippy_compare_keys(bound->bytes, bound->length, entry->key, entry->key_length);
}

/* Keeps the contents. */
extern bool tippy_bytes_resize(TippyBytes *bytes, size_t size);

/* Read a place, which must lie within the table, and move past it. */
extern bool tippy_block_place(const char **from, const char *end, const TippyTable *table, TippyBlockPlace *place);

/* Check a block that is followed by its trailer, and decompress it. */
extern bool tippy_block_unpack(const TippyDirectSource *source, const char *stored, size_t size, TippyBytes *contents);

extern bool tippy_block_open(TippyTableBlock *block, const TippyBytes *contents);

/* Also returns false at the end. */
extern bool tippy_block_next(TippyTableBlock *block);

/* Look for an entry's key in a data block, or only in its next entry, and fill in the data. */
extern bool tippy_block_next_is(TippyTableBlock *block, TippyEntry *entry);
extern bool tippy_block_find(TippyTableBlock *block, TippyEntry *entry);

#endif /* TIPPY_BLOCK_H */
