/*
 * blocks.h
 *	  How the values of a shared sequence are divided among nodes and shards.
 *
 * Values appear here as "ordinals", which grow as the sequence runs: a value
 * itself, or its complement if the sequence descends.
 */
#ifndef TIPPY_BLOCKS_H
#define TIPPY_BLOCKS_H

#include "nodes/pg_list.h"

#include "cluster/cluster.h"

/* Names a sequence from its creation or restart until the next restart.  Random, and never zero. */
typedef int64 TippyToken;

/* Names one life of one node's data; see tippy_holder(). */
typedef uint64 TippyHolder;
#define TIPPY_NO_HOLDER 0

#define TIPPY_NO_ORIGIN 0

/*
 * While etcd keeps its data, what a block says about where its values lead never
 * changes.  So an old copy of the blocks knows less, but is not wrong.
 *
 *		holder	origin
 *		yes		yes		the holder issues the values; they name a shard
 *		no		yes		lent to one server's memory, for tippy.write_region
 *		no		no		rows with these values may be anywhere; free to be leased
 *		yes		no		the same, leased for want of other values
 */
typedef struct TippyBlock
{
	int64 first;
	int64 last;
	TippyHolder holder;
	TippyOrigin origin;
	uint64 counter; /* with the origin, the lowest of its shard keys */
} TippyBlock;

typedef struct TippyBlocks
{
	TippyToken token;
	int64 version;		/* counts the changes */
	int64 born;			/* a schema version by which its creator has committed or aborted */
	int64 era;			/* the cluster's when it was written; tippy.restore_etcd() begins the next */
	TippyNodeSet doubt; /* after etcd lost it: the nodes that may still know a later version */

	int64 increment;
	int64 limit; /* the highest ordinal that may be leased */

	/* Each setval() begins an epoch. */
	int64 epoch;
	int64 set;			/* the ordinal that it was given */
	int64 start;		/* the first to be issued, that or the next; all others are whole steps from it */
	TippyHolder setter; /* who may issue "start" */
	int64 lent;			/* the highest ordinal that was lent in this epoch, or PG_INT64_MIN */

	int scattered; /* blocks that were leased for explicit values far from all others */
	int count;
	TippyBlock *blocks; /* in order */
} TippyBlocks;

/* The conversion is its own inverse. */
static inline int64
tippy_ordinal(int64 increment, int64 value)
{
	return increment > 0 ? value : ~value;
}

static inline int64
tippy_step(int64 increment)
{
	return increment > 0 ? increment : -Max(increment, -PG_INT64_MAX);
}

/* A block's values are spread over the counters of a few milliseconds, so that its rows can be cut into shards. */
static inline TippyKey
tippy_block_key(const TippyBlock *block, int64 ordinal)
{
	return tippy_key_make(block->origin, block->counter + (uint16) ((uint64) ordinal / 16));
}

/* blocks.c */

/* The block that holds an ordinal, or NULL. */
extern const TippyBlock *tippy_blocks_find(const TippyBlocks *blocks, int64 ordinal);

/* One step on; PG_INT64_MAX, which is never issued, if there is no such ordinal. */
extern int64 tippy_blocks_after(const TippyBlocks *blocks, int64 ordinal);

/* Where a holder begins in the current epoch. */
extern int64 tippy_blocks_start(const TippyBlocks *blocks, TippyHolder holder);

/* Advance *ordinal to the first that the holder may issue, and return its block; NULL if it has none left. */
extern const TippyBlock *tippy_blocks_next(const TippyBlocks *blocks, TippyHolder holder, int64 *ordinal);

/* Should a holder that has come to this ordinal lease more? */
extern bool tippy_blocks_run_low(const TippyBlocks *blocks, TippyHolder holder, int64 position);

/*
 * The edits.  Each returns false if it changed nothing.
 *
 * "replenish" sees to it that a node which has come to "position" has values in
 * reserve.  A sequence's last values are not leased ahead, only if "needed".
 */
extern bool tippy_blocks_replenish(TippyBlocks *blocks, TippyNodeId node, int64 position, bool needed);

/* Begin an epoch with this node as its setter, and replenish every primary. */
extern void tippy_blocks_set(TippyBlocks *blocks, int64 ordinal, bool called);

/* Lend about "size" values from "position" on, whose rows are to live on another node. */
extern bool tippy_blocks_lend(TippyBlocks *blocks, TippyNodeId node, int64 position, int64 size, TippyBlock *block);

/* Put an explicit value in a block, if possible one whose rows live on the given node. */
extern bool tippy_blocks_claim(TippyBlocks *blocks, TippyNodeId node, int64 ordinal);

/*
 * Take in an older version, which has something to add only if etcd was set back
 * and then leased on.  Values that the two disagree about come to name no shard.
 */
extern bool tippy_blocks_absorb(TippyBlocks *blocks, const TippyBlocks *older);

/* A node that is restored, rebuilt or failed over gets a new one, and so never issues from its old blocks. */
extern TippyHolder tippy_holder(TippyNodeId node);

/* lease.c */

typedef bool (*TippyBlocksEdit)(TippyBlocks *blocks, void *arg);

extern char *tippy_lease_prefix(void);
extern char *tippy_blocks_encode(const TippyBlocks *blocks);
extern TippyBlocks *tippy_blocks_decode(const char *text);

/* Read the records whose keys begin so.  Raises if etcd is older than the map. */
extern List *tippy_lease_read(const char *key);

/* The primaries that must compare a record from etcd with their own copies before it may change. */
extern TippyNodeSet tippy_lease_doubt(const TippyBlocks *blocks);

/* Write to etcd if the record there has the given revision, or is missing for 0. */
extern bool tippy_lease_write(TippyBlocks *blocks, int64 revision);
extern void tippy_lease_delete(TippyToken token);

/* Apply an edit, perhaps several times, until etcd has taken the result.  Returns that. */
extern TippyBlocks *tippy_lease_change(TippyToken token, TippyBlocksEdit edit, void *arg);

#endif /* TIPPY_BLOCKS_H */
