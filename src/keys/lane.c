/*
 * lane.c
 *	  The next value of each sequence, in shared memory.
 *
 * A lane is a stretch of ordinals that backends may issue with no more than a
 * lightweight lock.  For the node's own blocks the mark on the shelf is raised
 * past a stretch before it opens; a lent block is one stretch, and belongs to no
 * one once its lane is gone.  So a lane may be lost at any time, to a restart or
 * to make room, and that only leaves a gap in the values.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "cluster/monotonic.h"
#include "common/shared.h"
#include "keys/lane.h"
#include "keys/shelf.h"
#include "repl/repl.h"

#define BUCKETS 512
#define LANES_PER_BUCKET 8
#define LOCKS 16

/* A stretch doubles while it is used up in less than this, so that flushes are rare and gaps are short. */
#define STRETCH_MS 1000
#define LEAST_STRETCH 32
#define STRETCHES_PER_BLOCK 8

typedef struct LaneKey
{
	TippyToken token; /* 0 if the lane is free */
	Oid database;
	TippyNodeId node; /* where the rows are to live */
} LaneKey;

typedef struct Lane
{
	LaneKey key;
	TippyHolder holder; /* this node, when the lane was opened */
	int64 epoch;
	int64 next;
	int64 last;
	int64 size;	  /* of the stretch, in values */
	int64 opened; /* in tippy_now_ms() */
} Lane;

typedef struct Bucket
{
	Lane lanes[LANES_PER_BUCKET];
} Bucket;

/* What a backend asks of etcd. */
typedef struct Need
{
	TippyNodeId node;
	int64 limit;
	Lane lane;
	bool met;
} Need;

static Bucket *buckets;
static LWLockPadded *bucket_locks;

static Size
lanes_size(void)
{
	return BUCKETS * sizeof(Bucket);
}

static void
start_lanes(void *memory, LWLockPadded *locks)
{
	buckets = memory;
	bucket_locks = locks;
}

void
tippy_lane_init(void)
{
	static const TippySharedArea area = {"tippy lanes", LOCKS, lanes_size, start_lanes};

	tippy_shared_request(&area);
}

static LaneKey
key_of(TippyToken token, TippyNodeId node)
{
	return (LaneKey){token, MyDatabaseId, node};
}

/* Returns the key's lane, or else the one to replace, and the lock that is now held. */
static Lane *
lock_lane(const LaneKey *key, LWLock **lock)
{
	uint32 number = hash_bytes((const unsigned char *) key, sizeof(LaneKey)) % BUCKETS;
	Lane *lanes = buckets[number].lanes;
	Lane *oldest = lanes;

	*lock = &bucket_locks[number % LOCKS].lock;
	LWLockAcquire(*lock, LW_EXCLUSIVE);
	for (Lane *lane = lanes; lane < lanes + LANES_PER_BUCKET; lane++)
	{
		if (memcmp(&lane->key, key, sizeof(LaneKey)) == 0)
			return lane;
		if (lane->opened < oldest->opened)
			oldest = lane;
	}
	return oldest;
}

/*
 * Copy the lane of the blocks' epoch, and if it has an ordinal up to the limit,
 * take that.  The copy is as it was before; its size is 0 if there is no lane.
 */
static bool
take(const TippyBlocks *blocks, TippyNodeId node, int64 limit, Lane *copy)
{
	LaneKey key = key_of(blocks->token, node);
	TippyHolder holder = tippy_holder(tippy_map()->self);
	LWLock *lock;
	Lane *lane = lock_lane(&key, &lock);
	bool exists = memcmp(&lane->key, &key, sizeof(key)) == 0 && lane->holder == holder && lane->epoch >= blocks->epoch;
	bool taken = exists && lane->next <= Min(lane->last, limit);

	*copy = exists ? *lane : (Lane){.key = key, .holder = holder, .epoch = blocks->epoch, .next = PG_INT64_MIN};
	if (taken)
		lane->next = tippy_blocks_after(blocks, lane->next);
	LWLockRelease(lock);
	return taken;
}

static Lane
peek(const TippyBlocks *blocks, TippyNodeId node)
{
	Lane lane;

	/* No sequence's limit is this low. */
	take(blocks, node, PG_INT64_MIN, &lane);
	return lane;
}

/* Install a lane, unless another backend has put a usable one there. */
static void
open_lane(Lane *wanted)
{
	LWLock *lock;
	Lane *lane = lock_lane(&wanted->key, &lock);

	wanted->opened = tippy_now_ms();
	if (memcmp(&lane->key, &wanted->key, sizeof(LaneKey)) != 0 || lane->holder != wanted->holder ||
		lane->epoch < wanted->epoch || (lane->epoch == wanted->epoch && lane->next > lane->last))
		*lane = *wanted;
	LWLockRelease(lock);
}

static bool
is_open(const Lane *lane)
{
	return lane->size > 0 && lane->next <= lane->last;
}

