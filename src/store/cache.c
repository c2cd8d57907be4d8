/*
 * cache.c
 *	  The shared cache of values.
 *
 * Values never change, so nothing is ever invalidated, and the cache is never
 * their only home, so it may forget any of them.
 *
 * Each partition is a ring that new entries overwrite in order, and an index
 * of small buckets into it.  An entry that is read shortly before its turn to
 * be overwritten is written again, which keeps the popular ones.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/atomics.h"
#include "storage/shmem.h"

#include "common/shared.h"
#include "store/internal.h"

#define MAX_PARTITIONS 128
#define LEAST_PARTITION_SIZE (1024 * 1024)
#define BUCKET_SLOTS 8
#define BYTES_PER_SLOT 96
#define PREFETCH_BYTES 384
#define PREFETCH_STEP 64

/*
 * A slot holds some bits of the hash above an entry's position, which counts
 * all bytes ever written to the ring.  An entry that would not fit before the
 * end of the ring starts at its beginning.  The count wraps after weeks at the
 * soonest, and the partition then starts afresh.
 */
#define POSITION_BITS 52
#define POSITION_MASK ((UINT64CONST(1) << POSITION_BITS) - 1)

typedef struct Bucket
{
	uint64 slots[BUCKET_SLOTS];
} Bucket;

typedef union Partition
{
	struct
	{
		uint64 head; /* position of the next entry */
		pg_atomic_uint64 hits;
		pg_atomic_uint64 misses;
	};
	char line[PG_CACHE_LINE_SIZE];
} Partition;

/* Where a key belongs. */
typedef struct Place
{
	LWLock *lock;
	Partition *partition;
	Bucket *bucket;
	char *ring;
	uint64 tag;
} Place;

static char *partitions; /* each is a Partition, its buckets and its ring */
static LWLockPadded *locks;
static Size npartitions;
static Size partition_size;
static Size nbuckets;
static Size ring_size;

static Partition *
partition_at(Size number)
{
	return (Partition *) (partitions + number * partition_size);
}

/* An empty slot has position zero, so begin where that is already overwritten. */
static uint64
first_position(void)
{
	return 2 * ring_size;
}

static void
start_cache(void *memory, LWLockPadded *tranche)
{
	partitions = memory;
	locks = tranche;
	npartitions = Max(1, Min(MAX_PARTITIONS, tippy_cache_bytes() / LEAST_PARTITION_SIZE));
	partition_size = TYPEALIGN_DOWN(PG_CACHE_LINE_SIZE, tippy_cache_bytes() / npartitions);
	nbuckets = partition_size / BYTES_PER_SLOT / BUCKET_SLOTS;
	ring_size = partition_size - sizeof(Partition) - nbuckets * sizeof(Bucket);

	for (Size i = 0; i < npartitions; i++)
	{
		partition_at(i)->head = first_position();
		pg_atomic_init_u64(&partition_at(i)->hits, 0);
		pg_atomic_init_u64(&partition_at(i)->misses, 0);
	}
}

void
tippy_cache_init(void)
{
	static const TippySharedArea area = {"tippy cache", MAX_PARTITIONS, tippy_cache_bytes, start_cache};

	tippy_shared_request(&area);
}

static uint64
hash_key(const char *key, uint32 length)
{
	return hash_bytes_extended((const unsigned char *) key, (int) length, 0);
}

static Place
locate(uint64 hash)
{
	Size number = ((hash >> 32 & 0xFFFF) * npartitions) >> 16;
	Partition *partition = partition_at(number);
	Bucket *buckets = (Bucket *) (partition + 1);

	return (Place){
		.lock = &locks[number].lock,
		.partition = partition,
		.bucket = &buckets[((hash & PG_UINT32_MAX) * nbuckets) >> 32],
		.ring = (char *) (buckets + nbuckets),
		.tag = hash & ~POSITION_MASK,
	};
}

static uint64
age(const Place *place, uint64 slot)
{
	return place->partition->head - (slot & POSITION_MASK);
}

/* The slot of a key, and its entry, or NULL.  The partition is locked. */
static uint64 *
find(const Place *place, const char *key, uint32 key_length, TippyEntry *entry)
{
	for (int i = 0; i < BUCKET_SLOTS; i++)
	{
		uint64 slot = place->bucket->slots[i];

		if ((slot & ~POSITION_MASK) != place->tag || age(place, slot) > ring_size)
			continue;
		tippy_entry_read(place->ring + (slot & POSITION_MASK) % ring_size, entry);
		if (entry->key_length == key_length && memcmp(entry->key, key, key_length) == 0)
			return &place->bucket->slots[i];
	}
	return NULL;
}

