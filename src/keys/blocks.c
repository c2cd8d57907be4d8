/*
 * blocks.c
 *	  Choose the blocks of a sequence.  Nothing here does I/O.
 *
 * A node's blocks grow by half as it uses them up, so their number is
 * logarithmic in the number of rows, and its reserve is in proportion to what it
 * has issued.  They shrink again towards the sequence's end, so that few values
 * are stranded on idle nodes.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "common/int.h"
#include "port/pg_bitutils.h"

#include "cluster/database.h"
#include "cluster/spans.h"
#include "keys/blocks.h"
#include "store/store.h"

/* Sizes count the values that the sequence would issue. */
#define FIRST_SIZE 10000

/* The last values are leased one at a time. */
#define LAST_VALUES 1024

/* All nodes together lease at most this fraction of what is left. */
#define SHARE_OF_REST 8

#define MAX_SCATTERED 8
#define MAX_BLOCKS 8192

/* Leasing never skips beyond this. */
#define SMALL_IDS (INT64CONST(1) << 52)

/* Keeps a block that has no origin, and that no node may issue from, from passing for free.  Nodes' holders are odd. */
#define NOBODY 2

TippyHolder
tippy_holder(TippyNodeId node)
{
	const TippyMember *member = &tippy_records()->members[node];
	uint64 life = (uint64) member->timeline << 32 | member->backup;

	/* A founder leases before it has a log.  A node that was failed over may come back with an older mark. */
	life = hash_combine64(life, Max(1, tippy_map()->nodes[node].epoch));
	return hash_bytes_extended((const unsigned char *) member->token, (int) strlen(member->token), life) | 1;
}

static uint64
step_of(const TippyBlocks *blocks)
{
	return (uint64) tippy_step(blocks->increment);
}

/* The whole steps between two ordinals, the first of which is not the greater. */
static uint64
steps_between(const TippyBlocks *blocks, int64 from, int64 to)
{
	return ((uint64) to - (uint64) from) / step_of(blocks);
}

static uint64
size_of(const TippyBlocks *blocks, const TippyBlock *block)
{
	return steps_between(blocks, block->first, block->last) + 1;
}

static uint64
grown(uint64 size)
{
	return Max(FIRST_SIZE, size + size / 2);
}

int64
tippy_blocks_after(const TippyBlocks *blocks, int64 ordinal)
{
	int64 next;

	return pg_add_s64_overflow(ordinal, tippy_step(blocks->increment), &next) ? PG_INT64_MAX : next;
}

/* The first ordinal from this one on that the epoch can reach. */
static int64
align(const TippyBlocks *blocks, int64 ordinal)
{
	uint64 excess;

	if (ordinal <= blocks->start)
		return blocks->start;
	excess = ((uint64) ordinal - (uint64) blocks->start) % step_of(blocks);
	return excess == 0 ? ordinal : tippy_blocks_after(blocks, ordinal - (int64) excess);
}

