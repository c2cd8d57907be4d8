/*
 * key.h
 *	  Shard keys and row identities.
 *
 * A key is a version 8 UUID, so that keys of one origin sort by age:
 *
 *		bytes 0-3	CRC-32C of the region's name
 *		bytes 4-7	CRC-32C of the node's name, less the 4 version bits
 *		bytes 8-15	the counter, big-endian, less the 2 variant bits
 */
#ifndef TIPPY_KEY_H
#define TIPPY_KEY_H

#include "port/pg_bswap.h"

#define TIPPY_KEY_LEN 16
#define TIPPY_COUNTER_MAX ((UINT64CONST(1) << 62) - 1)
#define TIPPY_KEY_VARIANT (UINT64CONST(2) << 62)

/* Laid out as pg_uuid_t. */
typedef struct TippyKey
{
	uint8 bytes[TIPPY_KEY_LEN];
} TippyKey;

/* The first half of a key: the region and node that issued it. */
typedef uint64 TippyOrigin;

/*
 * What names a row, in all its versions and on all its copies.
 *
 * The key places the row in a shard.  A row that follows its home column
 * takes that column's value as its key, and shares it with other such rows;
 * the serial, a reading of the clock, tells them apart.  The serial is zero
 * when the key was issued for this row alone.
 */
typedef struct TippyRowId
{
	TippyKey key;
	uint64 serial;
} TippyRowId;

extern TippyOrigin tippy_origin_from_names(const char *region, const char *node);

static inline TippyKey
tippy_key_make(TippyOrigin origin, uint64 counter)
{
	uint64 halves[2] = {pg_hton64(origin), pg_hton64(TIPPY_KEY_VARIANT | counter)};
	TippyKey key;

	memcpy(key.bytes, halves, sizeof(halves));
	return key;
}

static inline TippyOrigin
tippy_key_origin(const TippyKey *key)
{
	uint64 half;

	memcpy(&half, key->bytes, sizeof(half));
	return pg_ntoh64(half);
}

static inline uint64
tippy_key_counter(const TippyKey *key)
{
	uint64 half;

	memcpy(&half, key->bytes + sizeof(half), sizeof(half));
	return pg_ntoh64(half) & TIPPY_COUNTER_MAX;
}

#endif /* TIPPY_KEY_H */
