/*
 * scan.c
 *	  Walk the store's keys in order.
 *
 * A walk holds nothing in the worker.  Each batch is a request of its own, from
 * the last key seen, so there is nothing to release after an error.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "store/internal.h"

/* Many walks want only their first few keys. */
#define FIRST_LIMIT 8
#define LIMIT_GROWTH 16
#define MAX_LIMIT 32768

struct TippyStoreScan
{
	StringInfoData range; /* what is left, as two entries */
	StringInfoData batch; /* its cursor is at the next entry */
	TippyValueKey last;
	TippyValue current;
	TippyStoreOperation operation;
	uint32 limit;
	bool with_data;
	bool more;
};

TippyValueKey
tippy_first_key(TippySpace space)
{
	return (TippyValueKey){.space = space};
}

TippyValueKey
tippy_last_key(TippySpace space)
{
	TippyValueKey key;

	memset(&key, 0xFF, sizeof(key));
	key.space = space;
	return key;
}

TippyStoreScan *
tippy_store_scan_begin(const TippyValueKey *first, const TippyValueKey *last, bool with_data)
{
	TippyStoreScan *scan = palloc0(sizeof(TippyStoreScan));

	initStringInfo(&scan->range);
	initStringInfo(&scan->batch);
	tippy_append_key(&scan->range, first);
	tippy_append_key(&scan->range, last);
	scan->last = *last;
	scan->operation = TIPPY_OP_SCAN;
	scan->limit = FIRST_LIMIT;
	scan->with_data = with_data;
	scan->more = true;
	return scan;
}

TippyStoreScan *
tippy_store_glance_begin(const TippyValueKey *first, const TippyValueKey *last)
{
	TippyStoreScan *scan = tippy_store_scan_begin(first, last, false);

	scan->operation = TIPPY_OP_GLANCE;
	return scan;
}

static void
fetch_batch(TippyStoreScan *scan)
{
	TippyStoreRequest request = {scan->operation, scan->with_data, scan->limit, scan->range.data, scan->range.len};
	const TippyStoreReply *reply;

	CHECK_FOR_INTERRUPTS();
	reply = tippy_channel_call(&request);
	resetStringInfo(&scan->batch);
	appendBinaryStringInfo(&scan->batch, reply->out.data, (int) reply->out.size);
	scan->more = reply->yes;
	scan->limit = Min(scan->limit * LIMIT_GROWTH, MAX_LIMIT);
}

/* The least string above a key is the key and a zero byte. */
static void
resume_after(TippyStoreScan *scan, const TippyEntry *entry)
{
	char key[TIPPY_ENCODED_KEY_MAX + 1] = {0};
	TippyEntry first = {key, NULL, entry->key_length + 1, TIPPY_ABSENT};

	memcpy(key, entry->key, entry->key_length);
	resetStringInfo(&scan->range);
	enlargeStringInfo(&scan->range, (int) tippy_entry_size(&first));
	scan->range.len = (int) (tippy_entry_write(scan->range.data, &first) - scan->range.data);
	tippy_append_key(&scan->range, &scan->last);
}

const TippyValue *
tippy_store_scan_next(TippyStoreScan *scan)
{
	StringInfo batch = &scan->batch;
	TippyEntry entry;

	if (batch->cursor == batch->len && scan->more)
		fetch_batch(scan);
	if (batch->cursor == batch->len)
		return NULL;

	batch->cursor = (int) (tippy_entry_read(batch->data + batch->cursor, &entry) - batch->data);
	if (batch->cursor == batch->len && scan->more)
		resume_after(scan, &entry);
	tippy_entry_decode(&entry, &scan->current);
	return &scan->current;
}

void
tippy_store_scan_end(TippyStoreScan *scan)
{
	pfree(scan->range.data);
	pfree(scan->batch.data);
	pfree(scan);
}

/* Find the first key of a range. */
bool
tippy_store_seek(const TippyValueKey *first, const TippyValueKey *last, TippyValueKey *found)
{
	TippyStoreScan *scan = tippy_store_scan_begin(first, last, false);
	const TippyValue *value;

	scan->limit = 1;
	value = tippy_store_scan_next(scan);
	if (value != NULL)
		*found = value->key;
	tippy_store_scan_end(scan);
	return value != NULL;
}

/* Any walk waits for the queue. */
void
tippy_store_drain(void)
{
	TippyValueKey key = {0};

	(void) tippy_store_seek(&key, &key, &key);
}

TippySpace *
tippy_store_spaces(int *count)
{
	TippyValueKey first = tippy_first_key((TippySpace){InvalidOid + 1, 0});
	TippyValueKey last = tippy_last_key((TippySpace){PG_UINT32_MAX, PG_UINT64_MAX});
	TippyValueKey found;
	StringInfoData spaces;

	initStringInfo(&spaces);
	while (tippy_store_seek(&first, &last, &found))
	{
		appendBinaryStringInfo(&spaces, (const char *) &found.space, sizeof(TippySpace));
		first = tippy_first_key(found.space);
		if (++first.space.storage == 0 && ++first.space.database == InvalidOid)
			break;
	}
	*count = spaces.len / (int) sizeof(TippySpace);
	return (TippySpace *) spaces.data;
}
