/*
 * internal.h
 *	  What the files of the store share.  docs/storage.md gives the whole picture.
 *
 *		backend --put--> queue --writer thread--> engine (LevelDB)
 *		backend <-get--> cache
 *		backend <-miss-- LevelDB's tables
 *		backend <-else-> channel <--its thread--> engine
 *
 * Functions marked "any thread" call nothing of PostgreSQL's.
 */
#ifndef TIPPY_STORE_INTERNAL_H
#define TIPPY_STORE_INTERNAL_H

#include <semaphore.h>

#include "portability/instr_time.h"
#include "utils/memutils.h"

#include "store/engine.h"
#include "store/shard.h"
#include "store/store.h"

#define TIPPY_STORE_DIRECTORY "tippy"

/* settings.c */

extern int tippy_shard_size;	/* kB */
extern int tippy_store_timeout; /* ms */
extern bool tippy_direct_reads;

extern void tippy_store_settings_init(void);
extern Size tippy_cache_bytes(void);
extern Size tippy_queue_bytes(void);
extern TippyEngineOptions tippy_engine_options(void);

/* codec.c */

#define TIPPY_ENCODED_KEY_MAX 52
#define TIPPY_KEY_ENTRY_MAX (TIPPY_ENTRY_HEADER + TIPPY_ENCODED_KEY_MAX)

extern uint32 tippy_key_encode(const TippyValueKey *key, char *to);
extern void tippy_entry_decode(const TippyEntry *entry, TippyValue *value);
extern void tippy_append_value(StringInfo entries, const TippyValue *value);
extern void tippy_append_key(StringInfo entries, const TippyValueKey *key);

/* cache.c */

/* Hands out memory of the current context in small pieces, faster than palloc().  Starts out zeroed. */
typedef struct TippyRoom
{
	char *next;
	Size left;
} TippyRoom;

static inline char *
tippy_room_take(TippyRoom *room, Size size)
{
	if (room->next == NULL || size > room->left)
	{
		room->left = Max(size, ALLOCSET_SEPARATE_THRESHOLD);
		room->next = palloc(room->left);
	}
	room->next += size;
	room->left -= size;
	return room->next - size;
}

typedef enum TippyCount
{
	TIPPY_COUNT_HITS,
	TIPPY_COUNT_MISSES,
	TIPPY_COUNT_TABLE_READS,
	TIPPY_COUNTS
} TippyCount;

extern void tippy_cache_init(void);
extern void tippy_cache_add(const TippyValue *values, int count);
extern bool tippy_cache_get(const TippyValueKey *key, StringInfo out, TippyReading *reading);
extern int tippy_cache_get_many(TippyValue *values, int count, TippyRoom *room, TippyReading *reading);
extern void tippy_count(TippyCount which, uint64 amount);
extern uint64 tippy_counted(TippyCount which);

/* reader.c */

/* Reads tables that are not in files here.  It may raise; if it returns false, the worker is asked. */
typedef bool (*TippyTableReadHook)(const TippyTable *table, uint64 offset, Size size, char *to);
extern TippyTableReadHook tippy_table_read_hook;

extern bool tippy_reader_get(TippyEntry *entry);
extern void tippy_reader_missed(uint64 current);

/* queue.c */

#define TIPPY_QUEUE_RECORD_MAX (160 * 1024)

extern void tippy_queue_init(void);
extern void tippy_queue_push(const char *entries, Size size);
extern uint64 tippy_queue_stalls(void);

/* Any thread.  Positions count the bytes that have ever passed. */
extern void tippy_queue_set_open(bool open);
extern bool tippy_queue_is_open(void);
extern uint64 tippy_queue_head(void);
extern uint64 tippy_queue_tail(void);
extern uint64 tippy_queue_peek(TippyEngineBuffer *out);
extern void tippy_queue_pop(uint64 end);
extern sem_t *tippy_queue_bell(void);

/* channel.c */

#define TIPPY_CHANNELS 16
#define TIPPY_REQUEST_MAX (64 * 1024)
#define TIPPY_REPLY_MAX (256 * 1024)

/* Each stands for the function of that name in engine.h. */
typedef enum TippyStoreOperation
{
	TIPPY_OP_GET,
	TIPPY_OP_SCAN,
	TIPPY_OP_GLANCE, /* a scan that does not wait for the queue */
	TIPPY_OP_TABLES,
	TIPPY_OP_MEASURE,
	TIPPY_OP_SYNC,
	TIPPY_OP_CHECK,
	TIPPY_OP_COMPACT,
	TIPPY_OP_COMPACTED,
	TIPPY_OP_STATS
} TippyStoreOperation;

