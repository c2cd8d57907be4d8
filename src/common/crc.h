/*
 * crc.h
 *	  CRC-32C, which is the same on every platform and version, and so may be stored.
 */
#ifndef TIPPY_CRC_H
#define TIPPY_CRC_H

#include "port/pg_crc32c.h"

static inline uint32
tippy_crc(const char *bytes, size_t length)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, bytes, length);
	FIN_CRC32C(crc);
	return crc;
}

static inline uint32
tippy_text_crc(const char *text)
{
	return tippy_crc(text, strlen(text));
}

#endif /* TIPPY_CRC_H */
