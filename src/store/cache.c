/*
 * cache.c
 *	  The shared cache of values.
 *
 * Values never change, so nothing is ever invalidated, and the cache is never
 * their only home, so it may forget any of them.
 *
 * It is a ring of segments, and an index of small buckets into them.  Writers
 * are spread over lanes, each of which fills a segment of its own and then
 * takes the oldest.  So what one backend adds lies together, and a scan mostly
 * finds each row right after the last, without the index.  An entry that is read
 * shortly before its segment's turn is written again, which keeps the popular ones.
 *
 * Readers take no lock.  They copy an entry, and then check that its segment
 * has not been taken meanwhile.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/shmem.h"

#include "common/shared.h"
#include "store/internal.h"
#include "store/mapping.h"

#define LOCKS 128
#define MAX_LANES 32
#define SEGMENTS_PER_LANE 8
#define SEGMENTS_WANTED 128
#define LEAST_SEGMENT ((Size) 144 * 1024)
#define BUCKET_SLOTS 8
#define BYTES_PER_SLOT 96
#define PREFETCH_DISTANCE 4
#define PREFETCH_BYTES 448
#define PREFETCH_STEP 64
#define READ_AHEAD 2048
#define HITS_PER_COUNT 64

/*
 * A position is a turn, which counts the segments ever taken, above an offset
 * in that turn's segment.  A slot is some bits of the hash above a position
 * without its alignment.  Those bits last for 500 PB; then the cache only misses.
 */
#define OFFSET_BITS 20
#define OFFSET_MASK ((UINT64CONST(1) << OFFSET_BITS) - 1)
#define ALIGNMENT 8
#define SLOT_POSITION ((UINT64CONST(1) << 56) - 1)

/* Followed by the data. */
typedef struct Entry
{
	uint64 database_and_kind;
	uint64 storage;
	TippyRowId row;
	uint64 clock;
	uint32 part;
	uint32 length;
} Entry;

typedef struct Bucket
{
	pg_atomic_uint64 slots[BUCKET_SLOTS];
} Bucket;

typedef union Segment
{
	pg_atomic_uint64 end; /* position after its last whole entry; written under its lock */
	char line[PG_CACHE_LINE_SIZE];
} Segment;

typedef union Lane
{
	struct
	{
		pg_atomic_uint64 turn;
		pg_atomic_uint64 counts[TIPPY_COUNTS];
	};
	char line[PG_CACHE_LINE_SIZE];
} Lane;

/* Followed by the segments' headers, the buckets and the segments. */
typedef struct Cache
{
	Lane lanes[MAX_LANES];
	pg_atomic_uint64 next_turn;
} Cache;

/* An entry's place, which may at any time be given to another. */
typedef struct Spot
{
	uint64 position;
	Segment *segment;
	const char *start; /* of the segment */
} Spot;

static Cache *cache;
static Segment *segments;
static Bucket *buckets;
static char *ring;
static LWLockPadded *locks;
static Size nlanes;
static Size nsegments;
static Size nbuckets;
static Size segment_size;
static TippyMapping mapping;

/* Memory that is zero is a valid atomic zero, and is left untouched until it is needed. */
static void
start_cache(void *memory, LWLockPadded *tranche)
{
	Size bytes = tippy_cache_bytes();

	nsegments = Max(Min(bytes / LEAST_SEGMENT, SEGMENTS_WANTED), (bytes >> OFFSET_BITS) + 1);
	nlanes = Max(1, Min(MAX_LANES, nsegments / SEGMENTS_PER_LANE));
	nbuckets = bytes / BYTES_PER_SLOT / BUCKET_SLOTS;
	locks = tranche;
	cache = memory;
	segments = (Segment *) CACHELINEALIGN(cache + 1);
	buckets = (Bucket *) (segments + nsegments);
	ring = (char *) (buckets + nbuckets);
	segment_size = TYPEALIGN_DOWN(ALIGNMENT, ((char *) memory + bytes - ring) / nsegments);
	tippy_mapping_init(&mapping, memory, bytes);

	/* Turn zero is never taken, so a lane that names it finds its segment unfit. */
	pg_atomic_init_u64(&cache->next_turn, 1);
}

