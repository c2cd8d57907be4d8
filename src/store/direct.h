/*
 * direct.h
 *	  Read values straight from LevelDB's tables, without the engine.
 *
 * A key never comes back with other bytes, so a reader needs no consistent
 * view of LevelDB.  Whatever it finds under the key, in a block whose checksum
 * holds, is right, however old its list of tables.  What it does not find
 * proves nothing, and neither does a failure: the caller then asks the engine.
 *
 * Nothing here knows PostgreSQL or where the tables are.  A reader belongs to
 * one thread.  Its callbacks may leave by longjmp(), after which it is usable.
 */
#ifndef TIPPY_DIRECT_H
#define TIPPY_DIRECT_H

#include "store/engine.h"

#ifdef __cplusplus
extern "C"
{
#endif

/* The largest part of a table's index that a reader asks to have remembered. */
#define TIPPY_INDEX_PART_MAX ((size_t) 64 * 1024)

	typedef struct TippyDirectSource
	{
		void *self; /* passed to the callbacks */

		/* Read exactly these bytes of a table, or return false. */
		bool (*read)(void *self, const TippyTable *table, uint64_t offset, size_t size, char *to);

		/*
		 * A cache for the parts of tables' indexes, which readers may share and
		 * which may forget.  "recall" returns the size, or zero.
		 */
		void (*remember)(void *self, const TippyTable *table, uint32_t part, const char *data, size_t size);
		size_t (*recall)(void *self, const TippyTable *table, uint32_t part, char *to);

		/* As in TippyEngineOptions. */
		uint32_t (*crc)(uint32_t crc, const char *data, size_t size);
	} TippyDirectSource;

	typedef struct TippyDirect TippyDirect;

	/* Returns NULL for lack of memory. */
	extern TippyDirect *tippy_direct_create(const TippyDirectSource *source);
	extern void tippy_direct_free(TippyDirect *reader);

	/* Use the result of tippy_engine_tables() from now on.  The caller keeps the array until the next call. */
	extern void tippy_direct_use(TippyDirect *reader, const TippyTable *tables, size_t count);

	/*
	 * Fill in the data of an entry, given its key.  The data is valid until the
	 * next call.  With the index in the cache this takes one read, none for a key
	 * near the last, and ever larger ones while the keys move one way.
	 */
	extern bool tippy_direct_get(TippyDirect *reader, TippyEntry *entry);

#ifdef __cplusplus
}
#endif

#endif /* TIPPY_DIRECT_H */
