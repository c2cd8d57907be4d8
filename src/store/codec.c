/*
 * codec.c
 *	  Keys as LevelDB and the WAL hold them.
 *
 * Encoded keys sort, byte by byte, as their fields do:
 *
 *		4 bytes		database, big-endian
 *		8 bytes		storage, big-endian
 *		1 byte		kind
 *		16 bytes	shard key
 *		number		serial
 *		number		clock, relative to the serial, or to the key's counter without one
 *		number		part
 *
 * LevelDB stores only what differs from the key before, which leaves out all
 * up to the end of the counter, so it is the numbers that need to be short.
 * A number is the byte 0x80 + n and then its n significant bytes, big-endian.
 * A negative one is the complement of its magnitude's encoding.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "store/internal.h"

#define NUMBER_ZERO 0x80

static uint8 *
put_bytes(uint8 *to, uint64 value, int count)
{
	while (count-- > 0)
		*to++ = (uint8) (value >> (8 * count));
	return to;
}

static uint8 *
put_number(uint8 *to, uint64 value, uint64 base)
{
	uint64 magnitude = value >= base ? value - base : base - value;
	uint64 flip = value >= base ? 0 : PG_UINT64_MAX;
	int count = magnitude == 0 ? 0 : pg_leftmost_one_pos64(magnitude) / 8 + 1;

	*to++ = (uint8) ((NUMBER_ZERO + count) ^ flip);
	return put_bytes(to, magnitude ^ flip, count);
}

static uint64
get_bytes(const uint8 **from, int count, uint8 flip)
{
	uint64 value = 0;

	while (count-- > 0)
		value = value << 8 | (*(*from)++ ^ flip);
	return value;
}

static uint64
get_number(const uint8 **from, uint64 base)
{
	uint8 flip = **from >= NUMBER_ZERO ? 0 : 0xFF;
	int count = (int) get_bytes(from, 1, flip) - NUMBER_ZERO;
	uint64 magnitude = get_bytes(from, count, flip);

	return flip ? base - magnitude : base + magnitude;
}

static uint64
clock_base(const TippyRowId *row)
{
	return row->serial != 0 ? row->serial : tippy_key_counter(&row->key);
}

/* Needs room for TIPPY_ENCODED_KEY_MAX bytes; returns the length. */
uint32
tippy_key_encode(const TippyValueKey *key, char *to)
{
	uint8 *at = (uint8 *) to;

	memcpy(at, &(uint32){pg_hton32(key->space.database)}, sizeof(uint32));
	memcpy(at + sizeof(uint32), &(uint64){pg_hton64(key->space.storage)}, sizeof(uint64));
	at += TIPPY_SPACE_PREFIX;
	*at++ = key->kind;
	memcpy(at, key->row.key.bytes, TIPPY_KEY_LEN);
	at = put_number(at + TIPPY_KEY_LEN, key->row.serial, 0);
	at = put_number(at, key->clock, clock_base(&key->row));
	at = put_number(at, key->part, 0);
	return at - (uint8 *) to;
}

/* The value points into the entry. */
void
tippy_entry_decode(const TippyEntry *entry, TippyValue *value)
{
	const uint8 *at = (const uint8 *) entry->key;
	TippyValueKey *key = &value->key;

	memset(key, 0, sizeof(*key));
	key->space.database = get_bytes(&at, sizeof(Oid), 0);
	key->space.storage = get_bytes(&at, sizeof(uint64), 0);
	key->kind = *at++;
	memcpy(key->row.key.bytes, at, TIPPY_KEY_LEN);
	at += TIPPY_KEY_LEN;
	key->row.serial = get_number(&at, 0);
	key->clock = get_number(&at, clock_base(&key->row));
	key->part = get_number(&at, 0);

	value->data = entry->length == TIPPY_ABSENT ? NULL : entry->data;
	value->length = entry->length == TIPPY_ABSENT ? 0 : entry->length;
}

static void
append_entry(StringInfo entries, const TippyValueKey *key, const char *data, uint32 length)
{
	char encoded[TIPPY_ENCODED_KEY_MAX];
	TippyEntry entry = {encoded, data, tippy_key_encode(key, encoded), length};
	int size = (int) tippy_entry_size(&entry);

	enlargeStringInfo(entries, size);
	tippy_entry_write(entries->data + entries->len, &entry);
	entries->len += size;
}

void
tippy_append_value(StringInfo entries, const TippyValue *value)
{
	if (value->length > TIPPY_VALUE_MAX)
		elog(ERROR, "value of %u bytes is too large for the store", value->length);
	append_entry(entries, &value->key, value->data, value->length);
}

void
tippy_append_key(StringInfo entries, const TippyValueKey *key)
{
	append_entry(entries, key, NULL, TIPPY_ABSENT);
}
