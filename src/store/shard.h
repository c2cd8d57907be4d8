/*
 * shard.h
 *	  The origins that this server has written under, and where their shards begin.
 */
#ifndef TIPPY_SHARD_H
#define TIPPY_SHARD_H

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

/* Count a new row toward the open shard, and close that at tippy.shard_size. */
extern void tippy_shard_count_bytes(uint64 bytes);

typedef struct TippyShard
{
	TippyOrigin origin;
	uint32 number; /* from 1 within the origin */
	uint64 first;  /* its counters run from here to the next shard's first */
	uint64 bytes;  /* of the given database, with what is not yet in a table file */
} TippyShard;

/* The shards of the local origins, in order; palloc'd. */
extern TippyShard *tippy_local_shards(Oid database, int *count);

#endif /* TIPPY_SHARD_H */