static uint64 *
oldest_slot(const Place *place)
{
	uint64 *oldest = &place->bucket->slots[0];

	for (int i = 1; i < BUCKET_SLOTS; i++)
		if (age(place, place->bucket->slots[i]) > age(place, *oldest))
			oldest = &place->bucket->slots[i];
	return oldest;
}

static void
insert(const Place *place, const TippyEntry *entry)
{
	Partition *partition = place->partition;
	Size size = tippy_entry_size(entry);
	TippyEntry old;
	uint64 *slot;
	Size offset;

	Assert(entry->length != TIPPY_ABSENT && size <= ring_size);
	LWLockAcquire(place->lock, LW_EXCLUSIVE);
	if (unlikely(partition->head > POSITION_MASK - ring_size))
	{
		memset(partition + 1, 0, nbuckets * sizeof(Bucket));
		partition->head = first_position();
	}
	slot = find(place, entry->key, entry->key_length, &old);
	if (slot == NULL)
		slot = oldest_slot(place);

	offset = partition->head % ring_size;
	if (offset + size > ring_size)
	{
		partition->head += ring_size - offset;
		offset = 0;
	}
	tippy_entry_write(place->ring + offset, entry);
	*slot = place->tag | partition->head;
	partition->head += size;
	LWLockRelease(place->lock);
}

/*
 * A look-up waits for memory twice, for the bucket and for the entry.  This
 * starts the first fetch and tippy_cache_prefetch() the second, so a caller
 * with many keys can overlap them.
 */
void
tippy_cache_prepare(TippyCacheKey *prepared, const TippyValueKey *key)
{
	prepared->length = tippy_key_encode(key, prepared->bytes);
	prepared->hash = hash_key(prepared->bytes, prepared->length);
	__builtin_prefetch(locate(prepared->hash).bucket);
}

/* Takes no lock: a slot that is changing only wastes the fetch. */
void
tippy_cache_prefetch(const TippyCacheKey *key)
{
	Place place = locate(key->hash);

	for (int i = 0; i < BUCKET_SLOTS; i++)
	{
		uint64 slot = place.bucket->slots[i];
		const char *entry;

		if ((slot & ~POSITION_MASK) != place.tag)
			continue;
		entry = place.ring + (slot & POSITION_MASK) % ring_size;
		for (int offset = 0; offset < PREFETCH_BYTES; offset += PREFETCH_STEP)
			__builtin_prefetch(entry + offset);
	}
}

void
tippy_cache_add(const TippyCacheKey *key, const char *data, uint32 length)
{
	Place place = locate(key->hash);

	insert(&place, &(TippyEntry){key->bytes, data, key->length, length});
}

/* Passes over deletions: nothing asks for a key once it is garbage. */
void
tippy_cache_add_all(const char *entries, Size size)
{
	for (const char *at = entries; at < entries + size;)
	{
		TippyEntry entry;

		at = tippy_entry_read(at, &entry);
		if (entry.length != TIPPY_ABSENT)
		{
			Place place = locate(hash_key(entry.key, entry.key_length));

			insert(&place, &entry);
		}
	}
}

/* Append a key's value to "out", if it is here. */
bool
tippy_cache_get(const TippyCacheKey *key, StringInfo out)
{
	Place place = locate(key->hash);
	bool renew = false;
	TippyEntry entry;
	uint64 *slot;

	LWLockAcquire(place.lock, LW_SHARED);
	slot = find(&place, key->bytes, key->length, &entry);
	if (slot != NULL)
	{
		appendBinaryStringInfo(out, entry.data, (int) entry.length);
		renew = age(&place, *slot) > ring_size - ring_size / 4;
	}
	LWLockRelease(place.lock);

	if (renew)
		tippy_cache_add(key, out->data + out->len - entry.length, entry.length);
	pg_atomic_fetch_add_u64(slot != NULL ? &place.partition->hits : &place.partition->misses, 1);
	return slot != NULL;
}

void
tippy_cache_counts(uint64 *hits, uint64 *misses)
{
	*hits = *misses = 0;
	for (Size i = 0; i < npartitions; i++)
	{
		*hits += pg_atomic_read_u64(&partition_at(i)->hits);
		*misses += pg_atomic_read_u64(&partition_at(i)->misses);
	}
}