void
tippy_cache_init(void)
{
	static const TippySharedArea area = {"tippy cache", LOCKS, tippy_cache_bytes, start_cache};

	tippy_shared_request(&area);
}

static Lane *
my_lane(void)
{
	return &cache->lanes[MyProcPid % nlanes];
}

static inline uint64
database_and_kind(const TippyValueKey *key)
{
	return (uint64) key->kind << 32 | key->space.database;
}

static inline uint64
mix(uint64 hash, uint64 word)
{
	hash = (hash ^ word) * UINT64CONST(0x9E3779B97F4A7C15);
	return hash ^ hash >> 32;
}

static inline uint64
hash_key(const TippyValueKey *key)
{
	uint64 hash = mix(mix(0, database_and_kind(key)), key->space.storage);

	hash = mix(mix(hash, tippy_key_counter(&key->row.key)), key->row.serial);
	return mix(mix(hash, key->clock), key->part);
}

static inline Bucket *
bucket_of(uint64 hash)
{
	return &buckets[((hash & PG_UINT32_MAX) * nbuckets) >> 32];
}

static inline bool
has_tag(uint64 slot, uint64 hash)
{
	return (slot ^ hash) <= SLOT_POSITION;
}

static inline Size
entry_size(uint32 length)
{
	return sizeof(Entry) + TYPEALIGN(ALIGNMENT, length);
}

static inline Spot
spot_at(uint64 position)
{
	Size number = (position >> OFFSET_BITS) % nsegments;

	return (Spot){position, &segments[number], ring + number * segment_size};
}

static inline Spot
spot_of(uint64 slot)
{
	return spot_at((slot & SLOT_POSITION) * ALIGNMENT);
}

static inline const Entry *
entry_at(const Spot *spot)
{
	return (const Entry *) (spot->start + (spot->position & OFFSET_MASK));
}

static inline bool
is_written(const Spot *spot)
{
	uint64 end = pg_atomic_read_u64(&spot->segment->end);

	return spot->position < end && (spot->position ^ end) <= OFFSET_MASK;
}

/* Does the key seem to be there?  The length is safe to copy, whether or not it is right. */
static inline bool
seems_at(const Spot *spot, const TippyValueKey *key, uint32 *length)
{
	const Entry *entry = entry_at(spot);

	if (!is_written(spot))
		return false;
	pg_read_barrier();
	*length = *(volatile const uint32 *) &entry->length;
	return entry->clock == key->clock && entry->part == key->part && entry->storage == key->space.storage &&
		   entry->database_and_kind == database_and_kind(key) &&
		   memcmp(&entry->row, &key->row, sizeof(TippyRowId)) == 0 &&
		   (spot->position & OFFSET_MASK) + entry_size(*length) <= segment_size;
}

static inline bool
copy_out(const Spot *spot, char *to, uint32 length)
{
	memcpy(to, entry_at(spot) + 1, length);
	pg_read_barrier();
	return is_written(spot);
}

static bool
look_up(const TippyValueKey *key, Spot *spot, uint32 *length)
{
	uint64 hash = hash_key(key);
	Bucket *bucket = bucket_of(hash);

	for (int i = 0; i < BUCKET_SLOTS; i++)
	{
		uint64 slot = pg_atomic_read_u64(&bucket->slots[i]);

		if (has_tag(slot, hash))
		{
			*spot = spot_of(slot);
			if (seems_at(spot, key, length))
				return true;
		}
	}
	return false;
}

/* Replace the key's earlier slot, or else the oldest.  A race only loses an entry. */
static void
index_entry(const TippyValueKey *key, uint64 position)
{
	uint64 hash = hash_key(key);
	Bucket *bucket = bucket_of(hash);
	uint64 oldest = SLOT_POSITION;
	int victim = 0;

	for (int i = 0; i < BUCKET_SLOTS; i++)
	{
		uint64 slot = pg_atomic_read_u64(&bucket->slots[i]);
		uint32 length;

		if (has_tag(slot, hash))
		{
			Spot spot = spot_of(slot);

			if (seems_at(&spot, key, &length))
			{
				victim = i;
				break;
			}
		}
		if ((slot & SLOT_POSITION) < oldest)
		{
			oldest = slot & SLOT_POSITION;
			victim = i;
		}
	}
	pg_atomic_write_u64(&bucket->slots[victim], (hash & ~SLOT_POSITION) | (position / ALIGNMENT & SLOT_POSITION));
}

