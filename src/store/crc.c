/*
 * crc.c
 *	  PostgreSQL's CRC-32C, for code that cannot include its headers.
 *
 * It is pure computation, and so fit for threads, and for programs that link libpgport.
 */
#include "c.h"

#include "port/pg_crc32c.h"

#include "store/engine.h"

uint32_t
tippy_extend_crc(uint32_t crc, const char *data, size_t size)
{
	FIN_CRC32C(crc);
	COMP_CRC32C(crc, data, size);
	FIN_CRC32C(crc);
	return crc;
}
