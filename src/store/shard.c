/*
 * shard.c
 *	  The origins that this server has written under, and where their shards begin.
 *
 * Origins are few and are asked about for every row, so they live in shared
 * memory, and are saved with each point.  Boundaries are many.  Each is an
 * empty value in a space of no database, whose shard key is the first of a
 * shard; an origin's first shard needs none.  Both travel in the WAL.
 */
#include "postgres.h"

#include "port/atomics.h"

#include "common/identity.h"
#include "common/shared.h"
#include "store/internal.h"

typedef struct Shards
{
	pg_atomic_uint64 open_bytes; /* counted toward the open shard */

	/* Only ever appended to, by one process at a time. */
	pg_atomic_uint32 norigins;
	TippyLocalOrigin origins[TIPPY_MAX_ORIGINS];
} Shards;

void (*tippy_shard_closed_hook)(void);

static const TippySpace boundary_space = {InvalidOid, 1};
static Shards *shared;

static Size
shards_size(void)
{
	return sizeof(Shards);
}

static void
start_shards(void *memory, LWLockPadded *locks)
{
	shared = memory;
	pg_atomic_init_u64(&shared->open_bytes, 0);
	pg_atomic_init_u32(&shared->norigins, 0);
}

void
tippy_shard_init(void)
{
	static const TippySharedArea area = {"tippy shards", 0, shards_size, start_shards};

	tippy_shared_request(&area);
}

static int
count_origins(void)
{
	int count = (int) pg_atomic_read_u32(&shared->norigins);

	pg_read_barrier();
	return count;
}

static bool
is_recorded(TippyOrigin origin)
{
	for (int i = count_origins() - 1; i >= 0; i--)
		if (shared->origins[i].origin == origin)
			return true;
	return false;
}

static TippyLocalOrigin
my_origin(void)
{
	TippyLocalOrigin mine = {.origin = tippy_my_origin};

	strlcpy(NameStr(mine.region), tippy_region, NAMEDATALEN);
	strlcpy(NameStr(mine.node), tippy_node, NAMEDATALEN);
	return mine;
}

int
tippy_origins_copy(TippyLocalOrigin *to)
{
	int count = count_origins();

	memcpy(to, shared->origins, count * sizeof(TippyLocalOrigin));
	return count;
}

/* Take over an origin from a point or from the WAL. */
void
tippy_origin_restore(const TippyLocalOrigin *origin)
{
	int count = count_origins();

	if (is_recorded(origin->origin))
		return;
	if (count == TIPPY_MAX_ORIGINS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a data directory cannot run under more than %d pairs of names", TIPPY_MAX_ORIGINS),
						errhint("Set tippy.region and tippy.node to names that it has had before.")));
	shared->origins[count] = *origin;
	pg_atomic_fetch_add_u32(&shared->norigins, 1);
}

/* Record the present names, before the first key is issued under them. */
void
tippy_origin_register(void)
{
	TippyLocalOrigin mine = my_origin();

	if (!is_recorded(mine.origin))
	{
		tippy_origin_restore(&mine);
		tippy_shard_restore(0);
		tippy_wal_insert(TIPPY_RECORD_ORIGIN, &mine, sizeof(mine));
	}
}

bool
tippy_origin_is_local(TippyOrigin origin)
{
	return origin == tippy_my_origin || is_recorded(origin);
}

TippyLocalOrigin *
tippy_local_origins(int *count)
{
	TippyLocalOrigin *origins = palloc((TIPPY_MAX_ORIGINS + 1) * sizeof(TippyLocalOrigin));

	*count = tippy_origins_copy(origins);
	for (int i = 0; i < *count; i++)
		if (origins[i].origin == tippy_my_origin)
			return origins;
	origins[(*count)++] = my_origin();
	return origins;
}

uint64
tippy_shard_open_bytes(void)
{
	return pg_atomic_read_u64(&shared->open_bytes);
}

void
tippy_shard_restore(uint64 open_bytes)
{
	pg_atomic_write_u64(&shared->open_bytes, open_bytes);
}

static TippyValueKey
boundary_key(TippyOrigin origin, uint64 counter)
{
	return (TippyValueKey){.space = boundary_space, .row.key = tippy_key_make(origin, counter)};
}

