/*
 * progress.c
 *	  Tell the layers above how far logs and copies have come.
 */
#include "postgres.h"

#include "repl/progress.h"
#include "repl/state.h"

/* A commit returns only after it was decoded, except for those that were given up or found at a start. */
XLogRecPtr
tippy_repl_covering_position(void)
{
	TippyReplState *state = tippy_repl_state();
	XLogRecPtr position;

	SpinLockAcquire(&state->mutex);
	position = state->decoded >= state->orphaned ? state->last : InvalidXLogRecPtr;
	SpinLockRelease(&state->mutex);
	return position;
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
