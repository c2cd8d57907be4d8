/*
 * key.c
 *	  Derive origins from names.
 */
#include "postgres.h"

#include "port/pg_crc32c.h"

#include "common/key.h"

#define UUID_VERSION_MASK UINT64CONST(0xF000)
#define UUID_VERSION_8 UINT64CONST(0x8000)

/* Part of the stored format: the same on every platform and version. */
static uint64
name_id(const char *name)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, name, strlen(name));
	FIN_CRC32C(crc);
	return crc;
}

TippyOrigin
tippy_origin_from_names(const char *region, const char *node)
{
	return name_id(region) << 32 | (name_id(node) & ~UUID_VERSION_MASK) | UUID_VERSION_8;
}
