/*
 * get.c
 *	  Find values: in the cache, else in LevelDB's tables, else through the worker.
 *
 * Only the worker can say that a value is missing or damaged.
 */
#include "postgres.h"

#include "store/internal.h"

/* The share of the cache that one long reader may fill. */
#define READER_SHARE 4

typedef struct Miss
{
	TippyValue *value;
	uint32 key_length;
	char key[TIPPY_ENCODED_KEY_MAX];
} Miss;

static TippyEntry
entry_of(const Miss *miss)
{
	return (TippyEntry){miss->key, NULL, miss->key_length, TIPPY_ABSENT};
}

static const TippyStoreReply *
ask_worker(const char *keys, Size size)
{
	const TippyStoreReply *reply =
		tippy_channel_call(&(TippyStoreRequest){TIPPY_OP_GET, .entries = keys, .size = size});

	tippy_reader_missed(reply->ticket);
	return reply;
}

static void
keep(const TippyValue *value, TippyReading *reading)
{
	if (reading != NULL && reading->is_long)
		return;
	tippy_cache_add(value, 1);
	if (reading != NULL)
		reading->is_long = (reading->added += value->length) > tippy_cache_bytes() / READER_SHARE;
}

bool
tippy_store_get(const TippyValueKey *key, StringInfo out, TippyReading *reading)
{
	char request[TIPPY_KEY_ENTRY_MAX];
	TippyEntry entry;
	Miss miss;

	if (tippy_cache_get(key, out, reading))
	{
		tippy_count(TIPPY_COUNT_HITS, 1);
		return true;
	}
	tippy_count(TIPPY_COUNT_MISSES, 1);

	miss.key_length = tippy_key_encode(key, miss.key);
	entry = entry_of(&miss);
	if (!tippy_reader_get(&entry))
		tippy_entry_read(ask_worker(request, tippy_entry_write(request, &entry) - request)->out.data, &entry);
	if (entry.length == TIPPY_ABSENT)
		return false;

	appendBinaryStringInfo(out, entry.data, (int) entry.length);
	keep(&(TippyValue){*key, entry.data, entry.length}, reading);
	return true;
}

bool
tippy_store_get_passing(const TippyValueKey *key, StringInfo out, TippyReading *reading)
{
	char encoded[TIPPY_ENCODED_KEY_MAX];
	TippyEntry entry = {encoded};

	if (!reading->is_long)
		return false;
	entry.key_length = tippy_key_encode(key, encoded);
	if (!tippy_reader_get(&entry))
		return false;
	appendBinaryStringInfo(out, entry.data, (int) entry.length);
	return true;
}

static void
settle(const Miss *miss, const TippyEntry *entry, TippyRoom *room)
{
	miss->value->data = memcpy(tippy_room_take(room, entry->length), entry->data, entry->length);
	miss->value->length = entry->length;
}

/* No encoded key is a prefix of another. */
static int
compare_misses(const void *a, const void *b)
{
	const Miss *left = a;
	const Miss *right = b;

	return memcmp(left->key, right->key, Min(left->key_length, right->key_length));
}

/* One trip to the worker, for the first misses that are still open.  Returns where the next must begin. */
static const Miss *
fetch(const Miss *miss, const Miss *end, TippyRoom *room)
{
	Size count = Min(end - miss, TIPPY_REQUEST_MAX / TIPPY_KEY_ENTRY_MAX);
	char *request = palloc(count * TIPPY_KEY_ENTRY_MAX);
	char *to = request;
	const TippyStoreReply *reply;
	TippyEntry entry;

	for (const Miss *each = miss; each < miss + count; each++)
	{
		entry = entry_of(each);
		if (each->value->data == NULL)
			to = tippy_entry_write(to, &entry);
	}
	reply = ask_worker(request, to - request);
	pfree(request);

	for (const char *at = reply->out.data; at < reply->out.data + reply->out.size; miss++)
	{
		if (miss->value->data != NULL)
			continue;
		at = tippy_entry_read(at, &entry);
		if (entry.length != TIPPY_ABSENT)
			settle(miss, &entry, room);
	}
	return miss;
}

static void
settle_all(Miss *misses, int count, TippyRoom *room)
{
	const Miss *end = misses + count;

	qsort(misses, count, sizeof(Miss), compare_misses);
	for (const Miss *miss = misses; miss < end; miss++)
	{
		TippyEntry entry = entry_of(miss);

		if (tippy_reader_get(&entry))
			settle(miss, &entry, room);
	}
	for (const Miss *miss = misses; miss < end;)
		miss = miss->value->data == NULL ? fetch(miss, end, room) : miss + 1;
}

void
tippy_store_get_many(TippyValue *values, int count, TippyReading *reading)
{
	TippyRoom room = {0};
	int nmisses = tippy_cache_get_many(values, count, &room, reading);
	TippyValue **order;
	Miss *misses;

	tippy_count(TIPPY_COUNT_HITS, count - nmisses);
	tippy_count(TIPPY_COUNT_MISSES, nmisses);
	if (nmisses == 0)
		return;

	misses = palloc(nmisses * sizeof(Miss));
	order = palloc(nmisses * sizeof(TippyValue *));
	for (int i = 0, n = 0; n < nmisses; i++)
	{
		if (values[i].data != NULL)
			continue;
		order[n] = misses[n].value = &values[i];
		misses[n].key_length = tippy_key_encode(&values[i].key, misses[n].key);
		n++;
	}
	settle_all(misses, nmisses, &room);

	/* In the caller's order, in which its next visit finds them quickest. */
	for (int i = 0; i < nmisses; i++)
		keep(order[i], reading);
	pfree(order);
	pfree(misses);
}