/* Open the next stretch of this node's blocks.  If it has none, returns false and where the search began. */
static bool
open_stretch(TippyToken token, Lane *lane)
{
	TippyNodeId self = tippy_map()->self;
	const TippyBlocks *blocks;
	const TippyBlock *block = NULL;
	bool open;

	tippy_shelf_lock(token);
	blocks = tippy_shelf_get(token);
	*lane = peek(blocks, self);
	if (!(open = is_open(lane)))
	{
		int64 mark = tippy_shelf_mark(blocks);

		lane->next = Max(lane->next, mark);
		block = tippy_blocks_next(blocks, tippy_holder(self), &lane->next);
	}
	if (block != NULL)
	{
		uint64 step = tippy_step(blocks->increment);
		uint64 left = ((uint64) Min(block->last, PG_INT64_MAX - 1) - (uint64) lane->next) / step + 1;
		uint64 most = ((uint64) block->last - (uint64) block->first) / step / STRETCHES_PER_BLOCK;
		uint64 size = tippy_now_ms() - lane->opened < STRETCH_MS ? Min(2 * (uint64) lane->size, most) : 0;

		lane->size = (int64) Max(size, LEAST_STRETCH);
		lane->last = (int64) ((uint64) lane->next + (Min((uint64) lane->size, left) - 1) * step);
		tippy_shelf_raise_mark(blocks, tippy_blocks_after(blocks, lane->last));
		open_lane(lane);
		if (tippy_blocks_run_low(blocks, block->holder, tippy_blocks_after(blocks, lane->last)))
			tippy_shelf_ask(false);
	}
	tippy_shelf_unlock(token);
	return open || block != NULL;
}

static bool
lease_own(TippyBlocks *blocks, void *arg)
{
	Need *need = arg;
	TippyHolder holder = tippy_holder(need->node);
	int64 position = blocks->epoch == need->lane.epoch ? need->lane.next : tippy_blocks_start(blocks, holder);
	bool changed;

	blocks->limit = need->limit;
	changed = tippy_blocks_replenish(blocks, need->node, position, true);
	need->met = tippy_blocks_next(blocks, holder, &position) != NULL;
	return changed;
}

static bool
borrow(TippyBlocks *blocks, void *arg)
{
	Need *need = arg;
	TippyBlock block;

	blocks->limit = need->limit;
	need->met = tippy_blocks_lend(blocks, need->node, blocks->lent, need->lane.size, &block);
	if (need->met)
	{
		need->lane.epoch = blocks->epoch;
		need->lane.next = block.first;
		need->lane.last = block.last;
	}
	return need->met;
}

bool
tippy_lane_draw(TippyToken token, TippyNodeId node, int64 limit, int64 *ordinal)
{
	for (;;)
	{
		const TippyBlocks *blocks = tippy_shelf_get(token);
		Need need = {node, limit};

		/* A node that has just joined may not have it yet. */
		if (unlikely(blocks == NULL))
			blocks = tippy_shelf_await(token, 0);
		if (likely(take(blocks, node, limit, &need.lane)))
		{
			*ordinal = need.lane.next;
			return true;
		}
		if (is_open(&need.lane))
			return false;

		/* A server that was started from an old copy of its files has an old mark, and gets no lease. */
		if (need.lane.size == 0)
		{
			tippy_cluster_wait_open();
			tippy_repl_check_lease(true);
		}

		CHECK_FOR_INTERRUPTS();
		if (node == tippy_map()->self && open_stretch(token, &need.lane))
			continue;
		blocks = tippy_shelf_change(token, node == tippy_map()->self ? lease_own : borrow, &need);
		if (!need.met)
			return false;
		if (node != tippy_map()->self)
		{
			need.lane.size = (need.lane.last - need.lane.next) / tippy_step(blocks->increment) + 1;
			open_lane(&need.lane);
		}
	}
}

void
tippy_lane_give_start(TippyToken token, int64 epoch)
{
	TippyNodeId self = tippy_map()->self;
	const TippyBlocks *blocks;
	const TippyBlock *block;
	Lane lane;

	tippy_shelf_lock(token);
	blocks = tippy_shelf_get(token);
	block = tippy_blocks_find(blocks, blocks->start);
	lane = peek(blocks, self);
	if (blocks->epoch == epoch && lane.size == 0 && block != NULL && block->holder != tippy_holder(self) &&
		blocks->start < PG_INT64_MAX)
	{
		lane.next = lane.last = blocks->start;
		lane.size = 1;
		tippy_shelf_raise_mark(blocks, tippy_blocks_after(blocks, lane.last));
		open_lane(&lane);
	}
	tippy_shelf_unlock(token);
}

int64
tippy_lane_highest(TippyToken token)
{
	TippyNodeId self = tippy_map()->self;
	const TippyBlocks *blocks = tippy_shelf_get(token);
	Lane lane;
	int64 next;

	if (blocks == NULL)
		return PG_INT64_MIN;
	lane = peek(blocks, self);
	next = lane.size > 0 ? lane.next : tippy_shelf_mark(blocks);
	return next > tippy_blocks_start(blocks, tippy_holder(self)) ? next - tippy_step(blocks->increment) : PG_INT64_MIN;
}