static LWLock *
lock_of(const Segment *segment)
{
	return &locks[(segment - segments) % LOCKS].lock;
}

/* Lock the lane's segment, which then has room for an entry, and return where that goes. */
static Spot
lock_room(Size size)
{
	Lane *lane = my_lane();
	uint64 turn = pg_atomic_read_u64(&lane->turn);

	for (;;)
	{
		Spot spot = spot_at(turn << OFFSET_BITS);
		uint64 end;
		uint64 current;

		LWLockAcquire(lock_of(spot.segment), LW_EXCLUSIVE);
		end = pg_atomic_read_u64(&spot.segment->end);
		if (end < spot.position)
			pg_atomic_exchange_u64(&spot.segment->end, end = spot.position);
		if (turn != 0 && end + size <= spot.position + segment_size)
		{
			spot.position = end;
			return spot;
		}

		/* Under the lock, so that the lane's other writers follow instead of taking more segments. */
		current = pg_atomic_read_u64(&lane->turn);
		turn = current != turn ? current : pg_atomic_fetch_add_u64(&cache->next_turn, 1);
		pg_atomic_write_u64(&lane->turn, turn);
		LWLockRelease(lock_of(spot.segment));
	}
}

/* Passes over values without data. */
void
tippy_cache_add(const TippyValue *values, int count)
{
	Spot spot = {0};

	for (int i = 0; i < Min(count, PREFETCH_DISTANCE); i++)
		__builtin_prefetch(bucket_of(hash_key(&values[i].key)));
	for (int i = 0; i < count; i++)
	{
		const TippyValueKey *key = &values[i].key;
		Size size = entry_size(values[i].length);
		Entry *entry;

		if (i + PREFETCH_DISTANCE < count)
			__builtin_prefetch(bucket_of(hash_key(&values[i + PREFETCH_DISTANCE].key)));
		if (values[i].data == NULL || size > segment_size)
			continue;
		if (spot.segment == NULL || (spot.position & OFFSET_MASK) + size > segment_size)
		{
			if (spot.segment != NULL)
				LWLockRelease(lock_of(spot.segment));
			spot = lock_room(size);
		}

		entry = (Entry *) entry_at(&spot);
		tippy_mapping_prepare(&mapping, entry, size);
		*entry = (Entry){database_and_kind(key), key->space.storage, key->row, key->clock, key->part, values[i].length};
		memcpy(entry + 1, values[i].data, values[i].length);
		pg_write_barrier();
		pg_atomic_write_u64(&spot.segment->end, spot.position + size);
		index_entry(key, spot.position);
		spot.position += size;
	}
	if (spot.segment != NULL)
		LWLockRelease(lock_of(spot.segment));
}

/* Is an entry in the last quarter of its stay, or the last half if it is a part of an index and so dear to get back? */
static inline bool
is_due(const Spot *spot, const TippyValueKey *key)
{
	uint64 age = pg_atomic_read_u64(&cache->next_turn) - (spot->position >> OFFSET_BITS);

	return age > (key->space.database == InvalidOid ? (nsegments + 1) / 2 : nsegments * 3 / 4);
}

static inline void
note_end(TippyReading *reading, const Spot *spot, uint32 length)
{
	reading->position = spot->position + entry_size(length);
	reading->segment = spot->segment - segments;
}

static inline Spot
spot_after(const TippyReading *reading)
{
	return (Spot){reading->position, &segments[reading->segment], ring + reading->segment * segment_size};
}

static inline bool
append_from(const Spot *spot, const TippyValueKey *key, uint32 length, StringInfo out, TippyReading *reading)
{
	if (unlikely(out->maxlen - out->len <= (int) length))
		enlargeStringInfo(out, (int) length);
	if (!copy_out(spot, out->data + out->len, length))
		return false;
	if (unlikely(is_due(spot, key)))
		tippy_cache_add(&(TippyValue){*key, out->data + out->len, length}, 1);
	if (reading != NULL)
		note_end(reading, spot, length);
	out->len += (int) length;
	out->data[out->len] = '\0';
	return true;
}

