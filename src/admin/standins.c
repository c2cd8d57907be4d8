/* Weak definitions that let the library load until src/store and src/peer are linked in. */
#include "postgres.h"

#include "common/identity.h"
#include "peer/link.h"
#include "store/shard.h"
#include "store/store.h"

#define WEAK __attribute__((weak))
WEAK uint64
tippy_clock_next(void)
{
	elog(ERROR, "no store");
}
WEAK TippyLocalOrigin *
tippy_local_origins(int *count)
{
	*count = 0;
	return NULL;
}
WEAK TippyShard *
tippy_local_shards(Oid database, int *count)
{
	*count = 0;
	return NULL;
}
WEAK TippyLink *
tippy_link_acquire(TippyNodeId node)
{
	return NULL;
}
WEAK void
tippy_link_add(TippyLink *link, const char *sql, const StringInfoData *argument)
{
}
WEAK void
tippy_link_send(TippyLink *link)
{
}
WEAK bool
tippy_link_poll(TippyLink *link, TippyReply *reply)
{
	return false;
}
WEAK bool
tippy_link_wait(TimestampTz deadline)
{
	return false;
}
WEAK void
tippy_link_release(TippyLink *link)
{
}
