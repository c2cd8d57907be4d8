/*
 * progress.c
 *	  Tell the layers above how far logs and copies have come.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"

#include "cluster/monotonic.h"
#include "common/waits.h"
#include "repl/progress.h"
#include "repl/state.h"

/* The decoder is normally a moment behind; at a large transaction, give up. */
#define DECODER_WAIT_MS 100

XLogRecPtr
tippy_repl_covering_position(void)
{
	TippyReplState *state = tippy_repl_state();
	XLogRecPtr flushed = GetFlushRecPtr(NULL);
	int64 deadline = tippy_now_ms() + DECODER_WAIT_MS;

	for (long nap_ms = 1; tippy_repl_read(&state->decoded) < flushed; nap_ms = Min(2 * nap_ms, DECODER_WAIT_MS / 4))
	{
		if (tippy_now_ms() >= deadline)
			return InvalidXLogRecPtr;
		tippy_repl_wake(&state->decoder_latch);
		tippy_nap(nap_ms, TIPPY_WAIT_DECODER);
	}
	return tippy_repl_read(&state->last);
}

XLogRecPtr
tippy_repl_applied_position(TippyNodeId source)
{
	return tippy_repl_read(&tippy_repl_state()->sources[source].applied);
}

bool
tippy_repl_holds_copy(TippyNodeId holder, TippyNodeId source)
{
	TippyReplState *state = tippy_repl_state();
	const TippyMap *map = tippy_map();
	bool whole = true;

	if (map->nodes[source].phase > TIPPY_LOG_YIELDING || !(map->nodes[source].caught_up & TIPPY_NODE_BIT(holder)))
		return false;
	SpinLockAcquire(&state->mutex);
	if (holder == map->self)
		whole = state->sources[source].state == TIPPY_COPY_WHOLE;
	SpinLockRelease(&state->mutex);
	return whole;
}
