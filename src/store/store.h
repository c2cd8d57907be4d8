/*
 * store.h
 *	  Immutable values, kept in LevelDB behind a shared write buffer and cache.
 *
 * Everything rests on one rule: a key never comes back with other bytes.
 * Callers keep it by putting a fresh reading of the clock in every key.
 *
 * These functions raise errors, and wait only cancellably and with a deadline.
 * They do not belong in a critical section, or after a transaction's commit.
 */
#ifndef TIPPY_STORE_H
#define TIPPY_STORE_H

#include "access/xlogdefs.h"
#include "lib/stringinfo.h"

#include "common/key.h"

/* The largest value; callers cut larger things into parts. */
#define TIPPY_VALUE_MAX (128 * 1024)

/* The setting tippy.salvage: values may be missing. */
extern bool tippy_store_salvage;

/* The values of one physical relation. */
typedef struct TippySpace
{
	Oid database;
	uint64 storage;
} TippySpace;

/* Values sort by these fields, in this order. */
typedef struct TippyValueKey
{
	TippySpace space;
	uint8 kind; /* the access method's to choose */
	TippyRowId row;
	uint64 clock;
	uint32 part;
} TippyValueKey;

typedef struct TippyValue
{
	TippyValueKey key;
	const char *data;
	uint32 length;
} TippyValue;

extern void tippy_store_init(void);

/*
 * The node's clock: above every earlier reading, whatever crashed or was
 * restored, and never below the wall clock in microseconds since 1970.  It
 * supplies both the counters of keys and the clocks of row versions.  A reading
 * may write WAL, so there is none during recovery.
 */
extern uint64 tippy_clock_next(void);
extern void tippy_clock_advance(uint64 past);

/*
 * Writing takes two steps.  "put" makes values readable by every backend.
 * "log", afterwards, writes them to the WAL as one record, so that they are
 * durable once that is flushed.  Values of temporary and unlogged relations
 * are only put.  The note travels in the record for logical decoding.
 */
extern void tippy_store_put(const TippyValue *values, int count);
extern XLogRecPtr tippy_store_log(const TippyValue *values, int count, const char *note, uint32 note_length);

/* Called by logical decoding for each record that tippy_store_log() wrote. */
struct LogicalDecodingContext;
struct XLogRecordBuffer;
typedef void (*TippyDecodeHook)(struct LogicalDecodingContext *context, struct XLogRecordBuffer *record,
								const TippyValue *values, int count, const char *note, uint32 note_length);
extern TippyDecodeHook tippy_store_decode_hook;

/*
 * What a reader of many values keeps between calls.  It starts out zeroed.  With
 * it, the reader cannot flood the cache, and finds quickly what was added to the
 * cache in the order in which it reads.
 */
typedef struct TippyReading
{
	uint64 added;	 /* bytes */
	bool is_long;	 /* it has added its share */
	uint64 position; /* in the cache, after the last value found there */
	uint64 segment;
} TippyReading;

/*
 * Append a value to "out".  Returns false if there is none; raises on damage.
 * A value that was deleted may still be found.  "reading" may be NULL.
 */
extern bool tippy_store_get(const TippyValueKey *key, StringInfo out, TippyReading *reading);

/* The same, but only if the value follows the last one in the cache. */
extern bool tippy_store_get_next(const TippyValueKey *key, StringInfo out, TippyReading *reading);

/* The same, but only from LevelDB's tables, and only for a reader that has had its share of the cache. */
extern bool tippy_store_get_passing(const TippyValueKey *key, StringInfo out, TippyReading *reading);

/* The caller sets the keys.  The data belongs to the current context, or is NULL if missing. */
extern void tippy_store_get_many(TippyValue *values, int count, TippyReading *reading);

/*
 * Keep in the cache alone what can be made again from other values.  Its key
 * obeys the same rule as theirs.  "recall" returns the length, or zero if the
 * cache has nothing that fits in "room"; it may have written to "to" even so.
 */
extern void tippy_store_remember(const TippyValue *value);
extern uint32 tippy_store_recall(const TippyValueKey *key, char *to, uint32 room);

/*
 * Walk the keys from "first" to "last", both included, in order.  The walk
 * finds all that was put before it began, reads LevelDB and not the cache, and
 * lives in the current context.
 * A result is valid until the next call; NULL is the end.
 */
typedef struct TippyStoreScan TippyStoreScan;
extern TippyStoreScan *tippy_store_scan_begin(const TippyValueKey *first, const TippyValueKey *last, bool with_data);
extern const TippyValue *tippy_store_scan_next(TippyStoreScan *scan);
extern void tippy_store_scan_end(TippyStoreScan *scan);

/*
 * Begin a walk, without data, that does not wait for the write buffer.  It is
 * sure to find only what was put before the server's start or the latest drain.
 */
extern TippyStoreScan *tippy_store_glance_begin(const TippyValueKey *first, const TippyValueKey *last);
extern void tippy_store_drain(void);

/*
 * Remove values that nothing refers to any more.  The removal reaches LevelDB
 * only after all WAL written before the call is flushed, so a crash cannot
 * bring back a reference to them.  If "logged", standbys follow.
 */
extern void tippy_store_delete(const TippyValueKey *keys, int count, bool logged);

/* The same for all of a space's values whose clock is below "before". */
extern void tippy_store_delete_space(TippySpace space, uint64 before);

/* Every space of a database that holds a value, in order; palloc'd. */
extern TippySpace *tippy_store_spaces(int *count);

/* Bytes that a space takes, estimated from LevelDB's files.  Too slow for the planner. */
extern uint64 tippy_store_space_size(TippySpace space);

/* Wait until LevelDB durably holds all that was put before the call. */
extern void tippy_store_flush(void);

/*
 * Raise for damage that reads would not notice before the next start, such as a
 * file deleted while open.  Walks after the call read the disk, not old blocks.
 */
extern void tippy_store_check_files(void);

/* Compact one database's values, so that deleted ones give back their space. */
extern void tippy_store_compact(Oid database);

/* Call before a relation gets storage: refuses a pg_upgrade that would leave its values behind. */
extern void tippy_store_check_upgrade(void);

#endif /* TIPPY_STORE_H */