uint64
tippy_shard_bytes(void)
{
	return (uint64) tippy_shard_size * 1024;
}

void
tippy_shard_cut(TippyOrigin origin, uint64 counter)
{
	StringInfoData entry;

	initStringInfo(&entry);
	tippy_append_value(&entry, &(TippyValue){.key = boundary_key(origin, counter)});
	tippy_queue_push(entry.data, entry.len);
	tippy_wal_insert(TIPPY_RECORD_ENTRIES, entry.data, entry.len);
	pfree(entry.data);
}

/* Costs no more than a row.  Of two backends that fill the shard at once, the later opens the next. */
void
tippy_shard_count_bytes(uint64 bytes)
{
	uint64 total = pg_atomic_add_fetch_u64(&shared->open_bytes, (int64) bytes);

	if (total < tippy_shard_bytes() || !pg_atomic_compare_exchange_u64(&shared->open_bytes, &total, 0))
		return;
	tippy_shard_cut(tippy_my_origin, tippy_clock_next());
	if (tippy_shard_closed_hook != NULL)
		tippy_shard_closed_hook();
}

void
tippy_shards_append(StringInfo shards, TippyOrigin origin, TippyOrigin stored_as, uint64 first, uint64 last)
{
	TippyValueKey from = boundary_key(origin, first);
	TippyValueKey to = boundary_key(origin, last);
	TippyStoreScan *scan = tippy_store_scan_begin(&from, &to, false);
	TippyShard shard = {.origin = origin, .stored_as = stored_as, .number = 1, .first = first};
	const TippyValue *boundary;

	while ((boundary = tippy_store_scan_next(scan)) != NULL)
	{
		uint64 next = tippy_key_counter(&boundary->key.row.key);

		if (next == shard.first)
			continue;
		shard.last = next - 1;
		appendBinaryStringInfo(shards, (const char *) &shard, sizeof(shard));
		shard.number++;
		shard.first = next;
	}
	shard.last = last;
	appendBinaryStringInfo(shards, (const char *) &shard, sizeof(shard));
	tippy_store_scan_end(scan);
}

/* Add to each shard what it holds of one kind of value in one space. */
static void
measure_kind(TippyShard *shards, int count, TippySpace space, uint8 kind)
{
	TippyValueKey *bounds = palloc(count * sizeof(TippyValueKey) * 2);
	TippyValueKey *bound = bounds;
	uint64 *bytes = palloc(count * sizeof(uint64));

	for (int i = 0; i < count; i++, bound += 2)
	{
		bound[0] = tippy_first_key(space);
		bound[1] = tippy_last_key(space);
		bound[0].kind = bound[1].kind = kind;
		bound[0].row.key = tippy_key_make(shards[i].stored_as, shards[i].first);
		bound[1].row.key = tippy_key_make(shards[i].stored_as, shards[i].last);
	}
	tippy_store_measure(bounds, count, bytes);
	for (int i = 0; i < count; i++)
		shards[i].bytes += bytes[i];
	pfree(bytes);
	pfree(bounds);
}

void
tippy_shards_measure(Oid database, TippyShard *shards, int count)
{
	TippyValueKey next = tippy_first_key((TippySpace){database, 0});
	TippyValueKey last = tippy_last_key((TippySpace){database, PG_UINT64_MAX});
	TippyValueKey found;

	while (OidIsValid(database) && tippy_store_seek(&next, &last, &found))
	{
		measure_kind(shards, count, found.space, found.kind);
		next = tippy_first_key(found.space);
		next.kind = found.kind + 1;
		if (next.kind == 0 && ++next.space.storage == 0)
			break;
	}
}

TippyShard *
tippy_local_shards(Oid database, int *count)
{
	int norigins;
	TippyLocalOrigin *origins = tippy_local_origins(&norigins);
	StringInfoData shards;

	initStringInfo(&shards);
	for (int i = 0; i < norigins; i++)
		tippy_shards_append(&shards, origins[i].origin, origins[i].origin, 0, TIPPY_COUNTER_MAX);
	*count = shards.len / (int) sizeof(TippyShard);
	pfree(origins);
	tippy_shards_measure(database, (TippyShard *) shards.data, *count);
	return (TippyShard *) shards.data;
}
