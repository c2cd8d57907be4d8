/*
 * engine.h
 *	  The C interface to the process's LevelDB.
 *
 * Nothing behind this interface knows PostgreSQL, and all that crosses it is
 * plain bytes, so that the other side can as well be on a memory node.
 * Any thread may call.  A call that fails returns false and fills "error".
 */
#ifndef TIPPY_ENGINE_H
#define TIPPY_ENGINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C"
{
#endif

/* The version of all that the store writes: its directory, keys and WAL records. */
#define TIPPY_STORE_FORMAT 1

/* Keys that agree in this many bytes belong to one relation. */
#define TIPPY_SPACE_PREFIX 12

#define TIPPY_ENGINE_LEVELS 7
#define TIPPY_ENGINE_STATE_MAX 8192

/* The position of a store that holds all WAL, until a later point says otherwise. */
#define TIPPY_POSITION_ALL UINT64_MAX
#define TIPPY_POSITION_SAME 0

/*
 * Keys and values travel as a run of entries, without padding:
 *
 *		uint8	length of the key
 *		uint32	length of the data, in the machine's order, or TIPPY_ABSENT
 *		the key, then the data
 *
 * An absent entry asks for a key, reports that it is missing, or deletes it.
 */
#define TIPPY_ABSENT UINT32_MAX
#define TIPPY_ENTRY_HEADER 5

	typedef struct TippyEntry
	{
		const char *key;
		const char *data;
		uint32_t key_length;
		uint32_t length;
	} TippyEntry;

	static inline size_t tippy_entry_size(const TippyEntry *entry)
	{
		return TIPPY_ENTRY_HEADER + (size_t) entry->key_length + (entry->length == TIPPY_ABSENT ? 0 : entry->length);
	}

	/* Both return the address of the next entry. */
	static inline const char *tippy_entry_read(const char *from, TippyEntry *entry)
	{
		entry->key_length = (uint8_t) from[0];
		memcpy(&entry->length, from + 1, sizeof(entry->length));
		entry->key = from + TIPPY_ENTRY_HEADER;
		entry->data = entry->key + entry->key_length;
		return from + tippy_entry_size(entry);
	}

	static inline char *tippy_entry_write(char *to, const TippyEntry *entry)
	{
		to[0] = (char) entry->key_length;
		memcpy(to + 1, &entry->length, sizeof(entry->length));
		if (entry->key_length > 0)
			memcpy(to + TIPPY_ENTRY_HEADER, entry->key, entry->key_length);
		if (entry->length != TIPPY_ABSENT && entry->length > 0)
			memcpy(to + TIPPY_ENTRY_HEADER + entry->key_length, entry->data, entry->length);
		return to + tippy_entry_size(entry);
	}

	static inline bool tippy_has_absent(const char *entries, size_t size)
	{
		TippyEntry entry = {NULL, NULL, 0, 0};

		for (const char *at = entries; at < entries + size && entry.length != TIPPY_ABSENT;)
			at = tippy_entry_read(at, &entry);
		return entry.length == TIPPY_ABSENT;
	}

	typedef enum TippyFault
	{
		TIPPY_FAULT_NONE,
		TIPPY_FAULT_DISK_FULL,
		TIPPY_FAULT_DAMAGE,
		TIPPY_FAULT_INCOMPLETE,
		TIPPY_FAULT_VERSION,
		TIPPY_FAULT_MEMORY,
		TIPPY_FAULT_IO,
		TIPPY_FAULT_UNREACHABLE, /* a memory node, which may come back */
		TIPPY_FAULT_REFUSED		 /* by a memory node, or by the settings for one */
	} TippyFault;

#define TIPPY_FAULT_LAST TIPPY_FAULT_REFUSED

	typedef struct TippyEngineError
	{
		TippyFault fault;
		char message[400];
	} TippyEngineError;

	/* Entries are appended at "size" for as long as they fit in "capacity". */
	typedef struct TippyEngineBuffer
	{
		char *data;
		size_t size;
		size_t capacity;
	} TippyEngineBuffer;

	typedef struct TippyEngineOptions
	{
		const char *directory;
		size_t write_buffer_size;
		size_t block_cache_size;
		int max_open_files;
		bool sync;	  /* false under fsync = off */
		bool salvage; /* give up what is damaged instead of refusing to start */

		/* Extends the CRC-32C of earlier bytes, which is zero for none.  Called from any thread. */
		uint32_t (*crc)(uint32_t crc, const char *data, size_t size);

		/* These two are called from any thread, whenever a point is made. */
		bool (*backup_is_running)(void);
		size_t (*save_state)(char *state);
	} TippyEngineOptions;

	typedef struct TippyEngineStats
	{
		uint64_t files[TIPPY_ENGINE_LEVELS];
		uint64_t disk_bytes;
		uint64_t held_bytes; /* of files that are obsolete and not yet removed */
		uint64_t memory_bytes;
		uint64_t stalls;
		uint64_t points;
		uint64_t reclaims;
	} TippyEngineStats;

/* No key is longer. */
#define TIPPY_ENGINE_KEY_MAX 55

	typedef struct TippyBound
	{
		uint8_t length;
		char bytes[TIPPY_ENGINE_KEY_MAX];
	} TippyBound;

	/* One of LevelDB's table files, for direct.h. */
	typedef struct TippyTable
	{
		uint64_t number;
		uint64_t size;
		uint64_t address; /* for an engine whose tables are not in files here */
		uint32_t run;	  /* the tables of a run follow each other in the list, ascend and do not overlap */
		TippyBound first;
		TippyBound last;
	} TippyTable;

	/* For TippyEngineOptions.crc. */
	extern uint32_t tippy_extend_crc(uint32_t crc, const char *data, size_t size);

	typedef struct TippyEngine TippyEngine;

	/*
 * Create the store, or roll it back to a point (see point.h), and return the
 * state that was saved with that.  "backup_start" is where a base backup that
 * is being restored began, or zero.  Starts no thread and leaves nothing open.
 */
	extern bool tippy_engine_recover(const TippyEngineOptions *options, bool may_create, uint64_t backup_start,
									 TippyEngineBuffer *state, TippyEngineError *error);

	/* An engine is never closed: its process makes a last point and exits. */
	extern TippyEngine *tippy_engine_open(const TippyEngineOptions *options, TippyEngineError *error);

	/* Apply entries in order.  Blocks for as long as the disk is full. */
	extern bool tippy_engine_write(TippyEngine *engine, const char *entries, size_t size, TippyEngineError *error);

	/* Answer ascending keys with one entry each, without its key, until "out" is full. */
	extern bool tippy_engine_get(TippyEngine *engine, const char *keys, size_t size, TippyEngineBuffer *out,
								 TippyEngineError *error);

	/*
 * Return up to "limit" entries of a range, which is two absent entries, both
 * included.  Sets "more" if some were left out.
 */
	extern bool tippy_engine_scan(TippyEngine *engine, const char *range, bool with_data, uint32_t limit,
								  TippyEngineBuffer *out, bool *more, TippyEngineError *error);

	/*
	 * Append the tables in use as TippyTable, after the first "skip", until "out"
	 * is full.  The list has changed whenever the generation has.
	 */
	extern bool tippy_engine_tables(TippyEngine *engine, uint64_t skip, TippyEngineBuffer *out, uint64_t *generation,
									bool *more, TippyEngineError *error);
	extern uint64_t tippy_engine_generation(TippyEngine *engine);

	/* Estimate the bytes in each of a run of ranges, as one uint64 each. */
	extern bool tippy_engine_measure(TippyEngine *engine, const char *ranges, size_t size, TippyEngineBuffer *out,
									 TippyEngineError *error);

	/* Make a point that holds every completed write, and so all WAL before "position". */
	extern bool tippy_engine_sync(TippyEngine *engine, uint64_t position, TippyEngineError *error);

	/* Remove the files that compactions have made obsolete, unless a backup is running. */
	extern bool tippy_engine_release(TippyEngine *engine, TippyEngineError *error);

	/* Check all that the next start would read, and have later reads go to the files again. */
	extern bool tippy_engine_check(TippyEngine *engine, TippyEngineError *error);

	/* Have a range compacted in the background, and ask whether that is done. */
	extern bool tippy_engine_compact(TippyEngine *engine, const char *range, uint64_t *ticket, TippyEngineError *error);
	extern bool tippy_engine_compacted(TippyEngine *engine, uint64_t ticket, bool *done, TippyEngineError *error);

	/* Returns false, and says why, while the engine cannot write. */
	extern bool tippy_engine_is_healthy(TippyEngine *engine, TippyEngineError *error);

	extern bool tippy_engine_stats(TippyEngine *engine, TippyEngineStats *stats, TippyEngineError *error);

#ifdef __cplusplus
}
#endif

#endif /* TIPPY_ENGINE_H */
