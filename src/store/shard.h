/*
 * shard.h
 *	  The origins that this server has written under, and where their shards begin.
 */
#ifndef TIPPY_SHARD_H
#define TIPPY_SHARD_H

#include "lib/stringinfo.h"

#include "common/key.h"

typedef struct TippyLocalOrigin
{
	TippyOrigin origin;
	NameData region;
	NameData node;
} TippyLocalOrigin;

/* Every pair of names that this data directory has run under; palloc'd. */
extern TippyLocalOrigin *tippy_local_origins(int *count);
extern bool tippy_origin_is_local(TippyOrigin origin);

/* Called before tippy.next_key() issues a key.  May wait or raise, or supply the key and return true. */
extern bool (*tippy_key_hook)(TippyKey *key);

/* tippy.shard_size */
extern uint64 tippy_shard_bytes(void);

/* Count a new row toward the open shard, and close that at tippy.shard_size. */
extern void tippy_shard_count_bytes(uint64 bytes);

/* Called when it has.  Neither waits nor raises. */
extern void (*tippy_shard_closed_hook)(void);

/* Have a shard of any origin begin at a counter. */
extern void tippy_shard_cut(TippyOrigin origin, uint64 counter);

typedef struct TippyShard
{
	TippyOrigin origin;
	TippyOrigin stored_as; /* what its rows' keys begin with here */
	uint32 number;		   /* from 1 among those that were listed with it */
	uint64 first;		   /* counter */
	uint64 last;
	uint64 bytes; /* of the given database, with what is not yet in a table file */
} TippyShard;

/* The shards of the local origins, in order; palloc'd. */
extern TippyShard *tippy_local_shards(Oid database, int *count);

/* The two steps of that: list the shards that some counters are cut into, and weigh shards. */
extern void tippy_shards_append(StringInfo shards, TippyOrigin origin, TippyOrigin stored_as, uint64 first,
								uint64 last);
extern void tippy_shards_measure(Oid database, TippyShard *shards, int count);

#endif /* TIPPY_SHARD_H */