/* The index of the first block that does not end before the ordinal. */
static int
search(const TippyBlocks *blocks, int64 ordinal)
{
	int low = 0;
	int high = blocks->count;

	while (low < high)
	{
		int middle = (low + high) / 2;

		if (blocks->blocks[middle].last < ordinal)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

const TippyBlock *
tippy_blocks_find(const TippyBlocks *blocks, int64 ordinal)
{
	int i = search(blocks, ordinal);

	return i < blocks->count && blocks->blocks[i].first <= ordinal ? &blocks->blocks[i] : NULL;
}

int64
tippy_blocks_start(const TippyBlocks *blocks, TippyHolder holder)
{
	return holder == blocks->setter ? blocks->start : tippy_blocks_after(blocks, blocks->start);
}

const TippyBlock *
tippy_blocks_next(const TippyBlocks *blocks, TippyHolder holder, int64 *ordinal)
{
	for (int i = search(blocks, *ordinal); i < blocks->count; i++)
	{
		const TippyBlock *block = &blocks->blocks[i];
		int64 first = align(blocks, Max(*ordinal, block->first));

		if (block->holder == holder && first <= block->last && first < PG_INT64_MAX)
		{
			*ordinal = first;
			return block;
		}
	}
	return NULL;
}

static void
insert_block(TippyBlocks *blocks, int index, TippyBlock block)
{
	if (blocks->count == MAX_BLOCKS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a shared sequence can have at most %d blocks of values", MAX_BLOCKS),
						errhint("Use ALTER SEQUENCE ... RESTART WITH, and a value above all that are in use.")));
	blocks->blocks = repalloc(blocks->blocks, (blocks->count + 1) * sizeof(TippyBlock));
	memmove(&blocks->blocks[index + 1], &blocks->blocks[index], (blocks->count - index) * sizeof(TippyBlock));
	blocks->blocks[index] = block;
	blocks->count++;
}

/* A block, yet without bounds, whose rows are to live on a node. */
static TippyBlock
block_for(TippyNodeId node, TippyHolder holder)
{
	TippyBlock block = {
		.holder = holder, .origin = tippy_member_origin(tippy_map(), node), .counter = tippy_clock_next()};
	const TippyOriginRecord *origin = tippy_records_find_origin(tippy_records(), block.origin);

	/* The reading need not be unique, but another node's clock may be ahead. */
	if (origin != NULL)
		block.counter = Max(block.counter, origin->floor);
	return block;
}

/* Cut a block's size down to a node's share of what follows "first"; 0 among the last values. */
static uint64
share(const TippyBlocks *blocks, int64 first, uint64 size)
{
	uint64 rest = first <= blocks->limit ? steps_between(blocks, first, blocks->limit) : 0;
	uint64 nodes = Max(1, pg_popcount64(tippy_map()->primaries));

	return rest < LAST_VALUES ? 0 : Min(size, rest / (SHARE_OF_REST * nodes));
}

/* Values that may be leased. */
typedef struct Vacancy
{
	int index; /* of the block that holds them, or else of the next */
	int64 first;
	int64 last;
	bool in_block;
} Vacancy;

/* The values between a block and the one before it; the index may be one past the last. */
static bool
gap_before(const TippyBlocks *blocks, int index, Vacancy *gap)
{
	*gap = (Vacancy){index, PG_INT64_MIN, PG_INT64_MAX, false};
	return (index == 0 || !pg_add_s64_overflow(blocks->blocks[index - 1].last, 1, &gap->first)) &&
		   (index == blocks->count || !pg_sub_s64_overflow(blocks->blocks[index].first, 1, &gap->last));
}

/* Narrow a vacancy to what the sequence can issue from an ordinal on; false if that is nothing. */
static bool
fit(const TippyBlocks *blocks, int64 from, Vacancy *vacancy)
{
	vacancy->first = align(blocks, Max(from, vacancy->first));
	vacancy->last = Min(vacancy->last, Min(blocks->limit, PG_INT64_MAX - 1));
	return vacancy->first <= vacancy->last;
}

/* Values that name no shard cost their rows a check on other nodes, so pass over them while there is room. */
static bool
find_vacancy(const TippyBlocks *blocks, int64 from, Vacancy *found)
{
	bool has_fallback = false;

	for (int i = search(blocks, from); i <= blocks->count; i++)
	{
		const TippyBlock *next = i < blocks->count ? &blocks->blocks[i] : NULL;
		Vacancy gap;

		if (gap_before(blocks, i, &gap) && fit(blocks, from, &gap))
		{
			if (!has_fallback || gap.first <= Min(blocks->limit / 2, SMALL_IDS))
				*found = gap;
			return true;
		}
		if (!has_fallback && next != NULL && next->holder == TIPPY_NO_HOLDER && next->origin == TIPPY_NO_ORIGIN)
		{
			*found = (Vacancy){i, next->first, next->last, true};
			has_fallback = fit(blocks, from, found);
		}
	}
	return has_fallback;
}

/* Split a block that names no shard around a new one. */
static void
carve(TippyBlocks *blocks, int index, TippyBlock *block)
{
	TippyBlock whole = blocks->blocks[index];

	if (block->holder == TIPPY_NO_HOLDER)
		block->holder = NOBODY;
	block->origin = TIPPY_NO_ORIGIN;
	block->counter = 0;
	blocks->blocks[index] = *block;
	if (block->last < whole.last)
		insert_block(blocks, index + 1, (TippyBlock){.first = block->last + 1, .last = whole.last});
	if (block->first > whole.first)
		insert_block(blocks, index, (TippyBlock){.first = whole.first, .last = block->first - 1});
}

/* Give bounds to a block, and add it. */
static bool
lease(TippyBlocks *blocks, int64 from, uint64 size, bool needed, TippyBlock *block)
{
	TippyBlock *previous;
	Vacancy vacancy = {0};
	uint64 span;

	if (!find_vacancy(blocks, from, &vacancy))
		return false;
	size = share(blocks, vacancy.first, size);
	if (size == 0 && !needed)
		return false;

	span = Min(Max(size, 1) * step_of(blocks) - 1, (uint64) vacancy.last - (uint64) vacancy.first);
	block->first = vacancy.first;
	block->last = (int64) ((uint64) vacancy.first + span);

	previous = vacancy.index > 0 ? &blocks->blocks[vacancy.index - 1] : NULL;
	if (vacancy.in_block)
		carve(blocks, vacancy.index, block);
	else if (size == 0 && previous != NULL && previous->last == block->first - 1 && previous->holder == block->holder &&
			 previous->origin == block->origin)
		previous->last = block->last;
	else
		insert_block(blocks, vacancy.index, *block);
	return true;
}

static uint64
reserve_of(const TippyBlocks *blocks, TippyHolder holder, int64 position)
{
	const TippyBlock *block;
	uint64 reserve = 0;

	while ((block = tippy_blocks_next(blocks, holder, &position)) != NULL)
	{
		reserve += steps_between(blocks, position, block->last) + 1;
		if (block->last == PG_INT64_MAX)
			break;
		position = block->last + 1;
	}
	return reserve;
}

/* The size of the block that a holder is using up, or 0.  Only use makes blocks grow, lest setval() inflate ids. */
static uint64
size_in_use(const TippyBlocks *blocks, TippyHolder holder, int64 position)
{
	const TippyBlock *block = NULL;

	if (position > tippy_blocks_start(blocks, holder))
		block = tippy_blocks_find(blocks, position - tippy_step(blocks->increment));
	return block != NULL && block->holder == holder ? size_of(blocks, block) : 0;
}

bool
tippy_blocks_run_low(const TippyBlocks *blocks, TippyHolder holder, int64 position)
{
	uint64 size = share(blocks, position, Max(FIRST_SIZE, size_in_use(blocks, holder, position)));

	return reserve_of(blocks, holder, position) < Max(1, size / 2);
}

bool
tippy_blocks_replenish(TippyBlocks *blocks, TippyNodeId node, int64 position, bool needed)
{
	TippyHolder holder = tippy_holder(node);
	uint64 size = grown(size_in_use(blocks, holder, position));
	bool changed = false;

	while (tippy_blocks_run_low(blocks, holder, position))
	{
		TippyBlock block = block_for(node, holder);

		if (!lease(blocks, position, size, needed && reserve_of(blocks, holder, position) == 0, &block))
			break;
		changed = true;
	}
	return changed;
}

void
tippy_blocks_set(TippyBlocks *blocks, int64 ordinal, bool called)
{
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet others = tippy_map()->primaries & ~TIPPY_NODE_BIT(self);
	TippyBlock block = block_for(self, tippy_holder(self));

	blocks->epoch++;
	blocks->start = called ? tippy_blocks_after(blocks, ordinal) : ordinal;
	blocks->set = ordinal;
	blocks->setter = block.holder;
	blocks->lent = PG_INT64_MIN;

	/* If it can be had, the setter goes on right after the value that it set. */
	if (tippy_blocks_find(blocks, blocks->start) == NULL)
		lease(blocks, blocks->start, FIRST_SIZE, true, &block);
	tippy_blocks_replenish(blocks, self, blocks->start, false);
	foreach_node_id (node, others)
		tippy_blocks_replenish(blocks, node, tippy_blocks_after(blocks, blocks->start), false);
}

bool
tippy_blocks_lend(TippyBlocks *blocks, TippyNodeId node, int64 position, int64 size, TippyBlock *block)
{
	*block = block_for(node, TIPPY_NO_HOLDER);
	if (!lease(blocks, Max(position, tippy_blocks_after(blocks, blocks->start)), grown(size), true, block))
		return false;
	blocks->lent = Max(blocks->lent, block->last);
	return true;
}

/* The ordinals with the same highest bit, or all negative ones. */
static TippyBlock
band_of(int64 ordinal)
{
	int64 first;

	if (ordinal <= 0)
		return (TippyBlock){.first = PG_INT64_MIN, .last = 0};
	first = INT64CONST(1) << pg_leftmost_one_pos64((uint64) ordinal);
	return (TippyBlock){.first = first, .last = first + (first - 1)};
}

/*
 * Values that follow on from a block are a dense import, and get ever larger
 * blocks.  A few others get a block each.  After those, or where there is no
 * room, a wide band of values is declared to name no shard.
 */
bool
tippy_blocks_claim(TippyBlocks *blocks, TippyNodeId node, int64 ordinal)
{
	int index = search(blocks, ordinal);
	TippyBlock previous = index > 0 ? blocks->blocks[index - 1] : (TippyBlock){0};
	bool follows = previous.origin != TIPPY_NO_ORIGIN && steps_between(blocks, previous.last, ordinal) <
															 share(blocks, ordinal, grown(size_of(blocks, &previous)));
	uint64 size = share(blocks, ordinal, follows ? grown(size_of(blocks, &previous)) : FIRST_SIZE);
	int64 span = (int64) Min(size * step_of(blocks), PG_INT64_MAX / 2);
	TippyBlock block;

	if (tippy_blocks_find(blocks, ordinal) != NULL)
		return false;

	if (ordinal <= 0 || size == 0 || (!follows && blocks->scattered == MAX_SCATTERED))
		block = band_of(ordinal);
	else
	{
		block = block_for(node, node == tippy_map()->self ? tippy_holder(node) : TIPPY_NO_HOLDER);
		block.first = follows ? previous.last + 1 : ordinal - (ordinal - 1) % span;
		block.last = Max(ordinal, block.first + Min(span - 1, PG_INT64_MAX - Max(block.first, 0)));
		blocks->scattered += !follows;
	}

	if (index > 0)
		block.first = Max(block.first, previous.last + 1);
	if (index < blocks->count)
		block.last = Min(block.last, blocks->blocks[index].first - 1);
	insert_block(blocks, index, block);
	return true;
}

/* Could the one have come of the other, where they overlap? */
static bool
descends_from(const TippyBlock *newer, const TippyBlock *older)
{
	if (newer->origin == TIPPY_NO_ORIGIN &&
		(newer->holder == NOBODY || (older->origin == TIPPY_NO_ORIGIN && older->holder == TIPPY_NO_HOLDER)))
		return true;
	return newer->holder == older->holder && newer->origin == older->origin && newer->counter == older->counter;
}

bool
tippy_blocks_absorb(TippyBlocks *blocks, const TippyBlocks *older)
{
	bool changed = false;

	for (int i = 0; i < older->count; i++)
	{
		TippyBlock rest = older->blocks[i];

		for (int index = search(blocks, rest.first);; index++)
		{
			TippyBlock *block;

			if (index == blocks->count || blocks->blocks[index].first > rest.first)
			{
				TippyBlock missing = rest;

				if (index < blocks->count)
					missing.last = Min(missing.last, blocks->blocks[index].first - 1);
				insert_block(blocks, index, missing);
				changed = true;
			}

			block = &blocks->blocks[index];
			if (!descends_from(block, &rest))
			{
				*block = (TippyBlock){block->first, block->last, NOBODY};
				changed = true;
			}
			if (block->last >= rest.last)
				break;
			rest.first = block->last + 1;
		}
	}
	return changed;
}
