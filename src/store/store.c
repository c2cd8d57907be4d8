/*
 * store.c
 *	  Put and delete values, and have the worker measure, flush and compact them.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"

#include "common/allocator.h"
#include "store/hooks.h"
#include "store/internal.h"

#define RANGES_PER_REQUEST (TIPPY_REQUEST_MAX / (2 * TIPPY_KEY_ENTRY_MAX))
#define KEYS_PER_RECORD 65536
#define COMPACT_POLL_MS 10

void (*tippy_store_put_hook)(void);

void
tippy_store_init(void)
{
	tippy_store_settings_init();
	tippy_status_init();
	tippy_cache_init();
	tippy_queue_init();
	tippy_channel_init();
	tippy_clock_init();
	tippy_shard_init();
	tippy_backup_init();
	tippy_startup_init();
	tippy_wal_init();
	tippy_worker_init();
}

void
tippy_store_put(const TippyValue *values, int count)
{
	StringInfoData entries;

	tippy_status_check_writable();
	if (count > 1)
		tippy_keep_freed_memory();
	if (tippy_store_put_hook != NULL)
		tippy_store_put_hook();
	initStringInfo(&entries);
	for (int i = 0; i < count; i++)
	{
		tippy_append_value(&entries, &values[i]);
		if (i == count - 1 || entries.len >= TIPPY_VALUE_MAX)
		{
			tippy_queue_push(entries.data, entries.len);
			resetStringInfo(&entries);
		}
	}
	pfree(entries.data);
	tippy_cache_add(values, count);
}

void
tippy_store_delete(const TippyValueKey *keys, int count, bool logged)
{
	StringInfoData entries;

	initStringInfo(&entries);
	for (int i = 0; i < count; i++)
	{
		tippy_append_key(&entries, &keys[i]);
		if (i == count - 1 || (i + 1) % KEYS_PER_RECORD == 0)
		{
			/* Even an empty record serves to flush the WAL before it. */
			XLogFlush(tippy_wal_insert(TIPPY_RECORD_ENTRIES, entries.data, logged ? entries.len : 0));
			tippy_queue_push(entries.data, entries.len);
			resetStringInfo(&entries);
		}
	}
	pfree(entries.data);
}

/* The part of tippy_store_delete_space() that redo repeats. */
void
tippy_store_erase_space(TippySpace space, uint64 before)
{
	TippyValueKey first = tippy_first_key(space);
	TippyValueKey last = tippy_last_key(space);
	TippyStoreScan *scan = tippy_store_scan_begin(&first, &last, false);
	const TippyValue *value;
	StringInfoData entries;

	initStringInfo(&entries);
	while ((value = tippy_store_scan_next(scan)) != NULL)
	{
		if (value->key.clock < before)
			tippy_append_key(&entries, &value->key);
		if (entries.len >= TIPPY_VALUE_MAX)
		{
			tippy_queue_push(entries.data, entries.len);
			resetStringInfo(&entries);
		}
	}
	tippy_queue_push(entries.data, entries.len);
	pfree(entries.data);
	tippy_store_scan_end(scan);
}

void
tippy_store_delete_space(TippySpace space, uint64 before)
{
	TippyDeleteSpaceRecord record = {space.database, space.storage, before};

	XLogFlush(tippy_wal_insert(TIPPY_RECORD_DELETE_SPACE, &record, sizeof(record)));
	tippy_store_erase_space(space, before);
}

/* Estimate the bytes from bounds[2 * i] to bounds[2 * i + 1], for each i. */
void
tippy_store_measure(const TippyValueKey *bounds, int nranges, uint64 *bytes)
{
	StringInfoData ranges;

	initStringInfo(&ranges);
	for (int done = 0; done < nranges; done += RANGES_PER_REQUEST)
	{
		int count = Min(nranges - done, RANGES_PER_REQUEST);
		const TippyStoreReply *reply;

		resetStringInfo(&ranges);
		for (int i = 0; i < 2 * count; i++)
			tippy_append_key(&ranges, bounds++);
		reply = tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_MEASURE, .entries = ranges.data, .size = ranges.len});
		memcpy(bytes + done, reply->out.data, count * sizeof(uint64));
	}
	pfree(ranges.data);
}

uint64
tippy_store_space_size(TippySpace space)
{
	TippyValueKey bounds[2] = {tippy_first_key(space), tippy_last_key(space)};
	uint64 bytes;

	tippy_store_measure(bounds, 1, &bytes);
	return bytes;
}

/* Flush, and record that the store holds all WAL before "position". */
void
tippy_store_sync(uint64 position)
{
	tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_SYNC, .number = position});
}

void
tippy_store_flush(void)
{
	tippy_store_sync(TIPPY_POSITION_SAME);
}

void
tippy_store_check_files(void)
{
	tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_CHECK});
}

/* Takes as long as the data is large, so only each question to the worker has a deadline. */
void
tippy_store_compact(Oid database)
{
	TippyValueKey first = tippy_first_key((TippySpace){database, 0});
	TippyValueKey last = tippy_last_key((TippySpace){database, PG_UINT64_MAX});
	StringInfoData range;
	int worker = 0;
	uint64 ticket = 0;

	initStringInfo(&range);
	tippy_append_key(&range, &first);
	tippy_append_key(&range, &last);
	do
	{
		/* A ticket means nothing to the next worker. */
		if (ticket == 0 || worker != tippy_status_worker_pid())
		{
			worker = tippy_status_worker_pid();
			ticket =
				tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_COMPACT, .entries = range.data, .size = range.len})
					->ticket;
		}
		tippy_wait_nap(&(TippyWait){0}, COMPACT_POLL_MS);
	} while (!tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_COMPACTED, .number = ticket})->yes ||
			 worker != tippy_status_worker_pid());
	pfree(range.data);

	/* The old files go with the next point. */
	tippy_store_flush();
}