typedef struct TippyStoreRequest
{
	TippyStoreOperation operation;
	bool with_data;
	uint64 number; /* a limit, a position or a ticket */
	const char *entries;
	Size size;
} TippyStoreRequest;

typedef struct TippyStoreReply
{
	TippyEngineError error;
	uint64 ticket; /* or the generation of the tables */
	bool yes;	   /* there is more, or it is done */
	TippyEngineBuffer out;
} TippyStoreReply;

extern void tippy_channel_init(void);
extern const TippyStoreReply *tippy_channel_call(const TippyStoreRequest *request);
extern uint64 tippy_channel_calls(void);

/* Any thread. */
extern void tippy_channel_serve(int number, void (*serve)(const TippyStoreRequest *request, TippyStoreReply *reply));
extern void tippy_channel_wake(int number);

/* service.c */

extern void tippy_service_start(void);
extern bool tippy_service_stop(uint64 position, TippyEngineError *error);
extern void tippy_service_request_sync(uint64 position);
extern uint64 tippy_service_synced(void);
extern bool tippy_service_is_healthy(TippyEngineError *error);

/* status.c */

/* One wait for the worker; starts out zeroed. */
typedef struct TippyWait
{
	instr_time since;
} TippyWait;

extern void tippy_status_init(void);
extern void tippy_status_set_worker(bool present);
extern void tippy_status_publish(const TippyEngineError *error);
extern int tippy_status_worker_pid(void);
extern void tippy_status_check_writable(void);
extern void tippy_wait_check(TippyWait *wait, bool needs_writes);
extern void tippy_wait_nap(TippyWait *wait, long milliseconds);
extern void tippy_report_fault(int level, const char *action, const TippyEngineError *error);

/* Any thread. */
extern struct timespec tippy_monotonic_after(long milliseconds);
extern bool tippy_semaphore_wait(sem_t *semaphore, long milliseconds);

/* worker.c */

extern void tippy_worker_init(void);
extern void tippy_worker_need(void);

/* wal.c */

typedef enum TippyRecordType
{
	TIPPY_RECORD_VALUES = 0x00,
	TIPPY_RECORD_ENTRIES = 0x10,
	TIPPY_RECORD_DELETE_SPACE = 0x20,
	TIPPY_RECORD_CLOCK = 0x30,
	TIPPY_RECORD_ORIGIN = 0x40
} TippyRecordType;

typedef struct TippyDeleteSpaceRecord
{
	uint64 database;
	uint64 storage;
	uint64 before;
} TippyDeleteSpaceRecord;

typedef struct TippyClockRecord
{
	uint64 ceiling;
	uint64 open_shard_bytes;
} TippyClockRecord;

extern void tippy_wal_init(void);
extern XLogRecPtr tippy_wal_insert(TippyRecordType type, const void *data, Size size);

/* store.c */

extern void tippy_store_sync(uint64 position);
extern void tippy_store_erase_space(TippySpace space, uint64 before);
extern void tippy_store_measure(const TippyValueKey *bounds, int nranges, uint64 *bytes);

/* scan.c */

extern TippyValueKey tippy_first_key(TippySpace space);
extern TippyValueKey tippy_last_key(TippySpace space);
extern bool tippy_store_seek(const TippyValueKey *first, const TippyValueKey *last, TippyValueKey *found);

/* clock.c */

extern void tippy_clock_init(void);
extern void tippy_clock_flush_at_commit(void);
extern void tippy_clock_restore(uint64 ceiling);
extern void tippy_clock_close(void);
extern uint64 tippy_clock_ceiling(void); /* any thread */

/* shard.c */

#define TIPPY_MAX_ORIGINS 48

extern void tippy_shard_init(void);
extern void tippy_origin_register(void);
extern void tippy_origin_restore(const TippyLocalOrigin *origin);
extern void tippy_shard_restore(uint64 open_bytes);

/* Any thread. */
extern uint64 tippy_shard_open_bytes(void);
extern int tippy_origins_copy(TippyLocalOrigin *to);

/* startup.c */

extern void tippy_startup_init(void);
extern void tippy_mark_stopped(void);
extern size_t tippy_save_state(char *to); /* any thread */

/* backup.c */

extern void tippy_backup_init(void);
extern XLogRecPtr tippy_backup_being_restored(void);
extern bool tippy_backup_is_running(void); /* any thread */

#endif /* TIPPY_STORE_INTERNAL_H */
