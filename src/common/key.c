/*
 * key.c
 *	  Derive origins from names.
 */
#include "postgres.h"

#include "common/crc.h"
#include "common/key.h"

#define UUID_VERSION_MASK UINT64CONST(0xF000)
#define UUID_VERSION_8 UINT64CONST(0x8000)

TippyOrigin
tippy_origin_from_names(const char *region, const char *node)
{
	return (uint64) tippy_text_crc(region) << 32 | (tippy_text_crc(node) & ~UUID_VERSION_MASK) | UUID_VERSION_8;
}