/* Append a key's value to "out", if it is here. */
bool
tippy_cache_get(const TippyValueKey *key, StringInfo out, TippyReading *reading)
{
	uint32 length;
	Spot spot;

	return look_up(key, &spot, &length) && append_from(&spot, key, length, out, reading);
}

void
tippy_store_remember(const TippyValue *value)
{
	tippy_cache_add(value, 1);
}

uint32
tippy_store_recall(const TippyValueKey *key, char *to, uint32 room)
{
	uint32 length;
	Spot spot;

	if (!look_up(key, &spot, &length) || length > room || !copy_out(&spot, to, length))
		return 0;
	if (is_due(&spot, key))
		tippy_store_remember(&(TippyValue){*key, to, length});
	return length;
}

/* An atomic count for each row would slow a scan, so these hits are counted in heaps. */
bool
tippy_store_get_next(const TippyValueKey *key, StringInfo out, TippyReading *reading)
{
	static uint32 hits;
	Spot spot = spot_after(reading);
	uint32 length;

	if (!seems_at(&spot, key, &length))
		return false;
	for (int offset = 0; offset < PREFETCH_BYTES; offset += PREFETCH_STEP)
		__builtin_prefetch((const char *) entry_at(&spot) + READ_AHEAD + offset);
	if (!append_from(&spot, key, length, out, reading))
		return false;
	if (++hits % HITS_PER_COUNT == 0)
		tippy_count(TIPPY_COUNT_HITS, HITS_PER_COUNT);
	return true;
}

/* A look-up waits for memory twice, for the bucket and for the entry.  Start both for later keys. */
static void
prefetch_ahead(const TippyValue *values, int count)
{
	uint64 hash;

	if (count > 2 * PREFETCH_DISTANCE)
		__builtin_prefetch(bucket_of(hash_key(&values[2 * PREFETCH_DISTANCE].key)));
	if (count <= PREFETCH_DISTANCE)
		return;
	hash = hash_key(&values[PREFETCH_DISTANCE].key);
	for (int i = 0; i < BUCKET_SLOTS; i++)
	{
		uint64 slot = pg_atomic_read_u64(&bucket_of(hash)->slots[i]);

		if (has_tag(slot, hash))
		{
			Spot spot = spot_of(slot);

			for (int offset = 0; offset < PREFETCH_BYTES; offset += PREFETCH_STEP)
				__builtin_prefetch((const char *) entry_at(&spot) + offset);
		}
	}
}

/* Give each value its data from "room", or NULL.  Returns how many were not here. */
int
tippy_cache_get_many(TippyValue *values, int count, TippyRoom *room, TippyReading *reading)
{
	TippyReading own = {0};
	int misses = 0;

	if (reading == NULL)
		reading = &own;
	for (int i = 0; i < count; i++)
	{
		TippyValue *value = &values[i];
		Spot spot = spot_after(reading);
		bool found = seems_at(&spot, &value->key, &value->length);
		char *data = NULL;

		if (!found)
		{
			prefetch_ahead(value, count - i);
			found = look_up(&value->key, &spot, &value->length);
		}
		if (found)
			data = tippy_room_take(room, value->length);
		if (!found || !copy_out(&spot, data, value->length))
		{
			value->data = NULL;
			value->length = 0;
			misses++;
			continue;
		}
		value->data = data;
		note_end(reading, &spot, value->length);
		if (is_due(&spot, &value->key))
			tippy_cache_add(value, 1);
	}
	return misses;
}

void
tippy_count(TippyCount which, uint64 amount)
{
	if (amount > 0)
		pg_atomic_fetch_add_u64(&cache->lanes[MyProcPid % MAX_LANES].counts[which], (int64) amount);
}

uint64
tippy_counted(TippyCount which)
{
	uint64 sum = 0;

	for (int i = 0; i < MAX_LANES; i++)
		sum += pg_atomic_read_u64(&cache->lanes[i].counts[which]);
	return sum;
}
